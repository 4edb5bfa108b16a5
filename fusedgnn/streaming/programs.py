"""A graph whose programs are recorded instead of run. Each becomes its sweeps, and row-wise values around them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedgnn.backends.log import withheld
from fusedgnn.backends.protocol import Backend, Job, accumulation_dtype
from fusedgnn.backends.reference import interpret
from fusedgnn.graph.structure import Structure
from fusedgnn.program import tiling
from fusedgnn.program.expr import SIDES, Domain, Expr
from fusedgnn.streaming.recording import Recording, refuse, value_of
from fusedgnn.streaming.reductions import Swept
from fusedgnn.streaming.values import RowWise, Value


class RecordedStructure(Structure):
    """The caller's own edges, neither copied nor checked until they are sorted into tiles."""

    def __init__(self, index: Tensor, recording: Recording, loops: bool = False) -> None:
        super().__init__(index, recording.count, recording.count, loops)
        self.index, self.recording = index, recording

    def routed(self, backend: Backend) -> Any:
        return SimpleNamespace(differentiable=True, run=partial(self._record, backend))

    def with_loops(self) -> Structure:
        return self.derived("loops", lambda: RecordedStructure(self.index, self.recording, loops=True))

    def _record(self, backend: Backend, job: Job, operands: Sequence[Any]) -> list[Tensor]:
        if reason := tiling.obstacle(job.program):
            refuse(f"`{job.program.name}`", reason)
        known: dict[Expr, Any] = {}
        for operand, tensor in zip(job.program.operands, operands, strict=True):
            if operand.domain is Domain.PARAM:
                known[operand] = self.recording.constant(tensor)
            else:
                known[operand] = value_of(self.recording.rows("x", tensor) if operand.domain in SIDES else tensor)
        # Layers that derive the same thing from the same edges, such as weighted degrees, share it.
        key = (job.program, job.dtypes, *map(id, known.values()))
        values, _ = self.derived(key, lambda: (self._values(backend, job, known), known))
        return [self.recording.stand_in(value) for value in values]

    def _values(self, backend: Backend, job: Job, known: dict[Expr, Any]) -> list[Value]:
        extents = dict(zip(job.program.axes, job.extents, strict=True))
        real = accumulation_dtype([*job.dtypes, *(each.dtype for each in known.values())])

        def row_wise(wanted: Expr, dtype: torch.dtype) -> Value:
            program, inputs, _ = tiling.part(job.program.name, [wanted], known.__contains__)
            given = [known[each] for each in inputs]
            like = torch.empty((0, *(extents[axis] for axis in wanted.axes)), dtype=dtype)
            rows_job = Job(program, self, tuple(extents[axis] for axis in program.axes), (dtype,))
            made = [each for each in program.nodes if each.domain is not Domain.PARAM]
            spare = real.itemsize * sum(math.prod(extents[axis] for axis in each.axes) for each in made)
            values = [each for each in given if isinstance(each, Value)]
            return RowWise(like, values, partial(_interpreted, rows_job, given), spare)

        sweeps, outputs = tiling.tiled(job.program)
        for sweep in sweeps:
            known.update({each: row_wise(each, real) for each in sweep.part.inputs if each not in known})
            operands = [known[each] for each in sweep.part.inputs]
            swept, start = Swept(sweep, operands, self, extents, real, backend), 0
            for result, item in swept.items.items():
                like, columns = torch.empty((0, *item), dtype=real), slice(start, start + math.prod(item))
                known[result], start = RowWise(like, [swept], partial(_columns, columns)), columns.stop
        return [
            known[output] if output in known and dtype is known[output].dtype else row_wise(output, dtype)
            for output, dtype in zip(outputs, job.dtypes, strict=True)
        ]


def _columns(columns: slice, blocks: list[Tensor]) -> Tensor:
    return blocks[0][:, columns]


def _interpreted(job: Job, given: list[Any], blocks: list[Tensor]) -> Tensor:
    """A program that reads no edges. Plain torch does that as well as a kernel, and needs no compiler."""
    rows, remaining = len(blocks[0]), iter(blocks)
    operands = [next(remaining) if isinstance(each, Value) else each for each in given]
    with withheld():
        return interpret(job._replace(structure=Structure(np.empty((2, 0), np.int32), rows, rows)), operands, "")[0]
