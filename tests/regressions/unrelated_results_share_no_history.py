"""The output does not depend on the kept tensors, so they have no gradient."""

import torch
from torch import nn
from torch_geometric.utils import scatter

from tests.experiments import grid, weighed


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(grid(4))

    def forward(self, edge_index, x, e):
        sources, targets = edge_index
        scaled = x[sources] * self.gain
        self.kept = [scaled * e, scaled * e]
        unused = scatter(self.kept[0], targets, 0, 5)
        return unused, scatter(torch.maximum(e, e).tanh(), sources, 0, 5)


def experiment(convert, note, change):
    layer = convert(Layer().double())
    edge_index = torch.randint(5, (2, 9))
    x = grid(5, 4).double().requires_grad_()
    e = grid(9, 4).double().requires_grad_()
    out = layer(edge_index, x, e)[1]
    note("out", out)
    yield
    for grad in torch.autograd.grad(weighed(out), layer.kept, retain_graph=True, allow_unused=True):
        note("gradient by kept", grad)
    weighed(out).backward()
    for each in (x, e, *layer.parameters()):
        note("gradient", each.grad)
