"""The `ipu` back end."""

import dataclasses
import weakref
from functools import partial
from typing import Any, NamedTuple

import torch

from fusedgnn import compat
from fusedgnn.backends.passwise import run_passes
from fusedgnn.backends.protocol import Job, Tensors
from fusedgnn.graph.structure import Structure
from fusedgnn.ops.run import check_choice
from fusedgnn.partition import METHODS, Partition
from fusedgnn.program.expr import Domain
from fusedgnn.sim.backend import SimulatedBackend
from fusedgnn.sim.bandwidth import Traffic
from fusedgnn.sim.ipu.blocks import Blocks
from fusedgnn.sim.ipu.demand import FORMATS, INDEX_BYTES, Demand
from fusedgnn.sim.ipu.device import Ipu
from fusedgnn.sim.ipu.fitting import Setup
from fusedgnn.sim.ipu.ledger import Entry, Ledger, Tiles
from fusedgnn.sim.ipu.placement import Method, place
from fusedgnn.sim.ipu.supersteps import dense_seconds, parameter_cycles
from fusedgnn.sim.report import Report

_OVERFULL = "The run did not fit the tiles. These figures are those of tiles with enough memory."


class _Overflow(NamedTuple):
    needed: int
    tile: int
    operation: str


class IpuBackend(SimulatedBackend[Ipu]):
    """Computes each pass from the tiles' local blocks and halos, and accounts for its cycles, memory and messages.

    If a pass overfills a tile, `DoesNotFit` is raised once the operations that follow are known too, so that it can
    name a number of IPUs that is enough for them all: on leaving the block, from `report`, or when a new training
    step begins.

    Args:
        device: The parameters. Others are given by name, as in `ipus=2`.
        partition: A method of `fg.partition.partition`, or a `Partition` with a part for every tile. The default is
            METIS where it is installed, and blocks elsewhere.
        format: How tiles store their edges: "csr" or "ellpack".
    """

    name = "ipu"

    def __init__(
        self, device: Ipu | None = None, *, partition: Method = None, format: str = "csr", **parameters: Any
    ) -> None:
        if device is not None and not isinstance(device, Ipu):
            raise ValueError(f"device must be an Ipu, not {type(device).__name__}")
        device = (device or Ipu()).replace(**parameters)
        check_choice("format", format, FORMATS)
        if not isinstance(partition, Partition | None):
            check_choice("partition", partition, METHODS)
        if isinstance(partition, Partition) and partition.num_parts != device.all_tiles:
            raise ValueError(f"the partition has {partition.num_parts} parts, but there are {device.all_tiles} tiles")
        self._setup = Setup(device, partition, format)
        self._demands: weakref.WeakKeyDictionary[Structure, set[Demand]] = weakref.WeakKeyDictionary()
        self._overflows: dict[Structure, _Overflow] = {}  # not raised yet; they keep their graphs alive
        self._in_backward = False
        super().__init__(device)

    def reset(self) -> None:
        super().reset()
        self._ledger = Ledger(self._setup)

    def report(self) -> Report:
        """The cost of everything since the last `reset`."""
        self._raise_overflow()
        return super().report()

    def tiles(self) -> Tiles:
        """Each tile's memory and communication volumes since the last `reset`."""
        with self._lock:
            return self._ledger.tiles()

    def message_sizes(self) -> dict[str, dict[int, int]]:
        """For "within_chips" and "across_chips", how many messages had each size in bytes."""
        with self._lock:
            return {reach: dict(sorted(sizes.items())) for reach, sizes in self._ledger.sizes.items()}

    def details(self) -> dict[str, Any]:
        return self._ledger.details()

    def dense_seconds(self, traffic: Traffic) -> float:
        return dense_seconds(self.device, traffic)

    @torch.compiler.disable  # inside a compiled function, Dynamo would trace the simulator itself
    def simulate(self, job: Job, operands: Tensors) -> list[torch.Tensor]:
        was_in_backward, self._in_backward = self._in_backward, compat.graph_task() >= 0
        if was_in_backward and not self._in_backward:
            self._raise_overflow()
        costs: list[tuple[float, Traffic]] = []
        outputs = run_passes(job, operands, partial(self._run_pass, job.program.name, costs))
        traffic = Traffic(*(sum(each[field] for _, each in costs) for field in range(len(Traffic._fields))))
        self.charge("sparse", job.program.name, sum(seconds for seconds, _ in costs), traffic)
        if not self._blocks:
            self._raise_overflow()
        return outputs

    def _run_pass(
        self, name: str, costs: list[tuple[float, Traffic]], side: Domain, job: Job, operands: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        structure, setup, demand = job.structure, self._setup, Demand.of(side, job, operands)
        job = job._replace(program=dataclasses.replace(job.program, name=name))
        if side is Domain.PARAM:
            self._ledger.add_cycles(cycles := parameter_cycles(self.device, demand))
            costs.append((cycles.seconds(self.device), demand.work.traffic(1, 0)))
            return self.host.run(job, operands)

        placement = self.remembered(structure, "placement", lambda: place(structure, self.device, setup.method))
        census = self.remembered(structure, ("census", side), lambda: setup.census(structure, side))
        entry = self.remembered(structure, demand, lambda: Entry.of(setup, demand, census))
        self._demands.setdefault(structure, set()).add(demand)
        self._ledger.add(entry, placement.method)
        traffic = demand.work.traffic(structure.count(side), int(census.loads.edges.sum()), INDEX_BYTES, INDEX_BYTES)
        costs.append((entry.cycles.seconds(self.device), traffic))

        needs = entry.memory[FORMATS.index(setup.storage)]
        if needs.max() > self.device.tile_bytes:
            overflow = _Overflow(int(needs.max()), int(needs.argmax()), name)
            self._overflows[structure] = max(overflow, self._overflows.get(structure, overflow))
            self.note(_OVERFULL)
        if self._overflows:  # the run goes on only to learn its needs, and halos that large might exhaust the host
            return self.host.run(job, operands)
        blocks = self.remembered(structure, ("blocks", side), lambda: Blocks(structure, side, placement))
        return blocks.run(self.host, job, operands)

    def _raise_overflow(self) -> None:
        with self._lock:
            overflows, self._overflows = self._overflows, {}
            if overflows:
                needed, tile, operation = max(overflows.values())
                raise self._setup.misfit(operation, tile, needed, dict(self._demands))

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if error[0] is None and not self._blocks:
            self._raise_overflow()
