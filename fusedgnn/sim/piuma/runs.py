"""Simulate passes on a graph, and say what the counters mean."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fusedgnn.graph import Graph, internal
from fusedgnn.graph.structure import Structure
from fusedgnn.ops.run import FLOATS, check_choice, check_graph
from fusedgnn.program import catalogue
from fusedgnn.program.expr import Domain
from fusedgnn.sim.bandwidth import Traffic, memory_seconds
from fusedgnn.sim.devices import Piuma
from fusedgnn.sim.piuma.engine import Rows, counter_type, machine_of, run_script
from fusedgnn.sim.piuma.scripts import Account, scripts_for
from fusedgnn.sim.work import Work, program_work

KERNELS = ("dma", "unrolled")
PARALLELISMS = ("edge", "vertex")


@dataclass(frozen=True)
class Method:
    """How a pass is run and simulated."""

    kernel: str = "dma"
    parallel: str = "edge"
    sample: int | None = None

    def __post_init__(self) -> None:
        check_choice("kernel", self.kernel, KERNELS)
        check_choice("parallel", self.parallel, PARALLELISMS)
        if self.sample is not None:
            _check_count("sample", self.sample)


def checked_device(device: Piuma | None) -> Piuma:
    if not isinstance(device, Piuma | None):
        raise ValueError(f"device must be a Piuma, not {type(device).__name__}")
    return device or Piuma()


def _check_count(name: str, value: Any) -> None:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or not 0 < value < 2**31:
        raise ValueError(f"{name} must be a positive integer below 2^31, not {value!r}")


@dataclass(frozen=True, eq=False)
class Run:
    """Simulated launches on PIUMA.

    Attributes:
        device: The parameters that were simulated.
        traffic: The bytes and operations of the bandwidth model.
        launches: How many; a pass takes one for each sweep over its edges.
        sampled: Whether any was extrapolated from some of its edges.
    """

    device: Piuma
    traffic: Traffic
    launches: int
    sampled: bool
    _counters: np.ndarray

    def __add__(self, other: Run) -> Run:
        traffic = Traffic(*(ours + theirs for ours, theirs in zip(self.traffic, other.traffic, strict=True)))
        launches, sampled = self.launches + other.launches, self.sampled or other.sampled
        return Run(self.device, traffic, launches, sampled, self._counters + other._counters)

    def _count(self, name: str) -> Any:
        return self._counters.view(counter_type())[name][0].tolist()

    @property
    def cycles(self) -> float:
        """From the first instruction to the end of the last access, without the cost of launching."""
        return self._count("cycles")

    @property
    def seconds(self) -> float:
        """The whole time."""
        return (self.cycles / self.device.clock_ghz + self.launches * self.device.launch_ns) * 1e-9

    @property
    def gflops(self) -> float:
        """Throughput."""
        return _ratio(self.traffic.flops, self.seconds) * 1e-9

    @property
    def model_fraction(self) -> float:
        """The throughput as a fraction of the bandwidth model's."""
        return _ratio(memory_seconds(self.device, self.traffic), self.seconds)

    @property
    def non_zero_latency_ns(self) -> float:
        """The mean wait for a read of an edge's index or weight."""
        spent, waits = (self._count(name)[Account.NON_ZEROS] for name in ("spent", "waits"))
        return _ratio(spent, waits) / self.device.clock_ghz

    @property
    def thread_time(self) -> dict[str, float]:
        """Where the threads' time goes, as fractions that add up to 1."""
        device, spent = self.device, self._count("spent")
        total = max(self.cycles * device.cores * device.pipelines * device.threads, sum(spent))
        shares = {account.name.lower(): _ratio(spent[account], total) for account in Account}
        return shares | {"idle": max(1 - sum(shares.values()), 0.0)}

    def as_dict(self) -> dict[str, Any]:
        """All figures, ready for JSON."""
        device, count = self.device, self._count
        core_cycles, dies = self.cycles * device.cores, -(-device.cores // device.die_cores)
        busy = {
            "dram": _ratio(count("slice_busy"), core_cycles),
            "busiest_slice": _ratio(count("busiest_slice"), self.cycles),
            "dma_engines": _ratio(count("engine_busy"), core_cycles),
            "pipelines": _ratio(count("instructions"), core_cycles * device.pipelines),
            "links": _ratio(count("link_bytes"), self.cycles * dies * machine_of(device)["link_rate"]),
        }
        return {
            "seconds": self.seconds,
            "gflops": self.gflops,
            "model_fraction": self.model_fraction,
            "bandwidth_gbps": _ratio(count("served_read") + count("served_written"), self.seconds) * 1e-9,
            "bytes_read": round(count("served_read")),
            "bytes_written": round(count("served_written")),
            "non_zero_latency_ns": self.non_zero_latency_ns,
            "launches": self.launches,
            "sampled": self.sampled,
            "busy": {name: min(share, 1.0) for name, share in busy.items()},
            "thread_time": self.thread_time,
        }


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def simulate_pass(device: Piuma, method: Method, structure: Structure, work: Work, scale: float = 1.0) -> Run:
    count = 1 if work.side is Domain.PARAM else structure.count(work.side)
    if work.sweeps:
        layout = structure.layout(work.side.value)
        rows = Rows(layout.offsets, layout.neighbours)
    else:
        rows = Rows(np.zeros(count + 1, np.int64), None)
    edge_parallel = method.parallel == "edge"
    scripts = scripts_for(work, device, method.kernel == "dma", edge_parallel)
    counters, sampled = zip(
        *(run_script(device, s, rows, edge_parallel, method.sample, scale) for s in scripts), strict=True
    )
    traffic = work.traffic(round(count * scale), round(int(rows.offsets[-1]) * scale))
    return Run(device, traffic, len(scripts), any(sampled), np.sum(counters, axis=0))


def simulate_spmm(
    graph: Graph,
    width: int,
    device: Piuma | None = None,
    *,
    kernel: str = "dma",
    parallel: str = "edge",
    dtype: torch.dtype = torch.float32,
    sample: int | None = None,
    scale: float = 1.0,
) -> Run:
    """Simulate the product of a graph's weighted adjacency matrix and a dense one on PIUMA. No values are computed.

    Args:
        graph: Its real edges drive the simulation.
        width: The dense matrix's columns.
        device: By default, `Piuma()`.
        kernel: "dma", or "unrolled" for a loop on the pipelines.
        parallel: "edge" gives each thread equally many edges, and "vertex" equally many rows.
        dtype: Of the features and the weights.
        sample: Simulate about this many edges, and extrapolate. None simulates all.
        scale: Extrapolate to a like graph with this many times the nodes and edges.
    """
    check_graph(graph)
    _check_count("width", width)
    if dtype not in FLOATS:
        raise ValueError(f"dtype must be float32, float64, bfloat16 or float16, not {dtype}")
    if not 1 <= scale < 2**40:
        raise ValueError(f"scale must be from 1 to 2^40, not {scale}")
    (work,) = program_work(catalogue.spmm("sum", weighted=True), (int(width),), value_bytes=dtype.itemsize)
    return simulate_pass(
        checked_device(device), Method(kernel, parallel, sample), internal.structure(graph), work, scale
    )
