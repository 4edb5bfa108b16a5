"""Rewrites of the tape, in the order in which they run: see `REWRITES` at the end.

Each is a rule that is shown every node, arguments first, and gives a better node of the same shape and type, or None.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from itertools import groupby, pairwise

import numpy as np

from fusedgnn.program.functions import FUNCTIONS, REDUCERS
from fusedgnn.program.limits import MAX_OPERATIONS
from fusedgnn.tape import costs, nodes
from fusedgnn.tape.costs import NARROW_INPUT, Setting, multiplies_in_kernel
from fusedgnn.tape.form import ENDS, Node, Shape, TraceError, walk
from fusedgnn.tape.nodes import add, concatenate, linear, resized

Rule = Callable[[Node], Node | None]

# Each element of the result comes from the same position of the arguments.
_POSITIONWISE = frozenset({*FUNCTIONS, "cast", "narrowed", "expand", "softmax", "aggregate", "gather", "total"})
_MOST_RUNS = 16  # into which a slice may be cut


def rewritten(outputs: Sequence[Node], rule: Rule) -> tuple[Node, ...]:
    new: dict[Node, Node] = {}
    every = walk(outputs)
    if len(every) > MAX_OPERATIONS:
        raise TraceError(f"the function has {len(every)} operations; the limit is {MAX_OPERATIONS}")
    for old in every:
        args = tuple(new[arg] for arg in old.args)
        rebuilt = old if args == old.args else old.but(args=args)
        better = rule(rebuilt) or rebuilt
        assert (better.shape, better.dtype) == (old.shape, old.dtype), rule
        new[old] = better
    return tuple(new[output] for output in outputs)


def _picked_before_reshape(each: Node, dim: int, picked: Sequence[int]) -> Node | None:
    """The same elements from the argument of a reshape, if there they are all combinations of some positions."""
    (inner,), shape = each.args, resized(each.shape, dim, len(picked))
    before, after = math.prod(each.shape[:dim]), math.prod(each.shape[dim + 1 :])
    # The fewest dimensions of the argument that hold the one that is picked from.
    first = max(i for i in range(len(inner.shape)) if before % math.prod(inner.shape[:i]) == 0)
    last = min(i for i in range(first + 1, len(inner.shape) + 1) if after % math.prod(inner.shape[i:]) == 0)
    group, trailing = inner.shape[first:last], after // math.prod(inner.shape[last:])
    flat = np.arange(math.prod(group)).reshape(-1, each.shape[dim], trailing)[:, list(picked)]
    coordinates = np.unravel_index(flat.ravel(), group)
    sides = [axis.tolist() if len(group) == 1 else list(dict.fromkeys(axis.tolist())) for axis in coordinates]
    if np.array_equal(np.ravel_multi_index(np.ix_(*sides), group).ravel(), flat.ravel()):
        for at, side in enumerate(sides, first):
            inner = _sliced(inner, at, tuple(side))
        return nodes.reshape(inner, shape)
    runs = [tuple(run) for _, run in groupby(picked, lambda at: at * trailing // math.prod(group[1:]))]
    return concatenate([_sliced(each, dim, run) for run in runs], dim) if 1 < len(runs) <= _MOST_RUNS else None


def _picked_from_parts(joined: Node, picked: Sequence[int]) -> Node:
    cuts, parts = _seams(joined), []
    for i, run in groupby(picked, lambda at: bisect_right(cuts, at) - 1):
        parts.append(_sliced(joined.args[i], joined.attr, tuple(at - cuts[i] for at in run)))
    return concatenate(parts, joined.attr)


@lru_cache(maxsize=16384)  # there may be exponentially many paths to a shared value
def _sliced(each: Node, dim: int, picked: Sequence[int]) -> Node:
    plain = nodes.pick(each, dim, picked)
    if plain is each or plain.op != "slice":
        return plain
    op, args, attr, picked = each.op, list(each.args), each.attr, plain.attr[1]
    if (op, attr) == ("cat", dim) or op == "reshape":
        found = _picked_from_parts(each, picked) if op == "cat" else _picked_before_reshape(each, dim, picked)
        return nodes.expand(found or plain, plain.shape, each.domain)
    if op == "slice" and attr[0] == dim:
        return _sliced(args[0], dim, tuple(attr[1][at] for at in picked))
    if op == "dropout" and isinstance(picked, range) and picked.step == 1 and math.prod(each.shape[:dim]) == 1:
        args[0], attr = _sliced(args[0], dim, picked), (attr or 0) + picked.start * math.prod(each.shape[dim + 1 :])
    elif op in _POSITIONWISE or op in ("fold", "cat", "lookup"):
        back = len(each.shape) - dim
        for i, arg in enumerate(args):
            if len(arg.shape) >= back and arg.shape[-back] > 1:
                args[i] = _sliced(arg, len(arg.shape) - back, picked)
    elif op == "linear" and each.domain == "edge" and dim == len(each.shape) - 1:
        args[1:] = [_sliced(arg, 0, picked) for arg in args[1:]]
    elif op == "permute" or (op == "linear" and each.domain == "edge"):
        args[0] = _sliced(args[0], attr[dim] if op == "permute" else dim, picked)
    else:
        return plain
    return each.but(args=tuple(args), attr=attr, shape=plain.shape)


def push_slices_down(each: Node) -> Node | None:
    """A program cannot slice, but its operands can be views."""
    return _sliced(each.args[0], *each.attr) if each.op == "slice" else None


def _seams(each: Node) -> list[int]:
    return [sum(part.shape[each.attr] for part in each.args[:i]) for i in range(len(each.args) + 1)]


def _reshaped_parts(joined: Node, shape: Shape) -> Node | None:
    """A reshape keeps the parts apart if their dimension still begins one, and each fills whole steps of it."""
    before = math.prod(joined.shape[: joined.attr])
    dim = max((i for i in range(len(shape)) if math.prod(shape[:i]) == before), default=None)
    if dim is None:
        return None
    step = math.prod(resized(shape, dim, 1))
    if any(math.prod(part.shape) % step for part in joined.args):
        return None
    parts = [nodes.reshape(part, resized(shape, dim, math.prod(part.shape) // step)) for part in joined.args]
    return concatenate([rewritten([part], _narrowed_and_lifted)[0] for part in parts], dim)


def _is_joined(each: Node) -> bool:
    return each.op == "cat" and each.domain == "edge"


def _before_interleaving(each: Node) -> Node | None:
    """What follows `stack(...).flatten()` is done before the flattening, where the parts are still apart."""
    woven = next((arg for arg in each.args if arg.op == "reshape" and _is_joined(arg.args[0])), None)
    if woven is None or each.op not in _POSITIONWISE or each.op == "expand":
        return None
    if any(arg.shape != each.shape and math.prod(arg.shape) > 1 for arg in each.args):
        return None
    shape = woven.args[0].shape
    args = [
        nodes.reshape(arg, shape if arg.shape == each.shape else (1,) * len(shape)) if arg.shape else arg
        for arg in each.args
    ]
    unwoven = each.but(args=tuple(args), shape=shape)
    return nodes.reshape(lift_concatenations(unwoven) or unwoven, each.shape)


def lift_concatenations(each: Node) -> Node | None:
    """Nor can it concatenate: what follows a `cat` per edge is done to each part, until a product or the end."""
    joined = next(filter(_is_joined, each.args), None)
    if joined is None:
        return _before_interleaving(each)
    dim, cuts = joined.attr + len(each.shape) - len(joined.shape), _seams(joined)
    if each.op == "reshape":
        return _reshaped_parts(joined, each.shape)
    if each.op == "fold" and dim in each.attr[1]:
        combine = {"sum": "add", "prod": "mul"}.get(each.attr[0])
        # A maximum of maxima would share ties unevenly.
        if each.attr[0] in ("max", "min") and all(part.op == "detach" or not part.floating for part in joined.args):
            combine = each.attr[0]
        folds = [each.but(args=(part,), domain=part.domain) for part in joined.args]
        folds = [rewritten([fold], _narrowed_and_lifted)[0] for fold in folds] if combine else []
        return reduce(partial(nodes.call, combine), folds) if combine else None
    if each.op == "permute":
        return concatenate([nodes.permute(part, each.attr) for part in joined.args], each.attr.index(dim))
    across_rows = each.op == "linear" and dim < len(each.shape) - 1
    if each.op in _POSITIONWISE or each.op in ("fold", "dropout") or across_rows:
        parts = [_sliced(each, dim, range(start, stop)) for start, stop in pairwise(cuts)]
        if any(part.op == "slice" and part.args[0] is each for part in parts):
            return None
        return concatenate([rewritten([part], _narrowed_and_lifted)[0] for part in parts], dim)
    return None


def _narrowed_and_lifted(each: Node) -> Node | None:
    """A part may depend on one end alone, though the whole does not."""
    if (
        each.domain == "edge"
        and each.op == "expand"
        and each.args[0].shape == each.shape
        and each.args[0].domain in ENDS
    ):
        return each.args[0]
    if each.op in FUNCTIONS or each.op in ("cast", "fold", "reshape", "permute", "linear"):
        each = each.but(domain=nodes.join(each.args))
    return lift_concatenations(each) or each


def _with_bias(terms: list[Node], bias: Sequence[Node]) -> Node:
    """The sum of products. The bias goes with one that runs per node, if there is one."""
    terms.sort(key=lambda term: term.domain == "edge")
    return reduce(add, [linear(*terms[0].args, *bias), *terms[1:]])


def split_product_over_concatenation(each: Node) -> Node | None:
    """`W cat(a, b)` is `W1 a + W2 b`, and a part that depends on one end is multiplied once per node."""
    if each.op != "linear" or (each.args[0].op, each.args[0].attr) != ("cat", len(each.shape) - 1):
        return None
    joined, weight, *bias = each.args
    columns = [_sliced(weight, 1, range(start, stop)) for start, stop in pairwise(_seams(joined))]
    return _with_bias(list(map(linear, joined.args, columns)), bias)


def split_product_over_ends(each: Node) -> Node | None:
    """`W (a - b)` is `W a - W b`. That loses digits if a and b are large and close, so `apart` checks each call."""
    if each.op != "linear" or each.args[0].op not in ("add", "sub") or each.args[0].shape[-1] <= NARROW_INPUT:
        return None
    pair, weight, *bias = each.args
    first, second = pair.args
    if {first.domain, second.domain} != set(ENDS) or any(
        (x.shape, x.dtype) != (pair.shape, pair.dtype) for x in pair.args
    ):
        return None
    checked = first.but(op="apart", args=pair.args, attr=(pair.op, first.domain, second.domain))
    return _with_bias(
        [linear(checked, weight), linear(second, weight if pair.op == "add" else weight.then("neg"))], bias
    )


def merge_products(each: Node) -> Node | None:
    """`B (A x)` is `(B A) x`. Unless A narrows, that takes fewer multiplications even if `A x` is needed too."""
    if (each.op, each.domain, each.args and each.args[0].op) != ("linear", "edge", "linear"):
        return None
    (x, first, *inner), (_, second, *outer) = each.args[0].args, each.args
    if x.shape[-1] > first.shape[0] or not _has_one_full_type(each, x, first, second, *inner, *outer):
        return None
    bias = [linear(inner[0], second, *outer)] if inner else outer
    return linear(x, linear(second, nodes.permute(first, (1, 0))), *bias)


def _has_one_full_type(first: Node, *others: Node) -> bool:
    return first.floating and first.dtype.itemsize >= 4 and all(each.dtype is first.dtype for each in others)


def multiply_the_table(each: Node) -> Node | None:
    """A product of a looked-up row is done once for each row of the table."""
    if each.op != "linear" or each.args[0].op != "lookup" or not _has_one_full_type(each, *each.args):
        return None
    (table, index), parameters = each.args[0].args, each.args[1:]
    read = table.but(op="read", args=(table, index), attr=None)
    return each.but(op="lookup", args=(linear(read, *parameters), index))


def _terms(each: Node, levels: int = 4) -> list[Node]:
    alike = each.op == "add" and all((arg.shape, arg.dtype) == (each.shape, each.dtype) for arg in each.args)
    return [term for arg in each.args for term in _terms(arg, levels - 1)] if alike and levels else [each]


def add_products_per_node(each: Node) -> Node | None:
    """Products of the same end are added once per node, so an edge gathers one row for them all."""
    terms = _terms(each) if each.domain == "edge" else []
    groups = [[term for term in terms if term.op == "linear" and term.domain == end] for end in ENDS]
    if all(len(group) < 2 for group in groups):
        return None
    rest = [term for term in terms if all(term not in group for group in groups)]
    return reduce(add, [reduce(add, group) for group in groups if group] + rest)


def weigh_before_the_product(each: Node) -> Node | None:
    """`sum a (W h + b)` is `W sum a h + b sum a`, if `a` is one number for each edge, such as a mask."""
    if each.op != "aggregate" or each.attr not in ("sum", "mean") or each.args[0].op != "mul":
        return None
    product, factor = sorted(each.args[0].args, key=lambda arg: -math.prod(arg.shape))
    if (product.op, product.domain, product.shape, math.prod(factor.shape)) != ("linear", "edge", each.shape, 1):
        return None
    inner, weight, *bias = product.args
    if factor.domain == "param" or not (inner.dtype is product.dtype is each.dtype and each.dtype.itemsize >= 4):
        return None
    factor = nodes.cast(factor, each.dtype)
    result = linear(nodes.aggregate(each.attr, nodes.mul(factor, inner)), weight)
    return add(result, nodes.mul(nodes.aggregate(each.attr, factor), bias[0])) if bias else result


def aggregate_on_the_narrower_side(each: Node) -> Node | None:
    """A last product moves behind a sum or a mean: it then runs per node, or the edges carry fewer columns."""
    if each.op != "aggregate" or each.attr not in ("sum", "mean") or each.args[0].op != "linear":
        return None
    inner, weight, *bias = each.args[0].args
    widens = inner.domain == "source" and inner.shape[-1] < each.shape[-1]
    if not (widens or inner.domain == "edge") or inner.dtype is not each.dtype or inner.dtype.itemsize < 4:
        return None
    ones = nodes.filled(1, (1,) * len(each.shape), "edge", each.dtype)
    product = linear(nodes.aggregate(each.attr, inner), weight)
    return add(product, nodes.mul(nodes.aggregate(each.attr, ones), bias[0])) if bias else product


def _times(first: Node, second: Node) -> Node:
    """In the first's type. `nodes.mul` would promote a number, whose value a tape no longer holds here."""
    pair = (first, second)
    return first.but(op="mul", args=pair, attr=None, shape=nodes.broadcast("mul", pair), domain=nodes.join(pair))


