"""The lists that kernels follow through a graph, and the cost model that chooses how to make them.

Counting takes three kernels. Sorting takes some forty operations, and gives a fixed order of summation and warps whose
rows end together. A mini-batch would not repay that, so a small graph is sorted only once it has been used for a while.
"""

from __future__ import annotations

from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from fusedgnn.backends.cuda import runtime
from fusedgnn.graph.device import LARGE, Work, device_rows, device_work, hub_bounds
from fusedgnn.graph.structure import Structure

RUNS_TO_REPAY = 64  # programs; more than one step of a deep model runs
SEGMENT = 128  # of counted lists. Stages share one order of the edges, so it cannot follow their schedules
_BLOCK, _WARPS = 512, 4


class Sweep(NamedTuple):
    neighbours: Tensor
    edge_ids: Tensor
    degrees: Tensor
    work: Work
    hubs: Work


class Plan:
    """Serves one run of a program, whose stages must all see the edges in the same order."""

    def __init__(self, structure: Structure, settled: bool = False) -> None:
        self.structure = structure
        #: Whether the graph has been used enough to be worth a wait for the device.
        self.is_settled = settled or structure.runs > RUNS_TO_REPAY
        edges = structure.stored
        countable = type(structure) is Structure and isinstance(edges, Tensor) and edges.is_contiguous()
        small = max(structure.num_edges, structure.num_sources, structure.num_targets) < LARGE
        in_order = structure.in_order or structure.is_moved or torch.are_deterministic_algorithms_enabled()
        self.is_sorted = self.is_settled or in_order or not (countable and small)
        self._sweeps: dict[tuple[str, int], Sweep] = {}

    def sweep(self, side: str, segment: int) -> Sweep:
        structure, key = self.structure, (side, segment if self.is_sorted else SEGMENT)
        if key not in self._sweeps:
            if self.is_sorted:
                rows = device_rows(structure, side)
                found = Sweep(rows.neighbours, rows.edge_ids, rows.degrees, *device_work(structure, side, segment))
            else:
                found = structure.derived(("counted", side), lambda: _counted(structure, side))
            self._sweeps[key] = found
        return self._sweeps[key]

    def degrees(self, side: str) -> Tensor:
        return (device_rows(self.structure, side) if self.is_sorted else self.sweep(side, SEGMENT)).degrees


def _counted(structure: Structure, side: str) -> Sweep:
    kernels, device = import_module("fusedgnn.backends.cuda.plan_kernels"), structure.device
    edges, count, given = structure.num_edges, structure.count(side), structure.stored.shape[1]
    most_hubs, segments = hub_bounds(edges, count, SEGMENT)
    sizes = [3, *[count] * 2, *[edges] * 3, *[segments + count] * 3, *[most_hubs] * 3]
    sizes = [size + 4 - size % 4 for size in sizes]  # Triton compiles a kernel again for each alignment
    arrays = torch.full((sum(sizes),), -1, dtype=torch.int32, device=device).split_with_sizes(sizes)
    counters, degrees, first_pieces, ranks, neighbours, edge_ids = arrays[:6]
    work, hubs, loops = arrays[6:9], arrays[9:], structure.loops
    ends = structure.stored, given, edges, *((given, 0) if side == "target" else (0, given))
    of_edges = segments, degrees, ranks, first_pieces, *work, neighbours, edge_ids
    for kernel, items, arguments in (
        (kernels.count_edges, edges, (*ends, degrees, ranks, loops)),
        (kernels.place_rows, count, (count, segments, counters, degrees, first_pieces, *work, *hubs, SEGMENT)),
        (kernels.place_edges, edges, (*ends, *of_edges, loops, SEGMENT)),
    ):
        if items:
            runtime.launch(kernel, (-(-items // _BLOCK),), (*arguments, _BLOCK), device, _WARPS)
    lists = Work._make((*work, segments + count, segments)), Work._make((*hubs, most_hubs, 0))
    return Sweep(neighbours, edge_ids, degrees, *lists)
