"""Turn a pass of a program into C."""

from fusedgnn.codegen.c.kernel import draws_source, kernel_source, matmul_source, sparse_features_source
from fusedgnn.codegen.c.variant import DEFAULT_TILE, Variant

__all__ = ["DEFAULT_TILE", "Variant", "draws_source", "kernel_source", "matmul_source", "sparse_features_source"]
