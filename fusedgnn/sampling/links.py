"""PyG's `LinkNeighborLoader`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NegativeSampling

from fusedgnn.sampling.loader import Drawn, SamplingLoader, refuse, rows
from fusedgnn.sampling.negatives import Candidates
from fusedgnn.sampling.sampler import Sampler, Subgraph
from fusedgnn.sampling.source import Source
from fusedgnn.sampling.stores import EdgeType, checked_ids, ends
from fusedgnn.sampling.times import checked_times


class LinkNeighborLoader(SamplingLoader):
    """Mini-batches of links to predict, with a sample of the neighbourhoods of their ends.

    The arguments and the batches are those of `torch_geometric.loader.LinkNeighborLoader`. Those not listed here are
    as in `NeighborLoader`.

    Args:
        edge_label_index: The links, of shape [2, links]. By default, every edge. For a `HeteroData`, an edge type or a
            pair of it and the links.
        edge_label: One label for each link. With negatives, labels that start at 0 are increased by one.
        edge_label_time: Each link's time: nothing later is drawn for it. It goes together with `time_attr`.
        neg_sampling: PyG's `NegativeSampling`, or its mode or arguments: "binary" adds random pairs with the label 0,
            and "triplet" random targets for each link's source.
        neg_sampling_ratio: The number of random negative pairs for each link. It overrides `neg_sampling`.
    """

    def __init__(
        self,
        data: Data | HeteroData,
        num_neighbors: Sequence[int] | Mapping[Any, Sequence[int]],
        edge_label_index: Any = None,
        edge_label: Tensor | None = None,
        edge_label_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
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
        if (edge_label_time is None) != (time_attr is None):
            raise ValueError("edge_label_time and time_attr go together: give both or neither")
        source = Source(data, needs_edges=edge_label_index is None)
        kind, links = _type_and_links(source, edge_label_index)
        count = links.shape[1]
        if edge_label_time is not None:
            edge_label_time = checked_times("edge_label_time", edge_label_time, count, "links")
        times = source.times(time_attr, edge_label_time)
        subgraph_type = subgraph_type if directed else "induced"
        sampler = source.sampler(num_neighbors, times, weight_attr, replace, subgraph_type, disjoint, temporal_strategy)
        self.edge_label_index = edge_label_index
        self.neg_sampling = wanted = _negative_sampling(neg_sampling, neg_sampling_ratio)
        candidates = [
            Candidates(name, source.num_nodes[end], getattr(wanted, name), times.of_nodes.get(end) if times else None)
            for name, end in zip(("src_weight", "dst_weight"), ends(kind), strict=True)
            if wanted
        ]
        labels, keys = _labels(edge_label, count, wanted), times.of_seeds if times else None
        amount, triplets = (wanted.amount, wanted.is_triplet()) if wanted else (0, False)
        draw = _Links(sampler, kind, links, labels, edge_label_time, keys, candidates, amount, triplets)
        super().__init__(source, draw, count, weight_attr, transform, filter_per_worker, kwargs)


@dataclass(frozen=True)
class _Links:
    sampler: Sampler
    kind: EdgeType
    links: Tensor
    labels: Tensor | None
    times: Tensor | None
    keys: Tensor | None
    candidates: list[Candidates]  # for negative sources and targets
    amount: float
    triplets: bool

    def __call__(self, positions: Tensor, random_seed: int) -> Drawn:
        count, (source_type, target_type) = len(positions), ends(self.kind)
        num_negatives = math.ceil(count * self.amount)
        # The link that each pair stands for: itself, or the one whose time a negative pair takes.
        owners = torch.arange(count + num_negatives, device="cpu") % max(count, 1)
        keys, (sources, targets) = rows(self.keys, positions[owners]), self.links[:, positions]
        if num_negatives:
            generator = torch.Generator().manual_seed(random_seed)
            request = num_negatives, None if keys is None else keys[count:], generator
            targets = torch.cat([targets, self.candidates[1].draw(*request)])
            sources = sources if self.triplets else torch.cat([sources, self.candidates[0].draw(*request)])
        subgraph, sources, targets = self._around(sources, targets, owners, keys, random_seed)

        labels, times = rows(self.labels, positions), rows(self.times, positions[owners])
        extras: dict[tuple[Any, str], Any] = {(self.kind, "input_id"): positions}
        if self.triplets:
            extras[source_type, "src_index"], extras[target_type, "dst_pos_index"] = sources, targets[:count]
            extras[target_type, "dst_neg_index"] = targets[count:].view(int(self.amount), count).t().squeeze(-1)
            extras[source_type, "seed_time"] = extras[target_type, "seed_time"] = rows(self.times, positions)
            index = times = None
        else:
            index = torch.stack([sources, targets])
            if self.amount:
                labels = torch.ones(count, device="cpu") if labels is None else labels
                labels = torch.cat([labels, labels.new_zeros(num_negatives, *labels.shape[1:])])
        labelled = {"edge_label_index": index, "edge_label": labels, "edge_label_time": times}
        return Drawn(subgraph, extras | {(self.kind, name): value for name, value in labelled.items()})

    def _around(
        self, sources: Tensor, targets: Tensor, owners: Tensor, keys: Tensor | None, random_seed: int
    ) -> tuple[Subgraph, Tensor, Tensor]:
        """The sample, and the places in it of these nodes."""
        source_type, target_type = ends(self.kind)
        groups = [torch.cat([sources, targets])] if source_type == target_type else [sources, targets]
        seeds, places = [], []
        for kind, nodes in zip((source_type, target_type), groups, strict=False):
            as_given = nodes, torch.arange(len(nodes), device="cpu")
            nodes, place = as_given if self.sampler.disjoint else nodes.unique(return_inverse=True)
            seeds.append((kind, nodes))
            places.append(place)
        keys = None if keys is None else torch.cat([keys[: len(sources)], keys])
        subgraph = self.sampler.sample(seeds, keys, random_seed)
        owners = torch.cat([owners[: len(sources)], owners])
        for kind, sampled in subgraph.nodes.items():
            if sampled.trees is not None:
                subgraph.nodes[kind] = replace(sampled, trees=owners[sampled.trees])
        joined = torch.cat(places)
        return subgraph, joined[: len(sources)], joined[len(sources) :]


def _type_and_links(source: Source, given: Any) -> tuple[EdgeType, Tensor]:
    kind = None
    if source.is_typed:
        if not isinstance(given, str | tuple | list):
            raise ValueError("for a HeteroData, edge_label_index must be an edge type, or a pair of it and the links")
        is_pair = not isinstance(given, str) and len(given) == 2 and not isinstance(given[1], str)
        key, given = (given[0], given[1]) if is_pair else (given, None)
        kind = source.edge_type("edge_label_index", key, must_have_edges=given is None)
    if given is None:
        return kind, source.graphs[kind].edge_index.cpu()
    is_ids = isinstance(given, Tensor) and given.dtype in (torch.int32, torch.int64)
    if not is_ids or given.dim() != 2 or len(given) != 2:
        raise ValueError("edge_label_index must be an int32 or int64 tensor of shape [2, links]")
    given = given.as_tensor() if hasattr(given, "as_tensor") else given  # PyG's EdgeIndex
    sides = zip(given, source.size(kind), ends(kind), strict=True)
    return kind, torch.stack([checked_ids("edge_label_index", *side) for side in sides])


def _negative_sampling(given: Any, ratio: float | None) -> Any:
    if ratio is not None and not 0 <= ratio < math.inf:
        raise ValueError(f"neg_sampling_ratio must be a finite number that is not negative, not {ratio}")
    return NegativeSampling("binary", ratio) if ratio else NegativeSampling.cast(given)


def _labels(labels: Tensor | None, count: int, negatives: Any) -> Tensor | None:
    if labels is None:
        return None
    if not isinstance(labels, Tensor) or labels.shape[:1] != (count,):
        raise ValueError(f"edge_label must be a tensor with one row for each of the {count} links")
    if negatives and negatives.is_triplet():
        raise ValueError("edge_label cannot be used with triplets, whose batches have dst_pos_index and dst_neg_index")
    return labels + 1 if negatives and labels.numel() and labels.min() == 0 else labels
