"""Rows and fields of a text table. Arrow reads each block that is plain CSV, and the `csv` module the others."""

import csv
import io
import re
from collections import deque
from collections.abc import Collection, Iterator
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
_BLANK = ' \t\v\f\xa0;,|"\x1a'
# Only after numbers: in a name, "#" is an ordinary character.
_NUMBERS_THEN_COMMENT = re.compile(r"^(\s*[-+]?[0-9][-+0-9.eE,;|\s]*[0-9])\s+#(?:\s.*)?$")
_FAILED_FORMULA = re.compile(r"\s*#(?:N/A|NAME\?|(?:DIV/0|NULL|NUM|REF|VALUE|SPILL)!)")


class Row(NamedTuple):
    number: int
    line: str
    fields: list[str]
    is_comment: bool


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

    def _blocks(self, skip: int, size: int = 0) -> Iterator[tuple[range, str]]:
        content = files.byte_blocks(self.path, shows_progress=size > 0) if self.sheet is None else [self.sheet]
        return files.text_blocks(self.path, content, skip, self.options.encoding, size)

    def _rows(self, numbers: range, block: str, later: Iterator[tuple[range, str]], delimiter: str) -> Iterator[Row]:
        """A block's rows that are not blank. One whose quotation goes on takes in the next of the `later` blocks."""
        pending, marks = deque(zip(numbers, block.split("\n"), strict=False)), self.options.comment_marks

        def following() -> Iterator[str]:
            while pending or (more := next(later, None)):
                pending.extend(() if pending else zip(more[0], more[1].split("\n"), strict=False))  # type: ignore[index]
                yield pending.popleft()[1]

        while pending:
            number, line = pending.popleft()
            is_comment = line.lstrip().startswith(marks) and not _FAILED_FORMULA.match(line)
            line = _NUMBERS_THEN_COMMENT.sub(r"\1", line) if "#" in line and "#" in marks else line
            if len(line) > limits.MAX_COLUMNS and max(map(line.count, " \t,;|" + delimiter)) > limits.MAX_COLUMNS:
                raise ValueError(f"{at(self.path, number)}: has more than {limits.MAX_COLUMNS:,} columns")
            try:
                if line.strip(_BLANK + delimiter):
                    rest = None if is_comment or '"' not in line or delimiter == "\n" else following()
                    yield Row(number, line, split(line, delimiter, rest), is_comment)
            except csv.Error as error:
                raise ValueError(f"{at(self.path, number)}: a quotation mark is not closed: {error}") from None

    def rows(self, delimiter: str = "\n", comments: bool = False) -> Iterator[Row]:
        """With the default delimiter, a row is a whole line."""
        blocks = self._blocks(self.options.skip_rows)
        rows = (row for block in blocks for row in self._rows(*block, blocks, delimiter))
        return (row for row in rows if comments or not row.is_comment)

    @cached_property
    def first_lines(self) -> list[str]:
        return [row.line for row in islice(self.rows(), SAMPLE_ROWS)]

    def batches(self, layout: Layout, wanted: Collection[int], least: int, fix: str) -> Iterator[tuple[Any, list]]:
        """Block by block, the line numbers and the `wanted` columns. A row has from `least` fields to the width."""
        blocks = self._blocks(layout.skip, min(layout.width * _BYTES_PER_COLUMN + 1, limits.MAX_LINE_LENGTH))
        for numbers, block in blocks:
            if columns := self._plain(block, len(numbers), layout, wanted):
                yield numbers, columns
                continue
            rows = self._rows(numbers, block, blocks, layout.delimiter)
            kept = [row for row in rows if not row.is_comment or self.is_data(row, layout, wanted, least)]
            for row in (row for row in kept if not least <= len(row.fields) <= layout.width):
                if layout.header is None and row.number == layout.skip + 1:
                    fix = f"if this line is not a row of the table, pass skip_rows={row.number}; {fix}"
                problem = f"expected {layout.width} fields, found {excerpt(row.line)}"
                raise ValueError(f"{at(self.path, row.number)}: {problem}; {fix}")
            cells = ([row.fields[i] if i < len(row.fields) else "" for row in kept] for i in wanted)
            yield pa.array([row.number for row in kept]).to_numpy(False), [pa.array(c, pa.string()) for c in cells]

    def read(self, layout: Layout, wanted: Collection[int], least: int, fix: str) -> Cells:
        batches = list(self.batches(layout, wanted, least, fix))
        whole = {i: pa.chunked_array([batch[1][k] for batch in batches], pa.string()) for k, i in enumerate(wanted)}
        return Cells(self.path, [batch[0] for batch in batches], whole, layout.header, layout.delimiter)

    def is_data(self, row: Row, layout: Layout, wanted: Collection[int], least: int) -> bool:
        """Whether a line that starts like a comment is a row. Where it has a row's form, it may well be."""
        first, mark = row.fields[0], row.line.lstrip()[0]
        has_form = max(least, min(layout.width, 2)) <= len(row.fields) <= layout.width
        if self.options.comments is not None or not has_form or (layout.delimiter == WHITESPACE and first == mark):
            return False
        if layout.header and 0 not in wanted and not first[1:2].isspace():
            return True
        is_disabled_row = 0 in wanted and re.fullmatch(r"[-+0-9.]+", first[1:])
        if layout.header or not (is_disabled_row or first[1:2].isspace() or first[1:2] in ("", mark)):
            problem = f"{excerpt(row.line)} may be a row or a comment; pass comments='' or comments={mark!r}"
            raise ValueError(f"{at(self.path, row.number)}: {problem}")
        return False

    def _plain(self, block: str, count: int, layout: Layout, wanted: Collection[int]) -> list[pa.Array] | None:
        """Nearly every block has a full row on each line, and nothing else."""
        delimiter, is_spaced = layout.delimiter, layout.delimiter == WHITESPACE
        marks = [mark for mark in (*self.options.comment_marks, "\x1a") if mark in block]
        if '"' not in block and is_spaced:
            block = block.replace("\t", " ")
            while "  " in block:
                block = block.replace("  ", " ")
            block = block.replace(" \n", "\n").replace("\n ", "\n").lstrip(" ")
        elif '"' not in block and len(delimiter.encode()) > 1:
            block, delimiter = block.replace(delimiter, "\x1f"), "\x1f"
        if (
            any(re.search(rf"(?<!\S){re.escape(mark)}", block) for mark in marks)
            or (layout.width == 1 and re.search("[,;|]", block))  # Perhaps a spreadsheet's empty row.
            or ('"' in block and (("\t" if is_spaced else ' "') in block or block.count('"') % 2))
        ):
            return None
        names = list(map(str, range(layout.width)))
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(content := block.encode()),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
                pyarrow.csv.ParseOptions(delimiter=delimiter),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            )
        except ValueError:
            return None
        is_padded = not block.isascii() or any(space in block for space in " \t\v\f".replace(delimiter, ""))
        filled = range(layout.width if is_spaced else 1)  # A gap there is a blank row, or a run of spaces.
        columns = {i: table.column(i).combine_chunks() for i in {*wanted, *filled}}
        columns = {i: pc.utf8_trim_whitespace(cells) if is_padded else cells for i, cells in columns.items()}
        is_full = len(table) == count and all(pc.min(pc.binary_length(columns[i])).as_py() for i in filled)
        return [columns[i] for i in wanted] if is_full else None


