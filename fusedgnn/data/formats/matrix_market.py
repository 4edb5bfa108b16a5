"""Matrix Market files. SciPy's reader takes "1,5" for 1, ignores surplus columns and allocates what a file claims."""

import re
from pathlib import Path

import numpy as np
import scipy.sparse

from fusedgnn.data import limits
from fusedgnn.data.files import at
from fusedgnn.data.formats import numeric
from fusedgnn.data.options import Options
from fusedgnn.data.tables import objects
from fusedgnn.data.tables.edges import Loaded
from fusedgnn.data.tables.text import WHITESPACE, Layout, Row, TextFile

# The Network Repository writes its banners with one percent sign.
BANNER = r"\s*%+\s*MatrixMarket\b"
_KIND = re.compile(
    rf"{BANNER}\s+matrix\s+(coordinate|array(?!\s+pattern))\s+(real|double|(?:unsigned-)?integer|pattern(?!\s+skew))"
    r"\s+(general|symmetric|hermitian|skew-symmetric)\s*",
    re.I,
)


def read(path: Path, options: Options) -> Loaded:
    """`num_nodes` vouches for a size that the entries alone do not make credible."""
    lines = TextFile(path, options).rows(WHITESPACE, comments=True)
    if not (kind := _KIND.fullmatch((banner := next(lines, Row(1, "", [], False))).line.lower())):
        fix = "complex values cannot be weights" if "complex" in banner.line else "for a list, pass format='edge-list'"
        raise banner.unexpected(path, "a banner such as '%%MatrixMarket matrix coordinate real general'", fix)
    is_dense, is_pattern, sign = kind[1] == "array", kind[2] == "pattern", {"ge": 0, "sk": -1}.get(kind[3][:2], 1)
    if not (size := next((row for row in lines if not row.is_comment), None)):
        raise ValueError(f"{path}: ends before the line that gives the matrix's size; is it truncated?")
    where, names = at(path, size.number), ["rows", "columns", "entries"][: 3 - is_dense]
    if len(size.fields) != len(names) or not all(re.fullmatch("[0-9]{1,30}", field) for field in size.fields):
        raise size.unexpected(path, f"the size line '{' '.join(names)}'")
    rows, columns, *count = map(int, size.fields)
    limits.check_nodes(nodes := max(rows, columns), where)
    if sign and rows != columns:
        raise ValueError(f"{where}: a symmetric matrix must be square, not {rows} x {columns}")

    layout = Layout(WHITESPACE, 1 if is_dense else 3 - is_pattern, size.number)
    table = numeric.read(path, np.int64 if is_pattern else np.float64, layout)
    listed = count[0] if count else rows * (rows + sign) // 2 if sign else rows * columns
    table.check_length(listed, "entries")
    if options.num_nodes is None:
        limits.check_nodes_are_backed(nodes, listed, where, f"; if that is right, pass num_nodes={nodes}")
    elif options.num_nodes != nodes:
        raise ValueError(f"{where}: gives {nodes:,} nodes, but num_nodes= is {options.num_nodes:,}")
    values = np.ones(listed, bool) if is_pattern else table.float32(table.rows[:, -1])
    if is_dense:  # Column by column, and of a symmetric matrix the lower triangle.
        places = np.triu_indices(rows, int(sign < 0)) if sign else np.divmod(np.arange(listed), max(rows, 1))
        ends, values = np.array(places)[::-1, values != 0], values[values != 0]
    else:
        table.check_range(table.rows[:, 0], 1, rows, "the row")
        table.check_range(table.rows[:, 1], 1, columns, "the column")
        table.refuse(
            table.rows[:, : 0 if is_pattern else 2] % 1 != 0, "expected whole numbers for the row and the column"
        )
        ends = table.rows[:, :2].T.astype(np.int32) - 1
    if sign and (mirrored := ends[0] != ends[1]).any():
        ends = np.concatenate([ends, ends[::-1, mirrored]], axis=1)
        values = np.concatenate([values, values[mirrored] if sign > 0 else -values[mirrored]])
    loaded = objects.from_matrix(scipy.sparse.coo_array((values, tuple(ends)), (rows, columns)), options, path, first=1)
    loaded.notes += ["row -> column", f"{'undirected' if sign else 'directed'}, {listed:,} entries listed"]
    return loaded
