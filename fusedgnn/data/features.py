"""A table's columns as float32 features, by an encoding that can be stored as JSON and applied to new rows.

    {"version": 1, "nodes": [COLUMN, ...], "edges": [COLUMN, ...], "id_column": TITLE}

A COLUMN has a "name", a "kind" ("number", "date" or "category"), for a category its "categories", and, unless it is
one-hot, the "fill" that stands for a missing value.
"""

import re
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch_geometric.data import Data

from fusedgnn.data import limits, spelling
from fusedgnn.data.files import excerpt, warn
from fusedgnn.data.options import TextOptions
from fusedgnn.data.tables import Cells

VERSION = 1
MAX_CATEGORIES = 100
_KINDS = ("number", "date", "category")
_DATE_TITLE = re.compile(
    r"(?i)date|(?<![a-z])(?:time|timestamp|day|when|since|born|dob|joined|opened|closed|created|updated)(?![a-z])"
    r"|[_ ](?:at|on)$"
)
_LEAK_SAMPLE = 5000


def kind_of(cells: Cells, column: int, date_format: str | None = None) -> str:
    kind = cells.columns[column].type
    if not pa.types.is_string(kind):
        return "date" if pa.types.is_date(kind) or pa.types.is_timestamp(kind) else "number"
    with suppress(pa.ArrowInvalid):
        if len(cells.columns[column][:1000].cast(pa.float64()).drop_null()):
            return "number"
    texts = [text for text in spelling.texts_of(cells, column)[1] if not spelling.looks_missing(text)][:1000]
    if texts and 2 * sum(spelling.is_date(text, date_format) for text in texts) >= len(texts):
        return "date"
    if all(text.lower() in spelling.ANSWERS or spelling.is_number(text) for text in texts):
        return "number"
    # A few words among numbers are a fault to report, not a reason to make a category of each number.
    return "number" if 2 * sum(map(spelling.is_number, texts)) >= len(texts) else "category"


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
        self.cells, self.positions, self.part = cells, columns, part
        self.is_new = options.feature_encoding is None
        self.columns = _stored(options.feature_encoding, part) if options.feature_encoding else self._describe(options)
        numeric = [i for i, column in enumerate(self.columns) if column["kind"] == "number"]
        fix = "correct it, or pass categories= for a column of categories" + ", or ignore=" * (part == "nodes")
        values = spelling.numbers(cells, [columns[i] for i in numeric], options, "feature", fix, np.float32)
        if len(numeric) < len(columns):
            values, numbers = np.empty((len(columns), len(cells)), np.float32), values
            values[numeric] = numbers
        for row, position, column in zip(values, columns, self.columns, strict=True):
            if column["kind"] == "date":
                row[:] = spelling.seconds(cells, position, options.date_format) / spelling.SECONDS_PER_DAY
            elif column["kind"] == "category":
                row[:] = self._categories(position, column)
        self.values = torch.from_numpy(values).t().contiguous().numpy()

    def _describe(self, options: TextOptions) -> list[dict[str, Any]]:
        cells, columns = self.cells, []
        chosen = spelling.find_columns(
            "categories", options.categories or (), cells.header, max(cells.columns) + 1, cells.path
        )
        for i in self.positions:
            kind = "category" if i in chosen else kind_of(cells, i, options.date_format)
            # Incomes have five digits too, so only the title can tell.
            if kind == "number" and _DATE_TITLE.search(cells.title(i)) and spelling.may_be_serials(cells, i):
                if options.date_format == spelling.SERIAL:
                    kind = "date"
                elif options.date_format != spelling.PLAIN_NUMBER:
                    spelling.warn_of_serials(cells, i)
            place = {} if cells.header and cells.header[i] else {"position": i}
            columns.append({"name": cells.title(i), "kind": kind} | place)
        return columns

    def _categories(self, position: int, column: dict[str, Any]) -> np.ndarray:
        """They are compared without regard to case, spacing and a final full stop."""
        codes, texts = spelling.texts_of(self.cells, position)
        spelling.refuse_stray_bytes(pa.array(texts, pa.string()), partial(self.cells.locate, columns=[position]))
        names = ["" if spelling.looks_missing(text) else spelling.folded(text).rstrip(".") for text in texts]
        counts: dict[str, int] = {}
        for name, count in zip(names, np.bincount(codes).tolist(), strict=True):
            counts |= {name: counts.get(name, 0) + count} if name else {}
        if self.is_new:
            usual = sorted(counts, key=lambda name: (-counts[name], name))[:MAX_CATEGORIES]
            column["categories"] = sorted(name for name in usual if counts[name] > (len(counts) > MAX_CATEGORIES))
        if others := sorted(counts.keys() - column["categories"]):
            warn(
                f"{self.cells.path}: in the column {column['name']!r}, {len(others):,} values, such as "
                f"{excerpt(others[0])}, are too rare or too new to be among its categories, and count as missing"
                + "; to leave it out, pass ignore="
                * (self.is_new and self.part == "nodes")
            )
        places = {name: i for i, name in enumerate(column["categories"])}
        return np.array([places.get(name, np.nan) for name in names])[codes]

    def finish(self, values: np.ndarray, data: Data, missing: str | None = None) -> np.ndarray:
        """The features of some rows of `values`, which are overwritten. `data` gets the encoding."""
        gaps = np.isnan(values)
        if self.is_new:
            np.copyto(values, 0, where=gaps)
            counts = len(values) - gaps.sum(axis=0)
            means = values.sum(axis=0, dtype=np.float64) / counts.clip(min=1) * (missing != "zeros")
            for column, count, mean in zip(self.columns, counts, means.tolist(), strict=True):
                if not count and missing is None and column["kind"] != "category":
                    fix = "pass ignore= to leave it out" if self.part == "nodes" else "take it out of edge_features="
                    raise ValueError(f"{self.cells.path}: the column {column['name']!r} has no value; {fix}")
                column |= {} if _is_one_hot(column) else {"fill": mean}
        else:
            for column, is_empty in zip(self.columns, gaps.all(axis=0) & (len(values) > 0), strict=True):
                if is_empty and column["kind"] != "category":
                    warn(f"{self.cells.path}: the column {column['name']!r} has no value, so all get the stored mean")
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

    def warn_of_leaks(self, values: np.ndarray, labels: np.ndarray) -> None:
        """A column gives the labels away if, in its order, they change far less often than in a random one."""
        if labels.ndim > 1:
            for column in labels.T[:8]:
                self.warn_of_leaks(values, column)
            return
        labelled = np.flatnonzero(~np.isnan(labels) if labels.dtype.kind == "f" else labels >= 0)
        rows = np.random.default_rng(0).permutation(labelled)[:_LEAK_SAMPLE]
        classes, ranks, counts = np.unique(labels[rows], return_inverse=True, return_counts=True)
        chance = 1 - ((counts / max(len(rows), 1)) ** 2).sum()
        for column, cells in (
            zip(self.columns, np.nan_to_num(values[rows].T, nan=-np.inf), strict=True) if len(classes) > 1 else ()
        ):
            order = np.argsort(cells, kind="stable")
            steps, same = np.diff(ranks[order]), cells[order][1:] == cells[order][:-1]
            # Equal values have equal labels, or else the labels rise or fall with the values.
            by_value = (
                same.mean() >= 0.5 and chance * same.sum() >= 1 and steps[same].astype(bool).mean() <= chance / 50
            )
            against = min((steps < 0).sum(), (steps > 0).sum())
            by_order = column["kind"] != "category" and chance * len(rows) >= 8 and against <= chance * len(rows) / 100
            if by_value or by_order:
                warn(
                    f"{self.cells.path}: the feature {column['name']!r} gives the label away, so scores will be too "
                    f"good; pass ignore={column['name']!r}, or name all features in columns="
                )
