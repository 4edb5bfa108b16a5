"""The Open Graph Benchmark's raw CSV layout, for node, link and graph tasks."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data

from fusedgnn.data import assembly, limits
from fusedgnn.data.datasets.pickles import read_torch_arrays
from fusedgnn.data.files import find, plain_name, read_bytes, require
from fusedgnn.data.formats.numeric import read_integers, read_matrix

_MOLECULES = "bace|bbbp|chembl|clintox|esol|freesolv|hiv|muv|pcba|sider|tox21|toxcast"
_OF_MOLECULES = "graphproppred/csv_mol_download"
# The archive's place on OGB's server, the official split, and whether its files list each undirected edge once.
DATA_SETS = {
    "ogbn-arxiv": ("nodeproppred/arxiv", "time", False),
    "ogbn-products": ("nodeproppred/products", "sales_ranking", True),
    "ogbn-proteins": ("nodeproppred/proteins", "species", True),
    "ogbl-citation2": ("linkproppred/citation-v2", "time", False),
    "ogbl-collab": ("linkproppred/collab", "time", True),
    "ogbl-ddi": ("linkproppred/ddi", "target", True),
    "ogbl-ppa": ("linkproppred/ppassoc", "throughput", True),
    "ogbg-ppa": ("graphproppred/ogbg_ppi_medium", "species", True),
    "ogbg-mollipo": (f"{_OF_MOLECULES}/lipophilicity", "scaffold", True),
    **{f"ogbg-mol{name}": (f"{_OF_MOLECULES}/{name}", "scaffold", True) for name in _MOLECULES.split("|")},
}
_MASKS = {"train": "train_mask", "valid": "val_mask", "test": "test_mask"}
_OTHER_LAYOUTS = ("triplet-type-list.csv", "edge_index_dict.npz", "data.npz")


def is_raw_folder(folder: Path) -> bool:
    return any(find(folder, name) for name in ("num-node-list.csv", "num-edge-list.csv", *_OTHER_LAYOUTS))


def read(raw: Path, split: str | None = None, name: str | None = None) -> Data:
    if any(find(raw, marker) for marker in _OTHER_LAYOUTS) and not find(raw, "edge.csv"):
        raise ValueError(f"{raw}: OGB's heterogeneous graphs and binary layout are not supported")
    root = raw.resolve().parent if raw.resolve().name == "raw" else raw.resolve()
    _, official, is_listed_once = DATA_SETS.get(name := name or _name_of(root), ("", None, False))
    edges, node_counts, edge_counts = _read_structure(raw)
    nodes, graphs = int(node_counts.sum()), len(node_counts)
    per_node = _read_attributes(raw, "node", "x", nodes)
    per_edge = _read_attributes(raw, "edge", "edge_attr", len(edges))
    if path := find(raw, "node-label.csv"):
        per_node["y"] = _read_values(path, nodes, "node")
    if is_listed_once:  # As in OGB's loader, each edge is followed by its reverse.
        edges, edge_counts = np.stack([edges, edges[:, ::-1]], axis=1).reshape(-1, 2), 2 * edge_counts
        per_edge = {key: np.repeat(values, 2, axis=0) for key, values in per_edge.items()}

    splits = _split_folder(root, split, official)
    if (labels := find(raw, "graph-label.csv")) or graphs != 1:
        per_graph = {"y": labels and _read_values(labels, graphs, "graph")} | _read_masks(splits, graphs, "graph")
        data = assembly.collection(raw, edges, (node_counts, edge_counts), per_node, per_edge, per_graph)
    else:
        has_links = splits and any(splits.glob("*.pt"))
        links = {part: _read_links(require(splits, f"{part}.pt"), nodes) for part in _MASKS if splits and has_links}
        per_node |= {"link_split": links} if links else _read_masks(splits, nodes, "node")
        data = assembly.graph(edges[:, 0], edges[:, 1], nodes, **per_node, **per_edge)
    return data.update({"name": name})


def _name_of(root: Path) -> str:
    """From the folder's name as OGB's loader or its archive has it, or else from the release note."""
    notes = [read_bytes(note).decode("latin-1") for note in sorted(root.glob("RELEASE_v*.txt"))]
    for name, (archive, _, _) in DATA_SETS.items():
        if root.name.lower().replace("_", "-") == name or (notes and archive.endswith(f"/{root.name}")):
            return name
    return [*re.findall(r"ogb[nlg]-\w+", " ".join(notes)), re.sub(r"^(ogb[nlg])_", r"\1-", root.name)][0]


def _read_structure(raw: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    node_counts, edge_counts = (read_integers(require(raw, f"num-{kind}-list.csv")) for kind in ("node", "edge"))
    node_counts.check_range(node_counts.rows, 0, limits.MAX_NODES, "the number of nodes")
    edge_counts.check_length(len(node_counts.rows), "graphs")
    edge_counts.refuse(edge_counts.rows < 0, "the number of edges is negative")
    edges = read_integers(require(raw, "edge.csv"), width=2)
    edges.check_length(sum(edge_counts.rows.tolist()), "edges")
    limits.check_nodes_are_backed(int(node_counts.rows.sum()), len(edges.rows), node_counts.path)
    sizes = np.repeat(node_counts.rows, edge_counts.rows)[:, None] if len(node_counts.rows) > 1 else node_counts.rows
    edges.refuse((edges.rows < 0) | (edges.rows >= sizes), "the edge names a node outside its graph")
    return edges.rows, node_counts.rows, edge_counts.rows


def _read_attributes(raw: Path, kind: str, feature_key: str, count: int) -> dict[str, Any]:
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


def _read_masks(folder: Path | None, count: int, what: str) -> dict[str, np.ndarray]:
    tables = {key: read_integers(require(folder, f"{part}.csv")) for part, key in _MASKS.items() if folder}
    for table in tables.values():
        table.check_range(table.rows, 0, count - 1, what)
    return {key: assembly.mask(table.rows, count) for key, table in tables.items()}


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
