"""Turn a region of a tape, whose dimensions have positions, into a program, whose axes have names.

Names are handed down from the outputs: each dimension of a value is a run of axes. A view only regroups those
runs, so it costs nothing; when it cuts through an axis, dimensions of that size are factored and lowering starts again.
"""

import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from fusedgnn.program import expr
from fusedgnn.program import functions as fn
from fusedgnn.program.expr import Axes, Axis, Domain, Expr
from fusedgnn.program.form import Program
from fusedgnn.program.limits import MAX_STEPS
from fusedgnn.tape.form import ENDS, Node, TraceError, walk
from fusedgnn.tape.nodes import positions, value_of

_MOST_HEADS = 8  # a longer axis is a width
_CHEAP = frozenset(
    {"const", "number", "cast", "reshape", "permute", "expand", "detach", "where", "lt", "le", "eq", "ne"}
    | {"add", "sub", "mul", "neg", "abs", "max", "min", "square", "relu", "leaky_relu"}
)

Dims = tuple[tuple[Axis, ...], ...]


class Operand(NamedTuple):
    """How an operand is made from a node of the tape: reshape its items to `extents`, then permute them."""

    node: Node
    extents: tuple[int, ...]
    order: tuple[int, ...]
    is_index: bool


class Lowered(NamedTuple):
    program: Program
    operands: tuple[Operand, ...]
    orders: tuple[tuple[int, ...], ...]  # permutations of the items that give each output its traced layout
    extents: tuple[int, ...]


class _Factor(Exception):
    def __init__(self, size: int, outer: int) -> None:
        self.size, self.outer = size, outer


def lower(name: str, outputs: Sequence[Node], stored: Container[Node], stores_terms: bool) -> Lowered:
    """The program that computes `outputs` from the nodes in `stored`."""
    costly: set[Node] = set()
    for node in walk(outputs, stored.__contains__):
        if 0 in node.shape:
            raise TraceError("a feature dimension is empty")
        if node not in stored and (node.op not in _CHEAP or costly.intersection(node.args)):
            costly.add(node)
    factors: dict[int, int] = {}
    while True:
        try:
            return _Lowering(stored, costly, factors).program(name, outputs, stores_terms)
        except _Factor as cut:
            factors[cut.size] = cut.outer


def _check_steps(count: int) -> None:
    """A value is written out once for each way in which it is transposed, and those can multiply."""
    if count > MAX_STEPS:
        raise TraceError(f"the function takes too many steps when written out; the limit is {MAX_STEPS}")


def _flat(dims: Iterable[tuple[Axis, ...]]) -> tuple[Axis, ...]:
    return tuple(axis for dim in dims for axis in dim)


