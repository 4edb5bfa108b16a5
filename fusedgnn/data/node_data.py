"""Giving a graph the features and labels in a user's tables, matched by node id."""

import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch_geometric.data import Batch

from fusedgnn.data import assembly, edges, features, labels, limits, node_table, spelling
from fusedgnn.data.edges import Loaded
from fusedgnn.data.files import excerpt, warn
from fusedgnn.data.ids import SIDES, Ids, plain_integers, spellings_of
from fusedgnn.data.node_table import LABEL_TITLE
from fusedgnn.data.options import NodeOptions, parse, showing_where_options_go, split_path
from fusedgnn.data.spelling import find_columns, listing, normal_title
from fusedgnn.data.tables import Cells

_OTHERS_OPTIONS = {"features": ("kind", "unlabelled"), "labels": ("missing", "categories", "date_format")}
_PARTS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "dev": 1, "test": 2, "testing": 2}
_BY_ROW = "pass first_id= with the first row's id, or order='ascending' for rows in the order of the ids"
_OTHER_IDS = f"if another column holds the ids, pass id_column=; if none does, {_BY_ROW}"


@dataclass(frozen=True)
class _Table:
    source: Any
    text: str  # The path with its options; empty for an object.
    options: NodeOptions
    cells: Cells
    id_column: int | None
    side_column: int | None
    columns: list[int]

    def key(self, row: int | np.integer) -> str:
        return f"of row {row}" if self.id_column is None else excerpt(self.cells.text(self.id_column)[row].as_py())


def attach(
    loaded: Loaded,
    sources: dict[str, Any],
    label: int | str | None,
    encoding: dict[str, Any] | None,
    split_column: int | str | None,
) -> None:
    """`sources` has "features", "labels", both or, with a `label`, neither."""
    data, shares_table = loaded.data, label is not None and "labels" not in sources
    if shares_table:
        sources = sources | {"labels": sources.get("features", loaded.node_table)}
        if sources["labels"] is None:
            raise ValueError(
                f"{data.name}: label= names a column of a table of nodes; pass one in features= or labels="
            )
    if not sources:
        raise ValueError(f"{data.name}: split_column= names a column of a table of nodes; pass one in features=")
    if isinstance(data, Batch):
        raise ValueError(f"{data.name}: {next(iter(sources))}= is for the nodes of one graph, and this is a collection")
    limits.check_memory(24 * data.num_nodes, data.name)
    loaded.sides = loaded.sides or [Ids.of(data)]
    tables: dict[str, _Table] = {}
    for role in sorted(sources, reverse=True):  # Labels first, since their columns must not become features.
        source, text, options = _parse_source(role, sources[role], shares_table)
        options = replace(options, label=label if role == "labels" or shares_table else None, feature_encoding=encoding)
        with showing_where_options_go(text):
            tables[role] = _read(role, source, text, options, loaded.sides, tables.get("labels"))
    for table in tables.values():
        if table.options.unknown == "add":
            _grow(loaded, table)
    if split_column is not None:
        tables = _set_split(loaded, tables, split_column)
    if label is not None:
        data.label_column = tables["labels"].cells.title(tables["labels"].columns[0])
    for role, table in tables.items():
        with showing_where_options_go(table.text):
            nodes = _nodes_of(table, loaded)
            note = (_set_features if role == "features" else _set_labels)(loaded, table, nodes)
        key = "row" if table.id_column is None else table.cells.title(table.id_column)
        dropped = f", {np.count_nonzero(nodes < 0):,} rows dropped" * bool((nodes < 0).any())
        loaded.notes.append(
            f"{role} from {listing(map(table.cells.title, table.columns))}, matched on {key}{note}{dropped}"
        )


