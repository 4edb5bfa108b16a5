"""Lazy tensors: stand-ins that have a shape and a type but no memory, and hand every call on them to a recorder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, Protocol

import torch
from torch.autograd.function import _SingleLevelFunction

from fusedgnn.capture.frames import passed_through

METADATA = frozenset(
    {"shape", "size", "dim", "ndim", "dtype", "device", "layout", "numel", "__len__", "is_floating_point", "is_complex"}
    | {"is_cuda", "is_cpu", "is_sparse", "is_nested", "is_meta", "element_size"}
)
_CONTAINERS = (tuple, list, dict)
#: The name under which a recorder is shown the `apply` of an autograd.Function.
FUNCTION = "autograd.Function"


class Listener(Protocol):
    def call(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a call that has lazy tensors among its arguments."""

    def dispatch(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The same for a call from compiled code, below autograd."""


class Lazy(torch.Tensor):
    """`value` is the recorder's own. `known` is the real tensor, if this object could not become it."""

    recorder: Any  # a Listener
    value: Any
    known: torch.Tensor | None = None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(function)
        if name not in METADATA and (first := _first_lazy(args, kwargs)) is not None:
            return first.recorder.call(name, function, args, kwargs or {})
        if args and type(args[0]) is Lazy and args[0].known is not None:  # whose shape may have changed in place
            args = (args[0].known, *args[1:])
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return found(Lazy, (args, kwargs))[0].recorder.dispatch(function, args, kwargs or {})


STAND_INS: set[type] = {Lazy}


def lazy(recorder: Listener, value: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Lazy:
    intercept_functions()
    tensor: Any = torch.Tensor._make_wrapper_subclass(Lazy, shape, dtype=dtype, device=device)
    tensor.recorder, tensor.value = recorder, value
    return tensor


def _first_lazy(args: Sequence[Any], kwargs: Any) -> Lazy | None:
    return args[0] if args and type(args[0]) is Lazy else next(iter(found(Lazy, (args, kwargs))), None)


def found(kind: type, value: Any) -> list[Any]:
    """The instances of `kind` within nested containers."""
    if not isinstance(value, _CONTAINERS):
        return [value] if isinstance(value, kind) else []
    instances = []
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, kind):
            instances.append(item)
        elif isinstance(item, _CONTAINERS) and item:
            instances += found(kind, item)
    return instances


def mapped(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, kind):
        return function(value)
    if not isinstance(value, (tuple, list, dict)) or not (type(value) in (tuple, list, dict) or found(kind, value)):
        return value
    if isinstance(value, dict):
        return {key: mapped(kind, function, each) for key, each in value.items()}
    items = [mapped(kind, function, each) for each in value]
    return items if isinstance(value, list) else tuple(items)


def foreign(name: str) -> str:
    return f"{name} (not one of torch's own functions)"


def spelling(function: Any) -> str:
    """The name of one of torch's functions, methods or properties. Any other's has a space, so is no operation's."""
    name = getattr(function, "__name__", None) or getattr(function, "name", "a function")
    if name == "__get__":
        return getattr(function.__self__, "__name__", name)
    home = getattr(function, "__module__", None) or "torch"
    if home.partition(".")[0] != "torch" or home.startswith(("torch._ops", "torch.jit")):
        return foreign(name)
    return "where_self" if function is torch.Tensor.where else name  # the one method with its own order of arguments


name_of = lru_cache(maxsize=4096)(spelling)


@cache
def intercept_functions() -> None:
    """An autograd.Function links its inputs into the graph before any hook of a tensor subclass runs, so it would
    take a lazy tensor for a constant. Every `apply` ends in its base class, and is looked at there."""

    @passed_through
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        function = super(_SingleLevelFunction, cls).apply
        for each in (*args, *kwargs.values()) if kwargs else args:
            if type(each) in STAND_INS:
                return each.recorder.call(FUNCTION, function, args, kwargs)
        return function(*args, **kwargs)

    _SingleLevelFunction.apply = classmethod(apply)  # type: ignore[attr-defined]
