"""`partition`: cut level by level."""

import numpy as np

from fusedgnn.algorithms.arguments import square_structure
from fusedgnn.graph import Graph
from fusedgnn.graph.coarsening import undirected
from fusedgnn.partition.footprint import Footprint
from fusedgnn.partition.plan import Partition
from fusedgnn.partition.topology import Parts, as_topology

METHODS = ("block", "metis", "balanced")


def partition(
    g: Graph,
    parts: Parts,
    method: str = "balanced",
    *,
    balance: str = "nodes",
    memory_limit: int | None = None,
    footprint: Footprint = Footprint(),  # noqa: B008
    seed: int = 0,
) -> Partition:
    """Assign each node of `g` to a part. `memory_limit` is in bytes per part, as `footprint` counts them."""
    structure, topology = square_structure(g), as_topology(parts)
    nodes, count = structure.num_targets, topology.num_parts
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    weights = np.ones(nodes, np.int64) if balance == "nodes" else np.diff(structure.layout("target").offsets) + 1
    if method == "block" or nodes < 2 * count:
        assignment = (np.cumsum(weights) - weights) * count // max(weights.sum(), 1)
    else:
        import pymetis

        layout = undirected(structure).layout("target")
        adjacency = pymetis.CSRAdjacency(layout.offsets, layout.neighbours[: layout.num_edges].astype(np.int64))
        assignment = np.asarray(pymetis.part_graph(count, adjacency, vweights=weights).vertex_part)
    result = Partition.from_assignment(g, assignment, topology)
    if memory_limit is not None and (most := int(result.memory(footprint).max())) > memory_limit:
        raise ValueError(f"a part needs {most} bytes, over the memory limit of {memory_limit}")
    return result
