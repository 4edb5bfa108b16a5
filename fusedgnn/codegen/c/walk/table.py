"""A long polynomial as a table of multiply-adds, which one loop runs. It takes the compiler no time."""

from collections import Counter
from typing import NamedTuple

from fusedgnn.codegen.c.walk.order import Nest, Step
from fusedgnn.program.expr import Expr, const_value
from fusedgnn.program.sums import RESULTS

_ARITHMETIC = ("add", "sub", "mul", "neg")
_FEWEST_STEPS = 1200  # gcc takes about a second for as many, and longer for each further one
_ZERO, _ONE = 0, 1  # registers


class Table(NamedTuple):
    """Each entry sets a register to a number times two registers, plus a third. The inputs' follow `_ONE`."""

    inputs: list[Expr]
    entries: list[tuple[int, int, int, int, float]]
    outputs: dict[Expr, int]
    registers: int
    rest: list[Step]  # that take the outputs


def as_table(nest: Nest, steps: list[Step]) -> Table | None:
    if len(steps) < _FEWEST_STEPS or not nest.axes:
        return None
    if any(step.value.op not in (*_ARITHMETIC, *RESULTS, "fold") for step in steps):
        return None
    rest = [step for step in steps if step.value.op not in _ARITHMETIC]
    steps = [step for step in steps if step.value.op in _ARITHMETIC]
    made = {step.value for step in steps}
    kept = made & {*nest.stores, *(arg for step in rest for arg in step.args)}
    uses = Counter(arg for step in steps for arg in step.args)
    inputs = [arg for arg in uses if arg not in made and arg.op != "const"]
    places, free, entries = {value: i for i, value in enumerate(inputs, _ONE + 1)}, list[int](), []
    count = len(places) + _ONE + 1
    for step in steps:
        number, factors, addend = _multiply_add(step)
        if addend is not None and addend.op == "const":
            return None
        for factor in factors:
            number *= const_value(factor) if factor.op == "const" else 1
        first, second, *_ = *(places[factor] for factor in factors if factor.op != "const"), _ONE, _ONE
        third = _ZERO if addend is None else places[addend]
        for arg in step.args:
            uses[arg] -= 1
            if not uses[arg] and arg in places and arg not in kept:
                free.append(places[arg])
        places[step.value], count = (free.pop(), count) if free else (count, count + 1)
        entries.append((places[step.value], first, second, third, number))
    return Table(inputs, entries, {step.value: places[step.value] for step in steps if step.value in kept}, count, rest)


def _multiply_add(step: Step) -> tuple[float, list[Expr], Expr | None]:
    op, args = step.value.op, list(step.args)
    if op in ("mul", "neg"):
        return (1.0 if op == "mul" else -1.0), args, None
    if op == "sub":
        return -1.0, args[1:], args[0]
    return (1.0, args[1:], args[0]) if args[1].op == "const" and not step.fused else (1.0, args[:-1], args[-1])
