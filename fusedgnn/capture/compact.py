"""Sparse products whose rows are mostly zero, as with one matrix for each type of edge, or with those stacked.

Only the rows that have entries are computed. The linear maps and sums that follow are deferred, and compose to one
einsum. If the code can no longer reach anything on the way, that runs on those rows alone, type by type.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.capture.lazy import found, mapped
from fusedgnn.capture.recorder import Recorder
from fusedgnn.capture.starts import Starts
from fusedgnn.capture.values import Call, Value
from fusedgnn.graph import Graph, internal
from fusedgnn.graph.structure import Structure
from fusedgnn.tape import costs
from fusedgnn.tape.form import TraceError

Labels = Sequence[Any]
_RESHAPES, _PERMUTES = ("view", "reshape", "unflatten"), ("permute", "transpose")
NAMES = frozenset({*_RESHAPES, *_PERMUTES, "einsum", "tensordot", "matmul", "mm", "bmm", "linear", "sum"})
_NO_EDGES = -1  # the count of these values' edge set, so that no region joins them
_ROW = 51  # the last label that torch.einsum takes


@dataclass(frozen=True)
class _Sum:
    """An einsum of the product and some weights. Labels index `sizes`. The product has the first `dims` of them.

    Attributes:
        form: A meta tensor, laid out as torch would lay out the result.
        lead: How many of the product's dimensions its rows are split into.
        steps: The values from the product on.
        work: The multiplications that torch would take.
    """

    ids: Tensor
    rows: Tensor
    form: Tensor
    sizes: tuple[int, ...]
    labels: Labels = (0, 1)
    lead: int = 1
    dims: int = 2
    weights: tuple[tuple[Tensor, Labels], ...] = ()
    bias: Tensor | None = None
    steps: tuple[Value, ...] = ()
    work: int = 0

    def count(self, labels: Any) -> int:
        return math.prod(self.sizes[label] for label in labels)


def product(recorder: Recorder, matrix: Tensor, x: Tensor) -> Tensor | None:
    """None if an entry is outside the matrix."""
    index, values = compat.coo_parts(matrix if matrix.is_sparse else matrix.to_sparse_coo())
    (ids, sources), shape = index.clone(), (matrix.shape[0], x.shape[1])
    lowest, highest = (each.tolist() for each in index.aminmax(dim=1))
    if min(lowest) < 0 or highest[0] >= shape[0] or highest[1] >= len(x):
        return None
    if costs.sparse_product_pays(len(ids), shape[1]):
        ids, places = ids.unique(return_inverse=True)
        rows = recorder.kernels.spmm(_graph(sources, places, len(x), len(ids), values), x, "sum")
    else:  # one for each entry
        rows = x.index_select(0, sources).mul_(values[:, None].clone())
    total = _Sum(ids, rows, torch.empty(shape, dtype=x.dtype, device="meta"), shape)
    return _deferred(recorder, Call("fg.spread", partial(_spread, recorder), (ids, rows, shape[0])), total)


def follow(starts: Starts, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Defer a call on such a product. None if it is no part of an einsum."""
    recorder, tensors = starts.recorder, found(Tensor, (args, kwargs))
    lazy = next(
        (
            each
            for each in tensors
            if recorder.owns(each) and each.value.edges.count == _NO_EDGES and each.value.call.shortcut
        ),
        None,
    )
    if lazy is None or name not in NAMES:
        return None
    value, others = lazy.value, [each for each in tensors if each is not lazy]
    total = value.call.shortcut.args[0]
    alike = all(recorder.regime.is_plain(each) and each.is_cpu and each.dtype is lazy.dtype for each in others)
    is_in_same_modes = value.edges is recorder.edge_set(_NO_EDGES, lazy.device)
    if not (alike and is_in_same_modes and len(tensors) == len(others) + 1 and total.bias is None):
        return None
    if not costs.copying_the_weights_pays(sum(each.numel() for each in others), total.count(range(total.dims))):
        return None
    try:
        forms = mapped(Tensor, lambda each: total.form if each is lazy else each.to("meta"), (args, kwargs))
        form = function(*forms[0], **forms[1])
    except (RuntimeError, IndexError, TypeError, ValueError):  # torch raises it again
        return None
    if form is total.form or not form.dim() or not form.numel() or form.dtype is not lazy.dtype or kwargs.get("out"):
        return None
    starts.constants.use(args, kwargs)
    args, kwargs = mapped(Tensor, lambda each: value if each is lazy else recorder.operands.copy(each), (args, kwargs))
    total = replace(total, steps=(*total.steps, value))
    if (total := _reshaped(total, form) if name in _RESHAPES else _composed(total, name, args, kwargs)) is None:
        return None
    base = value.root if name in (*_RESHAPES, *_PERMUTES) else None
    return _deferred(recorder, Call(name, function, args, kwargs), replace(total, form=form), base)


