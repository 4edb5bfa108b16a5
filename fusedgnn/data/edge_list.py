"""Edge lists: one edge per line, as SNAP, spreadsheets and data frames save them.

Plain numbers go through NumPy's parser. Anything else, and every error, is left to a reader that works line by line.
"""

import re
from array import array
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch_geometric.data import Data

from fusedgnn.data import assembly, limits, spelling
from fusedgnn.data.edge_layout import Layout, detect
from fusedgnn.data.files import at, excerpt, is_comment, numbered_lines
from fusedgnn.data.options import Options
from fusedgnn.data.rows import WHITESPACE, check_quotes, content_lines, split
from fusedgnn.data.tables import Table, UnreadableRowError, read_table

_SNAP_COUNTS = re.compile(r"#\s*Nodes:\s*[0-9]+\s+Edges:\s*([0-9]{1,30})")


class _Edges(NamedTuple):
    table: Table  # Its rows are [count, 2]: the ids themselves, or positions in `names`.
    names: list[Any] | None  # Sorted; text, or integers beyond 64 bits.
    weight: np.ndarray | None


def read(path: Path, options: Options) -> Data:
    layout = detect(path, options)
    if layout is None:
        edges = _Edges(Table(path, np.empty((0, 2), np.int64), []), None, None)
    else:
        edges = _read_plain_numbers(path, layout, options) or _read_any_text(path, layout, options)
        if options.header is None and not layout.has_header and not options.skip_rows:
            _check_first_row_is_an_edge(edges, layout)
    _check_announced_count(path, options, len(edges.table.rows), layout.skip if layout else 100)
    if not len(edges.table.rows) and options.num_nodes is None:
        raise ValueError(f"{path}: holds no edges; for a graph without any, pass num_nodes=")

    ends, nodes, node_id = _number_nodes(edges, options)
    source, target, weight = ends[:, 0], ends[:, 1], edges.weight
    if options.undirected:
        lacking = ~assembly.contains(np.sort(source * nodes + target), target * nodes + source)
        source, target = np.concatenate([source, target[lacking]]), np.concatenate([target, source[lacking]])
        weight = None if weight is None else np.concatenate([weight, weight[lacking]])
    return assembly.graph(source, target, nodes, edge_weight=weight, node_id=node_id)


def _read_plain_numbers(path: Path, layout: Layout, options: Options) -> _Edges | None:
    if options.ids == "names" or layout.first_row_in_doubt:
        return None
    weighted = len(layout.columns) == 3
    weights = (row[column] for row in layout.sample if len(row) == layout.width for column in layout.columns[2:])
    if weighted and not spelling.has_decimal_point(weights, options.decimal, layout.delimiter):
        return None
    kinds = dict(zip(layout.columns, ("i8", "i8", "f8"), strict=False))
    try:
        table = read_table(
            path,
            [(str(column), kinds.get(column, "U1")) for column in range(layout.width)],
            "an edge",
            delimiter=None if layout.delimiter == WHITESPACE else layout.delimiter,
            skip=layout.skip,
            encoding=options.encoding,
            comments=options.comment_marks,
        )
    except UnreadableRowError:
        return None
    # An unused first column takes any text, so a row that was commented out parses too.
    if 0 not in kinds and np.isin(table.rows["0"], options.comment_marks).any():
        return None
    source, target, *weight = (table.rows[str(column)] for column in layout.columns)
    if weighted and not np.isfinite(weight[0]).all():
        return None
    table = Table(path, np.stack([source, target]).T, table.line_numbers)
    return _Edges(table, None, table.float32(weight[0]) if weighted else None)


def _read_any_text(path: Path, layout: Layout, options: Options) -> _Edges:
    # Each distinct text is interpreted once, so rows only hold its position in these dicts.
    id_codes: dict[str, int] = {}
    weight_codes: dict[str, int] = {}
    ends, weights, numbers = array("q"), array("q"), array("q")
    source, target, *weight = layout.columns
    for number, line in content_lines(path, options, layout.skip):
        fields = split(line, layout.delimiter)
        if len(fields) != layout.width or not (fields[source] and fields[target]) or '"' in line:
            _check_row(line, fields, layout, options, path, number, is_first=not numbers)
        ends.append(id_codes.setdefault(fields[source], len(id_codes)))
        ends.append(id_codes.setdefault(fields[target], len(id_codes)))
        if weight:
            weights.append(weight_codes.setdefault(fields[weight[0]], len(weight_codes)))
        numbers.append(number)
    table = Table(path, np.array(ends).reshape(-1, 2), [numbers])

    def locator(codes: dict[str, int], column: np.ndarray) -> spelling.Locate:
        return lambda text: table.where(int(np.nonzero(column == codes[text])[0][0]))

    ids: list[Any] = spelling.parse_ids(list(id_codes), options.ids, locator(id_codes, table.rows))
    if ids and isinstance(ids[0], str):
        _check_names_are_clear(table, id_codes, layout, options)
    values = None
    if weight:
        column = np.array(weights)
        locate, fix = locator(weight_codes, column), "to leave the column out, pass columns=(source, target)"
        values = spelling.parse_numbers(list(weight_codes), options.decimal, layout.delimiter, locate, "weight", fix)
        values = values[column]
        table.refuse(np.isinf(values), "the weight is too large")
        values = table.float32(values)

    if all(isinstance(value, int) and abs(value) < 2**63 for value in ids):
        names, rows = None, np.array(ids, np.int64)[table.rows]
    else:
        names = sorted(set(ids))
        position = {name: i for i, name in enumerate(names)}
        rows = np.array([position[value] for value in ids])[table.rows]
    return _Edges(Table(path, rows, [numbers]), names, values)


