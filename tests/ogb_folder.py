"""Writes a small, learnable data set in OGB's raw layout: `from tests.ogb_folder import write_ogb_folder`."""

import gzip
from pathlib import Path

import numpy as np
import torch

NAMES = {"node": "ogbn-arxiv", "link": "ogbl-ddi", "graph": "ogbg-molhiv"}
SPLITS = {"node": "time", "link": "target", "graph": "scaffold"}
PARTS = ("train", "valid", "test")


def write_csv(path, rows):
    """NaN becomes an empty field, as in OGB's files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [",".join("" if value != value else str(value) for value in np.atleast_1d(row)) or '""' for row in rows]
    path.write_bytes(gzip.compress("".join(f"{line}\n" for line in lines).encode()))


def write_ogb_folder(parent, kind="node", *, name=None, size=None, seed=0):
    """Write a data set of the kind "node", "link" or "graph" under `parent`, and return its folder.

    `name` defaults to a real one, so that OGB's evaluators accept it. `size` counts nodes, or graphs.
    """
    name = name or NAMES[kind]
    folder = Path(parent) / name.replace("-", "_")
    folder.mkdir(parents=True)
    (folder / "RELEASE_v1.txt").write_text(f"# Release note for {name}\n")
    split = folder / "split" / SPLITS[kind]
    split.mkdir(parents=True)
    write = {"node": _node_task, "link": _link_task, "graph": _graph_task}[kind]
    for stem, rows in write(split, size or (120 if kind == "graph" else 300), np.random.default_rng(seed)).items():
        write_csv(folder / "raw" / f"{stem}.csv.gz", rows)
    return folder


def _thirds(items, random):
    return dict(
        zip(PARTS, np.split(random.permutation(items), [len(items) * 6 // 10, len(items) * 8 // 10]), strict=True)
    )


def _write_index_split(split, count, random):
    for part, index in _thirds(np.arange(count), random).items():
        write_csv(split / f"{part}.csv.gz", index)


def _communities(nodes, classes, degree, random):
    """Labels, and pairs of nodes that mostly share one; each pair once."""
    label = random.permutation(nodes) % classes
    chance = np.where(label[:, None] == label, degree * classes, 0.4) / nodes
    return label, np.argwhere(np.triu(random.random((nodes, nodes)) < chance, 1))


def _one_graph(nodes, edges):
    return {"edge": edges, "num-node-list": [nodes], "num-edge-list": [len(edges)]}


def _node_task(split, nodes, random):
    label, edges = _communities(nodes, 4, 12, random)
    _write_index_split(split, nodes, random)
    features = (np.eye(8)[label] + 0.5 * random.standard_normal((nodes, 8))).round(4)
    year = random.integers(1990, 2021, nodes)
    return _one_graph(nodes, edges) | {"node-feat": features, "node-label": label, "node_year": year}


def _link_task(split, nodes, random):
    _, edges = _communities(nodes, 10, 20, random)
    absent = np.triu(np.ones((nodes, nodes), dtype=bool), 1)
    absent[tuple(edges.T)] = False
    parts = _thirds(edges, random)
    for part, positive in parts.items():
        negative = {} if part == "train" else {"edge_neg": random.permutation(np.argwhere(absent))[: len(positive)]}
        torch.save({"edge": positive, **negative}, split / f"{part}.pt")
    return _one_graph(nodes, parts["train"])


def _graph_task(split, graphs, random):
    """Paths are class 0 and rings class 1; the first feature hints at the class too."""
    label, sizes = random.permutation(graphs) % 2, random.integers(4, 12, graphs)
    edges = [[(i, (i + 1) % size) for i in range(size - 1 + ring)] for size, ring in zip(sizes, label, strict=True)]
    features = random.integers(0, 2, (sizes.sum(), 9))
    features[:, 0] += np.repeat(label, sizes)
    _write_index_split(split, graphs, random)
    return {
        "edge": np.concatenate(edges),
        "num-node-list": sizes,
        "num-edge-list": [len(graph) for graph in edges],
        "node-feat": features,
        "edge-feat": random.integers(0, 2, (sum(map(len, edges)), 3)),
        "graph-label": label,
    }
