"""Cover a set of axes with tiles of vectors, as loops and straight-line code."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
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
    """Whole tiles, then one variant for each number of vectors that may remain, its last one partial."""
    whole = code.let("const int64_t", "whole", fill("{0} - {0} % {1}", extent, most * lanes))
    with code.loop("c", 0, whole, most * lanes) as start:
        yield _run(index, axis, start, most, lanes, None)
    left = code.let("const int64_t", "left", fill("({} - {} + LANES - 1) / LANES", extent, whole))
    tail = code.let("const int", "tail", fill("({} - 1) % LANES + 1", extent))
    # Widths are most often powers of two, which get variants with no mask.
    exact = [vectors for vectors in (2, 4) if vectors < most]
    cases = dict.fromkeys(range(1, most + 1), tail) | {-vectors: None for vectors in exact}
    choice = "".join(f"{extent} - {whole} == {vectors * lanes} ? {-vectors} : " for vectors in exact)
    with code.block(f"switch ({choice}{left})"):
        for label, count in cases.items():
            with code.block(f"case {label}:"):
                # Local, so that no load is hoisted out of the case that proves it in bounds.
                yield _run(index, axis, code.local(whole.text), abs(label), lanes, count)
                code.line("break;")
