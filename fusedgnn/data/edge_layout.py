"""Working out where an edge list's rows start, and what its columns mean.

The first rows decide. Where they allow two readings, the error names the option that settles it.
"""

import re
from typing import NamedTuple

from fusedgnn.data.files import at, excerpt
from fusedgnn.data.options import Options
from fusedgnn.data.spelling import NEO4J_TITLE, find_columns, has_titles, is_number, is_untitled, normal_title
from fusedgnn.data.text import MAX_TITLE_ROWS, Layout, TextFile, usual_width

_OF_NODE = "(?:node|vertex)?(?:id|name|index|ip)?"
_ROLES = {
    "source": re.compile(rf"(?:source|src|from|start|origin){_OF_NODE}|u|(?:node|id)[1a]"),
    "target": re.compile(rf"(?:target|dst|dest|destination|to|end){_OF_NODE}|v|(?:node|id)[2b]"),
    "weight": re.compile(r"(?:edge)?(?:weights?|w|value)"),
}
# Single letters and words like these are also ordinary names of nodes.
_WEAK_TITLES = {"u", "v", "start", "end", "node1", "node2", "nodea", "nodeb", "id1", "id2", "ida", "idb"}
GEPHI_TYPES = ("directed", "undirected", "mutual")


class Columns(NamedTuple):
    """Positions."""

    ends: tuple[int, ...]
    weight: int | None = None
    time: int | None = None
    features: tuple[int, ...] = ()
    direction: int | None = None  # Gephi's Type.

    @property
    def used(self) -> set[int]:
        return {i for i in (*self.ends, self.weight, self.time, *self.features, self.direction) if i is not None}


def detect(file: TextFile, options: Options) -> tuple[Layout, list[bool], bool]:
    """Also which columns hold numbers, and whether only the rest of the file can tell the first row from titles."""
    (numbers, lines, _), (delimiter, rows, body) = file.top, file.sample()
    width = usual_width(rows[body])
    if width < 2:
        raise ValueError(
            f"{at(file.path, numbers[body][0])}: expected a source and a target, found {excerpt(lines[body][0])}; "
            "if another character separates them, pass delimiter="
        )
    full = [row for row in rows[body] if len(row) == width]
    numeric = [2 * sum(is_number(row[column]) for row in full) > len(full) for column in range(width)]
    # R leaves the column of row names without a title.
    is_from_r = lines[0].startswith('"') and len(rows[0]) == width - 1 > 1 and not any(map(is_number, rows[0]))
    if is_from_r and numeric[0] and all(line.startswith('"') for line in lines[1:]):
        rows[0] = ["", *rows[0]] if len({row[0] for row in rows}) == len(rows) else rows[0]

    start, has_header, in_doubt = _find_start(rows, width, numeric, options)
    header = rows[start - 1] if has_header else None
    if header is None and options.header is None:
        header = file.commented_header(
            delimiter, width, lambda row: {"source", "target"} <= set(roles(row)) or _is_expected(row, options)
        )
    width = max(width, len(header or ()))
    skip = numbers[start - 1] if has_header else numbers[start] - 1
    return Layout(delimiter, width, header, skip, rows[start:]), numeric + [False] * (width - len(numeric)), in_doubt


def roles(header: list[str]) -> dict[str, int]:
    """The columns whose titles say what they hold. A role that two titles claim stays open."""
    found: dict[str, int] = {}
    for role, words in _ROLES.items():
        claims = [i for i, title in enumerate(header) if words.fullmatch(normal_title(title))]
        claims = [i for i in claims if NEO4J_TITLE.fullmatch(header[i])] or claims
        claims = [i for i in claims if not normal_title(header[i]).endswith("ip")] or claims
        found |= {role: claims[0]} if len(claims) == 1 else {}
    return found


def _is_expected(row: list[str], options: Options) -> bool:
    return has_titles(row, [*(options.columns or ()), options.time, *(options.edge_features or ())])


def _find_start(rows: list[list[str]], width: int, numeric: list[bool], options: Options) -> tuple[int, bool, bool]:
    """The index of the first edge's row, whether the row above is a header, and whether the first row might be one."""
    if options.header is not None:
        return int(options.header), options.header, False
    for i, row in enumerate(rows[:MAX_TITLE_ROWS]):
        if _is_expected(row, options):
            return i + 1, True, False
    if width > 2 and rows[0] == ["", *map(str, range(width - 1))] and rows[-1][0]:  # pandas' default titles.
        return 1, True, False
    ends = (options.columns or (0, 1))[:2]
    numbered_nodes = all(numeric[column] for column in ends if isinstance(column, int) and column < width)

    def may_be_edge(row: list[str]) -> bool:
        if numbered_nodes:
            return is_number(row[0]) or (len(row) == width and any(map(is_number, row)))
        return len(row) == width and all(is_number(field) for field, rule in zip(row, numeric, strict=True) if rule)

    for i, row in enumerate(rows[:MAX_TITLE_ROWS]):
        found = roles(row)
        if {"source", "target"} <= set(found) and not any(map(is_number, row)):
            weak = {normal_title(row[found[end]]) for end in ("source", "target")} & _WEAK_TITLES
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


def choose_columns(
    header: list[str] | None, numeric: list[bool], rows: list[list[str]], options: Options, where: object
) -> Columns:
    width, titles = len(numeric), [normal_title(title) for title in header or ()]
    by_title = options.columns is None or any(isinstance(column, str) for column in options.columns)
    if header and len(header) < width and by_title:
        raise ValueError(f"{where}: has {len(header)} titles for {width} columns; pass columns= by position from 0")
    times = find_columns("time", [] if options.time is None else [options.time], header, width, where)
    features = tuple(find_columns("edge_features", options.edge_features or (), header, width, where))
    direction = titles.index("type") if "type" in titles else None
    kinds = {"".join(row[direction:][:1]).lower() for row in rows}
    if not (kinds & {"directed", "undirected"} or kinds <= {*GEPHI_TYPES, ""}):
        direction = None

    # Untitled columns are a data frame's row numbers, or the empty margin of a sheet.
    used = [i for i in range(width) if any(i < len(row) and row[i] for row in ([header] if header else rows))]
    used = [i for i in used if i not in (*times, *features) and not (header and is_untitled(header[i]))]
    found = roles(header or [])
    weight = [found["weight"]] if "weight" in found and found["weight"] not in times else []
    others, chosen = [i for i in used if i not in weight], []
    if options.columns is not None:
        chosen = find_columns("columns", options.columns, header, width, where)
    elif {"source", "target"} <= set(found):
        ends = [found["source"], found["target"]]
        is_export = direction is not None or any(map(NEO4J_TITLE.fullmatch, header or ()))  # These title a weight.
        if weight or is_export or not any(numeric[i] for i in others if i not in ends):
            chosen = ends + weight
    elif len(others) == 2:
        swapped = found.get("source") == others[1] or found.get("target") == others[0]
        chosen = (others[::-1] if swapped else others) + weight
    elif len(used) == 3 and numeric[used[2]] and all(re.fullmatch("(?:column)?[0-9]*", title) for title in titles):
        chosen = used
    if not chosen:
        raise ValueError(
            f"{where}: cannot tell what the columns of {excerpt(' '.join(header or rows[0]))} mean; pass "
            "columns=(source, target) or columns=(source, target, weight), by title or by position from 0, "
            "and name others in time= or edge_features="
        )
    return Columns(tuple(chosen[:2]), next(iter(chosen[2:]), None), next(iter(times), None), features, direction)
