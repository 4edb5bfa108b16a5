"""The simulated SpMMs of figures 5 to 8. Each has the node's parameters, but for those that it sweeps."""

from functools import cache
from typing import Any

import torch

from fusedgnn.papers.piuma.machines import Shape, loaded, stand_in
from fusedgnn.sim import OGB_GRAPHS, Piuma, Run, simulate_spmm

CORES = (1, 2, 4, 8, 16, 32)
WIDTHS = (8, 64, 256)
EXTREME_WIDTHS = (8, 256)
DIE_CORES = (2, 4, 8)
LATENCIES = (45, 90, 180, 360, 720)
BANDWIDTHS = (0.25, 0.5, 1, 2, 4)
THREADS = (1, 2, 4, 8, 16)

_EDGES, _QUICK_EDGES = 6_200_000, 6000  # with fewer, the hubs load some slices far more than others
_SAMPLE_PER_CORE = 8000


class Sweeps:
    """Runs on the user's graph, or on a stand-in for products."""

    def __init__(self, source: str | None, quick: bool, node: Piuma) -> None:
        if source is None:
            nodes, edges = OGB_GRAPHS["products"]
            self.graph = stand_in("communities", nodes, edges, _QUICK_EDGES if quick else _EDGES)
            self.name = "a power-law graph, extrapolated to the size of products"
        else:
            self.graph, self.name = loaded(source), f"`{source}`"
            nodes, edges = self.graph.num_targets, self.graph.num_edges
            if not edges:
                raise ValueError(f"{source} has no edges")
        self.shape, self.quick, self.node = Shape(nodes, edges, self.graph), quick, node
        self._simulated = cache(self._simulate)

    def run(self, width: int, cores: int, kernel: str = "dma", parallel: str = "edge", **changes: Any) -> Run:
        return self._simulated(width, self.node.replace(cores=cores, **changes), kernel, parallel)

    def at_bandwidth(self, width: int, cores: int, factor: float) -> Run:
        return self.run(width, cores, dram_gbps=self.node.dram_gbps * factor)

    def kept(self, width: int, latency: int, cores: int = 8, threads: int = 16) -> float:
        """Throughput at a DRAM latency, as a share of that at the least."""
        slow, fast = (self.run(width, cores, threads=threads, dram_latency_ns=ns) for ns in (latency, LATENCIES[0]))
        return slow.gflops / fast.gflops

    def _simulate(self, width: int, device: Piuma, kernel: str, parallel: str) -> Run:
        # A sample of 1 is raised to the least that reaches a steady state.
        is_slow = kernel == "unrolled" or device.cores > 2 * CORES[-1]
        per_core = _SAMPLE_PER_CORE * (4 if width < WIDTHS[1] else 1)  # narrow samples err most, and cost least
        sample = 1 if is_slow or self.quick else per_core * max(device.cores, 4)
        scale = self.shape.edges / self.graph.num_edges
        options: dict[str, Any] = {"kernel": kernel, "parallel": parallel, "sample": sample, "scale": max(scale, 1)}
        return simulate_spmm(self.graph, width, device, dtype=torch.float64, **options)
