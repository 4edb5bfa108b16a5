"""TUDataset folders: the results of PyG's reader, which however loses the last graphs if they have no edges."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from torch_geometric.data import Batch
from torch_geometric.utils import coalesce, remove_self_loops

from fusedgnn.data import assembly, limits
from fusedgnn.data.files import find, plain_name, require
from fusedgnn.data.formats.numeric import read_integers, read_matrix


def data_set_of(path: Path) -> str | None:
    """The name of the data set that this file marks."""
    found = re.fullmatch(r"(.+)_(?:A|graph_indicator)\.txt", plain_name(path))
    return found[1] if found and find(path.parent, f"{found[1]}_graph_indicator.txt") else None


def read(folder: Path, name: str) -> Batch:
    indicator = read_integers(require(folder, f"{name}_graph_indicator.txt"))
    steps = np.diff(graph_of := indicator.rows - 1, prepend=-1)
    indicator.refuse((graph_of < 0) | (steps < 0) | (steps > 1), "graph numbers must count up from 1 without gaps")
    sizes, table = np.bincount(graph_of), read_integers(require(folder, f"{name}_A.txt"), width=2)
    if not len(table.rows):
        raise ValueError(f"{table.path}: holds no edges; is it truncated?")
    table.check_range(table.rows, 1, nodes := len(graph_of), "node")
    table.refuse(np.ptp(graph_of[table.rows - 1], axis=1) > 0, "the edge joins two different graphs")
    x, attributes = _features(folder, name, "node", nodes), _features(folder, name, "edge", len(table.rows))
    edges, attributes = coalesce(*remove_self_loops(assembly.tensor(table.rows.T - 1), attributes), num_nodes=nodes)
    owners, y = graph_of[edges[0].numpy()], None
    if path := find(folder, f"{name}_graph_attributes.txt"):
        y = assembly.targets(read_matrix(path, np.float32, len(sizes), "graph").rows)
    elif path := find(folder, f"{name}_graph_labels.txt"):
        labels = read_matrix(path, np.int64, len(sizes), "graph").rows
        y = assembly.targets(np.unique(labels, return_inverse=True)[1].reshape(labels.shape))
    edges = edges.numpy().T - (np.cumsum(sizes) - sizes)[owners, None]
    counts = sizes, np.bincount(owners, minlength=len(sizes))
    batch = assembly.collection(folder, edges, counts, {"x": x}, {"edge_attr": attributes}, {"y": y})
    return batch.update({"name": name})


def _features(folder: Path, name: str, kind: str, count: int) -> Any:
    """The attributes, followed by each column of labels, one-hot."""
    path = find(folder, f"{name}_{kind}_attributes.txt")
    parts = [read_matrix(path, np.float32, count, kind).rows] if path else []
    if path := find(folder, f"{name}_{kind}_labels.txt"):
        for labels in read_matrix(path, np.int64, count, kind).rows.T:
            limits.check_memory(12 * count * (width := int(labels.max()) - int(labels.min()) + 1), f"{path}, one-hot")
            parts.append(labels[:, None] - labels.min() == np.arange(width))
    return assembly.tensor(np.concatenate(parts, axis=1, dtype=np.float32)) if parts else None