def _parse_source(role: str, source: Any, shares_table: bool) -> tuple[Any, str, NodeOptions]:
    source, settings = source if isinstance(source, tuple) and len(source) == 2 else (source, {})
    if not isinstance(settings, dict):
        raise ValueError(f"{role} must be a table, or a table and a dict of its options")
    text = os.fsdecode(source) if isinstance(source, str | os.PathLike) else ""
    name, typed = split_path(text)
    allowed = [option for option in vars(NodeOptions()) if option not in ("label", "feature_encoding")]
    allowed = [option for option in allowed if shares_table or option not in _OTHERS_OPTIONS[role]]
    for option in settings.keys() - allowed:
        raise ValueError(f"{role}: has no option {option}=; its options are {', '.join(allowed)}")
    options = NodeOptions(**parse(typed, allowed, name) | settings)
    if len({"id_column", "first_id", "order"} & set(options.given())) > 1:
        raise ValueError(f"{name or role}: id_column=, first_id= and order= exclude one another")
    if shares_table and role == "labels":
        options = replace(options, columns=None, ignore=None)
    return Path(os.path.expanduser(name)) if text else source, text, options


def _read(role: str, source: Any, text: str, options: NodeOptions, sides: list[Ids], labelled: _Table | None) -> _Table:
    stored = features.stored_names(options.feature_encoding if role == "features" else None, "nodes")
    options = options if stored is None else replace(options, columns=stored or None, ignore=None)
    cells = node_table.read(source, role, options, lambda text: any(side.fits(text) for side in sides))
    if stored and cells.header:
        options = _as_encoded(cells, options, stored)
    find = partial(find_columns, header=cells.header, width=len(cells.columns), where=cells.path)
    titles = [normal_title(title) for title in cells.header or [""] * len(cells.columns)]
    id_column = node_table.id_column(cells, options, sides)
    side_column = titles.index("side") if len(sides) == 2 and "side" in titles else None
    others = [i for i in cells.columns if i not in (id_column, side_column, cells.index) and titles[i] != "ignore"]
    columns = sorted(set(others) & set(node_table.filled(cells))) or others
    if role == "labels" and options.label is not None:
        columns = find("label", [options.label])
    elif options.columns is not None:
        columns = find("feature_encoding" if stored else "columns", options.columns)
    ignored = find("ignore", options.ignore or ())
    columns = [column for column in columns if column not in ignored]
    if labelled and (source is labelled.source or (text and labelled.text and source.samefile(labelled.source))):
        columns = [
            i for i in columns if i not in labelled.columns or (options.columns and labelled.options.label is None)
        ]

    # Beside "x", "y" is a coordinate.
    titled = [i for i in columns if LABEL_TITLE.fullmatch(titles[i]) and (titles[i] != "y" or "x" not in titles)]
    is_guess = (
        options.columns is None and options.label is None and not (labelled and labelled.options.label is not None)
    )
    if is_guess and role == "labels" and len(titled) == 1:
        if len(columns) > 1 and "label" not in titles[titled[0]]:
            warn(
                f"{cells.path}: the column {cells.title(titled[0])!r} was taken for the labels; "
                "to name their column, pass label= (in a command, --label-column)"
            )
        columns = titled
    elif is_guess and role == "features" and (titled := [i for i in titled if titles[i] != "category"]):
        raise ValueError(
            f"{cells.path}: the column {excerpt(cells.title(titled[0]))} may hold the labels, which would give the "
            f"answers away; pass ignore={cells.title(titled[0])!r} or label=, or name all features in columns="
        )
    if not columns or stored == []:
        problem = (
            "feature_encoding has no columns for nodes" if stored == [] else "no column is left to read beside the ids"
        )
        raise ValueError(f"{cells.path}: {problem}; pass columns=")
    return _Table(source, text, options, cells, id_column, side_column, columns)


