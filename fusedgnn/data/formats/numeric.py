"""Plain tables of numbers, as Matrix Market and the public data sets have them."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from fusedgnn.data.files import at, excerpt
from fusedgnn.data.options import TextOptions
from fusedgnn.data.tables.cells import Located
from fusedgnn.data.tables.text import Layout, TextFile

_FORMS = {True: r"[-+]?[0-9]{1,18}", False: r"(?i)[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf)"}


@dataclass(frozen=True)
class Table(Located):
    rows: np.ndarray


def read(path: Path, dtype: DTypeLike, layout: Layout, has_gaps: bool = False) -> Table:
    """A matrix. With `has_gaps`, an empty field is NaN."""
    is_whole, lines, blocks = np.dtype(dtype).kind == "i", [], [np.empty((0, layout.width), dtype)]
    file = TextFile(path, TextOptions(comments="#%"), blank="")
    for numbers, columns in file.batches(layout, layout.width, "is it damaged?"):
        texts = pc.ascii_ltrim(pa.concat_arrays(columns), "+")
        texts = pc.if_else(pc.equal(texts, ""), "nan", texts) if has_gaps else texts
        try:
            values = texts.cast("i8" if is_whole else "f8")
        except pa.ArrowInvalid:
            odd = next((i for i, text in enumerate(texts.to_pylist()) if not re.fullmatch(_FORMS[is_whole], text)), 0)
            expected = f"expected a {'whole ' * is_whole}number, found {excerpt(texts[odd].as_py())}"
            raise ValueError(f"{at(path, numbers[odd % len(numbers)])}: {expected}") from None
        with np.errstate(over="ignore"):
            blocks.append(values.to_numpy().reshape(layout.width, -1).T.astype(dtype, order="C"))
        lines.append(numbers)
    return Table(path, lines, np.concatenate(blocks))


def read_integers(path: Path, width: int = 1) -> Table:
    """Comma-separated whole numbers: a vector for a width of 1, else a matrix."""
    table = read(path, np.int64, Layout(",", width))
    return Table(path, table.line_numbers, table.rows[:, 0]) if width == 1 else table


def read_matrix(path: Path, dtype: DTypeLike, length: int, what: str, has_gaps: bool = False) -> Table:
    """Comma-separated numbers, one row for each of `length` things."""
    first = next((row.line for row in TextFile(path, TextOptions(), blank="").rows()), "")
    table = read(path, dtype, Layout(",", first.count(",") + 1), has_gaps)
    table.check_length(length, f"rows, one per {what}")
    table.refuse(np.isinf(table.rows), "a value is infinite or too large")
    if length > 1 and table.rows.shape[1] > 1 and np.isnan(table.rows[:, -1]).all():
        raise ValueError(f"{table.where(0)}: the last column has no values; do the lines end in a comma?")
    return table
