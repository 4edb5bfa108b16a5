"""Find the matrix products in a program: each edge's values times a shared weight, and that weight's gradient.

Programs spell both as sums of element-wise products, so derivatives of any order need no rule for them. A generator
asks for them as operations of their own, which it can run on tiles of edges:

    product(a, weight)    [*batch, *depth] x [*depth, *columns] per edge; the weight may be transposed
    outer(a, b)           the sum over all edges and the batch of [*batch, *rows] x [*batch, *columns]
"""

from dataclasses import replace
from functools import reduce
from operator import mul

from fusedgnn.program.expr import Axis, Domain, Expr, expand, node, walk
from fusedgnn.program.form import Program
from fusedgnn.program.rules import folded_axes


def as_product(value: Expr) -> Expr | None:
    if (value.op, value.attr, value.domain) != ("fold", "sum", Domain.EDGE) or value.args[0].op != "mul":
        return None
    a, weight = sorted(value.args[0].args, key=lambda factor: factor.domain is Domain.PARAM)
    depth = tuple(sorted(folded_axes(value)))
    columns, batch = tuple(axis for axis in weight.axes if axis not in depth), a.axes[: -len(depth)]
    is_matrix = (weight.op, weight.domain) == ("operand", Domain.PARAM) and weight.axes in (
        depth + columns,
        columns + depth,
    )
    if is_matrix and columns and a.axes == batch + depth and value.axes == batch + columns:
        return node("product", (a, weight), depth, Domain.EDGE, value.axes)
    return None


def as_outer(value: Expr) -> Expr | None:
    if value.op != "total" or (value.args[0].op, value.args[0].attr) != ("reduce", "sum") or len(value.axes) < 2:
        return None
    factors, summed, first, last = [value.args[0].args[0]], set[Axis](), value.axes[0], value.axes[-1]
    while whole := next((factor for factor in factors if {first, last} <= set(factor.axes)), None):
        if whole.op != "mul" and (whole.op, whole.attr) != ("fold", "sum"):
            return None
        summed |= folded_axes(whole) if whole.op == "fold" else set()
        factors.remove(whole)
        factors += whole.args
    halves = [[factor for factor in factors if (last in factor.axes) == is_right] for is_right in (False, True)]
    if not all(halves):
        return None
    a, b = (expand(reduce(mul, half), Domain.EDGE, summed) for half in halves)
    batch = tuple(sorted(summed))
    rows, columns = a.axes[len(batch) :], b.axes[len(batch) :]
    if rows and (a.axes, b.axes, value.axes) == (batch + rows, batch + columns, rows + columns):
        return node("outer", (a, b), rows, Domain.PARAM, value.axes)
    return None


def with_products(program: Program) -> Program:
    """The same pass, whose outputs keep their positions."""
    new: dict[Expr, Expr] = {}
    for old in program.nodes:
        rebuilt = node(old.op, tuple(new[arg] for arg in old.args), old.attr, old.domain, old.axes)
        new[old] = as_product(rebuilt) or as_outer(rebuilt) or rebuilt
    return replace(program, outputs=tuple(new[output] for output in program.outputs))


def repeated_terms(program: Program) -> set[Expr]:
    """The terms of sums over sources that need products which the pass over the targets computes too."""
    costly: set[Expr] = set()
    for value in program.nodes:
        if value.domain is Domain.EDGE and (as_product(value) or costly.intersection(value.args)):
            costly.add(value)
    terms = {v.args[0] for v in program.nodes if v.op == "reduce" and v.domain is Domain.SOURCE} & costly
    others = walk(program.outputs, stop=lambda value: value.domain is Domain.SOURCE)
    return terms if costly.intersection(others) else set()
