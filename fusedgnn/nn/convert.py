"""Convert a model in place. Only how its methods are run changes, so parameters and hooks stay."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch_geometric.nn import MessagePassing

from fusedgnn import compat
from fusedgnn.capture.options import OPTIONS, Options
from fusedgnn.nn import compiling, entries, searching, traced, typed, watching  # noqa: F401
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
            them again, and a tiny graph is left to torch.
        exact_dropout: Whether dropout draws the masks that torch would for the seed. Otherwise kernels draw their own,
            many times faster. Those follow `torch.manual_seed` too.
    """
    check_choice("prefer", prefer, ("speed", "memory"))
    options = Options(prefer, bool(exact_dropout))
    if not isinstance(model, Module):
        if isinstance(model, type) or not callable(model):
            raise ValueError(f"model must be a torch.nn.Module or a function, not {type(model).__name__}")
        return watching.watched(model, options)  # type: ignore[return-value]
    for module in model.modules():
        searching.attach(module)
        typed.attach(module)
        if type(module) in _FUSED:
            change_class(module, _FUSED[type(module)])
        if attach_entries(module) or isinstance(module, FusedLayer):
            vars(module)[OPTIONS] = options
    if not isinstance(model, torch.jit.ScriptModule):
        entries.attach(model, {"__prepare_scriptable__": _AsWritten})
        watching.warn_if_idle(model)
    return model


def attach_entries(module: Module) -> bool:
    """Whether it has any method to take over."""
    kinds: dict[str, Any] = {}
    if not isinstance(module, FusedLayer):
        kinds = dict.fromkeys(watching.methods_of(module), watching.WatchedMethod)
    if is_traced := isinstance(module, Relational if isinstance(module, FusedLayer) else MessagePassing):
        traced.attach(module)
    if kinds or is_traced:
        entries.attach(module, {**kinds, "__prepare_scriptable__": _AsWritten})
    return bool(kinds) or is_traced


def restore(model: Model) -> Model:
    """Undo `accelerate`. A module is converted in place, and returned."""
    if not isinstance(model, Module):
        if not watching.is_watched(model):
            raise ValueError(f"model must be a torch.nn.Module or an accelerated function, not {type(model).__name__}")
        return model.__wrapped__  # type: ignore[attr-defined]
    for module in model.modules():
        _restore_one(module)
    return model


def _restore_one(module: Module) -> None:
    searching.detach(module)
    typed.detach(module)
    if isinstance(module, MessagePassing):
        traced.detach(module)
    entries.detach(module)
    watching.stop_listening(module)
    if type(module) in _STOCK:
        change_class(module, _STOCK[type(module)])
    for name in [name for name in vars(module) if name.startswith("_fusedgnn_")]:
        del vars(module)[name]


def as_written(model: Module, twins: dict[Module, Module] | None = None) -> Module:
    """What TorchScript compiles: a restored copy that shares the parameters and buffers."""
    twins = {} if twins is None else twins
    if model not in twins and not isinstance(model, torch.jit.ScriptModule):
        twins[model] = twin = entries.shallow_twin(model)
        children = vars(twin)[compat.CHILDREN]
        children.update({name: as_written(child, twins) for name, child in children.items() if child is not None})
        _restore_one(twin)
        if isinstance(twin, FusedLayer):
            raise RuntimeError(f"TorchScript cannot compile {type(twin).__name__}, a subclass of a fused layer")
    return twins.get(model, model)


class _AsWritten(entries.Entry):
    def __call__(self) -> Module:
        twin: Any = as_written(self.module())
        return twin.__prepare_scriptable__() if hasattr(twin, "__prepare_scriptable__") else twin


entries.KINDS["__prepare_scriptable__"] = _AsWritten
