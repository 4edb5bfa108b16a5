"""Simulated devices, cost models and the profiler."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusedgnn.sim.bandwidth import Traffic, memory_seconds, spmm_traffic
    from fusedgnn.sim.devices import A100, Device, Piuma, Xeon
    from fusedgnn.sim.ipu import DoesNotFit, Ipu
    from fusedgnn.sim.piuma import Run, simulate_spmm
    from fusedgnn.sim.profiling import OGB_GRAPHS, Host, Profile, Projection, profile, project, project_gcn
    from fusedgnn.sim.report import Report

_NAMES = {
    "bandwidth": ("Traffic", "memory_seconds", "spmm_traffic"),
    "devices": ("A100", "Device", "Piuma", "Xeon"),
    "ipu": ("DoesNotFit", "Ipu"),
    "piuma": ("Run", "simulate_spmm"),
    "profiling": ("OGB_GRAPHS", "Host", "Profile", "Projection", "profile", "project", "project_gcn"),
    "report": ("Report",),
}

__all__ = [
    "A100",
    "OGB_GRAPHS",
    "Device",
    "DoesNotFit",
    "Host",
    "Ipu",
    "Piuma",
    "Profile",
    "Projection",
    "Report",
    "Run",
    "Traffic",
    "Xeon",
    "memory_seconds",
    "profile",
    "project",
    "project_gcn",
    "simulate_spmm",
    "spmm_traffic",
]


def __getattr__(name: str) -> Any:
    for module, names in _NAMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
