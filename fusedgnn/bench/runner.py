"""The one driver, for the CPU and for GPUs: it checks a case, then times its rivals side by side."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import fusedgnn as fg
from fusedgnn.backends.cpu.launch import WINNERS
from fusedgnn.backends.cuda.executable import RUNS_TO_REPAY
from fusedgnn.backends.cuda.runtime import wait_for
from fusedgnn.backends.winners import Stored
from fusedgnn.bench import checks, fresh, memory
from fusedgnn.bench.case import OURS, STOCK, TORCH_PATHS, TUNED, Rival, Spec, Step
from fusedgnn.bench.timing import interleave
from fusedgnn.bench.workload import Workload

Row = dict[str, Any]
FASTER_TORCH = "faster torch"
_USABLE_SHARE = 0.9
_NO_WINNERS: Stored = Stored()


@dataclass(frozen=True)
class Method:
    """How to measure.

    Attributes:
        peers: None is all that a case has.
        budget: Seconds of timing for a case, once every rival has had its `repeats`.
        patience: Seconds after which a peer is timed no more, whatever `repeats` says. If the call that checks stock
            takes longer, it is stock's one sample: stock has nothing to compile or keep, so needs no warm-up.
        tune: Seconds of tuning for a case, which adds the tuned schedules as a rival.
        reorder: Whether tuning may visit rows in community order.
    """

    threads: tuple[int, ...]
    peers: tuple[str, ...] | None = None
    budget: float = 1.0
    repeats: int = 3
    patience: float | None = 5.0
    memory: bool = False
    first_call: bool = False
    tune: float | None = None
    reorder: bool = True


def _untuned(step: Step) -> Sequence[Tensor]:
    """On the cost model's schedules, whatever the tuner has stored."""
    usual, WINNERS.stored = WINNERS.stored, _NO_WINNERS
    try:
        return step()
    finally:
        WINNERS.stored = usual


