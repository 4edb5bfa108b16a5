"""Search for the fastest schedules, in the manner of ATLAS: generate, verify, time, and keep the winner."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusedgnn.backends.cpu import winners
from fusedgnn.backends.cpu.backend import observing
from fusedgnn.backends.cpu.launch import Launch
from fusedgnn.backends.cpu.schedule import Schedule, default_schedule
from fusedgnn.graph.order import ordered_layout
from fusedgnn.native import find_compiler, machine

_CLEAR_GAIN = 0.97  # a candidate must take less than this share of the time; anything closer is noise
_HOPELESS = 1.15
_SHORTEST_TIMING = 0.004  # seconds; quicker kernels are repeated
_FINAL_ROUNDS = 5


@dataclass(frozen=True)
class Tuned:
    """What `tune` found for one kernel. Times are medians of interleaved runs, in seconds."""

    op: str
    extents: tuple[int, ...]
    schedule: Schedule
    default_seconds: float
    tuned_seconds: float
    candidates: int


def tune(function: Callable[[], Any], budget: float = 30.0, *, reorder: bool = True) -> list[Tuned]:
    """Call `function` once, and tune each CPU kernel that it runs, gradients included, on its real operands.

    Winners are stored for this machine, and serve every graph of about the same size and degree.
    Results keep their bits.

    Args:
        budget: About how many seconds to search for, shared among the kernels by the time that they take.
        reorder: Whether to try visiting rows in community order.
    """
    if not callable(function):
        raise ValueError(f"function must be callable, such as lambda: fg.spmm(graph, x), not {type(function).__name__}")
    if not budget > 0:
        raise ValueError(f"budget must be a positive number of seconds, not {budget}")
    launches: dict[str, tuple[str, Launch]] = {}
    with observing(lambda op, launch: launches.setdefault(launch.key(), (op, launch.snapshot()))):
        function()
    deadline = time.perf_counter() + budget
    costs = {key: _seconds(launch, default_schedule(launch.step, launch.kind)) for key, (_, launch) in launches.items()}
    found = {}
    for key in sorted(costs, key=costs.__getitem__):  # what the quick ones leave over goes to the slow ones
        share = costs[key] / sum(cost for other, cost in costs.items() if other not in found)
        now = time.perf_counter()
        found[key] = _search(*launches[key], now + (deadline - now) * share, reorder)
    if found:
        winners.store({key: tuned.schedule for key, tuned in found.items()})
    return [found[key] for key in launches]


def _seconds(launch: Launch, schedule: Schedule) -> float:
    start, runs = time.perf_counter(), 0
    while not runs or time.perf_counter() - start < _SHORTEST_TIMING:
        launch.run(schedule)
        runs += 1
    return (time.perf_counter() - start) / runs


def _race(launch: Launch, holder: Schedule, challenger: Schedule, rounds: int) -> tuple[float, float]:
    times = []
    for _ in range(rounds):
        times.append((_seconds(launch, holder), _seconds(launch, challenger)))
        if all(second > first * _HOPELESS for first, second in times):
            break
    first, second = map(statistics.median, zip(*times, strict=True))
    return first, second


def _search(op: str, launch: Launch, deadline: float, reorder: bool) -> Tuned:
    """Vary one choice at a time, the weightiest first, until nothing gains or time is up."""
    best = default = default_schedule(launch.step, launch.kind)
    expected, _ = launch.run(default)
    deadline -= 2 * _FINAL_ROUNDS * _seconds(launch, default)
    tried = {default}
    improved = True
    while improved:
        improved = False
        for change in _changes(launch, reorder):
            candidate = replace(best, **change)
            if candidate in tried or (time.perf_counter() > deadline and len(tried) > 1):
                continue
            tried.add(candidate)
            if candidate.ordered:
                ordered_layout(launch.structure, launch.step.side, launch.step.needs_edge_ids, now=True)
            if not all(map(_same_bits, launch.run(candidate)[0], expected)):
                raise RuntimeError(f"{op} gives another result with {candidate}; please report this as a bug")
            held, challenged = _race(launch, best, candidate, rounds=3)
            if challenged < held * _CLEAR_GAIN:
                best, improved = candidate, True
    # Fresh timings: the winner of many noisy races looks better than it is.
    before, after = _race(launch, default, best, _FINAL_ROUNDS if best != default else 1)
    if best == default or after > before * _CLEAR_GAIN:
        best, after = default, before
    return Tuned(op, launch.step.extents, best, before, after, len(tried))


def _changes(launch: Launch, reorder: bool) -> Iterator[dict[str, Any]]:
    step, structure = launch.step, launch.structure
    gathered = structure.count(step.far_side) * sum(step.inputs[i].bytes for i in step.gathered)
    if reorder and step.may_reorder and structure.num_sources == structure.num_targets and gathered > machine().l2:
        yield {"ordered": True}
    if step.gathered:
        width = step.extents[-1]
        panels = [n for n in (16, 32, 64, 128) if n < width] if step.splits_into_panels else []
        yield from ({"panel": panel} for panel in (0, width, *panels))
    yield from ({"prefetch": edges} for edges in (0, 8, 16, 32, 64))
    if step.streamed:
        yield from ({"stream": flag} for flag in (False, True))
    if find_compiler() and step.extents:
        yield from ({"specialised": True, "tile": tile} for tile in (8, 4, 16))
    yield from ({"block": edges} for edges in (32, 64, 128, 256, 1024))


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())
