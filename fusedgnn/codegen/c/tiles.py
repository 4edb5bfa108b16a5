"""Cover a set of axes with tiles of vectors, as loops and straight-line code."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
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
            yield from _any_tiles(code, {**fixed, **index}, last, extent, lanes, most if last.wide else 1)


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


def _any_tiles(
    code: Code, index: Mapping[Axis, Term], axis: Axis, extent: Term, lanes: int, most: int
) -> Iterator[list[Slot]]:
    """Whole tiles, then tiles of half the size in turn, then single masked vectors.

    So the code is only twice that of one tile, and a width that is a power of two still needs one size of tile.
    """
    done: Term = 0
    for vectors in (most >> halvings for halvings in range(max(most.bit_length() - 1, 1))):
        stop = code.let("const int64_t", "whole", fill("{} & -{}", extent, vectors * lanes))
        with code.loop("c", done, stop, vectors * lanes) if vectors == most else _once(code, done, stop) as start:
            yield _run(index, axis, start, vectors, lanes, None)
        done = stop
    with code.loop("c", done, extent, lanes) if most > 1 else _once(code, done, extent) as start:
        count = code.let("const int", "tail", fill("smaller({} - {}, LANES)", extent, start))
        yield _run(index, axis, start, 1, lanes, count)


@contextmanager
def _once(code: Code, start: Term, stop: Term) -> Iterator[Term]:
    """A loop that is known to run at most once."""
    with code.block(f"if ({start} < {stop})"):
        # Local, so that no load is hoisted out of the block that proves it in bounds.
        yield code.local(str(start))
