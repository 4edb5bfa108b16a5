"""torch's operations that rearrange an item without computing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fusedgnn.tracing import indexing, nodes
from fusedgnn.tracing.nodes import Given, counted, item_dim
from fusedgnn.tracing.tape import Node, TraceError


def _listed(given: Sequence[Any]) -> Sequence[int]:
    return given[0] if len(given) == 1 and isinstance(given[0], tuple) else given


def _check_rows(name: str, input: Any, rows: tuple[str, ...]) -> None:
    if not isinstance(input, Node) or not ("any" in rows or counted(input) in rows):
        raise TraceError(f"{name} does not keep the edges as dimension 0")


def _sizes_of(other: Node | Given) -> tuple[Any, ...]:
    return ((counted(other),), *other.shape) if isinstance(other, Node) else (other.rows, *other.shape[1:])


def _inferred(shape: Sequence[int], size: int) -> list[int]:
    known = math.prod(n for n in shape if n != -1)
    return [size // max(known, 1) if n == -1 else n for n in shape]


def _view(input: Node, rows: tuple[str, ...], *item: int) -> Node:
    _check_rows("view", input, rows)
    return nodes.reshape(input, _inferred(item, math.prod(input.shape)))


def _expand(input: Node, rows: tuple[str, ...], *item: int) -> Node:
    _check_rows("expand", input, rows)
    if len(item) != len(input.shape):
        raise TraceError("expand puts new dimensions before the edges")
    return nodes.expand(input, [input.shape[i] if n == -1 else n for i, n in enumerate(item)])


def _spread(value: Any, like: Node) -> Node:
    """A real tensor that is broadcast along the items."""
    part = nodes.lift(value, like)
    return nodes.expand(part, part.shape, "row" if like.domain == "row" else "edge")


def _expand_as(input: Any, other: Any) -> Node:
    if isinstance(input, Node):
        return _expand(input, *_sizes_of(other))
    return nodes.expand(nodes.lift(input, other), other.shape, "row" if other.domain == "row" else "edge")


def _repeat(input: Node, *sizes: Any) -> Node:
    rows, *times = _listed(sizes)
    if len(times) != len(input.shape) or rows != 1:
        raise TraceError("repeat along the edges")
    pairs = list(zip(times, input.shape, strict=True))
    spaced = nodes.reshape(input, [n for size in input.shape for n in (1, size)])
    return nodes.reshape(nodes.expand(spaced, [n for pair in pairs for n in pair]), list(map(math.prod, pairs)))


def _unsqueeze(input: Node, dim: int) -> Node:
    at = item_dim(input, dim, "unsqueeze", extra=1)
    return nodes.reshape(input, (*input.shape[:at], 1, *input.shape[at:]))


def _squeeze(input: Node, dim: int | None = None) -> Node:
    at = None if dim is None else item_dim(input, dim, "squeeze")
    return nodes.reshape(input, [n for i, n in enumerate(input.shape) if n != 1 or at not in (None, i)])


def _flatten(input: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    if start_dim == 0 and end_dim == -1:
        return nodes.reshape(input, ())
    first, last = item_dim(input, start_dim, "flatten"), item_dim(input, end_dim, "flatten") + 1
    return nodes.reshape(input, (*input.shape[:first], math.prod(input.shape[first:last]), *input.shape[last:]))


def _unflatten(input: Node, dim: int, sizes: Sequence[int]) -> Node:
    at = item_dim(input, dim, "unflatten")
    return nodes.reshape(input, (*input.shape[:at], *_inferred(sizes, input.shape[at]), *input.shape[at + 1 :]))


def _permute(input: Node, *dims: Any) -> Node:
    order = _listed(dims)
    if not order or order[0] % len(order) != 0:
        raise TraceError("permute moves the edges' dimension")
    return nodes.permute(input, [item_dim(input, dim, "permute") for dim in order[1:]])


def _transpose(input: Node, dim0: int, dim1: int) -> Node:
    a, b = item_dim(input, dim0, "transpose"), item_dim(input, dim1, "transpose")
    return nodes.permute(input, [b if i == a else a if i == b else i for i in range(len(input.shape))])


def _parts(tensors: Sequence[Any]) -> list[Node]:
    nodes.check_pieces("cat", len(tensors))
    like = next(value for value in tensors if isinstance(value, Node))
    if misfits := [v for v in tensors if isinstance(v, Given) and len(v.shape) != len(like.shape) + 1]:
        raise TraceError(f"cat: {like} does not fit a tensor of shape {list(misfits[0].shape)}")
    return [value if isinstance(value, Node) else _spread(value, like) for value in tensors]


def _cat(tensors: Sequence[Any], dim: int = 0) -> Node:
    parts = _parts(tensors)
    return nodes.concatenate(parts, item_dim(parts[0], dim, "cat"))


def _stack(tensors: Sequence[Any], dim: int = 0) -> Node:
    return _cat([_unsqueeze(part, dim) for part in _parts(tensors)], dim)


def _split(tensor: Node, split_size_or_sections: Any, dim: int = 0) -> tuple[Node, ...]:
    at, sizes = item_dim(tensor, dim, "split"), split_size_or_sections
    total = tensor.shape[at]
    if not isinstance(sizes, tuple):
        if sizes < 1:
            raise TraceError(f"split into pieces of size {sizes}")
        nodes.check_pieces("split", -(-total // sizes))
        sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
    nodes.check_pieces("split", len(sizes))
    if sum(sizes) != total or min(sizes, default=0) < 1:
        raise TraceError(f"split: sizes {list(sizes)} are not positive, or do not add up to {total}")
    return tuple(nodes.narrow(tensor, at, sum(sizes[:i]), size) for i, size in enumerate(sizes))


def _chunk(input: Node, chunks: int, dim: int = 0) -> tuple[Node, ...]:
    return _split(input, -(-input.shape[item_dim(input, dim, "chunk")] // chunks), dim)


def _getitem(input: Any, key: Any) -> Node:
    keys = list(key) if type(key) is tuple else [key]
    if not isinstance(input, Node) or (len(keys) == 1 and isinstance(keys[0], Node)):
        return indexing.take(input, keys[0] if len(keys) == 1 else None, wraps=True)
    given = sum(k is not None and k is not Ellipsis for k in keys)
    rest = [slice(None)] * (len(input.shape) + 1 - given)
    keys = [each for k in keys for each in (rest if k is Ellipsis else [k])]
    if given > len(input.shape) + 1 or keys[:1] != [slice(None)]:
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
        elif type(k) is int and -size <= k < size:
            start, stop = k % size, k % size + 1
        else:
            raise TraceError("indexing other than by a plain slice or a position in range")
        if stop <= start:
            raise TraceError("an empty slice")
        input = nodes.narrow(input, dim, start, stop - start)
        dim += 1
    return nodes.reshape(input, (*shape, *input.shape[dim:]))


#: Their results share memory with their first argument in torch, or may.
VIEWS: dict[str, Callable[..., Any]] = {
    "view": _view,
    "reshape": _view,
    "view_as": lambda input, other: _view(input, *_sizes_of(other)),
    "expand": _expand,
    "expand_as": _expand_as,
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "flatten": _flatten,
    "unflatten": _unflatten,
    "permute": _permute,
    "transpose": _transpose,
    "contiguous": lambda input: input,
    "detach": lambda input: nodes.call("detach", input) if input.floating else input,
    "split": _split,
    "chunk": _chunk,
    "getitem": _getitem,
}
OPERATIONS: dict[str, Callable[..., Any]] = dict(VIEWS, repeat=_repeat, cat=_cat, concat=_cat, stack=_stack)
