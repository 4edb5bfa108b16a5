"""Reading a table with a row for each node, from text or a `.npy` file: its header, its ids and its cells."""

import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from fusedgnn.data import npz, rows, spelling
from fusedgnn.data.files import ARCHIVE_ERRORS, at, byte_blocks, excerpt, is_comment, read_bytes, refuse_archive
from fusedgnn.data.options import NodeOptions
from fusedgnn.data.tables import Table, UnreadableRowError, read_table

# In order of precedence: a table with both "id" and "name" is matched by its ids.
_ID_TITLES = (
    re.compile(r"(?:node|vertex)?id"),
    re.compile(r"node|vertex"),
    re.compile(r"(?:node|vertex)?(?:name|index)"),
)
LABEL_TITLE = re.compile(r"(?:node)?(?:labels?|class|classes|category|target|y)")
_TEXT_OPTIONS = ("delimiter", "header", "skip_rows", "comments", "decimal", "encoding")

IsId = Callable[[str], bool]
# From the header, if any, and the positions of the columns beside the ids, those to read.
Choose = Callable[[list[str] | None, list[int]], list[int]]


@dataclass(frozen=True)
class NodeTable:
    cells: Table  # Its rows are [count, columns]: numbers, or positions in `texts`.
    texts: list[str] | None
    ids: list[str] | None  # None where a row's position says which node it is for.
    id_column: int | None
    columns: list[int]
    header: list[str] | None
    delimiter: str

    def title(self, column: int) -> str:
        position = self.columns[column]
        return (self.header[position] if self.header else "") or str(position)

    def where(self, row: int | np.integer) -> str:
        return self.cells.where(int(row)) if self.cells.line_numbers else f"{self.cells.path}, row {row}"

    def locate(self, text: str) -> str:
        row, column = np.argwhere(self.cells.rows == (self.texts or []).index(text))[0]
        return self.where(row) + (f", column {excerpt(self.title(column))}" if len(self.columns) > 1 else "")


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    width: int
    header: list[str] | None
    skip: int  # Lines before the first node's.
    sample: list[list[str]]


def read(path: Path, options: NodeOptions, is_id: IsId, choose: Choose, *, as_text: bool) -> NodeTable:
    """`is_id` says whether a text is an id of the graph's kind. Without `as_text`, plain numbers come as numbers."""
    if next(byte_blocks(path), b"").startswith(np.lib.format.MAGIC_PREFIX):
        return _read_array(path, options, choose)
    refuse_archive(path)
    layout = _detect(path, options, is_id)
    id_column = None if options.is_by_row else _id_column(layout.header, layout.sample, layout.width, options, path)
    others = [i for i in range(layout.width) if i != id_column]
    # Untitled columns are a data frame's row numbers, or the empty margin of a sheet.
    filled = {
        i for row in ([layout.header] if layout.header else layout.sample) for i, field in enumerate(row) if field
    }
    usable = [i for i in others if i in filled] or others
    columns = _value_columns(layout.header, layout.width, usable, options, choose, path)
    table = None if as_text else _read_plain_numbers(path, layout, id_column, columns, options)
    return table or _read_any_text(path, layout, id_column, columns, options)


def _read_array(path: Path, options: NodeOptions, choose: Choose) -> NodeTable:
    for name in set(_TEXT_OPTIONS) & set(options.given()):
        raise ValueError(f"{path}: {name}= does not apply to a .npy file")
    content = read_bytes(path)
    try:
        values = npz.parse_npy(content, "biufU")
    except ARCHIVE_ERRORS as error:
        raise ValueError(f"{path}: is truncated, damaged or not a .npy file of numbers or text: {error}") from error
    del content
    if values.ndim not in (1, 2) or not values.size:
        raise ValueError(f"{path}: expected a value or a row for each node, found the shape {values.shape}")
    if values.dtype.kind == "U" and values.ravel("K").view(values.dtype.byteorder + "u4").max() > 0x10FFFF:
        raise ValueError(f"{path}: is damaged: its text is not Unicode")
    values = values.reshape(len(values), -1)
    width, ids, texts = values.shape[1], None, None
    id_column = None if options.id_column is None else _id_column(None, [], width, options, path)
    if id_column is not None:
        ids = [str(value) for value in values[:, id_column].tolist()]
    columns = _value_columns(None, width, [i for i in range(width) if i != id_column], options, choose, path)
    values = values if columns == list(range(width)) else values[:, columns]
    if values.dtype.kind == "U":
        distinct, codes = np.unique(values, return_inverse=True)
        texts, values = distinct.tolist(), codes.reshape(values.shape)
    return NodeTable(Table(path, values, []), texts, ids, id_column, columns, None, ",")


