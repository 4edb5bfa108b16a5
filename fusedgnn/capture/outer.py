"""A linear map of a flattened outer product per node, as of several aggregates with several scales of the degree.

`W (x ⊗ s)` is the sum of `s[k] (W[k] x)`, so the outer product is never made.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedgnn.capture.computing import Computer
from fusedgnn.capture.lazy import found, mapped
from fusedgnn.capture.values import Value
from fusedgnn.tape import costs
from fusedgnn.tape.ops.loops import CATS

_FLATTENING = ("flatten", "view", "reshape")
NAMES = frozenset({*_FLATTENING, *CATS, "linear"})


class _Outer(NamedTuple):
    """The factors are tensors or values, of shapes `[..., m, 1]` and `[..., 1, n]`."""

    column: Any
    row: Any
    product: Value


def _outer(part: Any) -> _Outer | None:
    if type(part) is not Value or not (part.call and part.is_per_node and part.call.name in _FLATTENING):
        return None
    call, shape = (product := part.call.args[0]).call, product.shape
    if not call or call.name != "mul" or call.in_place or part.shape != (*shape[:-2], math.prod(shape[-2:])):
        return None
    factors = found((Value, Tensor), call.args)
    if len(factors) != 2 or any(len(each.shape) < 2 or _dtype(each) is not part.node.dtype for each in factors):
        return None
    column, row = sorted(factors, key=lambda each: each.shape[-1])
    is_outer = column.shape[-1] == row.shape[-2] == 1 < min(shape[-2:]) and max(product.places.at) < len(shape) - 2
    return _Outer(column, row, product) if is_outer and costs.factoring_pays(math.prod(shape)) else None


def _dtype(each: Any) -> torch.dtype:
    return each.node.dtype if type(each) is Value else each.dtype


def _parts(value: Value) -> list[Any]:
    """Side by side, along the last dimension."""
    parts = found((Value, Tensor), value.call.args[:1]) if value.call and value.call.name in CATS else []
    fit = all(each.shape[:-1] == value.shape[:-1] and _dtype(each) is value.node.dtype for each in parts)
    return parts if parts and fit else [value]


def may_wait(value: Value) -> bool:
    """Whether a linear map of the value could spare an outer product."""
    is_exact = value.node.floating and value.node.dtype.itemsize >= 4 and not value.edges.modes.autocast
    return is_exact and value.edges.device.type == "cpu" and any(map(_outer, _parts(value)))


def note(computer: Computer, result: Value) -> None:
    """Of a call of `linear` that has just been deferred."""
    if result.is_per_node and not result.call.kwargs and may_wait(result.call.args[0]):
        result.call.shortcut = partial(_factored, computer, result)


def _factored(computer: Computer, result: Value, visible: set[Value]) -> Tensor | None:
    joined, weight, *bias = result.call.args
    parts = [_outer(part) or part for part in _parts(joined)]
    outers = [part for part in parts if type(part) is _Outer]
    if not outers or visible.intersection([joined.root, *(each.product for each in outers)]):
        return None
    if any(len(weight) >= max(each.product.shape[-2:]) for each in outers):
        return None
    factors = [(_strands(part.column, visible), part.row) if type(part) is _Outer else part for part in parts]
    computer.compute(found(Value, factors))
    if result.call is None:
        return None
    weights = weight.split([part.shape[-1] for part in _parts(joined)], 1)
    given = zip(mapped(Value, lambda each: each.real, factors), weights, strict=True)
    linear = computer.kernels.linear
    terms = [_scaled(linear, *pair) if type(pair[0]) is tuple else linear(*pair) for pair in given]
    return reduce(torch.add, [*terms, *found(Tensor, bias)]).contiguous()


def _strands(column: Any, visible: set[Value]) -> list[Any]:
    """The columns that are interleaved in this one. Torch is slow to do that, so the weights are reordered instead."""
    woven = column
    while type(woven) is Value and woven.call and woven.call.name in (*_FLATTENING, "unsqueeze"):
        woven = woven.call.args[0]
    if type(woven) is not Value or woven.root in visible or woven.shape[:-2] != column.shape[:-2]:
        return [column]
    parts = _parts(woven)
    return parts if all(each.shape[-1] == 1 for each in parts) else [column]


def _scaled(linear: Callable[..., Tensor], factors: Any, weight: Tensor) -> Tensor:
    strands, row = factors
    column = torch.cat([each.squeeze(-1) for each in strands], -1) if strands[1:] else strands[0].squeeze(-1)
    weight = weight.unflatten(1, (-1, len(strands), row.shape[-1])).transpose(1, 2).flatten(1, 2)
    row = row.squeeze(-2)
    x, scales, weight = (column, row, weight.mT) if column.shape[-1] >= row.shape[-1] else (row, column, weight)
    products = linear(x, weight.transpose(0, 1).flatten(0, 1))
    return (products.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).sum(-2)
