"""When a layer may use a submodule's parameters or meaning without calling it."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as torch_module
from torch_geometric.nn import Linear, aggr

from fusedgnn.ops.dense import linear

_REDUCERS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}
LINEAR_REDUCERS = (("sum",), ("mean",))


def is_unpatched(method: Any, owner: type) -> bool:
    """Whether it is the function that `owner` was defined with. A wrapper may copy its names, but not its code."""
    return getattr(getattr(method, "__code__", None), "co_filename", None) == _file_of(owner)


@torch.compiler.assume_constant_result
def _file_of(owner: type) -> str | None:
    return getattr(sys.modules.get(owner.__module__), "__file__", "")


def _own_hooks(module: Module) -> int:
    forward = len(module._forward_pre_hooks) + len(module._forward_hooks) + ("forward" in module.__dict__)
    return forward + len(module._backward_pre_hooks) + len(module._backward_hooks)


def _global_hooks() -> bool:
    forward = len(torch_module._global_forward_pre_hooks) + len(torch_module._global_forward_hooks)
    return forward + len(torch_module._global_backward_pre_hooks) + len(torch_module._global_backward_hooks) > 0


def is_plain(module: Module, allow_lazy: bool = False) -> bool:
    """Whether calling `module` does a stock Linear's product and nothing else. A parametrisation changes its type."""
    if type(module) is not Linear and type(module) is not torch.nn.Linear:
        return False
    if not is_unpatched(type(module).forward, type(module)):
        return False
    return _own_hooks(module) == (1 if allow_lazy and hasattr(module, "_hook") else 0) and not _global_hooks()


def project(module: Linear, x: Tensor, add_to: Tensor | None = None) -> Tensor:
    """`module(x) + add_to`, where `add_to` is as in `linear`."""
    if is_plain(module):
        return linear(x, module.weight, module.bias, add_to)
    return module(x) if add_to is None else add_to + module(x).view(add_to.shape)


def through(network: Module, x: Tensor) -> Tensor:
    """`network(x)`, with the Linears of a plain Sequential run by `project`."""
    if is_plain(network):
        return project(network, x)
    if type(network) is not torch.nn.Sequential or _own_hooks(network) or _global_hooks():
        return network(x)
    for module in network:
        x = through(module, x) if isinstance(x, Tensor) else module(x)
    return x


def commutes(module: Linear, reducers: tuple[str, ...], x: Tensor, weight: Tensor | None) -> bool:
    """Whether aggregating `x` before or after the Linear gives the same values in the same type."""
    same_type = (weight is None or weight.dtype == x.dtype) and not torch.is_autocast_enabled(x.device.type)
    return reducers in LINEAR_REDUCERS and same_type and x.layout == torch.strided and is_plain(module)


def reducers_of(aggregator: aggr.Aggregation | None) -> tuple[str, ...]:
    """The names of an aggregation module's reducers; empty if kernels cannot stand in for it."""
    if aggregator is None or _own_hooks(aggregator) or not is_unpatched(type(aggregator).forward, type(aggregator)):
        return ()
    if type(aggregator) is not aggr.MultiAggregation:
        return (_REDUCERS[type(aggregator)],) if type(aggregator) in _REDUCERS else ()
    parts = [() if type(part) is aggr.MultiAggregation else reducers_of(part) for part in aggregator.aggrs]
    return () if () in parts else tuple(part[0] for part in parts)
