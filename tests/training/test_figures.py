"""Metrics, class weights, splits and baselines, each against an independent answer."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch_geometric.nn
from sklearn import metrics as oracle

import fusedgnn as fg
from fusedgnn.training import metrics, tasks, train
from fusedgnn.training.labels import Labels
from fusedgnn.training.placement import Placement
from fusedgnn.training.settings import resolve
from fusedgnn.training.tasks import make_task
from tests.accounts import bank


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def suited(y, **options):
    labels, items = Labels(y, len(y), "nodes", None), torch.arange(len(y))
    labels.suit({"train": items}, resolve({"task": "node"} | options))
    return labels, items


@pytest.mark.parametrize("rare", [0, 1])
def test_two_classes_are_scored_as_scikit_learn_does(rare):
    is_rare = torch.arange(400) < 20
    y, output = (is_rare == rare).long(), torch.randint(6, (400, 2)).float()  # with ties
    output[is_rare, rare] += 2
    labels, items = suited(y)
    margin, predicted = output[:, rare] - output[:, 1 - rare], output.argmax(1)
    expected = {
        "ap": oracle.average_precision_score(is_rare, margin),
        "auc": oracle.roc_auc_score(is_rare, margin),
        "precision": oracle.precision_score(y, predicted, pos_label=rare),
        "recall": oracle.recall_score(y, predicted, pos_label=rare),
        "macro_f1": oracle.f1_score(y, predicted, average="macro"),
        "accuracy": oracle.accuracy_score(y, predicted),
    }
    scores = labels.score(output, items)
    assert (list(scores), scores) == (list(expected), pytest.approx(expected))
    each = -output.double().log_softmax(1)[items, y]
    assert float(labels.loss(output, items)) == pytest.approx(float(each[is_rare].mean() + each[~is_rare].mean()) / 2)

    labels.set_threshold(output, items)
    best = max(oracle.fbeta_score(is_rare, margin >= cut, beta=2) for cut in margin.unique())
    assert oracle.fbeta_score(y, (output + labels.centre).argmax(1), beta=2, pos_label=rare) == pytest.approx(best)


def test_the_metric_suits_the_labels():
    even, skewed = torch.arange(300) % 3, (torch.arange(300) % 2).index_fill(0, torch.arange(6), 2)
    assert (suited(even)[0].metric, suited(even)[0].weights) == ("accuracy", None)
    assert (suited(skewed)[0].metric, suited(skewed, class_weights="none")[0].weights) == ("macro_f1", None)
    output, (labels, items) = torch.randn(300, 3), suited(even, metric="AUC")
    assert labels.score(output, items)["auc"] == pytest.approx(
        oracle.roc_auc_score(even, output.softmax(1), multi_class="ovr")
    )
    with pytest.raises(ValueError, match="--metric rmse does not suit labels that are classes"):
        suited(even, metric="rmse")


def test_ranking_metrics():
    scores, wanted = torch.randn(30, 40), torch.rand(30, 40) < 0.2
    is_hit = wanted.gather(1, scores.topk(5).indices)
    expected = float((is_hit.sum(1) / wanted.sum(1)).mean()), oracle.ndcg_score(wanted, scores, k=5)
    assert metrics.recall_and_ndcg(is_hit, wanted.sum(1)) == pytest.approx(expected)


def test_the_defaults_find_two_percent_of_positives_and_beat_the_baselines():
    accounts, transfers = bank(0, 5000)
    report = train(fg.load(transfers, features=accounts, label="is_fraud"), epochs=60, baseline=True)
    test, baselines = report["test"], report["baselines"]
    assert (report["metric"], report["fused"]) == ("ap", True)
    assert min(test["ap"], test["recall"]) >= 0.6
    assert test["precision"] >= 0.4
    assert [baselines["majority class"][name] for name in ("ap", "recall", "accuracy")] == pytest.approx(
        [0.02, 0, 0.98]
    )
    assert 0.02 < baselines["MLP"]["ap"] < test["ap"] - 0.2


def test_the_perceptron_ignores_the_graph(communities):
    options = {"model": "gat", "epochs": 5, "baseline": True, "aggregates": True}
    first = train(communities, **options)
    communities.edge_index = communities.edge_index[:, :10]
    second = train(communities, **options)
    assert first["baselines"]["MLP"] == second["baselines"]["MLP"]
    assert first["test"] != second["test"]


def test_large_numbers_are_learned(communities, tmp_path):
    communities.y = 250_000 + 40_000 * communities.y.float()
    report = train(communities, epochs=40, save=tmp_path / "model.pt")
    known, _, test = (communities.y[nodes].double() for nodes in torch.load(tmp_path / "model.pt")["split"].values())
    assert report["test"]["rmse"] < report["baselines"]["mean"]["rmse"] / 2
    assert report["baselines"]["mean"]["rmse"] == pytest.approx(float((test - known.mean()).square().mean().sqrt()))


def test_residual_connections_keep_what_unlike_neighbours_wash_out(communities):
    communities.edge_index = torch.randint(120, (2, 1500))
    communities.x = communities.x + 2 * torch.eye(3, 6)[communities.y]
    options = {"layers": 4, "epochs": 30, "dropout": 0.0, "norm": "layer", "aggregates": False, "two_way": False}
    assert train(communities, residual=True, **options)["test"]["accuracy"] > 0.85
    assert train(communities, **options)["test"]["accuracy"] < 0.6


def test_auc_picks_the_epoch_on_a_drawn_link_split(communities, monkeypatch):
    scores = iter([(0.9, 0.5), (0.1, 0.8), (0.2, 0.7), (0.1, 0.8), (0.3, 0.3), (0.0, 0.0)])
    now = {}
    monkeypatch.setattr(tasks, "hits", lambda *_: now.update(pair=next(scores)) or now["pair"][0])
    monkeypatch.setattr(tasks, "auc", lambda *_: now["pair"][1])
    assert train(communities, task="link", epochs=3)["runs"][0]["best_epoch"] == 2


def test_a_part_without_the_rare_class_is_refused(communities):
    communities.y, communities.node_time = (torch.arange(120) >= 118).long(), torch.arange(120)
    with pytest.raises(ValueError, match="only one of the two classes occurs in the train and valid part"):
        train(communities, epochs=1)


@pytest.mark.parametrize("task", ["link", "recommend"])
def test_edges_split_by_their_first_time(task):
    random = np.random.default_rng(0)
    edges = pd.DataFrame({name: random.integers(30, size=500) for name in ("source", "target", "at")})
    data = fg.load(edges, time="at", bipartite=True)
    parts = make_task(Placement(data), resolve({"task": task, "split_by": "time"}), torch_geometric.nn).parts
    first = edges.groupby(["source", "target"])["at"].min()
    times = [[first[tuple(pair)] for pair in data.node_id[pairs].tolist()] for pairs in parts.values()]
    assert max(times[0]) < min(times[1]) <= max(times[1]) < min(times[2])
    assert [len(part) / len(first) for part in times] == pytest.approx([0.8, 0.1, 0.1], abs=0.03)


def test_a_column_of_dates_splits_the_nodes_and_is_no_feature(tmp_path):
    accounts, transfers = bank(0, 1500)
    data = fg.load(transfers, features=accounts, label="is_fraud", split_column="opened")
    assert [column["name"] for column in data.feature_encoding["nodes"]] == ["balance", "plan"]
    assert train(data, epochs=1, save=tmp_path / "model.pt")["split"]["source"] == "time"
    dates = accounts.set_index("account")["opened"][data.node_id]
    early, middle, late = (dates.iloc[nodes.numpy()] for nodes in torch.load(tmp_path / "model.pt")["split"].values())
    assert early.max() < middle.min() <= middle.max() < late.min()
    with pytest.raises(ValueError, match=r"'(basic|gold|family|prepaid)' is not train, valid or test"):
        fg.load(transfers, features=accounts, label="is_fraud", split_column="plan")
    with pytest.raises(ValueError, match="--split-by time needs times"):
        train(fg.load(transfers, features=accounts, label="is_fraud"), split_by="time")
