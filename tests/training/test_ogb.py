"""OGB's splits and evaluators, on generated folders in its layout."""

import sys

import pytest
import torch

import fusedgnn as fg
from fusedgnn.training import metrics, train
from tests.ogb_folder import write_ogb_folder


@pytest.fixture
def load(tmp_path):
    return lambda kind, name=None: fg.load(write_ogb_folder(tmp_path, kind, name=name))


@pytest.mark.parametrize(
    ("kind", "name", "metric", "least"),
    [
        ("node", "ogbn-arxiv", "accuracy", 0.9),
        ("graph", "ogbg-molhiv", "auc", 0.9),
        ("link", "ogbl-ddi", "hits@20", 0.3),
        ("link", "ogbl-collab", "hits@50", 0.5),
    ],
)
def test_the_official_split_and_metric_are_used(kind, name, metric, least, load):
    data = load(kind, name)
    report = train(data, stock=True, epochs=15, hidden=32)
    held_out = len(data.link_split["test"]["edge"]) if kind == "link" else int(data.test_mask.sum())
    assert (report["settings"]["task"], report["split"]["source"], report["split"]["test"]) == (kind, "data", held_out)
    assert next(iter(report["test"])) == metric
    assert report["test"][metric] > least


def test_regression_minimises_its_error(load):
    report = train(load("graph", "ogbg-molesol"), stock=True, epochs=10, hidden=32)
    assert report["test"]["rmse"] == pytest.approx(report["test"]["loss"] ** 0.5, rel=1e-4)
    assert report["test"]["rmse"] < 0.3


def test_ranking_among_each_edge_s_own_negatives(load):
    data = load("link", "ogbl-citation2")
    for part in ("valid", "test"):
        edges = data.link_split[part]["edge"]
        data.link_split[part] = {"edge": edges, "target_node_neg": torch.arange(9).expand(len(edges), 9)}
    assert train(data, stock=True, epochs=15, hidden=32)["test"]["mrr"] > 0.4  # chance is 0.29


@pytest.fixture
def ogb_not_imported(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] in ("ogb", "outdated")]:
        monkeypatch.delitem(sys.modules, name)


@pytest.mark.usefixtures("ogb_not_imported")
def test_importing_ogb_starts_no_version_check(monkeypatch):
    started = []
    monkeypatch.setattr("threading.Thread.start", lambda thread: started.append(thread))
    assert metrics.find_ogb_evaluator("ogbl_ddi", "link").metric == "hits@20"
    assert not started
    assert "outdated" not in sys.modules


@pytest.mark.usefixtures("ogb_not_imported")
def test_ogb_is_needed_for_its_own_splits_only(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "ogb", None)
    data = load("link")
    with pytest.raises(ImportError, match=r"pip install '\.\[ogb\]'"):
        train(data, stock=True)
    assert train(data, stock=True, epochs=1, split=(8, 1, 1))["split"]["source"] == "seed"
