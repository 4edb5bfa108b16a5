"""One view of `Data` and `HeteroData`: a plain graph has one node type and one edge type, both called None."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.typing import SparseTensor, TensorFrame

from fusedgnn.graph import Graph

NodeType = str | None
EdgeType = tuple[str, str, str] | None


def node_stores(data: Data | HeteroData) -> dict[NodeType, Any]:
    return {store._key: store for store in data.node_stores}


def edge_stores(data: Data | HeteroData) -> dict[EdgeType, Any]:
    """Those that hold edges. Another, such as one with only labels, is not sampled."""
    return {store._key: store for store in data.edge_stores if "edge_index" in store or "adj_t" in store}


def ends(edge_type: EdgeType) -> tuple[NodeType, NodeType]:
    return (None, None) if edge_type is None else (edge_type[0], edge_type[-1])


def named(kind: NodeType | EdgeType) -> str:
    return "data" if kind is None else f"data[{kind!r}]"


def node_counts(data: Data | HeteroData) -> dict[NodeType, int]:
    counts = {kind: store.num_nodes for kind, store in node_stores(data).items()}
    for kind in [*counts, *(end for edge_type in edge_stores(data) for end in ends(edge_type))]:
        if counts.get(kind) is None:
            raise ValueError(f"{named(kind)} needs num_nodes, or features that tell it")
    return counts


def graph_of(store: Any, size: tuple[int, int]) -> Graph:
    """The store's validated edges, between these numbers of sources and targets."""
    where = named(store._key)
    if "edge_index" in store and "adj_t" in store:
        raise ValueError(f"{where} has both edge_index and adj_t, whose edges may differ; delete one of them")
    try:
        if "edge_index" in store:
            return Graph.from_edge_index(store.edge_index, size=size)
        graph = Graph.from_sparse(store.adj_t)
    except (ValueError, IndexError) as error:
        raise type(error)(f"{where}: {error}") from None
    if not isinstance(store.adj_t, Tensor | SparseTensor):
        raise ValueError(f"{where}: adj_t must be a torch.sparse or torch_sparse matrix")
    return (
        graph if (graph.num_sources, graph.num_targets) == size else Graph.from_edge_index(graph.edge_index, size=size)
    )


def extent(data: Data | HeteroData, store: Any, key: str) -> tuple[int, int | None]:
    """The dimension along which an attribute may run over nodes or edges, and its length there."""
    value = store[key]
    if isinstance(value, list | tuple | TensorFrame):
        return 0, len(value)
    if isinstance(value, Tensor | np.ndarray | SparseTensor):
        shape = value.sizes() if isinstance(value, SparseTensor) else value.shape
        dim = data.__cat_dim__(key, value, store)
        if len(shape) and isinstance(dim, int):
            return dim, shape[dim]
    return 0, None


def checked_ids(name: str, given: Tensor, count: int, kind: NodeType) -> Tensor:
    """A copy, so that it stays as it was checked."""
    ids = given.to("cpu", torch.int64, copy=True)
    outside = ids[(ids < 0) | (ids >= count)]
    if len(outside):
        raise IndexError(f"{name} has the node {int(outside[0])}, but {named(kind)} has {count} nodes")
    return ids
