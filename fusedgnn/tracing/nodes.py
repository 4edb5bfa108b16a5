"""What tracing records: values with positional shapes, as torch sees them.

This code is itself traced under torch.compile, so it keeps to plain classes, lists and integers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fusedgnn.program.expr import COMPARISONS
from fusedgnn.program.limits import MAX_DEPTH, MAX_OPERATIONS, MAX_TRACED

Shape = tuple[int, ...]

# Any other number is an operand, so that changing it compiles nothing.
_COMPILED_IN = (0.0, 1.0, -1.0, 2.0, 0.5, math.inf, -math.inf)
_WIDE = (torch.int32, torch.int64)
_WRAPPING = ("add", "sub", "mul", "neg", "square", "pow")
_KEEP_INTEGERS = (*_WRAPPING, "max", "min", "abs", "relu", "floor", "detach")


def _settled(size: int) -> int:
    """A tape holds plain numbers, so compiled code is specialised on the sizes of items."""
    return int(guard_scalar(size) if isinstance(size, (int, torch.SymInt)) else size)


class TraceError(ValueError):
    """A function does something that a fused kernel cannot."""


class Trace:
    """One run of a function over a graph.

    Args:
        counts: The number of items in each domain.
        evaluate: Runs nodes as one program and gives their tensors.
        strict: Broadcast exactly as torch does. Otherwise one number per edge goes with any shape.
    """

    def __init__(
        self, counts: dict[str, int], device: torch.device, evaluate: Callable[..., Any], strict: bool = False
    ) -> None:
        self.counts = counts
        self.device = device
        self.evaluate = evaluate
        self.strict = strict
        self.size = 0
        self.limited = True
        self.has_concatenation = False
        self.differentiates = torch.is_grad_enabled()
        self._versions: list[tuple[torch.Tensor, int]] = []

    def watched(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor that will be read later than the code expects."""
        if not (torch.compiler.is_compiling() or tensor.is_inference()):
            self._versions.append((tensor, tensor._version))
        return tensor

    def is_stale(self) -> bool:
        return any(tensor._version != version for tensor, version in self._versions)

    def reads(self, tensor: torch.Tensor) -> bool:
        return any(torch._C._is_alias_of(tensor, other) for other, _ in self._versions)  # type: ignore[attr-defined]

    def release(self) -> None:
        self._versions = []

    def leaf(self, tensor: torch.Tensor, domain: str) -> Node:
        if tensor.layout is not torch.strided or tensor.is_complex():
            raise TraceError(f"a {tensor.dtype} tensor in layout {tensor.layout} cannot be an operand")
        if tensor.device != self.device:
            if tensor.dim() > 0:
                raise TraceError(f"a tensor is on {tensor.device}, but the graph is on {self.device}")
            tensor = tensor.to(self.device)
        shape = tuple([_settled(n) for n in tensor.shape[domain != "param" :]])
        dtype = None if tensor.dim() == 0 and tensor.is_floating_point() else tensor.dtype
        return Node(self, "leaf", (), None, shape, domain, dtype, tensor)

    def number(self, value: float) -> Node:
        dtype = None if isinstance(value, float) else torch.bool if isinstance(value, bool) else torch.int64
        if value in _COMPILED_IN and (value != 0 or math.copysign(1.0, value) > 0):
            return Node(self, "const", (), guard_scalar(float(value)), (), "param", dtype)
        return Node(self, "number", (), None, (), "param", dtype, value)


class Node:
    """A tensor of shape [items, *shape].

    `domain` is "edge", or "source" or "target" for a per-edge value that depends on that end alone. A "row" value
    has an item for each target rather than each edge, and a "param" has no items dimension.
    `dtype` is None for a number that takes the type of what it meets.
    """

    def __init__(
        self,
        trace: Trace,
        op: str,
        args: tuple[Node, ...],
        attr: Any,
        shape: Shape,
        domain: str,
        dtype: torch.dtype | None,
        data: Any = None,
    ) -> None:
        self.trace = trace
        self.op = op
        self.args = args
        self.attr = attr
        self.shape = shape
        self.domain = domain
        self.dtype = dtype
        self.data = data
        self.number = trace.size
        trace.size += 1
        self.depth: int = 1
        for arg in args:
            if arg.depth >= self.depth:
                self.depth = arg.depth + 1
        if self.depth > MAX_DEPTH:
            raise TraceError(f"the function nests too many operations; the limit is {MAX_DEPTH}")
        if args and trace.limited and trace.size > MAX_TRACED:
            raise TraceError(f"the function runs too many operations; the limit is {MAX_TRACED}")

    @property
    def items(self) -> int:
        return self.trace.counts["target" if self.domain == "row" else "edge"]

    @property
    def floating(self) -> bool:
        return self.dtype is None or self.dtype.is_floating_point

    def then(self, op: str, attr: Any = None, shape: Shape | None = None, domain: str | None = None) -> Node:
        """A node that has this one as its argument."""
        return Node(
            self.trace, op, (self,), attr, self.shape if shape is None else shape, domain or self.domain, self.dtype
        )

    def __add__(self, other: Any) -> Node:
        return call("add", self, other)

    def __sub__(self, other: Any) -> Node:
        return call("sub", self, other)

    def __mul__(self, other: Any) -> Node:
        return call("mul", self, other)

    def __truediv__(self, other: Any) -> Node:
        return call("div", self, other)


