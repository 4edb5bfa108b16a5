"""Each convolution as row-wise calls around a reduction. These stand in for the layers' `forward` in a recording."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch_geometric import nn as pyg

from fusedgnn import nn as fused
from fusedgnn.graph import Graph, internal
from fusedgnn.graph.graph import checked_index
from fusedgnn.nn.edges import is_matrix, pair
from fusedgnn.nn.gat import _FILLS
from fusedgnn.nn.layer import FusedLayer, interception
from fusedgnn.nn.modules import commutes, reducers_of
from fusedgnn.streaming.recording import Recording, Rows, refuse
from fusedgnn.streaming.reductions import Attention, Loops, OfEdges, OfNeighbours


class _Call:
    """One call of a layer. The methods that are named after layers take the rest of their arguments."""

    def __init__(self, recording: Recording, shared: dict[Hashable, Any], name: str, layer: Any, edges: Any) -> None:
        self.recording, self.shared, self.layer = recording, shared, layer
        self.refuse = partial(refuse, name)
        self.reducers = reducers_of(layer.aggr_module)
        self.own_weight = edges.weight if isinstance(edges, Graph) else None
        if reason := interception(layer) or (isinstance(layer, FusedLayer) and layer._customisation()):
            self.refuse(reason)
        if not self.reducers:
            self.refuse("its aggregator is not a plain sum, mean, max or min, or a list of those")
        if layer.flow != "source_to_target":
            self.refuse("its flow is reversed; flip edge_index instead")
        if isinstance(edges, Rows) or is_matrix(edges):
            self.refuse("its edges are not an edge_index or a Graph")
        if isinstance(edges, Graph):
            self.check_size((edges.num_sources, edges.num_targets))
        self.index = recording.constant(internal.index(edges) if isinstance(edges, Graph) else checked_index(edges))

    def check_size(self, size: Any) -> None:
        if any(count not in (None, self.recording.nodes) for count in size or ()):
            raise ValueError(f"x has {self.recording.nodes} rows, but the graph has {tuple(size)} sources and targets")

    def ends(self, x: Any, size: Any = None) -> tuple[Rows, Rows]:
        self.check_size(size)
        if any(end is None or end.dim() != 2 for end in pair(x)):
            self.refuse("its sources and its targets must each have features of shape [nodes, width]")
        source, target = pair(x)
        rows = self.recording.rows("x", source)
        return rows, rows if target is source else self.recording.rows("x", target)

    def per_edge(self, name: str, data: Tensor | None, dims: int) -> Tensor | None:
        if data is None:
            return None
        if isinstance(data, Rows):
            self.refuse(f"its {name} is computed from node features")
        if data.dim() == 1 and dims == 2:
            data = data[:, None]
        if data.dim() != dims or len(data) != self.index.shape[1]:
            raise ValueError(f"{name} has shape {list(data.shape)}, but the graph has {self.index.shape[1]} edges")
        return self.recording.constant(data)

    def weights(self, given: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        weight = self.per_edge("edge_weight", self.own_weight if given is None else given, 1)
        return weight if weight is None or (given is not None and weight.is_floating_point()) else weight.to(dtype)

    def aggregated(self, x: Tensor, weight: Tensor | None = None, loops: Loops = "keep") -> Tensor:
        value = self.recording.rows("x", x).value
        outputs = [self.recording.stand_in(OfNeighbours(self.index, value, r, weight, loops)) for r in self.reducers]
        return outputs[0] if len(outputs) == 1 else self.layer.aggr_module.combine(outputs)

    def projected_aggregate(self, lin: Any, x: Tensor, weight: Tensor | None = None) -> Tensor:
        """Aggregating on the narrower side of `lin`."""
        if not (commutes(lin, self.reducers, x, weight) and lin.weight.shape[0] < x.shape[1]):
            return lin(self.aggregated(x, weight))
        out = self.aggregated(functional.linear(x, lin.weight), weight)
        return out if lin.bias is None else out + lin.bias

    def gcn(self, x: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        layer, (x, _) = self.layer, self.ends(x)
        hidden, weight = layer.lin(x), self.weights(edge_weight, x.dtype)
        if not layer.normalize:
            out = self.aggregated(hidden, weight)
        elif layer._cached_edge_index is not None and not is_matrix(layer._cached_edge_index[0]):
            self.index, weight = layer._cached_edge_index
            out = self.aggregated(hidden, weight)
        else:
            if self.reducers != ("sum",) or layer._cached_edge_index is not None or layer._cached_adj_t is not None:
                self.refuse("it normalises, and its aggregator is not a sum or it has cached a sparse matrix")
            key = (id(self.index), id(weight), layer.add_self_loops, layer.improved, x.dtype)
            if key not in self.shared:  # the tensors are kept so that their ids stay theirs
                self.shared[key] = (*self._normalisation(weight, x.dtype), self.index, weight)
            scale, loop_weight = self.shared[key][:2]
            hidden = (hidden * scale).to(hidden.dtype)
            out = self.aggregated(hidden, weight, "drop" if layer.add_self_loops else "keep")
            out = ((out + loop_weight * hidden if layer.add_self_loops else out) * scale).to(out.dtype)
        return out if layer.bias is None else out + layer.bias

    def _normalisation(self, weight: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Any]:
        """One over the root of each degree, and each node's loop weight: that of its last loop, if it has any."""
        stand_in, adds_loops = self.recording.stand_in, self.layer.add_self_loops
        one = torch.ones(1, dtype=torch.promote_types(dtype, torch.float32))
        column = (one.expand(self.index.shape[1]) if weight is None else weight)[:, None]
        degree: Tensor = stand_in(OfEdges(self.index, column, "sum", "drop" if adds_loops else "keep"))
        loop_weight: Any = float(adds_loops)
        if adds_loops and weight is not None:
            loop_weight = stand_in(OfEdges(self.index, column, "last", "only", 1.0 + self.layer.improved))
        degree = degree + loop_weight
        return degree.rsqrt().masked_fill(degree == 0, 0), loop_weight

    def sage(self, x: Any, size: Any = None) -> Tensor:
        layer, (source, target) = self.layer, self.ends(x, size)
        out = self.projected_aggregate(layer.lin_l, layer.lin(source).relu() if layer.project else source)
        out = out + layer.lin_r(target) if layer.root_weight else out
        return functional.normalize(out, dim=-1) if layer.normalize else out

    def graph_conv(self, x: Any, edge_weight: Tensor | None = None, size: Any = None) -> Tensor:
        source, target = self.ends(x, size)
        weight = self.weights(edge_weight, source.dtype)
        return self.projected_aggregate(self.layer.lin_rel, source, weight) + self.layer.lin_root(target)

    def gin(self, x: Any, size: Any = None) -> Tensor:
        source, target = self.ends(x, size)
        return self.layer.nn(self.aggregated(source) + (1 + self.layer.eps) * target)

    def gat(self, x: Any, edge_attr: Any = None, size: Any = None, return_attention_weights: Any = None) -> Tensor:
        layer, (source, target) = self.layer, self.ends(x, size)
        lin_source, lin_target = (layer.lin_src, layer.lin_dst) if layer.lin is None else (layer.lin, layer.lin)
        value = self.in_heads(lin_source, source)
        own = value if lin_target is lin_source and target is source else self.in_heads(lin_target, target)
        query, key = (own * layer.att_dst).sum(-1, keepdim=True), (value * layer.att_src).sum(-1, keepdim=True)

        def message(query: Any, key: Any, value: Any, term: Any) -> tuple[Any, Any]:
            score = query + key if term is None else query + key + (term * layer.att_edge).sum(-1, keepdim=True)
            return functional.leaky_relu(score, layer.negative_slope), value

        features = None if layer.lin_edge is None else edge_attr
        return self.with_residual(self.attended(message, query, key, value, features, return_attention_weights), target)

    def gatv2(self, x: Any, edge_attr: Any = None, return_attention_weights: Any = None) -> Tensor:
        layer, (source, target) = self.layer, self.ends(x)
        value = self.in_heads(layer.lin_l, source)
        query = value if layer.share_weights and target is source else self.in_heads(layer.lin_r, target)

        def message(query: Any, key: Any, value: Any, term: Any) -> tuple[Any, Any]:
            hidden = functional.leaky_relu(query + key if term is None else query + key + term, layer.negative_slope)
            return (hidden * layer.att).sum(-1, keepdim=True), value

        out = self.attended(message, query, value, value, edge_attr, return_attention_weights)
        return self.with_residual(out, target)

    def transformer(self, x: Any, edge_attr: Any = None, return_attention_weights: Any = None) -> Tensor:
        layer, (source, target) = self.layer, self.ends(x)
        if edge_attr is None and layer.lin_edge is not None:
            raise ValueError("edge_attr is missing, but the layer has an edge_dim")

        def message(query: Any, key: Any, value: Any, term: Any) -> tuple[Any, Any]:
            key, value = (key, value) if term is None else (key + term, value + term)
            return (query * key).sum(-1, keepdim=True) * layer.out_channels**-0.5, value

        query = self.in_heads(layer.lin_query, target)
        key, value = self.in_heads(layer.lin_key, source), self.in_heads(layer.lin_value, source)
        out = self.attended(message, query, key, value, edge_attr, return_attention_weights)
        if not layer.root_weight:
            return out
        skip = layer.lin_skip(target)
        if layer.lin_beta is None:
            return out + skip
        return torch.lerp(out, skip, layer.lin_beta(torch.cat([out, skip, out - skip], dim=-1)).sigmoid())

    def in_heads(self, lin: Any, x: Tensor) -> Tensor:
        return lin(x).view(len(x), self.layer.heads, self.layer.out_channels)

    def attended(self, message: Any, query: Any, key: Any, value: Any, edge_attr: Any, with_weights: Any) -> Tensor:
        layer, features = self.layer, self.per_edge("edge_attr", edge_attr, 2)
        if with_weights is not None:
            self.refuse("it is asked for its attention weights")
        if self.reducers != ("sum",):
            self.refuse("its aggregator is not a sum")
        if features is not None and layer.lin_edge is None:
            self.refuse("it is given edge_attr, but has no edge_dim")
        renews = getattr(layer, "add_self_loops", False)
        of_loops = self._loop_features(features).value if renews and features is not None else None
        values, project = [each.value for each in (query, key, value)], partial(self.in_heads, layer.lin_edge)
        attention = Attention(self.index, "renew" if renews else "keep", message, values, features, project, of_loops)
        out = self.recording.stand_in(attention)
        return out.flatten(1) if layer.concat else out.mean(dim=1)

    def _loop_features(self, features: Tensor) -> Rows:
        fill = self.layer.fill_value
        if not isinstance(fill, str):
            row = torch.as_tensor(1.0 if fill is None else fill, dtype=features.dtype)
            return self.recording.rows("fill_value", row.expand(self.recording.nodes, features.shape[1]))
        if fill not in _FILLS:
            self.refuse("its fill_value is not a sum, mean, max or min")
        return self.recording.stand_in(OfEdges(self.index, features, _FILLS[fill], "drop"))

    def with_residual(self, out: Tensor, target: Tensor) -> Tensor:
        out = out if self.layer.res is None else out + self.layer.res(target)
        return out if self.layer.bias is None else out + self.layer.bias


