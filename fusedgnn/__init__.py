"""Fused sparse kernels for graph neural networks.

Names are imported on first use, so that the build can run the code generator without torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "Graph": "graph",
    "load": "data",
    "backend": "backends",
    "explain": "backends",
    "spmm": "ops",
    "sddmm": "ops",
    "edge_softmax": "ops",
    "attention": "ops",
    "fusedmm": "ops",
    "propagate": "ops",
    "softmax": "ops",
    "tune": "backends",
    "empty_cache": "backends.pool",
    "accelerate": "nn",
    "restore": "nn",
    "compare": "bench.comparison",
}
_PACKAGES = (
    "algorithms",
    "companions",
    "data",
    "distributed",
    "nn",
    "partition",
    "sampling",
    "sim",
    "streaming",
    "training",
)

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_PACKAGES})
