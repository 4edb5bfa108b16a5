"""Contractions of real tensors that spread them out, such as an outer product or a product with a coupling table.

They are deferred, and those that follow one another become one `einsum`, whatever order the code has chosen. If that
has a sparse constant, its result's first dimension stands for the edges of a tape. Otherwise torch runs the calls.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, count, permutations
from string import ascii_letters
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedgnn.capture.lazy import Lazy, found, mapped, real
from fusedgnn.capture.values import INPUT, Call, Layout, Value, pending
from fusedgnn.tape import costs
from fusedgnn.tape.form import Node, TraceError
from fusedgnn.tape.ops.contractions import equation_of

NAMES = frozenset({"einsum", "tensordot", "permute"})

Operand = tuple[Any, Sequence[Any]]  # a tensor or a value, and a label for each dimension


class Contraction(NamedTuple):
    """The `form` of such a call."""

    terms: list[str]
    result: str

    def __call__(self, taping: Any, call: Call) -> Node:
        result = list(range(len(self.result)))
        operands = _with_dense_pairs_joined(list(_flattened(call, result, count(len(result)))), result)
        if any(0 in labels[1:] for _, labels in operands):
            raise TraceError("the rows of a contraction's result are not those of its operands")
        given = [taping.run(INPUT, (x, "edge")) if isinstance(x, Tensor) and 0 in of else x for x, of in operands]
        return taping.run("einsum", (_equation(operands, result), *given))


def start(starts: Any, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    recorder, tensors = starts.recorder, found(Tensor, args)
    values = [each.value for each in tensors if recorder.owns(each) and each.value.edges.contracts]
    plain = [
        each for each in tensors if starts.regime.is_plain(each) or (recorder.owns(each) and each.value.is_per_node)
    ]
    if len(values) + len(plain) < len(tensors):
        return None
    if {(each.dtype, each.is_cpu) for each in tensors} not in ({(torch.float32, True)}, {(torch.float64, True)}):
        return None
    if name == "permute" and not (values and values[0].call.form):
        return None
    try:
        form = Contraction(*equation_of(name, [each.dim() for each in tensors], args, kwargs))
    except (TraceError, TypeError, IndexError):
        return None
    pairs = [pair for term, x in zip(form.terms, tensors, strict=True) for pair in zip(term, x.shape, strict=True)]
    sizes, regime = dict(pairs), starts.regime
    shape = [sizes[letter] for letter in form.result]
    if any(regime.are_equal(n, 0) or not regime.are_equal(n, sizes[letter]) for letter, n in pairs):
        return None
    largest = max((math.prod(regime.shape_for_costs(each.shape)) for each in plain), default=0)
    spreads = values or costs.spreading_pays(regime.shape_for_costs(shape), largest, not recorder.has_deferred)
    if not (spreads or (regime.is_eager and _hides_a_table(tensors, shape))):
        return None
    edges = recorder.edge_set(shape[0], tensors[0].device, is_chain=True, contracts=True)
    if edges.modes.autocast or any(value.edges.modes != edges.modes for value in values):
        return None
    weights = (_is_a_weight(form, i, each) for i, each in enumerate(tensors) if type(each) is not Lazy)
    if not all(value.call.form for value in values) and any(weights):
        return None
    args = mapped(Lazy, lambda each: real(each) if each.value.is_per_node else each, args)
    starts.constants.use(args, kwargs)
    node = Node("input", (), 0, tuple(map(regime.fixed, shape[1:])), "edge", tensors[0].dtype, 1)
    base = values[0].root if len(tensors) == 1 and values else None
    result = recorder.formed(
        Call(name, function, args, kwargs, form=form), Value(node, None, edges, layout=Layout.UNKNOWN, base=base)
    )

    result.value.call.shortcut = partial(_by_element, replace(result.value.call)) if regime.is_eager else None
    return result


def _hides_a_table(tensors: list[Tensor], shape: list[int]) -> bool:
    """Weights may meet a coupling table before the nodes do, as with one element. Their product is no constant."""
    if len(tensors) != 2 or {*map(type, tensors)} != {Tensor, torch.nn.Parameter}:
        return False
    weights, table = sorted(tensors, key=lambda each: type(each) is Tensor)
    return costs.keeping_a_table_pays(shape, weights.numel()) and costs.is_sparse(table)


def has_a_constant(cone: list[Value]) -> bool:
    return any(costs.is_sparse(each) for value in cone for each in found(Tensor, value.call.args))


def _by_element(call: Call, visible: set[Value]) -> Tensor | None:
    """A product with a one-hot matrix looks up a weight for each row. All rows of one kind are multiplied at once."""
    inner, result = pending(call.arguments), list(range(len(call.form.result)))
    if not (inner and all(each.call.form and each.root not in visible for each in inner)):
        return None
    operands = sorted(_flattened(call, result, count(len(result))), key=lambda each: (0 in each[1], -each[0].dim()))
    if [0 in labels for _, labels in operands] != [False, True, True]:
        return None
    for (x, of_x), (kinds, of_kinds) in permutations(operands[1:]):
        (weight, of_weight), kind = operands[0], of_kinds[-1]
        fits = of_kinds == [0, kind] and of_x[0] == 0 and kind in of_weight and kind not in (*of_x, *result)
        if fits and not kinds.requires_grad and not costs.is_sparse(weight) and kinds.count_nonzero(1).max() == 1:
            ids, order = kinds.ne(0).byte().argmax(1).sort(stable=True)
            present, counts = ids.unique_consecutive(return_counts=True)
            weights = weight.movedim(of_weight.index(kind), 0).index_select(0, present).unbind()
            rows = (x * kinds.sum(1).view(-1, *[1] * (x.dim() - 1))).index_select(0, order).split(counts.tolist())
            equation = _equation([(x, of_x), (weight, [label for label in of_weight if label != kind])], result)
            products = torch.cat([torch.einsum(equation, *pair) for pair in zip(rows, weights, strict=True)])
            return _laid_out(products.index_select(0, order.argsort()), call)
    return None


def _laid_out(tensor: Tensor, call: Call) -> Tensor:
    """As the call would lay it out, which it shows on operands with at most two of everything."""
    shrunk = mapped((Tensor, Value), lambda each: tensor.new_zeros([min(n, 2) for n in each.shape]), call.args)
    order = call.function(*shrunk, **call.kwargs).dim_order()
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _is_a_weight(form: Contraction, position: int, tensor: Tensor) -> bool:
    """Of a dense matrix product, which is torch's."""
    own, others = set(form.terms[position]), set("".join(form.terms[:position] + form.terms[position + 1 :]))
    is_deep = math.prod(n for letter, n in zip(form.terms[position], tensor.shape, strict=True) if letter in others)
    return own.isdisjoint(others & set(form.result)) and is_deep > costs.NARROW_INPUT and not costs.is_sparse(tensor)


