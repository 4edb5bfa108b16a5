"""Matrix products, concatenations and slices: what can move out of the kernel, by linearity, does."""

from collections.abc import Sequence
from typing import Any

import torch

from fusedgnn.program.functions import FUNCTIONS
from fusedgnn.tracing.nodes import (
    Node,
    TraceError,
    call,
    cast,
    check_pieces,
    common_dtype,
    describe,
    expand,
    fold,
    join,
    lift,
    reshape,
    same_dim,
)

# A narrower input is cheap to multiply per edge, and a difference of nearby positions keeps its digits that way.
_NARROW_INPUT = 16

_Slices = dict[tuple[int, int, int, int], Node]


def concatenate(values: Sequence[Any], like: Node, dim: int) -> Node:
    """Programs have no concatenation: this node lives until a product, a slice or an output takes it apart."""
    like.trace.has_concatenation = True
    parts = []
    for value in values:
        part = lift(value, like)
        if part.domain == "param" and part.items == 1:
            part = expand(part, part.shape, "row" if like.domain == "row" else "edge")
        rest = part.shape[:dim] + part.shape[dim + 1 :]
        if (
            part.domain == "param"
            or len(part.shape) != len(like.shape)
            or rest != like.shape[:dim] + like.shape[dim + 1 :]
        ):
            raise TraceError(f"cat: {describe(like)} does not fit {describe(part)}")
        parts += list(part.args) if part.op == "cat" and part.attr == dim else [part]
        check_pieces("cat", len(parts))
    shape = (*like.shape[:dim], sum([part.shape[dim] for part in parts]), *like.shape[dim + 1 :])
    if len(parts) == 1:
        return parts[0]
    dtype = common_dtype(parts)
    parts = [part if dtype in (None, part.dtype) else cast(part, dtype) for part in parts]
    return Node(like.trace, "cat", tuple(parts), dim, shape, join(parts), dtype)


def narrow(node: Node, dim: int, start: int, length: int) -> Node:
    """A slice of a dimension of the item, pushed down to the operands."""
    return _narrow_once(node, dim, start, length, {})


def _narrow_once(node: Node, dim: int, start: int, length: int, done: _Slices) -> Node:
    """A shared value is sliced once. There may be exponentially many paths to it."""
    if length == node.shape[dim]:
        return node
    key = (node.number, dim, start, length)
    if key not in done:
        done[key] = _pushed_down(node, dim, start, length, done)
    return done[key]


def _pushed_down(node: Node, dim: int, start: int, length: int, done: _Slices) -> Node:
    shape = (*node.shape[:dim], length, *node.shape[dim + 1 :])
    if node.op == "leaf":
        return node.trace.leaf(node.data.narrow(dim + (node.domain != "param"), start, length), node.domain)
    if node.op == "cat" and node.attr == dim:
        parts = []
        for part in node.args:
            first, last = max(start, 0), min(start + length, part.shape[dim])
            if first < last:
                parts.append(_narrow_once(part, dim, first, last - first, done))
            start -= part.shape[dim]
        return concatenate(parts, parts[0], dim)
    if node.op == "lookup":
        args: tuple[Node, ...] = (_narrow_once(node.args[0], dim, start, length, done), node.args[1])
    elif node.op in FUNCTIONS or node.op in ("cast", "expand", "fold", "softmax", "aggregate", "gather", "cat"):
        back, sliced = len(node.shape) - dim, []
        for arg in node.args:
            spans = len(arg.shape) >= back and arg.shape[-back] > 1
            sliced.append(_narrow_once(arg, len(arg.shape) - back, start, length, done) if spans else arg)
        args = tuple(sliced)
    elif node.op == "reshape" and (inner := same_dim(node.shape, dim, node.args[0].shape)) is not None:
        args = (_narrow_once(node.args[0], inner, start, length, done),)
    else:
        raise TraceError(f"a slice of the result of {node.op}")
    return Node(node.trace, node.op, args, node.attr, shape, node.domain, node.dtype)


