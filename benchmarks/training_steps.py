"""Whole training steps beside the first release, which runs in a second process. They take turns."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from common import GENERATED, ROOT, located

RELEASE = "b2281f6"
THREE = ("amazon-photo.npz", "pubmed", "ego-twitter.mtx.gz")
CASES = [
    *(
        (model, graph, False)
        for model in ("gcn-norm-dropout", "gcn", "sage", "gat", "gatv2", "transformer")
        for graph in THREE
    ),
    ("gcn", "cora", True),
    ("gcn", "pubmed", True),
    ("gcn", GENERATED, False),
]


def training_step(name, data, own_features):
    import torch
    import torch_geometric.nn as pyg
    from torch import nn

    import fusedgnn as fg

    def layer(inputs, outputs):
        plain = {"gcn": pyg.GCNConv, "gcn-norm-dropout": pyg.GCNConv, "sage": pyg.SAGEConv}.get(name)
        attending = {"gat": pyg.GATConv, "gatv2": pyg.GATv2Conv, "transformer": pyg.TransformerConv}.get(name)
        return plain(inputs, outputs) if plain else attending(inputs, outputs // 4, heads=4)

    def between():
        return nn.Sequential(nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout()) if "norm" in name else nn.ReLU()

    class Model(nn.Module):
        def __init__(self, widths):
            super().__init__()
            self.convs = nn.ModuleList(layer(*pair) for pair in pairwise(widths))
            self.between = nn.ModuleList([between(), between(), nn.LogSoftmax(-1)])

        def forward(self, x, edge_index):
            for conv, after in zip(self.convs, self.between, strict=True):
                x = after(conv(x, edge_index))
            return x

    x, labels = data.x if own_features else torch.randn(data.num_nodes, 128), torch.randint(40, (data.num_nodes,))
    options = {"exact_dropout": False} if hasattr(fg, "empty_cache") else {}
    model = fg.accelerate(Model([x.shape[1], 128, 128, 40]), **options)
    optimiser = torch.optim.Adam(model.parameters())

    def step():
        optimiser.zero_grad()
        nn.functional.nll_loss(model(x, data.edge_index), labels).backward()
        optimiser.step()

    return step


def serve():
    """Answers a case with its peak of memory, and an empty line with the seconds of one more step."""
    from functools import cache

    import fusedgnn as fg
    from fusedgnn.bench import memory

    load = cache(lambda graph: fg.load(located(graph)))
    for line in sys.stdin:
        if line.strip():
            name, graph, own_features = json.loads(line)
            step = training_step(name, load(graph), own_features)
            getattr(fg, "empty_cache", tuple)()
            sys.modules["fusedgnn.graph.cache"].clear()
            before = memory.reset_peak()
            for _ in range(6):
                step()
            print(memory.peak() - before, flush=True)
        else:
            step()  # the other process has had the caches
            start = time.perf_counter()
            step()
            print(time.perf_counter() - start, flush=True)
            time.sleep(0.05)


def ask(worker, line=""):
    print(line, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main(wanted):
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE])
        subprocess.run(["tar", "-xC", release], input=archive, check=True)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, __file__, "--serve"]
        workers = [
            subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(home)}, **pipes) for home in (release, ROOT)
        ]
        cells = {}
        for name, graph, own_features in [case for case in CASES if not wanted or set(wanted) <= set(case)]:
            peaks = [ask(worker, json.dumps([name, graph, own_features])) for worker in workers]
            rounds = [[ask(worker) for worker in workers] for _ in range(2 if graph == GENERATED else 5)]
            old, new = map(statistics.median, zip(*rounds, strict=True))
            row = cells.setdefault(name + ", on the graph's own features" * own_features, {})
            row[Path(graph).name.partition(".")[0]] = f"{old / new:.2f}x, {peaks[1] / peaks[0]:.0%}"
            print(name, graph, f"{old:.4f} s, now {new:.4f} s", row, file=sys.stderr)
        for worker in workers:
            worker.communicate()
    graphs = list(dict.fromkeys(graph for row in cells.values() for graph in row))
    print(f"| Model | {' | '.join(graphs)} |\n|---|{'--:|' * len(graphs)}")
    for name, row in cells.items():
        print(f"| {name} | {' | '.join(row.get(graph, '') for graph in graphs)} |")


if __name__ == "__main__":
    serve() if "--serve" in sys.argv else main(sys.argv[1:])
