"""The classes that `accelerated-1.pt` names, so they must stay here."""

import torch
import torch_geometric.nn as pyg
from torch import nn


class Gated(pyg.MessagePassing):
    def __init__(self):
        super().__init__(aggr="sum")
        self.gate = nn.Linear(4, 4)

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return self.gate(x_i - x_j).sigmoid() * x_j


class Plain(nn.Module):
    def forward(self, x, edge_index):
        source, target = edge_index
        return torch.zeros_like(x).index_add_(0, target, (x[source] - x[target]).tanh())

    def decode(self, x, edge_index):
        return (x[edge_index[0]] * x[edge_index[1]]).sum(-1)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.built_in, self.traced, self.plain = pyg.GCNConv(4, 4), Gated(), Plain()
        self.typed = pyg.HeteroConv({("node", name, "node"): pyg.SAGEConv(4, 4) for name in "abc"})
        self.schnet = pyg.SchNet(4, 4, num_interactions=1, num_gaussians=3, cutoff=2.0)

    def forward(self, x, edge_index):
        x = self.plain(self.traced(self.built_in(x, edge_index), edge_index), edge_index)
        edges = {kind: edge_index[:, i::3] for i, kind in enumerate(self.typed.convs.keys())}
        return self.typed({"node": x}, edges)["node"]
