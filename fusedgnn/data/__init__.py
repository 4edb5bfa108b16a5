"""Graphs from files, tables, generators and public collections, as PyG `Data`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusedgnn.data.loading import load, to_table

__all__ = ["load", "to_table"]


def __getattr__(name: str) -> Any:
    """On first use, so that a command can check its paths without waiting for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.loading"), name)
