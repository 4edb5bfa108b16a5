"""METIS graph files: a header "nodes edges [fmt [ncon]]", then one line of neighbours per node."""

import re
from array import array
from pathlib import Path

import numpy as np
from torch_geometric.data import Data

from fusedgnn.data import assembly, limits
from fusedgnn.data.files import at, byte_blocks, excerpt, is_comment, numbered_lines, text_blocks
from fusedgnn.data.tables import Table

_HEADER = re.compile(r"([0-9]{1,30})\s+([0-9]{1,30})(?:\s+0*([01]{1,3})(?:\s+([0-9]{1,6}))?)?")
_NOT_A_COUNT = re.compile(r"\S*[^0-9\s]\S*|[0-9]{19,}")
_COUNT_CHARACTERS = b"0123456789 \t"
_MAX_COUNT = 10**18


def read(path: Path) -> Data:
    lines = ((number, line.strip()) for number, line in numbered_lines(path))
    number, line = next((item for item in lines if item[1] and not is_comment(item[1])), (1, ""))
    header = _HEADER.fullmatch(line)
    if not header:
        raise ValueError(
            f"{at(path, number)}: expected the METIS header 'nodes edges [fmt [ncon]]', found {excerpt(line)}; "
            "for a plain list of edges pass format='edge-list'"
        )
    nodes, edges = int(header[1]), int(header[2])
    limits.check_nodes_are_backed(nodes, edges, at(path, number))
    has_size, has_node_weights, has_edge_weights = (flag == "1" for flag in (header[3] or "").zfill(3))
    leading = has_size + has_node_weights * (int(header[4] or 0) or 1)
    stride = 1 + has_edge_weights

    table, values = _read_lines(path, number, nodes)
    degree, odd = np.divmod(table.rows - leading, stride)
    table.refuse((degree < 0) | (odd > 0), "a weight that the header announces is missing")
    leading_at = (np.cumsum(table.rows) - table.rows)[:, None] + np.arange(leading)
    node_values = values[leading_at].astype(np.float32)
    values = (np.delete(values, leading_at.ravel()) if leading else values).reshape(-1, stride)
    source, target = np.repeat(np.arange(nodes), degree), values[:, 0]
    target -= 1

    outside = (target < 0) | (target >= nodes)
    if outside.any():
        first = outside.argmax()
        raise ValueError(f"{table.where(source[first])}: neighbour {target[first] + 1} is outside 1 to {nodes}")
    _check_symmetry(table, source, target)
    # Files differ on whether a loop counts as a whole edge or half of one.
    if 2 * edges not in (len(source), len(source) + np.count_nonzero(source == target)):
        raise ValueError(
            f"{at(path, number)}: announces {edges:,} edges, so {2 * edges:,} neighbours, but {len(source):,} follow"
        )
    return assembly.graph(
        source,
        target,
        nodes,
        first_id=1,
        edge_weight=values[:, 1].astype(np.float32) if has_edge_weights else None,
        node_size=node_values[:, 0] if has_size else None,
        node_weight=node_values[:, int(has_size) :] if has_node_weights else None,
    )


def _read_lines(path: Path, skip: int, nodes: int) -> tuple[Table, np.ndarray]:
    """How many numbers each node's line holds, and all those numbers. A blank line is a node without neighbours."""
    lengths, numbers = array("q"), array("q")
    blocks = [np.empty(0, np.int64)]
    for span, block in text_blocks(path, byte_blocks(path), skip):
        kept = {n: line for n, line in zip(span, block.decode().split("\n"), strict=False) if not is_comment(line)}
        text = " ".join(kept.values()).strip()
        if text:
            clean = text.isascii() and not text.encode().translate(None, _COUNT_CHARACTERS)
            blocks.append(np.fromstring(text if clean else " ".join(_checked(path, kept)), np.int64, sep=" "))
            if blocks[-1].max() >= _MAX_COUNT:  # NumPy saturates where a number overflows.
                _checked(path, kept)
        lengths.extend([len(line.split()) for line in kept.values()])
        numbers.extend(kept)
        while len(lengths) > nodes and lengths[-1] == 0:
            del lengths[-1], numbers[-1]
        if len(lengths) > nodes:
            break
    table = Table(path, [numbers], np.array(lengths, np.int64))
    table.check_length(nodes, "nodes' lines (a blank line counts as one)")
    return table, np.concatenate(blocks)


def _checked(path: Path, lines: dict[int, str]) -> list[str]:
    words = []
    for number, line in lines.items():
        for word in line.split():
            if _NOT_A_COUNT.match(word):
                raise ValueError(f"{at(path, number)}: expected whole numbers without a sign, found {excerpt(word)}")
            words.append(word)
    return words


def _check_symmetry(table: Table, source: np.ndarray, target: np.ndarray) -> None:
    nodes = len(table.rows)
    listed, reverse = source * nodes + target, target * nodes + source
    listed.sort()
    reverse.sort()
    differs = listed != reverse
    if differs.any():
        first = differs.argmax()
        u, v = divmod(listed[first], nodes) if listed[first] < reverse[first] else divmod(reverse[first], nodes)[::-1]
        raise ValueError(f"{table.where(u)}: node {u + 1} lists node {v + 1}, which does not list it in turn")
