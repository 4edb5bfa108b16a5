"""The choices that are compiled into a kernel."""

from dataclasses import dataclass

from fusedgnn.native import Target

DEFAULT_TILE = 8


@dataclass(frozen=True)
class Variant:
    target: Target
    bits: int  # of `real`, the type that all arithmetic is done in
    storage: tuple[str, ...]  # for each operand and output: "real", "bf16", "f16" or "int64_t"
    tile: int = DEFAULT_TILE  # the most vectors of a row that are held in registers
    extents: tuple[int | None, ...] | None = None  # of the axes; None, for one or for all, makes a kernel for any
    prefetch: bool = True
    contiguous: bool = False  # every buffer's items lie end to end, so no stride is read

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes * 8 // self.bits
