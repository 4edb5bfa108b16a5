"""Turn a tape into a program by unrolling its small axes, so that only the channels remain.

A component is the elements of an item that lie side by side in the lanes, given by their flat positions. Those of the
outputs are handed down: a view or a `cat` only maps positions, and a sum over a small axis asks for each term. That is
right for any choice of lanes. A bad choice shows as an operand that would have to be repeated, and is refused.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from fusedgnn.program import expr
from fusedgnn.program.expr import Axes, Axis, Domain, Expr
from fusedgnn.program.form import Program
from fusedgnn.program.functions import FUNCTIONS
from fusedgnn.program.limits import MAX_COMPONENTS, MAX_UNROLLED, MAX_UNROLLED_VALUES
from fusedgnn.tape.costs import MOST_MAPPED_INPUTS
from fusedgnn.tape.form import VIEWS, Node, Shape, TraceError, walk
from fusedgnn.tape.nodes import value_of
from fusedgnn.tape.polynomials import Polynomials, Terms

_LEAVES = ("input", "number", "sparse")
_MOVING = (*VIEWS, "expand", "cast")
_KNOWN = frozenset({*FUNCTIONS, *_LEAVES, *_MOVING, "const", "cat", "fold", "linear", "aggregate"})
_FEWEST_LANES = 4


class Sparse(NamedTuple):
    """The attribute of a `sparse` node: a constant's non-zero elements, as arrays of int64 and float64."""

    positions: bytes
    values: bytes


class Parts(NamedTuple):
    """Components of one shape, as flat positions in the node's item."""

    node: Node
    shape: Shape
    positions: np.ndarray


class Unrolled(NamedTuple):
    """The program's operands and outputs are those components, in order."""

    program: Program
    extents: tuple[int, ...]
    operands: tuple[Parts, ...]
    outputs: tuple[Parts, ...]


@lru_cache(maxsize=256)
def unroll(name: str, outputs: tuple[Node, ...]) -> Unrolled | str:
    """Or why that cannot be done."""
    every, dtype = walk(outputs), outputs[0].dtype
    for each in every:
        is_sum = each.op not in ("fold", "aggregate") or each.attr == "sum" or each.attr[0] == "sum"
        compares = each.op in expr.COMPARISONS and not any(arg.integral and arg.op != "const" for arg in each.args)
        is_typed = each.dtype is dtype or compares or each.op in (*_LEAVES, *VIEWS, "const")
        if not (each.op in _KNOWN and is_sum and is_typed and 0 < math.prod(each.shape) <= MAX_UNROLLED_VALUES):
            return f"{each.op} of {each} in {each.dtype} cannot be unrolled"
    reason = "small axes are unrolled in float32 or float64, beside at least four channels"
    for lanes in _choices_of_lanes(outputs, every) if dtype in (torch.float32, torch.float64) else ():
        try:
            return _Unrolling(lanes, torch.finfo(dtype).eps).program(name, outputs)
        except TraceError as error:
            reason = str(error)
    return reason


