"""An 8-layer GCN's training step with and without `offload`: time, and peak memory in a new process.

"Evicted" forces every stage out to the disk and out of the page cache as soon as it is written.
"""

import os
import statistics
import subprocess
import sys
import time
from contextlib import nullcontext
from unittest import mock

import torch
from common import TWITTER, located

import fusedgnn as fg
from fusedgnn.bench import memory
from fusedgnn.bench.tables import table
from fusedgnn.streaming import offload
from fusedgnn.streaming.stores import DiskStore

LAYERS, WIDTH, CLASSES, ROUNDS = 8, 128, 16, 5
ACTIVATIONS = 6  # the budget, in tensors of [nodes, WIDTH]
RIVALS = ("in memory", "offloaded", "offloaded, evicted")


class GCN(torch.nn.Module):
    def __init__(self):
        super().__init__()
        widths = [*[WIDTH] * (LAYERS - 1), CLASSES]
        self.convs = torch.nn.ModuleList(fg.nn.GCNConv(WIDTH, width) for width in widths)

    def forward(self, x, edge_index):
        for conv in self.convs[:-1]:
            x = conv(x, edge_index).relu()
        return self.convs[-1](x, edge_index)


def write_and_evict(store, chunks, write=DiskStore._write):
    extent = write(store, chunks)
    os.fdatasync(store.file.descriptor)
    os.posix_fadvise(store.file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    return extent


def prepare():
    torch.manual_seed(0)
    data = fg.load(located(*TWITTER))
    x, y = torch.randn(data.num_nodes, WIDTH), torch.randint(CLASSES, (data.num_nodes,))
    models = {rival: GCN() for rival in RIVALS}  # each has its own spill file
    for model in models.values():
        model.load_state_dict(models[RIVALS[0]].state_dict())

    def step(rival):
        model = models[rival]
        model.zero_grad()
        with (
            mock.patch.object(DiskStore, "_write", write_and_evict) if "evicted" in rival else nullcontext(),
            offload(model, ACTIVATIONS * x.nbytes) if "offloaded" in rival else nullcontext(),
        ):
            torch.nn.functional.cross_entropy(model(x, data.edge_index), y).backward()
        return [parameter.grad for parameter in model.parameters()]

    return step, ACTIVATIONS * x.nbytes


def print_peak(rival):
    step, _ = prepare()
    level = memory.reset_peak()
    for _ in range(3):
        step(rival)
    print(memory.peak() - level)


def main():
    peaks = {rival: int(subprocess.check_output([sys.executable, __file__, "--peak", rival])) for rival in RIVALS}
    step, budget = prepare()
    expected = step(RIVALS[0])
    for rival in RIVALS:
        assert all(map(torch.equal, step(rival), expected)), f"the gradients of '{rival}' differ"
    wall, cpu = {rival: [] for rival in RIVALS}, {rival: [] for rival in RIVALS}
    for _ in range(ROUNDS):
        for rival in RIVALS:
            step(rival)  # so that none pays for the state in which another left the memory
            start = time.perf_counter(), time.process_time()
            step(rival)
            wall[rival].append(time.perf_counter() - start[0])
            cpu[rival].append(time.process_time() - start[1])
    print(f"{LAYERS}-layer GCN of width {WIDTH}, budget {budget / 2**20:.0f} MiB, {torch.get_num_threads()} threads.")
    print("The gradients are bit-equal.\n")
    figures = {r: (1e3 * statistics.median(wall[r]), 1e3 * statistics.median(cpu[r]), peaks[r] / 2**20) for r in RIVALS}
    rows = []
    for rival, own in figures.items():
        pairs = zip(own, figures[RIVALS[0]], strict=True)
        rows.append((rival, *(cell for value, base in pairs for cell in (f"{value:.0f}", f"{value / base:.2f}"))))
    print(table(("Activations", "Step, ms", "Ratio", "CPU, ms", "Ratio", "Peak, MiB", "Ratio"), rows))


if __name__ == "__main__":
    print_peak(sys.argv[2]) if sys.argv[1:2] == ["--peak"] else main()
