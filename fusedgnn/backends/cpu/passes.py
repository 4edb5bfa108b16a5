"""Everything about a pass that is known from types and extents alone, worked out once."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch

from fusedgnn.backends.buffers import Buffer, lookups
from fusedgnn.backends.protocol import Job, accumulation_dtype
from fusedgnn.codegen.c import DEFAULT_TILE, Variant, kernel_source
from fusedgnn.native import Kernel, Target, Unavailable, carried, load_kernel
from fusedgnn.native.sources import kernel_symbol
from fusedgnn.program import dump
from fusedgnn.program.expr import SIDES, Domain, Expr
from fusedgnn.program.form import Program
from fusedgnn.program.passes import split

_STORAGE = {torch.bfloat16: "bf16", torch.float16: "f16", torch.int64: "int64_t"}
Extents = tuple[int | None, ...] | None  # those that are compiled in


@dataclass(frozen=True, eq=False)
class TypedPass:
    program: Program
    side: Domain
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    extents: tuple[int, ...]
    real: torch.dtype
    target: Target

    @cached_property
    def far_side(self) -> Domain:
        return Domain.SOURCE if self.side is Domain.TARGET else Domain.TARGET

    @cached_property
    def gathered(self) -> tuple[int, ...]:
        """The wide inputs that are read at each edge's far end: most of the pass's memory traffic."""
        return tuple(i for i, b in enumerate(self.inputs) if b.value.domain is self.far_side and b.value.wide)

    @cached_property
    def edge_work(self) -> int:
        """About how many values it loads or computes for each edge."""
        extents = dict(zip(self.program.axes, self.extents, strict=True))
        per_edge = [value for value in self.program.nodes if value.domain not in (self.side, Domain.PARAM)]
        return min(8 + sum(math.prod(map(extents.__getitem__, value.axes)) for value in per_edge), 1 << 24)

    @cached_property
    def needs_edge_ids(self) -> bool:
        values = (*self.program.operands, *self.program.outputs)
        return any(v.domain is Domain.EDGE for v in values) or any(v.op == "uniform" for v in self.program.nodes)

    @cached_property
    def sums_over_rows(self) -> bool:
        return any(output.op in ("total", "scatter") for output in self.program.outputs)

    @cached_property
    def may_reorder(self) -> bool:
        """A sum over all rows would round differently in another order."""
        return bool(self.gathered) and not self.sums_over_rows

    @cached_property
    def lookups(self) -> tuple[tuple[int, int], ...]:
        return lookups(self.program)

    @cached_property
    def splits_into_panels(self) -> bool:
        """Whether every column is computed from the same column of the inputs alone."""
        mixes = self.sums_over_rows or any(value.op in ("fold", "uniform") for value in self.program.nodes)
        return len(self.extents) == 1 and bool(self.gathered) and not mixes

    @cached_property
    def streamed(self) -> tuple[Buffer, ...]:
        """The outputs that may bypass the cache: all that the kernel would stream, or none."""
        wide = tuple(b for b in self.outputs if b.value.wide and b.value.domain in SIDES and b.dtype is self.real)
        return wide if all(b.item[-1] * self.real.itemsize % 64 == 0 for b in wide) else ()

    def variant(self, tile: int, extents: Extents, prefetch: bool, contiguous: bool = False) -> Variant:
        storage = tuple(_STORAGE.get(buffer.dtype, "real") for buffer in (*self.inputs, *self.outputs))
        return Variant(self.target, 8 * self.real.itemsize, storage, tile, extents or None, prefetch, contiguous)


@lru_cache(maxsize=4096)
def source_of(program: Program, side: Domain, variant: Variant) -> str:
    source = kernel_source(program, side, variant)
    dump.write(f"kernel_{program.digest}", "c", lambda: source)
    return source


@lru_cache(maxsize=4096)
def kernel_of(step: TypedPass, tile: int, extents: Extents, prefetch: bool, contiguous: bool = False) -> Kernel:
    if extents is not None:
        with suppress(Unavailable):  # a broken compiler still leaves the prebuilt kernel, with the same results
            variant = step.variant(tile, extents, prefetch, contiguous)
            return load_kernel(source_of(step.program, step.side, variant), step.target)
        tile, extents, prefetch = DEFAULT_TILE, None, True
    return load_kernel(source_of(step.program, step.side, step.variant(tile, extents, prefetch)), step.target)


def carried_sources(step: TypedPass, has_fixed_extents: bool, contiguous: bool) -> list[str]:
    """The kernels that serve a graph of any size at full speed, for a model to carry."""
    variants = [step.variant(DEFAULT_TILE, step.extents, prefetch, contiguous) for prefetch in (False, True)]
    if not has_fixed_extents:
        variants.append(step.variant(DEFAULT_TILE, None, True))
    return [source_of(step.program, step.side, variant) for variant in variants]


def carried_kernel(step: TypedPass, prefetch: bool, contiguous: bool) -> Kernel | None:
    """One for strided inputs serves the others too."""
    for flag in (True, False)[not contiguous :] if carried.LIBRARIES else ():
        source = source_of(step.program, step.side, step.variant(DEFAULT_TILE, step.extents, prefetch, flag))
        if kernel_symbol(source, step.target) in carried.LIBRARIES:
            with suppress(Unavailable):
                return load_kernel(source, step.target)
    return None


def typed_passes(job: Job, operand_dtypes: tuple[torch.dtype | None, ...], target: Target) -> tuple[TypedPass, ...]:
    return _typed_passes(job.program, job.extents, operand_dtypes + job.dtypes, target)


@lru_cache(maxsize=4096)
def _typed_passes(
    program: Program, extents: tuple[int, ...], dtypes: tuple[torch.dtype | None, ...], target: Target
) -> tuple[TypedPass, ...]:
    real = accumulation_dtype([dtype for dtype in dtypes if dtype])
    extent_of = dict(zip(program.axes, extents, strict=True))

    def buffer(value: Expr, slot: int) -> Buffer:
        return Buffer.of(value, dtypes[slot] if slot < len(dtypes) else real, real, extent_of)

    return tuple(
        TypedPass(
            each.program,
            each.side,
            each.reads,
            each.writes,
            tuple(map(buffer, each.program.operands, each.reads)),
            tuple(map(buffer, each.program.outputs, each.writes)),
            tuple(extent_of[axis] for axis in each.program.axes),
            real,
            target,
        )
        for each in split(program)
    )
