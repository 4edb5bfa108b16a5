"""Training on the fused layers, against the same model on PyG's."""

from pathlib import Path

import pytest
import torch
from torch_geometric.data import Data

import fusedgnn as fg
from fusedgnn.native import current_target
from fusedgnn.training import train
from fusedgnn.training.checkpoint import Checkpoint


def losses(report):
    return report["runs"][0]["losses"]


@pytest.mark.parametrize("model", ["gcn", "sage", "graphconv", "gin", "gat", "gatv2", "transformer"])
def test_fused_training_follows_stock(model, communities):
    fused, stock = (train(communities, model=model, epochs=5, stock=stock) for stock in (False, True))
    assert (fused["backend"], fused["target"], fused["fused"]) == ("cpu", current_target().name, True)
    assert (stock["backend"], stock["target"], stock["fused"]) == ("stock", None, False)
    assert losses(fused) == pytest.approx(losses(stock), rel=2e-3)


@pytest.mark.needs_c
def test_kernels_draw_the_masks_of_a_large_graph_unless_told_otherwise(tmp_path):
    torch.manual_seed(0)
    y = torch.arange(9000) % 3
    ends = 3 * torch.randint(3000, (2, 20000)) + torch.arange(20000) % 3
    data = Data(x=torch.randn(9000, 6) + torch.eye(3, 6)[y], y=y, edge_index=ends, num_nodes=9000)
    options, path = {"norm": "batch", "epochs": 4}, tmp_path / "run.pt"
    drawn, stock = train(data, **options), train(data, stock=True, **options)
    exact = train(data, exact_dropout=True, **options)
    assert ["chain" in {each["op"] for each in run["operations"]} for run in (drawn, exact)] == [True, False]
    assert losses(exact) == pytest.approx(losses(stock), rel=1e-3)
    assert losses(exact) != losses(drawn) == pytest.approx(losses(stock), rel=0.1)

    train(data, checkpoint=path, **options | {"epochs": 2})
    assert losses(train(data, checkpoint=path, resume=True, epochs=4)) == losses(drawn)
    assert Checkpoint.load(Path(__file__).parent.parent / "formats" / "checkpoint-1.pt").settings.exact_dropout


def test_the_report_names_the_reference_back_end(communities):
    report = train(communities, backend="reference", epochs=1)
    assert (report["backend"], report["fused"]) == ("reference", False)
    with pytest.raises(ValueError, match="abacus"):
        train(communities, backend="abacus")


def test_a_checkpoint_moves_between_stock_and_fused(communities, tmp_path):
    path = tmp_path / "run.pt"
    train(communities, stock=True, epochs=2, checkpoint=path)
    assert train(communities, epochs=4, checkpoint=path, resume=True)["fused"]
    moved = train(communities, stock=True, epochs=6, checkpoint=path, resume=True)
    assert losses(moved) == pytest.approx(losses(train(communities, stock=True, epochs=6)), rel=1e-3)


@pytest.mark.slow
def test_the_default_gcn_reaches_its_accuracy_on_cora(real_data):
    report = train(fg.load(real_data / "cora"))
    assert report["fused"]
    assert report["split"] == {"source": "data", "train": 140, "valid": 500, "test": 1000}
    assert report["test"]["accuracy"] >= 0.80
