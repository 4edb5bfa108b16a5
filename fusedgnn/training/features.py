"""Turns loaded data into what a model reads: edges in both directions, and float32 features on a common scale."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import scatter

from fusedgnn.training.aggregates import aggregates, fit_scale, scaled
from fusedgnn.training.placement import Placement
from fusedgnn.training.settings import ATTENTION_MODELS, Settings

MOSTLY_ZERO_DENSITY = 0.2
RANDOM_WIDTH = 128
_WEIGHTED_MODELS = ("gcn", "graphconv")
_USUAL_SCALE = (0.1, 10.0)

Fitted = dict[str, Any]
"""What `prepare` learned from the training data, as tensors and plain values."""


def prepare(
    data: Data,
    settings: Settings,
    place: Placement,
    fit_nodes: Tensor | None = None,
    fitted: Fitted | None = None,
    horizons: Tensor | None = None,
    history: Data | None = None,
) -> Data:
    """The model's input. It has only the edge data that the model reads. Random features follow torch's seed.

    Args:
        fit_nodes: The rows whose statistics scale the columns; by default all.
        fitted: What it lacks is found from this data and added, so passing it again treats new data in the same way.
        horizons: For each node, the time after which nothing reaches it.
        history: The edges to aggregate, if they are not those that messages pass over.
    """
    fitted = {} if fitted is None else fitted
    edges = _edges_of(data if history is None else history, settings, place, fitted)
    graph = _messages(edges if history is None else data, settings, horizons)
    if settings.model not in _WEIGHTED_MODELS:
        del graph.edge_weight
    elif settings.model == "gcn" and graph.edge_weight is not None and (graph.edge_weight < 0).any():
        raise ValueError("GCN cannot normalise negative edge weights: choose another --model, such as graphconv")
    if horizons is not None and data.num_edges and not graph.num_edges and place.ranks == 1:
        raise ValueError(
            "every edge is later than its nodes' times, so no message is from the past: give each node the time at "
            "which its label is to be predicted, or pass --future-edges if the labels are given with all edges known"
        )
    graph = place.own_edges(graph)

    usual = _default_kind(data, settings) if settings.features == "auto" else settings.features
    kind = fitted.setdefault("features", usual)
    if settings.model not in ATTENTION_MODELS and kind != "structure":
        del graph.edge_attr
    if graph.edge_attr is not None and settings.rescale and int(place.total(torch.tensor(graph.edge_attr.numel()))):
        spread, mean = _kept(fitted, "edge_scale", lambda: place.spread_and_mean(graph.edge_attr))
        if is_off_scale(spread, mean):
            graph.edge_attr = _standardised(graph.edge_attr, spread, mean)
    if kind == "data":
        if data.x is None:
            raise ValueError("--features data needs node features, and the data has none")
        graph.x = _normalise(_as_matrix(data, "x", place, fitted), settings.normalize, place, fit_nodes, fitted)
    elif kind == "structure":
        graph.x = _structural_features(graph, place, fitted)
    elif kind == "random":
        graph.x = place.random_rows(graph.num_nodes, RANDOM_WIDTH)
    elif settings.task == "graph":
        raise ValueError("--features learned cannot serve graph tasks: the nodes of held-out graphs are never trained")
    if settings.model not in ATTENTION_MODELS:
        del graph.edge_attr
    graph.is_learned = graph.x is None
    if settings.aggregates:
        values = aggregates(edges, place, horizons)
        scale = _kept(
            fitted, "aggregates", lambda: fit_scale(values if fit_nodes is None else values[fit_nodes], place)
        )
        graph.x = torch.cat([x for x in (graph.x, scaled(values, *scale)) if x is not None], dim=1)
    averaged = {"edge_attr"} if kind == "structure" else set()
    read = edge_data_of(edges if settings.aggregates else graph)
    fitted.setdefault("edge_data", sorted({*read, *(edge_data_of(edges).keys() & averaged)}))
    return graph


def data_name(data: Data) -> str:
    return str(getattr(data, "name", "data"))


def has_sides(data: Data) -> bool:
    """Whether it was loaded as bipartite. PyG's own `node_type` has no ids beside it, and may have any meaning."""
    return "node_type" in data and "node_id" in data


def edge_data_of(graph: Data, prefix: str = "edge") -> dict[str, Tensor]:
    """The per-edge tensors that the graph has, under the names of the layers' arguments."""
    return {f"edge_{name}": graph[f"{prefix}_{name}"] for name in ("weight", "attr") if f"{prefix}_{name}" in graph}


def is_mostly_zero(x: Tensor) -> bool:
    return int(x.count_nonzero()) <= MOSTLY_ZERO_DENSITY * x.numel()


def is_off_scale(spread: Tensor, mean: Tensor) -> bool:
    """Whether the largest column, such as one of prices, is far from the sizes that initial weights are made for."""
    return not _USUAL_SCALE[0] <= float(torch.hypot(spread, mean).max()) <= _USUAL_SCALE[1]


def _kept(fitted: Fitted, key: str, find: Callable[[], Any]) -> Any:
    if key not in fitted:
        fitted[key] = find()
    return fitted[key]


def _standardised(values: Tensor, spread: Tensor, mean: Tensor) -> Tensor:
    return (values - mean) / spread.where(spread > 0, 1.0)