def check_pieces(name: str, count: int) -> None:
    if count > MAX_OPERATIONS:
        raise TraceError(f"{name} of {count} pieces; the limit is {MAX_OPERATIONS}")


def join(nodes: Sequence[Node]) -> str:
    domain = "param"
    for node in nodes:
        if node.domain not in ("param", domain):
            if domain != "param" and "row" in (domain, node.domain):
                raise TraceError("a value per node meets a value per edge")
            domain = node.domain if domain == "param" else "edge"
    return domain


def lift(value: Any, like: Node) -> Node:
    """A number or a closed-over tensor as a node that broadcasts against `like`."""
    trace = like.trace
    if isinstance(value, Node):
        if value.trace is not trace:
            raise TraceError("a value from another call is used")
        return value
    if isinstance(value, (bool, int, float)):
        return trace.number(value)
    if not isinstance(value, torch.Tensor):
        raise TraceError(f"a {type(value).__name__} is used as a number or a tensor")
    if not trace.strict:  # lazy tensors have watched it already
        trace.watched(value)
    if value.dim() <= len(like.shape) or like.domain == "param":
        return trace.leaf(value, "param")
    if value.shape[0] == 1 and value.dim() == len(like.shape) + 1:
        node = trace.leaf(value[0], "param")
        node.dtype = value.dtype  # it had a dimension, so it takes part in type promotion
        return node
    if value.shape[0] == like.items:
        return trace.leaf(value, "row" if like.domain == "row" else "edge")
    if like.shape or trace.strict:
        raise TraceError(f"a tensor of shape {list(value.shape)} does not broadcast against {describe(like)}")
    return trace.leaf(value[0] if value.shape[0] == 1 else value, "param")


def describe(node: Node) -> str:
    return f"[{', '.join(['nodes' if node.domain == 'row' else 'edges', *map(str, node.shape)])}]"


def broadcast(name: str, nodes: Sequence[Node]) -> Shape:
    rank = max([len(node.shape) for node in nodes])
    shape = [1] * rank
    for node in nodes:
        fits = node.domain == "param" or len(node.shape) == rank or not (node.shape or node.trace.strict)
        for i, n in enumerate(node.shape):
            at = rank - len(node.shape) + i
            fits = fits and (n == 1 or shape[at] in (1, n))
            shape[at] = shape[at] if n == 1 else n
        if not fits:
            shapes = [str(list(each.shape)) if each.domain == "param" else describe(each) for each in nodes]
            raise TraceError(f"{name}: shapes {' and '.join(shapes)} do not broadcast")
    return tuple(shape)


def common_dtype(nodes: Sequence[Node]) -> torch.dtype | None:
    """torch's promotion, except that None stands for a floating type that is not settled yet."""
    floats = [node.dtype for node in nodes if node.dtype is not None and node.floating]
    if not floats and any(node.floating for node in nodes):
        return None
    dtypes = floats or [node.dtype for node in nodes if node.dtype is not None]
    if not floats:  # a Python integer does not widen an integer tensor
        tensors = [n.dtype for n in nodes if n.op not in ("const", "number") and n.dtype not in (None, torch.bool)]
        dtypes = tensors or dtypes
    dtype = dtypes[0]
    for other in dtypes[1:]:
        dtype = dtype if other is dtype else torch.promote_types(dtype, other)
    return dtype


def _rank(node: Node) -> int:
    return -1 if node.domain == "param" else len(node.shape)


def call(name: str, *values: Any) -> Node:
    """An element-wise function of `program.functions.FUNCTIONS`."""
    like = None
    for value in values:  # tensors are lined up with the value of the highest rank
        if isinstance(value, Node) and (like is None or _rank(value) > _rank(like)):
            like = value
    if like is None:
        raise TraceError(f"{name} with only its last argument traced")
    args = tuple([lift(value, like) for value in values])
    dtype = torch.bool if name in COMPARISONS else common_dtype(args[1:] if name == "where" else args)
    if dtype is not None and not dtype.is_floating_point and name not in COMPARISONS and name != "where":
        if name not in _KEEP_INTEGERS:
            dtype = None
        elif dtype is torch.bool and name in ("add", "sub"):
            raise TraceError(f"{name} of two masks")
        elif dtype.itemsize < 4 and dtype is not torch.bool and name in _WRAPPING:
            raise TraceError(f"{name} in {dtype}, which wraps around; convert it first")
    domain = join(args)
    if dtype is None and domain != "param":  # integers met a number, which settles the type
        given = [arg.data.dtype for arg in args if arg.op == "leaf" and arg.dtype is None]
        dtype = given[0] if given else torch.get_default_dtype()
    return Node(like.trace, name, args, None, broadcast(name, args), domain, dtype)


