"""Run the hybrid back end at each split and at each switching threshold, on any two back ends."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

import fusedgnn as fg
from fusedgnn.backends.cuda.runtime import wait_for
from fusedgnn.backends.hybrid.balance import STEPS, lowest_rows
from fusedgnn.bench.checks import CheckFailed
from fusedgnn.bench.workload import Workload
from fusedgnn.papers.apu.devices import Kernel, Modelled, kernels

SHARES = [step / 16 for step in range(17)]
THRESHOLDS = [0, *(4**power for power in range(1, 12)), math.inf]  # the accelerator alone, ..., the host alone
Pair = Sequence[Any]  # the host and the accelerator
_SETTLING = 28  # calls, within which the hybrid finds its own split


@dataclass
class Subject:
    """A graph, which stands for one that is `copies` times as large."""

    work: Workload
    copies: int = 1

    @cached_property
    def degrees(self) -> np.ndarray:
        return np.bincount(self.work.edge_index[0], minlength=self.work.num_nodes)

    @cached_property
    def in_degrees(self) -> np.ndarray:
        return np.bincount(self.work.edge_index[1], minlength=self.work.num_nodes)

    @cached_property
    def root(self) -> int:
        """A typical node of the largest part: the neighbour of the largest hub that has the median degree."""
        source, target = self.work.edge_index.numpy()
        near = source[target == self.in_degrees.argmax()]
        return int(near[np.argsort(self.degrees[near], kind="stable")[len(near) // 2]])

    @cached_property
    def distance(self) -> torch.Tensor:
        return fg.algorithms.bfs(self.work.graph, self.root).distance

    @cached_property
    def levels(self) -> list[np.ndarray]:
        """The degrees of each level's nodes."""
        distance = self.distance.numpy()
        order = np.argsort(distance, kind="stable")
        return np.split(self.degrees[order], np.searchsorted(distance[order], np.arange(distance.max() + 1)))[1:]

    def kernels(self, slowdown: float = 1) -> dict[str, Kernel]:
        return kernels(self.work.num_nodes, self.copies, slowdown)

    def modelled(self, slowdown: float = 1) -> Pair:
        """The CPU and the integrated GPU."""
        return [Modelled(name, self.kernels(slowdown)[name], self.degrees) for name in ("CPU", "iGPU")]

    def degree_at(self, share: float) -> int:
        """The highest that the accelerator takes."""
        return int(self.in_degrees[lowest_rows(self.in_degrees, round(share * STEPS))[1]].max(initial=0))


def _clocks(pair: Pair) -> np.ndarray:
    """Each member's own account, or for real ones the wall's, twice."""
    if all(isinstance(member, Modelled) for member in pair):
        return np.array([member.report().seconds for member in pair])
    wait_for(getattr(pair[1], "device", torch.device("cpu")))
    return np.full(2, time.perf_counter())


def _hybrid(pair: Pair, share: float | None = None) -> Any:
    return fg.backend("hybrid", host=pair[0], accelerator=pair[1], share=share, zero_copy=True)


def split_times(subject: Subject, pair: Pair) -> tuple[np.ndarray, float, float]:
    """Each member's seconds for an iteration of PageRank at each of `SHARES`; then the hybrid's own share and time."""

    def ranks(iterations: int, progress: Callable[[int, int], None] | None = None) -> torch.Tensor:
        return fg.algorithms.pagerank(subject.work.graph, tolerance=0, max_iterations=iterations, progress=progress)

    def last_iteration(iterations: int) -> tuple[np.ndarray, torch.Tensor]:
        marks: list[np.ndarray] = []
        found = ranks(iterations, lambda *_: marks.append(_clocks(pair)))
        return np.diff(marks[-3:], axis=0).min(axis=0), found

    expected, times = ranks(3), []
    for share in SHARES:
        with _hybrid(pair, share):
            seconds, found = last_iteration(3)
        if not torch.allclose(found, expected, rtol=1e-9, atol=0):
            raise CheckFailed(f"{subject.work.name}: the ranks differ at a share of {share}")
        times.append(seconds)
    with _hybrid(pair) as device:
        seconds, _ = last_iteration(_SETTLING + 2)
    return np.array(times), device.shares()[-1].share, float(seconds.max())


def switch_times(subject: Subject, pair: Pair) -> tuple[list[float], float]:
    """The seconds of a top-down search at each of `THRESHOLDS`, and when the hybrid goes by its own measurements."""
    times = []
    with _hybrid(pair) as device:
        for device.threshold in (None, *THRESHOLDS, None):  # the first measures the costs, and builds the layouts
            start = _clocks(pair)
            found = fg.algorithms.bfs(subject.work.graph, subject.root, "top-down")
            spent = _clocks(pair) - start
            times.append(float(spent.sum() if isinstance(pair[0], Modelled) else spent[0]))
            if not torch.equal(found.distance, subject.distance):
                raise CheckFailed(f"{subject.work.name}: the distances differ at a threshold of {device.threshold}")
    return times[1:-1], times[-1]


def split_search_times(subject: Subject, host: Kernel, accelerator: Kernel) -> list[float]:
    """A search whose every level is split at the degree of each of `SHARES`. Only the model does that."""
    times = []
    for cut in (subject.degree_at(share) if share else -1 for share in SHARES):
        halves = [((host, level[level > cut]), (accelerator, level[level <= cut])) for level in subject.levels]
        times.append(sum(max(kernel(rows) for kernel, rows in level if len(rows)) for level in halves))
    return times
