"""Graphs from files, generators and public collections, as PyG `Data`."""

from fusedgnn.data.loading import load

__all__ = ["load"]
