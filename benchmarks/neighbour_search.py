"""Neighbour searches beside SciPy's cKDTree, both on one thread, with building the tree included."""

import numpy as np
import torch
from scipy.spatial import cKDTree

from fusedgnn.bench.tables import table
from fusedgnn.bench.timing import medians
from fusedgnn.sampling import knn_graph, radius_graph

torch.manual_seed(0)
torch.set_num_threads(1)


def molecules(count):
    """Chains of 10 to 40 atoms with bonds of 1.5 angstrom."""
    sizes = torch.randint(10, 41, (count,)).tolist()
    chains = [(1.5 * torch.nn.functional.normalize(torch.randn(size, 3))).cumsum(0) for size in sizes]
    return torch.cat(chains), torch.repeat_interleave(torch.tensor(sizes))


def tree(x, batch):
    """One tree for all, with the examples moved apart, is faster than one for each."""
    points = x.numpy().astype(np.float64)
    if batch is not None:
        points[:, 0] += 1000.0 * batch.numpy()
    return cKDTree(points)


def scipy_radius(x, r, batch):
    pairs = tree(x, batch).query_pairs(r, output_type="ndarray").T
    return np.concatenate([pairs, pairs[::-1]], axis=1)  # left unsorted


def scipy_knn(x, k, batch):
    built = tree(x, batch)
    return built.query(built.data, k + 1)[1]


rows = []
CASES = [
    ("A million, uniform in a cube", torch.rand(10**6, 3), None, 0.0156, 16, 1),
    ("128 molecules", *molecules(128), 5.0, 8, 30),
    ("4,096 molecules", *molecules(4096), 5.0, 8, 5),
]
for name, x, batch, r, k, repeats in CASES:
    searches = {
        "radius": (lambda x=x, r=r, b=batch: radius_graph(x, r, b, max_num_neighbors=64), scipy_radius, r),
        f"{k} nearest": (lambda x=x, k=k, b=batch: knn_graph(x, k, b), scipy_knn, k),
    }
    for search, (ours, theirs, extent) in searches.items():
        edges = ours().shape[1]
        steps = {"ours": ours, "theirs": lambda f=theirs, x=x, e=extent, b=batch: f(x, e, b)}
        a, b = (1000 * seconds for seconds in medians(steps, 1.0, repeats).values())
        rows.append((name, search, f"{edges:,}", f"{a:,.2f} ms", f"{b:,.2f} ms", f"{a / b:.2f}"))
print(table(("Points", "Search", "Edges", "fusedgnn", "cKDTree", "Share of its time"), rows, 2))
