"""Everything about a kernel that is known from types and extents alone, worked out once."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch

from fusedgnn.backends.buffers import Buffer
from fusedgnn.backends.protocol import accumulation_dtype
from fusedgnn.codegen.triton import Stage, Tile, Tiling, kernel_source, stages_of
from fusedgnn.codegen.triton.kernel import partial_places
from fusedgnn.native import Unavailable
from fusedgnn.program import dump
from fusedgnn.program.expr import SIDES, Axis, Domain
from fusedgnn.program.form import Program
from fusedgnn.program.passes import split

_MOST_PANELS = 65535  # of a grid's second dimension


@dataclass(frozen=True, eq=False)
class TypedStage:
    """A stage, with slots of the whole program."""

    stage: Stage
    tiling: Tiling
    reads: tuple[Hashable, ...]  # None for a degree
    writes: tuple[Hashable, ...]
    table: tuple[Hashable, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    real: torch.dtype
    fixed_order: bool

    @cached_property
    def extents(self) -> tuple[int, ...]:
        return tuple(self.tiling.extents[axis] for axis in self.stage.program.axes)

    @cached_property
    def totals(self) -> tuple[int, ...]:
        return tuple(i for i, buffer in enumerate(self.outputs) if buffer.value.op == "total")

    @cached_property
    def partial_size(self) -> int:
        """The values that a piece of a hub hands on."""
        extents = self.tiling.extents
        return partial_places(math.prod(extents[axis] for axis in each.axes) for each in self.stage.partials)[-1]

    @cached_property
    def plain_sum(self) -> tuple[int, int | None] | None:
        """If this is a sparse matrix times a dense one: the positions of the dense one and of the weights."""
        program, side = self.stage.program, self.stage.side
        output = program.outputs[0]
        if len(program.outputs) > 1 or side not in SIDES or (output.op, output.attr) != ("reduce", "sum"):
            return None
        if any(buffer.dtype is not self.real for buffer in (*self.inputs, *self.outputs)):
            return None
        term = output.args[0]
        dense, *weights = sorted(term.args if term.op == "mul" else [term], key=lambda factor: not factor.axes)
        if dense.op != "operand" or dense.domain is side or dense.domain not in SIDES or not dense.axes:
            return None
        if any((weight.op, weight.domain, weight.axes) != ("operand", Domain.EDGE, ()) for weight in weights):
            return None
        return program.operands.index(dense), program.operands.index(weights[0]) if weights else None


@lru_cache(maxsize=4096)
def source_of(step: TypedStage, tile: Tile, finishing: bool) -> str:
    source = kernel_source(step.stage, step.tiling, tile, 8 * step.real.itemsize, step.fixed_order, finishing)
    dump.write(f"kernel_{step.stage.program.digest}", "py", lambda: source)
    return source


def checked_tiling(program: Program, extents: dict[Axis, int]) -> Tiling:
    if (tiling := Tiling(program, extents)).panels > _MOST_PANELS:
        raise Unavailable(f"features of shape {list(extents.values())} are too large for a GPU kernel")
    return tiling


@lru_cache(maxsize=4096)
def typed_stages(
    program: Program, extents: tuple[int, ...], dtypes: tuple[torch.dtype | None, ...]
) -> tuple[TypedStage, ...]:
    """`dtypes` are those of the operands, then of the outputs."""
    real = accumulation_dtype([dtype for dtype in dtypes if dtype])
    extent_of, dtype_of = dict(zip(program.axes, extents, strict=True)), dict[Hashable, object](enumerate(dtypes))
    steps = []
    for number, each in enumerate(split(program)):
        outer: dict[int | None, Hashable] = {None: None, **dict(enumerate((*each.reads, *each.writes)))}
        for stage in stages_of(each.program, each.side, extent_of):
            tiling = checked_tiling(stage.program, extent_of)
            reads, writes, table = (
                tuple(outer.get(slot, (number, slot)) for slot in slots)
                for slots in (stage.reads, stage.writes, stage.table or ())
            )
            inputs, outputs = (
                tuple(Buffer.of(v, dtype_of.get(slot), real, extent_of) for v, slot in zip(values, slots, strict=True))  # type: ignore[arg-type]
                for values, slots in (
                    (stage.program.operands, reads),
                    (stage.program.outputs, writes),
                )
            )
            buffers = inputs, outputs
            steps.append(
                TypedStage(stage, tiling, reads, writes, table, *buffers, real, program.compares_rounded_values)
            )
    return tuple(steps)
