"""The models and loops behind `fusedgnn train`, `predict` and `recommend`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusedgnn.training.answers import predict, recommend
    from fusedgnn.training.loop import train

__all__ = ["predict", "recommend", "train"]


def __getattr__(name: str) -> Any:
    """On first use, so that the command can check its options without waiting for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'loop' if name == 'train' else 'answers'}"), name)
