"""How a pass is run. No choice here changes a bit of its results."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from fusedgnn.backends.cpu.steps import Step
from fusedgnn.codegen import DEFAULT_TILE
from fusedgnn.native import find_compiler, machine

_LIMITS = {"tile": (1, 32), "block": (1, 2048), "prefetch": (0, 64), "panel": (0, 2**31)}  # see csrc/call.h


@dataclass(frozen=True)
class Schedule:
    tile: int = DEFAULT_TILE  # vectors of a row that are held in registers
    specialised: bool = False  # compile the extents in
    block: int = 64  # edges that go through each loop nest together
    prefetch: int = 16  # edges to look ahead
    panel: int = 0  # gather from an aligned copy on huge pages, made this many columns at a time; 0 for no copy
    stream: bool = False  # write outputs past the cache
    ordered: bool = False  # visit rows community by community

    def __post_init__(self) -> None:
        # Stored schedules come from a file, and kernels trust these.
        for name, (least, most) in _LIMITS.items():
            value = getattr(self, name)
            if not isinstance(value, int) or not least <= value <= most:
                raise ValueError(f"{name} must be an integer from {least} to {most}, not {value!r}")

    @property
    def needs_compiler(self) -> bool:
        return self.specialised or self.tile != DEFAULT_TILE


class GraphKind(NamedTuple):
    """A graph, roughly: powers of two, rounded up."""

    log_rows: int
    log_columns: int
    log_degree: int

    @classmethod
    def of(cls, rows: int, columns: int, edges: int) -> GraphKind:
        return cls(rows.bit_length(), columns.bit_length(), (edges // max(rows, 1)).bit_length())


@lru_cache(maxsize=4096)
def default_schedule(step: Step, kind: GraphKind) -> Schedule:
    return Schedule()
