"""What the cells of a node table stand for: features, or labels of one kind or another."""

import re
from typing import NamedTuple

import numpy as np

from fusedgnn.data import assembly, limits, spelling
from fusedgnn.data.files import excerpt
from fusedgnn.data.node_table import NodeTable
from fusedgnn.data.options import NodeOptions
from fusedgnn.data.rows import is_number

_ANSWERS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_LIST_MARKS = re.compile("[|;,]")
# Beyond this many, whole numbers that seldom repeat may be counts or prices rather than classes.
_FEW_CLASSES = 20


class Labels(NamedTuple):
    values: np.ndarray  # One row for each of the table's: int64 classes with -1, or float32 with NaN, for the missing.
    names: list[str] | None = None  # Of the classes, or of the columns.
    are_sets: bool = False  # A node may have several rows, and has the labels of them all.


def features(table: NodeTable, options: NodeOptions) -> np.ndarray:
    """float32, with NaN for an empty cell."""
    return _float32(table, _numbers(table, options, "feature", "to leave its column out, pass ignore="))


def labels(table: NodeTable, options: NodeOptions) -> Labels:
    kind, is_single = options.kind, len(table.columns) == 1
    if is_single and table.texts is not None and kind != "values":
        present = [text for text in table.texts if text != options.unlabelled and not spelling.looks_missing(text)]
        words = [text for text in present if not is_number(text)]
        if kind is None and words and 2 * len(words) < len(present):
            raise ValueError(
                f"{table.locate(words[0])}: the label {excerpt(words[0])} stands among numbers; "
                f"pass unlabelled={excerpt(words[0])} if it marks a missing one, or kind='classes'"
            )
        if words or kind == "multi-label":
            return _named(table, options)
    values = _numbers(table, options, "label", "to choose the labels' column, pass columns=")
    known = ~np.isnan(values)
    if not known.any():
        raise ValueError(f"{table.cells.path}: holds no labels")
    if is_single and kind in (None, "classes"):
        return _numbered(table, values[:, 0], kind)

    is_answer = (values == 0) | (values == 1) | ~known
    is_one_hot = is_answer.all(axis=1) & ((values == 1).sum(axis=1) == known.any(axis=1))
    names = [table.title(column) for column in range(values.shape[1])] if table.header and not is_single else None
    if kind == "classes" or (kind is None and is_one_hot.all()):
        table.cells.refuse(
            ~is_one_hot & (values != 0).any(axis=1), "classes need one column, or a single 1 in each row"
        )
        return Labels(np.where((values == 1).any(axis=1), (values == 1).argmax(axis=1), -1), names)
    if kind == "multi-label":
        table.cells.refuse(~is_answer, "several labels need a 0 or a 1 in each column")
    return Labels(assembly.targets(_float32(table, values)), names)


def _float32(table: NodeTable, values: np.ndarray) -> np.ndarray:
    table.cells.refuse(np.isinf(values), "a value is infinite or too large")
    return table.cells.float32(values)


def _numbers(table: NodeTable, options: NodeOptions, what: str, fix: str) -> np.ndarray:
    if table.texts is None:
        values = table.cells.rows
    else:
        is_present = [text != options.unlabelled and not spelling.looks_missing(text) for text in table.texts]
        texts = [_ANSWERS.get(text.lower(), text) for text, kept in zip(table.texts, is_present, strict=True) if kept]
        distinct = np.full(len(is_present), np.nan)
        distinct[is_present] = spelling.parse_numbers(texts, options.decimal, table.delimiter, table.locate, what, fix)
        values = distinct[table.cells.rows]
    if options.unlabelled is not None and re.fullmatch(r"-?[0-9]+(?:\.[0-9]*)?", options.unlabelled):
        return np.where(values == float(options.unlabelled), np.nan, values)
    return values


def _numbered(table: NodeTable, values: np.ndarray, kind: str | None) -> Labels:
    """One column of numbers. Classes keep their numbers wherever training can take them as they are."""
    known = ~np.isnan(values)
    values = values.astype(np.float64)
    table.cells.refuse(np.isinf(values), "a value is infinite or too large")
    distinct, codes = np.unique(values[known], return_inverse=True)
    are_whole = (distinct == np.rint(distinct)).all() and (np.abs(distinct) < 2**53).all()
    if kind is None and not are_whole:
        return Labels(_float32(table, values))
    if kind is None and distinct[0] < 0:
        where = table.where(int((values == distinct[0]).argmax()))
        raise ValueError(
            f"{where}: the label {distinct[0]:.0f} may mark a missing one, "
            f"a class or a value to predict; pass unlabelled='{distinct[0]:.0f}', kind='classes' or kind='values'"
        )
    if kind is None and len(distinct) > max(_FEW_CLASSES, len(codes) // 4):
        raise ValueError(
            f"{table.cells.path}: {len(distinct):,} different whole numbers among {len(codes):,} labels may be "
            "values to predict or classes; pass kind='values' or kind='classes'"
        )
    classes, as_they_are = np.full(len(values), -1), are_whole and distinct[0] >= 0
    classes[known] = values[known] if as_they_are else codes
    return Labels(classes, None if as_they_are else [f"{value:.15g}" for value in distinct])


def _named(table: NodeTable, options: NodeOptions) -> Labels:
    """One column of text: a class, or with kind='multi-label' a list of labels."""
    texts = [text for text in table.texts or () if text and text != options.unlabelled]
    names = dict(zip(texts, spelling.parse_names(texts, table.locate), strict=True))
    if options.kind is None:
        fix = "pass kind='classes' if it is a class of its own, or else correct it or name it in unlabelled="
        spelling.refuse_likely_slips(texts, list(names.values()), table.locate, "label", fix, stray=".")
        for text in texts:
            if len(parts := _members(text)) > 1 and any(part in names for part in parts):
                raise ValueError(
                    f"{table.locate(text)}: the label {excerpt(text)} may be a list or one class; "
                    "pass kind='multi-label' or kind='classes'"
                )
    are_sets = options.kind == "multi-label"
    members = {text: _members(name) if are_sets else [name] for text, name in names.items()}
    ordered = sorted({name for parts in members.values() for name in parts}, key=_natural_order)
    if not ordered:
        raise ValueError(f"{table.cells.path}: holds no labels")
    position, cells = {name: i for i, name in enumerate(ordered)}, table.cells.rows[:, 0]
    if not are_sets:
        return Labels(np.array([position.get(names.get(text, ""), -1) for text in table.texts or ()])[cells], ordered)
    limits.check_memory(12 * len(cells) * len(ordered), table.cells.path)
    answers = np.full((len(table.texts or ()), len(ordered)), np.nan, np.float32)
    for row, text in zip(answers, table.texts or (), strict=True):
        if text in members:
            row[:] = 0
            row[[position[name] for name in members[text]]] = 1
    return Labels(answers[cells], ordered, are_sets=True)


def _members(text: str) -> list[str]:
    return [part.strip() for part in _LIST_MARKS.split(text) if part.strip()]


def _natural_order(name: str) -> tuple[int, str]:
    """Labels that are numbers come in their order: 2 before 10."""
    return spelling.integer(name) or 0, name