def _factors(each: Node, levels: int = 3) -> list[Node]:
    if each.op == "div" and each.args[1].domain == "param" and levels:
        value, divisor = each.args
        inverse = each.but(args=(nodes.number(1.0), divisor), shape=divisor.shape, domain="param")
        return [*_factors(value, levels - 1), inverse]
    is_product = (each.op, each.domain) == ("mul", "edge") and each.floating and levels
    return [factor for arg in each.args for factor in _factors(arg, levels - 1)] if is_product else [each]


@lru_cache(maxsize=16384)
def _as_map(each: Node) -> tuple[Node, Node, list[Node]] | None:
    """A few inputs per edge, a row of weights for each, and the other terms, if the value is the sum of all that."""
    if (each.op, each.domain) == ("linear", "edge") and len(each.shape) == 1:
        x, weight, *bias = each.args
        fits = x.shape[0] <= costs.MOST_MAPPED_INPUTS and _has_one_full_type(each, *each.args)
        return (x, nodes.permute(weight, (1, 0)), bias) if fits else None
    if each.op == "reshape" and (found := _as_map(each.args[0])):
        x, weights, rest = found
        return x, nodes.reshape(weights, x.shape + each.shape), [nodes.reshape(term, each.shape) for term in rest]
    for term in terms if len(terms := _terms(each)) > 1 else ():
        if term.op != "add" and (found := _as_map(term)):
            terms.remove(term)
            return found[0], found[1], terms + found[2]
    return None


