"""Run a recording: which values go to disk, in blocks of how many rows, and in what order."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from fusedgnn.streaming import pages
from fusedgnn.streaming.recipes import Recipe, RowWise, Supplied, made_from
from fusedgnn.streaming.reductions import Reduction
from fusedgnn.streaming.sizes import BudgetError, format_size
from fusedgnn.streaming.tables import GivenRows, StoredRows
from fusedgnn.streaming.tiles import EDGE_BYTES, MOST_BLOCKS, Tiles

# Shares of the budget beyond the reserve.
_ROWS_SHARE = 0.6
_EDGES_SHARE = 0.2
_GAPS_SHARE = 0.2  # freed blocks that the allocator keeps
_LEAST_ROOM = 0.25  # a share of the reserve
_LARGEST_BLOCK = 32 << 20  # bytes of a row-wise step; more only leaves the cache


def reserve() -> int:
    """Bytes for what does not shrink with the blocks: torch's code as it is first run, and each thread's buffers."""
    return (24 << 20) + torch.get_num_threads() * (512 << 10)


class Schedule:
    """A step computes one stored value. Row-wise values that only it needs are computed on the way, and not stored."""

    def __init__(self, result: Recipe, nodes: int, budget: int, held: int, folder: Path) -> None:
        """`held` is the part of the budget that the result takes."""
        self._nodes, self._folder = nodes, folder
        self._steps = _steps(result)
        self._stored: dict[Recipe, StoredRows] = {}
        self._tiles: dict[int, Tiles] = {}

        tile_row = max((value.block_row_bytes for value in self._steps if isinstance(value, Reduction)), default=1)
        least = max(tile_row * math.ceil(nodes / MOST_BLOCKS), *map(self._row_bytes, self._steps))
        # With less room, blocks of a few rows and pieces of a few edges would take hours over a small graph.
        needed = reserve() + held + max(math.ceil(least / _ROWS_SHARE) + 1, int(_LEAST_ROOM * reserve()))
        if budget < needed:
            advice = f"of which the result takes {format_size(held)} unless `out` names a file"
            raise BudgetError(budget, needed, advice if held else "for this model and number of nodes")
        self._room = budget - reserve() - held
        self._trim = pages.Trimmer(int(_GAPS_SHARE * self._room))
        self._block = max(int(_ROWS_SHARE * self._room) // tile_row, 1)

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        """The result's blocks, each with its first row."""
        *earlier, result = self._steps
        last_use = {used: value for value in self._steps for used in self._needs(value)}
        for value in earlier:
            stored = StoredRows(self._folder, value.item, value.dtype)
            for start, block in self._compute(value):
                stored.write(start, block)
                del block
            self._stored = {used: rows for used, rows in self._stored.items() if last_use[used] is not value}
            self._stored[value] = stored
        yield from self._compute(result)

    def _needs(self, value: Recipe) -> set[Recipe]:
        return {used for member in self._steps[value] for used in member.inputs}

    def _row_bytes(self, value: Recipe) -> int:
        """Of a row-wise step. Each call may make one temporary beside its result."""
        spare = max(member.spare_bytes for member in self._steps[value])
        return 2 * sum(each.row_bytes for each in self._needs(value) | {value}) + spare + 1

    def _edges_at_once(self, edge_bytes: int) -> int:
        return max(int(_EDGES_SHARE * self._room) // edge_bytes, 16)

    def _compute(self, value: Recipe) -> Iterator[tuple[int, Tensor]]:
        pages.trim_heap()
        return self._reduce(value) if isinstance(value, Reduction) else self._row_wise(value)

    def _reduce(self, value: Reduction) -> Iterator[tuple[int, Tensor]]:
        if (key := id(value.index)) not in self._tiles:
            at_once = self._edges_at_once(EDGE_BYTES // 2)
            self._tiles[key] = Tiles(value.index, self._nodes, self._block, at_once, self._folder, self._trim)
        at_once = self._edges_at_once(value.edge_bytes)
        for start in range(0, self._nodes, self._block):
            self._trim()
            yield start, value.block(start, self._block, self._nodes, self._tiles[key], at_once, self._stored)

    def _row_wise(self, value: Recipe) -> Iterator[tuple[int, Tensor]]:
        rows = max(min(int(_ROWS_SHARE * self._room), _LARGEST_BLOCK) // self._row_bytes(value), 1)
        members = self._steps[value]
        tables = {
            used: self._stored.get(used) or GivenRows(used.tensor)  # type: ignore[attr-defined]
            for used in self._needs(value) | {value}
            if used in self._stored or isinstance(used, Supplied)
        }
        for start in range(0, self._nodes, rows):
            self._trim()
            stop = min(start + rows, self._nodes)
            blocks = {used: table.read(start, stop) for used, table in tables.items()}
            for member in members:
                if isinstance(member, RowWise):
                    shape = (stop - start, *member.item)  # squeeze() takes a lone row too
                    blocks[member] = member.compute([blocks[used] for used in member.inputs]).reshape(shape)
            yield start, blocks[value]
            blocks.clear()


def _steps(result: Recipe) -> dict[Recipe, list[Recipe]]:
    """Each stored value, with the values that its step computes. Both are in an order in which they can run."""
    order = made_from([result])
    readers: dict[Recipe, list[Recipe]] = {value: [] for value in order}
    for value in order:
        for used in value.inputs:
            readers[used].append(value)
    step_of: dict[Recipe, Recipe] = {}
    for value in reversed(order):
        steps = {step_of[reader] for reader in readers[value]}
        if value is result or any(isinstance(each, Reduction) for each in (value, *steps)):
            step_of[value] = value
        elif not isinstance(value, Supplied):  # which any step can read where it is
            step_of[value] = steps.pop() if len(steps) == 1 else value
    members: dict[Recipe, list[Recipe]] = {value: [] for value in order if step_of.get(value) is value}
    for value in order:
        if value in step_of:
            members[step_of[value]].append(value)
    return members
