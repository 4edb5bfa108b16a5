"""A model in which nothing pays runs without a watcher, and gets one again as soon as something may."""

import copy
import pickle
from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data
from torch_geometric.nn import GINEConv

import fusedgnn as fg
from fusedgnn.backends import log
from fusedgnn.capture import stack
from fusedgnn.tape import costs


class Model(nn.Module):
    graph = None

    def __init__(self):
        super().__init__()
        self.linear, self.watched = nn.Linear(16, 16), []

    def forward(self, x, edge_index=None):
        self.watched.append(stack.active() is not None)
        x, edge_index = (x, edge_index) if isinstance(x, torch.Tensor) else (x.x, x.edge_index)
        source, target = self.graph if edge_index is None else edge_index
        x = self.linear(x)
        return torch.zeros_like(x).index_add(0, target, (x[source] - x[target]).tanh())


def inputs(edges, nodes=50):
    return torch.randn(nodes, 16), torch.randint(nodes, (2, edges))


def fuses(model, *given):
    before = log.fused_so_far()
    model(*given)
    return log.fused_so_far() > before


def test_sizes_between_those_of_idle_calls_are_not_watched_and_give_stocks_bits():
    stock = Model()
    ours = fg.accelerate(copy.deepcopy(stock))
    for edges in (300, 300, 500, 400, 200, 250):
        given = inputs(edges)
        outputs = [model(*given) for model in (ours, stock)]
        assert torch.equal(*outputs)
        assert torch.equal(
            *[torch.autograd.grad(y.sum(), m.linear.weight)[0] for y, m in zip(outputs, (ours, stock), strict=True)]
        )
    assert ours.watched == [True, False, True, False, True, False]


@pytest.mark.parametrize(
    "kind", [None, Data, SimpleNamespace, make_dataclass("Batch", ["x", "edge_index"], slots=True)]
)
def test_a_larger_graph_is_fused_at_once_and_smaller_ones_stay_unwatched(kind):
    model, sizes = fg.accelerate(Model()), (300, 300, 50_000, 50_000, 300)
    batches = [[kind(x=x, edge_index=edges)] if kind else (x, edges) for x, edges in map(inputs, sizes)]
    assert [fuses(model, *batch) for batch in batches] == [False, False, True, True, False]
    assert model.watched == [True, False, True, True, False]


@pytest.mark.parametrize(("calls", "watched"), [(0, True), (150, False)])
def test_faster_gathers_must_repay_the_watching_of_all_calls(calls, watched):
    class Long(Model):
        def forward(self, x, edge_index):
            for _ in range(calls):
                x = x + 1
            return super().forward(x, edge_index)

    model, given = fg.accelerate(Long()), inputs(5000)
    assert [fuses(model, *given) for _ in range(2)] == [False, False]
    assert model.watched == [True, watched]


def test_normalising_by_degrees_starts_no_region_on_few_edges():
    def normalised(scale, source, target):
        weights = scale[source] * scale[target]
        return type(weights) is torch.Tensor

    scale, (few, many) = torch.rand(50), (inputs(edges)[1] for edges in (20_000, 200_000))
    assert [fg.accelerate(normalised)(scale, *edges) for edges in (few, many)] == [True, False]
    assert not fg.accelerate(normalised)(scale.requires_grad_(), *few)


def test_a_graph_that_the_model_holds_is_found_again():
    model, (x, small), (_, large) = fg.accelerate(Model()), inputs(300), inputs(50_000)
    model.graph = small
    model(x)
    model.graph = large
    assert any(fuses(model, x) for _ in range(costs.MOST_UNWATCHED_CALLS))
    assert fuses(model, x)


def test_whatever_must_see_the_call_gets_a_watcher():
    model, given = fg.accelerate(Model()), inputs(300)
    model(*given)
    with fg.explain() as entries:
        model(*given)
    assert "torch is faster" in entries[0].reason
    checkpoint(model, *given, use_reentrant=False).sum().backward()
    with torch.no_grad():
        model(*given)
    (twin := pickle.loads(pickle.dumps(model)))(*given)
    fg.accelerate(twin, exact_dropout=False)
    twin(*given), twin(*given)
    assert all(twin.watched)


def test_layers_within_step_aside_too_and_an_error_ends_that():
    class Layers(Model):
        def forward(self, x, edge_index, attributes):
            return self.conv(super().forward(x, edge_index), edge_index, attributes)

    stock = Layers()
    stock.conv = GINEConv(Model().linear)
    ours, given = fg.accelerate(copy.deepcopy(stock)), (*inputs(2000, 600), torch.randn(2000, 16))
    assert all(torch.equal(ours(*given), stock(*given)) for _ in range(2))
    with pytest.raises(ValueError, match="do not match"):
        ours(*given[:2], given[2].T)
    assert ours.watched == [True, False, False]
    assert fuses(fg.accelerate(Model()), *inputs(50_000))
