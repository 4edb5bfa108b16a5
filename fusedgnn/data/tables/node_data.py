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
from fusedgnn.data.options import NodeOptions, parse, showing_where_options_go, split_path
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
        source, text, options = _parse_source(role, sources[role], shares_table)
        options = replace(options, label=label if role == "labels" or shares_table else None, feature_encoding=encoding)
        with showing_where_options_go(text):
            tables[role] = _read(role, source, text, options, loaded.sides, tables.get("labels"), split)
    ordered = [tables[role] for role in sorted(tables)]
    for table in ordered:
        with showing_where_options_go(table.text):
            table.add_isolated_nodes(loaded)
    if split is not None:
        _set_split(loaded, ordered, split)
    if label is not None:
        data.label_column = tables["labels"].cells.title(tables["labels"].columns[0])
    for role, table in tables.items():
        with showing_where_options_go(table.text):
            nodes = table.nodes(loaded)
            note = (_set_features if role == "features" else _set_labels)(loaded, table, nodes)
        key = "row" if table.id_column is None else table.cells.title(table.id_column)
        note += f", {np.count_nonzero(nodes < 0):,} rows dropped" if (nodes < 0).any() else ""
        loaded.notes.append(
            f"{role} from {titles.listing(map(table.cells.title, table.columns))}, matched on {key}{note}"
        )


def _parse_source(role: str, source: Any, shares_table: bool) -> tuple[Any, str, NodeOptions]:
    source, settings = source if isinstance(source, tuple) and len(source) == 2 else (source, {})
    if not isinstance(settings, dict):
        raise ValueError(f"{role} must be a table, or a table and a dict of its options")
    name, typed = split_path(text := os.fsdecode(source) if isinstance(source, str | os.PathLike) else "")
    excluded = ("label", "feature_encoding", *(() if shares_table else _OTHERS_OPTIONS[role]))
    allowed = [option for option in vars(NodeOptions()) if option not in excluded]
    for option in settings.keys() - allowed:
        raise ValueError(f"{role}: has no option {option}=; its options are {', '.join(allowed)}")
    options = NodeOptions(**parse(typed, allowed, name) | settings)
    if len({"id_column", "first_id", "order"} & set(options.given())) > 1:
        raise ValueError(f"{name or role}: id_column=, first_id= and order= exclude one another")
    options = replace(options, columns=None, ignore=None) if shares_table and role == "labels" else options
    return Path(os.path.expanduser(name)) if text else source, text, options


def _read(
    role: str, source: Any, text: str, options: NodeOptions, sides: list[Ids], labelled: NodeTable | None, split: Column
) -> NodeTable:
    if (stored := features.stored_names(options.feature_encoding if role == "features" else None, "nodes")) == []:
        raise ValueError(f"{text or role}: feature_encoding has no columns for nodes")
    options = replace(options, columns=stored, ignore=None) if stored else options
    cells = node_table.read(source, role, options, sides)
    if stored and cells.header:  # The columns of a stored encoding go by title, in any order, and so do the ids.
        if lacking := [repr(n) for n in stored if isinstance(n, str) and not titles.are_among([n], cells.header)]:
            problem = f"lacks the column{'s' * (len(lacking) > 1)} {titles.listing(lacking)} of the stored features"
            raise ValueError(f"{cells.path}: {problem}; it has {titles.listing(cells.header)}")
        key = (options.feature_encoding or {}).get("id_column")
        if titles.are_among([key], cells.header) and options.id_column is None and not options.is_by_row:
            options = replace(options, id_column=key)
    find = partial(titles.find, header=cells.header, width=len(cells.columns), where=cells.path)
    names = [titles.normal(title) for title in cells.header or [""] * len(cells.columns)]
    id_column = node_table.id_column(cells, options, sides)
    side_column = names.index("side") if len(sides) == 2 and "side" in names else None
    others = [i for i in cells.columns if i not in (id_column, side_column, cells.index) and names[i] != "ignore"]
    columns = sorted(set(others) & set(node_table.filled(cells))) or others
    if role == "labels" and options.label is not None:
        columns = find("label", [options.label])
    elif options.columns is not None:
        columns = find("feature_encoding" if stored else "columns", options.columns)
    taken = find("ignore", options.ignore or ())
    taken += find("split_column", [split]) if titles.are_among([split], cells.header or []) else []
    if labelled and (source is labelled.source or (text and labelled.text and source.samefile(labelled.source))):
        taken += [] if options.columns and labelled.options.label is None else labelled.columns
    if not (columns := [column for column in columns if column not in taken]):
        raise ValueError(f"{cells.path}: no column is left for the {role}; pass columns=")

    # Beside "x", "y" is a coordinate.
    titled = [i for i in columns if titles.LABEL_TITLE.fullmatch(names[i]) and (names[i] != "y" or "x" not in names)]
    is_guess = options.columns is options.label is None and not (labelled and labelled.options.label is not None)
    if is_guess and role == "labels" and titled and len(columns) > 1:
        if len(named := [i for i in titled if "label" in names[i]]) != 1:
            fix = "pass label= (in a command, --label-column), or for several labels columns="
            raise ValueError(
                f"{cells.path}: any of {titles.listing(map(cells.title, columns))} may be the label; {fix}"
            )
        columns = named
    elif is_guess and role == "features" and (titled := [i for i in titled if names[i] != "category"]):
        raise ValueError(
            f"{cells.path}: the column {excerpt(cells.title(titled[0]))} may hold the labels, which would give the "
            f"answers away; pass ignore={cells.title(titled[0])!r} or label=, or name all features in columns="
        )
    return NodeTable(source, text, options, cells, id_column, side_column, columns)


def _set_features(loaded: Loaded, table: NodeTable, nodes: np.ndarray) -> str:
    data, options, header = loaded.data, table.options, table.cells.header
    encoder = features.Encoder(table.cells, table.columns, options, "nodes")
    values = table.arrange(encoder.values, nodes, data.num_nodes)
    if (lacking := ~assembly.mask(nodes[nodes >= 0], data.num_nodes)).any() and options.missing is None:
        name = [name for side in loaded.sides for name in side.texts()][lacking.argmax()]
        raise ValueError(
            f"{table.cells.path}: has no row for the node {excerpt(name)} ({lacking.sum():,} of {len(values):,} nodes "
            "lack features); pass missing='zeros' or missing='mean'"
        )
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
    (column,) = titles.find("split_column", [name], cells.header, len(cells.columns), cells.path)
    for each in (each for each in tables if each.cells.path == cells.path):
        each.columns = [i for i in each.columns if i != column]
        if not each.columns:
            raise ValueError(f"{cells.path}: beside split_column=, no column is left to read")
    with showing_where_options_go(table.text):
        arrange = partial(table.arrange, nodes=table.nodes(loaded), count=data.num_nodes)
        if features.kind_of(cells, column, table.options.date_format) == "category":
            codes, texts = cells.distinct(column)
            for odd in (text for text in texts if text.lower() not in _PARTS and not numbers.looks_missing(text)):
                raise cells.error(odd, [column], f"{excerpt(odd)} is not train, valid or test, nor a date or a number")
            part = arrange(np.array([_PARTS.get(text.lower(), -1) for text in texts])[codes])
            data.train_mask, data.val_mask, data.test_mask = (assembly.tensor(part == i) for i in range(3))
        else:
            data.node_time = assembly.tensor(arrange(edges.read_times(cells, column, table.options)))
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
