"""TransformerConv. Under a sum or a mean, edge features are projected once per node instead of once per edge."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.typing import SparseTensor

from fusedgnn.nn.attention import AttentionLayer
from fusedgnn.nn.edgeless import cleared, edgeless
from fusedgnn.nn.edges import Features, graph_of, is_matrix, node_counts, pair
from fusedgnn.nn.layer import unlisted
from fusedgnn.nn.modules import LINEAR_REDUCERS, is_plain, is_saved, project, reducers_of
from fusedgnn.ops.dense import linear
from fusedgnn.ops.run import Scalar, run, signature
from fusedgnn.program import layers

__all__ = ["TransformerConv"]


class TransformerConv(AttentionLayer, unlisted(pyg.TransformerConv)):  # type: ignore[misc]
    """`torch_geometric.nn.TransformerConv`, fused."""

    # propagate_type: (query: Tensor, key: Tensor, value: Tensor, edge_attr: OptTensor)
    _stock = pyg.TransformerConv

    def forward(
        self,
        x: Features,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        x_src, x_dst = pair(x)
        reason = self._obstacle(x_src, x_dst, edge_index)
        if not reason and self.lin_edge is None and (edge_attr is not None or _holds_features(edge_index)):
            reason = "edge features without edge_dim are broadcast onto the values"
        if reason:
            return super().forward(x, self._for_pyg(reason, edge_index)[0], edge_attr, return_attention_weights)
        if x_dst is None:
            raise ValueError("x must hold the features of the targets too")

        graph = graph_of(edge_index, node_counts(edge_index, x_src, x_dst, None), self.flow)
        features = self._edge_features(edge_index, graph, edge_attr)
        if features is None and self.lin_edge is not None:
            raise ValueError("edge_attr is missing, but the layer has an edge_dim")
        private = [*self._private(query=self.lin_query, key=self.lin_key, value=self.lin_value), "edge_query"]
        query, key, value = self._in_heads((self.lin_query, x_dst), (self.lin_key, x_src), (self.lin_value, x_src))
        tensors: dict[str, Any] = {"query": query, "scale": Scalar(self.out_channels**-0.5), "edge_attr": features}
        tensors["key"], tensors["value"] = key, value
        reducers, edges, dtype = reducers_of(self.aggr_module), "", query.dtype
        if features is not None and self._projects_first(graph, features, per_node=reducers in LINEAR_REDUCERS):
            edges, tensors["edge_attr"] = "given", self._projected(features)
        elif features is not None and reducers in LINEAR_REDUCERS:
            edges, blocks = "raw", torch.block_diag(*self._edge_projection(features).unbind())
            unread = edgeless(graph, "target") if blocks.requires_grad else None
            read = cleared((query if "query" in private else query.clone()).flatten(1), unread)
            tensors["edge_query"] = linear(read, blocks.T).unflatten(1, (self.heads, features.shape[1]))
        elif features is not None:
            edges, tensors["projection"] = "projected", self._edge_projection(features).movedim(-1, 0)
        if features is not None and (edges == "given" or is_saved(features, self.lin_edge.weight)):
            private.append("edge_attr")

        dropout, random = self._dropout(edge_index, graph, dtype)
        tensors.update(random)
        program: tuple[Any, ...] = (layers.transformer, edges, reducers, dropout)
        if isinstance(return_attention_weights, bool):  # in two programs, so that the output depends on the weights
            (tensors["weights"],) = run(signature(layers.weights_alone, *program), graph, tensors, dtype, private)
            program = (layers.given_weights, *program)
        outputs = list(run(signature(*program), graph, tensors, dtype, private))
        if edges == "raw":
            outputs[0] = linear(outputs[1].flatten(1), blocks, add_to=outputs[0])
            if unread is not None:  # those rows are zero already, but their gradients need not be finite
                outputs[0] = outputs[0].masked_fill(unread[:, None, None], 0)
        out = self._with_root(self._merged(outputs[: len(reducers)]), x_dst, is_ours=len(reducers) == 1)
        return (out, self._with_weights(edge_index, tensors["weights"])) if "weights" in tensors else out

    def _with_root(self, out: Tensor, x_dst: Tensor, is_ours: bool) -> Tensor:
        if self.root_weight and self.lin_beta is None and is_ours and is_plain(self.lin_skip):
            return project(self.lin_skip, x_dst, add_to=out).flatten(1)
        out = out.flatten(1)
        if not self.root_weight:
            return out
        skip = project(self.lin_skip, x_dst)
        if self.lin_beta is None:
            return out + skip
        if is_plain(self.lin_beta):  # the gate is linear in its three inputs, so they need not be joined
            of_out, of_skip, of_difference = self.lin_beta.weight.chunk(3, dim=1)
            gate = linear(out, of_out + of_difference, self.lin_beta.bias) + linear(skip, of_skip - of_difference)
        else:
            gate = self.lin_beta(torch.cat([out, skip, out - skip], dim=-1))
        return torch.lerp(out, skip, gate.sigmoid())


def _holds_features(edges: Any) -> bool:
    return is_matrix(edges) and (len(edges.sizes()) if isinstance(edges, SparseTensor) else edges.dim()) > 2
