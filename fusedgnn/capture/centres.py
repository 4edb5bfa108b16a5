"""Between a matrix of neighbours and its centres: a broadcast along k is a gather, and a reduction a scatter."""

import math
import re
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.capture import matrices
from fusedgnn.capture.lazy import Lazy, found, mapped, real
from fusedgnn.capture.values import GATHER, SCATTER, Call, EdgeSet, End, Layout, Lead, Value
from fusedgnn.graph.structure import plain_tensors
from fusedgnn.tape.calls import packed
from fusedgnn.tape.form import TraceError
from fusedgnn.tape.ops.loops import CATS
from fusedgnn.tape.ops.shapes import listed

_REDUCTIONS = ("sum", "mean", "amax", "amin", "max", "min", "softmax", "log_softmax")


@lru_cache(maxsize=8)
def _targets(rows: int, k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each edge's, and its place among that target's edges."""
    with plain_tensors():
        numbers = torch.arange(rows * k, device=device)
        return numbers // k, (numbers % k).float()


def _numbered(recorder: Any, lead: Lead, edges: EdgeSet) -> tuple[Tensor, Tensor]:
    """A GPU's last for one call. Kept longer, they would tie streams and captures together."""
    key, known = (math.prod(lead.sizes[:-1]), lead.sizes[-1], edges.device), recorder.indices.centres
    if key not in known:
        known[key] = (_targets if edges.device.type == "cpu" else _targets.__wrapped__)(*key)
    return known[key]


def _end(recorder: Any, lead: Lead, edges: EdgeSet) -> End:
    end = recorder.indices.end(_numbered(recorder, lead, edges)[0], math.prod(lead.sizes[:-1]))
    end.is_target = True
    return end


class Expanded(torch.autograd.Function):
    """A copy of an expanded tensor that is still expanded, and passes on a gradient for each position."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dim: int) -> Tensor:
        return tensor.narrow(dim, 0, 1).clone().expand(tensor.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None


def spread(recorder: Any, edges: EdgeSet, lead: Lead, rank: int, operand: Any, replay: Any = None) -> Any:
    """An operand that is the same for all of a node's neighbours becomes lazy. Any other is given back."""
    k, table = lead.at[-1] - rank, None
    if operand.dim() > rank or all(operand.shape[at - rank] == 1 for at in lead.at if rank - at <= operand.dim()):
        return operand
    if recorder.owns(operand):
        if not (value := operand.value).is_per_node:
            return operand
        fits = value.places.shifted(rank - operand.dim()) == (lead.sizes[:-1], lead.at[:-1])
        if fits and operand.dim() >= -k and operand.shape[k] == 1 and value.target is _end(recorder, lead, edges):
            table = value
        else:
            operand = real(operand)
    if table is None:
        sizes = (1,) * (rank - operand.dim()) + operand.shape
        fits = all(sizes[at] in (1, size) for size, at in zip(*lead, strict=True)) and operand.device == edges.device
        if not (fits and recorder.regime.is_plain(operand) and operand.is_floating_point()):
            return operand
        if sizes[k] == 1 or (operand.stride(k) == 0 and not operand.requires_grad):
            table = recorder.operands.copy(operand)
        elif operand.stride(k) == 0 and (not edges.modes.grad or compat.was_expanded(operand, k)):
            table = Expanded.apply(operand, k)
        else:
            return operand
    call = Call(GATHER, replay or (lambda table, *_: table), (table, _end(recorder, lead, edges), False))
    call.flat = partial(matrices.spread, lead, rank)
    value = (result := recorder.own_call(edges, call, table.target if type(table) is Value else None)).value
    value.layout = Layout.IN_ORDER if replay else value.layout
    if value.learns and type(table) is not Value and sizes[k] > 1:
        recorder.expanded.setdefault(id(operand), (operand, []))[1].append(value)
    return result


def with_centres(recorder: Any, name: str, in_place: bool, args: Any, kwargs: dict[str, Any]) -> Any:
    own = [each.value for each in found(Lazy, (args, kwargs)) if recorder.owns(each)]
    like = matrices.widest(own)
    if like.is_per_node or like.lead is None or name not in matrices.BROADCASTING:
        return args, kwargs
    if in_place and any(value.is_per_node for value in own):
        return args, kwargs
    for part in found(Tensor, args[:1]) if name in (*CATS, "stack") else ():
        if part.dim() != len(like.shape) or tuple(part.shape[at] for at in like.lead.at) != like.lead.sizes:
            raise TraceError(f"{name} along the nodes or their neighbours")
    return mapped(Tensor, partial(spread, recorder, like.edges, like.lead, len(like.shape)), (args, kwargs))


def contraction(name: str, args: Any) -> Tensor | None:
    """A product with a vector for each node or edge, as a multiplication and a sum. Its result is laid out in order."""
    tensors = found(Tensor, args)
    if name not in ("matmul", "bmm", "einsum") or len(tensors) != 2 or tensors[0].dtype is not tensors[1].dtype:
        return None
    a, b = tensors
    if not any(type(each) is Lazy and each.numel() == max(a.numel(), b.numel()) for each in tensors):
        return None
    if name != "einsum":
        fits = a.dim() == b.dim() > 2 and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
        if not (fits and 1 in (a.shape[-2], b.shape[-1]) and (name != "bmm" or a.dim() == 3)):
            return None
        return (a * b.mT).sum(-1, keepdim=True) if b.shape[-1] == 1 else (a.mT * b).sum(-2, keepdim=True)
    if not (terms := re.fullmatch(r"([a-z]+),([a-z]+)->([a-z]+)", str(args[0]).replace(" ", ""))):
        return None
    (b, short), (a, full) = sorted(zip(tensors, terms.groups(), strict=False), key=lambda pair: len(pair[1]))
    is_ordered = all("".join(filter(term.__contains__, full)) == term for term in (short, terms[3]))
    shared = "".join(filter(short.__contains__, terms[3]))
    dims = [i for i, letter in enumerate(full) if letter not in terms[3]]
    if not (is_ordered and terms[3].startswith(shared) and dims and a.dim() == len(set(full)) == len(full)):
        return None
    fits = b.shape == tuple(a.shape[full.index(letter)] for letter in short)
    return (a * b[tuple(slice(None) if letter in short else None for letter in full)]).sum(dims) if fits else None


def _over(input: Any, dim: Any = None, keepdim: Any = False, *, axis: Any = None, **options: Any) -> Any:
    dims = listed([axis if dim is None else tuple(dim) if type(dim) is list else dim])
    is_plain = len(dims) == 1 and type(dims[0]) is int and type(keepdim) is bool and options.get("dtype") is None
    return dims[0] if is_plain and options.keys() <= {"dtype", "_stacklevel"} else None, keepdim


def reduction(recorder: Any, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """None unless the call is one over each node's neighbours."""
    if name not in _REDUCTIONS or not recorder.owns(args[0]) or not (value := args[0].value).lead:
        return None
    (dim, keepdim), lead, rest = _over(*args, **kwargs), value.lead, [tuple(a) if type(a) is list else a for a in args]
    if value.is_per_node or not value.node.floating or dim not in (lead.at[-1], lead.at[-1] - len(value.shape)):
        return None
    end, is_pair = _end(recorder, lead, value.edges), name in ("max", "min")
    options = {key: tuple(each) if type(each) is list else each for key, each in kwargs.items()}
    run = partial(_replay, function, rest[1:], options)
    numbers = _numbered(recorder, lead, value.edges)[1] if is_pair and value.learns else None
    call = Call(name if "softmax" in name else SCATTER, partial(run, 0 if is_pair else None), (value, end, numbers))
    call.flat, call.over = partial(matrices.reduced, name, keepdim), end
    result = recorder.own_call(value.edges, call, end)
    result.value.layout = Layout.IN_ORDER if "softmax" in name else result.value.layout
    if not is_pair:
        return result
    return packed(name, (result, recorder.by_torch(partial(run, 1), args[0], result, torch.int64)))


def _replay(function: Any, rest: Any, options: dict[str, Any], position: int | None, tensor: Tensor, *_: Any) -> Any:
    result = function(tensor, *rest, **options)
    return result if position is None else result[position]
