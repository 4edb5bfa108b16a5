"""The one recorder: it defers torch's calls on lazy tensors, for whole models, layers and `propagate` alike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fusedgnn.backends.cpu import draws
from fusedgnn.capture import centres, hooks, outer, stack, statistics
from fusedgnn.capture.computing import Computer
from fusedgnn.capture.layouts import layout_of
from fusedgnn.capture.lazy import Lazy, found, lazy, mapped, of_same_form, real
from fusedgnn.capture.modes import Modes
from fusedgnn.capture.taping import Taping
from fusedgnn.capture.values import GATHER, INPUT, SCATTER, Call, EdgeSet, End, Layout, Value, gathers, pending
from fusedgnn.program.limits import MAX_TRACED
from fusedgnn.tape import form, nodes
from fusedgnn.tape.calls import operation_name, packed
from fusedgnn.tape.costs import PRODUCTS
from fusedgnn.tape.form import BUGS, Node, TraceError, refusal
from fusedgnn.tape.ops.loops import CATS
from fusedgnn.tape.ops.shapes import VIEWS
from fusedgnn.tape.ops.table import CONVERSIONS, is_random

operation_of = lru_cache(maxsize=4096)(operation_name)

_TO_PYTHON = ("__bool__", "__float__", "__int__", "__index__", "item")
_TAKE_A_FORM = ("to", "type_as", "view_as", "reshape_as", "expand_as")  # of their later arguments
_END_A_CHAIN = frozenset({*PRODUCTS, *CATS, "stack"})
_BY_TYPE = "an assignment to part of a tensor; join the parts with cat, or look each edge's weights up by its type"


class Recorder(Computer):
    #: While a layer's stage or a function given to `propagate` runs: its name, and its edges.
    layer: tuple[str, EdgeSet | None] = ("", None)
    _calls = 0
    _sets: tuple[EdgeSet, ...] = ()

    def owns(self, tensor: Any) -> bool:
        return type(tensor) is Lazy and tensor.recorder is self

    def edge_set(self, count: Any, device: torch.device, is_chain: bool = False, contracts: bool = False) -> EdgeSet:
        kind = device, Modes.now(device.type), is_chain, contracts
        for edges in self._sets:
            if (edges.device, edges.modes, edges.is_chain, edges.contracts) == kind and self.regime.are_equal(
                edges.count, count
            ):
                return edges
        self._sets = (EdgeSet(count, *kind), *self._sets[:63])
        return self._sets[0]

    @property
    def has_deferred(self) -> bool:
        return bool(self._sets)

    def gathered_counts(self) -> list[Any]:
        return [edges.count for edges in self._sets if not edges.is_chain]

    def is_given(self, count: Any) -> bool:
        return self.layer[1] is not None and self.layer[1].count == count

    def is_busy(self, count: Any) -> bool:
        return any(each.edges.count == count and not (each.is_per_node or each.edges.is_chain) for each in self.held())

    # Where values start

    def adopt(self, edges: EdgeSet, copy: Tensor) -> Lazy:
        """A tensor with a row per edge, which nothing else can see."""
        return self._lazy(self._values(edges, Call(INPUT, lambda tensor, _: tensor, (copy, "edge")))[0])

    def gather(self, edges: EdgeSet, table: Any, end: End, wraps: bool = False) -> Lazy:
        """From a copy, or from a lazy value per node of that end. With `wraps`, it is spelt `table[ids]`."""
        is_lazy = self.owns(table)
        call = Call(GATHER, rows_of, (table.value if is_lazy else table, end, wraps))
        (value,) = self._values(edges, call, {"target" if is_lazy else "source": end})
        value.layout = value.layout if wraps else Layout.IN_ORDER
        return self._lazy(value)

    def scatter(self, values: Lazy, end: End, reduce: str, start: float, spelt: str, **options: bool) -> Lazy:
        """Onto rows that all hold `start`. The options are `include_self` and `counts_ties`."""
        end.is_target = True
        edges = values.value.edges
        self._leave_one_target([values.value], end)
        values = values if self.owns(values) else self.adopt(edges, self.operands.copy(real(values)))
        call = Call(SCATTER, partial(_scatter, spelt), (values.value, end, reduce), {"start": start, **options})
        return self._lazy(self._values(edges, call, {"target": end})[0])

    def own_call(self, edges: EdgeSet, call: Call, target: End | None) -> Lazy:
        """One that brings its own `flat` form."""
        self._leave_one_target(call.arguments, target)
        return self._lazy(self._values(edges, call, {"target": target} if target else {})[0])

    def by_torch(self, function: Any, argument: Any, like: Any, dtype: torch.dtype) -> Tensor:
        """A result per target with no fused form, which code seldom reads, so that the argument may never be stored."""
        if not (self.owns(like) and self.owns(argument)):
            return function(real(argument))
        call = Call("a function of another library", function, (argument.value,), is_opaque=True)
        like = like.value
        return self._lazy(Value(like.node.but(dtype=dtype), call, like.edges, target=like.target, lead=like.lead))

    def apart(self, edges: EdgeSet, call: Call, form: Tensor, base: Value | None) -> Lazy:
        """A result per node, of that shape and type, which no region computes. The call's tensors are copies."""
        (call.args, call.kwargs), call.is_opaque = _frozen((call.args, call.kwargs), None), True
        node = Node("input", (), 0, tuple(form.shape[1:]), "row", form.dtype, 1)
        return self._lazy(Value(node, call, edges, target=End(len(form)), layout=Layout.UNKNOWN, base=base))

    def formed(self, call: Call, value: Value) -> Lazy:
        """The call brings its own `form`, and its tensors are still the code's own."""
        given = mapped(Lazy, lambda each: each.value, (call.args, call.kwargs))
        value.call = replace(call, args=_frozen(given[0], self.operands.copy), kwargs=_frozen(given[1], None))
        learns = any(
            each.learns if type(each) is Value else each.requires_grad for each in found((Tensor, Value), given)
        )
        value.learns = learns and value.edges.modes.grad
        return self._lazy(value)

    # Calls

    def call(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a call that has lazy tensors among its arguments."""
        with stack.suspended():
            if (result := self.deferred(name, function, args, kwargs)) is not None:
                return result
            args, kwargs = mapped(Lazy, real, (args, kwargs))
        result = function(*args, **kwargs)
        return result if self.strict or name != hooks.FUNCTION else mapped(Tensor, self._adopted_if_per_edge, result)

    def _adopted_if_per_edge(self, tensor: Tensor) -> Tensor:
        edges = self._sets[-1]
        return self.adopt(edges, self.operands.copy(tensor)) if tensor.shape[:1] == (edges.count,) else tensor

    def deferred(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """None if torch must run the call. Its lazy arguments are then computed."""
        try:
            with self.lock:
                self._check_call(name)
                return self._deferred(*operation_of(name), function, args, kwargs)
        except _Now as now:
            reason = str(now)
        except (TraceError, *BUGS) as error:
            if not self.strict:
                raise
            reason = str(refusal(error))
        self.compute([each.value for each in found(Lazy, (args, kwargs)) if each.recorder is self], reason)
        return None

    def _check_call(self, name: str) -> None:
        self._calls += 1
        if name == hooks.FUNCTION:
            raise _Now("an autograd.Function takes a per-edge tensor")
        if name in _TO_PYTHON:
            raise TraceError("a branch on a traced value, or its conversion to a Python value, cannot be fused")
        if self._calls > MAX_TRACED and not self.strict:
            raise TraceError(f"the function runs too many operations; the limit is {MAX_TRACED}")

    def _deferred(self, name: str, in_place: bool, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not args and "input" in kwargs:
            args, kwargs = (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"}
        if name in _TAKE_A_FORM and args and not in_place:
            rest, kwargs = mapped(Lazy, of_same_form, (args[1:], kwargs))
            if not self.owns((args := (args[0], *rest))[0]):
                return function(*args, **kwargs)
        own = [each.value for each in found(Lazy, (args, kwargs)) if each.recorder is self]
        self.before_use(args, kwargs)
        matrix = next((value for value in own if value.lead), None)
        edges, in_place = (matrix or own[0]).edges, in_place or bool(kwargs.get("inplace"))
        args, kwargs = mapped(
            Lazy, lambda each: each if self.owns(each) and each.value.edges is edges else real(each), (args, kwargs)
        )
        first: Any = args[0] if args else None
        if Modes.now(edges.device.type) != edges.modes:
            raise TraceError(f"{name} under no_grad, in a checkpoint, or in another gradient or autocast mode")
        if edges.is_chain and name in (PRODUCTS if edges.contracts else _END_A_CHAIN):
            raise _Now
        is_for_nodes = self.strict and all(value.is_per_node for value in own) and not self.holds_edges(edges)
        if is_for_nodes and not (name in outer.NAMES and self.regime.is_eager and any(map(outer.may_wait, own))):
            raise _Now
        if in_place and not (self.owns(first) and self._may_overwrite(first.value)):
            raise TraceError(
                _BY_TYPE if name == "setitem" else f"{name} in place, on a tensor that is shared or has views"
            )
        if name == "dropout" and is_random(*args, **kwargs):
            return self._dropout(in_place, function, args, kwargs)
        if name == "batch_norm" and kwargs.get("training"):
            return self._batch_norm(function, args, kwargs)
        if matrix and matrix.call:
            if (result := centres.reduction(self, name, function, args, kwargs)) is not None:
                return result
            is_plain = matrix.node.floating and not (in_place or kwargs or edges.modes.autocast)
            if is_plain and (result := centres.contraction(name, args)) is not None:
                return result
            args, kwargs = centres.with_centres(self, name, in_place, args, kwargs)
        return self._record(name, in_place, function, self.regime.with_free_numbers(name, args), kwargs)

    def holds_edges(self, edges: EdgeSet) -> bool:
        """Work per node waits only for as long as it may yet join work per edge."""
        return any(value.edges is edges and not value.is_per_node for value in self.held())

    def _record(self, name: str, in_place: bool, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        own = [each.value for each in found(Lazy, (args, kwargs)) if each.recorder is self]
        if (target := self._leave_one_target(own)) is None and name in CATS:
            target = _appended_rows(own, args)
        if not (own := [value for value in own if value.call]):
            raise _Now
        first: Any = args[0] if args else None
        args, kwargs = mapped(Lazy, lambda each: each.value if self.owns(each) else real(each), (args, kwargs))
        call = Call(name, function, args, kwargs, in_place)
        values = self._values(own[0].edges, call, {"target": target} if target else {}, copies=True)
        if in_place:
            values[0].layout, values[0].holder, first.value.holder = first.value.layout, first.value.holder, None
            first.value = values[0]
            return first
        if self.owns(first) and _is_same_tensor(name, first.value, values[0]):
            return first
        if name == "linear" and self.strict and self.regime.is_eager:
            outer.note(self, values[0])
        if viewed := _viewed(call):
            for value in values:
                value.base, value.is_writable = (
                    viewed.root,
                    viewed.is_writable and not name.startswith(("expand", "broadcast")),
                )
        tensors = tuple(map(self._lazy, values))
        return tensors[0] if values[0].position is None else packed(name, tensors)

    def _values(self, edges: EdgeSet, call: Call, ends: Any = None, copies: bool = False) -> list[Value]:
        """With `copies`, the call's real tensors are still the code's own."""
        ends = (ends or {}) if self.strict else self.given_ends()
        result = Taping(self.regime, edges, ends, self.strict).node(call)
        operands = found(Tensor, (call.args, call.kwargs))
        learns = any(each.learns for each in call.arguments) or any(each.requires_grad for each in operands)
        learns = learns and edges.modes.grad and call.name not in ("detach", "fg.moments")
        call.args, call.kwargs = _frozen((call.args, call.kwargs), self.operands.copy if copies else None)
        layers = [each.layer for each in call.arguments if each.call]
        values, layer = [], self.layer[0] if self.layer[1] is edges else next(filter(None, layers), "")
        for position, node in enumerate(result) if type(result) is tuple else [(None, result)]:
            target = ends.get("target") if node.domain in ("row", "looped") or call.name not in CATS else None
            target = target or next((each.target for each in call.arguments if each.call and each.target), None)
            layout = layout_of(call, node, operands)
            values.append(Value(node, call, edges, position, target, layout, learns and node.floating, layer))
            values[-1].lead = call.lead
        return values

    def _lazy(self, value: Value) -> Lazy:
        edges, rows = value.edges, value.target.rows if value.target else 0
        counts = {"edge": edges.count, "target": rows, "looped": edges.count + rows}
        shape = value.shape if value.lead else nodes.full_shape(value.node, counts)
        self.hold(value, tensor := lazy(self, value, shape, value.node.dtype, edges.device))
        return tensor

    def _may_overwrite(self, value: Value) -> bool:
        return value.is_writable and not any(other is not value and other.root is value.root for other in self.held())

    def _leave_one_target(self, values: list[Value], wanted: End | None = None) -> End | None:
        """A kernel has one set of targets, so values per node of any other are computed."""
        targets = {wanted, *(value.target for value in values if value.call)} - {None}
        if len(targets) > 1 and self.strict:
            cone = pending(values)
            wanted = wanted or next((value.target for value in reversed(cone) if value.is_per_node), None)
            read = [each for value in cone if not value.is_per_node for each in value.call.arguments]
            self.compute([each for each in (*values, *read) if each.is_per_node and each.target is not wanted])
            looped = next((value.target for value in values if value.node.domain == "looped"), None)
            return wanted or looped
        return next(iter(targets), None)

    # Calls with effects

    def _check_worth_a_pass(self, name: str, tensor: Any) -> None:
        if not self.owns(tensor) or tensor.value.is_per_node or not tensor.is_floating_point():
            raise TraceError(f"{name} of integers, or of a value per node")
        edges = tensor.value.edges
        if not (edges.is_chain or tensor.value.layer or len({end for _, end in gathers(pending([tensor.value]))}) > 1):
            raise TraceError(f"{name} is faster by itself unless it is of a value of both ends")

    def _dropout(self, in_place: bool, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._check_worth_a_pass("dropout", tensor := args[0])
        edges, rate = tensor.value.edges, args[1] if args[1:] else kwargs.get("p", 0.5)
        if not self.kernels.options.exact_dropout:
            kwargs = {**kwargs, "seed": torch.randint(1 << 62, (), device=edges.device)}
            replay = partial(
                _drop_as_a_kernel, self.kernels, edges, tensor.value.node, tensor.value.lead, rate, in_place
            )
            return self._record("dropout", in_place, replay, args, kwargs)
        if tensor.value.layout is not Layout.IN_ORDER and self.strict:
            raise TraceError("dropout of a transposed value, whose mask follows its layout in memory")
        on_host = self.regime.is_eager and edges.device.type == "cpu"
        if (mask := draws.mask(tensor.shape, tensor.dtype, rate) if on_host else None) is None:
            mask = function(torch.ones(tensor.shape, dtype=tensor.dtype, device=edges.device), *args[1:], **kwargs)
        if tensor.value.node.op not in ("moved", "looped") and not tensor.value.lead:
            mask = self.adopt(edges, mask)
        return tensor.mul_(mask) if in_place else tensor * mask

    def _batch_norm(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._check_worth_a_pass("batch_norm", args[0])
        if len(args) != 3 or args[1] is None:
            return self._record("batch_norm", False, function, args, kwargs)
        tensor, mean, variance = args
        if self.regime.is_eager and not statistics.may_wait(variance, mean):
            raise TraceError("batch_norm in a checkpoint, or with running statistics in shared memory")
        result = self._record("batch_norm", False, function, (tensor, None, None), kwargs)
        moments = self._values(tensor.value.edges, Call("fg.moments", statistics.moments, (tensor.value,)))
        self.updates.append(statistics.Update((variance, mean), kwargs["momentum"], moments))
        return result


class _Now(Exception):
    """The call's arguments are computed, also in a function given to `propagate`. A text says what that loses."""


def _frozen(value: Any, copy: Any) -> Any:
    """The code may change a list of arguments later, as it may a tensor."""
    if isinstance(value, (tuple, list, dict)):
        if isinstance(value, dict):
            return {key: _frozen(each, copy) for key, each in value.items()} if value else {}
        items = [each if type(each) in (Value, int) else _frozen(each, copy) for each in value]
        return items if isinstance(value, list) else tuple(items)
    return copy(value) if copy and isinstance(value, Tensor) else value


def _is_same_tensor(name: str, first: Value, result: Value) -> bool:
    if name == "contiguous":
        return first.base is None and first.layout is Layout.IN_ORDER
    return name in CONVERSIONS and result.node is first.node


def _viewed(call: Call) -> Value | None:
    """The argument whose memory the results may share."""
    if call.name == "einsum":
        return call.arguments[0] if len(found((Value, Tensor), call.args)) == 1 else None
    is_view = call.name in VIEWS and not (call.name == "getitem" and found(Value, call.args[1]))
    return call.args[0] if is_view and type(call.args[0]) is Value else None


def _appended_rows(own: list[Value], args: Sequence[Any]) -> End | None:
    """A `cat` along the edges may append a row for each node, whose ids only a later scatter tells."""
    parts, at = list(args[0] if args else ()), nodes.edges_dim(own[0].node)
    return End(parts[1].shape[at]) if len(parts) == 2 and parts[1].dim() > at else None


def rows_of(table: Tensor, end: End, wraps: bool) -> Tensor:
    """`index_select` and its gradient are the faster, but it lays its result out in order, and takes no negative id."""
    if not end.ids.is_cpu or torch.compiler.is_compiling():
        return table[end.ids] if wraps else table.index_select(0, end.ids)
    return table[end.ids] if wraps and not table.is_contiguous() else table.index_select(0, end.ids.long())


def _scatter(spelt: str, values: Tensor, end: End, reduce: str, start: float, include_self: bool, **_: Any) -> Tensor:
    """As the code spelt it, since torch's spellings save different tensors."""
    out, ids = values.new_full((end.rows, *values.shape[1:]), start), end.ids.long()
    if len(values) != len(ids):  # a row for each node follows the edges
        ids = torch.cat([ids, torch.arange(end.rows, device=ids.device)])
    if spelt in ("index_put", "index_add"):
        return out.index_add_(0, ids, values) if spelt == "index_add" else out.index_put_((ids,), values, True)
    index = ids.view(-1, *[1] * (values.dim() - 1)).expand_as(values)
    if spelt == "scatter_add" and reduce in ("sum", "mean"):
        counts = torch.bincount(ids, minlength=end.rows).clamp(min=1) if reduce == "mean" else None
        out.scatter_add_(0, index, values)
        return out if counts is None else out / counts.view(-1, *[1] * (values.dim() - 1))
    return out.scatter_reduce_(0, index, values, reduce, include_self=include_self)


def _drop_as_a_kernel(
    kernels: Any,
    edges: EdgeSet,
    like: Node,
    lead: Any,
    rate: float,
    in_place: bool,
    tensor: Tensor,
    *_: Any,
    **options: Any,
) -> Tensor:
    """With the program's own mask, which results that are already computed may have used."""
    factors = nodes.factors_of(like, form.node("input", (), 0, (), "param", torch.int64), rate)
    (factor,) = kernels.evaluate(kernels.graph(edges, {}), "dropout", [factors], [options["seed"]], ())
    factor = lead.placed(factor) if lead else factor
    return tensor.mul_(factor) if in_place else tensor * factor
