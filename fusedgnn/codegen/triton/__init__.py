"""Turn a pass of a program into Triton kernels. This is text alone, so it needs no Triton."""

from fusedgnn.codegen.triton.kernel import kernel_source
from fusedgnn.codegen.triton.stages import Stage, stages_of
from fusedgnn.codegen.triton.tiling import Tile, Tiling

__all__ = ["Stage", "Tile", "Tiling", "kernel_source", "stages_of"]
