"""Applying a saved model to a graph. Tables go in, and a table comes out."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch_geometric.data import Data

import fusedgnn
from fusedgnn.data import load, to_table
from fusedgnn.data.options import TEXT_ONLY, NodeOptions, Options, suffix_of
from fusedgnn.distributed.joining import current, own_device
from fusedgnn.training.execution import kept_randomness, reseed
from fusedgnn.training.features import RANDOM_WIDTH, data_name, prepare
from fusedgnn.training.models import GraphPredictor, LightGCN, LinkPredictor, NodeEncoder
from fusedgnn.training.placement import Model, Placement
from fusedgnn.training.ranking import top_unseen
from fusedgnn.training.recommender import recent_popularity, users_and_items
from fusedgnn.training.saved import SavedModel, node_keys
from fusedgnn.training.settings import check_each
from fusedgnn.training.splits import PairSet, first_times, own_horizons, sides_of, source_first
from fusedgnn.training.tasks import link_input

_MATCHING = ("id_column", "first_id", "order")
_COMMANDS = {"node": "predict", "graph": "predict", "link": "recommend", "recommend": "recommend"}


def predict(
    model: str | os.PathLike[str],
    graph: Any,
    *,
    features: Any = None,
    device: str | torch.device = "cpu",
    **options: Any,
) -> pa.Table:
    """Scores every node of a graph, or every graph of a collection.

    Args:
        model: A file from `train(..., save=)`.
        graph: The edges, as anything that `fusedgnn.load` reads. They need not be those used in training.
        features: The table of nodes. The model's columns are found by title, and others are ignored.
        **options: For `fusedgnn.load`.

    Returns:
        An Arrow table of `node` (the nodes' own ids), `predicted`, and `p_NAME` for each class. Numeric labels have
        only `predicted`; several labels have `predicted_NAME`. `.to_pandas()` or `polars.from_arrow` converts it.
    """
    with _opened(model, "predict", graph, features, device, options) as (saved, place):
        data, settings, labels = place.data, saved.settings, saved.labels
        assert labels is not None
        horizons = own_horizons(data) if saved.fitted.get("node_time") else None
        inputs = prepare(data, settings, place, fitted=dict(saved.fitted), horizons=horizons)
        rows = _set_vectors(saved, inputs, data)
        build = GraphPredictor if settings.task == "graph" else NodeEncoder
        network = _restored(build(fusedgnn.nn, settings, inputs, len(labels["names"])), saved, rows, place)
        if settings.task == "graph":
            inputs.batch, inputs.num_graphs = data.batch, getattr(data, "num_graphs", int(data.batch.max()) + 1)
        if settings.fanout:  # a model trained on sums over ten neighbours misreads sums over all
            loader = fusedgnn.sampling.NeighborLoader(inputs, list(settings.fanout), batch_size=settings.batch_size)
            output = torch.cat([network(place.model_input(batch))[: batch.batch_size] for batch in loader])
        else:
            output = network(place.model_input(inputs))
        columns = _answers(_finite(output).cpu(), labels)
    if settings.task == "graph":
        return pa.table({"graph": np.arange(len(output))} | columns)
    keys = to_table(data)
    return pa.table(dict(zip(keys.column_names, keys.columns, strict=True)) | columns)


def recommend(
    model: str | os.PathLike[str],
    graph: Any,
    *,
    features: Any = None,
    top: int = 10,
    nodes: Sequence[Any] | None = None,
    device: str | torch.device = "cpu",
    **options: Any,
) -> pa.Table:
    """Each user's best items among those it has no edge to; if not bipartite, each node's likeliest new links.

    Args:
        model: A file from `train(..., save=)`, of a link or recommendation task.
        graph: The known edges, as anything that `fusedgnn.load` reads.
        features: The table of nodes, if the model was trained with one.
        top: How many to give each node, at most.
        nodes: The ids to recommend for. By default all.
        **options: For `fusedgnn.load`.

    Returns:
        An Arrow table of `node`, `rank` (from 1), `recommended` and `score`, with the nodes' own ids.
    """
    check_each({"top": top})
    with _opened(model, "recommend", graph, features, device, options) as (saved, place):
        data, settings = place.data, saved.settings
        known, ids = PairSet(data.edge_index.T.long(), data.num_nodes), to_table(data)["node"]
        if saved.bipartite or saved.fitted.get("has_sides"):
            if not (sides := users_and_items(data) if saved.bipartite else sides_of(data)):
                raise ValueError(f"in training no source was also a target, but in {data_name(data)} some are")
            (asking, candidates), seen = sides, source_first(known.pairs(), sides[0])
        else:
            asking = candidates = torch.arange(data.num_nodes)
            seen = torch.cat([known.pairs(), known.pairs().flip(1), asking[:, None].expand(-1, 2)])
        if nodes is not None:
            asking = _chosen(nodes, asking, ids, data)
        network: LightGCN | LinkPredictor
        if settings.task == "recommend":
            network = _restored(LightGCN(fusedgnn.nn, settings, data.num_nodes), saved, _rows(saved, data), place)
            vectors, cost = network(place.model_input(LightGCN.graph_of(seen, data.num_nodes))), 1
        else:
            inputs = link_input(data, known, settings, place, dict(saved.fitted))
            rows = _set_vectors(saved, inputs, data)
            network = _restored(LinkPredictor(fusedgnn.nn, settings, inputs), saved, rows, place)
            vectors, cost = network.encoder(place.model_input(inputs)), settings.hidden
        targets, bias = _finite(vectors)[candidates], vectors.new_zeros(len(candidates))
        if settings.trend:
            half_life, weight = saved.fitted["trend"]
            bias = weight * recent_popularity(seen, first_times(seen, data), data.num_nodes, half_life)[candidates]
        scores, best = top_unseen(
            lambda some: network.score_all(vectors[some], targets) + bias.to(targets),
            asking,
            candidates,
            seen,
            top,
            cost,
        )
    row, rank = (scores > -torch.inf).nonzero().T
    return pa.table(
        {
            "node": ids.take(asking[row].numpy()),
            "rank": (rank + 1).numpy(),
            "recommended": ids.take(best[row, rank].numpy()),
            "score": scores[row, rank].numpy(),
        }
    )


@contextmanager
def _opened(
    model: str | os.PathLike[str],
    command: str,
    graph: Any,
    features: Any,
    device: str | torch.device,
    options: dict[str, Any],
) -> Iterator[tuple[SavedModel, Placement]]:
    saved, own = SavedModel.load(Path(model)), own_device(device)
    if (right := _COMMANDS[saved.settings.task]) != command:
        raise ValueError(f"{model} was trained for --task {saved.settings.task}: use {right}, not {command}")
    data = _read(saved, graph, features, options)
    with current(own), kept_randomness(own), torch.no_grad():
        reseed(own, saved.settings.seed)
        yield saved, Placement(data, own)


def _read(saved: SavedModel, graph: Any, features: Any, options: dict[str, Any]) -> Data:
    """The graph with the inputs that the model had in training, and no others."""
    encoding, reads_x = saved.feature_encoding or {}, saved.fitted["features"] == "data"
    reading = saved.reading or {}
    reads = {"nodes": reads_x, "edges": "edge_attr" in saved.edge_data}
    parts = [part for part, is_read in reads.items() if is_read and part in encoding]
    if parts:
        names_edges = "edge_features" in reading.get("graph", {}).get("options", {})  # or they would pass for weights
        unread = reads.keys() - parts - ({"edges"} if names_edges else set())
        unread |= {"edges"} if isinstance(graph, Data) else set()
        options = {"feature_encoding": {key: value for key, value in encoding.items() if key not in unread}} | options
    needs_table = reads_x or saved.fitted.get("node_time")
    if not isinstance(graph, Data):
        stored = {"bipartite": saved.bipartite} | _stored_options(reading.get("graph"), graph)
        unwanted = {*Options.of(graph, {})[1].given(), "num_nodes"}
        options = {name: value for name, value in stored.items() if name not in unwanted} | options
    if features is not None and needs_table:
        table, given = features if isinstance(features, tuple) else (features, {})
        stored, typed = _stored_options(reading.get("features"), table), NodeOptions.of(table, given)[1].given()
        unwanted = {*typed, "columns", "ignore", "categories", "kind", "unlabelled"}  # the encoding names the columns
        if not typed.keys().isdisjoint(_MATCHING):
            unwanted.update(_MATCHING)
        features = table, {name: value for name, value in stored.items() if name not in unwanted} | given
        if saved.fitted.get("node_time") and "split" in reading:
            options = reading["split"]["options"] | options
    data = copy(load(graph, features=features if needs_table else None, **options))

    name = data_name(data)
    if reads_x and data.x is None:
        raise ValueError(f"the model reads node features, and {name} has none: pass --feature-file (features=)")
    for key in ("edge_weight", "edge_attr"):
        if key not in saved.edge_data:
            del data[key]
        elif key not in data:
            raise ValueError(f"the model was trained with {key}, and {name} has none: give its edges the same columns")
    if saved.settings.trend and "edge_time" not in data:
        raise ValueError(f"the model ranks by recent popularity too, and {name} has no times: pass --time (time=)")
    if saved.fitted.get("node_time") and "node_time" not in data:
        raise ValueError(f"the model reads each node's past only, and {name} has no node_time: pass split_column=")
    for part in parts:
        if data.get("feature_encoding", encoding).get(part, encoding[part]) != encoding[part]:
            raise ValueError(
                f"the features of {name}'s {part} are not encoded as in training: pass their table instead"
            )
    if (saved.settings.task == "graph") != (data.batch is not None):
        wanted = "a collection of graphs" if data.batch is None else "a single graph"
        raise ValueError(f"the model was trained on {wanted}, which {name} is not")
    return data


def _stored_options(stored: dict[str, Any] | None, source: Any) -> dict[str, Any]:
    """What the columns mean holds for any table; how they are written, for files of the same kind."""
    if stored is None:
        return {}
    written = () if stored["suffix"] == suffix_of(source) else (*TEXT_ONLY, "format", "decimal")
    return {name: value for name, value in stored["options"].items() if name not in written}


def _rows(saved: SavedModel, data: Data) -> Tensor:
    """Each node's row in the model's table of vectors, or -1."""
    assert saved.nodes is not None
    places = {key: row for row, key in enumerate(saved.nodes)}
    keys = node_keys(data)
    rows = torch.tensor([places.get(key, -1) for key in keys])
    if new := int((rows < 0).sum()):
        example = keys[int(rows.argmin())]
        if new == len(rows):
            raise ValueError(
                f"the model knows nodes by their ids, and none of these, such as {example!r}, is among them"
            )
        logging.getLogger("fusedgnn.data").info(
            f"{new:,} of {len(rows):,} nodes, such as {example!r}, are new to the model, which judges them by their "
            "neighbours alone"
        )
    return rows


def _taken(table: Tensor, rows: Tensor) -> Tensor:
    return table[rows] * (rows >= 0)[:, None]


def _set_vectors(saved: SavedModel, inputs: Data, data: Data) -> Tensor | None:
    """Gives the nodes their random features from training, and returns `_rows` if the model knows nodes by id."""
    rows = None if saved.nodes is None else _rows(saved, data)
    if rows is not None and saved.random_features is not None:
        inputs.x[:, :RANDOM_WIDTH] = _taken(saved.random_features, rows)
    return rows


def _restored(network: Model, saved: SavedModel, rows: Tensor | None, place: Placement) -> Model:
    weights = {
        name: _taken(values, rows) if name.endswith("embedding") and rows is not None else values
        for name, values in saved.weights.items()
    }
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(f"the model's weights do not fit this data: {error}") from error
    return place.model(network).eval()


def _finite(output: Tensor) -> Tensor:
    if not output.isfinite().all():
        raise ValueError("the model's output is not finite: are some features far larger than in training?")
    return output


def _answers(output: Tensor, labels: dict[str, Any]) -> dict[str, Any]:
    names, kind = labels["names"], labels["kind"]
    raw, output = output, output * labels["spread"] + labels["centre"]
    scale, shifts = labels.get("calibration") or (None, None)
    odds = output.double() if scale is None else raw.double() * scale + shifts
    if kind == "classes":
        # Classes that are whole numbers come back as numbers, to compare equal with the column that they came from.
        are_numbers = all(re.fullmatch("0|-?[1-9][0-9]{0,17}", name) for name in names)
        columns = {"predicted": pa.array(map(int, names) if are_numbers else names).take(output.argmax(1).numpy())}
    else:
        values = output if kind == "regression" else (output > 0).long()
        titles = ["predicted"] if len(names) == 1 else [f"predicted_{name}" for name in names]
        columns = dict(zip(titles, values.T.contiguous().numpy(), strict=True))
    if kind != "regression":
        # In float32, confident answers would tie at 1.
        chances = odds.softmax(1) if kind == "classes" else odds.sigmoid()
        columns |= {f"p_{name}": column for name, column in zip(names, chances.T.contiguous().numpy(), strict=True)}
    return columns


def _chosen(wanted: Sequence[Any], nodes: Tensor, ids: pa.ChunkedArray, data: Data) -> Tensor:
    places = dict(zip(map(str, ids.take(nodes.numpy()).to_pylist()), nodes.tolist(), strict=True))
    names = [wanted] if isinstance(wanted, str) else list(map(str, wanted))
    if unknown := [name for name in names if name not in places]:
        raise ValueError(f"{data_name(data)} has no {'user' if 'node_type' in data else 'node'} {unknown[0]!r}")
    return torch.tensor([places[name] for name in names], dtype=torch.long)
