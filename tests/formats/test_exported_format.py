"""`exported-1.pt2` is the model below, and holds each of the format's operators."""

from pathlib import Path

import pytest
import torch
from torch_geometric.nn import GCN

import fusedgnn as fg

PATH = Path(__file__).with_name("exported-1.pt2")
X, EDGES = torch.arange(14.0).view(7, 2).sin(), torch.tensor([[0, 1, 2, 6, 6], [1, 2, 0, 1, 3]])


def model():
    stock = GCN(2, 32, 2, 3).eval()
    for parameter in stock.parameters():
        parameter.detach().copy_(torch.arange(parameter.numel()).cos().view_as(parameter))
    return stock


def test_version_1_runs_on_kernels():
    with fg.explain() as log:
        torch.testing.assert_close(fg.load_exported(PATH)(X, EDGES), model()(X, EDGES))
    assert {entry.fused for entry in log} == {True}


def test_a_later_version_is_refused(monkeypatch):
    monkeypatch.setattr("fusedgnn.deploy.stored.VERSION", 0)
    with pytest.raises(ValueError, match="exported in format 1"):
        fg.load_exported(PATH)(X, EDGES)


def test_a_damaged_file_is_refused(tmp_path):
    weights = model().convs[0].lin.weight.detach().numpy().tobytes()
    (tmp_path / "model.pt2").write_bytes(PATH.read_bytes().replace(weights, weights[::-1]))
    with pytest.raises(ValueError, match="is damaged"):
        fg.load_exported(tmp_path / "model.pt2")
