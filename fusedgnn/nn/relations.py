"""Typed edges as two graphs through their distinct (relation, target) pairs, and each relation's product between."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.backends import memory
from fusedgnn.backends.cpu import matmul
from fusedgnn.backends.selection import current_key
from fusedgnn.graph import Graph, internal
from fusedgnn.graph.structure import Structure, plain_tensors

_KEPT = 2  # typings of one graph; types that are drawn anew on each step must not pile up
_MARKS_PER_EDGE = 8  # up to here, marking pairs in a table of all possible ones is faster than sorting


class Pairs(NamedTuple):
    """The (relation, target) pairs that have an edge, ordered by relation."""

    types: Tensor  # a copy of those that the pairs were found for
    from_sources: Graph
    to_targets: Graph
    counts: list[int]  # of pairs, for each relation


def pairs_of(graph: Graph, types: Tensor, num_relations: int) -> Pairs | None:
    """None if a type is out of range. Types are compared by content, since a write need not change their version."""
    structure = internal.structure(graph)
    kept: list[Pairs] = structure.derived("relations", list)
    for pairs in tuple(kept):
        if len(pairs.counts) == num_relations and pairs.types.dtype == types.dtype and torch.equal(pairs.types, types):
            return pairs
    with plain_tensors():
        if len(types):
            lowest, highest = map(int, types.aminmax())
            if lowest < 0 or highest >= num_relations:
                return None
        pairs = _find_pairs(structure, types.clone(), num_relations)
    kept[:] = [pairs, *kept[: _KEPT - 1]]
    return pairs


def _find_pairs(structure: Structure, types: Tensor, num_relations: int) -> Pairs:
    device, stride = types.device, max(structure.num_targets, 1)
    sources, targets = torch.as_tensor(structure.stored, device=device)
    keys = types.long() * stride + targets
    if num_relations * stride <= _MARKS_PER_EDGE * len(keys):
        present = keys.new_zeros(num_relations * stride, dtype=torch.bool).index_fill_(0, keys, True)
        distinct, pair_of_edge = present.nonzero()[:, 0], present.cumsum(0, dtype=torch.int32).index_select(0, keys) - 1
    else:
        distinct, pair_of_edge = keys.unique(return_inverse=True)
    relations, count = distinct // stride, len(distinct)
    return Pairs(
        types,
        _graph(sources, pair_of_edge, structure.num_sources, count),
        _graph(torch.arange(count, device=device), distinct - relations * stride, count, structure.num_targets),
        relations.bincount(minlength=num_relations).tolist(),
    )


def _graph(sources: Tensor, targets: Tensor, *size: int) -> Graph:
    edges = torch.stack([sources.int(), targets.int()])
    return internal.graph(Structure(edges.numpy() if edges.is_cpu else edges, size[0], size[1]), edges.device)


def products(x: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
    """Each run of `counts[r]` rows times `weight[r]`, which is [in, out] or the diagonal's [blocks, in, out]."""
    return _Products.apply(x, weight, counts)


class _Products(torch.autograd.Function):
    """One node for all relations, which writes their results and gradients in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        ctx.counts, ctx.shape = counts, weight.shape
        return _multiply(x, weight, counts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), counts, shape = ctx.saved_tensors, ctx.counts, ctx.shape
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        transformed = not compat.is_plain_eager() or compat.is_legacy_batched(grad)
        if torch.is_grad_enabled() or transformed or compat.is_zero_tensor(grad):  # none of which can follow `out=`
            of_x = _composed_products(grad, weight.mT, counts) if needs_x else None
            return of_x, _composed_outer_products(x, grad, counts, shape) if needs_weight else None, None
        of_x = _multiply(grad, weight.mT, counts) if needs_x else None
        return of_x, _outer_products(x, grad, counts, shape) if needs_weight else None, None


def _runs(x: Tensor, counts: list[int], shape: torch.Size) -> tuple[Tensor, ...]:
    """Each relation's rows. For a weight of that shape in blocks, they are [blocks, rows, width of a block]."""
    if len(shape) == 3:
        return x.split_with_sizes(counts)
    return x.reshape(x.shape[0], shape[1], x.shape[1] // shape[1]).transpose(0, 1).split_with_sizes(counts, 1)


def _present(counts: list[int], *parts: tuple[Tensor, ...]) -> Iterator[list[Tensor]]:
    return (each for count, *each in zip(counts, *parts, strict=True) if count)


def _may_use_kernel(x: Tensor, other: Tensor, shape: torch.Size) -> bool:
    """The kernel checks nothing. Other back ends, and whatever counts torch's operations, must see the products."""
    alike = len(shape) == 3 and x.is_cpu and other.is_cpu and x.dtype is other.dtype
    plain = type(other) in (Tensor, torch.nn.Parameter) and type(x) is Tensor
    return alike and plain and current_key(x.device) == "cpu" and not compat.dispatch_depth()


def _multiply(x: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
    shape = weight.shape
    size = len(x), shape[-1] * (shape[1] if len(shape) == 4 else 1)
    out = memory.empty(size, x.dtype) if x.is_cpu else x.new_empty(size)
    own = _may_use_kernel(x, weight, shape)
    for rows, matrix, result in _present(counts, _runs(x, counts, shape), weight.unbind(), _runs(out, counts, shape)):
        if own and rows.shape[1] == len(matrix) and matmul.suits(rows, matrix):
            matmul.product(rows, matrix.T, into=result.zero_())
        elif len(shape) == 3:
            torch.mm(rows, matrix, out=result)
        else:  # a strided result would take the blocks one by one
            result.copy_(torch.bmm(rows, matrix))
    return out


def _outer_products(x: Tensor, grad: Tensor, counts: list[int], shape: torch.Size) -> Tensor:
    out, product = x.new_zeros(shape), torch.mm if len(shape) == 3 else torch.bmm
    own = _may_use_kernel(x, grad, shape)
    for rows, grads, result in _present(counts, _runs(x, counts, shape), _runs(grad, counts, shape), out.unbind()):
        if own and matmul.suits(rows, result):
            result.copy_(matmul.transposed_product(rows, grads))
        else:
            product(rows.mT, grads, out=result)
    return out


def _composed_products(x: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
    parts = [rows @ matrix for rows, matrix in zip(_runs(x, counts, weight.shape), weight.unbind(), strict=True)]
    if weight.dim() == 3:
        return torch.cat(parts)
    return torch.cat(parts, 1).transpose(0, 1).reshape(x.shape[0], weight.shape[1] * weight.shape[3])


def _composed_outer_products(x: Tensor, grad: Tensor, counts: list[int], shape: torch.Size) -> Tensor:
    runs = zip(_runs(x, counts, shape), _runs(grad, counts, shape), strict=True)
    return torch.stack([rows.transpose(-1, -2) @ grads for rows, grads in runs])
