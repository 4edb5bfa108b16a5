"""Section 4: partitions from sorted GOSH embeddings, against METIS's."""

from collections.abc import Iterator, Mapping
from math import log2
from statistics import median
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import dijkstra

from fusedgnn.bench.tables import table
from fusedgnn.graph import Graph
from fusedgnn.papers.ratios import Band
from fusedgnn.papers.study import Finding
from fusedgnn.partition import partition
from fusedgnn.partition.plan import edge_ends

_PARTS = (4, 32)


class Cuts(NamedTuple):
    depth: int  # of a search from the largest hub
    is_small_world: bool
    ratios: list[float]  # for each number of parts


def compare(graphs: Mapping[str, Graph]) -> dict[str, Cuts]:
    return {name.rstrip("/").rpartition("/")[2]: _cuts(graph) for name, graph in graphs.items()}


def _cuts(graph: Graph) -> Cuts:
    (source, target), nodes = edge_ends(graph), graph.num_targets

    def cut(parts: int, method: str) -> int:
        assignment = partition(graph, parts, method).assignment.numpy()
        return max(int((assignment[source] != assignment[target]).sum()), 1)

    matrix = scipy.sparse.csr_array((np.ones(len(source)), (source, target)), shape=(nodes, nodes))
    distances = dijkstra(matrix, directed=False, indices=np.bincount(target, minlength=1).argmax(), unweighted=True)
    depth = int(distances[np.isfinite(distances)].max())
    return Cuts(depth, depth <= log2(nodes), [cut(parts, "embedding") / cut(parts, "metis") for parts in _PARTS])


def cut_table(cuts: Mapping[str, Cuts]) -> str:
    rows = ([name, each.depth, *(f"{ratio:.2f}" for ratio in each.ratios)] for name, each in cuts.items())
    return table(["Graph", "Depth from its largest hub", *(f"{parts} parts" for parts in _PARTS)], rows)


def findings(cuts: Mapping[str, Cuts]) -> Iterator[Finding]:
    claim = "On small-world graphs, embeddings at best cut as few edges as METIS"
    if best := [min(each.ratios) for each in cuts.values() if each.is_small_world]:
        yield Band(high=1.1).judge("4", claim, [min(best)], "The report tuned GOSH for each graph.")
    else:
        yield Finding.untestable("4", claim, "No graph of small diameter was given.")

    claim = "On meshes and roads they cut far more"
    if usual := [median(each.ratios) for each in cuts.values() if not each.is_small_world]:
        yield Band(1.5).judge("4", claim, usual)
    else:
        yield Finding.untestable("4", claim, "No graph of large diameter was given.")

    claim = "GOSH reaches an AUC of 97 to 99%, at 45x to 820x VERSE's speed"
    yield Finding.untestable("Fig. 5", claim, "Its graphs are not named.")
    yield Finding.untestable("4", "Jaccard weights promise much, but explode", "It gives no rule or figure.")
