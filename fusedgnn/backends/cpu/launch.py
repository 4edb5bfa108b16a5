"""One pass with its tensors: what chooses a schedule, and what the tuner and the profiler see."""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

from fusedgnn.backends import memory
from fusedgnn.backends.buffers import Buffer, check_index, readable, snapshots
from fusedgnn.backends.cpu.extents import compiled_extents
from fusedgnn.backends.cpu.passes import TypedPass, carried_kernel, kernel_of
from fusedgnn.backends.cpu.schedule import Schedule, default_schedule
from fusedgnn.backends.winners import GraphKind, Winners, key_of
from fusedgnn.graph.layout import Layout
from fusedgnn.graph.order import ordered_layout
from fusedgnn.graph.structure import Structure
from fusedgnn.native import Kernel, ffi, find_compiler, machine, runtime, usable_threads
from fusedgnn.program.expr import Domain

_CACHE_LINE = 64

WINNERS = Winners(lambda: repr(machine()), Schedule)


@lru_cache(maxsize=4096)
def _key(step: TypedPass, kind: GraphKind, threads: int) -> str:
    setting = f"{step.target.name} threads={threads}"
    return key_of(step.program, step.side, (*step.inputs, *step.outputs), step.extents, setting, kind)


@cache
def _single_row() -> Layout:
    """For passes that compute with parameters alone."""
    return Structure(np.empty((2, 0), np.int32), 1, 1).layout("target")


def layout_of(structure: Structure, side: Domain, edge_ids: bool) -> Layout:
    return _single_row() if side is Domain.PARAM else structure.layout(side, edge_ids)


def new_output(step: TypedPass, buffer: Buffer, structure: Structure, slots: Any) -> torch.Tensor:
    value = buffer.value
    if value.domain is Domain.PARAM:
        return memory.empty(buffer.item, buffer.dtype)
    if value.domain is Domain.TABLE:
        return memory.empty(slots[step.reads[step.program.operands.index(value.args[2])]].shape, buffer.dtype)
    output = memory.empty((structure.count(value.domain), *buffer.item), buffer.dtype)
    has_gaps = value.domain is Domain.EDGE and structure.layout(step.side, True).num_edges < structure.num_edges
    return output.zero_() if has_gaps else output


