"""Layers that leave PyG's usual route, whose regions the watcher must find all the same."""

import pytest
import torch
from torch import nn
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import scatter

from tests.capture.twice import EDGES, NODES, WIDTH, random, same, with_gradients

pytestmark = pytest.mark.usefixtures("thresholds_off")
TARGETS = 12


class Gated(MessagePassing):
    def __init__(self, aggr="sum"):
        super().__init__(aggr)
        self.gate = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return self.gate(torch.cat([x_i, x_j], -1)).sigmoid() * x_j


class OwnPropagate(Gated):
    def propagate(self, edge_index, size=None, **kwargs):
        if not self.training:
            return kwargs["x"]
        return super().propagate(edge_index, size, **kwargs).tanh()


class FewerRows(Gated):
    def aggregate(self, inputs, index, ptr, dim_size):
        return super().aggregate(inputs, index, ptr, TARGETS)


class Moments(Gated):
    def aggregate(self, inputs, index, dim_size):
        mean, largest = (scatter(inputs, index, -2, dim_size, reduce) for reduce in ("mean", "max"))
        return torch.cat([mean, largest, scatter(inputs**2, index, -2, dim_size, "mean") - mean**2], -1)


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("make", [OwnPropagate, FewerRows, Moments, lambda: Gated(["sum", "mean", "max"])])
def test_edge_work_runs_in_kernels(make, batch):
    def experiment(convert):
        layer, x = convert(make().double()), random(*batch, NODES, WIDTH)
        edge_index = torch.stack([torch.randint(NODES, (EDGES,)), torch.randint(TARGETS, (EDGES,))])
        return with_gradients(layer(x, edge_index), x, layer)

    same(experiment)
