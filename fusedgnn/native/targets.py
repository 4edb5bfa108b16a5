"""The instruction sets that kernels are compiled for, and which of them to use."""

import os
import platform
from dataclasses import dataclass
from functools import cache

from fusedgnn.native.hardware import cpu_features


@dataclass(frozen=True)
class Target:
    """An instruction set: its compiler flags, and the size and number of its vector registers."""

    name: str
    flags: tuple[str, ...]
    vector_bytes: int
    registers: int

    def __hash__(self) -> int:
        return hash(self.name)


def _target(name: str, extensions: str, vector_bytes: int, registers: int) -> Target:
    flags = (*(f"-m{extension}" for extension in extensions.split()), f"-DFG_TARGET_{name.upper()}")
    return Target(name, flags, vector_bytes, registers)


TARGETS = {
    target.name: target
    for target in (
        _target("portable", "", 16, 16),
        _target("avx2", "avx2 fma f16c", 32, 16),
        _target("avx512", "avx512f avx512dq avx512bw avx512vl fma f16c", 64, 32),
        _target("neon", "", 16, 32),
    )
}
_BY_ARCHITECTURE = {
    "x86_64": ("avx2", "avx512"),
    "amd64": ("avx2", "avx512"),
    "aarch64": ("neon",),
    "arm64": ("neon",),
}


def platform_targets() -> tuple[Target, ...]:
    """Every target of this architecture, the best last."""
    return tuple(TARGETS[name] for name in ("portable", *_BY_ARCHITECTURE.get(platform.machine().lower(), ())))


@cache
def supported_targets() -> tuple[Target, ...]:
    """The targets that this processor runs, the best last."""
    features = cpu_features()
    return tuple(
        target
        for target in platform_targets()
        if all(flag.removeprefix("-m") in features for flag in target.flags if flag.startswith("-m"))
    )


def current_target() -> Target:
    """The target that FUSEDGNN_TARGET names, or else the best one that this processor runs."""
    # Each launch asks, and `os.environ.get` takes longer to miss than a small kernel takes to run.
    return _choose(os.environ._data.get(_VARIABLE, ""))  # type: ignore[attr-defined]


_VARIABLE = os.environ.encodekey("FUSEDGNN_TARGET")


@cache
def _choose(setting: str | bytes) -> Target:
    name, supported = os.fsdecode(setting), supported_targets()
    if not name:
        return supported[-1]
    if TARGETS.get(name) not in supported:
        problem = "is not supported by this processor" if name in TARGETS else "is not a known target"
        choices = ", ".join(target.name for target in supported)
        raise ValueError(f"FUSEDGNN_TARGET={name!r} {problem}; choose one of {choices}")
    return TARGETS[name]
