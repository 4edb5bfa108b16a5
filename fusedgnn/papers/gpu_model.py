"""The time of a kernel that gives each node to a few threads of a GPU, from the degrees that it meets."""

from dataclasses import dataclass

import numpy as np

from fusedgnn.sim.devices import Device, parameter

LINE = 64  # bytes
STATE = 4  # bytes of a node's rank or level


def missing(cache_mb: float, nodes: float) -> float:
    """The share of random reads of the nodes' state that a cache does not serve."""
    return max(1 - cache_mb * 2**20 / (STATE * nodes), 0)


@dataclass(frozen=True, kw_only=True)
class Gpu(Device):
    """Of AMD's GCN family, as in both papers. The defaults are the APU's."""

    name = "gpu"
    units: int = parameter(8, "", "published", "Compute units")
    memory_gbps: float = parameter(21.5, "GB/s", "published", "Reading its own memory")
    link_gbps: float = parameter(8.0, "GB/s", "published", "Reading the host's memory")
    wavefront: int = parameter(64, "", "published", "Threads in step")
    resident: int = parameter(40, "", "assumed", "Wavefronts in flight on a unit")
    step_ns: float = parameter(500.0, "ns", "assumed", "A wavefront's read of edges, then of their nodes' state")
    cache_mb: float = parameter(0.5, "MiB", "assumed", "L2")
    launch_us: float = parameter(50.0, "us", "assumed", "To start a kernel and wait for it")

    def seconds(
        self, degrees: np.ndarray, nodes: int, *, lanes: int = 1, zero_copy: bool = False, copies: int = 1
    ) -> float:
        """The longest of four bounds: its memory, the link, all wavefronts' steps, and the slowest wavefront's.

        `degrees` are the edges read at each node, in order, by `lanes` threads. Each such read fetches whole lines, so
        a lone thread wastes most of one. The graph stands for one that is `copies` times as large.
        """
        steps = -(-degrees // lanes)
        wavefronts = (
            np.maximum.reduceat(steps, np.arange(0, len(steps), self.wavefront // lanes)) if len(steps) else steps
        )
        edges = copies * (LINE * float(steps.sum()) * -(-4 * lanes // LINE) + 8 * len(steps))
        state = copies * LINE * float(degrees.sum()) * missing(self.cache_mb, copies * nodes)
        return 1e-6 * self.launch_us + 1e-9 * max(
            (state + edges * (not zero_copy)) / self.memory_gbps,
            edges * zero_copy / self.link_gbps,
            copies * float(wavefronts.sum()) * self.step_ns / (self.units * self.resident),
            float(steps.max(initial=0)) * self.step_ns,
        )