class _Lowering:
    def __init__(self, stored: Container[Node], costly: set[Node], factors: dict[int, int]) -> None:
        self.stored, self.costly, self.factors = stored, costly, factors
        self.extents: dict[Axis, int] = {}
        self.operands: dict[tuple[object, ...], tuple[Expr, Operand]] = {}
        self.values: dict[tuple[Node, Dims, Domain | None], Expr] = {}
        self.columns: dict[Node, Axes] = {}  # of each product, as first built
        # A kernel multiplies a few rows by one weight only if the rows vary slowest, as a vector's three components.
        self.batches = {
            size for each in costly if each.op == "product" for size in each.shape[:-1] if size <= _MOST_HEADS
        }

    def program(self, name: str, nodes: Sequence[Node], stores_terms: bool) -> Lowered:
        outputs, orders = [], []
        for node in nodes:
            dims: Dims = ()
            for size in node.shape:
                dims += (self._new_axes(size, _flat(dims), node, outer=False),)
            side = Domain(node.domain) if node.domain in ENDS else None
            value = self._value(node, dims, side)
            if side:  # for a dense product, which must not meet what unused nodes would compute
                value = expr.where(expr.degree(side), value, 0)
            outputs.append(
                expr.expand(value, Domain.TARGET if node.domain == "row" else Domain(node.domain), _flat(dims))
            )
            orders.append(tuple(map(outputs[-1].axes.index, _flat(dims))))
        values, operands = tuple(v for v, _ in self.operands.values()), tuple(o for _, o in self.operands.values())
        program = Program(name, values, tuple(outputs), stores_terms=stores_terms)
        _check_steps(len(program.nodes))
        return Lowered(program, operands, tuple(orders), tuple(self.extents[axis] for axis in program.axes))

    def _new_axes(self, size: int, taken: Axes, of: Node, outer: bool, after: Axes = ()) -> Axes:
        """Axes for a dimension. Those of other dimensions are used again where possible, so that loads are shared."""
        if size == 1:
            return ()
        if size in self.factors:
            first = self._new_axes(self.factors[size], taken, of, outer, after)
            return first + self._new_axes(size // self.factors[size], taken + first, of, outer, after and after + first)
        # A product that is asked for under other axes than before would be computed again.
        nearest = [each for each in self._products(of) if each.shape[-1] == size]
        wanted = [axis for each in nearest for axis in self.columns.get(each, ())]
        depths = {
            axis for each in nearest for inner in self._products(each.args[0]) for axis in self.columns.get(inner, ())
        }
        outer = outer or (size in self.batches and not (after or nearest))
        alike = (
            a
            for a in (*wanted, *(a for a in self.extents if a not in depths))
            if self.extents[a] == size and a not in taken and (a.order < 0) == outer
        )
        order = -1 - len(self.extents) if outer else len(self.extents)
        axis = next((a for a in alike if all(a > other for other in after)), Axis(order, wide=size > _MOST_HEADS))
        self.extents[axis] = size
        return (axis,)

    def _products(self, node: Node) -> list[Node]:
        """The last ones that it is made from."""
        last = walk([node], lambda each: each.op == "product" or each in self.stored) if node in self.costly else []
        return [each for each in last if each.op == "product" and each not in self.stored]

    def _value(self, node: Node, dims: Dims, side: Domain | None) -> Expr:
        """`side` is set within a value that is computed once per node of that side."""
        key = (node, dims, side)
        if key not in self.values:
            _check_steps(len(self.values))
            if side is None and node.domain in ENDS and node in self.costly:
                self.values[key] = expr.expand(self._value(node, dims, Domain(node.domain)), Domain.EDGE)
            else:
                self.values[key] = self._build(node, dims, side)
        return self.values[key]

    def _build(self, node: Node, dims: Dims, side: Domain | None) -> Expr:
        args, attr = node.args, node.attr

        def arg(index: int, arg_dims: Dims = dims) -> Expr:
            shape = args[index].shape
            aligned = zip(shape, arg_dims[len(arg_dims) - len(shape) :], strict=True)
            return self._value(args[index], tuple(() if n == 1 else d for n, d in aligned), side)

        if node in self.stored:
            value = self._operand(node, dims)
            # A node without edges may compute NaN. The mask keeps that out of the gradients, as gathering would.
            if side:
                return expr.where(expr.degree(side), value, 0)
            return expr.expand(value, Domain.EDGE) if node.domain in ENDS else value
        match node.op:
            case "const":
                return expr.const(value_of(node))
            case "number":
                return self._operand(node, dims)
            case "cast" | "expand":
                return arg(0)
            case "gather":
                return expr.expand(arg(0), Domain.EDGE)
            case "reshape":
                return arg(0, self._regroup(_flat(dims), args[0].shape))
            case "permute":
                return arg(0, tuple(dims[attr.index(i)] for i in range(len(dims))))
            case "fold":
                (kind, folded), shape, inner = attr, args[0].shape, list(dims)
                for i in folded:
                    outer = any(n > 1 and j not in folded for j, n in enumerate(shape) if j > i)
                    inner[i] = self._new_axes(shape[i], _flat(inner), args[0], outer)
                value, axes = arg(0, tuple(inner)), _flat(inner[i] for i in folded)
                if kind not in expr.NEUTRAL:
                    return self._first_extreme(kind, value, axes)
                # An axis that only repeats the value is no operand's, so a derived program might not have it.
                copies = math.prod(self.extents[axis] for axis in axes if axis not in value.axes)
                value = expr.fold(kind, value, [axis for axis in axes if axis in value.axes])
                repeat = {"sum": "mul", "prod": "pow"}.get(kind)
                return fn.FUNCTIONS[repeat](value, expr.const(copies)) if repeat and copies > 1 else value
            case "product":
                self.columns.setdefault(node, dims[-1])
                depth = self._new_axes(args[0].shape[-1], _flat(dims), args[0], outer=False, after=_flat(dims[:-1]))
                product = expr.fold("sum", arg(0, (*dims[:-1], depth)) * arg(1, (dims[-1], depth)), depth)
                return product + arg(2, dims[-1:]) if len(args) > 2 else product
            case "aggregate":
                return fn.aggregate(attr, arg(0))
            case "total":
                terms = self._value(args[0], dims, None)
                return expr.total(expr.reduce("sum", terms), Domain.TARGET)
            case "softmax":
                return fn.softmax(arg(0))
            case "dropout":
                if list(_flat(dims)) != sorted(_flat(dims)):  # the mask depends on the order of the axes
                    raise TraceError("dropout of a value that is then transposed")
                value = expr.expand(arg(0), Domain.EDGE, _flat(dims))
                return fn.dropout(value, self._operand(args[1], (), is_index=True), arg(2), fn.salt_from(attr or 0))
            case "lookup":
                if args[1] not in self.stored:
                    raise TraceError("a look-up by an index that is computed from features")
                table = self._operand(args[0], dims, use=args[1])  # a kernel scatters its gradient by one index only
                return expr.lookup(table, self._operand(args[1], (), is_index=True))
            case "cat":  # of equal parts: each position chooses its own
                which, within = self._regroup(dims[attr], (len(args), args[0].shape[attr]))
                *parts, value = (arg(i, (*dims[:attr], within, *dims[attr + 1 :])) for i in range(len(args)))
                for i, part in enumerate(parts):
                    value = expr.where(expr.apply("eq", self._positions(which), i), part, value)
                return value
        return fn.FUNCTIONS[node.op](*map(arg, range(len(args))))

    def _positions(self, axes: Axes) -> Expr:
        return self._operand(positions(math.prod(self.extents[axis] for axis in axes)), (axes,))

    def _first_extreme(self, kind: str, value: Expr, axes: Axes) -> Expr:
        """It is one expression that is compared with its own extreme, so the two have the same bits."""
        position = self._positions(axes)
        first = fn.first_extreme(kind[-3:], value, position)
        chosen = expr.where(expr.apply("eq", position, first), value, 0)
        return first if kind.startswith("arg") else expr.fold("sum", chosen, axes)

    def _operand(self, node: Node, dims: Dims, is_index: bool = False, use: Node | None = None) -> Expr:
        axes = _flat(dims)
        if (key := (node, axes, is_index, use)) not in self.operands:
            name, home = f"operand {len(self.operands)}", Domain.TARGET if node.domain == "row" else Domain(node.domain)
            value = expr.integer(name, home) if is_index else expr.operand(name, home, *axes)
            operand = Operand(node, tuple(self.extents[a] for a in axes), tuple(map(axes.index, value.axes)), is_index)
            self.operands[key] = value, operand
        return self.operands[key][0]

    def _regroup(self, axes: tuple[Axis, ...], shape: tuple[int, ...]) -> Dims:
        remaining, dims = list(axes), []
        for size in shape:
            dim: list[Axis] = []
            while (missing := size // math.prod(self.extents[axis] for axis in dim)) > 1:
                extent = self.extents[remaining[0]]
                if missing % extent:
                    if extent % missing:
                        raise TraceError("views that cut one dimension in unrelated ways")
                    raise _Factor(extent, missing)
                dim.append(remaining.pop(0))
            dims.append(tuple(dim))
        return tuple(dims)
