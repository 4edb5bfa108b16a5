"""The lazy values of a whole model that have one number of edges.

No graph is given: the index tensors that the code gathers and scatters by are its ends. A value is computed when the
code needs it, and recording goes on afterwards. Of the values on the way, only those that the code can still reach are
stored, so hooks, kept tensors and their gradients behave as in stock.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fusedgnn.capture import effects, liveness
from fusedgnn.capture.deferral import Call, Deferral, Value, input_node, of_same_form, operation_of, pending, real
from fusedgnn.capture.lazy import FUNCTION, Lazy, found, mapped
from fusedgnn.capture.spellings import Scatter
from fusedgnn.tape import form, nodes
from fusedgnn.tape.calls import node_of
from fusedgnn.tape.form import TraceError
from fusedgnn.tape.ops.table import is_random

if TYPE_CHECKING:
    from fusedgnn.capture.watcher import Watcher

GATHER, SCATTER = "fg.gather", "fg.scatter"
NARROW = 4  # values per edge, such as a weight or an offset, that are not worth a word
_CHANGED_UNSEEN = "a tensor was changed by set_ or by native code after a gather from it; gather from a clone"
_TABLE_COPIES = 8  # that a kernel sums a table's gradient in
_LEAST_DEGREE, _MOST_INDICES = 1.5, 3
_FEW_ROWS, _MANY_ROWS = 1, 16  # of a table, per edge
PRODUCTS = ("linear", "matmul", "mm", "bmm", "einsum", "bilinear")


class End(NamedTuple):
    ids: Value
    rows: Any  # an int, or its symbol


class EdgeSet(Deferral):
    def __init__(self, watcher: Watcher, edges: Any, device: torch.device) -> None:
        super().__init__({"edge": edges}, device, self.evaluate, strict=True)
        del self.evaluate  # the method is found on the class; a cycle would keep each step's edges
        self.watcher, self.swaps = watcher, watcher.is_eager
        self.ends: dict[str, End] = {}
        self._unrecorded: set[Value] = set()  # they made sense for other ends, so only torch can compute them
        self._copied: weakref.WeakSet[Value] = weakref.WeakSet()  # gathers that torch was faster at
        self._is_stale = False  # whether the pending values' nodes must be recorded again

    # Recording

    def gather(self, table: Tensor, ids: Value, wraps: bool) -> Tensor:
        stays_lazy = self._is_ours(table) and table.value.node.domain == "row" and self._end_of(ids) == "target"  # type: ignore[attr-defined]
        captured = self._captured(table if stays_lazy else real(table))
        if not self._end_of(ids) and (free := [end for end in form.ENDS if end not in self.ends]):
            self._set_ends({**self.ends, free[0]: End(ids, table.shape[0])})
        version = None if type(captured) is Value or not self.watcher.is_eager else effects.version(captured)
        return self.put_off(Call(GATHER, _gather, [captured, ids, wraps], {}, version=version))

    def scatter(self, scatter: Scatter, ids: Value, start: float) -> Tensor:
        """Onto rows that all hold `start`."""
        target, values = End(ids, scatter.start.shape[scatter.dim]), self._captured(scatter.values)
        if not self._is_same(target, self.ends.get("target")):
            self._compute_rows()
            self._set_ends({"target": target, **self._sources(pending([values]), target)})
        options = {"start": start, "include_self": scatter.include_self, "counts_ties": self._modes[0]}
        replay = partial(_scatter, target.rows, scatter.wraps and not self.watcher.checks(ids.real))
        return self.put_off(Call(SCATTER, replay, [values, ids, scatter.reduce], options))

    def adopt(self, tensor: Tensor) -> Value:
        """A real tensor with a row per edge."""
        item = tuple(map(self.watcher.fixed, tensor.shape[1:]))
        return Value(input_node(0, item, "edge", tensor.dtype), None, real=self._captured(tensor))

    def by_torch(self, function: Any, argument: Value, like: Any, dtype: torch.dtype) -> Tensor:
        """A result per target with no fused form, which code seldom reads, so that the argument may never be stored."""
        if not self._is_ours(like):
            return function(self.real_of(argument))
        value = Value(like.value.node.but(dtype=dtype), Call("a function of another library", function, [argument], {}))
        self._unrecorded.add(value)
        return self._lazy(value)

    def put_off(self, call: Call) -> Tensor:
        return self._lazy(Value(self._record(call), call))

    def call(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        lazies = found(Lazy, (args, kwargs))
        if any(each.known is not None for each in lazies):
            args, kwargs = mapped(Lazy, lambda each: each if each.known is None else each.known, (args, kwargs))
            return function(*args, **kwargs) if name == FUNCTION else self.watcher.call(name, function, args, kwargs)
        try:
            if name == FUNCTION:
                raise TraceError("an autograd.Function takes a per-edge tensor")
            return self._put_off(*operation_of(name), function, args, kwargs)
        except TraceError as error:
            self.compute([each.value for each in lazies if self._is_ours(each)], str(error))
        return self.watcher.call_now(name, function, *mapped(Lazy, real, (args, kwargs)))

    def _put_off(self, name: str, in_place: bool, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        first: Any = args[0] if args else kwargs.get("input")
        if name == "expand_as" and not (type(first) is Lazy or first.is_floating_point()):  # an index, for a scatter
            return function(*mapped(Lazy, of_same_form, args), **mapped(Lazy, of_same_form, kwargs))
        drops = name == "dropout" and is_random(*args, **kwargs)
        if drops or (name == "batch_norm" and kwargs.get("training")):
            if not (self._is_ours(first) and self._is_worth_a_pass(first.value)):
                raise TraceError(f"{name} is faster by itself unless it is of a value of both ends")
            if drops and self.watcher.options.exact_dropout:
                return self._dropout(in_place or bool(kwargs.get("inplace")), function, args, kwargs)
            self.watcher.fuses |= drops  # so that the same code draws the same way again
        return super()._put_off(name, in_place, function, self.watcher.with_free_numbers(name, args), kwargs)

    def _is_worth_a_pass(self, value: Value) -> bool:
        return value.node.domain != "row" and len(_ids_of(pending([value]))) > 1

    def _dropout(self, in_place: bool, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Torch draws the mask, now, as it would have."""
        if not args or not args[0].is_floating_point():
            raise TraceError("dropout of integers, or of an argument that is given by name")
        transposes = any(each.op in ("permute", "moved") for each in form.walk([args[0].value.node]))
        per_edge = [each for each in self.inputs if each.dim() > 1 and "edge" in self.domains_with(each.shape[0])]
        if transposes or any(each.stride(0) == 1 < each.shape[-1] for each in per_edge):
            raise TraceError("dropout of a transposed value, whose mask follows its layout in memory")
        rate, mask = kwargs.get("p"), torch.empty(args[0].shape, dtype=args[0].dtype, device=self.device)
        if self.watcher.is_eager and mask.is_cpu and type(rate) is float and 0 < rate < 1:
            mask.bernoulli_(1 - rate).div_(1 - rate)
        else:
            mask = function(mask.fill_(1), *args[1:], **kwargs)
        return args[0].mul_(mask) if in_place else args[0] * mask

    def _record(self, call: Call) -> Any:
        if self._is_stale:
            self._record_again()
        args = call.args
        if call.name == GATHER and type(args[0]) is Value and args[0].call is None:
            args = [args[0].real, *args[1:]]
        return node_of(self.describe_call(call.name, args, call.kwargs, call.in_place))

    def _record_again(self, also: Sequence[Value] = ()) -> None:
        """From fresh slots, so that each layer of a model gives the same tape."""
        self._forget_tape()
        self._is_stale = False
        with effects.restored(self._modes, self.device.type):
            for value in pending([*self._alive(), *self._moments(), *also]):
                try:
                    result = self._record(value.call)  # type: ignore[arg-type]
                    value.node = result if value.position is None else result[value.position]
                except TraceError:
                    self._unrecorded.add(value)

    def _forget_tape(self) -> None:
        self.inputs, self._slots, self._unrecorded, self.calls, self._is_stale = [], {}, set(), 0, True

    def describe(self, value: Any) -> Any:
        if type(value) is not Value:
            return super().describe(self.watcher.fixed(value))
        if value.call is not None:
            if value in self._unrecorded:
                raise TraceError("a value is left from a scatter by another index")
            return value.node
        tensor, end = value.real, self._end_of(value)
        if not end and value.node:
            return nodes.stored(self.slot_of(tensor), value.node)
        return input_node(self.slot_of(tensor), (), end or "edge", tensor.dtype, bool(end))

    def describe_tensor(self, tensor: Tensor) -> tuple[Any, ...]:
        kind, slot, shape, *rest = super().describe_tensor(tensor)
        # Compiled code serves any number of nodes and edges.
        if any(type(size) is not int and "edge" in self.domains_with(size) for size in shape[1:]):
            raise TraceError("the edges are not the first dimension of an operand, and their number varies")
        if rest[1] and type(shape[0]) is not int:
            shape = (-1, *shape[1:])
        return kind, slot, tuple(map(self.watcher.fixed, shape)), *rest

    def domains_with(self, count: Any) -> tuple[str, ...]:
        return tuple([domain for domain, items in self.counts.items() if self.watcher.are_equal(items, count)])

    def is_plain(self, tensor: Tensor) -> bool:
        return self.watcher.is_plain(tensor)

    # The ends

    def _end_of(self, ids: Value) -> str | None:
        return next((end for end, known in self.ends.items() if known.ids is ids), None)

    def _is_same(self, first: End, second: End | None) -> bool:
        return second is not None and first.ids is second.ids and self.watcher.are_equal(first.rows, second.rows)

    def _set_ends(self, ends: dict[str, End]) -> None:
        changed = not all(self._is_same(known, ends.get(end)) for end, known in self.ends.items())
        new = [known.ids for known in ends.values() if self._end_of(known.ids) is None]
        if changed or (new and _ids_of(self._pending()).intersection(new)):
            self._is_stale = True
        self.ends, self.counts = ends, {"edge": self.counts["edge"], **{end: each.rows for end, each in ends.items()}}

    def _by_size(self, cone: Iterable[Value]) -> list[End]:
        """The indices that the cone gathers by, the one with the most to gather first. The others are look-ups."""
        sizes: Counter[tuple[Value, int]] = Counter()
        ends = {}
        for table, ids in _gathers(cone):
            key = ids, self.watcher.estimate(table.shape[0])
            sizes[key] += self.watcher.estimate(table.numel())
            ends[key] = End(ids, table.shape[0])
        return [ends[key] for key, _ in sizes.most_common()]

    def _sources(self, cone: Iterable[Value], target: End) -> dict[str, End]:
        return next(({"source": end} for end in self._by_size(cone) if end.ids is not target.ids), {})

    def _choose_ends(self, cone: list[Value], live: list[Value]) -> None:
        target = self.ends.get("target")
        if not any(value.node.domain == "row" for value in pending([*cone, *live])):
            largest = self._by_size(cone)[:2]
            if largest and not any(self._is_same(end, target) for end in largest):
                target = largest[-1] if not self._is_same(largest[-1], self.ends.get("source")) else largest[0]
        if target is not None:
            self._set_ends(
                {**{end: e for end, e in self.ends.items() if e.ids is not target.ids}, "target": target}
                | self._sources(cone, target)
            )

    def _compute_rows(self) -> None:
        """Those that the code can still use, before the targets change."""
        if any(value.node.domain == "row" for value in self._pending()):
            live = self._live()
            read = [arg for value in pending(live) if value.node.domain != "row" for arg in _arguments(value)]
            self.compute([value for value in (*live, *read) if value.call and value.node.domain == "row"])

    # Computing

    def real_of(self, value: Value) -> Tensor:
        self.compute([value])
        return value.real

    def stop(self, reason: str) -> None:
        self.compute([*self._live(), *self._moments()], reason)

    def finish(self) -> None:
        """Give a tensor to every value that is still held."""
        self.compute([*self._alive(), *self._moments()])

    def _pending(self) -> list[Value]:
        return pending([*self._alive(), *self._moments()])

    def _live(self, known: Sequence[Value] = ()) -> list[Value]:
        """The pending values that the code can still reach."""
        tensors = [each for ref in self._tensors.values() if (each := ref()) is not None and each.value.call]
        values, each = [tensor.value for tensor in tensors], None
        if not self.watcher.is_eager or set(values) <= set(known):
            return values
        return [
            value for value, flag in zip(values, liveness.reachable(tensors, self.watcher.frame), strict=True) if flag
        ]

    def compute(self, wanted: Sequence[Value], reason: str = "") -> None:
        """Give the values their tensors. `reason` is why the code cannot go on without them."""
        if not (wanted := [value for value in wanted if value.call is not None]):
            return
        for call in [value.call for value in pending(wanted)]:
            if call and call.version is not None and call.version != effects.version(call.args[0]):
                raise RuntimeError(_CHANGED_UNSEEN)
        live = self._live(wanted)
        with self.watcher.paused(), effects.restored(self._modes, self.device.type):
            stored = self._to_store([*wanted, *self._moments()], live)
            while waiting := sorted((value for value in stored if value.call), key=lambda value: value.serial):
                stored = set(waiting)
                ready = [value for value in waiting if stored.isdisjoint(pending([value])[:-1])]
                cheap = [value for value in ready if _is_torchs(value)]
                if not cheap and self._fuse(ready, live, reason if set(ready) & {each.root for each in wanted} else ""):
                    continue
                waiting = pending(cheap or ready)[::-1]
                del ready, cheap
                while waiting:  # popped, so that each tensor is freed when the code would have freed it
                    self._replay(waiting.pop())
                self._forget_tape()
            # A view must share its base's memory before either is written.
            for value in pending(each for each in self._alive() if each.root.call is None):
                self._replay(value)
            self._update_statistics()
            self._forget_tape()

    def _to_store(self, wanted: list[Value], live: list[Value]) -> set[Value]:
        """The wanted values, the live ones that they are made from, and those that would repeat their products."""
        stored: set[Value] = set()
        while wanted:
            while wanted:
                if (value := wanted.pop()).call and value not in stored:
                    stored.add(value)
                    wanted += _arguments(value) if _is_torchs(value) and value.call.name != GATHER else ()
            cone = set(pending(stored))
            for value in set(live) - stored:
                own = cone.intersection(_pending_until(value, stored))
                is_costly = any(each.call.name in PRODUCTS for each in pending(own))  # type: ignore[union-attr]
                if value.root in cone or (own and (is_costly or value.node.domain == "row")):
                    wanted.append(value)
        return stored

    def _fuse(self, outputs: list[Value], live: list[Value], reason: str) -> bool:
        """Whether kernels have computed the outputs, or torch a part of them. If not, they are for torch."""
        cone = pending(outputs)
        if (
            reason
            and any(v.node.domain != "row" and math.prod(v.node.shape) > NARROW for v in outputs)
            and _ids_of(cone)
        ):
            self.watcher.note(reason)
        if not self._pays(cone, outputs):
            return False
        self._choose_ends(cone, live)
        self._record_again(outputs)  # whose lazy tensors the garbage collector may have taken by now
        if self._unrecorded.intersection(cone):
            return False
        if large := [value for value in cone if self._is_faster_copied(value, cone)]:
            self._copied.update(large)
            for value in large:
                self._replay(value)
            return True
        if any(each._backward_hooks for each in self.inputs):  # which an output's unused sibling would call with None
            outputs = outputs[:1]
        outputs = _sharing_with_the_first(outputs)
        try:
            tensors = self.evaluate([nodes.in_full(value.node) for value in outputs], self.inputs)
        except TraceError as error:
            self.watcher.note(str(error))
            return False
        for value in outputs:
            self._bind(value, tensors.pop(0))
        self._forget_tape()
        return True

    def _pays(self, cone: list[Value], outputs: list[Value]) -> bool:
        """Whether the per-edge tensors that are never made outweigh a kernel's set-up."""

        def width(values: Iterable[Value]) -> int:
            return sum(math.prod(each.node.shape) for each in values if each.node.domain not in ("row", "param"))

        copied = {arg for value in cone for arg in _arguments(value) if arg in self._copied}
        if not (_needs_ends(cone) or len(copied) > 1) or not self._shares_work(cone):
            return False
        spared = width(value for value in cone if value.base is None and value not in outputs)
        return spared >= 2 * width(outputs) and self.watcher.is_worth_fusing(self.counts["edge"], spared)

    def _shares_work(self, cone: list[Value]) -> bool:
        """A kernel repeats products for the gradient: a loss on rows that are picked once, or on many categories."""
        if not (self._modes[0] and any(value.node.op == "linear" for value in cone) and self.watcher.fewest_values):
            return True
        estimate, scatters = self.watcher.estimate, any(value.call and value.call.name == SCATTER for value in cone)
        rows = [table.shape[0] for table, _ in _gathers(cone)] + [self.counts.get("target", 0)] * scatters
        is_shared = any(estimate(count) * _LEAST_DEGREE <= estimate(self.counts["edge"]) for count in rows)
        return is_shared and (scatters or len(_ids_of(cone)) <= _MOST_INDICES)

    def _is_faster_copied(self, value: Value, cone: list[Value]) -> bool:
        """Whether it gathers from a table with so many rows that work on each would outweigh that on the edges."""
        for table, _ in _gathers([value]):
            rows_per_edge = self.watcher.estimate(table.shape[0]) / self.watcher.estimate(self.counts["edge"])
            learns = self._modes[0] and table.requires_grad
            if value.node.domain not in form.ENDS:
                return learns and rows_per_edge * _TABLE_COPIES > 1
            of_this_end = [each for each in cone if each.node.domain == value.node.domain and each.call.name != GATHER]  # type: ignore[union-attr]
            has_work = any(each.base is None or (learns and each.node.op == "slice") for each in of_this_end)
            has_work |= any(each.node.op == "linear" for each in cone)  # which a rewrite may move to the ends
            return rows_per_edge > (_FEW_ROWS if has_work else _MANY_ROWS)
        return False

    def evaluate(self, outputs: Sequence[form.Node], inputs: list[Tensor]) -> list[Tensor]:
        if all(each.domain in ("edge", "param", "table") and each.op != "ids" for each in form.walk(outputs)):
            return self.watcher.evaluate_rows("region", self.counts["edge"], self.device, outputs, inputs)
        source, target = (self.ends.get(end) or next(iter(self.ends.values())) for end in form.ENDS)
        return self.watcher.evaluate(source, target, outputs, inputs)

    def _replay(self, value: Value) -> None:
        call = value.call
        if call is not None and call.in_place:
            old = call.args[0]
            others = [each for each in self._pending() if each is not value]
            if any(arg.root is old.root for each in others for arg in _arguments(each)):
                call.args = [Value(old.node, None, real=old.real.clone()), *call.args[1:]]
        super()._replay(value)

    def _bind(self, value: Value, tensor: Tensor, is_new: bool = True) -> None:
        holder = self._tensors.get(value.tensor, type(None))()
        if holder is not None and holder.value is not value:  # it was written since
            value.real, value.call = tensor, None
        else:
            super()._bind(value, tensor, is_new or value.call.in_place)  # type: ignore[union-attr]

    def before_write(self, written: list[Tensor]) -> None:
        """Pending calls get copies of what is about to change."""
        copies: dict[int, Tensor] = {}

        def kept(tensor: Tensor) -> Tensor:
            if id(tensor) not in copies and any(effects.overlap(tensor, each) for each in written):
                with self.watcher.paused(), effects.restored(self._modes, self.device.type):
                    copies[id(tensor)] = tensor.clone()
            return copies.get(id(tensor), tensor)

        def kept_value(value: Value) -> Value:
            if value.call is not None or (tensor := kept(value.real)) is value.real:
                return value
            if value.node is None:  # an index, which keeps its end
                value.real = tensor
                return value
            return Value(value.node, None, real=tensor)

        for value in self._pending():
            call: Any = value.call
            call.version = None if call.version is None or kept(call.args[0]) is not call.args[0] else call.version
            call.args, call.kwargs = mapped(Value, kept_value, mapped(Tensor, kept, (call.args, call.kwargs)))
        if copies:
            self._forget_tape()

    def before_use(self, tensors: list[Tensor]) -> None:
        if any(update.touches(tensor) for update in self._updates for tensor in tensors):
            self.compute(self._moments(), "running statistics are used after batch_norm has updated them")


