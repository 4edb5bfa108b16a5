"""Run a program as a sequence of passes."""

import torch

from fusedgnn.backends.cpu.launch import Launch
from fusedgnn.backends.cpu.passes import typed_passes
from fusedgnn.backends.cpu.search import CpuSearcher
from fusedgnn.backends.log import record
from fusedgnn.backends.protocol import Job, Tensors
from fusedgnn.backends.reference import fall_back, interpret
from fusedgnn.backends.tuning import show
from fusedgnn.graph.structure import Structure
from fusedgnn.native import Unavailable, current_target


class CpuBackend:
    name = "cpu"
    differentiable = False

    def run(self, job: Job, operands: Tensors) -> list[torch.Tensor]:
        if 0 in job.extents:
            return interpret(job, operands, "a feature dimension is empty")
        target = current_target()
        try:
            steps = typed_passes(job, tuple(None if operand is None else operand.dtype for operand in operands), target)
            slots = dict(enumerate(operands))
            tier = "prebuilt"
            for step in steps:
                launch = Launch(step, job.structure, [slots[slot] for slot in step.reads])
                show(job.program.name, launch)
                outputs, kernel = launch.run(launch.schedule())
                slots.update(zip(step.writes, outputs, strict=True))
                tier = kernel.tier if tier == "prebuilt" else tier
        except Unavailable as error:
            return fall_back(job, operands, error)
        record(job.program.name, self.name, "", target.name, tier)
        results = [slots[len(operands) + i] for i in range(len(job.dtypes))]
        return [out if out.dtype is dtype else out.to(dtype) for out, dtype in zip(results, job.dtypes, strict=True)]  # type: ignore[union-attr,misc]

    def searcher(self, structure: Structure) -> CpuSearcher:
        return CpuSearcher(structure)
