"""Write the nests and products of a block of edges, for `csrc/templates/walk.c.j2`."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fusedgnn.codegen.c.kernel import template
from fusedgnn.codegen.c.values import OPERATORS, literal
from fusedgnn.codegen.c.walk.order import Nest, Step, in_order
from fusedgnn.codegen.c.walk.table import Table, as_table
from fusedgnn.native import Unavailable
from fusedgnn.program.expr import COMPARISONS, IDENTITIES, SIDES, TRANSCENDENTAL, Axes, Axis, Domain, Expr, const_value
from fusedgnn.program.form import Program
from fusedgnn.program.limits import MAX_KERNEL_WORK
from fusedgnn.program.sums import RESULTS

_LINE = 16  # values: arrays begin at a multiple of it, and lie one apart, to fall into different sets of the cache
_MOST_PANEL = 64  # columns, on any target
_SCRATCH_BYTES = 3 << 17  # for one thread. Reasoned: the smallest L2 in use also has to hold some weights
_BLOCKS = (48, 24, 12)  # edges: multiples of a product's tile
_TABLE_VECTORS = 4
_MOST_INTERLEAVED = 150  # steps. A longer nest has enough work that does not wait for a function's result


class Walk(NamedTuple):
    """A kernel's source, and the values that it needs room for.

    Attributes:
        side: By which the edges are grouped: the one with the most to sum.
        widths: Of the sums for one row of that side, for one of the other, and in all.
        work: Multiplications for each edge, roughly.
    """

    source: str
    side: Domain
    widths: tuple[int, ...]
    packed: int
    scratch: int
    work: int


def walk_source(program: Program, results: list[Expr], extents: tuple[int, ...], itemsize: int, lanes: int) -> Walk:
    """The buffers are the operands that are read, and then the outputs."""
    return _Writer(program, dict(zip(program.axes, extents, strict=True)), lanes).walk(results, itemsize)


def _padded(size: int) -> int:
    return -(-size // _LINE) * _LINE + _LINE


class _Writer:
    def __init__(self, program: Program, extents: dict[Axis, int], lanes: int) -> None:
        self.extents, self.lanes, self.outputs = extents, lanes, program.outputs
        read = [operand for operand, flag in zip(program.operands, program.reads, strict=True) if flag]
        self.buffers = {operand: i for i, operand in enumerate(read)}
        widths = {side: sum(self.size(out.axes) for out in self.outputs if out.domain is side) for side in SIDES}
        self.areas = [*sorted(SIDES, key=lambda side: -widths[side]), Domain.PARAM]
        self.widths, self.sums = [0, 0, 0], dict[int, tuple[int, int]]()
        for i, output in enumerate(self.outputs):
            if output.domain is not Domain.EDGE:
                area = self.areas.index(output.domain)
                self.sums[i] = area, self.widths[area]
                self.widths[area] += self.size(output.axes)
        self.arrays: dict[object, int] = {}  # the size of an item in each array of scratch memory
        self.weights: dict[tuple[Expr, Axes], int] = {}
        self.packing: list[str] = []
        self.packed = self.registers = self.work = self.compiled = 0

    def size(self, axes: Axes) -> int:
        return math.prod(self.extents[axis] for axis in axes)

    def walk(self, results: list[Expr], itemsize: int) -> Walk:
        bodies = [body for each in in_order(results) for body in self._bodies(each)]
        if self.compiled > MAX_KERNEL_WORK:
            raise Unavailable(f"a kernel of {self.compiled} steps is too large; the limit is {MAX_KERNEL_WORK}")
        per_edge = sum(self.arrays.values()) * itemsize
        block = next((edges for edges in _BLOCKS if edges * per_edge <= _SCRATCH_BYTES), _BLOCKS[-1])
        starts = [self.registers * _TABLE_VECTORS * self.lanes]
        for size in self.arrays.values():
            starts.append(starts[-1] + _padded(block * size + _TABLE_VECTORS * self.lanes))
        first = len(self.buffers)
        source = template("walk.c.j2").render(
            bits=8 * itemsize,
            block=block,
            table_vectors=_TABLE_VECTORS,
            starts=starts,
            packed=self.packed,
            packing=self.packing,
            widths=self.widths,
            workspace=first + len(self.outputs),
            sums=[(first + i, *place, self.size(self.outputs[i].axes)) for i, place in self.sums.items()],
            bodies=bodies,
        )
        return Walk(source, self.areas[0], tuple(self.widths), self.packed, starts[-1], self.work)

    def array(self, key: object, axes: Axes) -> str:
        self.arrays.setdefault(key, self.size(axes))
        return f"scratch + ARRAY{list(self.arrays).index(key)}"

    def _bodies(self, each: Nest | Expr) -> Iterator[list[str]]:
        if isinstance(each, Expr):
            yield [self._product(each)]
            return
        steps = each.steps()
        self.work += len(steps) * max(self.size(each.axes), self.lanes)
        if table := as_table(each, steps):
            yield from self._table(each, table)
        else:
            is_chain = len(steps) <= _MOST_INTERLEAVED and any(step.value.op in TRANSCENDENTAL for step in steps)
            vectors = self.size(each.axes[-1:]) / self.lanes if is_chain and each.axes else 1
            yield _Loops(self, each.axes, next(n for n in (4, 2, 1) if n == 1 or vectors % n == 0)).lines(
                steps, each.stores
            )

    def _product(self, value: Expr) -> str:
        (a, b), rows = value.args, self.size(value.args[0].axes)
        if value.op == "outer":
            batch = self.size(tuple(axis for axis in a.axes if axis in b.axes))
            rows, columns = rows // batch, self.size(b.axes) // batch
            self.work += batch * rows * columns
            sums = f"block->sums[2] + {self.sums[value.attr][1]}"
            given = f"{self.array(a, a.axes)}, {rows}, {self.array(b, b.axes)}, {columns}"
            return f"fg_add_outer({sums}, {given}, count * {batch});"
        depth = self.size(value.attr)
        batch, columns = rows // depth, self.size(b.axes) // depth
        self.work += rows * columns
        if (b, value.attr) not in self.weights:
            self.weights[b, value.attr] = self.packed
            down, across = (columns, 1) if b.axes[0] in value.attr else (1, depth)
            weight = f"call->buffers[{self.buffers[b]}]"
            self.packing.append(f"fg_pack(packed + {self.packed}, {weight}, {depth}, {down}, {columns}, {across});")
            self.packed += _padded((columns + _MOST_PANEL) * depth)
        out, packed = self.array(value, value.axes), f"block->packed + {self.weights[b, value.attr]}"
        return f"fg_multiply({out}, {self.array(a, a.axes)}, count * {batch}, {depth}, {packed}, {columns});"

    def _table(self, nest: Nest, table: Table) -> Iterator[list[str]]:
        """It runs on whole arrays, so each input is first written out along all the axes."""
        loops = _Loops(self, nest.axes)
        for value in table.inputs:
            loops.store(loops.scratch((value, nest.axes), nest.axes), nest.axes, loops.read(value))
        yield loops.lines([], set())
        self.registers = max(self.registers, table.registers)
        ports = [(self.array((value, nest.axes), nest.axes), i) for i, value in enumerate(table.inputs, 2)]
        ports += [(self.array(value, nest.axes), i) for value, i in table.outputs.items()]
        entries = ("{{{}, {}, {}, {}, (real){!r}}},".format(*entry) for entry in table.entries)
        sizes = f"{len(table.entries)}, {len(table.inputs)}, {len(ports)}, count * {self.size(nest.axes)}"
        yield [
            *("static const entry entries[] = {", *entries, "};", "const port ports[] = {"),
            *(f"{{{array}, {i}}}," for array, i in ports),
            *("};", f"run_table((vec *)scratch, entries, ports, {sizes});"),
        ]
        yield _Loops(self, nest.axes).lines(table.rest, nest.stores - table.outputs.keys())


class _Loops:
    """One nest. Its last axis fills the lanes; without axes, all lanes hold the same."""

    def __init__(self, kernel: _Writer, axes: Axes, vectors: int = 1) -> None:
        self.kernel, self.axes, self.vectors, self.vector = kernel, axes, vectors, 0
        self.width = kernel.size(axes[-1:])
        self.is_ragged = bool(axes) and self.width % kernel.lanes != 0
        self.pointers: dict[str, str] = {}
        self.names: dict[tuple[Expr, int], str] = {}
        self.body: list[str] = []
        self.first: dict[Expr, str] = {}
        self.before: list[list[str]] = [[] for _ in axes]
        self.after: list[list[str]] = [[] for _ in axes]

    def lines(self, steps: list[Step], stores: set[Expr]) -> list[str]:
        self.kernel.compiled += len(steps)
        for step in steps:
            for self.vector in range(self.vectors):  # noqa: B020
                self._step(step, stores)
        lines = self.body
        for depth, axis in reversed(list(enumerate(self.axes))):
            extent, is_last = self.kernel.extents[axis], depth + 1 == len(self.axes)
            stride = self.vectors * self.kernel.lanes if is_last else 1
            loop = f"for (int64_t j{depth} = 0; j{depth} < {extent}; j{depth} += {stride}) {{"
            count = [f"const int n = smaller(LANES, {extent} - j{depth});"] if is_last and self.is_ragged else []
            lines = [*self.before[depth], loop, *count, *lines, "}", *self.after[depth]]
        pointers = [f"real *const {name} = {text};" for text, name in self.pointers.items()]
        return [*self.first.values(), "for (int64_t i = 0; i < count; i++) {", *pointers, *lines, "}"]

    def _step(self, step: Step, stores: set[Expr]) -> None:
        value, op = step.value, step.value.op
        args = [self.read(arg) for arg in step.args]

        def plus(total: str) -> str:
            return f"vfma({args[0]}, {args[1]}, {total})" if step.fused else f"{args[0]} + {total}"

        if op == "write":
            self.store(self._buffer(len(self.kernel.buffers) + value.attr, Domain.EDGE), value.axes, args[0])
        elif op == "sum":
            area, start = self.kernel.sums[value.attr]
            row = f" + (block->items[{area}][i] - block->first[{area}]) * WIDTH{area}" if area < 2 else ""
            at = f"{self._pointer(f'block->sums[{area}]{row}')} + {start}"
            self.store(at, value.axes, plus(self._load(at, value.axes)))
        elif op == "fold":
            array, at = self.kernel.array(value, value.axes), self.scratch(value, value.axes)
            self.first[value] = f"memset({array}, 0, count * {self.kernel.size(value.axes)} * sizeof(real));"
            if self.axes[-1] in value.axes:
                return self.store(at, value.axes, plus(self._load(at, value.axes)))
            depth, total = sum(axis <= last for axis in self.axes for last in value.axes[-1:]), f"s{len(self.first)}"
            if not self.vector:
                self.before[depth].append(f"vec {total} = vsplat(0);")
                self.after[depth].append(f"*({self._at(at, value.axes)}) += vlanes_sum({total});")
            self.body.append(
                f"{total} = {f'vkeep_first(n, {plus(total)}, {total})' if self.is_ragged else plus(total)};"
            )
        else:
            text = plus(args[2]) if step.fused else self.read(value) if op == "operand" else _formula(value, args)
            self.names[value, self.vector] = name = f"v{len(self.names)}"
            self.body.append(f"const vec {name} = {text};")
            if value in stores and op not in RESULTS:
                self.store(self.scratch(value, value.axes), value.axes, name)
        return None

    def read(self, value: Expr) -> str:
        if (value, self.vector) in self.names or value.op == "const":
            return self.names.get((value, self.vector)) or literal(const_value(value))
        if value.op == "operand":
            return self._load(self._buffer(self.kernel.buffers[value], value.domain), value.axes)
        return self._load(self.scratch(value, value.axes), value.axes)

    def scratch(self, key: object, axes: Axes) -> str:
        row = self._pointer(f"scratch + i * {self.kernel.size(axes)}")
        return self.kernel.array(key, axes).replace("scratch", row)

    def _buffer(self, index: int, domain: Domain) -> str:
        item = 2 if domain is Domain.EDGE else self.kernel.areas.index(domain)
        row = "" if domain is Domain.PARAM else f" + block->items[{item}][i] * call->strides[{index}]"
        return self._pointer(f"(real *)call->buffers[{index}]{row}")

    def _pointer(self, text: str) -> str:
        return self.pointers.setdefault(text, f"p{len(self.pointers)}")

    def _at(self, pointer: str, axes: Axes) -> str:
        steps = [f"j{self.axes.index(axis)} * {self.kernel.size(axes[i + 1 :])}" for i, axis in enumerate(axes)]
        ahead = [str(self.vector * self.kernel.lanes)] if self.vector and self.axes[-1] in axes else []
        return " + ".join([pointer, *steps, *ahead])

    def _load(self, pointer: str, axes: Axes) -> str:
        at = self._at(pointer, axes)
        if not axes or self.axes[-1] not in axes:
            return f"vload_splat_real({at})"
        return f"vload_part_real({at}, n)" if self.is_ragged else f"vload_real({at})"

    def store(self, pointer: str, axes: Axes, vector: str) -> None:
        kind, count = ("first_real", "") if not axes else ("part_real", ", n") if self.is_ragged else ("real", "")
        self.body.append(f"vstore_{kind}({self._at(pointer, axes)}, {vector}{count});")


def _formula(value: Expr, args: list[str]) -> str:
    if value.op in IDENTITIES or value.op == "const":
        return args[0] if args else literal(const_value(value))
    if value.op == "where":
        return "vselect(vne({}, vsplat(0)), {}, {})".format(*args)
    call = f"v{value.op}({', '.join(args)})"
    if value.op in COMPARISONS:
        return f"vselect({call}, vsplat(1), vsplat(0))"
    return OPERATORS[value.op].format(*args) if value.op in OPERATORS else call
