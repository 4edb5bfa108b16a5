"""Tables whose rows remember their lines, for error messages; and the plain tables of numbers that data sets ship."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import DTypeLike

from fusedgnn.data.files import COMMENT_MARKS, FAILED_FORMULA, at, byte_blocks, excerpt, text_blocks

_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))
_OPENS_QUOTE = re.compile(r'(?:^|[\t,;|]) *"')


@dataclass(frozen=True)
class Located:
    path: object
    line_numbers: list[Any]  # One sequence per block; mostly ranges, which cost no memory. None for an object.

    def where(self, row: int | np.integer) -> str:
        for numbers in self.line_numbers:
            if row < len(numbers):
                return at(self.path, numbers[row])
            row -= len(numbers)
        return str(self.path) if self.line_numbers else f"{self.path}, row {row}"

    def refuse(self, bad: np.ndarray, problem: str) -> None:
        """Raise at the first row in which `bad` is set."""
        if bad.any():
            raise ValueError(f"{self.where(np.unravel_index(bad.argmax(), bad.shape)[0])}: {problem}")

    def check_range(self, values: np.ndarray, low: int, high: int, what: str) -> None:
        """`values` has one entry or one row per row of the table; both bounds are allowed."""
        bad = (values < low) | (values > high)
        if bad.any():
            self.refuse(bad, f"{what} {values[bad][0]} is outside {low} to {high}")

    def check_count(self, found: int, expected: int, what: str) -> None:
        if found < expected:
            where = self.where(found - 1) if found else self.path
            raise ValueError(f"{where}: ends after {found:,} of {expected:,} {what}; is it truncated?")
        if found > expected:
            raise ValueError(f"{self.where(expected)}: goes on after the {expected:,} {what} expected")

    def float32(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            narrow = np.ascontiguousarray(values, dtype=np.float32)
        self.refuse(np.isinf(narrow) & np.isfinite(values), "a value is too large for float32")
        return narrow


@dataclass(frozen=True)
class Table(Located):
    rows: np.ndarray

    def check_length(self, expected: int, what: str) -> None:
        self.check_count(len(self.rows), expected, what)


@dataclass(frozen=True)
class Cells(Located):
    """A user's table: a file's text, or the typed columns of a data frame."""

    columns: dict[int, pa.ChunkedArray]  # By position. A file's unused ones are left out.
    header: list[str] | None
    delimiter: str | None = None  # None where the columns have types.
    comments: list[tuple[int, str]] = field(default_factory=list)
    index: int | None = None  # The position of a data frame's index.

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def title(self, column: int) -> str:
        return (self.header[column] if self.header and column < len(self.header) else "") or str(column)

    def locate(self, text: str, columns: Sequence[int], titled: bool = True) -> str:
        """Where `text` first stands."""
        rows = {column: pc.index(self.text(column), text).as_py() for column in columns}
        row, column = min(((row, column) for column, row in rows.items() if row >= 0), default=(0, columns[0]))
        return self.where(row) + (f", column {excerpt(self.title(column))}" if titled else "")

    def text(self, column: int) -> pa.ChunkedArray:
        """A column of any type as text, which is empty for a missing value."""
        cells = self.columns[column]
        try:
            if pa.types.is_floating(cells.type):  # A missing value turns pandas' whole numbers into floats.
                whole = pc.and_(pc.equal(cells, pc.floor(cells)), pc.less_equal(pc.abs(cells), 2.0**53))
                digits = pc.if_else(whole, cells, None).cast(pa.int64()).cast(pa.string())
                cells = pc.if_else(pc.is_nan(cells), None, pc.coalesce(digits, cells.cast(pa.string())))
            cells = cells.cast(pa.string())
        except pa.ArrowException:
            raise ValueError(f"{self.path}: cannot use the column {self.title(column)!r} of {cells.type}") from None
        return cells.fill_null("") if cells.null_count else cells


class Lines(NamedTuple):
    numbers: np.ndarray
    text: pa.Array
    comments: list[tuple[int, str]]

    def joined(self) -> bytes:
        whole = pc.binary_join(pa.ListArray.from_arrays([0, len(self.text)], self.text), "\n")
        return whole[0].as_buffer().to_pybytes() + b"\n" * bool(len(self.text))


def content_lines(
    span: range, block: bytes, marks: Sequence[str] = COMMENT_MARKS, blank: str = "", joins_quoted: bool = False
) -> Lines:
    """A block's lines, without its comments and those that hold only spaces and `blank` characters."""
    numbers, text = np.arange(span.start, span.stop), pc.split_pattern(pa.array([block], pa.string()), "\n").values[:-1]
    kept = pc.binary_length(pc.utf8_trim(text, _SPACES + blank)).to_numpy() > 0
    commented = np.zeros_like(kept)
    if present := [mark for mark in marks if mark.encode() in block]:
        starts = pc.utf8_ltrim_whitespace(text)
        commented = np.any([pc.starts_with(starts, mark) for mark in present], axis=0)
        commented[commented] = ~np.asarray(pc.match_substring_regex(starts.filter(commented), f"^{FAILED_FORMULA}"))
    if joins_quoted and b'"' in block and len(odd := np.flatnonzero(pc.count_substring(text, '"').to_numpy() % 2)):
        lines, rows = text.to_pylist(), iter(odd)
        for first in rows:
            if not commented[first] and _OPENS_QUOTE.search(lines[first]) and (last := next(rows, None)):
                lines[first] = "\n".join(lines[first : last + 1])
                kept[first + 1 : last + 1] = commented[first + 1 : last + 1] = False
        text = pa.array(lines)
    comments = list(zip(numbers[commented].tolist(), text.filter(commented).to_pylist(), strict=True))
    return Lines(numbers[kept & ~commented], text.filter(kept & ~commented), comments)


