"""How a pass is run. No choice here changes a bit of its results."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

from fusedgnn.backends.cpu.passes import TypedPass
from fusedgnn.backends.winners import GraphKind, check_limits
from fusedgnn.codegen.c import DEFAULT_TILE
from fusedgnn.native import find_compiler, machine

_WORTH_COMPILING = 1 << 22  # values per pass; a kernel for exact extents is up to twice as fast, for 0.3 s once
_SAME_SIZE = 2  # powers of two, in the numbers of nodes and in the degree
_BYTES_IN_FLIGHT = 8192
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
        check_limits(self, _LIMITS)

    @property
    def needs_compiler(self) -> bool:
        return self.specialised or self.tile != DEFAULT_TILE


@lru_cache(maxsize=4096)
def _earlier(_: TypedPass) -> dict[GraphKind, Schedule]:
    return {}


@lru_cache(maxsize=4096)
def default_schedule(step: TypedPass, kind: GraphKind) -> Schedule:
    """A graph of about an earlier one's size takes its kernel, so a batch that crosses a threshold compiles none."""
    own, earlier = _modelled(step, kind), _earlier(step)
    for other, first in list(earlier.items()):
        if all(abs(a - b) <= _SAME_SIZE for a, b in zip(kind, other, strict=True)):
            prefetch = own.prefetch if bool(own.prefetch) == bool(first.prefetch) else first.prefetch
            return replace(own, specialised=first.specialised, prefetch=prefetch)
    return earlier.setdefault(kind, own)


def _modelled(step: TypedPass, kind: GraphKind) -> Schedule:
    """The cost model: it sizes everything by the bytes that an edge gathers and the caches that could hold them."""
    caches = machine()
    rows, columns, degree = (0.75 * 2**log for log in kind)
    gathered = sum(step.inputs[i].bytes for i in step.gathered)
    width = max((buffer.size for buffer in (*step.inputs, *step.outputs)), default=1)
    specialised = rows * (degree + 1) * width >= _WORTH_COMPILING and find_compiler() is not None
    # Later nests read a block's rows again, from L2. Each nest's start and end cost less in a longer block.
    block = _power_of_two(caches.l2 / 4 / max(gathered, 1), 64, 512)
    in_flight = _BYTES_IN_FLIGHT * (2 if columns * gathered > 2 * caches.l3 else 1)
    prefetch = _power_of_two(in_flight / max(gathered, 1), 16, 64)
    far_bytes = sum(buffer.bytes for buffer in step.inputs if buffer.value.domain is step.far_side)
    # A dot product is too long a chain for the processor to reach the next edges' loads by itself.
    has_dots = any(value.op == "fold" for value in step.program.nodes)
    if columns * far_bytes < caches.l2 and not (step.needs_edge_ids or has_dots):
        prefetch = 0
    stream = rows * sum(buffer.bytes for buffer in step.streamed) > caches.l3 / 4
    # The order is looked for only once the graph has been used enough to pay for that.
    ordered = step.may_reorder and rows == columns and columns * gathered > caches.l3
    return Schedule(DEFAULT_TILE, specialised, block, prefetch, 0, stream, ordered)


def _power_of_two(value: float, least: int, most: int) -> int:
    return 1 << int(min(max(value, least), most)).bit_length() - 1
