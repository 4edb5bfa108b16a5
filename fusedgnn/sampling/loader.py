"""PyG's `NeighborLoader` for homogeneous graphs."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.data import Data

from fusedgnn.sampling.sampler import Sampler, Subgraph
from fusedgnn.sampling.slicing import edges_of, slice_data

_SUBGRAPH_TYPES = ("directional", "bidirectional", "induced")
_MAX_FANOUT = 2**63 - 1


class NeighborLoader(DataLoader):
    """Mini-batches of seed nodes with a sample of their neighbourhoods, as in GraphSAGE.

    The arguments and the batches are those of `torch_geometric.loader.NeighborLoader`. A batch's first `batch_size`
    nodes are its seeds.

    Args:
        data: A homogeneous graph.
        num_neighbors: For each hop, how many incoming edges to draw per node; -1 takes all.
        input_nodes: The seeds, as a mask or as indices. By default, every node.
        replace: Draw with replacement.
        subgraph_type: Keep the edges drawn ("directional"), those and their reverses ("bidirectional"), or every
            edge between the nodes reached ("induced").
        disjoint: Give each seed a subgraph of its own; the `batch` attribute tells them apart.
        weight_attr: The edge attribute that draws are proportional to.
        transform: Applied to each batch.
        is_sorted: Has no effect: any edge order is handled in linear time.
        filter_per_worker: Slice attributes and transform in the workers. By default, when `data` is on the CPU.
        directed: False is PyG's older spelling of `subgraph_type="induced"`.
        **kwargs: `DataLoader`'s, such as `batch_size`, `shuffle`, `num_workers` and `generator`.

    `input_time`, `time_attr`, `temporal_strategy`, `transform_sampler_output` and `neighbor_sampler` are refused.
    """

    def __init__(
        self,
        data: Data,
        num_neighbors: Sequence[int],
        input_nodes: Tensor | Sequence[int] | None = None,
        input_time: None = None,
        replace: bool = False,
        subgraph_type: str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: None = None,
        weight_attr: str | None = None,
        transform: Callable[[Data], Any] | None = None,
        transform_sampler_output: None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: None = None,
        directed: bool = True,
        **kwargs: Any,
    ) -> None:
        if not isinstance(data, Data):
            raise ValueError(f"data must be a homogeneous torch_geometric.data.Data, not {type(data).__name__}")
        _refuse(
            input_time=input_time,
            time_attr=time_attr,
            temporal_strategy=None if temporal_strategy == "uniform" else temporal_strategy,
            transform_sampler_output=transform_sampler_output,
            neighbor_sampler=neighbor_sampler,
            dataset=kwargs.pop("dataset", None),
            collate_fn=kwargs.pop("collate_fn", None),
        )
        subgraph_type = getattr(subgraph_type, "value", subgraph_type) if directed else "induced"
        if subgraph_type not in _SUBGRAPH_TYPES:
            raise ValueError(f"subgraph_type must be one of {', '.join(_SUBGRAPH_TYPES)}, not {subgraph_type!r}")
        edge_index = edges_of(data)
        num_nodes = data.num_nodes
        sampler = Sampler(
            edge_index,
            num_nodes,
            _fanouts(num_neighbors),
            weights=None if weight_attr is None else _weights(data, weight_attr, edge_index.size(-1)),
            replace=bool(replace),
            subgraph_type=subgraph_type,
            disjoint=bool(disjoint),
        )
        seeds, input_ids = _seeds_and_ids(input_nodes, num_nodes)
        self.data = data
        self.input_nodes = input_nodes
        self.transform = transform
        self.filter_per_worker = not data.is_cuda if filter_per_worker is None else filter_per_worker
        self._seeding = _Seeding(sampler, seeds, input_ids)
        positions: Any = range(len(seeds))
        super().__init__(positions, collate_fn=self._seeding.draw, **kwargs)

    def __call__(self, index: Tensor | Sequence[int]) -> Any:
        """The batch of the seeds at these positions of `input_nodes`."""
        return _assemble(self.data, self.transform, self._seeding.draw(index, self.generator))

    def __iter__(self) -> Any:
        # A generator cannot be sent to a spawned worker. torch seeds each worker's default one from it instead.
        draw = partial(self._seeding.draw, generator=None if self.num_workers else self.generator)
        assemble = partial(_assemble, self.data, self.transform)
        self.collate_fn = partial(_chain, draw, assemble) if self.filter_per_worker else draw
        results = super().__iter__()
        return results if self.filter_per_worker else map(assemble, results)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


@dataclass(frozen=True)
class _Seeding:
    """The part of making a batch that needs no features."""

    sampler: Sampler
    seeds: Tensor
    input_ids: Tensor

    def draw(self, index: Tensor | Sequence[int], generator: torch.Generator | None = None) -> tuple[Subgraph, Tensor]:
        positions = torch.as_tensor(index, dtype=torch.int64, device="cpu").reshape(-1)
        random_seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
        return self.sampler.sample(self.seeds[positions], random_seed), self.input_ids[positions]


def _assemble(data: Data, transform: Callable[[Data], Any] | None, drawn: tuple[Subgraph, Tensor]) -> Any:
    subgraph, input_ids = drawn
    batch = slice_data(data, subgraph)
    batch.input_id = input_ids
    batch.batch_size = len(input_ids)
    return batch if transform is None else transform(batch)


def _chain(first: Callable[[Any], Any], second: Callable[[Any], Any], argument: Any) -> Any:
    return second(first(argument))


def _refuse(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"fusedgnn's NeighborLoader does not support the argument {name}")


def _fanouts(num_neighbors: Any) -> list[int]:
    problem = f"num_neighbors must list one integer per hop, each -1 (all) or more, not {num_neighbors!r}"
    try:
        fanouts = [operator.index(count) for count in num_neighbors]
    except TypeError:
        raise ValueError(problem) from None
    if isinstance(num_neighbors, dict) or any(count < -1 for count in fanouts):
        raise ValueError(problem)
    return [min(count, _MAX_FANOUT) for count in fanouts]


def _weights(data: Data, name: str, num_edges: int) -> Tensor:
    if name not in data:
        raise ValueError(f"weight_attr={name!r} is not an attribute of data")
    weights = data[name]
    if not isinstance(weights, Tensor) or weights.shape not in ((num_edges,), (num_edges, 1)):
        raise ValueError(f"weight_attr={name!r} must be a tensor with one number for each of the {num_edges} edges")
    if weights.is_complex() or not (weights.isfinite() & (weights >= 0)).all():
        raise ValueError(f"weight_attr={name!r} must hold finite weights that are not negative")
    return weights.reshape(-1)


def _seeds_and_ids(input_nodes: Any, num_nodes: int) -> tuple[Tensor, Tensor]:
    """The seeds, and for each its position in `input_nodes`. They are copies, so they stay as they were checked."""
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
            raise ValueError(f"input_nodes is a mask of length {len(given)}, but data has {num_nodes} nodes")
        seeds = given.nonzero().flatten()
        return seeds, seeds
    seeds = given.to(torch.int64, copy=True)
    outside = seeds[(seeds < 0) | (seeds >= num_nodes)]
    if len(outside):
        raise IndexError(f"input_nodes has the node {int(outside[0])}, but data has {num_nodes} nodes")
    return seeds, torch.arange(len(seeds), device="cpu")
