"""Working out how an edge list is laid out: its delimiter, where its rows start, and what its columns mean.

The first rows decide. Where they allow two readings, the error names the option that settles it.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from fusedgnn.data.edge_options import Options
from fusedgnn.data.files import at, excerpt, is_comment, numbered_lines

WHITESPACE = " "
_DELIMITERS = ("\t", ";", ",", "|", WHITESPACE)
_SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 20
_SPACED_FIELD = re.compile(r'"((?:[^"]|"")*)"(?!\S)|(\S+)')
# Loose on purpose: this tells numbers, however they are spelled, from words.
_NUMBER = re.compile(r"[-+\u2212]?(?:[.,]?[0-9][0-9.,'\u2019 \xa0\u202f]*(?:e[-+]?[0-9]+)?|nan|inf|infinity)", re.I)
_SPACED_DECIMAL_COMMA = re.compile(r"[^\s,]+\s+[^\s,]+(?:\s+(?:[^\s,]+|[-+]?[0-9.]*,[0-9][0-9.eE+-]*))*")
# Only after numbers: in a name, "#" is an ordinary character.
_NUMBERS_THEN_COMMENT = re.compile(r"(\s*[-+]?[0-9][-+0-9.eE,;|\s]*[0-9])\s+#(?:\s|$)")
_ROLES = {
    "source": re.compile(r"(?:source|src|from|start|origin)(?:node|vertex)?(?:id|name|index)?|u|(?:node|id)[1a]"),
    "target": re.compile(r"(?:target|dst|dest|destination|to|end)(?:node|vertex)?(?:id|name|index)?|v|(?:node|id)[2b]"),
    "weight": re.compile(r"(?:edge)?(?:weights?|w|value)"),
}
# Single letters and words like these are also ordinary names of nodes.
_WEAK_TITLES = {"u", "v", "start", "end", "node1", "node2", "nodea", "nodeb", "id1", "id2", "ida", "idb"}


@dataclass(frozen=True)
class Layout:
    delimiter: str
    width: int
    columns: tuple[int, ...]  # Source, target and perhaps weight.
    skip: int  # Lines before the first edge.
    has_header: bool
    first_row_in_doubt: bool  # It holds names, which only the rest of the file can tell from column titles.
    sample: list[list[str]]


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


def content_lines(path: Path, options: Options, skip: int) -> Iterator[tuple[int, str]]:
    marks, blank = options.comment_marks, '\t ;,|"\x1a' + (options.delimiter or "")
    for number, line in numbered_lines(path, skip, options.encoding):
        if line.strip(blank).strip() and not is_comment(line, marks):
            commented = "#" in line and "#" in marks and _NUMBERS_THEN_COMMENT.match(line)
            yield number, commented[1] if commented else line


def detect(path: Path, options: Options) -> Layout | None:
    """None for a file without rows."""
    numbered = list(islice(content_lines(path, options, options.skip_rows), _SAMPLE_ROWS))
    if not numbered:
        return None
    numbers, lines = [number for number, _ in numbered], [line for _, line in numbered]
    # Titles and the header sit on top, so the rows below them speak for the table.
    body = slice(min(len(lines) // 2, _MAX_TITLE_ROWS), None)
    delimiter = options.delimiter or _choose_delimiter(lines[body])
    rows = [split(line, delimiter) for line in lines]
    width = _usual_width(rows[body])
    if width < 2:
        raise ValueError(
            f"{at(path, numbers[body][0])}: expected a source and a target, found {excerpt(lines[body][0])}; "
            "if another character separates them, pass delimiter="
        )
    full = [row for row in rows[body] if len(row) == width]
    numeric = [2 * sum(is_number(row[column]) for row in full) > len(full) for column in range(width)]

    start, has_header, in_doubt = _find_start(rows, width, numeric, options)
    header = rows[start - 1] if has_header else None
    if header is None and options.header is None:
        header = _commented_header(path, options, numbers[0], delimiter, width)
    width = max(width, len(header or ()))
    numeric += [False] * (width - len(numeric))
    columns = _choose_columns(header, numeric, rows[start:], options, at(path, numbers[max(start - 1, 0)]))
    skip = numbers[start - 1] if has_header else numbers[start] - 1
    return Layout(delimiter, width, columns, skip, has_header, in_doubt, rows[start:])


def _usual_width(rows: list[list[str]]) -> int:
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (width >= 2, counts[width], width))


def _choose_delimiter(lines: list[str]) -> str:
    """The one that cuts most lines into equally many fields; among equals, the one that yields numbers."""

    def merit(delimiter: str) -> tuple[int, int]:
        rows = [split(line, delimiter) for line in lines]
        width = _usual_width(rows)
        if width < 2 or (delimiter == "," and all(_SPACED_DECIMAL_COMMA.fullmatch(line.strip()) for line in lines)):
            return 0, 0
        even = [row for row in rows if len(row) == width]
        plain = [row for row in even if all(is_number(field) and " " not in field for field in row)]
        return len(even), sum(not (row[0] + row[1]).count(",") for row in plain)

    return max(_DELIMITERS, key=merit)


def _normal(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def _roles(header: list[str]) -> dict[str, int]:
    """The columns whose titles say what they hold. A role that two titles claim stays open."""
    claims = {
        role: [i for i, title in enumerate(header) if words.fullmatch(_normal(title))] for role, words in _ROLES.items()
    }
    return {role: columns[0] for role, columns in claims.items() if len(columns) == 1}


def _find_start(rows: list[list[str]], width: int, numeric: list[bool], options: Options) -> tuple[int, bool, bool]:
    """The index of the first edge's row, whether the row above is a header, and whether the first row might be one."""
    if options.header is not None:
        return int(options.header), options.header, False
    for i, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        if _has_wanted_titles(row, options):
            return i + 1, True, False
    ends = (options.columns or (0, 1))[:2]
    numbered_nodes = all(numeric[column] for column in ends if isinstance(column, int) and column < width)

    def may_be_edge(row: list[str]) -> bool:
        if numbered_nodes:
            return is_number(row[0]) or (len(row) == width and any(map(is_number, row)))
        return len(row) == width and all(is_number(field) for field, rule in zip(row, numeric, strict=True) if rule)

    for i, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        roles = _roles(row)
        if {"source", "target"} <= set(roles) and not any(map(is_number, row)):
            weak = {_normal(row[roles[end]]) for end in ("source", "target")} & _WEAK_TITLES
            if not weak or any(numeric):
                return i + 1, True, False
        if all(map(is_number, row)) or (any(numeric) and not numbered_nodes and may_be_edge(row)):
            break
    if not any(numeric):
        return 0, False, True
    start = next((i for i, row in enumerate(rows[:_MAX_TITLE_ROWS]) if may_be_edge(row)), 0)
    above = rows[start - 1] if start else []
    has_header = len(above) == width and not any(map(is_number, above))
    # Among names, a short first row may be a damaged edge rather than a title.
    return (start, has_header, False) if has_header or numbered_nodes else (0, False, False)


