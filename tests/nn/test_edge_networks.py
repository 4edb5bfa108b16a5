"""Networks on edges against their stock selves in float64, and the work that their kernels do."""

import copy
import math
from unittest.mock import MagicMock

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn

import fusedgnn as fg
from fusedgnn.backends.cpu.schedule import Schedule
from fusedgnn.backends.tuning import observing
from fusedgnn.program.products import with_products
from tests.random_programs import scheduled
from tests.slow import slow, slow_except

NODES = 20


class Layer(pyg.MessagePassing):
    def __init__(self, function, aggr="sum", **parts):
        super().__init__(aggr)
        self.function, self.parts = function, nn.ModuleDict(parts)
        self.double()

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return self.function(x_i, x_j, **self.parts)


def network(width, aggr="sum", *more):
    layers = [nn.Linear(2 * width, width), nn.SiLU(), nn.Linear(width, width + 2), nn.GELU(), *more]
    net = nn.Sequential(*layers, nn.Linear(width + 2, width), nn.Softplus())
    return Layer(lambda x_i, x_j, net: net(torch.cat([x_i, x_j], -1)), aggr, net=net)


def graph(width, edges=150):
    return torch.randn(NODES, width, dtype=torch.float64, requires_grad=True), torch.randint(NODES - 2, (2, edges))


def derivatives(layer, x, edge_index, order):
    learned, found = [x, *layer.parameters()], [layer(x, edge_index)]
    loss = found[0].sin().sum()
    for level in range(order):
        found += torch.autograd.grad(loss, learned, create_graph=level + 1 < order, materialize_grads=True)
        loss = found[1].square().sum()
    return found


def check(stock, x, edge_index, order=1, prefer="speed", fuses=True):
    fused = fg.accelerate(copy.deepcopy(stock), prefer=prefer)
    with fg.explain() as log:
        ours = derivatives(fused, x, edge_index, order)
    torch.testing.assert_close(ours, derivatives(stock, x, edge_index, order))
    torch.testing.assert_close(fused.state_dict(), stock.state_dict())
    assert log
    assert all(entry.fused for entry in log) == fuses, [entry.reason for entry in log]
    return log


def passes_of(layer, x, edge_index):
    """For each pass of a step: its program's name, its side, and how many products and weight gradients it tiles."""
    seen = []

    def note(name, launch):
        ops = [value.op for value in with_products(launch.step.program).nodes]
        seen.append((name, str(launch.step.side), ops.count("product"), ops.count("outer")))

    with observing(note):
        layer(x, edge_index).sum().backward()
    return seen


@pytest.mark.parametrize(("width", "edges"), [slow(1, 150), (7, 150), slow(7, 0), (130, 150), (130, 0)])
def test_values_and_gradients(width, edges):
    check(network(width), *graph(width, edges))


@pytest.mark.parametrize("width", [slow(1), slow(7), 130])
def test_second_derivatives(width):
    net = nn.Sequential(nn.Tanh(), nn.Linear(width, width + 1), nn.Tanh())
    check(Layer(lambda x_i, x_j, net: net(x_i - x_j), net=net), *graph(width), order=2)


@pytest.mark.parametrize("aggr", ["max", slow("mean")])
def test_other_aggregators_with_a_hub(aggr):
    x, edge_index = graph(33, 5000)
    edge_index[1, :4500] = 3
    check(network(33, aggr), x, edge_index)


@pytest.mark.needs_c
def test_scalars_and_vectors_that_gate_each_other_take_each_product_once():
    def perceptrons(x_i, x_j, **parts):
        scalars, vectors = x_j[:, :12] * x_i[:, :12], (x_j[:, 12:] * x_i[:, 12:]).unflatten(1, (10, 3))
        for mix, on_scalars, on_vectors, gate in map(nn.ModuleList.children, parts.values()):
            mixed = mix(vectors.mT)
            scalars = on_scalars(torch.cat([scalars, mixed.norm(dim=1)], 1)).tanh()
            vectors = on_vectors(mixed).mT * gate(scalars).sigmoid()[..., None]
        return torch.cat([scalars, vectors.flatten(1)], 1)

    shapes = (10, 10), (22, 12), (10, 10), (12, 10)
    parts = {name: nn.ModuleList(nn.Linear(*shape, bias=False) for shape in shapes) for name in "abc"}
    layer, (x, edge_index) = Layer(perceptrons, **parts), graph(42)
    check(layer, x, edge_index)
    # The product of a concatenation is two, and those of the last block's scalars and gate stay per edge.
    assert passes_of(fg.accelerate(layer), x, edge_index)[0] == ("Layer", "target", 15, 0)


