"""Drawing the neighbourhood of some seed nodes, through the C runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric.sampler import NumNeighbors

from fusedgnn import native
from fusedgnn.graph import Graph, internal
from fusedgnn.sampling.stores import EdgeType, NodeType, ends

_POINTER_TYPES = {torch.int32: "int32_t *", torch.int64: "int64_t *", torch.float64: "double *"}


@dataclass(frozen=True)
class Nodes:
    """The sampled nodes of one type, seeds first. `trees` numbers each one's seed, if the sample is disjoint."""

    ids: Tensor
    trees: Tensor | None
    per_hop: list[int] | None


@dataclass(frozen=True)
class Edges:
    """The sampled edges of one type, sorted by target. `index` counts within the sampled nodes."""

    ids: Tensor | None
    index: Tensor
    per_hop: list[int] | None


@dataclass(frozen=True)
class Subgraph:
    nodes: dict[NodeType, Nodes]
    edges: dict[EdgeType, Edges]


def runtime() -> Any:
    try:
        return native.runtime()
    except native.Unavailable as error:
        raise RuntimeError(f"fusedgnn.sampling needs a prebuilt wheel or a C compiler: {error}") from error


class Relation:
    """The edges of one type, grouped by target and then by time."""

    def __init__(self, graph: Graph, fanouts: list[int], weights: Tensor | None, times: Tensor | None) -> None:
        prepare_weights, by_time = runtime().fg_sample_prepare_weights, None
        if times is not None:
            by_time = times.argsort(stable=True)
            index = internal.index(graph).cpu()[:, by_time]
            graph = Graph.from_edge_index(index, size=(graph.num_sources, graph.num_targets))
        layout = internal.structure(graph).layout("target", edge_ids=True)
        # Spawned workers share tensors, where each would get its own copy of an array.
        self.offsets, self.neighbours = torch.from_numpy(layout.offsets), torch.from_numpy(layout.neighbours)
        self.edge_ids = by_time
        if layout.edge_ids is not None:
            self.edge_ids = self.ids_at(torch.from_numpy(layout.edge_ids[: layout.num_edges]))
        self.fanouts = torch.tensor(fanouts, dtype=torch.int64, device="cpu")
        self.times = None if times is None else times[self.edge_ids]
        self.weights = self.cumulative = None
        if weights is not None:
            weights = weights.detach().to("cpu", torch.float64, copy=True).contiguous()
            self.weights = weights if self.edge_ids is None else weights[self.edge_ids]
            self.cumulative = torch.empty_like(self.weights)
            prepare_weights(graph.num_targets, *map(pointer, (self.offsets, self.weights, self.cumulative)))

    def ids_at(self, slots: Tensor) -> Tensor:
        return slots if self.edge_ids is None else self.edge_ids.index_select(0, slots)

    def pointers(self) -> dict[str, Any]:
        names = ("offsets", "neighbours", "times", "weights", "cumulative", "fanouts")
        return {name: pointer(getattr(self, name)) for name in names}


