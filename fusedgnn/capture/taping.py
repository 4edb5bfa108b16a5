"""Deferred calls as nodes of the tape, for one choice of ends."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fusedgnn.capture import matrices
from fusedgnn.capture.regime import Regime
from fusedgnn.capture.values import GATHER, Call, EdgeSet, End, Lead, Value
from fusedgnn.tape import form, nodes
from fusedgnn.tape.calls import Describer, node_of
from fusedgnn.tape.form import Node, TraceError, refusal


class Taping(Describer):
    """When a call is deferred, its node gives its shape. When values are computed, their calls give a whole tape.

    Attributes:
        stored: The value, if any, whose tensor each input is.
    """

    def __init__(self, regime: Regime, edges: EdgeSet, ends: dict[str, End], strict: bool) -> None:
        counts = {"edge": edges.count, **{name: end.rows for name, end in ends.items()}}
        if strict and "target" in counts:
            counts["looped"] = counts["edge"] + counts["target"]
        super().__init__(counts, edges.device, strict)
        self.regime, self.ends = regime, ends
        self.stored: dict[int, Value] = {}
        self._nodes: dict[Value, Node] = {}
        self._is_whole = self._hides_rows = self._has_hidden = False
        self._slots: dict[int, int] = {}
        self._flat: dict[tuple[int, Lead, int], tuple[Tensor, Tensor]] = {}

    def node(self, call: Call) -> Any:
        """The node or nodes of its results."""
        args = call.args
        if call.is_opaque:
            raise TraceError(f"{call.name} has no fused form")
        try:
            if call.flat or call.lead or any(value.lead for value in call.arguments):
                return matrices.node(self, call)
            if call.name == GATHER and type(args[0]) is Value and args[0].call is None:
                args = [self.input_of(args[0]), *args[1:]]
            try:
                return self.run(call.name, args, call.kwargs, call.in_place)
            except TraceError:
                if call.name in matrices.RESHAPES and self._may_split(call.arguments[0]):
                    return matrices.node(self, call)
                raise
        except TraceError:
            raise
        except Exception as error:
            raise refusal(error) from error

    def run(self, name: str, args: Any, kwargs: Any = None, in_place: bool = False) -> Any:
        """Numbers of rows are left out, so that a new batch finds the node, unless the call turns out to need them."""
        self._hides_rows, self._has_hidden = self.regime.is_eager, False
        try:
            return node_of(self.describe_call(name, args, kwargs or {}, in_place))
        except (ValueError, RuntimeError):
            if not self._has_hidden:
                raise
        finally:
            self._hides_rows = False
        return node_of(self.describe_call(name, args, kwargs or {}, in_place))

    def _may_split(self, value: Value) -> bool:
        is_region = self.strict and not (value.layer or value.edges.is_chain) and value.node.domain != "looped"
        return is_region and self.regime.is_eager and self.device.type == "cpu" and 0 not in value.shape

    def flattened(self, tensor: Tensor, lead: Lead, rank: int) -> Tensor:
        """The same object each time, so that it is one input."""
        if (key := (id(tensor), lead, rank)) not in self._flat:
            self._flat[key] = tensor, lead.flattened(tensor[(None,) * (rank - tensor.dim())])
        return self._flat[key][1]

    def input_of(self, value: Value, lead: Lead | None = None) -> Tensor:
        tensor = self.flattened(value.real, lead, len(value.shape)) if lead else value.real
        self.stored[self.slot_of(tensor)] = value
        return tensor

    def give(self, value: Value, tensor: Tensor) -> None:
        """Take that tensor for a pending value."""
        self._nodes[value] = nodes.stored(self.slot_of(tensor), value.node)

    def tape(self, cone: Iterable[Value], outputs: Iterable[Value]) -> list[Node]:
        self._is_whole = True
        for value in cone:
            if not value.call.form:
                result = self.node(value.call)
                self._nodes[value] = result if value.position is None else result[value.position]
        return [nodes.in_full(self.describe(value)) for value in outputs]

    def describe(self, value: Any) -> Any:
        if type(value) is End:
            for name in reversed(form.ENDS):
                if self.ends.get(name) is value:
                    return form.node("ids", (), name, (), "edge", torch.int64)
            return form.node("input", (), self.slot_of(value.ids), (), "edge", value.ids.dtype)
        if type(value) is Node or type(value) is int or value is None:
            return value
        if type(value) in (float, bool):
            return ("bool", value) if type(value) is bool else ("float", str(value))
        if type(value) is not Value:
            return super().describe(self.regime.fixed(value))
        if value.call is not None:
            if value.call.form and self._is_whole and value not in self._nodes:
                self._nodes[value] = value.call.form(self, value.call)
            return self._nodes.get(value, value.node)
        return nodes.stored(self.slot_of(self.input_of(value, value.lead)), value.node)

    def slot_of(self, tensor: Tensor) -> int:
        if id(tensor) not in self._slots:
            if self.strict and not self.regime.is_plain(tensor):
                raise TraceError(f"an operand is a {type(tensor).__name__}, a subclass of Tensor")
            self._slots[id(tensor)] = super().slot_of(tensor)
        return self._slots[id(tensor)]

    def describe_tensor(self, tensor: Tensor) -> tuple[Any, ...]:
        kind, slot, shape, *rest = super().describe_tensor(tensor)
        if self._hides_rows and rest[1] and shape[0] > 1:
            shape, self._has_hidden = (-1, *shape[1:]), True
        if self.regime.is_eager:
            return kind, slot, shape, *rest
        # Compiled code serves any number of nodes and edges.
        if any(type(size) is not int and "edge" in self.domains_with(size) for size in shape[1:]):
            raise TraceError("the edges are not the first dimension of an operand, and their number varies")
        if rest[1] and type(shape[0]) is not int:
            shape = (-1, *shape[1:])
        return kind, slot, tuple(map(self.regime.fixed, shape)), *rest

    def domains_with(self, count: Any) -> tuple[str, ...]:
        if self.regime.is_eager:
            return super().domains_with(count) if count in self.counts.values() else ()
        return tuple([domain for domain, items in self.counts.items() if self.regime.are_equal(items, count)])
