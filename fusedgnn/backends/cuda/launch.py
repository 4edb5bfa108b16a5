"""Hand one stage's tensors to its kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusedgnn.backends.buffers import Buffer, check_index, readable, snapshots
from fusedgnn.backends.cuda import library, runtime
from fusedgnn.backends.cuda.schedule import Schedule, default_schedule, interpreter_schedule
from fusedgnn.backends.cuda.stages import TypedStage, source_of
from fusedgnn.backends.winners import GraphKind, Winners, key_of
from fusedgnn.codegen.triton import Tile
from fusedgnn.graph.device import Work, device_rows, device_work, table_edges
from fusedgnn.graph.structure import Structure
from fusedgnn.program.expr import SIDES, Domain

_MOST_BLOCKS = 4096  # that each write a partial total; enough to fill any GPU
_TOTALS_BYTES = 64 << 20
_TABLE_PIECES = 1024


@cache
def winners_on(device: torch.device) -> Winners[Schedule]:
    name = runtime.device_name(device)
    return Winners(lambda: f"cuda {name}", Schedule)


class Launch:
    def __init__(
        self, step: TypedStage, structure: Structure, inputs: Sequence[Any], table: Sequence[Tensor] = ()
    ) -> None:
        """`inputs` has None for a degree. `table` is the index and the table of a stage that sums by table row."""
        self.step, self.structure, self.table = step, structure, table
        self.device = structure.device
        self.inputs = [
            device_rows(structure, buffer.value.domain).degrees if buffer.value.op == "degree" else readable(t, buffer)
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
        return Launch(self.step, self.structure, snapshots(self.inputs, self.step.inputs), table)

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
        outputs, _ = self.run(schedule)
        runtime.wait_for(self.device)
        return outputs

    def run(self, schedule: Schedule) -> tuple[list[Tensor], str]:
        """The outputs, and the tier of the kernel."""
        step = self.step
        if schedule.library and step.plain_sum:
            dense, weight = (None if i is None else self.inputs[i] for i in step.plain_sum)
            assert dense is not None
            if (product := library.product(self.structure, step.stage.side, dense, weight)) is not None:
                return [product], "library"
        edges, work, hubs = self._edges(schedule.segment)
        counts = self.rows if work is None else len(work.rows), len(hubs.rows) if hubs and step.stage.row_outputs else 0
        blocks = [-(-count // schedule.rows) for count in counts]
        if step.totals:
            most = min(_TOTALS_BYTES // sum(step.outputs[i].bytes for i in step.totals) + 1, _MOST_BLOCKS)
            blocks = [min(count, most) for count in blocks]
        outputs = [self._output(buffer, sum(blocks)) for buffer in step.outputs]
        partials = [self._empty(work.segments if work else 0, buffer) for buffer in step.partials]
        operands: list[Any] = [
            len(t) for t, b in zip(self.inputs, step.inputs, strict=True) if b.value.domain == "table"
        ]
        for tensor, buffer in zip(self.inputs, step.inputs, strict=True):
            # A stride is compiled in, so one that nothing reads must not vary.
            operands += [tensor, 0 if buffer.value.domain is Domain.PARAM or len(tensor) < 2 else tensor.stride(0)]
        for finishing, items in enumerate((work, hubs)):
            if blocks[finishing]:
                written = [out[blocks[0] :] if finishing and i in step.totals else out for i, out in enumerate(outputs)]
                *lists, segments = items or (None, None, None, 0)
                arguments = (*lists, *edges, counts[finishing], segments, *operands, *written, *partials)
                kernel = runtime.kernel_of(source_of(step, Tile(schedule.rows, schedule.edges), bool(finishing)))
                runtime.launch(kernel, (blocks[finishing], step.tiling.panels), arguments, self.device, schedule.warps)
        return [out.sum(0) if i in step.totals else out for i, out in enumerate(outputs)], "jit"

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

    def _empty(self, count: int, buffer: Buffer) -> Tensor:
        return torch.empty((count, *buffer.item), dtype=buffer.dtype, device=self.device)

    def _output(self, buffer: Buffer, blocks: int) -> Tensor:
        value, structure = buffer.value, self.structure
        if value.op == "total":
            return self._empty(blocks, buffer).zero_()
        if value.domain is Domain.PARAM:
            return torch.empty(buffer.item, dtype=buffer.dtype, device=self.device)
        if value.domain is not Domain.EDGE:
            return self._empty(self.rows, buffer)
        swept = len(device_rows(structure, self.step.stage.side).neighbours)
        if value.op == "kept" or swept == structure.num_edges:
            return self._empty(swept, buffer)
        return self._empty(structure.num_edges, buffer).zero_()