def _as_encoded(cells: Cells, options: NodeOptions, stored: list[int | str]) -> NodeOptions:
    """The columns of a stored encoding go by title, in any order, and so do the ids."""

    def has(name: object) -> bool:
        return isinstance(name, str) and any(spelling.is_titled(title, name) for title in cells.header or ())

    if lacking := [repr(name) for name in stored if isinstance(name, str) and not has(name)]:
        raise ValueError(
            f"{cells.path}: lacks the column{'s' * (len(lacking) > 1)} {listing(lacking)} of the stored features; "
            f"it has {listing(cells.header or ())}"
        )
    key = (options.feature_encoding or {}).get("id_column")
    return (
        replace(options, id_column=key) if has(key) and options.id_column is None and not options.is_by_row else options
    )


def _keys(table: _Table, ids: Ids, is_strict: bool = True) -> pa.Array:
    """Each row's id, of the same type as `ids`. Unless `is_strict`, it is null where it cannot be."""
    cells, column = table.cells, table.id_column
    if column is None:
        return _keys_by_row(cells, table.options, ids)
    if not ids.are_names and (whole := plain_integers([cells.columns[column]])) is not None:
        return pa.array(whole)
    texts = cells.text(column).combine_chunks()
    cells.refuse(pc.binary_length(texts).to_numpy() == 0, "the id is missing")
    if ids.are_names:
        return (
            spelling.parse_names(texts, partial(cells.locate, columns=[column], titled=False))
            if cells.delimiter
            else texts
        )
    integers = [
        None if value is None or abs(value) >= 2**63 else value for value in map(spelling.integer, texts.to_pylist())
    ]
    if is_strict and None in integers:
        odd = texts[row := integers.index(None)].as_py()
        fix = (
            _OTHER_IDS
            if 2 * integers.count(None) >= len(texts) or spelling.is_number(odd)
            else "correct or delete the line"
        )
        raise ValueError(f"{cells.where(row)}: {excerpt(odd)} is not a whole number like the graph's ids; {fix}")
    return pa.array(integers, pa.int64())


def _keys_by_row(cells: Cells, options: NodeOptions, ids: Ids) -> pa.Array:
    count, nodes = len(cells), len(ids.values)
    if options.first_id is not None:
        if ids.are_names:
            raise ValueError(f"{cells.path}: first_id= needs a graph with integer ids; pass order='ascending'")
        lines = [numbers for numbers in cells.line_numbers if len(numbers)]
        if lines and count < nodes and lines[-1][-1] - lines[0][0] >= count:
            raise ValueError(
                f"{cells.path}: has blank or comment lines between rows without ids; write NA for a missing value"
            )
        return pa.array(np.arange(count) + options.first_id)
    low, high = (ids.values[0].as_py(), ids.values[-1].as_py()) if nodes else (0, -2)
    if (
        not ids.are_names
        and options.order is None
        and (count == high - low + 1 == nodes or (low == 0 and count > high >= 0))
    ):
        return pa.array(np.arange(count) + low)
    if options.order is None or count != nodes:
        span = f", with ids from {low!s:.60} to {high!s:.60}" * bool(nodes)
        fix = "" if options.order else f"; if a column holds the ids, pass id_column=; if none does, {_BY_ROW}"
        raise ValueError(f"{cells.path}: has {count:,} rows without ids, and the graph has {nodes:,} nodes{span}{fix}")
    return ids.values


def _grow(loaded: Loaded, table: _Table) -> None:
    """Makes isolated nodes of the ids that no edge has. The nodes stay in ascending order."""
    if not loaded.can_grow:
        raise ValueError(
            f"{table.cells.path}: unknown='add' is for edge lists read without first_id=, num_nodes= and bipartite="
        )
    (ids,), data = loaded.sides, loaded.data
    keys = _keys(table, ids)
    new = (
        []
        if table.id_column is None or ids.are_names
        else table.cells.text(table.id_column).filter(ids.nodes(keys) < 0).to_pylist()
    )
    grown = Ids(pa.concat_arrays([ids.values, keys]).unique().sort(), ids.spellings | spellings_of(new))
    data.edge_index = assembly.tensor(grown.nodes(ids.values))[data.edge_index]
    data.num_nodes, loaded.sides = len(grown.values), [grown]
    edges.set_ids(data, loaded.sides)


