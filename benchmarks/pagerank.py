"""PageRank on ego-Twitter: the error against NetworkX, and the time of an iteration against SciPy and NetworKit."""

from importlib.util import find_spec

import networkx as nx
import numpy as np
from common import TWITTER, located

import fusedgnn as fg
from fusedgnn.bench import graph500
from fusedgnn.bench.tables import table
from fusedgnn.bench.timing import medians
from fusedgnn.bench.workload import Workload

ITERATIONS, DAMPING = 50, 0.85
work = Workload.load(located(TWITTER[0]))
matrix, nodes = graph500.scipy_matrix(work), work.num_nodes
degrees = matrix.sum(1)
walk, dangling = (matrix.T * (DAMPING / degrees.clip(min=1))).tocsr(), np.flatnonzero(degrees == 0)


def with_scipy() -> np.ndarray:
    rank = np.full(nodes, 1 / nodes)
    for _ in range(ITERATIONS):
        rank, before = walk @ rank + (1 - DAMPING + DAMPING * rank[dangling].sum()) / nodes, rank
        if not np.abs(rank - before).sum():
            break
    return rank


def with_networkit() -> np.ndarray:
    ranking = networkit.centrality.PageRank(graph, DAMPING, tol=0)
    ranking.maxIterations = ITERATIONS
    return np.array(ranking.run().scores())


rivals = {
    "fusedgnn": lambda: fg.algorithms.pagerank(work.graph, tolerance=0, max_iterations=ITERATIONS).numpy(),
    "SciPy": with_scipy,
}
if find_spec("networkit"):
    import networkit

    graph, rivals["NetworKit"] = graph500.networkit_graph(work), with_networkit
for rival in rivals.values():
    np.testing.assert_allclose(rival(), with_scipy(), rtol=1e-6)
times = {name: seconds / ITERATIONS for name, seconds in medians(rivals, 4, 5).items()}
rows = [(name, f"{seconds * 1e3:.2f}", f"{seconds / times['fusedgnn']:.2f}x") for name, seconds in times.items()]
print(table(("rival", "ms per iteration", "ours is faster by"), rows))

exact = nx.pagerank(nx.from_scipy_sparse_array(matrix, create_using=nx.DiGraph), tol=1e-17, max_iter=1000)
error = np.abs(fg.algorithms.pagerank(work.graph).numpy() - [exact[node] for node in range(nodes)]).sum()
print(f"\nAt the default tolerance, the L1 distance to NetworkX is {error:.1e}.")
