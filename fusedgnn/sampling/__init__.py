"""Mini-batches of a large graph."""

from fusedgnn.sampling.links import LinkNeighborLoader
from fusedgnn.sampling.nodes import NeighborLoader

__all__ = ["LinkNeighborLoader", "NeighborLoader"]
