"""PyG's `NeighborLoader`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric import loader as pyg
from torch_geometric.data import Data, HeteroData

from fusedgnn.sampling.loader import Drawn, SamplingLoader, refuse, rows
from fusedgnn.sampling.sampler import Sampler
from fusedgnn.sampling.source import Source
from fusedgnn.sampling.stores import NodeType, checked_ids, named
from fusedgnn.sampling.times import checked_times


class NeighborLoader(SamplingLoader, pyg.NeighborLoader):
    """Mini-batches of seed nodes with a sample of their neighbourhoods, as in GraphSAGE.

    The arguments and the batches are those of `torch_geometric.loader.NeighborLoader`. A batch's first `batch_size`
    nodes of the seeds' type are its seeds.

    Args:
        data: A `Data` or a `HeteroData`.
        num_neighbors: For each hop, how many incoming edges to draw per node and edge type; -1 takes all. A
            dictionary gives each edge type its own list.
        input_nodes: The seeds, as a mask or as indices. By default, every node. For a `HeteroData`, a node type or a
            pair of it and the seeds.
        input_time: Each seed's time. By default, its own `time_attr`.
        replace: Draw with replacement.
        subgraph_type: Keep the edges drawn ("directional"), those and their reverses ("bidirectional"), or every
            edge between the nodes reached ("induced").
        disjoint: Give each seed a subgraph of its own; the `batch` attribute tells them apart.
        temporal_strategy: Draw among all edges up to the seed's time ("uniform"), or take the latest ("last").
        time_attr: The attribute that holds the times of nodes or edges. Nothing later than a seed is drawn for it.
            It implies `disjoint`.
        weight_attr: The edge attribute that draws are proportional to.
        transform: Applied to each batch.
        is_sorted: Has no effect: the edges may be in any order.
        filter_per_worker: Slice attributes and transform in the workers. By default, when `data` is on the CPU.
        directed: False is PyG's older spelling of `subgraph_type="induced"`.
        **kwargs: `DataLoader`'s, such as `batch_size`, `shuffle`, `num_workers` and `generator`.

    `transform_sampler_output` and `neighbor_sampler` are refused.
    """

    def __init__(
        self,
        data: Data | HeteroData,
        num_neighbors: Sequence[int] | Mapping[Any, Sequence[int]],
        input_nodes: Tensor | Sequence[int] | str | tuple[str, Any] | None = None,
        input_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: None = None,
        directed: bool = True,
        **kwargs: Any,
    ) -> None:
        refuse(self, transform_sampler_output=transform_sampler_output, neighbor_sampler=neighbor_sampler)
        source = Source(data)
        kind, given = _type_and_nodes(source, input_nodes)
        seeds, input_ids = _seeds_and_ids(given, source.num_nodes[kind], kind)
        if input_time is not None:
            if time_attr is None:
                raise ValueError("input_time needs time_attr, the attribute that holds the times of nodes or edges")
            input_time = checked_times("input_time", input_time, len(seeds), "seeds")
        times = source.times(time_attr, input_time)
        keys = times.of_seeds if times else None
        if times and keys is None:
            if kind not in times.of_nodes:
                raise ValueError(f"input_time is needed, since the nodes of {named(kind)} have no {time_attr!r}")
            keys = times.of_nodes[kind][seeds]
        subgraph_type = subgraph_type if directed else "induced"
        sampler = source.sampler(num_neighbors, times, weight_attr, replace, subgraph_type, disjoint, temporal_strategy)
        self.input_nodes, self.input_time, self.node_sampler = input_nodes, input_time, sampler
        draw = _Seeds(sampler, kind, seeds, input_ids, input_time, keys)
        super().__init__(source, draw, len(seeds), weight_attr, transform, filter_per_worker, kwargs)


@dataclass(frozen=True)
class _Seeds:
    sampler: Sampler
    kind: NodeType
    nodes: Tensor
    input_ids: Tensor
    times: Tensor | None
    keys: Tensor | None

    def __call__(self, positions: Tensor, random_seed: int) -> Drawn:
        subgraph = self.sampler.sample([(self.kind, self.nodes[positions])], rows(self.keys, positions), random_seed)
        extras = {"input_id": self.input_ids[positions], "batch_size": len(positions)}
        if self.times is not None:
            extras["seed_time"] = self.times[positions]
        return Drawn(subgraph, {(self.kind, name): value for name, value in extras.items()})


def _type_and_nodes(source: Source, input_nodes: Any) -> tuple[NodeType, Any]:
    if not source.is_typed:
        return None, input_nodes
    pair = (input_nodes, None) if isinstance(input_nodes, str) else input_nodes
    if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
        raise ValueError("for a HeteroData, input_nodes must be a node type, or a pair of it and the seeds")
    if pair[0] not in source.num_nodes:
        raise ValueError(f"input_nodes names the node type {pair[0]!r}, but data has {list(source.num_nodes)}")
    return pair[0], pair[1]


def _seeds_and_ids(input_nodes: Any, num_nodes: int, kind: NodeType) -> tuple[Tensor, Tensor]:
    """The seeds, and for each its position in `input_nodes`."""
    if input_nodes is None:
        seeds = torch.arange(num_nodes, device="cpu")
        return seeds, seeds
    try:
        given = torch.as_tensor(input_nodes, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"input_nodes must be a mask or a list of nodes: {error}") from error
    if given.dim() != 1 or (given.numel() and (given.is_floating_point() or given.is_complex())):
        raise ValueError(f"input_nodes must be a 1-D mask or index, not {given.dtype} of shape {tuple(given.shape)}")
    if given.dtype == torch.bool:
        if len(given) != num_nodes:
            raise ValueError(f"input_nodes is a mask of length {len(given)}, but {named(kind)} has {num_nodes} nodes")
        seeds = given.nonzero().flatten()
        return seeds, seeds
    return checked_ids("input_nodes", given, num_nodes, kind), torch.arange(len(given), device="cpu")
