"""Dropout's masks from the kernel are torch's, bit for bit, and so is the generator afterwards."""

import threading

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fusedgnn as fg
from fusedgnn.backends.cpu import draws
from fusedgnn.native import current_target

SPELLINGS = {
    "function": lambda x, rate: functional.dropout(x, rate),
    "module": lambda x, rate: torch.nn.Dropout(rate, inplace=True)(x * 1),
    "operator": lambda x, rate: torch.dropout(x, rate, True),
    "keywords": lambda x, rate: torch.dropout(input=x, p=rate, train=True),
    "in place": lambda x, rate: torch.dropout_(x * 1, rate, True),
    "checkpoint": lambda x, rate: checkpoint(functional.dropout, x * x, rate, use_reentrant=False),
}


@pytest.fixture
def drawn(monkeypatch):
    assert draws._kernel(current_target()) is not None
    results, draw = [], draws._draw
    monkeypatch.setattr(draws, "_draw", lambda *args: results.append(draw(*args)) or results[-1])
    return results


def outcome(function, x, rate, used=0):
    torch.manual_seed(used)
    torch.rand(used)  # one word each, so that a pair may span two blocks
    torch.randn(used % 2, dtype=torch.float64)  # leaves a second normal draw in the state
    y = function(x, rate)
    return y, *torch.autograd.grad(y, x, torch.ones_like(y)), torch.get_rng_state(), torch.randn(3, dtype=torch.float64)


def assert_same(function, *given):
    for ours, stock in zip(outcome(fg.accelerate(function), *given), outcome(function, *given), strict=True):
        assert torch.equal(ours, stock)
        assert ours.stride() == stock.stride()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_and_type(drawn, spelling, dtype):
    assert_same(SPELLINGS[spelling], torch.randn(3, 41, 37, dtype=dtype, requires_grad=True), 0.3)
    assert len(drawn) == 1
    assert drawn[0] is not None


@pytest.mark.parametrize("used", [0, 1, 2, 311, 619, 620, 622, 623, 624, 625])
def test_any_place_in_the_generators_block(drawn, used):
    cases = [(4096, 0.5), (4368, 1e-9), (4992, 0.1), (4993, 1 - 1e-9), (10_007, 0.9)]
    for count, rate in cases:
        assert_same(SPELLINGS["function"], torch.randn(count, requires_grad=True), rate, used)
    assert len(drawn) == len(cases)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, rate: functional.dropout(x.T, rate),
        lambda x, rate: functional.dropout(x, rate, training=False) * 1,
        lambda x, rate: functional.dropout(x, 1.0),
        lambda x, rate: functional.dropout(x, 0.0) * 1,
        lambda x, rate: torch.vmap(functional.dropout, randomness="different")(x.expand(2, -1, -1).contiguous()),
    ],
)
def test_what_is_left_to_torch(drawn, function):
    assert_same(function, torch.randn(90, 70, requires_grad=True), 0.3)
    assert not drawn


def test_a_bad_rate_raises_torchs_error():
    with pytest.raises(ValueError, match="between 0 and 1"):
        fg.accelerate(SPELLINGS["function"])(torch.randn(5000), 1.5)


def test_numbers_that_another_thread_took_are_not_used_again(monkeypatch):
    assert draws._kernel(current_target()) is not None
    bits, others = draws._kept_bits, []

    def meanwhile(*args):
        thread = threading.Thread(target=lambda: others.append(torch.rand(5)))
        thread.start()
        thread.join()
        return bits(*args)

    monkeypatch.setattr(draws, "_kept_bits", meanwhile)
    torch.manual_seed(0)
    found = fg.accelerate(SPELLINGS["function"])(torch.ones(5000), 0.5)
    torch.manual_seed(0)
    assert torch.equal(others[0], torch.rand(5))
    assert torch.equal(found, functional.dropout(torch.ones(5000), 0.5))
