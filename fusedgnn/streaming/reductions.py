"""Values that reduce over each target's edges. They take the edges a few at a time, and merge the partial results."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedgnn.backends import explain
from fusedgnn.backends.protocol import Backend, Job
from fusedgnn.graph.structure import Structure
from fusedgnn.program.expr import NEUTRAL, Axis, Domain, Expr, degree
from fusedgnn.program.tiling import Sweep
from fusedgnn.streaming.tiles import EDGE_BYTES, Edges, Tiles
from fusedgnn.streaming.values import Given, RowWise, Value

Read = Callable[[Value, int, int], Tensor]

_SHARES = 4  # of a block's targets, of which a partial result covers at most one
_UNFUSED_COPIES = 8  # of a message, where plain torch stands in for a kernel
_MERGES = {"max": torch.maximum, "min": torch.minimum, "prod": torch.mul}


class NotLoops(Value):
    """For each edge, whether its ends differ."""


class Looped(Value):
    """Edge data for a graph with new loops: its inputs have a row per given edge, and a row per node."""


def _of_edges(value: Value, edges: Edges, diagonal: bool) -> Tensor:
    """Some rows of a value that has one per edge. In a `diagonal` tile, both ends are numbered alike."""
    if isinstance(value, Given):
        return value.tensor.index_select(0, torch.from_numpy(edges.ids))
    if isinstance(value, RowWise):
        return value.compute([_of_edges(used, edges, diagonal) for used in value.inputs])
    return torch.from_numpy((edges.source != edges.target) | (not diagonal))


def _edge_bytes(value: Value) -> int:
    return value.row_bytes + sum(map(_edge_bytes, value.inputs))


class Reduction(Value):
    index: Tensor
    edge_bytes: int  # of memory for an edge that is being worked on
    block_row_bytes: int  # and for each row of a block

    def block(self, first: int, size: int, nodes: int, tiles: Tiles, at_once: int, read: Read) -> Tensor:
        """The rows of the block that starts at node `first`."""
        raise NotImplementedError


class LastLoop(Reduction):
    """The edge data of each node's last self-loop, or `fill`."""

    def __init__(self, index: Tensor, data: Value, fill: float) -> None:
        super().__init__(data.zeros(0))
        self.index, self._data, self._fill = index, data, fill
        self.edge_bytes, self.block_row_bytes = EDGE_BYTES + _edge_bytes(data), self.row_bytes

    def block(self, first: int, size: int, nodes: int, tiles: Tiles, at_once: int, read: Read) -> Tensor:
        out = self.zeros(min(size, nodes - first)).fill_(self._fill)
        for edges in tiles.edges(first, first, at_once):
            loops = np.flatnonzero(edges.source == edges.target)[::-1]
            last = edges.take(loops[np.unique(edges.target[loops], return_index=True)[1]])
            out[torch.from_numpy(last.target)] = _of_edges(self._data, last, True)
        return out


