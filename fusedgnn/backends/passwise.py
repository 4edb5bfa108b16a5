"""Run a program one pass at a time, for back ends that share out a pass's rows or account for it.

A pass reduces onto its own side only, so it gives the right rows on any `Excerpt` that holds all of their edges.
Its outputs of the parameter and table domains are sums over rows, which add up over excerpts.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusedgnn.backends.protocol import Job, Tensors, accumulation_dtype
from fusedgnn.program.expr import Domain
from fusedgnn.program.passes import split

RunPass = Callable[[Domain, Job, list[torch.Tensor]], Sequence[torch.Tensor]]


def run_passes(job: Job, operands: Tensors, run_pass: RunPass) -> list[torch.Tensor]:
    """`Backend.run`, from a function that is given each pass's side, the pass as a job, and its operands."""
    real = accumulation_dtype([*job.dtypes, *(operand.dtype for operand in operands if operand is not None)])
    extent_of = dict(zip(job.program.axes, job.extents, strict=True))
    slots: dict[int, Any] = dict(enumerate(operands))
    for each in split(job.program):
        extents = tuple(extent_of[axis] for axis in each.program.axes)
        part = Job(each.program, job.structure, extents, (real,) * len(each.writes))
        slots.update(zip(each.writes, run_pass(each.side, part, [slots[slot] for slot in each.reads]), strict=True))
    return [slots[len(operands) + i].to(dtype) for i, dtype in enumerate(job.dtypes)]
