"""Run each pass on two back ends at once (after Nilakant and Yoneki, 2014)."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedgnn.backends.hybrid.balance import STEPS, Balance, Split, Times
from fusedgnn.backends.hybrid.member import Member
from fusedgnn.backends.hybrid.shared import SharedPass
from fusedgnn.backends.hybrid.switching import Cost, SwitchingSearcher
from fusedgnn.backends.log import Entry, record
from fusedgnn.backends.passwise import run_passes
from fusedgnn.backends.protocol import Backend, Job, Tensors
from fusedgnn.backends.winners import GraphKind
from fusedgnn.graph.structure import HOST, Structure
from fusedgnn.native import Unavailable
from fusedgnn.program.expr import SIDES, Domain


@dataclass(frozen=True)
class Share:
    """How one pass is shared: the accelerator's part of the work, and the seconds that were measured at that point."""

    op: str
    share: float
    settled: bool
    seconds: float | None


@dataclass
class _Known:
    """About one graph."""

    splits: dict[tuple[Domain, int], Split] = field(default_factory=dict)
    costs: dict[bool, list[Cost]] = field(default_factory=dict)


class _Halves(NamedTuple):
    """A split pass: each member's work, and what then gives the outputs."""

    host: Callable[[], None]
    accelerator: Callable[[], None]
    join: Callable[[], list[Tensor]]


