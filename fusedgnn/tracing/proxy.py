"""The stand-in for a tensor that a traced function computes with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fusedgnn.tracing.nodes import Node, TraceError, cast, describe
from fusedgnn.tracing.operations import OPERATIONS
from fusedgnn.tracing.shapes import VIEWS

_BINARY = ("add", "sub", "mul", "truediv", "pow", "matmul")
_IN_PLACE = ("add", "sub", "mul", "truediv", "div", "pow", "and", "or")
CONVERSIONS = ("to", "type_as")
_OPERATORS = (
    *_BINARY,
    *(f"r{name}" for name in _BINARY),
    *(f"i{name}" for name in _IN_PLACE),
    *("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "and", "or", "invert", "getitem", "setitem", "mod", "floordiv"),
)


def operation_name(name: str) -> tuple[str, bool]:
    """A function's or an operator's key in `OPERATIONS`, and whether it works in place."""
    if name.startswith("__"):
        name = name[2:-2]
        return (name[1:], True) if name[1:] in _IN_PLACE and name[0] == "i" else (name, False)
    return (name[:-1], True) if name.endswith("_") else (name, False)


@torch.compiler.assume_constant_result
def name_of(function: Callable[..., Any]) -> str:
    """A method takes the arguments of the function of its name, but for `where`."""
    return "where_self" if function is torch.Tensor.where else function.__name__


def apply(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """An operation on nodes, with what it cannot do as a `TraceError` that names it."""
    if name not in OPERATIONS:
        raise TraceError(f"{name} has no fused form")
    try:
        return OPERATIONS[name](*args, **kwargs)
    except (TypeError, AttributeError) as error:
        raise TraceError(f"{name} has no fused form for these arguments ({error})") from error


def overwritten(old: Node, new: Node, name: str) -> Node:
    """The value of a tensor after an operation in place."""
    if new.shape != old.shape:
        raise TraceError(f"{name} in place would change the shape of {describe(old)}")
    return new if old.dtype is None else cast(new, old.dtype)


class Proxy:
    """Behaves as a tensor of shape [edges, ...]."""

    def __init__(self, node: Node, aliased: bool = False) -> None:
        self.node = node
        self.aliased = aliased

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self.node.items, *self.node.shape])

    @property
    def ndim(self) -> int:
        return 1 + len(self.node.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtype or torch.get_default_dtype()

    @property
    def device(self) -> torch.device:
        return self.node.trace.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __len__(self) -> int:
        return self.node.items

    def where(self, *args: Any, **kwargs: Any) -> Proxy:
        return dispatch("where_self", (self, *args), kwargs)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        if operation_name(name)[0] not in OPERATIONS:
            raise TraceError(f"{name} has no fused form")
        return lambda *args, **kwargs: dispatch(name, (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(name_of(function), args, kwargs or {})

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TraceError("a branch on a traced value, or its conversion to a Python or NumPy value, cannot be fused")

    __bool__ = __float__ = __int__ = __iter__ = __array__ = _refuse
    __hash__ = object.__hash__
    __array_ufunc__ = None  # a NumPy number on the left then leaves the operation to this class

    def __repr__(self) -> str:
        return f"<traced tensor {describe(self.node)}>"


def _operator(name: str) -> Callable[..., Any]:
    return lambda *args: dispatch(name, args, {})


for _name in _OPERATORS:
    setattr(Proxy, f"__{_name}__", _operator(f"__{_name}__"))


def unwrap(value: Any) -> Any:
    if isinstance(value, (list, tuple)) and any(isinstance(each, Proxy) for each in value):
        return tuple([unwrap(each) for each in value])
    return value.node if isinstance(value, Proxy) else value


def converted(tensor: torch.Tensor, values: list[Any]) -> torch.Tensor:
    """`tensor.to(traced)` reads only the traced value's type and device."""
    like = next(iter([value for value in values if isinstance(value, Node)]))
    return tensor.to(like.trace.device, like.dtype or torch.get_default_dtype())


def dispatch(function_name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    name, in_place = operation_name(function_name)
    first = args[0] if args else None
    options = {key: unwrap(value) for key, value in kwargs.items() if key != "inplace"}
    values = [unwrap(arg) for arg in args]
    if name in CONVERSIONS and isinstance(first, torch.Tensor):
        return converted(first, [*values, *options.values()])
    result = apply(name, values, options)
    if torch.is_grad_enabled() != (result[0] if isinstance(result, tuple) else result).trace.differentiates:
        raise TraceError(f"{name} under no_grad, in an autograd.Function or in a checkpoint; use detach()")
    if in_place or kwargs.get("inplace"):
        if not isinstance(first, Proxy) or first.aliased:
            raise TraceError(f"{name} in place, on a closed-over tensor or on a value that has views")
        first.node = overwritten(first.node, result, name)
        return first
    aliased = name in VIEWS and isinstance(first, Proxy)
    if aliased:
        if result is first.node:  # type: ignore[union-attr]
            return first
        first.aliased = True  # type: ignore[union-attr]
    return tuple([Proxy(node, aliased) for node in result]) if isinstance(result, tuple) else Proxy(result, aliased)
