"""Edges sorted for a GPU, by torch operations on the device that reads them.

No size depends on the edges' values, so the host never waits. Lists have room for the worst case instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fusedgnn.graph.structure import HOST, Structure

Arrays = TypeVar("Arrays", bound=tuple)
#: Edges, from which a step takes so long that a wait for the device is small beside it.
LARGE = 1 << 22


class Rows(NamedTuple):
    """CSR. A row's edges keep the order in which they were given. Loops that were replaced follow the last row."""

    offsets: Tensor
    degrees: Tensor
    neighbours: Tensor
    edge_ids: Tensor


class Work(NamedTuple):
    """Runs of consecutive edges, each within one row. The first `segments` are for rows that have several.

    Of the `size` items, those that are unused have the row -1.
    """

    rows: Tensor
    starts: Tensor
    lengths: Tensor
    size: int
    segments: int


class TableEdges(NamedTuple):
    """The edges in the order of the table rows that they pick, and how to sum them by row."""

    sources: Tensor
    targets: Tensor
    edge_ids: Tensor
    pieces: Work
    rows: Work


def _listed(structure: Structure, device: torch.device) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Sources, targets, their ids unless those count up, and which of them are present unless all are."""
    if not structure.loops:
        return *structure.list_edges(device), None
    ends, present = structure.every_id(device)
    return ends[0], ends[1], None, present


def device_rows(structure: Structure, side: str) -> Rows:
    def build() -> Rows:
        source, target, ids, present = _listed(structure, HOST if structure.zero_copy else structure.device)
        near, far = (target, source) if side == "target" else (source, target)
        count, kind = structure.count(side), torch.int32 if structure.num_edges < 2**31 else torch.int64
        near, order = (near if present is None else near.where(present, count)).int().sort(stable=True)
        offsets = _starts(near, count).to(kind)
        return Rows(offsets, offsets.diff(), far[order].int(), (order if ids is None else ids[order]).to(kind))

    return _kept(structure, ("device rows", side), build)


def device_work(structure: Structure, side: str, segment: int) -> tuple[Work, Work]:
    """The rows, with those of more than `segment` edges cut up; and those hubs, as runs of their segments.

    Whole rows are bucketed by the power of two of their degree, heaviest first. The rows that share a warp then end
    together, and within a bucket they keep whatever locality their numbering has.
    """
    offsets, degrees, neighbours, _ = device_rows(structure, side)
    most_hubs = min(len(neighbours) // (segment + 1), len(degrees))
    segments = len(neighbours) // segment + most_hubs if most_hubs else 0

    def hubs() -> Work:
        rows = (degrees > segment).byte().argsort(descending=True, stable=True)[:most_hubs]
        pieces = (-(-degrees[rows] // segment)).where(used := degrees[rows] > segment, 0)
        firsts = (pieces.cumsum(0) - pieces).to(offsets.dtype)
        return Work(rows.where(used, -1).int(), firsts, pieces.int(), most_hubs, 0)

    def items() -> Work:
        piece = torch.arange(segments, dtype=offsets.dtype, device=offsets.device)
        hub = torch.searchsorted(split.starts + split.lengths, piece, right=True)
        used, hub = hub < most_hubs, hub.clamp(max=most_hubs - 1)
        cut = split.rows[hub].where(used, -1)
        cut_starts = offsets[cut] + (piece - split.starts[hub]) * segment
        whole = degrees.float().log2().ceil().argsort(descending=True, stable=True)
        rows = torch.cat([cut, whole.where(degrees[whole] <= segment, -1).int()])
        starts = torch.cat([cut_starts, offsets[whole]]).where(rows >= 0, 0)
        return Work(rows, starts, (offsets[rows + 1] - starts).clamp(max=segment).int(), len(rows), segments)

    split = _kept(structure, ("device hubs", side, segment), hubs)
    return _kept(structure, ("device work", side, segment), items), split


def table_edges(structure: Structure, index: Tensor, table_rows: int, segment: int) -> TableEdges:
    """The index may be new on each call, so this is not kept."""
    source, target, ids, present = structure.derived(("listed", index.device), lambda: _listed(structure, index.device))
    index = index if ids is None else index[ids]
    picked, order = (index if present is None else index.where(present, table_rows)).sort(stable=True)
    offsets = _starts(picked, table_rows)
    every = torch.arange(0, len(picked), segment, device=index.device).minimum(offsets[-1:])
    starts = torch.cat([offsets[:-1], every]).sort().values
    ends = torch.cat([starts[1:], offsets[-1:]])
    # Empty pieces at a boundary may go to either row.
    firsts = torch.searchsorted(starts, offsets[:-1])
    counts = torch.cat([firsts[1:], firsts.new_full((1,), len(starts))]) - firsts
    rows = torch.arange(table_rows, device=index.device, dtype=torch.int32)
    pieces = Work(rows.new_zeros(len(starts)), starts, (ends - starts).int(), len(starts), len(starts))
    edge_ids = order if ids is None else ids[order]
    return TableEdges(source[order], target[order], edge_ids, pieces, Work(rows, firsts, counts.int(), table_rows, 0))


def _starts(ascending: Tensor, count: int) -> Tensor:
    return torch.searchsorted(ascending, torch.arange(count + 1, device=ascending.device, dtype=ascending.dtype))


def _kept(structure: Structure, key: tuple[object, ...], build: Callable[[], Arrays]) -> Arrays:
    def finished() -> Arrays:
        arrays = build()
        if not structure.zero_copy or structure.device.type != "cuda":
            return arrays
        return type(arrays)(*(each.pin_memory() if isinstance(each, Tensor) else each for each in arrays))

    return structure.derived(key, finished)
