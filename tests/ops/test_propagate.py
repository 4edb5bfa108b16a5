"""Traced functions against the same functions run on gathered float64 tensors."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.utils import scatter
from torch_geometric.utils import softmax as pyg_softmax

import fusedgnn as fg
from tests.slow import slow_except

NODES, EDGES, WIDTH = 23, 140, 24


@pytest.fixture
def edge_index():
    torch.manual_seed(0)
    return torch.randint(NODES - 2, (2, EDGES))  # the last two nodes have no edges


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def gathered(edge_index, message, reduce, **data):
    names = message.__code__.co_varnames[: message.__code__.co_argcount]
    ends = {"_j": edge_index[0], "_i": edge_index[1]}
    out = message(*(data[name[:-2]][ends[name[-2:]]] if name[-2:] in ends else data[name] for name in names))
    return out if reduce == "none" else scatter(out, edge_index[1], 0, NODES, reduce)


def assert_same(compute, oracle, inputs):
    with fg.explain() as log:
        out = compute()
        cotangent = torch.randn_like(out)
        gradients = torch.autograd.grad(out, inputs, cotangent, allow_unused=True, materialize_grads=True)
    assert log
    assert all(entry.fused for entry in log)
    expected = oracle()
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(
        gradients, torch.autograd.grad(expected, inputs, cotangent, allow_unused=True, materialize_grads=True)
    )


def check(edge_index, message, reduce="sum", closed_over=(), **data):
    graph = fg.Graph.from_edge_index(edge_index, NODES)
    inputs = [t for t in (*data.values(), *closed_over) if t.requires_grad]
    assert_same(
        lambda: fg.propagate(graph, message, reduce, **data),
        lambda: gathered(edge_index, message, reduce, **data),
        inputs,
    )


def _in_place(x_i, x_j):
    total = x_i + x_j
    same = total
    total *= 3.0
    return F.relu(same, inplace=True) + total


MESSAGES = {
    "activations": lambda x_i, x_j: (
        F.gelu(x_i * x_j) + F.silu(x_j - x_i) + F.elu(x_i + x_j, 0.7) + F.softplus(x_i * x_j, 2.0) + F.mish(x_i - x_j)
    ),
    "more activations": lambda x_i, x_j: (
        F.logsigmoid(x_i * x_j) + F.selu(x_j - x_i) + F.relu6(x_i - x_j) + F.gelu(x_i + x_j, approximate="tanh")
    ),
    "operators": lambda x_i, x_j: 2 / (1 + x_j**2) - 3 * (-x_i) ** 3 + (1 - abs(x_j - x_i + 0.1)) + 1.5 ** (x_i * 0.1),
    "masks": lambda x_i, x_j: (
        torch.where((x_i > x_j) & ~(x_j >= 0.3), x_i, x_j.clamp(-0.5, 0.7)).masked_fill(x_i < -1, 4.0) * (x_j != x_i)
        + torch.maximum(x_i, x_j) * x_j.sign()
    ),
    "norms": lambda x_i, x_j: (
        F.normalize(x_j - 2 * x_i, dim=-1) * F.cosine_similarity(x_i, x_j).unsqueeze(1) + (x_i + x_j).norm(1, -1, True)
    ),
    "layer norm and softmax": lambda x_i, x_j: F.layer_norm(x_i * x_j, [WIDTH]) + (x_i - x_j).softmax(-1),
    "heads": lambda x_i, x_j: (
        ((x_i * x_j).view(-1, 3, 8).sum(-1).tanh()[..., None] * x_j.view(x_j.size(0), 3, -1)).flatten(1) + x_i
    ),
    "mean over heads": lambda x_i, x_j: (x_i * x_j).unflatten(1, (2, 12)).mean(1),
    "outer product": lambda x_i, x_j: (x_i[:, :3, None] * x_j[:, None, 4:7]).transpose(1, 2).reshape(-1, 9),
    "chunks": lambda x_i, x_j: (lambda gate, value: gate.sigmoid() * value)(*(x_i + x_j).chunk(2, -1)),
    "concatenated result": lambda x_i, x_j: torch.cat([x_i, (x_j - x_i)[:, :5]], -1).relu(),
    "scalar result": lambda x_i, x_j: (x_i * x_j).amax(-1) + x_j[:, -1],
    "matrices per edge": lambda x_i, x_j: torch.bmm(x_i.view(-1, 4, 6), x_j.view(-1, 6, 4)),
    "in place": _in_place,
}


@pytest.mark.parametrize("name", slow_except(MESSAGES, *list(MESSAGES)[::2]))
def test_messages(edge_index, name):
    check(edge_index, MESSAGES[name], x=random(NODES, WIDTH))


@pytest.mark.parametrize("reduce", ["mean", "max", "min", "none"])
def test_reducers_with_edge_data(edge_index, reduce):
    check(
        edge_index, lambda x_i, x_j, w: w * torch.tanh(x_j - x_i + 0.1), reduce, x=random(NODES, 5), w=random(EDGES, 1)
    )


def test_closed_over_tensors_get_gradients(edge_index):
    gain, shift, per_edge = random(()), random(1, WIDTH), random(EDGES, 1)
    check(
        edge_index,
        lambda x_j: (gain * x_j + shift).sin() * per_edge,
        "sum",
        (gain, shift, per_edge),
        x=random(NODES, WIDTH),
    )


def test_networks_on_concatenations(edge_index):
    net = nn.Sequential(nn.Linear(2 * WIDTH + 3, 20), nn.PReLU(), nn.Linear(20, 7), nn.Sigmoid()).double()
    data = {"x": random(NODES, WIDTH), "e": random(EDGES, 3)}
    check(edge_index, lambda x_i, x_j, e: net(torch.cat([x_i, x_j - x_i, e], 1)), "max", net.parameters(), **data)


def test_a_network_on_one_end_runs_per_node(edge_index):
    net = nn.Sequential(nn.Linear(WIDTH, 20), nn.Tanh(), nn.Linear(20, WIDTH)).double()
    check(edge_index, lambda x_i, x_j: net(x_j) * x_i, "sum", net.parameters(), x=random(NODES, WIDTH))


def test_nodes_without_edges_put_no_nan_into_gradients(edge_index):
    x, power, lin = random(NODES, WIDTH).detach().abs(), random(WIDTH), nn.Linear(WIDTH, WIDTH).double()
    x[-2:] = 0
    closed_over = (power, *lin.parameters())
    check(
        edge_index,
        lambda x_i, x_j: lin(x_j.log()) * (x_i.log() * power).exp(),
        "sum",
        closed_over,
        x=x.requires_grad_(),
    )


def test_table_look_up(edge_index, kernels):
    table, kind = random(5, WIDTH), torch.randint(-5, 5, (EDGES,))
    check(
        edge_index,
        lambda x_j, kind: x_j * table[kind] * (kind == 2)[:, None],
        "sum",
        [table],
        x=random(NODES, WIDTH),
        kind=kind,
    )
    if kernels == "gpu":
        return  # a failed device-side assertion ends all further use of the GPU
    with pytest.raises(IndexError, match="row 5 of a table that has 5"):
        fg.propagate(fg.Graph.from_edge_index(edge_index), lambda kind: table[kind], kind=kind + 1)


def test_large_integers_stay_exact(edge_index):
    x, time = torch.randn(NODES, 5), 1_700_000_000 + torch.randint(9, (NODES, 1))
    check(
        edge_index,
        lambda x_j, time_i, time_j: x_j * (time_i - time_j) * (time_j - 1_700_000_003),
        x=x.requires_grad_(),
        time=time,
    )


def test_softmax_over_edges_with_bipartite_operands():
    torch.manual_seed(0)
    edge_index = torch.stack([torch.randint(9, (60,)), torch.randint(NODES, (60,))])
    source, target, att = random(9, 2, 12), random(NODES, 2, 12), random(2, 12)
    graph = fg.Graph.from_edge_index(edge_index, size=(9, NODES))

    def message(x_i, x_j, softmax=fg.softmax):
        return softmax((F.leaky_relu(x_i + x_j, 0.2) * att).sum(-1, keepdim=True)) * x_j

    def oracle():
        messages = message(target[edge_index[1]], source[edge_index[0]], lambda s: pyg_softmax(s, edge_index[1]))
        return scatter(messages, edge_index[1], 0, NODES)

    assert_same(lambda: fg.propagate(graph, message, x=(source, target)), oracle, [source, target, att])


def test_several_results_and_one_weight_per_edge(edge_index):
    x, w = random(NODES, 5), random(EDGES)
    graph = fg.Graph.from_edge_index(edge_index, NODES)
    total, each = fg.propagate(graph, lambda x_j, w: (w * x_j, w.exp()), ["sum", "none"], x=x, w=w)
    torch.testing.assert_close(total, scatter(w[:, None] * x[edge_index[0]], edge_index[1], 0, NODES))
    torch.testing.assert_close(each, w.exp())


def test_a_changed_closure_takes_effect_without_a_new_program(edge_index):
    from fusedgnn.tape.regions import _steps

    graph, x = fg.Graph.from_edge_index(edge_index, NODES), torch.randn(NODES, 5)
    misses = set()
    for temperature in (0.3, 0.7, 11):

        def message(x_j):
            return x_j / temperature  # noqa: B023

        torch.testing.assert_close(fg.propagate(graph, message, x=x), gathered(edge_index, message, "sum", x=x))
        misses.add(_steps.cache_info().misses)
    assert len(misses) == 1


def test_dropout_is_seeded_and_shared_with_the_gradient(edge_index):
    graph, w = fg.Graph.from_edge_index(edge_index, NODES), torch.ones(EDGES, 40, requires_grad=True)
    outs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outs.append(fg.propagate(graph, lambda w: F.dropout(w, 0.25), "none", w=w))
    assert torch.equal(outs[0], outs[1])
    assert not torch.equal(outs[0], outs[2])
    assert (outs[0] == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    torch.testing.assert_close(torch.autograd.grad(outs[0].sum(), w)[0], outs[0])


def test_second_derivatives(edge_index):
    graph, gain = fg.Graph.from_edge_index(edge_index[:, :20] % 5, 5), random(3)

    def function(x, gain):
        return fg.propagate(graph, lambda x_i, x_j: torch.tanh(x_i * x_j * gain), x=x)

    assert torch.autograd.gradgradcheck(function, (random(5, 3), gain), fast_mode=True)


def test_compiles_as_one_graph(edge_index):
    lin, gain = nn.Linear(2 * WIDTH, WIDTH).double(), random(WIDTH)

    def message(x_i, x_j):
        return fg.softmax((x_i * x_j).sum(-1, keepdim=True)) * torch.sigmoid(
            gain * lin(torch.cat([x_i, x_j], -1)) * 0.3
        )

    def model(x, edge_index):
        return fg.propagate(fg.Graph.from_edge_index(edge_index, x.shape[0]), message, "mean", x=x)

    def oracle(x, edge_index):
        with fg.backend("reference"):
            return model(x, edge_index)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for nodes, edges in ((NODES, EDGES), (NODES + 7, EDGES - 9)):
        x, index = random(nodes, WIDTH), edge_index[:, :edges].clone()
        assert_same(lambda: compiled(x, index), lambda: oracle(x, index), [x, gain, lin.weight])  # noqa: B023


def _or_in_place(x_j, k):
    mask = same = x_j > 0
    mask |= k > 1
    return x_j * same


GAIN = torch.linspace(1, 2, 6, dtype=torch.float64)


@pytest.mark.parametrize(
    "message",
    [
        lambda x_i, x_j, k: torch.cat([x_i, x_j], 1),
        lambda x_j, k: torch.cat([x_j, x_j * x_j], 1),
        lambda x_j, k: torch.cat([x_j, k], 1)[:, -1:],
        lambda x_j, k: x_j * GAIN.to(x_j) * GAIN.type_as(k),
        lambda x_j, k: np.float64(2.5) * x_j.view(-1, np.int64(2), 3),
        lambda x_j, k: x_j * (k * 0.5),
        lambda x_j, k: (k > 1) * GAIN[2],
        lambda x_j, k: k**2.0,
        lambda x_j, k: k * 3,
        lambda x_j, k: k.sum(1),
        lambda x_j, k: (x_j > 0).masked_fill(k > 1, 0),
        lambda x_j, k: F.layer_norm(x_j, [6], GAIN.float()),
        lambda x_j, k: (x_j > 0).to(torch.uint8) - 1,
        _or_in_place,
    ],
)
def test_shapes_and_types_are_torchs(edge_index, message):
    data = {"x": torch.randn(NODES, 6).bfloat16(), "k": torch.randint(4, (EDGES, 1), dtype=torch.int32)}
    with fg.backend("reference"):
        out = fg.propagate(fg.Graph.from_edge_index(edge_index, NODES), message, "none", **data)
    torch.testing.assert_close(out, gathered(edge_index, message, "none", **data), rtol=0.02, atol=0.02)


def test_masks_and_integers_are_reduced_as_numbers(edge_index):
    graph, k = fg.Graph.from_edge_index(edge_index, NODES), torch.randint(4, (EDGES,))
    with fg.backend("reference"):
        outs = fg.propagate(graph, lambda k: (k > 1, k, fg.softmax(k)), ["sum", "mean", "none"], k=k)
    count, mean = scatter((k > 1).long(), edge_index[1], 0, NODES), scatter(k.float(), edge_index[1], 0, NODES, "mean")
    torch.testing.assert_close(outs, (count, mean, pyg_softmax(k.float(), edge_index[1])))


def _changes_a_closed_over_tensor(x_j):
    gain = torch.ones(WIDTH)
    out = x_j * gain
    gain += 1
    return out


def test_a_closed_over_tensor_is_read_when_the_function_uses_it(edge_index):
    graph, x = fg.Graph.from_edge_index(edge_index, NODES), random(NODES, WIDTH)
    out = fg.propagate(graph, _changes_a_closed_over_tensor, x=x)
    torch.testing.assert_close(out, gathered(edge_index, _changes_a_closed_over_tensor, "sum", x=x))


def _changes_a_view(x_j):
    x_j.view(-1, 2, 12).mul_(2)
    return x_j


@pytest.mark.parametrize(
    ("message", "named"),
    [
        (lambda x_j: torch.sort(x_j)[0], "sort"),
        (lambda x_j: x_j.cumsum(1), "cumsum"),
        (lambda x_j: x_j - x_j.mean(0), "mean along dimension 0"),
        (lambda x_j: x_j / x_j.sum(), "sum over all dimensions"),
        (lambda x_j: x_j if x_j[:, 0] > 0 else -x_j, "branch"),
        (lambda x_j: x_j.view(-1, 12), "mixes edges"),
        (lambda x_j: x_j.to(torch.bfloat16), "rounding to"),
        (lambda x_j: x_j[1:], "indexing along the edges"),
        (lambda x_j: F.batch_norm(x_j.view(-1, 2, 12), None, None, training=True), "batch_norm"),
        (lambda x_j: x_j * torch.ones(5), "do not broadcast"),
        (lambda x_j: math.exp(x_j), "conversion"),
        (lambda x_j: 1.0, "value per edge"),
        (lambda x_j, y_i: x_j, "needs y="),
        (lambda: None, "no argument for x"),
        (_changes_a_view, "mul in place"),
        (lambda x_j: torch.no_grad()(torch.sigmoid)(x_j), "no_grad"),
        (lambda x_j: x_j.to(x_j.dtype, copy=True), "copy"),
    ],
)
def test_what_cannot_be_traced_is_named(edge_index, message, named):
    with pytest.raises(ValueError, match=named):
        fg.propagate(fg.Graph.from_edge_index(edge_index, NODES), message, x=torch.randn(NODES, WIDTH))


def test_a_function_of_absurd_depth_is_refused(edge_index):
    def message(x_j):
        for _ in range(500):
            x_j = x_j.sin()
        return x_j

    with pytest.raises(ValueError, match="the limit is 200"):
        fg.propagate(fg.Graph.from_edge_index(edge_index, NODES), message, x=torch.randn(NODES, 3))
