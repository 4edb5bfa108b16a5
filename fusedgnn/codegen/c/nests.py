"""Order a pass's work into loop nests, and decide which values are stored between them.

A kernel takes a tile of rows at a time and sweeps its edges once for each level of reductions that depend on
one another. A sweep goes in blocks that fit the cache. Over each block it runs a few nests: typically all dot
products, then the scalar function across SIMD lanes, then the accumulation. Everything that is not stored is
recomputed inside the nests that need it. None of this depends on the schedule, so neither do the results.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import Enum, StrEnum

from fusedgnn.program.expr import IDENTITIES, TRANSCENDENTAL, Axes, Domain, Expr, walk
from fusedgnn.program.form import Program
from fusedgnn.program.sweeps import levels

_LOADS = frozenset({"operand", "integer", "const", "degree", "lookup"})
_REPEATABLE_OPS = 2  # what may be recomputed for each vector of a wider value rather than stored


class Kind(Enum):
    MAP = "one vector per step of the last axis"
    CONTRACT = "the last axis is folded away"
    FLAT = "vectors run across the edges of the block"
    PRODUCT = "the block's edges are the rows of a matrix product"
    OUTER = "the block's edges are the depth of a matrix product"


class Area(StrEnum):
    """Scratch memory, by lifetime. The names are fields of `fg_tile`."""

    ROWS = "rows"  # per row, for the tile
    CARRY = "carry"  # the accumulators of a row that continues in the next block
    KEPT = "kept"  # per edge, for the tile: narrow values and products that later sweeps read
    BLOCK = "block"  # per edge, for the block


@dataclass
class Nest:
    """Computes `values` into scratch, and writes the pass's `outputs`, given by position."""

    kind: Kind
    per_edge: bool
    axes: Axes
    values: list[Expr] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)


def inputs_of(value: Expr) -> tuple[Expr, ...]:
    """The arguments that computing `value` reads."""
    if value.op == "fold" and value.attr == "sum" and value.args[0].op == "mul":
        return value.args[0].args  # always a fused multiply-add, so that every pass gets the same bits
    return () if value.op in _LOADS else value.args[:1] if value.op == "scatter" else value.args


def _slow(value: Expr) -> bool:
    return value.op in TRANSCENDENTAL or value.op == "uniform"


