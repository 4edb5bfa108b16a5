"""Text tables as people save them, read by Arrow: comments, blank rows, any delimiter, and workbooks as their CSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rich.console import Console
from rich.progress import Progress

from fusedgnn.data import files, limits
from fusedgnn.data.files import at, excerpt
from fusedgnn.data.options import TextOptions
from fusedgnn.data.spelling import is_number
from fusedgnn.data.tables import Cells, Lines, content_lines, parse_csv

WHITESPACE = " "
MAX_TITLE_ROWS = 20
_DELIMITERS = ("\t", ";", ",", "|", WHITESPACE)
_SAMPLE_ROWS = 200
_PROGRESS_BYTES = 2**23
_BYTES_PER_COLUMN = 2**13  # Of a block, since Arrow is called for each of its columns.
_SPACED_FIELD = re.compile(r'"((?:[^"]|"")*)"(?!\S)|(\S+)')
_SPACED_DECIMAL_COMMA = re.compile(r"[^\s,]+\s+[^\s,]+(?:\s+(?:[^\s,]+|[-+]?[0-9.]*,[0-9][0-9.eE+-]*))*")
# Only after numbers: in a name, "#" is an ordinary character.
_NUMBERS_THEN_COMMENT = r"^(\s*[-+]?[0-9][-+0-9.eE,;|\s]*[0-9])\s+#(?:\s.*)?$"


@dataclass(frozen=True)
class Layout:
    delimiter: str
    width: int
    header: list[str] | None
    skip: int  # Lines before the first row.
    sample: list[list[str]]


@dataclass(frozen=True)
class TextFile:
    path: Path
    options: TextOptions
    sheet: bytes | None = None  # Stands for the content of a workbook.

    def blocks(self, skip: int, size: int = 0, advance: Callable[[int], object] = int) -> Iterator[tuple[range, bytes]]:
        content = files.byte_blocks(self.path, advance) if self.sheet is None else [self.sheet]
        return files.text_blocks(self.path, content, skip, self.options.encoding, size)

    def lines_of(self, numbers: range, block: bytes) -> Lines:
        marks = self.options.comment_marks
        lines = content_lines(numbers, block, marks, ';,|"\x1a' + (self.options.delimiter or ""), joins_quoted=True)
        if "#" in marks and b"#" in block:
            lines = lines._replace(text=pc.replace_substring_regex(lines.text, _NUMBERS_THEN_COMMENT, r"\1"))
        return lines

    def lines(self) -> Iterator[Lines]:
        return (self.lines_of(*block) for block in self.blocks(self.options.skip_rows))

    @cached_property
    def top(self) -> tuple[list[int], list[str], list[tuple[int, str]]]:
        """The first rows' numbers and lines, and the numbered comments above them."""
        numbers: list[int] = []
        lines: list[str] = []
        comments = []
        for block in self.lines():
            numbers += block.numbers[: _SAMPLE_ROWS - len(lines)].tolist()
            lines += block.text[: _SAMPLE_ROWS - len(lines)].to_pylist()
            comments += [(number, line.strip()) for number, line in block.comments]
            if len(lines) == _SAMPLE_ROWS:
                break
        for number, line in zip(numbers, lines, strict=True):
            if max(map(line.count, (*_DELIMITERS, self.options.delimiter or ","))) > limits.MAX_COLUMNS:
                raise ValueError(f"{at(self.path, number)}: has more than {limits.MAX_COLUMNS:,} columns")
        return numbers, lines, comments

    def sample(self, is_id: Callable[[str], bool] = lambda _: False) -> tuple[str, list[list[str]], slice]:
        """The delimiter, the first rows, and those of them that speak for the table: titles sit on top."""
        lines = self.top[1]
        body = slice(min(len(lines) // 2, MAX_TITLE_ROWS), None)
        delimiter = self.options.delimiter or _choose_delimiter(lines[body], is_id)
        return delimiter, [split(line, delimiter) for line in lines], body

    def commented_header(self, delimiter: str, width: int, is_header: Callable[[list[str]], bool]) -> list[str] | None:
        """Column titles in a comment, as SNAP and `np.savetxt` write them."""
        marks, (numbers, _, comments) = "".join(self.options.comment_marks), self.top
        rows = [split(line.lstrip(marks), delimiter) for number, line in comments if number < numbers[0]]
        return next((titles for titles in rows[::-1] if len(titles) == width and is_header(titles)), None)

    def read(self, layout: Layout, wanted: Collection[int], least: int, fix: str) -> Cells:
        """The `wanted` columns as trimmed text. A row has from `least` fields to the layout's width."""
        chunks: dict[int, list[pa.Array]] = {column: [] for column in wanted}
        line_numbers: list[Any] = []
        comments = [(number, line) for number, line in self.top[2] if number <= layout.skip]
        size = min(layout.width * _BYTES_PER_COLUMN, limits.MAX_LINE_LENGTH)
        with _progress_bar(self.path) as advance:
            for numbers, block in self.blocks(layout.skip, size, advance):
                columns = self._regular(block, len(numbers), layout, wanted)
                line_numbers.append(numbers)
                if columns is None:
                    lines = self.lines_of(numbers, block)
                    columns = self._irregular(lines, layout, wanted, least, fix)
                    line_numbers[-1] = lines.numbers
                    comments += lines.comments
                for column, parts in chunks.items():
                    parts.append(columns[column])
        whole = {column: pa.chunked_array(parts, pa.string()) for column, parts in chunks.items()}
        return Cells(self.path, line_numbers, whole, layout.header, layout.delimiter, comments)

    def _regular(self, block: bytes, count: int, layout: Layout, wanted: Collection[int]) -> dict[int, pa.Array] | None:
        """Nearly every block is plain CSV: a full row on each line, and nothing else."""
        is_spaced = layout.delimiter == WHITESPACE
        delimiter = "\t" if is_spaced and b"\t" in block else layout.delimiter
        padded = not block.isascii() or any(space != delimiter and space.encode() in block for space in " \t\v\f")
        if (
            len(delimiter.encode()) > 1
            or any(mark.encode() in block for mark in (*self.options.comment_marks, "\x1a"))
            or (layout.width == 1 and re.search(rb"[,;|]", block))  # Perhaps a spreadsheet's empty row.
            or (is_spaced and delimiter == "\t" and b" " in block)
            or (b'"' in block and (block.count(b'"') % 2 or (padded and delimiter != " " and b' "' in block)))
            or (table := parse_csv(block, count, delimiter, [pa.string()] * layout.width)) is None
        ):
            return None
        filled = range(layout.width if is_spaced else 1)  # A gap there is a blank row, or a run of spaces.
        columns = {column: table.column(column).chunk(0) for column in {*wanted, *filled}}
        columns = {column: pc.utf8_trim_whitespace(cells) if padded else cells for column, cells in columns.items()}
        return columns if all(pc.min(pc.binary_length(columns[column])).as_py() for column in filled) else None

    def _irregular(
        self, lines: Lines, layout: Layout, wanted: Collection[int], least: int, fix: str
    ) -> dict[int, pa.Array]:
        starts, cells = self.fields(lines, layout.delimiter)
        counts, starts = np.diff(starts), starts[:-1]
        filled = np.cumsum(np.append(0, pc.binary_length(cells).to_numpy() > 0))
        bad = (counts < least) | (filled[starts + counts] > filled[starts + counts.clip(max=layout.width)])
        if bad.any():
            number, line = int(lines.numbers[bad.argmax()]), lines.text[bad.argmax()].as_py()
            if layout.header is None and number == layout.skip + 1:
                fix = f"if this line is not a row of the table, pass skip_rows={number}; {fix}"
            raise ValueError(f"{at(self.path, number)}: expected {layout.width} fields, found {excerpt(line)}; {fix}")
        return {column: cells.take(pa.array(starts + column, mask=counts <= column)).fill_null("") for column in wanted}

    def fields(self, lines: Lines, delimiter: str) -> tuple[np.ndarray, pa.Array]:
        """Where each line's fields start, and all of them, trimmed."""
        if pc.any(pc.match_substring(lines.text, '"')).as_py():
            texts = lines.text.to_pylist()
            for number, line in zip(lines.numbers, texts, strict=True):
                if line.count('"') % 2 and any(field.lstrip().startswith('"') for field in line.split(delimiter)):
                    raise ValueError(f"{at(self.path, number)}: a quotation mark is not closed in {excerpt(line)}")
            rows = pa.array([_unquoted(line, delimiter) for line in texts], pa.list_(pa.string()))
        elif delimiter == WHITESPACE:
            rows = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(lines.text))
        else:
            rows = pc.split_pattern(lines.text, delimiter)
        return rows.offsets.to_numpy(), pc.utf8_trim_whitespace(rows.values)


def open_text(path: Path, options: TextOptions, start: bytes) -> TextFile:
    """`start` is the first block of the file's content."""
    if start.startswith(b"\xd0\xcf\x11\xe0") or start[257:262] == b"ustar":
        raise ValueError(f"{path}: is a tar archive or an old workbook; unpack it, or save the sheet as CSV or .xlsx")
    if start.startswith(files.ZIP_MAGIC):
        return TextFile(path, options, _sheet_as_csv(path, options.sheet))
    if options.sheet is not None:
        raise ValueError(f"{path}: sheet= does not apply, since this is no .xlsx workbook")
    return TextFile(path, options)


def _sheet_as_csv(path: Path, name: str | None) -> bytes:
    content, text = files.read_bytes(path, unzip=True), io.StringIO()
    if b"xl/workbook.xml" not in content:
        raise ValueError(f"{path}: is an archive of several files; unpack it, and pass one of them")
    openpyxl = files.extra("openpyxl", "excel", path)
    try:
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        sheet = book.worksheets[0] if name is None else book[name]
        sheet.reset_dimensions()  # Some writers store wrong ones, which would cut the table short.
        rows = list(sheet.values)
        others = [other.title for other in book.worksheets[1:] if any(map(any, islice(other.values, 100)))]
    except Exception as error:  # A damaged workbook can raise nearly anything.
        raise ValueError(f"{path}: cannot be read as a workbook: {files.cause(error)}") from error
    if name is None and others:
        files.warn(f"{path}: took the sheet {sheet.title!r}, not {others[0]!r}; to choose one, pass sheet=")
    width = max(map(len, rows), default=0)
    csv.writer(text).writerows([*row, *[None] * (width - len(row))] for row in rows)
    return text.getvalue().encode()


@contextmanager
def _progress_bar(path: Path) -> Iterator[Callable[[int], object]]:
    console, size = Console(stderr=True), path.stat().st_size
    if not console.is_terminal or size < _PROGRESS_BYTES:
        yield int
        return
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task("reading", total=size)
        yield lambda done: bar.update(task, completed=done)


def _unquoted(line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        return line.split(None if delimiter == WHITESPACE else delimiter)
    if delimiter == WHITESPACE:
        return [bare or quoted.replace('""', '"') for quoted, bare in _SPACED_FIELD.findall(line)]
    try:  # The module takes one character for a delimiter, and no line holds a zero byte.
        fields = next(csv.reader([line.replace(delimiter, "\0")], delimiter="\0", skipinitialspace=True))
    except csv.Error:  # A field beyond its size limit; the caller finds the row too short.
        return [line]
    return [field.replace("\0", delimiter) for field in fields]


def split(line: str, delimiter: str) -> list[str]:
    """The fields of a sample's line, trimmed, without the empty ones that spreadsheets leave at the end."""
    fields = [field.strip() for field in _unquoted(line, delimiter)]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def usual_width(rows: Sequence[Sequence[str]]) -> int:
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (width >= 2, counts[width], width))


def _choose_delimiter(lines: list[str], is_id: Callable[[str], bool]) -> str:
    """The one that cuts most lines into equally many fields; among equals, the one that yields ids, then numbers."""

    def merit(delimiter: str) -> tuple[int, int, int]:
        rows = [split(line, delimiter) for line in lines]
        width = usual_width(rows)
        if width < 2 or (delimiter == "," and all(_SPACED_DECIMAL_COMMA.fullmatch(line.strip()) for line in lines)):
            return 0, 0, 0
        even = [row for row in rows if len(row) == width]
        plain = [row for row in even if all(is_number(field) and " " not in field for field in row)]
        return len(even), sum(is_id(row[0]) for row in even), sum(not (row[0] + row[1]).count(",") for row in plain)

    if all(re.fullmatch(r"[0-9]+(?:::[0-9.]+)+", line.strip()) for line in lines):  # As in MovieLens.
        return "::"
    return max(_DELIMITERS, key=merit)
