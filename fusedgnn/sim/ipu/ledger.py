"""The IPU's own figures, added up over passes."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch

from fusedgnn.sim.ipu.blocks import Census
from fusedgnn.sim.ipu.demand import FORMATS, Demand
from fusedgnn.sim.ipu.fitting import Setup
from fusedgnn.sim.ipu.supersteps import Cycles, moved_edge_bytes, pass_cycles

_REACHES = ("within_chips", "across_chips")


class Tiles(NamedTuple):
    """Bytes for each tile, as int64 tensors of shape [ipus, tiles].

    Attributes:
        csr: The most memory that a pass needed, with the graph in CSR.
        ellpack: The same in ELLPACK.
        sent_within: Sent to tiles of the same chip.
        sent_across: Sent to other chips.
        received_within: Received from tiles of the same chip.
        received_across: Received from other chips.
    """

    csr: torch.Tensor
    ellpack: torch.Tensor
    sent_within: torch.Tensor
    sent_across: torch.Tensor
    received_within: torch.Tensor
    received_across: torch.Tensor


class Entry(NamedTuple):
    """One pass on one graph."""

    cycles: Cycles
    memory: np.ndarray  # [format, tile]
    volumes: np.ndarray  # [sent or received, reach, tile]
    sizes: tuple[Counter[int], ...]  # for each reach, the number of messages of each size

    @classmethod
    def of(cls, setup: Setup, demand: Demand, census: Census) -> "Entry":
        device, (fetched, returned) = setup.device, moved_edge_bytes(demand)
        # The same pairs of tiles exchange halos and edge data, so these travel in one message.
        inward = census.halo._replace(items=census.halo.items * demand.column + census.cut.items * fetched)
        outward = census.cut.reversed()._replace(items=census.cut.items * returned)
        sender, receiver, sizes = np.concatenate([np.stack(each) for each in (inward, outward)], axis=1)
        across = sender // device.tiles != receiver // device.tiles
        reaches = (~across & (sizes > 0), across & (sizes > 0))
        volumes = [[np.bincount(end[r], sizes[r], device.all_tiles) for r in reaches] for end in (sender, receiver)]
        return cls(
            pass_cycles(device, demand, census.loads, setup.storage),
            np.stack([setup.tile_bytes(demand, census.loads, storage) for storage in FORMATS]),
            np.array(volumes, np.int64),
            tuple(_tally(sizes[reach]) for reach in reaches),
        )


def _tally(sizes: np.ndarray) -> Counter[int]:
    values, counts = np.unique(sizes, return_counts=True)
    return Counter(dict(zip(values.tolist(), counts.tolist(), strict=True)))


class Ledger:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.methods: dict[str, None] = {}
        self.cycles = Cycles(0, 0.0, 0.0, 0.0)
        self.memory = np.zeros((len(FORMATS), setup.device.all_tiles), np.int64)
        self.volumes = np.zeros((2, len(_REACHES), setup.device.all_tiles), np.int64)
        self.sizes: dict[str, Counter[int]] = {reach: Counter() for reach in _REACHES}

    def add_cycles(self, cycles: Cycles) -> None:
        self.cycles = Cycles._make(old + new for old, new in zip(self.cycles, cycles, strict=True))

    def add(self, entry: Entry, method: str) -> None:
        self.methods[method] = None
        self.add_cycles(entry.cycles)
        np.maximum(self.memory, entry.memory, out=self.memory)
        self.volumes += entry.volumes
        for reach, sizes in zip(_REACHES, entry.sizes, strict=True):
            self.sizes[reach].update(sizes)

    def tiles(self) -> Tiles:
        rows = (*self.memory, *self.volumes[0], *self.volumes[1])
        return Tiles(*(torch.tensor(row).view(self.setup.device.ipus, -1) for row in rows))

    def details(self) -> dict[str, Any]:
        supersteps, *phases = self.cycles
        memory = {
            storage: {"fullest_tile": int(needs.argmax()), "largest": int(needs.max()), "mean": float(needs.mean())}
            for storage, needs in zip(FORMATS, self.memory, strict=True)
        }
        return {
            "partition": "; ".join(self.methods) or "none",
            "format": self.setup.storage,
            "supersteps": supersteps,
            "cycles": dict(zip(Cycles._fields[1:], map(float, phases), strict=True)),
            "bytes_per_tile": {"capacity": self.setup.device.tile_bytes, **memory},
            **{reach: self._traffic(index) for index, reach in enumerate(_REACHES)},
        }

    def _traffic(self, reach: int) -> dict[str, int]:
        sizes, volumes = self.sizes[_REACHES[reach]], self.volumes[:, reach]
        return {
            "bytes": int(volumes[0].sum()),
            "messages": sizes.total(),
            "smallest_message": min(sizes, default=0),
            "largest_message": max(sizes, default=0),
            "largest_tile_volume": int(volumes.sum(0).max()),
        }
