"""The front end for a layer's own code on a given graph.

The code runs once, as it stands, on lazy tensors. At the first call that has no fused form, the calls so far are
replayed on real tensors and the code carries on as if it had never been recorded: branches, side effects and
statistics over all edges behave as they always did.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusedgnn.capture import effects
from fusedgnn.capture.deferral import Call, Deferral, Value, input_node, operation_of, pending, real
from fusedgnn.capture.frames import never_compiled
from fusedgnn.capture.lazy import FUNCTION, Lazy, found, mapped, name_of
from fusedgnn.tape import form, nodes
from fusedgnn.tape.form import TraceError

_BYPASSED = "a kept or hooked per-edge tensor misses part of its gradient in this call"


class Recording(Deferral, TorchFunctionMode):
    """As a context, it also sees the code's calls on real tensors, and so any write to one that the tape reads.

    Where a strict recording stops, any other raises `TraceError`.

    Attributes:
        on_stop: Is told the reason, while the call that gave it is still on the stack.
    """

    on_stop: Callable[[str], None] = staticmethod(lambda reason: None)

    def __init__(
        self, counts: dict[str, int], device: torch.device, evaluate: Callable[..., Any], strict: bool
    ) -> None:
        Deferral.__init__(self, counts, device, evaluate, strict)
        if strict and counts["edge"]:
            self.counts = {**counts, "looped": counts["edge"] + counts["target"]}
        self._arguments: set[int] = set()
        self._bypassed: set[int] = set()

    def argument(self, name: str, tensor: Tensor, domain: str, index: Tensor | None = None, dim: int = 0) -> Any:
        """A stand-in for `tensor` at one end of each edge, which `index` lists; or for a tensor with a row per edge."""
        if self.stopped:
            return tensor if index is None else tensor.index_select(dim, index)
        if tensor.layout is not torch.strided or tensor.is_complex():
            raise TraceError(f"a {tensor.dtype} tensor in layout {tensor.layout} cannot be an operand")
        item = tensor.shape[:dim] + tensor.shape[dim + 1 :]
        node = input_node(self.slot_of(tensor), item, domain, tensor.dtype, name == "fg.ids")
        node = nodes.moved(node.then("front", dim), dim) if dim else node
        is_whole = domain == "edge" or name == "fg.ids"
        gather = None if is_whole else Call("", torch.index_select, (tensor, dim, index), {})
        return self.argument_again(self._lazy(Value(node, gather, real=None if gather else tensor)))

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

    def _settle(self, later: list[Value]) -> None:
        kept = self._alive()
        if self._bypassed and any(value.tensor in self._bypassed for value in kept):
            warnings.warn(_BYPASSED, RuntimeWarning, stacklevel=2)
            self.stop("a per-edge tensor is kept after a kernel has computed from it", later)
        if kept:  # what they are made from may be kept at a later stage, and must then get their share of the gradient
            sources = set(pending(kept)).difference(kept)
            self._compute([*kept, *(value for value in later if value in sources and value.node.floating)], later)

    def finish(self, holder: list[Any]) -> list[Any]:
        """The real tensors of those in `holder`, which is emptied. Any that the code has kept becomes real too."""
        values = [each.value if self._is_ours(each) else each for each in holder]
        holder.clear()
        wanted = [value for value in values if type(value) is Value]
        wanted += self._moments()
        self._settle(wanted)
        self._compute(wanted, chained=False)
        self._update_statistics()
        self.stopped, self.inputs = True, []
        return [value.real if type(value) is Value else value for value in values]

    def stop(self, reason: str, also: Sequence[Value] = ()) -> None:
        """Replay all that is still needed on real tensors, and record no more."""
        if not self.strict:
            raise TraceError(reason)
        self.stopped = True
        self.on_stop(reason)
        with effects.restored(self._modes, self.device.type):
            waiting = pending([*self._alive(), *also, *self._moments()])[::-1]
            while waiting:  # popped, so that each tensor is freed when the code would have freed it
                self._replay(waiting.pop())
            self._update_statistics()

    @never_compiled
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Lazy in types:
            return Lazy.__torch_function__(function, types, args, kwargs)
        return self._call_now(name_of(function), function, args, kwargs or {})

    # The code may call a compiled function. This is `torch.compiler.disable`, without a wrapper on every call.
    __torch_function__._torchdynamo_disable = True  # type: ignore[attr-defined]

    def call(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not self.stopped:
            try:
                if name in ("__bool__", "__float__", "__int__", "__index__", "item"):
                    raise TraceError("a branch on a traced value, or its conversion to a Python value, cannot be fused")
                if name == FUNCTION:
                    return self._apply_function(function, args, kwargs)
                return self._put_off(*operation_of(name), function, args, kwargs)
            except TraceError as error:
                roots = [each.value.root for each in found(Lazy, (args, kwargs)) if each.recorder is self]
                if name in ("register_hook", "retain_grad") and any(root.tensor in self._bypassed for root in roots):
                    warnings.warn(_BYPASSED, RuntimeWarning, stacklevel=2)
                # Values per node are small: they are computed, and the edges stay fused.
                if not self.strict or any(root.call and root.node.domain != "row" for root in roots):
                    self.stop(str(error))
        return self._call_now(name, function, *mapped(Lazy, real, (args, kwargs)))

    def _put_off(self, name: str, in_place: bool, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        first = args[0] if args else None
        if name in ("scatter_add", "index_add") and type(first) is not Lazy and isinstance(first, Tensor):
            messages = found(Lazy, (args, kwargs))[-1]
            if messages.value.call is not None:  # onto zeros of our own, which are then added to the code's tensor
                sums = function(messages.new_zeros(first.shape, dtype=first.dtype), *args[1:], **kwargs)
                return first.add_(sums) if in_place else first + sums
        return super()._put_off(name, in_place, function, args, kwargs)

    def _apply_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Only a recording that cannot stop goes on: with the arguments stored, and stand-ins for the results."""
        reason = "an autograd.Function takes a per-edge tensor"
        if self.strict:
            raise TraceError(reason)
        self.on_stop(reason)

        def stand_in(tensor: Tensor) -> Tensor:
            return self.argument("fg.input", tensor, "edge") if tensor.shape[:1] == (self.counts["edge"],) else tensor

        return mapped(Tensor, stand_in, function(*mapped(Lazy, real, args), **mapped(Lazy, real, kwargs)))

    def _call_now(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._updates and any(u.touches(each) for u in self._updates for each in found(Tensor, (args, kwargs))):
            self.stop("running statistics are used after batch_norm has updated them")
        if not self.stopped and (written := effects.written(name, operation_of(name)[1], args, kwargs)):
            leaves = form.walk(value.node for value in (*self._alive(real_too=True), *self._moments()))
            slots = {
                each.attr if each.op == "input" else each.attr[0] for each in leaves if each.op in ("input", "ids")
            }
            if any(effects.overlap(self.inputs[slot], tensor) for slot in slots for tensor in written):
                self.stop(f"a tensor is changed in place after it was read, or may be, by {name}")
        return function(*args, **kwargs)

    def _holding(self, value: Value) -> Tensor:
        alive = self._tensors[value.tensor]() if value.tensor in self._tensors else None
        return value.real if value.call is None else self._lazy(value) if alive is None else alive

    def real_of(self, value: Value) -> Tensor:
        if value.call is not None:
            alive = self._alive()
            upstream = {each for each in pending([value]) if each.node.floating}.intersection(alive)
            # The result must depend on each tensor that the code may yet keep or hook. Stage arguments are too large.
            skipped = {each for each in upstream if each.tensor in self._arguments and each is not value}
            self._compute([value, *upstream - skipped], [*alive, *self._moments()])
            self._bypassed.update(each.tensor for each in skipped if value.real.requires_grad and self.strict)
        return value.real

    def _compute(self, wanted: Sequence[Value], others: Sequence[Value] = (), chained: bool = True) -> None:
        """Give values their tensors, by kernels. One that is made from another reads that one's tensor, as in torch.

        `others` will be needed later, and are recorded anew so that they do too.
        """
        while waiting := [value for value in wanted if value.call is not None]:
            roots = list(dict.fromkeys(value.root for value in waiting if value.root.call is not None))
            if len(roots) > 1 and chained:
                roots = [root for root in roots if set(pending([root])[:-1]).isdisjoint(roots)]
            # A gather or a view is made as the code made it. Each is a step of its own: more may depend on it.
            copies = [root for root in roots if self.strict and not root.call.name]  # type: ignore[union-attr]
            viewed = [value for value in waiting if value.root.call is None]
            try:
                with effects.restored(self._modes, self.device.type):
                    for value in pending(viewed) or copies:
                        self._replay(value)
                    if not (viewed or copies):
                        tensors = self.evaluate([nodes.in_full(root.node) for root in roots], self.inputs)
                        for root in roots:
                            self._bind(root, tensors.pop(0))
                if others or len(wanted) > 1:
                    self._record_again([*wanted, *others])
            except TraceError as error:
                return self.stop(str(error), [*wanted, *others])

    def _record_again(self, values: Sequence[Value]) -> None:
        for value in pending(values):
            call = value.call
            if call is not None and call.name:
                result = self._record(call)
                value.node = result if value.position is None else result[value.position]

    def _bind(self, value: Value, tensor: Tensor, is_new: bool = True) -> None:
        super()._bind(value, tensor, is_new)
        if not self.stopped:
            value.node = nodes.stored(self.slot_of(value.real), value.node)