def move_map_out_of_attention(each: Node) -> Node | None:
    """For each head, `q . (W e)` is `(W^T q) . e` and `sum a (W e)` is `W sum a e`, so W is applied per node."""
    sums_edges = each.op == "aggregate" and each.attr in ("sum", "mean")
    if not (sums_edges or (each.op, each.domain, each.attr) == ("fold", "edge", ("sum", (len(each.shape) - 1,)))):
        return None
    (inner,), shape = each.args, each.args[0].shape
    if sums_edges and inner.op == "reshape":
        moved = move_map_out_of_attention(nodes.aggregate(each.attr, inner.args[0]))
        return moved and nodes.reshape(moved, each.shape)
    factors = _factors(inner)
    mapped = next((factor for factor in factors if factor.shape == shape and _as_map(factor)), None)
    if mapped is None or len(factors) < 2 or shape[-1] < costs.FEWEST_PER_HEAD or not _has_one_full_type(each, mapped):
        return None
    factors.remove(mapped)
    x, weights, rest = _as_map(mapped)  # type: ignore[misc]
    # The inputs become a first dimension.
    wide, narrow = list[Node](), [nodes.reshape(x, x.shape + (1,) * len(shape))]
    for factor in factors:
        padding = () if factor.domain == "param" else (1,) * (1 + len(shape) - len(factor.shape))
        (wide if factor.shape[-1:] > (1,) else narrow).append(nodes.reshape(factor, padding + factor.shape))
    if sums_edges and not wide:
        terms = nodes.mul(weights, nodes.aggregate(each.attr, reduce(_times, narrow)))
    elif wide and not sums_edges and nodes.join(wide) in ENDS:
        terms = reduce(_times, narrow, nodes.fold("sum", reduce(_times, wide, weights), [len(shape)], True))
    else:
        return None
    result = nodes.fold("sum", terms, [0], False)
    if not rest:
        return result
    others = reduce(_times, factors, nodes.expand(reduce(add, rest), shape, "edge"))
    return add(each.but(args=(others,)), result)


