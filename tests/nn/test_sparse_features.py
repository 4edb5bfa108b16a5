"""Features that are mostly zeros are multiplied as a sparse matrix, with the dense product's results."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusedgnn as fg
from fusedgnn.native import supported_targets
from fusedgnn.ops.dense import linear

pytestmark = pytest.mark.needs_c
EDGES = torch.randint(1100, (2, 3000), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def words(rows=1100, columns=1000, dtype=torch.float64):
    return torch.randn(rows, columns, dtype=dtype) * (torch.rand(rows, columns) < 0.02)


def count(log):
    """Of sparse products, and of their gradients."""
    return [sum(entry.op == name for entry in log) for name in ("sparse_features", "sparse_features.backward")]


def sparse_products(layers, x, call=lambda layer, x: layer(x, EDGES)):
    """How many the fused layer ran, having checked it against the stock one."""
    found = []
    with fg.explain() as log:
        for layer in layers:
            out = call(layer, x)
            found.append((out, grad(out.sin().sum(), list(layer.parameters()))))
    assert_close(*found, equal_nan=True)
    assert all(entry.fused for entry in log)
    return count(log)


def pair(name="GCNConv"):
    stock, fused = (getattr(package, name)(1000, 16).double() for package in (pyg, fg.nn))
    fused.load_state_dict(stock.state_dict())
    return stock, fused


@pytest.mark.parametrize(("name", "products"), [("GCNConv", 1), ("SAGEConv", 2), ("GATConv", 1)])
def test_layers(name, products):
    assert sparse_products(pair(name), words()) == [products, products]


def test_the_choice_follows_the_call_alone():
    layers, x = pair(), words()
    for refill, expected in ((words(), 1), (x + 1, 0), (words(), 1), (x * 0, 1)):
        x.numpy()[:] = refill
        assert sparse_products(layers, x) == [expected, expected]
    assert sparse_products(layers, words().requires_grad_()) == [0, 0]


def test_checkpoint():
    assert sparse_products(pair(), words(), lambda layer, x: checkpoint(layer, x, EDGES, use_reentrant=False)) == [2, 1]


@pytest.mark.parametrize("target", [each.name for each in supported_targets()])
@pytest.mark.parametrize(("rows", "columns", "width"), [(1100, 1001, 19), (8300, 128, 247), (16400, 65, 128)])
@pytest.mark.parametrize("adds", [False, True])
def test_shapes_and_threads(rows, columns, width, adds, target, monkeypatch):
    monkeypatch.setenv("FUSEDGNN_TARGET", target)
    x, addend, cotangent = words(rows, columns, torch.float32), torch.randn(rows, width), torch.randn(rows, width)
    x[7], x[-1, -1] = 1, 2  # a full row, and the very last entry
    weight, bias = torch.randn(columns, width).T.requires_grad_(), torch.randn(width, requires_grad=True)
    found, before = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            with fg.explain() as log:
                out = linear(x, weight, bias, addend.clone() if adds else None)
                found.append((out, *grad(out, (weight, bias), cotangent)))
            assert count(log) == [1, 1]
    finally:
        torch.set_num_threads(before)
    assert_close(found[0][:2], found[1][:2], rtol=0, atol=0)
    x, weight, cotangent = x.double(), weight.double(), cotangent.double()
    expected = x @ weight.T + bias + addend * adds, cotangent.T @ x, cotangent.sum(0)
    assert_close(found[0], expected, check_dtype=False, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(("position", "products"), [(0, [1, 1]), (1, [0, 0]), (2, [1, 0])])
def test_numbers_that_are_not_finite(value, position, products):
    x, weight, cotangent = tensors = words(), torch.randn(16, 1000).double(), torch.randn(1100, 16).double()
    tensors[position][3, 5] = value
    with fg.explain() as log:
        out = linear(x, weight.requires_grad_())
        assert_close((out, *grad(out, weight, cotangent)), (x @ weight.T, cotangent.T @ x), equal_nan=True)
    assert count(log) == products


def test_second_derivatives_and_a_changed_input():
    x, weight = words(), torch.randn(16, 1000, dtype=torch.float64, requires_grad=True)

    def second(product):
        (first,) = grad(product(x, weight).sin().sum(), weight, create_graph=True)
        return grad(first.square().sum(), weight)

    with fg.explain() as log:
        assert_close(second(linear), second(torch.nn.functional.linear))
    assert count(log) == [1, 1]
    out = linear(x, weight)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
