"""Giving a graph the features and labels in a user's files, matched by node id."""

import os
import unicodedata
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from torch_geometric.data import Batch, Data

from fusedgnn.data import assembly, limits, node_table, node_values, spelling
from fusedgnn.data.files import excerpt
from fusedgnn.data.node_table import LABEL_TITLE, NodeTable
from fusedgnn.data.options import NodeOptions, parse, showing_where_options_go, split_path
from fusedgnn.data.rows import is_number, normal_title

_OTHERS_OPTIONS = {"features": ("kind", "unlabelled"), "labels": ("missing",)}
_BY_ROW = "pass first_id= with the first row's id, or order='ascending' for rows in the order of the ids"
_OTHER_IDS = f"if another column holds the ids, pass id_column=; if none does, {_BY_ROW}"


@dataclass(frozen=True)
class _Ids:
    """The graph's ids in the order of its nodes: int64, or names as objects."""

    values: np.ndarray

    @property
    def are_names(self) -> bool:
        return self.values.dtype == object

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(self.values, kind="stable")

    def nodes(self, ids: np.ndarray) -> np.ndarray:
        """The node that has each id, or -1."""
        if not len(self.values):
            return np.full(len(ids), -1)
        found = self._order[np.searchsorted(self.values, ids, sorter=self._order).clip(max=len(self.values) - 1)]
        return np.where(self.values[found] == ids, found, -1)

    def fits(self, text: str) -> bool:
        """Whether a row that starts with `text` is surely a node's."""
        if self.are_names:
            return bool(self.nodes(np.array([unicodedata.normalize("NFC", text)], object))[0] >= 0)
        return spelling.integer(text) is not None


@dataclass(frozen=True)
class _File:
    text: str
    options: NodeOptions
    table: NodeTable
    ids: np.ndarray  # Of each row.


def attach(data: Data, paths: dict[str, str], can_grow: bool) -> None:
    """`paths` has "features", "labels" or both. `can_grow` says that the graph's file does not list its nodes."""
    if isinstance(data, Batch):
        raise ValueError(f"{data.name}: {next(iter(paths))}= is for the nodes of one graph, and this is a collection")
    limits.check_memory(24 * data.num_nodes, data.name)
    own = data.get("node_id")
    own = np.arange(data.num_nodes) + data.get("first_id", 0) if own is None else own
    ids = _Ids(np.array(own, object) if isinstance(own, list) else np.asarray(own))

    files: dict[str, _File] = {}
    for role in sorted(paths, reverse=True):  # Labels first, since their columns must not become features.
        with showing_where_options_go(paths[role]):
            files[role] = _read(role, paths[role], ids, files.get("labels"))
    added = [file for file in files.values() if file.options.unknown == "add"]
    if added and not can_grow:
        raise ValueError(f"{added[0].text}: unknown='add' is for edge lists read without first_id= and num_nodes=")
    if added:
        ids = _grow(data, ids, np.concatenate([file.ids for file in added]))
    for role, file in files.items():
        with showing_where_options_go(file.text):
            (_set_features if role == "features" else _set_labels)(data, file, ids, _nodes_of(file, ids, can_grow))


def _read(role: str, text: str, ids: _Ids, labels: _File | None) -> _File:
    name, settings = split_path(text)
    path = Path(os.path.expanduser(name))
    if not os.path.isfile(path):
        raise ValueError(f"{path}: is not a file, so no {role} can be read from it")
    allowed = [option for option in vars(NodeOptions()) if option not in _OTHERS_OPTIONS[role]]
    options = NodeOptions(**parse(settings, allowed, path))
    if len({"id_column", "first_id", "order"} & set(options.given())) > 1:
        raise ValueError(f"{path}: id_column=, first_id= and order= exclude one another")
    taken = labels.table.columns if labels and path.samefile(labels.table.cells.path) else []
    choose = partial(_choose_columns, role, path, options, taken)
    table = node_table.read(path, options, ids.fits, choose, as_text=role == "labels")
    return _File(
        text, options, table, _ids_by_row(table, options, ids) if table.ids is None else _parse_ids(table, ids)
    )


