"""What a node table's columns of labels stand for: classes, values, or several labels for a node."""

import re
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusedgnn.data import assembly, limits, spelling
from fusedgnn.data.files import excerpt
from fusedgnn.data.options import NodeOptions
from fusedgnn.data.tables import Cells

_LIST_MARKS = re.compile("[|;,]")
# Beyond this many, whole numbers that seldom repeat may be counts or prices rather than classes.
_FEW_CLASSES = 20


class Labels(NamedTuple):
    values: np.ndarray  # One row for each of the table's: int64 classes with -1, or float32 with NaN, for the missing.
    names: list[str] | None = None  # Of the classes, or of the columns.
    are_sets: bool = False  # A node may have several rows, and has the labels of them all.


def read(table: Cells, columns: list[int], options: NodeOptions) -> Labels:
    kind, is_single, mark = options.kind, len(columns) == 1, options.unlabelled
    spelled = {i: table.text(i) for i in columns if table.columns[i].type in (pa.string(), pa.bool_())}
    spelled = {i: text if mark is None else pc.if_else(pc.equal(text, mark), "", text) for i, text in spelled.items()}
    table = replace(table, columns=table.columns | spelled)
    if is_single and kind != "values" and (spelled or (table.header and kind == "multi-label")):
        present = [text for text in spelling.texts_of(table, *columns)[1] if not spelling.looks_missing(text)]
        words = [text for text in present if not spelling.is_number(text)]
        if kind is None and words and 2 * len(words) < len(present):
            raise ValueError(
                f"{table.locate(words[0], columns, False)}: the label {excerpt(words[0])} stands among numbers; "
                f"pass unlabelled={excerpt(words[0])} if it marks a missing one, or kind='classes'"
            )
        if words or kind == "multi-label":
            return _named(table, columns[0], options)
    values = spelling.numbers(table, columns, options, "label", "to choose the labels' column, pass columns=").T
    if mark is not None and re.fullmatch(r"-?[0-9]+(?:\.[0-9]*)?", mark):
        values[values == float(mark)] = np.nan
    known = ~np.isnan(values)
    if not known.any():
        raise ValueError(f"{table.path}: holds no labels")
    if is_single and kind in (None, "classes"):
        return _numbered(table, values[:, 0], kind)

    is_answer = (values == 0) | (values == 1) | ~known
    is_one_hot = is_answer.all(axis=1) & ((values == 1).sum(axis=1) == known.any(axis=1))
    names = [table.title(column) for column in columns] if table.header and not is_single else None
    if kind == "classes" or (kind is None and is_one_hot.all()):
        table.refuse(~is_one_hot & (values != 0).any(axis=1), "classes need one column, or a single 1 in each row")
        return Labels(np.where((values == 1).any(axis=1), (values == 1).argmax(axis=1), -1), names)
    if kind == "multi-label":
        table.refuse(~is_answer, "several labels need a 0 or a 1 in each column")
    return Labels(assembly.targets(table.float32(values)), names)


def _numbered(table: Cells, values: np.ndarray, kind: str | None) -> Labels:
    """One column of numbers. Classes keep their numbers wherever training can take them as they are."""
    known = ~np.isnan(values)
    distinct, codes = np.unique(values[known], return_inverse=True)
    are_whole = (distinct == np.rint(distinct)).all() and (np.abs(distinct) < 2**53).all()
    if kind is None and not are_whole:
        return Labels(table.float32(values))
    if kind is None and distinct[0] < 0:
        where = table.where(int((values == distinct[0]).argmax()))
        raise ValueError(
            f"{where}: the label {distinct[0]:.0f} may mark a missing one, "
            f"a class or a value to predict; pass unlabelled='{distinct[0]:.0f}', kind='classes' or kind='values'"
        )
    if kind is None and len(distinct) > max(_FEW_CLASSES, len(codes) // 4):
        raise ValueError(
            f"{table.path}: {len(distinct):,} different whole numbers among {len(codes):,} labels may be "
            "values to predict or classes; pass kind='values' or kind='classes'"
        )
    classes, as_they_are = np.full(len(values), -1), are_whole and distinct[0] >= 0
    classes[known] = values[known] if as_they_are else codes
    return Labels(classes, None if as_they_are else [f"{value:.15g}" for value in distinct])


def _named(table: Cells, column: int, options: NodeOptions) -> Labels:
    """One column of text: a class, or with kind='multi-label' a list of labels."""
    (cells, distinct), locate = spelling.texts_of(table, column), partial(table.locate, columns=[column], titled=False)
    texts = pa.array(filter(None, distinct), pa.string())
    normal = spelling.parse_names(texts, locate)
    names = dict(zip(texts.to_pylist(), normal.to_pylist(), strict=True))
    if options.kind is None:
        fix = "pass kind='classes' if it is a class of its own, or else correct it or name it in unlabelled="
        spelling.refuse_likely_slips(texts, normal, locate, "label", fix, stray=".")
        for text in names:
            if len(parts := _members(text)) > 1 and any(part in names for part in parts):
                raise ValueError(
                    f"{locate(text)}: the label {excerpt(text)} may be a list or one class; "
                    "pass kind='multi-label' or kind='classes'"
                )
    are_sets = options.kind == "multi-label"
    members = {text: _members(name) if are_sets else [name] for text, name in names.items()}
    ordered = sorted({name for parts in members.values() for name in parts}, key=_natural_order)
    if not ordered:
        raise ValueError(f"{table.path}: holds no labels")
    position = {name: i for i, name in enumerate(ordered)}
    if not are_sets:
        return Labels(np.array([position.get(names.get(text, ""), -1) for text in distinct])[cells], ordered)
    limits.check_memory(12 * len(cells) * len(ordered), table.path)
    answers = np.full((len(distinct), len(ordered)), np.nan, np.float32)
    for row, text in zip(answers, distinct, strict=True):
        if text in members:
            row[:] = 0
            row[[position[name] for name in members[text]]] = 1
    return Labels(answers[cells], ordered, are_sets=True)


def _members(text: str) -> list[str]:
    return [part.strip() for part in _LIST_MARKS.split(text) if part.strip()]


def _natural_order(name: str) -> tuple[int, str]:
    """Labels that are numbers come in their order: 2 before 10."""
    return spelling.integer(name) or 0, name
