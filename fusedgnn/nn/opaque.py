"""Run a layer's own `forward` on edges that it cannot be shown: those of one rank, or those that are on disk."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from fusedgnn import compat

_STAGES = {"propagate": ("message", "aggregate", "update"), "edge_updater": ("edge_update",)}
_FACTS = ("shape", "size", "dim", "ndim", "numel", "dtype", "layout", "is_nested", "requires_grad")


class OpaqueEdges(Tensor):
    """Takes the place of `edge_index`, and refuses to be read.

    It is a tensor because PyG's layers skip their self-loops and normalisation, without a word, for anything else.
    """

    graph: Any
    refusal: str

    @staticmethod
    def of(graph: Any, count: int, refusal: str) -> "OpaqueEdges":
        edges = torch.zeros((), dtype=torch.int64).expand(2, count).as_subclass(OpaqueEdges)
        edges.graph, edges.refusal = graph, refusal
        return edges

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "") in _FACTS:
            with compat.without_function_subclasses():
                return func(*args, **kwargs or {})
        leaves: list[Any] = []
        map_aggregate((args, kwargs), leaves.append)
        raise ValueError(next(leaf for leaf in leaves if isinstance(leaf, OpaqueEdges)).refusal)

    def __repr__(self) -> str:  # type: ignore[override]
        return "OpaqueEdges()"


def stage_arguments(layer: Any, driver: str) -> dict[str, list[str]]:
    """For each method that `propagate` or `edge_updater` calls, the arguments that PyG fills in."""
    return {stage: layer.inspector.get_param_names(stage) for stage in _STAGES[driver]}


@contextmanager
def overridden(layer: Any, methods: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """Gives this one object other methods for the block."""
    own = vars(layer)
    before = {name: own[name] for name in methods if name in own}
    own.update(methods)
    try:
        yield
    finally:
        for name in methods:
            own.pop(name, None)
        own.update(before)
