"""What `propagate` does with code that looks at more than values, against the same code on gathered tensors."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusedgnn as fg
from fusedgnn.tape import form, nodes
from tests.ops.test_propagate import EDGES, NODES, check, edge_index, gathered, random  # noqa: F401


def test_recording_computes_nothing(edge_index):  # noqa: F811
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    def message(x_i, x_j, e):
        with Watch():
            return lin(torch.cat([x_i, x_j[:, 2:], e.view(-1, 2, 2).flatten(1)], 1)).chunk(2, 1)[0]

    seen, lin = [], torch.nn.Linear(14, 8).double()
    with fg.backend("reference"):
        fg.propagate(fg.Graph.from_edge_index(edge_index, NODES), message, x=random(NODES, 6), e=random(EDGES, 4))
    assert set(seen) <= {torch.ops.aten.promote_types.default, torch.ops.aten.clone.default}  # of the weights


@pytest.mark.parametrize("forward", [lambda x: x, lambda x: x.view_as(x), torch.clone])
def test_gradient_reversal_keeps_its_backward(edge_index, forward):  # noqa: F811
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return forward(x)

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def backward(ctx, grad):
            return -grad

    def message(x_i, x_j):
        return Reverse.apply(x_j * x_i) * x_j

    x, graph = random(NODES, 3), fg.Graph.from_edge_index(edge_index, NODES)
    with fg.explain() as log:
        outs = fg.propagate(graph, message, x=x), gathered(edge_index, message, "sum", x=x)
    torch.testing.assert_close(*[(out, torch.autograd.grad(out.sum(), x)) for out in outs])
    assert ["autograd.Function" in entry.reason for entry in log if not entry.fused] == [True]
    assert log[-1].fused
    with pytest.raises(ValueError, match=r"autograd\.Function"):
        torch.func.grad(lambda x: fg.propagate(graph, message, x=x).sum())(x)
    with pytest.raises(Exception, match=r"autograd\.Function"):
        torch.compile(lambda x: fg.propagate(graph, message, x=x), backend="aot_eager")(x)


KINKS = {
    "clamp": lambda x_i, x_j: x_j.clamp(-1, 1) + x_i.clamp_min(0) + x_j.clamp(max=0.0),
    "clamp by tensors": lambda x_i, x_j: x_j.clamp(min=x_i) + x_j.clamp(max=x_i) * 3,
    "infinity norm": lambda x_i, x_j: (x_j - x_i).norm(math.inf, 1, keepdim=True),
    "sign": lambda x_j: x_j.sign(),
    "floor": lambda x_j: x_j.floor(),
}


@pytest.mark.parametrize("name", KINKS)
def test_gradients_at_kinks_are_torchs(edge_index, name):  # noqa: F811
    x, graph = torch.randint(-2, 3, (NODES, 4)).double().requires_grad_(), fg.Graph.from_edge_index(edge_index, NODES)
    with fg.explain() as log:
        outs = fg.propagate(graph, KINKS[name], x=x), gathered(edge_index, KINKS[name], "sum", x=x)
        torch.testing.assert_close(*[(out, torch.autograd.grad(out.sum(), x)) for out in outs])  # zeros, never None
    assert [entry.fused for entry in log] == [True, True]


@pytest.mark.parametrize("offset", [0, 1e6])
def test_a_product_of_a_difference_keeps_its_digits(offset):
    """Two clusters far apart, so that no common centre would help."""
    torch.manual_seed(0)
    index = torch.randint(10, (2, 60)) + 10 * (torch.arange(60) % 2)
    x, lin = (
        torch.randn(20, 32) + offset * torch.tensor([1.0, -1.0]).repeat_interleave(10)[:, None],
        torch.nn.Linear(32, 4),
    )
    with fg.explain() as log:
        out = fg.propagate(fg.Graph.from_edge_index(index, 20), lambda x_i, x_j: lin(x_j - x_i).tanh(), "none", x=x)
    expected = lin(x[index[0]] - x[index[1]]).tanh()
    gradients = [torch.autograd.grad(each.sum(), lin.weight) for each in (out, expected)]
    torch.testing.assert_close((out, gradients[0]), (expected, gradients[1]), atol=1e-4, rtol=1e-4)
    assert [entry.fused for entry in log] == [True]


def test_nan_in_a_node_without_edges_does_not_reach_a_weight(edge_index):  # noqa: F811
    x, lin = random(NODES, 4).detach(), torch.nn.Linear(4, 4).double()
    x[-1] = math.nan
    check(edge_index, lambda x_i, x_j: lin(x_j) * lin(x_i), "sum", lin.parameters(), x=x)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_a_last_product_moves_behind_the_sum(edge_index, reduce):  # noqa: F811
    lin = torch.nn.Linear(130, 120).double()  # per edge, this one would be left to torch
    check(edge_index, lambda x_i, x_j: lin(x_i * x_j), reduce, lin.parameters(), x=random(NODES, 130))


def test_the_verifier_finds_a_wrong_shape():
    source = nodes.Given(0, (5, 6), torch.float32, ()).over("source")
    form.verify([nodes.reshape(source, (2, 3))])
    with pytest.raises(AssertionError, match="malformed"):
        form.verify([source.then("reshape", shape=(2, 2))])
