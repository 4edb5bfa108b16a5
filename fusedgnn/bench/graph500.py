"""Breadth-first search by the method of Graph500: random roots, validated trees, and a harmonic mean of rates."""

import statistics
import time
from collections.abc import Callable, Collection
from importlib.util import find_spec
from typing import Any

import numpy as np
import scipy.sparse
import torch
from scipy.sparse import csgraph

from fusedgnn.algorithms import bfs
from fusedgnn.algorithms.search import Search
from fusedgnn.bench.case import OURS
from fusedgnn.bench.checks import CheckFailed
from fusedgnn.bench.tables import table
from fusedgnn.bench.workload import Workload
from fusedgnn.graph import internal

PEERS = ("top-down", "scipy", "networkit")


def validate(found: Search, root: int, edges: np.ndarray) -> None:
    """Graph500's rules, for directed edges too. Together they prove that the tree holds the shortest paths."""
    distance, parent = found.distance.numpy(), found.parent.numpy()
    near, far = distance.astype(np.int32).take(edges)
    children = np.flatnonzero(distance > 0)
    has_edge = np.zeros(len(parent), bool)
    has_edge[edges[1][parent.astype(np.int32).take(edges[1]) == edges[0]]] = True
    rules = {
        "the root is not alone at distance 0": parent[root] == root
        and np.flatnonzero(distance == 0).tolist() == [root],
        "parents and distances disagree on what is reached": np.array_equal(parent < 0, distance < 0),
        "a parent is not one level up": np.array_equal(distance[parent[children]], distance[children] - 1),
        "a node has no edge from its parent": has_edge[children].all(),
        "an edge skips a level or leaves the tree": not ((near >= 0) & ((far < 0) | (far > near + 1))).any(),
    }
    for fault in (fault for fault, holds in rules.items() if not holds):
        raise CheckFailed(f"the search from node {root} is wrong: {fault}")


def networkit_graph(work: Workload) -> Any:
    """Undirected where the graph is symmetric, which NetworKit stores and walks more cheaply."""
    import networkit

    networkit.setNumberOfThreads(torch.get_num_threads())
    symmetric = _is_symmetric(work)
    index = work.edge_index[:, work.edge_index[0] <= work.edge_index[1]] if symmetric else work.edge_index
    graph = networkit.Graph(work.num_nodes, directed=not symmetric)
    graph.addEdges(tuple(np.ascontiguousarray(row, np.uint64) for row in index.numpy()))
    return graph


def scipy_matrix(work: Workload) -> scipy.sparse.csr_array:
    """A row is a source. SciPy's graph routines would convert any other types on each call."""
    rows, columns = work.edge_index.int().numpy()
    return scipy.sparse.csr_array((np.ones(work.num_edges), (rows, columns)), shape=(work.num_nodes,) * 2)


def _is_symmetric(work: Workload) -> bool:
    structure = internal.structure(work.graph)
    return structure.layout("source").neighbours is structure.layout("target").neighbours


def _rivals(work: Workload, peers: Collection[str]) -> dict[str, Callable[[int], Any]]:
    """Each gives a function that counts the nodes that it reached, which is not timed."""

    def ours(direction: str) -> Callable[[int], Any]:
        return lambda root: (lambda found: lambda: int((found.distance >= 0).sum()))(bfs(work.graph, root, direction))

    rivals = {OURS: ours("auto")}
    if "top-down" in peers:
        rivals["top-down"] = ours("top-down")
    if "scipy" in peers:
        matrix = scipy_matrix(work)
        rivals["scipy"] = lambda root: csgraph.breadth_first_order(matrix, root)[0].__len__
    if "networkit" in peers and find_spec("networkit"):
        import networkit

        search = networkit.distance.BFS(graph := networkit_graph(work), 0, storePaths=False)

        def reach(root: int, graph: Any = graph) -> Any:  # the search does not keep its graph alive
            search.setSource(root)
            search.run()
            return lambda: int((np.asarray(search.getDistances(asarray=True)) < 1e300).sum())

        rivals["networkit"] = reach
    return rivals


def measure(work: Workload, roots: int, peers: Collection[str], seed: int) -> dict[str, Any]:
    """Rivals take turns on each root. An undirected edge counts once."""
    edges = internal.structure(work.graph).edges
    candidates = np.flatnonzero(np.bincount(edges[0][edges[0] != edges[1]]))
    if not len(candidates):
        raise ValueError(f"{work.name}: has only self-loops, so there is nothing to search")
    chosen = np.random.default_rng(seed).choice(candidates, min(roots, len(candidates)), replace=False).tolist()
    rivals, per_edge = _rivals(work, peers), 2 if _is_symmetric(work) else 1
    traversed, reached = [], []
    for root in chosen:
        found = bfs(work.graph, root)
        validate(found, root, edges)
        traversed.append(sum(level.edges for level in found.trace) / per_edge)
        reached.append(sum(level.nodes for level in found.trace))

    order = np.random.default_rng(seed)
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for root, expected in zip(chosen[:1] + chosen, reached[:1] + reached, strict=True):  # the first warms up
        for name in order.permutation(list(rivals)):  # varies whose leavings each finds in the caches
            start = time.perf_counter()
            count = rivals[name](root)
            seconds[name].append(time.perf_counter() - start)
            if count() != expected:
                raise CheckFailed(f"from node {root}, {name} reaches {count()} nodes, not {expected}")
    results = {
        name: {
            "seconds": statistics.median(times[1:]),
            "teps": statistics.harmonic_mean([work / spent for work, spent in zip(traversed, times[1:], strict=True)]),
        }
        for name, times in seconds.items()
    }
    sizes = {"nodes": work.num_nodes, "edges": work.num_edges, "roots": len(chosen)}
    return {"data": work.name, **sizes, "rivals": results}


def markdown(rows: list[dict[str, Any]]) -> str:
    lines = []
    for row in rows:
        for name, result in row["rivals"].items():
            ratio = "" if name == OURS else f"{result['seconds'] / row['rivals'][OURS]['seconds']:.2f}x"
            lines.append((row["data"], name, f"{result['seconds'] * 1e3:.3g}", f"{result['teps'] / 1e6:,.0f}", ratio))
    return table(("data", "rival", "median ms", "million TEPS", "ours is faster by"), lines, 2)