def _choose_columns(
    role: str, path: Path, options: NodeOptions, taken: list[int], header: list[str] | None, columns: list[int]
) -> list[int]:
    if options.columns is not None:
        return columns
    columns = [column for column in columns if column not in taken]
    titled = [column for column in columns if header and LABEL_TITLE.fullmatch(normal_title(header[column]))]
    if header and "x" in map(normal_title, header):  # Then "y" is a coordinate.
        titled = [column for column in titled if normal_title(header[column]) != "y"]
    if role == "labels":
        return titled if len(titled) == 1 else columns
    if header and titled:
        raise ValueError(
            f"{path}: the column {excerpt(header[titled[0]])} may hold the labels, which would give the answers away; "
            f"pass ignore={header[titled[0]]!r}, or name all features in columns="
        )
    return columns


def _parse_ids(table: NodeTable, ids: _Ids) -> np.ndarray:
    texts = table.ids or []
    if ids.are_names:
        return np.array(spelling.parse_names(texts, lambda text: table.where(texts.index(text))), object)
    integers = [spelling.integer(text) for text in texts]
    for row, value in enumerate(integers):
        if value is None or abs(value) >= 2**63:
            raise ValueError(
                f"{table.where(row)}: {excerpt(texts[row])} is not a whole number like the graph's ids; "
                + (
                    _OTHER_IDS
                    if 2 * integers.count(None) >= len(texts) or is_number(texts[row])
                    else "correct or delete the line"
                )
            )
    return np.array(integers, np.int64)


def _ids_by_row(table: NodeTable, options: NodeOptions, ids: _Ids) -> np.ndarray:
    count, nodes, path = len(table.cells.rows), len(ids.values), table.cells.path
    if options.first_id is not None:
        if ids.are_names:
            raise ValueError(f"{path}: first_id= needs a graph with integer ids; pass order='ascending'")
        lines = table.cells.line_numbers
        if lines and count < nodes and lines[-1][-1] - lines[0][0] >= count:
            raise ValueError(
                f"{path}: has blank or comment lines between rows without ids; write NA for a missing value"
            )
        return np.arange(count) + options.first_id
    if nodes and not ids.are_names and options.order is None:
        low, high = int(ids.values[0]), int(ids.values[-1])
        if count == high - low + 1 == nodes or (low == 0 and count > high):
            return np.arange(count) + low
    if options.order is None or count != nodes:
        span = f", with ids from {ids.values[0]!s:.60} to {ids.values[-1]!s:.60}" if nodes else ""
        fix = "" if options.order else f"; if a column holds the ids, pass id_column=; if none does, {_BY_ROW}"
        raise ValueError(f"{path}: has {count:,} rows without ids, and the graph has {nodes:,} nodes{span}{fix}")
    return ids.values


def _grow(data: Data, ids: _Ids, listed: np.ndarray) -> _Ids:
    """Makes isolated nodes of the ids that no edge has. The nodes stay in ascending order."""
    grown = _Ids(assembly.distinct(np.concatenate([ids.values, listed])))
    data.edge_index = assembly.tensor(grown.nodes(ids.values))[data.edge_index]
    data.num_nodes = len(grown.values)
    if grown.are_names:
        data.node_id = grown.values.tolist()
    else:
        data.node_id = (
            None if np.array_equal(grown.values, np.arange(data.num_nodes)) else assembly.tensor(grown.values)
        )
    return grown