@pytest.mark.needs_c
@pytest.mark.parametrize("kind", [pyg.GATv2Conv, pyg.TransformerConv])
@pytest.mark.parametrize(("prefer", "is_stored"), [("speed", True), ("memory", False)])
def test_attention_stores_the_projection_of_few_wide_edge_features(kind, prefer, is_stored):
    stock, (x, edge_index) = kind(7, 5, heads=4, edge_dim=40).double(), graph(7, 60)
    features, seen = torch.randn(60, 40, dtype=torch.float64), []
    edge_index[:, 0] = 3
    features[0] = torch.nan if kind is pyg.GATv2Conv else 1  # which drops that loop
    features.requires_grad_()

    def results(layer):
        out = layer(x, edge_index, features)
        return out, *torch.autograd.grad(out.sin().sum(), [x, features, *layer.parameters()])

    with observing(lambda name, launch: seen.extend((each.value.domain, each.item) for each in launch.step.inputs)):
        ours = results(fg.accelerate(copy.deepcopy(stock), prefer=prefer))
    torch.testing.assert_close(ours, results(stock))
    assert seen
    assert (("edge", (4, 5)) in seen) == is_stored


@pytest.mark.needs_c
def test_the_backward_pass_does_each_product_once_unless_memory_comes_first(monkeypatch):
    x, edge_index = graph(130)
    quick, lean = (passes_of(fg.accelerate(network(130), prefer=each), x, edge_index) for each in ("speed", "memory"))
    assert quick == [("Layer", "target", 2, 0), ("Layer.backward", "target", 2, 2), ("Layer.backward", "source", 0, 0)]
    assert lean == [quick[0], ("Layer.backward", "target", 4, 2), ("Layer.backward", "source", 4, 0)]
    monkeypatch.setattr("fusedgnn.tape.costs._MOST_SAVED_BYTES", 0)
    assert passes_of(fg.accelerate(network(130)), x, edge_index) == [*lean[:2], quick[2]]
    check(network(130), x, edge_index, prefer="memory")
    with pytest.raises(ValueError, match="prefer must be one of speed, memory"):
        fg.accelerate(network(3), prefer="both")


@pytest.mark.needs_c
def test_bits_depend_on_neither_threads_nor_blocks():
    layer, (x, edge_index) = fg.accelerate(network(130)), graph(130, 5000)
    edge_index[1, :2500] = 3
    results, threads = [], torch.get_num_threads()
    try:
        for count, block in ((1, 7), (2, 256), (3, 2048)):
            torch.set_num_threads(count)
            with scheduled(Schedule(block=block)):
                # Those that no product of torch's follows.
                out = layer(x, edge_index)
                results.append([out, *torch.autograd.grad(out.sum(), list(layer.parameters())[2:])])
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def weights(*shape):
    return nn.ParameterList([torch.randn(shape) / math.sqrt(shape[0])])


CONTENTS = {
    "norms": lambda: network(12, "sum", nn.LayerNorm(14), nn.RMSNorm(14)),
    "vector features": lambda: Layer(
        lambda x_i, x_j, lin: lin(x_i[:, :3, None] * x_j[:, None]).tanh().flatten(1), lin=nn.Linear(12, 10, bias=False)
    ),
    "radial basis": lambda: Layer(
        lambda x_i, x_j, lin: lin((-(((x_i - x_j).norm(dim=1, keepdim=True) - torch.arange(9.0)) ** 2)).exp()) * x_j,
        lin=nn.Linear(9, 12),
    ),
    "bilinear": lambda: Layer(lambda x_i, x_j, form: form(x_i, x_j * x_i).tanh(), form=nn.Bilinear(12, 12, 5)),
    "einsum of heads": lambda: Layer(
        lambda x_i, x_j, w: torch.einsum("ehi,hio,eh->eoh", x_j.view(-1, 3, 4), w[0], x_i[:, :3]).flatten(1),
        w=weights(3, 4, 5),
    ),
    "einsum of a weight": lambda: Layer(
        lambda x_i, x_j, w: torch.einsum("...ij,jio->...o", (x_i * x_j).view(-1, 3, 4), w[0]).sin(), w=weights(4, 3, 9)
    ),
    "a matrix per edge": lambda: Layer(
        lambda x_i, x_j, lin: torch.matmul(x_j[:, None], lin(x_i * x_j).view(-1, 12, 10)).squeeze(1),
        lin=nn.Linear(12, 120),
    ),
}


