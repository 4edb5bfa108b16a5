"""Saved models, `predict` and `recommend`."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as oracle
from torch_geometric.data import Data

import fusedgnn as fg
from fusedgnn.training import predict, ranking, recommend, train
from tests.accounts import bank


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def held_out(path):
    return torch.load(path, weights_only=True)["split"]["test"].numpy()


@pytest.mark.parametrize(
    "options",
    [
        {"runs": 3},
        {"features": "random"},
        {"features": "learned", "residual": True},
        {"features": "structure", "norm": "batch"},
        {"model": "gat"},
        {"model": "sage", "fanout": -1, "batch_size": 50},
    ],
    ids=str,
)
def test_the_saved_model_gives_the_reported_loss(options, communities, path):
    communities.y = 10 * communities.y + 5
    communities.edge_attr = 1000 * communities.edge_index[:1].T.float()
    report = train(communities, epochs=3, save=path, **options)
    best = max(report["runs"], key=lambda run: (run["valid"]["accuracy"], -run["valid"]["loss"]))
    with fg.explain() as log:
        table = predict(path, communities).to_pandas().iloc[held_out(path)]
    assert {entry.fused for entry in log} == {True}
    truth = communities.y[held_out(path)].numpy()
    assert oracle.log_loss(truth, table[["p_5", "p_15", "p_25"]]) == pytest.approx(best["test"]["loss"], rel=1e-4)
    assert (table["predicted"] == truth).mean() == best["test"]["accuracy"] == report["saved"]["test"]["accuracy"]


def test_numbers_several_labels_and_graphs(communities, shapes, path):
    classes, communities.y = communities.y, 900 + 70.0 * communities.y
    report = train(communities, epochs=3, save=path)
    errors = (predict(path, communities)["predicted"].to_numpy() - communities.y.numpy())[held_out(path)]
    assert np.sqrt((errors**2).mean()) == pytest.approx(report["test"]["rmse"], rel=1e-4)

    communities.y, communities.label_names = torch.stack([classes == 0, classes < 2], 1).float(), ["a", "b"]
    report = train(communities, epochs=3, save=path, metric="ap", class_weights="balanced")
    table = predict(path, communities).to_pandas().iloc[held_out(path)]
    assert list(table) == ["node", "predicted_a", "predicted_b", "p_a", "p_b"]
    found = oracle.average_precision_score(communities.y[held_out(path)], table[["p_a", "p_b"]])
    assert found == pytest.approx(report["test"]["ap"])

    report = train(shapes, epochs=2, save=path)
    chances = predict(path, shapes).to_pandas().iloc[held_out(path)][["p_0", "p_1"]]
    assert oracle.log_loss(shapes.y[held_out(path)], chances) == pytest.approx(report["test"]["loss"], rel=1e-4)


def test_new_rows_are_scaled_as_in_training_and_other_inputs_are_refused(path):
    (accounts, transfers), (others, more) = bank(0, 300), bank(1, 300)
    train(fg.load(transfers.assign(weight=2.0), features=accounts, label="is_fraud"), epochs=3, save=path)
    transfers, more, others = transfers.assign(weight=2.0), more.assign(weight=1.0), others.assign(balance=1e6)
    alone = predict(path, transfers, features=accounts).to_pandas()
    both = pd.concat([accounts, others], ignore_index=True).iloc[:, ::-1]
    together = predict(path, pd.concat([transfers, more], ignore_index=True), features=both).to_pandas()
    pd.testing.assert_frame_equal(together[:300], alone, atol=1e-6)

    with pytest.raises(ValueError, match="'balance' has no value"):
        predict(path, transfers, features=accounts.assign(balance=np.nan))
    for graph, features, message in [
        (transfers, accounts.drop(columns="plan"), "lacks the column 'plan'"),
        (transfers, None, "pass --feature-file"),
        (transfers.drop(columns="weight"), accounts, "trained with edge_weight"),
        (fg.load(more, features=others, label="is_fraud"), None, "not encoded as in training"),
        (Data(torch.ones(2, 3), torch.tensor([[0], [1]]), edge_weight=torch.ones(1)), None, "trained on 6 features"),
    ]:
        with pytest.raises(ValueError, match=message):
            predict(path, graph, features=features)
    with pytest.raises(ValueError, match="use predict, not recommend"):
        recommend(path, transfers)


def test_other_files_are_refused_and_no_code_runs(communities, path, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    for stored, message in [
        ({"format": "fusedgnn-model", "version": 1, "weights": Touch()}, "not a fusedgnn model"),
        ({"format": "fusedgnn-model", "version": 3}, "version 3"),
        ({"format": "fusedgnn-model", "version": 1}, "damaged"),
        ({"format": "fusedgnn-checkpoint", "version": 1}, "but a --checkpoint"),
    ]:
        torch.save(stored, path)
        with pytest.raises(ValueError, match=message):
            predict(path, communities)
    assert not (tmp_path / "touched").exists()
    with pytest.raises(ValueError, match="is the --checkpoint"):
        train(communities, save=path, checkpoint=path)


@pytest.fixture
def purchases():
    """Each user buys from one of four shelves. Users and items share their ids."""
    random = np.random.default_rng(0)
    users = np.arange(100, 180).repeat(10)
    return pd.DataFrame({"source": users, "target": 100 + users % 4 * 15 + random.integers(15, size=len(users))})


def dense_lightgcn(path, data):
    """All users' scores for all items, in float64, and minus infinity where they have met."""
    stored, count = torch.load(path, weights_only=True), int((data.node_type == 0).sum())
    adjacency = torch.zeros(data.num_nodes, data.num_nodes, dtype=torch.float64)
    adjacency[tuple(data.edge_index)] = adjacency[tuple(data.edge_index.flip(0))] = 1
    scale, layers = adjacency.sum(1).rsqrt(), [stored["weights"]["embedding"].double()]
    for _ in range(stored["settings"]["layers"]):
        layers.append(scale[:, None] * (adjacency @ (scale[:, None] * layers[-1])))
    vectors = torch.stack(layers).mean(0)
    return (vectors[:count] @ vectors[count:].T).masked_fill(adjacency[:count, count:] > 0, -torch.inf)


