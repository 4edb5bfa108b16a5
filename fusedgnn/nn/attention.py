"""What the attention layers share: edge features, heads, dropout and the weights that they return."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor

from fusedgnn.capture.options import options_of
from fusedgnn.graph import Graph, internal
from fusedgnn.nn.edges import Size, is_matrix
from fusedgnn.nn.layer import FusedLayer
from fusedgnn.nn.modules import is_plain, project
from fusedgnn.ops import dropout
from fusedgnn.ops.dense import linear, linears
from fusedgnn.ops.run import check_tensor
from fusedgnn.tape import costs

__all__ = ["AttentionLayer"]


class AttentionLayer(FusedLayer):
    def _obstacle(self, x_src: Tensor, x_dst: Tensor | None, edges: Any, size: Size = None) -> str:
        lin = self.lin_edge
        if lin is not None and not (is_plain(lin, allow_lazy=True) and lin.bias is None):
            return "lin_edge is not a stock Linear without hooks, so it must see every edge"
        return super()._obstacle(x_src, x_dst, edges, size)

    def _in_heads(self, *pairs: tuple[Any, Tensor]) -> list[Tensor]:
        """What each Linear makes of its input."""
        if all(x is pairs[0][1] and is_plain(lin) for lin, x in pairs):
            results = linears(pairs[0][1], *[(lin.weight, lin.bias) for lin, _ in pairs])
        else:
            results = [project(lin, x) for lin, x in pairs]
        return [each.view(each.shape[0], self.heads, self.out_channels) for each in results]

    def _private(self, **linears: Any) -> list[str]:
        """The names of the operands that nothing else sees, given the Linear that is about to make each."""
        return ["mask", "seed", *[name for name, lin in linears.items() if is_plain(lin)]]

    def _edge_features(self, edges: Any, graph: Graph, given: Tensor | None) -> Tensor | None:
        """As [edges, features]. A matrix's values serve, unless they are scalars."""
        if given is None and is_matrix(edges) and graph.weight is not None and graph.weight.dim() > 1:
            given = graph.weight
        if given is None or self.lin_edge is None:
            return given
        check_tensor("edge_attr", given, graph)
        features = given[:, None] if given.dim() == 1 else given
        if features.dim() > 2:  # PyG's view of their projection does the same
            features = features.flatten(0, -2)
        if features.dim() == 2 and features.shape[0] == 1 and not getattr(self, "add_self_loops", False):
            features = features.expand(graph.num_edges, -1)
        if features.dim() != 2 or features.shape[0] != graph.num_edges:
            raise ValueError(f"edge_attr must have shape [{graph.num_edges}, edge_dim], not {list(given.shape)}")
        return features

    def _edge_projection(self, features: Tensor) -> Tensor:
        """The weight of `lin_edge`, as [heads, width, features]."""
        if hasattr(self.lin_edge, "_hook"):  # a lazy Linear takes its size from its first call
            self.lin_edge(features.new_empty(0, features.shape[1]))
        weight = self.lin_edge.weight
        if weight.shape[1] != features.shape[1]:
            raise ValueError(f"edge_attr has {features.shape[1]} features, but edge_dim is {weight.shape[1]}")
        return weight.view(self.heads, self.out_channels, weight.shape[1])

    def _projects_first(self, graph: Graph, features: Tensor, per_node: bool = False) -> bool:
        """Whether to store the result of `lin_edge`. Otherwise the kernel computes it, or with `per_node` each node."""
        if torch.compiler.is_compiling() or not (features.is_cpu and internal.is_whole(graph)):
            return False
        sizes = graph.num_edges, features.shape[1], self.heads * self.out_channels * features.itemsize
        rival = graph.num_targets * self.heads if per_node else None
        return options_of(self).prefer != "memory" and costs.storing_a_projection_pays(*sizes, rival)

    def _projected(self, features: Tensor) -> Tensor:
        return linear(features, self._edge_projection(features).flatten(0, 1)).unflatten(1, (self.heads, -1))

    def _dropout(self, edges: Any, graph: Graph, dtype: torch.dtype) -> tuple[str, dict[str, Any]]:
        """The program's kind of dropout, and its operands. `dtype` is that of the scores' factors."""
        dropout.check_rate(self.dropout)
        if not self.training or self.dropout == 0:
            return "", {}
        if not options_of(self).exact_dropout:
            return "seed", dropout.seed_operands(self.dropout, graph.device)
        if graph.device.type == "cuda" and torch.is_autocast_enabled("cuda"):  # which widens PyG's softmax
            dtype = torch.promote_types(dtype, torch.float32)
        return "mask", {"mask": self._mask(edges, graph, dtype)}

    def _mask(self, edges: Any, graph: Graph, dtype: torch.dtype) -> Tensor:
        return dropout.mask(self.dropout, (graph.num_edges, self.heads), dtype, graph.device)

    def _merged(self, outputs: Sequence[Tensor]) -> Tensor:
        """The reducers' outputs as one tensor. Heads that are concatenated stay split, so that no view is changed."""
        out = self._combined(outputs)
        if self.concat:
            return out if len(outputs) == 1 else out.view(-1, self.heads * self.out_channels)
        return out if self.heads == 1 else out.mean(dim=1)

    def _with_weights(self, edges: Any, weights: Tensor) -> Any:
        if isinstance(edges, SparseTensor):
            return edges.set_value(weights, layout="coo")
        return edges.edge_index if isinstance(edges, Graph) else edges, weights
