"""Cover a set of axes with tiles of vectors, as loops and straight-line code."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass

from fusedgnn.codegen.c.blocks import Code, Term, fill, plus
from fusedgnn.program.expr import Axes, Axis


@dataclass(frozen=True, eq=False)
class Slot:
    """One vector: an index for each axis, of which `across` runs along the lanes."""

    index: Mapping[Axis, Term]
    across: Axis | None = None
    count: Term | None = None  # of lanes in use; None for all
    column: int = 0  # how many vectors come before it in its tile's row


def outer_indices(code: Code, axes: Axes, extents: Mapping[Axis, Term]) -> Iterator[dict[Axis, Term]]:
    """Open plain loops over `axes`, and yield once inside them."""
    with ExitStack() as loops:
        yield {axis: loops.enter_context(code.loop("i", 0, extents[axis])) for axis in axes}


def tiles(
    code: Code, axes: Axes, extents: Mapping[Axis, Term], lanes: int, most: int, fixed: Mapping[Axis, Term]
) -> Iterator[list[Slot]]:
    """Yield each distinct tile of at most `most` vectors while `code` is inside its loops, in memory order."""
    if not axes:
        yield [Slot(fixed)]
        return
    *outer, last = axes
    extent = extents[last]
    if isinstance(extent, int) and outer and (group := _group(extents[outer[-1]], most // -(-extent // lanes))) > 1:
        # Short rows, such as heads, share a tile.
        for index in outer_indices(code, tuple(outer[:-1]), extents):
            with code.loop("i", 0, extents[outer[-1]], group) as first:
                rows = [{**fixed, **index, outer[-1]: plus(first, row)} for row in range(group)]
                yield [slot for row in rows for slot in _known_run(row, last, 0, extent, lanes)]
        return
    for index in outer_indices(code, tuple(outer), extents):
        if isinstance(extent, int):
            yield from _known_tiles(code, {**fixed, **index}, last, extent, lanes, most)
        else:
            for span in _spans(code, last, extent, lanes, most):
                yield from span.tiles(code, {**fixed, **index})


def row_tiles(
    code: Code,
    rows: Callable[[], AbstractContextManager[None]],
    axes: Axes,
    extents: Mapping[Axis, Term],
    lanes: int,
    most: int,
) -> Iterator[list[Slot]]:
    """`tiles` inside the loop that `rows` opens, in any order. Tile sizes are chosen outside it, once for all rows."""
    if not axes or isinstance(extents[axes[-1]], int):
        with rows():
            yield from tiles(code, axes, extents, lanes, most, {})
        return
    for span in _spans(code, axes[-1], extents[axes[-1]], lanes, most):
        with rows():
            for index in outer_indices(code, axes[:-1], extents):
                yield from span.tiles(code, index)


def _group(extent: Term, most: int) -> int:
    return max((n for n in range(1, most + 1) if isinstance(extent, int) and extent % n == 0), default=1)


def _run(
    index: Mapping[Axis, Term], axis: Axis, start: Term, vectors: int, lanes: int, tail: Term | None
) -> list[Slot]:
    return [
        Slot({**index, axis: plus(start, v * lanes)}, axis, tail if v == vectors - 1 else None, v)
        for v in range(vectors)
    ]


def _known_run(index: Mapping[Axis, Term], axis: Axis, start: Term, size: int, lanes: int) -> list[Slot]:
    return _run(index, axis, start, -(-size // lanes), lanes, size % lanes or None)


def _known_tiles(
    code: Code, index: Mapping[Axis, Term], axis: Axis, extent: int, lanes: int, most: int
) -> Iterator[list[Slot]]:
    whole = extent - extent % (most * lanes)
    if whole:
        with code.loop("c", 0, whole, most * lanes) as start:
            yield _known_run(index, axis, start, most * lanes, lanes)
    if whole < extent:
        yield _known_run(index, axis, whole, extent - whole, lanes)


@dataclass(frozen=True)
class _Span:
    """A stretch of an axis whose extent is not compiled in, covered by tiles of one size."""

    axis: Axis
    start: Term
    stop: Term
    vectors: int
    lanes: int
    repeats: bool  # whether it may hold several tiles
    masked: bool

    def tiles(self, code: Code, index: Mapping[Axis, Term]) -> Iterator[list[Slot]]:
        step = self.vectors * self.lanes
        with code.loop("c", self.start, self.stop, step) if self.repeats else nullcontext(self.start) as start:
            left = fill("smaller({} - {}, LANES)", self.stop, start)
            count = code.let("const int", "tail", left) if self.masked else None
            yield _run(index, self.axis, start, self.vectors, self.lanes, count)


def _spans(code: Code, axis: Axis, extent: Term, lanes: int, most: int) -> Iterator[_Span]:
    """Yield each span while `code` is inside the test that it is not empty.

    Whole tiles come first, then tiles of half the size in turn, then single masked vectors. So the code is about twice
    that of one tile, and a width that is a power of two still needs one size of tile.
    """
    most = most if axis.wide else 1
    done: Term = 0
    sizes = [most >> halvings for halvings in range(max(most.bit_length() - 1, 1))]
    for vectors, masked in (*((size, False) for size in sizes), (1, True)):
        stop = extent if masked else code.let("const int64_t", "whole", fill("{} & -{}", extent, vectors * lanes))
        with code.block(f"if ({done} < {stop})"):
            # Local, so that no load is hoisted out of the block that proves it in bounds.
            start = code.local(str(done))
            yield _Span(axis, start, stop, vectors, lanes, most > 1 if masked else vectors == most, masked)
        done = stop
