"""The Open Graph Benchmark's raw CSV layout, for node, link and graph tasks."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch_geometric.data import Data

from fusedgnn.data import assembly, limits
from fusedgnn.data.datasets.pickles import read_torch_arrays
from fusedgnn.data.files import find, numbered_lines, plain_name, require
from fusedgnn.data.formats.numeric import read_integers, read_matrix


class DataSet(NamedTuple):
    archive: str  # Its place on OGB's server, without ".zip".
    split: str
    listed_once: bool  # Undirected, with one direction of each edge in the file. Nothing in the folder says so.


_MOLECULES = "bace|bbbp|chembl|clintox|esol|freesolv|hiv|muv|pcba|sider|tox21|toxcast"
_OF_MOLECULES = "graphproppred/csv_mol_download"
DATA_SETS = {
    "ogbn-arxiv": DataSet("nodeproppred/arxiv", "time", False),
    "ogbn-products": DataSet("nodeproppred/products", "sales_ranking", True),
    "ogbn-proteins": DataSet("nodeproppred/proteins", "species", True),
    "ogbl-citation2": DataSet("linkproppred/citation-v2", "time", False),
    "ogbl-collab": DataSet("linkproppred/collab", "time", True),
    "ogbl-ddi": DataSet("linkproppred/ddi", "target", True),
    "ogbl-ppa": DataSet("linkproppred/ppassoc", "throughput", True),
    "ogbg-ppa": DataSet("graphproppred/ogbg_ppi_medium", "species", True),
    "ogbg-mollipo": DataSet(f"{_OF_MOLECULES}/lipophilicity", "scaffold", True),
    **{f"ogbg-mol{name}": DataSet(f"{_OF_MOLECULES}/{name}", "scaffold", True) for name in _MOLECULES.split("|")},
}
_NAME = re.compile(r"ogb[nlg]-\w+")
_MASKS = {"train": "train_mask", "valid": "val_mask", "test": "test_mask"}
_OTHER_LAYOUTS = {
    "triplet-type-list.csv": "heterogeneous graphs are",
    "edge_index_dict.npz": "heterogeneous graphs are",
    "data.npz": "binary layout is",
}


def is_raw_folder(folder: Path) -> bool:
    return any(find(folder, name) for name in ("num-node-list.csv", "num-edge-list.csv", *_OTHER_LAYOUTS))


def read(raw: Path, split: str | None = None, name: str | None = None) -> Data:
    for marker, layout in _OTHER_LAYOUTS.items():
        if find(raw, marker) and not find(raw, "edge.csv"):
            raise ValueError(f"{raw}: OGB's {layout} not supported")
    root = raw.resolve().parent if raw.resolve().name == "raw" else raw.resolve()
    name = name or _name_of(root)
    edges, node_counts, edge_counts = _read_structure(raw)
    nodes, graphs = int(node_counts.sum()), len(node_counts)
    per_node = _read_attributes(raw, "node", "x", nodes)
    per_edge = _read_attributes(raw, "edge", "edge_attr", len(edges))
    if path := find(raw, "node-label.csv"):
        per_node["y"] = _read_values(path, nodes, "node")
    if name in DATA_SETS and DATA_SETS[name].listed_once:
        # As in OGB's loader, each edge is followed by its reverse.
        edges, edge_counts = np.stack([edges, edges[:, ::-1]], axis=1).reshape(-1, 2), 2 * edge_counts
        per_edge = {key: np.repeat(values, 2, axis=0) for key, values in per_edge.items()}

    splits = _split_folder(root, split, DATA_SETS[name].split if name in DATA_SETS else None)
    labels = find(raw, "graph-label.csv")
    if labels or graphs != 1:
        per_graph = {"y": _read_values(labels, graphs, "graph")} if labels else {}
        per_graph |= _read_masks(splits, graphs, "graph") if splits else {}
        data = assembly.collection(raw, edges, node_counts, edge_counts, per_node, per_edge, per_graph)
    elif splits and any(splits.glob("*.pt")):
        data = assembly.graph(edges[:, 0], edges[:, 1], nodes, **per_node, **per_edge)
        data.link_split = {part: _read_links(require(splits, f"{part}.pt"), nodes) for part in _MASKS}
    else:
        per_node |= _read_masks(splits, nodes, "node") if splits else {}
        data = assembly.graph(edges[:, 0], edges[:, 1], nodes, **per_node, **per_edge)
    data.name = name
    return data


def _name_of(root: Path) -> str:
    """From the folder's name as OGB's loader or its archive has it, or else from the release note."""
    for name, data_set in DATA_SETS.items():
        if root.name.lower() in (name, name.replace("-", "_")):
            return name
        if root.name == data_set.archive.rpartition("/")[2] and any(root.glob("RELEASE_v*.txt")):
            return name
    for note in sorted(root.glob("RELEASE_v*.txt")):
        for _, line in numbered_lines(note):
            if found := _NAME.search(line):
                return found[0]
    return re.sub(r"^(ogb[nlg])_", r"\1-", root.name)


def _read_structure(raw: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    node_counts, edge_counts = (read_integers(require(raw, f"num-{kind}-list.csv")) for kind in ("node", "edge"))
    node_counts.check_range(node_counts.rows, 0, limits.MAX_NODES, "the number of nodes")
    limits.check_nodes(int(node_counts.rows.sum()), node_counts.path)
    edge_counts.check_length(len(node_counts.rows), "graphs")
    edge_counts.refuse(edge_counts.rows < 0, "the number of edges is negative")
    edges = read_integers(require(raw, "edge.csv"), width=2)
    edges.check_length(sum(edge_counts.rows.tolist()), "edges")
    limits.check_nodes_are_backed(int(node_counts.rows.sum()), len(edges.rows), node_counts.path)
    if len(node_counts.rows) == 1:
        edges.check_range(edges.rows, 0, node_counts.rows[0] - 1, "node")
    else:
        sizes = np.repeat(node_counts.rows, edge_counts.rows)[:, None]
        edges.refuse((edges.rows < 0) | (edges.rows >= sizes), "the edge names a node outside its graph")
    return edges.rows, node_counts.rows, edge_counts.rows


def _read_attributes(raw: Path, kind: str, feature_key: str, count: int) -> dict[str, np.ndarray]:
    """The features, and further files such as node_year and edge_weight under their own names."""
    attributes = {}
    if path := find(raw, f"{kind}-feat.csv"):
        attributes[feature_key] = read_matrix(path, np.float32, count, kind).rows
    for path in sorted(raw.glob(f"{kind}_*.csv*")):
        key, _, suffix = plain_name(path).partition(".")
        if suffix == "csv" and key not in ("edge_index", feature_key):
            values = _read_values(path, count, kind)
            attributes[key] = values.astype(np.float32) if key == "edge_weight" else values
    return attributes


def _read_values(path: Path, count: int, what: str) -> np.ndarray:
    """int64 where all are whole numbers, else float32 with NaN for the missing."""
    table = read_matrix(path, np.float64, count, what, has_gaps=True)
    whole = (np.abs(table.rows) < 2**53).all() and (table.rows == np.rint(table.rows)).all()
    return assembly.targets(table.rows.astype(np.int64) if whole else table.float32(table.rows))


def _split_folder(root: Path, chosen: str | None, official: str | None) -> Path | None:
    names = sorted(path.name for path in root.glob("split/*") if path.is_dir() and not path.name.startswith("."))
    if chosen is None and not names:
        return None
    chosen = chosen or (names[0] if len(names) == 1 else official)
    if chosen not in names:
        raise ValueError(f"{root}: pass split= with one of the folder's splits: {', '.join(names) or 'it has none'}")
    return root / "split" / str(chosen)


def _read_masks(folder: Path, count: int, what: str) -> dict[str, np.ndarray]:
    limits.check_memory(len(_MASKS) * count, folder)
    masks = {}
    for part, key in _MASKS.items():
        table = read_integers(require(folder, f"{part}.csv"))
        table.check_range(table.rows, 0, count - 1, what)
        masks[key] = assembly.mask(table.rows, count)
    return masks


def _read_links(path: Path, nodes: int) -> dict[str, torch.Tensor]:
    links = read_torch_arrays(path)
    ends = [links[key] for key in ("source_node", "target_node") if key in links]
    if "edge" not in links and len(ends) == 2 and ends[0].ndim == 1 and ends[0].shape == ends[1].shape:
        links["edge"] = torch.stack([end.long() for end in ends], dim=1)
    if "edge" not in links:
        raise ValueError(f"{path}: has no entry 'edge'")
    for key in {"edge", "edge_neg"} & set(links):
        if links[key].is_floating_point() or links[key].ndim != 2 or links[key].shape[1] != 2:
            raise ValueError(f"{path}: {key!r} must be integers of shape [count, 2], not {list(links[key].shape)}")
        links[key] = links[key].long()
        if ((links[key] < 0) | (links[key] >= nodes)).any():
            raise ValueError(f"{path}: {key!r} names a node outside 0 to {nodes - 1}")
    return links
