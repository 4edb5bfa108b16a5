"""Group edges by row without a sort: count each row's edges, give each row its room, and put each edge in its place.

The atomic counters make the order of a row's edges vary from run to run. All arrays begin as -1, counters too.
"""
# mypy: ignore-errors

import triton
import triton.language as tl

_COUNTS = ["given", "count", "near_at", "far_at", "segments"]


@triton.jit
def _edges(ends, given, count, near_at, far_at, LOOPS: tl.constexpr, BLOCK: tl.constexpr):
    """Ids from `given` up to `count` are the added loops, which replace the given ones."""
    edge = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    listed = edge < given
    near = tl.where(listed, tl.load(ends + near_at + edge, listed, 0), edge - given)
    far = tl.where(listed, tl.load(ends + far_at + edge, listed, 0), edge - given)
    present = edge < count
    if LOOPS:
        present = present & ((near != far) | (edge >= given))
    return edge, near, far, present


@triton.jit
def _reserve(counter, sizes):
    return tl.atomic_add(counter, tl.sum(sizes), sem="relaxed") + 1 + tl.cumsum(sizes, 0) - sizes


@triton.jit(do_not_specialize=_COUNTS[:4])
def count_edges(ends, given, count, near_at, far_at, degrees, ranks, LOOPS: tl.constexpr, BLOCK: tl.constexpr):
    edge, near, _, present = _edges(ends, given, count, near_at, far_at, LOOPS, BLOCK)
    tl.store(ranks + edge, tl.atomic_add(degrees + near, 1, present, sem="relaxed") + 1, present)


@triton.jit(do_not_specialize=["count", "segments"])
def place_rows(
    count,
    segments,
    counters,
    degrees,
    first_pieces,
    rows,
    starts,
    lengths,
    hub_rows,
    hub_starts,
    hub_lengths,
    SEGMENT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = row < count
    degree = tl.load(degrees + row, live, -1) + 1
    is_hub = degree > SEGMENT
    pieces = tl.where(is_hub, (degree + SEGMENT - 1) // SEGMENT, 0)
    start, first = _reserve(counters, degree), _reserve(counters + 1, pieces)
    hub = _reserve(counters + 2, is_hub.to(tl.int32))
    tl.store(first_pieces + row, first, is_hub)
    tl.store(rows + segments + row, tl.where(is_hub, -1, row), live)
    tl.store(starts + segments + row, start, live)
    tl.store(lengths + segments + row, tl.where(is_hub, 0, degree), live)
    tl.store(hub_rows + hub, row, is_hub)
    tl.store(hub_starts + hub, first, is_hub)
    tl.store(hub_lengths + hub, pieces, is_hub)
    tl.debug_barrier()  # threads may hold the same row, and all must have read it
    tl.store(degrees + row, degree, live)


@triton.jit(do_not_specialize=_COUNTS)
def place_edges(
    ends,
    given,
    count,
    near_at,
    far_at,
    segments,
    degrees,
    ranks,
    first_pieces,
    rows,
    starts,
    lengths,
    neighbours,
    edge_ids,
    LOOPS: tl.constexpr,
    SEGMENT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    edge, near, far, present = _edges(ends, given, count, near_at, far_at, LOOPS, BLOCK)
    rank, degree = tl.load(ranks + edge, present, 0), tl.load(degrees + near, present, 0)
    position = tl.load(starts + segments + near, present, 0) + rank
    tl.store(neighbours + position, far, present)
    tl.store(edge_ids + position, edge, present)
    begins = present & (degree > SEGMENT) & (rank % SEGMENT == 0)
    piece = tl.load(first_pieces + near, begins, 0) + rank // SEGMENT
    tl.store(rows + piece, near, begins)
    tl.store(starts + piece, position, begins)
    tl.store(lengths + piece, tl.minimum(degree - rank, SEGMENT), begins)
