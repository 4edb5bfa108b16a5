"""Step aside from a model in which the watcher has found nothing to do, for as long as its inputs stay as small.

Such a watcher makes every call as the code wrote it, so the model gives the same bits without one.
"""

import threading
from collections.abc import Hashable, Iterable, Mapping
from operator import le
from typing import Any

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.capture.options import Options
from fusedgnn.tape import costs

_NO_SIZE = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device})
_MOST_ITEMS, _DEEPEST = 256, 4


class _Thread(threading.local):
    is_aside = False  # within a call that is not watched
    gains = 0  # counts what any watcher has done in its own way


thread = _Thread()


def is_aside() -> bool:
    """A checkpoint within is watched all the same, since its second run will be."""
    return thread.is_aside and not compat.function_depth() and compat.saved_tensor_hooks() is None


class History:
    """Of one method or function: for each setting, the least and the greatest sizes of its idle calls."""

    weights: int | None = None  # of its module, once counted

    def __init__(self, name: str, options: Options | None = None) -> None:
        self.name, self.options = name, options  # a method has its module's
        self._ranges: dict[Hashable, tuple[list[int], list[int]]] = {}
        self._skipped = 0

    def may_skip(self, setting: Hashable, sizes: list[int]) -> bool:
        """Not always, since the model may also hold a graph or build one."""
        ranges = self._ranges.get((setting, len(sizes)))
        if ranges is None or not (all(map(le, ranges[0], sizes)) and all(map(le, sizes, ranges[1]))):
            return False
        self._skipped += 1
        return self._skipped % costs.MOST_UNWATCHED_CALLS > 0

    def note(self, setting: Hashable, sizes: list[int], is_idle: bool) -> None:
        key = setting, len(sizes)
        least, greatest = self._ranges.pop(key, (sizes, sizes))
        if is_idle and len(self._ranges) < _MOST_ITEMS:
            self._ranges[key] = list(map(min, least, sizes)), list(map(max, greatest, sizes))


def sizes_of(values: Iterable[Any], depth: int = _DEEPEST) -> list[int] | None:
    """Of the tensors among the values. None if some other object may hold more."""
    sizes = []
    for value in values:
        if type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided:
            sizes.append(value.numel())
        elif type(value) not in _NO_SIZE:
            parts = value if isinstance(value, (tuple, list, Mapping)) else getattr(value, "stores", None)  # PyG's Data
            if not (depth and isinstance(parts, (tuple, list, Mapping)) and len(parts) <= _MOST_ITEMS):
                return None
            if (inner := sizes_of(parts.values() if isinstance(parts, Mapping) else parts, depth - 1)) is None:
                return None
            sizes += inner
    return sizes
