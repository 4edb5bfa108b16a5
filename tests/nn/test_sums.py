"""A message that is a weighted sum runs without being recorded, and nothing else is taken for one."""

import copy
from types import FunctionType

import pytest
import torch
from torch_geometric.nn import MessagePassing

import fusedgnn as fg
from fusedgnn.capture import stack
from fusedgnn.capture.recorder import Recorder

NODES, EDGES, WIDTH = 40, 9000, 5
CALLS = []


class Layer(MessagePassing):
    scale = 1.0

    def forward(self, x, edge_index, w):
        self.watched = stack.active() is not None
        return self.propagate(edge_index, x=x, w=w)


def in_place(self, x_j, w):
    x_j *= w.view(-1, 1)
    return x_j


def counted(self, x_j, w):
    CALLS.append(1)
    return x_j * w[:, None]


def forgiving(self, x_j, w):
    try:
        return x_j * w.exp()[:, None]
    except:  # noqa: E722
        return x_j


SUMS = [
    lambda self, x_j, w: x_j,
    lambda self, x_j, w: w.view(-1, 1) * x_j,
    lambda self, w, x_j: x_j if w is None else x_j * w.unsqueeze(-1),
    lambda self, x_j, w: x_j * w[..., None].reshape((-1, 1)),
]
OTHERS = [
    lambda self, x_j, w: x_j * w[:, None] * self.scale,
    lambda self, x_j, w: x_j * w[:, None] * w[:, None],
    lambda self, x_j, w: x_j * w[:, None].abs(),
    lambda self, x_j, w: x_j * w[:, None] if w.numel() > 5 else x_j,
    lambda self, x_i, w: x_i * w[:, None],
    lambda self, x_j, w: x_j * x_j,
    in_place,
    counted,
    forgiving,
]


def layer_with(message, **options):
    message = FunctionType(message.__code__, globals(), "message")  # PyG looks it up by its name
    return type("Tried", (Layer,), {"message": message})(**options)


def results(layer, edge_index, weighted=True, batch=()):
    torch.manual_seed(0)
    x, w = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((*batch, NODES, WIDTH), EDGES))
    out = layer(x, edge_index, w if weighted else None)
    first = torch.autograd.grad(out.sin().sum(), (x, w), create_graph=True, allow_unused=True)
    return out, first, torch.autograd.grad(first[0].square().sum(), (x, w), allow_unused=True)


@pytest.fixture
def recorded(monkeypatch):
    calls, gather = [], Recorder.gather
    monkeypatch.setattr(Recorder, "gather", lambda *args: calls.append(1) or gather(*args))
    return calls


@pytest.mark.parametrize("options", [{}, {"aggr": "mean", "flow": "target_to_source"}])
@pytest.mark.parametrize("message", SUMS + OTHERS)
def test_values_and_gradients(message, options, recorded):
    stock, edge_index = layer_with(message, **options), torch.randint(NODES - 1, (2, EDGES))
    with fg.explain() as log:
        ours = results(fg.accelerate(copy.deepcopy(stock)), edge_index)
    torch.testing.assert_close(ours, results(stock, edge_index))
    assert log
    assert all(entry.fused for entry in log)
    assert bool(recorded) == (message in OTHERS)


def test_a_batch_of_features_is_laid_out_as_in_stock(recorded):
    stock, edge_index = layer_with(SUMS[1]), torch.randint(NODES, (2, EDGES))
    ours, expected = (results(each, edge_index, batch=(2, 3)) for each in (fg.accelerate(copy.deepcopy(stock)), stock))
    torch.testing.assert_close(ours, expected)
    assert (ours[0].stride(), recorded) == (expected[0].stride(), [])


def test_a_sum_needs_no_watcher_and_follows_its_arguments(recorded):
    stock, edge_index = layer_with(SUMS[2]), torch.randint(NODES, (2, EDGES))
    ours = fg.accelerate(copy.deepcopy(stock))
    for weighted, watched in ((True, True), (True, False), (False, True), (False, False)):
        before = fg.backends.log.fused_so_far()
        torch.testing.assert_close(results(ours, edge_index, weighted), results(stock, edge_index, weighted))
        assert (ours.watched, fg.backends.log.fused_so_far() > before) == (watched, True)
    assert not recorded


def test_a_message_with_an_effect_runs_once_for_each_call():
    layer, edge_index = fg.accelerate(layer_with(counted)), torch.randint(NODES, (2, EDGES))
    CALLS.clear()
    results(layer, edge_index), results(layer, edge_index)
    assert len(CALLS) == 2


def test_the_values_of_a_matrix_are_weights_even_if_none_are_given():
    class Weighted(MessagePassing):
        def forward(self, x, matrix):
            return self.propagate(matrix, x=x, edge_weight=None)

        def message(self, x_j, edge_weight):
            return x_j if edge_weight is None else edge_weight.view(-1, 1) * x_j

    x, dense = torch.randn(NODES, WIDTH), torch.randn(NODES, NODES).relu()
    torch.testing.assert_close(fg.accelerate(Weighted())(x, dense.to_sparse()), dense @ x)
