"""Cut a program into steps for the schedule of flat tiles: kernels, and the products that go to cuBLAS between them.

A kernel visits the edges, or the nodes of one side, in the order in which they lie. Its sums are atomic, so one sweep
reduces to both ends, and the graph needs no grouping. A sum is complete only when its kernel has ended.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Mapping
from typing import NamedTuple

from fusedgnn.codegen.triton.stages import is_dot, sums_edges
from fusedgnn.codegen.triton.tiling import MATRICES, WIDEST_MATRIX, matrix_axes, matrix_blocks
from fusedgnn.native import Unavailable
from fusedgnn.program.expr import SIDES, Axis, Domain, Expr, expand, node, substitute, walk
from fusedgnn.program.form import Program
from fusedgnn.program.limits import check_compilable
from fusedgnn.program.passes import worth_storing
from fusedgnn.program.products import with_products
from fusedgnn.program.sweeps import levels

SUMS = ("reduce", "total", "scatter", "outer")
_LEAVES = ("operand", "integer", "degree")
_ORDER = (Domain.PARAM, Domain.SOURCE, Domain.TARGET, Domain.EDGE, None)  # within a level

Turn = tuple[int, int]  # a level, and a place in `_ORDER`


class Step(NamedTuple):
    """A slot is a position among the whole program's operands and outputs, or else the value that it holds."""

    domain: Domain | None  # None for cuBLAS: its one output is a "matmul", whose operands are a "factor" or a weight
    program: Program
    reads: tuple[Hashable, ...]
    writes: tuple[Hashable, ...]


def _is_summed(value: Expr) -> bool:
    return value.op in SUMS or value.op == "matmul"


def _lowered(program: Program, extents: Mapping[Axis, int], outside: Container[str]) -> tuple[Expr, ...]:
    program, new = with_products(program), dict[Expr, Expr]()
    for old in program.nodes:
        args = tuple(new[arg] for arg in old.args)
        if (old.op, old.attr) == ("reduce", "prod") or any(a.domain is Domain.TABLE and a.args for a in args):
            raise Unavailable("a product over edges, or arithmetic on tables, has no atomic form")
        new[old] = value = node(old.op, args, old.attr, old.domain, old.axes)
        if sums_edges(value):
            new[old] = node("total", (expand(args[0].args[0], Domain.EDGE),), None, Domain.PARAM, old.axes)
        elif old.op in MATRICES:
            widths = [math.prod(matrix_blocks(axes, extents).values()) for axes in matrix_axes(value)]
            if old.op in outside or max(widths) > WIDEST_MATRIX:
                args = tuple(
                    a if a.domain is Domain.PARAM else node("factor", (a,), None, a.domain, a.axes) for a in args
                )
                new[old] = node("matmul", args, old.attr, old.domain, old.axes)
    return tuple(new[output] for output in program.outputs)


def steps_of(
    program: Program, extents: Mapping[Axis, int], outside: Container[str]
) -> tuple[list[Step], list[Hashable]]:
    """The steps, and the slot of each output. Of `MATRICES`, those that are `outside` go to cuBLAS."""
    check_compilable(program)
    outputs = _lowered(program, extents, outside)
    every = walk(outputs)
    level = levels(every, _is_summed)

    def turn(value: Expr) -> Turn:
        domain = value.args[0].domain if value.op == "total" else Domain.EDGE if value.op in SUMS else value.domain
        return level[value] - _is_summed(value), _ORDER.index(None if value.op == "matmul" else domain)

    homes = {value: turn(value) for value in every if _is_summed(value) or value.op == "factor"}
    work: defaultdict[Turn, dict[Hashable, Expr]] = defaultdict(dict)
    for value, when in homes.items():
        work[when][value] = value
    results: list[Hashable] = [out if out in homes else i for i, out in enumerate(outputs, len(program.operands))]
    for slot, output in zip(results, outputs, strict=True):
        if output not in homes:
            when = turn(output)
            if output.domain is not Domain.EDGE:  # it joins the last kernel of its kind
                when = max(other for other in map(turn, outputs) if other[1] == when[1])
            work[when][slot] = output

    def cone(when: Turn) -> tuple[list[Expr], list[Expr]]:
        """What a step reads, and what it computes."""

        def is_input(value: Expr) -> bool:
            is_far = _ORDER[when[1]] is Domain.EDGE and value.domain in SIDES
            is_costly = is_far and (value.op == "fold" or (value.wide and worth_storing(value)))
            return value.op in _LEAVES or homes.get(value, turn(value) if is_costly else when) < when

        found = walk(work[when].values(), stop=is_input)
        return [value for value in found if is_input(value)], [value for value in found if not is_input(value)]

    # Another kernel might round a message otherwise, so one that is compared with its extreme is stored.
    tests = [v for v in every if v.op == "eq" and v.args[1].op != "const" and program.compares_rounded_values]
    compared = {test.args[0] for test in tests}
    for when in sorted(when for when in work if _ORDER[when[1]] is Domain.EDGE):
        read, computed = cone(when)
        for value in read:
            if value.op not in _LEAVES:
                work[homes.setdefault(value, turn(value))][value] = value
        homes |= {v: when for v in computed if v.domain is Domain.EDGE and (is_dot(v) or v in compared)}

    slots, steps = {value: i for i, value in enumerate(program.operands)}, []
    for when in sorted(work):
        read = cone(when)[0]
        renamed = {
            value: node(value.op if value.op in _LEAVES else "operand", (), f"in{i}", value.domain, value.axes)
            for i, value in enumerate(read)
        }
        roots = dict(zip(work[when], substitute(work[when].values(), renamed), strict=True))
        if domain := _ORDER[when[1]]:
            body = Program("step", tuple(renamed.values()), tuple(roots.values()))
            steps.append(Step(domain, body, tuple(slots.get(value, value) for value in read), tuple(roots)))
            continue
        for slot, value in work[when].items():
            body = Program("step", roots[slot].args, (roots[slot],))
            steps.append(Step(None, body, tuple(slots.get(arg, arg) for arg in value.args), (slot,)))
    return steps, results
