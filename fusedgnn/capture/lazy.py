"""Lazy tensors: they have a shape and a type but no memory, and hand every call on them to a recorder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.capture import hooks

METADATA = frozenset(
    {"shape", "size", "dim", "ndim", "dtype", "layout", "numel", "__len__", "is_floating_point", "is_complex"}
    | {"is_sparse", "is_nested", "element_size"}
)
_CONTAINERS = (tuple, list, dict)
_ATOMS = frozenset({int, float, bool, str, type(None), type(...), slice, torch.dtype})  # never searched for
_FIELDS = ("recorder", "value", "place")


class Owner:
    """What a lazy tensor hands its calls to."""

    #: Whether `real_of` can give a tensor. If not, its lazy tensors pass for real ones with every other owner.
    computes = True

    def call(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def real_of(self, value: Any, reason: str = "") -> Tensor:
        """For code that must have memory."""
        raise NotImplementedError


class Lazy(Tensor):
    """It becomes its tensor once that is computed. If C++ holds the object, it forwards to the tensor instead.

    Attributes:
        recorder: Its `Owner`.
        value: The recorder's own.
    """

    recorder: Any
    value: Any
    place: torch.device

    # Asked from C++, the device computes the tensor: native code looks at that before it takes the memory.
    device = property(lambda self: self.place)
    is_cpu = property(lambda self: self.place.type == "cpu")
    is_cuda = property(lambda self: self.place.type == "cuda")
    is_meta = False

    def as_subclass(self, cls: type) -> Any:
        return real(self).as_subclass(cls)

    @classmethod
    @compat.never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(function)
        first = args[0] if args and type(args[0]) is Lazy else next(iter(found(Lazy, (args, kwargs))), None)
        if first is not None and (name not in METADATA or first.recorder is FORWARDING):
            return first.recorder.call(name, function, args, kwargs or {})
        with compat.without_function_subclasses():
            return function(*args, **(kwargs or {}))

    @classmethod
    @compat.never_compiled
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = found(Lazy, (args, kwargs))[0]
        if function is torch.ops.prim.device.default and (first.recorder is FORWARDING or not first.recorder.computes):
            return first.place
        with compat.autograd(True):
            for each in found(Lazy, (args, kwargs)):
                if type(each) is Lazy:
                    each.recorder.real_of(each.value, "native code reads a per-edge tensor")
            if function is torch.ops.prim.device.default:
                return first.device
            given = mapped(Lazy, real, (args, kwargs or {}))
            is_write = compat.is_mutable(function) and type(args[0]) is not Lazy and torch.is_grad_enabled()
            if is_write and any(each.requires_grad for each in found(Tensor, given)):
                raise RuntimeError(f"native code writes a per-edge tensor with {function}; use fusedgnn.restore")
            # `reshape` chooses a view, since lazy tensors look contiguous.
            function = torch.ops.aten.reshape.default if function is torch.ops.aten.view.default else function
            # The caller makes a view of the result, which therefore may not be one already.
            learns = torch.is_grad_enabled() and any(each.requires_grad for each in found(Tensor, given))
            with compat.autograd(learns or not getattr(function, "is_view", False)):
                result = function(*given[0], **given[1])
        # The autograd above this call would overwrite the results' history.
        return mapped(Tensor, lambda tensor: _forwarding(tensor) if tensor.requires_grad else tensor, result)


hooks.LAZY_TYPES.add(Lazy)


class _Forwarding(Owner):
    """The recorder of a lazy tensor whose `value` is the real one."""

    def call(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = mapped(Lazy, lambda each: each.value if each.recorder is self else each, (args, kwargs))
        if name == hooks.FUNCTION and (rest := [each for each in (*args, *kwargs.values()) if type(each) is Lazy]):
            return rest[0].recorder.call(name, function, args, kwargs)
        return function(*args, **kwargs)

    def real_of(self, value: Tensor, reason: str = "") -> Tensor:
        return value


FORWARDING = _Forwarding()


def lazy(recorder: Any, value: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Lazy:
    is_eager = not torch.compiler.is_compiling()
    tensor = compat.wrapper_subclass(Lazy, shape, dtype=dtype, device=device, dispatch_device=is_eager)
    tensor.recorder, tensor.value, tensor.place = recorder, value, device
    return tensor


def real(tensor: Any, reason: str = "") -> Tensor:
    if type(tensor) is not Lazy or not tensor.recorder.computes:
        return tensor
    tensor.recorder.real_of(tensor.value, reason)
    return tensor.value if type(tensor) is Lazy else tensor


def exchange(tensor: Lazy, other: Tensor) -> bool:
    """Make each of the two objects what the other was, unless C++ holds one. Attributes of the user's stay put."""
    with suppress(RuntimeError), compat.without_function_modes():
        if type(other) is not Lazy and compat.use_count(tensor) == compat.use_count(other) == 1:
            compat.swap_contents(tensor, other)
            tensor.__class__, other.__class__ = type(other), Lazy  # type: ignore[assignment]
            vars(other).update({name: vars(tensor).pop(name) for name in _FIELDS})
            return True
    return False


def forward_to(tensor: Lazy, target: Tensor) -> None:
    tensor.recorder, tensor.value = FORWARDING, target
    hooks.keep_for(tensor)
    if not torch.compiler.is_compiling():  # native code that holds the object may take its memory
        with suppress(RuntimeError), compat.without_function_modes(), compat.without_dispatch(), compat.autograd(False):
            tensor.set_(target.untyped_storage(), target.storage_offset(), target.shape, target.stride())


def _forwarding(target: Tensor) -> Lazy:
    forward_to(tensor := lazy(None, None, target.shape, target.dtype, target.device), target)
    return tensor


def of_same_form(tensor: Lazy) -> Tensor:
    """For an argument of which only the shape, type and device are read."""
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def found(kind: Any, value: Any) -> list[Any]:
    """The instances of `kind` within nested containers."""
    if not isinstance(value, _CONTAINERS):
        return [value] if isinstance(value, kind) else []
    instances = []
    for item in value.values() if isinstance(value, dict) else value:
        if (own := type(item)) is kind:
            instances.append(item)
        elif own not in _ATOMS:
            if isinstance(item, _CONTAINERS):
                instances += found(kind, item) if item else ()
            elif isinstance(item, kind):
                instances.append(item)
    return instances


def mapped(kind: Any, function: Callable[[Any], Any], value: Any) -> Any:
    """A container whose items all stay is itself given back, so it keeps its identity and its class."""
    if not isinstance(value, _CONTAINERS):
        return function(value) if isinstance(value, kind) else value
    items, has_changed = [], False
    for item in value.values() if isinstance(value, dict) else value:
        own = type(item)
        items.append(new := function(item) if own is kind else item if own in _ATOMS else mapped(kind, function, item))
        has_changed |= new is not item
    if not has_changed:
        return value
    if isinstance(value, dict):
        return dict(zip(value, items, strict=True)) if type(value) is dict else value
    return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)


def foreign(name: str) -> str:
    return f"{name} (not one of torch's own functions)"


def spelling(function: Any) -> str:
    """The name of one of torch's functions, methods or properties. Any other's has a space, so is no operation's."""
    name = getattr(function, "__name__", None) or getattr(function, "name", "a function")
    if name == "__get__":
        return getattr(function.__self__, "__name__", name)
    home = getattr(function, "__module__", None) or "torch"
    if home.partition(".")[0] != "torch" or home.startswith((type(torch.ops).__module__, "torch.jit")):
        return foreign(name)
    return "where_self" if function is Tensor.where else name  # the one method with its own order of arguments


name_of = lru_cache(maxsize=4096)(spelling)
