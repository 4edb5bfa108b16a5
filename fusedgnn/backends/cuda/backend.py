"""Run a program as a sequence of Triton kernels."""

import os
from functools import lru_cache

import torch

from fusedgnn.backends.cuda import runtime
from fusedgnn.backends.cuda.executable import Executable
from fusedgnn.backends.cuda.search import VIRTUAL_WARPS, CudaSearcher
from fusedgnn.backends.protocol import Job, Tensors
from fusedgnn.graph.structure import Structure

SCHEDULES = ("measured", "modelled", "tiles", "rows")

_executable = lru_cache(maxsize=4096)(Executable)


class CudaBackend:
    name = "cuda"
    differentiable = False
    prepares = True

    def __init__(self, virtual_warp: int | None = None, schedule: str | None = None) -> None:
        """
        Args:
            virtual_warp: How many threads share a node's edges in a search; by default it follows the degrees.
            schedule: One of `SCHEDULES`; by default FUSEDGNN_SCHEDULE, or else "measured".
        """
        if virtual_warp is not None and virtual_warp not in VIRTUAL_WARPS:
            raise ValueError(f"virtual_warp must be one of {', '.join(map(str, VIRTUAL_WARPS))}, not {virtual_warp!r}")
        self.virtual_warp, self.schedule = virtual_warp, schedule and _checked("schedule", schedule)

    @property
    def device(self) -> torch.device:
        return runtime.default_device()

    def prepare(self, job: Job, operands: Tensors, measures: bool = True) -> Executable:
        usual = "modelled" if runtime.interpreting() else "measured"  # the interpreter's times mean nothing
        schedule = self.schedule or _checked("FUSEDGNN_SCHEDULE", os.environ.get("FUSEDGNN_SCHEDULE") or usual)
        schedule = "modelled" if schedule == "measured" and not measures else schedule
        dtypes = tuple(None if operand is None else operand.dtype for operand in operands)
        return _executable(job._replace(structure=None), dtypes, schedule)  # type: ignore[arg-type]

    def run(self, job: Job, operands: Tensors) -> list[torch.Tensor]:
        """For a back end that wraps this one. It keeps a clock or a memory budget, which measuring would upset."""
        return self.prepare(job, operands, measures=False)(job.structure, operands)

    def searcher(self, structure: Structure) -> CudaSearcher:
        runtime.check_device(structure.device)
        return CudaSearcher(structure, self.virtual_warp)


def _checked(name: str, schedule: str) -> str:
    if schedule not in SCHEDULES:
        raise ValueError(f"{name} must be one of {', '.join(SCHEDULES)}, not {schedule!r}")
    return schedule
