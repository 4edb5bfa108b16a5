"""Graphs from positions, with the signatures of torch-cluster."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedgnn.sampling import search_operator  # noqa: F401  (defines the operator)
from fusedgnn.sampling.nearest import MAX_POINTS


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
    *,
    box: Any = None,
    return_shifts: bool = False,
) -> Any:
    """For each row of `y`, the rows of `x` in the same example that are nearer than `r`. The rest is as in `knn`.

    Args:
        max_num_neighbors: Where there are more, the nearest are kept. By default 32, and no limit with a `box`.
        box: Makes space periodic: a length, one per axis, a matrix whose rows are the lattice vectors, or one such
            matrix per example. A length or vector of zero is not periodic. Each image within `r` gives a pair.
        return_shifts: Also return integers of shape [pairs, dim]: the image of `x[j]` is `x[j] + shift @ box`.
    """
    found = _search(x, y, batch_x, batch_y, _cap(max_num_neighbors, r, box), r, box, with_shifts=return_shifts)
    return found if return_shifts else found[0]


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int | None = None,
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
    most = _cap(max_num_neighbors, r, box)
    found = _search(x, x, batch, batch, most, r, box, loop=loop, flow=flow, with_shifts=return_shifts)
    return found if return_shifts else found[0]


# TorchScript allows neither keyword-only defaults nor a result whose type depends on an argument.
def _scripted_radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int | None = None,
    num_workers: int = 1,
    batch_size: int | None = None,
    box: Tensor | None = None,
) -> Tensor:
    return _search(x, y, batch_x, batch_y, _cap(max_num_neighbors, r, box), r, box)[0]


def _scripted_radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int | None = None,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
    box: Tensor | None = None,
) -> Tensor:
    return _search(x, x, batch, batch, _cap(max_num_neighbors, r, box), r, box, loop=loop, flow=flow)[0]


vars(radius)["__prepare_scriptable__"] = lambda: _scripted_radius
vars(radius_graph)["__prepare_scriptable__"] = lambda: _scripted_radius_graph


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
    box: Tensor | None = None,
    cosine: bool = False,
    loop: bool = True,
    flow: str = "target_to_source",
    with_shifts: bool = False,
) -> tuple[Tensor, Tensor]:
    """Numbers go to the operator as tensors, so that one which a model computes is not recorded as a constant."""
    if flow not in ("source_to_target", "target_to_source"):
        raise ValueError(f"flow must be 'source_to_target' or 'target_to_source', not '{flow}'")
    if torch.jit.is_scripting():
        count, reach = torch.tensor(most), None if r is None else torch.tensor(r, dtype=torch.float64)
    else:
        _check_types("x", x, batch_x)
        _check_types("y", y, batch_y)
        count, reach, box = _count("k" if r is None else "max_num_neighbors", most), _lengths(r), _lengths(box)
    query_row = int(flow == "source_to_target")
    return torch.ops.fusedgnn.neighbour_search(
        x, y, batch_x, batch_y, count, reach, box, bool(cosine), bool(loop), query_row, bool(with_shifts)
    )


def _check_types(name: str, points: Any, batch: Any) -> None:
    if not isinstance(points, Tensor) or points.layout != torch.strided or points.is_complex() or points.is_meta:
        raise ValueError(f"{name} must be a dense tensor of real coordinates")
    if not (batch is None or isinstance(batch, Tensor)):
        raise ValueError(f"the batch of {name} must be an int32 or int64 tensor")


def _count(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor) and not value.is_floating_point():
        return value
    if not isinstance(value, (int, np.integer, torch.SymInt)):
        raise ValueError(f"{name} must be an integer of 0 or more, not {value!r}")
    return _scalar(min(value, MAX_POINTS), torch.int64)


def _lengths(value: Any) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return _scalar(value, torch.float64)
    return torch.tensor(value, dtype=torch.float64, device="cpu")


def _scalar(number: Any, dtype: torch.dtype) -> Tensor:
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")
