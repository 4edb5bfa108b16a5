"""When a layer may use a submodule's parameters or meaning without calling it."""

import sys
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch_geometric.nn import Linear, aggr

from fusedgnn.compat import has_global_hooks, has_hooks
from fusedgnn.ops.dense import linear

_REDUCERS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}
_FEW_VALUES = 1 << 16  # Timed: on fewer, looking at a network costs more than our products gain
LINEAR_REDUCERS = (("sum",), ("mean",))
_counted: WeakKeyDictionary[Module, int] = WeakKeyDictionary()


def unpatched(owner: type, name: str) -> Any:
    """The method as its library defines it, or None if it has been replaced. A wrapper may copy names, but not code."""
    method, homes = getattr(owner, name), {vars(sys.modules[base.__module__]).get("__file__") for base in owner.__mro__}
    return method if getattr(getattr(method, "__code__", None), "co_filename", "") in homes else None


_KNOWN = (Linear, torch.nn.Linear, torch.nn.Sequential, aggr.MultiAggregation, *_REDUCERS)
_FORWARDS: dict[type, Any] = {cls: unpatched(cls, "forward") for cls in _KNOWN}


def _is_stock(module: Module, pre_hooks: int = 0) -> bool:
    """Whether a call of it runs its library's `forward`, and nothing else but that many hooks of its own."""
    is_known = type(module).forward is _FORWARDS.get(type(module))
    return is_known and not (has_hooks(module, pre_hooks) or "forward" in module.__dict__)


def is_plain(module: Module, allow_lazy: bool = False) -> bool:
    """Whether calling `module` does a stock Linear's product and nothing else. A parametrisation changes its type."""
    is_linear = type(module) is Linear or type(module) is torch.nn.Linear
    pre_hooks = 1 if allow_lazy and hasattr(module, "_hook") else 0
    return is_linear and _is_stock(module, pre_hooks) and not has_global_hooks()


def weights_in(module: Module | None) -> int:
    """For the cost model. They are counted once, as soon as none is lazy."""
    if module is None or module in _counted:
        return 0 if module is None else _counted[module]
    sizes = [None if is_lazy(each) else each.numel() for each in module.parameters()]
    count = sum(filter(None, sizes))
    return count if None in sizes else _counted.setdefault(module, count)


def is_saved(x: Tensor, weight: Tensor | None) -> bool:
    """Whether torch's product of the two saves `x` itself for the backward pass, so that nobody may change it."""
    device = x.device.type
    is_cast = torch.is_autocast_enabled(device) and x.dtype not in (torch.get_autocast_dtype(device), torch.float64)
    return weight is not None and weight.requires_grad and not is_cast and (x.dim() == 2 or x.is_contiguous())


def project(module: Linear, x: Tensor, add_to: Tensor | None = None) -> Tensor:
    """`module(x) + add_to`, where `add_to` is as in `linear`."""
    if is_plain(module):
        return linear(x, module.weight, module.bias, add_to)
    return module(x) if add_to is None else add_to + module(x).view(add_to.shape)


def through(network: Module, x: Tensor) -> Tensor:
    """`network(x)`, with the Linears of a plain Sequential run by `project`."""
    if type(x) is Tensor and not torch.compiler.is_compiling() and x.numel() < _FEW_VALUES:
        return network(x)
    if type(network) is not torch.nn.Sequential or not _is_stock(network) or has_global_hooks():
        return project(network, x)
    for module in network:
        x = through(module, x) if isinstance(x, Tensor) else module(x)
    return x


def commutes(module: Linear, reducers: tuple[str, ...], x: Tensor, weight: Tensor | None) -> bool:
    """Whether aggregating `x` before or after the Linear gives the same values in the same type."""
    same_type = (weight is None or weight.dtype == x.dtype) and not torch.is_autocast_enabled(x.device.type)
    return reducers in LINEAR_REDUCERS and same_type and x.layout == torch.strided and is_plain(module)


def reducers_of(aggregator: aggr.Aggregation | None) -> tuple[str, ...]:
    """The names of an aggregation module's reducers; empty if kernels cannot stand in for it."""
    if aggregator is None or not _is_stock(aggregator):
        return ()
    if type(aggregator) is not aggr.MultiAggregation:
        return (_REDUCERS[type(aggregator)],) if type(aggregator) in _REDUCERS else ()
    parts = [() if type(part) is aggr.MultiAggregation else reducers_of(part) for part in aggregator.aggrs]
    return () if () in parts else tuple(part[0] for part in parts)
