"""GATConv and GATv2Conv. Scores, softmax, dropout, aggregation and bias are one program."""

from typing import Any

import torch
import torch_geometric
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.typing import SparseTensor, torch_sparse
from torch_geometric.utils import add_self_loops, remove_self_loops
from torch_geometric.utils.sparse import set_sparse_value

from fusedgnn.backends.memory import snapshot
from fusedgnn.graph import Graph, internal
from fusedgnn.nn.attention import AttentionLayer
from fusedgnn.nn.edges import Features, Size, graph_of, is_matrix, node_counts, pair
from fusedgnn.nn.layer import unlisted
from fusedgnn.nn.modules import is_plain, is_saved, project, reducers_of
from fusedgnn.ops.dropout import listed_ids, looped_mask
from fusedgnn.ops.run import Scalar, run, signature
from fusedgnn.program import layers

__all__ = ["GATConv", "GATv2Conv"]

_FILLS = {"add": "sum", "sum": "sum", "mean": "mean", "max": "max", "amax": "max", "min": "min", "amin": "min"}
# Before PyG 2.8, return_attention_weights=False returns them too.
_FALSE_RETURNS_WEIGHTS = tuple(map(int, torch_geometric.__version__.split(".")[:2])) < (2, 8)


class _Additive(AttentionLayer):
    def _loop_obstacle(self, edges: Any, edge_attr: Tensor | None) -> str:
        if not self.add_self_loops:
            return ""
        if is_matrix(edges) and (self.edge_dim if isinstance(edges, SparseTensor) else edge_attr) is not None:
            return "self-loops cannot be added to a sparse matrix with separate edge features"
        if self.lin_edge is not None and isinstance(self.fill_value, str) and self.fill_value not in _FILLS:
            return "fill_value is not a sum, mean, max or min"
        return ""

    def _early_residual(self, x_dst: Tensor | None) -> Tensor | None:
        """A residual that has to be called goes first, as in PyG: lazy weights are drawn in the order of the calls."""
        if self.res is None or x_dst is None:
            return None
        accumulates = is_plain(self.res) and len(reducers_of(self.aggr_module)) == 1  # into the kernel's own output
        return None if accumulates else self.res(x_dst)

    def _joined(self, graph: Graph, of_edges: Tensor, of_loops: Tensor) -> Tensor:
        return torch.cat([of_edges, of_loops.expand(min(graph.num_sources, graph.num_targets), -1)])

    def _not_loops(self, graph: Graph) -> Tensor:
        return (internal.index(graph)[0] != internal.index(graph)[1]).to(graph.device)

    def _loop_features(self, graph: Graph, features: Tensor) -> Tensor:
        """A row for each new loop, or one for them all."""
        fill = self.fill_value
        if isinstance(fill, Tensor):  # autograd must not save the caller's own
            return torch.atleast_2d(fill.to(features, copy=torch.is_grad_enabled())).expand(-1, features.shape[1])
        if not isinstance(fill, str):
            return features.new_full((1, features.shape[1]), 1.0 if fill is None else fill)
        # PyG combines the edges of each node in the index's second row, whatever the flow.
        program = signature(layers.loop_features, _FILLS[fill], self.flow != "source_to_target")
        counts = self._not_loops(graph).to(torch.promote_types(features.dtype, torch.float32))
        (combined,) = run(program, graph, {"edge_attr": features, "counts": counts}, features.dtype, ("counts",))
        return combined[: graph.num_sources]

    def _mask(self, edges: Any, graph: Graph, dtype: torch.dtype) -> Tensor:
        if self.add_self_loops:
            return looped_mask(self.dropout, graph, self.heads, dtype, is_matrix(edges))
        return super()._mask(edges, graph, dtype)

    def _attend(
        self,
        program: tuple[Any, ...],
        graph: Graph,
        tensors: dict[str, Any],
        private: list[str],
        edges: Any,
        x_dst: Tensor | None,
        residual: Tensor | None,
        return_weights: bool | None,
    ) -> Any:
        """Run a builder with its own options, then add what remains of the residual and the bias."""
        with_weights = isinstance(return_weights, bool) if _FALSE_RETURNS_WEIGHTS else bool(return_weights)
        reducers, bias, att = (
            reducers_of(self.aggr_module),
            self.bias,
            tensors["att" if "att" in tensors else "att_src"],
        )
        dropout, random = self._dropout(edges, graph, torch.promote_types(tensors["x_src"].dtype, att.dtype))
        fuses_bias = bias is not None and len(reducers) == 1
        if fuses_bias:  # averaging the heads leaves a bias that all of them have
            tensors["bias"] = bias.view(-1, self.out_channels).expand(self.heads, -1)
        looped = internal.with_loops(graph) if self.add_self_loops else graph
        program = (*program, reducers, dropout, fuses_bias)
        tensors.update(random, slope=Scalar(self.negative_slope))
        if with_weights:  # in two programs, so that the output depends on the weights
            (weights,) = run(signature(layers.weights_alone, *program), looped, tensors, private=private)
            returned, tensors["weights"] = self._rewritten(edges, graph, weights)
            program = (layers.given_weights, *program)
            if self.add_self_loops:  # the caller gets another tensor
                private = [*private, "weights"]

        out = self._merged(run(signature(*program), looped, tensors, private=private))
        if residual is None and self.res is not None and x_dst is not None:
            out = project(self.res, x_dst, add_to=out)
        out = out.flatten(1) if residual is None else out.flatten(1) + residual
        out = out if bias is None or fuses_bias else out + bias
        return (out, returned) if with_weights else out

    def _rewritten(self, edges: Any, graph: Graph, weights: Tensor) -> tuple[Any, Tensor]:
        """PyG's edges and weights, with new loops last or sorted in; and those weights back in the graph's order."""
        edges = edges.edge_index if isinstance(edges, Graph) else edges
        torch_matrix = isinstance(edges, Tensor) and is_matrix(edges)
        if torch_matrix and edges.layout == torch.sparse_coo:
            edges = edges.coalesce()
        listed = weights
        if self.add_self_loops:
            count = min(graph.num_sources, graph.num_targets)
            ids = listed_ids(internal.index(graph), count, is_matrix(edges)).to(graph.device)
            listed = weights.index_select(0, ids)
            weights = torch.zeros_like(weights).index_put((ids,), listed)
            if isinstance(edges, SparseTensor):
                edges = torch_sparse.set_diag(edges)
            else:
                edges = add_self_loops(remove_self_loops(edges)[0], num_nodes=count)[0]
        return self._with_weights(set_sparse_value(edges, listed) if torch_matrix else edges, listed), weights


