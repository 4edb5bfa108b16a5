"""The public operations. Edge data, in and out, is always in the caller's edge order."""

from fusedgnn.ops.five_steps import fusedmm
from fusedgnn.ops.named import attention, edge_softmax, sddmm, spmm
from fusedgnn.ops.traced import propagate, softmax

__all__ = ["attention", "edge_softmax", "fusedmm", "propagate", "sddmm", "softmax", "spmm"]
