"""Regions under `torch.compile`."""

import copy
from importlib.metadata import entry_points

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch._dynamo import lookup_backend

import fusedgnn as fg
from fusedgnn.bench.models import PLAIN
from fusedgnn.nn import compiling
from tests.nn.test_plain_models import WIDTH, Stack, check, inputs, mean, results


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def without_inductor(graph, given):
    return lookup_backend("aot_eager")(compiling.fused(graph), given)


def check_at_two_sizes(stock, model):
    check(stock, inputs(31, 1001), model)
    with torch._dynamo.config.patch(error_on_recompile=True):
        check(stock, inputs(57, 1350), model)


@pytest.mark.parametrize("name", ["attention", "rotate", "egnn"])
def test_one_graph_serves_every_size(name):
    stock = PLAIN[name](WIDTH).double()
    check_at_two_sizes(stock, torch.compile(stock, backend=without_inductor, fullgraph=True, dynamic=True))


@pytest.mark.needs_inductor
def test_the_back_end_by_name_hands_the_rest_to_inductor():
    if not entry_points(group="console_scripts", name="fusedgnn"):
        pytest.skip("the package is not installed")
    stock = PLAIN["mean"](WIDTH).double()
    check_at_two_sizes(stock, torch.compile(stock, backend="fusedgnn", fullgraph=True, dynamic=True))


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.named = pyg.SAGEConv(WIDTH, WIDTH)
        self.traced = pyg.EdgeConv(nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.Tanh()), aggr="sum")
        self.double()

    def forward(self, x, edge_index, **_):
        return self.traced(self.named(x, edge_index), edge_index)


@pytest.mark.thinned
@pytest.mark.parametrize("make", [Stack, Layers, lambda: mean])
@pytest.mark.parametrize("within_a_function", [False, True])
def test_an_accelerated_model_stays_fused(make, within_a_function):
    stock = make()
    model = fg.accelerate(copy.deepcopy(stock))
    run = (lambda **given: model(**given)) if within_a_function else model
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    if within_a_function:
        compiled.parameters = getattr(model, "parameters", tuple)
    check_at_two_sizes(stock, compiled)
    assert sum(not entry.op.endswith("backward") for entry in check(stock, model=compiled)) == 1 + (stock is not mean)


def test_both_sides_of_a_graph_break_fuse():
    def call(layer, *args):
        torch._dynamo.graph_break()
        return layer(*args)

    stock = Stack(call)
    log = check(stock, model=torch.compile(fg.accelerate(copy.deepcopy(stock)), backend="aot_eager"))
    assert sum(entry.op.endswith("backward") for entry in log) == 2


def test_an_object_that_is_not_accelerated_compiles_as_before():
    fg.accelerate(Stack())
    stock, given = Stack(), inputs()
    with fg.explain() as log:
        got = results(torch.compile(stock, backend="aot_eager", fullgraph=True), given)
    torch.testing.assert_close(got, results(stock, given))
    assert not log


def test_negative_ids_count_from_the_end():
    def layer(x, edge_index, **_):
        return torch.zeros_like(x).index_put((edge_index[1] - len(x),), x[edge_index[0] - len(x)].sin(), True)

    check(layer, model=torch.compile(layer, backend=without_inductor, fullgraph=True))


class Residual(Stack):
    def forward(self, x, edge_index, **_):
        return super().forward(x, edge_index) + x


def test_super_within_a_watched_class():
    stock = Residual()
    check(stock, model=torch.compile(fg.accelerate(copy.deepcopy(stock)), backend="aot_eager", fullgraph=True))


def test_a_row_that_no_edge_reads_reaches_no_gradient():
    stock, given = PLAIN["egnn"](WIDTH).double(), inputs()
    given["x"] = torch.cat([given["x"], torch.full((1, WIDTH), torch.nan)]).detach()

    def messages(x, edge_index, pos, **_):
        source, target = edge_index
        return stock.edge(torch.cat([x[target], x[source], pos[source, :1]], 1)).sum(1)

    messages.parameters, compiled = stock.parameters, torch.compile(messages, backend=without_inductor, fullgraph=True)
    compiled.parameters = stock.parameters
    check(messages, given, compiled)


def test_a_table_that_is_replaced_after_a_gather():
    class Renormalised(nn.Embedding):
        def forward(self, edge_index):
            old = self.weight[edge_index[0]]
            self.weight.data = self.weight.data * 2
            return (old * self.weight[edge_index[1]]).sum(1)

    stock, edges = Renormalised(30, WIDTH), inputs()["edge_index"]
    torch.testing.assert_close(torch.compile(copy.deepcopy(stock), backend=without_inductor)(edges), stock(edges))


def test_unrelated_compiled_code_still_runs_after_a_lazy_tensor_was_made():
    def force(x):
        moved = (x.detach() * 2).requires_grad_()
        return torch.autograd.grad(moved.sin().sum(), moved, create_graph=True)[0]

    fg.accelerate(mean, prefer="memory")(**inputs())
    x = torch.randn(5, requires_grad=True)
    torch.testing.assert_close(torch.compile(force, backend="aot_eager")(x), force(x))
