"""What the operating system says about the processor and its memory."""

import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_DEFAULT_CACHE_BYTES = {1: 32 << 10, 2: 512 << 10, 3: 8 << 20}
_LINUX_CPU = Path("/sys/devices/system/cpu/cpu0")
_LINUX_CPUINFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Machine:
    """The processor's name, and the bytes in each level of data cache that one core sees."""

    cpu: str
    l1: int
    l2: int
    l3: int


@cache
def machine() -> Machine:
    """This machine, with typical cache sizes for any that the system does not report."""
    name = _cpuinfo("model name") or _sysctl("machdep.cpu.brand_string") or platform.machine() or "unknown"
    sizes = _DEFAULT_CACHE_BYTES | {level: size for level, size in _reported_cache_bytes().items() if size}
    return Machine(name, sizes[1], sizes[2], sizes[3])


def cpu_features() -> frozenset[str]:
    """The x86 extensions that both the processor and the operating system support, in lower case."""
    listed = _cpuinfo("flags") or f"{_sysctl('machdep.cpu.features')} {_sysctl('machdep.cpu.leaf7_features')}"
    return frozenset(listed.lower().split())


def usable_memory() -> float:
    """The least of the machine's memory, the container's and `ulimit -v`."""
    if sys.platform == "win32":
        return float("inf")
    import resource

    bounds = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    with suppress(OSError, ValueError):  # The file says "max" where there is no bound.
        bounds.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min((bound for bound in bounds if bound > 0), default=float("inf"))


def core_count() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _reported_cache_bytes() -> dict[int, int]:
    names = {1: "hw.l1dcachesize", 2: "hw.l2cachesize", 3: "hw.l3cachesize"}
    sizes = {level: _parse_bytes(_sysctl(name)) for level, name in names.items()}
    for entry in _LINUX_CPU.glob("cache/index*"):
        level = _read(entry / "level")
        if level.isdigit() and _read(entry / "type") != "Instruction":
            sizes[int(level)] = _parse_bytes(_read(entry / "size"))
    return sizes


def _parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+)([KM]?)", text)
    return int(match[1]) << {"": 0, "K": 10, "M": 20}[match[2]] if match else 0


def _cpuinfo(field: str) -> str:
    match = re.search(rf"^{field}\s*:(.*)$", _read(_LINUX_CPUINFO), re.MULTILINE)
    return match[1].strip() if match else ""


def _sysctl(name: str) -> str:
    if sys.platform != "darwin":
        return ""
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
