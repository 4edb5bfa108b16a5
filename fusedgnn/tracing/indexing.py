"""Gathers by an edge's ends and scatters onto its target, as code in plain torch spells them."""

from collections.abc import Callable
from typing import Any

import torch

from fusedgnn.tracing import nodes
from fusedgnn.tracing.nodes import Node, Trace, TraceError

_REDUCERS = {"sum": "sum", "amax": "max", "amin": "min", "mean": "mean"}
_RESHAPING = ("view", "reshape", "unsqueeze", "expand", "expand_as", "getitem", "long", "contiguous")


def node_ids(trace: Trace, index: torch.Tensor, side: str) -> Node:
    """The node at one end of each edge, perhaps repeated along further dimensions."""
    return Node(trace, "ids", (), side, tuple(index.shape[1:]), "edge", index.dtype, index)


def _is_ids(value: Any) -> bool:
    return isinstance(value, Node) and value.op == "ids"


def apply(name: str, args: Any, kwargs: dict[str, Any]) -> Node | None:
    """The result of an operation that involves node ids or makes a constant; None for any other."""
    every = [
        each for value in (*args, *kwargs.values()) for each in (value if type(value) in (tuple, list) else [value])
    ]
    if name in _CONSTANTS:
        operation = _CONSTANTS[name]
    elif not any(map(_is_ids, every)):
        return None
    elif name in _RESHAPING and _is_ids(args[0]):
        return _reshaped_ids(name, args, kwargs)
    elif name in _OPERATIONS:
        operation = _OPERATIONS[name]
    else:
        raise TraceError(f"{name} of node ids has no fused form")
    try:
        return operation(*args, **kwargs)
    except (TypeError, AttributeError) as error:
        raise TraceError(f"{name} has no fused form for these arguments ({error})") from error


def _reshaped_ids(name: str, args: Any, kwargs: dict[str, Any]) -> Node:
    ids, *rest = args
    if name == "expand_as" and rest and isinstance(rest[0], Node):
        name, rest = "expand", [(rest[0].items, *rest[0].shape)]
    if any(isinstance(each, Node) for value in rest for each in (value if type(value) is tuple else [value])):
        raise TraceError("indexing node ids by a traced value")
    old = ids.data
    new = getattr(old, "__getitem__" if name == "getitem" else name)(*rest, **kwargs)
    same_edges = new.dim() > 0 and (new.data_ptr(), len(new), new.stride(0)) == (
        old.data_ptr(),
        len(old),
        old.stride(0),
    )
    if not same_edges or any(size > 1 and step for size, step in zip(new.shape[1:], new.stride()[1:], strict=True)):
        raise TraceError(f"{name} rearranges node ids")
    return node_ids(ids.trace, new, ids.attr)


def _rank(value: Any) -> int:
    return 1 + len(value.shape) if isinstance(value, Node) else value.dim()


def _gather(input: Any, dim: int, index: Node) -> Node:
    if not _is_ids(index) or index.shape or dim not in (0, -_rank(input)):
        raise TraceError("a gather other than of whole rows by an edge's end")
    if isinstance(input, Node) and input.domain == "row" and index.attr == "target":
        return input.then("gather", domain="edge")
    if not isinstance(input, torch.Tensor) or len(input) != index.trace.counts[index.attr]:
        raise TraceError(f"a gather by {index.attr} from what does not have a row for each")
    return index.trace.leaf(input, index.attr)


def _constant_of(node: Any) -> float | None:
    return node.args[0].attr if isinstance(node, Node) and node.op == "expand" and node.args[0].op == "const" else None


def _scatter(
    input: Node, dim: int, index: Node, src: Any, reduce: str, *, include_self: bool = True, whole_rows: bool = False
) -> Node:
    trace = index.trace
    onto_targets = _is_ids(index) and index.attr == "target" and dim in (0, -_rank(input))
    if not onto_targets or not isinstance(input, Node) or input.items != trace.counts["target"]:
        raise TraceError("a scatter other than onto the edges' targets")
    if isinstance(src, torch.Tensor) and src.dim() > 0 and len(src) == trace.counts["edge"]:
        src = trace.leaf(src, "edge")
    elif _constant_of(src) is not None and src.items == trace.counts["edge"]:
        src = nodes.expand(src, src.shape, "edge")
    if not isinstance(src, Node) or src.domain == "row" or src.op == "ids" or src.dtype is torch.bool:
        raise TraceError("a scatter of what is not a number per edge")
    if (
        src.shape != input.shape
        or index.shape != (() if whole_rows else src.shape)
        or src.dtype not in (None, input.dtype)
    ):
        raise TraceError("a scatter whose shapes or types differ")
    from_zeros = _constant_of(input) == 0
    if (
        reduce not in _REDUCERS
        or not (from_zeros and (not include_self or reduce == "sum"))
        or not (src.floating or (reduce == "sum" and src.dtype in (torch.int32, torch.int64)))
    ):
        raise TraceError(f"a scatter with reduce={reduce} onto these starting values")
    return nodes.aggregate(_REDUCERS[reduce], src)


def _constant(like: Node, size: Any, value: float, dtype: torch.dtype | None = None) -> Node:
    trace, size = like.trace, tuple(size[0] if len(size) == 1 and not isinstance(size[0], int) else size)
    domain = {trace.counts["edge"]: "edge", trace.counts["target"]: "row"}.get(size[0] if size else -1)
    if domain is None:
        raise TraceError(f"a new tensor of shape {list(size)}")
    return Node(
        trace,
        "expand",
        (trace.number(value),),
        None,
        size[1:],
        domain,
        dtype or like.dtype or torch.get_default_dtype(),
    )


_CONSTANTS: dict[str, Callable[..., Node]] = {
    "new_zeros": lambda like, *size, dtype=None: _constant(like, size, 0.0, dtype),
    "new_ones": lambda like, *size, dtype=None: _constant(like, size, 1.0, dtype),
}
_OPERATIONS: dict[str, Callable[..., Node]] = {
    "index_select": _gather,
    "getitem": lambda input, index: _gather(input, 0, index),
    "scatter_add": lambda input, dim, index, src: _scatter(input, dim, index, src, "sum"),
    "index_add": lambda input, dim, index, source: _scatter(input, dim, index, source, "sum", whole_rows=True),
    "scatter_reduce": _scatter,
}