def as_floating(node: Node) -> Node:
    return node if node.floating else cast(node, torch.get_default_dtype())


def cast(node: Node, dtype: torch.dtype) -> Node:
    """Arithmetic stays in the accumulation type; this sets the type of the result."""
    if dtype is torch.bool:
        return call("ne", node, 0)
    if not dtype.is_floating_point and node.floating:
        raise TraceError(f"conversion to {dtype}")
    return node if dtype is node.dtype else Node(node.trace, "cast", (node,), None, node.shape, node.domain, dtype)


def item_dim(node: Node, dim: int, name: str, extra: int = 0) -> int:
    """The position within an item of a dimension of the whole tensor."""
    rank = len(node.shape) + 1 + extra
    if not -rank <= dim < rank:
        raise TraceError(f"{name}: {describe(node)} has no dimension {dim}")
    if dim % rank == 0:
        raise TraceError(f"{name} along dimension 0 mixes edges")
    return _settled(dim % rank - 1)


def same_dim(shape: Shape, dim: int, reshaped: Shape) -> int | None:
    """Where a dimension of more than one element stands after a reshape, if it stays whole."""
    for i, size in enumerate(reshaped):
        if size == shape[dim] and math.prod(reshaped[:i]) == math.prod(shape[:dim]):
            return i
    return None


def reshape(node: Node, shape: Sequence[int]) -> Node:
    shape = tuple([_settled(n) for n in shape])
    if math.prod(shape) != math.prod(node.shape):
        raise TraceError(f"reshaping the items of {describe(node)} to {list(shape)} mixes edges")
    if shape == node.shape:
        return node
    if node.op == "leaf" and node.domain != "param":
        return node.trace.leaf(node.data.reshape(node.data.shape[0], *shape), node.domain)
    if node.op == "cat" and (dim := same_dim(node.shape, node.attr, shape)) is not None:
        parts = tuple([reshape(part, (*shape[:dim], part.shape[node.attr], *shape[dim + 1 :])) for part in node.args])
        return Node(node.trace, "cat", parts, dim, shape, node.domain, node.dtype)
    return node.then("reshape", None, shape)


def expand(node: Node, shape: Sequence[int], domain: str | None = None) -> Node:
    wider = node.then("expand", None, tuple([_settled(n) for n in shape]), domain)
    if broadcast("expand", [node, wider]) != wider.shape:
        raise TraceError(f"expand: {describe(node)} cannot become {describe(wider)}")
    return node if (wider.shape, wider.domain) == (node.shape, node.domain) else wider


def fold(kind: str, node: Node, dims: Sequence[int], keepdim: bool) -> Node:
    """Reduce over dimensions of the item."""
    shape = tuple([1 if i in dims else n for i, n in enumerate(node.shape)])
    folded = node.then("fold", (kind, tuple(sorted(dims))), shape)
    if not folded.floating and kind in ("sum", "prod"):
        folded.dtype = torch.int64
    return folded if keepdim else reshape(folded, [n for i, n in enumerate(shape) if i not in dims])


def aggregate(reducer: str, node: Node) -> Node:
    """A value per target, from the values of its edges."""
    if not node.floating and reducer not in ("max", "min"):
        node = as_floating(node) if reducer == "mean" else node if node.dtype in _WIDE else cast(node, torch.int64)
    return node.then("aggregate", reducer, domain="row")


def dropout(node: Node, rate: float) -> Node:
    trace, node = node.trace, as_floating(node)
    seed = trace.leaf(torch.randint(1 << 62, (), device=trace.device), "param")
    return Node(trace, "dropout", (node, seed, trace.number(float(rate))), None, node.shape, "edge", node.dtype)


def lookup(table: torch.Tensor, index: Node) -> Node:
    """`table[index]`, for an integer operand."""
    trace = index.trace
    if index.op != "leaf" or index.dtype not in _WIDE or not isinstance(table, torch.Tensor):
        raise TraceError("indexing needs a tensor and an integer operand")
    if index.domain != "edge" or index.shape or not table.is_floating_point():
        return trace.leaf(table[index.data], index.domain)
    rows = trace.leaf(table, "table")
    return Node(trace, "lookup", (rows, trace.leaf(index.data.long(), "edge")), None, rows.shape, "edge", rows.dtype)
