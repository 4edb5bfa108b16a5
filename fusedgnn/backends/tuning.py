"""Search for the fastest schedules, in the manner of ATLAS: generate, verify, time, and keep the winner."""

import math
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch

from fusedgnn.backends import fusing
from fusedgnn.backends.winners import Winners

_CLEAR_GAIN = 0.97  # a candidate must take less than this share of the time; anything closer is noise
_HOPELESS = 1.15
_SHORTEST_TIMING = 0.004  # seconds; quicker kernels are repeated
_FINAL_ROUNDS = 5

Schedule = Any  # a frozen dataclass of the back end's
Results = list[torch.Tensor]


class Tunable(Protocol):
    def default_schedule(self) -> Schedule: ...

    def changes(self, reorder: bool) -> Iterator[dict[str, Any]]:
        """Fields to try in a schedule, the weightiest first."""

    def trial(self, schedule: Schedule) -> list[torch.Tensor]:
        """Run to the end."""


class Launch(Tunable, Protocol):
    """A kernel with its operands."""

    step: Any  # has `extents`
    winners: Winners

    def key(self) -> str: ...

    def snapshot(self) -> "Launch":
        """This launch, safe from what the caller does to its tensors later."""

    def agrees(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        """Whether two schedules gave the same result."""


class _Observer(threading.local):
    notify: Callable[[str, Launch], object] | None = None


_observer = _Observer()


@contextmanager
def observing(notify: Callable[[str, Any], object]) -> Iterator[None]:
    """Be shown this thread's launches, with the name of their program."""
    outer, _observer.notify = _observer.notify, notify
    try:
        with torch.autograd.set_multithreading_enabled(False):  # or a GPU's backward pass would run elsewhere
            yield
    finally:
        _observer.notify = outer


def is_observed() -> bool:
    return _observer.notify is not None


def show(op: str, launch: Launch) -> None:
    if _observer.notify:
        _observer.notify(op, launch)


@dataclass(frozen=True)
class Tuned:
    """What `tune` found for a kernel, or for a call of a model. Times are medians of interleaved runs, in seconds."""

    op: str
    extents: tuple[int, ...]
    schedule: Schedule
    default_seconds: float
    tuned_seconds: float
    candidates: int


def tune(
    function: Callable[[], Any], budget: float = 30.0, *, reorder: bool = True, regions: bool = False
) -> list[Tuned]:
    """Call `function` once, and tune each kernel that it runs, gradients included, on its real operands.

    Winners are stored for this machine, and serve every graph of about the same size and degree.
    On the CPU, results keep their bits; on a GPU, a row may be summed in another order.

    Args:
        budget: About how many seconds to search for, shared among the kernels by the time that they take.
        reorder: Whether to try visiting rows in community order.
        regions: First time `function` itself, with its accelerated models left to torch, fused as the cost model says,
            and fused throughout. That calls it many times, and the winner may round otherwise.
    """
    if not callable(function):
        raise ValueError(f"function must be callable, such as lambda: fg.spmm(graph, x), not {type(function).__name__}")
    if not budget > 0:
        raise ValueError(f"budget must be a positive number of seconds, not {budget}")
    deadline, chosen = time.perf_counter() + budget, []
    for call in fusing.calls_of(function, {}) if regions else ():
        chosen.append(Tuned(call, (), *_search(fusing.Choice(function, call), math.inf, reorder)))
        fusing.WINNERS.add({call: chosen[-1].schedule})
    budget = max(deadline - time.perf_counter(), 0)
    launches: dict[str, tuple[str, Launch]] = {}
    with observing(lambda op, launch: launches.setdefault(launch.key(), (op, launch.snapshot()))):
        function()
    deadline = time.perf_counter() + budget
    for _, launch in launches.values():
        launch.trial(launch.default_schedule())  # which may have to be compiled
    costs = {key: _seconds(launch, launch.default_schedule()) for key, (_, launch) in launches.items()}
    found = {}
    for key in sorted(costs, key=costs.__getitem__):  # what the quick ones leave over goes to the slow ones
        share = costs[key] / sum(cost for other, cost in costs.items() if other not in found)
        now = time.perf_counter()
        op, launch = launches[key]
        until = now + (deadline - now) * share
        found[key] = Tuned(op, launch.step.extents, *_search(launch, until, reorder, partial(_check, op, launch)))
    for winners in {launch.winners for _, launch in launches.values()}:
        winners.add({key: tuned.schedule for key, tuned in found.items() if launches[key][1].winners is winners})
    return [*chosen, *(found[key] for key in launches)]


def _check(op: str, launch: Launch, schedule: Schedule, found: Results, expected: Results) -> None:
    if not all(map(launch.agrees, found, expected)):
        raise RuntimeError(f"{op} gives another result with {schedule}; please report this as a bug")


def _seconds(launch: Tunable, schedule: Schedule) -> float:
    start, runs = time.perf_counter(), 0
    while not runs or time.perf_counter() - start < _SHORTEST_TIMING:
        launch.trial(schedule)
        runs += 1
    return (time.perf_counter() - start) / runs


def _race(launch: Tunable, holder: Schedule, challenger: Schedule, rounds: int) -> tuple[float, float]:
    times = []
    for _ in range(rounds):
        times.append((_seconds(launch, holder), _seconds(launch, challenger)))
        if all(second > first * _HOPELESS for first, second in times):
            break
    first, second = map(statistics.median, zip(*times, strict=True))
    return first, second


def _search(launch: Tunable, deadline: float, reorder: bool, check: Any = None) -> tuple[Schedule, float, float, int]:
    """Vary one choice at a time, the weightiest first, until nothing gains or time is up."""
    best = default = launch.default_schedule()
    expected = launch.trial(default)
    deadline -= 2 * _FINAL_ROUNDS * _seconds(launch, default)
    tried = {default}
    improved = True
    while improved:
        improved = False
        for change in launch.changes(reorder):
            candidate = replace(best, **change)
            if candidate in tried or (time.perf_counter() > deadline and len(tried) > 1):
                continue
            tried.add(candidate)
            results = launch.trial(candidate)  # which may have to be compiled
            if check:
                check(candidate, results, expected)
            held, challenged = _race(launch, best, candidate, rounds=3)
            if challenged < held * _CLEAR_GAIN:
                best, improved = candidate, True
    # Fresh timings: the winner of many noisy races looks better than it is.
    before, after = _race(launch, default, best, _FINAL_ROUNDS if best != default else 1)
    if best == default or after > before * _CLEAR_GAIN:
        best, after = default, before
    return best, before, after, len(tried)
