"""What a node table's columns of labels stand for: classes, values, or several labels for a node."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusedgnn.data import assembly, limits
from fusedgnn.data.files import excerpt
from fusedgnn.data.options import NodeOptions
from fusedgnn.data.tables import ids, numbers, titles
from fusedgnn.data.tables.cells import Cells

_FEW_CLASSES = 12  # Beyond this many, whole numbers may be ages, counts or prices.
_WHICH_KIND = "may be values to predict or classes; pass kind='values' or kind='classes'"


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
        present = [text for text in table.distinct(*columns)[1] if not numbers.looks_missing(text)]
        words = [text for text in present if not numbers.is_number(text)]
        if kind is None and words and all(map(numbers.is_measure, present)):
            raise table.error(words[0], columns, f"labels such as {excerpt(words[0])} {_WHICH_KIND}")
        if kind is None and words and 2 * len(words) < len(present):
            fix = f"pass unlabelled={excerpt(words[0])} if it marks a missing one, or kind='classes'"
            raise table.error(words[0], columns, f"the label {excerpt(words[0])} stands among numbers; {fix}")
        if words or kind == "multi-label":
            return _named(table, columns[0], options)
    values = numbers.read(table, columns, options, "label", "to choose the labels' column, pass columns=").T
    if mark is not None and re.fullmatch(r"-?[0-9]+(?:\.[0-9]*)?", mark):
        values[values == float(mark)] = np.nan
    if not (known := ~np.isnan(values)).any():
        raise ValueError(f"{table.path}: holds no labels")
    if is_single and kind in (None, "classes"):
        return _numbered(table, columns[0], values[:, 0], kind)

    is_answer = (values == 0) | (values == 1) | ~known
    is_one_hot = is_answer.all(axis=1) & ((values == 1).sum(axis=1) == known.any(axis=1))
    names = [table.title(column) for column in columns] if table.header and not is_single else None
    if kind == "classes" or (kind is None and is_one_hot.all()):
        table.refuse(~is_one_hot & (values != 0).any(axis=1), "classes need one column, or a single 1 in each row")
        return Labels(np.where((values == 1).any(axis=1), (values == 1).argmax(axis=1), -1), names)
    table.refuse(~is_answer & (kind == "multi-label"), "several labels need a 0 or a 1 in each column")
    return Labels(assembly.targets(table.float32(values)), names)


def _numbered(table: Cells, column: int, values: np.ndarray, kind: str | None) -> Labels:
    """One column of numbers. Classes keep their numbers wherever training can take them as they are."""
    distinct, codes = np.unique(values[known := ~np.isnan(values)], return_inverse=True)
    are_whole = (distinct == np.rint(distinct)).all() and (np.abs(distinct) < 2**53).all()
    if kind is None and not are_whole:
        return Labels(table.float32(values))
    if not are_whole:  # Codes such as 250.1 and 250.10, or those of 17 digits, differ only as text.
        cells, texts = table.distinct(column)
        spellings: dict[float, str] = {}
        for row in np.unique(cells, return_index=True)[1]:
            if known[row] and (other := spellings.setdefault(values[row], text := texts[cells[row]])) != text:
                fix = "write them alike if they are one class, or else start each label with a letter"
                raise table.error(text, [column], f"the labels {other!r} and {text!r} are equal as numbers; {fix}")
    if kind is None and distinct[0] < 0:
        fix = f"pass unlabelled='{distinct[0]:.0f}', kind='classes' or kind='values'"
        table.refuse(values == distinct[0], f"the label {distinct[0]:.0f} may mark a gap, a class or a value; {fix}")
    is_counted = distinct[0] <= 1 and distinct[-1] - distinct[0] < len(distinct) <= len(codes) // 4
    says_classes = not table.header or re.search("label|class|category|^y$", titles.normal(table.title(column)))
    if kind is None and len(distinct) > _FEW_CLASSES and not (is_counted and says_classes):
        raise ValueError(f"{table.path}: {len(distinct):,} different whole numbers among the labels {_WHICH_KIND}")
    classes, as_they_are = np.full(len(values), -1), are_whole and distinct[0] >= 0
    classes[known] = values[known] if as_they_are else codes
    return Labels(classes, None if as_they_are else [f"{value:.15g}" for value in distinct])


def _named(table: Cells, column: int, options: NodeOptions) -> Labels:
    """One column of text: a class, or with kind='multi-label' a list of labels."""
    (cells, distinct), are_sets = table.distinct(column), options.kind == "multi-label"
    names = ids.names(table, [column], pa.array(distinct, pa.string())).to_pylist()
    lists = {name: [part.strip() for part in re.split("[|;,]", name) if part.strip()] for name in names if name}
    if options.kind is None:
        if slip := ids.likely_slip(pa.array(lists, pa.string())):
            fix = "pass kind='classes' if it is a class of its own, or else correct it or name it in unlabelled="
            raise table.error(slip[0], [column], f"the label {slip[1]}; {fix}")
        for name in (name for name, parts in lists.items() if len(parts) > 1 and any(part in lists for part in parts)):
            fix = "pass kind='multi-label' or kind='classes'"
            raise table.error(name, [column], f"the label {excerpt(name)} may be a list or one class; {fix}")
    found = {part for parts in lists.values() for part in parts} if are_sets else lists
    if not (ordered := sorted(found, key=lambda name: (ids.integer(name) or 0, name))):  # 2 comes before 10.
        raise ValueError(f"{table.path}: holds no labels")
    position = {name: i for i, name in enumerate(ordered)}
    if not are_sets:
        return Labels(np.array([position.get(name, -1) for name in names])[cells], ordered)
    limits.check_memory(12 * len(cells) * len(ordered), table.path)
    answers = np.zeros((len(names), len(ordered)), np.float32)
    for row, name in zip(answers, names, strict=True):
        row[[position[part] for part in lists[name]] if name else ...] = 1 if name else np.nan
    return Labels(answers[cells], ordered, are_sets=True)
