"""Checks a case, then times its rivals side by side."""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from typing import Any

import torch

import fusedgnn as fg
from fusedgnn.bench import checks, fresh, memory, tuning
from fusedgnn.bench.case import OURS, TORCH_PATHS, TUNED, Case, Rival, Spec, Step
from fusedgnn.bench.timing import interleave
from fusedgnn.bench.workload import Workload

FASTER_TORCH = "faster torch"
_USABLE_SHARE = 0.9


@dataclass(frozen=True)
class Method:
    """How to measure.

    Attributes:
        peers: None is all that a case has.
        budget: Seconds of timing for a case, once every rival has had its `repeats`.
        tune: Seconds of tuning for a case, which adds the tuned schedules as a rival.
        reorder: Whether tuning may visit rows in community order.
    """

    threads: tuple[int, ...]
    peers: tuple[str, ...] | None = None
    budget: float = 1.0
    repeats: int = 3
    memory: bool = False
    first_call: bool = False
    tune: float | None = None
    reorder: bool = True


def _obstacle(rival: Rival) -> dict[str, Any] | None:
    if rival.needs and not find_spec(rival.needs):
        return {"skipped": "not installed"}
    if rival.memory > _USABLE_SHARE * memory.available():
        memory.release()
        if rival.memory > _USABLE_SHARE * memory.available():
            return {"skipped": "would not fit", "estimated_bytes": int(rival.memory)}
    return None


def _checked_steps(case: Case, method: Method, row: dict[str, Any]) -> dict[str, Step]:
    """The steps that can run here. Each has run once, for its check, and that is its warm-up."""
    if obstacle := _obstacle(case.rivals[OURS]):
        row["rivals"][OURS] = obstacle
        return {}
    steps = {OURS: case.rivals[OURS].prepare()}
    if method.tune is not None:
        steps[OURS] = tuning.untuned(steps[OURS])
    with checks.must_fuse():
        ours = steps[OURS]()
    row["output_bytes"] = sum(tensor.nbytes for tensor in ours)
    for name, rival in case.rivals.items():
        if name == OURS or (rival.only_if_named if method.peers is None else name not in method.peers):
            continue
        if obstacle := _obstacle(rival):
            row["rivals"][name] = obstacle
            continue
        steps[name] = rival.prepare()
        checks.compare(ours, rival.restore(steps[name]()), name, case.kinked)
    row["checked_against"] = list(steps)[1:] or ["the float64 formula, on a sample of rows"]
    if len(steps) == 1:
        case.spot_check()
    if method.tune is not None:
        for threads in sorted(method.threads):  # each count has its own winners
            torch.set_num_threads(threads)
            fg.tune(case.rivals[OURS].prepare(), budget=method.tune, reorder=method.reorder)
        steps[TUNED] = case.rivals[OURS].prepare()  # anew, since tuning has trained any model
        with checks.must_fuse():
            checks.compare(ours, steps[TUNED](), "its tuned schedules", case.kinked)
    return steps


def _timed(steps: Mapping[str, Step], method: Method) -> dict[str, Any]:
    samples = interleave(steps, method.budget, method.repeats)
    medians = {name: statistics.median(seconds) for name, seconds in samples.items()}
    ratios = {name: seconds / medians[OURS] for name, seconds in medians.items() if name != OURS}
    if all(name in ratios for name in TORCH_PATHS):
        ratios[FASTER_TORCH] = min(ratios[name] for name in TORCH_PATHS)
    if TUNED in ratios:
        ratios[TUNED] = 1 / ratios[TUNED]
    return {
        "rivals": {name: {"seconds": medians[name], "samples": samples[name]} for name in steps},
        "speedups": ratios,
    }


def run_case(spec: Spec, work: Workload, method: Method) -> Iterator[dict[str, Any]]:
    """A row of the report for each thread count. A case that fails its check has an "error", and no times."""
    torch.set_num_threads(max(method.threads))
    case = fresh.build_case(spec, work)
    base: dict[str, Any] = {"data": work.name, "nodes": work.num_nodes, "edges": work.num_edges, **asdict(spec)}
    base |= {"heads": case.heads, "flops": case.flops, "traffic_bytes": case.traffic, "rivals": {}, "speedups": {}}
    try:
        steps = _checked_steps(case, method, base)
    except checks.CheckFailed as error:
        steps, base["error"] = {}, str(error)
    for threads in method.threads:
        torch.set_num_threads(threads)
        row: dict[str, Any] = {**base, "threads": threads}
        if steps:
            row |= _timed(steps, method)
            row["rivals"] |= base["rivals"]
            if method.memory:
                for name in [name for name in steps if name != TUNED]:
                    fits = not _obstacle(case.rivals[name])
                    row["rivals"][name]["peak_bytes"] = fresh.measure(spec, work, name)["peak_bytes"] if fits else None
            if method.first_call:
                row["first_call_seconds"] = fresh.measure(spec, work, OURS, empty_cache=True)["seconds"]
        yield row
