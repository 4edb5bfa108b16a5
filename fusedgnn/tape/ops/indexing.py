"""Gathers by an edge's ends, look-ups in tables and scatters onto targets, as code in plain torch spells them."""

import math
from collections.abc import Callable
from typing import Any

import torch

from fusedgnn.tape import nodes
from fusedgnn.tape.form import Node, TraceError, node, walk
from fusedgnn.tape.nodes import Given

_REDUCERS = {"sum": "sum", "amax": "max", "amin": "min", "mean": "mean"}


def _end_of(index: Node) -> str | None:
    return index.attr if index.op == "ids" else None


def _is_first(dim: int, tensor: Node | Given) -> bool:
    return dim in (0, -len(tensor.shape) - isinstance(tensor, Node))


def take(table: Any, index: Any, wraps: bool = False) -> Node:
    """`table[index]`. With `wraps`, a negative index counts from the end."""
    if not isinstance(index, Node) or index.dtype not in (torch.int32, torch.int64):
        raise TraceError("indexing other than by one traced integer tensor")
    end = _end_of(index)
    if isinstance(table, Node):
        if table.domain != "row" or end != "target":
            raise TraceError("indexing along the edges")
        return table.then("gather", domain="edge")
    if end in table.rows:
        return table.over(end)
    rows = table.over("table")
    if index.domain != "edge" or index.shape or not rows.floating:
        return node("rows", (rows, index), wraps, index.shape + rows.shape, index.domain, rows.dtype)
    index = nodes.cast(index, torch.int64)
    index = index.but(op="wrap", args=(index, rows), attr=None) if wraps else index
    return node("lookup", (rows, index), None, rows.shape, "edge", rows.dtype)


def _index_select(input: Any, dim: int, index: Any) -> Node:
    if not _is_first(dim, input) or index.shape:
        raise TraceError("index_select other than of a tensor's rows")
    return take(input, index)


def _embedding(
    input: Node, weight: Given, padding_idx: Any = None, max_norm: Any = None, *rest: Any, **more: Any
) -> Node:
    if (padding_idx, max_norm) != (None, None) or any((*rest[1:], more.get("sparse"), more.get("scale_grad_by_freq"))):
        raise TraceError("embedding with padding_idx, max_norm, scale_grad_by_freq or sparse")
    return take(weight, input)


def _scatter_onto(values: Node, ids: Node, reduce: str, *, start: float, include_self: bool, counts_ties: bool) -> Node:
    """Onto rows that all hold `start`."""
    if _end_of(ids) != "target":
        raise TraceError("a scatter other than onto the edges' targets")
    call, reducer = nodes.call, _REDUCERS[reduce]
    degree = nodes.aggregate("sum", nodes.filled(1, (1,) * len(values.shape), "edge", values.dtype))
    if include_self and reducer in ("sum", "mean"):
        total = nodes.aggregate("sum", values)
        total = nodes.add(total, start) if start else total
        return total if reducer == "sum" else call("div", total, nodes.add(degree, 1))
    result = reduced = nodes.aggregate(reducer, values)
    if start:
        result = call("where", call("lt", 0, degree), result, start)
    if reducer not in ("max", "min") or start == (-math.inf if reducer == "max" else math.inf):
        return result
    if include_self:
        result = call("where", call("lt", *(result, start)[:: 1 if reducer == "max" else -1]), start, result)
    if counts_ties and any(each.op == "input" for each in walk([values], lambda each: each.op == "detach")):
        # In torch a result that equals the starting value shares its gradient with it, included or not.
        ties = nodes.aggregate(
            "sum", nodes.cast(call("eq", values, reduced.then("gather", domain="edge")), values.dtype)
        )
        shared = nodes.add(nodes.mul(nodes.sub(result, start), call("div", ties, nodes.add(ties, 1))), start)
        result = call("where", call("eq", result, start), shared, result)
    return result


def _new(value: float) -> Callable[..., Node]:
    def operation(like: Node, rows: tuple[str, ...], *shape: int, dtype: torch.dtype | None = None) -> Node:
        if "target" not in rows and "edge" not in rows:
            raise TraceError("new_zeros, new_ones and new_full need the number of edges as their first size")
        return nodes.filled(value, shape, "row" if "target" in rows else "edge", dtype or like.dtype)

    return operation


OPERATIONS: dict[str, Callable[..., Node]] = {
    "new_zeros": _new(0.0),
    "new_ones": _new(1.0),
    "embedding": _embedding,
    "index_select": _index_select,
    "fg.gather": take,
    "fg.scatter": _scatter_onto,
}
