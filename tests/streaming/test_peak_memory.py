"""Peaks are measured in a new process, which runs this file."""

import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric import nn as pyg

import fusedgnn as fg
from fusedgnn.bench import memory
from fusedgnn.streaming import BudgetError, infer, offload, pipeline

NODES, WIDTH = 1 << 15, 1280
BUDGET = NODES * WIDTH  # a quarter of the features' bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gin = fg.nn.GINConv(torch.nn.Linear(WIDTH, 32), aggr="mean")  # aggregates at the features' full width
        self.gat, self.gcn = fg.nn.GATConv(32, 16, heads=2), fg.nn.GCNConv(32, 8)

    def forward(self, x, edge_index):
        x = self.gin(x, edge_index).relu()
        return self.gcn(self.gat(x, edge_index).relu() + x, edge_index)


def peak_of(function):
    level = memory.reset_peak()
    return function(), memory.peak() - level


def measure(folder):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    x, edges = np.load(folder / "x.npy", mmap_mode="r"), torch.from_numpy(np.load(folder / "edges.npy"))
    model, peaks = Mixed(), {}
    result, peaks["first call"] = peak_of(lambda: infer(model, folder / "x.npy", edges, BUDGET))
    with torch.no_grad():
        torch.testing.assert_close(result, model(torch.tensor(x), edges), rtol=1e-3, atol=1e-4)

    x = np.load(folder / "x.npy", mmap_mode="r").reshape(WIDTH, NODES).T
    model = fg.nn.SAGEConv(WIDTH, 4)
    _, peaks["columns"] = peak_of(lambda: infer(model, x, edges, BUDGET))

    model, x = pyg.EdgeConv(pyg.MLP([128, 256, 8], norm=None)), torch.randn(NODES, 64)
    with pytest.raises(BudgetError) as caught:
        infer(model, x, edges, 1)
    _, peak = peak_of(lambda: infer(model, x, edges, caught.value.needed))
    peaks["edge network, over the least budget"] = peak - caught.value.needed

    model, x = fg.accelerate(pyg.GCN(128, 128, 8, 4)), torch.randn(NODES, 128)

    def step(context):
        with context:
            return torch.autograd.grad(model(x, edges).square().sum(), list(model.parameters()))

    step(nullcontext())
    expected, peaks["in memory"] = peak_of(lambda: step(nullcontext()))
    gradients, peaks["offloaded"] = peak_of(lambda: step(offload(model, 2 * x.nbytes)))
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
    pipeline.SLACK = x.nbytes // 2  # in proportion to activations this small
    _, peak = peak_of(lambda: step(offload(model, 6 * x.nbytes)))
    peaks["offloaded, over the budget"] = peak - 6 * x.nbytes - pipeline.SLACK
    for _ in range(5):  # the last follows a plan
        _, peak = peak_of(lambda: step(offload(model, 8 * x.nbytes, merge="profile")))
    peaks["planned, over the budget"] = peak - 8 * x.nbytes - pipeline.SLACK
    return peaks


@pytest.mark.slow
def test_peaks(tmp_path):
    """Ids are shuffled, and one node's neighbourhood is the whole graph."""
    random = np.random.default_rng(0)
    np.save(tmp_path / "x.npy", random.random((NODES, WIDTH), np.float32))
    spokes = np.stack([random.permutation(NODES), np.full(NODES, 77)])
    np.save(tmp_path / "edges.npy", np.hstack([random.integers(NODES, size=(2, 2 * NODES)), spokes, spokes[::-1]]))
    peaks = json.loads(subprocess.check_output([sys.executable, __file__, tmp_path]))
    (tmp_path / "x.npy").unlink()
    assert max(peaks["first call"], peaks["columns"]) <= BUDGET
    assert peaks["offloaded"] <= peaks["in memory"] / 2
    assert max(peaks["edge network, over the least budget"], peaks["offloaded, over the budget"]) <= 0, peaks
    assert peaks["planned, over the budget"] <= 0, peaks


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1]))))