def _check_row(
    line: str, fields: list[str], layout: Layout, options: Options, path: Path, number: int, is_first: bool
) -> None:
    where = at(path, number)
    check_quotes(line, layout.delimiter, where)
    # Between spaces a missing field shifts the others; between other delimiters an unused one may be empty.
    least = layout.width if layout.delimiter == WHITESPACE else max(layout.columns) + 1
    if least <= len(fields) <= layout.width and all(fields[column] for column in layout.columns):
        return
    roles = "a source, a target and a weight" if len(layout.columns) == 3 else "a source and a target"
    fix = f"; if this line is not an edge, pass skip_rows={number}" if is_first and not layout.has_header else ""
    if not fix and len(fields) <= layout.width and all(any(fields[end : end + 1]) for end in layout.columns[:2]):
        fix = "; to leave the weights out, pass columns=(source, target)" * (len(layout.columns) == 3)
    raise ValueError(f"{where}: expected {layout.width} fields with {roles}, found {excerpt(line)}{fix}")


def _check_names_are_clear(table: Table, codes: dict[str, int], layout: Layout, options: Options) -> None:
    """With names for ids, a header looks like an edge, and an edge can look like a comment."""
    if layout.first_row_in_doubt and not np.isin(table.rows[0], table.rows[1:]).any():
        raise ValueError(
            f"{table.where(0)}: {excerpt(' '.join(layout.sample[0]))} may be an edge or the columns' titles; "
            "pass header=False or header=True"
        )
    if options.comments is not None:
        return
    marked_names = any(name.startswith(options.comment_marks) for name in codes)
    for number, line in numbered_lines(table.path, options.skip_rows, options.encoding):
        if ("#" in line or "%" in line) and is_comment(line):
            fields = split(line, layout.delimiter)
            fits = len(fields) == layout.width and fields[0][1:2].strip()
            if fits and (marked_names or any(fields[column] in codes for column in layout.columns[:2])):
                raise ValueError(
                    f"{at(table.path, number)}: {excerpt(line)} may be an edge or a comment; "
                    f"pass comments='' or comments={line.lstrip()[0]!r}"
                )


def _check_first_row_is_an_edge(edges: _Edges, layout: Layout) -> None:
    """Some lists open with their size, "nodes edges" or "rows columns entries", which reads just like an edge."""
    first, rest = edges.table.rows[0].tolist(), edges.table.rows[1:]
    if edges.names is not None or len(rest) < 2 or layout.sample[0][-1] != str(len(rest)):
        return
    nodes = max(first) if layout.width == 3 else first[0]
    if layout.width == len(layout.columns) and nodes - int(rest.max()) in (0, 1):
        raise ValueError(
            f"{edges.table.where(0)}: {excerpt(' '.join(layout.sample[0]))} may be an edge or the graph's size; "
            f"pass header=False or skip_rows={layout.skip + 1}"
        )


def _check_announced_count(path: Path, options: Options, found: int, preamble: int) -> None:
    """SNAP's comment is the only evidence that a plain list was cut at the end of a line."""
    lines = numbered_lines(path, options.skip_rows, options.encoding)
    for number, line in islice(lines, max(preamble - options.skip_rows, 0)):
        if (counts := _SNAP_COUNTS.match(line)) and found < int(counts[1]):
            raise ValueError(
                f"{at(path, number)}: announces {int(counts[1]):,} edges, but {found:,} follow; "
                f"if the file is not truncated, pass skip_rows={number}"
            )


def _number_nodes(edges: _Edges, options: Options) -> tuple[np.ndarray, int, np.ndarray | list[Any] | None]:
    """The edges' ends as 0 to n - 1, n, and each node's id in the file where that differs. Overwrites the rows."""
    table, ends = edges.table, edges.table.rows
    if options.first_id is not None or options.num_nodes is not None:
        if edges.names is not None:
            raise ValueError(f"{table.path}: first_id and num_nodes need integer ids, not ids like {edges.names[-1]!r}")
        first = int(options.first_id or 0)
        limits.check_nodes(options.num_nodes or 0, "num_nodes")
        room = limits.MAX_NODES if options.num_nodes is None else int(options.num_nodes)
        table.check_range(ends, first, first + room - 1, "with this first_id and num_nodes, the id")
        nodes = int(ends.max()) + 1 - first if options.num_nodes is None else room
        if options.num_nodes is None:
            limits.check_nodes_are_backed(nodes, len(ends), table.path, f"; if that is right, pass num_nodes={nodes}")
        limits.check_memory(8 * nodes * bool(first), table.path)
        return ends - first, nodes, np.arange(first, first + nodes) if first else None
    if edges.names is not None:
        return ends, len(edges.names), [str(name) for name in edges.names]

    low, high = int(ends.min()), int(ends.max())
    if high - low < ends.size:  # Dense ids need no sort.
        ends -= low
        used = assembly.mask(ends, high - low + 1)
        ids = np.flatnonzero(used) + low
        if not used.all():
            position = np.cumsum(used) - 1
            for column in ends.T:
                column[:] = position[column]
        return ends, len(ids), None if low == 0 and used.all() else ids
    ids = assembly.distinct(np.concatenate([assembly.distinct(column) for column in ends.T]))
    for column in ends.T:
        assembly.positions(ids, column, out=column)
    return ends, len(ids), ids
