"""Random draws, rounding, views and the histories of outputs are torch's."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn import functional

from tests.capture.twice import EDGES, NODES, WIDTH, graph, random, same, summed, with_gradients

pytestmark = pytest.mark.usefixtures("thresholds_off")

LAYOUTS = {
    "in order": lambda m: m,
    "transposed": lambda m: m.transpose(1, 2),
    "computed from a transposed one": lambda m: m.transpose(1, 2) * 2,
    "edges last": lambda m: m.movedim(0, -1).contiguous().movedim(-1, 0).sin(),
    "from an einsum": lambda m: torch.einsum("ehd,eh->edh", m, m.sum(-1)),
    "with a transposed operand": lambda m: torch.ones(4, 2, EDGES, dtype=m.dtype).permute(2, 1, 0) * m,
}
DRAWS = {
    "normal": lambda m: m + torch.randn_like(m),
    "in place": lambda m: m * torch.empty_like(m).uniform_(),
    "dropout": lambda m: functional.dropout(m, 0.3),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("draw", DRAWS)
def test_draws_follow_the_layout(layout, draw):
    def layer(x, i):
        noisy = DRAWS[draw](LAYOUTS[layout]((x[i[0]] * x[i[1]]).view(-1, 2, 4)))
        return summed(noisy.sum((1, 2))[:, None] * x[i[0]], i[1])

    same(lambda convert: convert(layer)(*graph()))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_result_has_torchs_strides(layout):
    same(lambda convert: convert(lambda x, i: LAYOUTS[layout](x[i[0]].view(-1, 2, 4)))(*graph()).stride(), False)


def test_a_write_through_an_einsum_reaches_its_base():
    def layer(x, i):
        messages = (x[i[0]] * x[i[1]]).view(-1, 2, 4)
        torch.einsum("ehd->edh", messages).mul_(2)
        return summed(messages.flatten(1) * x[i[0]], i[1])

    same(lambda convert: convert(layer)(*graph()))


@pytest.mark.parametrize(
    "narrow",
    [torch.Tensor.float, lambda m: m.to(torch.float32), lambda m: (m.float() * 0).add_(m), torch.Tensor.bfloat16],
)
def test_casts_round(narrow):
    def layer(x, i):
        messages = x[i[0]] * x[i[1]]
        return summed((messages - narrow(messages).double()).abs() * 1e7 * x[i[0]], i[1])

    same(lambda convert: convert(layer)(*graph()))


class Dropping(pyg.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_j):
        return functional.dropout(x_j, 0.4, self.training)


def test_dropout_in_a_message_draws_torchs_mask():
    def experiment(convert):
        x, edge_index = graph()
        return with_gradients(convert(Dropping())(x, edge_index), x)

    assert all(entry.fused for entry in same(experiment))


@pytest.mark.parametrize("use", [lambda u: u, lambda u: u.detach(), lambda u: u > 0])
def test_an_unused_output_gives_no_gradient_and_calls_no_hook(use):
    def heads(x, u, i):
        messages = x[i[0]]
        return summed(messages.tanh() * (u[i[1]] > 0), i[1]), summed(messages * use(u[i[1]]), i[1])

    def experiment(convert):
        (x, edge_index), u, calls = graph(), random(NODES, WIDTH), []
        (hidden := u * 2).register_hook(calls.append)
        return with_gradients(convert(heads)(x, hidden + 1, edge_index)[0], x), u.grad is None, len(calls)

    same(experiment)


def test_independent_outputs_have_a_backward_pass_each():
    def experiment(convert):
        (x, edge_index), first, second = graph(), nn.Linear(WIDTH, 3).double(), nn.Linear(WIDTH, 3).double()

        def heads(x, i):
            messages = x[i[0]]
            return [summed(each(messages).tanh(), i[1]) for each in (first, second)]

        outs = convert(heads)(x.detach(), edge_index)
        return with_gradients(outs[0], first), with_gradients(outs[1], second)

    same(experiment)


@pytest.mark.parametrize("tail", [NODES, EDGES, 1])
def test_a_cat_along_the_edges_may_have_any_tail(tail):
    def layer(x, i):
        weights = torch.cat([(x[i[0]] * x[i[1]]).sum(-1), torch.ones(tail, dtype=x.dtype)]) * 2
        return weights, summed(x[i[0]], i[1])

    same(lambda convert: convert(layer)(*graph()))


def test_chebconv():
    def experiment(convert):
        (x, edge_index), layer = graph(), convert(pyg.ChebConv(WIDTH, WIDTH, K=3).double())
        return with_gradients(layer(x, edge_index), x, layer)

    same(experiment)