class HybridBackend:
    name = "hybrid"
    differentiable = False

    def __init__(self, host: Backend, accelerator: Backend, share: float | None, zero_copy: bool) -> None:
        if share is not None and not (isinstance(share, int | float) and 0 <= share <= 1):
            raise ValueError(f"share must be a number from 0 to 1, not {share!r}")
        self._members = (Member(host), Member(accelerator, zero_copy))
        self._fixed = None if share is None else round(share * STEPS)
        self._threshold: float | None = None
        # By the kind of graph, so that mini-batches settle too.
        self._balances: dict[Hashable, tuple[str, Balance]] = {}
        self._graphs: weakref.WeakKeyDictionary[Structure, _Known] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self._workers: dict[int, ThreadPoolExecutor] = {}  # by process, since a fork leaves the thread behind

    @property
    def threshold(self) -> float | None:
        """The nodes and edges from which a search's level goes to the accelerator. None goes by measured costs."""
        return self._threshold

    @threshold.setter
    def threshold(self, work: float | None) -> None:
        if work is not None and not (isinstance(work, int | float) and work >= 0):
            raise ValueError(f"threshold must be None or a number of at least 0, not {work!r}")
        self._threshold = work

    def shares(self) -> list[Share]:
        """One for each pass that has been balanced, or is being."""
        return [
            Share(op, b.point / STEPS, b.settled, b.times[b.point].total if b.point in b.times else None)
            for op, b in self._balances.values()
        ]

    def run(self, job: Job, operands: Tensors) -> list[Tensor]:
        log: list[Entry] = []
        if job.program.compares_rounded_values:  # so one device must compute them all, forward and backward
            at_home = next((m for m in self._members if m.device == job.structure.device), self._members[0])
            outputs = self._alone(at_home, job, operands, log)
        else:
            with self._lock, torch.no_grad():
                outputs = run_passes(job, operands, partial(self._run_pass, job.program.name, log))
        reasons, targets, tiers = (
            sorted({getattr(e, name) for e in log} - {None, ""}) for name in ("reason", "target", "tier")
        )
        record(job.program.name, self.name, "; ".join(reasons), "+".join(targets), "+".join(tiers))
        return outputs

    def searcher(self, structure: Structure) -> SwitchingSearcher:
        costs = self._graphs.setdefault(structure, _Known()).costs
        return SwitchingSearcher(self._members, structure, costs, self._threshold)

    def _run_pass(self, op: str, log: list[Entry], side: Domain, job: Job, operands: list[Tensor]) -> Sequence[Tensor]:
        structure = job.structure
        if side not in SIDES or structure.count(side) == 0:
            return self._alone(self._members[0], job, operands, log)
        if self._fixed is not None:
            return self._at(self._fixed, side, job, operands, log, measuring=False)[0]
        kind = GraphKind.of(structure.num_targets, structure.num_sources, structure.num_edges)
        key = (job.program, job.extents, job.dtypes, side, kind, structure.device)
        _, balance = self._balances.setdefault(key, (op, Balance()))
        outputs, times = self._at(balance.point, side, job, operands, log, measuring=not balance.settled)
        if not balance.settled:
            balance.observe(times)
            wanted = {each.point for _, each in self._balances.values()}
            for known in self._graphs.values():  # a split holds the edges in an order of its own
                known.splits = {key: split for key, split in known.splits.items() if key[1] in wanted}
        return outputs

    def _alone(self, member: Member, job: Job, operands: Tensors, log: list[Entry]) -> list[Tensor]:
        outputs, entries = member.run(*member.take(job, operands))
        log += entries
        return [output.to(job.structure.device) for output in outputs]

    def _at(
        self, point: int, side: Domain, job: Job, operands: list[Tensor], log: list[Entry], measuring: bool
    ) -> tuple[Sequence[Tensor], Times]:
        host, accelerator = self._members
        if point % STEPS == 0:
            member = accelerator if point else host
            outputs, seconds = member.timed(lambda: self._alone(member, job, operands, log), measuring)
            return outputs, Times(0, seconds, seconds) if point else Times(seconds, 0, seconds)

        splits = self._graphs.setdefault(job.structure, _Known()).splits
        if (side, point) not in splits:
            splits[side, point] = Split(job.structure, side, point)
        start, halves = time.perf_counter(), None
        if host.sharing and accelerator.sharing and job.structure.device == HOST and 0 not in job.extents:
            with suppress(Unavailable):  # then each member falls back in its own way
                halves = self._in_place(splits[side, point], side, job, operands, log)
        ours, theirs, join = halves or self._on_copies(splits[side, point], side, job, operands, log)
        # Everything that touches a GPU stays on the caller's thread, whose stream is the current one.
        worker = self._workers.get(os.getpid()) or self._workers.setdefault(os.getpid(), ThreadPoolExecutor(1))
        pending = worker.submit(_with_threads, torch.get_num_threads(), host.timed, ours, measuring)
        try:
            _, their_seconds = accelerator.timed(theirs, measuring)
        finally:
            _, our_seconds = pending.result()
        outputs, simulated = join(), host.simulated or accelerator.simulated
        total = max(our_seconds, their_seconds) if simulated else time.perf_counter() - start
        return outputs, Times(our_seconds, their_seconds, total)

    def _in_place(self, split: Split, side: Domain, job: Job, operands: list[Tensor], log: list[Entry]) -> _Halves:
        shared = SharedPass(side, job, operands)
        layouts = split.layouts(job.structure, shared.step.needs_edge_ids)
        log.append(Entry(job.program.name, self.name, True, "", shared.step.target.name, shared.kernel.tier))

        def run(i: int) -> None:
            shared.run(i, layouts[i])
            if sharing := self._members[i].sharing:
                sharing.ran_rows(layouts[i])

        return _Halves(partial(run, 0), partial(run, 1), shared.results)

    def _on_copies(self, split: Split, side: Domain, job: Job, operands: list[Tensor], log: list[Entry]) -> _Halves:
        parts, home = split.excerpts(job.structure), job.structure.device
        rows = [
            part.derived(("rows", home), partial(torch.as_tensor, ids, device=home))
            for ids, part in zip(split.rows, parts, strict=True)
        ]
        results: dict[int, Sequence[Tensor]] = {}

        def take(i: int) -> tuple[Job, Tensors]:
            pairs = zip(job.program.operands, operands, strict=True)
            own = [tensor.index_select(0, rows[i]) if value.domain is side else tensor for value, tensor in pairs]
            return self._members[i].take(job._replace(structure=parts[i]), own)

        def run(i: int, taken: tuple[Job, Tensors]) -> None:
            results[i], entries = self._members[i].run(*taken)
            log.extend(entries)

        def join() -> list[Tensor]:
            outputs = []
            for value, *halves in zip(job.program.outputs, results[0], results[1], strict=True):
                first, second = (half.to(home) for half in halves)
                if value.domain is side:
                    whole = first.new_empty(job.structure.count(side), *first.shape[1:])
                    outputs.append(whole.index_copy_(0, rows[0], first).index_copy_(0, rows[1], second))
                else:
                    outputs.append(first.add_(second))
            return outputs

        return _Halves(partial(run, 0, take(0)), lambda: run(1, take(1)), join)


def _with_threads(threads: int, function: Callable[..., Any], *arguments: Any) -> Any:
    if torch.get_num_threads() != threads:  # each thread has its own count
        torch.set_num_threads(threads)
    return function(*arguments)
