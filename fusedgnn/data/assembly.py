"""What the readers and generators share in turning arrays into PyG objects."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch_geometric.data import Batch, Data

from fusedgnn.data import limits

_CHUNK = 2**18
_NOT_PER_EDGE = re.compile("index|edge_label|^(?:node_id|label_names|matrix_shape)$")


def tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(np.require(np.asarray(array), requirements=["C", "W"]))


def graph(source: np.ndarray, target: np.ndarray, num_nodes: int, **attributes: Any) -> Data:
    """Arrays among the attributes become tensors, and None is left out."""
    given = {key: tensor(value) if isinstance(value, np.ndarray) else value for key, value in attributes.items()}
    return Data(edge_index=tensor(np.stack([source, target], dtype=np.int64)), num_nodes=int(num_nodes), **given)


def mask(index: np.ndarray, size: int) -> np.ndarray:
    chosen = np.zeros(size, dtype=bool)
    chosen[index] = True
    return chosen


def masks(part: np.ndarray) -> dict[str, torch.Tensor]:
    return {key: tensor(part == i) for i, key in enumerate(("train_mask", "val_mask", "test_mask"))}


def distinct(keys: np.ndarray) -> np.ndarray:
    """As `np.unique`, which from NumPy 2.3 on hashes and is many times slower on large arrays."""
    return (keys := np.sort(keys))[np.append(True, keys[1:] != keys[:-1])[: len(keys)]]


def positions(sorted_keys: np.ndarray, keys: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """As `np.searchsorted` for a vector, which misses the cache at every step unless its keys come in order."""
    out = np.empty(len(keys), np.int64) if out is None else out
    for start in range(0, len(keys), _CHUNK):
        chunk = keys[start : start + _CHUNK]
        order = np.argsort(chunk)
        out[start : start + _CHUNK][order] = np.searchsorted(sorted_keys, chunk[order])
    return out


def contains(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Which of `keys`, none of them negative, are among `sorted_keys`."""
    return sorted_keys.take(positions(sorted_keys, keys), mode="clip") == keys if len(sorted_keys) else keys < 0


def renumber(codes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """`numbers[codes]`, in place."""
    for start in range(0, len(codes), _CHUNK):
        codes[start : start + _CHUNK] = numbers.take(codes[start : start + _CHUNK])
    return codes


def add_reverses(data: Data, wanted: Any = True, by_time: bool = False) -> None:
    """Appends each `wanted` edge's reverse, unless that is among them. `by_time`, its time must match too."""
    ends, wanted = data.edge_index.cpu().long().numpy(), np.broadcast_to(wanted, data.num_edges)
    keys = ends * data.num_nodes + ends[::-1]
    if by_time:
        pairs, moments = (np.unique(each, return_inverse=True)[1] for each in (keys, data.edge_time.numpy()))
        keys = pairs.reshape(2, -1) * len(moments) + moments
    if (lacking := tensor(wanted & ~contains(np.sort(keys[0][wanted]), keys[1]))).any():
        if isinstance(data, Batch):
            raise ValueError(f"{data.name}: undirected= does not apply to a collection of directed graphs")
        # PyG takes anything of the right length for the edges', such as the names of two classes beside two edges.
        for key in [key for key in data.edge_attrs() if not _NOT_PER_EDGE.search(key)]:
            values, rows = data[key], np.append(np.arange(len(lacking)), np.flatnonzero(lacking))
            data[key] = [values[i] for i in rows] if isinstance(values, list | tuple) else values[rows]
        data.edge_index = torch.cat([data.edge_index, data.edge_index[:, lacking].flip(0)], dim=1)


def targets(matrix: np.ndarray) -> np.ndarray:
    """A single column becomes a vector, which is what torch's losses take."""
    return matrix[:, 0] if matrix.shape[1] == 1 else matrix


def csr_matrix(values: Any, indices: Any, offsets: Any, shape: Any, where: object) -> scipy.sparse.csr_matrix:
    """SciPy's compiled code trusts these arrays, so they are checked in full before any of it runs."""
    try:
        if {indices.dtype.kind, offsets.dtype.kind} - {"i", "u"} or (offsets[1:] < offsets[:-1]).any():
            raise ValueError("its indices are not whole numbers, or its offsets are not in order")
        matrix = scipy.sparse.csr_matrix((values.astype(np.float32), indices, offsets), tuple(map(int, shape)))
        matrix.check_format(full_check=True)
        return matrix
    except (AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{where}: not a valid sparse matrix: {error}") from error


def dense(matrix: scipy.sparse.csr_matrix, where: object) -> np.ndarray:
    limits.check_memory(4 * matrix.shape[0] * matrix.shape[1], where)
    return matrix.toarray()


def collection(folder: Path, edges: np.ndarray, counts: tuple[np.ndarray, np.ndarray], *attributes: dict) -> Batch:
    """`edges` [count, 2] numbers each graph's nodes from 0. The others are of the nodes, the edges and the graphs."""
    if not len(counts[0]):
        raise ValueError(f"{folder}: holds no graphs")
    limits.check_memory(16 * int(counts[0].sum()), folder)
    sizes = (counts[0].tolist(), counts[1].tolist(), 1)
    pieces = {"edge_index": tensor(edges.T).split(sizes[1], dim=1), "num_nodes": sizes[0]}
    for arrays, size in zip(attributes, sizes, strict=True):
        pieces |= {key: tensor(array).split(size) for key, array in arrays.items() if array is not None}
    return Batch.from_data_list([Data(**{key: pieces[key][i] for key in pieces}) for i in range(len(counts[0]))])