@pytest.mark.parametrize("name", slow_except(CONTENTS, "vector features", "bilinear", "einsum of heads"))
def test_what_such_networks_contain(name):
    check(CONTENTS[name](), *graph(12))


def gate(x_i, x_j, lin, norm):
    return norm(lin(torch.cat([x_i, x_j], -1))).sigmoid() * x_j


def read_back(x_i, x_j, lin, norm):
    return gate(x_i, x_j, lin, norm) + norm.running_mean * 2


@pytest.mark.parametrize(
    ("function", "options", "fuses"),
    [
        (gate, {}, True),
        (gate, {"momentum": None}, True),
        slow(gate, {"track_running_stats": False, "affine": False}, True),
        slow(lambda x_i, x_j, lin, norm: norm(x_j) * norm(x_i + 3), {}, False),
        slow(lambda x_i, x_j, lin, norm: (norm(x_j * x_i), x_j.sin())[1] + lin.bias, {"affine": False}, True),
        (read_back, {}, False),
        (lambda x_i, x_j, lin, norm: gate(x_i, x_j, lin, norm) + norm.running_var, {}, False),
        (lambda x_i, x_j, lin, norm: gate(x_i, x_j, lin, norm).cumsum(1), {}, False),
    ],
)
def test_batch_norm_over_edges_updates_its_statistics_once(function, options, fuses):
    check(Layer(function, lin=nn.Linear(24, 12), norm=nn.BatchNorm1d(12, **options)), *graph(12), fuses=fuses)


def test_dropout_between_products_has_one_mask_both_ways():
    layer = fg.accelerate(Layer(lambda x_i, x_j, lin: lin(F.dropout(x_i * x_j)).tanh(), lin=nn.Linear(40, 40)))
    x, edge_index = graph(40, 30)

    def run(x):
        torch.manual_seed(1)
        return layer(x, edge_index)

    with fg.explain() as log:
        assert torch.autograd.gradcheck(run, x, fast_mode=True)
    assert {entry.fused for entry in log} == {True}


@pytest.mark.needs_triton
def test_triton_does_at_most_twice_pygs_multiplications(device, monkeypatch):
    from torch.utils.flop_counter import FlopCounterMode

    monkeypatch.setattr("fusedgnn.tape.costs._MOST_WEIGHTS_IN_TILES", 0)  # as for a wider network
    stock, (x, edge_index) = network(40).to(device), (each.to(device) for each in graph(40))
    fused, counts, products = fg.accelerate(copy.deepcopy(stock)), [], []

    def note(_, launch):
        products.extend(v for v in launch.step.stage.program.nodes if v.op == "fold" and v.axes)

    for layer in (stock, fused):
        counter = FlopCounterMode(display=False)
        counter.mod_tracker = MagicMock(parents={"Global"})  # its hooks on every module would need each per-edge tensor
        with fg.backend("cuda"), observing(note), counter, fg.explain() as log:
            layer(x.detach().requires_grad_(), edge_index).square().sum().backward()
        counts.append(([parameter.grad for parameter in layer.parameters()], counter.get_total_flops()))
    torch.testing.assert_close(counts[1][0], counts[0][0])
    assert {entry.backend for entry in log} == {"cuda", "torch"}
    assert not products  # so torch's count is the whole
    assert 0 < counts[1][1] <= 2 * counts[0][1]


class Residual(Layer):
    def forward(self, x, edge_index):
        state = x[edge_index[0]].sin()
        return self.edge_updater(edge_index, x=x, state=state)

    def edge_update(self, x_j, state):
        return state + self.parts["lin"](x_j * state).tanh()


@pytest.mark.needs_c
@pytest.mark.parametrize("nodes", [NODES, 5000])
def test_a_residuals_gradient_is_handed_on_and_left_intact(nodes):
    stock = Residual(None, lin=nn.Linear(12, 12))
    x, edge_index = torch.randn(nodes, 12, dtype=torch.float64, requires_grad=True), graph(12)[1]
    seed, written = torch.randn(150, 12, dtype=torch.float64), []
    before = seed.clone()
    with observing(lambda name, launch: written.extend(launch.step.program.outputs)):
        ours = torch.autograd.grad(fg.accelerate(copy.deepcopy(stock))(x, edge_index), x, seed)
    torch.testing.assert_close(ours, torch.autograd.grad(stock(x, edge_index), x, seed))
    assert torch.equal(seed, before)
    assert written
    assert "operand" not in {output.op for output in written}