class GATConv(_Additive, unlisted(pyg.GATConv)):  # type: ignore[misc]
    """`torch_geometric.nn.GATConv`, fused."""

    # propagate_type: (x: OptPairTensor, alpha: Tensor)
    # edge_updater_type: (alpha: OptPairTensor, edge_attr: OptTensor)
    _stock = pyg.GATConv

    def forward(
        self,
        x: Features,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        x_src, x_dst = pair(x)
        reason = self._obstacle(x_src, x_dst, edge_index, size) or self._loop_obstacle(edge_index, edge_attr)
        if reason:
            edge_index, size, _ = self._for_pyg(reason, edge_index, size)
            return super().forward(x, edge_index, edge_attr, size, return_attention_weights)

        graph = graph_of(edge_index, node_counts(edge_index, x_src, x_dst, size), self.flow)
        features = self._edge_features(edge_index, graph, edge_attr)
        residual = self._early_residual(x_dst)
        lin_src, lin_dst = (self.lin_src, self.lin_dst) if self.lin is None else (self.lin, self.lin)
        private = [*self._private(x_src=lin_src, x_dst=lin_dst), "edge_attr"]
        tensors = {"x_src": self._in_heads((lin_src, x_src))[0], "att_src": self.att_src.squeeze(0)}
        if x_dst is not None:
            shared = self.lin is not None and isinstance(x, Tensor)
            tensors["x_dst"] = tensors["x_src"] if shared else self._in_heads((lin_dst, x_dst))[0]
            tensors["att_dst"] = self.att_dst.squeeze(0)
        if features is not None and self.lin_edge is not None:
            # Projection and attention vector are both linear, so one small matrix takes features to scores.
            to_scores = (self._edge_projection(features) * self.att_edge.movedim(0, -1)).sum(1).T
            read = features
            if self.add_self_loops and to_scores.requires_grad:  # PyG saves a copy, without the given loops' rows
                read = features.where(self._not_loops(graph)[:, None], 0)
            elif to_scores.requires_grad and not is_saved(features, self.lin_edge.weight):
                read = snapshot(features)
            scores = read @ to_scores
            if self.add_self_loops:
                scores = self._joined(graph, scores, self._loop_features(graph, features) @ to_scores)
            tensors["edge_attr"] = scores
        program = (layers.gat, x_dst is not None, "edge_attr" in tensors)
        return self._attend(program, graph, tensors, private, edge_index, x_dst, residual, return_attention_weights)


class GATv2Conv(_Additive, unlisted(pyg.GATv2Conv)):  # type: ignore[misc]
    """`torch_geometric.nn.GATv2Conv`, fused."""

    # propagate_type: (x: PairTensor, alpha: Tensor)
    # edge_updater_type: (x: PairTensor, edge_attr: OptTensor)
    _stock = pyg.GATv2Conv

    def forward(
        self,
        x: Features,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        x_src, x_dst = pair(x)
        reason = self._obstacle(x_src, x_dst, edge_index) or self._loop_obstacle(edge_index, edge_attr)
        if reason:
            return super().forward(x, self._for_pyg(reason, edge_index)[0], edge_attr, return_attention_weights)
        if x_dst is None:
            raise ValueError("x must hold the features of the targets too")

        graph = graph_of(edge_index, node_counts(edge_index, x_src, x_dst, None), self.flow)
        features = self._edge_features(edge_index, graph, edge_attr)
        if features is not None and self.lin_edge is None:
            raise ValueError("edge_attr was given, but the layer has no edge_dim")
        residual = self._early_residual(x_dst)
        shared = self.share_weights and isinstance(x, Tensor)
        private = self._private(x_src=self.lin_l, x_dst=self.lin_l if shared else self.lin_r)
        pairs = [(self.lin_l, x_src)] if shared else [(self.lin_l, x_src), (self.lin_r, x_dst)]
        ends = self._in_heads(*pairs)
        tensors = {"x_src": ends[0], "x_dst": ends[-1], "att": self.att.squeeze(0)}
        edges = "" if features is None else "given" if self._projects_first(graph, features) else "projected"
        if features is not None:
            tensors["projection"] = self._edge_projection(features).movedim(-1, 0)
            if self.add_self_loops:
                if edges == "given":  # what the replaced loops hold must not reach the weight's gradient
                    features = features.where(self._not_loops(graph)[:, None], 0)
                features = self._joined(graph, features, self._loop_features(graph, features))
            tensors["edge_attr"] = self._projected(features) if edges == "given" else features
            if edges == "given" or self.add_self_loops or is_saved(features, self.lin_edge.weight):
                private.append("edge_attr")
        program = (layers.gatv2, edges)
        return self._attend(program, graph, tensors, private, edge_index, x_dst, residual, return_attention_weights)
