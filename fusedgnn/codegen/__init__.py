"""Turn a pass of a program into C. It needs no torch, so the build runs it too."""

from fusedgnn.codegen.kernel import kernel_source, matmul_source
from fusedgnn.codegen.prebuilt import prebuilt_sources
from fusedgnn.codegen.variant import DEFAULT_TILE, Variant

__all__ = ["DEFAULT_TILE", "Variant", "kernel_source", "matmul_source", "prebuilt_sources"]
