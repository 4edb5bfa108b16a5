"""Tensors whose edges are not their first dimension, such as features with a leading batch axis.

Such a tensor is a "moved" node around an ordinary one. A call is rewritten for the ordinary nodes, as `vmap` would,
and its result is wrapped again. So the table of operations and all that follows it know nothing of this.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

from fusedgnn.tape import nodes
from fusedgnn.tape.form import Node, TraceError
from fusedgnn.tape.nodes import Given, counted, edges_dim, moved, unmoved
from fusedgnn.tape.ops import pointwise, shapes

Run = Callable[..., Any]  # an operation on ordinary nodes

OF_ONE = frozenset(
    {"to", "type_as", "type", "float", "double", "long", "int", "bool", "pos", "positive", "dropout", "clone"}
    | {"detach", "contiguous", "zeros_like", "ones_like", "full_like", "fg.aggregate"}
)
ON_LAST_DIMS = ("linear", "matmul", "layer_norm", "rms_norm")
PERMUTING = ("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "mT")
_DIMS = ("dim", "start_dim", "end_dim")


def is_needed(args: Any, kwargs: dict[str, Any]) -> bool:
    return "edges_at" in kwargs or any(map(edges_dim, nodes.among(args, kwargs)))


def apply(name: str, operation: Run, run: Run, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """`run` is `operation`, and whatever else has to be done around it."""
    first = args[0]
    if name in nodes.SIZED:
        return _sized(name, run, *args, **kwargs)
    if name in ("view_as", "reshape_as"):
        other = args[1]
        at = next((i for i in (edges_dim(first), *range(len(other.shape))) if counted(first) in other.rows_at(i)), 0)
        return _viewed(first, run(unmoved(first), other.by(at)), at)
    if name in (*PERMUTING, "t", "T"):
        return _permuted(name, first, args[1:], kwargs)
    if name == "getitem":
        return _indexed(run, *args)
    if name == "index_select":
        return _taken(run, *args, **kwargs)
    if name in OF_ONE or (name in ON_LAST_DIMS and _takes_last_dims(name, *args)):
        return moved(run(unmoved(first), *args[1:], **kwargs), edges_dim(first))
    is_binary = name in ("max", "min") and isinstance(args[-1], (Node, Given)) and len(args) == 2
    if name in pointwise.OPERATIONS or name == "expand_as" or is_binary:
        at, align = _alignment([*args, *kwargs.values()])
        return moved(run(*map(align, args), **{key: align(value) for key, value in kwargs.items()}), at)
    return _along_dims(name, operation, run, args, kwargs)


def _rank(tensor: Node | Given) -> int:
    return len(tensor.shape) + isinstance(tensor, Node)


def _after(each: Node) -> int:
    """How many dimensions follow that of the edges."""
    return len(each.shape) - edges_dim(each)


def _takes_last_dims(name: str, input: Any, second: Any, *rest: Any) -> bool:
    if not isinstance(input, Node) or nodes.among([second, *rest], {}):
        return False
    return _after(input) >= len(second) if type(second) is tuple else _after(input) >= 1 and _rank(second) == 2


def _alignment(values: list[Any]) -> tuple[int, Callable[[Any], Any]]:
    """Where the edges are after broadcasting, and a function that brings them to the front of each argument."""
    traced = nodes.among(values, {})
    after, rank = _after(traced[0]), max(_rank(value) for value in values if isinstance(value, (Node, Given)))
    if any(_after(each) != after for each in traced):
        raise TraceError("broadcasting pairs the edges with another dimension")

    def align(value: Any) -> Any:
        if isinstance(value, Given) and (at := _rank(value) - 1 - after) >= 0:
            if counted(traced[0]) in value.rows_at(at):
                value = value.by(at).over(nodes.home(traced[0]))
            elif value.shape[at] == 1:
                return nodes.reshape(value.over("param"), value.by(at).shape[1:])
            else:
                raise TraceError(f"a tensor of shape {list(value.shape)} does not broadcast along the edges")
        if not isinstance(value, Node):
            return value
        return nodes.reshape(unmoved(value), (1,) * (rank - _rank(value)) + value.shape)

    return rank - 1 - after, align


def _sized(name: str, run: Run, input: Node, *sizes: Any, edges_at: int = 0, **options: Any) -> Node:
    """The recorder has put the size that counts edges or nodes first."""
    if name not in ("expand", "broadcast_to"):
        result = run(unmoved(input), *sizes, **options)
        return moved(result, edges_at) if name.startswith("new_") else _viewed(input, result, edges_at)
    new = len(sizes) - _rank(input)
    if new < 0 or edges_at != edges_dim(input) + new or -1 in sizes[1 : 1 + new]:
        raise TraceError("expand pairs the edges with another dimension")
    return moved(run(nodes.reshape(unmoved(input), (1,) * new + input.shape), *sizes), edges_at)


def _viewed(input: Node, result: Node, at: int) -> Node:
    if math.prod(input.shape[: edges_dim(input)]) != math.prod(result.shape[:at]):
        raise TraceError(f"a view of {input} mixes edges")
    return moved(result, at)


def _permuted(name: str, input: Node, args: list[Any], kwargs: dict[str, Any]) -> Node:
    """The order is read off a stand-in whose item has all the dimensions."""
    rank, at = _rank(input), edges_dim(input)

    def shifted(dim: Any) -> Any:
        return tuple(map(shifted, dim)) if isinstance(dim, tuple) else range(1, rank + 1)[dim]

    if name in ("t", "T"):
        if rank != 2:
            raise TraceError(f"{name} of other than a matrix")
        name = "mT"
    dims, options = [shifted(dim) for dim in args], {key: shifted(dim) for key, dim in kwargs.items()}
    if name == "permute":
        dims, options = [0, *shapes.listed(dims or list(options.values()))], {}
    order = shapes.VIEWS[name](nodes.filled(0, (1,) * rank, "edge", input.dtype), *dims, **options).attr
    return moved(nodes.permute(unmoved(input), [i - (i > at) for i in order if i != at]), order.index(at))


def _indexed(run: Run, input: Any, key: Any) -> Node:
    keys = shapes.spelt_out(key, _rank(input))
    picks = [at for at, k in enumerate(keys) if k != slice(None)]
    if len(picks) == 1 and isinstance(keys[picks[0]], Node):
        return _taken(lambda table, _, index: run(table, index), input, picks[0], keys[picks[0]])
    at = [i for i, k in enumerate(keys) if k is not None][edges_dim(input)]
    if keys[at] != slice(None) or any(isinstance(k, list) for k in keys):
        raise TraceError("indexing along the edges")
    result = run(unmoved(input), (keys[at], *keys[:at], *keys[at + 1 :]))
    return moved(result, sum(type(k) is not int for k in keys[:at]))


def _taken(run: Run, input: Any, dim: int, index: Node) -> Node:
    at = range(_rank(input))[dim]
    if index.shape or (isinstance(input, Node) and at != edges_dim(input)):
        raise TraceError("indexing other than of a tensor's rows")
    return moved(run(unmoved(input) if isinstance(input, Node) else input.by(at), 0, index), at)


def _along_dims(name: str, operation: Run, run: Run, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """An operation that leaves alone all dimensions but those that it is given."""
    call = inspect.signature(operation).bind(*args, **kwargs)
    call.apply_defaults()
    given, like = call.arguments, nodes.among(args, kwargs)[0]
    at, rank, touched = edges_dim(like), _rank(like), set()
    inserts = name in ("unsqueeze", "stack")

    def translated(dim: Any) -> Any:
        if isinstance(dim, tuple) and dim:
            return tuple(map(translated, dim))
        if type(dim) is not int:
            raise TraceError(f"{name} over all dimensions mixes edges")
        dim = range(rank + inserts)[dim]
        touched.add(is_before := dim < at + inserts)
        return dim + 1 if is_before else 0 if dim == at else dim

    def ordinary(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(ordinary, value))
        if isinstance(value, (Node, Given)) and (_rank(value) != rank or edges_dim(value, at) != at):
            raise TraceError(f"{name} of tensors whose edges are different dimensions")
        return unmoved(value) if isinstance(value, Node) else value.by(at) if isinstance(value, Given) else value

    for key, value in given.items():
        given[key] = translated(value) if key in _DIMS else ordinary(value)
    if not touched:
        raise TraceError(f"{name} has no fused form for a tensor whose edges are not its first dimension")

    def placed(result: Node) -> Node:
        if _rank(result) != rank and len(touched) > 1:
            raise TraceError(f"{name} on both sides of the edges' dimension")
        return moved(result, at + (_rank(result) - rank) * (True in touched))

    result = run(*call.args, **call.kwargs)
    return tuple(map(placed, result)) if type(result) is tuple else placed(result)
