"""How much of each axis a thread block holds at once. Triton's tensors have powers of two for sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from fusedgnn.program.expr import Axes, Axis, Domain, Expr
from fusedgnn.program.form import Program
from fusedgnn.program.rules import folded_axes

_LARGEST_ITEM = 512  # values; a warp holds them in 16 registers per thread
_PANEL = 128  # values; one 16-byte load for each thread of a warp
_NARROWEST_PANEL = 32  # of the last axis; less would waste part of a cache line
_HEADS_AT_ONCE = 8
_NARROWEST_MATRIX = 16  # that a tensor core takes
WIDEST_MATRIX = 128  # The compiler reports that a wider one spills
MATRICES = ("product", "outer")


class Tile(NamedTuple):
    """A thread block takes `rows` rows, and in each step `edges` edges of each."""

    rows: int
    edges: int


def padded(extent: int) -> int:
    return 1 << (extent - 1).bit_length()


def matrix_axes(value: Expr) -> tuple[Axes, Axes]:
    """The rows and the columns of a product's weight, or of an outer product."""
    weight = value if value.domain is Domain.PARAM else value.args[1]
    return value.attr, tuple(axis for axis in weight.axes if axis not in value.attr)


def matrix_blocks(axes: Axes, extents: Mapping[Axis, int]) -> dict[Axis, int]:
    blocks = {axis: padded(extents[axis]) for axis in axes}
    blocks[axes[-1]] *= max(_NARROWEST_MATRIX // math.prod(blocks.values()), 1)
    return blocks


def fold_chunks(fold: Expr, extents: Mapping[Axis, int]) -> dict[Axis, int]:
    """How much of each folded axis is taken in one step.

    This sets the order of the sum, so it depends on the fold alone: the gradient of a max compares messages that
    another kernel computed.
    """
    beside = math.prod(padded(extents[axis]) for axis in fold.axes if axis.wide)
    room = _LARGEST_ITEM // min(beside, _PANEL) if fold.args[0].wide else _HEADS_AT_ONCE
    chunks = {}
    for axis in sorted(folded_axes(fold), reverse=True):
        chunks[axis] = min(padded(extents[axis]), room)
        room //= chunks[axis]
    return chunks


def fold_is_looped(fold: Expr, extents: Mapping[Axis, int]) -> bool:
    return any(size < extents[axis] for axis, size in fold_chunks(fold, extents).items())


class Tiling:
    """The axes of a stage's outputs are cut into `blocks`. Each combination of blocks is a panel of the grid.

    A kernel with matrix products holds every axis whole.
    """

    def __init__(self, program: Program, extents: Mapping[Axis, int]) -> None:
        self.program, self.extents = program, extents
        self.matrices = [value for value in program.nodes if value.op in MATRICES]
        if self.matrices:
            self.blocks = {axis: padded(extents[axis]) for axis in program.axes}
            for axes in (axes for value in self.matrices for axes in matrix_axes(value)):
                self.blocks |= {a: max(size, self.blocks[a]) for a, size in matrix_blocks(axes, extents).items()}
            self.counts, self.panels = dict.fromkeys(self.blocks, 1), 1
            self.item = max(math.prod(self.blocks[a] for a in v.axes) for v in program.nodes if v.domain != "param")
            return
        self.blocks = {axis: padded(extents[axis]) for output in program.outputs for axis in output.axes}
        folded = {axis for value in program.nodes if value.op == "fold" for axis in folded_axes(value)}
        # Each panel repeats the folds over its axes, so those axes are cut last and least.
        for axis in sorted(self.blocks, key=lambda axis: (axis in folded, axis)):
            least = _NARROWEST_PANEL if axis == max(self.blocks) and axis.wide else 1
            limit = _LARGEST_ITEM if folded else _PANEL
            while self.blocks[axis] > least and self.largest_item(axis) > limit:
                self.blocks[axis] //= 2
        self.counts = {axis: -(-extents[axis] // size) for axis, size in sorted(self.blocks.items())}
        self.panels = math.prod(self.counts.values())
        self.item = self.largest_item()

    def largest_item(self, having: Axis | None = None) -> int:
        """The most values that the kernel holds of one item; or of one that spans the block of a certain axis."""
        largest, seen = 1, set()
        stack = [(output, self.blocks, frozenset[Axis]()) for output in self.program.outputs]
        while stack:
            value, sizes, inner = stack.pop()
            spans = having is None or (having in value.axes and having not in inner)
            key = (value, tuple(sizes[axis] for axis in value.axes), spans)
            if key in seen:
                continue
            seen.add(key)
            largest = max(largest, math.prod(key[1]) * spans)
            chunks = fold_chunks(value, self.extents) if value.op == "fold" else {}
            stack.extend((arg, sizes | chunks, inner.union(chunks)) for arg in value.args)
        return largest
