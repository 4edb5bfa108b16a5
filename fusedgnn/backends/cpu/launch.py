"""Hand one pass's tensors to its kernel."""

from functools import cache
from typing import Any

import numpy as np
import torch

from fusedgnn.backends import memory
from fusedgnn.backends.cpu import winners
from fusedgnn.backends.cpu.schedule import GraphKind, Schedule
from fusedgnn.backends.cpu.steps import Buffer, Step, kernel_of
from fusedgnn.graph.layout import Layout
from fusedgnn.graph.order import ordered_layout
from fusedgnn.graph.structure import Structure
from fusedgnn.native import Kernel, ffi, runtime, usable_threads
from fusedgnn.program.expr import Domain

_CACHE_LINE = 64
_PARALLEL_WORK = 1 << 16  # values; less is done before a second thread wakes


@cache
def _single_row() -> Layout:
    """For passes that compute with parameters alone."""
    return Structure(np.empty((2, 0), np.int32), 1, 1).layout("target")


class Launch:
    def __init__(self, step: Step, structure: Structure, inputs: list[Any]) -> None:
        self.step = step
        self.structure = structure
        self.inputs = list(map(_readable, inputs, step.inputs))
        self.layout = _single_row() if step.side is Domain.PARAM else structure.layout(step.side, step.needs_edge_ids)
        self.kind = GraphKind.of(self.layout.num_rows, structure.count(step.far_side), self.layout.num_edges)
        self.threads = usable_threads(torch.get_num_threads())
        for table, index in step.lookups:
            _check_index(self.inputs[index], len(self.inputs[table]))

    def key(self) -> str:
        return winners.key_of(self.step, self.kind, self.threads)

    def snapshot(self) -> "Launch":
        """This launch, safe from what the caller does to its tensors later."""
        copies = [
            t.detach().clone() if buffer.value.op == "integer" else t.detach()
            for t, buffer in zip(self.inputs, self.step.inputs, strict=True)
        ]
        return Launch(self.step, self.structure, copies)

    def schedule(self) -> Schedule:
        return winners.schedule_for(self.step, self.kind, self.threads)

    def run(self, schedule: Schedule) -> tuple[list[torch.Tensor], Kernel]:
        step, layout = self.step, self.layout
        if schedule.ordered and step.may_reorder:
            layout = ordered_layout(self.structure, step.side, step.needs_edge_ids)
        outputs = [self._output(buffer) for buffer in step.outputs]
        addresses = [tensor.data_ptr() for tensor in (*self.inputs, *outputs)]
        strides = [tensor.stride(0) if tensor.dim() else 0 for tensor in self.inputs]
        strides += [
            out.numel() if b.value.op in ("total", "scatter") else b.size
            for out, b in zip(outputs, step.outputs, strict=True)
        ]
        if not (schedule.panel and step.gathered):
            return outputs, self._call(schedule, layout, addresses, strides, step.extents)
        width = step.extents[0] if step.splits_into_panels else 1
        panel = min(schedule.panel, width)
        sizes = {i: panel if step.splits_into_panels else step.inputs[i].size for i in step.gathered}
        copies = {i: _aligned_rows(self.inputs[i], size) for i, size in sizes.items()}
        buffers = (*step.inputs, *step.outputs)
        for start in range(0, width, panel):
            columns = min(panel, width - start)
            moved = [at + start * b.dtype.itemsize * bool(b.item) for at, b in zip(addresses, buffers, strict=True)]
            packed = list(strides)
            for i, copy in copies.items():
                _copy_rows(moved[i], strides[i], copy, sizes[i] * columns // panel)
                moved[i], packed[i] = copy.data_ptr(), copy.stride(0)
            kernel = self._call(
                schedule, layout, moved, packed, (columns,) if step.splits_into_panels else step.extents
            )
        return outputs, kernel

    def _output(self, buffer: Buffer) -> torch.Tensor:
        value = buffer.value
        if value.domain is Domain.PARAM:
            return memory.empty(buffer.item, buffer.dtype)
        if value.domain is Domain.TABLE:
            return memory.empty(self.inputs[self.step.program.operands.index(value.args[2])].shape, buffer.dtype)
        output = memory.empty((self.structure.count(value.domain), *buffer.item), buffer.dtype)
        has_gaps = value.domain is Domain.EDGE and self.layout.num_edges < self.structure.num_edges
        return output.zero_() if has_gaps else output

    def _call(
        self, schedule: Schedule, layout: Layout, addresses: list[int], strides: list[int], extents: tuple[int, ...]
    ) -> Kernel:
        step, c = self.step, ffi()
        if schedule.specialised:
            contiguous = extents == step.extents and all(
                stride == buffer.size or buffer.value.domain is Domain.PARAM
                for stride, buffer in zip(strides, step.inputs, strict=False)
            )
            kernel = kernel_of(step, schedule.tile, extents, schedule.prefetch > 0, contiguous)
        else:
            kernel = kernel_of(step, schedule.tile, None, True)
        work = (layout.num_edges + layout.num_rows) * (8 + (extents[-1] if extents else 0))
        threads = self.threads if work > _PARALLEL_WORK else 1
        stream = schedule.stream and bool(step.streamed) and extents[-1] * step.real.itemsize % _CACHE_LINE == 0
        numbers = c.new("int64_t[]", [*strides, *extents])
        pointers = c.new("uintptr_t[]", addresses)
        options = (threads, schedule.block, schedule.prefetch, stream)
        call = c.new(
            "fg_call *", (layout.struct, c.cast("void **", pointers), numbers, numbers + len(strides), *options)
        )
        if kernel.function(call):
            raise MemoryError("not enough memory for a kernel's scratch space")
        return kernel


def _readable(tensor: torch.Tensor, buffer: Buffer) -> torch.Tensor:
    """The tensor with each item contiguous, in the type that the kernel reads. Items may lie any distance apart."""
    if tensor.dtype is not buffer.dtype:
        return tensor.to(buffer.dtype, memory_format=torch.contiguous_format)
    if tensor.is_neg() or tensor._is_zerotensor():  # lazy forms, whose memory does not hold their values
        return tensor.clone(memory_format=torch.contiguous_format)
    if tensor.is_contiguous():
        return tensor
    has_items = buffer.value.domain is not Domain.PARAM
    if has_items and tensor[0].is_contiguous():
        return tensor
    # The gradient of a sum repeats one value: one item is enough.
    return tensor[:1].contiguous().expand_as(tensor) if has_items and tensor.stride(0) == 0 else memory.dense(tensor)


def _check_index(index: torch.Tensor, rows: int) -> None:
    for value in map(int, index.aminmax() if len(index) else ()):
        if not 0 <= value < rows:
            raise IndexError(f"an edge looks up row {value} of a table that has {rows} rows")


def _aligned_rows(like: torch.Tensor, size: int) -> torch.Tensor:
    per_line = _CACHE_LINE // like.element_size()
    return memory.empty((len(like), -(-size // per_line) * per_line), like.dtype)


def _copy_rows(address: int, stride: int, into: torch.Tensor, count: int) -> None:
    source, destination = ffi().cast("char *", address), ffi().cast("char *", into.data_ptr())
    size, threads = into.element_size(), usable_threads(torch.get_num_threads())
    runtime().fg_copy_rows(source, stride * size, destination, into.stride(0) * size, len(into), count * size, threads)
