"""The public operations. Edge data, in and out, is always in the caller's edge order."""

from fusedgnn.ops.named import attention, edge_softmax, sddmm, spmm

__all__ = ["attention", "edge_softmax", "sddmm", "spmm"]
