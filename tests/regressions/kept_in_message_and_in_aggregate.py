"""A kept tensor gets the gradient of what `message` computed from it and kept."""

import torch

from tests.experiments import Base, grid, weighed


class Layer(Base):
    def __init__(self):
        super().__init__("softmax")
        self.kept = []

    def forward(self, edge_index, x):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        message = x_i * x_j
        self.kept.append(message.sum(-1))
        return message

    def aggregate(self, inputs, index, dim_size):
        self.kept.append(inputs)
        return super().aggregate(inputs * 2, index, dim_size=dim_size)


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
