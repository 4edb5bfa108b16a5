"""Undirected graphs, and ever smaller ones of merged neighbours, as in GOSH (Akyildiz, Aljundi and Kaya, 2020)."""

from typing import NamedTuple

import numpy as np

from fusedgnn.graph.layout import Layout, pointer
from fusedgnn.graph.structure import Structure
from fusedgnn.native import runtime

_LEAST_SHRINKING = 0.8


class Level(NamedTuple):
    structure: Structure
    cluster: np.ndarray | None  # each node's node in the next coarser level


def undirected(structure: Structure) -> Structure:
    """Each pair of different nodes that has an edge, once in each direction."""

    def build() -> Structure:
        nodes, layout = structure.num_targets, structure.layout("target")
        if structure.layout("source").neighbours is not layout.neighbours:  # a symmetric graph shares them
            layout = Structure(np.concatenate([structure.edges, structure.edges[::-1]], 1), nodes, nodes).layout(
                "target"
            )
        every = np.arange(nodes, dtype=np.int32)
        return _contracted(layout, every, every, nodes)

    return structure.derived("undirected", build)


def levels(structure: Structure, fewest_nodes: int, spare_hubs: bool) -> list[Level]:
    """An undirected graph and its coarser forms, finest first, until one has too few nodes or hardly shrinks.

    With `spare_hubs`, only nodes of at most the mean degree are absorbed, so that hubs never merge.
    """
    found = []
    while True:
        layout, nodes = structure.layout("target"), structure.num_targets
        degrees = np.diff(layout.offsets)
        linked = int(np.count_nonzero(degrees))  # isolated nodes stay as they are, so they do not count
        if linked < fewest_nodes:
            break
        order = np.argsort(-degrees, kind="stable").astype(np.int32)
        cluster, members = np.empty(nodes, np.int32), np.empty(nodes, np.int32)
        most = layout.num_edges // linked if spare_hubs else nodes
        edges = pointer(layout.offsets), pointer(layout.neighbours)
        count = runtime().fg_cluster(*edges, pointer(order), nodes, most, pointer(cluster), pointer(members))
        if count - (nodes - linked) > _LEAST_SHRINKING * linked:
            break
        found.append(Level(structure, cluster))
        structure = _contracted(layout, cluster, members, count)
    return [*found, Level(structure, None)]


def _contracted(layout: Layout, cluster: np.ndarray, members: np.ndarray, count: int) -> Structure:
    room, seen = np.empty((2, layout.num_edges + 1), np.int32), np.empty(count, np.int32)
    given = map(pointer, (layout.offsets, layout.neighbours, cluster, members))
    edges = runtime().fg_contract(*given, layout.num_rows, pointer(seen), pointer(room[0]), pointer(room[1]))
    return Structure(room[:, :edges].copy(), count, count)
