"""Profile-guided stages: a model's first steps are timed, and its later ones follow a plan made from those times."""

from __future__ import annotations

import math
import time
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor, UntypedStorage

from fusedgnn.backends.cuda.runtime import wait_for
from fusedgnn.streaming import pages
from fusedgnn.streaming.merging import Layer, Link, merge
from fusedgnn.streaming.pipeline import Activation, Pipeline, Saved, Stage, View
from fusedgnn.streaming.stores import DiskStore, Store

TIMED_STEPS = 3  # the first also builds layouts and kernels
_PROBES = (4 << 10, 16 << 20)  # bytes: a transfer that is all latency, and one that has next to none
_GPU_DRAG = 0.01  # a copy engine takes nothing from the kernels; this only prefers the plan that moves less


@dataclass
class _Step:
    """What one step showed, by the activations' numbers. Only those that could move have a size."""

    count: int = 0
    room: int = 0
    sizes: dict[int, int] = field(default_factory=dict)
    forward: dict[int, float] = field(default_factory=dict)
    backward: dict[int, float] = field(default_factory=dict)


class Planner:
    """Of one model on one device, at one budget. It holds no pipeline, since a live one suspends the buffer pool."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._timed: list[_Step] = []
        self._latest = _Step()
        self._layers: list[Layer] = []
        self._ends: list[int] | None = None

    def pipeline(self, store: Store, budget: int, rise: Callable[[], int]) -> Pipeline:
        """For the next step."""
        latest, self._latest = self._latest, _Step()
        if self._layers and latest.count not in (0, len(self._layers)):  # the model does something else now
            self._layers, self._timed = [], []
        if latest.backward:
            self._timed = [*(step for step in self._timed if step.count == latest.count), latest]
            if len(self._timed) == TIMED_STEPS:
                self._plan(store)
        if not self._layers:
            return _Timed(store, budget, rise, self._latest, self._device)
        if self._ends is None:
            return Pipeline(store, budget, rise)
        return _Planned(store, budget, rise, self._latest, self._ends)

    def _plan(self, store: Store) -> None:
        steps = self._timed
        self._layers = [
            Layer(
                max(step.sizes.get(i, 0) for step in steps),
                min(step.forward.get(i, 0) for step in steps),
                min(step.backward.get(i, 0) for step in steps),
            )
            for i in range(steps[0].count)
        ]
        link = measure_link(store, self._device, max(layer.size for layer in self._layers))
        # The first step's layouts and kernels looked like working memory, and later steps do not make them again.
        self._ends = merge(self._layers, link, min(step.room for step in steps[1:]))


def measure_link(store: Store, device: torch.device, largest: int) -> Link:
    """From transfers of at most `largest` bytes, for which the budget has room."""

    def round_trip(size: int) -> tuple[float, float]:
        chunk, write, read = torch.ones(size, dtype=torch.uint8, device=device), math.inf, math.inf
        for _ in range(3):
            wait_for(device)
            start = time.perf_counter()
            receipt = store.write([chunk]).result()
            written = time.perf_counter()
            store.read(receipt).result()
            write, read = min(write, written - start), min(read, time.perf_counter() - written)
        return write, read

    size = min(max(largest, _PROBES[0]), _PROBES[1])
    (least_write, least_read), (write, read) = round_trip(_PROBES[0]), round_trip(size)
    drag = 1 / torch.get_num_threads() if device.type == "cpu" else _GPU_DRAG  # the copying thread takes a core
    return Link(
        (least_write + least_read) / 2, max(write - least_write, 0) / size, max(read - least_read, 0) / size, drag
    )


class _Timed(Pipeline):
    """Merges by size, and times the computation between its own calls."""

    def __init__(self, store: Store, budget: int, rise: Callable[[], int], step: _Step, device: torch.device) -> None:
        super().__init__(store, budget, rise)
        self._step, self._device = step, device
        self._left, self._unclaimed = time.perf_counter(), 0.0
        self._fetched: int | None = None

    @contextmanager
    def _paused(self) -> Iterator[None]:
        with self._lock:
            wait_for(self._device)
            self._unclaimed += time.perf_counter() - self._left
            yield
            self._left = time.perf_counter()

    def pack(self, tensor: Tensor) -> Saved:
        with self._paused():
            return super().pack(tensor)

    def fetch(self, view: View) -> UntypedStorage:
        with self._paused():
            self.settle()
            if self._fetched is not None:
                self._step.backward[self._fetched] = self._step.backward.get(self._fetched, 0) + self._unclaimed
            self._fetched, self._unclaimed = view.activation.number, 0
            return super().fetch(view)

    def _surveyed(self, idle: list[Activation]) -> None:
        if self._fetched is not None:
            return
        step, new = self._step, [each for each in idle if each.number not in self._step.sizes]
        step.count, step.room = self._count, self._allowance()
        for each in new:  # its time ends when it can first be written, not when it is saved
            step.sizes[each.number], step.forward[each.number] = each.size, self._unclaimed / len(new)
        if new:
            self._unclaimed = 0


class _Planned(Pipeline):
    """Moves each stage as early as it can. If sizes have grown since the plan, the budget still has the last word."""

    def __init__(self, store: Store, budget: int, rise: Callable[[], int], step: _Step, ends: list[int]) -> None:
        super().__init__(store, budget, rise)
        self._step, self._ends = step, ends
        self._complete = 0  # stages whose last activation has been idle
        self._is_forward = True
        self._stages: defaultdict[int, weakref.WeakSet[Stage]] = defaultdict(weakref.WeakSet)

    def _place(self, activation: Activation) -> int:
        return bisect_right(self._ends, activation.number)

    def fetch(self, view: View) -> UntypedStorage:
        self.settle()
        self._is_forward = False
        self._trim()
        return super().fetch(view)

    def _trim(self) -> None:
        """A store hands freed memory back after each transfer, which is too seldom when stages are long."""
        mapped = sum(stage.size for stage in self._loaded)
        if isinstance(self._store, DiskStore) and self._rise() + mapped + self._largest > self._budget:
            pages.trim_heap()

    def _surveyed(self, idle: list[Activation]) -> None:
        if not self._is_forward:
            return
        self._trim()
        self._step.count = self._count
        self._complete = max([self._complete, *(bisect_right(self._ends, each.number + 1) for each in idle[-1:])])
        due = [each for each in idle if self._place(each) < min(self._complete, len(self._ends) - 2)]
        del idle[: len(due)]
        for _, group in groupby(due, self._place):
            members = list(group)
            while members:
                self._write_oldest(members, self._allowance() - self._largest)

    def _write_oldest(self, idle: list[Activation], limit: int) -> Stage:
        place = self._place(idle[0])
        stage = super()._write_oldest(idle, limit)
        self._stages[place].add(stage)
        return stage

    def _headroom(self) -> int:
        return 0

    def _prefetch(self, view: View) -> None:
        """The stage before this one, as soon as it displaces nothing."""
        current = view.activation
        for stage in list(self._stages[self._place(current) - 1]):
            if stage.loaded is None:
                resident = sum(each.size for each in self._resident if each is current or each.is_idle())
                if resident + sum(each.size for each in self._loaded) + stage.size <= self._allowance():
                    self._load(stage, keep=current.stage)
