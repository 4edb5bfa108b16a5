"""The one search behind `knn` and `radius`: the nearest points of each query's example, through the C runtime."""

from typing import NamedTuple

import numpy as np
import torch

from fusedgnn import native
from fusedgnn.sampling.sampler import runtime

MAX_POINTS = 2**31 - 1
_ROWS_PER_THREAD = 1000


class Points(NamedTuple):
    rows: np.ndarray  # finite, contiguous float64
    offsets: np.ndarray  # int64: the rows of each example

    def examples(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))


def nearest(
    points: Points, queries: Points, most: int, radius: float | None, left_out: np.ndarray | None, query_row: int
) -> np.ndarray:
    """Pairs as columns, ordered by query, and then by id if there is a radius and by distance if not."""
    ffi, library = native.ffi(), runtime()
    most = min(most, len(points.rows))
    if not most or not len(queries.rows):
        return np.empty((2, 0), np.int64)
    threads = native.usable_threads(min(torch.get_num_threads(), len(queries.rows) // _ROWS_PER_THREAD + 1))
    fields = {
        "dim": points.rows.shape[1],
        "num_examples": len(points.offsets) - 1,
        "points": ffi.from_buffer("double[]", points.rows),
        "queries": ffi.from_buffer("double[]", queries.rows),
        "point_offsets": ffi.from_buffer("int64_t[]", points.offsets),
        "query_offsets": ffi.from_buffer("int64_t[]", queries.offsets),
        "left_out": ffi.NULL if left_out is None else ffi.from_buffer("int64_t[]", left_out),
        "most": most,
        "squared_radius": -1 if radius is None else radius * radius,
        "threads": threads,
    }
    count = ffi.new("int64_t *")
    found = library.fg_nearest_search(ffi.new("fg_nearest_request *", fields), count)
    if not found:
        raise MemoryError(f"no memory for up to {most} neighbours of each of {len(queries.rows)} points")
    try:
        pairs = np.empty((2, count[0]), np.int64)
        rows = (ffi.from_buffer("int64_t[]", pairs[row]) for row in (query_row, 1 - query_row))
        library.fg_nearest_write(found, *rows, threads)
    finally:
        library.fg_nearest_free(found)
    return pairs
