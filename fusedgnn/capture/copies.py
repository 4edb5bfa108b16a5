"""The copies that deferred calls read.

NumPy, DLPack, `.data`, native code and other processes all write without a sign. So nothing is taken to be unchanged:
an operand is copied when the code uses it, and an earlier copy serves again only if it has the same bytes.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.backends import memory
from fusedgnn.capture.regime import Regime
from fusedgnn.capture.values import End
from fusedgnn.graph import Graph, internal

_REMEMBERED = 8


class Operands:
    def __init__(self, regime: Regime) -> None:
        self.regime = regime
        self._copies: dict[int, tuple[weakref.ref[Tensor], Any, weakref.ref[Tensor]]] = {}

    def copy(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """With that dimension first."""
        if dim:
            return tensor.movedim(dim, 0).clone(memory_format=torch.contiguous_format)
        state = compat.version(tensor), tensor.requires_grad, torch.is_grad_enabled()
        original, before, held = self._copies.get(id(tensor), (None, None, None))
        copy = compat.referent(held) if original and original() is tensor and before == state else None
        if copy is not None and (not self.regime.is_eager or self._has_same_bytes(tensor, copy)):
            return copy
        copy = memory.snapshot(tensor)
        self._copies[id(tensor)] = weakref.ref(tensor), state, weakref.ref(copy)
        return copy

    def forget(self) -> None:
        self._copies.clear()

    def _has_same_bytes(self, *pair: Tensor) -> bool:
        if not all(self.regime.is_plain(each) and each.is_cpu and each.is_contiguous() for each in pair):
            return False
        if len({(each.shape, each.dtype, each.is_neg(), compat.is_zero_tensor(each)) for each in pair}) > 1:
            return False
        return bool(memory.as_bytes(pair[0]) == memory.as_bytes(pair[1]))


@dataclass(eq=False, slots=True)
class _Index:
    copy: Tensor
    original: Tensor
    version: int | None
    bounds: list[int] | None = None
    ends: list[End] = field(default_factory=list)


class Indices:
    """The index vectors of one call. Equal ones are one end, however the code came by them.

    Attributes:
        given: For each end of a graph that the caller has named, its source, its target and the graph.
        centres: The ids that neighbour matrices of each shape have for targets. No other code can write them.
    """

    def __init__(self, regime: Regime) -> None:
        self.regime = regime
        self.given: dict[End, tuple[End, End, Graph]] = {}
        self.centres: dict[Any, tuple[Tensor, Tensor]] = {}
        self._known: list[_Index] = []

    def end(self, ids: Tensor, rows: Any) -> End | None:
        """None if an id is not among the rows. Torch then gets a bad or negative one at once, as in stock."""
        index, reads = self._found(ids), self.regime.may_read(ids)
        if index is None:
            index = self._added(ids, ids.int() if reads and ids.dtype is torch.int64 else ids.clone())
            index.bounds = _bounds(ids) if reads else None
        if reads and not any(end.rows == rows for end in index.ends):
            lowest, highest = index.bounds = index.bounds or _bounds(index.copy)
            if not 0 <= lowest <= highest < rows < 1 << 31:
                return None
        return self._end(index, rows)

    def ends_of(self, graph: Graph, named: tuple[Tensor, Tensor] | None = None) -> tuple[End, End]:
        """`named` are the tensors by which the code knows the sources and the targets."""
        for source, target, known in self.given.values():
            if named and internal.index(known) is internal.index(graph):
                return source, target
        source, target = End(graph.num_sources), End(graph.num_targets)
        if named:
            pairs = zip(named, internal.index(graph), strict=True)
            indices = [self._found(ids) or self._added(ids, copy) for ids, copy in pairs]
            source, target = map(self._end, indices, (source.rows, target.rows))
        self.given.update(dict.fromkeys((source, target), (source, target, graph)))
        return source, target

    def _end(self, index: _Index, rows: Any) -> End:
        for end in index.ends:
            if self.regime.are_equal(end.rows, rows):
                return end
        index.ends.append(End(rows, index.copy, index.original, index.version))
        return index.ends[-1]

    def _added(self, ids: Tensor, copy: Tensor) -> _Index:
        self._known = [_Index(copy.contiguous(), ids, compat.version(ids)), *self._known[: _REMEMBERED - 1]]
        return self._known[0]

    def _found(self, ids: Tensor) -> _Index | None:
        if not self.regime.may_read(ids):
            version = compat.version(ids)
            unchanged = (each for each in self._known if version is not None and each.version == version)
            found = next((each for each in unchanged if self._is_same_view(each.original, ids)), None)
            if found and self.regime.is_eager and not any(ids is own for own, _ in self.centres.values()):
                internal.assert_ids(ids, found.copy)
            return found
        alike = [each for each in self._known if each.copy.is_cpu and len(each.copy) == len(ids)]
        alike.sort(key=lambda each: not self._is_same_view(each.original, ids))
        ids = ids.contiguous() if alike else ids
        return next((each for each in alike if internal.has_ids(ids, each.copy)), None)

    def _is_same_view(self, first: Tensor, second: Tensor) -> bool:
        forms = [(each.storage_offset(), each.stride(0), each.shape[0]) for each in (first, second)]
        alike = first.dtype is second.dtype and all(map(self.regime.are_equal, *forms))
        return alike and compat.shares_memory(first, second)


def _bounds(ids: Tensor) -> list[int]:
    return [int(bound) for bound in ids.aminmax()] if len(ids) else [0, 0]
