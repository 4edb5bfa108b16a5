"""The second derivative of `x ** 0` is 0 where `x` is."""

import torch

from tests.experiments import Base, grid, weighed


class Layer(Base):
    def forward(self, edge_index, x):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return x_i**0 + x_j**1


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
