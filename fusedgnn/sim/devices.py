"""Devices as frozen data. Every parameter says what it means and where its value comes from."""

from __future__ import annotations

import dataclasses
import math
import numbers
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

Number = TypeVar("Number", int, float)


class Standing(StrEnum):
    PUBLISHED = "published"  # stated by the maker or a paper
    DERIVED = "derived"  # calculated from published figures
    ASSUMED = "assumed"  # has no source
    CALIBRATED = "calibrated"  # set so that the model meets a stated measurement
    OVERRIDDEN = "overridden"  # given by the user


class Parameter(NamedTuple):
    name: str
    value: float
    unit: str
    standing: Standing
    meaning: str


def parameter(
    default: Number, unit: str, standing: str, meaning: str, *, zero: bool = False, most: float = math.inf
) -> Number:
    """A field of a `Device`: a positive number of the type of `default`, or with `zero` one that is not negative."""
    notes = {"unit": unit, "standing": Standing(standing), "meaning": meaning, "zero": zero, "most": most}
    return dataclasses.field(default=default, metadata=notes)


def _checked(field: dataclasses.Field[Any], value: Any) -> float:
    whole, zero, most = isinstance(field.default, int), field.metadata["zero"], field.metadata["most"]
    number = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
    if not (number and (value >= 0 if zero else value > 0) and value <= most and value < math.inf):
        kind = f"{'non-negative' if zero else 'positive'} {'integer' if whole else 'number'}"
        limit = f" of at most {most:,}" if most < math.inf else ""
        raise ValueError(f"{field.name} must be a {kind}{limit}, not {value!r}")
    return int(value) if whole else float(value)


@dataclass(frozen=True, kw_only=True)
class Device:
    """A machine's parameters. A subclass declares each with `parameter`, and defines `bandwidth` and `flops`."""

    name: ClassVar[str]

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked(field, getattr(self, field.name)))

    @property
    def bandwidth(self) -> float:
        """Bytes per second that the whole device reads from its memory."""
        raise NotImplementedError

    @property
    def write_bandwidth(self) -> float:
        """Bytes per second that it writes."""
        return self.bandwidth

    @property
    def flops(self) -> float:
        """Floating-point operations per second of the whole device, in dense products."""
        raise NotImplementedError

    def replace(self, **overrides: Any) -> Self:
        """A copy with some parameters changed. An unknown name or a bad value raises `ValueError`."""
        names = [field.name for field in dataclasses.fields(self)]
        if unknown := [name for name in overrides if name not in names]:
            raise ValueError(f"{self.name} has no parameter {unknown[0]!r}; choose from {', '.join(names)}")
        return dataclasses.replace(self, **overrides)

    def parameters(self) -> list[Parameter]:
        """Each parameter with its value, unit, standing and meaning."""
        rows = []
        for field in dataclasses.fields(self):
            value, notes = getattr(self, field.name), field.metadata
            standing = notes["standing"] if value == field.default else Standing.OVERRIDDEN
            rows.append(Parameter(field.name, value, notes["unit"], standing, notes["meaning"]))
        return rows

    def as_dict(self) -> dict[str, Any]:
        """The name and the parameters' values."""
        return {"name": self.name, **dataclasses.asdict(self)}


@dataclass(frozen=True, kw_only=True)
class Processor(Device):
    """A device known by its bandwidth, its peak rate and its capacity alone."""

    memory_gbps: float
    gflops: float
    memory_gb: float

    @property
    def bandwidth(self) -> float:
        return self.memory_gbps * 1e9

    @property
    def flops(self) -> float:
        return self.gflops * 1e9


@dataclass(frozen=True, kw_only=True)
class Xeon(Processor):
    """Two sockets of Intel Xeon Platinum 8380."""

    name: ClassVar[str] = "xeon"
    memory_gbps: float = parameter(310.0, "GB/s", "assumed", "Sustained DRAM bandwidth; the peak is 409.6")
    gflops: float = parameter(11_800.0, "GFLOP/s", "derived", "Peak float32 rate")
    memory_gb: float = parameter(512.0, "GB", "published", "DRAM of the PIUMA paper's machine")


