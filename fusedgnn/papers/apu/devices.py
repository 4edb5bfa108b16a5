"""The paper's three processors (its Table 1) as back ends: the CPU's kernels give the results, and a model the time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
from torch import Tensor

from fusedgnn.backends.cpu import CpuBackend
from fusedgnn.backends.hybrid.member import SharesMemory
from fusedgnn.backends.protocol import Job, Tensors
from fusedgnn.backends.search import Frontier
from fusedgnn.graph.layout import Layout
from fusedgnn.papers.gpu_model import Gpu, missing
from fusedgnn.sim.devices import Device, parameter

EDGE_BYTES = 16  # of a copy to the device: the paper's 2^25 directed edges take 500 MB
Kernel = Callable[[np.ndarray], float]  # from the degrees of the nodes that it visits, to seconds


@dataclass(frozen=True, kw_only=True)
class Cpu(Device):
    name = "cpu"
    cores: int = parameter(4, "", "published", "Cores")
    clock_ghz: float = parameter(4.0, "GHz", "published", "Clock")
    node_cycles: float = parameter(100.0, "cycles", "assumed", "An OpenCL work item and its loop")
    edge_cycles: float = parameter(8.0, "cycles", "assumed", "An edge whose far node is in the cache")
    miss_ns: float = parameter(20.0, "ns", "assumed", "A miss of 80 ns, with four in flight")
    cache_mb: float = parameter(4.0, "MiB", "assumed", "L2")
    launch_us: float = parameter(10.0, "us", "assumed", "To start a kernel and wait for it")

    def seconds(self, degrees: np.ndarray, nodes: int, *, copies: int = 1, slowdown: float = 1) -> float:
        edge = self.edge_cycles / self.clock_ghz + self.miss_ns * missing(self.cache_mb, copies * nodes)
        work = len(degrees) * self.node_cycles / self.clock_ghz + float(degrees.sum()) * edge
        return 1e-6 * self.launch_us + 1e-9 * slowdown * copies * work / self.cores


CPU, INTEGRATED, DISCRETE = Cpu(), Gpu(), Gpu(units=6, memory_gbps=55.6, link_gbps=5.8)
GPUS = {"iGPU": INTEGRATED, "dGPU": DISCRETE}


def kernels(nodes: int, copies: int, slowdown: float = 1) -> dict[str, Kernel]:
    """The GPUs read the edges from the host's memory. `slowdown` is the CPU's."""
    on_gpus = {name: partial(gpu.seconds, nodes=nodes, copies=copies, zero_copy=True) for name, gpu in GPUS.items()}
    return {"CPU": partial(CPU.seconds, nodes=nodes, copies=copies, slowdown=slowdown), **on_gpus}


class Modelled(SharesMemory):
    """A member of a hybrid, on one graph. It is charged for top-down levels and for passes over the targets."""

    differentiable = False

    def __init__(self, name: str, kernel: Kernel, out_degrees: np.ndarray) -> None:
        self.name, self._kernel, self._out_degrees = name, kernel, out_degrees
        self._seconds = 0.0

    def report(self) -> SimpleNamespace:
        return SimpleNamespace(seconds=self._seconds)

    def run(self, job: Job, operands: Tensors) -> list[Tensor]:
        self.ran_rows(job.structure.layout("target"))
        return CpuBackend().run(job, operands)

    def ran_rows(self, layout: Layout) -> None:
        self._seconds += self._kernel(np.diff(layout.offsets))

    def ran_level(self, frontier: Frontier) -> None:
        self._seconds += self._kernel(self._out_degrees[np.sort(frontier.nodes.numpy())])
