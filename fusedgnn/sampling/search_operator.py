"""The searches as operators of torch, so that tracers and compilers record the call and not its result."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedgnn.sampling.operators import define, generator, some_ids
from fusedgnn.sampling.periodic import box_vectors, nearest_images
from fusedgnn.sampling.tree import MAX_POINTS, Points, how_many_fit, nearest, spread, spread_on_torch

_EXAMPLE_BYTES = 32  # four arrays of offsets


def _search(
    x: Tensor,
    y: Tensor,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    count: Tensor,
    radius: Tensor | None,
    box: Tensor | None,
    cosine: bool,
    loop: bool,
    query_row: int,
    with_shifts: bool,
) -> tuple[Tensor, Tensor]:
    points, queries = _both(x, y, batch_x, batch_y, cosine)
    most, r = int(count), None if radius is None else float(radius)
    if most < 0:
        raise ValueError(f"{'k' if r is None else 'max_num_neighbors'} must be an integer of 0 or more, not {most}")
    if r is not None and (not r >= 0 or (box is not None and r == math.inf)):
        raise ValueError(f"r must be a distance of 0 or more, and finite in a periodic box, not {r}")
    if box is not None and not loop and not torch.equal(x, y):
        raise ValueError("in a periodic box, ignore_same_index needs y to be x")
    if box is None or r is None:
        pairs, shifts = nearest(points, queries, most, r, None if loop else np.arange(len(y)), query_row), None
    else:
        boxes = box_vectors(box, _dim(x), len(points.offsets) - 1)
        pairs, shifts = nearest_images(points, queries, most, r, boxes, not loop, query_row)
    if shifts is None or not with_shifts:
        shifts = pairs.new_zeros((pairs.shape[1] if with_shifts else 0, _dim(x)))
    return pairs.to(x.device), shifts.to(x.device)


def _search_fake(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    count, with_shifts = torch.library.get_ctx().new_dynamic_size(), rest[-1]
    pairs = x.new_empty((2, count), dtype=torch.int64)
    return pairs, pairs.new_empty((count if with_shifts else 0, _dim(x)))


def _dim(x: Tensor) -> int:
    return x.shape[1] if x.dim() > 1 else 1


def _both(x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None, cosine: bool) -> tuple[Points, Points]:
    rows = _rows("x", x, cosine)
    query_rows = rows if y is x else _rows("y", y, cosine)
    if rows.shape[1] != query_rows.shape[1]:
        raise ValueError(f"x has {rows.shape[1]} coordinates, but y has {query_rows.shape[1]}")
    is_one_set = y is x and batch_y is batch_x
    examples = _examples("the batch of x", batch_x, len(rows))
    query_examples = examples if is_one_set else _examples("the batch of y", batch_y, len(query_rows))
    count = max([0, *examples[-1:].tolist(), *query_examples[-1:].tolist()]) + 1
    if how_many_fit(count, _EXAMPLE_BYTES) < count:
        raise MemoryError(f"the batch numbers {count:,} examples, which do not fit in memory")
    starts = np.arange(count + 1)
    points = Points(rows, examples.searchsorted(starts))
    return points, points if is_one_set else Points(query_rows, query_examples.searchsorted(starts))


def _rows(name: str, given: Tensor, cosine: bool) -> np.ndarray:
    """A copy, since a tensor that NumPy has seen can never be resized."""
    if given.dim() not in (1, 2) or given.shape[1:] == (0,) or len(given) > MAX_POINTS:
        raise ValueError(f"{name} must have shape [points] or [points, dim], not {list(given.shape)}")
    rows = given.detach().to("cpu", torch.float64, copy=True, memory_format=torch.contiguous_format).numpy()
    rows = rows[:, None] if rows.ndim == 1 else rows
    if not np.isfinite(rows).all():
        raise ValueError(f"{name} has a coordinate that is not finite, in row {np.argwhere(~np.isfinite(rows))[0, 0]}")
    if cosine:  # one more axis puts a zero vector at a right angle to all others
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        rows = np.concatenate([rows / np.where(lengths > 0, lengths, 1), lengths == 0], axis=1)
    return rows


def _examples(name: str, batch: Tensor | None, count: int) -> np.ndarray:
    if batch is None:
        return np.zeros(count, np.int64)
    if batch.dtype not in (torch.int32, torch.int64) or batch.shape != (count,):
        raise ValueError(f"{name} must be an int32 or int64 tensor with one entry for each of the {count} points")
    examples = batch.to("cpu", copy=True).numpy()
    if count and (examples[0] < 0 or examples[-1] > MAX_POINTS or (examples[1:] < examples[:-1]).any()):
        raise ValueError(f"{name} must be sorted, and number the examples from 0 up")
    return examples


def _farthest(x: Tensor, batch: Tensor | None, ratio: Tensor, seed: Tensor | None) -> Tensor:
    points, _ = _both(x, x, batch, batch, False)
    sizes, shares = torch.from_numpy(np.diff(points.offsets)), ratio.detach().to("cpu", torch.float32).flatten()
    if (len(shares) != 1 and len(shares) < len(sizes)) or not ((shares > 0) & (shares <= 1)).all():
        raise ValueError(f"ratio must be above 0 and at most 1, and one number or one for each example, not {ratio}")
    counts = (sizes * shares[: len(sizes)]).ceil().long().minimum(sizes)  # in float32, as torch-cluster rounds
    firsts = torch.from_numpy(points.offsets[:-1].copy())
    if seed is not None:
        firsts += torch.randint(2**62, sizes.shape, generator=generator(seed), device="cpu") % sizes.clamp(min=1)
    return (spread if x.is_cpu else spread_on_torch)(points, counts, firsts, x.device)


def _nearest(x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None) -> Tensor:
    queries, points = _both(x, y, batch_x, batch_y, False)
    if len(lacking := np.flatnonzero((np.diff(queries.offsets) > 0) & (np.diff(points.offsets) == 0))):
        raise ValueError(f"example {lacking[0]} has points in x, but none in y")
    return nearest(points, queries, 1, None, None, 0)[1].to(x.device, copy=True)


def _voxels(pos: Tensor, size: Tensor, start: Tensor | None, end: Tensor | None) -> Tensor:
    pos = pos.unsqueeze(-1).flatten(1)
    if any(each is not None and each.numel() != pos.shape[1] for each in (size, start, end)) or not (size > 0).all():
        raise ValueError(f"size, start and end need one entry for each of the {pos.shape[1]} axes, and size above 0")
    if not len(pos):
        return _one_id_each(pos)
    start, end = pos.amin(0) if start is None else start, pos.amax(0) if end is None else end
    places, extents = (pos - start) / size, ((end - start) / size).flatten()
    if not (places.isfinite().all() and (extents.double().trunc() + 1).prod() < 2.0**63):
        raise ValueError("pos must be finite, and the grid must have fewer than 2^63 voxels")
    counts = extents.long() + 1
    return (places.long() * torch.cat([counts.new_ones(1), counts[:-1]]).cumprod(0)).sum(1)


def _offsets(batch: Tensor) -> Tensor:
    places = torch.zeros(batch.numel(), device="cpu")
    return torch.tensor(_both(places, places, batch, batch, False)[0].offsets, device=batch.device)


def _batch(points: Tensor, ptr: Tensor) -> Tensor:
    if ptr.dim() != 1 or not len(ptr) or ptr[0] != 0 or ptr[-1] != len(points) or (ptr.diff() < 0).any():
        raise ValueError(f"ptr must be a vector that rises from 0 to the number of points, {len(points)}")
    return torch.repeat_interleave(ptr.diff().long())


def _one_id_each(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape[0], dtype=torch.int64)


define("nearest_points(Tensor x, Tensor y, Tensor? batch_x, Tensor? batch_y) -> Tensor", _nearest, _one_id_each)
define("batch_offsets(Tensor batch) -> Tensor", _offsets, some_ids)
define("batch_of(Tensor points, Tensor ptr) -> Tensor", _batch, _one_id_each)
define("voxels(Tensor pos, Tensor size, Tensor? start, Tensor? end) -> Tensor", _voxels, _one_id_each)
define(
    "neighbour_search(Tensor x, Tensor y, Tensor? batch_x, Tensor? batch_y, Tensor count, Tensor? radius, Tensor? box, "
    "bool cosine, bool loop, int query_row, bool with_shifts) -> (Tensor, Tensor)",
    _search,
    _search_fake,
)
define("farthest_points(Tensor x, Tensor? batch, Tensor ratio, Tensor? seed) -> Tensor", _farthest, some_ids)
