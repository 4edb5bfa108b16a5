"""What an edge list's columns mean. Where the titles and the first rows allow two readings, that is an error."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fusedgnn.data.options import Options
from fusedgnn.data.tables import dates, titles
from fusedgnn.data.tables.cells import Cells
from fusedgnn.data.tables.dates import is_date
from fusedgnn.data.tables.numbers import is_number

GEPHI_TYPES = ("directed", "undirected", "mutual")
_ROW_ID = re.compile("(?:edge|row|link|tx|transaction)?(?:id|index|no|nr|number)|row|")


class Columns(NamedTuple):
    """Positions."""

    ends: tuple[int, ...]
    weight: int | None = None
    time: int | None = None
    features: tuple[int, ...] = ()
    direction: int | None = None  # Gephi's Type.


def _first_texts(cells: Cells, column: int) -> list[str]:
    return [str(value) for value in cells.columns[column][:200].to_pylist() if value not in (None, "")]


def _mostly(test: Callable[[str], bool], cells: Cells, column: int) -> bool:
    return 2 * sum(map(test, texts := _first_texts(cells, column))) > len(texts)


def _is_time(text: str) -> bool:
    is_count = re.fullmatch(r"[0-9]+\.?[0-9]*", text) and dates.look_like_times(np.array([text], float))
    return bool(is_count or dates.SERIAL_DATE.fullmatch(text) or is_date(text))


def choose(cells: Cells, options: Options) -> Columns:
    header, found = cells.header or [], titles.roles(cells.header or [])
    where, names = cells.path, list(map(titles.normal, header))
    if options.columns is not None and len(options.columns) not in (2, 3):
        raise ValueError(f"columns must be two or three titles or positions from 0, not {options.columns!r}")
    if 0 < len(header) < len(cells.columns) and any(isinstance(each, str) for each in options.columns or [""]):
        raise ValueError(
            f"{where}: has {len(header)} titles for {len(cells.columns)} columns; pass columns= by position"
        )
    times = cells.find("time", [] if options.time is None else [options.time])
    if options.columns is options.time is None and "time" in found and _mostly(_is_time, cells, found["time"]):
        times = [found["time"]]
    features = tuple(cells.find("edge_features", options.edge_features or ()))
    kinds = {text.lower() for text in _first_texts(cells, names.index("type"))} if "type" in names else {"none"}
    direction = names.index("type") if kinds & {"directed", "undirected"} or kinds <= {"mutual"} else None

    used = [i for i in cells.filled() if i not in (*times, *features)]
    quantity = [found["quantity"]] if found.get("quantity") in used and len(used) > 2 else []
    weight = [found["weight"]] if "weight" in found and found["weight"] not in times else quantity
    others, chosen = [i for i in used if i not in weight], []
    if options.columns is not None:
        chosen = cells.find("columns", options.columns)
    elif {"source", "target"} <= set(found):
        ends = [found["source"], found["target"]]
        rest = [i for i in others if i not in ends and not _ROW_ID.fullmatch(names[i])]
        is_export = direction is not None or any(map(titles.NEO4J_TITLE.fullmatch, header))  # These title a weight.
        # As in "caller, callee, start, end", some titles also stand above the bounds of a period.
        has_pair = len(rest) > 1 and rest[1] < ends[0] and titles.are_two_kinds(*map(cells.title, rest[:2])) is not None
        is_period = names[ends[0]] == "start" or (
            names[ends[0]] == "from" and (has_pair or _mostly(is_date, cells, ends[0]))
        )
        is_clear = weight or is_export or not any(_mostly(is_number, cells, i) for i in rest)
        chosen = ends + weight if is_clear and not (is_period and len(rest) > 1) else []
    elif len(others) == 2 or (len(others) > 2 and titles.are_two_kinds(*map(cells.title, others[:2]))):
        ends = others[1::-1] if others[1] == found.get("source") or others[0] == found.get("target") else others[:2]
        is_item_first = options.bipartite is None and titles.acts_on(*map(cells.title, ends[::-1]))
        chosen = [] if is_item_first else ends + weight  # Recommendations are for the sources.
    elif len(used) == 3 and all(re.fullmatch("(?:column)?[0-9]*", name) for name in names):
        chosen = used if _mostly(is_number, cells, used[2]) else []
    if not chosen:
        problem = f"cannot tell what the columns {titles.listing(map(cells.title, used))} mean"
        fix = "pass columns=(source, target) or columns=(source, target, weight), by title or by position from 0"
        raise ValueError(f"{where}: {problem}; {fix}, and name others in time= or edge_features=")
    return Columns(tuple(chosen[:2]), next(iter(chosen[2:]), None), next(iter(times), None), features, direction)
