"""Find the partition point from the times of the calls that a program makes anyway."""

from typing import NamedTuple

import numpy as np

from fusedgnn.graph.excerpt import Excerpt, rows_of
from fusedgnn.graph.structure import HOST, Structure

STEPS = 256  # a point is the accelerator's share of the work, in this many parts
_RUNS = 3  # at each point; the first also builds layouts and kernels
_BALANCED = 0.03
_CLEAR_GAIN = 0.97  # a split must beat one device alone by more than noise


class Times(NamedTuple):
    host: float
    accelerator: float
    total: float


class Balance:
    """Each device alone, then bisection towards equal times, then the best of all that were tried."""

    def __init__(self) -> None:
        self.point = 0
        self.settled = False
        self.times: dict[int, Times] = {}
        self._runs: list[Times] = []
        self._low, self._high = 0, STEPS

    def observe(self, times: Times) -> None:
        self._runs.append(times)
        if len(self._runs) < _RUNS:
            return
        host, accelerator, _ = self.times[self.point] = min(self._runs, key=lambda run: run.total)
        self._runs.clear()
        if self.point == 0:
            self.point = STEPS
            return
        if self.point < STEPS:
            self._low, self._high = (self.point, self._high) if host > accelerator else (self._low, self.point)
        self.point = (self._low + self._high) // 2
        if self.point == self._low or abs(host - accelerator) <= _BALANCED * max(host, accelerator):
            self.point = min(
                self.times, key=lambda point: self.times[point].total / (_CLEAR_GAIN if point % STEPS else 1)
            )
            self.settled = True


class Split(NamedTuple):
    """The host's rows and edges, then the accelerator's."""

    rows: tuple[np.ndarray, ...]
    parts: tuple[Excerpt, ...]


def split_at(structure: Structure, side: str, point: int) -> Split:
    """The accelerator takes rows from the lowest degree up. A row's work is its edges, plus one."""
    ends = structure.list_edges(HOST)
    degrees = np.bincount((ends.target if side == "target" else ends.source).numpy(), minlength=structure.count(side))
    order = np.argsort(degrees, kind="stable")
    work = np.cumsum(degrees[order] + 1)
    cut = int(np.searchsorted(work, work[-1] * point / STEPS, side="right"))
    rows = np.sort(order[cut:]), np.sort(order[:cut])
    return Split(rows, tuple(rows_of(structure, side, each) for each in rows))
