"""Visit rows community by community, so that the features they gather are still in the cache. No data moves."""

import numpy as np

from fusedgnn.graph.layout import Layout, pointer
from fusedgnn.graph.structure import Structure
from fusedgnn.native import runtime

LARGEST_COMMUNITY = 8192  # nodes, whose features should fit a cache together
_LEAST_GAIN = 0.2  # share of the edges that communities must keep close, beyond what the given order does
# Finding the order costs about what it saves in this many passes. Waiting that long at most doubles the best cost.
PASSES_TO_REPAY = 12


def ordered_layout(structure: Structure, side: str, edge_ids: bool, now: bool = False) -> Layout:
    """The layout in community order, once the graph has been used enough (or `now`) and if it has communities."""
    layout = structure.layout(side, edge_ids)
    if structure.num_sources != structure.num_targets:
        return layout
    if not structure.has("order"):
        layout.passes += 1
        if layout.passes < PASSES_TO_REPAY and not now:
            return layout
    order = structure.derived("order", lambda: _community_order(layout))
    if order is None:
        return layout
    return structure.derived(("ordered", side, edge_ids), lambda: layout.reordered(order, edge_ids))


def _community_order(layout: Layout) -> np.ndarray | None:
    order = np.empty(layout.num_rows, np.int32)
    edges = pointer(layout.offsets), pointer(layout.neighbours)
    inside = runtime().fg_community_order(*edges, layout.num_rows, LARGEST_COMMUNITY, pointer(order))
    if inside < 0:
        raise MemoryError("not enough memory to look for communities")
    return order if inside >= _share_already_close(layout) + _LEAST_GAIN else None


def _share_already_close(layout: Layout) -> float:
    sample = np.arange(0, layout.num_edges, layout.num_edges // 4096 + 1)
    rows = np.searchsorted(layout.offsets, sample, side="right") - 1
    return float(np.count_nonzero(abs(layout.neighbours[sample] - rows) < LARGEST_COMMUNITY // 2)) / max(len(rows), 1)
