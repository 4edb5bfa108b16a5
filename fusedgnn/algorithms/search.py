"""Breadth-first search."""

import operator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from fusedgnn.algorithms.arguments import square_structure
from fusedgnn.backends import memory
from fusedgnn.backends.log import record
from fusedgnn.graph import Graph
from fusedgnn.graph.layout import pointer
from fusedgnn.native import ffi, runtime, usable_threads
from fusedgnn.ops.run import check_choice

DIRECTIONS = ("top-down", "bottom-up", "auto")  # in the order of csrc/runtime/bfs.h


class Level(NamedTuple):
    """The nodes at one distance, the edges that leave them, and the direction in which the next level was found."""

    nodes: int
    edges: int
    direction: str


@dataclass(frozen=True, eq=False)
class Search:
    """For each node, its `distance` from the source and its `parent` on a shortest path; both -1 if it is unreached.

    The source is its own parent.
    """

    distance: torch.Tensor
    parent: torch.Tensor
    _trace: np.ndarray = field(repr=False)

    @cached_property
    def trace(self) -> list[Level]:
        return [Level(nodes, edges, DIRECTIONS[direction]) for nodes, edges, direction in self._trace.tolist()]


def bfs(graph: Graph, source: int, direction: str = "auto") -> Search:
    """Search along the edges' direction. The result does not depend on the number of threads.

    Args:
        direction: "top-down" expands each level's edges. "bottom-up" has each unreached node look for a reached
            neighbour, which is cheaper once a level holds much of the graph. "auto" chooses for each level.
    """
    structure, nodes = square_structure(graph), graph.num_targets
    check_choice("direction", direction, DIRECTIONS)
    try:
        source = operator.index(source)
    except TypeError:
        raise ValueError(f"source must be a node's id, not {source!r}") from None
    if not 0 <= source < nodes:
        raise IndexError(f"source is {source}, but the graph has {nodes} nodes")

    layouts = [structure.layout(side) for side in ("source", "source" if direction == "top-down" else "target")]
    edges = [(pointer(layout.offsets), pointer(layout.neighbours)) for layout in layouts]
    results, trace = [memory.empty((nodes,), torch.int64) for _ in range(2)], np.empty((nodes, 3), np.int64)
    addresses = [ffi().cast("int64_t *", result.data_ptr()) for result in results]
    threads = usable_threads(torch.get_num_threads())
    levels = runtime().fg_bfs(*edges, nodes, source, DIRECTIONS.index(direction), threads, *addresses, pointer(trace))
    if levels < 0:
        raise MemoryError("not enough memory for the search")
    record("bfs", "cpu")
    return Search(results[0].to(graph.device), results[1].to(graph.device), trace[:levels].copy())
