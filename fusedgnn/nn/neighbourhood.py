"""Layers that combine a node's own features with an aggregate of its neighbours'."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.nn import functional
from torch_geometric import nn as pyg

from fusedgnn.backends.memory import snapshot
from fusedgnn.graph import Graph, internal
from fusedgnn.nn.edgeless import cleared, edgeless
from fusedgnn.nn.edges import Features, Size, graph_of, is_matrix, node_counts, pair, weights_of
from fusedgnn.nn.layer import FusedLayer, unlisted
from fusedgnn.nn.modules import commutes, is_plain, is_saved, project, reducers_of, through
from fusedgnn.ops.dense import linear
from fusedgnn.ops.run import run, signature
from fusedgnn.program import layers
from fusedgnn.tape import costs

__all__ = ["GINConv", "GraphConv", "SAGEConv"]


def _narrows_first(weight: Tensor, x: Tensor, graph: Graph) -> bool:
    if weight.shape[0] >= x.shape[-1]:
        return False
    if x.is_cpu or torch.compiler.is_compiling() or not (is_grad_enabled() and internal.is_whole(graph)):
        return True
    return costs.narrowing_first_pays_on_a_gpu(graph.num_edges, x.shape[-1])


def _saved_by_messages(x: Tensor) -> tuple[str, ...]:
    """The operands that PyG's product of weights and features saves as they are."""
    return ("weight",) if x.requires_grad else ()


class _Neighbourhood(FusedLayer):
    _aggregates_input = True

    def _implicitly_weighted(self, edges: Any, counts: tuple[int, int], x: Tensor) -> tuple[Graph, Tensor | None]:
        """For a layer that takes no weights: PyG still multiplies by the values of a torch.sparse matrix."""
        weighted = isinstance(edges, Tensor) and is_matrix(edges) and self.fuse
        graph = graph_of(edges, counts, self.flow, additive=weighted and reducers_of(self.aggr_module) == ("sum",))
        return graph, weights_of(self, edges, graph, None, x.dtype) if weighted else None

    def _two_linears(
        self,
        graph: Graph,
        weight: Tensor | None,
        lin: pyg.Linear,
        x: Tensor,
        root: pyg.Linear,
        x_dst: Tensor | None,
        matrix: bool,
        made_x: bool = False,
    ) -> Tensor:
        """`lin(aggregate of x) + root(x_dst)`, aggregating on the narrower side of `lin`."""
        plain_root = x_dst is not None and is_plain(root)
        # PyG saves x for the root's gradient alone. Otherwise the caller may change it before the backward pass.
        stays = made_x or (x is x_dst and plain_root and is_saved(x, root.weight))
        private = _saved_by_messages(x)
        if commutes(lin, reducers_of(self.aggr_module), x, weight) and _narrows_first(left := lin.weight, x, graph):
            if is_grad_enabled() and left.requires_grad:
                read = cleared(x, edgeless(graph, "source"))
                x = snapshot(x) if read is x and not stays else read
            out = self._aggregated(graph, linear(x, left), weight, private=(*private, "x"))
            if x_dst is not None and plain_root and root.bias is None:
                return linear(x_dst, root.weight, lin.bias, add_to=out)
            out = out if lin.bias is None else out + lin.bias
        else:
            plain_root = plain_root and is_plain(lin)  # a hook may hold on to the output, which must then stay intact
            private = (*private, "x") if stays else private
            out = project(lin, self._aggregated(graph, x, weight, private=private, matrix=matrix))
        if x_dst is None:
            return out
        return project(root, x_dst, add_to=out) if plain_root else out + project(root, x_dst)


class SAGEConv(_Neighbourhood, unlisted(pyg.SAGEConv)):  # type: ignore[misc]
    """`torch_geometric.nn.SAGEConv`, fused."""

    # propagate_type: (x: OptPairTensor)
    _stock = pyg.SAGEConv

    def forward(self, x: Features, edge_index: Any, size: Size = None) -> Tensor:
        x_src, x_dst = pair(x)
        if not self.root_weight and is_matrix(edge_index):
            x_dst = None
        reason = self._obstacle(x_src, x_dst, edge_index, size)
        if reason:
            edge_index, size, _ = self._for_pyg(reason, edge_index, size)
            return super().forward(x, edge_index, size)

        graph, weight = self._implicitly_weighted(edge_index, node_counts(edge_index, x_src, x_dst, size), x_src)
        if projects := self.project and hasattr(self, "lin"):
            x_src = project(self.lin, x_src).relu()
        root, x_dst = (self.lin_r, x_dst) if self.root_weight else (None, None)
        out = self._two_linears(graph, weight, self.lin_l, x_src, root, x_dst, is_matrix(edge_index), projects)
        return functional.normalize(out, dim=-1) if self.normalize else out


class GraphConv(_Neighbourhood, unlisted(pyg.GraphConv)):  # type: ignore[misc]
    """`torch_geometric.nn.GraphConv`, fused."""

    # propagate_type: (x: OptPairTensor, edge_weight: OptTensor)
    _stock = pyg.GraphConv

    def forward(self, x: Features, edge_index: Any, edge_weight: Tensor | None = None, size: Size = None) -> Tensor:
        x_src, x_dst = pair(x)
        reason = self._obstacle(x_src, x_dst, edge_index, size)
        if reason:
            edge_index, size, edge_weight = self._for_pyg(reason, edge_index, size, edge_weight)
            return super().forward(x, edge_index, edge_weight, size)

        additive = self.fuse and reducers_of(self.aggr_module) == ("sum",)
        graph = graph_of(edge_index, node_counts(edge_index, x_src, x_dst, size), self.flow, additive)
        weight = weights_of(self, edge_index, graph, edge_weight, x_src.dtype)
        return self._two_linears(graph, weight, self.lin_rel, x_src, self.lin_root, x_dst, is_matrix(edge_index))


class GINConv(_Neighbourhood, unlisted(pyg.GINConv)):  # type: ignore[misc]
    """`torch_geometric.nn.GINConv`, fused."""

    # propagate_type: (x: OptPairTensor)
    _stock = pyg.GINConv

    def forward(self, x: Features, edge_index: Any, size: Size = None) -> Tensor:
        x_src, x_dst = pair(x)
        reason = self._obstacle(x_src, x_dst, edge_index, size)
        if reason:
            edge_index, size, _ = self._for_pyg(reason, edge_index, size)
            return super().forward(x, edge_index, size)

        graph, weight = self._implicitly_weighted(edge_index, node_counts(edge_index, x_src, x_dst, size), x_src)
        reducers, private = reducers_of(self.aggr_module), _saved_by_messages(x_src)
        alike = x_dst is not None and x_dst.dim() == x_src.dim() == 2 and x_dst.shape[1] == x_src.shape[1]
        one_program = len(reducers) == 1 and not self._breaks_ties(is_matrix(edge_index), x_src, weight)
        if alike and x_dst.is_floating_point() and one_program and (eps := self.eps).numel() == 1:
            tensors = {"x": x_src, "root": x_dst, "eps": eps.view(()), "weight": weight}
            if eps.requires_grad:  # for which PyG saves the root's features
                private = (*private, "root", "x") if x_src is x_dst else (*private, "root")
            program = signature(layers.gin, reducers[0], weight is not None)
            return through(self.nn, run(program, graph, tensors, private=private)[0])
        out = self._aggregated(graph, x_src, weight, private=private, matrix=is_matrix(edge_index))
        return through(self.nn, out if x_dst is None else out + (1 + self.eps) * x_dst)
