"""What a text table's first rows show: its delimiter and width, and where its titles and its rows start."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, takewhile

from fusedgnn.data.tables.cells import Cells
from fusedgnn.data.tables.numbers import is_number, looks_missing
from fusedgnn.data.tables.text import SAMPLE_ROWS, WHITESPACE, Layout, Row, TextFile, split

_MAX_TITLE_ROWS = 20
_SPACED_DECIMAL_COMMA = re.compile(r"[^\s,]+\s+[^\s,]+(?:\s+(?:[^\s,]+|[-+]?[0-9.]*,[0-9][0-9.eE+-]*))*")

Test = Callable[[list[str]], bool]


def _body(rows: list) -> list:
    """The rows that speak for the table, since titles sit on top."""
    return rows[min(len(rows) // 2, _MAX_TITLE_ROWS) :]


def _usual_width(rows: Sequence[Sequence[str]]) -> int:
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (width >= 2, counts[width], width))


def _choose_delimiter(lines: list[str], is_id: Callable[[str], bool]) -> str:
    """The one that cuts most lines into equally many fields; among equals, the one that yields ids, then numbers."""

    def merit(delimiter: str) -> tuple[int, int, int]:
        rows: list[list[str]] = [[]]
        with suppress(csv.Error):
            rows = [split(line, delimiter) for line in lines]
        width = _usual_width(rows)
        if width < 2 or (delimiter == "," and all(_SPACED_DECIMAL_COMMA.fullmatch(line.strip()) for line in lines)):
            return 0, 0, width < 2 and delimiter in ",;" and all(delimiter in line for line in lines)  # As in "7,".
        even = [row for row in rows if len(row) == width]
        plain = [row for row in even if all(is_number(field) and " " not in field for field in row)]
        return len(even), sum(is_id(row[0]) for row in even), sum(not (row[0] + row[1]).count(",") for row in plain)

    if all(re.fullmatch(r"[0-9]+(?:::[0-9.]+)+", line.strip()) for line in lines):  # As in MovieLens.
        return "::"
    return max(("\t", ";", ",", "|", WHITESPACE), key=merit)


class Sample:
    """Of a file that has a row."""

    def __init__(self, file: TextFile, is_id: Callable[[str], bool] = lambda _: False) -> None:
        self.file, self.delimiter = file, file.options.delimiter or _choose_delimiter(_body(file.first_lines), is_id)
        self.top = list(islice(file.rows(self.delimiter), SAMPLE_ROWS)) or [Row(1, "", [], False)]
        self.header: list[str] | None = None
        self.rows = [row.fields for row in self.top]
        is_open = self.delimiter in ",;" and self.top[-1].line.rstrip().endswith(self.delimiter)
        self.width = width = max(_usual_width(body := _body(self.rows)), 1 + is_open)  # The last labels may be missing.
        full = [row for row in body if len(row) == width]
        self.numeric = [2 * sum(is_number(row[column]) for row in full) > len(full) for column in range(width)]
        # R leaves the column of row names without a title.
        is_from_r = all(row.line.startswith('"') for row in self.top) and not any(map(is_number, self.rows[0]))
        if is_from_r and len(self.rows[0]) == width - 1 and len({row[0] for row in self.rows if row}) == len(self.rows):
            self.rows[0] = ["", *self.rows[0]]

    def has_titles(self, row: list[str]) -> bool:
        """Whether a word stands above numbers."""
        fields = (field for field, is_numeric in zip(row, self.numeric, strict=False) if is_numeric)
        return any(not is_number(field) and not looks_missing(field) for field in fields)

    def settle(self, is_header: Test, is_row: Test) -> None:
        """Sets `layout`, and leaves only the table's own `rows`. The tests say what is surely a header, or a row."""
        given, top, rows = self.file.options.header, self.rows[:_MAX_TITLE_ROWS], self.file.rows
        fits = [len(row) >= self.width and not self.has_titles(row) for row in top]
        # A header stands above any row of which we are sure, and above the second that merely fits.
        sure = (i for i, row in enumerate(top) if fits[i] and (is_row(row) or any(self.numeric) or any(fits[:i])))
        titled = next((i for i, row in enumerate(top[: next(sure, len(top)) + 1]) if is_header(row)), None)
        if top[0] == ["", *map(str, range(self.width - 1))] and any(top[-1][:1]):
            titled = 0  # pandas' default titles.
        start = next((i for i, row in enumerate(top) if fits[i] or is_row(row)), 0)
        room = self.width if self.delimiter == WHITESPACE else self.top[start].line.count(self.delimiter) + 1
        has_header = start > 0 and self.width <= len(top[start - 1]) <= max(room, self.width)
        self.in_doubt = given is None and titled is None and not any(self.numeric) and not is_row(top[start])
        if given is not None or titled is not None:
            start, has_header = ((titled or 0) + 1, True) if given is None else (int(given), given)
        elif not has_header and not is_row(top[start]):
            start = 0  # Among names, a short first row may be a damaged one rather than a title.
        header, skip = self.rows[start - 1] if has_header else None, self.top[start - 1].number if start else 0
        layout, self.rows = Layout(self.delimiter, max(self.width, len(header or ())), skip, header), self.rows[start:]
        self.first = self.top[min(start, len(self.top) - 1)]
        self.comments = list(takewhile(lambda row: row.number < self.first.number, rows(self.delimiter, comments=True)))
        for row in (row for row in self.comments if header is None and row.is_comment):
            titles = split(row.line.lstrip("".join(self.file.marks)), self.delimiter)
            if given is None and len(titles) == self.width and is_header(titles):  # As SNAP and `np.savetxt` write it.
                self.header, self.in_doubt = titles, False
            else:
                self.file.is_data(row, layout)
        self.header = header or self.header
        self.layout = layout if header else layout._replace(skip=self.first.number - 1)

    def read(self, least: int, fix: str = "") -> Cells:
        cells = self.file.read(self.layout, least, f"if the fields are cut wrongly, pass delimiter={fix}")
        return replace(cells, header=self.header)
