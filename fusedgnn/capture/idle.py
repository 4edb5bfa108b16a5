"""Step aside from a model in which the watcher has found nothing to do, for as long as its inputs stay as small.

Such a watcher computes everything as the code wrote it, so the model gives the same bits without one.
"""

import threading
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from operator import le
from types import SimpleNamespace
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
    hastened = 0  # values that the running watcher has drawn or gathered faster, but to the same bits


thread = _Thread()


def is_aside() -> bool:
    """A checkpoint within is watched all the same, since its second run will be."""
    return thread.is_aside and not compat.function_depth() and compat.saved_tensor_hooks() is None


class History:
    """Of one method or function: for each setting, the least and the greatest sizes of its idle calls."""

    def __init__(self, name: str, options: Options | None = None) -> None:
        self.name, self.options = name, options  # a method has its module's
        self._ranges: dict[Hashable, tuple[list[int], list[int]]] = {}
        self._skipped = 0

    def may_skip(self, setting: Hashable, sizes: list[int]) -> bool:
        """Not always, since the model may also hold a graph or build one."""
        ranges = self._ranges.get((setting, len(sizes)))
        if ranges is None or not _are_within(sizes, *ranges):
            return False
        self._skipped += 1
        return self._skipped % costs.MOST_UNWATCHED_CALLS > 0

    def note(self, setting: Hashable, sizes: list[int], is_idle: bool) -> None:
        key = setting, len(sizes)
        least, greatest = self._ranges.get(key, (sizes, sizes))
        if is_idle and (key in self._ranges or len(self._ranges) < _MOST_ITEMS):
            self._ranges[key] = list(map(min, least, sizes)), list(map(max, greatest, sizes))
        elif _are_within(sizes, least, greatest):
            self._ranges.pop(key, None)


def _are_within(sizes: list[int], least: list[int], greatest: list[int]) -> bool:
    return all(map(le, least, sizes)) and all(map(le, sizes, greatest))


def sizes_of(values: Iterable[Any], depth: int = _DEEPEST) -> list[int] | None:
    """Of the tensors among the values. None if some other object may hold more."""
    sizes = []
    for value in values:
        if type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided:
            sizes.append(value.numel())
        elif type(value) not in _NO_SIZE:
            parts = _parts(value) if depth else None
            if parts is None or len(parts) > _MOST_ITEMS or (inner := sizes_of(parts, depth - 1)) is None:
                return None
            sizes += inner
    return sizes


def _parts(value: Any) -> Collection[Any] | None:
    if isinstance(value, (tuple, list)):
        return value
    if isinstance(value, (Mapping, SimpleNamespace)):
        return (value if isinstance(value, Mapping) else vars(value)).values()
    if is_dataclass(value):
        return [getattr(value, field.name, None) for field in fields(value)]
    return stores if isinstance(stores := getattr(value, "stores", None), list) else None  # PyG's Data