class Swept(Reduction):
    """The results of a sweep, flattened and side by side. `items` has their shapes.

    Args:
        operands: A tensor for each parameter of the sweep's program, and a value for each other operand.
    """

    def __init__(
        self,
        sweep: Sweep,
        operands: Sequence[Any],
        structure: Structure,
        extents: Mapping[Axis, int],
        dtype: torch.dtype,
        backend: Backend,
    ) -> None:
        results = [*sweep.part.outputs, *[degree()] * sweep.counts]
        self.items = {result: tuple(extents[axis] for axis in result.axes) for result in results}
        self.index, self._loops = torch.as_tensor(structure.stored), structure.loops
        self._sweep, self._operands, self._extents, self._backend = sweep, operands, extents, backend
        self._sources, self._targets, self._edges = (
            [value for value, known in zip(operands, sweep.part.inputs, strict=True) if known.domain is domain]
            for domain in (Domain.SOURCE, Domain.TARGET, Domain.EDGE)
        )
        if self._loops:
            self._targets += [value.inputs[1] for value in self._edges]
        width = sum(map(math.prod, self.items.values()))
        super().__init__(torch.empty((0, width), dtype=dtype), [*self._sources, *self._targets])

        # The inputs, the running result, a partial one, and the copies that merging makes; or, at the end, two results.
        sources, targets = (sum(value.row_bytes for value in side) for side in (self._sources, self._targets))
        working = sources + targets + (targets + 2 * self.row_bytes) // _SHARES
        self.block_row_bytes = self.row_bytes + max(working, self.row_bytes) + 48
        self.edge_bytes = EDGE_BYTES + sum(_edge_bytes(each.inputs[0] if self._loops else each) for each in self._edges)
        with explain() as log:
            self._run([each.zeros(1) if isinstance(each, Value) else each for each in operands], np.zeros((2, 1)), 1, 1)
        if not all(entry.fused for entry in log):
            self.edge_bytes += _UNFUSED_COPIES * max(value.row_bytes for value in (self, *self.inputs))

    def block(self, first: int, size: int, nodes: int, tiles: Tiles, at_once: int, read: Read) -> Tensor:
        rows = min(size, nodes - first)
        totals = {
            result: torch.full((rows, *item), NEUTRAL[result.attr or "sum"], dtype=self.dtype)
            for result, item in self.items.items()
        }
        targets = {value: read(value, first, first + rows) for value in self._targets}
        for start in range(0, nodes, size):
            stop, sources = min(start + size, nodes), dict[Value, Tensor]()
            for edges in self._pieces(tiles, first, start, size, rows, at_once):
                sources = sources or {value: read(value, start, stop) for value in self._sources}
                counts = np.bincount(edges.target, minlength=rows)
                # Only the targets that these edges reach, so that the work follows the edges and not the tiles.
                reached = torch.from_numpy(np.flatnonzero(counts > 0))
                operands = list(self._gathered(edges, start == first, sources, targets, reached))
                ends = edges.source, (np.cumsum(counts > 0) - 1)[edges.target]
                parts = self._run(operands, ends, stop - start, len(reached))
                if self._sweep.counts:
                    totals[degree()] += torch.from_numpy(counts)
                self._merge(totals, reached, dict(zip(self._sweep.part.outputs, parts, strict=True)))
                del operands, parts
        del sources, targets
        columns = [total.view(rows, math.prod(total.shape[1:])) for total in totals.values()]
        return columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)

    def _pieces(self, tiles: Tiles, first: int, start: int, size: int, rows: int, at_once: int) -> Iterator[Edges]:
        share, renews_loops = -(-size // _SHARES), self._loops and start == first
        for edges in tiles.edges(first, start, at_once):
            if renews_loops:
                edges = edges.take(np.flatnonzero(edges.source != edges.target))
            if len(edges.ids) > share:
                share_of = edges.target // share
                yield from (edges.take(np.flatnonzero(share_of == i)) for i in np.flatnonzero(np.bincount(share_of)))
            elif len(edges.ids):
                yield edges
        for node in range(0, rows * renews_loops, step := min(at_once, share)):
            nodes = np.arange(node, min(node + step, rows))
            yield Edges(nodes, nodes, np.full_like(nodes, -1))

    def _gathered(
        self, edges: Edges, diagonal: bool, sources: dict[Value, Tensor], targets: dict[Value, Tensor], reached: Tensor
    ) -> Iterator[Tensor]:
        for value, known in zip(self._operands, self._sweep.part.inputs, strict=True):
            if known.domain is Domain.TARGET:
                yield targets[value].index_select(0, reached)
            elif known.domain is not Domain.EDGE:
                yield sources[value] if known.domain is Domain.SOURCE else value
            elif edges.ids[0] < 0:  # new loops, one for each target
                yield targets[value.inputs[1]].index_select(0, reached)
            else:
                yield _of_edges(value.inputs[0] if self._loops else value, edges, diagonal)

    def _run(self, operands: list[Tensor], ends: Any, sources: int, targets: int) -> list[Tensor]:
        program = self._sweep.part.program
        if not program.outputs:
            return []
        structure = Structure(np.stack(ends, dtype=np.int32, casting="unsafe"), sources, targets)
        extents = tuple(self._extents[axis] for axis in program.axes)
        return self._backend.run(Job(program, structure, extents, (self.dtype,) * len(program.outputs)), operands)

    def _merge(self, totals: dict[Expr, Tensor], rows: Tensor, parts: dict[Expr, Tensor]) -> None:
        peaks, gains = self._sweep.peaks, dict[Expr, list[Tensor]]()
        for result, part in parts.items():  # a maximum comes before the sums that are relative to it
            if result.attr == "sum" and result not in peaks:
                totals[result].index_add_(0, rows, part)
                continue
            old = totals[result].index_select(0, rows)
            if result in peaks:
                shape = [self._extents[axis] if axis in peaks[result].axes else 1 for axis in result.axes]
                of_old, of_part = (gain.view(len(rows), *shape) for gain in gains[peaks[result]])
                new = old.mul_(of_old).addcmul_(part, of_part)
            else:
                new = _MERGES[result.attr](old, part, out=None if result in peaks.values() else old)
            if result in peaks.values():
                gains[result] = [(peak - new).exp_().masked_fill_(peak == -math.inf, 0) for peak in (old, part)]
            totals[result].index_copy_(0, rows, new)
