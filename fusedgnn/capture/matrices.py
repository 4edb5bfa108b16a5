"""Calls on values whose edges fill several dimensions, as a `[batch, nodes, k]` list of neighbours does.

The call stays as the code made it, for torch to replay. Here it is told to the tape with those dimensions as one, in
which edge e belongs to target e // k. So the table of operations and all that follows it know nothing of this.
"""

import inspect
import math
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fusedgnn.capture.lazy import found, mapped
from fusedgnn.capture.values import GATHER, Call, Lead, Value
from fusedgnn.tape import nodes
from fusedgnn.tape.form import Node, TraceError
from fusedgnn.tape.ops import placement, pointwise, shapes
from fusedgnn.tape.ops.loops import CATS
from fusedgnn.tape.ops.table import OPERATIONS

RESHAPES = ("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
BROADCASTING = frozenset({*pointwise.OPERATIONS, *CATS, "stack", "cosine_similarity", "cross", "linalg_cross"})
_PER_CHANNEL = ("conv1d", "conv2d", "batch_norm", "fg.moments")
_signature = lru_cache(maxsize=256)(inspect.signature)


def node(taping: Any, call: Call) -> Any:
    """The node or nodes of the results. It sets the call's `lead`."""
    try:
        result, lead = call.flat(taping, *call.args) if call.flat else _translated(taping, call)
    except (TypeError, IndexError, RuntimeError) as error:
        raise TraceError(f"{call.name} has no fused form for these arguments ({error})") from error
    if lead is None or len(lead.at) > 1:
        call.lead = lead
        return result
    return mapped(Node, partial(nodes.moved, dim=lead.at[0]), result)


def widest(values: list[Value]) -> Value:
    return max(values, key=lambda value: (not value.is_per_node, len(value.shape)))


def _translated(taping: Any, call: Call) -> tuple[Any, Lead | None]:
    like = widest(call.arguments)
    name, rest, kwargs, lead, rank = call.name, call.args[1:], call.kwargs, like.places, len(like.shape)
    run, own = partial(taping.run, name, in_place=call.in_place), nodes.unmoved(taping.describe(like))
    if name not in OPERATIONS and name not in _PER_CHANNEL:
        raise TraceError(f"{name} has no fused form")
    if name in BROADCASTING:
        args, kwargs = mapped((Value, Tensor), partial(_operand, taping, like), (call.args, kwargs))
        return (run(args, kwargs), lead) if name in pointwise.OPERATIONS else _along_dims(run, name, like, args, kwargs)
    if len(call.arguments) == 1 and call.args[0] is like:
        if name in (*RESHAPES, *placement.PERMUTING, "expand", "expand_as") and not call.in_place:
            return _viewed(call, own, like)
        if name == "getitem":
            return _indexed(run, own, lead, shapes.spelt_out(rest[0], rank))
        if name in _PER_CHANNEL:
            return _per_channel(taping, call, own, like)
        if name in placement.OF_ONE:
            return run([own, *rest], kwargs), lead
        if name in placement.ON_LAST_DIMS:
            is_product = isinstance(rest[0], Tensor)
            if max(lead.at) < rank - (1 if is_product else len(rest[0])) and not (is_product and rest[0].dim() != 2):
                return run([own, *rest], kwargs), lead
        elif not found(Tensor, (rest, kwargs)):
            return _along_dims(run, name, like, [own, *rest], kwargs)
    raise TraceError(f"{name} mixes neighbours; multiply, and then sum over their dimension")


def _operand(taping: Any, like: Value, operand: Any) -> Any:
    """An argument that is broadcast against `like`, with its rows first."""
    lead, missing = like.places, len(like.shape) - len(operand.shape)
    if type(operand) is Value:
        if operand.places.shifted(missing) == lead and operand.is_per_node == like.is_per_node:
            own = nodes.unmoved(taping.describe(operand))
            return nodes.reshape(own, (1,) * missing + own.shape)
    elif not operand.dim():
        return operand
    elif missing >= 0:
        shape = (1,) * missing + operand.shape
        if all(shape[at] == 1 for at in lead.at):
            return taping.flattened(operand, Lead((1,) * len(lead.at), lead.at), len(shape))
        if all(shape[at] in (1, size) for size, at in zip(*lead, strict=True)):
            return taping.run("fg.input", [taping.flattened(operand, lead, len(shape)), nodes.home(like.node)])
    raise TraceError(f"a tensor of shape {list(operand.shape)} does not line up with neighbours in {list(like.shape)}")


def _viewed(call: Call, own: Node, like: Value) -> tuple[Node, Lead]:
    """Torch is asked what becomes of a tensor without memory."""
    lead, permutes = like.places, call.name in placement.PERMUTING
    before = torch.empty([2] * len(like.shape) if permutes else like.shape, dtype=own.dtype, device="meta")
    after = call.function(before, *call.args[1:], **call.kwargs)
    if permutes:
        order = list(map(before.stride().index, after.stride()))
        items = [lead.item_dim(dim) - 1 for dim in order if dim not in lead.at]
        return nodes.permute(own, items), Lead(lead.sizes, tuple(map(order.index, lead.at)))
    if call.name not in RESHAPES:
        lead = lead.shifted(new := after.dim() - before.dim())
        return nodes.expand(nodes.reshape(own, (1,) * new + own.shape), lead.item(after.shape)), lead
    # A dimension spans a range of strides. Those of the edges may be cut anywhere, and joined to each other.
    spans: list[list[int]] = []
    for dim in sorted(lead.at, reverse=True):
        low, high = math.prod(like.shape[dim + 1 :]), math.prod(like.shape[dim:])
        spans.append([spans.pop()[0] if spans and spans[-1][1] == low else low, high])
    steps = [(math.prod(after.shape[i + 1 :]), math.prod(after.shape[i:])) for i in range(after.dim())]
    at = tuple(i for i, (a, b) in enumerate(steps) if a < b and any(a % low == high % b == 0 for low, high in spans))
    result = Lead(tuple(after.shape[i] for i in at), at)
    is_whole = at and math.prod(result.sizes) == math.prod(lead.sizes) and after.dtype is own.dtype
    if not (is_whole and list(lead.at) == sorted(lead.at)):
        raise TraceError(f"a view of {list(like.shape)} as {list(after.shape)} mixes edges")
    return nodes.reshape(own, result.item(after.shape)), result


def _indexed(run: Any, own: Node, lead: Lead, keys: list[Any]) -> tuple[Node, Lead]:
    used = [i for i, key in enumerate(keys) if key is not None]
    places = [used[at] for at in lead.at]
    is_basic = all(key is None or type(key) in (int, slice) for key in keys)
    if not is_basic or any(keys[i] != slice(None) for i in places):
        raise TraceError("indexing along the neighbours; slice the ids before the gather")
    key = slice(None), *(key for i, key in enumerate(keys) if i not in places)
    return run([own, key]), Lead(lead.sizes, tuple(sum(type(key) is not int for key in keys[:i]) for i in places))


def _per_channel(taping: Any, call: Call, own: Node, like: Value) -> tuple[Any, Lead | None]:
    """The channels are dimension 1, and all others count edges."""
    rest, kwargs, name, lead = call.args[1:], call.kwargs, call.name, like.places
    if 1 in lead.at or math.prod(own.shape) != like.shape[1]:
        raise TraceError(f"{name} of {list(like.shape)} does not keep its channels apart from its neighbours")
    if name.startswith("conv"):
        name, rest, kwargs = "linear", _as_linear(len(like.shape), *rest, **kwargs), {}
    result = taping.run(name, [nodes.reshape(own, like.shape[1:2]), *rest], kwargs)
    if name == "fg.moments":
        return result, None
    return nodes.reshape(result, nodes.resized(own.shape, lead.item_dim(1) - 1, result.shape[0])), lead


def _as_linear(
    rank: int, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Any:
    is_plain = set(shapes.listed([stride])) == {groups} == {1} and set(shapes.listed([padding])) == {0}
    if not (is_plain and set(weight.shape[2:]) == {weight.stride(-1)} == {1} and weight.dim() == rank):
        raise TraceError("a convolution with a window, a stride, padding or groups")
    return weight.flatten(1), bias


def _along_dims(run: Any, name: str, like: Value, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Lead]:
    """An operation that leaves alone all dimensions but those that it is given."""
    call = _signature(OPERATIONS[name]).bind(*args, **{"dim" if key == "axis" else key: kwargs[key] for key in kwargs})
    call.apply_defaults()
    lead, given, inserts = like.places, call.arguments.get("dim"), name == "stack"
    listed = list(given) if isinstance(given, (tuple, list)) else [given]
    dims = [range(len(like.shape) + inserts)[dim] for dim in listed if type(dim) is int]
    if not dims or len(dims) < len(listed) or not (inserts or set(lead.at).isdisjoint(dims)):
        raise TraceError(f"{name} across nodes or neighbours; only sum, mean, max, min and softmax over k are fused")
    call.arguments["dim"] = lead.item_dim(dims[0]) if type(given) is int else tuple(map(lead.item_dim, dims))
    result = run(call.args, call.kwargs)
    grown = len((result[0] if type(result) is tuple else result).shape) - len(like.node.shape)
    moves = [sum(dim <= at for dim in dims) * max(grown, -1) for at in lead.at]
    return result, Lead(lead.sizes, tuple(at + move for at, move in zip(lead.at, moves, strict=True)))


# Between the targets and their edges


def spread(lead: Lead, rank: int, taping: Any, table: Any, end: Any, _: bool) -> tuple[Node, Lead]:
    """What is the same for all neighbours is a gather by the target."""
    if type(table) is Value and table.call:
        rows = nodes.unmoved(taping.describe(table))
    elif type(table) is Value:
        rows = taping.input_of(table, table.places)
    else:
        rows = taping.flattened(table, Lead((*lead.sizes[:-1], 1), lead.at), rank)
    result = taping.run(GATHER, [rows, end])
    if type(table) is Value:
        result = nodes.reshape(result, lead.item((1,) * (rank - len(table.shape)) + table.shape, False))
    return result, lead


def reduced(name: str, keepdim: bool, taping: Any, value: Value, end: Any, numbers: Any) -> tuple[Node, Lead]:
    """Along the neighbours. Given their `numbers`, the first of those that tie gets all of the gradient."""
    if taping.ends.get("target") is not end:
        raise TraceError("one expression reduces over the neighbours and onto other nodes")
    lead, x, call = value.places, taping.describe(value), nodes.call

    def each(reducer: str, of: Node) -> Node:
        return nodes.aggregate(reducer, of).then("gather", domain="edge")

    if "softmax" in name:
        shifted = nodes.sub(x, each("max", nodes.detach(x)))
        mass = each("sum", weight := call("exp", shifted))
        return nodes.div(weight, mass) if name == "softmax" else nodes.sub(shifted, call("log", mass)), lead
    if numbers is not None:
        number, score = taping.run("fg.input", [numbers.view(-1, *[1] * len(x.shape)), "edge"]), nodes.detach(x)
        is_top = call("max", call("eq", score, each(name, score)), call("ne", score, score))
        x, name = nodes.where(call("eq", number, each("min", nodes.where(is_top, number, math.inf))), x, 0), "sum"
    result, k = nodes.aggregate(name.removeprefix("a"), x), lead.at[-1]
    if keepdim:
        dim = lead.item_dim(k) - 1
        return nodes.reshape(result, (*x.shape[:dim], 1, *x.shape[dim:])), Lead(lead.sizes[:-1], lead.at[:-1])
    return result, Lead(lead.sizes[:-1], tuple(at - (at > k) for at in lead.at[:-1]))
