"""The embedding methods side by side, with their defaults: micro-F1 of node classification."""

import statistics
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from common import ROOT, located
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from torch import Tensor
from torch_geometric.data import Data

import fusedgnn as fg
from fusedgnn.bench.tables import table
from fusedgnn.training.embeddings import node_classification

sys.path.insert(0, str(ROOT))
from tests.oracles import dense_netmf

METHODS = {
    "Force2Vec, Student-t": fg.algorithms.force2vec,
    "Force2Vec, sigmoid": partial(fg.algorithms.force2vec, kernel="sigmoid"),
    "GOSH": fg.algorithms.gosh,
    "NetMF": fg.algorithms.netmf,
}


def overlapping_groups(nodes: int = 6000, groups: int = 40, draws: int = 180_000, inside: float = 0.2) -> Data:
    """A social network: heavy-tailed degrees, one to three groups for each node, and most edges unrelated to them."""
    random = np.random.default_rng(0)
    popularity, activity = 1 / np.arange(3, groups + 3), random.pareto(1.5, nodes) + 1
    member = np.zeros((nodes, groups), bool)
    for row, count in zip(member, random.choice([1, 2, 3], nodes, p=[0.65, 0.25, 0.1]), strict=True):
        row[random.choice(groups, count, replace=False, p=popularity / popularity.sum())] = True
    weights = activity[:, None] * np.c_[inside * member / member.sum(1, keepdims=True), np.full(nodes, 1 - inside)]
    counts = random.multinomial(draws, weights.sum(0) / weights.sum())
    pairs = [random.choice(nodes, (2, count), p=w / w.sum()) for w, count in zip(weights.T, counts, strict=True)]
    return Data(edge_index=torch.from_numpy(np.hstack(pairs)), y=torch.from_numpy(member), num_nodes=nodes)


def micro_f1(vectors: Tensor, labels: Tensor) -> float:
    """With several labels, a node is given its k likeliest, where k is its true number, as in the DeepWalk paper."""
    if labels.dim() == 1:
        return node_classification(vectors, labels)["micro_f1"]
    x, y, scores = vectors.double().numpy(), labels.numpy(), []
    for split in range(5):
        fit, test = np.array_split(np.random.default_rng(split).permutation(len(y)), 2)
        odds = OneVsRestClassifier(LogisticRegression(max_iter=500)).fit(x[fit], y[fit]).decision_function(x[test])
        predicted = (-odds).argsort(1).argsort(1) < y[test].sum(1, keepdims=True)
        scores.append((predicted & y[test]).sum() / y[test].sum())
    return statistics.mean(scores)


def mean_f1(method: Callable[..., Tensor], data: Data, seeds: int) -> float:
    graph = fg.Graph.from_edge_index(data.edge_index, data.num_nodes)
    return statistics.mean(micro_f1(method(graph, seed=seed), data.y) for seed in range(seeds))


graphs = {
    "Cora": (fg.load(located("cora")), 5),
    "Amazon Photo": (fg.load(located("amazon-photo.npz")), 1),
    "Overlapping groups": (overlapping_groups(), 1),
}
rows = [(name, *(f"{mean_f1(method, *case):.3f}" for case in graphs.values())) for name, method in METHODS.items()]
exact = (micro_f1(dense_netmf(data.edge_index, data.num_nodes, 128), data.y) for data, _ in graphs.values())
print(table(("Method", *graphs), [*rows, ("NetMF, exact and dense", *(f"{score:.3f}" for score in exact))]))
