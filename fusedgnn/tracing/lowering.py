"""Turn a tape, whose dimensions have positions, into a program, whose axes have names.

Names are handed down from the outputs: each dimension of a value is a run of axes. A view only regroups those
runs, so it costs nothing; when it cuts through an axis, dimensions of that size are factored and lowering starts again.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from fusedgnn.program import expr
from fusedgnn.program import functions as fn
from fusedgnn.program.expr import Axis, Domain, Expr
from fusedgnn.program.form import Program
from fusedgnn.program.limits import MAX_ITEM_VALUES, MAX_STEPS
from fusedgnn.tracing.nodes import TraceError
from fusedgnn.tracing.tape import Tape

_MOST_HEADS = 8  # a longer axis is a width
_CHEAP = frozenset(
    {"leaf", "const", "number", "cast", "reshape", "permute", "expand", "detach", "where", "lt", "le", "eq", "ne"}
    | {"add", "sub", "mul", "neg", "abs", "max", "min", "square", "relu", "leaky_relu"}
)

Dims = tuple[tuple[Axis, ...], ...]


class Binding(NamedTuple):
    """How an operand is made from a node of the tape: reshape its items to `extents`, then permute them."""

    name: str
    position: int
    extents: tuple[int, ...]
    order: tuple[int, ...]


class Lowered(NamedTuple):
    program: Program
    bindings: tuple[Binding, ...]
    output_orders: tuple[tuple[int, ...], ...]  # permutations of the items that give each output its traced layout
    extents: tuple[int, ...]


class _Factor(Exception):
    def __init__(self, size: int, outer: int) -> None:
        self.size, self.outer = size, outer


@lru_cache(maxsize=1024)
def lower(name: str, tape: Tape, outputs: tuple[int, ...]) -> Lowered:
    if (values := max(math.prod(shape) for *_, shape, _ in tape)) > MAX_ITEM_VALUES:
        raise TraceError(f"a value has {values} elements for each edge; the limit is {MAX_ITEM_VALUES}")
    if any(0 in shape for *_, shape, _ in tape):
        raise TraceError("a feature dimension is empty")
    factors: dict[int, int] = {}
    while True:
        try:
            return _Lowering(tape, factors).program(name, outputs)
        except _Factor as cut:
            factors[cut.size] = cut.outer


def _check_steps(count: int) -> None:
    """A value is written out once for each way in which it is transposed, and those can multiply."""
    if count > MAX_STEPS:
        raise TraceError(f"the function takes too many steps when written out; the limit is {MAX_STEPS}")


def _flat(dims: Iterable[tuple[Axis, ...]]) -> tuple[Axis, ...]:
    return tuple(axis for dim in dims for axis in dim)


class _Lowering:
    def __init__(self, tape: Tape, factors: dict[int, int]) -> None:
        self.tape = tape
        self.factors = factors
        self.extents: dict[Axis, int] = {}
        self.operands: dict[tuple[object, ...], tuple[Expr, Binding]] = {}
        self.values: dict[tuple[int, Dims, Domain | None], Expr] = {}
        self.costly: list[bool] = []
        for op, args, *_ in tape:
            self.costly.append(op not in _CHEAP or any(self.costly[arg] for arg in args))

    def program(self, name: str, positions: tuple[int, ...]) -> Lowered:
        outputs, orders = [], []
        for position in positions:
            *_, shape, domain = self.tape[position]
            dims: Dims = ()
            for size in shape:
                dims += (self._new_axes(size, _flat(dims), outer=False),)
            side = Domain(domain) if domain in ("source", "target") else None
            value = self._value(position, dims, side)
            if side:  # for a dense product, which must not meet what unused nodes would compute
                value = expr.where(expr.degree(side), value, 0)
            outputs.append(expr.expand(value, side or (Domain.TARGET if domain == "row" else Domain.EDGE), _flat(dims)))
            orders.append(tuple(map(outputs[-1].axes.index, _flat(dims))))
        operands, bindings = tuple(o for o, _ in self.operands.values()), tuple(b for _, b in self.operands.values())
        program = Program(name, operands, tuple(outputs))
        _check_steps(len(program.nodes))
        return Lowered(program, bindings, tuple(orders), tuple(self.extents[axis] for axis in program.axes))

    def _new_axes(self, size: int, taken: tuple[Axis, ...], outer: bool) -> tuple[Axis, ...]:
        """Axes for a dimension. Those of other dimensions are used again where possible, so that loads are shared."""
        if size == 1:
            return ()
        if size in self.factors:
            first = self._new_axes(self.factors[size], taken, outer)
            return first + self._new_axes(size // self.factors[size], taken + first, outer)
        free = (a for a, extent in self.extents.items() if extent == size and a not in taken and (a.order < 0) == outer)
        order = -1 - len(self.extents) if outer else len(self.extents)
        axis = next(free, Axis(order, wide=size > _MOST_HEADS))
        self.extents[axis] = size
        return (axis,)

    def _value(self, position: int, dims: Dims, side: Domain | None) -> Expr:
        """`side` is set within a value that is computed once per node of that side."""
        key = (position, dims, side)
        if key not in self.values:
            _check_steps(len(self.values))
            domain = self.tape[position][4]
            hoisted = side is None and domain in ("source", "target") and self.costly[position]
            if hoisted:
                self.values[key] = expr.expand(self._value(position, dims, Domain(domain)), Domain.EDGE)
            else:
                self.values[key] = self._build(position, dims, side)
        return self.values[key]

    def _build(self, position: int, dims: Dims, side: Domain | None) -> Expr:
        op, args, attr, _, domain = self.tape[position]

        def arg(index: int, arg_dims: Dims = dims) -> Expr:
            shape = self.tape[args[index]][3]
            aligned = arg_dims[len(arg_dims) - len(shape) :]
            return self._value(
                args[index], tuple(() if n == 1 else d for n, d in zip(shape, aligned, strict=True)), side
            )

        match op:
            case "const":
                return expr.const(attr)
            case "leaf" | "number":
                value = self._operand(position, dims)
                # A node without edges may compute NaN. The mask keeps that out of the gradients, as gathering would.
                if side and op == "leaf":
                    return expr.where(expr.degree(side), value, 0)
                return expr.expand(value, Domain.EDGE) if domain in ("source", "target") else value
            case "cast" | "expand":
                return arg(0)
            case "gather":
                return expr.expand(arg(0), Domain.EDGE)
            case "reshape":
                return arg(0, self._regroup(_flat(dims), self.tape[args[0]][3]))
            case "permute":
                return arg(0, tuple(dims[attr.index(i)] for i in range(len(dims))))
            case "fold":
                kind, folded = attr
                shape, inner = self.tape[args[0]][3], list(dims)
                for i in folded:
                    outer = any(n > 1 and j not in folded for j, n in enumerate(shape) if j > i)
                    inner[i] = self._new_axes(shape[i], _flat(inner), outer)
                return expr.fold(kind, arg(0, tuple(inner)), _flat(inner[i] for i in folded))
            case "aggregate":
                return fn.aggregate(attr, arg(0))
            case "softmax":
                return fn.softmax(arg(0))
            case "dropout":
                if list(_flat(dims)) != sorted(_flat(dims)):  # the mask depends on the order of the axes
                    raise TraceError("dropout of a value that is then transposed")
                value = expr.expand(arg(0), Domain.EDGE, _flat(dims))
                return fn.dropout(value, self._operand(args[1], (), integer=True), arg(2))
            case "lookup":
                return expr.lookup(self._operand(args[0], dims), self._operand(args[1], (), integer=True))
            case "cat":
                raise TraceError("cat is fused only before a linear layer, a slice or the aggregation")
        return fn.FUNCTIONS[op](*map(arg, range(len(args))))

    def _operand(self, position: int, dims: Dims, integer: bool = False) -> Expr:
        axes = _flat(dims)
        if (position, axes, integer) not in self.operands:
            name, domain = f"operand {len(self.operands)}", self.tape[position][4]
            home = Domain.TARGET if domain == "row" else Domain(domain)
            value = expr.integer(name, home) if integer else expr.operand(name, home, *axes)
            binding = Binding(name, position, tuple(self.extents[a] for a in axes), tuple(map(axes.index, value.axes)))
            self.operands[position, axes, integer] = value, binding
        return self.operands[position, axes, integer][0]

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
