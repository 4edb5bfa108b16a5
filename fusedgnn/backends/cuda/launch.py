"""The row schedule: bind one stage's kernels to a graph."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fusedgnn.backends.buffers import Buffer, snapshots
from fusedgnn.backends.cuda import library, runtime
from fusedgnn.backends.cuda.calls import Call, Values, constant, new, perform, resources, stride
from fusedgnn.backends.cuda.schedule import Schedule, default_schedule, fitted, interpreter_schedule, lighter
from fusedgnn.backends.cuda.stages import TypedStage, source_of
from fusedgnn.backends.winners import GraphKind, Winners, key_of
from fusedgnn.codegen.triton import Tile
from fusedgnn.graph.device import Work, device_rows, device_work, table_edges
from fusedgnn.graph.structure import Structure
from fusedgnn.program.expr import SIDES, Domain

_MOST_BLOCKS = 4096  # that each write a partial total; enough to fill any GPU
_TOTALS_BYTES = 64 << 20
_TABLE_PIECES = 1024

_fitted: dict[tuple[TypedStage, Schedule, str], Schedule] = {}


@cache
def winners_on(device: torch.device) -> Winners[Schedule]:
    name = runtime.device_name(device)
    return Winners(lambda: f"cuda {name}", Schedule)


class Launch:
    def __init__(self, step: TypedStage, structure: Structure, values: Values) -> None:
        """`values` has the tensors that the stage reads. Their ids have been checked."""
        side = step.stage.side
        self.step, self.structure, self.device = step, structure, structure.device
        self.table = table = [values[slot] for slot in step.table]  # the index and the table, if it sums by table row
        self.reads = [b.value.domain if slot is None else slot for slot, b in zip(step.reads, step.inputs, strict=True)]
        self.inputs = [device_rows(structure, s).degrees if isinstance(s, Domain) else values[s] for s in self.reads]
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
        values: Values = dict(zip(self.reads, snapshots(self.inputs, self.step.inputs), strict=True))
        values |= {slot: tensor.detach().clone() for slot, tensor in zip(self.step.table, self.table, strict=True)}
        return Launch(self.step, self.structure, values)

    def default_schedule(self) -> Schedule:
        return (interpreter_schedule if runtime.interpreting() else default_schedule)(self.step, self.kind)

    def schedule(self) -> Schedule:
        return (self.winners.stored and self.winners.stored.get(self.key())) or self.default_schedule()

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
        values: Values = dict(zip(self.reads, self.inputs, strict=True))
        with runtime.selected(self.device):
            perform(self.calls(schedule), values)
        runtime.wait_for(self.device)
        return [values[slot] for slot in self.step.writes]

    def calls(self, schedule: Schedule) -> list[Call]:
        """Raises `Unavailable`."""
        step, side = self.step, self.step.stage.side
        if schedule.library and step.plain_sum and (product := library.product(self.structure, side)):
            return [Call(product, tuple(self.reads[i] for i in step.plain_sum if i is not None), step.writes[0])]
        key = step, schedule, runtime.target_name(self.device)
        if key not in _fitted:
            _fitted[key] = schedule if runtime.interpreting() else fitted(lighter(schedule), self._resources)
        return self._calls(_fitted[key])

    def _resources(self, schedule: Schedule) -> list[runtime.Resources]:
        return resources(self._calls(schedule), dict(zip(self.reads, self.inputs, strict=True)))

    def _calls(self, schedule: Schedule) -> list[Call]:
        step, inputs = self.step, list(zip(self.inputs, self.step.inputs, strict=True))
        calls = [constant(slot, t) for slot, t in zip(self.reads, self.inputs, strict=True) if isinstance(slot, Domain)]
        edges, work, hubs = self._edges(schedule.segment)
        counts = self.rows if work is None else work.size, hubs.size if hubs and step.stage.row_outputs else 0
        blocks = [-(-count // schedule.rows) for count in counts]
        if step.totals:
            most = min(_TOTALS_BYTES // sum(step.outputs[i].bytes for i in step.totals) + 1, _MOST_BLOCKS)
            blocks = [min(count, most) for count in blocks]
        calls += [self._output(slot, b, sum(blocks)) for slot, b in zip(step.writes, step.outputs, strict=True)]
        if work and step.partial_size:
            calls.append(new("partials", (work.segments, step.partial_size), step.real, self.device))
        else:
            calls.append(constant("partials", None))
        tables = [len(tensor) for tensor, buffer in inputs if buffer.value.domain is Domain.TABLE]
        strides = [stride(tensor, buffer.value) for tensor, buffer in inputs]
        for finishing, items in enumerate((work, hubs)):
            if blocks[finishing]:
                *lists, _, segments = items or (None, None, None, 0, 0)
                given = (*lists, *edges, counts[finishing], segments, blocks[0] * finishing, *tables)
                kernel = runtime.kernel_of(source_of(step, Tile(schedule.rows, schedule.edges), bool(finishing)))
                grid = blocks[finishing], step.tiling.panels
                bound = runtime.Bound(kernel, grid, schedule.warps, self.device, given, strides)
                calls.append(Call(bound, (*self.reads, *step.writes, "partials"), None))
        calls += [Call(partial(torch.sum, dim=0), (step.writes[i],), step.writes[i]) for i in step.totals]
        return [*calls, constant("partials", None)]

    def _edges(self, segment: int) -> tuple[tuple[Tensor | None, ...], Work | None, Work | None]:
        """The sources, targets and ids in the order of the sweep, the list of items, and the list of hubs."""
        stage, structure = self.step.stage, self.structure
        if not stage.sweeps:
            return (None, None, None), None, None
        if stage.side in SIDES:
            rows = device_rows(structure, stage.side)
            return (rows.neighbours, rows.neighbours, rows.edge_ids), *device_work(structure, stage.side, segment)
        grouped = table_edges(structure, self.table[0], self.rows, max(segment, structure.num_edges // _TABLE_PIECES))
        return grouped[:3], grouped.pieces, grouped.rows

    def _output(self, slot: Hashable, buffer: Buffer, blocks: int) -> Call:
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
        return new(slot, (*count, *buffer.item), buffer.dtype, self.device, None if is_written else 0)
