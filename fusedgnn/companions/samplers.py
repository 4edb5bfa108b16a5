"""What PyG's loaders ask of pyg-lib and torch-sparse: neighbour samples, subgraphs for GraphSAINT, and clusters."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from importlib.util import find_spec
from typing import Any

import torch
import torch_geometric.typing
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import ClusterData
from torch_geometric.sampler import HeteroSamplerOutput, NeighborSampler, SamplerOutput

from fusedgnn.graph import Graph
from fusedgnn.partition import partition
from fusedgnn.sampling.operators import random_seed
from fusedgnn.sampling.source import Source
from fusedgnn.sampling.stores import checked_ids
from fusedgnn.sampling.walk_operators import row_entries
from fusedgnn.sampling.walks import sorted_rows, walk

_STOCK_INIT, _STOCK_SAMPLE, _STOCK_METIS = NeighborSampler.__init__, NeighborSampler._sample, ClusterData._metis


@wraps(_STOCK_INIT)
def init(self: Any, *args: Any, **kwargs: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*without a 'pyg-lib' installation")
        _STOCK_INIT(self, *args, **kwargs)
    _prepared(self)  # before any worker is forked


def _prepared(self: Any) -> Any:
    """Our sampler for the rows and settings of PyG's, and its times. None if torch-sparse is there to do the job."""
    is_plain = not self.disjoint and self.edge_weight is None
    if is_plain and torch_geometric.typing.WITH_TORCH_SPARSE:
        return None
    kind = "induced" if self.subgraph_type.value == "induced" else "directional"  # PyG adds reverse edges itself
    fanouts = self._num_neighbors.get_values(self.edge_types if self.is_hetero else None)
    strategy = self.temporal_strategy if self.is_temporal else "uniform"
    key = repr(fanouts), *(settings := (self.replace, kind, self.disjoint, strategy))
    if getattr(self, "_fusedgnn_key", None) != key:
        source = Source(_skeleton(self), needs_edges=False)
        time_attr = "edge_time" if self.node_time is None else "node_time"
        times = source.times(time_attr if self.is_temporal else None, None)
        weight_attr = None if self.edge_weight is None else "edge_weight"
        self._fusedgnn_key, self._fusedgnn = key, (source.sampler(fanouts, times, weight_attr, *settings), times)
    return self._fusedgnn


def _skeleton(self: Any) -> Data | HeteroData:
    """The graph as PyG's sampler has sorted it, so that the edges have the ids that it expects."""
    if not self.is_hetero:
        edge_index = torch.stack([self.row, torch.repeat_interleave(self.colptr.diff())])
        attributes = {name: getattr(self, name) for name in ("num_nodes", "node_time", "edge_time", "edge_weight")}
        return Data(edge_index=edge_index, **attributes)
    data = HeteroData()
    for kind, count in self.num_nodes.items():
        data[kind].num_nodes, data[kind].node_time = count, (self.node_time or {}).get(kind)
    for name, kind in self.to_edge_type.items():
        store, targets = data[kind], torch.repeat_interleave(self.colptr_dict[name].diff())
        store.edge_index = torch.stack([self.row_dict[name], targets])
        store.edge_time, store.edge_weight = (self.edge_time or {}).get(name), (self.edge_weight or {}).get(name)
    return data


def sample(self: Any, seed: Any, seed_time: Any = None, **kwargs: Any) -> Any:
    if (prepared := _prepared(self)) is None:
        return _STOCK_SAMPLE(self, seed, seed_time, **kwargs)
    sampler, times = prepared
    seeds, seed_times = (seed, seed_time) if self.is_hetero else ({None: seed}, {None: seed_time})
    counts = self.num_nodes if self.is_hetero else {None: self.num_nodes}
    groups = [(kind, checked_ids("the batch", ids, counts[kind], kind)) for kind, ids in seeds.items()]
    keys = times and torch.cat([times.keys_of(kind, ids, (seed_times or {}).get(kind)) for kind, ids in groups])
    subgraph = sampler.sample(groups, keys, int(random_seed()))
    is_backward = self.sample_direction == "backward"
    names = self.to_restored_edge_type if is_backward and self.is_hetero else {}
    nodes, edges = subgraph.nodes, {names.get(kind, kind): each for kind, each in subgraph.edges.items()}

    def each_type(found: dict[Any, Any], read: Callable[[Any], Any]) -> Any:
        values = {kind: value for kind, each in found.items() if (value := read(each)) is not None}
        return (values or None) if self.is_hetero else values.get(None)

    return (HeteroSamplerOutput if self.is_hetero else SamplerOutput)(
        node=each_type(nodes, lambda each: each.ids),
        row=each_type(edges, lambda each: each.index[int(is_backward)]),
        col=each_type(edges, lambda each: each.index[1 - is_backward]),
        edge=each_type(edges, lambda each: each.ids),
        batch=each_type(nodes, lambda each: each.trees),
        num_sampled_nodes=each_type(nodes, lambda each: each.per_hop),
        num_sampled_edges=each_type(edges, lambda each: each.per_hop),
    )


def clusters(self: Any, edge_index: Tensor, num_nodes: int) -> Tensor:
    """For `ClusterData`. An installed torch-sparse may have been built without METIS."""
    if torch_geometric.typing.WITH_TORCH_SPARSE or torch_geometric.typing.WITH_METIS:
        with suppress(ImportError):
            return _STOCK_METIS(self, edge_index, num_nodes)
    graph = Graph.from_edge_index(edge_index.cpu(), size=(num_nodes, num_nodes))
    found = partition(graph, self.num_parts, "metis" if find_spec("pymetis") else "embedding")
    return found.assignment.to(edge_index.device, torch.int64)


class SaintMatrix:
    """As much of torch-sparse's `SparseTensor` as GraphSAINT's samplers use."""

    def __init__(self, row: Tensor, col: Tensor, value: Tensor, sparse_sizes: tuple[int, int]) -> None:
        self._offsets, order = sorted_rows(row, col, sparse_sizes[0])
        self._row, self._col, self._value = row[order].long(), col[order].long(), value[order]

    storage = property(lambda self: self)

    def coo(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._row, self._col, self._value

    def row(self) -> Tensor:
        return self._row

    def value(self) -> Tensor:
        return self._value

    def rowcount(self) -> Tensor:
        return self._offsets.diff()

    def colcount(self) -> Tensor:
        return self._col.bincount(minlength=len(self._offsets) - 1)

    def random_walk(self, start: Tensor, walk_length: int) -> Tensor:
        return walk(self._offsets, self._col, start, walk_length)[0]

    def saint_subgraph(self, nodes: Tensor) -> tuple["SaintMatrix", Tensor]:
        places = torch.full_like(self._offsets, -1).index_copy_(0, nodes, torch.arange(len(nodes)))
        row, edges = row_entries(self._offsets, nodes)
        kept = (col := places[self._col[edges]]) >= 0
        return SaintMatrix(row[kept], col[kept], self._value[edges[kept]], (len(nodes), len(nodes))), edges[kept]
