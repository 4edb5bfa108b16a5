"""Order the work on a block of edges: matrix products, and between them as few loop nests as possible."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from fusedgnn.program.expr import IDENTITIES, TRANSCENDENTAL, Axes, Expr, walk
from fusedgnn.program.sums import RESULTS

PRODUCTS = ("product", "outer")
_LEAVES = ("operand", "const")
_COSTLY = TRANSCENDENTAL | {"div", "sqrt"}


class Step(NamedTuple):
    """If it is `fused`, its first two arguments are multiplied, and the product takes their place."""

    value: Expr
    args: tuple[Expr, ...]
    fused: bool = False


@dataclass
class Nest:
    """Straight-line code within loops over the block's edges and some axes. It reads all else from memory."""

    axes: Axes
    values: list[Expr]
    stores: set[Expr]

    def steps(self) -> list[Step]:
        uses = Counter(source(arg) for value in self.values for arg in value.args)
        fusable = {v for v in self.values if v.op == "mul" and uses[v] == 1 and v not in self.stores}
        steps: dict[Expr, Step] = {}
        for value in self.values:
            args = tuple(map(source, value.args))
            adds = value.op in ("add", "sum", "fold")
            if product := next((arg for arg in reversed(args) if adds and arg in fusable), None):
                rest = [arg for arg in args if arg is not product]
                steps[value] = Step(value, (*steps.pop(product).args, *rest), True)
            else:
                steps[value] = Step(value, args)
        return _in_few_registers(steps)


def source(value: Expr) -> Expr:
    """What is read in the value's place."""
    return source(value.args[0]) if value.op in IDENTITIES else value


def _home(value: Expr) -> Axes:
    return value.args[0].axes if value.op == "fold" else value.axes


def _reads(value: Expr) -> list[Expr]:
    """A product takes whole items from scratch memory, and its weight from elsewhere."""
    if value.op in PRODUCTS:
        return list(value.args[: 1 + (value.op == "outer")])
    return [arg for arg in map(source, value.args) if arg.op not in _LEAVES]


def in_order(results: list[Expr]) -> list[Nest | Expr]:
    """The nest with the most work waits until nothing else can run, and so is seldom cut in two."""
    nodes = walk(results)
    reads = {value: _reads(value) for value in nodes}
    waiting = {value for value in nodes if value.op in (*RESULTS, *PRODUCTS, "fold")}
    for value in reversed(nodes):
        if value.op not in IDENTITIES or value in waiting:
            waiting.update(arg for arg in reads[value] if value.op in PRODUCTS or arg.axes != _home(value))
    homes = Counter(_home(value) for value in nodes if value.op not in PRODUCTS)
    order: list[Nest | Expr] = []
    done: set[Expr] = set()
    costly: dict[Expr, Nest] = {}

    def ready(axes: Axes) -> list[Expr]:
        within: dict[Expr, None] = {}
        for value in nodes:
            is_due = value not in done and value.op not in PRODUCTS and _home(value) == axes
            if is_due and all(arg in done or (arg in within and arg.op != "fold") for arg in reads[value]):
                within[value] = None
        return [value for value in within if value in waiting]

    while waiting:
        roots = [v for v in nodes if v in waiting and v.op in PRODUCTS and done.issuperset(reads[v])]
        order += roots
        if not roots:
            roots = next(filter(None, map(ready, sorted(homes, key=homes.__getitem__))))
            needed = set(roots)
            for value in reversed(nodes):
                for arg in reads[value] if value in needed else ():
                    if arg in costly:
                        costly[arg].stores.add(arg)
                    elif arg not in done:
                        needed.add(arg)
            stores = {root for root in roots if root.op not in RESULTS}
            order.append(nest := Nest(_home(roots[0]), [value for value in nodes if value in needed], stores))
            costly.update({value: nest for value in needed if value.op in _COSTLY})
        waiting.difference_update(roots)
        done.update(roots)
    return order


def _in_few_registers(steps: dict[Expr, Step]) -> list[Step]:
    """As given, but a value's last user follows as soon as it can."""
    inner = {
        value: {arg: None for arg in step.args if arg in steps and arg is not value} for value, step in steps.items()
    }
    users: dict[Expr, dict[Expr, None]] = defaultdict(dict)
    for value, args in inner.items():
        for arg in args:
            users[arg][value] = None
    done: dict[Expr, Step] = {}
    stack = list(reversed(steps))
    while stack:
        if (value := stack.pop()) in done or not all(arg in done for arg in inner[value]):
            continue
        done[value] = steps[value]
        for arg in inner[value]:
            del users[arg][value]
        stack += [user for each in (*inner[value], value) if len(users[each]) == 1 for user in users[each]]
    return list(done.values())
