"""One of a hybrid's two back ends, with its device and its clock."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from fusedgnn.backends.cpu import CpuBackend
from fusedgnn.backends.cuda.runtime import wait_for
from fusedgnn.backends.log import Entry, withheld
from fusedgnn.backends.protocol import Backend, Job, Tensors
from fusedgnn.backends.search import Frontier
from fusedgnn.graph.layout import Layout
from fusedgnn.graph.structure import HOST, Structure

T = TypeVar("T")
_C_KERNELS = CpuBackend.run


class SharesMemory:
    """A back end for which the hybrid runs the CPU's kernels in place. One that models its time is told the work."""

    def ran_rows(self, layout: Layout) -> None:
        """Its part of a pass."""

    def ran_level(self, frontier: Frontier) -> None:
        """A level of a search."""


class Member:
    def __init__(self, backend: Backend, zero_copy: bool = False) -> None:
        self.backend = backend
        device = getattr(backend, "device", None)  # a simulator's describes what it simulates
        self.device = device if isinstance(device, torch.device) else HOST
        self.zero_copy = zero_copy
        self.simulated = hasattr(backend, "report")
        self.sharing: SharesMemory | None = None
        if isinstance(backend, SharesMemory):
            self.sharing = backend
        elif getattr(backend.run, "__func__", None) is _C_KERNELS:
            self.sharing = SharesMemory()

    def structure(self, structure: Structure) -> Structure:
        if self.sharing:  # `zero_copy` would make a second copy of edges that it reads in place
            return structure.on(HOST)
        return structure.on(self.device, self.zero_copy or (structure.zero_copy and structure.device == self.device))

    def take(self, job: Job, operands: Tensors) -> tuple[Job, list[Tensor | None]]:
        moved = [None if operand is None else operand.detach().to(self.device) for operand in operands]
        return job._replace(structure=self.structure(job.structure)), moved

    def run(self, job: Job, operands: Tensors) -> tuple[Sequence[Tensor], list[Entry]]:
        """The outputs of a job that it has taken, and what `explain` would have been told."""
        with torch.no_grad(), withheld() as log:
            return self.backend.run(job, operands), log

    def timed(self, function: Callable[[], T], wait: bool = True) -> tuple[T, float]:
        """The result and its seconds, which count only with `wait`. A simulated device goes by its own account."""
        start = self._now(wait)
        return function(), self._now(wait) - start

    def _now(self, wait: bool) -> float:
        if wait and self.simulated:
            return self.backend.report().seconds  # type: ignore[attr-defined]
        if wait:
            wait_for(self.device)
        return time.perf_counter()
