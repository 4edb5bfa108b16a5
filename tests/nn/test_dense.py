import pytest
import torch

from fusedgnn.ops import dense


@pytest.fixture(autouse=True)
def _everything_is_large(monkeypatch):
    monkeypatch.setattr(dense, "_LARGE", 1)


@pytest.mark.parametrize("addend", [None, (5, 6), (5, 2, 3)])
@pytest.mark.parametrize("biased", [False, True])
def test_linear_to_second_order(addend, biased):
    shapes = [(5, 4), (6, 4), (6,) if biased else None, addend]
    inputs = [shape and torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def product(x, weight, bias, add_to):
        return dense.linear(x, weight, bias, None if add_to is None else add_to.clone())

    out, expected = product(*inputs), torch.nn.functional.linear(*inputs[:3])
    assert "_Linear" in out.grad_fn.name()
    torch.testing.assert_close(out, expected if addend is None else expected.view(addend) + inputs[3])
    assert torch.autograd.gradcheck(product, inputs, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(product, inputs)


@pytest.mark.parametrize("used", [(0, 1, 2), (0,), (2,)])
def test_linears_of_one_input_to_second_order(used):
    shapes = [(5, 4), (6, 4), (6,), (3, 4), (2, 4)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def products(x, first, bias, second, third):
        outputs = dense.linears(x, (first, bias), (second, None), (third, None))
        return torch.cat([outputs[i] for i in used], 1)

    x, first, bias, second, third = inputs
    expected = torch.cat([[x @ first.T + bias, x @ second.T, x @ third.T][i] for i in used], 1)
    gradients = [
        torch.autograd.grad(y.square().sum(), inputs, allow_unused=True) for y in (products(*inputs), expected)
    ]
    torch.testing.assert_close(*gradients)
    _, out = dense.linears(x, (first, bias), (second, None))
    assert "_Linear" in out.grad_fn.next_functions[0][0].name()
    assert torch.autograd.gradcheck(products, inputs, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(products, inputs)


def test_autocast_is_left_to_torch():
    with torch.autocast("cpu", torch.bfloat16):
        assert dense.linear(torch.ones(5, 4), torch.ones(6, 4)).dtype == torch.bfloat16
