"""Which pending values get a tensor, which of those one kernel computes, and over which ends."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

from fusedgnn.capture import contractions
from fusedgnn.capture.regime import Regime
from fusedgnn.capture.values import GATHER, INPUT, SCATTER, End, Layout, Value, gathers, pending, target_of
from fusedgnn.tape import costs


def is_for_torch(value: Value) -> bool:
    """Views and work per node are done as the code did them, and so is whatever torch would not lay out in order."""
    call, domain = value.call, value.node.domain
    if value.base or call.is_opaque or domain == "looped" or value.layout is not Layout.IN_ORDER:
        return True
    return call.name != SCATTER if domain == "row" else call.name in (GATHER, INPUT) and not call.arguments


def to_store(wanted: list[Value], live: list[Value], by_torch: Callable[[Value], bool]) -> set[Value]:
    """The wanted values, the live ones that they are made from, and those that would repeat their products."""
    stored: set[Value] = set()
    while wanted:
        while wanted:
            if (value := wanted.pop()).call and value not in stored:
                stored.add(value)
                wanted += value.call.arguments if by_torch(value) else ()
        cone = set(pending(stored))
        for value in set(live) - stored:
            own = cone.intersection(pending([value], until=stored))
            is_costly = any(each.call.name in costs.PRODUCTS for each in pending(own))
            if value.root in cone or (own and (is_costly or value.is_per_node)):
                wanted.append(value)
    return stored


def first_group(ready: list[Value]) -> list[Value]:
    """The first value, and those that share its work. Results that share no history in stock stay apart here too."""
    group, rest = ready[:1], {value: pending([value]) for value in ready[1:]}
    shared = set(cone := pending(group))
    target = target_of(cone)
    while True:
        learns = any(value.learns for value in group)
        for value, cone in rest.items():
            common, own = shared.intersection(cone), target_of(cone)
            is_related = any(each.learns for each in common) if learns and value.learns else bool(common)
            if is_related and (target is None or own in (None, target)):
                break
        else:
            return sorted(group, key=lambda value: value.serial)
        group.append(value)
        shared.update(rest.pop(value))
        target = target or own


def share_the_target(cone: list[Value]) -> None:
    """A gather by the targets' ids from a table with more rows than there are targets needs only the first rows."""
    target = target_of(cone)
    for call in [value.call for value in cone if value.call.name == GATHER and not value.call.flat] if target else ():
        table, end, wraps = call.args
        if target and type(table) is not Value and end.ids is target.ids is not None and end.rows > target.rows:
            call.args = table[: target.rows], target, wraps


def choose_ends(cone: list[Value], given: dict[End, tuple[End, End, object]], regime: Regime) -> dict[str, End]:
    """The indices with the most to gather are the ends. Any other is a look-up."""
    sizes: Counter[End] = Counter()
    for table, end in gathers(cone):
        sizes[end] += regime.estimate(table.numel())
    target, largest = target_of(cone), [end for end, _ in sizes.most_common()]
    named = next((given[end] for end in (target, *largest) if end in given), None)
    if named and target in (None, named[1]):
        return {"source": named[0], "target": named[1]}
    if target is None and largest:  # as the model's scatters have it, so that the same graph serves
        target = max(largest[:2], key=lambda end: (end.is_target, regime.estimate(end.original.storage_offset())))
    source = next((end for end in largest if end is not target), target)
    return {"source": source, "target": target} if source and target else {}


def over_two_ends(cone: list[Value], gather: Value) -> Value | None:
    """The last value that joins a gather with that of one other index. A kernel with those two ends can compute it."""
    for value in reversed(cone):
        own = pending([value])
        if gather not in own or is_for_torch(value) or len({end for _, end in gathers(own)}) != 2:
            continue
        if not any(each.is_per_node or each.call.name in costs.PRODUCTS for each in own):
            return value
    return None


def loss(cone: list[Value], outputs: list[Value], regime: Regime, ignores_sizes: bool) -> str | None:
    """None if the per-edge tensors that are never made outweigh a kernel's set-up. Else what to tell the user."""
    edges, names = outputs[0].edges, Counter(value.call.name for value in cone)
    if edges.contracts:
        return None if contractions.has_a_constant(cone) else ""
    if edges.is_chain:
        return "" if costs.CHAIN_STARTS.isdisjoint(names) else None
    if not (names[GATHER] or names[SCATTER] or names[INPUT] > 1):
        return ""
    is_unreduced_network = outputs[-1].lead and target_of(cone) is None and not costs.PRODUCTS.isdisjoint(names)
    if is_unreduced_network and len({end for _, end in gathers(cone)}) < 2:  # a batch of sequences, not a graph
        return ""
    if outputs[-1].layer:
        return None
    count, spared = regime.estimate(edges.count), _width(v for v in cone if v.base is None and v not in outputs)
    for value in cone if edges.device.type == "cpu" else ():
        if value.call.name == SCATTER and "scatter_reduce" in value.call.function.args:
            spared = max(spared, costs.spared_by_a_scatter(math.prod(value.node.shape)))
    if edges.modes.grad and not ignores_sizes and any(value.node.op == "linear" for value in cone):
        ends = {end for _, end in gathers(cone)}
        rows = [regime.estimate(end.rows) for end in (*ends, target_of(cone)) if end]
        if not costs.repeating_products_pays(count, rows, 0 if names[SCATTER] else len(ends)):
            return costs.too_few(count, f" for {min(rows, default=count)} nodes")
    if spared < 2 * _width(outputs):
        return "torch is as fast where most values per edge are returned or used again; keep fewer of them"
    pays = partial(costs.region_pays, regime.edges_for_costs(edges.count), spared, ignores_sizes)
    edges.is_lost |= not pays()
    return None if pays(is_recorded=regime.is_eager) else costs.too_few(count)


def _width(values: Iterable[Value]) -> int:
    return sum(math.prod(each.node.shape) for each in values if each.node.domain not in ("row", "param"))
