"""Convert a model in place. Only how its methods are run changes, so parameters and hooks stay."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.nn import Module
from torch_geometric.nn import MessagePassing

from fusedgnn.capture.options import OPTIONS, Options
from fusedgnn.nn import searching, traced, typed, watching
from fusedgnn.nn.gat import GATConv, GATv2Conv
from fusedgnn.nn.gcn import GCNConv
from fusedgnn.nn.layer import FusedLayer, change_class
from fusedgnn.nn.neighbourhood import GINConv, GraphConv, SAGEConv
from fusedgnn.nn.rgcn import FastRGCNConv, Relational, RGCNConv
from fusedgnn.nn.transformer import TransformerConv
from fusedgnn.ops.run import check_choice

Model = TypeVar("Model", bound=Callable[..., Any])

_LAYERS = (GCNConv, SAGEConv, GraphConv, GINConv, GATConv, GATv2Conv, TransformerConv, RGCNConv, FastRGCNConv)
_STOCK: dict[type, type] = {fused: fused._stock for fused in _LAYERS}
_FUSED = {stock: fused for fused, stock in _STOCK.items()}


def accelerate(model: Model, *, prefer: str = "speed", exact_dropout: bool = True) -> Model:
    """Run the graph operations of `model` on fused kernels: its PyG layers, and its plain gathers and scatters.

    A module is converted in place, and returned. For a function, as when this is a decorator, a new one is returned.

    Args:
        prefer: "speed" or "memory". For speed, a network on the edges may store values per edge instead of computing
            them again, and plain indexing on a tiny graph is left to torch.
        exact_dropout: Whether dropout outside a layer's `message` draws the masks that torch would for the seed.
            Otherwise kernels draw their own, many times faster. Those follow `torch.manual_seed` too.
    """
    check_choice("prefer", prefer, ("speed", "memory"))
    options = Options(prefer, bool(exact_dropout))
    if not isinstance(model, Module):
        if isinstance(model, type) or not callable(model):
            raise ValueError(f"model must be a torch.nn.Module or a function, not {type(model).__name__}")
        return watching.watched(model, watching.Watch(None, options))  # type: ignore[return-value]
    for module in model.modules():
        vars(module)[OPTIONS] = options
        searching.attach(module)
        typed.attach(module)
        if type(module) in _FUSED:
            change_class(module, _FUSED[type(module)])
        if isinstance(module, Relational) or not isinstance(module, FusedLayer):
            if isinstance(module, MessagePassing):
                traced.attach(module, prefer)
            if not isinstance(module, FusedLayer):
                watching.attach(module, options)
    watching.warn_if_idle(model)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`. A module is converted in place, and returned."""
    if not isinstance(model, Module):
        if not watching.is_watched(model):
            raise ValueError(f"model must be a torch.nn.Module or an accelerated function, not {type(model).__name__}")
        return model.__wrapped__  # type: ignore[attr-defined]
    for module in model.modules():
        vars(module).pop(OPTIONS, None)
        searching.detach(module)
        typed.detach(module)
        if type(module) in _STOCK:
            change_class(module, _STOCK[type(module)])
        if isinstance(module, MessagePassing):
            traced.detach(module)
        watching.detach(module)
    return model
