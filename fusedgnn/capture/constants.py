"""Tensors that this call has filled with one number, and has not written since. A scatter may start from one."""

import math
import weakref
from typing import Any

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.backends import memory
from fusedgnn.capture.lazy import found
from fusedgnn.capture.regime import Regime

_FILLS = {"zeros": 0.0, "ones": 1.0, "full": None, "empty": math.nan}
FILLED_BY = {form.format(name): value for name, value in _FILLS.items() for form in ("{}", "new_{}", "{}_like")}
_REFILLS = {"zero": 0.0, "fill": None}
_CONVERSIONS = ("to", "type_as", "cuda", "cpu", "float", "double")
_GIVE_AWAY = ("data", "data_ptr", "storage", "untyped_storage", "cuda_array_interface")
NAMES = frozenset({*FILLED_BY, *_REFILLS, *_CONVERSIONS, *_GIVE_AWAY})
_EXACT = (0, 1, math.inf, -math.inf)  # in every type
_REMEMBERED = 8


class Constants:
    def __init__(self, regime: Regime) -> None:
        self.regime = regime
        self.fresh: dict[int, tuple[weakref.ref[Tensor], float, int | None]] = {}

    def run(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make a call, and note what it fills or gives away."""
        before = self._noted(args[0]) if self.fresh and args else None
        if self.fresh and (name in _GIVE_AWAY or not self.regime.is_eager):  # eagerly, `value_of` finds other uses
            self.use(args, kwargs)
        result = function(*args, **kwargs)
        if name in FILLED_BY and compat.is_profiling() and not ("out" in kwargs or result.requires_grad):
            result = result.detach()  # the profiler holds the first, which could then not be exchanged
        if before is not None and name in _CONVERSIONS:
            self._note(result, before if result.dtype is args[0].dtype or before in _EXACT else None)
        elif (name in FILLED_BY and "out" not in kwargs) or (name in _REFILLS and before is not None):
            value = FILLED_BY.get(name, _REFILLS.get(name))
            self._note(result, kwargs.get("fill_value", args and args[-1]) if value is None else value)
        return result

    def use(self, args: Any, kwargs: dict[str, Any]) -> None:
        for tensor in found(Tensor, (args, kwargs)) if self.fresh else ():
            self.fresh.pop(id(tensor), None)

    def value_of(self, tensor: Tensor) -> float | None:
        """The number in all of the tensor, if nothing but its own object can see its memory."""
        if (value := self._noted(tensor)) is None or math.isnan(value) or not tensor.is_contiguous():
            return None
        if self.regime.is_eager:
            storage = tensor.untyped_storage()
            if not storage.resizable() or (tensor.is_cpu and storage.is_shared()) or compat.storage_users(storage) != 1:
                return None
        if self.regime.may_read(tensor) and tensor.numel():  # native code writes without a sign
            one, step = torch.full((), value, dtype=tensor.dtype, device=tensor.device), tensor.itemsize
            is_uniform = memory.as_bytes(tensor, 0, step) == memory.as_bytes(tensor, step)
            return value if is_uniform and memory.as_bytes(tensor)[:step] == memory.as_bytes(one)[:] else None
        return value

    def _note(self, tensor: Any, value: Any) -> None:
        if type(value) in (int, float) and self.regime.is_plain(tensor) and tensor.is_floating_point():
            fresh, key = self.fresh, id(tensor)
            fresh[key] = weakref.ref(tensor, lambda _: fresh.pop(key, None)), float(value), compat.version(tensor)
            if len(fresh) > _REMEMBERED:
                del fresh[next(iter(fresh))]

    def _noted(self, tensor: Any) -> float | None:
        if id(tensor) not in self.fresh:
            return None
        _, value, version = self.fresh[id(tensor)]
        return value if version == compat.version(tensor) and not tensor.requires_grad else None