def _bipartite_nodes(table: _Table, sides: list[Ids]) -> np.ndarray:
    cells, found = table.cells, np.full((2, len(table.cells)), -1)
    named = (
        np.full(len(cells), table.options.side or "")
        if table.side_column is None
        else cells.text(table.side_column).to_numpy()
    )
    for i, (name, ids) in enumerate(zip(SIDES, sides, strict=True)):
        if (wanted := (named == name) | (named == "")).any():
            nodes = ids.nodes(_keys(table, ids, is_strict=False))
            found[i] = np.where(wanted & (nodes >= 0), nodes + i * len(sides[0].values), -1)
    fix = "pass side='source' or side='target', or give the table a column 'side' with these words"
    cells.refuse(found.min(axis=0) >= 0, f"both sides of the graph have this id; {fix}")
    return found.max(axis=0)


def _nodes_of(table: _Table, loaded: Loaded) -> np.ndarray:
    """The node of each row, or -1 for a row to drop."""
    ids, cells, keys = loaded.sides[0], table.cells, None
    if len(loaded.sides) == 2:
        nodes = _bipartite_nodes(table, loaded.sides)
    else:
        table.options.refuse(cells.path, "a graph that is not bipartite", "side")
        nodes = ids.nodes(keys := _keys(table, ids))
    unknown = np.flatnonzero(nodes < 0)
    if len(unknown) and (table.options.unknown is None or len(unknown) == len(nodes)):
        key = table.key(unknown[0]) if keys is None or table.id_column is not None else repr(str(keys[unknown[0]]))
        problem = f"the graph has no node {key} ({len(unknown):,} of {len(nodes):,} rows)"
        fix = "pass " + "unknown='add' to keep such nodes as isolated ones, or " * loaded.can_grow
        fix = _OTHER_IDS if len(unknown) == len(nodes) else fix + "unknown='drop' to leave such rows out"
        if table.id_column is None and cells.delimiter and not cells.header:
            fix += ", or header=True if the first row holds titles"
        for step in () if keys is None or ids.are_names else (1, -1):
            if np.array_equal(assembly.distinct(np.asarray(keys)) + step, ids.values):
                problem += f": its ids count from {ids.values[0]} and this file's from {ids.values[0].as_py() - step}"
                fix = f"if the rows are in the order of the ids, pass order='ascending',ignore={table.id_column}"
                fix = f"pass first_id={ids.values[0]}" if table.id_column is None else fix
        raise ValueError(f"{cells.where(unknown[0])}: {problem}; {fix}")
    return nodes


def _arrange(table: _Table, values: np.ndarray, nodes: np.ndarray, count: int, fix: str = "") -> np.ndarray:
    """The rows in the order of the nodes, with NaN or -1 for a node that has none."""
    if np.array_equal(nodes, np.arange(count)):
        return values
    rows = np.flatnonzero(nodes >= 0)[:: -1 if table.options.duplicates == "last" else 1]
    listed, first = np.unique(nodes[rows], return_index=True)
    limits.check_memory(count * values[0].nbytes, table.cells.path)
    arranged = np.full((count, *values.shape[1:]), np.nan if values.dtype.kind == "f" else -1, values.dtype)
    arranged[listed] = values[rows[first]]
    for row in np.delete(rows, first) if table.options.duplicates is None else ():
        if not np.array_equal(values[row], arranged[nodes[row]], equal_nan=True):
            earlier = table.cells.where((nodes == nodes[row]).argmax()).rpartition(", ")[2]
            raise ValueError(
                f"{table.cells.where(row)}: the node {table.key(row)} has other values in {earlier}; "
                f"pass duplicates='first' or duplicates='last'{fix}; if the file has no ids, {_BY_ROW}"
            )
    return arranged


