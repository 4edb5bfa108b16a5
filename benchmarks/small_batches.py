"""Training on a fresh batch of small graphs at each step, and a single small SpMM: what a call itself costs."""

import copy
import itertools
import statistics
import sys

import torch
from common import located
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.data import Batch, Data
from torch_geometric.utils import subgraph

import fusedgnn as fg
from fusedgnn.bench.tables import table
from fusedgnn.bench.timing import medians

NODES, LAYERS = 600, 3


def mlp(width):
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))


CONVOLUTIONS = {
    "GCN": lambda width: pyg.GCNConv(width, width),
    "GIN": lambda width: pyg.GINConv(mlp(width)),
    "GINE": lambda width: pyg.GINEConv(mlp(width)),
    "GAT": lambda width: pyg.GATConv(width, width // 4, heads=4),
    "SAGE": lambda width: pyg.SAGEConv(width, width),
}


class Classifier(nn.Module):
    def __init__(self, name, features, width):
        super().__init__()
        self.first, self.last = nn.Linear(features, width), nn.Linear(width, 6)
        self.bonds = nn.Linear(4, width) if name == "GINE" else None
        self.convs = nn.ModuleList(CONVOLUTIONS[name](width) for _ in range(LAYERS))

    def forward(self, batch, edges):
        x, extra = self.first(batch.x), () if self.bonds is None else (self.bonds(batch.edge_attr),)
        for conv in self.convs:
            x = conv(x, edges, *extra).relu()
        return self.last(pyg.global_mean_pool(x, batch.batch, batch.num_graphs))


def batches(count):
    data = fg.load(located("ENZYMES"))
    graphs = []
    for number in range(int(data.batch.max()) + 1):
        own = data.batch == number
        edges = subgraph(own, data.edge_index, relabel_nodes=True)[0]
        graphs.append(Data(data.x[own], edges, torch.randn(edges.shape[1], 4), data.y[number : number + 1]))
    size = round(NODES * len(graphs) / data.num_nodes)
    return [Batch.from_data_list([graphs[i] for i in torch.randperm(len(graphs))[:size]]) for _ in range(count)]


def trainer(model, data):
    optimiser, stream = torch.optim.Adam(model.parameters()), itertools.cycle(data)

    def step():
        batch = next(stream)
        edges = batch.edge_index.clone()  # a new tensor that is gone after the step, as a loader's is
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(batch, edges), batch.y).backward()
        optimiser.step()

    for _ in range(30):
        step()
    return step


def training(widths):
    data, rows, ratios = batches(300), [], {width: [] for width in widths}
    for name in CONVOLUTIONS:
        rows.append([name])
        for width in widths:
            ours = copy.deepcopy(stock := Classifier(name, data[0].num_features, width))
            steps = {"pyg": trainer(stock, data), "ours": trainer(fg.accelerate(ours), data)}
            theirs, fused = medians(steps, 3, 100).values()
            ratios[width].append(theirs / fused)
            rows[-1] += [f"{theirs * 1e3:.2f}", f"{theirs / fused:.2f}x"]
    means = [cell for each in ratios.values() for cell in ("", f"{statistics.geometric_mean(each):.2f}x")]
    titles = [title for width in widths for title in (f"Width {width}: PyG, ms", "Speed-up")]
    print(table(("Model", *titles), [*rows, ("Geometric mean", *means)]))


def one_product(width, repeats=20):
    x, edges = torch.randn(30, width), torch.randint(30, (2, 100))
    graph, (source, target) = fg.Graph.from_edge_index(edges, 30), edges
    calls = {
        "torch": lambda: torch.zeros_like(x).index_add_(0, target, x.index_select(0, source)),
        "ours": lambda: fg.spmm(graph, x),
    }
    times = medians({name: lambda call=call: [call() for _ in range(repeats)] for name, call in calls.items()}, 2, 200)
    return " against ".join(f"{time / repeats * 1e6:.1f} us" for time in reversed(times.values()))


if __name__ == "__main__":
    torch.manual_seed(0)
    training([int(width) for width in sys.argv[1:]] or [64, 128])
    found = "; ".join(f"{one_product(width)} at width {width}" for width in (16, 64))
    print(f"\n`spmm` on 100 edges, against `index_select` with `index_add_`: {found}.")
