"""The graph that a loader samples from: its arguments checked, and its edges indexed."""

import operator
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NumNeighbors

from fusedgnn.graph import internal
from fusedgnn.ops.run import check_choice
from fusedgnn.sampling.sampler import Relation, Sampler, reverse_type
from fusedgnn.sampling.stores import EdgeType, edge_stores, ends, graph_of, named, node_counts
from fusedgnn.sampling.times import Times

_MAX_FANOUT = 2**63 - 1


class Source:
    def __init__(self, data: Data | HeteroData, needs_edges: bool = True) -> None:
        if not isinstance(data, Data | HeteroData):
            raise ValueError(f"data must be a torch_geometric.data.Data or HeteroData, not {type(data).__name__}")
        stores = edge_stores(data)
        if needs_edges and not stores:
            raise ValueError("data needs an edge_index tensor, or a sparse adj_t")
        self.data, self.is_typed, self.num_nodes = data, isinstance(data, HeteroData), node_counts(data)
        self.graphs = {kind: graph_of(store, self.size(kind)) for kind, store in stores.items()}
        self.num_edges = {kind: graph.num_edges for kind, graph in self.graphs.items()} or {None: 0}

    def size(self, edge_type: EdgeType) -> tuple[int, int]:
        source, target = ends(edge_type)
        return self.num_nodes[source], self.num_nodes[target]

    def edge_type(self, argument: str, key: Any, must_have_edges: bool = True) -> EdgeType:
        """The full name of an edge type that may be given by its relation or its ends alone."""
        if not self.is_typed:
            raise ValueError(f"{argument} names the edge type {key!r}, but data is not a HeteroData")
        full = tuple(key.split("__")) if isinstance(key, str) and "__" in key else key
        full = self.data._to_canonical(full) if isinstance(full, str | tuple) else None
        is_triple = isinstance(full, tuple) and len(full) == 3
        if not is_triple or not (full in self.graphs if must_have_edges else {*ends(full)} <= self.num_nodes.keys()):
            raise ValueError(f"{argument} names the edge type {key!r}, but data has {list(self.graphs)}")
        return full

    def times(self, time_attr: str | None, of_seeds: Tensor | None) -> Times | None:
        return None if time_attr is None else Times(self.data, time_attr, self.num_nodes, self.num_edges, of_seeds)

    def sampler(
        self,
        num_neighbors: Any,
        times: Times | None,
        weight_attr: str | None,
        replace: bool,
        subgraph_type: Any,
        disjoint: bool,
        temporal_strategy: str,
    ) -> Sampler:
        subgraph_type = getattr(subgraph_type, "value", subgraph_type)
        check_choice("subgraph_type", subgraph_type, ("directional", "bidirectional", "induced"))
        check_choice("temporal_strategy", temporal_strategy, ("uniform", "last"))
        if temporal_strategy == "last" and (times is None or weight_attr is not None):
            raise ValueError('temporal_strategy="last" needs time_attr, and cannot be combined with weight_attr')
        fanouts, weights, relations = self._fanouts(num_neighbors), self._weights(weight_attr), {}
        for kind, graph in self.graphs.items():
            usable_from = times.usable_from(kind, internal.index(graph)[0].cpu()) if times else None
            relations[kind] = Relation(graph, fanouts[kind], weights.get(kind), usable_from)
            if subgraph_type == "bidirectional" and not reverse_type(kind, self.graphs):
                warnings.warn(f"{named(kind)} has no single reverse edge type, so it stays directional", stacklevel=3)
        return Sampler(
            {kind: i for i, kind in enumerate(self.num_nodes)},
            relations,
            hops=len(next(iter(fanouts.values()), ())),
            replace=bool(replace),
            subgraph_type=subgraph_type,
            disjoint=bool(disjoint) or times is not None,  # seeds of different times cannot share a node's edges
            latest=temporal_strategy == "last",
        )

    def _fanouts(self, given: Any) -> dict[EdgeType, list[int]]:
        given, default = (given.values, given.default) if isinstance(given, NumNeighbors) else (given, None)
        if not isinstance(given, Mapping):
            return dict.fromkeys(self.graphs, _per_hop(given))
        listed = {self.edge_type("num_neighbors", key): counts for key, counts in given.items()}
        if default is None and (missing := [kind for kind in self.graphs if kind not in listed]):
            raise ValueError(f"num_neighbors has no entry for the edge type {missing[0]}")
        fanouts = {kind: _per_hop(listed.get(kind, default)) for kind in self.graphs}
        if len(set(map(len, fanouts.values()))) > 1:
            raise ValueError(f"num_neighbors must have the same number of hops for each edge type, not {given}")
        return fanouts

    def _weights(self, name: str | None) -> dict[EdgeType, Tensor]:
        if name is None:
            return {}
        found = {kind: store[name] for kind, store in edge_stores(self.data).items() if name in store}
        if not found:
            raise ValueError(f"weight_attr={name!r} is not an attribute of data's edges")
        for kind, weights in found.items():
            count, where = self.num_edges[kind], f"weight_attr={name!r} of {named(kind)}"
            if not isinstance(weights, Tensor) or weights.shape not in ((count,), (count, 1)):
                raise ValueError(f"{where} must be a tensor with one number for each of the {count} edges")
            found[kind] = weights = weights.to_dense().reshape(-1)
            if weights.is_complex() or not (weights.isfinite() & (weights >= 0)).all():
                raise ValueError(f"{where} must hold finite weights that are not negative")
        return found


def _per_hop(given: Any) -> list[int]:
    problem = f"num_neighbors must list one integer per hop, each -1 (all) or more, not {given!r}"
    try:
        fanouts = [operator.index(count) for count in given]
    except TypeError:
        raise ValueError(problem) from None
    if any(count < -1 for count in fanouts):
        raise ValueError(problem)
    return [min(count, _MAX_FANOUT) for count in fanouts]
