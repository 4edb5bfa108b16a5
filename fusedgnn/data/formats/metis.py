"""METIS graph files: a header "nodes edges [fmt [ncon]]", then one line of neighbours per node."""

import re
from itertools import chain
from pathlib import Path

import numpy as np
from torch_geometric.data import Data

from fusedgnn.data import assembly, limits
from fusedgnn.data.files import at, excerpt
from fusedgnn.data.options import TextOptions
from fusedgnn.data.tables.cells import Located
from fusedgnn.data.tables.text import TextFile

_HEADER = re.compile(r"([0-9]{1,30})\s+([0-9]{1,30})(?:\s+0*([01]{1,3})(?:\s+([0-9]{1,6}))?)?")
_MAX_COUNT = 10**18


def read(path: Path) -> Data:
    blocks = TextFile(path, TextOptions()).blocks()
    numbered = chain.from_iterable(zip(numbers, text.split("\n"), strict=False) for numbers, text in blocks)
    lines = ((number, text) for number, line in numbered if not (text := line.strip()).startswith(("%", "#")))
    start, line = next((item for item in lines if item[1]), (1, ""))
    if not (header := _HEADER.fullmatch(line)):
        problem = f"expected the METIS header 'nodes edges [fmt [ncon]]', found {excerpt(line)}"
        raise ValueError(f"{at(path, start)}: {problem}; for a plain list of edges pass format='edge-list'")
    limits.check_nodes_are_backed(nodes := int(header[1]), edges := int(header[2]), at(path, start))
    has_size, has_node_weights, has_edge_weights = (flag == "1" for flag in (header[3] or "").zfill(3))
    leading, stride = has_size + has_node_weights * (int(header[4] or 0) or 1), 1 + has_edge_weights

    rows = [item for i, item in enumerate(lines) if item[1] or i < nodes]
    table, text = Located(path, [[number for number, _ in rows]]), " ".join(line for _, line in rows if line)
    is_clean = not text.encode().translate(None, b"0123456789 \t")
    values = np.fromstring(text, np.int64, sep=" ") if is_clean else np.array([_MAX_COUNT])
    if values.max(initial=0) >= _MAX_COUNT:  # NumPy saturates where a number overflows.
        number, line = next(item for item in rows if re.search("[^0-9 \t]|[0-9]{19}", item[1]))
        raise ValueError(f"{at(path, number)}: expected whole numbers without a sign, found {excerpt(line)}")
    counts = np.array([len(line.split()) for _, line in rows], np.int64)
    del rows, text
    table.check_length(nodes, "nodes' lines (a blank line counts as one)")
    degree, odd = np.divmod(counts - leading, stride)
    table.refuse((degree < 0) | (odd > 0), "a weight that the header announces is missing")
    node_values = values[leading_at := (np.cumsum(counts) - counts)[:, None] + np.arange(leading)].astype(np.float32)
    values = (np.delete(values, leading_at.ravel()) if leading else values).reshape(-1, stride)
    source, target = np.repeat(np.arange(nodes), degree), values[:, 0]
    target -= 1
    for first in np.flatnonzero((target < 0) | (target >= nodes))[:1]:
        raise ValueError(f"{table.where(source[first])}: neighbour {target[first] + 1} is outside 1 to {nodes}")
    _check_symmetry(table, source, target, nodes)
    if 2 * edges - len(source) not in (0, np.count_nonzero(source == target)):  # A loop is a whole edge or half of one.
        raise ValueError(f"{at(path, start)}: announces {edges:,} edges, but {len(source):,} neighbours follow")
    data = assembly.graph(source, target, nodes, first_id=1, node_size=node_values[:, 0] if has_size else None)
    data.edge_weight = assembly.tensor(values[:, 1].astype(np.float32)) if has_edge_weights else None
    data.node_weight = assembly.tensor(node_values[:, int(has_size) :]) if has_node_weights else None
    return data


def _check_symmetry(table: Located, source: np.ndarray, target: np.ndarray, nodes: int) -> None:
    listed, reverse = source * nodes + target, target * nodes + source
    listed.sort()
    reverse.sort()
    for first in np.flatnonzero(listed != reverse)[:1]:
        u, v = divmod(listed[first], nodes) if listed[first] < reverse[first] else divmod(reverse[first], nodes)[::-1]
        raise ValueError(f"{table.where(u)}: node {u + 1} lists node {v + 1}, which does not list it in turn")
