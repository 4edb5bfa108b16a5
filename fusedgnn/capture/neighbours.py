"""The calls that start a region whose edges are a matrix of neighbours, such as `[batch, nodes, k]`."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.backends.buffers import check_index
from fusedgnn.capture.centres import Expanded, spread
from fusedgnn.capture.layouts import is_in_order
from fusedgnn.capture.lazy import Lazy, found, mapped, real
from fusedgnn.capture.values import Lead
from fusedgnn.tape import costs
from fusedgnn.tape.ops.loops import CATS
from fusedgnn.tape.ops.shapes import listed, spelt_out


def _is_ids(ids: Any) -> bool:
    return type(ids) is Tensor and _is_served(ids) and ids.dtype in (torch.int64, torch.int32) and not ids.is_nested


def _is_served(tensor: Tensor) -> bool:
    return tensor.is_cpu or tensor.is_cuda


def _are_within(ids: Tensor, count: int) -> bool:
    """On a GPU a look would wait, so a bad id fails an assertion there, as in torch."""
    if not ids.is_cpu:
        check_index(ids, count)
    return not ids.is_cpu or bool(0 <= ids.min() <= ids.max() < count)


def _is_repeated(index: Tensor, dim: int) -> bool:
    return index.stride(dim) == 0 or (index.is_cpu and torch.equal(index, index.narrow(dim, 0, 1).expand_as(index)))


# Each reader gives the table, its dimensions that are picked from, the ids for each, and where theirs go in the result.


def _getitem(table: Tensor, key: Any) -> Any:
    given = key if type(key) is tuple else (key,)
    ids = [each for each in given if not (each is Ellipsis or (type(each) is slice and each == slice(None)))]
    if not (ids and all(_is_ids(each) and each.dim() and is_in_order(each) for each in ids) and is_in_order(table)):
        return None
    keys = spelt_out(tuple(0 if isinstance(each, Tensor) else each for each in given), table.dim())
    dims = [dim for dim, each in enumerate(keys) if each == 0]
    first = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    if (rank := max(each.dim() for each in ids)) < 2:
        return None
    ids = [torch.where(each < 0, each + table.shape[dim], each) for each, dim in zip(ids, dims, strict=True)]
    return table, dims, ids, range(first, first + rank)


def _gather(input: Tensor, dim: int, index: Tensor) -> Any:
    """The index is repeated along the features. Any other dimension is a batch, with a table for each of its items."""
    dim = range(input.dim())[dim]
    if not (_is_ids(index) and index.dtype is torch.int64 and index.dim() == input.dim() and index.numel()):
        return None
    if any(index.shape[i] != input.shape[i] for i in range(input.dim()) if i != dim):
        return None
    dims = list(range(input.dim()))
    for i in reversed(range(input.dim())):
        if i != dim and _is_repeated(index, i):
            index = index.select(i, 0)
            dims.remove(i)
    numbers = [torch.arange(input.shape[i], device=index.device) for i in dims]
    batches = [each.view(-1, *[1] * (len(dims) - 1 - at)) for at, each in enumerate(numbers)]
    return input, dims, [index if i == dim else each for i, each in zip(dims, batches, strict=True)], dims


def _take_along_dim(input: Tensor, indices: Tensor, dim: int) -> Any:
    sizes = [-1 if i == dim % input.dim() else size for i, size in enumerate(input.shape)]
    return _gather(input, dim, indices.expand(sizes)) if _is_ids(indices) and indices.dim() == len(sizes) else None


def _embedding(input: Tensor, weight: Tensor, *, norm_type: float = 2.0, **options: Any) -> Any:
    is_plain = all(each is None or each is False for each in options.values()) and weight.dim() == 2
    return (weight, [0], [input], range(input.dim())) if is_plain and _is_ids(input) and input.dim() > 1 else None


_READERS: dict[str, Any] = {
    "getitem": _getitem,
    "gather": _gather,
    "take_along_dim": _take_along_dim,
    "embedding": _embedding,
}
#: These start a region if they copy a row for each of its neighbours.
COPYING = (*CATS, "repeat")


def _unexpanded(starts: Any, table: Tensor, dims: list[int]) -> tuple[Tensor, int | None]:
    """A table that is expanded to a copy for each node is the one that it was made from. Also gives the dimension."""
    dim = next((i for i in dims if table.shape[i] > 1 and type(table) is not Lazy and table.stride(i) == 0), None)
    if dim is None or not (table.requires_grad and torch.is_grad_enabled()):
        return table if dim is None else table.narrow(dim, 0, 1), dim
    is_known = starts.expansion and compat.referent(starts.expansion[0]) is table
    if not (is_known and compat.was_expanded(table, dim - table.dim())):
        return table, None
    source, shape = starts.expansion[1], [1 if i == dim else size for i, size in enumerate(table.shape)]
    return (source.expand(shape), dim) if source.expand(table.shape).is_set_to(table) else (table, None)


def gathered(starts: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    if name not in _READERS or len(args) < 2:
        return None
    recorder, table = starts.recorder, args[name == "embedding"]
    if not (type(table) is Lazy or starts.regime.is_plain(table)):
        return None
    if not (_is_served(table) and table.is_floating_point() and table.numel()):
        return None
    sizes = [each.numel() for each in found(Tensor, (args, kwargs)) if _is_ids(each)]
    if not (sizes and starts.pays(max(sizes), costs.grown(table.shape[-1] if name != "gather" else 1))):
        return None
    try:
        _, dims, ids, at = _READERS[name](*args, **kwargs)
        ids = [each.to(table.device) if name == "getitem" and each.is_cpu else each for each in ids]
        shape = torch.broadcast_shapes(*(each.shape for each in ids))
    except (TypeError, IndexError, ValueError, RuntimeError):  # such as `out=`, or arguments that torch will refuse
        return None
    given, (table, repeated) = table, _unexpanded(starts, table, dims)
    count, rows = math.prod(shape), math.prod(table.shape[dim] for dim in dims)
    if count < 2 or not costs.copying_the_table_pays(count, rows):
        return None
    if not (starts.pays(count, 2 * (width := table.numel() // rows)) or starts.network_pays(count, width)):
        if name != "embedding" and width > costs.NARROW:
            recorder.kernels.note("region", costs.too_few(count))
        return None
    flat: Any = torch.zeros(shape, dtype=torch.int64, device=table.device)
    for each, dim in zip(ids, dims, strict=True):
        if each.device != table.device or not _are_within(each, given.shape[dim]):
            return None
        flat = flat if dim == repeated else flat * table.shape[dim] + each
    is_lazy, table = type(table) is Lazy, real(table, "indexing along the edges")
    end = recorder.indices.end(flat.flatten(), rows)
    if end is None or not starts.regime.is_plain(table) or (is_lazy and name == "getitem" and not is_in_order(table)):
        return None
    starts.constants.use(table, {})
    copy = recorder.operands.copy(table).movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1)
    result = recorder.gather(recorder.edge_set(count, table.device), copy.contiguous(), end)
    if repeated is not None and result.value.learns:
        whole = Expanded.apply(given, repeated).movedim(dims, list(range(len(dims))))
        key = tuple(each.expand(shape).flatten().clone() for each in ids)
        result.value.call.unsummed = lambda *_: whole[key].contiguous()
        recorder.expanded.setdefault(id(given), (given, []))[1].append(result.value)
    result = result.unflatten(0, shape)
    return result if at[-1] < len(at) else result.movedim(tuple(range(len(at))), tuple(at)).contiguous()


def copied(starts: Any, spelled: str, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`repeat` along one dimension, or `cat` with a part that is expanded along the last but one."""
    recorder, x = starts.recorder, args[0]
    if name == "repeat":
        if not recorder.has_deferred:
            return None
        times = list(listed([tuple(each) if isinstance(each, (list, tuple)) else each for each in args[1:]]))
        k = next((i for i, each in enumerate(times) if each != 1), 0)
        if kwargs or not (0 < k < len(times) - 1 == x.dim() - 1 and x.shape[k] == 1 < times[k] == math.prod(times)):
            return None
        shape = *x.shape[:k], times[k]
    else:
        parts = [each for each in found(Tensor, x) if starts.regime.is_plain(each) and each.dim() > 2]
        x = next((each for each in parts if each.stride(-2) == 0 and each.shape[-2] > 1), None)
        if x is None or kwargs.get("dim", args[-1]) not in (-1, x.dim() - 1):
            return None
        shape = x.shape[:-1]
    lead, count = Lead.of(shape), math.prod(shape)
    if not (starts.regime.is_plain(x) and _is_served(x) and x.is_floating_point() and len(lead.at) > 1):
        return None
    if not starts.pays(count, math.prod(x.shape[len(shape) :])):
        return None
    starts.constants.use(args, kwargs)
    edges = recorder.edge_set(count, x.device)
    if name == "repeat":
        return spread(recorder, edges, lead, x.dim(), x, lambda copy, *_: function(copy, *times))
    rows = spread(recorder, edges, lead, x.dim(), x)
    args = mapped(Tensor, lambda each: rows if each is x else each, args)
    return None if rows is x else recorder.deferred(spelled, function, args, kwargs)