def _nodes_of(file: _File, ids: _Ids, can_grow: bool) -> np.ndarray:
    """The node of each row, or -1 for a row to drop."""
    nodes, table = ids.nodes(file.ids), file.table
    unknown = np.flatnonzero(nodes < 0)
    if len(unknown) and (file.options.unknown is None or len(unknown) == len(nodes)):
        problem = (
            f"the graph has no node {excerpt(str(file.ids[unknown[0]]))} ({len(unknown):,} of {len(nodes):,} rows)"
        )
        fix = "pass unknown='add' to keep such nodes as isolated ones, or " if can_grow else "pass "
        fix += "unknown='drop' to leave such rows out"
        if len(unknown) == len(nodes):
            fix = _OTHER_IDS
        elif table.ids is None and table.texts is not None and table.header is None:
            fix += ", or header=True if the first row holds titles"
        for step in () if ids.are_names else (1, -1):
            if np.array_equal(assembly.distinct(file.ids) + step, ids.values):
                problem += f": its ids count from {ids.values[0]} and this file's from {ids.values[0] - step}"
                fix = (
                    f"if the rows are in the order of the ids, pass order='ascending',ignore={table.id_column}"
                    if table.ids
                    else f"pass first_id={ids.values[0]}"
                )
        raise ValueError(f"{table.where(unknown[0])}: {problem}; {fix}")
    return nodes


def _arrange(file: _File, values: np.ndarray, nodes: np.ndarray, count: int, fix: str = "") -> np.ndarray:
    """The rows in the order of the nodes, with NaN or -1 for a node that has none."""
    if np.array_equal(nodes, np.arange(count)):
        return values
    rows = np.flatnonzero(nodes >= 0)[:: -1 if file.options.duplicates == "last" else 1]
    listed, first = np.unique(nodes[rows], return_index=True)
    limits.check_memory(count * values[0].nbytes, file.table.cells.path)
    arranged = np.full((count, *values.shape[1:]), np.nan if values.dtype.kind == "f" else -1, values.dtype)
    arranged[listed] = values[rows[first]]
    for row in np.delete(rows, first) if file.options.duplicates is None else ():
        if not np.array_equal(values[row], arranged[nodes[row]], equal_nan=True):
            earlier = file.table.where(int((nodes == nodes[row]).argmax())).rpartition(", ")[2]
            raise ValueError(
                f"{file.table.where(row)}: the node {excerpt(str(file.ids[row]))} has other values in {earlier}; "
                f"pass duplicates='first' or duplicates='last'{fix}; if the file has no ids, {_BY_ROW}"
            )
    return arranged


def _set_features(data: Data, file: _File, ids: _Ids, nodes: np.ndarray) -> None:
    x = _arrange(file, node_values.features(file.table, file.options), nodes, data.num_nodes)
    gaps = np.isnan(x)
    if gaps.any() and file.options.missing is None:
        node, column = np.unravel_index(gaps.argmax(), gaps.shape)
        rows, name = np.flatnonzero(nodes == node), excerpt(str(ids.values[node]))
        problem = f"{file.table.cells.path}: has no row for the node {name}"
        if len(rows):
            problem = f"{file.table.where(rows[0])}: the column {excerpt(file.table.title(int(column)))} has no value"
        raise ValueError(
            f"{problem} ({np.count_nonzero(gaps.any(axis=1)):,} of {len(x):,} nodes lack features); "
            + (
                "pass ignore= to leave it out"
                if len(rows) and gaps[:, column].all()
                else "pass missing='zeros' or missing='mean'"
            )
        )
    if gaps.any():
        x[gaps] = 0
        if file.options.missing == "mean":
            np.copyto(x, x.sum(axis=0, dtype=np.float64) / (~gaps).sum(axis=0).clip(min=1), where=gaps)
    data.x = assembly.tensor(x)


def _set_labels(data: Data, file: _File, ids: _Ids, nodes: np.ndarray) -> None:
    labels = node_values.labels(file.table, file.options)
    if labels.are_sets and file.options.duplicates is None:
        limits.check_memory(data.num_nodes * labels.values[0].nbytes, file.table.cells.path)
        y = np.full((data.num_nodes, labels.values.shape[1]), np.nan, np.float32)
        np.fmax.at(y, nodes[nodes >= 0], labels.values[nodes >= 0])
    else:
        y = _arrange(file, labels.values, nodes, data.num_nodes, ", or kind='multi-label' to give it both")
    data.y, data.label_names = assembly.tensor(y), labels.names
