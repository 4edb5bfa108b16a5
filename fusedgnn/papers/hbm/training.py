"""Training under a budget, measured on the CPU: its memory stands for the GPU's, and a spill file for the host's."""

import statistics
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import fusedgnn as fg
from fusedgnn.backends import pool
from fusedgnn.bench import memory
from fusedgnn.bench.checks import CheckFailed
from fusedgnn.bench.timing import interleave
from fusedgnn.bench.workload import Workload
from fusedgnn.streaming import offload
from fusedgnn.streaming.offloading import MERGES
from fusedgnn.streaming.planning import TIMED_STEPS, measure_link
from fusedgnn.streaming.scratch import disk_folder
from fusedgnn.streaming.stores import DiskStore

AMPLE, PAPERS = 2.0, 0.8  # the paper cuts 4.35 GB to 3.52
BUDGETS = (AMPLE, PAPERS, 0.5, 0.3)  # shares of the peak in memory
WIDTHS, LAYERS = (128, 32, 32, 64), 24  # uneven, so that there is something to merge


class Run(NamedTuple):
    slowdown: float  # against the step in memory that was timed beside it
    peak: float  # as a share of that step's
    stages: int


class _Gcn(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(fg.nn.GCNConv(*pair) for pair in pairwise(islice(cycle(WIDTHS), layers + 1)))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for conv in self.convs:
            x = conv(x, edge_index).relu()
        return x


@dataclass
class Budgets:
    seconds: float  # of a step in memory
    peak: int
    runs: dict[tuple[float, str], Run]  # by budget and way of merging

    @classmethod
    def run(cls, work: Workload, layers: int, rounds: int) -> "Budgets":
        if sys.platform != "linux":
            raise ValueError("the experiments of the HBM paper measure peak memory, which needs Linux")
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model, x = _Gcn(layers), torch.randn(work.num_nodes, WIDTHS[0])

        def step(budget: int = 0, merge: str = "") -> tuple[Tensor, ...]:
            with offload(model, budget, merge=merge) if merge else nullcontext():
                return torch.autograd.grad(model(x, work.edge_index).square().sum(), list(model.parameters()))

        def seconds(budget: int = 0, merge: str = "") -> float:
            start = time.perf_counter()
            step(budget, merge)
            return time.perf_counter() - start

        def checked(budget: int = 0, merge: str = "") -> tuple[int, int]:
            """The step's peak, and the stages that it writes."""
            pool.empty_cache()
            stages, write, level = [], DiskStore.write, memory.reset_peak()
            with mock.patch.object(DiskStore, "write", lambda *call: stages.append(1) or write(*call)):  # type: ignore[func-returns-value]
                if not all(map(torch.equal, step(budget, merge), expected)):
                    raise CheckFailed(f"the gradients differ with merge={merge!r} and a budget of {budget} bytes")
            return memory.peak() - level, len(stages)

        expected = step()
        peak, runs, plain = max(checked()[0], 8 * x.nbytes), {}, []
        for share in BUDGETS:
            budget = int(share * peak)
            for _ in range(TIMED_STEPS + 1):  # the last makes the plan
                step(budget, "profile")
            ratios: dict[str, list[float]] = {merge: [] for merge in MERGES}
            for turn in range(rounds):
                step()  # fills the buffer pool again, which `offload` empties
                plain.append(seconds())
                step(budget, "size")  # so that none pays for the change of regime
                for merge in islice(cycle(MERGES), turn, turn + len(MERGES)):
                    ratios[merge].append(seconds(budget, merge) / plain[-1])
            for merge in MERGES:
                rise, stages = checked(budget, merge)
                runs[share, merge] = Run(statistics.median(ratios[merge]), rise / peak, stages)
        return cls(statistics.median(plain), peak, runs)


def _alexnet() -> dict[str, tuple[nn.Module, tuple[int, ...]]]:
    """The layers that have weights, with the shapes of their inputs."""
    return {
        "conv1": (nn.Conv2d(3, 96, 11, stride=4), (3, 227, 227)),
        "conv2": (nn.Conv2d(96, 256, 5, padding=2, groups=2), (96, 27, 27)),
        "conv3": (nn.Conv2d(256, 384, 3, padding=1), (256, 13, 13)),
        "conv4": (nn.Conv2d(384, 384, 3, padding=1, groups=2), (384, 13, 13)),
        "conv5": (nn.Conv2d(384, 256, 3, padding=1, groups=2), (384, 13, 13)),
        "fc6": (nn.Linear(9216, 4096), (9216,)),
        "fc7": (nn.Linear(4096, 4096), (4096,)),
        "fc8": (nn.Linear(4096, 1000), (4096,)),
    }


@torch.no_grad()
def alexnet_layers(batch: int) -> dict[str, tuple[float, float]]:
    """For each layer, the seconds of its forward pass, and of writing out its weights and its output."""
    link, found = measure_link(DiskStore(disk_folder(None)), torch.device("cpu"), sys.maxsize), {}
    for name, (layer, shape) in _alexnet().items():
        x = torch.randn(batch, *shape)
        size = layer(x).nbytes + sum(weight.nbytes for weight in layer.parameters())
        seconds = min(interleave({name: lambda: layer(x)}, 0, 2)[name])  # noqa: B023
        found[name] = seconds, link.latency + link.write * size
    return found
