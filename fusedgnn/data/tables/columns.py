"""What an edge list's columns mean. Where the titles and the first rows allow two readings, that is an error."""

import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fusedgnn.data.files import excerpt
from fusedgnn.data.options import Options
from fusedgnn.data.tables import dates, titles

GEPHI_TYPES = ("directed", "undirected", "mutual")
_ROW_ID = re.compile("(?:edge|row|link|tx|transaction)?(?:id|index|no|nr|number)|row|")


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


def _are_times(texts: list[str]) -> bool:
    with suppress(ValueError):
        return dates.look_like_times(np.array(texts, float))
    return 2 * sum(map(dates.is_date, texts)) > len(texts)


def choose(
    header: list[str] | None, numeric: list[bool], rows: list[list[str]], options: Options, where: object
) -> Columns:
    width, names, found = len(numeric), [titles.normal(title) for title in header or ()], titles.roles(header or [])

    def sample(column: int) -> list[str]:
        return [row[column] for row in rows if column < len(row) and row[column]]

    by_title = options.columns is None or any(isinstance(column, str) for column in options.columns)
    if header and len(header) < width and by_title:
        raise ValueError(f"{where}: has {len(header)} titles for {width} columns; pass columns= by position from 0")
    times = titles.find("time", [] if options.time is None else [options.time], header, width, where)
    if options.columns is options.time is None and "time" in found and _are_times(sample(found["time"])):
        times = [found["time"]]
    features = tuple(titles.find("edge_features", options.edge_features or (), header, width, where))
    kinds = {text.lower() for text in sample(names.index("type"))} if "type" in names else set()
    is_gephis = kinds & {"directed", "undirected"} or ("type" in names and kinds <= {"mutual"})
    direction = names.index("type") if is_gephis else None

    # Untitled columns are a data frame's row numbers, or the empty margin of a sheet.
    used = [i for i in range(width) if (i < len(header) and not titles.is_untitled(header[i]) if header else sample(i))]
    used = [i for i in used if i not in (*times, *features)]
    quantity = [found["quantity"]] if found.get("quantity") in used and len(used) > 2 else []
    weight = [found["weight"]] if "weight" in found and found["weight"] not in times else quantity
    others, chosen = [i for i in used if i not in weight], []
    if options.columns is not None:
        chosen = titles.find("columns", options.columns, header, width, where)
    elif header and {"source", "target"} <= set(found):
        ends = [found["source"], found["target"]]
        rest = [i for i in others if i not in ends and not _ROW_ID.fullmatch(names[i])]
        is_export = is_gephis or any(map(titles.NEO4J_TITLE.fullmatch, header))  # These title a weight.
        # As in caller, callee, start, end: these titles also stand above the bounds of a period.
        has_rivals = len(rest) > 1 and not is_export and names[ends[0]] in ("start", "from")
        is_period = has_rivals and (
            names[ends[0]] == "start"
            or (rest[1] < ends[0] and titles.are_two_kinds(header[rest[0]], header[rest[1]]) is not None)
            or any(map(dates.is_date, sample(ends[0])))
        )
        if not is_period and (weight or is_export or not any(numeric[i] for i in rest)):
            chosen = ends + weight
    elif len(others) == 2:
        chosen = (
            others[::-1] if others[1] == found.get("source") or others[0] == found.get("target") else others
        ) + weight
    elif len(used) == 3 and numeric[used[2]] and all(re.fullmatch("(?:column)?[0-9]*", name) for name in names):
        chosen = used
    if not chosen:
        raise ValueError(
            f"{where}: cannot tell what the columns of {excerpt(' '.join(header or rows[0]))} mean; pass "
            "columns=(source, target) or columns=(source, target, weight), by title or by position from 0, "
            "and name others in time= or edge_features="
        )
    return Columns(tuple(chosen[:2]), next(iter(chosen[2:]), None), next(iter(times), None), features, direction)
