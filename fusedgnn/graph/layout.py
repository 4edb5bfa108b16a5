"""Edges grouped by the nodes of one side (CSR), as kernels read them. `csrc/call.h` describes the fields."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import torch

from fusedgnn.native import ffi, runtime, usable_threads

# Fixed, like every other block that partial sums are formed over, so that the thread count changes no result.
MAX_CHUNKS = 1024
FEW_EDGES = 1 << 16  # for these, saving memory costs more time than it is worth


def pointer(array: np.ndarray | None) -> Any:
    c = ffi()
    return c.NULL if array is None else c.cast("void *", c.from_buffer(array))


class Layout:
    def __init__(
        self,
        offsets: np.ndarray,
        neighbours: np.ndarray,
        edge_ids: np.ndarray | None,
        knows_edge_ids: bool,
        row_ids: np.ndarray | None = None,
    ) -> None:
        self.offsets = offsets
        self.neighbours = neighbours
        self.edge_ids = edge_ids
        self.knows_edge_ids = knows_edge_ids
        self.row_ids = row_ids
        self.num_rows = len(offsets) - 1
        self.num_edges = int(offsets[-1])
        self.passes = 0  # of kernels that would have gained from a better visit order

    @classmethod
    def group(
        cls, rows: np.ndarray, columns: np.ndarray, num_rows: int, loops: int, with_ids: bool, twin: Layout | None
    ) -> Layout:
        """Group edges by row, in linear time. `twin` is the transpose, whose arrays a symmetric graph shares."""
        c = runtime()
        room = len(rows) + loops + c.FG_PADDING
        offsets, neighbours = np.empty(num_rows + 1, np.int64), np.empty(room, np.int32)
        ids = np.empty(room, np.int64) if with_ids else None
        in_order = ffi().new("int *")
        given = pointer(rows), pointer(columns), len(rows), num_rows, loops
        arrays = pointer(offsets), pointer(neighbours), pointer(ids)
        used = c.fg_group_edges(*given, *arrays, in_order, usable_threads(torch.get_num_threads()))
        neighbours = neighbours[: used + c.FG_PADDING]
        if twin and np.array_equal(twin.offsets, offsets) and np.array_equal(twin.neighbours, neighbours):
            offsets, neighbours = twin.offsets, twin.neighbours
        return cls(offsets, neighbours, None if in_order[0] else ids, with_ids or bool(in_order[0]))

    @cached_property
    def struct(self) -> Any:
        """This layout as an `fg_layout *`, valid while the layout lives."""
        c, most_hubs = ffi(), self.num_edges // runtime().FG_SEGMENT + 1
        room = c.new("int64_t[]", MAX_CHUNKS + 2 * most_hubs + 6)
        struct = c.new("fg_layout *", [*map(pointer, (self.offsets, self.neighbours, self.edge_ids, self.row_ids))])
        runtime().fg_share_work(struct, self.num_rows, MAX_CHUNKS, most_hubs, room)
        # Threads that race here each make one, and may be running a kernel on it when the last replaces it.
        self.__dict__.setdefault("_alive", []).append((struct, room))
        return struct

    def reordered(self, order: np.ndarray, with_ids: bool) -> Layout:
        """The same rows, visited in another order."""
        offsets, neighbours = np.empty_like(self.offsets), np.empty_like(self.neighbours)
        ids = np.empty(len(neighbours), np.int64) if with_ids else None
        old = pointer(self.offsets), pointer(self.neighbours), pointer(self.edge_ids)
        runtime().fg_reorder_rows(*old, pointer(order), self.num_rows, *map(pointer, (offsets, neighbours, ids)))
        return Layout(offsets, neighbours, ids, with_ids, order)


class PackedLayout(Layout):
    """A small graph's, with its edge ids. A fresh batch is used once, so Python sees its arrays only if it asks."""

    knows_edge_ids, row_ids, passes = True, None, 0

    def __init__(self, edges: np.ndarray, by_target: bool, num_rows: int, loops: int) -> None:
        c, pack = ffi(), runtime().fg_pack_layout
        given = (
            c.from_buffer("int32_t[]", np.ascontiguousarray(edges)),
            edges.shape[1],
            by_target,
            num_rows,
            loops,
            MAX_CHUNKS,
        )
        self.struct = c.new("fg_layout[]", pack(*given, c.NULL))
        self.num_rows, self.num_edges = num_rows, pack(*given, self.struct)

    def __getattr__(self, name: str) -> np.ndarray | None:
        if name not in ("offsets", "neighbours", "edge_ids"):
            raise AttributeError(name)
        count = self.num_rows + 1 if name == "offsets" else self.num_edges + runtime().FG_PADDING
        start, dtype = getattr(self.struct[0], name), np.dtype(np.int32 if name == "neighbours" else np.int64)
        array = np.frombuffer(ffi().buffer(start, count * dtype.itemsize), dtype).copy() if start else None
        return vars(self).setdefault(name, array)
