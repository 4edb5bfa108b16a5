"""Mini-batches of a large graph, and graphs from positions."""

from fusedgnn.sampling.links import LinkNeighborLoader
from fusedgnn.sampling.nodes import NeighborLoader
from fusedgnn.sampling.searches import knn, knn_graph, radius, radius_graph

__all__ = ["LinkNeighborLoader", "NeighborLoader", "knn", "knn_graph", "radius", "radius_graph"]
