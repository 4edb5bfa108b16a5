"""The front end for eager code that was not written to be traced.

The code runs once, as it stands, on lazy tensors. Each torch call is noted as a node of the tape, and also kept as it
was made. At the first call that has no fused form, the calls so far are replayed on real tensors and the code carries
on as if it had never been recorded: branches, side effects and statistics over all edges behave as they always did.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.overrides import TorchFunctionMode

from fusedgnn.tracing import effects, nodes, tape
from fusedgnn.tracing.lazy import FUNCTION, Lazy, found, lazy, mapped, name_of
from fusedgnn.tracing.operations import CONVERSIONS
from fusedgnn.tracing.recorder import Recorder, node_of, operation_name, packed
from fusedgnn.tracing.shapes import VIEWS
from fusedgnn.tracing.tape import Node, TraceError

_BYPASSED = "a kept or hooked per-edge tensor misses part of its gradient in this call"
_serials = count()
_operation = lru_cache(maxsize=4096)(operation_name)


@dataclass(slots=True)
class _Call:
    """A call that was put off, with values in place of its lazy tensors."""

    name: str
    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    in_place: bool = False
    results: Any = None


class _Value:
    """What a lazy tensor holds between two writes to it: a call that was put off, or else a real tensor."""

    __slots__ = ("base", "call", "node", "position", "real", "serial", "tensor", "writable")

    def __init__(self, node: Node, call: _Call | None, position: int | None = None, real: Any = None) -> None:
        self.node, self.call, self.position, self.real = node, call, position, real
        self.serial = self.tensor = next(_serials)  # `tensor` names the lazy tensor, so stays through writes
        self.base: _Value | None = None  # whose memory it may share
        self.writable = True

    @property
    def root(self) -> _Value:
        return self.base or self


def _pending(values: Iterable[_Value]) -> list[_Value]:
    """Those of the values, and of all that they are made from, that have no real tensor yet. Oldest first."""
    seen: set[_Value] = set()
    stack = list(values)
    while stack:
        value = stack.pop()
        if value.call is not None and value not in seen:
            seen.add(value)
            stack += found(_Value, (value.call.args, value.call.kwargs))
    return sorted(seen, key=lambda value: value.serial)


class Recording(Recorder, TorchFunctionMode):
    """As a context, it also sees the code's calls on real tensors, and so any write to one that the tape reads.

    Where a strict recording stops, any other raises `TraceError`.

    Attributes:
        on_stop: Is told the reason, while the call that gave it is still on the stack.
    """

    on_stop: Callable[[str], None] = staticmethod(lambda reason: None)
    stopped = False

    def __init__(
        self, counts: dict[str, int], device: torch.device, evaluate: Callable[..., Any], strict: bool
    ) -> None:
        Recorder.__init__(self, counts, device, evaluate, strict)
        self._slots: dict[int, int] = {}
        self._tensors: dict[int, weakref.ref[Lazy]] = {}
        self._modes = effects.modes(device.type)
        self.any_layout = strict
        if strict and counts["edge"]:
            self.counts = {**counts, "looped": counts["edge"] + counts["target"]}
        self._arguments: set[int] = set()
        self._bypassed: set[int] = set()
        self._updates: list[effects.RunningStatistics] = []  # that are owed

    def argument(self, name: str, tensor: Tensor, domain: str, index: Tensor | None = None, dim: int = 0) -> Any:
        """A stand-in for `tensor` at one end of each edge, which `index` lists; or for a tensor with a row per edge."""
        if self.stopped:
            return tensor if index is None else tensor.index_select(dim, index)
        if tensor.layout is not torch.strided or tensor.is_complex():
            raise TraceError(f"a {tensor.dtype} tensor in layout {tensor.layout} cannot be an operand")
        item = tensor.shape[:dim] + tensor.shape[dim + 1 :]
        node = _input(self.slot_of(tensor), item, domain, tensor.dtype, name == "fg.ids")
        node = nodes.moved(node.then("front", dim), dim) if dim else node
        is_whole = domain == "edge" or name == "fg.ids"
        gather = None if is_whole else _Call("", torch.index_select, (tensor, dim, index), {})
        return self.argument_again(self._lazy(_Value(node, gather, real=None if gather else tensor)))

    def argument_again(self, tensor: Any) -> Any:
        """Note that the caller holds this tensor, so its being alive does not mean that the code has kept it."""
        if type(tensor) is Lazy:
            self._arguments.add(tensor.value.tensor)
        return tensor

    def run(self, function: Callable[..., Any], arguments: dict[str, Any], *first: Any) -> Any:
        with self:
            return function(*first, **arguments)

    def settle(self, holder: list[Any]) -> None:
        """Compute the lazy tensors that the code has kept. `holder` has the only references that do not count."""
        values = [each.value if self._is_ours(each) else None for each in holder]
        holder[:] = [None if value else each for each, value in zip(holder, values, strict=True)]
        self._settle([*filter(None, values), *self._moments()])
        holder[:] = [self._holding(value) if value else each for each, value in zip(holder, values, strict=True)]

    def _settle(self, later: list[_Value]) -> None:
        kept = self._alive()
        if self._bypassed and any(value.tensor in self._bypassed for value in kept):
            warnings.warn(_BYPASSED, RuntimeWarning, stacklevel=2)
            self.stop("a per-edge tensor is kept after a kernel has computed from it", later)
        if kept:
            self._compute(kept, later)

    def finish(self, holder: list[Any]) -> list[Any]:
        """The real tensors of those in `holder`, which is emptied. Any that the code has kept becomes real too."""
        values = [each.value if self._is_ours(each) else each for each in holder]
        holder.clear()
        wanted = [value for value in values if type(value) is _Value]
        wanted += self._moments()
        self._settle(wanted)
        self._compute(wanted, chained=False)
        self._update_statistics()
        self.stopped, self.inputs = True, []
        return [value.real if type(value) is _Value else value for value in values]

    def stop(self, reason: str, also: Sequence[_Value] = ()) -> None:
        """Replay all that is still needed on real tensors, and record no more."""
        if not self.strict:
            raise TraceError(reason)
        self.stopped = True
        self.on_stop(reason)
        with effects.restored(self._modes, self.device.type):
            pending = _pending([*self._alive(), *also, *self._moments()])[::-1]
            while pending:  # popped, so that each tensor is freed when the code would have freed it
                self._replay(pending.pop())
            self._update_statistics()

    def _moments(self) -> list[_Value]:
        return [value for update in self._updates for value in update.moments]

    def _update_statistics(self) -> None:
        while self._updates:
            update = self._updates.pop(0)
            variance, mean = update.moments
            update.apply(variance.real, mean.real, self.counts["edge"])

    def _batch_norm(self, function: Any, input: Any, mean: Tensor, variance: Tensor, **options: Any) -> Any:
        """Its running statistics are updated when the batch's are known, and before the code can look at them."""
        result = self._put_off("batch_norm", False, function, (input, None, None), options)
        call = _Call("fg.moments", effects.moments, (input.value,), {})
        moments = [
            _Value(each, call, i) for i, each in enumerate(node_of(self.describe_call(call.name, call.args, {}, False)))
        ]
        self._updates.append(effects.RunningStatistics(variance, mean, options["momentum"], moments))
        return result

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Lazy in types:
            return Lazy.__torch_function__(function, types, args, kwargs)
        return self._call_now(name_of(function), function, args, kwargs or {})

    # The code may call a compiled function. This is `torch.compiler.disable`, without a wrapper on every call.
    __torch_function__._torchdynamo_disable = True  # type: ignore[attr-defined]
    set_code_exec_strategy(__torch_function__.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))

    def call(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not self.stopped:
            try:
                if name in ("__bool__", "__float__", "__int__", "__index__", "item"):
                    raise TraceError("a branch on a traced value, or its conversion to a Python value, cannot be fused")
                if name == FUNCTION:
                    return self._apply_function(function, args, kwargs)
                return self._put_off(*_operation(name), function, args, kwargs)
            except TraceError as error:
                roots = [each.value.root for each in found(Lazy, (args, kwargs)) if each.recorder is self]
                if name in ("register_hook", "retain_grad") and any(root.tensor in self._bypassed for root in roots):
                    warnings.warn(_BYPASSED, RuntimeWarning, stacklevel=2)
                # Values per node are small: they are computed, and the edges stay fused.
                if not self.strict or any(root.call and root.node.domain != "row" for root in roots):
                    self.stop(str(error))
        return self._call_now(name, function, *mapped(Lazy, _real, (args, kwargs)))

    def dispatch(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function._schema.is_mutable and args and type(args[0]) is not Lazy and torch.is_grad_enabled():
            raise RuntimeError(f"compiled code writes a per-edge tensor with {function}; undo with fusedgnn.restore")
        if function is torch.ops.aten.view.default:  # which `reshape` chooses, since stand-ins look contiguous
            function = torch.ops.aten.reshape.default
        with effects.autograd_again():
            if not self.stopped:
                self.stop(f"compiled code calls {function}")
            result = function(*mapped(Lazy, _real, args), **mapped(Lazy, _real, kwargs))
        # The autograd above this call would overwrite the results' history, so it gets stand-ins.
        return mapped(Tensor, lambda tensor: self._forwarding(tensor) if tensor.requires_grad else tensor, result)

    def describe(self, value: Any) -> Any:
        return value.node if type(value) is _Value else Recorder.describe(self, value)

    def slot_of(self, tensor: Tensor) -> int:
        if id(tensor) not in self._slots:
            if self.strict and type(tensor) not in (Tensor, torch.nn.Parameter):
                raise TraceError(f"an operand is a {type(tensor).__name__}, a subclass of Tensor")
            self._slots[id(tensor)] = Recorder.slot_of(self, tensor)
        return self._slots[id(tensor)]

    def _is_ours(self, value: Any) -> bool:
        return type(value) is Lazy and value.recorder is self

    def _captured(self, tensor: Tensor) -> Any:
        if type(tensor) is Lazy:
            return tensor.value if tensor.recorder is self else _real(tensor)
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
            args, kwargs = mapped(Lazy, _of_same_form, (args[1:], kwargs))
            args = (first, *args)
            if type(first) is not Lazy:
                return function(*args, **kwargs)
        if name in ("scatter_add", "index_add") and type(first) is not Lazy and isinstance(first, Tensor):
            messages = found(Lazy, (args, kwargs))[-1]
            if messages.value.call is not None:  # onto zeros of our own, which are then added to the code's tensor
                sums = function(messages.new_zeros(first.shape, dtype=first.dtype), *args[1:], **kwargs)
                return first.add_(sums) if in_place else first + sums
        in_place = in_place or bool(kwargs.get("inplace"))
        if in_place and not (self._is_ours(first) and self._may_overwrite(first.value)):  # type: ignore[union-attr]
            raise TraceError(f"{name} in place, on a tensor that is shared or has views")
        captured = [
            each.value if type(each) is Lazy and each.recorder is self else mapped(Tensor, self._captured, each)
            for each in args
        ]
        call = _Call(name, function, captured, kwargs and mapped(Tensor, self._captured, kwargs), in_place)
        if name == "dropout":
            call.kwargs = self.with_seed(name, args, call.kwargs)
        result = node_of(self.describe_call(name, call.args, call.kwargs, in_place))
        if "seed" in call.kwargs:
            call.function = partial(self._replay_dropout, result, in_place)
        elif name in CONVERSIONS and result is captured[0].node:
            return first
        if in_place:
            written = _Value(result, call)
            written.tensor, first.value = first.value.tensor, written  # type: ignore[union-attr]
            return first
        several = type(result) is tuple
        values = [_Value(each, call, i) for i, each in enumerate(result)] if several else [_Value(result, call)]
        if name in VIEWS and type(captured[0]) is _Value and not _indexes(name, captured):
            for value in values:
                value.base, value.writable = captured[0].root, captured[0].writable and "expand" not in name
        elif name == "expand_as":
            values[0].writable = False
        return packed(name, tuple(map(self._lazy, values))) if several else self._lazy(values[0])

    def _may_overwrite(self, value: _Value) -> bool:
        shared = any(other is not value and other.root is value.root for other in self._alive(real_too=True))
        return value.root.call is not None and value.writable and not shared

    def _apply_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Only a recording that cannot stop goes on: with the arguments stored, and stand-ins for the results."""
        reason = "an autograd.Function takes a per-edge tensor"
        if self.strict:
            raise TraceError(reason)
        self.on_stop(reason)

        def stand_in(tensor: Tensor) -> Tensor:
            return self.argument("fg.input", tensor, "edge") if tensor.shape[:1] == (self.counts["edge"],) else tensor

        return mapped(Tensor, stand_in, function(*mapped(Lazy, _real, args), **mapped(Lazy, _real, kwargs)))

    def _call_now(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._updates and any(u.touches(each) for u in self._updates for each in found(Tensor, (args, kwargs))):
            self.stop("running statistics are used after batch_norm has updated them")
        if not self.stopped and (written := effects.written(name, _operation(name)[1], args, kwargs)):
            leaves = tape.walk(value.node for value in (*self._alive(real_too=True), *self._moments()))
            slots = {
                each.attr if each.op == "input" else each.attr[0] for each in leaves if each.op in ("input", "ids")
            }
            if any(effects.overlap(self.inputs[slot], tensor) for slot in slots for tensor in written):
                self.stop(f"a tensor is changed in place after it was read, or may be, by {name}")
        return function(*args, **kwargs)

    def _replay_dropout(self, dropout: Node, in_place: bool, tensor: Tensor, *_: Any, **__: Any) -> Tensor:
        """With the program's own mask, which results that are already computed may have used."""
        (factor,) = self.evaluate([nodes.factors_of(dropout)], self.inputs)
        return tensor.mul_(factor) if in_place else tensor * factor

    def _lazy(self, value: _Value) -> Lazy:
        node = value.node
        tensor = lazy(self, value, nodes.full_shape(node, self.counts), node.dtype, self.device)
        self._tensors[value.tensor] = weakref.ref(tensor)
        return tensor

    def _holding(self, value: _Value) -> Tensor:
        alive = self._tensors[value.tensor]() if value.tensor in self._tensors else None
        return value.real if value.call is None else self._lazy(value) if alive is None else alive

    def _forwarding(self, tensor: Tensor) -> Lazy:
        stand_in = lazy(self, _Value(None, None, real=tensor), tensor.shape, tensor.dtype, tensor.device)  # type: ignore[arg-type]
        stand_in.known = tensor
        return stand_in

    def _alive(self, real_too: bool = False) -> list[_Value]:
        tensors = [reference() for reference in self._tensors.values()]
        return [each.value for each in tensors if each is not None and (real_too or each.value.call is not None)]

    def real_of(self, value: _Value) -> Tensor:
        if value.call is not None:
            alive = self._alive()
            upstream = {each for each in _pending([value]) if each.node.floating}.intersection(alive)
            # The result must depend on each tensor that the code may yet keep or hook. Stage arguments are too large.
            skipped = {each for each in upstream if each.tensor in self._arguments and each is not value}
            self._compute([value, *upstream - skipped], [*alive, *self._moments()])
            self._bypassed.update(each.tensor for each in skipped if value.real.requires_grad and self.strict)
        return value.real

    def _compute(self, wanted: Sequence[_Value], others: Sequence[_Value] = (), chained: bool = True) -> None:
        """Give values their tensors, by kernels. One that is made from another reads that one's tensor, as in torch.

        `others` will be needed later, and are recorded anew so that they do too.
        """
        while waiting := [value for value in wanted if value.call is not None]:
            roots = list(dict.fromkeys(value.root for value in waiting if value.root.call is not None))
            if len(roots) > 1 and chained:
                roots = [root for root in roots if set(_pending([root])[:-1]).isdisjoint(roots)]
            # A gather or a view is made as the code made it. Each is a step of its own: more may depend on it.
            copies = [root for root in roots if self.strict and not root.call.name]  # type: ignore[union-attr]
            viewed = [value for value in waiting if value.root.call is None]
            try:
                with effects.restored(self._modes, self.device.type):
                    for value in _pending(viewed) or copies:
                        self._replay(value)
                    if not (viewed or copies):
                        tensors = self.evaluate([nodes.in_full(root.node) for root in roots], self.inputs)
                        for root in roots:
                            self._bind(root, tensors.pop(0))
                if others or len(wanted) > 1:
                    self._record_again([*wanted, *others])
            except TraceError as error:
                return self.stop(str(error), [*wanted, *others])

    def _record_again(self, values: Sequence[_Value]) -> None:
        for value in _pending(values):
            call = value.call
            if call is not None and call.name:
                result = node_of(self.describe_call(call.name, call.args, call.kwargs, call.in_place))
                value.node = result if value.position is None else result[value.position]

    def _replay(self, value: _Value) -> None:
        call = value.call
        assert call is not None
        args, kwargs = mapped(_Value, lambda each: each.real, (call.args, call.kwargs))
        if call.results is None:
            call.results = call.function(*args, **kwargs)
        tensor = call.results if value.position is None else call.results[value.position]
        self._bind(value, tensor, is_new=not any(tensor is each for each in found(Tensor, (args, kwargs))))

    def _bind(self, value: _Value, tensor: Tensor, is_new: bool = True) -> None:
        """The lazy object itself becomes the tensor, wherever the code has put it; failing that, it passes calls on."""
        stand_in = self._tensors.pop(value.tensor, type(None))()
        if stand_in is not None:
            stand_in.known = tensor
            if is_new and self.strict:
                with suppress(RuntimeError), torch._C.DisableTorchFunction():  # C++ holds one of them
                    torch.utils.swap_tensors(stand_in, tensor)
                    tensor = stand_in
        value.real, value.call = tensor, None
        if not self.stopped:
            value.node = nodes.stored(self.slot_of(tensor), value.node)


@lru_cache(maxsize=4096)
def _input(slot: int, item: Sequence[int], domain: str, dtype: torch.dtype, is_ids: bool = False) -> Node:
    if is_ids:
        return tape.node("ids", (), (slot, domain), (), "edge", dtype)
    return tape.node("input", (), slot, tuple(item), domain, dtype)


def _real(tensor: Any) -> Tensor:
    return tensor.recorder.real_of(tensor.value) if type(tensor) is Lazy else tensor


def _of_same_form(tensor: Lazy) -> Tensor:
    """For an argument of which only the shape, type and device are read."""
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _indexes(name: str, args: Sequence[Any]) -> bool:
    return name == "getitem" and bool(found(_Value, args[1]))