def _flattened(call: Call, result: Sequence[int], fresh: Iterator[int]) -> Iterator[Operand]:
    labels = dict(zip(call.form.result, result, strict=True))
    for term, operand in zip(call.form.terms, found((Tensor, Value), call.args), strict=True):
        own = [labels.setdefault(letter, next(fresh)) for letter in term]
        if type(operand) is Value and operand.call and operand.call.form:
            yield from _flattened(operand.call, own, fresh)
        else:
            yield operand.real.clone() if type(operand) is Value and not operand.call else operand, own


def _with_dense_pairs_joined(operands: list[Operand], result: list[int]) -> list[Operand]:
    """Torch sums what only two dense tensors share. So weights by element meet their one-hot matrix first."""
    dense = [
        i for i, (each, _) in enumerate(operands) if isinstance(each, Tensor) and not _is_a_table(each, operands[i][1])
    ]
    for pair in combinations(dense, 2):
        chosen, rest = [operands[i] for i in pair], [each for i, each in enumerate(operands) if i not in pair]
        needed = {*result, *(label for _, labels in rest for label in labels)}
        summed = set(chosen[0][1]) & set(chosen[1][1]) - needed
        if any(
            label in summed and (type(n) is not int or n > 1)
            for label, n in zip(chosen[0][1], chosen[0][0].shape, strict=True)
        ):
            kept = sorted(dict.fromkeys(label for _, of in chosen for label in of if label in needed), key=bool)
            joined = torch.einsum(_equation(chosen, kept), *(each for each, _ in chosen))
            return _with_dense_pairs_joined([(joined, kept), *rest], result)
    return operands


def _is_a_table(tensor: Tensor, labels: Sequence[int]) -> bool:
    return 0 not in labels and costs.is_sparse(tensor)


def _equation(operands: list[Operand], result: Sequence[int]) -> str:
    letters = dict(zip(dict.fromkeys(label for _, of in operands for label in of), ascii_letters, strict=False))
    *terms, last = ("".join(map(letters.__getitem__, labels)) for labels in (*(of for _, of in operands), result))
    return f"{','.join(terms)}->{last}"
