"""Matrix Market files.

Results are those of SciPy's `mmread`. It is not used because it reads the value "1,5" as 1, ignores surplus
columns, and allocates whatever the size line claims.
"""

import re
from pathlib import Path

import numpy as np
from torch_geometric.data import Data

from fusedgnn.data import assembly, limits
from fusedgnn.data.files import at, excerpt, is_comment, numbered_lines
from fusedgnn.data.tables import read_table

# The Network Repository writes its banners with one percent sign.
BANNER = re.compile(r"\s*%+\s*MatrixMarket\b", re.IGNORECASE)
_FIELDS = ("real", "double", "integer", "unsigned-integer", "pattern")
_MIRROR_SIGNS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}

_Entries = tuple[np.ndarray, np.ndarray, np.ndarray | None]


def read(path: Path, num_nodes: int | None = None) -> Data:
    """`num_nodes` vouches for a size that the entries alone do not make credible."""
    lines = ((number, line.strip()) for number, line in numbered_lines(path) if line.strip())
    layout, field, sign = _parse_banner(path, *next(lines, (1, "")))
    number, line = next((item for item in lines if not is_comment(item[1])), (0, ""))
    if not number:
        raise ValueError(f"{path}: ends before the line that gives the matrix's size; is it truncated?")
    names = ["rows", "columns", "entries"][: 3 if layout == "coordinate" else 2]
    if len(line.split()) != len(names) or not re.fullmatch(r"(?:[0-9]{1,30}(?:\s+|$))+", line):
        raise ValueError(f"{at(path, number)}: expected the size line '{' '.join(names)}', found {excerpt(line)}")
    rows, columns, *count = map(int, line.split())
    limits.check_nodes(max(rows, columns), at(path, number))
    if sign and rows != columns:
        raise ValueError(f"{at(path, number)}: a symmetric matrix must be square, not {rows} x {columns}")

    if layout == "coordinate":
        source, target, weight = _read_coordinates(path, number, rows, columns, count[0], field != "pattern")
    else:
        source, target, weight = _read_array(path, number, rows, columns, sign)
    nodes = max(rows, columns)
    if num_nodes is None:
        fix = f"; if that is right, pass num_nodes={nodes}"
        limits.check_nodes_are_backed(nodes, len(source), at(path, number), fix)
    elif num_nodes != nodes:
        raise ValueError(f"{at(path, number)}: gives {nodes:,} nodes, but num_nodes= is {num_nodes:,}")
    if sign:
        mirrored = source != target
        source, target = np.concatenate([source, target[mirrored]]), np.concatenate([target, source[mirrored]])
        weight = None if weight is None else np.concatenate([weight, sign * weight[mirrored]])
    shape = None if rows == columns else (rows, columns)
    return assembly.graph(source, target, nodes, edge_weight=weight, matrix_shape=shape, first_id=1)


def _parse_banner(path: Path, number: int, line: str) -> tuple[str, str, int]:
    banner = BANNER.match(line)
    match line[banner.end() :].lower().split() if banner else []:
        case ["matrix", _, "complex", *_]:
            raise ValueError(f"{at(path, number)}: complex values cannot be edge weights")
        case ["matrix", "array", "pattern", _] | ["matrix", _, "pattern", "skew-symmetric"]:
            raise ValueError(f"{at(path, number)}: a pattern matrix can be neither an array nor skew-symmetric")
        case ["matrix", "coordinate" | "array" as layout, field, symmetry] if (
            field in _FIELDS and symmetry in _MIRROR_SIGNS
        ):
            return layout, field, _MIRROR_SIGNS[symmetry]
    raise ValueError(
        f"{at(path, number)}: expected a banner such as '%%MatrixMarket matrix coordinate real general', "
        f"found {excerpt(line)}" + ("" if banner else "; for a plain list of edges pass format='edge-list'")
    )


def _read_coordinates(path: Path, skip: int, rows: int, columns: int, count: int, has_values: bool) -> _Entries:
    fields = [("row", "i8"), ("column", "i8"), ("value", "f8")][: 2 + has_values]
    table = read_table(path, fields, repr(" ".join(name for name, _ in fields)), skip=skip)
    table.check_length(count, "entries")
    table.check_range(table.rows["row"], 1, rows, "row")
    table.check_range(table.rows["column"], 1, columns, "column")
    return table.rows["row"] - 1, table.rows["column"] - 1, table.float32(table.rows["value"]) if has_values else None


def _read_array(path: Path, skip: int, rows: int, columns: int, sign: int) -> _Entries:
    """Values go column by column. Symmetric files hold the lower triangle, skew-symmetric ones without the diagonal."""
    table = read_table(path, [("value", "f8")], "one value", skip=skip)
    table.check_length(rows * (rows + sign) // 2 if sign else rows * columns, "values")
    values = table.rows["value"]
    stored = np.flatnonzero(values)
    if sign:
        target, source = (index[stored] for index in np.triu_indices(rows, k=int(sign < 0)))
    else:
        target, source = np.divmod(stored, max(rows, 1))
    return source, target, table.float32(values)[stored]
