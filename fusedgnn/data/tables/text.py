"""Rows and fields of a text table. Arrow reads each block that is plain CSV, and the `csv` module the others."""

import csv
import io
import re
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fusedgnn.data import files, limits
from fusedgnn.data.files import at, excerpt
from fusedgnn.data.options import TextOptions
from fusedgnn.data.tables.cells import Cells

WHITESPACE = " "
SAMPLE_ROWS = 200
_BYTES_PER_COLUMN = 2**13  # Of a block, since Arrow is called for each of its columns.
# Only after numbers: in a name, "#" is an ordinary character.
_NUMBERS_THEN_COMMENT = re.compile(r"^(\s*[-+]?[0-9][-+0-9.eE,;|\s]*[0-9])\s+#(?:\s.*)?$")
_FAILED_FORMULA = re.compile(r"\s*#(?:N/A|NAME\?|(?:DIV/0|NULL|NUM|REF|VALUE|SPILL)!)")


class Row(NamedTuple):
    number: int
    line: str
    fields: list[str]
    is_comment: bool

    def unexpected(self, path: Path, expected: str, fix: str = "is it damaged?") -> ValueError:
        return ValueError(f"{at(path, self.number)}: expected {expected}, found {excerpt(self.line)}; {fix}")


class Layout(NamedTuple):
    delimiter: str
    width: int
    skip: int = 0  # Lines before the first row.
    header: list[str] | None = None


def split(line: str, delimiter: str, following: Iterator[str] | None = None) -> list[str]:
    """A row's fields, trimmed, without the empty ones at its end. An open quotation takes the `following` lines."""
    if '"' not in line:
        fields = line.split(None if delimiter == WHITESPACE else delimiter)
    else:  # The module takes one character for a delimiter, and no line holds a zero byte.
        old, new = ("\t", " ") if delimiter == WHITESPACE else (delimiter, "\0")
        lines = (each.replace(old, new) + "\n" for each in chain([line], following or ()))
        is_open = following is not None and line.count('"') % 2 == 1
        fields = next(csv.reader(lines, delimiter=new, skipinitialspace=True, strict=is_open))
        fields = [field.replace("\0", delimiter) for field in fields]
    fields = [field.strip() for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields


@dataclass(frozen=True)
class TextFile:
    path: Path
    options: TextOptions
    sheet: bytes | None = None  # Stands for the content of a workbook.
    blank: str = ';,|"\x1a'  # What a spreadsheet's empty row may hold, beside spaces.

    @property
    def marks(self) -> tuple[str, ...]:
        return tuple("#%" if self.options.comments is None else self.options.comments)

    def blocks(self, skip: int = 0, size: int = 0) -> Iterator[tuple[range, str]]:
        """Runs of whole lines after the first `skip`, with their line numbers."""
        content = files.byte_blocks(self.path, shows_progress=size > 0) if self.sheet is None else iter([self.sheet])
        first = 1
        for text in files.text_blocks(self.path, content, self.options.encoding, size):
            if (zero := text.find("\0")) >= 0:
                line = first + text.count("\n", 0, zero)
                raise ValueError(f"{at(self.path, line)}: holds binary data, not text")
            if numbers := range(max(first, skip + 1), first + text.count("\n")):
                yield numbers, text.split("\n", numbers.start - first)[-1]
            first = numbers.stop

    def _rows(self, numbers: range, block: str, later: Iterator[tuple[range, str]], delimiter: str) -> Iterator[Row]:
        """A block's rows that are not blank. One whose quotation goes on takes in the next of the `later` blocks."""
        pending, marks = deque(zip(numbers, block.split("\n"), strict=False)), self.marks

        def following() -> Iterator[str]:
            for more, text in chain([(range(0), "")], later):
                pending.extend(zip(more, text.split("\n"), strict=False))
                while pending:
                    yield pending.popleft()[1]

        while pending:
            number, line = pending.popleft()
            is_comment = line.lstrip().startswith(marks) and not _FAILED_FORMULA.match(line)
            line = _NUMBERS_THEN_COMMENT.sub(r"\1", line) if "#" in line and "#" in marks else line
            if len(line) > limits.MAX_COLUMNS and max(map(line.count, " \t,;|" + delimiter)) > limits.MAX_COLUMNS:
                raise ValueError(f"{at(self.path, number)}: has more than {limits.MAX_COLUMNS:,} columns")
            try:
                if line.strip(" \t\v\f\xa0" + self.blank + (self.blank and delimiter)):
                    rest = None if is_comment or '"' not in line or delimiter == "\n" else following()
                    yield Row(number, line, split(line, delimiter, rest), is_comment)
            except csv.Error as error:
                raise ValueError(
                    f"{at(self.path, number)}: a quotation mark is not closed, or a field is too long: {error}"
                ) from None

    def rows(self, delimiter: str = "\n", comments: bool = False) -> Iterator[Row]:
        """With the default delimiter, a row is a whole line."""
        blocks = self.blocks(self.options.skip_rows)
        rows = (row for block in blocks for row in self._rows(*block, blocks, delimiter))
        return (row for row in rows if comments or not row.is_comment)

    @cached_property
    def first_lines(self) -> list[str]:
        return [row.line for row in islice(self.rows(), SAMPLE_ROWS)]

    def batches(self, layout: Layout, least: int, fix: str) -> Iterator[tuple[Any, list[pa.Array]]]:
        """Block by block, the line numbers and the columns. A row has from `least` fields to the layout's width."""
        blocks = self.blocks(layout.skip, min(layout.width * _BYTES_PER_COLUMN + 1, limits.MAX_LINE_LENGTH))
        gap = "\n" if layout.delimiter == WHITESPACE else layout.delimiter  # Its empty fields at the end count too.
        for numbers, block in blocks:
            if columns := self._plain(block, len(numbers), layout):
                yield numbers, columns
                continue
            rows = [row for row in self._rows(numbers, block, blocks, layout.delimiter) if self.is_data(row, layout)]
            for row in rows:
                if len(row.fields) <= layout.width and max(len(row.fields), row.line.count(gap) + 1) >= least:
                    continue
                is_first = layout.header is None and row.number == layout.skip + 1
                fix = f"if this is no row of the table, pass skip_rows={row.number}; {fix}" if is_first else fix
                raise row.unexpected(self.path, f"{layout.width} fields", fix)
            cells = ([row.fields[i] if i < len(row.fields) else "" for row in rows] for i in range(layout.width))
            yield array("q", [row.number for row in rows]), [pa.array(column, pa.string()) for column in cells]

    def read(self, layout: Layout, least: int, fix: str) -> Cells:
        batches = list(self.batches(layout, least, fix))
        columns = {i: pa.chunked_array([batch[1][i] for batch in batches], pa.string()) for i in range(layout.width)}
        return Cells(self.path, [batch[0] for batch in batches], columns, layout.header, layout.delimiter)

    def is_data(self, row: Row, layout: Layout) -> bool:
        """A line that starts like a comment but has a row's form is a row below a header, unless a space follows."""
        if not row.is_comment or self.options.comments is not None:
            return not row.is_comment
        mark, second = row.line.lstrip()[0], row.line.lstrip()[1:2] or " "
        is_prose = second.isspace() or second == mark
        has_form = min(layout.width, 2) <= len(row.fields) <= layout.width
        if not has_form or (is_prose and (layout.delimiter == WHITESPACE or not layout.header)):
            return False
        if layout.header and not is_prose and layout.delimiter != WHITESPACE:
            return True
        if layout.header or not all(re.fullmatch(r"[-+0-9.,e]+", field.lstrip(mark)) for field in row.fields[:3]):
            problem = f"{excerpt(row.line)} may be a row or a comment; pass comments='' or comments={mark!r}"
            raise ValueError(f"{at(self.path, row.number)}: {problem}")
        return False

    def _plain(self, block: str, count: int, layout: Layout, is_tidied: bool = False) -> list[pa.Array] | None:
        """Nearly every block has a full row on each line, and nothing else."""
        delimiter, is_spaced, quotes = layout.delimiter, layout.delimiter == WHITESPACE, '"' in block
        if any(re.search(rf"(?<!\S){re.escape(mark)}", block) for mark in (*self.marks, "\x1a") if mark in block):
            return None
        if (layout.width == 1 and re.search("[,;|]", block)) or (quotes and block.count('"') % 2):
            return None
        if quotes and (len(delimiter) > 1 or ("\t" if is_spaced else ' "') in block):
            return None
        if is_spaced:
            block = block.replace("\t", " ")
        elif len(delimiter.encode()) > 1:
            block, delimiter = block.replace(delimiter, "\x1f"), "\x1f"
        names, content = list(map(str, range(layout.width))), pa.py_buffer(block.encode())
        reading = pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1)
        converting = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False)
        with suppress(pa.ArrowInvalid):
            table = pyarrow.csv.read_csv(content, reading, pyarrow.csv.ParseOptions(delimiter=delimiter), converting)
            columns = [column.chunk(0) for column in table.columns]
            if not block.isascii() or any(space in block for space in " \t\v\f".replace(delimiter, "")):
                columns = list(map(pc.utf8_trim_whitespace, columns))
            filled = columns if is_spaced else columns[:1]  # A gap there is a run of spaces, or a blank row.
            if len(table) == count and all(pc.min(pc.binary_length(column)).as_py() for column in filled):
                return columns
        if is_spaced and not (quotes or is_tidied):
            block = pc.replace_substring_regex(block, "  +", " ").as_py().replace(" \n", "\n").replace("\n ", "\n")
            return self._plain(block.lstrip(" "), count, layout, is_tidied=True)
        return None


