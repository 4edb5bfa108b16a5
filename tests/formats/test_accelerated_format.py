"""A model that an earlier release accelerated and pickled whole. Never write it anew: add a new version beside it.

It was saved with `prefer="memory"` before its first call. The outputs are stock PyG's, but for SchNet's.
"""

import io
from pathlib import Path

import pytest
import torch

import fusedgnn as fg
from tests.formats.accelerated_model import Everything


@pytest.fixture
def saved():
    return torch.load(Path(__file__).with_name("accelerated-1.pt"), weights_only=False)


@pytest.mark.parametrize(
    ("name", "operations"),
    [("forward", {"spmm", "Gated", "region"}), ("decode", {"region"}), ("energy", {"CFConv"})],
)
def test_a_version_1_model_is_still_fused(saved, name, operations):
    model, (x, edge_index, z, pos) = saved["model"], saved["inputs"]
    function = {"forward": model, "decode": model.plain.decode, "energy": model.schnet}[name]
    with fg.explain() as log:
        out = function(z, pos) if name == "energy" else function(x, edge_index)
    torch.testing.assert_close(out, saved["outputs"][name])
    assert operations <= {entry.op for entry in log if entry.fused}


def test_a_version_1_model_is_restored_to_stock(saved):
    model, stock, (x, edge_index, *_) = fg.restore(saved["model"]), Everything(), saved["inputs"]
    assert [type(each) for each in model.modules()] == [type(each) for each in stock.modules()]
    with fg.explain() as log:
        torch.testing.assert_close(model(x, edge_index), saved["outputs"]["forward"])
        torch.testing.assert_close(model.plain.decode(x, edge_index), saved["outputs"]["decode"])
    assert not list(log)
    torch.save(model, again := io.BytesIO())
    assert b"fusedgnn" not in again.getvalue()
