"""Hand one stage's tensors to its kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedgnn.backends.buffers import Buffer, check_index, readable, snapshots
from fusedgnn.backends.cuda import library, runtime
from fusedgnn.backends.cuda.plan import Plan
from fusedgnn.backends.cuda.schedule import Schedule, default_schedule, fitted, interpreter_schedule
from fusedgnn.backends.cuda.stages import TypedStage, source_of
from fusedgnn.backends.winners import GraphKind, Winners, key_of
from fusedgnn.codegen.triton import Tile
from fusedgnn.graph import streams
from fusedgnn.graph.device import Work, table_edges
from fusedgnn.program.expr import SIDES, Domain

_MOST_BLOCKS = 4096  # that each write a partial total; enough to fill any GPU
_TOTALS_BYTES = 64 << 20
_TABLE_PIECES = 1024

_fitted: dict[tuple[TypedStage, Schedule, str], Schedule] = {}


class _Call(NamedTuple):
    kernel: Any
    grid: tuple[int, int]
    arguments: tuple[Any, ...]


@cache
def winners_on(device: torch.device) -> Winners[Schedule]:
    name = runtime.device_name(device)
    return Winners(lambda: f"cuda {name}", Schedule)


class Launch:
    def __init__(self, step: TypedStage, plan: Plan, inputs: Sequence[Any], table: Sequence[Tensor] = ()) -> None:
        """`inputs` has None for a degree. `table` is the index and the table of a stage that sums by table row."""
        structure = plan.structure
        self.step, self.plan, self.structure, self.table = step, plan, structure, table
        self.device = structure.device
        self.inputs = [
            plan.degrees(buffer.value.domain) if buffer.value.op == "degree" else readable(t, buffer)
            for t, buffer in zip(inputs, step.inputs, strict=True)
        ]
        for position, index in step.lookups:
            check_index(self.inputs[index], len(self.inputs[position]))
        side = step.stage.side
        if table:
            check_index(table[0], len(table[1]))
        self.rows = len(table[1]) if table else 1 if side is Domain.PARAM else structure.count(side)
        far = structure.count(Domain.SOURCE if side is Domain.TARGET else Domain.TARGET)
        self.kind = GraphKind.of(self.rows, far, structure.num_edges)
        self.winners = winners_on(self.device)

    def key(self) -> str:
        step = self.step
        return key_of(
            step.stage.program, step.stage.side, (*step.inputs, *step.outputs), step.extents, "triton", self.kind
        )

    def snapshot(self) -> Launch:
        table = [self.table[0].clone(), self.table[1].detach()] if self.table else ()
        return Launch(self.step, Plan(self.structure, settled=True), snapshots(self.inputs, self.step.inputs), table)

    def default_schedule(self) -> Schedule:
        return (interpreter_schedule if runtime.interpreting() else default_schedule)(self.step, self.kind)

    def schedule(self) -> Schedule:
        found = (self.winners.stored and self.winners.stored.get(self.key())) or self.default_schedule()
        # Learning whether cuSPARSE can take a graph waits for the device.
        waits = found.library and (not self.plan.is_settled or streams.is_capturing(self.device))
        return replace(found, library=False) if waits else found

    def changes(self, reorder: bool) -> Iterator[dict[str, Any]]:
        rows = default_schedule(self.step, self.kind).rows
        if self.step.plain_sum:
            yield from ({"library": flag} for flag in (False, True))
        yield from ({"library": False, "warps": n, "rows": rows * n} for n in (1, 2, 4))
        if self.step.stage.sweeps:
            yield from ({"library": False, "edges": edges} for edges in (1, 2, 4, 8, 16))
            yield from ({"library": False, "segment": edges} for edges in (64, 128, 256, 1024))
        yield from ({"library": False, "warps": 1, "rows": rows * n} for n in (2, 4))

    def agrees(self, first: Tensor, second: Tensor) -> bool:
        """To the rounding of sums in another order. Where terms cancel, that goes by their size, not the sum's."""
        tensors = [t for t in (second, *self.inputs) if t.is_floating_point() and t.numel()]
        scale = max((float(tensor.nan_to_num(0, 0, 0).abs().max()) for tensor in tensors), default=0)
        return torch.allclose(first, second, 0, scale * torch.finfo(second.dtype).eps ** 0.5, equal_nan=True)

    def trial(self, schedule: Schedule) -> list[Tensor]:
        outputs, _ = self.run(schedule)
        runtime.wait_for(self.device)
        return outputs

    def run(self, schedule: Schedule) -> tuple[list[Tensor], str]:
        """The outputs, and the tier of the kernel. Raises `Unavailable`."""
        step = self.step
        if schedule.library and step.plain_sum:
            dense, weight = (None if i is None else self.inputs[i] for i in step.plain_sum)
            assert dense is not None
            if (product := library.product(self.structure, step.stage.side, dense, weight)) is not None:
                return [product], "library"
        key = step, schedule, runtime.target_name(self.device)
        if key not in _fitted:
            _fitted[key] = schedule if runtime.interpreting() else fitted(schedule, self._resources)
        schedule = _fitted[key]
        outputs, calls = self._calls(schedule)
        for call in calls:
            runtime.launch(*call, self.device, schedule.warps)
        return [out.sum(0) if i in step.totals else out for i, out in enumerate(outputs)], "jit"

    def _resources(self, schedule: Schedule) -> list[runtime.Resources]:
        calls = self._calls(schedule)[1]
        return [runtime.resources(call.kernel, call.arguments, self.device, schedule.warps) for call in calls]

    def _calls(self, schedule: Schedule) -> tuple[list[Tensor], list[_Call]]:
        """New outputs, and the kernels that fill them."""
        step, calls = self.step, []
        edges, work, hubs = self._edges(schedule.segment)
        counts = self.rows if work is None else work.size, hubs.size if hubs and step.stage.row_outputs else 0
        blocks = [-(-count // schedule.rows) for count in counts]
        if step.totals:
            most = min(_TOTALS_BYTES // sum(step.outputs[i].bytes for i in step.totals) + 1, _MOST_BLOCKS)
            blocks = [min(count, most) for count in blocks]
        outputs = [self._output(buffer, sum(blocks)) for buffer in step.outputs]
        partials = None
        if work and step.partial_size:
            partials = torch.empty((work.segments, step.partial_size), dtype=step.real, device=self.device)
        operands: list[Any] = [
            len(t) for t, b in zip(self.inputs, step.inputs, strict=True) if b.value.domain == "table"
        ]
        for tensor, buffer in zip(self.inputs, step.inputs, strict=True):
            # A stride is compiled in, so one that nothing reads must not vary.
            operands += [tensor, 0 if buffer.value.domain is Domain.PARAM or len(tensor) < 2 else tensor.stride(0)]
        for finishing, items in enumerate((work, hubs)):
            if blocks[finishing]:
                *lists, _, segments = items or (None, None, None, 0, 0)
                first_total = blocks[0] * finishing
                arguments = (*lists, *edges, counts[finishing], segments, first_total, *operands, *outputs, partials)
                kernel = runtime.kernel_of(source_of(step, Tile(schedule.rows, schedule.edges), bool(finishing)))
                calls.append(_Call(kernel, (blocks[finishing], step.tiling.panels), arguments))
        return outputs, calls

    def _edges(self, segment: int) -> tuple[tuple[Tensor | None, ...], Work | None, Work | None]:
        """The sources, targets and ids in the order of the sweep, the list of items, and the list of hubs."""
        stage, structure = self.step.stage, self.structure
        if not stage.sweeps:
            return (None, None, None), None, None
        if stage.side in SIDES:
            sweep = self.plan.sweep(stage.side, segment)
            return (sweep.neighbours, sweep.neighbours, sweep.edge_ids), sweep.work, sweep.hubs
        grouped = table_edges(structure, self.table[0], self.rows, max(segment, structure.num_edges // _TABLE_PIECES))
        return grouped[:3], grouped.pieces, grouped.rows

    def _output(self, buffer: Buffer, blocks: int) -> Tensor:
        value, structure = buffer.value, self.structure
        count, is_written = [self.rows], True
        if value.op == "total":
            count, is_written = [blocks], value in self.step.stage.row_outputs or not self.step.stage.row_outputs
        elif value.domain is Domain.PARAM:
            count = []
        elif value.op == "kept":
            count = [structure.stored.shape[1] + structure.num_loops]
        elif value.domain is Domain.EDGE:
            count, is_written = [structure.num_edges], structure.stored.shape[1] == structure.num_edges
        new = torch.empty if is_written else torch.zeros
        return new((*count, *buffer.item), dtype=buffer.dtype, device=self.device)
