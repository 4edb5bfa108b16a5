"""Mini-batches of a large graph, graphs from positions, and walks."""

from fusedgnn.sampling.links import LinkNeighborLoader
from fusedgnn.sampling.nodes import NeighborLoader
from fusedgnn.sampling.searches import fps, grid_cluster, knn, knn_graph, nearest, radius, radius_graph
from fusedgnn.sampling.walks import graclus_cluster, random_walk, triplets

__all__ = [
    "LinkNeighborLoader",
    "NeighborLoader",
    "fps",
    "graclus_cluster",
    "grid_cluster",
    "knn",
    "knn_graph",
    "nearest",
    "radius",
    "radius_graph",
    "random_walk",
    "triplets",
]
