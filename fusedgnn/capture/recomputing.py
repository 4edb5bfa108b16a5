"""Wide values that the code can still reach, but that a kernel makes again from a few inputs, such as a radial filter.

The code may yet ask for such a value's gradient. So the value has a stand-in without memory in autograd's graph, which
a region's results depend on. Once the value is computed the stand-in becomes it, and the gradient takes that way.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.backends.memory import snapshot
from fusedgnn.capture.taping import Taping
from fusedgnn.capture.values import GATHER, INPUT, Layout, Value, pending
from fusedgnn.tape import costs, nodes

Function = Callable[[list[Tensor]], list[Tensor]]
_SURE_VIEWS = ("split", "split_with_sizes", "chunk", "unbind", "narrow", "getitem", "view", "unsqueeze", "squeeze")


def chosen(wanted: Sequence[Value], live: list[Value]) -> tuple[Value | None, list[Value]]:
    """The widest such root of a live value that the wanted ones are made from, and its inputs, which are stored."""
    roots = {value.root for value in live} - {*wanted}
    for root in sorted(roots.intersection(pending(wanted)), key=lambda root: (-_width(root), root.serial)):
        if (inputs := _narrow_inputs(root)) and all(_is_surely_a_view(each) for each in live if each.root is root):
            return root, [each for each in inputs if each.call and each.call.name != INPUT]
    return None, []


def _width(value: Value) -> int:
    return math.prod(value.node.shape)


def _narrow_inputs(value: Value) -> list[Value]:
    edges, is_plain = value.edges, value.position is None and value.layout is Layout.IN_ORDER
    if edges.is_chain or edges.modes.context[0] is not None or edges.modes.autocast or nodes.edges_dim(value.node):
        return []
    narrow = {each for each in pending([value]) if _width(each) < _width(value)}
    cone = pending([value], until=narrow)
    inputs = {arg for each in cone for arg in each.call.arguments} - {*cone}
    if any(each.call.name in (GATHER, INPUT) or each.call.is_opaque or each.lead for each in cone):
        return []
    is_one_product = sum(each.call.name in costs.PRODUCTS for each in cone) == 1
    is_plain = is_plain and is_one_product and all(nodes.home(each.node) == "edge" for each in (value, *inputs))
    return list(inputs) if is_plain and costs.recomputing_pays(sum(map(_width, inputs)), _width(value)) else []


def _is_surely_a_view(value: Value) -> bool:
    if value.base is None:
        return True
    call = value.call
    is_list = call.name == "getitem" and list in map(
        type, call.args[1] if type(call.args[1]) is tuple else call.args[1:]
    )
    return call.name in _SURE_VIEWS and not is_list and _is_surely_a_view(call.args[0])


class StandIn:
    """For a value and its views. Their storage is empty until the value is computed.

    Attributes:
        read: Those that regions have read, by the values' serial numbers. Once the value is computed, copies of them.
    """

    def __init__(self, recorder: Any, value: Value, function: Function, inputs: list[Tensor]) -> None:
        self.recorder, self.serial, self.is_computed = weakref.ref(recorder), value.serial, False
        self.whole: Any = _stand_in(function, value.shape, value.node.dtype, *inputs)
        self.read: dict[int, Tensor] = {}

    def of(self, value: Value) -> Tensor:
        """A view's call is made now, and keeps its results."""
        if value.base is None:
            return self.whole
        if (call := value.call).results is None:
            call.results = call.function(self.of(call.args[0]), *call.args[1:], **call.kwargs)
        return call.results if value.position is None else call.results[value.position]

    def allocate(self, flag: bool) -> None:
        if not torch.compiler.is_compiling():  # an exported graph drops it unless it is filled
            storage, size = self.whole.untyped_storage(), self.whole.nbytes if flag else 0
            if storage.nbytes() != size:  # even to the same size, it would be copied
                storage.resize_(size)

    def become(self, computed: Tensor) -> Tensor:
        self.allocate(True)
        whole, self.whole, self.is_computed = self.whole, None, True
        whole.data.copy_(computed.detach())
        with torch.enable_grad():
            self.read = {serial: snapshot(each) for serial, each in self.read.items()}
        return whole

    def settle(self) -> None:
        """Before a backward pass is itself recorded, since that record cannot be changed later."""
        if (recorder := self.recorder()) and not self.is_computed:
            recorder.compute([value for value in recorder.live() if value.root.serial == self.serial])


