"""Edge lists: one edge per row, as SNAP, KONECT, Gephi, Neo4j, spreadsheets and data frames save them."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fusedgnn.data import edges, limits
from fusedgnn.data.edge_layout import Columns, choose_columns, detect
from fusedgnn.data.edges import Claims, Loaded
from fusedgnn.data.files import at, excerpt, warn
from fusedgnn.data.options import Options
from fusedgnn.data.spelling import NEO4J_TITLE
from fusedgnn.data.tables import Cells
from fusedgnn.data.text import WHITESPACE, Layout, TextFile, split

_KONECT_KIND = re.compile(r"%\s*(sym|asym|bip)(?:\s+\w+)?[\s,;]*", re.I)
_KONECT_COUNTS = re.compile(r"%\s*([0-9]{1,30})[\s,;]+([0-9]{1,30})[\s,;]+([0-9]{1,30})[\s,;]*")
_SNAP_COUNTS = re.compile(r"#\s*Nodes:\s*[0-9]+\s+Edges:\s*([0-9]{1,30})", re.I)
_SNAP_UNDIRECTED = re.compile(r"#\s*Undirected graph\b", re.I)


def read_text(file: TextFile, options: Options) -> Loaded:
    numbers, _, comments = file.top
    if not numbers:
        cells = Cells(file.path, [()], dict.fromkeys((0, 1), pa.chunked_array([], pa.string())), None, ",")
        return edges.build(cells, Columns((0, 1)), options, _claims(cells, (0, 1), comments))
    layout, numeric, in_doubt = detect(file, options)
    comments = [comment for comment in comments if not layout.sample or comment[0] < numbers[-len(layout.sample)]]
    kind = _konect_kind(comments)
    if kind and layout.width == 4 and options.columns is options.time is options.edge_features is None:
        options = replace(options, time=3)
    columns = choose_columns(
        layout.header, numeric, layout.sample, options, at(file.path, max(layout.skip, numbers[0]))
    )
    # Between spaces a missing field shifts the others; between other delimiters an unused one may be empty.
    least = layout.width if layout.delimiter == WHITESPACE else max(*columns.ends, columns.weight or 0) + 1
    fix = "if the fields are cut wrongly, pass delimiter=, or for lists of neighbours format='adjacency-list'"
    cells = file.read(layout, columns.used, least, fix)
    loaded = edges.build(cells, columns, options, _claims(cells, columns.ends, comments))

    ends = loaded.data.edge_index.numpy()[:, : len(cells)]
    if loaded.sides and loaded.sides[0].are_names:
        _check_names_are_clear(cells, ends, loaded, layout, columns, in_doubt, options)
    elif (
        options.header is None
        and not (layout.header or options.skip_rows or kind)
        and layout.width == len(columns.used)
    ):
        _check_first_row_is_an_edge(cells, ends, loaded, layout)
    return loaded


def read_typed(cells: Cells, options: Options) -> Loaded:
    types = [column.type for column in cells.columns.values()]
    numeric = [pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind) for kind in types]
    sample = [
        [str(value or "") for value in row]
        for row in zip(*(cells.columns[i][:20].to_pylist() for i in cells.columns), strict=True)
    ]
    columns = choose_columns(cells.header, numeric, sample, options, cells.path)
    return edges.build(cells, columns, options, _claims(cells, columns.ends, []))


def _konect_kind(comments: list[tuple[int, str]]) -> str | None:
    return next((found[1].lower() for _, line in comments if (found := _KONECT_KIND.fullmatch(line))), None)


def _claims(cells: Cells, ends: tuple[int, ...], comments: list[tuple[int, str]]) -> Claims:
    """An announced count is the only evidence that a list was cut at the end of a line."""
    kind = _konect_kind(comments)
    spans: tuple[range, ...] = ()
    for number, line in comments:
        if counts := _SNAP_COUNTS.match(line) or (kind and _KONECT_COUNTS.fullmatch(line)):
            count, *sizes = map(int, counts.groups())
            problem = f"{at(cells.path, number)}: announces {count:,} edges, but {len(cells):,} follow"
            if len(cells) < count:
                raise ValueError(f"{problem}; if the file is not truncated, pass skip_rows={number}")
            if sizes and len(cells) > count:
                warn(f"{problem}; to ignore that line, pass skip_rows={number}")
            elif sizes:
                limits.check_nodes_are_backed(sum(sizes), count, at(cells.path, number))
                spans = tuple(range(1, size + 1) for size in (sizes if kind == "bip" else [max(sizes)]))
    spaces = {found[3] for end in ends if (found := NEO4J_TITLE.fullmatch(cells.title(end)))}
    is_undirected = kind == "sym" or any(_SNAP_UNDIRECTED.match(line) for _, line in comments)
    return Claims(is_undirected, kind == "bip" or len(spaces) == 2, spans=spans)


def _check_names_are_clear(
    cells: Cells, ends: np.ndarray, loaded: Loaded, layout: Layout, columns: Columns, in_doubt: bool, options: Options
) -> None:
    """With names for ids, a header looks like an edge, and an edge can look like a comment."""
    if in_doubt and not any((ends[:, 1:] == node).any() for node in ends[:, 0]):
        raise ValueError(
            f"{cells.where(0)}: {excerpt(' '.join(layout.sample[0]))} may be an edge or the columns' titles; "
            "pass header=False or header=True"
        )
    rows = [(number, line, split(line, layout.delimiter)) for number, line in cells.comments]
    rows = [(number, line, row) for number, line, row in rows if len(row) == layout.width and row[0][1:2].strip()]
    names = set(loaded.data.node_id) if rows and options.comments is None else set()
    are_marked = any(name.startswith(options.comment_marks) for name in names)
    for number, line, row in rows:
        if are_marked or any(row[end] in names for end in columns.ends):
            raise ValueError(
                f"{at(cells.path, number)}: {excerpt(line)} may be an edge or a comment; "
                f"pass comments='' or comments={line.lstrip()[0]!r}"
            )


def _check_first_row_is_an_edge(cells: Cells, ends: np.ndarray, loaded: Loaded, layout: Layout) -> None:
    """Some lists open with their size, "nodes edges" or "rows columns entries", which reads just like an edge."""
    if len(cells) < 3 or layout.sample[0][-1] != str(len(cells) - 1) or len(loaded.sides) == 2:
        return
    ids = loaded.sides[0].values.to_numpy()[ends] if loaded.sides else ends
    if int(ids[:, 0].max() if layout.width == 3 else ids[0, 0]) - int(ids[:, 1:].max()) in (0, 1):
        raise ValueError(
            f"{cells.where(0)}: {excerpt(' '.join(layout.sample[0]))} may be an edge or the graph's size; "
            f"pass header=False or skip_rows={layout.skip + 1}"
        )
