"""Values that reduce over each target's edges. They take the edges a few at a time, and merge the partial results."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedgnn.backends import explain
from fusedgnn.backends.protocol import Backend, Job
from fusedgnn.backends.reference import is_product_sum
from fusedgnn.graph.structure import Structure
from fusedgnn.program.expr import NEUTRAL, Axis, Domain, Expr, degree
from fusedgnn.program.tiling import Part, Sweep
from fusedgnn.streaming.recipes import Gathered, Recipe, RowWise, Supplied, made_from
from fusedgnn.streaming.stand_ins import refuse
from fusedgnn.streaming.tables import StoredRows
from fusedgnn.streaming.tiles import EDGE_BYTES, Edges, Tiles

Rows = dict[Recipe, Tensor]
Stored = Mapping[Recipe, StoredRows]

_SHARES = 4  # of a block's targets, of which a partial result covers at most one
_MERGES = {"max": torch.maximum, "min": torch.minimum, "prod": torch.mul}


class NotLoops(Recipe):
    """For each edge, whether its ends differ."""


class Looped(Recipe):
    """Edge data for a graph with new loops: its inputs have a row per given edge, and a row per node."""


def _of_edges(steps: list[Recipe], edges: Edges, diagonal: bool, *ends: Rows) -> Rows:
    """Some rows of tensors that have one per edge. In a `diagonal` tile, both ends are numbered alike."""
    rows = Rows()
    for step in steps:
        if isinstance(step, Supplied):
            rows[step] = step.tensor.index_select(0, torch.from_numpy(edges.ids))
        elif isinstance(step, Gathered):
            rows[step] = ends[step.end][step.of_nodes].index_select(0, torch.from_numpy(edges[step.end]))
        elif isinstance(step, RowWise):
            rows[step] = step.compute([rows[used] for used in step.inputs]).reshape(len(edges.ids), *step.item)
        else:
            rows[step] = torch.from_numpy((edges.source != edges.target) | (not diagonal))
    return rows


def _edge_bytes(steps: list[Recipe]) -> int:
    """Each call may make one temporary beside its result."""
    return EDGE_BYTES + sum(step.row_bytes * (1 + isinstance(step, RowWise)) + step.spare_bytes for step in steps)


def runs_fused(run: Callable[..., Any], *samples: Any) -> bool:
    with explain() as log:
        run(*samples)
    return all(entry.fused for entry in log)


def unfused_bytes(part: Part, extents: Mapping[Axis, int], dtype: torch.dtype) -> int:
    """For each row, if plain torch runs the program."""
    made = set(part.program.nodes) - {each.args[0] for each in part.program.nodes if is_product_sum(each)}
    return dtype.itemsize * sum(math.prod(extents[a] for a in x.axes) for x in made if x.domain is not Domain.PARAM)


class Reduction(Recipe):
    index: Tensor
    edge_bytes: int  # of memory for an edge that is being worked on
    block_row_bytes: int  # and for each row of a block

    def block(self, first: int, size: int, nodes: int, tiles: Tiles, at_once: int, stored: Stored) -> Tensor:
        """The rows of the block that starts at node `first`."""
        raise NotImplementedError


class LastLoop(Reduction):
    """The edge data of each node's last self-loop, or `fill`."""

    def __init__(self, index: Tensor, data: Recipe, fill: float) -> None:
        super().__init__(data.zeros(0))
        self.index, self._data, self._fill = index, made_from([data]), fill
        self.edge_bytes, self.block_row_bytes = _edge_bytes(self._data), self.row_bytes

    def block(self, first: int, size: int, nodes: int, tiles: Tiles, at_once: int, stored: Stored) -> Tensor:
        out = self.zeros(min(size, nodes - first)).fill_(self._fill)
        for edges in tiles.edges(first, first, at_once):
            loops = np.flatnonzero(edges.source == edges.target)[::-1]
            last = edges.take(loops[np.unique(edges.target[loops], return_index=True)[1]])
            out[torch.from_numpy(last.target)] = _of_edges(self._data, last, True)[self._data[-1]]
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
        self._targets += [value.inputs[1] for value in self._edges if self._loops]
        self._steps = made_from([value.inputs[0] if self._loops else value for value in self._edges])
        for step in (each for each in self._steps if isinstance(each, Gathered)):
            if step.index is not self.index:
                refuse("a message", "it takes what was computed on other edges")
            (self._sources, self._targets)[step.end].append(step.of_nodes)
        width = sum(map(math.prod, self.items.values()))
        super().__init__(torch.empty((0, width), dtype=dtype), [*self._sources, *self._targets])

        # The inputs, the running result, a partial one, and the copies that merging makes; or, at the end, two results.
        sources, targets = (sum(value.row_bytes for value in side) for side in (self._sources, self._targets))
        working = sources + targets + (targets + 2 * self.row_bytes) // _SHARES
        self.block_row_bytes = self.row_bytes + max(working, self.row_bytes) + 48
        samples = [each.zeros(1) if isinstance(each, Recipe) else each for each in operands]
        is_fused = runs_fused(self._run, samples, np.zeros((2, 1)), 1, 1)
        self.edge_bytes = _edge_bytes(self._steps) + (0 if is_fused else unfused_bytes(sweep.part, extents, dtype))

    def block(self, first: int, size: int, nodes: int, tiles: Tiles, at_once: int, stored: Stored) -> Tensor:
        rows = min(size, nodes - first)
        totals = {
            result: torch.full((rows, *item), NEUTRAL[result.attr or "sum"], dtype=self.dtype)
            for result, item in self.items.items()
        }
        targets = {value: stored[value].read(first, first + rows) for value in self._targets}
        for start in range(0, nodes, size):
            stop, sources = min(start + size, nodes), Rows()
            for edges in self._pieces(tiles, first, start, size, rows, at_once):
                sources = sources or {value: stored[value].read(start, stop) for value in self._sources}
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

    def _gathered(self, edges: Edges, diagonal: bool, sources: Rows, targets: Rows, reached: Tensor) -> Iterator[Any]:
        rows = _of_edges(self._steps, edges, diagonal, sources, targets) if edges.ids[0] >= 0 else {}
        for value, known in zip(self._operands, self._sweep.part.inputs, strict=True):
            if known.domain is Domain.TARGET:
                yield targets[value].index_select(0, reached)
            elif known.domain is not Domain.EDGE:
                yield sources[value] if known.domain is Domain.SOURCE else value
            elif edges.ids[0] < 0:  # new loops, one for each target
                yield targets[value.inputs[1]].index_select(0, reached)
            else:
                yield rows[value.inputs[0] if self._loops else value]

    def _run(self, operands: list[Tensor], ends: Any, sources: int, targets: int) -> list[Tensor]:
        if not (program := self._sweep.part.program).outputs:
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