def _has_wanted_titles(row: list[str], options: Options) -> bool:
    wanted = {column for column in options.columns or () if isinstance(column, str)}
    return bool(wanted) and wanted <= set(row)


def _commented_header(path: Path, options: Options, first_row: int, delimiter: str, width: int) -> list[str] | None:
    """Column titles in a comment, as SNAP and `np.savetxt` write them."""
    header = None
    for _, line in islice(numbered_lines(path, options.skip_rows, options.encoding), first_row - 1 - options.skip_rows):
        titles = split(line.strip().lstrip("".join(options.comment_marks)), delimiter)
        if len(titles) == width and (
            {"source", "target"} <= set(_roles(titles)) or _has_wanted_titles(titles, options)
        ):
            header = titles
    return header


def _choose_columns(
    header: list[str] | None, numeric: list[bool], rows: list[list[str]], options: Options, where: str
) -> tuple[int, ...]:
    width = len(numeric)
    # R leaves the column of row names without a title, which shifts the others.
    by_title = options.columns is None or any(isinstance(column, str) for column in options.columns)
    if header and len(header) < width and by_title:
        raise ValueError(f"{where}: has {len(header)} titles for {width} columns; pass columns= by position from 0")
    if options.columns is not None:
        for column in options.columns:
            if isinstance(column, str) and (header or []).count(column) != 1:
                raise ValueError(f"{where}: columns= names {column!r}, but the header is {header or 'absent'}")
            if isinstance(column, int) and column >= width:
                raise ValueError(f"{where}: columns= names position {column}, but there are {width}, counted from 0")
        chosen = tuple((header or []).index(name) if isinstance(name, str) else name for name in options.columns)
        if len(set(chosen)) < len(chosen):
            raise ValueError(f"{where}: columns= names one column twice")
        return chosen

    roles = _roles(header or [])
    # Untitled columns are a data frame's row numbers, or the empty margin of a sheet.
    if header:
        used = [i for i, title in enumerate(header) if title]
    else:
        used = [i for i in range(width) if any(i < len(row) and row[i] for row in rows)]
    weight = [roles["weight"]] if "weight" in roles else []
    others = [i for i in used if i not in weight]
    if {"source", "target"} <= set(roles):
        ends = [roles["source"], roles["target"]]
        if weight or not any(numeric[i] for i in others if i not in ends):
            return (*ends, *weight)
    elif len(others) == 2:
        swapped = roles.get("source") == others[1] or roles.get("target") == others[0]
        return (*(others[::-1] if swapped else others), *weight)
    elif not header and len(used) == 3 and numeric[used[2]]:
        return tuple(used)
    raise ValueError(
        f"{where}: cannot tell what the columns of {excerpt(' '.join(header or rows[0]))} mean; pass "
        "columns=(source, target) or columns=(source, target, weight), by title or by position from 0"
    )
