"""GCNConv. Degrees scale the messages inside the kernel, so no normalised copy of the graph is made."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.typing import SparseTensor

from fusedgnn.compat import is_plain_eager
from fusedgnn.graph import Graph, internal
from fusedgnn.nn.edgeless import edgeless
from fusedgnn.nn.edges import graph_of, is_matrix, node_counts, weights_of
from fusedgnn.nn.layer import FusedLayer, unlisted
from fusedgnn.nn.modules import commutes, is_plain, is_saved, project, reducers_of
from fusedgnn.ops.dense import linear
from fusedgnn.ops.run import run, signature
from fusedgnn.program import catalogue

__all__ = ["GCNConv"]


class GCNConv(FusedLayer, unlisted(pyg.GCNConv)):  # type: ignore[misc]
    """`torch_geometric.nn.GCNConv`, fused. It is fast without `cached=True`."""

    # propagate_type: (x: Tensor, edge_weight: OptTensor)
    _stock = pyg.GCNConv
    _cached_edge_index: Any
    _cached_adj_t: Any

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        reason = self._obstacle(x, None, edge_index)
        if not (reason or self.fuse or edge_weight is None) and isinstance(edge_index, SparseTensor):
            reason = "edge_weight replaces a SparseTensor's normalised values"
        if reason:
            edge_index, _, edge_weight = self._for_pyg(reason, edge_index, weight=edge_weight)
            return super().forward(x, edge_index, edge_weight)

        cache = self._cache(x, edge_index, edge_weight) if self.normalize else None
        if cache is not None:
            edge_index, edge_weight = cache
        normalises, reducers = self.normalize and cache is None, reducers_of(self.aggr_module)
        counts = node_counts(edge_index, x, x if normalises else None, None)
        graph = graph_of(edge_index, counts, self.flow, additive=reducers == ("sum",))
        weight = weights_of(self, edge_index, graph, edge_weight, x.dtype)
        if normalises and self.add_self_loops:
            if weight is None and self.improved and is_matrix(edge_index):
                weight = torch.ones(graph.num_edges, dtype=x.dtype, device=graph.device)
            if weight is not None:
                weight = self._with_loop_weights(edge_index, graph, weight, 2.0 if self.improved else 1.0)
            graph = internal.with_loops(graph)
        scale = _degree_scale(graph, weight, x.dtype) if normalises else None

        lin, bias, private = self.lin, self.bias, []
        # With loops the weights are a copy, and without normalisation PyG's messages save them.
        if self.add_self_loops if normalises else x.requires_grad or (is_plain(lin) and lin.weight.requires_grad):
            private.append("weight")
        widens = commutes(lin, reducers, x, weight) and lin.bias is None and x.shape[-1] <= lin.weight.shape[0]
        if widens and self._reads_every_row(graph):
            if is_saved(x, lin.weight):
                private.append("x")
            return linear(self._aggregated(graph, x, weight, scale, None, x.dtype, private), lin.weight, bias)
        if is_plain(lin):
            private.append("x")
        hidden = project(lin, x)
        dtype = hidden.dtype
        for other in (x if normalises and weight is None else weight, bias):  # PyG's own weights have the type of x
            dtype = dtype if other is None else torch.promote_types(dtype, other.dtype)
        return self._aggregated(graph, hidden, weight, scale, bias, dtype, private, is_matrix(edge_index))

    def _reads_every_row(self, graph: Graph) -> bool:
        """Whether the gradient of `lin` takes in the same nodes before the aggregation as after it."""
        if (self.normalize and self.add_self_loops) or not (torch.is_grad_enabled() and self.lin.weight.requires_grad):
            return True
        return internal.is_whole(graph) and edgeless(graph, "source") is None and edgeless(graph, "target") is None

    def _cache(self, x: Tensor, edges: Any, weight: Tensor | None) -> tuple[Any, Tensor | None] | None:
        """The normalised edges and weights of the first call, kept where and as PyG keeps them."""
        options = (x.shape[-2], self.improved, self.add_self_loops, self.flow, x.dtype)
        if isinstance(edges, SparseTensor):
            if self.cached and self._cached_adj_t is None:
                self._cached_adj_t = gcn_norm(edges, weight, *options)
            return None if self._cached_adj_t is None else (self._cached_adj_t, None)
        if self.cached and self._cached_edge_index is None:
            if not is_matrix(edges):  # bad input must not be kept
                graph = graph_of(edges, node_counts(edges, x, x, None), "source_to_target")
                weight = weights_of(self, edges, graph, weight, x.dtype)
                edges = graph.edge_index if isinstance(edges, Graph) else edges
            self._cached_edge_index = gcn_norm(edges, weight, *options)
        return self._cached_edge_index

    def _with_loop_weights(self, edges: Any, graph: Graph, weight: Tensor, fill: float) -> Tensor:
        """The weights, then one per node for its loop. What becomes of an existing loop depends on the format."""
        loops = weight.new_full((graph.num_targets + 1,), fill)
        if not isinstance(edges, SparseTensor):
            ids, nodes = _existing_loops(graph)
            loops = loops.index_put((nodes,), weight[ids], accumulate=is_matrix(edges))
        return torch.cat([weight, loops[:-1]])


def _existing_loops(graph: Graph) -> tuple[Tensor | slice, Tensor]:
    """Their edge ids and nodes. To keep shapes static, the compiler and a GPU put the other edges at a spare node."""
    index, spare = internal.index(graph), graph.num_targets
    if torch.compiler.is_compiling() or not index.is_cpu:
        return slice(None), torch.where(index[0] == index[1], index[0], spare).clamp(0, spare).long()

    def find() -> tuple[Tensor, Tensor]:
        ids = (index[0] == index[1]).nonzero()[:, 0]
        return ids.to(graph.device), index[0, ids].to(graph.device, torch.int64)

    return internal.structure(graph).derived("existing loops", find)


def _degree_scale(graph: Graph, weight: Tensor | None, dtype: torch.dtype) -> Tensor:
    """One over the root of each node's degree; zero for a degree of zero."""
    dtype = torch.promote_types(torch.promote_types(dtype, torch.float32), dtype if weight is None else weight.dtype)

    def compute() -> Tensor:
        program = signature(catalogue.degrees if weight is None else catalogue.weighted_degrees)
        (degree,) = run(program, graph, {"weight": weight}, dtype)
        zero = degree == 0
        return degree.masked_fill(zero, 1).rsqrt().masked_fill(zero, 0)

    if weight is None and is_plain_eager():
        return internal.structure(graph).derived(("degree scale", dtype), compute)
    return compute()
