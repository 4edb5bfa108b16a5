"""The Triton kernel of a step over flat tiles. A value is a tensor of shape [items, *axes].

A block takes one tile after another. It keeps the sums over all items in registers, and adds them once at its end.
"""

import math

from fusedgnn.codegen.triton.kernel import PRELUDE
from fusedgnn.codegen.triton.stages import Stage
from fusedgnn.codegen.triton.steps import Step
from fusedgnn.codegen.triton.tiling import Tile, Tiling, matrix_axes
from fusedgnn.codegen.triton.values import Scope, Spans, Values
from fusedgnn.native import Unavailable
from fusedgnn.program.expr import Axes, Domain, Expr

# Ids from `given` up to `count` are the added loops, which replace the given ones.
_ENDS = (
    "source = tl.load(ends + edge, edge < given, 0)",
    "target = tl.load(ends + given + edge, edge < given, 0)",
    "if LOOPS:",
    "    on = on & ((source != target) | (edge >= given))",
    "    source = tl.where(edge < given, source, (edge - given).to(source.dtype))",
    "    target = tl.where(edge < given, target, (edge - given).to(source.dtype))",
    "source = source.to(tl.int64)",
    "target = target.to(tl.int64)",
)


def tile_source(step: Step, tiling: Tiling, items: int, bits: int, fixed_order: bool, factors: str) -> str:
    """A module with a function `kernel`, whose grid is (any number of blocks, panels).

    `factors` is the type in which matrices are multiplied: Triton's name, or "tf32" or "tf32x3" for float32.
    """
    return _Writer(step, tiling, items, bits, fixed_order, factors).module()


