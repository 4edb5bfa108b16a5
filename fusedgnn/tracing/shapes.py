"""torch's operations that rearrange an item without computing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusedgnn.tracing import linear, nodes
from fusedgnn.tracing.nodes import Node, TraceError, item_dim


def _sizes(given: Sequence[Any]) -> list[int]:
    return list(given[0]) if len(given) == 1 and isinstance(given[0], (tuple, list)) else list(given)


def _full_shape(value: Any) -> list[int]:
    return [value.items, *value.shape] if isinstance(value, Node) else list(value.shape)


def _item_shape(input: Any, shape: list[int], name: str) -> list[int]:
    if not isinstance(input, Node) or not shape or not (shape[0] == -1 or shape[0] == input.items):
        raise TraceError(f"{name} to {shape} does not keep the edges as dimension 0")
    return shape[1:]


def _inferred(shape: list[int], size: int) -> list[int]:
    known = math.prod([n for n in shape if n != -1])
    return [size // max(known, 1) if n == -1 else n for n in shape]


def _view(input: Node, *sizes: Any, shape: Any = None) -> Node:
    item = _item_shape(input, _sizes(sizes or [shape]), "view")
    return nodes.reshape(input, _inferred(item, math.prod(input.shape)))


def _expand(input: Node, *sizes: Any) -> Node:
    item = _item_shape(input, _sizes(sizes), "expand")
    if len(item) != len(input.shape):
        raise TraceError("expand puts new dimensions before the edges")
    return nodes.expand(input, [input.shape[i] if n == -1 else n for i, n in enumerate(item)])


def _expand_as(input: Any, other: Any) -> Node:
    if isinstance(input, Node):
        return _expand(input, _full_shape(other))
    part = nodes.lift(input, other)
    return nodes.expand(part, other.shape, "row" if other.domain == "row" else "edge")


def _repeat(input: Node, *sizes: Any) -> Node:
    times = _sizes(sizes)
    if len(times) != len(input.shape) + 1 or times[0] != 1:
        raise TraceError("repeat along the edges")
    spaced = nodes.reshape(input, [n for size in input.shape for n in (1, size)])
    repeated = nodes.expand(spaced, [n for i, size in enumerate(input.shape) for n in (times[i + 1], size)])
    return nodes.reshape(repeated, [times[i + 1] * size for i, size in enumerate(input.shape)])


def _unsqueeze(input: Node, dim: int) -> Node:
    at = item_dim(input, dim, "unsqueeze", extra=1)
    return nodes.reshape(input, (*input.shape[:at], 1, *input.shape[at:]))


def _squeeze(input: Node, dim: int | None = None) -> Node:
    if dim is None and input.trace.strict and input.items == 1:
        raise TraceError("squeeze removes the dimension of a lone edge")
    at = None if dim is None else item_dim(input, dim, "squeeze")
    return nodes.reshape(input, [n for i, n in enumerate(input.shape) if n != 1 or at not in (None, i)])


def _flatten(input: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    if start_dim == 0 and end_dim == -1:
        return nodes.reshape(input, ())
    first, last = item_dim(input, start_dim, "flatten"), item_dim(input, end_dim, "flatten") + 1
    return nodes.reshape(input, (*input.shape[:first], math.prod(input.shape[first:last]), *input.shape[last:]))


def _unflatten(input: Node, dim: int, sizes: Sequence[int]) -> Node:
    at = item_dim(input, dim, "unflatten")
    return nodes.reshape(input, (*input.shape[:at], *_inferred(list(sizes), input.shape[at]), *input.shape[at + 1 :]))


def _permuted(input: Node, order: list[int]) -> Node:
    if sorted(order) != list(range(len(input.shape))):
        raise TraceError(f"permute: {nodes.describe(input)} cannot take that order")
    return input.then("permute", tuple(order), tuple([input.shape[i] for i in order]))


def _permute(input: Node, *dims: Any) -> Node:
    order = _sizes(dims)
    if order[0] % len(order) != 0:
        raise TraceError("permute moves the edges' dimension")
    return _permuted(input, [item_dim(input, dim, "permute") for dim in order[1:]])


def _transpose(input: Node, dim0: int, dim1: int) -> Node:
    a, b = item_dim(input, dim0, "transpose"), item_dim(input, dim1, "transpose")
    return _permuted(input, [b if i == a else a if i == b else i for i in range(len(input.shape))])


def _cat(tensors: Sequence[Any], dim: int = 0) -> Node:
    like = next(iter([value for value in tensors if isinstance(value, Node)]))
    return linear.concatenate(tensors, like, item_dim(like, dim, "cat"))


def _stack(tensors: Sequence[Any], dim: int = 0) -> Node:
    return _cat([_unsqueeze(v, dim) if isinstance(v, Node) else v.unsqueeze(dim) for v in tensors], dim)


def _split(tensor: Node, split_size_or_sections: Any, dim: int = 0) -> tuple[Node, ...]:
    at, sizes = item_dim(tensor, dim, "split"), split_size_or_sections
    total = tensor.shape[at]
    if not isinstance(sizes, (tuple, list)):
        if sizes < 1:
            raise TraceError(f"split into pieces of size {sizes}")
        nodes.check_pieces("split", -(-total // sizes))
        sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
    nodes.check_pieces("split", len(sizes))
    if sum(sizes) != total:
        raise TraceError(f"split: sizes {list(sizes)} do not add up to {total}")
    return tuple([linear.narrow(tensor, at, sum(sizes[:i]), size) for i, size in enumerate(sizes)])


def _chunk(input: Node, chunks: int, dim: int = 0) -> tuple[Node, ...]:
    return _split(input, -(-input.shape[item_dim(input, dim, "chunk")] // chunks), dim)


def _getitem(input: Any, key: Any) -> Node:
    if not isinstance(input, Node):
        key = key[0] if isinstance(key, tuple) and len(key) == 1 else key  # as older torch passes it on
        if not isinstance(key, Node) or key.op != "leaf" or key.floating or key.dtype is torch.bool:
            raise TraceError("indexing a tensor other than by one integer operand")
        return nodes.lookup(
            input, key.trace.leaf(torch.where(key.data < 0, key.data + input.shape[0], key.data), key.domain)
        )
    keys = list(key) if isinstance(key, tuple) else [key]
    given = len([k for k in keys if k is not None and k is not Ellipsis])
    rest = [slice(None)] * (len(input.shape) + 1 - given)
    keys = [each for k in keys for each in (rest if k is Ellipsis else [k])]
    first = keys[0]
    if (
        given > len(input.shape) + 1
        or not isinstance(first, slice)
        or (first.start, first.stop, first.step) != (None, None, None)
    ):
        raise TraceError("indexing along the edges")
    shape, dim = [], 0
    for k in keys[1:]:
        if k is None:
            shape.append(1)
            continue
        size = input.shape[dim]
        if isinstance(k, slice) and k.step in (None, 1):
            start, stop, _ = k.indices(size)
            shape.append(stop - start)
        elif isinstance(k, int) and not isinstance(k, bool) and -size <= k < size:
            start, stop = k % size, k % size + 1
        else:
            raise TraceError("indexing other than by a plain slice or a position in range")
        if stop <= start:
            raise TraceError("an empty slice")
        input = linear.narrow(input, dim, start, stop - start)
        dim += 1
    return nodes.reshape(input, (*shape, *input.shape[dim:]))


OPERATIONS: dict[str, Callable[..., Any]] = {
    "view": _view,
    "reshape": _view,
    "view_as": lambda input, other: _view(input, _full_shape(other)),
    "expand": _expand,
    "expand_as": _expand_as,
    "repeat": _repeat,
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "flatten": _flatten,
    "unflatten": _unflatten,
    "permute": _permute,
    "transpose": _transpose,
    "contiguous": lambda input: input,
    "cat": _cat,
    "concat": _cat,
    "stack": _stack,
    "split": _split,
    "chunk": _chunk,
    "getitem": _getitem,
}
# Their results share memory with their argument in torch, or may.
VIEWS = frozenset(OPERATIONS) - {"repeat", "cat", "concat", "stack"} | {
    "detach",
    "to",
    "type_as",
    "float",
    "double",
    "dropout",
}
