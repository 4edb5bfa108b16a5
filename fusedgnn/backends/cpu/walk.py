"""Run a program in one walk over the edges, however many outputs it has and on whichever sides."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fusedgnn.backends import memory
from fusedgnn.backends.buffers import Buffer, readable
from fusedgnn.backends.log import record
from fusedgnn.backends.protocol import Job, Tensors
from fusedgnn.backends.reference import fall_back
from fusedgnn.codegen.c.walk import Walk, walk_source
from fusedgnn.graph.layout import Layout
from fusedgnn.graph.structure import Structure
from fusedgnn.native import Target, Unavailable, current_target, ffi, load_kernel, usable_threads
from fusedgnn.program import dump
from fusedgnn.program.expr import Domain, Expr
from fusedgnn.program.sums import as_sums

_MOST_GROUPS = 64
_FEWEST_STEPS = 1 << 22  # in a group
_STEPS_PER_SUM = 128  # that a group does at least for each value of its own sums, to hide clearing and adding them
_ALIGNMENT = 16  # values


class Walker:
    """An executable."""

    def __init__(self, job: Job, results: list[Expr], real: torch.dtype) -> None:
        self.job, self.results, self.real, program = job, results, real, job.program
        extents = dict(zip(program.axes, job.extents, strict=True))
        self.inputs = {i: Buffer.of(v, real, real, extents) for i, v in enumerate(program.operands) if program.reads[i]}
        self.outputs = [Buffer.of(value, real, real, extents) for value in program.outputs]
        self.has_edges = any(each.value.domain is Domain.EDGE for each in (*self.inputs.values(), *self.outputs))
        self.walk = lru_cache(self._walk)

    @staticmethod
    def of(job: Job, operand_dtypes: tuple[torch.dtype | None, ...]) -> "Walker | None":
        dtypes = {*job.dtypes, *operand_dtypes} - {None}
        if not job.program.in_one_walk or dtypes not in ({torch.float32}, {torch.float64}) or 0 in job.extents:
            return None
        results = as_sums(job.program)
        return Walker(job, results, job.dtypes[0]) if results else None

    def _walk(self, target: Target) -> Walk:
        program, size = self.job.program, self.real.itemsize
        walk = walk_source(program, self.results, self.job.extents, size, target.vector_bytes // size)
        dump.write(program.name, "c", lambda: walk.source)
        return walk

    def __call__(self, structure: Structure, operands: Tensors) -> list[Tensor]:
        target = current_target()
        try:
            walk = self.walk(target)
            kernel = load_kernel(walk.source, target)
            layout = structure.layout(walk.side, self.has_edges)
        except Unavailable as error:
            return fall_back(self.job._replace(structure=structure), operands, error)
        inputs = [readable(operands[i], buffer) for i, buffer in self.inputs.items()]  # type: ignore[arg-type]
        outputs = [self._new_output(buffer, structure, layout) for buffer in self.outputs]
        groups = structure.derived((walk.side, walk[2:]), lambda: _groups(layout, walk))
        threads = min(usable_threads(torch.get_num_threads()), max(len(groups) - 1, 1))
        workspace = memory.empty((int(groups[-1, -3]) + threads * walk.scratch,), self.real)
        tensors, c = (*inputs, *outputs, workspace), ffi()
        pointers = c.new("uintptr_t[]", [*map(memory.address, tensors), groups.ctypes.data])
        strides = c.new("int64_t[]", [tensor.stride(0) if tensor.dim() else 0 for tensor in tensors])
        others = structure.num_sources if walk.side is Domain.TARGET else structure.num_targets
        extents = c.new("int64_t[]", [len(groups) - 1, layout.num_rows, others, 1])
        kernel.function(c.new("fg_call *", (layout.struct, c.cast("void **", pointers), strides, extents, threads)))
        record(self.job.program.name, "cpu", "", target.name, kernel.tier)
        return outputs

    def _new_output(self, buffer: Buffer, structure: Structure, layout: Layout) -> Tensor:
        domain = buffer.value.domain
        output = memory.empty(
            buffer.item if domain is Domain.PARAM else (structure.count(domain), *buffer.item), self.real
        )
        return output.zero_() if domain is Domain.EDGE and layout.num_edges < structure.num_edges else output


def _groups(layout: Layout, walk: Walk) -> np.ndarray:
    """The kernel's table of groups. Their sums follow the packed weights, and the last row tells where they end."""
    edges, steps = layout.num_edges, layout.num_edges * walk.work
    count = min(1 << max(steps // _FEWEST_STEPS, 1).bit_length() - 1, _MOST_GROUPS, edges)
    while True:
        table = np.zeros((count + 1, 10), np.int64)
        table[:, 0] = bounds = np.arange(count + 1) * edges // max(count, 1)
        first, last = (np.searchsorted(layout.offsets, at, "right") - 1 for at in (bounds[:-1], bounds[1:] - 1))
        table[:-1, 1], table[:-1, 4], table[:-1, 6] = first, last - first + 1, 1
        if walk.widths[1] and count:
            low, high = (way.reduceat(layout.neighbours[:edges], bounds[:-1]) for way in (np.minimum, np.maximum))
            table[:-1, 2], table[:-1, 5] = low, high - low + 1
        sizes = -(-table[:, 4:7] * walk.widths // _ALIGNMENT) * _ALIGNMENT
        table[:, 7:] = walk.packed + (sizes.cumsum() - sizes.ravel()).reshape(-1, 3)
        if count <= 2 or sizes[:, 1:].sum() * _STEPS_PER_SUM <= steps:
            return table
        count //= 2
