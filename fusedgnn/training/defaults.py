"""The defaults that depend on the data."""

from typing import Any

import torch
from torch_geometric.data import Data

from fusedgnn.training.features import MOSTLY_ZERO_DENSITY, has_sides, lacks_reverse
from fusedgnn.training.placement import Placement
from fusedgnn.training.settings import Settings, resolve
from fusedgnn.training.splits import has_masks

# A bag of words is wide, and holds small counts or shares. A sparse table of amounts is none.
_FEWEST_WORDS, _MOST_REPEATS = 100, 5


def candidates(place: Placement, options: dict[str, Any]) -> list[Settings]:
    """The settings that suit the data and the options; two, if only validation can tell. All ranks call it."""
    data, options = place.data, {name: value for name, value in options.items() if value != "auto"}
    task = options.get("task") or _infer_task(data, options.get("model"))
    suited: dict[str, Any] = {"task": task}
    has_own_split = has_masks(data) if task == "node" else "link_split" in data
    if task != "graph" and (("edge_time" in data and not has_own_split) or (task == "node" and "node_time" in data)):
        suited["split_by"] = "time"
    if task == "recommend":
        if (data.x is not None or data.edge_attr is not None) and "features" not in options:
            raise ValueError(
                "LightGCN reads no features of nodes or edges: pass --task link to use them, "
                "or --features learned to leave them out"
            )
        return [resolve(suited | {"trend": (suited | options).get("split_by") == "time"} | options)]

    columns = data.get("feature_encoding", {}).get("nodes", [])
    are_words = _is_bag_of_words(place) and all(column["kind"] == "number" for column in columns)
    if data.x is not None and not are_words:
        suited["normalize"] = "columns"
    if task != "node":
        return [resolve(suited | {"aggregates": task == "link" and data.edge_attr is not None} | options)]

    is_table, edges = bool(columns) and "label_column" in data, data.edge_index.long()
    is_directed = bool(place.total(lacks_reverse(edges, edges, data.num_nodes).sum()))
    if data.edge_attr is None and (are_words or not (is_table or is_directed or data.edge_weight is not None)):
        return [resolve(suited | options, is_table=is_table)]
    rich = {"aggregates": True, "two_way": is_directed and not options.get("directed")}
    found = [resolve(suited | rich | options, is_table=is_table)]
    # Labels may follow the nodes' own activity, or else their communities.
    if not is_table and data.edge_attr is None and options.keys().isdisjoint(("aggregates", "aggr")):
        signed = data.edge_weight is not None and bool(place.total((data.edge_weight < 0).sum()))
        found += [] if signed else [resolve(suited | options)]
    return found


def _infer_task(data: Data, model: str | None) -> str:
    if model == "lightgcn":
        return "recommend"
    if data.batch is not None:
        return "graph"
    if "link_split" in data:
        return "link"
    if data.y is not None:
        return "node"
    return "recommend" if has_sides(data) and model is None else "link"


def _is_bag_of_words(place: Placement) -> bool:
    if place.data.x is None or place.data.x.shape[1:].numel() < _FEWEST_WORDS:
        return False
    x = place.data.x.to_dense()
    facts = torch.tensor([float(x.count_nonzero()), x.numel(), float(x.sum()), bool((x < 0).any())]).double()
    nonzero, size, total, signed = place.total(facts).tolist()
    return nonzero <= MOSTLY_ZERO_DENSITY * size and total <= _MOST_REPEATS * nonzero and not signed
