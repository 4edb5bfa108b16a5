"""Turns loaded data into what a model reads: edges in both directions, and float32 features on a common scale."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import scatter

from fusedgnn.training.placement import Placement
from fusedgnn.training.settings import ATTENTION_MODELS, Settings

_MOSTLY_ZERO_DENSITY = 0.2
_RANDOM_WIDTH = 128
_USUAL_SCALE = (0.1, 10.0)

Fitted = dict[str, Any]
"""What `prepare` learned from the training data, as tensors and plain values."""


def prepare(
    data: Data, settings: Settings, place: Placement, fit_nodes: Tensor | None = None, fitted: Fitted | None = None
) -> Data:
    """The model's input. It has only the edge data that the model reads, and no `x` where embeddings are learned.

    Columns are scaled by their statistics over `fit_nodes`, or over all nodes. Random features follow torch's seed.
    What `fitted` lacks is found from this data and added to it, so passing it again treats new data in the same way.
    """
    fitted = {} if fitted is None else fitted
    graph = Data(edge_index=data.edge_index.long(), num_nodes=data.num_nodes)
    if data.edge_weight is not None and settings.model in ("gcn", "graphconv"):
        graph.edge_weight = _finite(data.edge_weight.flatten().float(), place.named("edge_weight"))
        if settings.model == "gcn" and (graph.edge_weight < 0).any():
            raise ValueError("GCN cannot normalise negative edge weights: choose another --model, such as graphconv")
    if data.edge_attr is not None:
        graph.edge_attr = _as_matrix(data, "edge_attr", place, fitted)
    if not settings.directed:
        _add_reverse_edges(graph)
    graph = place.own_edges(graph)

    usual = _default_kind(data, settings.task) if settings.features == "auto" else settings.features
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
        graph.x = place.random_rows(graph.num_nodes, _RANDOM_WIDTH)
    elif settings.task == "graph":
        raise ValueError("--features learned cannot serve graph tasks: the nodes of held-out graphs are never trained")
    if settings.model not in ATTENTION_MODELS:
        del graph.edge_attr
    return graph


def data_name(data: Data) -> str:
    return str(getattr(data, "name", "data"))


def has_sides(data: Data) -> bool:
    """Whether it was loaded as bipartite. PyG's own `node_type` has no ids beside it, and may have any meaning."""
    return "node_type" in data and "node_id" in data


def edge_data_of(graph: Data) -> dict[str, Tensor]:
    """The per-edge tensors that the graph has, under the names of the layers' arguments."""
    return {name: graph[name] for name in ("edge_weight", "edge_attr") if name in graph}


def is_mostly_zero(x: Tensor) -> bool:
    return int(x.count_nonzero()) <= _MOSTLY_ZERO_DENSITY * x.numel()


def is_off_scale(spread: Tensor, mean: Tensor) -> bool:
    """Whether the largest column, such as one of prices, is far from the sizes that initial weights are made for."""
    return not _USUAL_SCALE[0] <= float(torch.hypot(spread, mean).max()) <= _USUAL_SCALE[1]


def _kept(fitted: Fitted, key: str, find: Callable[[], Any]) -> Any:
    if key not in fitted:
        fitted[key] = find()
    return fitted[key]


def _standardised(values: Tensor, spread: Tensor, mean: Tensor) -> Tensor:
    return (values - mean) / spread.where(spread > 0, 1.0)


def _default_kind(data: Data, task: str) -> str:
    if data.x is not None and data.x.shape[1:].numel():
        return "data"
    if task == "link":
        return "learned"
    return "structure" if task == "graph" or data.edge_attr is not None else "random"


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
        is_bag_of_words = nonzero <= _MOSTLY_ZERO_DENSITY * size and not signed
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


def _add_reverse_edges(graph: Data) -> None:
    """Appends, with its weight and features, the reverse of every edge that has none."""
    sources, targets = graph.edge_index.numpy()
    present, reverse = np.sort(sources * graph.num_nodes + targets), targets * graph.num_nodes + sources
    if np.array_equal(present, np.sort(reverse)):  # the usual case, and far quicker than a search for each edge
        return
    one_way = torch.from_numpy(present.take(present.searchsorted(reverse), mode="clip") != reverse)
    graph.edge_index = torch.cat([graph.edge_index, graph.edge_index[:, one_way].flip(0)], dim=1)
    for name, values in edge_data_of(graph).items():
        graph[name] = torch.cat([values, values[one_way]])
