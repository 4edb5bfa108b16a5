"""Breadth-first search in C."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedgnn.backends import memory
from fusedgnn.backends.search import DIRECTIONS, Frontier
from fusedgnn.graph.layout import Layout, pointer
from fusedgnn.graph.structure import Structure
from fusedgnn.native import runtime, usable_threads


def _layouts(structure: Structure, bottom_up: bool) -> list[Layout]:
    return [structure.layout(side) for side in ("source", "target" if bottom_up else "source")]


def _adjacency(layout: Layout) -> tuple[Any, Any]:
    return pointer(layout.offsets), pointer(layout.neighbours)


def whole_search(structure: Structure, source: int, direction: str) -> tuple[Tensor, Tensor, np.ndarray]:
    """`backends.search.search` with the loop in C: a road network has thousands of tiny levels."""
    nodes, layouts = structure.num_sources, _layouts(structure, direction != "top-down")
    distance, parent = (memory.empty((nodes,), torch.int64) for _ in range(2))
    trace, threads = np.empty((nodes, 3), np.int64), usable_threads(torch.get_num_threads())
    results = map(pointer, (distance.numpy(), parent.numpy(), trace))
    levels = runtime().fg_bfs(*map(_adjacency, layouts), nodes, source, DIRECTIONS.index(direction), threads, *results)
    if levels < 0:
        raise MemoryError("not enough memory for the search")
    return distance, parent, trace[:levels].copy()


class CpuSearcher:
    def __init__(self, structure: Structure) -> None:
        self.structure, nodes = structure, structure.num_sources
        self.parent, self.distance = np.full(nodes, -1, np.int64), np.empty(nodes, np.int64)
        self.visited, self.queue = np.zeros(2 * (nodes // 64 + 1), np.uint64), np.empty(nodes + 1, np.int32)

    def visit(self, nodes: Tensor) -> None:
        ids = nodes.contiguous().numpy()
        runtime().fg_bfs_visit(pointer(ids), len(ids), pointer(self.parent), pointer(self.visited))

    def expand(self, frontier: Frontier) -> tuple[Tensor, Tensor]:
        layouts, count = _layouts(self.structure, frontier.bottom_up), len(frontier.nodes)
        self.queue[:count] = frontier.nodes.numpy()
        level = (len(self.parent), count, frontier.bottom_up, frontier.work, usable_threads(torch.get_num_threads()))
        state = pointer(self.distance), pointer(self.parent), pointer(self.visited), pointer(self.queue)
        found = self.queue[count : runtime().fg_bfs_level(*map(_adjacency, layouts), *level, *state)].astype(np.int64)
        return torch.from_numpy(found), torch.from_numpy(self.parent[found])
