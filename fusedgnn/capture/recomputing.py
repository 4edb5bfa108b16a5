"""Wide values that the code can still reach, but that a kernel makes again from a few inputs, such as a radial filter.

The code may yet ask for such a value's gradient. So the value has a stand-in without memory in autograd's graph, which
a region's results depend on. Once the value is computed the stand-in becomes it, and the gradient takes that way.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.backends.memory import snapshot
from fusedgnn.capture.taping import Taping
from fusedgnn.capture.values import GATHER, INPUT, Layout, Value, pending
from fusedgnn.tape import costs, nodes

Function = Callable[[list[Tensor]], list[Tensor]]


def chosen(wanted: Sequence[Value], live: list[Value]) -> tuple[Value | None, list[Value]]:
    """The widest such root of a live value that the wanted ones are made from, and its inputs, which are stored."""
    roots = {value.root for value in live} - {*wanted}
    for root in sorted(roots.intersection(pending(wanted)), key=lambda root: (-_width(root), root.serial)):
        if inputs := _narrow_inputs(root):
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


class StandIn:
    """Its `tensor` has the value's history. Once the value is computed, that is a copy of it."""

    def __init__(self, recorder: Any, value: Value, function: Function, inputs: list[Tensor]) -> None:
        self.recorder, self.serial, self.is_computed = weakref.ref(recorder), value.serial, False
        self.tensor = _stand_in(function, value.shape, value.node.dtype, *inputs)

    def become(self, computed: Tensor) -> Tensor:
        tensor, self.is_computed = self.tensor, True
        tensor.data = computed.detach()
        with torch.enable_grad():
            self.tensor = snapshot(tensor)
        return tensor

    def settle(self) -> None:
        """Before a backward pass is itself recorded, since that record cannot be changed later."""
        if (recorder := self.recorder()) and not self.is_computed:
            recorder.compute([value for value in recorder.live() if value.root.serial == self.serial])


def attached(
    recorder: Any, skipped: Value, outputs: list[Value], tensors: list[Tensor], ends: Any, evaluate: Any
) -> Sequence[Tensor]:
    """The outputs' tensors, which were computed past the skipped value. `evaluate` takes a tape and its inputs."""

    def taped(values: list[Value], given: list[Value]) -> tuple[Function, list[Tensor]]:
        taping = Taping(recorder.regime, outputs[0].edges, ends, strict=True)
        for value in given:
            taping.give(value, value.stand_in.tensor)
        tape = taping.tape(pending(values, until=given), values)
        inputs = [snapshot(each) if i in taping.stored else each for i, each in enumerate(taping.inputs)]
        return partial(evaluate, tape), inputs[len(given) :]

    skipped.stand_in = skipped.stand_in or StandIn(recorder, skipped, *taped([skipped], []))
    function, inputs = taped(outputs, [skipped])
    return _either(function, skipped.stand_in, len(tensors), *tensors, skipped.stand_in.tensor, *inputs)


def _gradients(function: Function, inputs: Sequence[Tensor], cotangents: Sequence[Any]) -> list[Tensor | None]:
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [each.view_as(each) for each in inputs]  # one may be made from another
        pairs = [pair for pair in zip(function(inputs), cotangents, strict=True) if pair[1] is not None]
    outputs, given = zip(*pairs, strict=True)
    wanted = [each for each in inputs if each.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, given, create_graph=is_recorded, allow_unused=True))
    return [next(found) if each.requires_grad else None for each in inputs]


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, shape: Sequence[int], dtype: torch.dtype, *inputs: Tensor) -> Tensor:
        ctx.function, ctx.count = function, len(inputs)
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=inputs[0].device)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        if cotangent is None:
            return (None,) * (3 + ctx.count)
        return None, None, None, *_gradients(ctx.function, ctx.saved_tensors, [cotangent])


class _Either(torch.autograd.Function):
    """It takes the results, the stand-in, and the other inputs of a function that gives the same results from it."""

    @staticmethod
    def forward(ctx: Any, function: Function, stand_in: StandIn, count: int, *tensors: Tensor) -> Any:
        ctx.function, ctx.stand_in, ctx.others = function, stand_in, len(tensors) - count
        ctx.save_for_backward(*tensors[count + 1 :])
        ctx.set_materialize_grads(False)
        results = [each.detach() for each in tensors[:count]]
        ctx.mark_non_differentiable(*[new for new, old in zip(results, tensors, strict=False) if not old.requires_grad])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            ctx.stand_in.settle()
        if not ctx.stand_in.is_computed or all(each is None for each in cotangents):
            return None, None, None, *cotangents, *[None] * ctx.others
        inputs = [ctx.stand_in.tensor, *ctx.saved_tensors]
        return None, None, None, *[None] * len(cotangents), *_gradients(ctx.function, inputs, cotangents)


_stand_in, _either = compat.direct_apply(_StandIn), compat.direct_apply(_Either)
