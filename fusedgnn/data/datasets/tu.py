"""TUDataset folders: the results of PyG's reader, which however loses the last graphs if they have no edges."""

from pathlib import Path

import numpy as np
from torch_geometric.data import Batch

from fusedgnn.data import assembly, limits
from fusedgnn.data.files import find, plain_name, require
from fusedgnn.data.formats.numeric import read_integers, read_matrix


def data_set_of(path: Path) -> str | None:
    """The name of the data set that this file marks."""
    name = plain_name(path)
    endings = (ending for ending in ("_A.txt", "_graph_indicator.txt") if name.endswith(ending))
    found = next((name.removesuffix(ending) for ending in endings), None)
    return found if found and find(path.parent, f"{found}_graph_indicator.txt") else None


def read(folder: Path, name: str) -> Batch:
    indicator = read_integers(require(folder, f"{name}_graph_indicator.txt"))
    steps = np.diff(indicator.rows, prepend=0)
    indicator.refuse(
        (indicator.rows < 1) | (steps < 0) | (steps > 1), "graph numbers must count up from 1 without gaps"
    )
    graph_of = indicator.rows - 1
    node_counts = np.bincount(graph_of)
    nodes, graphs = len(graph_of), len(node_counts)

    table = read_integers(require(folder, f"{name}_A.txt"), width=2)
    if not len(table.rows):
        raise ValueError(f"{table.path}: holds no edges; is it truncated?")
    table.check_range(table.rows, 1, nodes, "node")
    source, target = (table.rows - 1).T
    table.refuse(graph_of[source] != graph_of[target], "the edge joins two different graphs")

    # As in PyG, loops go, and duplicates merge with their attributes summed.
    kept = source != target
    keys, merged = np.unique((source * nodes + target)[kept], return_inverse=True)
    edges = np.stack(np.divmod(keys, nodes), axis=1)
    edge_graph = graph_of[edges[:, 0]]
    edges -= (np.cumsum(node_counts) - node_counts)[edge_graph, None]

    per_node, per_edge, per_graph = {}, {}, {}
    if (x := _features(folder, name, "node", nodes)) is not None:
        per_node["x"] = x
    if (edge_attr := _features(folder, name, "edge", len(source))) is not None:
        per_edge["edge_attr"] = np.zeros((len(keys), edge_attr.shape[1]), np.float32)
        np.add.at(per_edge["edge_attr"], merged, edge_attr[kept])
    if path := find(folder, f"{name}_graph_attributes.txt"):
        per_graph["y"] = assembly.targets(read_matrix(path, np.float32, graphs, "graph").rows)
    elif path := find(folder, f"{name}_graph_labels.txt"):
        labels = read_matrix(path, np.int64, graphs, "graph").rows
        per_graph["y"] = assembly.targets(np.unique(labels, return_inverse=True)[1].reshape(labels.shape))

    edge_counts = np.bincount(edge_graph, minlength=graphs)
    batch = assembly.collection(folder, edges, node_counts, edge_counts, per_node, per_edge, per_graph)
    batch.name = name
    return batch


def _features(folder: Path, name: str, kind: str, count: int) -> np.ndarray | None:
    """The attributes, followed by each column of labels, one-hot."""
    parts = []
    if path := find(folder, f"{name}_{kind}_attributes.txt"):
        parts.append(read_matrix(path, np.float32, count, kind).rows)
    if path := find(folder, f"{name}_{kind}_labels.txt"):
        for labels in read_matrix(path, np.int64, count, kind).rows.T:
            width = int(labels.max()) - int(labels.min()) + 1
            limits.check_memory(12 * count * width, f"{path}, one-hot")
            parts.append(np.zeros((count, width), np.float32))
            parts[-1][np.arange(count), labels - labels.min()] = 1
    return np.concatenate(parts, axis=1) if parts else None
