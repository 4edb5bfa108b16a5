"""A search in a periodic box is a plain one, from queries moved into the box to the images that lie near it."""

import numpy as np
import torch
from torch import Tensor

from fusedgnn.sampling.tree import MAX_POINTS, Points, how_many_fit, nearest

_MARGIN = 1e-6  # in box lengths, so that rounding loses no image
_MAX_SHIFT = 2**31
_IMAGE_BYTES = 64  # for each axis: the shifts, coordinates, their temporaries and the tree, rounded up


def box_vectors(box: Tensor, dim: int, num_examples: int) -> np.ndarray:
    """[examples, vector, axis], from lengths or vectors."""
    given = box.detach().to("cpu", torch.float64, copy=True).numpy()
    if given.shape in ((), (dim,)):
        given = np.eye(dim) * given
    has_all = given.ndim == 3 and len(given) >= num_examples
    if given.shape[-2:] != (dim, dim) or not (given.ndim == 2 or has_all):
        raise ValueError(
            f"box must be a length, {dim} lengths, or vectors of shape [{dim}, {dim}] or "
            f"[{num_examples}, {dim}, {dim}], not of shape {list(given.shape)}"
        )
    if not np.isfinite(given).all() or (np.linalg.matrix_rank(given) != given.any(-1).sum(-1)).any():
        raise ValueError("box must hold finite vectors, and those that are not zero must be independent")
    return given[:num_examples] if has_all else np.broadcast_to(given, (num_examples, dim, dim))


def nearest_images(
    points: Points, queries: Points, most: int, radius: float, boxes: np.ndarray, no_loops: bool, query_row: int
) -> tuple[Tensor, Tensor]:
    """The pairs of `nearest`, and for each the number of box vectors that its point is moved by."""
    is_periodic = np.abs(boxes).sum(-1) > 0
    inverses = np.linalg.pinv(boxes) * is_periodic[:, None, :]
    reach = (radius * np.linalg.norm(inverses, axis=1) + _MARGIN) * is_periodic  # in box lengths, across each face
    examples, query_examples = points.examples(), queries.examples()
    fractions, query_fractions = _times(points.rows, inverses, examples), _times(queries.rows, inverses, query_examples)
    lowest = np.ceil(-reach[examples] - fractions)
    counts = np.floor((reach + is_periodic)[examples] - fractions) - lowest + 1
    dim, num_images = counts.shape[1], counts.prod(1).sum()
    if not num_images <= MAX_POINTS:
        raise ValueError(f"r={radius} reaches more than {MAX_POINTS} periodic images; is the box in the same unit?")
    if how_many_fit(int(num_images), _IMAGE_BYTES * dim) < num_images:
        raise MemoryError(
            f"r={radius} reaches {num_images:,.0f} periodic images, which do not fit in memory; "
            "is the box in the same unit?"
        )
    if max(np.abs(fractions).max(initial=0), np.abs(query_fractions).max(initial=0)) > _MAX_SHIFT:
        raise ValueError(f"a point lies more than {_MAX_SHIFT} box lengths from the origin")

    counts, inwards = counts.astype(np.int64), -np.floor(query_fractions).astype(np.int64)
    firsts = np.concatenate([[0], counts.prod(1).cumsum()])
    originals = np.repeat(np.arange(len(counts)), np.diff(firsts))
    shifts, number = lowest.astype(np.int64)[originals], np.arange(len(originals)) - firsts[originals]
    for axis in reversed(range(dim)):
        number, step = np.divmod(number, counts[originals, axis])
        shifts[:, axis] += step
    images = Points(points.rows[originals] + _times(shifts, boxes, examples[originals]), firsts[points.offsets])
    moved = Points(queries.rows + _times(inwards, boxes, query_examples), queries.offsets)
    themselves = np.flatnonzero((shifts == inwards[originals]).all(1)) if no_loops else None

    pairs = nearest(images, moved, most, radius, themselves, query_row, extra_bytes=2 * dim * shifts.itemsize)
    found, asking = pairs[1 - query_row], pairs[query_row]
    pair_shifts = _picked(shifts, found).sub_(_picked(inwards, asking))
    found.copy_(_picked(originals, found))
    return pairs, pair_shifts


def _picked(rows: np.ndarray, ids: Tensor) -> Tensor:
    return torch.from_numpy(rows).index_select(0, ids)


def _times(rows: np.ndarray, matrices: np.ndarray, examples: np.ndarray) -> np.ndarray:
    """Each row times its example's matrix."""
    product = np.zeros(rows.shape)
    for axis in range(rows.shape[1]):
        product += rows[:, axis, None] * (matrices[:, axis] if len(matrices) == 1 else matrices[examples, axis])
    return product
