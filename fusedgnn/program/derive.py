"""Derivatives of programs, as more programs. Deriving those again gives higher orders."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from fusedgnn.program import expr
from fusedgnn.program.expr import SIDES, Axis, Domain, Expr, expand, fold, operand, substitute, walk
from fusedgnn.program.form import Program
from fusedgnn.program.limits import check_differentiable
from fusedgnn.program.products import as_product
from fusedgnn.program.rules import ELEMENTWISE_RULES, folded_axes, split_scale, through_reduction, times

Mask = tuple[bool, ...]


def _like(value: Expr, role: str, index: int, program: Program) -> Expr:
    """A new operand with the shape of `value`. The operand count keeps its name apart at every order."""
    return operand(f"{role}{index}/{len(program.operands)}", value.domain, *value.axes)


def _differentiable_args(value: Expr) -> Iterator[tuple[int, Expr]]:
    if value.op in ELEMENTWISE_RULES:
        yield from ((i, arg) for i, arg in enumerate(value.args) if ELEMENTWISE_RULES[value.op][i])
    elif value.op in ("fold", "reduce", "total", "lookup", "scatter"):
        yield 0, value.args[0]


def _varying(program: Program, wanted: Mask) -> set[Expr]:
    """The nodes that change smoothly with the wanted operands."""
    varying = {value for value, flag in zip(program.operands, wanted, strict=True) if flag}
    for value in program.nodes:
        if any(arg in varying for _, arg in _differentiable_args(value)):
            varying.add(value)
    return varying


@lru_cache(maxsize=4096)
def varying_outputs(program: Program, wanted: Mask) -> Mask:
    varying = _varying(program, wanted)
    return tuple(output in varying for output in program.outputs)


@lru_cache(maxsize=4096)
def unreached(program: Program) -> frozenset[int]:
    """The positions of the operands that no output changes smoothly with."""
    reached = set(program.outputs)
    for value in reversed(program.nodes):
        if value in reached:
            reached.update(arg for _, arg in _differentiable_args(value))
    return frozenset(i for i, value in enumerate(program.operands) if value not in reached)


def _elementwise(value: Expr, index: int, change: Expr) -> Expr:
    rule = ELEMENTWISE_RULES[value.op][index]
    assert rule is not None
    return rule(change, value, *value.args)


def _sum_axes(value: Expr, axes: Iterable[Axis]) -> Expr:
    axes = set(axes)
    full, scale = split_scale(value)
    if not axes or axes & set(scale.axes):
        return fold("sum", value, axes)
    return times(fold("sum", full, axes), scale)


def _sum_items(value: Expr, have: Domain, want: Domain) -> Expr:
    """Undo a broadcast from the domain `want` to the domain `have`."""
    if have is want:
        return value
    if have is Domain.EDGE:
        have = want if want in SIDES else Domain.TARGET
        value = expr.reduce("sum", value, have)
    return value if have is want else expr.total(value, have)


def _pull_back(value: Expr, index: int, adjoint: Expr) -> Expr:
    """What `value`, whose adjoint is given, adds to the adjoint of one argument."""
    arg = value.args[index]
    match value.op:
        case "lookup":
            return expr.scatter(adjoint, value.args[1], like=arg)
        case "scatter":
            return expr.lookup(adjoint, value.args[1])
        case "total":
            return adjoint
        case "fold":
            return through_reduction(adjoint, value)
        case "reduce":
            return _sum_items(through_reduction(adjoint, value), Domain.EDGE, arg.domain)
    share = _sum_axes(_elementwise(value, index, adjoint), set(value.axes) - set(arg.axes))
    return _sum_items(share, value.domain, arg.domain)


def _adjoints(program: Program, wanted: Mask, given: Mask) -> tuple[list[Expr], list[Expr | None]]:
    """The cotangent operands, and the gradient of each wanted operand in terms of them."""
    check_differentiable(program)
    varying = _varying(program, wanted)
    cotangents = [_like(output, "grad", i, program) for i, output in enumerate(program.outputs)]
    adjoints: dict[Expr, Expr] = {}

    def add(value: Expr, share: Expr) -> None:
        adjoints[value] = adjoints[value] + share if value in adjoints else share

    for output, cotangent, flag in zip(program.outputs, cotangents, given, strict=True):
        if flag:
            add(output, cotangent)
    for value in reversed(program.nodes):
        if value in adjoints:
            for index, arg in _differentiable_args(value):
                if arg in varying:
                    add(arg, _pull_back(value, index, adjoints[value]))
    reached = [
        value if flag and value in adjoints else None for value, flag in zip(program.operands, wanted, strict=True)
    ]
    return cotangents, [expand(adjoints[value], value.domain, value.axes) if value else None for value in reached]


@lru_cache(maxsize=4096)
def saving(program: Program, wanted: Mask) -> Program:
    """The program, with the reductions and products that its gradient would otherwise recompute as private outputs."""
    cotangents, gradients = _adjoints(program, wanted, (True,) * len(program.outputs))
    late = set(cotangents)
    roots = [gradient for gradient in gradients if gradient]
    for value in walk(roots):
        if late.intersection(value.args):
            late.add(value)

    def is_saved(value: Expr) -> bool:
        is_costly = program.saves_products and as_product(value) and any(axis.wide for axis in folded_axes(value))
        is_winner = program.in_tiles and value.op == "eq" and value.args[1].op == "reduce"
        return value not in late and (value.op == "reduce" or bool(is_costly) or is_winner)

    saved = tuple(filter(is_saved, walk(roots, stop=is_saved)))
    return replace(program, outputs=program.outputs + saved, saved=len(saved))


@lru_cache(maxsize=4096)
def gradient(program: Program, wanted: Mask, given: Mask) -> tuple[Program, tuple[int, ...]]:
    """The backward program, and the position of the operand that each of its outputs is the gradient of.

    It takes the program's operands, then its saved outputs, then a cotangent for each output (read where `given`).
    Public outputs are never read: the caller may have changed them in place.
    """
    cotangents, gradients = _adjoints(program, wanted, given)
    private = program.outputs[len(program.outputs) - program.saved :]
    saved = {value: _like(value, "saved", i, program) for i, value in enumerate(private)}
    outputs = substitute((value for value in gradients if value), saved)
    operands = (*program.operands, *saved.values(), *cotangents)
    backward = replace(program, name=f"{program.name}.backward", operands=operands, outputs=outputs, saved=0)
    backward = replace(backward, saves_products=program.saves_products and program.in_one_walk)
    return backward, tuple(i for i, value in enumerate(gradients) if value)


def _push_forward(value: Expr, index: int, change: Expr) -> Expr:
    """What the tangent of one argument adds to the tangent of `value`."""
    match value.op:
        case "lookup":
            return expr.lookup(change, value.args[1])
        case "scatter":
            return expr.scatter(change, *value.args[1:])
        case "total":
            return expr.total(change, value.args[0].domain)
        case "fold":
            return fold("sum", through_reduction(change, value), folded_axes(value))
        case "reduce":
            return expr.reduce("sum", through_reduction(change, value), value.domain)
    return _elementwise(value, index, change)


@lru_cache(maxsize=4096)
def tangent(program: Program, given: Mask) -> Program:
    """The forward-mode program. It takes the operands, then a tangent for each; it gives those of varying outputs."""
    check_differentiable(program)
    inputs = [_like(value, "tangent", i, program) for i, value in enumerate(program.operands)]
    tangents = {value: change for value, change, flag in zip(program.operands, inputs, given, strict=True) if flag}
    for value in program.nodes:
        shares = [_push_forward(value, i, tangents[arg]) for i, arg in _differentiable_args(value) if arg in tangents]
        if shares:
            tangents[value] = sum(shares[1:], shares[0])
    outputs = tuple(expand(tangents[out], out.domain, out.axes) for out in program.outputs if out in tangents)
    return replace(
        program, name=f"{program.name}.tangent", operands=(*program.operands, *inputs), outputs=outputs, saved=0
    )