class _Writer(Values):
    lead = 1

    def __init__(self, step: Step, tiling: Tiling, items: int, bits: int, fixed_order: bool, factors: str) -> None:
        stage = Stage(Domain.PARAM, step.program, (), ())  # no side has rows, so whatever varies does so by item
        super().__init__(stage, tiling.extents, Tile(1, items), f"tl.float{bits}", fixed_order)
        self.domain, self.tiling, self.bits = step.domain, tiling, bits
        self.factors, self.precision = ("float32", factors) if factors.startswith("tf32") else (factors, "ieee")
        self.spans = self.panel_spans(tiling)
        self.last: list[str] = []
        self.shared: set[str] = set()

    def module(self) -> str:
        program, kernel, tile, items = self.stage.program, self.kernel, self.edges, self.tile.edges
        tile.lines += [f"{self.domain} = first + {self.arange(0, items)}", f"listed = {self.domain} < count"]
        tile.lines += ["on = listed", *(_ENDS if self.domain is Domain.EDGE else ())]
        for i, output in enumerate(program.outputs):
            self._write(f"out{i}", output)
        tile.lines.append(f"first += tl.num_programs(0) * {items}")
        kernel.lines.append(f"first = tl.program_id(0).to(tl.int64) * {items}")
        kernel.close("while first < count:", tile)
        kernel.lines += self.last
        counts = ["given", "count", *(f"{v.attr}_rows" for v in program.operands if v.domain is Domain.TABLE)]
        constants = ["LOOPS", *(f"{v.attr}_stride" for v in program.operands)]
        parameters = ["ends", *counts, *(f"{name}: tl.constexpr" for name in constants)]
        parameters += [*(v.attr for v in program.operands), *(f"out{i}" for i in range(len(program.outputs)))]
        module = Scope(0, [f"@triton.jit(do_not_specialize={counts})"])
        module.close(f"def kernel({', '.join(parameters)}):", kernel)
        return PRELUDE + "\n".join(module.lines) + "\n"

    def _write(self, name: str, output: Expr) -> None:
        spans, lines, size = self.spans, self.edges.lines, self.size(output)
        # Panels of an axis that the value lacks would each add it, so all but the first add zeros.
        cut = [axis for axis, count in self.tiling.counts.items() if count > 1 and axis not in output.axes]
        mask = " & ".join(["on", *(f"({self.panel(self.tiling, axis)} == 0)" for axis in cut)])
        if output.op == "outer":
            rows, columns = matrix_axes(output)
            a, b = (self._matrix(x, axes, spans, "on") for x, axes in zip(output.args, (rows, columns), strict=True))
            self.kernel.lines.append(f"{name}_sum = {self.full([self._width(rows), self._width(columns)], 0.0)}")
            lines.append(f"{name}_sum = {self._dot(f'tl.trans({a})', b, f'{name}_sum')}")
            address, mask = self._cells(name, output, rows, columns)
            self.last.append(f'tl.atomic_add({address}, {name}_sum, {mask}, sem="relaxed")')
        elif output.op == "total":
            term, shape = self(output.args[0], spans), self.shape(output, spans)
            self.kernel.lines.append(f"{name}_sum = {self.full(shape, 0.0)}")
            lines.append(f"{name}_sum += tl.sum(tl.where({mask}, {term}, 0), 0, keep_dims=True)")
            address, mask = self.place(output, spans, name, "")
            self.last.append(f'tl.atomic_add({address}, {name}_sum, {mask}, sem="relaxed")')
        elif output.op in ("reduce", "scatter"):
            term, row = self(output.args[0], spans), str(output.domain)
            if output.op == "scatter":
                row = self(output.args[1], spans)
                lines.append(f"{name}_on = on & ({row} >= 0) & ({row} < {output.args[2].attr}_rows)")
            # In full, since the atomics of Triton's interpreter misread a value that is only broadcast.
            lines.append(f"{name}_term = tl.where({mask}, {term}, {self.full(self.shape(output, spans), 0.0)})")
            if output.attr in ("max", "min"):
                address, mask = self.place(output, spans, f"{name} + {row} * {size}", mask)
                lines += self._extreme(output.attr, address, mask, f"{name}_term")
            else:
                self._add(name, output, f"{name}_term", row, f"{name}_on" if output.op == "scatter" else "on")
        elif self.domain is Domain.PARAM:
            term, (address, mask) = self(output, spans), self.place(output, spans, name, "")
            lines.append(f"tl.store({address}, {term}, {mask})")
        else:
            term = self(output.args[0] if output.op == "factor" else output, spans)
            address, mask = self.place(output, spans, f"{name} + {self.domain} * {size}", "listed")
            lines.append(f"tl.store({address}, tl.where(on, {term}, 0), {mask})")

    def _add(self, name: str, output: Expr, term: str, row: str, mask: str) -> None:
        """If many edges share the first one's row, as a hub's or sorted ones do, they are summed first."""

        def add(values: str, row: str, *masks: str) -> str:
            base = f"{name} + {row} * {self.size(output)}"
            address, mask = self.place(output, self.spans, base, " & ".join(masks))
            return f'tl.atomic_add({address}, {values}, {mask}, sem="relaxed")'

        if self.tiling.matrices:  # which need every register
            self.edges.lines.append(add(term, row, mask))
            return
        if row not in self.shared:
            self.shared.add(row)
            self.edges.lines += [
                f"{row}_first = tl.max(tl.where({mask} & (edge == first), {row}, -1))",
                f"{row}_same = {mask} & ({row} == {row}_first)",
                f"{row}_many = tl.sum({row}_same.to(tl.int32)) > {max(self.tile.edges // 16, 2)}",
            ]
        summed = f"tl.sum(tl.where({row}_same, {term}, 0), 0, keep_dims=True)"
        self.edges.lines += [f"if {row}_many:", f"    {add(summed, f'{row}_first')}"]
        self.edges.lines.append(add(term, row, mask, f"~({row}_same & {row}_many)"))

    def _extreme(self, kind: str, address: str, mask: str, term: str) -> list[str]:
        """The bits of floats rise with them if they are positive, and else fall. NaN gets the sign that wins."""
        bits, signed, unsigned = self.fresh("bits"), f"tl.int{self.bits}", f"tl.uint{self.bits}"
        other, nan = ("min", 2 ** (self.bits - 1) - 1) if kind == "max" else ("max", -1)
        return [
            f"{bits} = tl.where({term} != {term}, {nan}, {term}.to({signed}, bitcast=True))",
            f"{bits}_in = ({address}).to(tl.pointer_type({signed}))",
            f'tl.atomic_{kind}({bits}_in, {bits}, {mask} & ({bits} >= 0), sem="relaxed")',
            f"{bits}_at = ({address}).to(tl.pointer_type({unsigned}))",
            f'tl.atomic_{other}({bits}_at, {bits}.to({unsigned}, bitcast=True), {mask} & ({bits} < 0), sem="relaxed")',
        ]

    def _compute(self, value: Expr, spans: Spans, name: str, scope: Scope) -> list[str]:
        if value.op != "product":
            return super()._compute(value, spans, name, scope)
        (a, weight), (depth, columns) = value.args, matrix_axes(value)
        if any(spans[axis] is not self.spans[axis] for axis in value.axes):
            raise Unavailable("a matrix product stands within a long sum")
        rows = self._matrix(a, depth, self.spans, "")
        address, mask = self._cells(weight.attr, weight, depth, columns)
        # It is loaded for each tile: several weights would not stay in shared memory together.
        loaded = f"tl.load({address})" if mask == "None" else f"tl.load({address}, {mask}, 0)"
        product = self._dot(rows, f"{loaded}.to(tl.{self.factors})", "None")
        return [f"{name} = tl.reshape({product}, {self.shape(value, spans)})"]

    def _dot(self, a: str, b: str, start: str) -> str:
        return f'tl.dot({a}, {b}, {start}, input_precision="{self.precision}", out_dtype={self.real})'

    def _width(self, axes: Axes) -> int:
        return math.prod(self.spans[axis].size for axis in axes)

    def _matrix(self, value: Expr, columns: Axes, spans: Spans, item_mask: str) -> str:
        """The value with its last axes as the columns, and zeros wherever it has no entry."""
        term, shape, name = self(value, spans), self.shape(value, spans), self.fresh("matrix")
        if mask := self.place(value, spans, "", item_mask)[1].replace("None", ""):
            term = f"tl.where({mask}, {term}, 0)"
        flat = [math.prod(shape) // self._width(columns), self._width(columns)]
        self.edges.lines.append(f"{name} = tl.reshape(tl.broadcast_to({term}, {shape}), {flat}).to(tl.{self.factors})")
        return name

    def _cells(self, base: str, weight: Expr, *sides: Axes) -> tuple[str, str]:
        """The addresses of a weight as a matrix with these axes for rows and columns, and the mask of its entries."""
        terms, masks = [base], []
        for axes, spread in zip(sides, (":, None", "None, :"), strict=True):
            for i, axis in enumerate(axes):
                at, size = f"tl.arange(0, {self._width(axes)})[{spread}]", self.spans[axis].size
                at = f"({at} // {self._width(axes[i + 1 :])} % {size})" if len(axes) > 1 else at
                terms.append(f"{at} * {math.prod(self.extents[each] for each in weight.axes if each > axis)}")
                if size > self.extents[axis]:
                    masks.append(f"({at} < {self.extents[axis]})")
        return " + ".join(terms), " & ".join(masks) or "None"
