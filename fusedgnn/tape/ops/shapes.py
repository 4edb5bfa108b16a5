"""torch's operations that rearrange an item without computing."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from fusedgnn.tape import nodes
from fusedgnn.tape.form import Node, TraceError
from fusedgnn.tape.nodes import Given, counted, item_dim
from fusedgnn.tape.ops import indexing


def listed(given: Sequence[Any]) -> Sequence[int]:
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
    if isinstance(input, Node) and input.domain != "param":
        return _expand(input, *_sizes_of(other))
    return nodes.expand(nodes.lift(input, other), other.shape, "row" if other.domain == "row" else "edge")


def _repeat(input: Node, *sizes: Any, repeats: Any = None) -> Node:
    rows, *times = repeats or listed(sizes)
    if len(times) != len(input.shape) or rows != 1:
        raise TraceError("repeat along the edges")
    pairs = list(zip(times, input.shape, strict=True))
    spaced = nodes.reshape(input, [n for size in input.shape for n in (1, size)])
    return nodes.reshape(nodes.expand(spaced, [n for pair in pairs for n in pair]), list(map(math.prod, pairs)))


def _tile(input: Node, *sizes: Any, dims: Any = None) -> Node:
    times = dims or listed(sizes)
    return _repeat(input, *[1] * (len(input.shape) + 1 - len(times)), *times)


def _repeat_interleave(input: Node, repeats: int, dim: int | None = None, *, output_size: Any = None) -> Node:
    at = item_dim(input, dim or 0, "repeat_interleave")
    before, size, after = input.shape[:at], input.shape[at], input.shape[at + 1 :]
    if type(repeats) is not int or output_size not in (None, size * repeats):
        raise TraceError("repeat_interleave by a tensor of counts; give a number, or index by a list of positions")
    spaced = nodes.expand(nodes.reshape(input, (*before, size, 1, *after)), (*before, size, repeats, *after))
    return nodes.reshape(spaced, (*before, size * repeats, *after))


def _unsqueeze(input: Node, dim: int) -> Node:
    at = item_dim(input, dim, "unsqueeze", extra=1)
    return nodes.reshape(input, (*input.shape[:at], 1, *input.shape[at:]))


def _squeeze(input: Node, dim: Any = None) -> Node:
    at = range(len(input.shape)) if dim is None else [item_dim(input, d, "squeeze") for d in listed([dim])]
    return nodes.reshape(input, [n for i, n in enumerate(input.shape) if n != 1 or i not in at])


def _flatten(input: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    if start_dim == 0 and end_dim == -1:
        return nodes.reshape(input, ())
    first, last = item_dim(input, start_dim, "flatten"), item_dim(input, end_dim, "flatten") + 1
    return nodes.reshape(input, (*input.shape[:first], math.prod(input.shape[first:last]), *input.shape[last:]))


def _unflatten(input: Node, dim: int, sizes: Sequence[int]) -> Node:
    at = item_dim(input, dim, "unflatten")
    return nodes.reshape(input, (*input.shape[:at], *_inferred(sizes, input.shape[at]), *input.shape[at + 1 :]))


def _permute(input: Node, *given: Any, dims: Any = None) -> Node:
    order = dims or listed(given)
    if not order or order[0] % len(order) != 0:
        raise TraceError("permute moves the edges' dimension")
    return nodes.permute(input, [item_dim(input, dim, "permute") for dim in order[1:]])


def _transpose(input: Node, dim0: int, dim1: int) -> Node:
    a, b = item_dim(input, dim0, "transpose"), item_dim(input, dim1, "transpose")
    return nodes.permute(input, [b if i == a else a if i == b else i for i in range(len(input.shape))])


def _movedim(input: Node, source: Any, destination: Any) -> Node:
    old, new = ([item_dim(input, dim, "movedim") for dim in listed([dims])] for dims in (source, destination))
    if not len(old) == len(new) == len(set(new)):
        raise TraceError("movedim needs one destination for each source")
    rest, moved = (i for i in range(len(input.shape)) if i not in old), dict(zip(new, old, strict=True))
    return nodes.permute(input, [moved[i] if i in moved else next(rest) for i in range(len(input.shape))])


def _diagonal(input: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    square = _movedim(input, (dim1, dim2), (-2, -1))
    *before, rows, columns = square.shape
    picked = [row * columns + row + offset for row in range(rows) if 0 <= row + offset < columns]
    return nodes.pick(nodes.reshape(square, (*before, rows * columns)), len(before), picked)


def _flip(input: Node, *given: Any, dims: Any = None) -> Node:
    for at in {item_dim(input, dim, "flip") for dim in dims or listed(given)}:
        input = nodes.pick(input, at, range(input.shape[at])[::-1])
    return input


def _roll(input: Node, shifts: Any, dims: Any = 0) -> Node:
    if len(listed([shifts])) != len(listed([dims])):
        raise TraceError("roll needs a dimension for each shift")
    for shift, dim in zip(listed([shifts]), listed([dims]), strict=True):
        size = input.shape[at := item_dim(input, dim, "roll")]
        input = nodes.pick(input, at, [(i - shift) % size for i in range(size)])
    return input


def _pad(input: Node, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Node:
    if mode != "constant" or len(pad) % 2 or any(pad[2 * len(input.shape) :]) or len(pad) > 2 * len(input.shape) + 2:
        raise TraceError("pad along the edges, or other than with a constant")
    domain = "row" if input.domain == "row" else "edge"
    for at, before, after in zip(reversed(range(len(input.shape))), pad[::2], pad[1::2], strict=False):
        left, right = (
            [nodes.filled(value or 0.0, nodes.resized(input.shape, at, size), domain, input.dtype)] if size > 0 else []
            for size in (before, after)
        )
        kept = nodes.pick(input, at, range(max(-before, 0), input.shape[at] + min(after, 0)))
        input = nodes.concatenate([*left, kept, *right], at)
    return input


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


def _column_stack(tensors: Sequence[Any]) -> Node:
    columns = [nodes.reshape(each, each.shape or (1,)) if isinstance(each, Node) else each for each in tensors]
    return _cat(columns, 1)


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


def _tensor_split(input: Node, indices_or_sections: Any, dim: int = 0) -> tuple[Node, ...]:
    total, cuts = input.shape[at := item_dim(input, dim, "tensor_split")], indices_or_sections
    if not isinstance(cuts, tuple):
        nodes.check_pieces("tensor_split", cuts)
        return _split(input, tuple(total // cuts + (i < total % cuts) for i in range(cuts)), dim)
    return tuple(nodes.pick(input, at, range(total)[start:stop]) for start, stop in pairwise((0, *cuts, total)))


def _position(index: Any, size: int) -> int:
    if type(index) is not int or not -size <= index < size:
        raise TraceError("indexing other than by slices, positions in range and one list of those")
    return index % size


def _narrow(input: Node, dim: int, start: int, length: int) -> Node:
    size = input.shape[at := item_dim(input, dim, "narrow")]
    if _position(start, size) + length > size:
        raise TraceError(f"narrow reaches beyond {input}")
    return nodes.narrow(input, at, start % size, length)


def _select(input: Node, dim: int, index: int) -> Node:
    return _squeeze(_narrow(input, dim, index, 1), dim)


def _unbind(input: Node, dim: int = 0) -> tuple[Node, ...]:
    nodes.check_pieces("unbind", size := input.shape[item_dim(input, dim, "unbind")])
    return tuple(_select(input, dim, index) for index in range(size))


def spelt_out(key: Any, rank: int) -> list[Any]:
    """An index with an entry for each dimension, and for each new one."""
    keys = list(key) if type(key) is tuple else [key]
    missing, ellipses = rank - sum(k is not None and k is not Ellipsis for k in keys), keys.count(Ellipsis)
    if missing < 0 or ellipses > 1:
        raise TraceError("too many indices")
    keys += [Ellipsis] * (not ellipses)
    return [each for k in keys for each in ([slice(None)] * missing if k is Ellipsis else [k])]


def _getitem(input: Any, key: Any) -> Node:
    keys = list(key) if type(key) is tuple else [key]
    if not isinstance(input, Node) or (len(keys) == 1 and isinstance(keys[0], Node)):
        return indexing.take(input, keys[0] if len(keys) == 1 else None, wraps=True)
    keys = spelt_out(key, len(input.shape) + 1)
    if keys[0] != slice(None):
        raise TraceError("indexing along the edges; select among the ids before the gather")
    if sum(isinstance(k, list) for k in keys) > 1:
        raise TraceError("indexing by several lists")
    shape, dim = [], 0
    for k in keys[1:]:
        if k is None:
            shape.append(1)
            continue
        size = input.shape[dim]
        if isinstance(k, slice) and (k.step is None or k.step > 0):
            input = nodes.pick(input, dim, range(size)[k])
        else:
            input = nodes.pick(input, dim, [_position(index, size) for index in (k if isinstance(k, list) else [k])])
        shape += [] if type(k) is int else [input.shape[dim]]
        dim += 1
    return nodes.reshape(input, shape)


#: Their results share memory with their first argument in torch, or may.
VIEWS: dict[str, Callable[..., Any]] = {
    "view": _view,
    "view_as": lambda input, other: _view(input, *_sizes_of(other)),
    "expand": _expand,
    "expand_as": _expand_as,
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "flatten": _flatten,
    "unflatten": _unflatten,
    "permute": _permute,
    "transpose": _transpose,
    "movedim": _movedim,
    "mT": lambda input: _transpose(input, -2, -1),
    **dict.fromkeys(("t", "T"), lambda input: _transpose(input, 0, 1)),
    "diagonal": _diagonal,
    "contiguous": lambda input: input,
    "detach": nodes.detach,
    "split": _split,
    "chunk": _chunk,
    "tensor_split": _tensor_split,
    "unbind": _unbind,
    "narrow": _narrow,
    "select": _select,
    "getitem": _getitem,
}
nodes.add_synonyms(
    VIEWS,
    view="reshape",
    expand="broadcast_to",
    view_as="reshape_as",
    transpose="swapaxes swapdims",
    movedim="moveaxis",
    split="split_with_sizes",
)
OPERATIONS: dict[str, Callable[..., Any]] = {
    **VIEWS,
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    "stack": _stack,
    "hstack": lambda tensors: _cat(tensors, 1),
    "column_stack": _column_stack,
    "repeat": _repeat,
    "tile": _tile,
    "repeat_interleave": _repeat_interleave,
    "flip": _flip,
    "roll": _roll,
    "pad": _pad,
}
