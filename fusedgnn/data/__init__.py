"""Graphs from files, tables, generators and public collections, as PyG `Data`."""

from fusedgnn.data.loading import load, to_table

__all__ = ["load", "to_table"]
