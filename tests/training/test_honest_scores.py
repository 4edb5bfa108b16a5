"""No score comes from the future or from easy negatives, and the defaults hold their own against simpler methods."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch_geometric.nn
from sklearn.metrics import average_precision_score
from sklearn.metrics.pairwise import cosine_similarity
from torch_geometric.data import Data

import fusedgnn as fg
from fusedgnn.training import baselines, predict, recommend, train
from fusedgnn.training.aggregates import aggregates
from fusedgnn.training.defaults import candidates
from fusedgnn.training.placement import Placement
from fusedgnn.training.tasks import make_task
from tests.accounts import laundering
from tests.slow import slow


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def default_task(data, **options):
    torch.manual_seed(0)
    return make_task(Placement(data), candidates(Placement(data), options)[0], torch_geometric.nn)


def loaded(accounts, transfers):
    features = accounts, {"id_column": "account", "unknown": "add"}
    return fg.load(transfers, features=features, label="is_fraud", edge_features=["amount"])


def noise(nodes=200, edges=1500, **tensors):
    plain = {"x": torch.randn(nodes, 2), "y": torch.arange(nodes) % 2, "edge_attr": torch.rand(edges, 1)}
    return Data(edge_index=torch.randint(nodes, (2, edges)), num_nodes=nodes, **plain | tensors)


def test_aggregates_equal_pandas():
    data = noise(30, 60, edge_time=torch.arange(60))
    horizons = torch.randint(60, (30,)).double()
    edges = pd.DataFrame({"a": data.edge_index[0], "b": data.edge_index[1], "value": data.edge_attr[:, 0].double()})
    expected = []
    for own, other in ("ba", "ab"):
        groups = edges[edges.index <= horizons.numpy()[edges[own]]].groupby(own)
        sums = pd.concat([groups.size(), groups[other].nunique(), groups["value"].sum()], axis=1)
        others = pd.concat([groups["value"].agg(["mean", "min", "max"]), groups["value"].std(ddof=0)], axis=1)
        expected += [sums.reindex(range(30), fill_value=0), others.reindex(range(30))]
    np.testing.assert_allclose(aggregates(data, Placement(data), horizons), np.hstack(expected), atol=1e-12)


@pytest.mark.parametrize("options", [{}, {"model": "gcn", "two_way": False}, {"fanout": -1}], ids=str)
def test_later_edges_do_not_change_the_training(options):
    data = noise(edge_time=torch.arange(1500))
    first = train(data, epochs=3, dropout=0.0, **options)
    assert (first["split"]["source"], first["fused"]) == ("time", True)
    data.edge_index[1, 1000:], data.edge_attr[1000:] = 0, 1000
    assert train(data, epochs=3, dropout=0.0, **options)["runs"][0]["losses"] == first["runs"][0]["losses"]
    assert train(data, epochs=1, split_by="random")["split"]["source"] == "seed"


@pytest.mark.parametrize("features", ["data", "random"])
def test_predict_gives_the_test_scores_of_a_split_by_the_edges_times(features, path):
    data = noise(edge_time=torch.arange(1500), y=(torch.rand(200) < 0.3).long())
    report = train(data, epochs=3, features=features, class_weights="balanced", save=path)
    table, parts = predict(path, data).to_pandas(), torch.load(path)["split"]
    assert (table["predicted"] == data.y.numpy())[parts["test"].numpy()].mean() == report["test"]["accuracy"]
    share = float(data.y[parts["valid"]].double().mean())
    assert table["p_1"][parts["valid"].numpy()].mean() == pytest.approx(share, abs=0.04)


def test_an_edge_just_after_a_nodes_time_does_not_give_its_label_away(path):
    data = noise(600, 3000, edge_time=torch.randint(600, (3000,)), node_time=torch.arange(600))
    guilty = data.y.nonzero().flatten()
    data.edge_index = torch.cat([data.edge_index, torch.stack([guilty, guilty - 1])], dim=1)
    data.edge_time = torch.cat([data.edge_time, guilty + 1])
    data.edge_attr = torch.cat([data.edge_attr, torch.full((300, 1), 50.0)])
    assert train(data, epochs=15, future_edges=True)["test"]["accuracy"] > 0.95
    report = train(data, epochs=15, save=path)
    assert report["test"]["accuracy"] < 0.62
    assert (predict(path, data)["predicted"].to_numpy() == data.y.numpy())[480:].mean() == report["test"]["accuracy"]
    data.edge_time += 1000
    with pytest.raises(ValueError, match=r"every edge is later.*--future-edges"):
        train(data)


@pytest.mark.parametrize("options", [{}, {"fanout": -1, "batch_size": 500}, slow({"memory_budget": "64M"})], ids=str)
def test_the_direction_of_a_message_is_kept(options):
    """Each node has one flagged neighbour. Only whether that one sends or receives tells the label."""
    y, nodes = torch.arange(100) % 2, torch.arange(100)
    senders, receivers = 100 + nodes, 200 + nodes
    edge_index = torch.cat([torch.stack([senders, nodes]), torch.stack([nodes, receivers])], dim=1)
    data = Data(torch.cat([0 * y, y, 1 - y])[:, None].float(), edge_index, y=torch.cat([y, -torch.ones(200).long()]))
    report = train(data, epochs=8, **options)
    assert (report["test"]["accuracy"], report["fused"]) == (1, True)


def test_two_way_layers_train_as_pygs():
    data = noise()
    ours, stock = (train(data, epochs=4, stock=stock)["runs"][0]["losses"] for stock in (False, True))
    assert ours == pytest.approx(stock, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("strength", "floor"), [(1.0, 0.5), (1.5, 0.9)])
def test_the_default_matches_boosting(strength, floor):
    """One test part has 32 frauds, so only a mean over graphs tells."""
    reports = [train(loaded(*laundering(seed, 4000, strength)), baseline=True) for seed in range(5)]
    ours, theirs = np.mean([(r["test"]["ap"], r["baselines"]["boosting"]["ap"]) for r in reports], axis=0)
    print(ours, theirs)
    assert ours > theirs - 0.02 > floor


def test_counts_and_amounts_find_fraud_in_a_new_graph(path):
    report = train(loaded(*laundering(0, 2000, 2.0)), epochs=40, baseline=True, save=path)
    assert report["scored"] == {"what": "nodes", "valid": 400, "test": 400}
    assert report["baselines"]["MLP"]["ap"] < 0.3
    accounts, transfers = laundering(1, 2000, 2.0)
    chances = predict(path, transfers, features=accounts)["p_1"].to_numpy()
    assert average_precision_score(accounts["is_fraud"], chances) > 0.9
    assert chances.mean() == pytest.approx(0.04, abs=0.008)


@pytest.mark.parametrize("columns", [1, 2])
def test_class_weights_do_not_inflate_probabilities(columns, path):
    y = torch.rand(1000, columns) < 0.1
    data = noise(1000, y=y[:, 0].long() if columns == 1 else y.float())
    train(data, epochs=5, class_weights="balanced", save=path)
    assert predict(path, data)["p_1"].to_numpy().mean() == pytest.approx(0.1, abs=0.025)


@pytest.mark.parametrize("kind", ["classes", "binary", "regression"])
def test_boosting_serves_every_kind_of_label(kind):
    data = noise()
    degrees = data.edge_index[1].bincount(minlength=200)
    labels = {"classes": degrees.clamp(6, 8), "binary": torch.stack([degrees > 6, degrees > 8], 1).float()}
    data.y = labels.get(kind, 1000.0 * degrees.clamp(6, 8))
    scores = default_task(data).baselines(True)["boosting"]
    assert scores["rmse"] < 50 if kind == "regression" else min(scores.values()) > 0.95


def test_without_features_validation_chooses_between_activity_and_communities(communities):
    del communities.x
    communities.edge_index = communities.edge_index[:, torch.rand(communities.num_edges) < 0.5]
    assert not train(communities, epochs=20)["settings"]["aggregates"]
    communities.y = (communities.edge_index[0].bincount(minlength=120) > 4).long()
    assert train(communities, epochs=20)["settings"]["aggregates"]


def test_sparse_amounts_are_no_bag_of_words():
    for width, unit, expected in [(6, 1, "columns"), (200, 300, "columns"), (200, 1, "rows")]:
        x = unit * torch.eye(width)[torch.arange(200) % width]
        assert default_task(noise(x=x)).fitted["normalize"] == expected


def test_links_use_the_features_of_training_edges_only():
    data = noise(y=None, edge_time=torch.arange(1500))
    first = default_task(data).graph.x
    data.edge_attr[1300:] = 1000
    assert torch.equal(default_task(data).graph.x, first)
    data.edge_attr[:100] = 1000
    assert not torch.equal(default_task(data).graph.x, first)


@pytest.mark.parametrize("is_declared", [True, False])
def test_bipartite_noise_scores_as_chance(is_declared, path):
    random = np.random.default_rng(0)
    edges = pd.DataFrame({"source": random.integers(300, size=4000), "target": 300 + random.integers(60, size=4000)})
    data = fg.load(edges, bipartite=is_declared)
    report = train(data, task="link", epochs=10, split=(2, 1, 1), save=path)
    assert [report["test"]["auc"], report["baselines"]["popularity"]["auc"]] == pytest.approx([0.5, 0.5], abs=0.05)
    sources, targets = default_task(data, task="link").negatives["test"].T.tolist()
    assert max(sources) < 300 <= min(targets)
    assert set(zip(sources, targets, strict=True)).isdisjoint(map(tuple, data.edge_index.T.tolist()))
    assert min(recommend(path, edges)["recommended"].to_pylist()) >= 300


def test_item_knn_equals_a_dense_computation(monkeypatch):
    monkeypatch.setattr(baselines, "_NEAREST_ITEMS", 5)
    met = torch.rand(300, 20) < 0.4
    cosines = cosine_similarity(met.T.double()) - np.eye(20)
    expected = met.numpy() @ np.where(cosines >= np.sort(cosines)[:, -5:-4], cosines, 0)
    score = baselines.item_knn(met.nonzero() + torch.tensor([0, 300]), torch.arange(300, 320), 320)
    np.testing.assert_allclose(score(torch.arange(300)), expected, atol=1e-5)


def fashions(count=6000):
    """Each user keeps to one of four shelves, and on each the items come and go."""
    random, at = np.random.default_rng(0), np.arange(count)
    users = random.integers(200, size=count)
    items = users % 4 + 4 * ((at / count + random.normal(0, 0.2, count)) * 60).astype(int)
    return pd.DataFrame({"source": users, "target": items + 1000, "at": at})


def test_the_recommender_follows_taste_and_fashion(path):
    edges = fashions()
    report = train(fg.load(edges, bipartite=True, time="at"), epochs=25, baseline=True, save=path)
    assert list(report["baselines"]) == ["popularity", "recent popularity", "item-kNN"]
    assert all(report["test"]["ndcg@20"] > scores["ndcg@20"] for scores in report["baselines"].values())
    first = edges.drop_duplicates(["source", "target"])
    assert report["scored"]["test"] == first["source"].tail(report["split"]["test"]).nunique()
    table = recommend(path, edges, top=3).to_pandas()
    assert (table["recommended"] % 4 == table["node"] % 4).mean() > 0.8
    assert table["recommended"].median() > 1000 + 4 * 45


@pytest.mark.parametrize("task", ["link", "recommend"])
def test_a_saved_recommender_has_learned_from_the_held_out_edges(task, path):
    edges, vectors = fashions(1000), []
    for _ in range(2):
        train(fg.load(edges, bipartite=True, time="at"), task=task, epochs=1, save=path)
        vectors.append(next(v for name, v in torch.load(path)["weights"].items() if name.endswith("embedding")))
        edges.loc[980:, "target"] = edges.loc[980:, "target"].to_numpy()[::-1]
    assert not torch.allclose(*vectors)


def test_lightgcn_refuses_features_that_it_would_ignore():
    data = fg.load(fashions(300), bipartite=True, edge_features=["at"])
    with pytest.raises(ValueError, match="--task link to use them"):
        train(data)
    assert train(data, features="learned", epochs=1)["settings"]["model"] == "lightgcn"


def test_predict_reads_files_as_train_did(tmp_path, path):
    accounts, transfers = laundering(0, 300)
    accounts = accounts.assign(is_fraud=accounts.index % 2, day=pd.to_datetime(accounts.index, unit="D"))
    edges, nodes = tmp_path / "edges.csv", tmp_path / "nodes.csv"
    transfers.to_csv(edges, index=False)
    accounts.to_csv(nodes, index=False, date_format="%Y|%d|%m")
    features = f"{nodes}:id_column=account,unknown=add,date_format=%Y|%d|%m"
    data = fg.load(f"{edges}:columns=to,from,delimiter=,", features=features, label="is_fraud", split_column="day")
    train(data, epochs=2, save=path)
    expected = predict(path, data)
    assert predict(path, edges, features=nodes) == predict(path, transfers, features=nodes) == expected
    assert predict(path, f"{edges}:columns=from,to", features=nodes) != expected
