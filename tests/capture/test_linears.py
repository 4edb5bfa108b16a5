"""A Linear that the watcher meets runs on the faster product, whatever its leading dimensions."""

import pytest
import torch
from torch.nn import functional

import fusedgnn as fg
from fusedgnn.backends.cpu import matmul


@pytest.mark.parametrize(("rows", "products"), [((600,), 0), ((2040,), 2), ((2, 1020), 2), ((2100,), 3), ((3, 700), 3)])
def test_values_and_gradients(rows, products, monkeypatch):
    calls, call = [], matmul._call
    monkeypatch.setattr(matmul, "_winning_shapes", lambda target: (256, 1 << 21))
    monkeypatch.setattr(matmul, "_call", lambda *args: calls.append(call(*args)))
    torch.manual_seed(0)
    given = [torch.randn(shape, requires_grad=True) for shape in ((*rows, 256), (130, 256), (130,))]
    exact, cotangent = [each.detach().double().requires_grad_() for each in given], torch.randn(*rows, 130)

    def layer(x, weight, bias, edge_index):
        return functional.linear(x, weight, bias).add_(1)

    ours, expected = fg.accelerate(layer)(*given, torch.zeros(2, 9, dtype=torch.int64)), layer(*exact, None)
    found = ours, *torch.autograd.grad(ours, given, cotangent)
    wanted = expected, *torch.autograd.grad(expected, exact, cotangent.double())
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-3, check_dtype=False)
    assert len(calls) == products
    assert products == 3 or torch.equal(ours, layer(*given, None))
