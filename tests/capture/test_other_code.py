"""`accelerate` changes nothing but the model, whose methods still look and copy as methods do."""

import copy
import gc
import inspect
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn

import fusedgnn as fg
from tests.capture.twice import WIDTH, graph, summed

pytestmark = pytest.mark.usefixtures("thresholds_off")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.lin, self.conv, self.scale = nn.Linear(WIDTH, WIDTH), pyg.GINEConv(nn.Identity()), 2
        self.double()

    def forward(self, x, edge_index, shift: float = 0.0):
        return self.conv(self.decode(x, edge_index), edge_index, x[edge_index[0]]) + shift

    def decode(self, x, edge_index):
        return summed(self.lin(x)[edge_index[0]].tanh() * self.scale, edge_index[1])


def fused_calls(function, stock):
    given = graph()
    with fg.explain() as log:
        torch.testing.assert_close(function(*given), stock(*given))
    return [entry.op for entry in log if entry.fused]


def test_classes_stay_as_they_are():
    model = Model()
    classes = [
        Model,
        pyg.GINEConv,
        torch.autograd.Function,
        *torch.autograd.Function.__mro__[1:2],
        nn.MultiheadAttention,
    ]
    before = [dict(vars(cls)) for cls in classes]
    copy.deepcopy(fg.accelerate(model))(*graph())
    gc.collect()
    changed = [
        {key for key in {*old, *vars(cls)} if old.get(key) is not vars(cls).get(key)}
        for cls, old in zip(classes, before, strict=True)
    ]
    assert set().union(*changed) <= {"__slotnames__"}  # which copying any object leaves


def test_restore_leaves_nothing():
    model = Model()
    before = [(set(vars(each)), len(each._forward_pre_hooks), len(each._forward_hooks)) for each in model.modules()]
    fg.restore(fg.accelerate(model))
    assert [
        (set(vars(each)), len(each._forward_pre_hooks), len(each._forward_hooks)) for each in model.modules()
    ] == before
    assert b"fusedgnn" not in pickle.dumps(model)


def test_eager_use_patches_nothing_in_dynamo():
    code = """
import sys, torch, torch_geometric.nn as pyg, torch._dynamo.output_graph, torch._dynamo.variables.misc

def functions():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("torch._dynamo")]
    owners = modules + [each for module in modules for each in vars(module).values() if type(each) is type]
    owners += [torch._dynamo.variables.misc.SuperVariable, torch._dynamo.variables.misc.AutogradFunctionVariable]
    return {(id(owner), name): each for owner in owners for name, each in vars(owner).items() if callable(each)}

before = functions()
import fusedgnn as fg

def check(*_):
    now = functions()
    assert [key for key in before if now[key] is not before[key]] == []

x, edges = torch.randn(30, 8), torch.randint(30, (2, 90))
layer = fg.accelerate(pyg.EdgeConv(torch.nn.Linear(16, 8)))
layer.nn.register_forward_hook(check)
layer(x, edges).sum().backward()
torch.func.grad(lambda x: fg.propagate(fg.Graph.from_edge_index(edges, 30), lambda x_j: x_j.sin(), x=x).sum())(x)
check()
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model._replicate_for_data_parallel(),
    ],
)
def test_a_copy_runs_on_its_own_attributes(duplicate):
    stock = Model()
    model = fg.accelerate(copy.deepcopy(stock))
    other, model.scale = duplicate(model), 5
    assert fused_calls(other, stock) == ["region", "GINEConv"]
    assert fused_calls(other.decode, stock.decode) == ["region"]


def test_a_parametrised_model_can_be_copied():
    stock = nn.utils.parametrizations.weight_norm(Weighted())
    model = fg.accelerate(copy.deepcopy(stock))
    other, model.scale = copy.deepcopy(model), 5
    assert fused_calls(other, stock) == ["region"]


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale = nn.Parameter(torch.randn(WIDTH, WIDTH, dtype=torch.float64)), 2

    def forward(self, x, edge_index):
        return summed((x @ self.weight)[edge_index[0]].tanh() * self.scale, edge_index[1])


def test_a_method_keeps_its_signature_and_may_be_wrapped():
    stock = Model()
    model = fg.accelerate(copy.deepcopy(stock))
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert (model.forward.__self__, model.forward.__name__) == (model, "forward")
    inner = model.forward
    model.forward = lambda *args: inner(*args) * 2
    assert fused_calls(model, lambda *args: stock(*args) * 2)


def test_a_method_keeps_the_weights_for_as_long_as_it_lives_itself():
    stock = Model()
    fg.accelerate(Model())(*graph())
    gc.disable()
    try:
        model = fg.accelerate(copy.deepcopy(stock))
        decode, weight = model.decode, weakref.ref(model.lin.weight)
        del model
        assert fused_calls(decode, stock.decode) == ["region"]
        del decode
        assert weight() is None
    finally:
        gc.enable()
