"""Run a program as a sequence of Triton kernels."""

from collections.abc import Hashable
from typing import Any

import torch

from fusedgnn.backends.chunks import run_in_chunks
from fusedgnn.backends.cuda import runtime
from fusedgnn.backends.cuda.launch import Launch
from fusedgnn.backends.cuda.plan import Plan
from fusedgnn.backends.cuda.search import VIRTUAL_WARPS, CudaSearcher
from fusedgnn.backends.cuda.stages import TypedStage, typed_stages
from fusedgnn.backends.log import record
from fusedgnn.backends.protocol import Job, Tensors
from fusedgnn.backends.reference import fall_back, interpret
from fusedgnn.backends.tuning import show
from fusedgnn.graph.structure import Structure
from fusedgnn.native import Unavailable

# Why some stages cannot run on an architecture. Finding that out again would compile them again.
_refused: dict[tuple[tuple[TypedStage, ...], str], str] = {}


class CudaBackend:
    name = "cuda"
    differentiable = False

    def __init__(self, virtual_warp: int | None = None) -> None:
        """`virtual_warp` is how many threads share a node's edges in a search; by default it follows the degrees."""
        if virtual_warp is not None and virtual_warp not in VIRTUAL_WARPS:
            raise ValueError(f"virtual_warp must be one of {', '.join(map(str, VIRTUAL_WARPS))}, not {virtual_warp!r}")
        self.virtual_warp = virtual_warp

    @property
    def device(self) -> torch.device:
        return runtime.default_device()

    def run(self, job: Job, operands: Tensors) -> list[torch.Tensor]:
        _check_device(job.structure)
        if 0 in job.extents:
            return interpret(job, operands, "a feature dimension is empty")
        if job.program.in_chunks:
            record(job.program.name, self.name, "", runtime.target_name(job.structure.device), "library")
            return run_in_chunks(job, operands)
        dtypes = (*(None if operand is None else operand.dtype for operand in operands), *job.dtypes)
        if runtime.interpreting():  # it truncates to bfloat16, where a GPU rounds
            dtypes = tuple(torch.float32 if dtype is torch.bfloat16 else dtype for dtype in dtypes)
        try:
            runtime.check_launcher()
            steps = typed_stages(job.program, job.extents, dtypes)
        except Unavailable as error:
            return fall_back(job, operands, error)
        key = steps, runtime.target_name(job.structure.device)
        if not _refused or key not in _refused:
            try:
                return self._launch(steps, job, operands)
            except Unavailable as error:
                _refused[key] = str(error)
        return fall_back(job, operands, Unavailable(_refused[key]))

    def _launch(self, steps: tuple[TypedStage, ...], job: Job, operands: Tensors) -> list[torch.Tensor]:
        plan = Plan(job.structure)
        slots: dict[Hashable, Any] = {None: None, **dict(enumerate(operands))}
        tiers = set()
        for step in steps:
            launch = Launch(step, plan, *([slots[slot] for slot in each] for each in (step.reads, step.table)))
            outputs, tier = launch.run(launch.schedule())
            show(job.program.name, launch)
            slots.update(zip(step.writes, outputs, strict=True))
            tiers.add(tier)
        record(job.program.name, self.name, "", runtime.target_name(job.structure.device), min(tiers))
        return [slots[len(operands) + i].to(dtype) for i, dtype in enumerate(job.dtypes)]

    def searcher(self, structure: Structure) -> CudaSearcher:
        _check_device(structure)
        return CudaSearcher(structure, self.virtual_warp)


def _check_device(structure: Structure) -> None:
    if structure.device.type != "cuda" and not runtime.interpreting():
        raise ValueError(
            f'the cuda back end needs tensors on a GPU, not on {structure.device}: move them with .to("cuda") '
            "or --device cuda, or set TRITON_INTERPRET=1 before Python starts to run its kernels on the CPU, slowly"
        )
