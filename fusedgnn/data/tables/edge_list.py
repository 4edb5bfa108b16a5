"""Edge lists: one edge per row, as SNAP, KONECT, Gephi, Neo4j, spreadsheets and data frames save them."""

import re
from dataclasses import replace

import numpy as np

from fusedgnn.data import limits
from fusedgnn.data.files import at, excerpt
from fusedgnn.data.options import Options
from fusedgnn.data.tables import edges, titles
from fusedgnn.data.tables.cells import Cells
from fusedgnn.data.tables.columns import Columns
from fusedgnn.data.tables.edges import Claims, Loaded
from fusedgnn.data.tables.numbers import is_number
from fusedgnn.data.tables.sample import Sample
from fusedgnn.data.tables.text import WHITESPACE, Layout, Row, TextFile

_KONECT_KIND = re.compile(r"\s*%\s*(sym|asym|bip)(?:\s+\w+)?[\s,;]*", re.I)
_KONECT_COUNTS = re.compile(r"\s*%\s*([0-9]{1,30})[\s,;]+([0-9]{1,30})[\s,;]+([0-9]{1,30})[\s,;]*")
_SNAP_COUNTS = re.compile(r"\s*#\s*Nodes:\s*[0-9]+\s+Edges:\s*([0-9]{1,30})", re.I)
_SNAP_UNDIRECTED = re.compile(r"\s*#\s*Undirected graph\b", re.I)
# Single letters and words like these are also ordinary names of nodes.
_WEAK_TITLE = re.compile("u|v|start|end|(?:node|id)[12ab]")


def read(file: TextFile, options: Options) -> Loaded:
    if not file.first_lines:
        cells = file.read(Layout(",", 2), 2, "")
        return edges.build(cells, options, _claims(cells, [*file.rows(comments=True)]), Columns((0, 1)))
    first, header = (sample := _settled(Sample(file), options)).first, sample.header
    is_konects = any(_KONECT_KIND.fullmatch(row.line) for row in sample.comments)
    if is_konects and sample.width == 4 and options.columns is options.time is options.edge_features is None:
        options = replace(options, time=3)
    # Between spaces a missing field shifts the others; between other delimiters the last ones may be empty.
    least = sample.layout.width if sample.delimiter == WHITESPACE else 2
    cells = sample.read(least, ", or for lists of neighbours format='adjacency-list'")
    loaded = edges.build(cells, options, _claims(cells, sample.comments))

    ends, ids = loaded.data.edge_index.numpy()[:, : len(cells)], loaded.sides[0] if loaded.sides else None
    problem = f"{at(file.path, first.number)}: {excerpt(first.line)} may be an edge or"
    if ids and ids.are_names and sample.in_doubt and not any((ends[:, 1:] == node).any() for node in ends[:, 0]):
        raise ValueError(f"{problem} the columns' titles; pass header=False or header=True")
    if header and options.ids is None and ids and all(side.are_names for side in loaded.sides):
        source, target = (loaded.sides[i].values.index(loaded.titles[i]).as_py() for i in (0, -1))
        repeated = ends[0] == source if min(source, target) >= 0 else np.array(False)
        cells.refuse(repeated, "the titles are repeated; delete the line, or pass ids='names'")
    # Some lists open with their size, "nodes edges" or "rows columns entries", which reads just like an edge.
    is_bare = options.header is None and not (header or options.skip_rows or is_konects or len(loaded.sides) == 2)
    if is_bare and len(cells) > 2 and first.fields[-1] == str(len(cells) - 1) and not (ids and ids.are_names):
        ends = ids.values.to_numpy()[ends] if ids else ends
        if int(ends[:, 0].max() if sample.width == 3 else ends[0, 0]) - int(ends[:, 1:].max()) in (0, 1):
            raise ValueError(f"{problem} the graph's size; pass header=False or skip_rows={first.number}")
    return loaded


def _settled(sample: Sample, options: Options) -> Sample:
    if (width := sample.width) < 2:
        raise sample.top[-1].unexpected(sample.file.path, "a source and a target", "if it has both, pass delimiter=")
    are_numbered = all(sample.numeric[i] for i in (options.columns or (0, 1))[:2] if isinstance(i, int) and i < width)

    def is_header(row: list[str]) -> bool:
        found, named = titles.roles(row), [*(options.columns or ()), options.time, *(options.edge_features or ())]
        if titles.are_among(named, row):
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
    is_undirected = kind == "sym" or any(_SNAP_UNDIRECTED.match(row.line) for row in comments)
    return Claims(is_undirected, kind == "bip", spans=spans)
