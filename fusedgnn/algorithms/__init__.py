"""Graph algorithms on the same kernels as the layers."""

from fusedgnn.algorithms.drawing import layout
from fusedgnn.algorithms.embedding import force2vec, gosh
from fusedgnn.algorithms.factorisation import netmf
from fusedgnn.algorithms.ranking import pagerank
from fusedgnn.algorithms.search import bfs

__all__ = ["bfs", "force2vec", "gosh", "layout", "netmf", "pagerank"]
