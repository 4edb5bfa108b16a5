"""The `.npz` files of gnn-benchmark. PyG's reader would drop their weights and set each positive feature to 1."""

import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from torch_geometric.data import Data

from fusedgnn.data import assembly, limits
from fusedgnn.data.files import ARCHIVE_ERRORS, cause, read_bytes


def read(path: Path) -> Data:
    content = read_bytes(path)
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:  # Members with names are never opened.
            limits.check_archive(zipfile.ZipFile(io.BytesIO(content)).infolist(), path.stat().st_size, "its content")
            adjacency = _matrix(arrays, "adj")
            if (nodes := adjacency.shape[0]) != adjacency.shape[1] or not (adjacency.data >= 0).all():
                raise ValueError("adj is not a square matrix of weights from 0")
            x, y = _per_node(arrays, "attr", "attr_matrix", nodes), _per_node(arrays, "labels", "labels", nodes)
    except (*ARCHIVE_ERRORS, KeyError, MemoryError) as error:
        raise ValueError(f"{path}: is damaged, or not a graph's .npz file: {cause(error)}") from error
    # The files store many edges one way only, and the benchmark uses them undirected.
    (adjacency := adjacency.maximum(adjacency.T)).sum_duplicates()
    x = None if x is None else (x[:, None] if x.ndim == 1 else x).astype(np.float32, copy=False)
    y = None if y is None else y.astype(np.float32 if y.dtype.kind == "f" else np.int64)
    weights = None if ((edges := adjacency.tocoo()).data == 1).all() else edges.data
    return assembly.graph(edges.row, edges.col, nodes, edge_weight=weights, x=x, y=y)


def _matrix(arrays: Any, key: str) -> Any:
    values, indices, offsets, shape = (arrays[f"{key}_{part}"] for part in ("data", "indices", "indptr", "shape"))
    return assembly.csr_matrix(values, indices, offsets, shape, key)


def _per_node(arrays: Any, key: str, dense_key: str, nodes: int) -> np.ndarray | None:
    values = assembly.dense(_matrix(arrays, key), key) if f"{key}_data" in arrays else arrays.get(dense_key)
    if values is not None and (values.ndim not in (1, 2) or len(values) != nodes or values.dtype.kind not in "biuf"):
        raise ValueError(f"{key} has shape {values.shape} of {values.dtype}, but the graph has {nodes:,} nodes")
    return values
