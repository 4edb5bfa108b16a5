"""The schedule of flat tiles: bind a program's steps to a graph."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fusedgnn.backends.cuda import runtime
from fusedgnn.backends.cuda.calls import Call, Values, constant, new, resources, stride
from fusedgnn.backends.cuda.schedule import fitted
from fusedgnn.backends.cuda.stages import checked_tiling
from fusedgnn.backends.protocol import accumulation_dtype
from fusedgnn.codegen.triton.steps import SUMS, steps_of
from fusedgnn.codegen.triton.tiles import tile_source
from fusedgnn.codegen.triton.tiling import Tiling
from fusedgnn.graph.structure import Structure
from fusedgnn.native import Unavailable
from fusedgnn.program import dump
from fusedgnn.program.expr import NEUTRAL, Domain, Expr
from fusedgnn.program.form import Program
from fusedgnn.program.products import with_products

Shape = tuple[int, int]  # the items of a tile, and the warps that take it

MOST_SPILLED = 128  # bytes of a thread, in a kernel with products; beyond that cuBLAS gets them
# From the compiler's reports: the most load with which so many edges in a tile have fitted, where the load is the
# number of products, times an edge's width, times what each of its values costs.
_MOST_LOAD = {64: 256, 32: 800, 16: math.inf}
_COSTS = {"bfloat16": 1, "float16": 1, "tf32": 1.5, "tf32x3": 3, "float64": 4}
_MOST_SUMMED = 2 * 128 * 128  # values of weights' gradients: half of a block's registers
_VALUES_PER_TILE = 2048  # with no product: 16 for each thread of four warps
_LARGEST_ITEM = 512  # values, beside a product
_MOST_BLOCKS, _MOST_SUMMING_BLOCKS = 1 << 16, 512  # each of the latter ends by adding to the same addresses
_HALVES = (torch.bfloat16, torch.float16)


class Tiles:
    def __init__(
        self,
        program: Program,
        extents: tuple[int, ...],
        dtypes: tuple[torch.dtype | None, ...],
        outside: tuple[str, ...],
        tf32: bool,
    ) -> None:
        """`dtypes` are those of the operands, then of the outputs. Raises `Unavailable`."""
        self.extents, self.dtypes = dict(zip(program.axes, extents, strict=True)), dtypes
        self.real = accumulation_dtype([dtype for dtype in dtypes if dtype])
        self.steps, self.results = steps_of(program, self.extents, outside)
        self.first_output, self.fixed_order = len(program.operands), program.compares_rounded_values
        self.factors = _factor_type(program, dtypes, self.real)
        self.precision = str(self.factors).removeprefix("torch.").replace("float32", "tf32" if tf32 else "tf32x3")
        self.tilings = [checked_tiling(step.program, self.extents) if step.domain else None for step in self.steps]
        if not all(_shapes(tiling, self.precision) for tiling in self.tilings if tiling):
            raise Unavailable("a kernel with matrix products needs too many registers")
        self.uses_library = any(step.domain is None for step in self.steps)
        self.last_reads = {slot: i for i, step in enumerate(self.steps) for slot in step.reads}
        self.shapes: dict[tuple[int, str], Shape] = {}
        self.sources: dict[tuple[int, int], str] = {}

    def calls(self, structure: Structure, values: Values) -> Iterator[Call]:
        """Each must be performed before the next is asked for."""
        for number, step in enumerate(self.steps):
            if step.domain is None:
                yield Call(partial(_multiplied, step.program.outputs[0], self.extents), step.reads, step.writes[0])
            else:
                for slot in step.reads:
                    if isinstance(slot, Expr) and slot.op == "degree":
                        yield constant(slot, _degrees(structure, slot.domain))
                yield from self._fitted(number, structure, values)
            done = {slot for slot in step.reads if self.last_reads[slot] == number and isinstance(slot, Expr)}
            yield from (constant(slot, None) for slot in done.difference(self.results))
        for i, slot in enumerate(self.results):
            if slot in self.results[:i]:
                yield Call(Tensor.clone, (slot,), self.first_output + i)
            elif isinstance(slot, Expr):
                yield Call(Tensor.detach, (slot,), self.first_output + i)

    def _fitted(self, number: int, structure: Structure, values: Values) -> list[Call]:
        bind, tiling = partial(self._bound, number, structure, values), self.tilings[number]
        assert tiling is not None
        if runtime.interpreting():  # whose time goes by the number of operations
            return bind((256, 4))
        key = number, runtime.target_name(structure.device)
        if key not in self.shapes:
            if not _count(structure, self.steps[number].domain):
                return bind((16, 4))  # nothing is launched
            limits = (MOST_SPILLED, MOST_SPILLED) if tiling.matrices else ()
            shapes = _shapes(tiling, self.precision)
            self.shapes[key] = fitted(shapes, lambda shape: resources(bind(shape), values), *limits)
        return bind(self.shapes[key])

    def _bound(self, number: int, structure: Structure, values: Values, shape: Shape) -> list[Call]:
        step, tiling, device, (items, warps) = self.steps[number], self.tilings[number], structure.device, shape
        assert tiling is not None
        inputs = {value: values[slot] for value, slot in zip(step.program.operands, step.reads, strict=True)}
        calls = [self._output(*each, structure, inputs) for each in zip(step.writes, step.program.outputs, strict=True)]
        if not (count := _count(structure, step.domain)):
            return calls
        if (number, items) not in self.sources:
            source = tile_source(step, tiling, items, 8 * self.real.itemsize, self.fixed_order, self.precision)
            dump.write(f"kernel_{step.program.digest}", "py", lambda: source)
            self.sources[number, items] = source
        sums_all = any(out.op in SUMS and out.domain is Domain.PARAM for out in step.program.outputs)
        grid = min(-(-count // items), _MOST_SUMMING_BLOCKS if sums_all else _MOST_BLOCKS), tiling.panels
        ends = structure.derived("ends", lambda: torch.as_tensor(structure.stored, device=device).contiguous())
        given = ends, ends.shape[1], count, *(len(t) for value, t in inputs.items() if value.domain is Domain.TABLE)
        fixed = structure.loops and step.domain is Domain.EDGE, *(stride(t, value) for value, t in inputs.items())
        kernel = runtime.Bound(runtime.kernel_of(self.sources[number, items]), grid, warps, device, given, fixed)
        return [*calls, Call(kernel, (*step.reads, *step.writes), None)]

    def _output(self, slot: Hashable, value: Expr, structure: Structure, inputs: dict[Expr, Tensor]) -> Call:
        shape = [self.extents[axis] for axis in value.axes]
        if value.domain is not Domain.PARAM:
            shape.insert(0, len(inputs[value.args[2]]) if value.op == "scatter" else structure.count(value.domain))
        dtype = self.dtypes[slot] if isinstance(slot, int) else self.factors if value.op == "factor" else None
        fill = NEUTRAL[value.attr] if value.op == "reduce" else 0 if value.op in SUMS else None
        return new(slot, shape, dtype or self.real, structure.device, fill)


tiles_of = lru_cache(maxsize=4096)(Tiles)


def _count(structure: Structure, domain: Domain | None) -> int:
    return 1 if domain is Domain.PARAM else structure.count(str(domain))


def _shapes(tiling: Tiling, precision: str) -> list[Shape]:
    """Each gives a thread fewer values to hold than the one before."""
    if tiling.matrices:
        sums = [math.prod(map(tiling.blocks.__getitem__, v.axes)) for v in tiling.matrices if v.op == "outer"]
        if tiling.item > _LARGEST_ITEM or sum(sums) > _MOST_SUMMED:
            return []
        load = len(tiling.matrices) * tiling.item * _COSTS[precision]
        return [(items, 4 if items == 64 >= tiling.item else 8) for items, most in _MOST_LOAD.items() if load <= most]
    items = min(max(_VALUES_PER_TILE // tiling.item, 1), 256)
    return list(dict.fromkeys([(items, 4), (max(items // 2, 1), 4), (max(items // 4, 1), 8)]))


def _factor_type(program: Program, dtypes: tuple[torch.dtype | None, ...], real: torch.dtype) -> torch.dtype:
    """Products take half types where their weights have them, as under autocast."""
    found = with_products(program)
    weights = {value.args[1] for value in found.nodes if value.op == "product"}
    pairs = zip((*found.operands, *found.outputs), dtypes, strict=True)
    kinds = {dtype for value, dtype in pairs if value in weights or value.op == "outer"}
    return next((half for half in _HALVES if kinds == {half} and real is torch.float32), real)


def _multiplied(value: Expr, extents: dict[Any, int], a: Tensor, b: Tensor) -> Tensor:
    """By cuBLAS. With `out`, autocast leaves the types alone."""
    inner, shape = math.prod(extents[axis] for axis in value.attr), [extents[axis] for axis in value.axes]
    if value.domain is Domain.PARAM:
        a, b = a.view(-1, inner).T, b.view(-1, math.prod(shape) // inner)
    else:
        shape.insert(0, len(a))
        a, b = a.view(-1, inner), b.detach().to(a.dtype)
        b = b.reshape(inner, -1) if value.args[1].axes[0] in value.attr else b.reshape(-1, inner).T
    out = a.new_empty(shape)
    torch.mm(a, b, out=out.view(len(a), b.shape[1]))
    return out


def _degrees(structure: Structure, side: Domain) -> Tensor:
    def count() -> Tensor:
        ends = torch.as_tensor(structure.stored, device=structure.device)
        counted = (ends[0] != ends[1]).int() if structure.loops else torch.ones_like(ends[0])
        degrees = counted.new_zeros(structure.count(side)).index_add_(0, ends[int(side is Domain.TARGET)], counted)
        if structure.loops:
            degrees[: structure.num_loops].add_(1)
        return degrees

    return structure.derived(("degrees", side), count)
