"""Relational convolutions, which multiply only the (relation, target) pairs that have an edge."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn as pyg

from fusedgnn.compat import is_plain_eager
from fusedgnn.graph import Graph, internal
from fusedgnn.nn import traced
from fusedgnn.nn.edges import graph_of, is_matrix, node_counts
from fusedgnn.nn.layer import FusedLayer, unlisted
from fusedgnn.nn.modules import is_saved, reducers_of
from fusedgnn.nn.relations import Pairs, pairs_of, products
from fusedgnn.ops.dense import linear
from fusedgnn.ops.run import FLOATS, run_in_order, signature
from fusedgnn.program import catalogue

__all__ = ["RGCNConv"]

_PLAIN = (Tensor, torch.nn.Parameter)


class Relational(FusedLayer):
    """A call that does not go by pairs takes PyG's `forward`, in which `propagate` is traced like any other layer's."""

    _aggregates_input = True
    _harmless_drivers = (traced.TracedDriver,)

    def _reducer(self) -> str | None:
        """Of one relation's messages to one target; None if kernels have none for it."""
        raise NotImplementedError

    def _sum_type(self, messages: Tensor) -> torch.dtype:
        """The type in which PyG adds up the relations."""
        raise NotImplementedError

    def _convolve(self, x: Any, edges: Any, types: Any) -> Tensor:
        x_src, x_dst = x[:2] if isinstance(x, tuple) else (x, x)
        found = self._unfit(x_src, x_dst, edges, types) or self._pairs(x_src, x_dst, edges, types)
        if isinstance(found, str):
            return self._stock.forward(self, x, self._for_tracing(found, edges), types)

        weight, root, bias = self.weight, self.root, self.bias
        if self.num_bases is not None:
            weight = (self.comp @ weight.flatten(1)).view(self.num_relations, *weight.shape[1:])
        private = (0,) if x_src is x_dst and is_saved(x_dst, root) else ()
        program = signature(catalogue.spmm, self._reducer(), False)
        (hidden,) = run_in_order(program, found.from_sources, [x_src], private=private)
        if autocasts := torch.is_autocast_enabled(x_src.device.type):
            hidden, weight = _autocast(hidden), _autocast(weight)
        messages = products(hidden, weight, found.counts)
        del hidden  # without gradients, it need not outlive the product
        program = signature(catalogue.spmm, "sum", False)
        (out,) = run_in_order(program, found.to_targets, [messages], self._sum_type(messages))
        if root is not None:
            if not autocasts and out.dtype == root.dtype and (bias is None or bias.dtype == root.dtype):
                return linear(x_dst, root.T, bias, add_to=out)
            out = out + x_dst @ root
        return out if bias is None else out + bias

    def _unfit(self, x_src: Any, x_dst: Any, edges: Any, types: Any) -> str:
        if not is_plain_eager():
            return "torch.compile or a transform is at work, and the number of pairs depends on the data"
        if not (_is_float_matrix(x_src) and _is_float_matrix(x_dst) and x_src.shape[1] == self.in_channels_l):
            return "the features are not dense floating-point matrices of the layer's width"
        if is_matrix(edges):
            return "the graph is a sparse matrix"
        if type(types) is not Tensor or types.dtype not in (torch.int64, torch.int32) or types.layout != torch.strided:
            return "edge_type is not a dense tensor of int64 or int32"
        if self._reducer() is None or self._decomposed_layers > 1:
            return "the aggregator is not a plain sum, mean, max or min over all the features"
        return ""

    def _pairs(self, x_src: Tensor, x_dst: Tensor, edges: Any, types: Tensor) -> Pairs | str:
        """Or why there are none. PyG's forms differ in which bad ids they refuse, wrap or skip, so those are theirs."""
        try:
            if reason := self._obstacle(x_src, x_dst, edges):
                return reason
            graph = graph_of(edges, node_counts(edges, x_src, x_dst, None), self.flow)
        except (IndexError, ValueError) as error:
            return str(error)
        if not internal.is_whole(graph) or internal.has_loops(graph):
            return "the graph does not list all its edges"
        if types.shape != (graph.num_edges,) or not types.device == graph.device == x_src.device:
            return "edge_type does not have one type per edge, on the device of the graph and the features"
        return pairs_of(graph, types, self.num_relations) or "an edge type is out of range"

    def _for_tracing(self, reason: str, edges: Any) -> Any:
        """The edges for PyG's `forward`. A traced `propagate` tells `explain` itself what it fuses and what not."""
        if isinstance(edges, Graph) and not internal.is_whole(edges):
            raise ValueError(f"{type(self).__name__} needs a whole graph, not one rank's part of it")
        if not torch.compiler.is_compiling() and traced.ensure(self):
            return edges.edge_index if isinstance(edges, Graph) else edges
        return self._for_pyg(reason, edges)[0]


def _is_float_matrix(x: Any) -> bool:
    return type(x) in _PLAIN and x.layout is torch.strided and x.dim() == 2 and x.dtype in FLOATS


def _autocast(x: Tensor) -> Tensor:
    """As autocast does for a product, unless that is given its output."""
    return x if x.dtype is torch.float64 else x.to(torch.get_autocast_dtype(x.device.type))


class RGCNConv(Relational, unlisted(pyg.RGCNConv)):  # type: ignore[misc]
    """`torch_geometric.nn.RGCNConv`, fused."""

    # propagate_type: (x: Tensor, edge_type_ptr: OptTensor)
    _stock = pyg.RGCNConv

    def forward(self, x: Any, edge_index: Any, edge_type: Tensor | None = None) -> Tensor:
        return self._convolve(x, edge_index, edge_type)

    def _reducer(self) -> str | None:
        reducers = () if isinstance(self.aggr_module, pyg.MultiAggregation) else reducers_of(self.aggr_module)
        return reducers[0] if reducers else None

    def _sum_type(self, messages: Tensor) -> torch.dtype:
        return torch.promote_types(torch.get_default_dtype(), messages.dtype)


class FastRGCNConv(Relational, unlisted(pyg.FastRGCNConv)):  # type: ignore[misc]
    """What `accelerate` makes of `torch_geometric.nn.FastRGCNConv`."""

    # propagate_type: (x: Tensor, edge_type: OptTensor)
    _stock = pyg.FastRGCNConv

    def forward(self, x: Any, edge_index: Any, edge_type: Tensor | None = None) -> Tensor:
        return self._convolve(x, edge_index, edge_type)

    def _reducer(self) -> str | None:
        return "mean" if self.aggr == "mean" else "sum" if self.aggr in ("add", "sum") else None

    def _sum_type(self, messages: Tensor) -> torch.dtype:
        # The mean multiplies by a reciprocal, which autocast widens on a GPU.
        return messages.new_empty(0).reciprocal().dtype if self.aggr == "mean" else messages.dtype
