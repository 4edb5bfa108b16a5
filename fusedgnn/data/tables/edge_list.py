"""Edge lists: one edge per row, as SNAP, KONECT, Gephi, Neo4j, spreadsheets and data frames save them."""

import re
from dataclasses import replace
from itertools import takewhile

import numpy as np
import pyarrow as pa

from fusedgnn.data import limits
from fusedgnn.data.files import at, excerpt
from fusedgnn.data.options import Options
from fusedgnn.data.tables import columns, edges, titles
from fusedgnn.data.tables.cells import Cells
from fusedgnn.data.tables.edges import Claims, Loaded
from fusedgnn.data.tables.numbers import is_number
from fusedgnn.data.tables.sample import Sample
from fusedgnn.data.tables.text import WHITESPACE, Row, TextFile

_KONECT_KIND = re.compile(r"\s*%\s*(sym|asym|bip)(?:\s+\w+)?[\s,;]*", re.I)
_KONECT_COUNTS = re.compile(r"\s*%\s*([0-9]{1,30})[\s,;]+([0-9]{1,30})[\s,;]+([0-9]{1,30})[\s,;]*")
_SNAP_COUNTS = re.compile(r"\s*#\s*Nodes:\s*[0-9]+\s+Edges:\s*([0-9]{1,30})", re.I)
_SNAP_UNDIRECTED = re.compile(r"\s*#\s*Undirected graph\b", re.I)
# Single letters and words like these are also ordinary names of nodes.
_WEAK_TITLE = re.compile("u|v|start|end|(?:node|id)[12ab]")


def read_text(file: TextFile, options: Options) -> Loaded:
    if not file.first_lines:
        cells = Cells(file.path, [()], dict.fromkeys((0, 1), pa.chunked_array([], pa.string())), None, ",")
        return edges.build(cells, columns.Columns((0, 1)), options, _claims(cells, [*file.rows(comments=True)]))
    sample = _settled(Sample(file), options)
    layout, header, first = sample.layout, sample.header, sample.top[-len(sample.rows)]
    comments = [row for row in takewhile(lambda row: row.number < first.number, file.rows(comments=True))]
    is_konects = any(_KONECT_KIND.fullmatch(row.line) for row in comments)
    if is_konects and sample.width == 4 and options.columns is options.time is options.edge_features is None:
        options = replace(options, time=3)
    numeric = sample.numeric + [False] * (sample.width - len(sample.numeric))
    chosen = columns.choose(
        header, numeric, sample.rows, options, at(file.path, max(layout.skip, sample.top[0].number))
    )
    # Between spaces a missing field shifts the others; between other delimiters an unused one may be empty.
    least = sample.width if layout.delimiter == WHITESPACE else max(*chosen.ends, chosen.weight or 0) + 1
    cells = sample.read(chosen.used, least, ", or for lists of neighbours format='adjacency-list'")
    loaded = edges.build(cells, chosen, options, _claims(cells, comments))

    ends, ids = loaded.data.edge_index.numpy()[:, : len(cells)], loaded.sides[0] if loaded.sides else None
    problem = f"{at(file.path, first.number)}: {excerpt(first.line)} may be an edge or"
    if ids and ids.are_names and sample.in_doubt and not any((ends[:, 1:] == node).any() for node in ends[:, 0]):
        raise ValueError(f"{problem} the columns' titles; pass header=False or header=True")
    if ids and ids.are_names and header and options.ids is None and len(loaded.sides) == 1:
        source, target = ids.nodes(pa.array(map(cells.title, chosen.ends)))
        repeated = (ends[0] == source) & (ends[1] == target) if source >= 0 else np.array(False)
        cells.refuse(repeated, "the titles are repeated; delete the line, or pass ids='names'")
    # Some lists open with their size, "nodes edges" or "rows columns entries", which reads just like an edge.
    is_bare = options.header is None and not (header or options.skip_rows or is_konects or len(loaded.sides) == 2)
    if is_bare and len(cells) > 2 and first.fields[-1] == str(len(cells) - 1) and not (ids and ids.are_names):
        ends = ids.values.to_numpy()[ends] if ids else ends
        if int(ends[:, 0].max() if sample.width == 3 else ends[0, 0]) - int(ends[:, 1:].max()) in (0, 1):
            raise ValueError(f"{problem} the graph's size; pass header=False or skip_rows={first.number}")
    return loaded


def read_typed(cells: Cells, options: Options) -> Loaded:
    types = [column.type for column in cells.columns.values()]
    numeric = [pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind) for kind in types]
    rows = zip(*(column[:20].to_pylist() for column in cells.columns.values()), strict=True)
    sample = [["" if value is None else str(value) for value in row] for row in rows]
    return edges.build(cells, columns.choose(cells.header, numeric, sample, options, cells.path), options, Claims())


def _settled(sample: Sample, options: Options) -> Sample:
    if (width := sample.width) < 2:
        row = sample.top[len(sample.top) // 2]
        problem = f"expected a source and a target, found {excerpt(row.line)}"
        raise ValueError(f"{at(sample.file.path, row.number)}: {problem}; if another mark parts them, pass delimiter=")
    are_numbered = all(sample.numeric[i] for i in (options.columns or (0, 1))[:2] if isinstance(i, int) and i < width)

    def is_header(row: list[str]) -> bool:
        found, named = titles.roles(row), [*(options.columns or ()), options.time, *(options.edge_features or ())]
        if titles.are_among(named, row) or (
            width > 2 and row == ["", *map(str, range(width - 1))] and sample.rows[-1][0]
        ):
            return True
        if any(map(is_number, row)) or len(row) < 2:
            return False
        if {"source", "target"} <= set(found):
            return any(sample.numeric) or not _WEAK_TITLE.fullmatch(titles.normal(row[found["source"]]))
        return all(map(titles.KEY_TITLE.fullmatch, row[:2])) or bool(titles.are_two_kinds(*row[:2]))

    def is_edge(row: list[str]) -> bool:
        return are_numbered and any(map(is_number, row if len(row) == width else row[:1]))

    sample.settle(is_header, is_edge)
    return sample


def _claims(cells: Cells, comments: list[Row]) -> Claims:
    """An announced count is the only evidence that a list was cut at the end of a line."""
    kind = next((found[1].lower() for row in comments if (found := _KONECT_KIND.fullmatch(row.line))), None)
    spans: tuple[range, ...] = ()
    for number, line, *_ in comments:
        if counts := _SNAP_COUNTS.match(line) or (kind and _KONECT_COUNTS.fullmatch(line)):
            count, *sizes = map(int, counts.groups())
            if len(cells) < count or (sizes and len(cells) > count):
                problem = f"{at(cells.path, number)}: announces {count:,} edges, but {len(cells):,} follow"
                raise ValueError(f"{problem}; if the file is not truncated or damaged, pass skip_rows={number}")
            if sizes:
                limits.check_nodes_are_backed(sum(sizes), count, at(cells.path, number))
                spans = tuple(range(1, size + 1) for size in (sizes if kind == "bip" else [max(sizes)]))
    return Claims(
        kind == "sym" or any(_SNAP_UNDIRECTED.match(row.line) for row in comments), kind == "bip", spans=spans
    )
