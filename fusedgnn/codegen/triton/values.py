"""Write the lines that compute a stage's values.

A value is a tensor of shape [edges, rows, *axes], with 1 where it does not vary. Threads fill it from the right, so a
warp spans a wide row or several narrow ones, and a step's edges lie in each thread's registers. Each value is written
into the outermost loop that it can be.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count

from fusedgnn.codegen.triton import formulas
from fusedgnn.codegen.triton.stages import Stage
from fusedgnn.codegen.triton.tiling import Tile, Tiling, fold_chunks
from fusedgnn.program.expr import IDENTITIES, NEUTRAL, Axis, Domain, Expr, const_value
from fusedgnn.program.form import Program

COMBINE = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_ITEM_NAMES = {Domain.SOURCE: "source", Domain.TARGET: "target", Domain.EDGE: "edge"}


@dataclass(eq=False)
class Scope:
    depth: int
    lines: list[str] = field(default_factory=list)

    def inner(self) -> Scope:
        return Scope(self.depth + 1)

    def close(self, head: str, body: Scope) -> None:
        self.lines += [head, *(f"    {line}" for line in body.lines)]


@dataclass(frozen=True)
class Span:
    """Some consecutive positions along an axis."""

    name: str
    size: int
    mask: str  # empty if all are within the extent
    scope: Scope


Spans = Mapping[Axis, Span]


class Values:
    """Its lines use what the kernel defines: `row` and `live` per row; `position`, `on` and the ends per edge."""

    lead = 2  # dimensions before the axes

    def __init__(self, stage: Stage, extents: Mapping[Axis, int], tile: Tile, real: str, fixed_order: bool) -> None:
        self.stage, self.extents, self.tile, self.real = stage, extents, tile, real
        self.fixed_order = fixed_order
        self.dimensions = _dimensions(stage.program, self.lead)
        self.rank = max(self.lead + len(set(self.dimensions.values())), 2)
        self.kernel = Scope(0)
        self.rows = self.kernel.inner()
        self.edges = self.rows.inner()
        self.reduced: dict[Expr, str] = {}
        self._names: dict[tuple[object, ...], str] = {}
        self._whole: dict[Axis, Span] = {}
        self._numbers = count()

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def arange(self, dimension: int, size: int) -> str:
        return f"tl.arange(0, {size})[{', '.join(':' if i == dimension else 'None' for i in range(self.rank))}]"

    def span(self, axis: Axis, size: int, start: str, scope: Scope) -> Span:
        whole = size >= self.extents[axis]
        if whole and axis in self._whole:
            return self._whole[axis]
        name, scope = self.fresh("at"), self.kernel if whole else scope
        scope.lines.append(f"{name} = {'' if whole else f'{start} + '}{self.arange(self.dimensions[axis], size)}")
        span = Span(name, size, f"({name} < {self.extents[axis]})" if self.extents[axis] % size else "", scope)
        return self._whole.setdefault(axis, span) if whole else span

    def panel(self, tiling: Tiling, axis: Axis) -> str:
        """Which of the axis's blocks this thread block has."""
        later = math.prod(panels for other, panels in tiling.counts.items() if other > axis)
        return f"tl.program_id(1) // {later} % {tiling.counts[axis]}"

    def panel_spans(self, tiling: Tiling) -> dict[Axis, Span]:
        self.kernel.lines.append(f"origin = tl.full({[1] * self.rank}, 0, tl.int32)")
        sizes = sorted(tiling.blocks.items())
        return {axis: self.span(axis, n, f"{self.panel(tiling, axis)} * {n}", self.kernel) for axis, n in sizes}

    def shape(self, value: Expr, spans: Spans, per_edge: bool = False) -> list[int]:
        per_edge = per_edge or self.stage.per_edge(value)
        leading = [self.tile.edges if per_edge else 1, self.tile.rows if per_edge or self._per_row(value) else 1]
        sizes = {self.dimensions[axis]: spans[axis].size for axis in value.axes}
        return leading[: self.lead] + [sizes.get(dimension, 1) for dimension in range(self.lead, self.rank)]

    def size(self, value: Expr) -> int:
        return math.prod(self.extents[axis] for axis in value.axes)

    def full(self, shape: list[int], number: float) -> str:
        return f"tl.full({shape}, {_literal(number)}, {self.real})"

    def place(self, value: Expr, spans: Spans, base: str, item_mask: str) -> tuple[str, str]:
        """The addresses of the value's part of items that start at `base`, and the mask of those that exist."""
        masks = filter(None, (item_mask, *(spans[axis].mask for axis in value.axes)))
        return f"{base} + ({self._offset(value, spans)})", " & ".join(masks) or "None"

    def load(self, value: Expr, spans: Spans, base: str, item_mask: str) -> str:
        address, mask = self.place(value, spans, base, item_mask)
        return f"tl.load({address})" if mask == "None" else f"tl.load({address}, {mask}, 0)"

    def item(self, value: Expr) -> tuple[str, str]:
        """The name of the value's item number, and of its mask."""
        if self.stage.per_edge(value):
            return "position" if value.op == "kept" else _ITEM_NAMES[value.domain], "on"
        return "row", "live"

    def combined(self, kind: str, into: str, term: str, mask: str) -> list[str]:
        term = f"tl.where({mask}, {term}, {_literal(NEUTRAL[kind])})" if mask else term
        return formulas.formula(COMBINE[kind], [into, term], into, self.real)

    def collapsed(self, kind: str, name: str, shape: list[int], dimension: int, fixed_order: bool = False) -> list[str]:
        """Lines that reduce a variable over one dimension, which stays with size 1."""
        size = shape[dimension]
        if size == 1:
            return []
        if kind in ("max", "min"):  # Triton's own skip NaN
            nan = f"tl.max(({name} != {name}).to(tl.int32), {dimension}, keep_dims=True) > 0"
            return [f'{name} = tl.where({nan}, float("nan"), tl.{kind}({name}, {dimension}, keep_dims=True))']
        if kind == "sum" and not fixed_order:
            return [f"{name} = tl.sum({name}, {dimension}, keep_dims=True)"]
        # The order of Triton's reductions follows the layout that it picks, but that of two values cannot matter.
        lines = []
        while size > 1:
            size //= 2
            pairs = f"tl.reshape({name}, {[*shape[:dimension], size, 2, *shape[dimension + 1 :]]})"
            arguments = f"{pairs}, {dimension + 1}"
            lines.append(
                f"{name} = tl.sum({arguments})" if kind == "sum" else f"{name} = tl.reduce({arguments}, product)"
            )
        return lines

    def __call__(self, value: Expr, spans: Spans) -> str:
        """The variable that holds the value over these spans."""
        if value in self.reduced:
            return self.reduced[value]
        if value.op in IDENTITIES or (value.op == "kept" and value.args):
            return self(value.args[0], spans)
        own = [spans[axis] for axis in value.axes]
        key = (value, *own)
        if key not in self._names:
            name, scope = self.fresh("v"), self._scope(value, own)
            lines = self._compute(value, spans, name, scope)
            scope.lines += lines
            self._names[key] = name
        return self._names[key]

    def _per_row(self, value: Expr) -> bool:
        return value.domain is not Domain.PARAM

    def _scope(self, value: Expr, spans: Iterable[Span]) -> Scope:
        home = self.edges if self.stage.per_edge(value) else self.rows if self._per_row(value) else self.kernel
        return max((home, *(span.scope for span in spans)), key=lambda scope: scope.depth)

    def _offset(self, value: Expr, spans: Spans) -> str:
        terms, step = [], 1
        widen = ".to(tl.int64)" * (self.size(value) >= 2**31)
        for axis in reversed(value.axes):
            terms.append(spans[axis].name + f"{widen} * {step}" * (step > 1))
            step *= self.extents[axis]
        return " + ".join(reversed(terms)) or "origin"

    def _compute(self, value: Expr, spans: Spans, name: str, scope: Scope) -> list[str]:
        match value.op:
            case "const":
                return [f"{name} = {self.full(self.shape(value, spans), const_value(value))}"]
            case "operand" | "integer" | "degree" | "kept":
                item, mask = self.item(value) if self._per_row(value) else ("", "")
                base = value.attr + f" + {item} * {value.attr}_stride" * bool(item)
                return [
                    f"{name} = {self.load(value, spans, base, mask)}" + f".to({self.real})" * (value.op != "integer")
                ]
            case "lookup":
                table, index = value.args[0].attr, self(value.args[1], spans)
                base, mask = f"{table} + {index} * {table}_stride", f"on & ({index} >= 0) & ({index} < {table}_rows)"
                return [f"{name} = {self.load(value, spans, base, mask)}.to({self.real})"]
            case "uniform":
                seed = self(value.args[0], spans)
                return formulas.uniform(seed, "edge", self._offset(value, spans), value.attr, name, self.real)
            case "fold":
                return self._fold(value, spans, name, scope)
        return formulas.formula(value.op, [self(arg, spans) for arg in value.args], name, self.real)

    def _fold(self, value: Expr, spans: Spans, name: str, scope: Scope) -> list[str]:
        (term,), inner, loops = value.args, dict(spans), []
        chunks = fold_chunks(value, self.extents)
        body = scope
        for axis, size in reversed(chunks.items()):
            start = self.fresh("from")
            if size < self.extents[axis]:
                loops.append((body, f"for {start} in range(0, {self.extents[axis]}, {size}):", body := body.inner()))
            inner[axis] = self.span(axis, size, start, body)
        computed, shape = self(term, inner), self.shape(term, inner)
        mask = " & ".join(filter(None, (inner[axis].mask for axis in chunks)))
        if loops:
            scope.lines.append(f"{name} = {self.full(shape, NEUTRAL[value.attr])}")
            body.lines += self.combined(value.attr, name, computed, mask)
            for outer, head, loop in reversed(loops):
                outer.close(head, loop)
            lines = []
        else:
            masked = f"tl.where({mask}, {computed}, {_literal(NEUTRAL[value.attr])})" if mask else computed
            lines = [f"{name} = tl.broadcast_to({masked}, {shape})"]
        for axis in chunks:
            dimension = self.dimensions[axis]
            lines += self.collapsed(value.attr, name, shape, dimension, self.fixed_order)
            shape[dimension] = 1
        return lines


def _dimensions(program: Program, lead: int) -> dict[Axis, int]:
    """Axes that no value has together share a dimension, so that Triton need not move values between layouts."""
    from_last: dict[Axis, int] = {}
    weights = {value.args[1] for value in program.nodes if value.op == "product"}
    held = {arg for value in program.nodes for arg in value.args if value.op != "product" or arg not in weights}
    held.update(output for output in program.outputs if output.op != "outer")
    for axis in reversed(program.axes):
        later = {other for value in held if axis in value.axes for other in value.axes if other > axis}
        from_last[axis] = 1 + max((from_last[other] for other in later), default=-1)
    return {axis: lead + max(from_last.values()) - depth for axis, depth in from_last.items()}


def _literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'
