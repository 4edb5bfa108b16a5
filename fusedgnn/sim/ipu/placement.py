"""Which tile owns each node."""

import weakref
from dataclasses import dataclass

import numpy as np
import torch

from fusedgnn.graph import internal
from fusedgnn.graph.structure import Structure
from fusedgnn.partition import Partition, partition
from fusedgnn.sim.ipu.device import Ipu

#: A method of `partition`, a finished partition, or None for METIS where it is installed and blocks elsewhere.
Method = str | Partition | None

NO_METIS = "block, since METIS is missing: pip install '.[partition]' in fusedgnn's clone"


@dataclass(frozen=True, eq=False)
class Placement:
    """The tile of each source and of each target. Tile t is on chip t // tiles."""

    sources: np.ndarray
    targets: np.ndarray
    method: str
    edges: np.ndarray  # held, since its address is part of the key below

    def of(self, side: str) -> np.ndarray:
        return self.targets if side == "target" else self.sources


# A graph and its form with self-loops share their edges, and must share a placement.
_known: weakref.WeakValueDictionary[tuple[object, ...], Placement] = weakref.WeakValueDictionary()


def place(structure: Structure, device: Ipu, method: Method) -> Placement:
    """The same placement for as long as the graph lives."""
    if isinstance(method, Partition):
        return _given(structure, method)
    key = (id(structure.edges), structure.num_sources, structure.num_targets, device.ipus, device.tiles, method)

    def build() -> Placement:
        found = _known[key] = _known.get(key) or _partitioned(structure, device, method)
        return found

    return structure.derived(("ipu placement", key), build)


def count_nodes(structure: Structure) -> int:
    """The two sides of a bipartite graph are different nodes."""
    sources, targets = structure.num_sources, structure.num_targets
    return targets if sources == targets else sources + targets


def _given(structure: Structure, given: Partition) -> Placement:
    if (structure.num_sources, structure.num_targets) != (given.num_nodes,) * 2:
        raise ValueError(
            f"the partition has {given.num_nodes} nodes, but the graph has {structure.num_sources} sources and "
            f"{structure.num_targets} targets"
        )
    tiles = given.assignment.numpy().astype(np.int32)
    return Placement(tiles, tiles, "given", structure.edges)


def _partitioned(structure: Structure, device: Ipu, method: str | None) -> Placement:
    nodes = count_nodes(structure)
    if nodes <= device.all_tiles:
        return _split(structure, np.arange(nodes), "a tile for each node")
    if method == "block":
        return _blocks(structure, device, method)
    first_target = nodes - structure.num_targets
    edges = structure.edges + np.array([[0], [first_target]], np.int32) if first_target else structure.edges
    graph = internal.graph(Structure(edges, nodes, nodes), torch.device("cpu"))
    try:
        # Nodes are balanced, not edges: their vectors take most of a tile's memory.
        parts = partition(graph, (device.ipus, device.tiles), method or "metis", balance="nodes")
    except ImportError:
        if method:
            raise
        return _blocks(structure, device, NO_METIS)
    return _split(structure, parts.assignment.numpy(), method or "metis")


def _blocks(structure: Structure, device: Ipu, method: str) -> Placement:
    """Each side of a bipartite graph is spread over all tiles."""
    counts = (structure.num_sources, structure.num_targets)
    sources, targets = ((np.arange(n) * device.all_tiles // max(n, 1)).astype(np.int32) for n in counts)
    return Placement(sources, targets, method, structure.edges)


def _split(structure: Structure, tiles: np.ndarray, method: str) -> Placement:
    """From the tiles of the sources, and then of the targets if these are other nodes."""
    tiles = tiles.astype(np.int32)
    return Placement(
        tiles[: structure.num_sources], tiles[len(tiles) - structure.num_targets :], method, structure.edges
    )