def _default_kind(data: Data, settings: Settings) -> str:
    if data.x is not None and data.x.shape[1:].numel():
        return "data"
    if settings.task == "link":
        return "learned"
    return "structure" if settings.task == "graph" or settings.aggregates or data.edge_attr is not None else "random"


def _finite(values: Tensor, name: str) -> Tensor:
    if not values.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity, first in row {int((~values.isfinite()).nonzero()[0, 0])}")
    return values


def _as_matrix(data: Data, name: str, place: Placement, fitted: Fitted) -> Tensor:
    """Float32 rows. In OGB's molecules each column is a category, such as the element, and is one-hot encoded."""
    values = data[name].to_dense()
    values = _finite(
        (values.flatten(1) if values.dim() > 1 else values[:, None]).float().contiguous(), place.named(name)
    )
    if (width := fitted.setdefault(f"{name}_width", values.shape[1])) != values.shape[1]:
        raise ValueError(f"the model was trained on {width} features in {name}, and this data has {values.shape[1]}")
    are_categories = data_name(data).startswith("ogbg-mol") and values.numel() > 0
    kinds = _kept(fitted, f"{name}_categories", lambda: [c.unique() for c in values.T] if are_categories else None)
    if kinds is None:
        return values
    return torch.cat([column[:, None] == known for column, known in zip(values.T, kinds, strict=True)], dim=1).float()


def _normalise(x: Tensor, how: str, place: Placement, fit_nodes: Tensor | None, fitted: Fitted) -> Tensor:
    how = fitted.get("normalize", how)
    if how == "auto":
        has_negatives = x.numel() > 0 and bool(x.min() < 0)
        nonzero, size, signed = place.total(torch.tensor([int(x.count_nonzero()), x.numel(), has_negatives])).tolist()
        is_bag_of_words = nonzero <= MOSTLY_ZERO_DENSITY * size and not signed
        how = "rows" if is_bag_of_words else "columns"
    fitted["normalize"] = how
    if how == "rows":
        return F.normalize(x, p=1, dim=1)
    if how == "columns":
        scale = _kept(fitted, "scale", lambda: place.spread_and_mean(x if fit_nodes is None else x[fit_nodes]))
        return _standardised(x, *scale)
    return x


def _structural_features(graph: Data, place: Placement, fitted: Fitted) -> Tensor:
    """A node's degree, one-hot on a logarithmic scale, and the mean of its incoming edges' features."""
    count, targets = len(place.own(torch.arange(graph.num_nodes))[0]), place.own(graph.edge_index[1])[1]
    levels = (4 * torch.log2(torch.bincount(targets, minlength=count) + 1.0)).long()
    known = _kept(fitted, "degrees", lambda: place.gather(levels.unique()).unique())
    # A degree that training never saw counts as the next larger one that it did, or else as the largest.
    columns = [
        (torch.searchsorted(known, levels).clamp(max=len(known) - 1)[:, None] == torch.arange(len(known))).float()
    ]
    if graph.edge_attr is not None:
        columns.append(scatter(graph.edge_attr, targets, dim_size=count, reduce="mean"))
    return torch.cat(columns, dim=1)


def _edges_of(data: Data, settings: Settings, place: Placement, fitted: Fitted) -> Data:
    """The edges with their times, and their weights and features as checked float32."""
    edges = Data(edge_index=data.edge_index.long(), num_nodes=data.num_nodes)
    if data.edge_weight is not None and (settings.aggregates or settings.model in _WEIGHTED_MODELS):
        edges.edge_weight = _finite(data.edge_weight.flatten().float(), place.named("edge_weight"))
    if data.edge_attr is not None:
        edges.edge_attr = _as_matrix(data, "edge_attr", place, fitted)
    if "edge_time" in data:
        edges.edge_time = data.edge_time.flatten().double()
    return edges


def _messages(edges: Data, settings: Settings, horizons: Tensor | None) -> Data:
    """The edges that messages pass over, and then the reverses: all in a two-way graph, else those that are lacking.

    A message carries what its sender knows, so neither the edge nor the sender's horizon may be after the receiver's.
    """
    index, every = edges.edge_index, torch.arange(edges.num_edges)
    along, against = every, every[: 0 if settings.directed else None]
    if horizons is not None:
        ends = horizons[index]
        is_past = ends.amax(0).maximum(edges.get("edge_time", ends[0])) <= ends
        along, against = along[is_past[1]], against[is_past[0, against]]
    if not settings.two_way:
        against = against[lacks_reverse(index[:, against], index[:, along], edges.num_nodes)]
    graph = Data(edge_index=index, num_nodes=edges.num_nodes, **edge_data_of(edges))
    if len(against) or len(along) < len(every):
        graph.edge_index = torch.cat([index[:, along], index[:, against].flip(0)], dim=1)
        graph.update({name: values[torch.cat([along, against])] for name, values in edge_data_of(edges).items()})
    if settings.two_way:
        graph.edge_is_reverse = torch.arange(graph.num_edges) >= len(along)
    return graph


def lacks_reverse(edges: Tensor, among: Tensor, num_nodes: int) -> Tensor:
    present, reverse = np.sort((among[0] * num_nodes + among[1]).numpy()), (edges[1] * num_nodes + edges[0]).numpy()
    if not len(present) or np.array_equal(present, np.sort(reverse)):  # far quicker than a search for each edge
        return torch.full(reverse.shape, not len(present))
    return torch.from_numpy(present.take(present.searchsorted(reverse), mode="clip") != reverse)
