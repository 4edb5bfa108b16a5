"""Matching the rows of a table to the nodes of a graph."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusedgnn.data import assembly, limits
from fusedgnn.data.files import excerpt
from fusedgnn.data.options import NodeOptions
from fusedgnn.data.tables import edges, ids, numbers
from fusedgnn.data.tables.cells import Cells
from fusedgnn.data.tables.edges import Loaded
from fusedgnn.data.tables.ids import SIDES, Ids

_BY_ROW = "pass first_id= with the first row's id, or order='ascending' for rows in the order of the ids"
_OTHER_IDS = f"if another column holds the ids, pass id_column=; if none does, {_BY_ROW}"
_NO_NODE = re.compile(rf"{numbers.MISSING.pattern}|[\W_]+|(?:grand |sub)?total\b.*|sum|summe|gesamt|average|mean")


@dataclass
class NodeTable:
    source: Any
    options: NodeOptions
    cells: Cells
    id_column: int | None
    side_column: int | None
    columns: list[int]

    def key(self, row: int | np.integer) -> str:
        return f"of row {row}" if self.id_column is None else excerpt(self.cells.text(self.id_column)[row].as_py())

    def _keys(self, side: Ids, is_strict: bool = True) -> pa.Array:
        """Each row's id, of the same type as the side's. Unless `is_strict`, it is null where it cannot be."""
        cells, column = self.cells, self.id_column
        if column is None:
            return self._keys_by_row(side)
        if not side.are_names and (whole := ids.plain_integers([cells.columns[column]])) is not None:
            return pa.array(whole)
        texts = ids.as_text(cells, column).combine_chunks()
        cells.refuse(pc.binary_length(texts).to_numpy() == 0, "the id is missing")
        if side.are_names:
            return _as_written(ids.names(cells, [column], texts), side) if cells.delimiter else texts
        parsed = [None if value is None or abs(value) >= 2**63 else value for value in map(ids.integer, texts.tolist())]
        if is_strict and None in parsed:
            odd = texts[row := parsed.index(None)].as_py()
            fix = _OTHER_IDS if 2 * parsed.count(None) >= len(texts) or numbers.is_number(odd) else "delete the line"
            raise ValueError(f"{cells.where(row)}: {excerpt(odd)} is not a whole number like the graph's ids; {fix}")
        return pa.array(parsed, pa.int64())

    def _keys_by_row(self, side: Ids) -> pa.Array:
        path, options, count, nodes = self.cells.path, self.options, len(self.cells), len(side.values)
        if options.first_id is not None:
            if side.are_names:
                raise ValueError(f"{path}: first_id= needs a graph with integer ids; pass order='ascending'")
            lines = [block for block in self.cells.line_numbers if len(block)]
            if lines and count < nodes and lines[-1][-1] - lines[0][0] >= count:
                raise ValueError(f"{path}: has blank or comment lines between rows without ids; write NA for a gap")
            return pa.array(np.arange(count) + options.first_id)
        low, high = (side.values[0].as_py(), side.values[-1].as_py()) if nodes else (0, -2)
        if not (side.are_names or options.order) and (count == high - low + 1 == nodes or 0 == low <= high < count):
            return pa.array(np.arange(count) + low)
        if options.order is None or count != nodes:
            span = f"{nodes:,} nodes" + (f", with ids from {low!s:.60} to {high!s:.60}" if nodes else "")
            raise ValueError(f"{path}: has {count:,} rows without ids, and the graph has {span}; {_OTHER_IDS}")
        return side.values

    def _sides(self, loaded: Loaded) -> np.ndarray:
        """For each row, the position of its side, or -1."""
        cells, options = self.cells, self.options
        if len(loaded.sides) == 1:
            options.refuse(cells.path, "a graph that is not bipartite", "side")
            return np.zeros(len(cells), int)
        if self.side_column is not None:
            return pc.index_in(cells.text(self.side_column), pa.array(SIDES)).fill_null(-1).to_numpy()
        titled = [self.id_column is not None and title == cells.title(self.id_column) for title in loaded.titles]
        if options.side or sum(titled) == 1:
            return np.full(len(cells), SIDES.index(options.side) if options.side else titled.index(True))
        found = np.array([side.nodes(self._keys(side, is_strict=False)) >= 0 for side in loaded.sides])
        fix = "pass side='source' or side='target', or give the table a column 'side' with these words"
        cells.refuse(found[0] & found[1], f"both sides of the graph have this id; {fix}")
        return np.where(found.any(axis=0), found.argmax(axis=0), -1 if found.any(axis=1).all() else found[1].any())

    def _are_isolated(self, side: Ids, keys: pa.Array, is_new: np.ndarray) -> bool:
        """Whether the ids that the graph lacks are nodes without edges, rather than slips or the wrong ids."""
        covers_all = len(keys.filter(~is_new).unique()) == len(side.values)
        if self.id_column is None or is_new.mean() > (0.5 if covers_all else 0.1):
            return False
        if not side.are_names:  # One table may count from 0 and the other from 1.
            return covers_all or not any((side.nodes(pc.add(keys, step)) >= 0).all() for step in (1, -1))
        taken = set(map(ids.folded, [*side.texts(), self.cells.title(self.id_column)]))
        may_be_titles = is_new[0] and not self.cells.header
        new = map(ids.folded, keys.filter(is_new).to_pylist())
        return not may_be_titles and not any(
            name.lstrip("#%").rstrip(".") in taken or _NO_NODE.fullmatch(name) for name in new
        )

    def add_isolated_nodes(self, loaded: Loaded) -> None:
        """The nodes stay in ascending order."""
        data, wish = loaded.data, self.options.unknown
        if wish == "add" and not loaded.can_grow:
            raise ValueError(f"{self.cells.path}: unknown='add' is for edge lists without first_id= and num_nodes=")
        for i, side in enumerate(loaded.sides) if loaded.can_grow and wish != "drop" else ():
            keys = self._keys(side, is_strict=len(loaded.sides) == 1)
            keys = keys.filter(rows := (self._sides(loaded) == i) & np.asarray(keys.is_valid()))
            if (is_new := side.nodes(keys) < 0).any() and (wish or self._are_isolated(side, keys, is_new)):
                typed = [] if self.id_column is None or side.are_names else self.cells.text(self.id_column).filter(rows)
                spellings = ids.spellings_of([str(typed[row]) for row in np.flatnonzero(is_new) if len(typed)])
                grown = Ids(pa.concat_arrays([side.values, keys]).unique().sort(), side.spellings | spellings)
                start, added = i * len(loaded.sides[0].values), len(grown.values) - len(side.values)
                later = np.arange(start + len(side.values), data.num_nodes) + added
                moved = np.concatenate([np.arange(start), start + grown.nodes(side.values), later])
                data.edge_index, data.num_nodes = assembly.tensor(moved)[data.edge_index], data.num_nodes + added
                loaded.sides[i] = grown
                edges.set_ids(data, loaded.sides)
                loaded.notes.append(f"{added:,} nodes of {self.cells.path} have no edge")

    def nodes(self, loaded: Loaded) -> np.ndarray:
        """The node of each row, or -1 for a row to drop."""
        cells, sides, nodes = self.cells, self._sides(loaded), np.full(len(self.cells), -1)
        for i, side in enumerate(loaded.sides):
            found = side.nodes(keys := self._keys(side, is_strict=len(loaded.sides) == 1))
            nodes = np.where((sides == i) & (found >= 0), found + i * len(loaded.sides[0].values), nodes)
        if len(unknown := np.flatnonzero(nodes < 0)) and (self.options.unknown != "drop" or len(unknown) == len(nodes)):
            key = repr(str(keys[unknown[0]])) if self.id_column is None else self.key(unknown[0])
            problem = f"the graph has no node {key} ({len(unknown):,} of {len(nodes):,} rows)"
            fix = "pass unknown='add' to keep such nodes as isolated ones, or " if loaded.can_grow else "pass "
            fix = _OTHER_IDS if len(unknown) == len(nodes) else fix + "unknown='drop' to leave such rows out"
            fix += ", or header=True if the first row holds titles" if cells.delimiter and not cells.header else ""
            for step in () if len(loaded.sides) == 2 or side.are_names else (1, -1):
                if np.array_equal(assembly.distinct(np.asarray(keys)) + step, side.values):
                    low = side.values[0].as_py()
                    problem += f": its ids count from {low} and this file's from {low - step}"
                    fix = f"if the rows are in the order of the ids, pass order='ascending',ignore={self.id_column}"
                    fix = f"pass first_id={low}" if self.id_column is None else fix
            raise ValueError(f"{cells.where(unknown[0])}: {problem}; {fix}")
        return nodes

    def arrange(self, values: np.ndarray, nodes: np.ndarray, count: int, fix: str = "") -> np.ndarray:
        """The rows in the order of the nodes, with NaN or -1 for a node that has none."""
        if np.array_equal(nodes, np.arange(count)):
            return values
        rows = np.flatnonzero(nodes >= 0)[:: -1 if self.options.duplicates == "last" else 1]
        listed, first = np.unique(nodes[rows], return_index=True)
        limits.check_memory(count * values[0].nbytes, self.cells.path)
        arranged = np.full((count, *values.shape[1:]), np.nan if values.dtype.kind == "f" else -1, values.dtype)
        arranged[listed] = values[rows[first]]
        for row in np.delete(rows, first) if self.options.duplicates is None else ():
            if not np.array_equal(values[row], arranged[nodes[row]], equal_nan=True):
                earlier = self.cells.where((nodes == nodes[row]).argmax()).rpartition(", ")[2]
                raise ValueError(
                    f"{self.cells.where(row)}: the node {self.key(row)} has other values in {earlier}; "
                    f"pass duplicates='first' or duplicates='last'{fix}; if the file has no ids, {_BY_ROW}"
                )
        return arranged


def _as_written(keys: pa.Array, side: Ids) -> pa.Array:
    """Where the keys match better as we write ids to a text file and read them back, the ids that they stand for."""
    if (plain := side.nodes(keys) >= 0).all():
        return keys
    written = Ids(pa.array([re.sub("\r\n?", "\n", ids.guarded(name)).strip() for name in side.texts()], pa.string()))
    if ((found := written.nodes(keys)) >= 0).sum() <= plain.sum() or len(written.values.unique()) < len(side.values):
        return keys
    return pc.coalesce(side.values.take(pa.array(found, mask=found < 0)), keys)
