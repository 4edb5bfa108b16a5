"""Bring pages into the process, and hand them back."""

import mmap

from fusedgnn.native.process import libc

# Linux's numbers for `advise`, of which Python names only some.
DROP = 4
PAGE_OUT = 21
POPULATE = 22


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MiB, and they count as resident."""
    if hasattr(libc(), "malloc_trim"):
        libc().malloc_trim(0)


class Trimmer:
    """Trims the heap whenever it has grown by `slack` bytes. Freed blocks are often not used again, and pile up."""

    def __init__(self, slack: int) -> None:
        self._slack = slack
        self._level = 0

    def __call__(self) -> None:
        size = anonymous_bytes()
        if size > self._level + self._slack:
            trim_heap()
            self._level = anonymous_bytes()
        else:
            self._level = min(self._level, size)


def anonymous_bytes() -> int:
    """Resident memory that no file is behind; 0 where the system does not tell."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            _, resident, from_files = map(int, file.read().split()[:3])
    except OSError:
        return 0
    return (resident - from_files) * mmap.PAGESIZE