class LoopOrder:
    """`row_steps[0]` runs first; then for each k, `sweeps[k]` over every block, and `row_steps[k + 1]`."""

    def __init__(self, program: Program, side: Domain) -> None:
        self.program = program
        self.side = side
        self._level = levels(program.nodes)
        self.stored = self._first_stored()
        self._arrange()
        while shared := self._slow_in_several_nests():
            self.stored.add(shared)
            self._arrange()
        self.areas = self._assign_areas()
        self.weights = list(
            dict.fromkeys((value.args[1], value.attr) for value in program.nodes if value.op == "product")
        )

    def per_edge(self, value: Expr) -> bool:
        return value.op == "outer" or (value.op != "total" and value.domain not in (self.side, Domain.PARAM))

    def cone(self, *roots: Expr) -> list[Expr]:
        """What a nest evaluates to get `roots`, down to the loads and the stored values."""
        found: dict[Expr, None] = {}
        stack = list(roots)
        while stack:
            value = stack.pop()
            if value not in found:
                found[value] = None
                if value not in self.stored:
                    stack.extend(inputs_of(value))
        return list(found)

    def reads(self, nest: Nest) -> list[Expr]:
        roots = [arg for value in nest.values for arg in inputs_of(value)]
        return self.cone(*roots, *(self.program.outputs[i] for i in nest.outputs))

    def _first_stored(self) -> set[Expr]:
        self.stored = {value for value in self.program.nodes if value.op in ("fold", "reduce", "product")}
        self.stored.update(value.args[0] for value in self.program.nodes if value.op in ("product", "outer"))
        self.stored.update(value.args[1] for value in self.program.nodes if value.op == "outer")
        for user in self.program.nodes:
            if not self.per_edge(user) and user.op != "reduce":
                continue
            loop_axes = user.args[0].axes if user.op == "fold" else user.axes
            for value in inputs_of(user):
                if self.per_edge(value) and value.axes != loop_axes and self._costly(value):
                    self.stored.add(value)
            if _slow(user) and not user.wide:  # fill the lanes with edges, as the value has too few
                self.stored.add(user)
                if user.op != "uniform":
                    self.stored.update(arg for arg in user.args if self.per_edge(arg) and not self._flat([arg], user))
        return self.stored

    def _costly(self, value: Expr) -> bool:
        computed = [part for part in self.cone(value) if self.per_edge(part) and part not in self.stored]
        work = [part for part in computed if part.op not in _LOADS | IDENTITIES]
        return len(work) > _REPEATABLE_OPS or any(_slow(part) or part.op in ("div", "sqrt") for part in work)

    def _flat(self, roots: list[Expr], like: Expr) -> bool:
        """Whether `roots` read only scalars, and stored arrays of the shape of `like`."""

        def allowed(part: Expr) -> bool:
            if part.domain is Domain.PARAM:
                return not part.axes and part not in self.stored
            is_array = part in self.stored
            return self.per_edge(part) and part.axes == like.axes and (is_array or part.op not in _LOADS | {"uniform"})

        return all(map(allowed, self.cone(*roots)))

    def _kind(self, value: Expr) -> tuple[Kind, Axes]:
        if value.op == "product":
            return Kind.PRODUCT, value.axes
        if value.op == "fold":
            axes = value.args[0].axes
            return (Kind.MAP, value.axes) if axes[-1] in value.axes else (Kind.CONTRACT, axes)
        flat = self.per_edge(value) and value.op not in _LOADS | {"uniform"} and self._flat(list(value.args), value)
        return Kind.FLAT if flat and not value.wide else Kind.MAP, value.axes

    def _arrange(self) -> None:
        program = self.program
        finals: dict[
            tuple[int, Axes | None], Nest
        ] = {}  # a sweep's reductions and edge outputs, one nest for each shape

        def final(sweep: int, axes: Axes) -> Nest:
            return finals.setdefault((sweep, axes), Nest(Kind.MAP, True, axes))

        for value in program.nodes:
            if value.op == "reduce":
                final(self._level[value] - 1, value.axes).values.append(value)
        row_outputs: dict[tuple[int, Axes], Nest] = {}
        for index, output in enumerate(program.outputs):
            level, axes = self._level[output], output.axes
            newest = [part for part in self.cone(output) if part in self.stored and self._level[part] == level]
            if output.op == "outer":
                finals.setdefault((level, None), Nest(Kind.OUTER, True, ())).outputs.append(index)
            elif self.per_edge(output):
                final(level, axes).outputs.append(index)
            elif newest and all(part.op == "reduce" and part.axes == axes for part in newest):
                final(level - 1, axes).outputs.append(index)  # straight from the accumulators
            else:
                row_outputs.setdefault((level, axes), Nest(Kind.MAP, False, axes)).outputs.append(index)

        count = 1 + max((sweep for sweep, _ in finals), default=-1)
        folds = [value for value in program.nodes if value.op == "fold" and not self.per_edge(value)]
        self.row_steps = [
            self._nests_for([value for value in folds if self._level[value] == level], per_edge=False)
            + [nest for (when, _), nest in row_outputs.items() if when == level]
            for level in range(count + 1)
        ]
        self.sweeps: list[list[Nest]] = []
        kept: set[Expr] = set()
        for sweep in range(count):
            last = [nest for (when, _), nest in finals.items() if when == sweep]
            needed = self._edge_values([part for nest in last for part in self.reads(nest)], kept)
            self.sweeps.append(self._nests_for(needed, per_edge=True) + last)
            kept.update(value for value in needed if not value.wide or value.op == "product")

    def _edge_values(self, reads: list[Expr], kept: set[Expr]) -> list[Expr]:
        """The stored per-edge values that a sweep must compute, arguments first."""
        needed: set[Expr] = set()
        while reads:
            value = reads.pop()
            if value in self.stored and self.per_edge(value) and value not in kept and value not in needed:
                needed.add(value)
                reads.extend(self.cone(*inputs_of(value)))
        return [value for value in self.program.nodes if value in needed]

    def _nests_for(self, values: list[Expr], per_edge: bool) -> list[Nest]:
        """Values of one shape share a nest, unless one needs another."""
        depth: dict[Expr, int] = {}
        nests: dict[tuple[object, ...], Nest] = {}
        for value in values:
            depth[value] = 1 + max((depth.get(part, 0) for part in self.cone(*inputs_of(value))), default=0)
            kind, axes = self._kind(value)
            nests.setdefault((depth[value], kind, axes, value.axes), Nest(kind, per_edge, axes)).values.append(value)
        return sorted(nests.values(), key=lambda nest: depth[nest.values[0]])

    def _slow_in_several_nests(self) -> Expr | None:
        for sweep in self.sweeps:
            uses = Counter(part for nest in sweep for part in self.reads(nest))
            for value in reversed(walk(self.program.outputs)):
                if uses[value] > 1 and _slow(value) and self.per_edge(value) and value not in self.stored:
                    return value
        return None

    def _assign_areas(self) -> dict[Area, list[Expr]]:
        areas: dict[Area, dict[Expr, None]] = defaultdict(dict)
        for nests in (*self.sweeps, *self.row_steps):
            computed = {value for nest in nests if nest.per_edge for value in nest.values}
            for nest in nests:
                for value in nest.values:
                    home = Area.CARRY if value.op == "reduce" else Area.BLOCK if nest.per_edge else Area.ROWS
                    areas[home][value] = None
                for part in self.reads(nest):
                    if part.op == "reduce" and part not in nest.values:
                        areas[Area.ROWS][part] = None
                    elif part in self.stored and self.per_edge(part) and part not in computed:
                        areas[Area.KEPT][part] = None
        areas[Area.BLOCK] = {value: None for value in areas[Area.BLOCK] if value not in areas[Area.KEPT]}
        return {area: list(areas[area]) for area in Area}
