"""A table's columns as float32 features, by an encoding that can be stored as JSON and applied to new rows.

    {"version": 1, "nodes": [COLUMN, ...], "edges": [COLUMN, ...], "id_column": TITLE}

A COLUMN has a "name", a "kind" ("number", "date" or "category"), for a category its "categories", and, unless it is
one-hot, the "fill" that stands for a missing value.
"""

import re
from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch_geometric.data import Data

from fusedgnn.data import limits
from fusedgnn.data.files import excerpt
from fusedgnn.data.options import TextOptions
from fusedgnn.data.tables import dates, ids, numbers, titles
from fusedgnn.data.tables.cells import Cells

VERSION = 1
MAX_CATEGORIES = 100
_KINDS = ("number", "date", "category")
_DATE_TITLE = re.compile(
    r"(?i)date|(?<![a-z])(?:time|timestamp|day|when|since|born|dob|joined|opened|closed|created|updated)(?![a-z])"
    r"|[_ ](?:at|on)$"
)
_LEAK_SAMPLE = 5000


def kind_of(cells: Cells, column: int, date_format: str | None = None) -> str:
    if not pa.types.is_string(kind := cells.columns[column].type):
        return "date" if pa.types.is_date(kind) or pa.types.is_timestamp(kind) else "number"
    with suppress(pa.ArrowInvalid):
        if len(cells.columns[column][:1000].cast(pa.float64()).drop_null()):
            return "number"
    texts = [text for text in cells.distinct(column)[1] if not numbers.looks_missing(text)][:1000]
    if texts and 2 * sum(dates.is_date(text, date_format) for text in texts) >= len(texts):
        return "date"
    # A few words among numbers are a fault to report, not a reason to make a category of each number.
    count, answers = sum(map(numbers.is_measure, texts)), sum(text.lower() in numbers.ANSWERS for text in texts)
    return "number" if 2 * count >= len(texts) or count + answers == len(texts) else "category"


def _is_one_hot(column: dict[str, Any]) -> bool:
    """Two categories need only one feature."""
    return column["kind"] == "category" and len(column["categories"]) != 2


def _stored(encoding: dict[str, Any], part: str) -> list[dict[str, Any]]:
    if encoding.get("version") != VERSION:
        raise ValueError(f"feature_encoding has version {encoding.get('version')!r}; this fusedgnn reads {VERSION}")
    with suppress(KeyError, TypeError):
        columns = [dict(column) for column in encoding.get(part, ())]
        are_known = all(isinstance(column["name"], str) and column["kind"] in _KINDS for column in columns)
        if are_known and all(_is_one_hot(column) or np.isfinite(column["fill"]) for column in columns):
            return columns
    raise ValueError(f"feature_encoding is damaged: its {part!r} are not a list of encoded columns")


def stored_names(encoding: dict[str, Any] | None, part: str) -> list[int | str] | None:
    """The columns that a stored encoding reads. One without a title goes by its position."""
    return None if encoding is None else [column.get("position", column["name"]) for column in _stored(encoding, part)]