def _deferred(recorder: Recorder, call: Call, total: _Sum, base: Value | None = None) -> Tensor:
    call.shortcut = partial(_contracted, total, recorder, base is None)
    return recorder.apart(recorder.edge_set(_NO_EDGES, total.rows.device), call, total.form, base)


def _reshaped(total: _Sum, form: Tensor) -> _Sum | None:
    """Of the product itself, while its rows stay apart from its columns."""
    rows, shape = total.count(range(total.lead)), tuple(form.shape)
    lead = next((i for i in range(1, len(shape) + 1) if math.prod(shape[:i]) == rows), None)
    if lead is None or total.weights or list(total.labels) != list(range(total.dims)):
        return None
    return replace(total, sizes=shape, labels=range(len(shape)), lead=lead, dims=len(shape))


def _equation(name: str, args: Any, kwargs: dict[str, Any], dims: int) -> tuple[list[Labels], Labels] | None:
    """The labels of each tensor of a call that torch accepts, and of its result. The lazy one has `dims`."""
    own = list(range(dims))
    ranks = [dims if type(each) is Value else each.dim() for each in found((Tensor, Value), args)]
    numbers = [each % dims for each in found(int, (args[1:], kwargs.get("dim"), kwargs.get("dims")))]
    if name == "einsum" and type(args[0]) is str and "->" in args[0] and "." not in args[0] and len(ranks) > 1:
        terms, result = args[0].replace(" ", "").split("->")
        return list(terms.split(",")), result
    if name == "tensordot" and len(ranks) == 2 and not found(Tensor, kwargs):
        pairs = kwargs["dims"]
        left, right = (range(-pairs, 0), range(pairs)) if type(pairs) is int else pairs
        shared = {j % ranks[1]: i % ranks[0] for i, j in zip(left, right, strict=True)}
        first, second = list(range(ranks[0])), [shared.get(j, ~j) for j in range(ranks[1])]
        return [first, second], [each for each in first + second if each not in shared.values()]
    if not args or type(args[0]) is not Value or kwargs.keys() - {"dim", "dims"} or found(bool, args):
        return None
    if name == "linear" and ranks[1] == 2:
        return [own, ["out", own[-1]]], [*own[:-1], "out"]
    if name in ("matmul", "mm", "bmm") and 2 <= ranks[1] <= dims:
        return [own, [*own[dims - ranks[1] : -2], own[-1], "out"]], [*own[:-1], "out"]
    if name == "transpose" and len(numbers) == 2:
        return [own], [dict((numbers, numbers[::-1])).get(each, each) for each in own]
    if name in ("permute", "sum") and numbers:
        return [own], numbers if name == "permute" else [each for each in own if each not in numbers]
    return None


