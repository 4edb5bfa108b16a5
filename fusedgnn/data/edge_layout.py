"""Working out how an edge list is laid out: its delimiter, where its rows start, and what its columns mean.

The first rows decide. Where they allow two readings, the error names the option that settles it.
"""

import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from fusedgnn.data.files import at, excerpt
from fusedgnn.data.options import Options
from fusedgnn.data.rows import (
    MAX_TITLE_ROWS,
    SAMPLE_ROWS,
    choose_delimiter,
    commented_header,
    content_lines,
    find_columns,
    is_number,
    normal_title,
    split,
    usual_width,
)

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


def detect(path: Path, options: Options) -> Layout | None:
    """None for a file without rows."""
    numbered = list(islice(content_lines(path, options, options.skip_rows), SAMPLE_ROWS))
    if not numbered:
        return None
    numbers, lines = [number for number, _ in numbered], [line for _, line in numbered]
    # Titles and the header sit on top, so the rows below them speak for the table.
    body = slice(min(len(lines) // 2, MAX_TITLE_ROWS), None)
    delimiter = options.delimiter or choose_delimiter(lines[body])
    rows = [split(line, delimiter) for line in lines]
    width = usual_width(rows[body])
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
        header = commented_header(
            path,
            options,
            numbers[0],
            delimiter,
            width,
            lambda titles: {"source", "target"} <= set(_roles(titles)) or _has_wanted_titles(titles, options),
        )
    width = max(width, len(header or ()))
    numeric += [False] * (width - len(numeric))
    columns = _choose_columns(header, numeric, rows[start:], options, at(path, numbers[max(start - 1, 0)]))
    skip = numbers[start - 1] if has_header else numbers[start] - 1
    return Layout(delimiter, width, columns, skip, has_header, in_doubt, rows[start:])


def _roles(header: list[str]) -> dict[str, int]:
    """The columns whose titles say what they hold. A role that two titles claim stays open."""
    claims = {
        role: [i for i, title in enumerate(header) if words.fullmatch(normal_title(title))]
        for role, words in _ROLES.items()
    }
    return {role: columns[0] for role, columns in claims.items() if len(columns) == 1}


def _find_start(rows: list[list[str]], width: int, numeric: list[bool], options: Options) -> tuple[int, bool, bool]:
    """The index of the first edge's row, whether the row above is a header, and whether the first row might be one."""
    if options.header is not None:
        return int(options.header), options.header, False
    for i, row in enumerate(rows[:MAX_TITLE_ROWS]):
        if _has_wanted_titles(row, options):
            return i + 1, True, False
    ends = (options.columns or (0, 1))[:2]
    numbered_nodes = all(numeric[column] for column in ends if isinstance(column, int) and column < width)

    def may_be_edge(row: list[str]) -> bool:
        if numbered_nodes:
            return is_number(row[0]) or (len(row) == width and any(map(is_number, row)))
        return len(row) == width and all(is_number(field) for field, rule in zip(row, numeric, strict=True) if rule)

    for i, row in enumerate(rows[:MAX_TITLE_ROWS]):
        roles = _roles(row)
        if {"source", "target"} <= set(roles) and not any(map(is_number, row)):
            weak = {normal_title(row[roles[end]]) for end in ("source", "target")} & _WEAK_TITLES
            if not weak or any(numeric):
                return i + 1, True, False
        if all(map(is_number, row)) or (any(numeric) and not numbered_nodes and may_be_edge(row)):
            break
    if not any(numeric):
        return 0, False, True
    start = next((i for i, row in enumerate(rows[:MAX_TITLE_ROWS]) if may_be_edge(row)), 0)
    above = rows[start - 1] if start else []
    has_header = len(above) == width and not any(map(is_number, above))
    # Among names, a short first row may be a damaged edge rather than a title.
    return (start, has_header, False) if has_header or numbered_nodes else (0, False, False)


def _has_wanted_titles(row: list[str], options: Options) -> bool:
    wanted = {column for column in options.columns or () if isinstance(column, str)}
    return bool(wanted) and wanted <= set(row)


def _choose_columns(
    header: list[str] | None, numeric: list[bool], rows: list[list[str]], options: Options, where: str
) -> tuple[int, ...]:
    width = len(numeric)
    # R leaves the column of row names without a title, which shifts the others.
    by_title = options.columns is None or any(isinstance(column, str) for column in options.columns)
    if header and len(header) < width and by_title:
        raise ValueError(f"{where}: has {len(header)} titles for {width} columns; pass columns= by position from 0")
    if options.columns is not None:
        return tuple(find_columns("columns", options.columns, header, width, where))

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
