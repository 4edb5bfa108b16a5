"""Planetoid folders (Cora, CiteSeer, PubMed), with the public split."""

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
# The public split validates on the nodes that follow the training nodes.
_VALIDATION_NODES = 500


def data_set_of(path: Path) -> str | None:
    """The name of the data set that this file is a part of."""
    name = plain_name(path)
    part = next((part for part in PARTS if name.endswith(f".{part}")), None)
    return name[len("ind.") : -len(part) - 1] if part and name.startswith("ind.") else None


def read(folder: Path, name: str) -> Data:
    paths = {part: require(folder, f"ind.{name}.{part}") for part in PARTS if part != "x"}
    known_x, test_x, train_y, known_y, test_y = (
        _read_matrix(paths[part]) for part in ("allx", "tx", "y", "ally", "ty")
    )
    for part, found, expected in (
        ("ally", known_y.shape[0], known_x.shape[0]),
        ("ty", test_y.shape, (test_x.shape[0], known_y.shape[1])),
        ("tx", test_x.shape[1], known_x.shape[1]),
    ):
        if found != expected:
            raise ValueError(f"{paths[part]}: has size {found} where the folder's other files need {expected}")
    source, target, listed_nodes = _read_edges(paths["graph"])

    test = read_integers(paths["test.index"])
    test.check_length(len(test_x), "test nodes")
    known = len(known_x)
    test.check_range(test.rows, known, max(listed_nodes, known + len(test_x)) - 1, "test node")
    if len(assembly.distinct(test.rows)) < len(test.rows):
        raise ValueError(f"{test.path}: lists a node twice")
    if len(train_y) > known:
        raise ValueError(f"{paths['y']}: has more rows than {paths['ally'].name}")
    # CiteSeer's test range has gaps: nodes without features, which get zeros and class 0.
    num_nodes = int(test.rows.max(initial=known - 1)) + 1
    if len(source) and not 0 <= min(source.min(), target.min()) <= max(source.max(), target.max()) < num_nodes:
        raise ValueError(f"{paths['graph']}: names a node outside 0 to {num_nodes - 1}")
    x = np.zeros((num_nodes, known_x.shape[1]), np.float32)
    y = np.zeros(num_nodes, np.int64)
    x[:known], x[test.rows] = known_x, test_x
    y[:known], y[test.rows] = known_y.argmax(axis=1), test_y.argmax(axis=1)

    # PyG's edges: no loops or duplicates, ordered by target.
    target, source = np.divmod(assembly.distinct((target * num_nodes + source)[source != target]), num_nodes)
    node = np.arange(num_nodes)
    return assembly.graph(
        source,
        target,
        num_nodes,
        x=x,
        y=y,
        train_mask=node < len(train_y),
        val_mask=(node >= len(train_y)) & (node < min(len(train_y) + _VALIDATION_NODES, known)),
        test_mask=assembly.mask(test.rows, num_nodes),
        name=name,
    )


def _read_matrix(path: Path) -> np.ndarray:
    matrix = read_pickle(path)
    if not isinstance(matrix, np.ndarray) or matrix.ndim != 2 or matrix.shape[1] == 0:
        raise ValueError(f"{path}: does not hold a matrix")
    return matrix


def _read_edges(path: Path) -> tuple[np.ndarray, np.ndarray, int]:
    neighbours = read_pickle(path)
    if isinstance(neighbours, dict):  # A pickle can give every node the same long list, at a few bytes each.
        count = sum(len(others) for others in neighbours.values() if isinstance(others, Sized))
        limits.check_expansion(128 * count, path.stat().st_size, path)
    try:
        pairs = np.array([(index(node), index(other)) for node, others in neighbours.items() for other in others])
        pairs = pairs.astype(np.int64, casting="safe" if len(pairs) else "unsafe").reshape(len(pairs), 2)
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: does not hold a dict from each node to its neighbours") from error
    return pairs[:, 0], pairs[:, 1], len(neighbours)