def assert_top_lists(table, dense, ids, candidates, top):
    """Where scores all but tie, either order is right."""
    rows, columns = (
        pd.Index(np.asarray(ids)).get_indexer(table["node"]),
        pd.Index(np.asarray(candidates)).get_indexer(table["recommended"]),
    )
    expected = dense.topk(min(top, dense.shape[1])).values
    assert len(table) == expected.isfinite().sum() == len(set(zip(rows, columns, strict=True)))
    np.testing.assert_allclose(dense[rows, columns], expected[rows, table["rank"].to_numpy() - 1], atol=2e-5)
    np.testing.assert_allclose(table["score"], dense[rows, columns], atol=2e-5)


@pytest.mark.parametrize("top", [3, 1000])
def test_lightgcn_beats_popularity_and_equals_a_dense_computation(top, purchases, path, monkeypatch):
    monkeypatch.setattr(ranking, "VALUES_AT_ONCE", 1000)
    data = fg.load(purchases, bipartite=True)
    report = train(data, epochs=15, top=5, save=path)
    assert (report["settings"]["model"], report["fused"]) == ("lightgcn", True)
    assert report["test"]["recall@5"] > 4 * report["baselines"]["popularity"]["recall@5"]
    table = recommend(path, purchases, top=top).to_pandas()
    assert_top_lists(table, dense_lightgcn(path, data), data.node_id[:80], data.node_id[80:], top)


def test_lightgcn_trains_as_with_pygs_layer(purchases):
    ours, stock = (
        train(fg.load(purchases, bipartite=True), epochs=5, stock=stock)["runs"][0] for stock in (False, True)
    )
    assert ours["losses"] == pytest.approx(stock["losses"], rel=1e-4)


def test_a_new_user_is_judged_by_what_it_bought(purchases, path, caplog):
    train(fg.load(purchases, bipartite=True), epochs=15, save=path)
    later = pd.concat([purchases, pd.DataFrame({"source": 7, "target": [115, 116, 117]})], ignore_index=True)
    with caplog.at_level("INFO", "fusedgnn.data"):
        table = recommend(path, later, top=5, nodes=[7])
    assert "1 of 141 nodes, such as 'source:7', are new" in caplog.text
    assert table["node"].to_pylist() == [7] * 5
    assert set(table["recommended"].to_pylist()) <= set(range(118, 130))
    with pytest.raises(ValueError, match="has no user '7'"):
        recommend(path, purchases, nodes=[7])


def test_new_links_equal_a_dense_computation(communities, path, monkeypatch):
    monkeypatch.setattr(ranking, "VALUES_AT_ONCE", 50_000)
    train(communities, task="link", epochs=5, layers=1, normalize="none", save=path)
    weights = {name: values.double() for name, values in torch.load(path)["weights"].items()}
    adjacency = torch.eye(120, dtype=torch.float64).index_put(tuple(communities.edge_index), torch.tensor(1.0).double())
    scale = adjacency.sum(1).rsqrt()
    vectors = scale[:, None] * adjacency * scale @ communities.x.double() @ weights["encoder.convs.0.lin.weight"].T
    vectors += weights["encoder.convs.0.bias"]
    hidden = (vectors[:, None] * vectors @ weights["head.0.weight"].T + weights["head.0.bias"]).relu()
    dense = (hidden @ weights["head.2.weight"][0] + weights["head.2.bias"]).masked_fill(adjacency > 0, -torch.inf)
    assert_top_lists(recommend(path, communities, top=4).to_pandas(), dense, range(120), range(120), 4)


@pytest.mark.slow
def test_real_co_purchases(real_data, path):
    """Each product is a user of the products that it is bought with. A pair is listed once, so none leaks."""
    sources, targets = fg.load(real_data / "amazon-photo.npz").edge_index.numpy()
    pairs = pd.DataFrame({"source": sources, "target": targets})[sources < targets]
    data = fg.load(pairs, bipartite=True)
    report = train(data, epochs=10, save=path)
    assert report["test"]["recall@20"] > 2 * report["baselines"]["popularity"]["recall@20"]


@pytest.mark.slow
def test_100_000_users_by_100_000_items_fit_in_2_gib(path, tmp_path):
    users = np.arange(100_000).repeat(5)
    items = np.append(np.arange(100_000), np.random.default_rng(0).integers(100_000, size=400_000))
    pd.DataFrame({"source": users, "target": items}).to_csv(edges := tmp_path / "edges.csv", index=False)
    script = "import sys; from fusedgnn.cli import main; assert not main(sys.argv[1:]);"
    script += "print(open('/proc/self/status').read())"
    for arguments in (
        ["train", edges, "--bipartite", "--epochs=1", "--save", path],
        ["recommend", path, edges, "-o", tmp_path / "out.parquet"],
    ):
        status = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
        assert int(status.stdout.partition("VmHWM:")[2].split()[0]) < 2 * 2**20
    assert len(pd.read_parquet(tmp_path / "out.parquet")) == 1_000_000
