"""Cutting a subgraph out of a `Data` or `HeteroData`, with all its attributes."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.loader.utils import index_select
from torch_geometric.typing import SparseTensor

from fusedgnn import compat
from fusedgnn.sampling.sampler import Edges, Subgraph
from fusedgnn.sampling.stores import EdgeType, NodeType, edge_stores, ends, extent, node_stores


@dataclass(frozen=True)
class Slicer:
    data: Any
    num_nodes: dict[NodeType, int]
    num_edges: dict[EdgeType, int]
    weight_attr: str | None

    def __call__(self, subgraph: Subgraph) -> Any:
        """A shallow copy of the data whose node and edge attributes cover only `subgraph`."""
        batch = copy.copy(self.data)
        # PyG drops an attribute that is set to None.
        for (kind, store), out in zip(node_stores(self.data).items(), node_stores(batch).values(), strict=True):
            nodes = subgraph.nodes[kind]
            self._slice(store, out, nodes.ids, per_edge=False)
            if "num_nodes" in store:
                out.num_nodes = len(nodes.ids)
            if "n_id" not in store:
                out.n_id = nodes.ids
            out.batch, out.num_sampled_nodes = nodes.trees, nodes.per_hop
        for (edge_type, store), out in zip(edge_stores(self.data).items(), edge_stores(batch).values(), strict=True):
            edges = subgraph.edges[edge_type]
            if "adj_t" in store:
                sources, targets = (len(subgraph.nodes[end].ids) for end in ends(edge_type))
                order = (edges.index[1] * sources + edges.index[0]).argsort(stable=True)  # as a matrix stores them
                edges = replace(edges, index=edges.index[:, order], ids=None if edges.ids is None else edges.ids[order])
                out.adj_t = _matrix_like(store.adj_t, edges, (targets, sources))
            else:
                out.edge_index = edges.index.to(store.edge_index.device)
            self._slice(store, out, edges.ids, per_edge=True)
            if "e_id" not in store:
                out.e_id = edges.ids
            out.num_sampled_edges = edges.per_hop
        for out in batch.edge_stores:  # labelled links name the whole graph's nodes, and most leave the batch
            for labels in [key.removesuffix("_index") for key in out if key.endswith("edge_label_index")]:
                out[f"{labels}_index"] = out[labels] = out[f"{labels}_time"] = None
        return batch

    def _slice(self, store: Any, out: Any, ids: Tensor | None, per_edge: bool) -> None:
        kind = store._key
        count = self.num_edges[kind] if per_edge else self.num_nodes[kind]
        only_names_tell = kind is None and self.num_nodes[None] == self.num_edges[None]
        for key, value in store.items():
            dim, length = (0, None) if key in ("edge_index", "adj_t") else extent(self.data, store, key)
            if length == count and not (only_names_tell and self._names_edges(key) != per_edge):
                out[key] = None if ids is None else _select(value, ids, dim)

    def _names_edges(self, key: str) -> bool:
        return "edge" in key or key in (self.weight_attr, "e_id")


def _matrix_like(matrix: Any, edges: Edges, shape: tuple[int, int]) -> Any:
    if isinstance(matrix, SparseTensor):
        source, target = edges.index.to(matrix.device())
        has_values = matrix.has_value() and edges.ids is not None
        values = _select(matrix.storage.value(), edges.ids, 0) if has_values else None
        return SparseTensor(row=target, col=source, value=values, sparse_sizes=shape, is_sorted=True)
    source, target = index = edges.index.to(matrix.device)
    values = compat.coo_parts(matrix)[1] if matrix.is_sparse else matrix.values()
    size = (*shape, *values.shape[1:])
    values = values.new_ones(len(source), *size[2:]) if edges.ids is None else _select(values, edges.ids, 0)
    if matrix.is_sparse:
        return torch.sparse_coo_tensor(index.flip(0), values, size, check_invariants=False)
    offsets = torch.searchsorted(target, torch.arange(shape[0] + 1, device=target.device))
    return torch.sparse_csr_tensor(offsets, source, values, size, check_invariants=False)


def _select(value: Any, index: Any, dim: int) -> Any:
    if isinstance(value, list | tuple):
        return [value[i] for i in index.tolist()]
    if isinstance(value, SparseTensor):
        return value.index_select(dim, index.to(value.device()))
    index = index.to(getattr(value, "device", "cpu"))
    if isinstance(value, Tensor) and value.layout != torch.strided:  # PyG's would write into dense shared memory
        return _select_sparse(value, index, dim)
    return index_select(value, index, dim)


def _select_sparse(value: Tensor, index: Tensor, dim: int) -> Tensor:
    """Rows of a matrix that is stored by rows are found without reading the others, which torch's own would do."""
    if dim == 0 and value.layout == torch.sparse_csr and value.crow_indices().dim() == 1:
        offsets, places = _runs(value.crow_indices()[index].long(), value.crow_indices()[index + 1].long())
        columns, entries = value.col_indices()[places].long(), value.values()[places]
        return torch.sparse_csr_tensor(
            offsets, columns, entries, (len(index), *value.shape[1:]), check_invariants=False
        )
    if dim == 0 and value.is_sparse and value.is_coalesced() and value.sparse_dim():
        rows = value.indices()[0].contiguous()
        offsets, places = _runs(torch.searchsorted(rows, index), torch.searchsorted(rows, index, right=True))
        indices, size = value.indices()[:, places], (len(index), *value.shape[1:])
        indices[0] = torch.repeat_interleave(offsets.diff())
        return torch.sparse_coo_tensor(indices, value.values()[places], size, is_coalesced=True, check_invariants=False)
    selected = value.to_sparse_coo().index_select(dim, index).coalesce()
    return selected.to_sparse_csc() if value.layout == torch.sparse_csc else selected


def _runs(starts: Tensor, stops: Tensor) -> tuple[Tensor, Tensor]:
    """Where each range begins once they are joined, and the joined ranges."""
    offsets = torch.cat([starts.new_zeros(1), (stops - starts).cumsum(0)])
    shifts = (starts - offsets[:-1]).repeat_interleave(stops - starts)
    return offsets, shifts + torch.arange(len(shifts), device=shifts.device)
