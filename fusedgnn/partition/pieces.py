"""The undirected, weighted graphs that partitioners are given."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from fusedgnn.graph.coarsening import undirected
from fusedgnn.graph.structure import Structure
from fusedgnn.partition.plan import Groups


class Piece(NamedTuple):
    """Some nodes of a graph, and the edges among them: symmetric, without loops or repeats."""

    nodes: np.ndarray  # their ids in the whole graph, ascending
    weights: np.ndarray
    adjacency: csr_array

    @classmethod
    def whole(cls, structure: Structure, weights: np.ndarray) -> Piece:
        layout, count = undirected(structure).layout("target"), structure.num_targets
        return cls(np.arange(count), weights, _adjacency(layout.offsets, layout.neighbours[: layout.num_edges], count))

    def split(self, labels: np.ndarray, count: int) -> Iterator[tuple[int, np.ndarray, Piece]]:
        """For each label that is in use: the label, the positions that hold it, and their piece. In linear time."""
        if count == 1:
            yield 0, np.arange(len(labels)), self
            return
        groups, used = Groups(labels, count), np.unique(labels).tolist()
        place = np.empty(len(labels), np.int32)
        for label in used:
            members = groups.members(label)
            place[members] = np.arange(len(members))
            rows = self.adjacency[members]
            inside = np.flatnonzero(labels[rows.indices] == label)
            adjacency = _adjacency(np.searchsorted(inside, rows.indptr), place[rows.indices[inside]], len(members))
            yield label, members, Piece(self.nodes[members], self.weights[members], adjacency)

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Offsets, neighbours and weights as int64. The weights are not all zero."""
        weights = self.weights if self.weights.any() else np.ones_like(self.weights)
        return self.adjacency.indptr.astype(np.int64), self.adjacency.indices.astype(np.int64), weights


def _adjacency(offsets: np.ndarray, neighbours: np.ndarray, count: int) -> csr_array:
    narrow = offsets.astype(np.int32) if len(neighbours) < 2**31 else offsets  # or SciPy would widen the neighbours
    return csr_array((np.ones(len(neighbours), bool), neighbours, narrow), shape=(count, count))


def capped(weights: np.ndarray, parts: int) -> np.ndarray:
    """Weights of which none exceeds a part's share of their sum. So a hub fills one part, and the rest stay even."""
    heaviest = np.sort(weights)[::-1][:parts]
    rest = weights.sum() - np.cumsum(heaviest) + heaviest
    shares = -(-rest // (parts - np.arange(len(heaviest))))  # what each part gets, if all heavier nodes sit alone
    fitting = np.flatnonzero(heaviest <= shares)
    return np.minimum(weights, max(shares[fitting[0]], 1) if len(fitting) else 1)