def _sharing_with_the_first(outputs: list[Value]) -> list[Value]:
    """Unrelated results stay apart: from one node of autograd's, either gradient would visit both histories."""
    parts = {
        value: {each for each in form.walk([value.node]) if each.floating and each.op not in ("const", "number")}
        for value in outputs
    }
    shared = parts.pop(outputs[0])
    while joining := [value for value, own in parts.items() if own & shared]:
        shared = shared.union(*map(parts.pop, joining))
    return [value for value in outputs if value not in parts]


def _arguments(value: Value) -> list[Value]:
    return found(Value, (value.call.args, value.call.kwargs)) if value.call else []


def _pending_until(value: Value, stored: set[Value]) -> set[Value]:
    seen, stack = set(), [value]
    while stack:
        if (each := stack.pop()).call and each not in seen and each not in stored:
            seen.add(each)
            stack += _arguments(each)
    return seen


def _is_torchs(value: Value) -> bool:
    """Views, and work per node, are done as the code did them."""
    return value.base is not None or (value.node.domain == "row" and value.call.name != SCATTER)  # type: ignore[union-attr]


def _needs_ends(values: Iterable[Value]) -> bool:
    return any(value.call and value.call.name in (GATHER, SCATTER) for value in values)


def _ids_of(values: Iterable[Value]) -> set[Value]:
    return {value.call.args[1] for value in values if value.call and value.call.name == GATHER}


def _gathers(values: Iterable[Value]) -> list[tuple[Tensor, Value]]:
    """The table and the index of each gather from a real tensor."""
    calls = [value.call.args for value in values if value.call and value.call.name == GATHER]
    pairs = [(table.real if type(table) is Value else table, ids) for table, ids, _ in calls]
    return [pair for pair in pairs if pair[0] is not None]


def _gather(table: Tensor, ids: Tensor, wraps: bool) -> Tensor:
    return table[ids] if wraps else table.index_select(0, ids)


def _scatter(
    rows: int, wraps: bool, values: Tensor, ids: Tensor, reduce: str, start: float, include_self: bool, **_: Any
) -> Tensor:
    out = values.new_full((rows, *values.shape[1:]), start)
    if wraps:
        return out.index_put_((ids,), values, accumulate=True)
    if reduce == "sum" and (include_self or start == 0):
        return out.index_add_(0, ids, values)
    index = ids.long().view(-1, *[1] * (values.dim() - 1)).expand_as(values)
    return out.scatter_reduce_(0, index, values, reduce, include_self=include_self)