def _titled_id(row: list[str], options: NodeOptions) -> int | None:
    if isinstance(options.id_column, str):
        return row.index(options.id_column) if options.id_column in row else None
    titles = [rows.normal_title(title) for title in row]
    return next((i for words in _ID_TITLES for i, title in enumerate(titles) if words.fullmatch(title)), None)


def _margin(sample: list[list[str]]) -> int:
    """How many empty columns lie left of the table."""
    return min((next((i for i, field in enumerate(row) if field), 0) for row in sample), default=0)


def _id_column(
    header: list[str] | None, sample: list[list[str]], width: int, options: NodeOptions, path: Path
) -> int | None:
    if options.id_column is not None:
        return rows.find_columns("id_column", [options.id_column], header, width, path)[0]
    titled = _titled_id(header or [], options)
    if width == 1:
        return titled
    return _margin(sample) if titled is None else titled


def _value_columns(
    header: list[str] | None, width: int, usable: list[int], options: NodeOptions, choose: Choose, path: Path
) -> list[int]:
    if options.columns is not None:
        usable = rows.find_columns("columns", options.columns, header, width, path)
    ignored = rows.find_columns("ignore", options.ignore or (), header, width, path)
    columns = choose(header, [column for column in usable if column not in ignored])
    if not columns:
        raise ValueError(f"{path}: no column is left to read beside the ids; pass columns=")
    return columns


