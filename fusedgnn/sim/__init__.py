"""Simulated devices and cost models."""

from importlib import import_module
from typing import Any

_HOMES = {
    "A100": "devices",
    "Device": "devices",
    "Piuma": "devices",
    "Report": "report",
    "Traffic": "bandwidth",
    "Xeon": "devices",
    "memory_seconds": "bandwidth",
    "spmm_traffic": "bandwidth",
}

__all__ = ["A100", "Device", "Piuma", "Report", "Traffic", "Xeon", "memory_seconds", "spmm_traffic"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
