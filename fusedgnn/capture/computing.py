"""Give pending values their tensors: from kernels where that pays, and else by running their calls on torch.

Of the values on the way, only those that the code can still reach are stored. What follows is computed from those, so
hooks, kept tensors and their gradients behave as in stock.
"""

from __future__ import annotations

import math
import sys
import threading
import weakref
from collections.abc import Collection, Sequence
from functools import partial
from types import FrameType
from typing import Protocol

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.backends import memory
from fusedgnn.capture import liveness, recomputing, stack, storing
from fusedgnn.capture.copies import Indices, Operands
from fusedgnn.capture.lazy import Lazy, Owner, exchange, forward_to, found, mapped
from fusedgnn.capture.options import Options
from fusedgnn.capture.regime import Regime
from fusedgnn.capture.statistics import Update
from fusedgnn.capture.taping import Taping
from fusedgnn.capture.values import GATHER, INPUT, SCATTER, EdgeSet, End, Value, gathers, pending
from fusedgnn.graph import Graph
from fusedgnn.tape import costs
from fusedgnn.tape.form import BUGS, Node, TraceError, refusal


class Kernels(Protocol):
    """What tapes are run on."""

    options: Options

    def graph(self, edges: EdgeSet, ends: dict[str, End]) -> Graph:
        """Without ends, any graph of that many edges."""

    def evaluate(
        self, graph: Graph, name: str, outputs: Sequence[Node], inputs: list[Tensor], borrowed: Collection[int]
    ) -> list[Tensor]:
        """The code can write to the inputs at the `borrowed` positions."""

    def spmm(self, graph: Graph, x: Tensor, reduce: str) -> Tensor:
        """With the graph's own weights."""

    def serves_nodes(self, gpu: torch.device | None = None) -> bool:
        """Whether work per node on the CPU is better done here than by torch."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """As torch's function, on the faster product where there is one."""

    def relu(self, x: Tensor) -> Tensor:
        """Of a large matrix."""

    def note(self, name: str, reason: str) -> None:
        """Why something was left to torch."""


