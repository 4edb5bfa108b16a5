"""C for the value of an expression at one vector of one edge or row."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from fusedgnn.codegen.c.blocks import Code, Term, Text, fill, plus, product
from fusedgnn.codegen.c.nests import Area, LoopOrder
from fusedgnn.codegen.c.tiles import Slot
from fusedgnn.codegen.c.variant import Variant
from fusedgnn.program.expr import COMPARISONS, IDENTITIES, Axes, Axis, Domain, Expr, const_value

OPERATORS = {"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}"}
_STEPS = {"sum": "{} + {}", "prod": "{} * {}", "max": "vmax({}, {})", "min": "vmin({}, {})"}
_CACHE_LINE = 64
_ROWS_AHEAD = 3


def literal(number: float) -> str:
    if math.isfinite(number):
        return f"vsplat((real){number!r})"
    return 'vsplat(__builtin_nan(""))' if math.isnan(number) else f"vsplat({'-' * (number < 0)}__builtin_inf())"


def size(axes: Axes, extents: Mapping[Axis, Term]) -> Term:
    return product(*(extents[axis] for axis in axes))


@dataclass
class Place:
    """Where in the loops the code stands: positions of the row and of the edge in the layout."""

    row: Term | None = None
    edge: Term | None = None
    flat: Term | None = None  # in a flat nest, the element within the block


class Values:
    """Writes loads, stores and arithmetic for one nest. `prefetched` holds the operands that earlier nests fetch."""

    def __init__(self, code: Code, order: LoopOrder, variant: Variant, prefetched: frozenset[Expr]) -> None:
        self.code = code
        self.order = order
        self.variant = variant
        self.prefetched = prefetched
        self.place = Place()
        self.extents: dict[Axis, Term] = {
            axis: (variant.extents and variant.extents[i]) or Text(f"n{i}") for i, axis in enumerate(order.program.axes)
        }
        self.known: dict[tuple[Expr, Slot], Text] = {}  # accumulators, which stand for their reductions
        self._memo: dict[tuple[object, ...], Text] = {}

    def of(self, value: Expr, slot: Slot) -> Text:
        if value in self.order.stored:
            return self.known.get((value, slot)) or self._load_scratch(value, slot)
        return self.compute(value, slot)

    def compute(self, value: Expr, slot: Slot) -> Text:
        key = (value, slot, self.place.edge)
        if key not in self._memo:
            self._memo[key] = self._compute(value, slot)
        return self._memo[key]

    def _compute(self, value: Expr, slot: Slot) -> Text:
        op, args = value.op, value.args
        if op in IDENTITIES:
            return self.of(args[0], slot)
        if op in ("operand", "lookup"):
            return self._load_operand(value, slot)
        if op == "const":
            text = Text(literal(const_value(value)))
        elif op == "degree":
            text = fill("vsplat((real)(offsets[{0} + 1] - offsets[{0}]))", self._row())
        elif op == "uniform":
            text = self._uniform(value, slot)
        elif op == "where":
            text = fill("vselect({}, {}, {})", self._mask(args[0], slot), *(self.of(arg, slot) for arg in args[1:]))
        elif op in COMPARISONS:
            text = fill("vselect({}, vsplat(1), vsplat(0))", self._compare(value, slot))
        else:
            pattern = OPERATORS.get(op) or f"v{op}({', '.join('{}' for _ in args)})"
            text = fill(pattern, *(self.of(arg, slot) for arg in args))
        return self.code.let("const vec", op, text)

    def step(self, reduction: Expr, accumulator: Text, slot: Slot) -> str:
        """The accumulator of a `reduce` or a `fold` after one more term."""
        (term,) = reduction.args
        if reduction.attr == "sum" and term.op == "mul" and (reduction.op == "fold" or term not in self.order.stored):
            return f"vfma({self.of(term.args[0], slot)}, {self.of(term.args[1], slot)}, {accumulator})"
        return _STEPS[reduction.attr].format(accumulator, self.of(term, slot))

    def _compare(self, value: Expr, slot: Slot) -> Text:
        return self.code.let(
            "const vmask", "mask", fill(f"v{value.op}({{}}, {{}})", *(self.of(a, slot) for a in value.args))
        )

    def _mask(self, condition: Expr, slot: Slot) -> Text:
        if condition.op in COMPARISONS and condition not in self.order.stored:
            return self._compare(condition, slot)
        return self.code.let("const vmask", "mask", fill("vne({}, vsplat(0))", self.of(condition, slot)))

    def _uniform(self, value: Expr, slot: Slot) -> Text:
        seed = self.code.let("const int64_t", "seed", fill("*{}", self._item(value.args[0])))
        key = self.code.let("const uint32_t", "key", fill("random_key({}, {})", seed, self._index(Domain.EDGE)))
        drawn = fill("vuniform({} + {}u, (uint32_t)({}))", key, value.attr, self.offset(value.axes, slot))
        return drawn if slot.across in value.axes else fill("vsplat(vfirst({}))", drawn)

    # Addresses

    def offset(self, axes: Axes, slot: Slot) -> Term:
        """Where the slot lies within an item."""
        return plus(*(product(slot.index[axis], size(axes[i + 1 :], self.extents)) for i, axis in enumerate(axes)))

    def _row(self) -> Term:
        assert self.place.row is not None
        return self.place.row

    def _index(self, domain: Domain, ahead: bool = False) -> Term:
        """The item of a domain at the current place, or some edges or rows ahead of it."""
        if domain is self.order.side and ahead:
            pattern = "row_ids ? row_ids[smaller({0} + {1}, last - 1)] : {0} + {1}"
            return self.code.let("const int64_t", "next", fill(pattern, self._row(), _ROWS_AHEAD))
        if domain is self.order.side:
            return self.code.let("const int64_t", "node", fill("row_ids ? row_ids[{0}] : {0}", self._row()))
        assert self.place.edge is not None
        edge = fill("{} + ahead", self.place.edge) if ahead else self.place.edge
        pattern = "edge_ids ? edge_ids[{0}] : {0}" if domain is Domain.EDGE else "neighbours[{0}]"
        return self.code.let("const int64_t", "soon" if ahead else "item", fill(pattern, edge))

    def item(self, buffer: int, domain: Domain, ctype: str, index: Term | None = None) -> Text:
        """A pointer to the current item of a buffer."""
        base = self.code.let(f"{ctype} *", f"buffer{buffer}", Text(f"call->buffers[{buffer}]"))
        if domain is Domain.PARAM:
            return base
        stride = size((*self.order.program.operands, *self.order.program.outputs)[buffer].axes, self.extents)
        if not self.variant.contiguous:
            stride = self.code.let("const int64_t", "stride", Text(f"call->strides[{buffer}]"))
        return self.code.let(f"{ctype} *", "at", fill("{} + {} * {}", base, index or self._index(domain), stride))

    def _item(self, operand: Expr, index: Term | None = None) -> Text:
        buffer = self.order.program.operands.index(operand)
        return self.item(buffer, operand.domain, f"const {self.variant.storage[buffer]}", index)

    def table_row(self, index: Expr) -> Text:
        return self.code.let("const int64_t", "kind", fill("*{}", self._item(index)))

    def scratch(self, value: Expr, area: Area | None = None) -> Text:
        """A pointer to the current item of a stored value."""
        areas = self.order.areas
        area = area or next(area for area in (Area.ROWS, Area.KEPT, Area.BLOCK) if value in areas[area])
        before = plus(*(size(other.axes, self.extents) for other in areas[area][: areas[area].index(value)]))
        items = 1 if area is Area.CARRY else f"t->{area}_items"
        array = self.code.let("real *", area, fill("{}", plus(f"t->{area}", product(items, before))))
        if area is Area.CARRY:
            return array
        if area is Area.ROWS:
            position = fill("({} - first)", self._row())
        else:
            edge = "begin" if self.place.edge is None else self.place.edge
            position = fill("({} - {})", edge, "origin" if area is Area.KEPT else "begin")
        item = plus(array, product(position, size(value.axes, self.extents)), self.place.flat or 0)
        return self.code.let("real *", "at", fill("{}", item))

    # Memory

    def load(self, pointer: Text, axes: Axes, slot: Slot, storage: str = "real") -> Text:
        at = plus(pointer, self.offset(axes, slot))
        if slot.across not in axes:
            return fill("vload_splat_{}({})", storage, at)
        if slot.count is None:
            return fill("vload_{}({})", storage, at)
        return fill("vload_part_{}({}, {})", storage, at, slot.count)

    def store(self, pointer: Text, axes: Axes, slot: Slot, vector: Term, storage: str = "real") -> str:
        at = plus(pointer, self.offset(axes, slot))
        if not axes:
            return f"vstore_first_{storage}({at}, {vector});"
        if slot.count is None:
            return f"vstore_{storage}({at}, {vector});"
        return f"vstore_part_{storage}({at}, {vector}, {slot.count});"

    def _load_scratch(self, value: Expr, slot: Slot) -> Text:
        pointer = self.scratch(value)
        flat = self.place.flat is not None
        return self.code.let(
            "const vec", "kept", fill("vload_real({})", pointer) if flat else self.load(pointer, value.axes, slot)
        )

    def _load_operand(self, value: Expr, slot: Slot) -> Text:
        operand = value.args[0] if value.op == "lookup" else value
        pointer = self._item(operand, self.table_row(value.args[1]) if value.op == "lookup" else None)
        storage = self.variant.storage[self.order.program.operands.index(operand)]
        # Among the gathers' misses, the hardware does not follow the rows' own features either.
        is_wide_row = value.wide and value.domain is self.order.side and self.place.edge is not None
        misses = self.order.per_edge(value) or is_wide_row
        if self.variant.prefetch and value is operand and misses and value not in self.prefetched:
            self._prefetch(operand, slot, storage)
        return self.code.let("const vec", "load", self.load(pointer, value.axes, slot, storage))

    def _prefetch(self, operand: Expr, slot: Slot, storage: str) -> None:
        offsets: list[Term] = [0]
        if operand.wide and slot.across in operand.axes:
            start = self.offset(operand.axes, slot)
            vector_bytes = self.variant.target.vector_bytes if storage == "real" else 2 * self.variant.lanes
            offsets = [start] if slot.column * vector_bytes % _CACHE_LINE == 0 else []
            if slot.count is not None:  # such rows straddle cache lines
                offsets.append(plus(start, slot.count, -1))
        for offset in offsets:
            soon = self._item(operand, self._index(operand.domain, ahead=True))
            in_order = operand.domain is Domain.EDGE and not operand.wide  # the hardware follows so thin a stream
            self.code.once(fill("{}vprefetch({});", "if (edge_ids) " if in_order else "", plus(soon, offset)))
