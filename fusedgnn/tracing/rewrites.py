"""Rewrites of the tape, in the order in which they run: see `REWRITES` at the end.

Each is a rule that is shown every node, arguments first, and gives a better node of the same shape and type, or None.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce

from fusedgnn.program.functions import FUNCTIONS, REDUCERS
from fusedgnn.program.limits import MAX_OPERATIONS
from fusedgnn.tracing import nodes
from fusedgnn.tracing.costs import Setting, multiplies_in_kernel
from fusedgnn.tracing.nodes import add, concatenate, linear, resized
from fusedgnn.tracing.tape import ENDS, Node, Shape, TraceError, walk

Rule = Callable[[Node], Node | None]

# Each element of the result comes from the same position of the arguments.
_POSITIONWISE = frozenset({*FUNCTIONS, "cast", "expand", "softmax", "aggregate", "gather"})
_NARROW_INPUT = 16  # a product with no more columns costs little per edge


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


def _same_dim(shape: Shape, dim: int, reshaped: Shape) -> int | None:
    """Where a dimension of more than one element stands after a reshape, if it stays whole."""
    before = math.prod(shape[:dim])
    return next((i for i, n in enumerate(reshaped) if n == shape[dim] and math.prod(reshaped[:i]) == before), None)


@lru_cache(maxsize=16384)  # there may be exponentially many paths to a shared value
def _sliced(each: Node, dim: int, start: int, length: int) -> Node:
    if length == each.shape[dim]:
        return each
    op, args, shape = each.op, list(each.args), resized(each.shape, dim, length)
    if op == "cat" and each.attr == dim:
        parts = []
        for part in args:
            first, last = max(start, 0), min(start + length, part.shape[dim])
            parts += [_sliced(part, dim, first, last - first)] if first < last else []
            start -= part.shape[dim]
        joined = concatenate(parts, dim)
        return joined if joined.domain == each.domain else joined.then("expand", domain=each.domain)
    if op in _POSITIONWISE or op in ("fold", "cat", "lookup"):
        back = len(shape) - dim
        for i, arg in enumerate(args):
            if len(arg.shape) >= back and arg.shape[-back] > 1:
                args[i] = _sliced(arg, len(arg.shape) - back, start, length)
    elif op == "linear" and each.domain == "edge" and dim == len(shape) - 1:
        args[1:] = [_sliced(arg, 0, start, length) for arg in args[1:]]
    elif op == "permute" or (op == "linear" and each.domain == "edge"):
        args[0] = _sliced(args[0], each.attr[dim] if op == "permute" else dim, start, length)
    elif op == "reshape" and (inner := _same_dim(each.shape, dim, args[0].shape)) is not None:
        args[0] = _sliced(args[0], inner, start, length)
    else:
        return nodes.narrow(each, dim, start, length)
    return each.but(args=tuple(args), shape=shape)


def push_slices_down(each: Node) -> Node | None:
    """A program cannot slice, but its operands can be views."""
    return _sliced(each.args[0], *each.attr, each.shape[each.attr[0]]) if each.op == "slice" else None


def _seams(each: Node) -> list[int]:
    return [sum(part.shape[each.attr] for part in each.args[:i]) for i in range(len(each.args) + 1)]


def lift_concatenations(each: Node) -> Node | None:
    """Nor can it concatenate: what follows a `cat` per edge is done to each part, until a product or the end."""
    joined = next((arg for arg in each.args if arg.op == "cat" and arg.domain == "edge"), None)
    if joined is None:
        return None
    dim, cuts = joined.attr + len(each.shape) - len(joined.shape), _seams(joined)
    if each.op == "reshape" and (moved := _same_dim(joined.shape, joined.attr, each.shape)) is not None:
        parts = [nodes.reshape(part, resized(each.shape, moved, part.shape[joined.attr])) for part in joined.args]
        return concatenate(parts, moved)
    if each.op == "fold" and dim in each.attr[1]:
        combine = {"sum": "add", "prod": "mul"}.get(each.attr[0])  # a maximum of maxima would share ties unevenly
        folds = [each.but(args=(part,), domain=part.domain) for part in joined.args]
        return combine and reduce(lambda a, b: nodes.call(combine, a, b), folds)  # type: ignore[return-value]
    if each.op == "permute":
        return concatenate([nodes.permute(part, each.attr) for part in joined.args], each.attr.index(dim))
    if each.op in _POSITIONWISE or each.op == "fold":
        parts = [_sliced(each, dim, cuts[i], cuts[i + 1] - cuts[i]) for i in range(len(cuts) - 1)]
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
    if each.op in FUNCTIONS or each.op in ("cast", "fold", "reshape", "permute"):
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
    cuts = _seams(joined)
    terms = [linear(part, _sliced(weight, 1, cuts[i], cuts[i + 1] - cuts[i])) for i, part in enumerate(joined.args)]
    return _with_bias(terms, bias)


def split_product_over_ends(each: Node) -> Node | None:
    """`W (a - b)` is `W a - W b`. That loses digits if a and b are large and close, so `apart` checks each call."""
    if each.op != "linear" or each.args[0].op not in ("add", "sub") or each.args[0].shape[-1] <= _NARROW_INPUT:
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
    add_products_per_node,
    aggregate_on_the_narrower_side,
    multiply_in_kernel,
    recognise_plain_sums,
)


def applies(rule: Rule, outputs: Sequence[Node], setting: Setting) -> bool:
    if rule is multiply_in_kernel:
        return multiplies_in_kernel(outputs, setting)
    return setting.may_look or rule is not split_product_over_ends
