"""C for one loop nest."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from fusedgnn.codegen.c.blocks import Code, Term, Text, fill, plus, product
from fusedgnn.codegen.c.nests import Area, LoopOrder, Nest
from fusedgnn.codegen.c.tiles import Slot, outer_indices, row_tiles, tiles
from fusedgnn.codegen.c.values import Place, Values, literal, size
from fusedgnn.codegen.c.variant import Variant
from fusedgnn.program.expr import NEUTRAL, TRANSCENDENTAL, Axes, Axis, Expr

# A tile's straight-line code is kept to about this many operations: more only spills registers and compiles slowly.
_TILE_OPERATIONS = 96
_TRANSCENDENTAL_OPERATIONS = 16

_ID_BYTES_AHEAD = 1024
_BLOCK_BYTES = 16  # see csrc/simd/horizontal.h
_SHORT_FOLD_VECTORS = 8  # beside more, the sum across lanes costs little


def summed_outputs(order: LoopOrder) -> list[int]:
    """The outputs that every row adds to, through partial sums."""
    return [i for i, output in enumerate(order.program.outputs) if output.op in ("total", "scatter", "outer")]


def packed_sizes(order: LoopOrder, extents: Mapping[Axis, Term]) -> list[Term]:
    """The room for each weight of a product, in whole panels."""
    shapes = [(size(depth, extents), size(_without(weight.axes, depth), extents)) for weight, depth in order.weights]
    return [fill("({} + PANEL - 1) / PANEL * PANEL * {}", columns, depth) for depth, columns in shapes]


def packing(order: LoopOrder, variant: Variant, extents: Mapping[Axis, Term]) -> Iterator[str]:
    for i, (weight, axes) in enumerate(order.weights):
        depth, columns = size(axes, extents), size(_without(weight.axes, axes), extents)
        strides = (columns, 1) if weight.axes[0] in axes else (1, depth)
        into, buffer = plus("t->packed", *packed_sizes(order, extents)[:i]), order.program.operands.index(weight)
        assert variant.storage[buffer] == "real"
        yield f"fg_pack({into}, call->buffers[{buffer}], {depth}, {strides[0]}, {columns}, {strides[1]})"


def _without(axes: Axes, others: Axes) -> Axes:
    return tuple(axis for axis in axes if axis not in others)


class NestWriter:
    def __init__(self, nest: Nest, order: LoopOrder, variant: Variant, prefetched: frozenset[Expr]) -> None:
        self.nest = nest
        self.order = order
        self.variant = variant
        self.code = Code()
        self.values = Values(self.code, order, variant, prefetched)
        self.reductions = [value for value in nest.values if value.op == "reduce"]

    def write(self) -> list[str]:
        getattr(self, f"_{self.nest.kind.name.lower()}")()
        return self.code.lines

    def _tile_vectors(self) -> int:
        reads = [value for value in self.order.reads(self.nest) if self.order.per_edge(value) == self.nest.per_edge]
        work = sum(_TRANSCENDENTAL_OPERATIONS if value.op in TRANSCENDENTAL else 1 for value in reads if value.wide)
        accumulators = (self.variant.target.registers // 2) // max(len(self.reductions), 1)
        most = min(self.variant.tile, accumulators, _TILE_OPERATIONS * self.variant.tile // 8 // max(work, 1))
        across = self.values.extents[self.nest.axes[-1]] if self.nest.axes else 1
        if not (self.variant.extents and isinstance(across, int)):  # the smaller tiles are compiled too
            most = min(
                most, 1 if not self.nest.per_edge else 8 if self.reductions and work <= 4 else 4 if work <= 12 else 2
            )
        return 1 << max(most, 1).bit_length() - 1

    def _tiles(self, axes: Axes, fixed: Mapping[Axis, Term]) -> Iterator[list[Slot]]:
        return tiles(self.code, axes, self.values.extents, self.variant.lanes, self._tile_vectors(), fixed)

    @contextmanager
    def _rows(self) -> Iterator[None]:
        with self.code.loop("r", "first", "last") as row:
            self.values.place = Place(row)
            yield

    @contextmanager
    def _edges(self, grouped: Sequence[tuple[Expr, Slot, Text]] = ()) -> Iterator[None]:
        """The current row's edges that lie in the block; in a nest over rows, just the row."""
        row = self.values.place.row
        assert row is not None
        if not self.nest.per_edge:
            yield
            return
        start = self.code.let("const int64_t", "start", fill("larger(offsets[{}], begin)", row))
        stop = self.code.let("const int64_t", "stop", fill("smaller(offsets[{} + 1], end)", row))
        if grouped:
            start = self._add_in_groups(grouped, start, stop)
        with self.code.loop("e", start, stop) as edge:
            self.values.place = Place(row, edge)
            yield
        self.values.place = Place(row)

    def _add_in_groups(self, accumulators: Sequence[tuple[Expr, Slot, Text]], start: Text, stop: Text) -> Text:
        """A lone scalar sum waits on each addition, so four terms are added first. Gives the first edge left over."""
        values, row = self.values, self.values.place.row
        rest = self.code.let("const int64_t", "rest", fill("{1} - ({1} - {0}) % FG_GROUP", start, stop))
        with self.code.loop("e", start, rest, 4) as edge:
            # At this pace the hardware's own prefetching of the ids falls behind.
            self.code.line(f"vprefetch((const char *)((uintptr_t)(neighbours + {edge}) + {_ID_BYTES_AHEAD}));")
            for value, slot, name in accumulators:
                terms = []
                for step in range(4):
                    values.place = Place(row, plus(edge, step))
                    terms.append(values.of(value.args[0], slot))
                self.code.line("{} += ({} + {}) + ({} + {});".format(name, *terms))
        return rest

    def _map(self) -> None:
        code, values, outputs = self.code, self.values, self.order.program.outputs
        inside = [i for i in self.nest.outputs if self.order.per_edge(outputs[i]) == self.nest.per_edge]
        after = [i for i in self.nest.outputs if i not in inside]
        lanes = self.variant.lanes
        for tile in row_tiles(code, self._rows, self.nest.axes, values.extents, lanes, self._tile_vectors()):
            accumulators = [(value, slot, self._start(value)) for value in self.reductions for slot in tile]
            if accumulators:
                with code.block("if (resume)"):
                    for value, slot, name in accumulators:
                        code.line(f"{name} = {values.load(values.scratch(value, Area.CARRY), value.axes, slot)};")
            scalar_sums = not (self.nest.axes or inside) and all(value.attr == "sum" for value in self.reductions)
            with self._edges(accumulators if scalar_sums else ()):
                for value, slot, name in accumulators:
                    code.line(f"{name} = {values.step(value, name, slot)};")
                for value in self.nest.values:
                    if value.op != "reduce":
                        self._store_value(value, tile)
                self._write_outputs(inside, tile)
            if accumulators:
                self._finish(accumulators, after, tile)

    def _start(self, reduction: Expr) -> Text:
        return self.code.variable("vec", reduction.attr, literal(NEUTRAL[reduction.attr]))

    def _finish(self, accumulators: list[tuple[Expr, Slot, Text]], outputs: list[int], tile: list[Slot]) -> None:
        code, values = self.code, self.values
        with code.block("if (finish)"):
            for value, slot, name in accumulators:
                values.known[value, slot] = code.local(name.text)
                if value in self.order.areas[Area.ROWS]:
                    code.line(values.store(values.scratch(value, Area.ROWS), value.axes, slot, name))
            self._write_outputs(outputs, tile)
            values.known.clear()
        with code.block("else"):
            for value, slot, name in accumulators:
                code.line(values.store(values.scratch(value, Area.CARRY), value.axes, slot, name))

    def _store_value(self, value: Expr, tile: list[Slot]) -> None:
        code, values = self.code, self.values
        if value.op == "fold":  # over outer axes, as in a matrix product: each lane has its own sum
            results = [self._start(value) for _ in tile]
            folded = tuple(axis for axis in value.args[0].axes if axis not in value.axes)
            for index in outer_indices(code, folded, values.extents):
                for slot, name in zip(tile, results, strict=True):
                    inner = Slot({**slot.index, **index}, slot.across, slot.count, slot.column)
                    code.line(f"{name} = {values.step(value, name, inner)};")
        else:
            results = [values.compute(value, slot) for slot in tile]
        for slot, result in zip(tile, results, strict=True):
            code.line(values.store(values.scratch(value), value.axes, slot, result))

    def _write_outputs(self, outputs: list[int], tile: list[Slot]) -> None:
        code, values, program = self.code, self.values, self.order.program
        for index in outputs:
            output, buffer = program.outputs[index], len(program.operands) + index
            if output.op in ("total", "scatter"):
                self._add_to_partial(output, summed_outputs(self.order).index(index), tile)
                continue
            storage = self.variant.storage[buffer]
            pointer = values.item(buffer, output.domain, storage)
            results = [(slot, values.of(output, slot)) for slot in tile]
            streams = output.wide and storage == "real" and not self.order.per_edge(output)
            if streams:
                with code.block("if (stream)"):
                    for slot, result in results:
                        code.line(f"vstream_real({plus(pointer, values.offset(output.axes, slot))}, {result});")
            with code.block("else" if streams else ""):
                for slot, result in results:
                    code.line(values.store(pointer, output.axes, slot, result, storage))

    def _add_to_partial(self, output: Expr, number: int, tile: list[Slot]) -> None:
        values = self.values
        pointer = self.code.let("real *", "partial", Text(f"t->partials[{number}]"))
        if output.op == "scatter":
            row = product(values.table_row(output.args[1]), size(output.axes, values.extents))
            pointer = self.code.let("real *", "at", fill("{}", plus(pointer, row)))
        for slot in tile:
            total = f"{values.load(pointer, output.axes, slot)} + {values.of(output.args[0], slot)}"
            self.code.line(values.store(pointer, output.axes, slot, total))

    def _contract(self) -> None:
        """Each result is first a vector of partial sums. Several of those are summed across their lanes together."""
        folds, extents = self.nest.values, self.values.extents
        kept, group = folds[0].axes, _BLOCK_BYTES * 8 // self.variant.bits
        count, depth = extents[kept[-1]] if kept else 1, size(_without(self.nest.axes, kept), extents)
        is_short = isinstance(depth, int) and depth <= _SHORT_FOLD_VECTORS * self.variant.lanes
        if is_short and isinstance(count, int) and count % group == 0 and all(fold.attr == "sum" for fold in folds):
            self._contract_in_groups(count, group)
        else:
            self._contract_by_queue()

    def _contract_in_groups(self, count: int, group: int) -> None:
        """Results of one item, such as its heads, which then never leave the registers."""
        code, values, folds = self.code, self.values, self.nest.values
        *outer, last = kept = folds[0].axes
        with self._rows(), self._edges():
            for index in outer_indices(code, tuple(outer), values.extents):
                with code.loop("i", 0, count, group) as first:
                    partials = [self._partial_sums({**index, last: plus(first, i)}) for i in range(group)]
                    for fold, names in zip(folds, zip(*partials, strict=True), strict=True):
                        at = plus(values.scratch(fold), values.offset(kept, Slot({**index, last: first})))
                        code.line(f"vgroup_sums({at}, (vec[]){{{', '.join(map(str, names))}}});")

    def _contract_by_queue(self) -> None:
        code, values, folds = self.code, self.values, self.nest.values
        values.place = Place("first")
        queues = [f"queue{i}" for i in range(len(folds))]
        for queue, fold in zip(queues, folds, strict=True):
            code.line(f"vec {queue}_room[LANES];")
            code.line(f"fg_queue {queue} = {{{queue}_room, {values.scratch(fold)}, 0}};")
        with self._rows(), self._edges():
            for index in self._each_index(folds[0].axes):
                for queue, fold, name in zip(queues, folds, self._partial_sums(index), strict=True):
                    put = f"queue_sum(&{queue}, {name});"
                    code.line(put if fold.attr == "sum" else f"*{queue}.out++ = vlanes_{fold.attr}({name});")
        for queue in queues:
            code.line(f"queue_flush(&{queue});")

    def _partial_sums(self, index: Mapping[Axis, Term]) -> list[Text]:
        folds = self.nest.values
        sums = [self._start(fold) for fold in folds]
        for tile in self._tiles(_without(self.nest.axes, folds[0].axes), index):
            for slot in tile:
                for fold, name in zip(folds, sums, strict=True):
                    step = self.values.step(fold, name, slot)
                    if slot.count is not None:
                        step = f"vkeep_first({slot.count}, {step}, {name})"
                    self.code.line(f"{name} = {step};")
        return sums

    def _each_index(self, axes: Axes) -> Iterator[dict[Axis, Term]]:
        """Loop over `axes`, unrolled where the whole item fits a tile, so that row operands stay in registers."""
        extents = self.values.extents
        item = size(self.nest.axes, extents)
        if len(axes) == 1 and isinstance(item, int) and item <= self._tile_vectors() * self.variant.lanes:
            count = extents[axes[0]]
            assert isinstance(count, int)
            if count <= 8:
                return ({axes[0]: i} for i in range(count))
        return outer_indices(self.code, axes, extents)

    def _product(self) -> None:
        values, extents = self.values, self.values.extents
        for value in self.nest.values:
            (a, weight), batch = value.args, _without(value.args[0].axes, value.attr)
            packed = plus(
                "t->packed", *packed_sizes(self.order, extents)[: self.order.weights.index((weight, value.attr))]
            )
            left = f"{values.scratch(a)}, {product('(end - begin)', size(batch, extents))}, {size(value.attr, extents)}"
            columns = size(_without(value.axes, batch), extents)
            self.code.line(f"fg_multiply({values.scratch(value)}, {left}, {packed}, {columns});")

    def _outer(self) -> None:
        values, extents = self.values, self.values.extents
        for index in self.nest.outputs:
            output = self.order.program.outputs[index]
            (a, b), rows = output.args, output.attr
            left, right = (
                f"{values.scratch(a)}, {size(rows, extents)}",
                f"{values.scratch(b)}, {size(output.axes[len(rows) :], extents)}",
            )
            depth = product("(end - begin)", size(_without(a.axes, rows), extents))
            self.code.line(
                f"fg_add_outer(t->partials[{summed_outputs(self.order).index(index)}], {left}, {right}, {depth});"
            )

    def _flat(self) -> None:
        code, values = self.code, self.values
        count = product("(end - begin)", size(self.nest.axes, values.extents))
        with code.loop("f", 0, count, self.variant.lanes) as element:
            values.place = Place(flat=element)
            for value in self.nest.values:
                code.line(f"vstore_real({values.scratch(value)}, {values.compute(value, Slot({}))});")
