"""At 0, ELU has torch's second derivative."""

import torch
from torch import nn
from torch_geometric.utils import scatter

from tests.experiments import grid, weighed


class Layer(nn.Module):
    def forward(self, edge_index, x):
        return scatter(nn.functional.elu(x[edge_index[0]]), edge_index[1], 0, 5)


def experiment(convert, note, change):
    layer = convert(Layer().double())
    edge_index = torch.randint(5, (2, 9))
    x = grid(5, 4).double().requires_grad_()
    x.data[:, 0] = 0
    out = layer(edge_index, x)
    note("out", out)
    yield
    (slope,) = torch.autograd.grad(weighed(out), x, create_graph=True)
    (weighed(out) + weighed(slope.sin())).backward()
    note("gradient", x.grad)