def parts_along(node: Node, dim: int) -> list[Node]:
    """The node cut wherever a concatenation that it is computed from, element by element, has a seam."""
    if node.op == "cat" and node.attr == dim:
        return [piece for part in node.args for piece in parts_along(part, dim)]
    cuts = sorted({0, node.shape[dim], *seams(node, len(node.shape) - dim, {})})
    return [narrow(node, dim, cuts[i], cuts[i + 1] - cuts[i]) for i in range(len(cuts) - 1)]


def seams(node: Node, back: int, seen: dict[int, bool]) -> list[int]:
    """Where concatenations meet along the dimension that is `back` from the end."""
    if node.number in seen or len(node.shape) < back:
        return []
    seen[node.number] = True
    if node.op == "cat" and node.attr == len(node.shape) - back:
        return [sum([part.shape[-back] for part in node.args[:i]]) for i in range(1, len(node.args))]
    if node.op in FUNCTIONS or node.op in ("cast", "expand", "softmax", "aggregate"):
        return [seam for arg in node.args for seam in seams(arg, back, seen)]
    return []


def linear(node: Node, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Node:
    """`node @ weight.T + bias`."""
    if not (isinstance(node, Node) and isinstance(weight, torch.Tensor)) or isinstance(bias, Node):
        raise TraceError("linear with a weight or a bias per edge")
    if weight.dim() != 2 or not node.shape or node.shape[-1] != weight.shape[1]:
        raise TraceError(f"linear: {describe(node)} does not fit a weight of shape {list(weight.shape)}")
    terms: list[tuple[Node, torch.Tensor]] = []
    start = 0
    for part in parts_along(node, len(node.shape) - 1):
        terms += _distributed(part, weight[:, start : start + part.shape[-1]])
        start += part.shape[-1]

    results = []
    for side in ("target", "source", "row"):  # dense products, once per node
        total = None
        for part, block in terms:
            if part.domain == side:
                tensor = part.data if part.op == "leaf" else part.trace.evaluate([part])[0]
                tensor = tensor if tensor.dtype is node.dtype or node.dtype is None else tensor.to(node.dtype)
                product = torch.nn.functional.linear(tensor, block, bias)
                total, bias = product if total is None else total + product, None
        if total is not None:
            results.append(node.trace.leaf(total, side))
    results += [matmul(part, block.t(), hoist=False) for part, block in terms if part.domain == "edge"]
    result = results[0]
    for other in results[1:]:
        result = result + other
    return autocast(result if bias is None else result + bias)


def autocast(result: Node) -> Node:
    """A product in the type that torch would give it."""
    device = result.trace.device.type
    lowered = torch.is_autocast_enabled(device) and result.floating and result.dtype is not torch.float64
    return cast(result, torch.get_autocast_dtype(device)) if lowered else result


def _distributed(node: Node, weight: torch.Tensor) -> list[tuple[Node, torch.Tensor]]:
    """A product with a sum of both ends' features, as one product for each end."""
    splits = node.op in ("add", "sub") and node.domain == "edge" and node.shape[-1] > _NARROW_INPUT
    if splits and all(arg.shape == node.shape and arg.domain in ("source", "target") for arg in node.args):
        return [(node.args[0], weight), (node.args[1], weight if node.op == "add" else -weight)]
    return [(node, weight)]


def matmul(first: Any, second: Any, hoist: bool = True) -> Node:
    """The product of each edge's rows with a shared matrix or vector, or with the edge's own matrices."""
    if isinstance(first, Node) and isinstance(second, torch.Tensor) and second.dim() <= 2:
        if second.dim() == 1:
            return reshape(matmul(first, second[:, None], hoist), first.shape[:-1])
        if hoist:
            return linear(first, second.t())
        right = first.trace.leaf(second, "param")
    else:
        like = first if isinstance(first, Node) else second
        first, right = lift(first, like), lift(second, like)
        if len(first.shape) < 2 or len(right.shape) < 2:
            raise TraceError("a matrix product over the edges")
        right = reshape(right, (*right.shape[:-2], 1, *right.shape[-2:]))
    if first.shape[-1] != right.shape[-2]:
        raise TraceError(f"matmul: items of shapes {list(first.shape)} and {list(right.shape)} do not fit")
    terms = call("mul", reshape(first, (*first.shape, 1)), right)
    return autocast(fold("sum", terms, [len(terms.shape) - 2], keepdim=False))
