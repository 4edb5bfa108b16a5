"""Large CPU buffers, kept between steps: the system clears every fresh page, which costs more than a kernel.

A buffer is an ordinary storage that the pool also refers to, and is idle once nothing else does.
"""

import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

import torch

from fusedgnn import compat
from fusedgnn.native import advise_huge_pages
from fusedgnn.native.hardware import usable_memory
from fusedgnn.native.process import fork_safe_lock

_MOST_BYTES = usable_memory() / 4
_MOST_BUFFERS = 256
_SLACK = 1.125  # the pool's size, over the most that was in use at once; buffers of two sizes peak at different times
_PATIENCE = 1024  # requests, after which an idle buffer is let go


@dataclass(eq=False)
class _Buffer:
    storage: torch.UntypedStorage
    size: int
    last_used: int = 0

    def is_idle(self) -> bool:
        # The second count is of code that holds the storage itself: beside this object, there is only the argument.
        return compat.storage_users(self.storage) == 0 and sys.getrefcount(self.storage) == 2

    def is_as_allocated(self) -> bool:
        return self.storage.nbytes() == self.size and self.storage.resizable() and not self.storage.is_shared()


class _Pool:
    def __init__(self) -> None:
        self.buffers: list[_Buffer] = []
        self.most_in_use = 0
        self.requests, self.lock = count(), fork_safe_lock()

    def take(self, size: int) -> torch.UntypedStorage:
        with self.lock:
            now, idle = next(self.requests), [each for each in self.buffers if each.is_idle()]
            for each in [each for each in idle if now - each.last_used > _PATIENCE or not each.is_as_allocated()]:
                self._drop(each, idle)
            found = next((each for each in reversed(idle) if each.size == size), None) or self._new(size, idle)
            if found in self.buffers:  # the last to be used is the likeliest to be in the cache
                self.buffers.remove(found)
                self.buffers.append(found)
            found.last_used = now
            found.storage.data_ptr()  # announces a write, which parts the buffer from any lazy clone of it
            return found.storage

    def _new(self, size: int, idle: list[_Buffer]) -> _Buffer:
        self.most_in_use = max(self.most_in_use, self._bytes() - sum(each.size for each in idle) + size)
        while idle and self._bytes() + size > min(self.most_in_use * _SLACK, _MOST_BYTES):
            self._drop(idle[0], idle)
        buffer = _Buffer(torch.UntypedStorage(size, device="cpu"), size)
        advise_huge_pages(buffer.storage.data_ptr(), size)
        if self._bytes() + size <= _MOST_BYTES and len(self.buffers) < _MOST_BUFFERS:
            self.buffers.append(buffer)
        return buffer

    def _drop(self, buffer: _Buffer, idle: list[_Buffer]) -> None:
        self.buffers.remove(buffer)
        idle.remove(buffer)

    def _bytes(self) -> int:
        return sum(each.size for each in self.buffers)


class _Bypass(threading.local):
    is_on = False


_pool, _bypass = _Pool(), _Bypass()
_budgets: weakref.WeakSet[object] = weakref.WeakSet()


def take(size: int) -> torch.UntypedStorage | None:
    return None if _bypass.is_on or _budgets else _pool.take(size)


def empty_cache() -> None:
    """Give back the large CPU buffers that are kept for the next step. Tensors that are in use are not affected."""
    with _pool.lock:
        _pool.buffers, _pool.most_in_use = [], 0


def suspend_for(budget: object) -> None:
    """Keep nothing for as long as that object lives, since it holds the process to a budget of memory."""
    _budgets.add(budget)
    empty_cache()


@contextmanager
def bypassed() -> Iterator[None]:
    outer, _bypass.is_on = _bypass.is_on, True
    try:
        yield
    finally:
        _bypass.is_on = outer
