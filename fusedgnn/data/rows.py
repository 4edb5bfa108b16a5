"""Text tables as people save them: rows of fields, whatever their delimiter, quoting, comments and titles."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from fusedgnn.data import limits
from fusedgnn.data.files import at, excerpt, is_comment, numbered_lines
from fusedgnn.data.options import TextOptions

WHITESPACE = " "
_DELIMITERS = ("\t", ";", ",", "|", WHITESPACE)
SAMPLE_ROWS = 200
MAX_TITLE_ROWS = 20
_SPACED_FIELD = re.compile(r'"((?:[^"]|"")*)"(?!\S)|(\S+)')
# Loose on purpose: this tells numbers, however they are spelled, from words.
_NUMBER = re.compile(r"[-+\u2212]?(?:[.,]?[0-9][0-9.,'\u2019 \xa0\u202f]*(?:e[-+]?[0-9]+)?|nan|inf|infinity)", re.I)
_SPACED_DECIMAL_COMMA = re.compile(r"[^\s,]+\s+[^\s,]+(?:\s+(?:[^\s,]+|[-+]?[0-9.]*,[0-9][0-9.eE+-]*))*")
# Only after numbers: in a name, "#" is an ordinary character.
_NUMBERS_THEN_COMMENT = re.compile(r"(\s*[-+]?[0-9][-+0-9.eE,;|\s]*[0-9])\s+#(?:\s|$)")


def is_number(field: str) -> bool:
    return _NUMBER.fullmatch(field) is not None


def split(line: str, delimiter: str) -> list[str]:
    """The line's fields, unquoted and trimmed, without the empty ones that spreadsheets leave at the end."""
    if '"' not in line:
        fields = line.split(None if delimiter == WHITESPACE else delimiter)
    elif delimiter == WHITESPACE:
        fields = [bare or quoted.replace('""', '"') for quoted, bare in _SPACED_FIELD.findall(line)]
    else:
        try:
            fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:  # A field beyond the module's size limit; the caller finds the row too short.
            fields = [line]
    fields = [field.strip() for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def content_lines(path: Path, options: TextOptions, skip: int) -> Iterator[tuple[int, str]]:
    marks, blank = options.comment_marks, '\t ;,|"\x1a' + (options.delimiter or "")
    for number, line in numbered_lines(path, skip, options.encoding):
        if (
            len(line) > limits.MAX_COLUMNS
            and max(map(line.count, (*_DELIMITERS, options.delimiter or ","))) > limits.MAX_COLUMNS
        ):
            raise ValueError(f"{at(path, number)}: has more than {limits.MAX_COLUMNS:,} columns")
        if line.strip(blank).strip() and not is_comment(line, marks):
            commented = "#" in line and "#" in marks and _NUMBERS_THEN_COMMENT.match(line)
            yield number, commented[1] if commented else line


def usual_width(rows: list[list[str]]) -> int:
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (width >= 2, counts[width], width))


def choose_delimiter(lines: list[str], is_id: Callable[[str], bool] = lambda _: False) -> str:
    """The one that cuts most lines into equally many fields; among equals, the one that yields ids, then numbers."""

    def merit(delimiter: str) -> tuple[int, int, int]:
        rows = [split(line, delimiter) for line in lines]
        width = usual_width(rows)
        if width < 2 or (delimiter == "," and all(_SPACED_DECIMAL_COMMA.fullmatch(line.strip()) for line in lines)):
            return 0, 0, 0
        even = [row for row in rows if len(row) == width]
        plain = [row for row in even if all(is_number(field) and " " not in field for field in row)]
        return len(even), sum(is_id(row[0]) for row in even), sum(not (row[0] + row[1]).count(",") for row in plain)

    return max(_DELIMITERS, key=merit)


def normal_title(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def commented_header(
    path: Path, options: TextOptions, first_row: int, delimiter: str, width: int, is_header: Callable[[list[str]], bool]
) -> list[str] | None:
    """Column titles in a comment, as SNAP and `np.savetxt` write them."""
    header = None
    for _, line in islice(numbered_lines(path, options.skip_rows, options.encoding), first_row - 1 - options.skip_rows):
        titles = split(line.strip().lstrip("".join(options.comment_marks)), delimiter)
        if len(titles) == width and is_header(titles):
            header = titles
    return header


def find_columns(
    option: str, columns: Sequence[int | str], header: list[str] | None, width: int, where: object
) -> list[int]:
    """The positions of the columns that an option names."""
    for column in columns:
        if isinstance(column, str) and (header or []).count(column) != 1:
            found = excerpt(", ".join(header)) if header else "absent"
            raise ValueError(f"{where}: {option}= names {column!r}, but the header is {found}")
        if isinstance(column, int) and column >= width:
            raise ValueError(f"{where}: {option}= names position {column}, but there are {width}, counted from 0")
    chosen = [(header or []).index(name) if isinstance(name, str) else name for name in columns]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"{where}: {option}= names one column twice")
    return chosen


def check_quotes(line: str, delimiter: str, where: str) -> None:
    if line.count('"') % 2 and any(field.lstrip().startswith('"') for field in line.split(delimiter)):
        raise ValueError(f"{where}: a quotation mark is not closed in {excerpt(line)}")