def attached(
    recorder: Any, skipped: Value, outputs: list[Value], tensors: list[Tensor], ends: Any, evaluate: Any
) -> Sequence[Tensor]:
    """The outputs' tensors, which were computed past the skipped value. `evaluate` takes a tape and its inputs."""

    def taped(values: list[Value], given: dict[Value, Tensor]) -> tuple[Function, list[Tensor]]:
        taping = Taping(recorder.regime, outputs[0].edges, ends, strict=True)
        for value, tensor in given.items():
            taping.give(value, tensor)
        tape = taping.tape(pending(values, until=given), values)
        inputs = [snapshot(each) if i in taping.stored else each for i, each in enumerate(taping.inputs)]
        return partial(evaluate, tape), inputs[len(given) :]

    stand_in = skipped.stand_in = skipped.stand_in or StandIn(recorder, skipped, *taped([skipped], {}))
    own = {value for value in pending(outputs) if value.root is skipped and _is_surely_a_view(value)}
    stand_in.allocate(True)
    try:
        given = {arg: stand_in.of(arg) for each in pending(outputs, own) for arg in each.call.arguments if arg in own}
    finally:
        stand_in.allocate(False)
    stand_in.read.update({value.serial: tensor for value, tensor in given.items()})
    function, inputs = taped(outputs, given)
    way = _Way(function, stand_in, [value.serial for value in given])
    return _either(way, len(tensors), *tensors, *given.values(), *inputs)


class _Way(NamedTuple):
    """A function that gives a region's results from those stand-ins and its other inputs."""

    function: Function
    stand_in: StandIn
    serials: list[int]


def _gradients(function: Function, inputs: Sequence[Tensor], cotangents: Sequence[Any]) -> list[Tensor | None]:
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [each.view_as(each) for each in inputs]  # one may be made from another
        pairs = [pair for pair in zip(function(inputs), cotangents, strict=True) if pair[1] is not None]
    outputs, given = zip(*pairs, strict=True)
    wanted = [each for each in inputs if each.requires_grad]
    gradients = iter(torch.autograd.grad(outputs, wanted, given, create_graph=is_recorded, allow_unused=True))
    return [next(gradients) if each.requires_grad else None for each in inputs]


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, shape: Sequence[int], dtype: torch.dtype, *inputs: Tensor) -> Tensor:
        ctx.function, ctx.count = function, len(inputs)
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return torch.empty(shape, dtype=dtype, device=inputs[0].device)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        if cotangent is None:
            return (None,) * (3 + ctx.count)
        return None, None, None, *_gradients(ctx.function, ctx.saved_tensors, [cotangent])


class _Either(torch.autograd.Function):
    """It takes a region's results, and then the inputs of the other way to them."""

    @staticmethod
    def forward(ctx: Any, way: _Way, count: int, *tensors: Tensor) -> Any:
        ctx.way, ctx.others = way, len(tensors) - count
        ctx.save_for_backward(*tensors[count + len(way.serials) :])
        ctx.set_materialize_grads(False)
        results = [each.detach() for each in tensors[:count]]
        ctx.mark_non_differentiable(*[new for new, old in zip(results, tensors, strict=False) if not old.requires_grad])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        function, stand_in, serials = ctx.way
        if torch.is_grad_enabled():
            stand_in.settle()
        if not stand_in.is_computed or all(each is None for each in cotangents):
            return None, None, *cotangents, *[None] * ctx.others
        inputs = [*map(stand_in.read.get, serials), *ctx.saved_tensors]
        return None, None, *[None] * len(cotangents), *_gradients(function, inputs, cotangents)


_stand_in, _either = compat.direct_apply(_StandIn), compat.direct_apply(_Either)