def _choices_of_lanes(outputs: Sequence[Node], every: list[Node]) -> Iterator[Shape]:
    """Channels, or heads and their channels."""
    joined = walk(outputs, lambda each: each.op not in (*_MOVING, "cat", "aggregate"))
    common = math.gcd(*(math.prod(each.shape) for each in joined if each.op != "const"))
    sizes = {math.gcd(common, size) for each in every for size in (*each.shape, math.prod(each.shape[-2:]))}
    depths = {math.prod(each.args[0].shape) // math.prod(each.shape) for each in every if each.op == "fold"}
    for size in sorted((size for size in sizes if size >= _FEWEST_LANES), reverse=True)[:4]:
        yield (size,)
        yield from (
            (size // depth, depth) for depth in sorted(depths) if _FEWEST_LANES <= depth < size and not size % depth
        )


class _Unrolling:
    def __init__(self, lanes: Shape, epsilon: float) -> None:
        self.lanes, self.count, self.algebra = lanes, math.prod(lanes), Polynomials(epsilon)
        self.axes = tuple(Axis(i, wide=i + 1 == len(lanes)) for i in range(len(lanes)))
        self.extents = dict(zip(self.axes, lanes, strict=True))
        self.depths: dict[tuple[Axes, int], Axes] = {}
        self.operands: dict[tuple[Node, Shape], dict[tuple[Axes, bytes], Expr]] = {}
        self.values: dict[tuple[Any, ...], Expr | Terms] = {}
        self.sources, self.labels = cache(_sources), cache(self._labels)

    def program(self, name: str, nodes: Sequence[Node]) -> Unrolled:
        outputs, parts = [], []
        for node in nodes:
            labels = self._labelled(node)
            if np.ptp(np.bincount(labels, minlength=self.count)) or len(labels) > MAX_COMPONENTS * self.count:
                raise TraceError(f"{node} is not made of at most {MAX_COMPONENTS} rows of the same channels")
            components = np.argsort(labels, kind="stable").reshape(self.count, -1).T
            parts.append(Parts(node, self.lanes, components.ravel()))
            for at in components.reshape(-1, *self.lanes):
                value = self.algebra.nested(self._value(node, at, self.axes))
                outputs.append(expr.expand(value, Domain.TARGET if node.domain == "row" else Domain.EDGE, self.axes))
        read, operands, inputs = set(expr.walk(outputs)), list[Expr](), []
        for (node, shape), group in self.operands.items():
            if used := [(at, value) for (_, at), value in sorted(group.items(), key=_first_position) if value in read]:
                operands += [value for _, value in used]
                inputs.append(Parts(node, shape, np.frombuffer(b"".join(at for at, _ in used), np.int64)))
        if len(read) > MAX_UNROLLED:
            raise TraceError(f"the unrolled function has {len(read)} steps; the limit is {MAX_UNROLLED}")
        program = Program(name, tuple(operands), tuple(outputs), in_one_walk=True)
        return Unrolled(program, tuple(self.extents[axis] for axis in program.axes), tuple(inputs), tuple(parts))

    def _labelled(self, node: Node) -> np.ndarray:
        labels = self.labels(node)
        return np.arange(math.prod(node.shape)) % self.count if labels is None else labels

    def _labels(self, node: Node) -> np.ndarray | None:
        """The lane of each element, if an operation on the way has shown which dimension the channels are."""
        if node.op == "cat":
            return np.concatenate([self._labelled(arg).reshape(arg.shape) for arg in node.args], node.attr).ravel()
        for arg in node.args if node.op not in ("linear", "fold") else ():
            if (node.op in VIEWS or arg.shape == node.shape) and (labels := self.labels(arg)) is not None:
                return labels[self.sources(node, arg)]
        dims = [(size, dim) for dim, size in enumerate(node.shape) if size % self.count == 0]
        if not dims or node.op in (*_LEAVES, *VIEWS) or max(dims)[0] == math.prod(node.shape):
            return None
        return np.arange(math.prod(node.shape)) // math.prod(node.shape[max(dims)[1] + 1 :]) % self.count

    def _value(self, node: Node, at: np.ndarray, axes: Axes) -> Expr | Terms:
        """`at` has a dimension for each of the axes."""
        node, at = self._origin(node, at)
        at = _without_repeats(at)
        if (key := (node, axes, at.shape, at.tobytes())) not in self.values:
            if len(self.values) > 16 * MAX_UNROLLED:
                raise TraceError("the function takes too many steps when unrolled")
            self.values[key] = self._build(node, at, axes)
        return self.values[key]

    def _origin(self, node: Node, at: np.ndarray) -> tuple[Node, np.ndarray]:
        while node.op in _MOVING:
            node, at = node.args[0], at if node.op == "reshape" else self.sources(node, node.args[0])[at]
        return node, at

    def _build(self, node: Node, at: np.ndarray, axes: Axes) -> Expr | Terms:
        algebra = self.algebra
        match node.op:
            case "const":
                return expr.const(value_of(node))
            case "input" | "number":
                return self._operand(node, at, axes)
            case "sparse":
                return algebra.sum([{(): self.sources(node, None)[_only(at)].item()}])
            case "cat":
                which, within = self.sources(node, None)[:, at]
                return self._value(node.args[_only(_without_repeats(which))], within, axes)
            case "fold":
                return self._sum(node, at, axes)
            case "linear":
                return self._linear(node, at, axes)
        args = [self._value(arg, self.sources(node, arg)[at], axes) for arg in node.args]
        if node.op in ("add", "mul"):
            return algebra.sum(args) if node.op == "add" else algebra.product(*args)
        if node.op == "aggregate":
            return expr.reduce("sum", expr.expand(algebra.nested(args[0]), Domain.EDGE))
        return FUNCTIONS[node.op](*map(algebra.nested, args))

    def _operand(self, node: Node, at: np.ndarray, axes: Axes) -> Expr:
        if node.domain in ("row", "table") or (node.domain != "param" and len(np.unique(at)) < at.size):
            raise TraceError(f"the channels of {node} do not line up with those of the result")
        own = tuple(axis for axis, size in zip(axes, at.shape, strict=True) if size > 1)
        group = self.operands.setdefault((node, tuple(self.extents[axis] for axis in own)), {})
        name = f"operand {sum(map(len, self.operands.values()))}"
        value = group.setdefault((own, at.astype(np.int64).tobytes()), expr.operand(name, Domain(node.domain), *own))
        return value if node.domain == "param" else expr.expand(value, Domain.EDGE)

    def _sum(self, node: Node, at: np.ndarray, axes: Axes) -> Expr | Terms:
        """Across the lanes if they are free, and else term by term."""
        terms = self.sources(node, None)[at]
        for first in range(len(axes)):
            shape = tuple(self.extents[axis] for axis in axes[first:])
            if math.prod(at.shape[first:]) == 1 and terms.shape[-1] % math.prod(shape) == 0:
                blocks = np.moveaxis(terms.reshape(*at.shape[:first], -1, *shape), first, 0)
                total = self.algebra.sum(self._value(node.args[0], block, axes) for block in blocks)
                return expr.fold("sum", self.algebra.nested(total), axes[first:])
        return self.algebra.sum(self._value(node.args[0], term, axes) for term in np.moveaxis(terms, -1, 0))

    def _depth(self, axes: Axes, size: int) -> Axes:
        """The lanes of a product's input, which has heads if it is as wide as the channels."""
        if (axes, size) not in self.depths:
            shape, first = self.lanes if size == self.count else (size,), -2 * (1 + len(self.depths))
            inner = tuple(Axis(first + i, size > MOST_MAPPED_INPUTS and i + 1 == len(shape)) for i in range(len(shape)))
            self.extents.update(zip(inner, shape, strict=True))
            self.depths[axes, size] = inner
        return self.depths[axes, size]

    def _linear(self, node: Node, at: np.ndarray, axes: Axes) -> Expr | Terms:
        (x, weight, *bias), algebra, (width, depth) = node.args, self.algebra, node.args[1].shape
        rows, columns = map(_without_repeats, np.divmod(at, width))
        terms, steps = [self._value(each, columns, axes) for each in bias], np.arange(depth)
        origin, row = self._origin(weight, columns.flat[0] * depth + steps)
        if origin.op != "sparse" and rows.size == 1 and columns.size > 1:
            if node.domain != "edge":
                raise TraceError("a product of one end's features is better done once for each node")
            inner = self._depth(axes, depth)
            steps = steps.reshape([self.extents[axis] for axis in inner])
            vector = expr.expand(algebra.nested(self._value(x, rows.flat[0] * depth + steps, inner)), Domain.EDGE)
            matrix = self._value(weight, np.add.outer(steps, columns * depth), (*inner, *axes))
            return algebra.sum([expr.fold("sum", vector * algebra.nested(matrix), inner), *terms])
        _only(columns)
        for step in np.flatnonzero(self.sources(origin, None)[row]) if origin.op == "sparse" else steps:
            factor = self._value(weight, columns * depth + step, axes)
            terms.append(algebra.product(factor, self._value(x, rows * depth + step, axes)))
        return algebra.sum(terms)


def _sources(node: Node, arg: Node | None) -> np.ndarray:
    """For each element, where in the argument it comes from. Without an argument, what the operation needs."""
    if node.op == "sparse":
        values = np.zeros(math.prod(node.shape))
        values[np.frombuffer(node.attr.positions, np.int64)] = np.frombuffer(node.attr.values)
        return values
    grids = [np.arange(math.prod(each.shape)).reshape(each.shape) for each in ([arg] if arg else node.args)]
    match node.op:
        case "cat":
            pairs = [np.stack([np.full_like(grid, i), grid]) for i, grid in enumerate(grids)]
            return np.concatenate(pairs, node.attr + 1).reshape(2, -1)
        case "fold":
            dims = node.attr[1]
            return np.moveaxis(grids[0], dims, range(-len(dims), 0)).reshape(math.prod(node.shape), -1)
        case "permute":
            return grids[0].transpose(node.attr).ravel()
        case "slice":
            return grids[0].take(node.attr[1], node.attr[0]).ravel()
    return (grids[0] if node.op == "reshape" else np.broadcast_to(grids[0], node.shape)).ravel()


def _without_repeats(at: np.ndarray) -> np.ndarray:
    for dim in range(at.ndim):
        if at.shape[dim] > 1 and at.item(0) == (first := at.take([0], dim)).item(0) and (at == first).all():
            at = first
    return at


def _only(at: np.ndarray) -> int:
    if at.size > 1:
        raise TraceError("the channels differ in what is computed for them")
    return at.item()


def _first_position(entry: tuple[tuple[Axes, bytes], Expr]) -> int:
    return np.frombuffer(entry[0][1], np.int64)[0]
