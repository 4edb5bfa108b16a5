"""`Graph`, and the layouts that kernels read."""

from fusedgnn.graph.graph import Graph

__all__ = ["Graph"]
