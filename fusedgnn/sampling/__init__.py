"""Mini-batches of a large graph."""

from fusedgnn.sampling.loader import NeighborLoader

__all__ = ["NeighborLoader"]
