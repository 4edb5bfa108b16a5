"""Giving a graph the features, labels and split in a user's tables."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch_geometric.data import Batch

from fusedgnn.data import assembly, limits
from fusedgnn.data.files import excerpt
from fusedgnn.data.options import NodeOptions, remember
from fusedgnn.data.tables import edges, features, labels, node_table, numbers, titles
from fusedgnn.data.tables.edges import Loaded
from fusedgnn.data.tables.ids import Ids
from fusedgnn.data.tables.matching import NodeTable

_OTHERS_OPTIONS = {"features": ("kind", "unlabelled"), "labels": ("missing", "categories")}
_PARTS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "dev": 1, "test": 2, "testing": 2}

Column = int | str | None


def attach(loaded: Loaded, sources: dict[str, Any], label: Column, encoding: dict | None, split: Column) -> None:
    """`sources` has "features", "labels", both or, with a `label`, neither."""
    data, shares_table = loaded.data, label is not None and "labels" not in sources
    if shares_table and (shared := sources.get("features", loaded.node_table)) is not None:
        sources = sources | {"labels": shared}
    if not sources:
        option = "split_column" if label is None else "label"
        raise ValueError(f"{data.name}: {option}= names a column of a table of nodes; pass one in features= or labels=")
    if isinstance(data, Batch):
        raise ValueError(f"{data.name}: {next(iter(sources))}= is for the nodes of one graph, and this is a collection")
    limits.check_memory(24 * data.num_nodes, data.name)
    loaded.sides = loaded.sides or [Ids.of(data)]
    tables: dict[str, NodeTable] = {}
    for role in sorted(sources, reverse=True):  # Labels first, since their columns must not become features.
        is_pair = isinstance(pair := sources[role], tuple) and len(pair) == 2 and isinstance(pair[1], dict)
        source, given = pair if is_pair else (pair, {})
        others = ("label", "feature_encoding", *(() if shares_table else _OTHERS_OPTIONS[role]))
        source, options = NodeOptions.of(source, given, without=others)
        remember(data, role, source, options.given())
        if len({"id_column", "first_id", "order"} & set(options.given())) > 1:
            raise ValueError(f"{role}: id_column=, first_id= and order= exclude one another")
        options = replace(options, label=label if role == "labels" or shares_table else None, feature_encoding=encoding)
        options = replace(options, columns=None, ignore=None) if shares_table and role == "labels" else options
        source = Path(os.path.expanduser(source)) if isinstance(source, str) else source
        tables[role] = _read(role, source, options, loaded.sides, tables.get("labels"), split)
    for table in (ordered := [tables[role] for role in sorted(tables)]):
        table.add_isolated_nodes(loaded)
    if split is not None:
        _set_split(loaded, ordered, split)
        remember(data, "split", None, {"split_column": split})
    if label is not None:
        data.label_column = tables["labels"].cells.title(tables["labels"].columns[0])
    for role, table in tables.items():
        note = (_set_features if role == "features" else _set_labels)(loaded, table, nodes := table.nodes(loaded))
        note += f", {np.count_nonzero(nodes < 0):,} rows dropped" if (nodes < 0).any() else ""
        key, title = table.id_column, table.cells.title
        note = f"{titles.listing(map(title, table.columns))}, matched on {'row' if key is None else title(key)}{note}"
        loaded.notes.append(f"{role} from {note}")


def _read(role: str, source: Any, options: NodeOptions, sides: list[Ids], labelled: Any, split: Column) -> NodeTable:
    if (stored := features.stored_names(options.feature_encoding if role == "features" else None, "nodes")) == []:
        raise ValueError(f"{role}: feature_encoding has no columns for nodes")
    options = replace(options, columns=stored, ignore=None) if stored else options
    cells = node_table.read(source, role, options, sides)
    if stored and cells.header:  # The columns of a stored encoding go by title, in any order, and so do the ids.
        if lacking := [repr(n) for n in stored if isinstance(n, str) and not titles.are_among([n], cells.header)]:
            problem = f"lacks the column{'s' * (len(lacking) > 1)} {titles.listing(lacking)} of the stored features"
            raise ValueError(f"{cells.path}: {problem}; it has {titles.listing(cells.header)}")
        key = (options.feature_encoding or {}).get("id_column")
        if titles.are_among([key], cells.header) and options.id_column is None and not options.is_by_row:
            options = replace(options, id_column=key)
    names = [titles.normal(title) for title in cells.header or [""] * len(cells.columns)]
    id_column = node_table.id_column(cells, options, sides)
    side_column = names.index("side") if len(sides) == 2 and "side" in names else None
    others = [i for i in cells.columns if i not in (id_column, side_column, cells.index) and names[i] != "ignore"]
    columns = sorted(set(others) & set(cells.filled())) or others
    if role == "labels" and options.label is not None:
        columns = cells.find("label", [options.label])
    elif options.columns is not None:
        columns = cells.find("feature_encoding" if stored else "columns", options.columns)
    taken = cells.find("ignore", options.ignore or ())
    taken += cells.find("split_column", [str(split)]) if titles.are_among([split], cells.header or []) else []
    are_files = labelled and isinstance(source, Path) and isinstance(labelled.source, Path)
    if labelled and (source.samefile(labelled.source) if are_files else source is labelled.source):
        taken += [] if options.columns and labelled.options.label is None else labelled.columns
    if not (columns := [column for column in columns if column not in taken]):
        raise ValueError(f"{cells.path}: no column is left for the {role}; pass columns=")

    # Beside "x", "y" is a coordinate.
    titled = [i for i in columns if titles.LABEL_TITLE.fullmatch(names[i]) and (names[i] != "y" or "x" not in names)]
    is_guess = options.columns is options.label is None and not (labelled and labelled.options.label is not None)
    if is_guess and role == "labels" and titled and len(columns) > 1:
        if len(named := [i for i in titled if "label" in names[i]]) != 1:
            problem = f"any of {titles.listing(map(cells.title, columns))} may be the label"
            raise ValueError(f"{cells.path}: {problem}; pass label= (in a command, --label-column) or columns=")
        columns = named
    elif is_guess and role == "features" and (titled := [i for i in titled if names[i] != "category"]):
        fix = f"pass ignore={(title := cells.title(titled[0]))!r} or label=, or name all features in columns="
        raise ValueError(f"{cells.path}: {excerpt(title)} may hold the labels, and give the answers away; {fix}")
    return NodeTable(source, options, cells, id_column, side_column, columns)


def _set_features(loaded: Loaded, table: NodeTable, nodes: np.ndarray) -> str:
    data, options, header = loaded.data, table.options, table.cells.header
    encoder = features.Encoder(table.cells, table.columns, options, "nodes")
    values = table.arrange(encoder.values, nodes, data.num_nodes)
    if (lacking := ~assembly.mask(nodes[nodes >= 0], data.num_nodes)).any() and options.missing is None:
        name = [name for side in loaded.sides for name in side.texts()][lacking.argmax()]
        problem = f"has no row for the node {excerpt(name)} ({lacking.sum():,} of {len(values):,} nodes lack features)"
        raise ValueError(f"{table.cells.path}: {problem}; pass missing='zeros' or missing='mean'")
    if options.columns is None and data.y is not None and data.y.shape[:1] == values.shape[:1]:
        for column in data.y.detach().cpu().numpy().reshape(len(values), -1).T[:8]:
            encoder.refuse_leaks(values, column)
    gaps = np.count_nonzero(np.isnan(values))
    data.x = assembly.tensor(encoder.finish(values, data, options.missing))
    loaded.notes += encoder.notes
    if options.feature_encoding:
        data.feature_encoding = options.feature_encoding | data.feature_encoding
    elif header and table.id_column is not None and header[table.id_column]:
        data.feature_encoding["id_column"] = header[table.id_column]
    return f", {data.x.shape[1]:,} wide" + (f", missing values filled: {gaps:,}" if gaps else "")


def _set_split(loaded: Loaded, tables: list[NodeTable], name: int | str) -> None:
    table = next((each for each in tables if titles.are_among([name], each.cells.header or [])), tables[0])
    data, cells = loaded.data, table.cells
    (column,) = cells.find("split_column", [name])
    for each in (each for each in tables if each.cells.path == cells.path):
        each.columns = [i for i in each.columns if i != column]
        if not each.columns:
            raise ValueError(f"{cells.path}: beside split_column=, no column is left to read")
    arrange = partial(table.arrange, nodes=table.nodes(loaded), count=data.num_nodes)
    if features.kind_of(cells, column, table.options.date_format) == "category":
        codes, texts = cells.distinct(column)
        for odd in (text for text in texts if text.lower() not in _PARTS and not numbers.looks_missing(text)):
            raise cells.error(odd, [column], f"{excerpt(odd)} is not train, valid or test, nor a date or a number")
        data.update(assembly.masks(arrange(np.array([_PARTS.get(text.lower(), -1) for text in texts])[codes])))
    else:
        data.node_time = assembly.tensor(arrange(edges.read_times(cells, column, table.options).astype(float)))
    loaded.notes.append(f"split from {cells.title(column)}")


def _set_labels(loaded: Loaded, table: NodeTable, nodes: np.ndarray) -> str:
    data, found = loaded.data, labels.read(table.cells, table.columns, table.options)
    if found.are_sets and table.options.duplicates is None:
        limits.check_memory(data.num_nodes * found.values[0].nbytes, table.cells.path)
        y = np.full((data.num_nodes, found.values.shape[1]), np.nan, np.float32)
        np.fmax.at(y, nodes[nodes >= 0], found.values[nodes >= 0])
    else:
        y = table.arrange(found.values, nodes, data.num_nodes, ", or kind='multi-label' to give it both")
    data.y, data.label_names = assembly.tensor(y), found.names
    return ", as classes" if y.dtype.kind == "i" else ", as values"
