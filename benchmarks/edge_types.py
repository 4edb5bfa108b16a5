"""A training step of two SAGE layers over 100 small edge types, stock and accelerated."""

import copy
import string

import torch
from torch_geometric import nn as pyg

import fusedgnn as fg
from fusedgnn.bench.tables import table
from fusedgnn.bench.timing import medians

WIDTH, EDGE_TYPES = 64, 100


class ByHand(torch.nn.Module):
    def __init__(self, types):
        super().__init__()
        self.first, self.second = (pyg.HeteroConv({t: pyg.SAGEConv(WIDTH, WIDTH) for t in types}) for _ in range(2))

    def forward(self, x, edges):
        return self.second({kind: rows.relu() for kind, rows in self.first(x, edges).items()}, edges)


def step(model, x, edges):
    def run():
        model.zero_grad()
        sum(rows.square().mean() for rows in model(x, edges).values()).backward()

    run()
    return run


torch.manual_seed(0)
rows = []
for kinds, nodes, count in [(10, 200, 500), (25, 50, 100), (5, 2000, 5000)]:
    names = list(string.ascii_lowercase[:kinds])  # to_hetero confuses n1 and n11
    types = [(names[torch.randint(kinds, ())], f"r{i}", names[i % kinds]) for i in range(EDGE_TYPES)]
    x = {name: torch.randn(nodes, WIDTH) for name in names}
    edges = {kind: torch.randint(nodes, (2, count)) for kind in types}
    models = {"to_hetero": pyg.to_hetero(pyg.GraphSAGE(WIDTH, WIDTH, 2), (names, types)), "HeteroConv": ByHand(types)}
    for name, stock in models.items():
        steps = {"stock": step(stock, x, edges), "ours": step(fg.accelerate(copy.deepcopy(stock)), x, edges)}
        a, b = (1000 * seconds for seconds in medians(steps, 2.0, 5).values())
        rows.append((f"`{name}`", kinds, f"{nodes:,}", f"{count:,}", f"{a:.0f} ms", f"{b:.0f} ms", f"{a / b:.2f}x"))
print(table(("Model", "Node types", "Nodes a type", "Edges a type", "Stock", "Accelerated", "Speed-up"), rows))
