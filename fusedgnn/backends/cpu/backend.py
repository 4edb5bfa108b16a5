"""Run a program as a sequence of passes."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from fusedgnn.backends.cpu.launch import Launch
from fusedgnn.backends.cpu.steps import steps_for
from fusedgnn.backends.log import record
from fusedgnn.backends.protocol import Job, Tensors
from fusedgnn.backends.reference import interpret
from fusedgnn.native import Unavailable, current_target


class _Observer(threading.local):
    notify: Callable[[str, Launch], object] | None = None


_observer = _Observer()


@contextmanager
def observing(notify: Callable[[str, Launch], object]) -> Iterator[None]:
    """Show this thread's launches, with the name of their program, to the tuner."""
    outer, _observer.notify = _observer.notify, notify
    try:
        yield
    finally:
        _observer.notify = outer


class CpuBackend:
    name = "cpu"
    differentiable = False

    def run(self, job: Job, operands: Tensors) -> list[torch.Tensor]:
        if 0 in job.extents:
            return interpret(job, operands, "a feature dimension is empty")
        target = current_target()
        try:
            steps = steps_for(job, tuple(None if operand is None else operand.dtype for operand in operands), target)
            slots = dict(enumerate(operands))
            tier = "prebuilt"
            for step in steps:
                launch = Launch(step, job.structure, [slots[slot] for slot in step.reads])
                if _observer.notify:
                    _observer.notify(job.program.name, launch)
                outputs, kernel = launch.run(launch.schedule())
                slots.update(zip(step.writes, outputs, strict=True))
                tier = kernel.tier if tier == "prebuilt" else tier
        except Unavailable as error:
            _warn_once(str(error))
            return interpret(job, operands, str(error))
        record(job.program.name, self.name, "", target.name, tier)
        results = [slots[len(operands) + i] for i in range(len(job.dtypes))]
        return [out if out.dtype is dtype else out.to(dtype) for out, dtype in zip(results, job.dtypes, strict=True)]  # type: ignore[union-attr,misc]


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"fusedgnn is using its slower reference back end: {reason}", RuntimeWarning, stacklevel=2)
