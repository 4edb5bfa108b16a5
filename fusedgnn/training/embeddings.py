"""Train a node embedding and judge it, as `fusedgnn embed` does."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data

from fusedgnn.graph import Graph
from fusedgnn.training.features import has_sides
from fusedgnn.training.metrics import auc, macro_f1
from fusedgnn.training.splits import CrossPairs, PairSet, sides_of

_SPLITS = 5


def node_classification(vectors: Tensor, labels: Tensor, seed: int = 0) -> dict[str, float]:
    """Micro and macro F1 of a logistic regression trained on a random half of the labelled nodes; mean of 5 splits."""
    known = (labels >= 0).nonzero()[:, 0]
    names, classes = labels[known].unique(return_inverse=True)
    random, scores = torch.Generator().manual_seed(seed), []
    for _ in range(_SPLITS):
        fit, test = torch.randperm(len(classes), generator=random).chunk(2)
        classify = _logistic_regression(vectors[known[fit]].double(), classes[fit], len(names))
        predicted, truth = classify(vectors[known[test]].double()), classes[test]
        scores.append([float((predicted == truth).double().mean()), macro_f1(truth, predicted, len(names))])
    return dict(zip(("micro_f1", "macro_f1"), torch.tensor(scores).mean(0).tolist(), strict=True))


def _logistic_regression(x: Tensor, y: Tensor, classes: int) -> Callable[[Tensor], Tensor]:
    """Multinomial, with half the squared weights added to the summed loss, which is scikit-learn's default."""
    weight, bias = (x.new_zeros(shape, requires_grad=True) for shape in ((classes, x.shape[1]), (classes,)))
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=200, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = F.cross_entropy(F.linear(x, weight, bias), y) + weight.square().sum() / (2 * len(x))
        value.backward()
        return value

    optimiser.step(loss)
    return lambda rows: F.linear(rows, weight, bias).argmax(1)


class HeldOutEdges:
    """A graph without a share of its undirected edges, those edges, and as many pairs that are no edge.

    In a bipartite graph these are of a source and a target, since two of one side would be too easy to tell.
    """

    def __init__(self, data: Data, share: float, seed: int = 0) -> None:
        edges = PairSet(data.edge_index.T, data.num_nodes)
        pairs = edges.pairs()
        if has_sides(data) and (sides := sides_of(data)):
            edges = CrossPairs(pairs, *sides)
        count = round(share * len(pairs)) if edges.num_absent else 0
        with torch.random.fork_rng(devices=()):
            torch.manual_seed(seed)
            pairs = pairs[torch.randperm(len(pairs))]
            self.absent = edges.draw_absent(count) if count else pairs[:0]
        self.present = pairs[:count]
        self.graph = Graph.from_edge_index(pairs[count:].T, data.num_nodes)

    def auc(self, vectors: Tensor, by_distance: bool) -> float:
        """How well the embedding's own similarity tells the two apart."""

        def scores(pairs: Tensor) -> Tensor:
            ends = ((vectors[part[:, 0]], vectors[part[:, 1]]) for part in pairs.split(1 << 14))
            return torch.cat([-(a - b).norm(dim=1) if by_distance else (a * b).sum(1) for a, b in ends])

        return auc(scores(self.present), scores(self.absent))


def embed(
    data: Data, method: Callable[[Graph], Tensor], by_distance: bool, hold_out: float, seed: int
) -> tuple[Tensor, dict[str, Any]]:
    """The embedding of the whole graph, and its scores. Link prediction trains another, which never sees its edges."""
    scores: dict[str, Any] = {}
    held_out = HeldOutEdges(data, hold_out, seed) if hold_out else None
    if held_out and len(held_out.present):
        scores |= {"auc": held_out.auc(method(held_out.graph), by_distance), "held_out_edges": len(held_out.present)}
    vectors = method(Graph.from_edge_index(data.edge_index, data.num_nodes))
    y = data.y if data.batch is None else None  # a collection's labels belong to its graphs
    if y is not None and y.shape == (data.num_nodes,) and (y.nan_to_num() % 1 == 0).all() and (y >= 0).sum() > 1:
        scores |= node_classification(vectors, y, seed)
    return vectors, scores
