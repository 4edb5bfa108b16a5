"""Split a program into passes that need no atomics.

A pass visits the nodes of one side, each with its own edges: targets over the graph, sources over its
transpose. What it needs from the other side's reductions, an earlier pass stores per node.
"""

from dataclasses import dataclass
from functools import cache, lru_cache

from fusedgnn.program import dump
from fusedgnn.program.expr import IDENTITIES, SIDES, TRANSCENDENTAL, Domain, Expr, node, substitute, walk
from fusedgnn.program.form import Program
from fusedgnn.program.limits import check_compilable
from fusedgnn.program.products import repeated_terms

_ROTATION = (Domain.TARGET, Domain.SOURCE, Domain.PARAM)
_LEAVES = ("operand", "integer")


@dataclass(frozen=True)
class Pass:
    """`program` reads and writes numbered slots: the whole program's operands, then its outputs, then temporaries."""

    side: Domain
    program: Program
    reads: tuple[int, ...]
    writes: tuple[int, ...]

    def __str__(self) -> str:
        heading = f"# kernel_{self.program.digest}, for each {self.side}: reads {self.reads}, writes {self.writes}"
        return f"{heading}\n{dump.listing(self.program)}"


def worth_storing(value: Expr) -> bool:
    """Whether a value of the far side is better computed once per node than once per edge."""
    if value.op in ("reduce", "degree", "fold"):
        return True
    if value.op in _LEAVES or value.op in IDENTITIES:
        return False
    cone = [part for part in walk([value], stop=lambda part: part.op == "reduce") if part.wide]
    gathers = sum(part.op == "operand" and part.domain is value.domain for part in cone)
    return not value.wide or gathers > 1 or any(part.op in TRANSCENDENTAL or part.op == "reduce" for part in cone)


def _edge_side(program: Program) -> Domain:
    """Per-edge outputs ride with a pass that walks the edges anyway."""
    walked = {value.domain for value in program.nodes if value.op == "reduce"}
    return Domain.SOURCE if walked == {Domain.SOURCE} else Domain.TARGET


@lru_cache(maxsize=4096)
def split(program: Program) -> tuple[Pass, ...]:
    check_compilable(program)
    edge_side = _edge_side(program)
    repeated = repeated_terms(program) if program.stores_terms and edge_side is Domain.TARGET else set()

    def side_of(root: Expr) -> Domain:
        domain = root.args[0].domain if root.op == "total" else root.domain
        return domain if domain in _ROTATION else edge_side

    @cache
    def stored_inputs(root: Expr) -> tuple[Expr, ...]:
        def is_stored(value: Expr) -> bool:
            far = value.domain in SIDES and value.domain is not side_of(root)
            handed_over = value in repeated and side_of(root) is Domain.SOURCE
            return value is not root and (value.op == "total" or handed_over or (far and worth_storing(value)))

        return tuple(filter(is_stored, walk([root], stop=is_stored)))

    @cache
    def turn(root: Expr) -> int:
        earliest = 1 + max(map(turn, stored_inputs(root)), default=-1)
        return earliest + (_ROTATION.index(side_of(root)) - earliest) % len(_ROTATION)

    slots = {value: i for i, value in enumerate(program.operands)}
    jobs = [(output, len(slots) + i) for i, output in enumerate(program.outputs)]
    for root, _ in jobs:  # grows as temporaries are found
        for value in stored_inputs(root):
            if value not in slots:
                slots[value] = len(program.operands) + len(jobs)
                jobs.append((value, slots[value]))

    passes = []
    for when in sorted({turn(root) for root, _ in jobs}):
        roots, writes = zip(*(job for job in jobs if turn(job[0]) == when), strict=True)

        def is_input(value: Expr, when: int = when) -> bool:
            return value.op in _LEAVES or (value in slots and turn(value) < when)

        inputs = list(filter(is_input, walk(roots, stop=is_input)))
        # Positional names let equal passes of different programs share a kernel.
        renamed = {
            value: node(value.op if value.op in _LEAVES else "operand", (), f"in{i}", value.domain, value.axes)
            for i, value in enumerate(inputs)
        }
        body = Program("pass", tuple(renamed.values()), substitute(roots, renamed))
        passes.append(Pass(side_of(roots[0]), body, tuple(slots[value] for value in inputs), writes))
    dump.write(program.name, "program", lambda: dump.listing(program))
    dump.write(program.name, "passes", lambda: "\n".join(map(str, passes)))
    return tuple(passes)
