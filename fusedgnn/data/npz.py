"""The `.npz` files of gnn-benchmark (Amazon, Coauthor and the full citation graphs)."""

import io
import math
import zipfile
from pathlib import Path

import numpy as np
import scipy.sparse
from torch_geometric.data import Data

from fusedgnn.data import assembly, limits
from fusedgnn.data.files import ARCHIVE_ERRORS, read_bytes

_CSR_PARTS = ("data", "indices", "indptr", "shape")
# The other members hold names, often as pickles; they are never opened.
_MEMBERS = ("attr_matrix", "labels", *(f"{key}_{part}" for key in ("adj", "attr", "labels") for part in _CSR_PARTS))


def read(path: Path) -> Data:
    arrays = _read_arrays(path)
    adjacency = _matrix(arrays, "adj", path)
    if adjacency is None or adjacency.shape[0] != adjacency.shape[1]:
        raise ValueError(f"{path}: expected a square matrix in adj_data, adj_indices, adj_indptr and adj_shape")
    nodes = adjacency.shape[0]
    if not (adjacency.data >= 0).all():
        raise ValueError(f"{path}: adj_data holds a negative value or NaN")
    # The files store many edges one way only, and the benchmark uses them undirected.
    adjacency = adjacency.maximum(adjacency.T)
    adjacency.sum_duplicates()
    edges = adjacency.tocoo()

    x, y = (_per_node(arrays, *keys, nodes, path) for keys in (("attr", "attr_matrix"), ("labels", "labels")))
    return assembly.graph(
        edges.row,
        edges.col,
        nodes,
        edge_weight=None if (edges.data == 1).all() else edges.data,
        x=None if x is None else (x[:, None] if x.ndim == 1 else x).astype(np.float32, copy=False),
        y=None if y is None else y.astype(np.float32 if y.dtype.kind == "f" else np.int64),
    )


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    content = read_bytes(path)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = [member for member in archive.infolist() if member.filename.removesuffix(".npy") in _MEMBERS]
            limits.check_archive(members, path.stat().st_size, "its content")
            contents = ((member.filename, archive.open(member).read(member.file_size)) for member in members)
            return {name.removesuffix(".npy"): parse_npy(content) for name, content in contents}
    except ARCHIVE_ERRORS as error:
        raise ValueError(f"{path}: is truncated, damaged or not an .npz file of numbers: {error}") from error


def parse_npy(content: bytes, kinds: str = "biuf") -> np.ndarray:
    """Unlike `np.load`, this allocates nothing on the header's word."""
    stream = io.BytesIO(content)
    old = np.lib.format.read_magic(stream) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    shape, column_major, dtype = read_header(stream)
    if dtype.kind not in kinds:
        raise ValueError(f"an array holds {dtype}")
    if min(shape, default=0) < 0:
        raise ValueError(f"an array has the shape {shape}")
    values = np.frombuffer(content, dtype, math.prod(shape), stream.tell())
    return values.reshape(shape, order="F" if column_major else "C").copy()


def _matrix(arrays: dict[str, np.ndarray], key: str, path: Path) -> scipy.sparse.csr_matrix | None:
    missing = [f"{key}_{part}" for part in _CSR_PARTS if f"{key}_{part}" not in arrays]
    if len(missing) == len(_CSR_PARTS):
        return None
    if missing:
        raise ValueError(f"{path}: {missing[0]} is missing")
    values, indices, offsets, shape = (arrays[f"{key}_{part}"] for part in _CSR_PARTS)
    return assembly.csr_matrix(values, indices, offsets, shape, f"{path}, {key}")


def _per_node(arrays: dict[str, np.ndarray], key: str, dense_key: str, nodes: int, path: Path) -> np.ndarray | None:
    matrix = _matrix(arrays, key, path)
    values = arrays.get(dense_key) if matrix is None else assembly.dense(matrix, path)
    if values is not None and (values.ndim not in (1, 2) or len(values) != nodes):
        raise ValueError(f"{path}: {key} has shape {values.shape}, but the graph has {nodes:,} nodes")
    return values
