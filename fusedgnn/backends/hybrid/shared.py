"""A pass in memory that both members share: they read the caller's operands, and write their rows of one result."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fusedgnn.backends import memory
from fusedgnn.backends.buffers import Buffer
from fusedgnn.backends.cpu.launch import Launch, new_output
from fusedgnn.backends.cpu.passes import TypedPass
from fusedgnn.backends.protocol import Job
from fusedgnn.graph.layout import Layout
from fusedgnn.native import current_target, runtime
from fusedgnn.program.expr import Domain

_SUMMED = (Domain.PARAM, Domain.TABLE)


def divided(layout: Layout, rows: tuple[np.ndarray, ...], edge_ids: bool) -> list[Layout]:
    """A layout for each set of rows, as views of one. Nodes and edges keep their ids, so no tensor is renumbered."""
    order = np.concatenate(rows).astype(np.int32)
    whole, parts = layout.reordered(order, edge_ids), []
    for first, last in pairwise(np.cumsum([0, *map(len, rows)])):
        start = whole.offsets[first]
        ids = None if whole.edge_ids is None else whole.edge_ids[start:]
        offsets = whole.offsets[first : last + 1] - start
        parts.append(Layout(offsets, whole.neighbours[start:], ids, edge_ids, order[first:last]))
    return parts


class SharedPass:
    """Raises `Unavailable` if the CPU's kernel cannot be had."""

    def __init__(self, side: Domain, job: Job, operands: list[Tensor]) -> None:
        program, real, count = job.program, job.dtypes[0], len(operands)
        extents = dict(zip(program.axes, job.extents, strict=True))
        inputs = [
            Buffer.of(v, tensor.dtype, real, extents) for v, tensor in zip(program.operands, operands, strict=True)
        ]
        outputs = [Buffer.of(value, real, real, extents) for value in program.outputs]
        slots = tuple(range(count + len(outputs)))
        self.step = step = TypedPass(
            program, side, slots[:count], slots[count:], (*inputs,), (*outputs,), job.extents, real, current_target()
        )
        launch = Launch(step, job.structure, operands)
        self._inputs = launch.inputs
        first = [new_output(step, buffer, job.structure, operands) for buffer in outputs]
        # Only a sum over all rows is written by both, so each has its own.
        second = [torch.empty_like(t) if b.value.domain in _SUMMED else t for b, t in zip(outputs, first, strict=True)]
        self._outputs = first, second
        self._fields, self.kernel = launch.bound(launch.schedule(), slots, launch.strides(first), job.extents)

    def run(self, member: int, layout: Layout) -> None:
        addresses = list(map(memory.address, (*self._inputs, *self._outputs[member])))
        if runtime().fg_run_passes([self._fields], 1, [layout.struct], addresses):
            raise MemoryError("not enough memory for a kernel's scratch space")

    def results(self) -> list[Tensor]:
        return [first if first is second else first.add_(second) for first, second in zip(*self._outputs, strict=True)]