def _composed(total: _Sum, name: str, args: Any, kwargs: dict[str, Any]) -> _Sum | None:
    if (equation := _equation(name, args, kwargs, len(total.labels))) is None:
        return None
    operands, sizes, weights = found((Tensor, Value), args), list(total.sizes), list(total.weights)
    terms = dict(zip(range(len(operands)), equation[0], strict=False))
    own = terms.pop(next(i for i, each in enumerate(operands) if type(each) is Value))
    labels = dict(zip(own, total.labels, strict=True))
    for i, term in terms.items():
        for letter, size in zip(term, operands[i].shape, strict=True):
            if labels.setdefault(letter, len(sizes)) == len(sizes):
                sizes.append(size)
            if sizes[labels[letter]] != size:  # a broadcast
                return None
        weights.append((operands[i], [labels[letter] for letter in term]))
    if len(set(own)) < len(own) or len(sizes) > _ROW:
        return None
    largest = max((math.prod(sizes[labels[each]] for each in {*own, *term}) for term in terms.values()), default=0)
    result, work = [labels[letter] for letter in equation[1]], total.work + largest
    bias = operands[2] if name == "linear" and operands[2:] else None
    return replace(total, sizes=tuple(sizes), labels=result, weights=tuple(weights), bias=bias, work=work)


def _contracted(total: _Sum, recorder: Recorder, has_memory: bool, visible: set[Value]) -> Tensor | None:
    """None if the steps must be taken one by one."""
    if not (has_memory and total.steps):
        return None
    lead, columns = range(total.lead), list(range(total.lead, total.dims))
    weighted = {label for _, labels in total.weights for label in labels}
    types, kept = [each for each in lead if each in weighted], [each for each in lead if each in total.labels]
    rest = [each for each in total.labels if each not in lead]
    inner = sorted(weighted.intersection([*columns, *rest]))
    ours = len(total.ids), total.count(types), total.count(inner), total.count({*columns, *rest}), total.count(rest)
    if not costs.work_by_type_pays(*ours, total.count(range(total.dims)), total.work):
        return None
    if any(step.call is None or step.root in visible for step in total.steps):
        raise TraceError("a sparse product with few rows is kept or used again, so work on it takes all rows")
    if not all(math.isfinite(weight.detach().sum()) for weight, _ in total.weights):
        raise TraceError("a weight is not finite, so it reaches the rows of a sparse product that are zero")

    def keys(labels: Labels) -> Tensor:
        if len(labels) == total.lead:
            return total.ids
        key = torch.zeros_like(total.ids)
        for each in labels:
            key = key * total.sizes[each] + total.ids // total.count(lead[each + 1 :]) % total.sizes[each]
        return key

    rows, targets, kinds = total.rows.view(-1, *total.sizes[total.lead : total.dims]), keys(kept), keys(types)
    if types != list(range(len(types))):
        order = kinds.argsort(stable=True)
        rows, targets = rows.index_select(0, order), targets[order]
    matrices = torch.einsum(*sum(total.weights, ()), types + inner) if total.weights else rows.new_ones(())
    matrices = matrices.reshape(-1, *matrices.shape[len(types) :]).contiguous()
    runs = zip(rows.split(kinds.bincount(minlength=len(matrices)).tolist()), matrices.unbind(), strict=True)
    parts = [torch.einsum(run, [_ROW, *columns], matrix, inner, [_ROW, *rest]) for run, matrix in runs if len(run)]
    out = _spread(
        recorder, targets, (torch.cat(parts) if parts[1:] else parts[0]).reshape(len(rows), -1), total.count(kept)
    )
    if out.shape != total.form.shape or kept + rest != list(total.labels):
        out = out.view([total.sizes[each] for each in kept + rest]).permute([*map((kept + rest).index, total.labels)])
    if out.stride() != total.form.stride():
        out = out.new_empty_strided(out.shape, total.form.stride()).copy_(out)
    return out if total.bias is None else out.add_(total.bias)


def _spread(recorder: Recorder, ids: Tensor, rows: Tensor, count: int) -> Tensor:
    """Add the rows onto that many of zeros."""
    graph = _graph(torch.arange(len(ids), device=ids.device), ids, len(ids), count)
    return recorder.kernels.spmm(graph, rows, "sum")


def _graph(sources: Tensor, targets: Tensor, num_sources: int, num_targets: int, weight: Any = None) -> Graph:
    """Past the cache, since one relation's would push out the graphs that come again."""
    edges = torch.stack([sources.int(), targets.int()])
    return internal.graph(Structure(edges.numpy(), num_sources, num_targets), edges.device, weight)
