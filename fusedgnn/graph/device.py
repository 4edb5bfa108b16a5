"""Edges grouped for a GPU. Everything is built by torch operations, on the device that reads it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fusedgnn.graph.structure import HOST, Structure

Arrays = TypeVar("Arrays", bound=tuple)


class Rows(NamedTuple):
    """CSR. A row's edges keep the order in which they were given."""

    offsets: Tensor
    degrees: Tensor
    neighbours: Tensor
    edge_ids: Tensor


class Work(NamedTuple):
    """Runs of consecutive edges, each within one row. The first `segments` belong to rows that have several."""

    rows: Tensor
    starts: Tensor
    lengths: Tensor
    segments: int


class TableEdges(NamedTuple):
    """The edges in the order of the table rows that they pick, and how to sum them by row."""

    sources: Tensor
    targets: Tensor
    edge_ids: Tensor
    pieces: Work
    rows: Work


def device_rows(structure: Structure, side: str) -> Rows:
    def build() -> Rows:
        source, target, ids = structure.list_edges(HOST if structure.zero_copy else structure.device)
        near, far = (target, source) if side == "target" else (source, target)
        near, order = near.int().sort(stable=True)
        offsets = _starts(near, structure.count(side))
        ids = order if ids is None else ids[order]
        return Rows(offsets, offsets.diff(), far[order].int(), ids.int() if structure.num_edges < 2**31 else ids)

    return _kept(structure, ("device rows", side), build)


def device_work(structure: Structure, side: str, segment: int) -> tuple[Work, Work]:
    """The rows, with those of more than `segment` edges cut up; and those hubs, as runs of their segments.

    Whole rows are bucketed by the power of two of their degree, heaviest first. The rows that share a warp then end
    together, and within a bucket they keep whatever locality their numbering has.
    """
    offsets, degrees, _, _ = device_rows(structure, side)

    def hubs() -> Work:
        rows = (degrees > segment).nonzero()[:, 0]
        pieces = -(-degrees[rows] // segment)
        return Work(rows.int(), pieces.cumsum(0) - pieces, pieces.int(), 0)

    def items() -> Work:
        hub = torch.repeat_interleave(split.lengths.long())
        cut = split.rows[hub].long()
        cut_starts = offsets[cut] + (torch.arange(len(hub), device=hub.device) - split.starts[hub]) * segment
        whole = (degrees <= segment).nonzero()[:, 0]
        whole = whole[degrees[whole].float().log2().ceil().argsort(descending=True, stable=True)]
        rows, starts = torch.cat([cut, whole]), torch.cat([cut_starts, offsets[whole]])
        return Work(rows.int(), starts, (offsets[rows + 1] - starts).clamp(max=segment).int(), len(cut))

    split = _kept(structure, ("device hubs", side, segment), hubs)
    return _kept(structure, ("device work", side, segment), items), split


def table_edges(structure: Structure, index: Tensor, table_rows: int, segment: int) -> TableEdges:
    """The index may be new on each call, so no size here depends on its values: the host need not wait for them."""
    source, target, ids = structure.endpoints(index.device)
    picked, order = (index if ids is None else index[ids]).sort(stable=True)
    offsets = _starts(picked, table_rows)
    every = torch.arange(0, len(picked), segment, device=index.device)
    starts = torch.cat([offsets[:-1], every]).sort().values
    ends = torch.cat([starts[1:], offsets[-1:]])
    # Empty pieces at a boundary may go to either row.
    firsts = torch.searchsorted(starts, offsets[:-1])
    counts = torch.cat([firsts[1:], firsts.new_full((1,), len(starts))]) - firsts
    rows = torch.arange(table_rows, device=index.device, dtype=torch.int32)
    pieces = Work(rows.new_zeros(len(starts)), starts, (ends - starts).int(), len(starts))
    edge_ids = order if ids is None else ids[order]
    return TableEdges(source[order], target[order], edge_ids, pieces, Work(rows, firsts, counts.int(), 0))


def _starts(ascending: Tensor, count: int) -> Tensor:
    return torch.searchsorted(ascending, torch.arange(count + 1, device=ascending.device, dtype=ascending.dtype))


def _kept(structure: Structure, key: tuple[object, ...], build: Callable[[], Arrays]) -> Arrays:
    def finished() -> Arrays:
        arrays = build()
        if structure.device.type != "cuda":
            return arrays
        # Later calls may come on other streams.
        torch.cuda.current_stream(structure.device).synchronize()
        if not structure.zero_copy:
            return arrays
        return type(arrays)(*(each.pin_memory() if isinstance(each, Tensor) else each for each in arrays))

    return structure.derived(key, finished)
