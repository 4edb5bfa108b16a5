"""Reading a table with a row for each node, from a file or an object: its header, and which column holds the ids."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusedgnn.data import files, graph_formats, npz, objects, spelling, text
from fusedgnn.data.files import ARCHIVE_ERRORS, at, excerpt, warn
from fusedgnn.data.ids import Ids
from fusedgnn.data.options import TEXT_ONLY, NodeOptions, Options
from fusedgnn.data.spelling import is_number, is_untitled, normal_title
from fusedgnn.data.tables import Cells
from fusedgnn.data.text import Layout, TextFile

# In order of precedence: a table with both "id" and "name" is matched by its ids.
_ID_TITLES = (
    re.compile(r"(?:node|vertex)?id"),
    re.compile(r"node|vertex"),
    re.compile(r"(?:node|vertex)?(?:name|index)"),
)
_KEY_TITLE = re.compile(r".+(?:[_ ](?i:id)|[a-z]I[dD])")  # As in user_id or userId.
LABEL_TITLE = re.compile(r"(?:node)?(?:labels?|class|classes|category|target|y)")

# Whether a text is an id of the graph's kind.
IsId = Callable[[str], bool]


def read(source: Any, role: str, options: NodeOptions, is_id: IsId) -> Cells:
    if not isinstance(source, Path):
        cells = source if isinstance(source, Cells) else objects.node_cells(source, role)
    elif not os.path.isfile(source):
        raise ValueError(f"{source}: is not a file, so no {role} can be read from it")
    elif (start := next(files.byte_blocks(source), b"")).startswith(objects.PARQUET_MAGIC):
        cells = objects.read_parquet(source)
    elif start.startswith(np.lib.format.MAGIC_PREFIX):
        options.refuse(source, "a .npy file", *TEXT_ONLY, "decimal")
        try:
            values = npz.parse_npy(files.read_bytes(source, unzip=True), "biufU")
        except ARCHIVE_ERRORS as error:
            raise ValueError(
                f"{source}: is truncated, damaged or not a .npy file of numbers or text: {error}"
            ) from error
        cells = objects.from_array(values, source)
    elif format := graph_formats.networkx_format(start):
        cells = cast(Cells, graph_formats.read_by_networkx(source, format, Options()).node_table)
    else:
        layout = _detect(file := text.open_text(source, options, start), options, is_id)
        least = (
            1 if layout.width == 2 else layout.width
        )  # A missing field shifts the others, unless it is the only one.
        return file.read(layout, range(layout.width), least, "if the fields are cut wrongly, pass delimiter=")
    options.refuse(cells.path, "a table with typed columns", *TEXT_ONLY)
    if not len(cells):
        raise ValueError(f"{cells.path}: holds no rows")
    return cells


def filled(cells: Cells) -> list[int]:
    """Untitled columns are a data frame's row numbers, or the empty margin of a sheet."""
    if cells.header:
        return [i for i, title in enumerate(cells.header) if not is_untitled(title)]
    return [i for i, column in cells.columns.items() if not cells.delimiter or any(column[:200].to_pylist())]


def _titled_id(row: list[str], options: NodeOptions) -> int | None:
    if isinstance(options.id_column, str):
        return row.index(options.id_column) if options.id_column in row else None
    titles = [normal_title(title) for title in row]
    return next((i for words in _ID_TITLES for i, title in enumerate(titles) if words.fullmatch(title)), None)


def _margin(sample: list[list[str]]) -> int:
    """How many empty columns lie left of the table."""
    return min((next((i for i, field in enumerate(row) if field), 0) for row in sample), default=0)


def id_column(cells: Cells, options: NodeOptions, sides: list[Ids]) -> int | None:
    """None where a row's position says which node it is for."""
    header, width = cells.header or [], len(cells.columns)
    if options.is_by_row:
        return None
    if options.id_column is not None:
        return spelling.find_columns("id_column", [options.id_column], cells.header, width, cells.path)[0]
    titled = _titled_id(header, options)
    if width == 1 or (titled is not None and header[titled] != "index"):  # That one may be from `reset_index`.
        return titled
    if cells.index is not None and (not header or header[cells.index]):
        return cells.index
    if not cells.delimiter and cells.index is None and (not header or pa.types.is_floating(cells.columns[0].type)):
        return titled
    first = next((i for i in cells.columns if any(cells.columns[i][:200].to_pylist()) or not cells.delimiter), 0)
    usual = next(i for i in (titled, cells.index, first) if i is not None)
    return _best_key(cells, header, usual, sides) if header else usual


