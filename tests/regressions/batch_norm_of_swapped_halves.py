"""A BatchNorm over the halves of a value per edge, joined in the other order."""

import torch
from torch import nn

from tests.experiments import Base, grid, weighed


class Layer(Base):
    def __init__(self):
        super().__init__("sum")
        self.norm = nn.BatchNorm1d(4)
        self.jitter = nn.Buffer(torch.rand(9, 4))

    def forward(self, edge_index, **data):
        return self.propagate(edge_index, **data)

    def message(self, x_j, e):
        return self.norm(torch.cat(e.chunk(2, dim=-1)[::-1], -1) + self.jitter)


def experiment(convert, note, change):
    layer = convert(Layer().double())
    edge_index = torch.randint(5, (2, 9))
    x = grid(5, 4).double().requires_grad_()
    e = grid(9, 4).double().requires_grad_()
    out = layer(edge_index, x=x, e=e)
    note("out", out)
    yield
    weighed(out).backward()
    for each in (e, *layer.parameters()):
        note("gradient", each.grad)
    for each in layer.buffers():
        note("buffer", each)
