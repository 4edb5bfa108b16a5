"""Matrix Market files, through SciPy.

Its reader takes the value "1,5" for 1, ignores surplus columns and allocates whatever the size line claims. So it is
given the entries only once their form and their count are checked.
"""

import io
import re
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse

from fusedgnn.data import limits, objects, spelling
from fusedgnn.data.edges import Loaded
from fusedgnn.data.files import at, byte_blocks, cause, excerpt, is_comment, numbered_lines, text_blocks
from fusedgnn.data.options import Options
from fusedgnn.data.tables import Located, content_lines

# The Network Repository writes its banners with one percent sign.
BANNER = re.compile(r"\s*%+\s*MatrixMarket\b", re.IGNORECASE)
_FIELDS = ("real", "double", "integer", "unsigned-integer", "pattern")
_MIRROR_SIGNS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}
_PARTS = {
    "row": r"\+?\d+",
    "column": r"\+?\d+",
    "value": r"(?i:[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf|infinity))",
}


def read(path: Path, options: Options) -> Loaded:
    """`num_nodes` vouches for a size that the entries alone do not make credible."""
    lines = ((number, line.strip()) for number, line in numbered_lines(path) if line.strip())
    layout, field, symmetry = _parse_banner(path, *next(lines, (1, "")))
    number, line = next((item for item in lines if not is_comment(item[1])), (0, ""))
    if not number:
        raise ValueError(f"{path}: ends before the line that gives the matrix's size; is it truncated?")
    names = ["rows", "columns", "entries"][: 3 if layout == "coordinate" else 2]
    if len(line.split()) != len(names) or not re.fullmatch(r"(?:[0-9]{1,30}(?:\s+|$))+", line):
        raise ValueError(f"{at(path, number)}: expected the size line '{' '.join(names)}', found {excerpt(line)}")
    rows, columns, *count = map(int, line.split())
    limits.check_nodes(max(rows, columns), at(path, number))
    if (sign := _MIRROR_SIGNS[symmetry]) and rows != columns:
        raise ValueError(f"{at(path, number)}: a symmetric matrix must be square, not {rows} x {columns}")

    parts = ["value"] if layout == "array" else list(_PARTS)[: 2 if field == "pattern" else 3]
    banner = f"%%MatrixMarket matrix {layout} {'pattern' if field == 'pattern' else 'real'} {symmetry}\n{line}\n"
    content, table = io.BytesIO(), Located(path, [])
    content.write(banner.replace("hermitian", "symmetric").encode())
    for span, block in text_blocks(path, byte_blocks(path), number):
        entries = content_lines(span, block)
        fits = np.asarray(spelling.matches(entries.text, r"\s*" + r"\s+".join(map(_PARTS.__getitem__, parts)) + r"\s*"))
        if not fits.all():
            found = excerpt(entries.text[fits.argmin()].as_py())
            raise ValueError(f"{at(path, entries.numbers[fits.argmin()])}: expected {' '.join(parts)!r}, found {found}")
        content.write(entries.joined().replace(b"+", b""))
        table.line_numbers.append(span if len(span) == len(entries.numbers) else entries.numbers)
    expected = count[0] if count else rows * (rows + sign) // 2 if sign else rows * columns
    table.check_count(sum(map(len, table.line_numbers)), expected, "entries")
    nodes = max(rows, columns)
    if options.num_nodes is None:
        limits.check_nodes_are_backed(nodes, expected, at(path, number), f"; if that is right, pass num_nodes={nodes}")
    elif options.num_nodes != nodes:
        raise ValueError(f"{at(path, number)}: gives {nodes:,} nodes, but num_nodes= is {options.num_nodes:,}")
    try:
        content.seek(0)
        matrix = scipy.io.mmread(content) if expected else scipy.sparse.coo_array((rows, columns))
    except (ValueError, OverflowError) as error:
        told = re.match(r"Line (\d+): (.*)", cause(error))
        raise ValueError(f"{table.where(int(told[1]) - 3)}: {told[2]}" if told else f"{path}: {cause(error)}") from None
    del content
    if isinstance(matrix, np.ndarray):  # Edges keep the file's order: column by column, and mirrored ones last.
        ends = np.array(np.nonzero((np.tril(matrix) if sign else matrix).T))[::-1]
        ends = np.concatenate([ends, ends[::-1, (ends[0] != ends[1]) & bool(sign)]], axis=1)
        matrix = scipy.sparse.coo_array((matrix[tuple(ends)], tuple(ends)), matrix.shape)
    matrix.data = (table if count else Located(path, [()])).float32(matrix.data)
    loaded = objects.from_matrix(matrix, options, path, first=1, has_values=field != "pattern")
    loaded.notes += ["row -> column", f"{'undirected' if sign else 'directed'}, {expected:,} entries listed"]
    return loaded


def _parse_banner(path: Path, number: int, line: str) -> tuple[str, str, str]:
    banner = BANNER.match(line)
    match line[banner.end() :].lower().split() if banner else []:
        case ["matrix", _, "complex", *_]:
            raise ValueError(f"{at(path, number)}: complex values cannot be edge weights")
        case ["matrix", "array", "pattern", _] | ["matrix", _, "pattern", "skew-symmetric"]:
            raise ValueError(f"{at(path, number)}: a pattern matrix can be neither an array nor skew-symmetric")
        case ["matrix", "coordinate" | "array" as layout, field, symmetry] if (
            field in _FIELDS and symmetry in _MIRROR_SIGNS
        ):
            return layout, field, symmetry
    raise ValueError(
        f"{at(path, number)}: expected a banner such as '%%MatrixMarket matrix coordinate real general', "
        f"found {excerpt(line)}" + ("" if banner else "; for a plain list of edges pass format='edge-list'")
    )