def _set_features(loaded: Loaded, table: _Table, nodes: np.ndarray) -> str:
    data, options = loaded.data, table.options
    encoder = features.Encoder(table.cells, table.columns, options, "nodes")
    values = _arrange(table, encoder.values, nodes, data.num_nodes)
    lacking = ~assembly.mask(nodes[nodes >= 0], data.num_nodes)
    if lacking.any() and options.missing is None:
        name = [name for side in loaded.sides for name in side.texts()][lacking.argmax()]
        raise ValueError(
            f"{table.cells.path}: has no row for the node {excerpt(name)} ({lacking.sum():,} of {len(values):,} nodes "
            "lack features); pass missing='zeros' or missing='mean'"
        )
    if options.columns is None and data.y is not None and data.y.shape[:1] == values.shape[:1]:
        encoder.warn_of_leaks(values, data.y.detach().cpu().numpy())
    gaps = np.count_nonzero(np.isnan(values))
    data.x = assembly.tensor(encoder.finish(values, data, options.missing))
    if options.feature_encoding:
        data.feature_encoding = options.feature_encoding | data.feature_encoding
    elif table.cells.header and table.id_column is not None and table.cells.header[table.id_column]:
        data.feature_encoding["id_column"] = table.cells.header[table.id_column]
    return f", {data.x.shape[1]:,} wide" + f", missing values filled: {gaps:,}" * bool(gaps)


def _set_split(loaded: Loaded, tables: dict[str, _Table], name: int | str) -> dict[str, _Table]:
    """Gives the tables back without that column."""
    data = loaded.data

    def find(table: _Table) -> int:
        return find_columns("split_column", [name], table.cells.header, len(table.cells.columns), table.cells.path)[0]

    ordered = [tables[role] for role in sorted(tables)]
    holders = [table for table in ordered if spelling.has_titles(table.cells.header or [], [name])] or ordered[:1]
    table, column = holders[0], find(holders[0])
    with showing_where_options_go(table.text):
        nodes, (codes, texts) = _nodes_of(table, loaded), spelling.texts_of(table.cells, column)
        if features.kind_of(table.cells, column, table.options.date_format) == "category":
            parts = [-1 if spelling.looks_missing(text) else _PARTS.get(text.lower(), -2) for text in texts]
            if -2 in parts:
                odd = texts[parts.index(-2)]
                where = table.cells.locate(odd, [column])
                raise ValueError(f"{where}: {excerpt(odd)} is not train, valid or test, nor a date or a number")
            part = _arrange(table, np.array(parts)[codes], nodes, data.num_nodes)
            data.train_mask, data.val_mask, data.test_mask = (assembly.tensor(part == i) for i in range(3))
        else:
            times = edges.read_times(table.cells, column, table.options)
            data.node_time = assembly.tensor(_arrange(table, times, nodes, data.num_nodes))
    loaded.notes.append(f"split from {table.cells.title(column)}")
    for role, each in tables.items():
        if any(each is holder for holder in holders) or (each.text and each.source == table.source):
            tables = tables | {role: replace(each, columns=[i for i in each.columns if i != find(each)])}
            if not tables[role].columns:
                raise ValueError(f"{each.cells.path}: beside split_column=, no column is left for the {role}")
    return tables


def _set_labels(loaded: Loaded, table: _Table, nodes: np.ndarray) -> str:
    data, found = loaded.data, labels.read(table.cells, table.columns, table.options)
    if found.are_sets and table.options.duplicates is None:
        limits.check_memory(data.num_nodes * found.values[0].nbytes, table.cells.path)
        y = np.full((data.num_nodes, found.values.shape[1]), np.nan, np.float32)
        np.fmax.at(y, nodes[nodes >= 0], found.values[nodes >= 0])
    else:
        y = _arrange(table, found.values, nodes, data.num_nodes, ", or kind='multi-label' to give it both")
    data.y, data.label_names = assembly.tensor(y), found.names
    return ", as classes" if y.dtype.kind == "i" else ", as values"