@dataclass(frozen=True, kw_only=True)
class A100(Processor):
    """An NVIDIA A100 of 40 GB, on PCIe 4."""

    name: ClassVar[str] = "a100"
    memory_gbps: float = parameter(1555.0, "GB/s", "published", "Peak HBM bandwidth")
    gflops: float = parameter(19_500.0, "GFLOP/s", "published", "Peak float32 rate, without tensor cores")
    memory_gb: float = parameter(40.0, "GB", "published", "HBM capacity")
    link_gbps: float = parameter(25.0, "GB/s", "assumed", "Sustained rate from the host; the nominal one is 32")
    sampler_edge_ns: float = parameter(100.0, "ns", "assumed", "The host renumbers an edge: one cache miss", zero=True)
    sampler_gbps: float = parameter(4.0, "GB/s", "assumed", "The host gathers a batch's rows into new pages")


@dataclass(frozen=True, kw_only=True)
class Piuma(Device):
    """Intel's PIUMA. Every core has multi-threaded pipelines, a DMA engine and a slice of the shared DRAM."""

    name: ClassVar[str] = "piuma"
    cores: int = parameter(256, "", "derived", "Cores; a node has more than 16K threads", most=4096)
    pipelines: int = parameter(4, "", "published", "Multi-threaded pipelines per core", most=16)
    threads: int = parameter(16, "", "published", "Threads per pipeline", most=64)
    clock_ghz: float = parameter(1.0, "GHz", "assumed", "A pipeline issues one instruction per cycle", most=100)
    instruction_cycles: int = parameter(4, "cycles", "assumed", "From a thread's instruction to its next", most=1000)
    function_instructions: int = parameter(20, "", "assumed", "For exp, tanh and their like", most=1000)
    core_gflops: float = parameter(5.5, "GFLOP/s", "calibrated", "What a core sustains in dense products")
    launch_ns: float = parameter(500.0, "ns", "assumed", "To start a kernel, and for its barrier", zero=True)
    scratchpad_mb: float = parameter(4.0, "MB", "published", "Of a core; it holds the threads' buffers")
    line_bytes: int = parameter(64, "bytes", "published", "A cache line", most=4096)
    line_fills: int = parameter(2, "", "calibrated", "Cache misses in flight per pipeline", most=64)
    word_bytes: int = parameter(8, "bytes", "published", "An uncached access, and the least a slice serves", most=4096)
    dram_gbps: float = parameter(6.4, "GB/s", "calibrated", "Peak of a slice, shared by reads and writes", most=10**6)
    dram_efficiency: float = parameter(0.93, "", "calibrated", "What refresh and bank conflicts leave of it", most=1)
    dram_latency_ns: float = parameter(45.0, "ns", "assumed", "Latency of an idle slice", zero=True, most=10**5)
    vector_interleave: int = parameter(256, "bytes", "assumed", "A slice's turn in an array of vectors", most=2**60)
    scalar_interleave: int = parameter(8, "bytes", "calibrated", "The same for indices and weights", most=2**60)
    atomic_passes: float = parameter(2.0, "", "assumed", "An atomic update reads and writes its bytes", most=100)
    dma_setup_cycles: float = parameter(
        1.0, "cycles", "assumed", "Least engine time per request", zero=True, most=10**5
    )
    dma_bytes_per_cycle: float = parameter(128.0, "bytes", "calibrated", "What an engine moves or computes on")
    dma_queue: int = parameter(64, "", "assumed", "Requests that wait for an engine", most=4096)
    dma_window: int = parameter(128, "", "calibrated", "Lines of data in flight per engine", most=4096)
    die_cores: int = parameter(8, "", "published", "Cores per die", most=4096)
    hop_ns: float = parameter(4.0, "ns", "assumed", "A hop in a die's mesh", zero=True, most=10**5)
    link_ns: float = parameter(150.0, "ns", "assumed", "A HyperX link between dies", zero=True, most=10**5)
    ports: int = parameter(32, "", "published", "Optical ports per die, and dies per HyperX dimension", most=4096)
    port_gbps: float = parameter(32.0, "GB/s", "published", "Of a port, each way")

    @property
    def bandwidth(self) -> float:
        return self.cores * self.dram_gbps * 1e9

    @property
    def flops(self) -> float:
        return self.cores * self.core_gflops * 1e9