class Computer(Owner):
    """The values of one call, and the lazy tensors that hold them.

    Args:
        frame: The caller of the code that is recorded.
        strict: The code is ordinary torch, so its calls can be replayed. Otherwise it is a function given to
            `propagate`, and what has no fused form raises `TraceError`.
    """

    def __init__(self, kernels: Kernels, regime: Regime, frame: FrameType | None, strict: bool) -> None:
        self.kernels, self.regime, self.frame, self.strict = kernels, regime, frame, strict
        self.ignores_sizes = kernels.options.prefer != "speed"
        self.operands, self.indices = Operands(regime), Indices(regime)
        self.holders: dict[int, weakref.ref[Lazy]] = {}  # of pending values, by the id of the reference
        self.updates: list[Update] = []
        self.expanded: dict[int, tuple[Tensor, list[Value]]] = {}  # operands that are gathered, by their ids
        self.lock = threading.RLock()

    def hold(self, value: Value, tensor: Lazy) -> None:
        holders = self.holders
        holders.pop(id(value.holder), None)
        value.holder = weakref.ref(tensor, lambda reference: holders.pop(id(reference), None))
        holders[id(value.holder)] = value.holder

    def held(self) -> list[Value]:
        return [tensor.value for tensor in self._tensors()]

    def _tensors(self) -> list[Lazy]:
        return [each for reference in list(self.holders.values()) if (each := reference()) is not None]

    def live(self, known: Sequence[Value] = ()) -> list[Value]:
        """The pending values that the code can still reach."""
        tensors = self._tensors()
        values = [tensor.value for tensor in tensors]
        if self.frame is None or set(values) <= set(known):
            return values
        return [value for value, flag in zip(values, liveness.reachable(tensors, self.frame), strict=True) if flag]

    def real_of(self, value: Value, reason: str = "") -> Tensor:
        self.compute([value], reason)
        return value.real

    def settle(self, reason: str = "") -> None:
        """Leave nothing pending that the code could come across."""
        self.compute([*self.live(), *self.moments()], reason)

    def moments(self) -> list[Value]:
        return [value for update in self.updates for value in update.moments]

    def before_use(self, *arguments: object) -> None:
        if self.updates and any(each.touches(tensor) for tensor in found(Tensor, arguments) for each in self.updates):
            self.compute(self.moments(), "running statistics are used after batch_norm has updated them")

    def compute(self, wanted: Sequence[Value], reason: str = "") -> None:
        """`reason` is why the code cannot go on without them."""
        if all(value.call is None for value in wanted):
            return
        with self.lock, stack.suspended():
            wanted = [value for value in wanted if value.call is not None]
            self._keep_expanded_gradients()
            live = self.live(wanted)
            visible = {value.root for value in (*live, *wanted)}
            self._take_shortcuts(wanted, visible)
            may_skip = self.strict and self.regime.runs_the_code
            skipped, inputs = recomputing.chosen(wanted, live) if may_skip else (None, [])
            kept = [value for value in live if value.root is not skipped]
            waiting = storing.to_store([*wanted, *inputs, *self.moments()], kept, self._is_for_torch)
            lost = [value for value in waiting if value in wanted or value.layer] if reason else []
            if lost := list(filter(_is_worth_logging, lost)):
                self.kernels.note(lost[0].name, reason)
            while waiting := {value for value in waiting if value.call}:
                self._step(waiting, visible)
            # A view must share its base's memory before either is written.
            self._replay(pending(value for value in self.held() if value.root.call is None))
            while self.updates:
                self.updates.pop(0).apply()
            for value in {each for user in pending(live) for each in user.call.arguments if each.call is None}:
                if value.root in visible:
                    with value.edges.modes.restored():
                        value.real = memory.snapshot(value.real)
            if not self.regime.is_eager:
                self.operands.forget()

    def _take_shortcuts(self, wanted: list[Value], visible: set[Value]) -> None:
        for value in [each for each in reversed(pending(wanted)) if each.call.shortcut]:
            try:
                with value.edges.modes.restored():
                    if value in pending(wanted) and (tensor := value.call.shortcut(visible)) is not None:
                        self._bind(value, tensor)
            except (TraceError, *BUGS) as error:
                self.kernels.note(value.name, str(refusal(error)))

    def _keep_expanded_gradients(self) -> None:
        """A kernel sums an expanded operand's gradient at once, so code that can still see it gets torch's."""
        if self.expanded:
            tensors, users = map(list, zip(*self.expanded.values(), strict=True))
            self.expanded = {}
            flags = liveness.reachable(tensors, self.frame or sys._getframe(1))
            for tensor, values, flag in zip(tensors, users, flags, strict=True):
                seen = [each for each in values if each.call] if flag or compat.has_gradient_hooks(tensor) else []
                for value in seen:
                    value.call.function = value.call.unsummed or value.call.function
                self._replay(pending(seen))

    def _is_for_torch(self, value: Value) -> bool:
        return storing.is_for_torch(value) if self.strict else value.base is not None

    def _step(self, waiting: set[Value], visible: set[Value]) -> None:
        ready, unknown = [], set(waiting)
        for value in pending(waiting):
            if not unknown.isdisjoint(value.call.arguments):
                unknown.add(value)
            elif value in waiting:
                ready.append(value)
        if chosen := list(filter(self._is_for_torch, ready)):
            return self._replay(pending(chosen))
        chosen = storing.first_group(ready)
        try:
            with chosen[0].edges.modes.restored():
                if self._fuse(chosen, visible):
                    return None
        except (TraceError, *BUGS) as error:
            if not self.strict:
                raise
            self.kernels.note(chosen[0].name, str(refusal(error)))
        return self._replay(pending(chosen))

    def _fuse(self, outputs: list[Value], visible: set[Value]) -> bool:
        """Whether kernels have computed the outputs, or torch a part of them."""
        cone, edges = pending(outputs), outputs[0].edges
        if self.strict:
            if any(value.call.is_opaque for value in cone):
                return False
            if (loss := storing.loss(cone, outputs, self.regime, self.ignores_sizes)) is not None:
                if loss and gathers(cone) and any(value.call.name == SCATTER and _is_wide(value) for value in cone):
                    self.kernels.note(outputs[-1].name, loss)
                return False
            if self.regime.is_eager:
                storing.share_the_target(cone)
            ends = storing.choose_ends(cone, self.indices.given, self.regime)  # type: ignore[arg-type]
            if large := [value for value in cone if self._is_large_table(value, ends)]:
                part = storing.over_two_ends(cone, large[0])
                if part is None or part in outputs or not self._fuse([part], visible):
                    self._replay(large)
                return True
        else:
            ends = self.given_ends()
        taping = Taping(self.regime, edges, ends, self.strict)
        tape = taping.tape(cone, outputs)
        borrowed = [slot for slot, value in taping.stored.items() if value.root in visible]
        source, target, graph = self.indices.given.get(ends.get("target"), (None,) * 3)  # type: ignore[arg-type]
        if graph is None or ends != {"source": source, "target": target}:
            graph = self.kernels.graph(edges, ends)
        tensors = self.kernels.evaluate(graph, outputs[-1].name, tape, taping.inputs, borrowed)
        if skipped := next(
            (value for value in cone if value in visible and value not in outputs and value.learns), None
        ):
            evaluate = partial(self.kernels.evaluate, graph, outputs[-1].name, borrowed=())
            tensors = list(recomputing.attached(self, skipped, outputs, tensors, ends, evaluate))
        for value in outputs:
            self._bind(value, value.lead.placed(tensors.pop(0)) if value.lead else tensors.pop(0))
        return True

    def given_ends(self) -> dict[str, End]:
        source, target, _ = next(iter(self.indices.given.values()))
        return {"source": source, "target": target}

    def _is_large_table(self, value: Value, ends: dict[str, End]) -> bool:
        for _, end in gathers([value]):
            if value.learns and end not in ends.values() and not value.layer:
                return not costs.look_up_pays(*map(self.regime.estimate, (value.edges.count, end.rows)))
        return False

    def _replay(self, values: list[Value]) -> None:
        values.reverse()
        while values:  # popped, so that each tensor is freed when the code would have freed it
            value = values.pop()
            call = value.call
            value.edges.is_lost |= call.name in (GATHER, INPUT)
            if call.results is None:
                args, kwargs = mapped(Value, lambda each: each.real, (call.args, call.kwargs))
                with value.edges.modes.restored():
                    if call.in_place:  # others may have read the earlier value, or have yet to
                        args = (args[0].clone(), *args[1:])
                    is_product = call.name == "linear" and self.regime.is_eager and not kwargs
                    call.results = (self.kernels.linear if is_product else call.function)(*args, **kwargs)
                del args, kwargs
            tensor = call.results if value.position is None else call.results[value.position]
            self._bind(value, tensor, is_new=all(tensor is not each.real for each in call.arguments))
            del tensor, call

    def _bind(self, value: Value, tensor: Tensor, is_new: bool = True) -> None:
        """The lazy object itself becomes the tensor, wherever the code has put it."""
        self.holders.pop(id(value.holder), None)
        tensor = value.stand_in.become(tensor) if value.stand_in else tensor
        if (holder := value.holder() if value.holder else None) is not None:
            if is_new and self.regime.is_eager and self.regime.is_plain(tensor) and exchange(holder, tensor):
                tensor = holder
            else:
                forward_to(holder, tensor)
        value.real, value.call, value.holder = tensor, None, None


def _is_wide(value: Value) -> bool:
    return math.prod(value.node.shape) > costs.NARROW


def _is_worth_logging(value: Value) -> bool:
    if value.is_per_node or value.edges.is_chain or not (value.layer or _is_wide(value)):
        return False
    return any(each.call.name == GATHER or (each.call.name == INPUT and not value.layer) for each in pending([value]))
