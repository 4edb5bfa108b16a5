"""Reading the edges of a PyG `Data`, and cutting a subgraph out of it with all its attributes."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader.utils import index_select

from fusedgnn.sampling.sampler import Subgraph


def edges_of(data: Data) -> Tensor:
    """`edge_index`, from the attribute of that name or else from a `torch_sparse` adjacency matrix."""
    if "edge_index" in data and "adj_t" in data:
        raise ValueError("data has both edge_index and adj_t, whose edges may differ; delete one of them")
    if isinstance(getattr(data, "edge_index", None), Tensor):
        return data.edge_index
    if hasattr(getattr(data, "adj_t", None), "coo"):
        target, source, _ = data.adj_t.coo()
        return torch.stack([source, target])
    raise ValueError("data needs an edge_index tensor, or an adj_t that is a torch_sparse.SparseTensor")


def slice_data(data: Data, subgraph: Subgraph) -> Data:
    """A shallow copy of `data` whose node and edge attributes cover only `subgraph`."""
    batch = copy.copy(data)
    size = len(subgraph.nodes)
    for key, value in data.items():
        if key == "num_nodes":
            batch.num_nodes = size
        elif key == "edge_index":
            batch.edge_index = subgraph.edge_index.to(value.device)
        elif key == "adj_t":
            source, target = subgraph.edge_index.to(value.device())
            entries = _select(value.storage.value(), subgraph.edges, 0) if value.has_value() else None
            batch.adj_t = type(value)(row=target, col=source, value=entries, sparse_sizes=(size, size))
        elif (per_node := data.is_node_attr(key)) or data.is_edge_attr(key):
            batch[key] = _select(value, subgraph.nodes if per_node else subgraph.edges, data.__cat_dim__(key, value))
    if "n_id" not in data:
        batch.n_id = subgraph.nodes
    if "e_id" not in data:
        batch.e_id = subgraph.edges
    # PyG drops an attribute that is set to None.
    batch.batch = subgraph.trees
    batch.num_sampled_nodes = subgraph.nodes_per_hop
    batch.num_sampled_edges = subgraph.edges_per_hop
    return batch


def _select(value: Any, index: Tensor, dim: int) -> Any:
    if isinstance(value, list | tuple):
        return [value[i] for i in index.tolist()]
    return index_select(value, index.to(getattr(value, "device", "cpu")), dim)
