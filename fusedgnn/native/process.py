"""Facts and hints about the running process: forks, threads and pages."""

import ctypes
import mmap
import os
from collections.abc import Callable
from functools import cache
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


@after_fork
def _note_fork() -> None:
    global _forked
    _forked = True


def usable_threads(requested: int) -> int:
    """`requested`, or 1 in a forked child, where OpenMP would wait for ever for the parent's threads."""
    return 1 if _forked else requested


def advise_huge_pages(address: int, nbytes: int) -> None:
    """Ask for huge pages behind the whole pages of a buffer. This is a hint, and never fails."""
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    stop = (address + nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < stop and hasattr(mmap, "MADV_HUGEPAGE"):
        _madvise()(start, stop - start, mmap.MADV_HUGEPAGE)


@cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function