@dataclass(frozen=True)
class Sampler:
    """Holds tensors and plain values only, so that it can be sent to a worker process."""

    node_types: dict[NodeType, int]  # the number of each
    relations: dict[EdgeType, Relation]
    hops: int
    replace: bool
    subgraph_type: str
    disjoint: bool
    latest: bool

    @property
    def num_neighbors(self) -> NumNeighbors:
        """As PyG's samplers tell it."""
        fanouts = {kind: relation.fanouts.tolist() for kind, relation in self.relations.items()}
        return NumNeighbors(fanouts.get(None, fanouts))

    def sample(self, seeds: Sequence[tuple[NodeType, Tensor]], times: Tensor | None, random_seed: int) -> Subgraph:
        """The subgraph around some groups of valid nodes. `times` has a key for each, in the order given."""
        ffi, library, hops = native.ffi(), runtime(), self.hops
        seed_ids = torch.cat([ids for _, ids in seeds])
        seed_types = torch.cat([torch.full_like(ids, self.node_types[kind]) for kind, ids in seeds])
        relations = ffi.new("fg_sample_relation[]", [self._described(*each) for each in self.relations.items()])
        nodes_per_hop = ffi.new("int64_t[]", len(self.node_types) * (hops + 1))
        edges_per_hop = ffi.new("int64_t[]", len(relations) * hops)
        fields = {
            "num_node_types": len(self.node_types),
            "num_relations": len(relations),
            "num_hops": hops,
            "relations": relations,
            "num_seeds": len(seed_ids),
            "seeds": pointer(seed_ids),
            "seed_types": pointer(seed_types),
            "seed_times": pointer(times),
            "replace": self.replace,
            "disjoint": self.disjoint,
            "induced": self.subgraph_type == "induced",
            "latest": self.latest,
            "random_seed": random_seed,
            "nodes_per_hop": nodes_per_hop,
            "edges_per_hop": edges_per_hop,
        }

        def row(counts: Any, i: int, length: int) -> list[int] | None:
            return list(counts[i * length : (i + 1) * length]) if self.subgraph_type == "directional" else None

        request, subgraph = ffi.new("fg_sample_request *", fields), Subgraph({}, {})
        nodes, edges = ffi.new("fg_sample_nodes[]", len(self.node_types)), ffi.new("fg_sample_edges[]", len(relations))
        try:
            if library.fg_sample_neighbours(request, nodes, edges):
                raise MemoryError(f"no memory for the sample of {len(seed_ids)} seeds; lower num_neighbors")
            for kind, i in self.node_types.items():
                trees = _stacked(nodes[i].trees)[0] if self.disjoint else None
                subgraph.nodes[kind] = Nodes(_stacked(nodes[i].ids)[0], trees, row(nodes_per_hop, i, hops + 1))
            for i, (edge_type, relation) in enumerate(self.relations.items()):
                ids, index = relation.ids_at(_stacked(edges[i].slots)[0]), _stacked(edges[i].sources, edges[i].targets)
                subgraph.edges[edge_type] = Edges(ids, index, row(edges_per_hop, i, hops))
        finally:
            library.fg_sample_free(request, nodes, edges)
        return _with_reverse_edges(subgraph) if self.subgraph_type == "bidirectional" else subgraph

    def _described(self, edge_type: EdgeType, relation: Relation) -> dict[str, Any]:
        source, target = ends(edge_type)
        return {"source_type": self.node_types[source], "target_type": self.node_types[target], **relation.pointers()}


def reverse_type(edge_type: EdgeType, edge_types: Any) -> list[EdgeType]:
    """The type that holds this one's edges the other way round, as PyG finds it; empty if there is none."""
    if edge_type is None:
        return [None]
    source, name, target = edge_type
    by_name = (target, name.removeprefix("rev_") if name.startswith("rev_") else f"rev_{name}", source)
    if by_name in edge_types:
        return [by_name]
    opposite = [edge_type] if source == target else [kind for kind in edge_types if ends(kind) == (target, source)]
    return opposite if len(opposite) == 1 else []


def _with_reverse_edges(subgraph: Subgraph) -> Subgraph:
    """One edge each way per linked pair. A direction that was drawn keeps its own edge id."""
    edges = dict(subgraph.edges)
    for edge_type, own in subgraph.edges.items():
        for other in reverse_type(edge_type, edges):
            both = torch.cat([own.index, subgraph.edges[other].index.flip(0)], dim=1)
            keys, order = (both[1] * len(subgraph.nodes[ends(edge_type)[0]].ids) + both[0]).sort(stable=True)
            kept = order[keys.diff(prepend=keys.new_full((1,), -1)) != 0]
            ids = own.ids.repeat(2)[kept] if other == edge_type and own.ids is not None else None
            edges[edge_type] = Edges(ids, both[:, kept], None)
    return Subgraph(subgraph.nodes, edges)


def pointer(tensor: Tensor | None) -> Any:
    """A typed pointer, so that cffi refuses a tensor of another dtype than C expects."""
    ffi = native.ffi()
    return ffi.NULL if tensor is None else ffi.cast(_POINTER_TYPES[tensor.dtype], tensor.data_ptr())


def _stacked(*lists: Any) -> Tensor:
    size = lists[0].size
    tensor = torch.empty(len(lists), size, dtype=torch.int64, device="cpu")
    for i, values in enumerate(lists if size else ()):
        native.ffi().memmove(pointer(tensor) + i * size, values.items, size * tensor.itemsize)
    return tensor
