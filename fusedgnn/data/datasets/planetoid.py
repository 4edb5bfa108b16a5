"""Planetoid folders (Cora, CiteSeer, PubMed), with the public split."""

import re
from collections.abc import Sized
from operator import index
from pathlib import Path

import numpy as np
from torch_geometric.data import Data

from fusedgnn.data import assembly, limits
from fusedgnn.data.datasets.pickles import read_pickle
from fusedgnn.data.files import plain_name, require
from fusedgnn.data.formats.numeric import read_integers

PARTS = ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index")
_VALIDATION_NODES = 500  # Those that follow the training nodes.


def data_set_of(path: Path) -> str | None:
    """The name of the data set that this file is a part of."""
    return (found := re.fullmatch(rf"ind\.(.+?)\.(?:{'|'.join(PARTS)})", plain_name(path))) and found[1]


def read(folder: Path, name: str) -> Data:
    paths = {part: require(folder, f"ind.{name}.{part}") for part in PARTS if part != "x"}
    test_x, known_x, train_y, test_y, known_y = (_read_matrix(paths[part]) for part in PARTS[1:6])
    (known, width), classes, test = known_x.shape, known_y.shape[1], read_integers(paths["test.index"])
    if len(train_y) > known or (len(known_y), *test_y.shape, test_x.shape[1]) != (known, len(test_x), classes, width):
        raise ValueError(f"{paths['allx']}: its shape, {known_x.shape}, does not fit those of tx, y, ty and ally")
    pairs, listed_nodes = _read_edges(paths["graph"])
    test.check_length(len(test_x), "test nodes")
    test.check_range(test.rows, known, max(listed_nodes, known + len(test_x)) - 1, "test node")
    if len(assembly.distinct(test.rows)) < len(test.rows):
        raise ValueError(f"{test.path}: lists a node twice")
    # CiteSeer's test range has gaps: nodes without features, which get zeros and class 0.
    nodes = int(test.rows.max(initial=known - 1)) + 1
    if ((pairs < 0) | (pairs >= nodes)).any():
        raise ValueError(f"{paths['graph']}: names a node outside 0 to {nodes - 1}")
    x, y, part = np.zeros((nodes, width), np.float32), np.zeros(nodes, np.int64), np.full(nodes, -1)
    x[:known], x[test.rows], y[:known], y[test.rows] = known_x, test_x, known_y.argmax(axis=1), test_y.argmax(axis=1)
    part[: min(len(train_y) + _VALIDATION_NODES, known)], part[: len(train_y)], part[test.rows] = 1, 0, 2
    # PyG's edges: no loops or duplicates, ordered by target.
    target, source = np.divmod(assembly.distinct((pairs @ [1, nodes])[pairs[:, 0] != pairs[:, 1]]), nodes)
    return assembly.graph(source, target, nodes, x=x, y=y, **assembly.masks(part), name=name)


def _read_matrix(path: Path) -> np.ndarray:
    matrix = read_pickle(path)
    if not isinstance(matrix, np.ndarray) or matrix.ndim != 2 or matrix.shape[1] == 0:
        raise ValueError(f"{path}: does not hold a matrix")
    return matrix


def _read_edges(path: Path) -> tuple[np.ndarray, int]:
    neighbours = read_pickle(path)
    if isinstance(neighbours, dict):  # A pickle can give every node the same long list, at a few bytes each.
        count = sum(len(others) for others in neighbours.values() if isinstance(others, Sized))
        limits.check_expansion(128 * count, path.stat().st_size, path)
    try:
        pairs = np.array([(index(node), index(other)) for node, others in neighbours.items() for other in others])
        pairs = pairs.astype(np.int64, casting="safe" if len(pairs) else "unsafe").reshape(len(pairs), 2)
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: does not hold a dict from each node to its neighbours") from error
    return pairs, len(neighbours)
