"""The tape: what code did to per-edge tensors, as immutable nodes with torch's positional shapes.

A node holds no tensor and no count of nodes or edges, and equal nodes are one object. So a tape is named by its
outputs, and serves every call that does the same to tensors of the same widths.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fusedgnn.native.process import fork_safe_lock
from fusedgnn.program.functions import FUNCTIONS
from fusedgnn.program.limits import MAX_DEPTH, MAX_ITEM_VALUES

Shape = tuple[int, ...]
ENDS = ("source", "target")
VIEWS = ("reshape", "permute", "slice")


class TraceError(ValueError):
    """A function does something that a fused kernel cannot."""


#: What a bug of ours raises. Torch then runs the calls.
BUGS = (LookupError, AttributeError, TypeError, AssertionError, ArithmeticError, NameError, RecursionError)


def refusal(error: Exception) -> TraceError:
    return error if isinstance(error, TraceError) else TraceError(f"internal error, please report it: {error!r}")


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Node:
    """A tensor of shape [items, *shape].

    `domain` is "edge", or "source" or "target" for a per-edge value that depends on that end alone. A "row" value
    has an item for each target rather than each edge, a "table" any number, and a "param" has no items dimension.
    A "looped" value has an item for each edge and then for each target.
    """

    op: str
    args: tuple[Node, ...] = field(repr=False)
    attr: Any
    shape: Shape
    domain: str
    dtype: torch.dtype
    depth: int

    @property
    def floating(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def integral(self) -> bool:
        return not self.floating and self.dtype is not torch.bool

    def but(self, **changes: Any) -> Node:
        new = replace(self, **changes)
        return node(new.op, new.args, new.attr, new.shape, new.domain, new.dtype)

    def then(self, op: str, attr: Any = None, **changes: Any) -> Node:
        """A node that has this one as its argument."""
        return self.but(op=op, args=(self,), attr=attr, **changes)

    def __str__(self) -> str:
        items = {"param": [], "row": ["nodes"]}.get(self.domain, ["edges"])
        return f"[{', '.join([*items, *map(str, self.shape)])}]"


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()
_interning = fork_safe_lock()


def node(op: str, args: tuple[Node, ...], attr: Any, shape: Shape, domain: str, dtype: torch.dtype) -> Node:
    """The one node with these fields."""
    key, depth = (op, args, attr, shape, domain, dtype), 1 + max((arg.depth for arg in args), default=0)
    if depth > MAX_DEPTH:
        raise TraceError(f"the function nests too many operations; the limit is {MAX_DEPTH}")
    if domain != "param" and (values := math.prod(shape)) > MAX_ITEM_VALUES:
        raise TraceError(f"a value has {values} elements for each edge; the limit is {MAX_ITEM_VALUES}")
    with _interning:
        return _interned.setdefault(key, Node(*key, depth))


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Every node once, arguments first. One for which `stop` holds is listed without its arguments."""
    found: dict[Node, None] = {}

    def visit(each: Node) -> None:
        if each not in found:
            for arg in () if stop(each) else each.args:
                visit(arg)
            found[each] = None

    for root in roots:
        visit(root)
    return list(found)


def text(outputs: Sequence[Node]) -> str:
    place = {each: f"%{i}" for i, each in enumerate(walk(outputs))}

    def line(each: Node) -> str:
        args = [*map(place.__getitem__, each.args), *([] if each.attr is None else [repr(each.attr)])]
        return f"{place[each]} = {each.op}({', '.join(args)})  {each.domain} {each} {each.dtype}"

    return "\n".join([*map(line, place), f"return {', '.join(map(place.__getitem__, outputs))}\n"])


def verify(outputs: Sequence[Node]) -> None:
    """Check that each node's shape and domain follow from its arguments'."""
    for each in walk(outputs):
        if each.args and not (_has_right_shape(each) and _has_right_domain(each)):
            raise AssertionError(f"the last node of this tape is malformed:\n{text([each])}")


def _has_right_shape(each: Node) -> bool:
    first, shapes = each.args[0].shape, [arg.shape for arg in each.args]
    match each.op, each.attr:
        case "reshape", _:
            return math.prod(first) == math.prod(each.shape)
        case "permute", order:
            return each.shape == tuple(first[i] for i in order)
        case "slice", (dim, picked):
            fits = 0 <= min(picked) <= max(picked) < first[dim]
            return fits and each.shape == (*first[:dim], len(picked), *first[dim + 1 :])
        case "cat", dim:
            return each.shape[dim] == sum(shape[dim] for shape in shapes)
        case "fold", (_, dims):
            return each.shape == tuple(1 if i in dims else size for i, size in enumerate(first))
        case "linear" | "product", _:
            return (each.shape[:-1], (each.shape[-1], first[-1])) == (first[:-1], shapes[1])
        case "expand", _:
            return torch.broadcast_shapes(first, each.shape) == each.shape
        case "rows", _:
            return each.shape == shapes[1] + first
    return each.shape == (torch.broadcast_shapes(*shapes) if each.op in FUNCTIONS else first)


def _has_right_domain(each: Node) -> bool:
    domains = {arg.domain for arg in each.args} - {"param", "table"}
    if each.op in ("aggregate", "spmm"):
        return each.domain == "row" and "row" not in domains
    if each.op == "total":
        return each.domain == "param" and "row" not in domains
    if each.op == "gather":
        return (each.domain, domains) == ("edge", {"row"})
    allowed = {"edge", *ENDS} if each.domain == "edge" else {each.domain}
    return each.op in ("apart", "looped", "half", "read") or domains <= allowed
