"""Tables whose rows remember their lines, for error messages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusedgnn.data.files import at, excerpt
from fusedgnn.data.tables import titles


@dataclass(frozen=True)
class Located:
    path: object
    line_numbers: list[Any]  # One sequence per block; mostly ranges, which cost no memory. Empty for an object.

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
        if (bad := (values < low) | (values > high)).any():
            self.refuse(bad, f"{what} {values[bad][0]} is outside {low} to {high}")

    def check_length(self, expected: int, what: str) -> None:
        if (found := sum(map(len, self.line_numbers))) < expected:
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
class Cells(Located):
    """A user's table: a file's text, or the typed columns of a data frame."""

    columns: dict[int, pa.ChunkedArray]  # By position.
    header: list[str] | None
    delimiter: str | None = None  # None where the columns have types.
    index: int | None = None  # The position of a data frame's index.

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def title(self, column: int) -> str:
        return (self.header[column] if self.header and column < len(self.header) else "") or str(column)

    def filled(self) -> list[int]:
        """Untitled columns are a data frame's row numbers, or the empty margin of a sheet."""
        if self.header:
            return [i for i, title in enumerate(self.header) if not titles.is_untitled(title)]
        return [i for i, column in self.columns.items() if not self.delimiter or any(column[:200].to_pylist())]

    def find(self, option: str, columns: Sequence[int | str]) -> list[int]:
        """The positions of the columns that an option names. A title may differ in case, or lack Neo4j's type."""
        header, chosen = self.header or [], []
        places = {title: [i] for i, title in enumerate(header)} if len(set(header)) == len(header) else {}
        for column in columns:
            found = places.get(column) if isinstance(column, str) else [i for i in [column] if i in self.columns]
            found = found or [i for i, title in enumerate(header) if titles.are_among([column], [title])]
            if len(found) != 1:
                listed = titles.listing(map(self.title, self.columns))
                raise ValueError(f"{self.path}: {option}= names {column!r}, but the columns are {listed!r}")
            chosen += found
        if len(set(chosen)) < len(chosen):
            raise ValueError(f"{self.path}: {option}= names one column twice")
        return chosen

    def error(self, text: str, columns: Sequence[int], problem: str) -> ValueError:
        """Names the line and the column in which `text` first stands."""
        rows = {column: pc.index(self.text(column), text).as_py() for column in columns}
        row, column = min(((row, column) for column, row in rows.items() if row >= 0), default=(0, columns[0]))
        return ValueError(f"{self.where(row)}: in the column {excerpt(self.title(column))}, {problem}")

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

    def distinct(self, *columns: int) -> tuple[np.ndarray, list[str]]:
        """For each cell, column after column, its position among the distinct texts; and those as they first appear."""
        chunks = [chunk for column in columns for chunk in self.text(column).chunks]
        encoded = pa.chunked_array(chunks, pa.string()).dictionary_encode().combine_chunks()
        return encoded.indices.to_numpy(), [text.strip() for text in encoded.dictionary.to_pylist()]
