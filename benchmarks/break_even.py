"""Where a region repays its recording: the measurements behind the thresholds in `tape/costs.py`.

Each point is a training step of two layers, with a Linear per node, on a new graph. It is timed as written,
accelerated, and accelerated with every threshold off. The first ratio should never be below one, and the second shows
what it could be. Set FUSEDGNN_TARGET to time another instruction set. Words select kinds of region.
"""

import copy
import itertools
import sys

import torch
from torch import nn

import fusedgnn as fg
from fusedgnn.bench.timing import medians
from fusedgnn.tape import costs

EDGES, WIDTHS, DEGREES, BASIS = (500, 2_000, 8_000, 32_000, 125_000, 500_000), (16, 128), (3, 30), 20
MOST_VALUES = 1 << 24  # of one tensor per edge
BUDGETS = {"ours": 0.2, "always": 0.04}  # seconds

MESSAGES = {
    "sum": lambda layer, x, i, j, basis: x[j],
    "gate": lambda layer, x, i, j, basis: torch.sigmoid(x[i] - x[j]) * x[j],
    "network": lambda layer, x, i, j, basis: layer.network(torch.cat([x[i], x[j]], 1)),
    "filter": lambda layer, x, i, j, basis: layer.filter(basis) * x[j],
}


class Layer(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.message, self.update = MESSAGES[kind], nn.Linear(width, width)
        if kind == "network":
            self.network = nn.Sequential(nn.Linear(2 * width, width), nn.SiLU(), nn.Linear(width, width))
        if kind == "filter":
            self.filter = nn.Linear(BASIS, width)

    def forward(self, x, edge_index, basis):
        messages = self.message(self, x, edge_index[1], edge_index[0], basis)
        return x + self.update(torch.zeros_like(x).index_add_(0, edge_index[1], messages)).tanh()


class Model(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.layers = nn.ModuleList(Layer(kind, width) for _ in range(2))

    def forward(self, x, edge_index, basis):
        for layer in self.layers:
            x = layer(x, edge_index, basis)
        return x.square().mean()


def stepper(model, x, graphs, basis, order, ignores_sizes=False):
    stream = itertools.cycle(graphs)

    def step():
        costs.IGNORES_SIZES = ignores_sizes
        loss = model(x, next(stream).clone(), basis)
        if order == 2:
            (gradient,) = torch.autograd.grad(loss, basis if basis.requires_grad else x, create_graph=True)
            loss = loss + gradient.square().sum()
        loss.backward()

    step()
    return step


def ratios(kind, width, degree, order, edges):
    nodes, stock = edges // degree, Model(kind, width)
    x, graphs = torch.randn(nodes, width, requires_grad=True), torch.randint(nodes, (4, 2, edges))
    basis = torch.randn(edges, BASIS, requires_grad=kind == "filter" and order == 2)
    ours, given = fg.accelerate(copy.deepcopy(stock)), (x, graphs, basis, order)
    steps = {"stock": stepper(stock, *given), "ours": stepper(ours, *given), "always": stepper(ours, *given, True)}
    # In pairs, since a third rival would leave the caches cold for only one of the two.
    pairs = [medians({name: steps[name] for name in ("stock", own)}, budget, 3) for own, budget in BUDGETS.items()]
    return [pair["stock"] / pair[own] for pair, own in zip(pairs, BUDGETS, strict=True)]


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"| Message | Width | Degree | Derivative | {' | '.join(f'{edges:,}' for edges in EDGES)} |")
    print(f"|---|{'--:|' * (3 + len(EDGES))}")
    for point in itertools.product(sys.argv[1:] or MESSAGES, WIDTHS, DEGREES, (1, 2)):
        found = [ratios(*point, edges) if edges * point[1] <= MOST_VALUES else None for edges in EDGES]
        cells = ["{:.2f} ({:.2f})".format(*pair) if pair else "" for pair in found]
        print(f"| {' | '.join(map(str, (*point, *cells)))} |", flush=True)
