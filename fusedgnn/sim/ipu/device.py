"""The IPU's parameters."""

from dataclasses import dataclass
from typing import ClassVar

from fusedgnn.sim.devices import Device, parameter


@dataclass(frozen=True, kw_only=True)
class Ipu(Device):
    """Graphcore GC200 chips on a ladder of links. A tile reads only its own memory."""

    name: ClassVar[str] = "ipu"
    ipus: int = parameter(1, "", "assumed", "Chips", most=1024)
    tiles: int = parameter(1472, "", "published", "Tiles per chip", most=16_384)
    tile_bytes: int = parameter(624 * 1024, "B", "published", "Memory of a tile", most=2**48)
    reserved_bytes: int = parameter(0, "B", "assumed", "Code and stacks on a tile", zero=True, most=2**48)
    clock_ghz: float = parameter(1.325, "GHz", "published", "Clock")
    exchange_bytes: float = parameter(4.0, "B/cycle", "published", "What a tile can send, and receive")
    sync_cycles: int = parameter(90, "cycles", "published", "A barrier on one chip", zero=True)
    link_sync_cycles: int = parameter(1000, "cycles", "assumed", "What several chips add to a barrier", zero=True)
    link_gbps: float = parameter(14.6, "GB/s", "published", "One link, each way")
    rung_links: int = parameter(6, "", "published", "Links between the two chips of a pair")
    rail_links: int = parameter(2, "", "assumed", "Links from a chip to its like in the next pair")
    host_gbps: float = parameter(25.0, "GB/s", "assumed", "From the host to a pair of chips; only projections use it")
    tile_flops: float = parameter(32.0, "FLOP/cycle", "derived", "Dense float32 rate of a tile")
    memory_bytes: float = parameter(8.0, "B/cycle", "assumed", "Memory rate of a tile in dense work and glue")
    nonzero_cycles: float = parameter(2.0, "cycles", "derived", "The least that an edge costs, as in SpMV")
    vector_cycles: float = parameter(3.0, "cycles", "derived", "An operation or multiply-add on four columns")
    row_cycles: float = parameter(20.0, "cycles", "derived", "Starting and ending a row", zero=True)
    function_cycles: float = parameter(3.0, "cycles", "assumed", "A transcendental function or a random number")

    @property
    def all_tiles(self) -> int:
        return self.ipus * self.tiles

    @property
    def hertz(self) -> float:
        return self.clock_ghz * 1e9

    @property
    def barrier_cycles(self) -> int:
        return self.sync_cycles + self.link_sync_cycles * (self.ipus > 1)

    @property
    def bandwidth(self) -> float:
        return self.all_tiles * self.memory_bytes * self.hertz

    @property
    def flops(self) -> float:
        return self.all_tiles * self.tile_flops * self.hertz
