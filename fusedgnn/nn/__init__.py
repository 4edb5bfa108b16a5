"""Drop-in PyG layers: the same arguments, parameters and results, on fused kernels."""

from fusedgnn.nn.convert import accelerate, restore
from fusedgnn.nn.gat import GATConv, GATv2Conv
from fusedgnn.nn.gcn import GCNConv
from fusedgnn.nn.neighbourhood import GINConv, GraphConv, SAGEConv
from fusedgnn.nn.rgcn import RGCNConv
from fusedgnn.nn.searching import DynamicEdgeConv
from fusedgnn.nn.transformer import TransformerConv

__all__ = [
    "DynamicEdgeConv",
    "GATConv",
    "GATv2Conv",
    "GCNConv",
    "GINConv",
    "GraphConv",
    "RGCNConv",
    "SAGEConv",
    "TransformerConv",
    "accelerate",
    "restore",
]
