"""Whether passes fit the tiles, and if not, on how many IPUs they would."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from fusedgnn.graph.structure import Structure
from fusedgnn.partition import Partition
from fusedgnn.program.expr import Domain
from fusedgnn.sim.ipu.blocks import Census, Flow, Loads, distinct, ends_of, far_side, take_census
from fusedgnn.sim.ipu.demand import Demand
from fusedgnn.sim.ipu.device import Ipu
from fusedgnn.sim.ipu.placement import Method, count_nodes, place

MOST_IPUS = 256  # the search for enough of them ends here

Demands = Mapping[Structure, Iterable[Demand]]


class DoesNotFit(ValueError):
    """A tile would need more memory than it has.

    Attributes:
        tile: The fullest tile, counted over all chips.
        needed: Its need in bytes.
        ipus: A number of IPUs on which the same operations fit; None if there is none.
    """

    def __init__(self, message: str, tile: int = 0, needed: int = 0, ipus: int | None = None) -> None:
        super().__init__(message)
        self.tile, self.needed, self.ipus = tile, needed, ipus


@dataclass(frozen=True)
class Setup:
    """A device, and how graphs are cut and stored on it."""

    device: Ipu
    method: Method
    storage: str

    def census(self, structure: Structure, side: Domain) -> Census:
        return take_census(structure, side, place(structure, self.device, self.method), self.device)

    def tile_bytes(self, demand: Demand, loads: Loads, storage: str | None = None) -> np.ndarray:
        return demand.tile_bytes(loads, storage or self.storage) + self.device.reserved_bytes

    def on(self, ipus: int) -> "Setup":
        """A given partition is for one number of tiles, so the default method takes its place."""
        method = None if isinstance(self.method, Partition) else self.method
        return Setup(self.device.replace(ipus=ipus), method, self.storage)

    def fits(self, demands: Demands) -> bool:
        for structure, passes in demands.items():
            for side in {demand.side for demand in passes}:
                loads = self.census(structure, side).loads
                if any(self.tile_bytes(d, loads).max() > self.device.tile_bytes for d in passes if d.side is side):
                    return False
        return True

    def least_ipus(self, demand: Demand, rows: int, columns: int, edges: int) -> int:
        """A lower bound, which counts no halo."""
        return -(-demand.data_bytes(rows, columns, edges) // (self.device.tiles * self.device.tile_bytes))

    def oversized_row(self, structure: Structure, demand: Demand) -> str:
        """Names a row that overfills any tile that holds it; empty if there is none."""
        needs = self.tile_bytes(demand, _single_rows(structure, demand.side))
        if not len(needs) or needs.max() <= self.device.tile_bytes:
            return ""
        return f"node {needs.argmax()} with its edges and neighbours alone needs {format_bytes(needs.max())}"

    def describe_tile(self, tile: int, needed: int) -> str:
        chip, within = divmod(tile, self.device.tiles)
        room = self.device.tile_bytes
        return f"tile {within} of IPU {chip} needs {needed:,} bytes ({format_bytes(needed)}), but has {room:,}"

    def misfit(self, operation: str, tile: int, needed: int, demands: Demands) -> DoesNotFit:
        ipus, advice = self._advice(demands)
        problem = f"{operation} does not fit {counted_ipus(self.device.ipus)}: {self.describe_tile(tile, needed)}"
        return DoesNotFit(f"{problem}; {advice}", tile, needed, ipus)

    def _advice(self, demands: Demands) -> tuple[int | None, str]:
        least = self.device.ipus + 1
        for structure, passes in demands.items():
            for demand in passes:
                if row := self.oversized_row(structure, demand):
                    return None, f"no number of IPUs would do, since {row}"
                least = max(least, self.least_ipus(demand, *counts_of(structure, demand.side)))
        # More tiles than nodes change nothing.
        most = max(min(MOST_IPUS, -(-max(map(count_nodes, demands)) // self.device.tiles)), self.device.ipus + 1)
        ipus = fewest(lambda count: self.on(count).fits(demands), least, min(most, MOST_IPUS))
        if ipus is None:
            return None, f"no number of IPUs that was tried would do, up to {min(most, MOST_IPUS)}"
        given = ", with the default partition" if isinstance(self.method, Partition) else ""
        return ipus, f"{ipus} IPUs would do (ipus={ipus}{given})"


def format_bytes(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:,.1f} {'KMGT'[power - 1]}iB" if power else f"{size:.0f} B"


def counted_ipus(ipus: int) -> str:
    return "1 IPU" if ipus == 1 else f"{ipus:,} IPUs"


def counts_of(structure: Structure, side: Domain) -> tuple[int, int, int]:
    """Rows, columns, and the edges that are present."""
    return structure.count(side), structure.count(far_side(side)), structure.layout(side).num_edges


def fewest(fits: Callable[[int], bool], least: int, most: int) -> int | None:
    """A count that was tried and fits, while the one below does not or is under `least`."""
    if least > most:
        return None
    failing, enough = least - 1, least
    while not fits(enough):
        if enough == most:
            return None
        failing, enough = enough, min(2 * enough, most)
    while enough - failing > 1:
        middle = (enough + failing) // 2
        failing, enough = (failing, middle) if fits(middle) else (middle, enough)
    return enough


def _single_rows(structure: Structure, side: Domain) -> Loads:
    """Every row as if on a tile of its own, with nothing else but the far nodes that it reads."""

    def build() -> Loads:
        near, far, _ = ends_of(structure, side)
        rows, columns = structure.count(side), np.int64(max(structure.count(far_side(side)), 1))
        degrees = np.bincount(near, minlength=rows)
        neighbours = np.bincount(distinct(near * columns + far) // columns, minlength=rows)
        nothing = Flow(np.zeros(1), np.zeros(1), np.zeros((1, 1)))
        return Loads(np.ones(1, np.int64), neighbours, degrees, degrees, nothing, nothing)

    return structure.derived(("ipu rows", side), build)
