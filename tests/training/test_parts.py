"""Splits, features, metrics and batches, each against an independent answer."""

from itertools import combinations

import pytest
import torch
import torch_geometric.nn
from scipy.stats import mannwhitneyu
from torch_geometric.data import Batch, Data

from fusedgnn.training import metrics, splits
from fusedgnn.training.features import prepare
from fusedgnn.training.labels import Labels
from fusedgnn.training.models import Dropout, NonzeroDropout
from fusedgnn.training.placement import Placement
from fusedgnn.training.settings import resolve
from fusedgnn.training.tasks import make_task


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def unordered(pairs):
    return {tuple(sorted(pair)) for pair in pairs.tolist()}


def test_a_random_split_is_a_stratified_partition():
    items, classes = torch.arange(200) * 2, (torch.arange(200) >= 180).long()
    parts = splits.random_split(items, (60, 20, 20), "nodes", classes)
    assert sorted(torch.cat(list(parts.values())).tolist()) == items.tolist()
    assert [(len(part), int((part >= 360).sum())) for part in parts.values()] == [(120, 12), (40, 4), (40, 4)]


@pytest.mark.parametrize("draws", [0, 10, 150])
def test_absent_pairs_are_exactly_the_complement(draws):
    pairs = torch.randint(12, (draws, 2))
    absent = set(combinations(range(12), 2)) - unordered(pairs)
    known = splits.PairSet(pairs, 12)
    assert unordered(known.pairs()) == {(u, v) for u, v in unordered(pairs) if u != v}
    assert unordered(known.draw_absent(2000)) == unordered(known.draw_absent(len(absent), distinct=True)) == absent


def test_pairs_of_a_billion_nodes_keep_their_numbers():
    high = 10**9 + torch.arange(50)
    pairs = torch.cat([torch.stack([0 * high, high], 1), torch.stack([high - 1, high], 1)])
    assert unordered(splits.PairSet(pairs, 2 * 10**9).pairs()) == unordered(pairs)


def test_held_out_links_stay_out_of_the_graph(communities):
    task = make_task(Placement(communities), resolve({"task": "link"}), torch_geometric.nn)
    groups = [unordered(pairs) for pairs in (*task.parts.values(), *task.negatives.values())]
    assert all(first.isdisjoint(second) for first, second in combinations(groups, 2))
    assert set().union(*groups[:3]) == unordered(communities.edge_index.T)
    assert unordered(task.graph.edge_index.T) == groups[0]
    assert task.graph.is_undirected()


def test_graphs_are_batched_as_pyg_batches_them(shapes):
    task = make_task(Placement(shapes), resolve({"task": "graph", "model": "gat"}), torch_geometric.nn)
    ours, theirs = task.collate(torch.tensor([7, 0, 22])), Batch.from_data_list(shapes[[7, 0, 22]])
    assert all(torch.equal(ours[key], theirs[key]) for key in ("edge_index", "edge_attr", "batch"))
    assert torch.equal(ours.x, torch.cat([task.graph.x[shapes.batch == index] for index in (7, 0, 22)]))


def test_one_way_edges_gain_a_reverse_with_their_weight():
    data = Data(edge_index=torch.tensor([[0, 1, 1, 2], [1, 0, 2, 2]]), edge_weight=torch.arange(4.0), num_nodes=3)
    graph = prepare(data, resolve({"task": "node"}), Placement(data))
    assert graph.edge_index.tolist() == [[0, 1, 1, 2, 2], [1, 0, 2, 2, 1]]
    assert graph.edge_weight.tolist() == [0, 1, 2, 3, 2]
    assert prepare(data, resolve({"task": "node", "directed": True}), Placement(data)).num_edges == 4


@pytest.mark.parametrize(
    ("x", "name", "expected"),
    [
        ([[1.0, 3, 0, 0, 0], [0, 0, 0, 0, 0]], "words", [[0.25, 0.75, 0, 0, 0], [0, 0, 0, 0, 0]]),
        ([[1.0, 7], [5, 7]], "numbers", [[-1, 0], [1, 0]]),
        ([[8.0, 0], [6, 1]], "ogbg-molhiv", [[-1, 1, 1, -1], [1, -1, -1, 1]]),
    ],
    ids=["bag of words", "dense", "categories"],
)
def test_feature_scaling(x, name, expected):
    data = Data(x=torch.tensor(x), name=name, edge_index=torch.empty(2, 0, dtype=torch.long))
    assert prepare(data, resolve({"task": "node"}), Placement(data)).x.tolist() == expected


def test_nonzero_dropout_is_dropout():
    dropout = NonzeroDropout(0.75)
    for _ in range(2):
        x = torch.rand(300, 200) * (torch.rand(300, 200) < 0.1)
        original, first, second = x.clone(), dropout(x).clone(), dropout(x)
        assert ((second == 0) | (second == 4 * x)).all()
        assert float(second.count_nonzero() / x.count_nonzero()) == pytest.approx(0.25, abs=0.03)
        assert not torch.equal(first, second)
        assert torch.equal(x, original)
    assert dropout.eval()(x) is x


def test_link_metrics_with_ties():
    positive, negative = torch.randint(30, (70,)).float() + 4, torch.randint(30, (90,)).float()
    assert metrics.auc(positive, negative) == pytest.approx(
        mannwhitneyu(positive.double(), negative.double())[0] / 6300
    )
    expected = sum(int((negative >= score).sum()) < 20 for score in positive) / 70
    assert metrics.hits(positive, negative, 20) == expected


def test_missing_labels_count_in_neither_loss_nor_score():
    classes = Labels(torch.tensor([2020, -1, 1999]), 3, "nodes", None)
    assert (classes.num_outputs, classes.values.tolist()) == (2, [1, -1, 0])

    items, output = torch.arange(3), torch.tensor([[1.0, 9.0], [2.0, 1.0], [3.0, 2.0]])
    binary = Labels(torch.tensor([[0, torch.nan], [1, 1], [1, 0]]), 3, "nodes", None)
    assert binary.score(output, items) == {"auc": 0.5}
    numbers = Labels(torch.tensor([[3, torch.nan], [4, 3], [5, 4]]), 3, "nodes", None)
    assert (numbers.loss(output, items), numbers.score(output, items)) == (4, {"rmse": 2})
    assert metrics.merit({"rmse": 1.0}) > metrics.merit({"rmse": 2.0})


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.5, 1.0])
def test_dropout_of_a_large_tensor_has_its_rate_and_follows_the_seed(rate):
    x, dropout = torch.ones(30_001, 7, requires_grad=True), Dropout(rate)
    torch.manual_seed(0)
    first, second = dropout(x), dropout(x)
    torch.manual_seed(0)
    assert torch.equal(dropout(x), first)
    assert torch.equal(first, second) == (rate in (0, 1))
    assert ((first == 0).float().mean(0) - rate).abs().max() < 0.01
    torch.testing.assert_close(first.max(), torch.tensor(0.0 if rate == 1 else 1 / (1 - rate)), rtol=1e-4, atol=0)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert dropout.eval()(x) is x
