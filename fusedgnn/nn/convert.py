"""Convert a model's layers in place. Only their class or `propagate` changes, so parameters and hooks stay."""

from collections.abc import Iterator
from typing import Any, TypeVar

from torch.nn import Module
from torch_geometric.nn import MessagePassing

from fusedgnn.nn import traced
from fusedgnn.nn.gat import GATConv, GATv2Conv
from fusedgnn.nn.gcn import GCNConv
from fusedgnn.nn.layer import FusedLayer, change_class
from fusedgnn.nn.neighbourhood import GINConv, GraphConv, SAGEConv
from fusedgnn.nn.rgcn import FastRGCNConv, Relational, RGCNConv
from fusedgnn.nn.transformer import TransformerConv
from fusedgnn.ops.run import check_choice

Model = TypeVar("Model", bound=Module)

_LAYERS = (GCNConv, SAGEConv, GraphConv, GINConv, GATConv, GATv2Conv, TransformerConv, RGCNConv, FastRGCNConv)
_STOCK = {fused: fused._stock for fused in _LAYERS}
_FUSED = {stock: fused for fused, stock in _STOCK.items()}


def accelerate(model: Model, *, prefer: str = "speed") -> Model:
    """Run the PyG layers of `model` on fused kernels. It is converted in place, and returned.

    Args:
        prefer: "speed" or "memory". For speed, a network on the edges may store values per edge instead of computing
            them again.
    """
    check_choice("prefer", prefer, ("speed", "memory"))
    for layer in _layers(model):
        if type(layer) in _FUSED:
            change_class(layer, _FUSED[type(layer)])
        if isinstance(layer, Relational) or not isinstance(layer, FusedLayer):
            traced.attach(layer, prefer)
    return model


def restore(model: Model) -> Model:
    """Turn the fused layers of `model` into stock PyG layers. It is converted in place, and returned."""
    for layer in _layers(model):
        if type(layer) in _STOCK:
            change_class(layer, _STOCK[type(layer)])
        traced.detach(layer)
    return model


def _layers(model: Module) -> Iterator[Any]:
    if not isinstance(model, Module):
        raise ValueError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return (module for module in model.modules() if isinstance(module, MessagePassing))
