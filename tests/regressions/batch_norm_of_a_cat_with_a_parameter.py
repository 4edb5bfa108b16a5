"""A BatchNorm over a concatenation in which one part is the same for every edge."""

import torch
from torch import nn

from tests.experiments import Base, grid, weighed


class Layer(Base):
    def __init__(self):
        super().__init__("sum")
        self.norm = nn.BatchNorm1d(4)
        self.jitter = nn.Buffer(torch.rand(9, 4))
        self.shift = nn.Parameter(grid(4))

    def forward(self, edge_index, **data):
        return self.propagate(edge_index, **data)

    def message(self, x_j):
        return self.norm(torch.cat([x_j.tanh()[:, :2], self.shift[:2].expand(9, 2)], 1) + self.jitter)


def experiment(convert, note, change):
    layer = convert(Layer().double())
    edge_index = torch.randint(5, (2, 9))
    x = grid(5, 4).double().requires_grad_()
    out = layer(edge_index, x=x)
    note("out", out)
    yield
    weighed(out).backward()
    for each in (x, *layer.parameters()):
        note("gradient", each.grad)
    for each in layer.buffers():
        note("buffer", each)
