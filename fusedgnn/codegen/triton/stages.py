"""Split a pass into stages: kernels that sweep the edges at most once.

A hub's edges are shared among thread blocks, so a reduction is complete only when its kernel has ended. What reads it
per edge belongs to a later stage. Between stages go the reductions, and dot products, which are dear to repeat and
small to keep.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from fusedgnn.codegen.triton.tiling import fold_is_looped
from fusedgnn.program.expr import Axis, Domain, Expr, node, substitute, walk
from fusedgnn.program.form import Program
from fusedgnn.program.sweeps import levels

_LEAVES = ("operand", "integer", "degree")


@dataclass(frozen=True)
class Stage:
    """`program` reads and writes numbered slots: the pass's operands, then its outputs, then temporaries.

    Its rows are the nodes of `side`, or the rows of a table, whose edges are those that pick them. A per-edge
    temporary has the operation "kept", and lies in the order of the sweep rather than that of the edges' ids.
    """

    side: Domain
    program: Program
    reads: tuple[int | None, ...]  # None for a degree, which comes from the graph
    writes: tuple[int, ...]
    table: tuple[int, int] | None = None  # the slots of the index and of the table

    def per_edge(self, value: Expr) -> bool:
        return _per_edge(value, self.side)

    @cached_property
    def sweeps(self) -> bool:
        return any(map(self.per_edge, self.program.outputs)) or any(v.op == "reduce" for v in self.program.nodes)

    @cached_property
    def row_outputs(self) -> tuple[Expr, ...]:
        """Those that need a row's reductions complete."""
        return tuple(out for out in self.program.outputs if not self.per_edge(out) and not sums_edges(out))

    @cached_property
    def partials(self) -> tuple[Expr, ...]:
        """The reductions that each segment of a hub hands to a second kernel, which finishes the row."""
        return tuple(value for value in walk(self.row_outputs) if value.op == "reduce")

    @cached_property
    def needs_edge_ids(self) -> bool:
        values = (*self.program.operands, *self.program.outputs)
        by_id = any(value.domain is Domain.EDGE and value.op != "kept" for value in values)
        return by_id or any(value.op == "uniform" for value in self.program.nodes)


def sums_edges(output: Expr) -> bool:
    """Whether an output is a sum over all edges, to which it is the same how they are cut into rows."""
    return output.op == "total" and output.args[0].op == "reduce" and output.args[0].attr == "sum"


def is_dot(value: Expr) -> bool:
    return value.op == "fold" and value.args[0].wide and not value.wide and value.domain is not Domain.PARAM


def _per_edge(value: Expr, side: Domain) -> bool:
    return value.domain not in (side, Domain.PARAM)


def _homes(program: Program, side: Domain, extents: Mapping[Axis, int]) -> tuple[dict[Expr, int], dict[Expr, int]]:
    """The first stage that can compute each value, and the stage that does compute each of those that may be stored."""
    dots = set(filter(is_dot, program.nodes))
    # A kernel that takes a long row in panels would repeat its dot product for each.
    alone = {value for value in dots if fold_is_looped(value, extents)}

    def ends_a_stage(value: Expr) -> bool:
        return value.op == "reduce" or value in alone

    known = levels(program.nodes, ends_a_stage)
    earliest: dict[Expr, int] = {}
    for value in program.nodes:
        # Element-wise work on a finished row stays in the stage that finishes it.
        follows = value.op not in ("fold", "reduce") and not _per_edge(value, side)
        joined = max((earliest[arg] + (arg in alone) for arg in value.args), default=0)
        earliest[value] = joined if follows else known[value] - ends_a_stage(value)
    first_use = {output: earliest[output] for output in program.outputs}
    homes = {}
    for value in reversed(program.nodes):
        if ends_a_stage(value):
            first_use[value] = earliest[value]
        if value.op == "reduce" or value in dots:
            homes[value] = first_use[value]
        for arg in value.args:
            first_use[arg] = min(first_use[value], first_use.get(arg, first_use[value]))
    return earliest, homes


def stages_of(program: Program, side: Domain, extents: Mapping[Axis, int]) -> tuple[Stage, ...]:
    earliest, homes = _homes(program, side, extents)
    slots = {value: i for i, value in enumerate(program.operands)}
    work: defaultdict[int, list[tuple[Expr, int]]] = defaultdict(list)
    first_temporary = len(program.operands) + len(program.outputs)

    def stage(when: int, jobs: list[tuple[Expr, int]], table: tuple[int, int] | None = None) -> Stage:
        def is_input(value: Expr) -> bool:
            in_order = table is None or not _per_edge(value, side)  # a table's stage sweeps in another order
            return value.op in _LEAVES or (homes.get(value, when) < when and in_order)

        roots, writes = zip(*jobs, strict=True)
        renamed = {}
        for i, value in enumerate(filter(is_input, walk(roots, stop=is_input))):
            op = value.op if value.op in _LEAVES else "kept" if _per_edge(value, side) else "operand"
            renamed[value] = node(op, (), f"in{i}", value.domain, value.axes)
            if value.op != "degree" and value not in slots:
                slots[value] = first_temporary + len(slots) - len(program.operands)
                written = node("kept", (value,), None, value.domain, value.axes) if op == "kept" else value
                work[homes[value]].append((written, slots[value]))
        body = Program("stage", tuple(renamed.values()), substitute(roots, renamed))
        return Stage(Domain.TABLE if table else side, body, tuple(map(slots.get, renamed)), writes, table)

    stages, end = [], 1 + max(earliest.values())
    for slot, output in enumerate(program.outputs, len(program.operands)):
        if output.op == "scatter":
            term, index, table = output.args
            total = node("reduce", (term,), "sum", Domain.TABLE, output.axes)
            stages.append(stage(end, [(total, slot)], (slots[index], slots[table])))
        else:
            work[earliest[output]].append((output, slot))
    for when in reversed(range(end)):  # later stages tell earlier ones what to store
        if work[when]:
            stages.append(stage(when, work[when]))
    return tuple(reversed(stages))
