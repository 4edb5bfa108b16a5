"""A kept tensor gets the gradient of what `edge_update` computed from it and kept."""

import torch

from tests.experiments import Base, grid, weighed


class Layer(Base):
    def __init__(self):
        super().__init__("sum")
        self.kept = []

    def forward(self, edge_index, x):
        return self.propagate(edge_index, x=x, gate=self.edge_updater(edge_index, x=x))

    def edge_update(self, x_i):
        self.kept.append(x_i.sum(-1))
        return x_i

    def message(self, x_j, gate):
        self.kept.append(gate)
        gate.chunk(2, 1)[1].detach().neg_()
        return gate * x_j


def experiment(convert, note, change):
    layer = convert(Layer().double())
    edge_index = torch.randint(5, (2, 9))
    x = grid(5, 4).double().requires_grad_()
    out = layer(edge_index, x)
    note("out", out)
    yield
    for each in layer.kept:
        each.retain_grad()
    (weighed(out) + sum(weighed(each.sin()) for each in layer.kept)).backward()
    for each in layer.kept:
        note("kept.grad", each.grad)
    note("gradient", x.grad)