class _Contest:
    """A case's rivals. Each that can run here runs once, for its check, and that is its warm-up."""

    def __init__(self, spec: Spec, work: Workload, method: Method) -> None:
        self.spec, self.work, self.method, self.case = spec, work, method, fresh.build_case(spec, work)
        self.gpu = work.device.index if work.device.type == "cuda" else None
        self.steps: dict[str, Step] = {}
        self.found: dict[str, Row] = {}

    def fits(self, rival: Rival) -> bool:
        """By the estimate, since the system would kill the process. A GPU raises an error instead."""
        if self.gpu is not None or rival.memory <= _USABLE_SHARE * memory.available():
            return True
        memory.release()
        return rival.memory <= _USABLE_SHARE * memory.available()

    def first_step(self, name: str, rival: Rival) -> list[Tensor] | None:
        """Its results, or None if the rival is skipped."""
        if rival.needs and not find_spec(rival.needs):
            self.found[name] = {"skipped": "not installed"}
            return None
        if not self.fits(rival):
            self.found[name] = {"skipped": "would not fit", "estimated_bytes": int(rival.memory)}
            return None
        level = None if self.gpu is None else memory.reset_peak(self.gpu)
        try:
            step = rival.prepare()
            if name == OURS and self.method.tune is not None:
                step = partial(_untuned, step)
            if self.spec.precision == "bfloat16":
                step = torch.autocast(self.work.device.type, torch.bfloat16)(step)
            start, results, end = time.perf_counter(), step(), time.perf_counter()
        except torch.OutOfMemoryError:
            self.found[name] = {"skipped": "out of memory"}
            return None
        self.steps[name] = step
        self.found[name] = {} if level is None else {"peak_bytes": memory.peak(self.gpu) - level}
        is_slow = end - start > (self.method.patience or math.inf)
        if is_slow and name in STOCK and self.gpu is None and len(self.method.threads) == 1:
            self.found[name]["samples"] = [end - start]
        return [each.cpu() for each in rival.restore(results)]

    def check(self) -> Row:
        case, method = self.case, self.method
        if self.gpu is not None:
            case.rivals[OURS].prepare()()  # it may time its schedules, which takes memory of its own
        with fg.explain() as log:
            ours = self.first_step(OURS, case.rivals[OURS])
        if ours is None:
            return {}
        checks.check_fused(log)
        agree = partial(checks.compare, ours, kinked=case.kinked, exact=self.spec.precision == "float32")
        for name, rival in case.rivals.items():
            is_wanted = name != OURS and (not rival.only_if_named if method.peers is None else name in method.peers)
            if is_wanted and (theirs := self.first_step(name, rival)):
                agree(theirs, name)
        if not (peers := list(self.steps)[1:]):
            case.spot_check()
        if method.tune is not None:
            for threads in sorted(method.threads):  # each count has its own winners
                torch.set_num_threads(threads)
                fg.tune(case.rivals[OURS].prepare(), budget=method.tune, reorder=method.reorder)
            with checks.must_fuse():  # prepared anew, since tuning has trained any model
                agree(self.first_step(TUNED, case.rivals[OURS]) or (), "its tuned schedules")
        for _ in range(0 if self.gpu is None or self.spec.new_graphs else RUNS_TO_REPAY + 1):
            with fg.explain() as log:  # until the graph's plan is final
                self.steps[OURS]()
        self.found[OURS]["ways"] = sorted({entry.way for entry in log if entry.way})
        against = peers or ["the float64 formula, on a sample of rows"]
        return {"output_bytes": sum(each.nbytes for each in ours), "checked_against": against}

    def finished(self, step: Step) -> None:
        step()
        wait_for(self.work.device)

    def timed(self) -> Row:
        method, found = self.method, {name: dict(each) for name, each in self.found.items()}
        steps = {
            name: partial(self.finished, step) for name, step in self.steps.items() if "samples" not in found[name]
        }
        wait_for(self.work.device)
        for name, samples in interleave(steps, method.budget, method.repeats, method.patience or math.inf).items():
            found[name]["samples"] = samples
        for name in self.steps:
            found[name]["seconds"] = statistics.median(found[name]["samples"])
            if method.memory and name != TUNED and self.fits(self.case.rivals[name]):
                found[name]["peak_bytes"] = fresh.measure(self.spec, self.work, name)["peak_bytes"]
        ratios = {name: found[name]["seconds"] / found[OURS]["seconds"] for name in self.steps if name != OURS}
        if all(name in ratios for name in TORCH_PATHS):
            ratios[FASTER_TORCH] = min(ratios[name] for name in TORCH_PATHS)
        if TUNED in ratios:
            ratios[TUNED] = 1 / ratios[TUNED]
        row: Row = {"rivals": found, "speedups": ratios}
        if method.first_call:
            row["first_call_seconds"] = fresh.measure(self.spec, self.work, OURS, empty_cache=True)["seconds"]
        return row


def run_case(spec: Spec, work: Workload, method: Method) -> list[Row]:
    """A row of the report for each thread count. A case that fails its check has an "error", and no times."""
    threads_before, precision_before = torch.get_num_threads(), torch.get_float32_matmul_precision()
    try:
        torch.set_num_threads(max(method.threads))
        torch.set_float32_matmul_precision("high" if spec.precision == "tf32" else "highest")
        contest, rows = _Contest(spec, work, method), []
        base: Row = {"data": work.name, "nodes": work.num_nodes, "edges": work.num_edges, **asdict(spec)}
        base |= {"case": spec.model or spec.op, "heads": contest.case.heads, "flops": contest.case.flops}
        base |= {"traffic_bytes": contest.case.traffic, "speedups": {}}
        try:
            base |= contest.check() | {"rivals": contest.found}
        except checks.CheckFailed as error:
            base |= {"error": str(error), "rivals": {}}
        for threads in method.threads:
            torch.set_num_threads(threads)
            rows.append(base | {"threads": threads} | (contest.timed() if "checked_against" in base else {}))
        return rows
    finally:
        torch.set_num_threads(threads_before)
        torch.set_float32_matmul_precision(precision_before)
