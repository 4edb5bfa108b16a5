"""Cut a program into sweeps that can take a target's edges a few at a time, and the row-level work around them.

A sweep holds one level of dependent reductions. Its results over separate sets of edges merge by their kinds. Two
rewrites bring a softmax-weighted sum down from three levels to one:

    sum(a * t) = sum(a) * t, where t is the same for all of a target's edges
    sum(a * exp(s - max(s))) needs only the maximum so far, and is rescaled when that rises
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from functools import reduce as combine
from typing import NamedTuple

from fusedgnn.program.expr import SIDES, Domain, Expr, apply, degree, expand, operand, reduce, substitute, walk, where
from fusedgnn.program.form import Program


class Part(NamedTuple):
    """`program` takes the values of `inputs` and gives those of `outputs`, all expressions of the whole program."""

    program: Program
    inputs: tuple[Expr, ...]
    outputs: tuple[Expr, ...]


class Sweep(NamedTuple):
    part: Part
    peaks: dict[Expr, Expr]  # for each sum of exponentials, the maximum that it is relative to
    counts: bool  # whether the degree is wanted too, which needs no kernel


def obstacle(program: Program) -> str:
    """Why the program cannot be cut up; empty if it can."""
    for value in walk(_unmasked(program.outputs)):
        if value.op in ("total", "lookup", "integer") or (_is_reduction(value) and value.domain is Domain.SOURCE):
            return "it is random, looks up a table, or reduces over other edges than a target's own"
    return ""


@lru_cache(maxsize=1024)
def tiled(program: Program) -> tuple[tuple[Sweep, ...], tuple[Expr, ...]]:
    """The sweeps in order, and the outputs in terms of their results."""
    outputs = _unmasked(program.outputs)
    while found := next((value for value in walk(outputs) if _factored(value) is not value), None):
        outputs = substitute(outputs, {found: _factored(found)})

    @cache
    def level(value: Expr) -> int:
        """How many sweeps it takes."""
        if not _is_reduction(value):
            return max(map(level, value.args), default=0)
        if shifted := _shifted(value):
            peak, others = shifted
            return max([level(peak), *(1 + level(factor) for factor in others)])
        return 1 + max(map(level, value.args), default=0)

    reductions, sweeps = list(filter(_is_reduction, walk(outputs))), []
    for now in sorted(set(map(level, reductions))):
        results = [value for value in reductions if level(value) == now and value.op == "reduce"]

        def is_ready(value: Expr, now: int = now) -> bool:
            """What depends on one end alone is computed once per node, and not once per tile."""
            return value.domain in SIDES and level(value) < now

        peaks = {value: shifted[0] for value in results if (shifted := _shifted(value)) and shifted[0] in results}
        piece = part(program.name, results, is_ready)
        piece = piece._replace(program=replace(piece.program, in_chunks=program.in_chunks))
        sweeps.append(Sweep(piece, peaks, now == 1 and degree() in reductions))
    return tuple(sweeps), outputs


def part(name: str, outputs: Sequence[Expr], is_known: Callable[[Expr], bool]) -> Part:
    """What computes some expressions from the operands and the known values."""
    inputs = [value for value in walk(outputs, stop=is_known) if value.op == "operand" or is_known(value)]
    renamed = {value: operand(f"in{i}", value.domain, *value.axes) for i, value in enumerate(inputs)}
    return Part(Program(name, tuple(renamed.values()), substitute(outputs, renamed)), tuple(inputs), tuple(outputs))


def _unmasked(outputs: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """Without the masks for nodes that have no edges, where only edges read the masked value."""
    per_target = set(walk(outputs, stop=lambda value: value.domain is Domain.EDGE))
    for value in walk(outputs):
        is_mask = value.op == "where" and value.args[0].op == "degree"
        if is_mask and (value.args[0].domain is Domain.SOURCE or value not in per_target):
            return _unmasked(substitute(outputs, {value: expand(value.args[1], value.domain, value.axes)}))
    return outputs


def _is_reduction(value: Expr) -> bool:
    return value.op in ("reduce", "degree")


def _factors(value: Expr) -> list[Expr]:
    if value.op == "mul" and value.domain is Domain.EDGE:
        return [factor for arg in value.args for factor in _factors(arg)]
    return [value]


def _summed_factors(value: Expr) -> list[Expr]:
    return _factors(value.args[0]) if value.op == "reduce" and value.attr == "sum" else []


def _factored(value: Expr) -> Expr:
    """A sum, with its target's factors outside it. An empty one stays zero whatever they are."""
    factors = _summed_factors(value)
    outside = [factor for factor in factors if factor.domain is Domain.TARGET]
    inside = [factor for factor in factors if factor.domain is not Domain.TARGET]
    if not (outside and inside):
        return value
    return reduce("sum", combine(operator.mul, inside)) * where(degree(), combine(operator.mul, outside), 0)


def _shifted(value: Expr) -> tuple[Expr, list[Expr]] | None:
    """For a sum with a factor exp(s - max(s)), that maximum and the other factors."""
    factors = _summed_factors(value)
    for i, factor in enumerate(factors):
        if factor.op == "exp" and factor.args[0].op == "sub":
            term, shift = factor.args[0].args
            for peak in (reduce("max", term), reduce("max", apply("detach", term))):
                if shift in (peak, where(apply("eq", peak, -math.inf), 0, peak)):
                    return peak, factors[:i] + factors[i + 1 :]
    return None
