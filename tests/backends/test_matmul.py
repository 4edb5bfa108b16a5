"""The dense kernel against float64, on every instruction set of this processor."""

import pytest
import torch

from fusedgnn.backends.cpu import matmul
from fusedgnn.native import supported_targets
from fusedgnn.ops.dense import linear

SHAPES = [(1, 1, 1), (7, 3, 5), (53, 130, 47), (1100, 64, 128), (2051, 300, 81)]


@pytest.fixture(params=[target.name for target in supported_targets()])
def _target(request, monkeypatch):
    monkeypatch.setenv("FUSEDGNN_TARGET", request.param)
    torch.manual_seed(0)


def close(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=3e-6 * max(float(expected.abs().max()), 1))


@pytest.mark.usefixtures("_target")
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_products(rows, inputs, outputs):
    x, weight = torch.randn(rows, inputs + 3)[:, 1:-2], torch.randn(inputs, outputs).T
    bias, other = torch.randn(outputs, 2)[:, 0], torch.randn(rows, outputs)
    expected = x.double() @ weight.double().T
    close(matmul.product(x, weight), expected)
    close(matmul.product(x.T.contiguous().T, weight.contiguous(), bias), expected + bias)
    close(matmul.product(x, weight, bias, into=other.clone()), expected + bias + other)
    close(matmul.transposed_product(other, x), other.double().T @ x.double())
    close(matmul.transposed_product(torch.ones(()).expand(rows, 3), x), x.double().sum(0).expand(3, -1))


@pytest.mark.usefixtures("_target")
def test_threads_change_no_bits():
    x, weight, before = torch.randn(5000, 70), torch.randn(33, 70), torch.get_num_threads()
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append((matmul.product(x, weight), matmul.transposed_product(x, x)))
    torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


def test_linear_has_two_derivatives_on_the_kernel(monkeypatch):
    calls, call = [], matmul._call
    monkeypatch.setattr(matmul, "_winning_shapes", lambda target: matmul._SHAPES["avx512"])
    monkeypatch.setattr(matmul, "_call", lambda *args: (calls.append(args), call(*args)))
    torch.manual_seed(0)
    given = [torch.randn(shape) for shape in ((1000, 100), (50, 100), (50,), (1000, 50))]

    def derivatives(function, dtype):
        x, weight, bias, other = inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in given]
        loss = function(x, weight, bias, other * 1).square().sum()
        first = torch.autograd.grad(loss, inputs, retain_graph=True)
        (again,) = torch.autograd.grad(loss, x, create_graph=True)
        return *first, *torch.autograd.grad(again.square().sum(), inputs)

    ours = derivatives(linear, torch.float32)
    assert len(calls) >= 3
    for actual, expected in zip(ours, derivatives(lambda x, w, b, o: x @ w.T + b + o, torch.float64), strict=True):
        close(actual, expected)