def multiply_in_kernel(each: Node) -> Node | None:
    """A product that is left per edge joins the program, unless the cost model leaves this rewrite out."""
    return each.but(op="product") if (each.op, each.domain) == ("linear", "edge") else None


def recognise_plain_sums(each: Node) -> Node | None:
    """Most layers' messages are a source's row, perhaps times a weight. Those kernels are prebuilt."""
    if each.op != "aggregate" or each.attr not in REDUCERS or len(each.shape) != 1 or not each.floating:
        return None
    rows, *weights = sorted(
        each.args[0].args if each.args[0].op == "mul" else each.args, key=lambda x: x.domain == "edge"
    )
    stored = all(_is_stored(factor) and factor.dtype is each.dtype for factor in (rows, *weights))
    is_plain = (rows.domain, rows.shape) == ("source", each.shape)
    if stored and is_plain and all(weight.domain == "edge" and weight.shape in ((), (1,)) for weight in weights):
        return each.but(op="spmm", args=(rows, *(nodes.reshape(weight, ()) for weight in weights)))
    return None


def _is_stored(each: Node) -> bool:
    return _is_stored(each.args[0]) if each.op in ("reshape", "slice") else each.op in ("input", "linear")


REWRITES: tuple[Rule, ...] = (
    push_slices_down,
    lift_concatenations,
    split_product_over_concatenation,
    split_product_over_ends,
    merge_products,
    multiply_the_table,
    add_products_per_node,
    weigh_before_the_product,
    move_map_out_of_attention,
    aggregate_on_the_narrower_side,
    multiply_in_kernel,
    recognise_plain_sums,
)


def applies(rule: Rule, outputs: Sequence[Node], setting: Setting) -> bool:
    if rule is multiply_in_kernel:
        return multiplies_in_kernel(outputs, setting)
    if rule is move_map_out_of_attention:  # it gains nothing while something else needs the map
        if not (setting.on_cpu and setting.has_few_nodes):
            return False
        return sum(costs.weights_per_edge(rewritten(outputs, rule))) < sum(costs.weights_per_edge(outputs))
    if rule is split_product_over_ends:
        return setting.may_look and setting.has_few_nodes
    return setting.has_small_tables or rule is not multiply_the_table
