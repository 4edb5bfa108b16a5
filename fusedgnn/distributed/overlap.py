"""Run a program on a rank's part, computing the interior rows while the halo is under way.

    forward:   send rows       | interior | wait | boundary
    backward:  boundary | send gradients  | interior | wait

Only the boundary's rows are ever copied: the interior reads the caller's tensors, and its outputs are the results.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedgnn.backends.protocol import Backend, Job, accumulation_dtype
from fusedgnn.distributed.exchange import Exchange, refuse_second_derivatives
from fusedgnn.graph.structure import Structure
from fusedgnn.program import derive
from fusedgnn.program.expr import Domain
from fusedgnn.program.form import Program


class Pieces(NamedTuple):
    """A part's edges, split by whether their target needs anything from another rank."""

    interior: Structure  # between the rank's own rows, of which the boundary's are left without edges
    boundary: Structure  # from `near` and then the halo, to `rows`
    rows: Tensor
    near: Tensor


@dataclass
class Overlapping:
    """The back end of a rank's part. It has another do the arithmetic."""

    inner: Backend
    pieces: Pieces
    exchange: Exchange
    name = "overlapping"
    differentiable = True

    def run(self, job: Job, operands: Sequence[Any]) -> list[Tensor]:
        _check_reduces_onto_targets(job.program)
        wanted = tuple(torch.is_grad_enabled() and operand.requires_grad for operand in operands)
        return list(_Overlapped.apply(self, job, wanted, *operands))


@lru_cache(maxsize=4096)
def _check_reduces_onto_targets(program: Program) -> None:
    """A rank has all edges of its targets, but not of its sources."""
    over_sources = any(value.op in ("reduce", "degree") and value.domain is Domain.SOURCE for value in program.nodes)
    per_row = all(output.domain in (Domain.TARGET, Domain.EDGE) for output in program.outputs)
    if over_sources or not per_row or any(value.op == "total" for value in program.nodes):
        raise ValueError(f"{program.name} reduces over other edges than a target's own, so cannot run across ranks")


def _merge(domain: Domain, pieces: Pieces, interior: Tensor, boundary: Tensor) -> Tensor:
    """One result from the two pieces' own, in the memory of the first."""
    if domain is Domain.TARGET:
        return interior.index_copy_(0, pieces.rows, boundary)
    if domain is Domain.SOURCE:
        return interior.index_add_(0, pieces.near, boundary[: len(pieces.near)])
    return interior.add_(boundary)


class _Overlapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Overlapping, job: Job, wanted: derive.Mask, *operands: Tensor) -> tuple[Tensor, ...]:
        backend, pieces, exchange, public = shard.inner, shard.pieces, shard.exchange, len(job.dtypes)
        if any(wanted):
            program = derive.saving(job.program, wanted)
            real = accumulation_dtype([*job.dtypes, *(operand.dtype for operand in operands)])
            job = job._replace(program=program, dtypes=job.dtypes + (real,) * program.saved)

        outer, waits, near = list(operands), [], len(pieces.near)
        for i, (value, operand) in enumerate(zip(job.program.operands, operands, strict=True)):
            if value.domain is Domain.SOURCE:
                outer[i] = operand.new_empty((pieces.boundary.num_sources, *operand.shape[1:]))
                waits.append(exchange.start(operand, outer[i][near:]))
                torch.index_select(operand, 0, pieces.near, out=outer[i][:near])
            elif value.domain is Domain.TARGET:
                outer[i] = operand.index_select(0, pieces.rows)
        interior = backend.run(job._replace(structure=pieces.interior), operands)
        for wait in waits:
            wait()
        boundary = backend.run(job._replace(structure=pieces.boundary), outer)

        results = zip(job.program.outputs[:public], interior, boundary, strict=False)
        merged = tuple(_merge(output.domain, pieces, *both) for output, *both in results)
        if any(wanted):
            ctx.shard, ctx.job, ctx.wanted = shard, job, wanted
            ctx.dtypes = [operand.dtype for operand in operands]
            ctx.varying = derive.varying_outputs(job.program, wanted)
            reads = derive.gradient(job.program, wanted, ctx.varying)[0].reads
            kept = [[t if read else None for t, read in zip(each, reads, strict=False)] for each in (operands, outer)]
            ctx.save_for_backward(*kept[0], *interior[public:], *kept[1], *boundary[public:])
            ctx.set_materialize_grads(False)
        return merged

    @staticmethod
    def backward(ctx: Any, *public: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        job, saved = ctx.job, ctx.saved_tensors
        backend, pieces, exchange = ctx.shard.inner, ctx.shard.pieces, ctx.shard.exchange
        cotangents = [*public, *[None] * job.program.saved]
        given = tuple(varies and each is not None for varies, each in zip(ctx.varying, cotangents, strict=True))
        program, positions = derive.gradient(job.program, ctx.wanted, given)
        gradients: list[Tensor | None] = [None] * len(ctx.wanted)
        if not positions:
            return None, None, None, *gradients
        backward = Job(program, pieces.boundary, job.extents, tuple(ctx.dtypes[i] for i in positions))
        domains = [job.program.operands[i].domain for i in positions]
        inner, outer = saved[: len(saved) // 2], saved[len(saved) // 2 :]

        per_row = [i for i, output in enumerate(job.program.outputs) if given[i] and output.domain is Domain.TARGET]
        on_boundary = [each.index_select(0, pieces.rows) if i in per_row else each for i, each in enumerate(cotangents)]  # type: ignore[union-attr]
        boundary = backend.run(backward, (*outer, *on_boundary))
        returns = {
            position: exchange.start_return(gradient[len(pieces.near) :])
            for position, domain, gradient in zip(positions, domains, boundary, strict=True)
            if domain is Domain.SOURCE
        }
        # A parameter such as a bias gets a gradient even from rows without edges, which would count these twice.
        with _without_rows(cotangents, per_row if Domain.PARAM in domains else [], pieces.rows, inner) as cleared:
            interior = backend.run(backward._replace(structure=pieces.interior), (*inner, *cleared))
        for position, domain, *both in zip(positions, domains, interior, boundary, strict=True):
            gradient = _merge(domain, pieces, *both)
            gradients[position] = returns[position](gradient) if position in returns else gradient
        return None, None, None, *gradients


@contextmanager
def _without_rows(tensors: list[Any], chosen: list[int], rows: Tensor, others: Sequence[Any]) -> Iterator[list[Any]]:
    """The tensors, with these rows of the chosen ones zero. They are put back afterwards, which saves whole copies."""
    memories = [each.untyped_storage().data_ptr() for each in (*tensors, *others) if each is not None]
    cleared, removed = list(tensors), {}
    try:
        for i in chosen:
            if tensors[i].is_contiguous() and memories.count(tensors[i].untyped_storage().data_ptr()) == 1:
                cleared[i], removed[i] = tensors[i].data, tensors[i].index_select(0, rows)
            else:
                cleared[i] = tensors[i].clone(memory_format=torch.contiguous_format)
            cleared[i].index_fill_(0, rows, 0)
        yield cleared
    finally:
        for i, values in removed.items():
            cleared[i].index_copy_(0, rows, values)
