"""A graph's edges on disk, grouped by their block of targets and then by their block of sources.

A tile needs one block of each side, so neither a hub nor the order of the ids changes how much memory it takes.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedgnn.streaming.tables import GivenRows, StoredRows

MOST_BLOCKS = 256  # so that a tile's number has 16 bits, which NumPy sorts in linear time
EDGE_BYTES = 128  # of memory for an edge that is being sorted, or is in a kernel's layout


class Edges(NamedTuple):
    """Some of a tile's edges, in their given order. Nodes are numbered within their blocks."""

    source: np.ndarray
    target: np.ndarray
    ids: np.ndarray

    def take(self, positions: np.ndarray) -> "Edges":
        return Edges(*(column.take(positions) for column in self))


class Tiles:
    def __init__(
        self, index: Tensor, nodes: int, block: int, at_once: int, folder: Path, tidy: Callable[[], None]
    ) -> None:
        """`tidy` is called before each batch of edges, here and as they are handed out."""
        self._tidy = tidy
        self._block, self._blocks = block, -(-nodes // block)
        counts = np.zeros(self._blocks**2, np.int64)
        for _, _, tiles in self._chunks(index, nodes, at_once):
            counts += np.bincount(tiles, minlength=len(counts))
        self._offsets = np.concatenate([[0], counts.cumsum()])
        self._records = StoredRows(folder, (2,), torch.int64)  # both ends, and the id
        ends = self._offsets[:-1].copy()
        for start, ends_of_edges, tiles in self._chunks(index, nodes, at_once):
            order = tiles.argsort(kind="stable")
            source, target = ends_of_edges % block
            records = torch.from_numpy(np.stack([(target << 32 | source)[order], order + start], axis=1))
            counts = np.bincount(tiles, minlength=len(ends))
            present = np.flatnonzero(counts)
            for end, part in zip(ends[present].tolist(), records.split(counts[present].tolist()), strict=True):
                self._records.write(end, part)
            ends += counts

    def _chunks(self, index: Tensor, nodes: int, at_once: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        rows = [GivenRows(row) for row in index]
        for start in range(0, index.shape[1], at_once):
            self._tidy()
            edges = np.stack([row.read(start, start + at_once).numpy() for row in rows], dtype=np.int64)
            if edges.min() < 0 or edges.max() >= nodes:
                bad = ((edges < 0) | (edges >= nodes)).any(axis=0).argmax()
                source, target = edges[:, bad]
                raise IndexError(f"edge_index: edge {start + bad} is {source} -> {target}, but x has {nodes} rows")
            yield start, edges, (edges[1] // self._block * self._blocks + edges[0] // self._block).astype(np.uint16)

    def edges(self, targets: int, sources: int, at_once: int) -> Iterator[Edges]:
        """Those between the blocks that start at these two nodes."""
        tile = targets // self._block * self._blocks + sources // self._block
        first, last = self._offsets[tile : tile + 2].tolist()
        for start in range(first, last, at_once):
            self._tidy()
            ends, ids = self._records.read(start, min(start + at_once, last)).numpy().T
            yield Edges(ends & 0xFFFFFFFF, ends >> 32, ids.copy())
