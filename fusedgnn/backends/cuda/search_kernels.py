"""One level of a search. A warp takes ITEMS runs of edges, with LANES threads each."""
# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def _edges_of(rows, starts, lengths, items, count, ITEMS: tl.constexpr):
    nth = tl.program_id(0).to(tl.int64) * ITEMS + tl.arange(0, ITEMS)[:, None]
    live = nth < count
    item = tl.load(items + nth, live, 0)
    start = tl.load(starts + item, live, 0).to(tl.int64)
    return tl.load(rows + item, live, 0), start, start + tl.load(lengths + item, live, 0)


@triton.jit(do_not_specialize=["count"])
def top_down(
    rows, starts, lengths, items, count, offsets, neighbours, visited, offers, ITEMS: tl.constexpr, LANES: tl.constexpr
):
    """Offers each unreached neighbour the node's id."""
    node, start, end = _edges_of(rows, starts, lengths, items, count, ITEMS)
    while tl.max(end - start) > 0:
        position = start + tl.arange(0, LANES)[None, :]
        far = tl.load(neighbours + position, position < end, 0)
        unreached = tl.load(visited + far, position < end, 1) == 0
        # The least of some integers is the same in any order.
        tl.atomic_min(offers + far, tl.where(unreached, node, 0).to(tl.int32), unreached, sem="relaxed")
        start += LANES


@triton.jit(do_not_specialize=["count"])
def bottom_up(
    rows, starts, lengths, items, count, offsets, neighbours, visited, offers, ITEMS: tl.constexpr, LANES: tl.constexpr
):
    """Offers the node the place, within its row, of the first edge from a reached node."""
    node, start, end = _edges_of(rows, starts, lengths, items, count, ITEMS)
    row_start = tl.load(offsets + node)
    while tl.max(end - start) > 0:
        position = start + tl.arange(0, LANES)[None, :]
        reached = tl.load(visited + tl.load(neighbours + position, position < end, 0), position < end, 0) != 0
        first = tl.min(tl.where(reached, position, end), 1, keep_dims=True)
        tl.atomic_min(offers + node, (first - row_start).to(tl.int32), first < end, sem="relaxed")
        start = tl.where(first < end, end, start + LANES)
