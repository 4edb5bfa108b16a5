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
        """Peak floating-point operations per second of the whole device."""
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


@dataclass(frozen=True, kw_only=True)
class Piuma(Device):
    """Intel's PIUMA. Every core has multi-threaded pipelines, a DMA engine and a slice of the shared DRAM."""

    name: ClassVar[str] = "piuma"
    cores: int = parameter(256, "", "derived", "Cores; a node has more than 16K threads", most=4096)
    pipelines: int = parameter(4, "", "published", "Multi-threaded pipelines per core", most=16)
    threads: int = parameter(16, "", "published", "Threads per pipeline", most=64)
    clock_ghz: float = parameter(1.0, "GHz", "assumed", "A pipeline issues one instruction per cycle")
    core_gflops: float = parameter(8.0, "GFLOP/s", "assumed", "Peak rate of a core, for dense products")
    dram_gbps: float = parameter(6.4, "GB/s", "assumed", "Bandwidth of a slice, shared by reads and writes")
    dram_latency_ns: float = parameter(45.0, "ns", "assumed", "Latency of an idle slice", zero=True)

    @property
    def bandwidth(self) -> float:
        return self.cores * self.dram_gbps * 1e9

    @property
    def flops(self) -> float:
        return self.cores * self.core_gflops * 1e9
