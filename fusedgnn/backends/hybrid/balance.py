"""Find the partition point from the times of the calls that a program makes anyway."""

from typing import NamedTuple

import numpy as np

from fusedgnn.backends.hybrid.shared import divided
from fusedgnn.graph.excerpt import Excerpt, rows_of
from fusedgnn.graph.layout import Layout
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


def lowest_rows(degrees: np.ndarray, point: int) -> tuple[np.ndarray, np.ndarray]:
    """The host's rows, then the accelerator's, from the lowest degree up. A row's work is its edges, plus one."""
    order = np.argsort(degrees, kind="stable")
    work = np.cumsum(degrees[order] + 1)
    cut = int(np.searchsorted(work, work[-1] * point / STEPS, side="right"))
    return np.sort(order[cut:]), np.sort(order[:cut])


class Split:
    """A graph's rows at one point. It is kept while the graph lives, so it does not refer to it."""

    def __init__(self, structure: Structure, side: str, point: int) -> None:
        ends = structure.list_edges(HOST)
        near = ends.target if side == "target" else ends.source
        self.side, self.rows = side, lowest_rows(np.bincount(near.numpy(), minlength=structure.count(side)), point)
        self._excerpts: list[Excerpt] = []
        self._layouts: list[Layout] = []

    def excerpts(self, structure: Structure) -> list[Excerpt]:
        """For members that are given copies of their rows."""
        if not self._excerpts:
            self._excerpts = [rows_of(structure, self.side, rows) for rows in self.rows]
        return self._excerpts

    def layouts(self, structure: Structure, edge_ids: bool) -> list[Layout]:
        """For members that work in place."""
        if not self._layouts or (edge_ids and not self._layouts[0].knows_edge_ids):
            self._layouts = divided(structure.layout(self.side, edge_ids), self.rows, edge_ids)
        return self._layouts