class Launch:
    winners = WINNERS

    def __init__(self, step: TypedPass, structure: Structure, inputs: list[Any]) -> None:
        self.step = step
        self.structure = structure
        self.inputs = list(map(readable, inputs, step.inputs))
        self.layout = layout_of(structure, step.side, step.needs_edge_ids)
        self.kind = GraphKind.of(self.layout.num_rows, structure.count(step.far_side), self.layout.num_edges)
        self.threads = usable_threads(torch.get_num_threads())
        for table, index in step.lookups:
            check_index(self.inputs[index], len(self.inputs[table]))

    def key(self) -> str:
        return _key(self.step, self.kind, self.threads)

    def snapshot(self) -> "Launch":
        return Launch(self.step, self.structure, snapshots(self.inputs, self.step.inputs))

    def default_schedule(self) -> Schedule:
        return default_schedule(self.step, self.kind)

    def schedule(self) -> Schedule:
        """The stored winner, else the cost model's choice."""
        winner = WINNERS.stored and WINNERS.stored.get(self.key())
        return winner if winner and (not winner.needs_compiler or find_compiler()) else self.default_schedule()

    def changes(self, reorder: bool) -> Iterator[dict[str, Any]]:
        step, structure = self.step, self.structure
        gathered = structure.count(step.far_side) * sum(step.inputs[i].bytes for i in step.gathered)
        if reorder and step.may_reorder and structure.num_sources == structure.num_targets and gathered > machine().l2:
            yield {"ordered": True}
        if step.gathered:
            width = step.extents[-1]
            panels = [n for n in (16, 32, 64, 128) if n < width] if step.splits_into_panels else []
            yield from ({"panel": panel} for panel in (0, width, *panels))
        yield from ({"prefetch": edges} for edges in (0, 8, 16, 32, 64))
        if step.streamed:
            yield from ({"stream": flag} for flag in (False, True))
        if find_compiler() and step.extents:
            yield from ({"specialised": True, "tile": tile} for tile in (8, 4, 16))
        yield from ({"block": edges} for edges in (32, 64, 128, 256, 1024))

    def agrees(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())

    def trial(self, schedule: Schedule) -> list[torch.Tensor]:
        if schedule.ordered:
            ordered_layout(self.structure, self.step.side, self.step.needs_edge_ids, now=True)
        return self.run(schedule)[0]

    def run(self, schedule: Schedule) -> tuple[list[torch.Tensor], Kernel]:
        step, layout = self.step, self.layout
        if schedule.ordered and step.may_reorder:
            layout = ordered_layout(self.structure, step.side, step.needs_edge_ids)
        slots = dict(zip(step.reads, self.inputs, strict=True))
        outputs = [new_output(step, buffer, self.structure, slots) for buffer in step.outputs]
        addresses, strides = list(map(memory.address, (*self.inputs, *outputs))), self.strides(outputs)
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

    def strides(self, outputs: Sequence[torch.Tensor]) -> list[int]:
        written = zip(outputs, self.step.outputs, strict=True)
        sizes = [out.numel() if buffer.value.op in ("total", "scatter") else buffer.size for out, buffer in written]
        read = zip(self.inputs, self.step.inputs, strict=True)
        return [buffer.size if tensor.is_contiguous() else tensor.stride(0) for tensor, buffer in read] + sizes

    def bound(
        self, schedule: Schedule, slots: Sequence[int], strides: list[int], extents: tuple[int, ...]
    ) -> tuple[tuple[Any, ...], Kernel]:
        """The fields of an `fg_pass`, which own the arrays that it points to; and its kernel."""
        step, c = self.step, ffi()
        contiguous = extents == step.extents and all(
            stride == buffer.size for stride, buffer in zip(strides, step.inputs, strict=False)
        )
        if extents == step.extents and (carried := carried_kernel(step, schedule.prefetch > 0, contiguous)):
            kernel = carried
        elif schedule.specialised:
            known = compiled_extents(step) if extents == step.extents else extents
            kernel = kernel_of(step, schedule.tile, known, schedule.prefetch > 0 or None in known, contiguous)
        else:
            kernel = kernel_of(step, schedule.tile, None, True)
        stream = schedule.stream and bool(step.streamed) and extents[-1] * step.real.itemsize % _CACHE_LINE == 0
        arrays = c.new("int64_t[]", strides), c.new("int64_t[]", extents)
        call = (c.NULL, c.NULL, *arrays, self.threads, schedule.block, schedule.prefetch, stream)
        return (kernel.function, c.new("int32_t[]", slots), len(slots), step.edge_work, call), kernel

    def _call(
        self, schedule: Schedule, layout: Layout, addresses: list[int], strides: list[int], extents: tuple[int, ...]
    ) -> Kernel:
        fields, kernel = self.bound(schedule, list(range(len(addresses))), strides, extents)
        if runtime().fg_run_passes([fields], 1, [layout.struct], addresses):
            raise MemoryError("not enough memory for a kernel's scratch space")
        return kernel


def _aligned_rows(like: torch.Tensor, size: int) -> torch.Tensor:
    per_line = _CACHE_LINE // like.element_size()
    return memory.empty((len(like), -(-size // per_line) * per_line), like.dtype)


def _copy_rows(address: int, stride: int, into: torch.Tensor, count: int) -> None:
    source, destination = ffi().cast("char *", address), ffi().cast("char *", into.data_ptr())
    size, threads = into.element_size(), usable_threads(torch.get_num_threads())
    runtime().fg_copy_rows(source, stride * size, destination, into.stride(0) * size, len(into), count * size, threads)
