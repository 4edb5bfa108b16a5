"""One level of a search. A warp takes NODES nodes with LANES threads each; one lane is the thread-centric scheme."""
# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def _edges_of(offsets, nodes, count, NODES: tl.constexpr):
    item = tl.program_id(0).to(tl.int64) * NODES + tl.arange(0, NODES)[:, None]
    node = tl.load(nodes + item, item < count, 0)
    return node, tl.load(offsets + node, item < count, 0), tl.load(offsets + node + 1, item < count, 0)


@triton.jit(do_not_specialize=["count"])
def top_down(offsets, neighbours, nodes, count, visited, offers, NODES: tl.constexpr, LANES: tl.constexpr):
    node, start, end = _edges_of(offsets, nodes, count, NODES)
    while tl.max(end - start) > 0:
        position = start + tl.arange(0, LANES)[None, :]
        far = tl.load(neighbours + position, position < end, 0)
        unreached = tl.load(visited + far, position < end, 1) == 0
        # The least of some integers is the same in any order.
        tl.atomic_min(offers + far, tl.where(unreached, node, 0).to(tl.int32), unreached, sem="relaxed")
        start += LANES


@triton.jit(do_not_specialize=["count"])
def bottom_up(offsets, neighbours, nodes, count, visited, offers, NODES: tl.constexpr, LANES: tl.constexpr):
    node, start, end = _edges_of(offsets, nodes, count, NODES)
    while tl.max(end - start) > 0:
        position = start + tl.arange(0, LANES)[None, :]
        reached = tl.load(visited + tl.load(neighbours + position, position < end, 0), position < end, 0) != 0
        first = tl.min(tl.where(reached, position, end), 1, keep_dims=True)
        tl.store(offers + node, tl.load(neighbours + first, first < end, 0), first < end)
        start = tl.where(first < end, end, start + LANES)
