"""The cycles of a pass. In a superstep all tiles sync, exchange and compute, and each phase waits for the slowest."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fusedgnn.program.expr import Domain
from fusedgnn.sim.bandwidth import Traffic, roofline_seconds
from fusedgnn.sim.ipu.blocks import Flow, Loads
from fusedgnn.sim.ipu.demand import Demand
from fusedgnn.sim.ipu.device import Ipu
from fusedgnn.sim.work import Operation

_LANES = 4
_SUMS = ("add", "reduce.sum", "fold.sum")


class Cycles(NamedTuple):
    supersteps: int
    compute: float
    sync: float
    exchange: float

    def seconds(self, device: Ipu) -> float:
        return (self.compute + self.sync + self.exchange) / device.hertz


def pass_cycles(device: Ipu, demand: Demand, loads: Loads, storage: str) -> Cycles:
    work = demand.work
    per_edge = sum(max(device.nonzero_cycles, _arithmetic(device, sweep.operations)) for sweep in work.sweeps)
    per_row = device.row_cycles * len(work.sweeps) + _arithmetic(device, work.row_operations)
    compute = float(np.max(per_edge * (loads.edges if storage == "csr" else loads.slots) + per_row * loads.rows))

    fetched, returned = moved_edge_bytes(demand)
    exchanges = [_exchange(device, [(loads.halo, demand.column), (loads.cut, fetched)])]
    if returned and loads.cut.sent.any():
        exchanges.append(_exchange(device, [(loads.cut.reversed(), returned)]))
    if demand.summed and device.all_tiles > 1:  # each tile sums a slice of every partial sum, and then shares it
        exchanges += [_exchange(device, [(_slices(device), demand.summed)])] * 2
    return Cycles(len(exchanges), compute, len(exchanges) * device.barrier_cycles, sum(exchanges))


def parameter_cycles(device: Ipu, demand: Demand) -> Cycles:
    """A pass without rows, which every tile repeats on its own copy of the parameters."""
    return Cycles(1, _arithmetic(device, demand.work.row_operations), device.barrier_cycles, 0.0)


def dense_seconds(device: Ipu, traffic: Traffic) -> float:
    """One superstep, spread evenly over the tiles."""
    return roofline_seconds(device, traffic) + device.barrier_cycles / device.hertz


def moved_edge_bytes(demand: Demand) -> tuple[int, int]:
    """Edge data lives with its target, so a pass over sources fetches, and returns, that of the cut edges."""
    return (demand.edge_read, demand.edge_written) if demand.side is Domain.SOURCE else (0, 0)


def _arithmetic(device: Ipu, operations: Iterable[Operation]) -> float:
    operations = list(operations)
    sums = Counter(each.values for each in operations if each.op in _SUMS)
    cycles = 0.0
    for each in operations:
        if each.op == "mul" and sums[each.values]:  # half of a multiply-add
            sums[each.values] -= 1
        elif each.transcendental:
            cycles += device.function_cycles * each.values
        else:
            cycles += 1 if each.values == 1 else device.vector_cycles * math.ceil(each.values / _LANES)
    return cycles


def _slices(device: Ipu) -> Flow:
    """A reduce-scatter of one item: first within each chip, then between the chips."""
    share = np.array([1 - 1 / device.all_tiles])
    return Flow(share, share, np.full((device.ipus, device.ipus), 1 / device.ipus))


def _exchange(device: Ipu, flows: list[tuple[Flow, int]]) -> float:
    """The busiest tile's port or the busiest link, whichever takes longer. Each flow comes with an item's bytes."""
    sent, received, between_chips = (np.sum([flow[i] * size for flow, size in flows], axis=0) for i in range(3))
    port = max(sent.max(), received.max()) / device.exchange_bytes
    return float(max(port, busiest_link(device, between_chips) / device.link_gbps * device.clock_ghz))


def busiest_link(device: Ipu, between_chips: np.ndarray) -> float:
    """The most bytes on one link in one direction.

    Chips 2k and 2k + 1 are the k-th rung of a ladder. A message follows its sender's rail, and then crosses the
    receiver's rung if it must. Parallel links share their load evenly.
    """
    rungs = (device.ipus + 1) // 2
    traffic = np.pad(between_chips, (0, device.ipus % 2)).reshape(rungs, 2, rungs, 2)
    across = max(traffic[:, rail, :, 1 - rail].sum(0).max() for rail in (0, 1))
    along = 0.0
    for rail in traffic.sum(3).transpose(1, 0, 2):
        for one_way in (np.triu(rail, 1), np.tril(rail, -1).T):
            along = max(along, np.cumsum(one_way.sum(1) - one_way.sum(0)).max())
    return max(across / device.rung_links, along / device.rail_links)