def open_text(path: Path, options: TextOptions, start: bytes) -> TextFile:
    """`start` is the first block of the file's content. A workbook's sheet is read as the CSV that it would save."""
    if start.startswith(b"\xd0\xcf\x11\xe0") or start[257:262] == b"ustar":
        raise ValueError(f"{path}: is a tar archive or an old workbook; unpack it, or save the sheet as CSV or .xlsx")
    if not start.startswith(files.ZIP_MAGIC):
        options.refuse(path, "a file that is no .xlsx workbook", "sheet")
        return TextFile(path, options)
    if b"xl/workbook.xml" not in (content := files.read_bytes(path, unzip=True)):
        raise ValueError(f"{path}: is an archive of several files; unpack it, and pass one of them")
    try:
        import openpyxl

        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        for sheet in (sheets := book.worksheets if options.sheet is None else [book[options.sheet]]):
            sheet.reset_dimensions()  # Some writers store wrong ones, which would cut the table short.
        filled = [sheet for sheet in sheets if any(cell is not None for row in sheet.values for cell in row)]
        rows = list(filled[0].values) if len(filled) == 1 else []
    except ImportError as error:
        raise ImportError(f"{path}: reading it needs openpyxl: pip install '.[excel]' in fusedgnn's clone") from error
    except Exception as error:  # A damaged workbook can raise nearly anything.
        raise ValueError(f"{path}: cannot be read as a workbook: {files.cause(error)}") from error
    if len(filled) > 1:
        raise ValueError(f"{path}: has the sheets {', '.join(repr(sheet.title) for sheet in filled)}; pass sheet=")
    width, text = max(map(len, rows), default=0), io.StringIO()
    csv.writer(text).writerows([*row, *[None] * (width - len(row))] for row in rows)
    return TextFile(path, options, text.getvalue().encode())
