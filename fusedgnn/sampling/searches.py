"""Graphs from positions, with the signatures of torch-cluster."""

import math
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedgnn.ops.run import check_choice
from fusedgnn.sampling.nearest import MAX_POINTS, Points, nearest
from fusedgnn.sampling.periodic import box_vectors, nearest_images


@torch.compiler.disable
def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """For each row of `y`, the `k` nearest rows of `x` in the same example, nearest first.

    Args:
        batch_x: The example of each row of `x`, in ascending order; and `batch_y` likewise.
        cosine: Use the cosine distance instead of the Euclidean one.
        num_workers: Has no effect: the search uses torch's threads.
        batch_size: Has no effect: the number of examples is inferred.

    Returns:
        Pairs of shape [2, pairs]: row 0 indexes `y`, in ascending order, and row 1 indexes `x`.
    """
    points, queries = _both(x, y, batch_x, batch_y, cosine)
    return torch.from_numpy(nearest(points, queries, _count("k", k), None, None, 0)).to(x.device)


@torch.compiler.disable
def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """An `edge_index` that joins each point to its `k` nearest, sorted by that point. Other arguments are `knn`'s.

    Args:
        loop: Whether a point counts among its own neighbours.
        flow: With "source_to_target", the neighbours are in row 0.
    """
    points, _ = _both(x, x, batch, batch, cosine)
    themselves = None if loop else np.arange(len(points.rows))
    return torch.from_numpy(nearest(points, points, _count("k", k), None, themselves, _query_row(flow))).to(x.device)


@torch.compiler.disable
def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
    *,
    box: Any = None,
    return_shifts: bool = False,
) -> Any:
    """For each row of `y`, the rows of `x` in the same example that are nearer than `r`. The rest is as in `knn`.

    Args:
        max_num_neighbors: Where there are more, the nearest are kept.
        box: Makes space periodic: a length, one per axis, a matrix whose rows are the lattice vectors, or one such
            matrix per example. A length or vector of zero is not periodic. Each image within `r` gives a pair.
        return_shifts: Also return integers of shape [pairs, dim]: the image of `x[j]` is `x[j] + shift @ box`.
    """
    points, queries = _both(x, y, batch_x, batch_y)
    return _within(points, queries, r, max_num_neighbors, box, False, 0, return_shifts, x.device)


@torch.compiler.disable
def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
    *,
    box: Any = None,
    return_shifts: bool = False,
) -> Any:
    """An `edge_index` that joins each point to those nearer than `r`, sorted by that point.

    The arguments are those of `radius` and `knn_graph`. A point's own periodic images are its neighbours, even without
    `loop`. A shift moves the neighbour.
    """
    points, _ = _both(x, x, batch, batch)
    return _within(points, points, r, max_num_neighbors, box, not loop, _query_row(flow), return_shifts, x.device)


def _within(
    points: Points,
    queries: Points,
    r: float,
    most: int,
    box: Any,
    no_loops: bool,
    query_row: int,
    return_shifts: bool,
    device: torch.device,
) -> Any:
    r, most, dim = float(r), _count("max_num_neighbors", most), points.rows.shape[1]
    if not r >= 0 or (box is not None and r == math.inf):
        raise ValueError(f"r must be a distance of 0 or more, and finite in a periodic box, not {r}")
    if box is None:
        pairs = nearest(points, queries, most, r, np.arange(len(points.rows)) if no_loops else None, query_row)
        shifts = np.zeros((pairs.shape[1] if return_shifts else 0, dim), np.int64)
    else:
        boxes = box_vectors(box, dim, len(points.offsets) - 1)
        pairs, shifts = nearest_images(points, queries, most, r, boxes, no_loops, query_row)
    index = torch.from_numpy(pairs).to(device)
    return (index, torch.from_numpy(shifts).to(device)) if return_shifts else index


def _both(x: Tensor, y: Tensor, batch_x: Any, batch_y: Any, cosine: bool = False) -> tuple[Points, Points]:
    rows = _rows("x", x, cosine)
    query_rows = rows if y is x else _rows("y", y, cosine)
    if rows.shape[1] != query_rows.shape[1]:
        raise ValueError(f"x has {rows.shape[1]} coordinates, but y has {query_rows.shape[1]}")
    is_one_set = y is x and batch_y is batch_x
    examples = _examples("the batch of x", batch_x, len(rows))
    query_examples = examples if is_one_set else _examples("the batch of y", batch_y, len(query_rows))
    starts = np.arange(max([0, *examples[-1:].tolist(), *query_examples[-1:].tolist()]) + 2)
    points = Points(rows, examples.searchsorted(starts))
    return points, points if is_one_set else Points(query_rows, query_examples.searchsorted(starts))


def _rows(name: str, given: Any, cosine: bool) -> np.ndarray:
    if not isinstance(given, Tensor) or given.layout != torch.strided or given.is_complex() or given.is_meta:
        raise ValueError(f"{name} must be a dense tensor of real coordinates")
    if given.dim() not in (1, 2) or given.shape[1:] == (0,) or len(given) > MAX_POINTS:
        raise ValueError(f"{name} must have shape [points] or [points, dim], not {list(given.shape)}")
    rows = np.ascontiguousarray(given.detach().to("cpu", torch.float64).numpy())
    rows = rows[:, None] if rows.ndim == 1 else rows
    if not np.isfinite(rows).all():
        raise ValueError(f"{name} has a coordinate that is not finite, in row {np.argwhere(~np.isfinite(rows))[0, 0]}")
    if cosine:  # one more axis puts a zero vector at a right angle to all others
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        rows = np.concatenate([rows / np.where(lengths > 0, lengths, 1), lengths == 0], axis=1)
    return rows


def _examples(name: str, batch: Any, count: int) -> np.ndarray:
    if batch is None:
        return np.zeros(count, np.int64)
    if not isinstance(batch, Tensor) or batch.dtype not in (torch.int32, torch.int64) or batch.shape != (count,):
        raise ValueError(f"{name} must be an int32 or int64 tensor with one entry for each of the {count} points")
    examples = (batch.as_tensor() if hasattr(batch, "as_tensor") else batch).cpu().numpy()  # PyG's Index wraps one
    if count and (examples[0] < 0 or examples[-1] > MAX_POINTS or (examples[1:] < examples[:-1]).any()):
        raise ValueError(f"{name} must be sorted, and number the examples from 0 up")
    return examples


def _count(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or operator.index(value) < 0:
        raise ValueError(f"{name} must be an integer of 0 or more, not {value!r}")
    return operator.index(value)


def _query_row(flow: str) -> int:
    check_choice("flow", flow, ("source_to_target", "target_to_source"))
    return int(flow == "source_to_target")
