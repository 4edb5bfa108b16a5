"""GOSH's training of an embedding that outgrows a memory budget: it lies in a file, and its parts meet in pairs."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fusedgnn.streaming.scratch import Folder, ScratchFile, disk_folder
from fusedgnn.streaming.sizes import BudgetError, parse_size

_EPOCHS = 8  # in a rotation. With more, parts are read less often, but train for longer against stale ones.
_PARTS_HELD = 6  # the two that meet, the rows that a step reads and writes, and as many that the allocator may keep
_SAMPLE_BYTES = 48  # a source and its gain, their sorting, and a step's graph
_MOST_PARTS = 1024  # a rotation visits every pair

Draw = Callable[[slice], tuple[np.ndarray, np.ndarray]]  # an epoch's sources and gains, each [rows, samples]
Step = Callable[[Tensor, Tensor, np.ndarray, np.ndarray, np.ndarray, int], Tensor]


class Stored:
    """[nodes, dim] in float32, in a file without a name."""

    def __init__(self, nodes: int, dim: int, part_rows: int, folder: Folder) -> None:
        self.nodes, self.dim, self.part_rows = nodes, dim, part_rows
        self.parts = [slice(first, min(first + part_rows, nodes)) for first in range(0, nodes, part_rows)]
        self._file = ScratchFile(disk_folder(folder))

    def __getitem__(self, rows: slice) -> Tensor:
        """The rows are read as they are touched, and changing them does not change the file."""
        first, last, _ = rows.indices(self.nodes)
        mapped = self._file.map(4 * self.dim * first, 4 * self.dim * (last - first))
        return mapped.view(torch.float32).view(-1, self.dim)

    def __setitem__(self, rows: slice, values: Tensor) -> None:
        self._file.write(4 * self.dim * rows.start, values.cpu())

    def gather(self, ids: np.ndarray) -> Tensor:
        found, part_of = torch.empty(len(ids), self.dim, dtype=torch.float32, device="cpu"), ids // self.part_rows
        for part in np.unique(part_of):
            rows, here = self.parts[part], np.flatnonzero(part_of == part)
            found[here] = self[rows][ids[here] - rows.start]
        return found


def part_rows(budget: int | str, nodes: int, dim: int, samples: int) -> int:
    """The most nodes that a part may have, when each draws so many samples in an epoch."""
    size, row = parse_size(budget), _PARTS_HELD * 4 * dim + _EPOCHS * samples * _SAMPLE_BYTES
    if size < (least := row * max(-(-nodes // _MOST_PARTS), 1)):
        raise BudgetError(size, least, f"to train the embedding in at most {_MOST_PARTS:,} parts")
    return size // row


def rotate(vectors: Stored, epochs: int, draw: Draw, step: Step, device: torch.device) -> Iterator[tuple[Tensor, int]]:
    """Train for `epochs`. Yields each part after its turn, with the epochs that it has gained.

    In its turn, a part draws a pool of samples for several epochs. Each part that holds some of their sources is then
    brought in once. `step(own, other, edges, labels, gains, epoch)` returns the new rows of `own`.
    """
    for first in range(0, epochs, _EPOCHS):
        count = min(_EPOCHS, epochs - first)
        for rows in vectors.parts:
            own = vectors[rows].to(device, copy=True)
            sources, gains = map(np.stack, zip(*(draw(rows) for _ in range(count)), strict=True))
            part_of = (sources // vectors.part_rows).astype(np.uint16).ravel()
            pools = np.split(np.argsort(part_of, kind="stable"), np.bincount(part_of).cumsum()[:-1])
            for theirs, pool in zip(vectors.parts, pools, strict=False):
                if not len(pool):
                    continue
                other = own if theirs == rows else vectors[theirs].to(device)
                for epoch, chosen in enumerate(
                    np.split(pool, pool.searchsorted(sources[0].size * np.arange(1, count)))
                ):
                    _, targets, columns = np.unravel_index(chosen, sources.shape)
                    moved, targets = np.unique(targets, return_inverse=True)
                    edges = np.stack(
                        [sources.take(chosen) - theirs.start, targets], dtype=np.int32, casting="same_kind"
                    )
                    if len(moved):
                        own[moved] = step(own[moved], other, edges, columns == 0, gains.take(chosen), first + epoch)
            vectors[rows] = own
            yield own, count
