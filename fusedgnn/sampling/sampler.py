"""Drawing the neighbourhood of some seed nodes, through the C runtime."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fusedgnn import native
from fusedgnn.graph import Graph, internal

_POINTER_TYPES = {torch.int32: "int32_t *", torch.int64: "int64_t *", torch.float64: "double *"}


@dataclass(frozen=True)
class Subgraph:
    """A sample. `edge_index` counts within `nodes`; `nodes` and `edges` are the caller's ids, seeds first."""

    nodes: Tensor
    edges: Tensor
    edge_index: Tensor
    trees: Tensor | None
    nodes_per_hop: list[int] | None
    edges_per_hop: list[int] | None


class Sampler:
    """Holds tensors and plain values only, so that it can be sent to a worker process."""

    def __init__(
        self,
        edge_index: Tensor,
        num_nodes: int,
        fanouts: list[int],
        *,
        weights: Tensor | None,
        replace: bool,
        subgraph_type: str,
        disjoint: bool,
    ) -> None:
        try:
            runtime = native.runtime()
        except native.Unavailable as error:
            raise RuntimeError(f"NeighborLoader needs a prebuilt wheel or a C compiler: {error}") from error
        structure = internal.structure(Graph.from_edge_index(edge_index, num_nodes))
        layout = structure.layout("target", edge_ids=True)
        self._num_nodes = num_nodes
        # Spawned workers share tensors, where each would get its own copy of an array.
        self._offsets, self._neighbours = torch.from_numpy(layout.offsets), torch.from_numpy(layout.neighbours)
        self._edge_ids = None if layout.edge_ids is None else torch.from_numpy(layout.edge_ids[: layout.num_edges])
        self._fanouts, self._replace, self._subgraph_type, self._disjoint = fanouts, replace, subgraph_type, disjoint
        self._weights = self._cumulative = None
        if weights is not None:
            weights = weights.detach().to("cpu", torch.float64, copy=True).contiguous()
            self._weights = weights if self._edge_ids is None else weights[self._edge_ids]
            self._cumulative = torch.empty_like(self._weights)
            runtime.fg_sample_prepare_weights(
                num_nodes, _pointer(self._offsets), _pointer(self._weights), _pointer(self._cumulative)
            )

    def sample(self, seeds: Tensor, random_seed: int) -> Subgraph:
        """The subgraph around `seeds`, a contiguous int64 CPU tensor of valid nodes."""
        ffi, runtime = native.ffi(), native.runtime()
        fanouts = ffi.new("int64_t[]", self._fanouts)
        nodes_per_hop, edges_per_hop = ffi.new("int64_t[]", len(fanouts) + 1), ffi.new("int64_t[]", len(fanouts))
        request = {
            "num_nodes": self._num_nodes,
            "offsets": _pointer(self._offsets),
            "neighbours": _pointer(self._neighbours),
            "weights": _pointer(self._weights),
            "cumulative": _pointer(self._cumulative),
            "num_seeds": len(seeds),
            "seeds": _pointer(seeds),
            "num_hops": len(fanouts),
            "fanouts": fanouts,
            "replace": self._replace,
            "disjoint": self._disjoint,
            "induced": self._subgraph_type == "induced",
            "random_seed": random_seed,
            "nodes_per_hop": nodes_per_hop,
            "edges_per_hop": edges_per_hop,
        }
        by_hop = self._subgraph_type == "directional"
        sample = ffi.new("fg_sample *")
        try:
            if runtime.fg_sample_neighbours(ffi.new("fg_sample_request *", request), sample):
                raise MemoryError(f"no memory for the sample of {len(seeds)} seeds with num_neighbors={self._fanouts}")
            slots = _to_tensor(sample.slots)
            subgraph = Subgraph(
                nodes=_to_tensor(sample.nodes),
                edges=slots if self._edge_ids is None else self._edge_ids[slots],
                edge_index=torch.stack([_to_tensor(sample.sources), _to_tensor(sample.targets)]),
                trees=_to_tensor(sample.trees) if self._disjoint else None,
                nodes_per_hop=list(nodes_per_hop) if by_hop else None,
                edges_per_hop=list(edges_per_hop) if by_hop else None,
            )
        finally:
            runtime.fg_sample_free(sample)
        return _with_reverse_edges(subgraph) if self._subgraph_type == "bidirectional" else subgraph


def _with_reverse_edges(subgraph: Subgraph) -> Subgraph:
    """One edge each way per linked pair, sorted by target. A direction that was drawn keeps its own edge id."""
    both = torch.cat([subgraph.edge_index, subgraph.edge_index.flip(0)], dim=1)
    keys, order = (both[1] * len(subgraph.nodes) + both[0]).sort(stable=True)
    kept = order[keys.diff(prepend=keys.new_full((1,), -1)) != 0]
    return replace(subgraph, edge_index=both[:, kept], edges=subgraph.edges.repeat(2)[kept])


def _pointer(tensor: Tensor | None) -> Any:
    """A typed pointer, so that cffi refuses a tensor of another dtype than C expects."""
    ffi = native.ffi()
    return ffi.NULL if tensor is None else ffi.cast(_POINTER_TYPES[tensor.dtype], tensor.data_ptr())


def _to_tensor(values: Any) -> Tensor:
    tensor = torch.empty(values.size, dtype=torch.int64, device="cpu")
    if values.size:
        native.ffi().memmove(_pointer(tensor), values.items, tensor.nbytes)
    return tensor
