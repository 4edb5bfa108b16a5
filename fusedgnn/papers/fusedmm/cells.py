"""The kernel table. Nothing is timed until it has agreed with the others."""

import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from fusedgnn.backends import pool
from fusedgnn.bench import checks, memory
from fusedgnn.bench.case import FLOAT_BYTES, OURS
from fusedgnn.bench.timing import interleave
from fusedgnn.bench.workload import Workload
from fusedgnn.papers.fusedmm import rivals
from fusedgnn.papers.fusedmm.rivals import LAYOUT, PORTABLE, TORCH, Call

WIDTHS = (32, 64, 128, 256, 512)
MOST_MESSAGES = 1 << 29  # bytes of one tensor of messages; a rival that would store more is left out, to save time


@dataclass
class Cell:
    """By rival. `TORCH` is the fastest of torch's routes."""

    work: Workload
    kernel: str
    width: int
    seconds: dict[str, float]
    peak: dict[str, float]  # bytes above the inputs and the result; NaN where the system does not tell

    def speedup(self, rival: str, ours: str = OURS) -> float:
        return self.seconds[rival] / self.seconds[ours]


@contextmanager
def threads(count: int) -> Iterator[None]:
    outer = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(outer)


def medians(calls: Mapping[str, Any], budget: float) -> dict[str, float]:
    return {name: statistics.median(samples) for name, samples in interleave(calls, budget, 3).items()}


def _with_peak(call: Call) -> tuple[torch.Tensor, float]:
    if sys.platform != "linux":
        return call(), float("nan")
    pool.empty_cache()
    level = memory.reset_peak()
    result = call()
    return result, max(memory.peak() - level - result.nbytes, 0)


@torch.no_grad()
def measure(work: Workload, graph: Any, kernel: str, width: int, budget: float) -> Cell:
    calls, peak = rivals.calls(kernel, width, work, graph), {}
    if kernel == LAYOUT and FLOAT_BYTES * work.num_edges * width > min(MOST_MESSAGES, memory.available() / 4):
        calls = {name: calls[name] for name in (OURS, PORTABLE)}
    with checks.must_fuse():
        expected, _ = calls[OURS](), calls[PORTABLE]()
    for name, call in calls.items():
        result, peak[name] = _with_peak(call)
        checks.compare([expected], [result], name)
    seconds = medians(calls, budget)
    if routes := [name for name in calls if name.startswith(TORCH)]:
        best = min(routes, key=seconds.__getitem__)
        seconds[TORCH], peak[TORCH] = seconds[best], peak[best]
    return Cell(work, kernel, width, seconds, peak)


def table_cells(works: Sequence[Workload], widths: Sequence[int], budget: float) -> Iterator[Cell]:
    for work in works:
        graph = rivals.dgl() and rivals.dgl_graph(work)
        for kernel in rivals.SPECS:
            for call in rivals.calls(kernel, 4, work, graph).values():
                call()  # builds each library's own forms of the graph, which would count as the first cell's memory
            yield from (measure(work, graph, kernel, width, budget) for width in widths)
