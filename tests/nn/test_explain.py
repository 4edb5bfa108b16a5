"""No call takes another path without an entry that says where and why."""

import copy
import inspect

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn

import fusedgnn as fg

X = torch.randn(9, 6, generator=torch.Generator().manual_seed(0))
EDGES = torch.randint(9, (2, 40), generator=torch.Generator().manual_seed(0))


class Sorting(pyg.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_j):
        doubled = 2 * x_j
        return doubled.sort(-1).values


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.convs = nn.ModuleList([pyg.GCNConv(6, 6), layer])

    def forward(self, x, edge_index):
        return self.convs[1](self.convs[0](x, edge_index), edge_index)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if text in line)


def unfused(model, run=lambda model: model):
    stock = copy.deepcopy(model)
    fused = run(fg.accelerate(model))
    entries = []
    for _ in range(2):  # the second call goes by what the first one found
        with fg.explain() as log:
            torch.testing.assert_close(fused(X, EDGES), stock(X, EDGES))
        (entry,) = [entry for entry in log if not entry.fused]
        assert len(log) > 1
        entries.append(entry)
    assert entries[0] == entries[1]
    return entries[0]


def test_an_operation_is_named_with_its_module_and_line():
    entry = unfused(Model(Sorting()))
    assert (entry.module, entry.file, entry.line) == ("convs.1", __file__, line_of(Sorting.message, "sort"))
    assert "sort" in entry.reason


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda: pyg.SAGEConv(6, 6, aggr="median"), "aggregator"),
        (lambda: Sorting(decomposed_layers=2), "decomposed_layers"),
    ],
)
def test_a_whole_layer_is_named_with_the_users_call(layer, reason):
    entry = unfused(Model(layer()))
    assert (entry.module, entry.file) == ("convs.1", __file__)
    assert entry.line in (line_of(Model.forward, "convs"), line_of(Sorting.forward, "propagate"))
    assert reason in entry.reason


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=[pytest.mark.needs_inductor, pytest.mark.slow])]
)
def test_compiled_code_tells_too(backend):
    entry = unfused(Model(Sorting()), lambda model: torch.compile(model, fullgraph=True, backend=backend))
    assert (entry.op, entry.backend) == ("region", "torch")
    assert "sort" in entry.reason
