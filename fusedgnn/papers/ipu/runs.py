"""The report's SpMV, partitioned by each of its methods, on simulated IPUs."""

from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch

from fusedgnn.backends import backend
from fusedgnn.bench.tables import table
from fusedgnn.graph import Graph
from fusedgnn.ops import spmm
from fusedgnn.papers.ipu.meshes import heart05_bytes_per_tile
from fusedgnn.partition import Partition, partition
from fusedgnn.sim import Ipu
from fusedgnn.sim.ipu import IpuBackend, matrix_bytes

IPUS = (1, 2, 4)
TREE = "scotch, onto the tree"
KIB = 1024
ENTRY_BYTES = 4


def tiles_for(matrix: Graph) -> int:
    """The tiles of a chip that is as full as the report's."""
    size = matrix_bytes(matrix.num_targets, matrix.num_edges)
    if (tiles := round(size / heart05_bytes_per_tile())) < 2:
        raise ValueError(f"the matrix takes {size / KIB:,.0f} KiB, too little to fill two tiles; give a larger one")
    return tiles


class Run(NamedTuple):
    """Arrays hold bytes for each tile."""

    memory: np.ndarray  # as the report counts it: non-zeros, two vectors and the halo
    padded: np.ndarray  # with ELLPACK's rows as long as the tile's longest
    within: np.ndarray
    across: np.ndarray
    messages: np.ndarray  # the bytes of each
    seconds: float
    exchange_share: float

    @property
    def volumes(self) -> np.ndarray:
        return self.within + self.across

    @property
    def overfull(self) -> int:
        return int((self.memory > Ipu.tile_bytes).sum())


def _simulate(matrix: Graph, parts: Partition, ipus: int) -> Run:
    # Tiles have room without limit, so that the run goes through and shows what it needs.
    chips = Ipu(ipus=ipus, tiles=parts.num_parts // ipus, tile_bytes=2**40)
    x, weight = torch.ones(matrix.num_sources, 1), torch.ones(matrix.num_edges)
    with backend("ipu", device=chips, partition=parts, format="ellpack") as device:
        assert isinstance(device, IpuBackend)
        spmm(matrix, x, weight)
    tiles, report = device.tiles(), device.report()
    volumes = tiles.sent_within + tiles.received_within, tiles.sent_across + tiles.received_across
    padded, within, across = (each.flatten().numpy() for each in (tiles.ellpack, *volumes))
    messages, cycles = ENTRY_BYTES * parts.messages.entries.numpy(), report.details["cycles"]
    exchange = cycles["exchange"] / sum(cycles.values())
    return Run(parts.memory().numpy(), padded, within, across, messages, report.breakdown["sparse"], exchange)


class Runs:
    """As in the report, the partitioners have their default options, and their parts go to the tiles in order."""

    def __init__(self, matrix: Graph, tiles: int) -> None:
        self.partitioners = ["metis", "scotch"] if find_spec("scotchpy") else ["metis"]
        methods = ["block", *self.partitioners]
        self.four_parts = {method: partition(matrix, 4, method) for method in methods}
        self.on: dict[tuple[str, int], Run] = {}
        for ipus in IPUS:
            for method in methods:
                self.on[method, ipus] = _simulate(matrix, partition(matrix, ipus * tiles, method), ipus)
        if "scotch" in methods:
            self.on[TREE, 4] = _simulate(matrix, partition(matrix, (4, tiles), "scotch"), 4)

    def table(self) -> str:
        def row(method: str, ipus: int, run: Run) -> list[object]:
            sizes = run.memory.max(), run.padded.max(), run.volumes.mean(), run.volumes.max()
            memory, padded, mean, most = (f"{size / KIB:,.1f}" for size in sizes)
            across, time = f"{run.across.sum() / 2 / KIB:,.0f}", "" if run.overfull else f"{run.seconds * 1e6:.1f}"
            return [
                method,
                ipus,
                memory,
                padded,
                run.overfull,
                f"{run.messages.max(initial=0):,}",
                mean,
                most,
                across,
                time,
            ]

        titles = ["Partition", "IPUs", "Fullest tile, KiB", "With padding", "Overfull tiles", "Largest message, B"]
        titles += ["Mean volume, KiB", "Largest", "Across chips, KiB", "Simulated us"]
        return table(titles, (row(*key, run) for key, run in self.on.items()))

    def message_table(self) -> str:
        def row(parts: Partition) -> list[str]:
            sizes = parts.volumes.numpy() * ENTRY_BYTES / KIB
            return [", ".join(f"{size:.1f}" for size in np.delete(sizes[sender], sender)) for sender in range(4)]

        titles = ["Partition", *(f"Part {sender}" for sender in range(1, 5))]
        return table(titles, ([method, *row(parts)] for method, parts in self.four_parts.items()))