def _detect(path: Path, options: NodeOptions, is_id: IsId) -> _Layout:
    numbered = list(islice(rows.content_lines(path, options, options.skip_rows), rows.SAMPLE_ROWS))
    if not numbered:
        raise ValueError(f"{path}: holds no rows")
    numbers, lines = [number for number, _ in numbered], [line for _, line in numbered]
    body = slice(min(len(lines) // 2, rows.MAX_TITLE_ROWS), None)
    delimiter = options.delimiter or rows.choose_delimiter(lines[body], is_id)
    if not options.delimiter and len(rows.split(lines[-1], delimiter)) < 2:  # The rows below may all be unlabelled.
        delimiter = next((mark for mark in ",;" if all(mark in line for line in lines[body])), delimiter)
    sample = [rows.split(line, delimiter) for line in lines]
    width = max(rows.usual_width(sample[body]), 1 + (delimiter in ",;" and lines[-1].rstrip().endswith(delimiter)))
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
        header = rows.commented_header(
            path, options, numbers[0], delimiter, width, lambda row: _titled_id(row, options) is not None
        )
    if header:
        header = header + [""] * (width - len(header))
    return _Layout(delimiter, len(header) if header else width, header, numbers[start] - 1, sample[start:])


def _find_start(sample: list[list[str]], body: slice, width: int, options: NodeOptions, is_id: IsId) -> int | None:
    """The index of the first node's row, or None where the first row may be either a node's or the header."""
    top = sample[: rows.MAX_TITLE_ROWS]
    by_row = options.is_by_row or max(map(len, sample)) == 1
    first = options.id_column if isinstance(options.id_column, int) else _margin(sample[body])
    numeric = {
        i
        for i in range(width)
        if 2 * sum(rows.is_number("".join(row[i : i + 1])) for row in sample[body]) > len(sample[body])
    }

    def has_titles(row: list[str]) -> bool:
        """A word stands above numbers."""
        return any(not rows.is_number(row[i]) and not spelling.looks_missing(row[i]) for i in numeric if i < len(row))

    def is_node(row: list[str]) -> bool:
        return not has_titles(row) if by_row else is_id("".join(row[first : first + 1]))

    if (
        by_row
        and len(top[0]) == width
        and any(LABEL_TITLE.fullmatch(rows.normal_title(title)) and len(title) > 1 for title in top[0])
    ):
        return 1
    wanted = {column for column in options.columns or () if isinstance(column, str)}
    for i, row in enumerate(top):
        if (wanted and wanted <= set(row)) or (isinstance(options.id_column, str) and options.id_column in row):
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
    # A name that the graph lacks is still a node's where the rest of its row is like the rows below.
    for i, row in enumerate(top):
        full = len(row) >= width and "".join(row[first : first + 1])
        if is_node(row) or (full and numeric and not has_titles(row)):
            return i
        if full and not numeric:
            return None
    return 0


def _read_plain_numbers(
    path: Path, layout: _Layout, id_column: int | None, columns: list[int], options: NodeOptions
) -> NodeTable | None:
    sample = (row[column] for row in layout.sample if len(row) == layout.width for column in columns)
    if id_column in columns or not spelling.has_decimal_point(sample, options.decimal, layout.delimiter):
        return None
    kinds = dict.fromkeys(columns, "f4")
    try:
        table = read_table(
            path,
            [(str(column), kinds.get(column, "O")) for column in range(layout.width)],
            "a node's row",
            delimiter=None if layout.delimiter == rows.WHITESPACE else layout.delimiter,
            skip=layout.skip,
            encoding=options.encoding,
            comments=options.comment_marks,
        )
    except UnreadableRowError:
        return None
    values = np.stack([table.rows[str(column)] for column in columns], axis=1)
    ids = None if id_column is None else [text.strip() for text in table.rows[str(id_column)]]
    # A column of text takes anything, so rows parse even when commented out, or quoted in a way NumPy misreads.
    commented = 0 not in kinds and any(is_comment(text, options.comment_marks) for text in table.rows["0"])
    if commented or np.isinf(values).any() or any(not text or '"' in text for text in ids or ()):
        return None
    return NodeTable(
        Table(path, values, table.line_numbers), None, ids, id_column, columns, layout.header, layout.delimiter
    )


def _read_any_text(
    path: Path, layout: _Layout, id_column: int | None, columns: list[int], options: NodeOptions
) -> NodeTable:
    codes: dict[str, int] = {}
    cells, numbers, ids = array("q"), array("q"), []
    # Between spaces a missing field shifts the others, unless it is the only one.
    is_spaced = layout.delimiter == rows.WHITESPACE
    for number, line in rows.content_lines(path, options, layout.skip):
        rows.check_quotes(line, layout.delimiter, at(path, number))
        fields = rows.split(line, layout.delimiter)
        found = len(fields) if is_spaced else max(len(fields), min(line.count(layout.delimiter) + 1, layout.width))
        if found != layout.width and (found, layout.width) != (1, 2):
            fix = (
                "if the fields are cut wrongly, pass delimiter="
                if numbers
                else f"if it is no node's, pass skip_rows={number}"
            )
            raise ValueError(f"{at(path, number)}: expected {layout.width} fields, found {excerpt(line)}; {fix}")
        fields += [""] * (layout.width - len(fields))
        if id_column is not None:
            if not fields[id_column]:
                raise ValueError(f"{at(path, number)}: the id is missing in {excerpt(line)}")
            ids.append(fields[id_column])
        cells.extend([codes.setdefault(fields[column], len(codes)) for column in columns])
        numbers.append(number)
    table = Table(path, np.frombuffer(cells, np.int64).reshape(-1, len(columns)), [numbers])
    return NodeTable(
        table, list(codes), None if id_column is None else ids, id_column, columns, layout.header, layout.delimiter
    )
