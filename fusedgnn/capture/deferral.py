"""Put off torch's calls on lazy tensors: each is noted as a node of the tape, and also kept as it was made.

So a value can be had in two ways, from kernels or by replaying the calls, and the front ends choose between them.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from fusedgnn.capture import effects
from fusedgnn.capture.lazy import Lazy, found, lazy, mapped
from fusedgnn.tape import form, nodes
from fusedgnn.tape.calls import Recorder, node_of, operation_name, packed
from fusedgnn.tape.form import Node, TraceError
from fusedgnn.tape.ops.shapes import VIEWS
from fusedgnn.tape.ops.table import CONVERSIONS

_serials = count()
operation_of = lru_cache(maxsize=4096)(operation_name)


@dataclass(slots=True)
class Call:
    """A call that was put off, with values in place of its lazy tensors."""

    name: str
    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    in_place: bool = False
    results: Any = None
    version: int | None = None  # of the first argument, where a change that no mode sees must be found out


class Value:
    """What a lazy tensor holds between two writes to it: a call that was put off, or else a real tensor."""

    __slots__ = ("__weakref__", "base", "call", "node", "position", "real", "serial", "tensor", "writable")

    def __init__(self, node: Node, call: Call | None, position: int | None = None, real: Any = None) -> None:
        self.node, self.call, self.position, self.real = node, call, position, real
        self.serial = self.tensor = next(_serials)  # `tensor` names the lazy tensor, so stays through writes
        self.base: Value | None = None  # whose memory it may share
        self.writable = True

    @property
    def root(self) -> Value:
        return self.base or self


def pending(values: Iterable[Value]) -> list[Value]:
    """Those of the values, and of all that they are made from, that have no real tensor yet. Oldest first."""
    seen: set[Value] = set()
    stack = list(values)
    while stack:
        value = stack.pop()
        if value.call is not None and value not in seen:
            seen.add(value)
            stack += found(Value, (value.call.args, value.call.kwargs))
    return sorted(seen, key=lambda value: value.serial)


class Deferral(Recorder):
    """The values of one run of some code, and the lazy tensors that hold them."""

    stopped = False
    swaps = True  # whether a lazy object may become its tensor

    def __init__(
        self, counts: dict[str, int], device: torch.device, evaluate: Callable[..., Any], strict: bool
    ) -> None:
        Recorder.__init__(self, counts, device, evaluate, strict)
        self.any_layout = strict
        self._slots: dict[int, int] = {}
        self._tensors: dict[int, weakref.ref[Lazy]] = {}
        self._modes = effects.modes(device.type)
        self._updates: list[effects.RunningStatistics] = []  # that are owed

    def call(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def stop(self, reason: str) -> None:
        """The code does something that has no fused form."""
        raise NotImplementedError

    def real_of(self, value: Value) -> Tensor:
        raise NotImplementedError

    def is_plain(self, tensor: Tensor) -> bool:
        return type(tensor) in (Tensor, torch.nn.Parameter)

    def _moments(self) -> list[Value]:
        return [value for update in self._updates for value in update.moments]

    def _update_statistics(self) -> None:
        while self._updates:
            update = self._updates.pop(0)
            variance, mean = update.moments
            update.apply(variance.real, mean.real, self.counts["edge"])

    def _batch_norm(self, function: Any, input: Any, mean: Tensor, variance: Tensor, **options: Any) -> Any:
        """Its running statistics are updated when the batch's are known, and before the code can look at them."""
        result = self._put_off("batch_norm", False, function, (input, None, None), options)
        call = Call("fg.moments", effects.moments, (input.value,), {})
        moments = [Value(each, call, i) for i, each in enumerate(self._record(call))]
        self._updates.append(effects.RunningStatistics(variance, mean, options["momentum"], moments))
        return result

    def dispatch(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function._schema.is_mutable and args and type(args[0]) is not Lazy and torch.is_grad_enabled():
            raise RuntimeError(f"compiled code writes a per-edge tensor with {function}; undo with fusedgnn.restore")
        if function is torch.ops.aten.view.default:  # which `reshape` chooses, since stand-ins look contiguous
            function = torch.ops.aten.reshape.default
        with effects.autograd_again():
            if not self.stopped:
                self.stop(f"compiled code calls {function}")
            result = function(*mapped(Lazy, real, args), **mapped(Lazy, real, kwargs))
        # The autograd above this call would overwrite the results' history, so it gets stand-ins.
        return mapped(Tensor, lambda tensor: self._forwarding(tensor) if tensor.requires_grad else tensor, result)

    def describe(self, value: Any) -> Any:
        return value.node if type(value) is Value else Recorder.describe(self, value)

    def slot_of(self, tensor: Tensor) -> int:
        if id(tensor) not in self._slots:
            if self.strict and not self.is_plain(tensor):
                raise TraceError(f"an operand is a {type(tensor).__name__}, a subclass of Tensor")
            self._slots[id(tensor)] = Recorder.slot_of(self, tensor)
        return self._slots[id(tensor)]

    def _is_ours(self, value: Any) -> bool:
        return type(value) is Lazy and value.recorder is self

    def _captured(self, tensor: Tensor) -> Any:
        if type(tensor) is Lazy:
            return tensor.value if tensor.recorder is self else real(tensor)
        if any(update.touches(tensor) for update in self._updates):
            raise TraceError("running statistics are read after batch_norm has updated them")
        return tensor.clone() if effects.is_written_unseen(tensor) else tensor

    def _put_off(self, name: str, in_place: bool, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not args and "input" in kwargs:
            args, kwargs = (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"}
        first = args[0] if args else None
        if effects.modes(self.device.type) != self._modes:
            raise TraceError(f"{name} under no_grad, in a checkpoint, or in another gradient or autocast mode")
        if name == "batch_norm" and kwargs.get("training") and len(args) == 3 and args[1] is not None:
            return self._batch_norm(function, *args, **kwargs)
        if name in ("to", "type_as", "view_as", "expand_as") and (name != "expand_as" or type(first) is Lazy):
            args, kwargs = mapped(Lazy, of_same_form, (args[1:], kwargs))
            args = (first, *args)
            if type(first) is not Lazy:
                return function(*args, **kwargs)
        in_place = in_place or bool(kwargs.get("inplace"))
        if in_place and not (self._is_ours(first) and self._may_overwrite(first.value)):  # type: ignore[union-attr]
            raise TraceError(f"{name} in place, on a tensor that is shared or has views")
        captured = [
            each.value if type(each) is Lazy and each.recorder is self else mapped(Tensor, self._captured, each)
            for each in args
        ]
        call = Call(name, function, captured, kwargs and mapped(Tensor, self._captured, kwargs), in_place)
        if name == "dropout":
            call.kwargs = self.with_seed(name, args, call.kwargs)
        result = self._record(call)
        if "seed" in call.kwargs:
            call.function = partial(self._replay_dropout, result, in_place)
        elif name in CONVERSIONS and result is captured[0].node:
            return first
        if in_place:
            written = Value(result, call)
            written.tensor, first.value = first.value.tensor, written  # type: ignore[union-attr]
            return first
        several = type(result) is tuple
        values = [Value(each, call, i) for i, each in enumerate(result)] if several else [Value(result, call)]
        if name in VIEWS and type(captured[0]) is Value and not _indexes(name, captured):
            for value in values:
                value.base, value.writable = captured[0].root, captured[0].writable and "expand" not in name
        elif name == "expand_as":
            values[0].writable = False
        return packed(name, tuple(map(self._lazy, values))) if several else self._lazy(values[0])

    def _record(self, call: Call) -> Any:
        return node_of(self.describe_call(call.name, call.args, call.kwargs, call.in_place))

    def _replay_dropout(
        self, dropout: Node, in_place: bool, tensor: Tensor, *_: Any, seed: Tensor, **__: Any
    ) -> Tensor:
        """With the program's own mask, which results that are already computed may have used."""
        (factor,) = self.evaluate([nodes.factors_of(dropout, input_node(0, (), "param", seed.dtype))], [seed])
        return tensor.mul_(factor) if in_place else tensor * factor

    def _may_overwrite(self, value: Value) -> bool:
        shared = any(other is not value and other.root is value.root for other in self._alive(real_too=True))
        return value.root.call is not None and value.writable and not shared

    def _lazy(self, value: Value) -> Lazy:
        node = value.node
        tensor = lazy(self, value, nodes.full_shape(node, self.counts), node.dtype, self.device)
        self._tensors[value.tensor] = weakref.ref(tensor)
        return tensor

    def _forwarding(self, tensor: Tensor) -> Lazy:
        stand_in = lazy(self, Value(None, None, real=tensor), tensor.shape, tensor.dtype, tensor.device)  # type: ignore[arg-type]
        stand_in.known = tensor
        return stand_in

    def _alive(self, real_too: bool = False) -> list[Value]:
        tensors = [reference() for reference in self._tensors.values()]
        return [each.value for each in tensors if each is not None and (real_too or each.value.call is not None)]

    def _replay(self, value: Value) -> None:
        call = value.call
        assert call is not None
        args, kwargs = mapped(Value, lambda each: each.real, (call.args, call.kwargs))
        if call.results is None:
            call.results = call.function(*args, **kwargs)
        tensor = call.results if value.position is None else call.results[value.position]
        self._bind(value, tensor, is_new=not any(tensor is each for each in found(Tensor, (args, kwargs))))

    def _bind(self, value: Value, tensor: Tensor, is_new: bool = True) -> None:
        """The lazy object itself becomes the tensor, wherever the code has put it; failing that, it passes calls on."""
        stand_in = self._tensors.pop(value.tensor, type(None))()
        if stand_in is not None:
            if is_new and self.strict and self.swaps and _swapped(stand_in, tensor):
                tensor = stand_in
            else:
                stand_in.known = tensor
        value.real, value.call = tensor, None

    def rehouse(self, value: Value, tensor: Tensor) -> Tensor:
        """Make a real tensor's object hold the value, in place of its lazy tensor."""
        stand_in = self._tensors.pop(value.tensor)()
        holder = tensor if _swapped(stand_in, tensor) else stand_in
        self._tensors[value.tensor] = weakref.ref(holder)  # type: ignore[arg-type]
        return tensor if holder is tensor else tensor.copy_(self.real_of(value))


def _swapped(first: Any, second: Tensor) -> bool:
    with suppress(RuntimeError), torch._C.DisableTorchFunction():  # C++ holds one of them
        own = {key: value for key, value in vars(first).items() if key not in ("recorder", "value", "known")}
        torch.utils.swap_tensors(first, second)
        vars(first).update(own)
        return True
    return False


@lru_cache(maxsize=4096)
def input_node(slot: int, item: Sequence[int], domain: str, dtype: torch.dtype, is_ids: bool = False) -> Node:
    if is_ids:
        return form.node("ids", (), (slot, domain), (), "edge", dtype)
    return form.node("input", (), slot, tuple(item), domain, dtype)


def real(tensor: Any) -> Tensor:
    return tensor.recorder.real_of(tensor.value) if type(tensor) is Lazy else tensor


def of_same_form(tensor: Lazy) -> Tensor:
    """For an argument of which only the shape, type and device are read."""
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _indexes(name: str, args: Sequence[Any]) -> bool:
    return name == "getitem" and bool(found(Value, args[1]))
