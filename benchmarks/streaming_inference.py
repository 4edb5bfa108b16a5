"""`infer` over features four times its budget, beside the same model in memory. Each run is a new process's first.

The graph has shuffled ids, and a hub that every node points to and is pointed to by.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch_geometric import nn as pyg

import fusedgnn as fg
from fusedgnn.bench import memory
from fusedgnn.bench.tables import table
from fusedgnn.streaming import infer
from fusedgnn.streaming.scratch import disk_folder

NODES, WIDTH, HIDDEN, CLASSES, DEGREE = 1 << 19, 128, 64, 16, 8
BUDGET = NODES * WIDTH  # a quarter of the features' bytes
MODELS = {
    "GCN": (pyg.GCN, {}),
    "SAGE": (pyg.GraphSAGE, {}),
    "GIN": (pyg.GIN, {}),
    "GAT": (pyg.GAT, {"heads": 4}),
    "GATv2": (pyg.GAT, {"heads": 4, "v2": True}),
}


def run(name, how, folder):
    torch.manual_seed(0)
    build, options = MODELS[name]
    model = fg.accelerate(build(WIDTH, HIDDEN, 2, CLASSES, **options)).eval()
    edge_index = torch.from_numpy(np.load(folder / "edges.npy"))
    level, start = memory.reset_peak(), time.perf_counter()
    if how == "blocks":
        infer(model, folder / "x.npy", edge_index, BUDGET, out=folder / "blocks.npy")
    else:
        with torch.no_grad():
            np.save(folder / "whole.npy", model(torch.from_numpy(np.load(folder / "x.npy")), edge_index).numpy())
    print(json.dumps([time.perf_counter() - start, (memory.peak() - level) / 2**20]))


def main(folder):
    random = np.random.default_rng(0)
    np.save(folder / "x.npy", random.standard_normal((NODES, WIDTH), np.float32))
    spokes = np.stack([np.arange(NODES), np.full(NODES, NODES // 3)])
    edges = np.concatenate([random.integers(NODES, size=(2, DEGREE * NODES)), spokes, spokes[::-1]], axis=1)
    np.save(folder / "edges.npy", edges[:, random.permutation(edges.shape[1])])
    print(f"{NODES} nodes, {edges.shape[1]} edges, {4 * BUDGET >> 20} MiB of features, budget {BUDGET >> 20} MiB.\n")
    rows = []
    for name in MODELS:
        commands = ([sys.executable, __file__, "--run", name, how, folder] for how in ("whole", "blocks"))
        figures = [figure for command in commands for figure in json.loads(subprocess.check_output(command))]
        whole, blocks = np.load(folder / "whole.npy"), np.load(folder / "blocks.npy")
        difference = (abs(whole - blocks).max(axis=1) / abs(whole).max(axis=1)).max()
        cells = (f"{figure:.1f}" for figure in figures)
        rows.append((name, *cells, f"{figures[-1] * 2**20 / BUDGET:.2f}", f"{difference:.0e}"))
    titles = (
        "2 layers",
        "In memory, s",
        "Peak, MiB",
        "In blocks, s",
        "Peak, MiB",
        "Of the budget",
        "Relative difference",
    )
    print(table(titles, rows))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        run(sys.argv[2], sys.argv[3], Path(sys.argv[4]))
    else:
        with tempfile.TemporaryDirectory(dir=disk_folder(None)) as temporary:
            main(Path(temporary))
