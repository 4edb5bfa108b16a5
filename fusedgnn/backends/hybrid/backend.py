"""Run each pass on two back ends at once (after Nilakant and Yoneki, 2014)."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedgnn.backends.hybrid.balance import STEPS, Balance, Split, Times, split_at
from fusedgnn.backends.hybrid.member import Member
from fusedgnn.backends.hybrid.switching import Cost, SwitchingSearcher
from fusedgnn.backends.log import Entry, record
from fusedgnn.backends.passwise import run_passes
from fusedgnn.backends.protocol import Backend, Job, Tensors
from fusedgnn.backends.winners import GraphKind
from fusedgnn.graph.structure import Structure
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


class HybridBackend:
    name = "hybrid"
    differentiable = False

    def __init__(self, host: Backend, accelerator: Backend, share: float | None, zero_copy: bool) -> None:
        if share is not None and not (isinstance(share, int | float) and 0 <= share <= 1):
            raise ValueError(f"share must be a number from 0 to 1, not {share!r}")
        self._members = (Member(host), Member(accelerator, zero_copy))
        self._fixed = None if share is None else round(share * STEPS)
        # By the kind of graph, so that mini-batches settle too.
        self._balances: dict[Hashable, tuple[str, Balance]] = {}
        self._graphs: weakref.WeakKeyDictionary[Structure, _Known] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self._workers: dict[int, ThreadPoolExecutor] = {}  # by process, since a fork leaves the thread behind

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
        return SwitchingSearcher(self._members, structure, self._graphs.setdefault(structure, _Known()).costs)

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
            for known in self._graphs.values():  # a split is a copy of the graph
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

        structure, home = job.structure, job.structure.device
        splits = self._graphs.setdefault(structure, _Known()).splits
        if (side, point) not in splits:
            splits[side, point] = split_at(structure, side, point)
        split = splits[side, point]
        rows = [
            part.derived(("rows", home), partial(torch.as_tensor, ids, device=home))
            for ids, part in zip(split.rows, split.parts, strict=True)
        ]

        def take(i: int) -> tuple[Job, Tensors]:
            pairs = zip(job.program.operands, operands, strict=True)
            own = [tensor.index_select(0, rows[i]) if value.domain is side else tensor for value, tensor in pairs]
            return self._members[i].take(job._replace(structure=split.parts[i]), own)

        start = time.perf_counter()
        # Everything that touches a GPU stays on the caller's thread, whose stream is the current one.
        for_host = take(0)
        worker = self._workers.get(os.getpid()) or self._workers.setdefault(os.getpid(), ThreadPoolExecutor(1))
        pending = worker.submit(
            _with_threads, torch.get_num_threads(), host.timed, partial(host.run, *for_host), measuring
        )
        try:
            (theirs, their_log), their_seconds = accelerator.timed(lambda: accelerator.run(*take(1)), measuring)
        finally:
            (ours, our_log), our_seconds = pending.result()
        log += our_log + their_log
        outputs = []
        for value, *parts in zip(job.program.outputs, ours, theirs, strict=True):
            first, second = (part.to(home) for part in parts)
            if value.domain is side:
                whole = first.new_empty(structure.count(side), *first.shape[1:])
                outputs.append(whole.index_copy_(0, rows[0], first).index_copy_(0, rows[1], second))
            else:
                outputs.append(first.add_(second))
        simulated = host.simulated or accelerator.simulated
        total = max(our_seconds, their_seconds) if simulated else time.perf_counter() - start
        return outputs, Times(our_seconds, their_seconds, total)


def _with_threads(threads: int, function: Callable[..., Any], *arguments: Any) -> Any:
    if torch.get_num_threads() != threads:  # each thread has its own count
        torch.set_num_threads(threads)
    return function(*arguments)