class Encoder:
    """`values` has a number for each cell: NaN if missing, days since 1970 for a date, a category's position."""

    def __init__(self, cells: Cells, columns: list[int], options: TextOptions, part: str) -> None:
        self.cells, self.part, self.is_new = cells, part, options.feature_encoding is None
        self.notes: list[str] = []
        chosen = cells.find("categories", options.categories or ())
        self.columns = [self._describe(i, i in chosen, options.date_format) for i in columns] if self.is_new else []
        self.columns += _stored(options.feature_encoding, part) if options.feature_encoding else []
        numeric = [i for i, column in enumerate(self.columns) if column["kind"] == "number"]
        fix = "correct it, or pass categories= for a column of categories" + (", or ignore=" if part == "nodes" else "")
        values = numbers.read(cells, [columns[i] for i in numeric], options, "feature", fix, np.float32)
        if len(numeric) < len(columns):
            values, read = np.empty((len(columns), len(cells)), np.float32), values
            values[numeric] = read
        for row, position, column in zip(values, columns, self.columns, strict=True):
            if column["kind"] == "date":
                row[:] = dates.seconds(cells, position, options.date_format) / dates.SECONDS_PER_DAY
            elif column["kind"] == "category":
                row[:] = self._categories(position, column)
        self.values = torch.from_numpy(values).t().contiguous().numpy()

    def _describe(self, i: int, is_category: bool, date_format: str | None) -> dict[str, Any]:
        cells, kind = self.cells, "category" if is_category else kind_of(self.cells, i, date_format)
        # Incomes have five digits too, so only the title can tell.
        if kind == "number" and _DATE_TITLE.search(cells.title(i)) and dates.are_serials(cells, i, date_format):
            kind = "date"
        return {"name": cells.title(i), "kind": kind} | ({} if cells.header and cells.header[i] else {"position": i})

    def _categories(self, position: int, column: dict[str, Any]) -> np.ndarray:
        """They are compared without regard to case, spacing and a final full stop. "None" and "NA" are categories."""
        codes, texts = self.cells.distinct(position)
        texts = ids.names(self.cells, [position], pa.array(texts, pa.string())).to_pylist()
        names, counts = [ids.folded(text).rstrip(".") for text in texts], Counter[str]()
        for name, count in zip(names, np.bincount(codes).tolist(), strict=True):
            if name in ("none", "na") or not numbers.looks_missing(name):
                counts[name] += count
        if self.is_new:
            usual = sorted(counts, key=lambda name: (-counts[name], name))[:MAX_CATEGORIES]
            column["categories"] = sorted(name for name in usual if counts[name] > (len(counts) > MAX_CATEGORIES))
        if others := counts.keys() - column["categories"]:
            self.notes.append(f"{column['name']} has no category for {titles.listing(map(excerpt, sorted(others)))}")
        places = {name: i for i, name in enumerate(column["categories"])}
        return np.array([places.get(name, np.nan) for name in names])[codes]

    def finish(self, values: np.ndarray, data: Data, missing: str | None = None) -> np.ndarray:
        """The features of some rows of `values`, which are overwritten. `data` gets the encoding."""
        np.copyto(values, 0, where=(gaps := np.isnan(values)))
        counts = len(values) - gaps.sum(axis=0)
        means = values.sum(axis=0, dtype=np.float64) / counts.clip(min=1) * (missing != "zeros")
        for column, count, mean in zip(self.columns, counts, means.tolist(), strict=True):
            may_be_empty = column["kind"] == "category" and (self.is_new or self.part == "edges")
            if len(values) and not count and missing is None and not may_be_empty:
                fix = "pass ignore= to leave it out" if self.is_new else "if that is right, pass missing='mean'"
                fix = fix if self.part == "nodes" else "fill it in, or train without it in edge_features="
                known = "" if self.is_new else " that the stored encoding knows"
                raise ValueError(f"{self.cells.path}: the column {column['name']!r} has no value{known}; {fix}")
            column |= {"fill": mean} if self.is_new and not _is_one_hot(column) else {}
        np.copyto(values, np.array([column.get("fill", -1) for column in self.columns], np.float32), where=gaps)
        data.feature_encoding = data.get("feature_encoding", {"version": VERSION}) | {self.part: self.columns}
        if not any(map(_is_one_hot, self.columns)):
            return values
        limits.check_memory(8 * len(values) * sum(len(c.get("categories", "1")) for c in self.columns), self.cells.path)
        parts = [
            row[:, None] == np.arange(len(column["categories"])) if _is_one_hot(column) else row[:, None]
            for row, column in zip(values.T, self.columns, strict=True)
        ]
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def refuse_leaks(self, values: np.ndarray, labels: np.ndarray) -> None:
        """A column gives the labels away if, in its order, they change far less often than in a random one."""
        labelled = np.flatnonzero(~np.isnan(labels) if labels.dtype.kind == "f" else labels >= 0)
        rows = np.random.default_rng(0).permutation(labelled)[:_LEAK_SAMPLE]
        _, ranks, counts = np.unique(labels[rows], return_inverse=True, return_counts=True)
        chance = 1 - ((counts / max(len(rows), 1)) ** 2).sum()
        if chance * len(rows) < 10:  # With fewer changes to expect, a column could match them by chance.
            return
        for column, cells in zip(self.columns, np.nan_to_num(values[rows].T, nan=-np.inf), strict=True):
            order = np.argsort(cells, kind="stable")
            steps, same = np.diff(ranks[order]), cells[order][1:] == cells[order][:-1]
            # Equal values have equal labels, or else the labels rise or fall with the values.
            by_value = same.mean() >= 0.5 and steps[same].astype(bool).mean() <= chance / 50
            against = min((steps < 0).sum(), (steps > 0).sum())
            if by_value or (column["kind"] != "category" and against <= chance * len(rows) / 100):
                raise ValueError(
                    f"{self.cells.path}: the feature {column['name']!r} gives the label away; pass "
                    f"ignore={column['name']!r}, or if it is known before the label is, name all features in columns="
                )
