"""Breadth-first search, one level at a time, on any back end that has a `Searcher`."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fusedgnn.graph.structure import Structure

DIRECTIONS = ("top-down", "bottom-up", "auto")  # in the order of csrc/runtime/bfs.h
_EARLY_EXIT = 14  # as in csrc/runtime/bfs.c, so that every back end takes the same directions


class Frontier(NamedTuple):
    nodes: Tensor  # int64
    edges: int  # that leave them
    bottom_up: bool
    work: int  # about how many nodes and edges the level will read


class Searcher(Protocol):
    """One search's state on one device."""

    def visit(self, nodes: Tensor) -> None:
        """Note that these nodes are reached."""

    def expand(self, frontier: Frontier) -> tuple[Tensor, Tensor]:
        """The unreached nodes next to a frontier that has been visited, and the parent of each.

        Top-down, that is the lowest id on offer. Bottom-up, it is the source of the first edge from a reached node.
        """


def out_degrees(structure: Structure) -> Tensor:
    def count() -> Tensor:
        sources = structure.list_edges(torch.device("cpu") if structure.zero_copy else structure.device).source
        return torch.bincount(sources, minlength=structure.num_sources).to(structure.device)

    return structure.derived("out-degrees", count)


def bottom_up_work(nodes: int, unreached: int, unreached_edges: int) -> int:
    return unreached_edges // _EARLY_EXIT + unreached // 2 + nodes // 64 + 1


def search(searcher: Searcher, structure: Structure, source: int, direction: str) -> tuple[Tensor, Tensor, np.ndarray]:
    """Distances, parents, and for each level its nodes, their edges and the direction."""
    count, degrees = structure.num_sources, out_degrees(structure)
    distance, parent = (degrees.new_full((count,), -1) for _ in range(2))
    nodes = parents = degrees.new_full((1,), source)
    unreached, unreached_edges = count, int(degrees.sum())
    trace: list[tuple[int, int, bool]] = []
    while len(nodes):
        distance[nodes], parent[nodes] = len(trace), parents
        edges = int(degrees[nodes].sum())
        unreached, unreached_edges = unreached - len(nodes), unreached_edges - edges
        down, up = edges + len(nodes), bottom_up_work(count, unreached, unreached_edges)
        bottom_up = up < down if direction == "auto" else direction == "bottom-up"
        trace.append((len(nodes), edges, bottom_up))
        searcher.visit(nodes)
        nodes, parents = searcher.expand(Frontier(nodes, edges, bottom_up, up if bottom_up else down))
    return distance, parent, np.array(trace, np.int64)
