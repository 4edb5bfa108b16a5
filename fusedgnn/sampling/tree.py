"""The nearest and the farthest points of each example, through the k-d trees of the C runtime."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedgnn import native
from fusedgnn.backends import memory
from fusedgnn.sampling.sampler import pointer, runtime

MAX_POINTS = 2**31 - 1
_ROWS_PER_THREAD = 1000
_PAIR_BYTES = 24  # two int64 in the result, and an int32 in a list that doubles as it grows
_SURELY_FITS = 1 << 26  # bytes, less than importing torch takes. Asking the system costs as much as a small search.


class Points(NamedTuple):
    rows: np.ndarray  # finite, contiguous float64
    offsets: np.ndarray  # int64: the rows of each example

    def examples(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    def fields(self) -> dict[str, Any]:
        return {
            "dim": self.rows.shape[1],
            "num_examples": len(self.offsets) - 1,
            "points": native.ffi().from_buffer("double[]", self.rows),
            "point_offsets": native.ffi().from_buffer("int64_t[]", self.offsets),
        }


def how_many_fit(count: int, size: int) -> int:
    """Of `count` things of `size` bytes, in half the memory. Linux grants more than it has, and then kills."""
    return count if count * size <= _SURELY_FITS else int(min(count, native.usable_memory() / 2 / size))


def nearest(
    points: Points,
    queries: Points,
    most: int,
    radius: float | None,
    left_out: np.ndarray | None,
    query_row: int,
    extra_bytes: int = 0,
) -> Tensor:
    """Pairs as columns, ordered by query, and then by id if there is a radius and by distance if not.

    `extra_bytes` is what the caller will need for each pair.
    """
    ffi, library = native.ffi(), runtime()
    most = min(most, len(points.rows))
    if not most or not len(queries.rows):
        return memory.empty((2, 0), torch.int64)
    threads = native.usable_threads(min(torch.get_num_threads(), len(queries.rows) // _ROWS_PER_THREAD + 1))
    most_pairs = how_many_fit(most * len(queries.rows), _PAIR_BYTES + extra_bytes)
    fields = {
        **points.fields(),
        "queries": ffi.from_buffer("double[]", queries.rows),
        "query_offsets": ffi.from_buffer("int64_t[]", queries.offsets),
        "left_out": ffi.NULL if left_out is None else ffi.from_buffer("int64_t[]", left_out),
        "most": most,
        "most_pairs": most_pairs,
        "squared_radius": -1 if radius is None else radius * radius,
        "threads": threads,
    }
    count = ffi.new("int64_t *")
    found = library.fg_nearest_search(ffi.new("fg_nearest_request *", fields), count)
    if not found:
        raise MemoryError(
            f"the neighbours of {len(queries.rows):,} points do not fit in memory, which has room for at most "
            f"{most_pairs:,} pairs; lower {'k' if radius is None else 'r or max_num_neighbors'}"
        )
    try:
        pairs = memory.empty((2, count[0]), torch.int64)
        rows = (ffi.cast("int64_t *", pairs.data_ptr()) + row * count[0] for row in (query_row, 1 - query_row))
        library.fg_nearest_write(found, *rows, threads)
    finally:
        library.fg_nearest_free(found)
    return pairs


def spread(points: Points, counts: Tensor, firsts: Tensor, device: torch.device) -> Tensor:
    """`counts` points of each example: the one in `firsts`, and then always the farthest from those before it."""
    places = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    sample = counts.new_empty(int(places[-1]))
    threads = native.usable_threads(min(torch.get_num_threads(), len(points.rows) // _ROWS_PER_THREAD + 1))
    fields = {**points.fields(), "query_offsets": pointer(places), "threads": threads}
    if runtime().fg_nearest_spread(native.ffi().new("fg_nearest_request *", fields), pointer(firsts), pointer(sample)):
        raise MemoryError(f"no memory to sample from {len(points.rows):,} points")
    return sample.to(device)


def spread_on_torch(points: Points, counts: Tensor, firsts: Tensor, device: torch.device) -> Tensor:
    """The same for any device, with all examples in step."""
    x, batch = torch.from_numpy(points.rows).to(device), torch.from_numpy(points.examples()).to(device)
    ids, gaps, latest = torch.arange(len(x), device=device), x.new_full([len(x)], torch.inf), firsts.to(device)
    sample = ids.new_empty(len(counts), int(counts.max()))
    for column in sample.unbind(1):
        own = column.copy_(latest)[batch]
        gaps = gaps.minimum((x - x[own]).square().sum(1)).masked_fill(ids == own, -1)
        tops = gaps.new_full([len(counts)], -1).scatter_reduce(0, batch, gaps, "amax")
        latest = latest.scatter_reduce(0, batch, ids.where(gaps == tops[batch], len(x)), "amin", include_self=False)
    return sample[torch.arange(sample.shape[1], device=device) < counts.to(device)[:, None]]
