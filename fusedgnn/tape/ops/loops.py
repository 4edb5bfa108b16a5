"""Messages to which the code appends a row for each node, as NBFNet does with its boundary condition.

Such a tensor is a "looped" node: a value per edge, then one per target. A call is made on each of the two, and a
scatter reduces the edges and then takes in each target's own row.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from fusedgnn.tape import nodes
from fusedgnn.tape.form import Node, TraceError
from fusedgnn.tape.nodes import Given, add, call, div, looped, mul, sub, where

CATS = ("cat", "concat", "concatenate")


def is_needed(name: str, args: list[Any], kwargs: dict[str, Any]) -> bool:
    if name in CATS and len(args[0]) == 2:
        head, dim = args[0][0], args[1] if args[1:] else kwargs.get("dim", 0)
        if isinstance(head, Node) and dim in (0, -1 - len(head.shape)):
            return True
    return any(each.op == "looped" for each in nodes.among(args, kwargs))


def apply(name: str, operation: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    if not any(each.op == "looped" for each in nodes.among(args, kwargs)):
        return _appended(*args[0])
    if name == "fg.scatter":
        return _scatter(operation, *args, **kwargs)
    if name.startswith("new_") and "looped" not in args[1]:
        return operation(args[0].args[0], *args[1:], **kwargs)
    if name in ("batch_norm", "fg.aggregate", "fg.moments", "fg.softmax"):
        raise TraceError(f"{name} over the edges and a row for each node")
    halves = []
    for i in range(2):
        given = [_half(value, i) for value in args]
        if name in nodes.SIZED:
            given[1] = (("edge", "target")[i],) if {"looped", "any"}.intersection(args[1]) else ()
        halves.append(operation(*given, **{key: _half(value, i) for key, value in kwargs.items()}))
    return tuple(map(looped, *halves)) if type(halves[0]) is tuple else looped(*halves)


def _appended(head: Node, tail: Any) -> Node:
    tail = tail.over("row") if isinstance(tail, Given) and "target" in tail.rows else tail
    if not isinstance(tail, Node) or (nodes.home(head), tail.domain, tail.shape) != ("edge", "row", head.shape):
        raise TraceError("cat along dimension 0 mixes edges")
    dtype = torch.promote_types(head.dtype, tail.dtype)
    return looped(nodes.cast(head, dtype), nodes.cast(tail, dtype))


def _half(value: Any, which: int) -> Any:
    if isinstance(value, Given):
        if "looped" not in value.rows:
            return value._replace(rows=())  # as many rows as one half has are not that half's
        value = value.over("looped")
    if isinstance(value, Node):
        if value.op != "looped" and value.domain != "param":
            raise TraceError("a value per edge or per node meets one for both")
        return value.args[which] if value.op == "looped" else value
    return tuple(_half(each, which) for each in value) if type(value) is tuple else value


def _scatter(operation: Any, values: Node, ids: Node, reducer: str, *, start: float, **options: bool) -> Node:
    edges, own = values.args
    if reducer == "sum" and (options["include_self"] or not start):
        return add(operation(edges, ids, reducer, start=start, **options), own)
    if options["include_self"] or reducer == "sum":
        raise TraceError("a scatter of appended rows that takes in the starting value")
    degree = nodes.aggregate("sum", nodes.filled(1, (1,) * len(own.shape), "edge", own.dtype))
    if reducer == "mean":
        return div(add(nodes.aggregate("sum", edges), own), add(degree, 1))
    reduced = nodes.aggregate(kind := reducer[1:], edges)
    extreme = call(kind, where(call("lt", 0, degree), reduced, -math.inf if kind == "max" else math.inf), own)
    # The node's own row is one more among those that tie, and all share the gradient evenly. So does the start.
    ties = nodes.aggregate("sum", nodes.cast(call("eq", edges, reduced.then("gather", domain="edge")), own.dtype))
    is_tied = mul(call("eq", sub(own, reduced), 0), call("lt", 0, degree))
    result = where(is_tied, add(reduced, div(sub(own, reduced), add(ties, 1))), extreme)
    if not options["counts_ties"] or math.isinf(start):
        return result
    count = add(mul(ties, call("eq", reduced, start)), call("eq", own, start))
    return where(call("eq", result, start), add(mul(sub(result, start), div(count, add(count, 1))), start), result)
