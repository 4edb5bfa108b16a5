"""Tables of numbers, parsed a block at a time by NumPy. Every row keeps its line number, for error messages."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fusedgnn.data.files import COMMENT_MARKS, at, excerpt, is_comment, line_blocks

_EMPTY_FIELD = re.compile(r'(?<![^,])(?:"")?(?![^,])')


class UnreadableRowError(ValueError):
    """A line is not the row of numbers that was asked for."""


@dataclass(frozen=True)
class Table:
    path: Path
    rows: np.ndarray
    line_numbers: list[Sequence[int]]  # One sequence per block; mostly ranges, which cost no memory.

    def where(self, row: int) -> str:
        for numbers in self.line_numbers:
            if row < len(numbers):
                return at(self.path, numbers[row])
            row -= len(numbers)
        return str(self.path)

    def refuse(self, bad: np.ndarray, problem: str) -> None:
        """Raise at the first row in which `bad` is set."""
        if bad.any():
            raise ValueError(f"{self.where(int(np.unravel_index(bad.argmax(), bad.shape)[0]))}: {problem}")

    def check_range(self, values: np.ndarray, low: int, high: int, what: str) -> None:
        """`values` has one entry or one row per row of the table; both bounds are allowed."""
        bad = (values < low) | (values > high)
        if bad.any():
            self.refuse(bad, f"{what} {values[bad][0]} is outside {low} to {high}")

    def check_length(self, expected: int, what: str) -> None:
        found = len(self.rows)
        if found < expected:
            raise ValueError(
                f"{self.where(max(found - 1, 0))}: ends after {found:,} of {expected:,} {what}; is it truncated?"
            )
        if found > expected:
            raise ValueError(f"{self.where(expected)}: goes on after the {expected:,} {what} expected")

    def float32(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            narrow = np.ascontiguousarray(values, dtype=np.float32)
        self.refuse(np.isinf(narrow) & np.isfinite(values), "a value is too large for float32")
        return narrow


def _parse(lines: list[str], dtype: np.dtype, delimiter: str | None) -> np.ndarray | None:
    """One row per line, or None."""
    try:
        with warnings.catch_warnings():
            # NumPy only warns about blank input and, before version 2.3, about cutting 1.5 down to an integer.
            warnings.filterwarnings("error", "loadtxt")
            ndmin: Any = 1 if dtype.names else 2
            rows = np.loadtxt(lines, dtype, comments=None, delimiter=delimiter, quotechar='"', ndmin=ndmin)
    except (ValueError, OverflowError, Warning):
        return None
    # An open quotation mark swallows the lines after it, and on the last line NumPy overlooks it.
    return rows if len(rows) == len(lines) and lines[-1].count('"') % 2 == 0 else None


def _first_unreadable(lines: list[str], dtype: np.dtype, delimiter: str | None) -> int:
    readable, unreadable = 0, len(lines)
    while unreadable - readable > 1:
        middle = (readable + unreadable) // 2
        if _parse(lines[:middle], dtype, delimiter) is None:
            unreadable = middle
        else:
            readable = middle
    return readable


def read_table(
    path: Path,
    dtype: DTypeLike,
    expected: str,
    *,
    delimiter: str | None = None,
    skip: int = 0,
    encoding: str | None = None,
    comments: tuple[str, ...] = COMMENT_MARKS,
    empty_is_nan: bool = False,
) -> Table:
    """Read records of a structured `dtype`, or a matrix of a plain one. `expected` describes a row to the user."""
    dtype = np.dtype(dtype)
    blocks: list[np.ndarray] = []
    line_numbers: list[Sequence[int]] = []
    for first, lines in line_blocks(path, skip, encoding):
        numbers: Sequence[int] = range(first, first + len(lines))
        rows, bad = _parse(lines, dtype, delimiter), 0
        if rows is None:
            numbers = [n for n, line in enumerate(lines, first) if line.strip() and not is_comment(line, comments)]
            if not numbers:
                continue
            lines = [lines[number - first] for number in numbers]
            filled = [_EMPTY_FIELD.sub("nan", line) for line in lines] if empty_is_nan else lines
            rows = _parse(filled, dtype, delimiter)
            bad = _first_unreadable(filled, dtype, delimiter) if rows is None else 0
        if rows is None or (blocks and rows.shape[1:] != blocks[0].shape[1:]):
            raise UnreadableRowError(f"{at(path, numbers[bad])}: expected {expected}, found {excerpt(lines[bad])}")
        blocks.append(rows)
        line_numbers.append(numbers)
    return Table(
        path, np.concatenate(blocks) if blocks else np.empty((0,) if dtype.names else (0, 1), dtype), line_numbers
    )


def read_integers(path: Path, width: int = 1) -> Table:
    """Comma-separated whole numbers: a vector for a width of 1, else a matrix."""
    expected = "one whole number" if width == 1 else f"{width} whole numbers separated by commas"
    table = read_table(path, [("values", np.int64, (width,))], expected, delimiter=",")
    values = table.rows["values"]
    return Table(path, values[:, 0] if width == 1 else values, table.line_numbers)


def read_matrix(path: Path, dtype: DTypeLike, length: int, what: str, *, empty_is_nan: bool = False) -> Table:
    """Comma-separated numbers, one row for each of `length` things."""
    kind = "whole numbers" if np.dtype(dtype).kind == "i" else "numbers"
    expected = f"{kind} separated by commas, as many as on the other lines"
    table = read_table(path, dtype, expected, delimiter=",", empty_is_nan=empty_is_nan)
    table.check_length(length, f"rows, one per {what}")
    table.refuse(np.isinf(table.rows), "a value is infinite or too large")
    if length > 1 and table.rows.shape[1] > 1 and np.isnan(table.rows[:, -1]).all():
        raise ValueError(f"{table.where(0)}: the last column has no values; do the lines end in a comma?")
    return table


def read_features(path: Path, length: int, what: str) -> np.ndarray:
    return read_matrix(path, np.float32, length, what).rows
