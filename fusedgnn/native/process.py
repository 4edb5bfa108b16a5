"""Facts and hints about the running process: forks, threads and pages."""

import ctypes
import mmap
import os
import sys
import threading
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path

_PF_FORKNOEXEC = 0x40


def _began_as_fork() -> bool:
    """Ask Linux, because a fork made before this module was imported ran none of its hooks."""
    try:
        fields_after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(fields_after_name[6]) & _PF_FORKNOEXEC)
    except (OSError, IndexError, ValueError):
        return False


_forked = _began_as_fork()


def after_fork(hook: Callable[[], None]) -> Callable[[], None]:
    """Run `hook` in every forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=hook)
    return hook


def fork_safe_lock() -> threading.Lock:
    """A lock that a fork waits for, so that the child finds it free and what it guards whole. Nest no two of them."""
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


@after_fork
def _renew_property_locks() -> None:
    """Before Python 3.12 each `cached_property` has a lock, which a thread of the parent may have held."""
    if sys.version_info >= (3, 12):
        return
    for name, module in sys.modules.copy().items():
        if name.startswith("fusedgnn.") and module is not None:
            for owner in [value for value in vars(module).values() if issubclass(type(value), type)]:
                for member in vars(owner).values():
                    if type(member) is cached_property:
                        vars(member)["lock"] = threading.RLock()


@after_fork
def _note_fork() -> None:
    global _forked
    _forked = True


def usable_threads(requested: int) -> int:
    """`requested`, or 1 in a forked child, where OpenMP would wait for ever for the parent's threads."""
    return 1 if _forked else requested


def advise(start: int, stop: int, advice: int) -> int:
    """Linux's `madvise` on the whole pages between two addresses, without the GIL. Returns the error number, or 0."""
    start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
    if sys.platform != "linux" or start >= stop:
        return 0
    return ctypes.get_errno() if libc().madvise(start, stop - start, advice) else 0


def advise_huge_pages(address: int, nbytes: int) -> None:
    """Ask for huge pages behind the whole pages of a buffer. This is a hint, and never fails."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        advise(address, address + nbytes, mmap.MADV_HUGEPAGE)


@cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return library