_FORWARDS: dict[str, Callable[..., Tensor]] = {
    "GCNConv": _Call.gcn,
    "SAGEConv": _Call.sage,
    "GraphConv": _Call.graph_conv,
    "GINConv": _Call.gin,
    "GATConv": _Call.gat,
    "GATv2Conv": _Call.gatv2,
    "TransformerConv": _Call.transformer,
}
_BY_CLASS = {getattr(home, name): forward for name, forward in _FORWARDS.items() for home in (pyg, fused)}


@contextmanager
def recorded_layers(model: Module, recording: Recording) -> Iterator[None]:
    """Make the model's convolutions record themselves."""
    shared: dict[Hashable, Any] = {}

    def known(name: str, layer: Module, x: Any, edge_index: Any, *args: Any, **kwargs: Any) -> Tensor:
        return _BY_CLASS[type(layer)](_Call(recording, shared, name, layer, edge_index), x, *args, **kwargs)

    def unknown(name: str, *_: Any, **__: Any) -> None:
        refuse(name, f"the convolutions that can are {', '.join(_FORWARDS)}, unchanged")

    with ExitStack() as undo:
        for path, layer in model.named_modules():
            if isinstance(layer, pyg.MessagePassing):
                name, own = type(layer).__name__ + (f" `{path}`" if path else ""), vars(layer)
                changed = own.keys() & {"forward", "message", "aggregate", "update", "edge_update"}
                if "forward" in own:
                    undo.callback(own.__setitem__, "forward", own["forward"])
                undo.callback(own.pop, "forward", None)
                own["forward"] = partial(known if type(layer) in _BY_CLASS and not changed else unknown, name, layer)
        yield
