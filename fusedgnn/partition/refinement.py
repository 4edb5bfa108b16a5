"""The annealing in `csrc/runtime/refine.c`, and the bounds that it works within."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import numpy as np

from fusedgnn.graph import Graph, internal
from fusedgnn.graph.layout import pointer
from fusedgnn.native import ffi, runtime
from fusedgnn.partition.footprint import Footprint
from fusedgnn.partition.plan import Partition
from fusedgnn.partition.topology import Topology

# Temperatures, in entries. Heat reshapes a mesh's parts, but loses the bottlenecks that METIS finds in a road map.
HOT = 2.5
COLD = 0.4
TRIAL = 1 / 8  # of the work
_UNBOUNDED = 2**62
LOG = logging.getLogger("fusedgnn.partition")


@dataclass(frozen=True)
class Problem:
    graph: Graph
    topology: Topology
    weights: np.ndarray
    imbalance: float | None  # None leaves the loads free
    group: int  # a node stays within its run of this many parts
    effort: float
    footprint: Footprint
    grid: Topology | None = None  # that the parts are mapped onto; `topology` then has one level
    memory_limit: int | None = None

    def refined(self, assignment: np.ndarray, temperature: float, share: float, seed: int) -> Partition:
        """Anneal with a `share` of the work that the graph deserves."""
        layout, topology, bytes_of = internal.structure(self.graph).layout("target"), self.topology, self.footprint
        least, most = self._bounds(assignment)
        spans, costs = np.array(topology.spans, np.int64), np.array(topology.relative_costs)
        graph = *map(pointer, (layout.offsets, layout.neighbours, self.weights)), layout.num_rows
        parts = topology.num_parts, pointer(least), pointer(most), self.group
        links = len(spans), pointer(spans), pointer(costs)
        limit = _UNBOUNDED if self.memory_limit is None else min(self.memory_limit, _UNBOUNDED)
        memory = bytes_of.per_edge, bytes_of.per_node, bytes_of.per_halo, limit
        problem = ffi().new("fg_partition_problem *", (*graph, *parts, *links, *memory))
        result, work = assignment.astype(np.int32), int(min(share * self._work(), _UNBOUNDED))
        if runtime().fg_refine_partition(problem, temperature, work, seed % 2**64, pointer(result)):
            raise MemoryError(f"not enough memory to refine a partition of {layout.num_edges} edges")
        refined = Partition.from_assignment(self.graph, result, topology)
        if LOG.isEnabledFor(logging.INFO):
            LOG.info("  annealed: largest volume %s", f"{int(refined.part_volumes.max()):,}")
        return refined

    def is_balanced(self, assignment: np.ndarray) -> bool:
        loads, (least, most) = self._loads(assignment), self._bounds(assignment)
        return bool(np.all((least <= loads) & (loads <= most)))

    def _work(self) -> float:
        """In edges visited. Like METIS's time it grows with the graph and with the parts, but less once it is long."""
        size = self.graph.num_edges + 4 * self.graph.num_targets
        work = 18 * size + 70_000 * self.topology.num_parts
        return self.effort * min(work, 8 * 10**7 + 4 * size)

    def _loads(self, assignment: np.ndarray) -> np.ndarray:
        return np.bincount(assignment, self.weights, self.topology.num_parts)

    def _bounds(self, assignment: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Strictly within the imbalance of the mean load of each part's group, or else the integers next to it."""
        mean = self._loads(assignment).reshape(-1, self.group).mean(1).repeat(self.group)
        if self.imbalance is None:
            return np.zeros(len(mean), np.int64), np.full(len(mean), _UNBOUNDED)
        least = np.minimum(np.floor(mean * (1 - self.imbalance)) + 1, np.floor(mean))
        most = np.maximum(np.ceil(mean * (1 + self.imbalance)) - 1, np.ceil(mean))
        return least.astype(np.int64), most.astype(np.int64)
