"""Input features that are mostly zeros, such as bags of words, as a graph from their columns to their rows."""

import math
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedgnn.backends import memory
from fusedgnn.graph import Graph, internal
from fusedgnn.graph.structure import Structure, plain_tensors
from fusedgnn.ops.run import run_in_order, signature
from fusedgnn.program import catalogue

_MOST_NONZEROS = 0.15  # an entry costs about as much as six of a dense product's
_FEWEST_COLUMNS, _FEWEST_OUTPUTS, _FEWEST_VALUES = 64, 16, 1 << 18
_SAMPLED_ROWS = 64


@dataclass
class _Seen:
    """A matrix is worth a search only once it meets the same weight again, and so has outlived a step."""

    form: Any
    first_weight: int = 0  # its address
    is_dense: bool = False
    graph: Graph | None = None
    places: Any = None
    values: Tensor | None = None
    stamp: object = None


_seen: weakref.WeakKeyDictionary[torch.UntypedStorage, _Seen] = weakref.WeakKeyDictionary()


def product(x: Tensor, weight: Tensor) -> Tensor | None:
    """`x @ weight.T` for ordinary CPU matrices, or None if the dense product is the one to use."""
    if x.requires_grad or x.shape[1] < _FEWEST_COLUMNS or x.numel() < _FEWEST_VALUES or len(weight) < _FEWEST_OUTPUTS:
        return None
    if x.dtype not in (torch.float32, torch.float64) or not x.is_contiguous() or x.is_neg():
        return None
    form, storage = (x.shape, x.dtype, x.storage_offset()), x.untyped_storage()
    if (seen := _seen.get(storage)) is None or seen.form != form:
        _seen[storage] = _Seen(form, memory.address(weight))
        return None
    if seen.graph is None and seen.first_weight != memory.address(weight):
        return None
    if seen.is_dense or not math.isfinite(weight.detach().sum()):  # zero times infinity is not zero
        return None
    with plain_tensors():
        if (graph := seen.graph) is None or (values := _current_values(x, seen)) is None:
            seen = _seen[storage] = _searched(x, seen)
            graph, values = seen.graph, seen.values
    if graph is None:
        return None
    return run_in_order(signature(catalogue.spmm, "sum", True), graph, [values, weight.T.contiguous()])[0]


def _searched(x: Tensor, before: _Seen) -> _Seen:
    """A buffer that is refilled with other entries is left to the dense product, since a search costs more."""
    sample = x[:: len(x) // _SAMPLED_ROWS + 1]
    if before.graph is not None or any(each.count_nonzero() > _MOST_NONZEROS * each.numel() for each in (sample, x)):
        return _Seen(before.form, is_dense=True)
    rows, columns = x.nonzero(as_tuple=True)
    edges = torch.stack([columns.int(), rows.int()])
    graph = internal.graph(Structure(edges.numpy(), x.shape[1], len(x)), x.device)
    places = (rows * x.shape[1] + columns).to(torch.int32 if x.numel() < 2**31 else torch.int64)
    return _Seen(before.form, graph=graph, places=places, values=x[rows, columns], stamp=None)


def _current_values(x: Tensor, seen: _Seen) -> Tensor | None:
    """The entries at the known places, if `x` has none elsewhere."""
    if seen.stamp is not None and None is seen.stamp:
        return seen.values
    values = x.view(-1).index_select(0, seen.places)
    if not _has_as_many(values, x):
        return None
    seen.values, seen.stamp = values, None
    return values


def _has_as_many(values: Tensor, x: Tensor) -> bool:
    """Non-zeros. NumPy counts integers several times faster than torch counts floats, but takes -0.0 for one."""
    if not x.untyped_storage().resizable():  # else `numpy` would make it so
        bits = [np.count_nonzero(each.numpy().view(f"i{x.itemsize}")) for each in (values.clone(), x)]
        if bits[0] == bits[1]:
            return True
    return bool(values.count_nonzero() == x.count_nonzero())
