"""Expressions: immutable values over the edges and nodes of a graph.

A value has a *domain* (one item per edge, source or target, or one in all) and named *axes* within an item.
Both broadcast. Equal expressions are one object, so sharing is found by identity.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from fusedgnn.native.process import fork_safe_lock


class Domain(StrEnum):
    PARAM = "param"
    SOURCE = "source"
    TARGET = "target"
    EDGE = "edge"
    TABLE = "table"  # rows that an integer per edge picks from; only `lookup` reads them


class Axis(NamedTuple):
    """An axis within an item. In memory, axes of higher order vary faster.

    A value with a wide axis is never stored per edge; a narrow axis counts heads.
    """

    order: int
    wide: bool


Axes = tuple[Axis, ...]
SIDES = (Domain.TARGET, Domain.SOURCE)
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
TRANSCENDENTAL = frozenset({"exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "pow", "atan2"})
IDENTITIES = frozenset({"expand", "detach"})
ELEMENTWISE = frozenset(
    {"add", "sub", "mul", "div", "max", "min", "neg", "abs", "sqrt", "floor", "where"}
    | COMPARISONS
    | TRANSCENDENTAL
    | IDENTITIES
)
NEUTRAL = {"sum": 0.0, "prod": 1.0, "max": float("-inf"), "min": float("inf")}


class Expr:
    """One node. Build it with the functions of this module and with Python's operators."""

    __slots__ = ("__weakref__", "args", "attr", "axes", "domain", "op")
    op: str
    args: tuple[Expr, ...]
    attr: Any
    domain: Domain
    axes: Axes

    @property
    def wide(self) -> bool:
        return any(axis.wide for axis in self.axes)

    def __repr__(self) -> str:
        return f"<{self.op} {self.attr or ''} {self.domain}{[axis.order for axis in self.axes]}>"

    def __add__(self, other: Value) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Value) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Value) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Value) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Value) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: Value) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Value) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Value) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)


Value = Expr | float

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_interning = fork_safe_lock()


def node(op: str, args: tuple[Expr, ...], attr: Any, domain: Domain, axes: Iterable[Axis]) -> Expr:
    """The one expression with these fields."""
    axes = tuple(sorted(set(axes)))
    key = (op, args, attr, domain, axes)
    with _interning:
        found = _interned.get(key)
        if found is None:
            found = _interned[key] = Expr()
            found.op, found.args, found.attr, found.domain, found.axes = key
        return found


def operand(name: str, domain: Domain, *axes: Axis) -> Expr:
    """A floating-point tensor of shape [items, *axes]; a parameter has no items dimension."""
    return node("operand", (), name, domain, axes)


def integer(name: str, domain: Domain) -> Expr:
    """An int64 tensor: a seed (a parameter) or a table index per edge."""
    return node("integer", (), name, domain, ())


def const(value: Value) -> Expr:
    # Text keeps -0.0 apart from 0.0 and makes NaN equal to itself.
    return value if isinstance(value, Expr) else node("const", (), float(value).hex(), Domain.PARAM, ())


def const_value(constant: Expr) -> float:
    return float.fromhex(constant.attr)


def degree(side: Domain = Domain.TARGET) -> Expr:
    return node("degree", (), None, side, ())


def uniform(seed: Expr, salt: int, *axes: Axis) -> Expr:
    """A number in [0, 1) that depends on the seed, the salt, the edge's id and the position within the axes."""
    return node("uniform", (seed,), salt, Domain.EDGE, axes)


def join(domains: Iterable[Domain]) -> Domain:
    varying = set(domains) - {Domain.PARAM}
    return Domain.EDGE if len(varying) > 1 else next(iter(varying), Domain.PARAM)


def apply(op: str, *values: Value) -> Expr:
    """An element-wise operation. Comparisons give 0 or 1, and `where` tests for non-zero."""
    args = tuple(map(const, values))
    if op == "mul" and const(1) in args:
        return args[args[0] is const(1)]
    return node(op, args, None, join(arg.domain for arg in args), (axis for arg in args for axis in arg.axes))


def where(condition: Expr, if_true: Value, if_false: Value) -> Expr:
    return apply("where", condition, if_true, if_false)


def expand(value: Expr, domain: Domain, axes: Iterable[Axis] = ()) -> Expr:
    """Repeat a value over a larger domain or over more axes."""
    expanded = node("expand", (value,), None, join((domain, value.domain)), (*value.axes, *axes))
    return value if (expanded.domain, expanded.axes) == (value.domain, value.axes) else expanded


def fold(kind: str, value: Expr, axes: Iterable[Axis]) -> Expr:
    """The sum, prod, max or min over some axes of each item."""
    folded = set(axes)
    if not folded:
        return value
    value = expand(value, value.domain, folded)
    return node("fold", (value,), kind, value.domain, set(value.axes) - folded)


def reduce(kind: str, value: Expr, onto: Domain = Domain.TARGET) -> Expr:
    """The sum, prod, max or min over each node's edges; with no edges, the neutral element."""
    if kind == "sum" and value is const(1):
        return degree(onto)
    return node("reduce", (value,), kind, onto, value.axes)


def total(value: Expr, over: Domain) -> Expr:
    """The sum over all sources or all targets."""
    return node("total", (expand(value, over),), None, Domain.PARAM, value.axes)


def lookup(table: Expr, index: Expr) -> Expr:
    return node("lookup", (table, index), None, Domain.EDGE, table.axes)


def scatter(value: Expr, index: Expr, like: Expr) -> Expr:
    """Sum each edge's value into the row that it picks, of a table with the shape of the operand `like`."""
    return node("scatter", (expand(value, Domain.EDGE, like.axes), index, like), None, Domain.TABLE, like.axes)


def walk(roots: Iterable[Expr], stop: Callable[[Expr], bool] = lambda _: False) -> list[Expr]:
    """Every node once, arguments first. A node for which `stop` holds is listed without its arguments."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        current, finished = stack.pop()
        if finished:
            order.append(current)
        elif current not in seen:
            seen.add(current)
            stack.append((current, True))
            if not stop(current):
                stack.extend((arg, False) for arg in reversed(current.args))
    return order


def substitute(roots: Iterable[Expr], replacements: Mapping[Expr, Expr]) -> tuple[Expr, ...]:
    """Rebuild expressions with some nodes replaced by others of the same domain and axes."""
    roots = tuple(roots)
    rebuilt = dict(replacements)
    for old in walk(roots, stop=replacements.__contains__):
        if old not in rebuilt:
            rebuilt[old] = node(old.op, tuple(rebuilt[arg] for arg in old.args), old.attr, old.domain, old.axes)
    return tuple(rebuilt[root] for root in roots)
