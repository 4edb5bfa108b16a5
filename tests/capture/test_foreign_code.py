"""Code that capture cannot see gets real tensors."""

import gc

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import to_dlpack

from tests.capture.twice import NODES, WIDTH, graph, same, summed, with_gradients

pytestmark = pytest.mark.usefixtures("thresholds_off")


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: -grad)


class Mine(torch.Tensor):
    pass


def assigned(messages):
    store = torch.zeros(1, dtype=torch.float64)
    store.data = messages
    return store * messages


TAKERS = {
    "data": assigned,
    "set_": lambda m: torch.zeros(1, dtype=m.dtype).set_(m.detach()) * m,
    "capsule": lambda m: torch.from_dlpack(to_dlpack(m.detach())) * m,
    "written capsule": lambda m: (torch.from_dlpack(to_dlpack(m.detach())).add_(1), m)[1],
    "subclass": lambda m: m.as_subclass(Mine).as_subclass(torch.Tensor),
    "function": lambda m: Reverse.apply(m),
    "function bound early": Reverse.apply,
    "script": torch.jit.CompilationUnit("def f(x: Tensor):\n  return x.flip(0).sin()\n").f,
    "parameter": lambda m: nn.Parameter(m).sin() * m,
}


@pytest.mark.parametrize("taker", TAKERS)
def test_what_takes_a_per_edge_tensor(taker):
    def experiment(convert):
        x, edge_index = graph()
        layer = convert(lambda x, i: summed(TAKERS[taker](x[i[0]] * x[i[1]]) * x[i[0]], i[1]))
        return with_gradients(layer(x, edge_index), x)

    same(experiment)


def test_the_profiler_may_record_shapes():
    def experiment(convert):
        x, edge_index = graph()
        with torch.profiler.profile(record_shapes=True):
            return with_gradients(convert(lambda x, i: summed(x[i[0]].tanh(), i[1]))(x, edge_index), x)

    same(experiment)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = pyg.GCNConv(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)

    def forward(self, x, edge_index):
        garbage = [x[edge_index[0]].cos() * x[edge_index[1]]]
        garbage.append(garbage)
        messages = garbage[0].sin()
        del garbage
        if self.collects:
            [[] for _ in range(5000)]
        self.collects = not self.collects
        return functional.silu(self.norm(self.conv(x + summed(messages, edge_index[1]), edge_index)))

    collects = False


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.blocks, self.norm, self.reentrant = nn.ModuleList([Block(), Block()]), nn.LayerNorm(WIDTH), reentrant

    def forward(self, x, edge_index):
        for block in self.blocks:
            x = functional.gelu(self.norm(checkpoint(block, x, edge_index, use_reentrant=self.reentrant)))
        return x


@pytest.mark.parametrize(("reentrant", "nested"), [(False, False), (True, False), (False, True)])
def test_checkpoints_between_lazy_values(reentrant, nested):
    def experiment(convert):
        (x, edge_index), model = graph(), convert(Checkpointed(reentrant).double())
        out = checkpoint(model, x, edge_index, use_reentrant=False) if nested else model(x, edge_index)
        return with_gradients(out, x, model), list(model.buffers())

    same(experiment)
    assert gc.isenabled()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_frozen_encoder_keeps_its_fast_path():
    def experiment(convert):
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True), 1).eval()

        def layer(tokens, padding, edge_index):
            with torch.no_grad():
                x = encoder(tokens, src_key_padding_mask=padding).mean(1).double()
            return summed(x[edge_index[0]].tanh(), edge_index[1])

        padding = torch.arange(6) >= torch.randint(2, 6, (NODES, 1))
        return convert(layer)(torch.randn(NODES, 6, WIDTH), padding, graph()[1])

    same(experiment)


@pytest.mark.parametrize("is_inside", [False, True])
def test_another_function_mode_sees_every_call(is_inside):
    class Swapping(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return (torch.cos if function is torch.sin else function)(*args, **(kwargs or {}))

    def layer(x, edge_index):
        return summed(torch.sin(x[edge_index[0]]), edge_index[1])

    def swapped(function):
        def call(*args):
            with Swapping():
                return function(*args)

        return call

    same(lambda convert: (convert(swapped(layer)) if is_inside else swapped(convert(layer)))(*graph()), is_inside)


def test_a_second_run_ends_before_an_inner_checkpoint_as_in_stock():
    def experiment(convert):
        (x, edge_index), norm = graph(), nn.BatchNorm1d(WIDTH).double()

        def layer(x, i):
            total = summed(x[i[0]].sin() * x[i[1]], i[1])
            return total + checkpoint(norm, x, use_reentrant=False)

        out = checkpoint(convert(layer), x, edge_index, use_reentrant=False)
        return with_gradients(out, x, norm), list(norm.buffers())

    same(experiment)