def parse_csv(block: bytes, count: int, delimiter: str, types: list[Any], nulls: Sequence[str] = ()) -> pa.Table | None:
    """`count` rows of these types, one for each line, or None."""
    columns = {str(column): kind for column, kind in enumerate(types)}
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(block),
            pyarrow.csv.ReadOptions(column_names=list(columns), use_threads=False, block_size=len(block) + 1),
            pyarrow.csv.ParseOptions(delimiter=delimiter),
            pyarrow.csv.ConvertOptions(column_types=columns, null_values=list(nulls), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    return table if len(table) == count else None


def _read_numbers(path: Path, dtype: DTypeLike, width: int, expected: str, nulls: Sequence[str] = ()) -> Table:
    """Comma-separated numbers. With a `width` of 0, the first row sets it."""
    kind = pa.int64() if np.dtype(dtype).kind == "i" else pa.float64()
    blocks, line_numbers = [], []

    def parse(lines: Lines, count: int) -> pa.Table | None:
        content = re.sub(rb"(?<![eE])\+(?=[0-9.])", b"", lines._replace(text=lines.text[:count]).joined())
        return parse_csv(content, count, ",", [kind] * width, nulls)

    for span, block in text_blocks(path, byte_blocks(path)):
        numbers: Any = span
        if (rows := parse_csv(block, len(span), ",", [kind] * width, nulls) if width else None) is None:
            lines = content_lines(span, block)
            if not len(numbers := lines.numbers):
                continue
            width = width or lines.text[0].as_py().count(",") + 1
            if (rows := parse(lines, len(numbers))) is None:
                bad = bisect_left(range(1, len(numbers) + 1), True, key=lambda count: parse(lines, count) is None)
                raise ValueError(
                    f"{at(path, numbers[bad])}: expected {expected}, found {excerpt(str(lines.text[bad]))}"
                )
        with np.errstate(over="ignore"):
            blocks.append(np.stack([column.to_numpy() for column in rows.columns], axis=1).astype(dtype))
        line_numbers.append(numbers)
    return Table(path, line_numbers, np.concatenate(blocks) if blocks else np.empty((0, width or 1), dtype))


def read_integers(path: Path, width: int = 1) -> Table:
    """Comma-separated whole numbers: a vector for a width of 1, else a matrix."""
    expected = "one whole number" if width == 1 else f"{width} whole numbers separated by commas"
    table = _read_numbers(path, np.int64, width, expected)
    return Table(path, table.line_numbers, table.rows[:, 0]) if width == 1 else table


def read_matrix(path: Path, dtype: DTypeLike, length: int, what: str, *, empty_is_nan: bool = False) -> Table:
    """Comma-separated numbers, one row for each of `length` things."""
    kind = "whole numbers" if np.dtype(dtype).kind == "i" else "numbers"
    table = _read_numbers(
        path, dtype, 0, f"{kind} separated by commas, as many as on the other lines", [""] * empty_is_nan
    )
    table.check_length(length, f"rows, one per {what}")
    table.refuse(np.isinf(table.rows), "a value is infinite or too large")
    if length > 1 and table.rows.shape[1] > 1 and np.isnan(table.rows[:, -1]).all():
        raise ValueError(f"{table.where(0)}: the last column has no values; do the lines end in a comma?")
    return table


def read_features(path: Path, length: int, what: str) -> np.ndarray:
    return read_matrix(path, np.float32, length, what).rows
