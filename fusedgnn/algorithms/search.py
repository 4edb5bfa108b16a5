"""Breadth-first search."""

import operator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from fusedgnn.algorithms.arguments import square_structure
from fusedgnn.backends.cpu.search import whole_search
from fusedgnn.backends.log import record
from fusedgnn.backends.search import DIRECTIONS, search
from fusedgnn.backends.selection import by_key, current_key
from fusedgnn.graph import Graph
from fusedgnn.ops.run import check_choice


class Level(NamedTuple):
    """The nodes at one distance, the edges that leave them, and the direction in which the next level was found."""

    nodes: int
    edges: int
    direction: str


@dataclass(frozen=True, eq=False)
class Search:
    """For each node, its `distance` from the source and its `parent` on a shortest path; both -1 if it is unreached.

    The source is its own parent. `trace` describes each level, and `backends` names what expanded it.
    """

    distance: torch.Tensor
    parent: torch.Tensor
    _trace: np.ndarray = field(repr=False)
    backends: list[str] = field(repr=False, default_factory=list)

    @cached_property
    def trace(self) -> list[Level]:
        return [Level(nodes, edges, DIRECTIONS[direction]) for nodes, edges, direction in self._trace.tolist()]


def bfs(graph: Graph, source: int, direction: str = "auto") -> Search:
    """Breadth-first search from `source`, along the edges' direction.

    The result has each node's `distance` and `parent`, both -1 if it is unreached, and a `trace` of the levels. It does
    not depend on the number of threads or on the device.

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

    backend = by_key(current_key(graph.device))
    if backend.name == "cpu" or not hasattr(backend, "searcher"):
        distance, parent, trace = whole_search(structure, source, direction)
        record("bfs", "cpu")
        return Search(distance.to(graph.device), parent.to(graph.device), trace, ["cpu"] * len(trace))
    searcher = backend.searcher(structure)
    distance, parent, trace = search(searcher, structure, source, direction)
    record("bfs", backend.name)
    return Search(distance, parent, trace, getattr(searcher, "backends", [backend.name] * len(trace)))
