"""The table of operations: torch's functions and methods, by name, over nodes. Each takes torch's own arguments."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from fusedgnn.tape import nodes
from fusedgnn.tape.form import Node, TraceError, node
from fusedgnn.tape.nodes import Given, call, cast
from fusedgnn.tape.ops import contractions, indexing, loops, normalisation, placement, pointwise, reductions, shapes

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def is_random(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True) -> bool:
    """Whether dropout with these arguments needs a `seed`."""
    return bool(training and train and p != 0)


def _dropout(input: Node, p: float = 0.5, training: bool = True, *, seed: Given | None = None) -> Node:
    if not 0 <= p <= 1:
        raise TraceError(f"dropout probability must be between 0 and 1, not {p}")
    if seed is None:
        return input
    if input.domain == "row":
        raise TraceError("dropout of a value per node")
    args = (nodes.as_floating(input), seed.over("param"), nodes.number(float(p)))
    return node("dropout", args, None, input.shape, "edge", args[0].dtype)


def _to(input: Node, *args: Any, **kwargs: Any) -> Node:
    """The recorder has dealt with devices."""
    if kwargs.get("copy") or [flag for flag in args if isinstance(flag, bool)][1:] == [True]:
        raise TraceError("to with copy=True; use clone")
    for value in (*args, *kwargs.values()):
        if isinstance(value, (Node, Given, torch.dtype)):
            input = nodes.converted(input, value if isinstance(value, torch.dtype) else value.dtype)
    return input


def _full_like(input: Node, fill_value: float, *, dtype: torch.dtype | None = None) -> Node:
    return nodes.filled(fill_value, input.shape, "row" if input.domain == "row" else "edge", dtype or input.dtype)


def _new_full(like: Node, rows: tuple[str, ...], *shape: int, fill_value: float, **options: Any) -> Node:
    zeros = indexing.OPERATIONS["new_zeros"](like, rows, *shape, **options)
    return nodes.filled(fill_value, zeros.shape, zeros.domain, zeros.dtype)


def _combine(message: Node, result: Node, first: Node, second: Node) -> Node:
    """A reduction runs in any grouping and has a derived gradient, so only the known ones can be compiled."""
    kind = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}.get(result.op)
    if kind is None or set(result.args) != {first, second}:
        raise TraceError(
            f"aop must be the sum, product, maximum or minimum of its two arguments, but ends in {result.op}"
        )
    return nodes.aggregate(kind, message)


CONVERSIONS: dict[str, Callable[..., Node]] = {
    "to": _to,
    "type_as": _to,
    "type": lambda input, dtype: nodes.converted(input, dtype),
    **dict.fromkeys(("pos", "positive"), lambda input: input),
    "int": lambda input: cast(input, torch.int32),
    "float": lambda input: nodes.rounded(input, torch.float32),
    "double": lambda input: cast(input, torch.float64),
    "long": lambda input: cast(input, torch.int64),
    "bool": lambda input: cast(input, torch.bool),
    "dropout": _dropout,
}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **pointwise.OPERATIONS,
    **reductions.OPERATIONS,
    **normalisation.OPERATIONS,
    **shapes.OPERATIONS,
    **indexing.OPERATIONS,
    **contractions.OPERATIONS,
    **CONVERSIONS,  # each returns its argument itself when it has nothing to do
    "clone": lambda input: input,
    "zeros_like": lambda input, **options: _full_like(input, 0.0, **options),
    "ones_like": lambda input, **options: _full_like(input, 1.0, **options),
    "full_like": _full_like,
    "new_full": _new_full,
    # This library's own, under names that torch cannot have.
    "fg.input": Given.over,
    "fg.aggregate": lambda input, reducer: nodes.aggregate(reducer, input),
    "fg.softmax": lambda input: nodes.as_floating(input).then("softmax", domain="edge"),
    "fg.moments": lambda input: tuple(map(nodes.detach, normalisation.moments(input))),
    "fg.call": call,
    "fg.distinct": lambda input, number: input.then("cast", number),
    "fg.combine": _combine,
}


def apply(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The node or nodes that a call gives."""
    if name not in OPERATIONS:
        raise TraceError(f"{name} has no fused form")
    operation, kwargs = OPERATIONS[name], {_NUMPY_NAMES.get(key, key): value for key, value in kwargs.items()}
    if not nodes.rules.strict:
        return operation(*args, **kwargs)

    def run(*given: Any, **options: Any) -> Any:
        if loops.is_needed(name, list(given), options):
            return loops.apply(name, operation, list(given), options)
        return operation(*given, **options)

    if placement.is_needed(args, kwargs):
        return placement.apply(name, operation, run, args, kwargs)
    try:
        return run(*args, **kwargs)
    except TraceError:
        with suppress(TraceError, TypeError, AttributeError, IndexError):  # it may be the call that moves the edges
            return placement.apply(name, operation, run, args, kwargs)
        raise
