"""How much memory there is, and how much this process has taken."""

import ctypes
import gc
import os
import re
from contextlib import suppress
from pathlib import Path

import torch

_CGROUPS = Path("/sys/fs/cgroup")


def _field(file: str | Path, name: str) -> int:
    match = re.search(rf"^{name}:?\s+(\d+)( kB)?$", Path(file).read_text(), re.MULTILINE)
    if not match:
        raise OSError(f"{file} has no {name}")
    return int(match[1]) * (1024 if match[2] else 1)


def available() -> int:
    """The bytes that this process can still take: the least that the machine and its control groups allow."""
    try:
        room = [_field("/proc/meminfo", "MemAvailable")]
        groups = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    versions = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
    for _, controller, path in groups:
        if controller in versions:
            limit, used = versions[controller]
            for group in (Path(path), *Path(path).parents):
                folder = _CGROUPS / controller / group.relative_to("/")
                with suppress(OSError, ValueError):  # no such group, or no limit
                    room.append(int((folder / limit).read_text()) - _field(folder / "memory.stat", used))
    return min(room)


def release() -> None:
    """Hand freed memory back to the system. It would count as taken, and could be reused unseen."""
    gc.collect()
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def reset_peak(gpu: int | None = None) -> int:
    """Forget the peak so far, and return the bytes in use: torch's on a GPU, or else the resident ones, on Linux."""
    if gpu is not None:
        torch.cuda.reset_peak_memory_stats(gpu)
        return torch.cuda.memory_allocated(gpu)
    release()
    Path("/proc/self/clear_refs").write_text("5")
    return _field("/proc/self/status", "VmRSS")


def peak(gpu: int | None = None) -> int:
    return _field("/proc/self/status", "VmHWM") if gpu is None else torch.cuda.max_memory_allocated(gpu)
