"""Small cases in which an accelerated layer must do what stock PyG does."""

import pytest
import torch
from torch import nn
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import scatter

import fusedgnn as fg
from tests.experiments import scripted, weighed

EDGES = torch.tensor([[0, 1, 2, 2, 0], [1, 2, 0, 1, 1]])


class Layer(MessagePassing):
    def __init__(self, function):
        super().__init__()
        self.function, self.lin, self.kept = function, nn.Linear(4, 4).double(), []

    def forward(self, x, e):
        return self.propagate(EDGES, x=x, e=e)

    def message(self, x_j, e):
        return self.function(self, x_j, e)


def outcome(layer):
    x, e = (torch.randn(rows, 4, dtype=torch.float64, requires_grad=True) for rows in (3, 5))
    out = layer(x, e)
    for each in layer.kept:
        each.retain_grad()
    if out.requires_grad:
        weighed(out).backward()
    return [out, *(each.grad for each in (x, e, *layer.parameters(), *layer.kept))]


def assert_as_stock(function, fused=True, kind=Layer):
    torch.manual_seed(0)
    want = outcome(kind(function))
    torch.manual_seed(0)
    with fg.explain() as log:
        got = outcome(fg.accelerate(kind(function)))
    torch.testing.assert_close(got, want)
    assert not fused or all(entry.backend != "pyg" for entry in log)


def test_a_part_that_is_sliced_away_gets_zeros():
    assert_as_stock(lambda layer, x_j, e: torch.cat([x_j, layer.lin(e)], 1)[:, :4])


@pytest.mark.parametrize("fold", ["sum", "prod", "amax"])
def test_a_fold_over_repeats_that_the_gradient_does_not_need(fold):
    assert_as_stock(lambda layer, x_j, e: x_j + getattr(e.detach()[:, None].expand(-1, 3, -1), fold)(1))


@pytest.mark.parametrize("second", [lambda value: value, torch.sin], ids=["itself", "a function of it"])
def test_equal_kept_tensors_have_their_own_gradients(second):
    def message(layer, x_j, e):
        layer.kept += [layer.lin(x_j + e), second(layer.lin(x_j + e))]
        return layer.kept[0] * layer.kept[1].cos()

    assert_as_stock(message)


def test_one_table_at_two_indices():
    class Typed(Layer):
        def forward(self, x, e):
            return self.propagate(EDGES, x=x, a=EDGES[0], b=EDGES[1])

        def message(self, x_j, a, b):
            return x_j * self.lin.weight[a] + self.lin.weight[b]

    assert_as_stock(None, kind=Typed)


def test_node_types_may_change_before_the_backward_pass():
    class Retyped(Layer):
        def forward(self, x, e):
            kind = torch.tensor([3, 1, 2])
            out = self.propagate(EDGES, x=x, kind=kind[:, None])
            kind.zero_()
            return out

        def message(self, x_j, kind_j):
            return x_j * self.lin.weight[kind_j[:, 0]]

    assert_as_stock(None, kind=Retyped)


def test_a_scatter_onto_the_layers_own_zeros_is_fused():
    class Own(Layer):
        def aggregate(self, inputs, index):
            return torch.zeros(3, 4, dtype=inputs.dtype).scatter_add_(0, index[:, None].expand_as(inputs), inputs)

    assert_as_stock(lambda layer, x_j, e: x_j * e, kind=Own)


def test_a_view_of_a_keyword_argument():
    assert_as_stock(lambda layer, x_j, e: torch.reshape(input=x_j, shape=(-1, 4)))


def test_relu6_keeps_integers():
    assert_as_stock(lambda layer, x_j, e: nn.functional.relu6((e > 0) * 7))


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(
    "function",
    [scripted, torch.tensor, lambda x: torch.as_tensor(x, dtype=torch.float32), torch.func.vmap(torch.sin)],
    ids=["script", "tensor", "as_tensor", "vmap"],
)
def test_compiled_code_keeps_the_gradients(function):
    assert_as_stock(lambda layer, x_j, e: function(x_j * e) * x_j, fused=False)


def test_a_transform_that_closes_over_edges():
    def message(layer, x_j, e):
        return x_j * torch.func.grad(lambda bias: (bias * x_j).sum())(layer.lin.bias)

    assert_as_stock(message, fused=False)


def test_a_hook_after_a_reduction_gets_the_whole_gradient():
    class Late(Layer):
        def message(self, x_j, index):
            running = scatter(x_j, index, 0, 3).cumsum(0)
            x_j.register_hook(torch.neg)
            return x_j * running[index]

        def forward(self, x, e):
            return self.propagate(EDGES, x=x)

    assert_as_stock(None, kind=Late)