def open_text(path: Path, options: TextOptions, start: bytes) -> TextFile:
    """`start` is the first block of the file's content. A workbook's sheet is read as the CSV that it would save."""
    if start.startswith(b"\xd0\xcf\x11\xe0") or start[257:262] == b"ustar":
        raise ValueError(f"{path}: is a tar archive or an old workbook; unpack it, or save the sheet as CSV or .xlsx")
    if not start.startswith(files.ZIP_MAGIC):
        options.refuse(path, "a file that is no .xlsx workbook", "sheet")
        return TextFile(path, options)
    if b"xl/workbook.xml" not in (content := files.read_bytes(path, unzip=True)):
        raise ValueError(f"{path}: is an archive of several files; unpack it, and pass one of them")
    openpyxl, text = files.extra("openpyxl", "excel", path), io.StringIO()
    try:
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        for sheet in (sheets := book.worksheets if options.sheet is None else [book[options.sheet]]):
            sheet.reset_dimensions()  # Some writers store wrong ones, which would cut the table short.
        filled = [sheet for sheet in sheets if any(cell is not None for row in sheet.values for cell in row)]
        rows = list(filled[0].values) if len(filled) == 1 else []
    except Exception as error:  # A damaged workbook can raise nearly anything.
        raise ValueError(f"{path}: cannot be read as a workbook: {files.cause(error)}") from error
    if len(filled) > 1:
        raise ValueError(f"{path}: has the sheets {', '.join(repr(sheet.title) for sheet in filled)}; pass sheet=")
    width = max(map(len, rows), default=0)
    csv.writer(text).writerows([*row, *[None] * (width - len(row))] for row in rows)
    return TextFile(path, options, text.getvalue().encode())
