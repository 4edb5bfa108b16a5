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
from fusedgnn.papers.study import Finding
from fusedgnn.papers.wording import listed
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
    claim = "On social networks (any of small diameter), embeddings sometimes cut as well as METIS (within 10%)"
    if best := {name: min(each.ratios) for name, each in cuts.items() if each.is_small_world}:
        cause = (
            "The report tuned GOSH for each graph, and names no case. Here it has one setting, and no cut is refined"
        )
        yield Finding.tested("4", claim, f"At best, {listed(best, '.2f')}", min(best.values()) <= 1.1, cause)
    else:
        yield Finding.untestable("4", claim, "No graph of small diameter was given")

    claim = "On meshes and road networks they cut far more (1.5 times)"
    if usual := {name: median(each.ratios) for name, each in cuts.items() if not each.is_small_world}:
        yield Finding.tested("4", claim, listed(usual, ".2f"), min(usual.values()) >= 1.5)
    else:
        yield Finding.untestable("4", claim, "No graph of large diameter was given")

    claim = "GOSH predicts links with an AUC of 97 to 99%, and on a V100 is 45 to 820 times as fast as VERSE"
    yield Finding.untestable(
        "Fig. 5", claim, "The table does not name its graphs, and needs the GPU and the other tools"
    )
    claim = "Weighting GOSH's steps by Jaccard similarity is promising, but makes gradients explode"
    yield Finding.untestable("4", claim, "The report gives neither the rule nor a figure")
