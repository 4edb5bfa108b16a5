"""The ways in which code in plain torch spells a gather or a scatter.

Each reader takes torch's own arguments. It gives None for any other use of the function, which is then torch's.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedgnn.capture.lazy import Lazy
from fusedgnn.tape import costs


class Gather(NamedTuple):
    """Along `dim`, of `table[:, *within]`. With `wraps`, a negative id counts from the end."""

    table: Tensor
    ids: Tensor
    wraps: bool = False
    within: tuple[Any, ...] = ()
    dim: int = 0


class Scatter(NamedTuple):
    start: Tensor
    ids: Tensor
    values: Tensor
    reduce: str = "sum"
    include_self: bool = True
    scale: float = 1
    dim: int = 0


def _is_ids(ids: Any, dims: int = 1) -> bool:
    is_real = isinstance(ids, Tensor) and type(ids) is not Lazy
    return is_real and ids.dim() == dims and ids.dtype in (torch.int64, torch.int32) and ids.layout is torch.strided


def _position(dim: Any, tensor: Tensor) -> int | None:
    return dim % tensor.dim() if type(dim) is int and -tensor.dim() <= dim < tensor.dim() else None


def _without(shape: Any, dim: int) -> tuple[Any, ...]:
    return (*shape[:dim], *shape[dim + 1 :])


def column(index: Any, like: Tensor, dim: int | None = 0) -> Tensor | None:
    """The ids along `dim`, if `index` repeats them across all other dimensions of `like`."""
    if dim is None or not _is_ids(index, like.dim()) or index.dtype is not torch.int64:
        return None
    if _without(index.shape, dim) != _without(like.shape, dim) or 0 in _without(index.shape, dim):
        return None
    index = index.movedim(dim, 0) if dim else index
    ids = index[(slice(None), *[0] * (index.dim() - 1))]
    if all(index.stride(i) == 0 or index.shape[i] == 1 for i in range(1, index.dim())):
        return ids
    readable = type(index) is Tensor and index.is_cpu  # and made by `repeat`, perhaps
    return ids if readable and torch.equal(index, ids.view(-1, *[1] * (index.dim() - 1)).expand_as(index)) else None


def is_wide(values: Any) -> bool:
    """Whether a kernel would scatter these stored values faster than `scatter_reduce` and its gradient do."""
    if type(values) is not Tensor or not (values.is_cpu and values.dim() == 2 and values.requires_grad):
        return False
    count, width = values.shape
    return type(count) is type(width) is int and costs.region_pays(count, costs.spared_by_a_scatter(width), False)


def _getitem(table: Tensor, key: Any) -> Gather | None:
    ids, *within = keys = key if type(key) is tuple and key else (key,)
    places = [
        i for i, each in enumerate(keys) if not (each is Ellipsis or (type(each) is slice and each == slice(None)))
    ]
    if len(places) == 1 and places[0] and _is_ids(keys[at := places[0]]) and len(keys) <= table.dim():
        is_from_the_end = any(each is Ellipsis for each in keys[:at])
        return Gather(table, keys[at], True, dim=table.dim() - len(keys) + at if is_from_the_end else at)
    if not all(each is None or each is Ellipsis or type(each) in (int, slice) for each in within):
        return None
    is_matrix = _is_ids(ids, 2) and (not within or places == [0])
    return Gather(table, ids, True, tuple(within)) if (is_matrix or _is_ids(ids)) and table.dim() > 0 else None


def _index_select(input: Tensor, dim: int, index: Tensor) -> Gather | None:
    at = _position(dim, input)
    return Gather(input, index, dim=at) if at is not None and _is_ids(index) else None


def _gather(input: Tensor, dim: int, index: Tensor) -> Gather | None:
    ids = column(index, input, _position(dim, input))
    return None if ids is None else _index_select(input, dim, ids)


def _embedding(input: Tensor, weight: Tensor, **options: Any) -> Gather | None:
    plain = options.get("padding_idx") is None and options.get("max_norm") is None
    plain = plain and not (options.get("sparse") or options.get("scale_grad_by_freq"))
    return Gather(weight, input) if plain and weight.dim() == 2 and _is_ids(input) else None


def _index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Scatter | None:
    if (at := _position(dim, input)) is None or not (_is_ids(index) and isinstance(source, Tensor)):
        return None
    fits = source.shape == (*input.shape[:at], index.shape[0], *input.shape[at + 1 :])
    fits = fits and source.dtype is input.dtype and source.device == input.device
    known = reduce in ("sum", "mean", "amax", "amin") and input.is_floating_point()
    return Scatter(input, index, source, reduce, include_self, dim=at) if fits and known else None


def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Scatter | None:
    found = _index_reduce(input, dim, index, source, "sum")
    return found and found._replace(scale=alpha)


def _scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Scatter | None:
    ids = column(index, input, _position(dim, input)) if type(src) is Lazy or is_wide(src) else None
    return None if ids is None else _index_reduce(input, dim, ids, src, reduce, include_self=include_self)


def _index_put(input: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Scatter | None:
    return _index_reduce(input, 0, indices[0], values, "sum") if accumulate and len(indices) == 1 else None


_READERS: dict[str, Callable[..., Gather | Scatter | None]] = {
    "getitem": _getitem,
    "index_select": _index_select,
    "gather": _gather,
    "take_along_dim": lambda input, indices, dim=None: _gather(input, dim, indices),
    "embedding": _embedding,
    "index_add": _index_add,
    "index_reduce": lambda *args, **kwargs: None if "sum" in args[4:] else _index_reduce(*args, **kwargs),
    "scatter_add": lambda input, dim, index, src: _scatter_reduce(input, dim, index, src, "sum"),
    "scatter_reduce": _scatter_reduce,
    "index_put": _index_put,
}
NAMES = frozenset(_READERS)
SCATTERS = frozenset({"index_add", "index_reduce", "scatter_add", "scatter_reduce", "index_put"})


def read(name: str, args: Any, kwargs: dict[str, Any]) -> Gather | Scatter | None:
    try:
        return _READERS[name](*args, **kwargs)
    except (TypeError, AttributeError):  # such as `out=`, or arguments that torch will refuse
        return None
