import copy
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data

import fusedgnn as fg
from fusedgnn.bench import comparison
from tests.nn.test_explain import Sorting


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(comparison, "_SECONDS", 0)


class Model(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.conv, self.sorting, self.norm = pyg.GATConv(-1, 6, dropout=dropout), Sorting(), nn.BatchNorm1d(6)

    def forward(self, data):
        data.x = self.last = self.norm(self.conv(data.x, data.edge_index))
        return {"scores": self.sorting(nn.functional.dropout(data.x, 0.5, self.training), data.edge_index)}


def graph():
    return Data(torch.randn(20, 4, requires_grad=True), torch.randint(20, (2, 90)))


@pytest.mark.parametrize("accelerated", [False, True])
def test_it_reports_and_leaves_all_as_it_was(accelerated, capsys):
    model, data = fg.accelerate(Model()) if accelerated else Model(), graph()
    model(copy.copy(data))
    x, kind, state, random = data.x, type(model.conv), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = fg.compare(model, data)
    assert 0 < max(found.output_difference, found.gradient_difference) < 1e-4
    assert min(found.seconds) > 0
    assert not found.in_eval_mode
    printed = capsys.readouterr().out
    assert "Fused: gat x1" in printed
    assert "Not fused: sorting (" in printed
    assert "sort has no fused form" in printed
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert (data.x is x, x.grad, type(model.conv)) == (True, None, kind)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_it_finds_a_difference():
    def tells_them_apart(x, edge_index):
        messages = x[edge_index[0]]
        return x.index_add(0, edge_index[1], messages * (1 if type(messages) is torch.Tensor else 2))

    found = fg.compare(fg.accelerate(tells_them_apart, prefer="memory"), graph().x, edge_index=graph().edge_index)
    assert min(found.output_difference, found.gradient_difference) > 0.1


def test_masks_of_a_kernel_are_no_difference():
    found = fg.compare(fg.accelerate(Model(dropout=0.5), exact_dropout=False), graph())
    assert found.in_eval_mode
    assert found.output_difference < 1e-4


def test_inference_and_a_model_with_no_graph(capsys):
    with torch.no_grad():
        found = fg.compare(nn.Linear(3, 3), torch.ones(2, 3))
    assert (found.output_difference, found.gradient_difference) == (0, None)
    assert "Fused: nothing" in capsys.readouterr().out


@pytest.mark.parametrize(("model", "message"), [(Model, "must be a torch.nn.Module"), (lambda: 3, "returns no tensor")])
def test_what_cannot_be_compared(model, message):
    with pytest.raises(ValueError, match=message):
        fg.compare(model)


@dataclass
class Batch:
    x: torch.Tensor
    edge_index: torch.Tensor


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = pyg.SAGEConv(4, 6), nn.BatchNorm1d(6, affine=False)

    def encode(self, batch):
        sampled = batch.edge_index[:, np.random.choice(90, random.randint(70, 80))]
        batch.x = checkpoint(self.conv, batch.x.relu_(), sampled, use_reentrant=True)
        return self.norm(batch.x)


@pytest.mark.parametrize("convert", [fg.accelerate, fg.restore])
def test_a_method_that_samples_writes_its_inputs_and_ends_in_a_norm(convert):
    model, batch = convert(Encoder()), Batch(x := graph().x * 1, graph().edge_index)
    found = fg.compare(model.encode, batch)
    assert 0 < max(found.output_difference, found.gradient_difference) < 1e-4
    assert any(entry.fused for entry in found.log)
    assert (batch.x is x, bool(x.min() < 0), model.norm.num_batches_tracked) == (True, True, 0)
