"""Profile-guided stages: the search against brute force, and the pipeline against its plan."""

import random
import time
from itertools import combinations, pairwise

import pytest
import torch
from torch import nn

from fusedgnn.streaming import offload, planning
from fusedgnn.streaming.merging import Layer, Link, merge
from tests.streaming.test_offload import ACTIVATION, perceptron, traffic  # noqa: F401

# ruff: noqa: F811


def delay(layers, link, room, ends):
    """Of a step with two buffers, or None if the stages do not fit them."""
    stages = [[sum(column) for column in zip(*layers[a:b], strict=True)] for a, b in pairwise([0, *ends])]
    if any(first[0] + second[0] > room for first, second in pairwise([[0], *stages])):
        return None
    total = 0
    for (size, _, _), (_, *computing) in pairwise(stages[:-1]):
        for moving, beside in zip((size * link.write, size * link.read), computing, strict=True):
            total += link.latency + max(moving, beside) - beside + link.drag * min(moving, beside)
    return total


@pytest.mark.parametrize("seed", range(30))
def test_no_other_stages_wait_less(seed):
    draw = random.Random(seed)
    layers = [Layer(draw.randint(1, 9), draw.expovariate(0.2), draw.expovariate(0.1)) for _ in range(9)]
    link, room = Link(draw.random(), 2 * draw.random(), 2 * draw.random(), draw.random() / 2), draw.randint(12, 45)
    plans = [[*cuts, 9] for count in range(9) for cuts in combinations(range(1, 9), count)]
    delays = [each for plan in plans if (each := delay(layers, link, room, plan)) is not None]
    ends = merge(layers, link, room)
    assert delay(layers, link, room, ends) == pytest.approx(min(delays)) if delays else ends is None


def test_a_quick_layer_is_merged_with_a_slow_one():
    layers, link = [Layer(1, 2.0 * (i % 2), 2.0 * (i % 2)) for i in range(12)], Link(0, 1, 1, 0)
    assert delay(layers, link, 4, merge(layers, link, 4)) == 0
    assert delay(layers, link, 4, range(1, 13)) > 0


@pytest.mark.parametrize("room", [10, 4000])
def test_a_very_deep_model_is_planned(room):
    layers, link = [Layer(i % 2, 0.001, 0.001) for i in range(20_000)], Link(1, 0.001, 0.001, 0.5)
    ends = merge(layers, link, room)
    assert ends[-1] == len(layers)
    assert delay(layers, link, room, ends) <= delay(layers, link, room, range(room, 20_001, room)) * 1.2


def steps(model, x, budget, traffic, count=planning.TIMED_STEPS + 1, merge="profile"):
    """Each has the gradients of a step in memory. The traffic is the last one's, without the probes of the store."""
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    for _ in range(count):
        traffic.clear()
        with offload(model, budget, merge=merge):
            gradients = torch.autograd.grad(model(x).sum(), list(model.parameters()))
        torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
    return [[sum(sizes) / ACTIVATION for way, sizes in traffic if way == wanted] for wanted in ("write", "read")]


@pytest.fixture
def plans(monkeypatch):
    made = []

    def planned(layers, link, room):
        made.append((layers, merge(layers, link, room)))
        return made[-1][1]

    monkeypatch.setattr(planning, "merge", planned)
    return made


def test_later_steps_move_the_planned_stages_once_each_way(plans, traffic, monkeypatch):
    monkeypatch.setattr(planning, "measure_link", lambda *_: Link(1.0, 1e-12, 1e-12, 0.5))  # so: few transfers
    model, x = perceptron(24)
    written, read = steps(model, x, 10 * ACTIVATION, traffic)
    ((layers, ends),) = plans
    planned = [sum(layer.size for layer in layers[a:b]) / ACTIVATION for a, b in pairwise([0, *ends])]
    assert written == planned[:-2] == read[::-1]
    assert sum(planned) == 24
    assert len(written) == 3 < len(steps(model, x, 10 * ACTIVATION, traffic, 1, "size")[0])
    assert set(steps(model, x, 10 * ACTIVATION, traffic, 1, "none")[0]) == {1}


def test_a_layer_is_given_the_time_that_it_computes(plans, traffic, monkeypatch):
    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            clock[0] += 100
            return x.view_as(x)

        @staticmethod
        def backward(context, gradient):
            clock[0] += 1000
            return gradient

    clock, now = [0], time.perf_counter
    monkeypatch.setattr(planning, "time", type("Clock", (), {"perf_counter": lambda: now() + clock[0]}))
    model, x = perceptron()
    model[8].register_forward_hook(lambda _, __, out: Slow.apply(out))
    steps(model, x, 4 * ACTIVATION, traffic)
    layers = [layer for layer in plans[0][0] if layer.size]
    assert [round(layer.forward, -2) for layer in layers] == [0, 0, 0, 100, 0, 0, 0, 0]  # its input
    assert [round(layer.backward, -2) for layer in layers] == [0, 0, 0, 0, 1000, 0, 0, 0]


def test_larger_batches_than_were_timed_keep_to_the_budget(traffic):
    model, x = perceptron(24)
    steps(model, x, 12 * ACTIVATION, traffic)
    written, _ = steps(model, x.repeat(3, 1), 12 * ACTIVATION, traffic, 1)
    assert max(written) <= 12
    assert 3 * 24 - sum(written) <= 12


def test_a_model_that_changes_is_timed_again(plans, traffic):
    model, x = perceptron()
    steps(model, x, 4 * ACTIVATION, traffic, 6)
    assert len(plans) == 1
    model.extend(perceptron()[0])
    steps(model, x, 4 * ACTIVATION, traffic, 5)
    assert [sum(layer.size for layer in layers) for layers, _ in plans] == [8 * ACTIVATION, 16 * ACTIVATION]


def test_what_fits_stays(traffic):
    assert steps(*perceptron(), "1MiB", traffic, 5) == [[], []]


def test_an_unknown_way_of_merging():
    with pytest.raises(ValueError, match="merge must be one of none, size"), offload(nn.Tanh(), 1, merge="all"):
        pass
