"""How a stage is run on a GPU. A choice here may change the order of a row's sum, but never a message."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeVar

from fusedgnn.backends.cuda.runtime import Resources
from fusedgnn.backends.cuda.stages import TypedStage
from fusedgnn.backends.winners import GraphKind, check_limits
from fusedgnn.codegen.triton.tiling import padded
from fusedgnn.native import Unavailable

_LIMITS = {"rows": (1, 1024), "edges": (1, 256), "warps": (1, 16), "segment": (1, 1 << 20)}
_WARP = 32
_LOAD = 16  # bytes that a thread reads at once
_REGISTER_BYTES = 4 * 96  # of a thread, for values; addresses and masks take about as much again
_MOST_SPILLED = 512  # bytes of a thread; beyond that its traffic outweighs what fusion saves
_MOST_WARPS = 8  # more could not all have their 255 registers
_INTERPRETED_VALUES = 1 << 16

Shape = TypeVar("Shape")


@dataclass(frozen=True)
class Schedule:
    rows: int = 1  # that a thread block takes together
    edges: int = 4  # of each row, in one step
    warps: int = 1  # in a thread block; one needs no shared memory to sum across a row
    segment: int = 128  # edges; a longer row is shared among blocks
    library: bool = False  # give a plain sum to cuSPARSE

    def __post_init__(self) -> None:
        check_limits(self, _LIMITS)
        if any(size != padded(size) for size in (self.rows, self.edges, self.warps)):
            raise ValueError(f"rows, edges and warps must be powers of two, unlike those of {self}")


@lru_cache(maxsize=4096)
def default_schedule(step: TypedStage, kind: GraphKind) -> Schedule:
    """The cost model: as many rows as fill a warp, and as many edges in flight as its registers hold."""
    item = step.tiling.item * step.real.itemsize
    rows = min(max(_WARP * _LOAD // item, 1), _WARP)
    widest = max(len(value.axes) for value in step.stage.program.nodes)
    live = 2 + sum(len(b.value.axes) == widest for b in (*step.inputs, *step.outputs))
    room = _WARP * _REGISTER_BYTES // (rows * item * live)
    edges = min(padded(room + 1) // 2, 8, 1 << kind.log_degree)
    return Schedule(rows, max(edges, 1))


def fitted(
    shapes: Iterable[Shape],
    resources: Callable[[Shape], Sequence[Resources]],
    slight: int = 0,
    most: int = _MOST_SPILLED,
) -> Shape:
    """The first whose kernels fit the device with a `slight` spill, or else the least. Raises `Unavailable`."""
    spills = {}
    for candidate in shapes:
        used = resources(candidate)
        if all(each.fits for each in used):
            spills[candidate] = max((each.spilled for each in used), default=0)
            if spills[candidate] <= slight:
                return candidate
    if not spills:
        raise Unavailable("a kernel needs more shared memory or threads than the GPU has")
    best = min(spills, key=spills.__getitem__)
    if spills[best] > most:
        raise Unavailable(f"a kernel needs too many registers: each thread would spill {spills[best]} bytes")
    return best


def lighter(schedule: Schedule) -> Iterator[Schedule]:
    """Each gives a thread fewer values to hold than the one before."""
    yield schedule
    while schedule.edges > 1:
        yield (schedule := replace(schedule, edges=schedule.edges // 2))
    while schedule.rows > 1:
        yield (schedule := replace(schedule, rows=max(schedule.rows // 4, 1)))
    while schedule.warps < _MOST_WARPS:
        yield (schedule := replace(schedule, warps=schedule.warps * 2))


def interpreter_schedule(step: TypedStage, kind: GraphKind) -> Schedule:
    """The interpreter's time goes by the number of operations, until their arrays are large."""
    room = max(_INTERPRETED_VALUES // step.tiling.item, 1)
    edges = min(4 << kind.log_degree, 64, room)
    return Schedule(min(max(1 << kind.log_rows, 16), 1024, room // edges), edges, segment=256)
