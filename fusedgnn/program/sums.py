"""Programs whose outputs are each one sum over the edges, so that a single walk can compute them all.

All derivatives of such a program are of the same kind. `derive` spells them with sums of sums and with factors outside
a sum, which are moved inside here:

    write(term)    an output per edge
    sum(term)      an output per source or target, or one in all
    outer(a, b)    a part of a weight's gradient; see `products.py`
"""

from itertools import combinations, product

from fusedgnn.program import expr
from fusedgnn.program.expr import ELEMENTWISE, Domain, Expr, node, walk
from fusedgnn.program.form import Program
from fusedgnn.program.products import as_outer, as_product
from fusedgnn.program.rules import folded_axes

RESULTS = ("write", "sum", "outer")


class _NotASum(Exception):
    pass


def as_sums(program: Program) -> list[Expr] | None:
    """Nodes of `RESULTS`, each with its output's position as `attr`. None if the program is of another kind."""
    plain: dict[Expr, Expr] = {}
    terms: dict[Expr, Expr] = {}
    try:
        for value in program.nodes:
            if value.op in ("reduce", "total") or any(arg in terms for arg in value.args):
                terms[value] = _term(value, terms)
            elif value.op not in (*ELEMENTWISE, "operand", "const") and (value.op, value.attr) != ("fold", "sum"):
                raise _NotASum
        if any((output.domain is Domain.EDGE) == (output in terms) for output in program.outputs):
            raise _NotASum
    except _NotASum:
        return None
    wanted = [terms.get(output, output) for output in program.outputs]
    for old in walk(wanted):
        rebuilt = node(old.op, tuple(plain[arg] for arg in old.args), old.attr, old.domain, old.axes)
        plain[old] = as_product(rebuilt) or rebuilt
    return [each for i, output in enumerate(program.outputs) for each in _joined(_results(i, output, plain[wanted[i]]))]


def _joined(results: list[Expr]) -> list[Expr]:
    """Outer products with a common factor are one."""
    for (first, second), side in product(combinations(results, 2), (0, 1)):
        if first.op == second.op == "outer" and first.args[side] is second.args[side]:
            args = tuple(
                a if i == side else a + b for i, (a, b) in enumerate(zip(first.args, second.args, strict=True))
            )
            rest = list(results)
            rest.remove(first)
            rest.remove(second)
            return _joined([*rest, node("outer", args, first.attr, first.domain, first.axes)])
    return results


def _term(value: Expr, terms: dict[Expr, Expr]) -> Expr:
    """What each edge adds to a value that is linear in sums."""
    summed = tuple(arg in terms for arg in value.args)
    args = [terms.get(arg, arg) for arg in value.args]
    if (value.op, value.attr, summed) == ("reduce", "sum", (False,)):
        return expr.expand(args[0], Domain.EDGE)
    if (value.op, summed) == ("total", (True,)):
        return args[0]
    if any(arg in terms and arg.domain is not value.domain for arg in value.args):
        raise _NotASum
    match value.op, summed:
        case "expand", _:
            return expr.expand(args[0], Domain.EDGE, value.axes)
        case "fold", _ if value.attr == "sum":
            return expr.fold("sum", args[0], folded_axes(value))
        case ("neg", _) | ("add" | "sub", (True, True)) | ("mul" | "div", (True, False)) | ("mul", (False, True)):
            return expr.apply(value.op, *args)
    raise _NotASum


def _results(position: int, output: Expr, term: Expr) -> list[Expr]:
    if output.domain is Domain.EDGE:
        return [node("write", (term,), position, output.domain, output.axes)]
    if output.domain is Domain.PARAM and len(output.axes) > 1:
        if term.op == "add" and all(arg.axes == term.axes for arg in term.args):
            return [each for arg in term.args for each in _results(position, output, arg)]
        if outer := as_outer(expr.total(expr.reduce("sum", term), Domain.TARGET)):
            return [node("outer", outer.args, position, output.domain, output.axes)]
    return [node("sum", (term,), position, output.domain, output.axes)]
