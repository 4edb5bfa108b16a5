"""Graphs from positions, with the signatures of torch-cluster."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusedgnn.sampling import search_operator  # noqa: F401  (defines the operators)
from fusedgnn.sampling.operators import as_count, as_real, random_seed

# TorchScript reads the annotations, and needs types that do not depend on the arguments.
if TYPE_CHECKING:
    Box = Any
    Pairs = Any
else:
    Box, Pairs = Tensor | None, Tensor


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
    return _search(x, y, batch_x, batch_y, k, cosine=cosine)[0]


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
    return _search(x, x, batch, batch, k, cosine=cosine, loop=loop, flow=flow)[0]


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int | None = None,
    num_workers: int = 1,
    batch_size: int | None = None,
    ignore_same_index: bool = False,
    box: Box = None,
    return_shifts: bool = False,
) -> Pairs:
    """For each row of `y`, the rows of `x` in the same example that are nearer than `r`. The rest is as in `knn`.

    Args:
        max_num_neighbors: Where there are more, the nearest are kept. By default 32, and no limit with a `box`.
        ignore_same_index: Leave out the pairs of `x[i]` and `y[i]`.
        box: Makes space periodic: a length, one per axis, a matrix whose rows are the lattice vectors, or one such
            matrix per example. A length or vector of zero is not periodic. Each image within `r` gives a pair.
        return_shifts: Also return integers of shape [pairs, dim]: the image of `x[j]` is `x[j] + shift @ box`.
    """
    most = _cap(max_num_neighbors, r, box)
    found = _search(x, y, batch_x, batch_y, most, r, box, loop=not ignore_same_index, with_shifts=return_shifts)
    return _wanted(found, return_shifts)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int | None = None,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
    box: Box = None,
    return_shifts: bool = False,
) -> Pairs:
    """An `edge_index` that joins each point to those nearer than `r`, sorted by that point.

    The arguments are those of `radius` and `knn_graph`. A point's own periodic images are its neighbours, even without
    `loop`. A shift moves the neighbour.
    """
    most = _cap(max_num_neighbors, r, box)
    found = _search(x, x, batch, batch, most, r, box, loop=loop, flow=flow, with_shifts=return_shifts)
    return _wanted(found, return_shifts)


def nearest(x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None) -> Tensor:
    """For each row of `x`, the index of the nearest row of `y` in the same example."""
    return torch.ops.fusedgnn.nearest_points(x, y, batch_x, batch_y)


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Tensor | float | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | list[int] | None = None,
) -> Tensor:
    """Farthest point sampling: indices into `src`, each that of the point farthest from those before it in its example.

    Args:
        ratio: The share of each example to take, rounded up: one number, or one per example. By default 0.5.
        random_start: Whether an example's first pick is random, or its first point.
        ptr: Where each example begins and the last one ends, in place of `batch`.
    """
    if isinstance(ptr, list):
        batch = batch_of(torch.tensor(ptr, device=src.device), src)
    elif ptr is not None:
        batch = batch_of(ptr, src)
    share = ratio if isinstance(ratio, Tensor) else as_real(0.5 if ratio is None else ratio)
    points = src.flatten(1) if src.dim() > 2 else src
    return torch.ops.fusedgnn.farthest_points(points.detach(), batch, share, random_seed() if random_start else None)


def grid_cluster(pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None) -> Tensor:
    """The number of each point's voxel, in a grid from `start` to `end`; by default that spans the points.

    `size`, `start` and `end` have one entry for each axis. The first axis counts fastest.
    """
    return torch.ops.fusedgnn.voxels(pos.detach(), size, start, end)


def batch_of(ptr: Tensor | None, points: Tensor) -> Tensor | None:
    return None if ptr is None else torch.ops.fusedgnn.batch_of(points.detach(), ptr)


def _wanted(found: tuple[Tensor, Tensor], with_shifts: bool) -> Pairs:
    if torch.jit.is_scripting():
        assert not with_shifts, "TorchScript cannot return the shifts"
        return found[0]
    else:
        return found if with_shifts else found[0]


def _cap(given: int | None, r: float | None, box: Tensor | None) -> int:
    """A crystal's atoms have many neighbours at one distance, so a cap would keep a lopsided part of a shell."""
    if r is None:
        raise ValueError("r must be a distance of 0 or more, not None")
    if given is not None:
        return given
    return 32 if box is None else (1 << 31) - 1  # TorchScript cannot read a named constant


def _search(
    x: Tensor,
    y: Tensor,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    most: int,
    r: float | None = None,
    box: Box = None,
    cosine: bool = False,
    loop: bool = True,
    flow: str = "target_to_source",
    with_shifts: bool = False,
) -> tuple[Tensor, Tensor]:
    if flow not in ("source_to_target", "target_to_source"):
        raise ValueError(f"flow must be 'source_to_target' or 'target_to_source', not '{flow}'")
    if not torch.jit.is_scripting():
        _check_types("x", x, batch_x)
        _check_types("y", y, batch_y)
        box = None if box is None else as_real(box)
    count, reach = as_count("k" if r is None else "max_num_neighbors", most), None if r is None else as_real(r)
    query_row = int(flow == "source_to_target")
    return torch.ops.fusedgnn.neighbour_search(
        x, y, batch_x, batch_y, count, reach, box, bool(cosine), bool(loop), query_row, bool(with_shifts)
    )


def _check_types(name: str, points: Any, batch: Any) -> None:
    if not isinstance(points, Tensor) or points.layout != torch.strided or points.is_complex() or points.is_meta:
        raise ValueError(f"{name} must be a dense tensor of real coordinates")
    if not (batch is None or isinstance(batch, Tensor)):
        raise ValueError(f"the batch of {name} must be an int32 or int64 tensor")
