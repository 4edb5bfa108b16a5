"""The Triton kernel of a stage.

It works through a list of items, each a run of one row's edges, or unused if its row is -1. The first `segments` items
are pieces of hubs, and store their reductions as partials. The stage's *finishing* kernel takes a list of those hubs,
whose "edges" are the partials. So no value has two writers, and nothing is atomic.
"""

from collections.abc import Iterable
from itertools import accumulate

from fusedgnn.codegen.triton.stages import Stage, sums_edges
from fusedgnn.codegen.triton.tiling import Tile, Tiling
from fusedgnn.codegen.triton.values import Scope, Values
from fusedgnn.program.expr import NEUTRAL, SIDES, Domain, Expr, walk

PRELUDE = """import triton
import triton.language as tl


@triton.jit
def product(a, b):
    return a * b


"""


def kernel_source(stage: Stage, tiling: Tiling, tile: Tile, bits: int, fixed_order: bool, finishing: bool) -> str:
    """A module with a function `kernel`, whose grid is (blocks, panels).

    A total has one item for each block from `first_total` on, to be summed afterwards, and blocks take as many tiles
    as they must. In a stage with no total there is a block for each tile.
    With `fixed_order`, a fold gives the same bits in every kernel.
    """
    return _Writer(Values(stage, tiling.extents, tile, f"tl.float{bits}", fixed_order), tiling, finishing).module()


def partial_places(sizes: Iterable[int]) -> list[int]:
    """Where each partial begins within an item, and then the item's size. All are aligned for the widest loads."""
    return [0, *accumulate(size + -size % 4 for size in sizes)]


class _Writer:
    def __init__(self, values: Values, tiling: Tiling, finishing: bool) -> None:
        stage, tile = values.stage, values.tile
        self.values, self.stage, self.tile, self.finishing = values, stage, tile, finishing
        self.outputs = [
            (f"out{i}", output)
            for i, output in enumerate(stage.program.outputs)
            if not finishing or output in stage.row_outputs
        ]
        self.spans = values.panel_spans(tiling)
        values.kernel.lines += ["block = tl.program_id(0).to(tl.int64)", f"first = block * {tile.rows}"]

    def module(self) -> str:
        self._body()
        program = self.stage.program
        counts = [
            "count",
            "segments",
            "first_total",
            *(f"{v.attr}_rows" for v in program.operands if v.domain is Domain.TABLE),
        ]
        parameters = ["rows", "starts", "lengths", "sources", "targets", "edges", *counts]
        parameters += [
            *(f"{v.attr}_stride: tl.constexpr" for v in program.operands),
            *(v.attr for v in program.operands),
        ]
        parameters += [f"out{i}" for i in range(len(program.outputs))]
        parameters.append("partials")
        module = Scope(0, [f"@triton.jit(do_not_specialize={counts})"])
        module.close(f"def kernel({', '.join(parameters)}):", self.values.kernel)
        return PRELUDE + "\n".join(module.lines) + "\n"

    def _body(self) -> None:
        values, stage = self.values, self.stage
        kernel, rows = values.kernel, values.rows
        rows.lines += [f"item = first + {values.arange(1, self.tile.rows)}", "live = item < count"]
        if stage.sweeps:
            rows.lines += ["row = tl.load(rows + item, live, -1).to(tl.int64)", "live = row >= 0"]
            rows.lines.append("whole = live & (item >= segments)")
            self._sweep()
        else:
            rows.lines += ["row = item", "whole = live"]
        if not self.finishing:
            for value in stage.partials:
                self._store(rows, self._partial(value, "item"), value, "live & (item < segments)")
        totals = [(name, output) for name, output in self.outputs if output.op == "total"]
        for name, output in self.outputs:
            if output.op == "total":
                term = values(output.args[0], self.spans)
                kernel.lines.append(f"{name}_sum = {values.full(values.shape(output.args[0], self.spans), 0.0)}")
                rows.lines += values.combined("sum", f"{name}_sum", term, "live" if sums_edges(output) else "whole")
            elif not stage.per_edge(output):
                self._store(rows, f"{name} + row * {values.size(output)}", output, "whole")
        if not totals:
            kernel.lines += rows.lines
            return
        rows.lines.append(f"first += tl.num_programs(0) * {self.tile.rows}")
        kernel.close("while first < count:", rows)
        for name, output in totals:
            shape = values.shape(output.args[0], self.spans)
            kernel.lines += values.collapsed("sum", f"{name}_sum", shape, 1)
            address, mask = values.place(
                output, self.spans, f"{name} + (first_total + block) * {values.size(output)}", ""
            )
            kernel.lines.append(f"tl.store({address}, {name}_sum, {mask})")

    def _sweep(self) -> None:
        values, stage = self.values, self.stage
        rows, edges = values.rows, values.edges
        rows.lines += [
            "start = tl.load(starts + item, live, 0).to(tl.int64)",
            "length = tl.load(lengths + item, live, 0)",
        ]
        edges.lines += [
            f"nth = step + {values.arange(0, self.tile.edges)}",
            "on = nth < length",
            "position = start + nth",
        ]
        if not self.finishing:
            ends = [side for side in SIDES if side is not stage.side]
            read = [side for side in ends if any(operand.domain is side for operand in stage.program.operands)]
            for name in (*read, *["edge"] * stage.needs_edge_ids):
                edges.lines.append(f"{name} = tl.load({name}s + position, on, 0).to(tl.int64)")
        reductions = {
            value: values.fresh("reduced") for value in walk(out for _, out in self.outputs) if value.op == "reduce"
        }
        for value, name in reductions.items():
            if self.finishing:
                term = values.load(value, self.spans, self._partial(value, "position"), "on")
            else:
                term = values(value.args[0], self.spans)
            edges.lines += values.combined(value.attr, name, term, "on")
        for name, output in self.outputs:
            if stage.per_edge(output):
                item, mask = values.item(output)
                self._store(edges, f"{name} + {item} * {values.size(output)}", output, mask)
        shapes = {value: values.shape(value, self.spans, per_edge=True) for value in reductions}
        rows.lines += [f"{name} = {values.full(shapes[v], NEUTRAL[v.attr])}" for v, name in reductions.items()]
        rows.lines += ["longest = tl.max(length)", "step = 0"]
        edges.lines.append(f"step += {self.tile.edges}")
        rows.close("while step < longest:", edges)
        for value, name in reductions.items():
            rows.lines += values.collapsed(value.attr, name, shapes[value], 0)
        values.reduced = reductions

    def _partial(self, value: Expr, item: str) -> str:
        places = partial_places(map(self.values.size, self.stage.partials))
        return f"partials + {item} * {places[-1]} + {places[self.stage.partials.index(value)]}"

    def _store(self, scope: Scope, base: str, value: Expr, mask: str) -> None:
        # Panels of an axis that the value lacks all write the same bits.
        name = self.values(value, self.spans)
        address, mask = self.values.place(value, self.spans, base, mask)
        scope.lines.append(f"tl.store({address}, {name}, {mask})")