def _best_key(cells: Cells, header: list[str], usual: int, sides: list[Ids]) -> int:
    """The usual column may be a data frame's row numbers, or a feature, while another holds the ids."""
    known = pa.array([name for side in sides for name in side.texts()], pa.string())

    def found(column: int) -> int:
        return pc.count_distinct(pc.index_in(cells.text(column), known)).as_py()

    rivals = [i for i in filled(cells) if _KEY_TITLE.fullmatch(header[i])] + filled(cells)[:1]
    rival = max(rivals, key=found, default=usual)
    is_key, lead = bool(_KEY_TITLE.fullmatch(header[rival])), found(rival) - found(usual)
    is_index = is_untitled(header[usual])
    may_be_rival = rival != usual and lead >= 0 and found(rival) > 0 and (is_key or is_index)
    if may_be_rival and (not found(usual) or (is_key and (lead or is_index or not cells.delimiter))):
        return rival
    if not (cells.delimiter or is_key):  # Many frames have no ids, and whole numbers may be a feature.
        key = rival if may_be_rival else usual
        if header[key] and pa.types.is_integer(cells.columns[key].type):
            warn(
                f"{cells.path}: the column {header[key]!r} was taken for the ids; pass id_column= or order='ascending'"
            )
        return key
    if may_be_rival:
        warn(
            f"{cells.path}: rows were matched on the column {cells.title(usual)!r}, but {header[rival]!r} also "
            f"holds the graph's ids; pass id_column={header[rival]!r} or id_column={usual}"
        )
    return usual


def _detect(file: TextFile, options: NodeOptions, is_id: IsId) -> Layout:
    path, (numbers, lines, _) = file.path, file.top
    if not numbers:
        raise ValueError(f"{path}: holds no rows")
    delimiter, sample, body = file.sample(is_id)
    if not options.delimiter and len(sample[-1]) < 2:  # The rows below may all be unlabelled.
        delimiter = next((mark for mark in ",;" if all(mark in line for line in lines[body])), delimiter)
        sample = [text.split(line, delimiter) for line in lines]
    width = max(text.usual_width(sample[body]), 1 + (delimiter in ",;" and lines[-1].rstrip().endswith(delimiter)))
    start = _find_start(sample, body, width, options, is_id) if options.header is None else int(options.header)
    if start is None:
        raise ValueError(
            f"{at(path, numbers[0])}: {excerpt(lines[0])} may be a node or the columns' titles; "
            "pass header=False or header=True"
        )
    if start == len(sample):
        raise ValueError(f"{path}: holds no rows below its header")

    header: list[str] | None = sample[start - 1] if start else None
    if header and len(header) == width - 1 and lines[start - 1].lstrip().startswith('"'):
        header = ["", *header]  # R leaves the column of row names without a title.
    if header and len(header) < width and options.header is None:
        header = None  # The table's title.
    if header is None and options.header is None:
        header = file.commented_header(delimiter, width, lambda row: _titled_id(row, options) is not None)
    if header:
        header = header + [""] * (width - len(header))
    return Layout(delimiter, len(header) if header else width, header, numbers[start] - 1, sample[start:])


def _find_start(sample: list[list[str]], body: slice, width: int, options: NodeOptions, is_id: IsId) -> int | None:
    """The index of the first node's row, or None where the first row may be either a node's or the header."""
    top = sample[: text.MAX_TITLE_ROWS]
    by_row = options.is_by_row or max(map(len, sample)) == 1
    first = options.id_column if isinstance(options.id_column, int) else _margin(sample[body])
    numeric = {
        i
        for i in range(width)
        if 2 * sum(is_number("".join(row[i : i + 1])) for row in sample[body]) > len(sample[body])
    }

    def has_titles(row: list[str]) -> bool:
        """A word stands above numbers."""
        return any(not is_number(row[i]) and not spelling.looks_missing(row[i]) for i in numeric if i < len(row))

    def is_node(row: list[str]) -> bool:
        return not has_titles(row) if by_row else is_id("".join(row[first : first + 1]))

    if (
        by_row
        and len(top[0]) == width
        and any(LABEL_TITLE.fullmatch(normal_title(title)) and len(title) > 1 for title in top[0])
    ):
        return 1
    for i, row in enumerate(top):
        if spelling.has_titles(row, [*(options.columns or ()), options.id_column, options.label]):
            return i + 1
        # A node may well be called "name".
        if (
            _titled_id(row, options) is not None
            and len(row) >= width
            and (by_row or has_titles(row) or not is_node(row))
        ):
            return i + 1
        if is_node(row):
            break
        if len(row) >= width and _KEY_TITLE.fullmatch(row[0]):
            return i + 1
    # A name that the graph lacks is still a node's where the rest of its row is like the rows below.
    for i, row in enumerate(top):
        full = len(row) >= width and "".join(row[first : first + 1])
        if is_node(row) or (full and numeric and not has_titles(row)):
            return i
        if full and not numeric:
            return None
    return 0
