"""Read sparse matrices as edges. A row is a target and a column is a source."""

import sys
from typing import Any, NamedTuple

import numpy as np
import torch

from fusedgnn import compat


class SparseEdges(NamedTuple):
    edge_index: torch.Tensor
    size: tuple[int, int]  # sources, targets
    values: torch.Tensor | None


def is_torch_sparse_package(matrix: object) -> bool:
    module = sys.modules.get("torch_sparse")
    return module is not None and isinstance(matrix, module.SparseTensor)


def compressed_rows(matrix: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None] | None:
    """The offsets, columns and values of a matrix that is stored by rows, else None."""
    if is_torch_sparse_package(matrix):
        return matrix.csr()
    if isinstance(matrix, torch.Tensor) and matrix.layout == torch.sparse_csr and matrix.crow_indices().dim() == 1:
        return matrix.crow_indices(), matrix.col_indices(), matrix.values()
    return None


def sparse_edges(matrix: Any) -> SparseEdges:
    """The stored entries, in the order in which they are stored."""
    if isinstance(matrix, torch.Tensor) and matrix.layout != torch.strided:
        return _from_torch(matrix)
    if is_torch_sparse_package(matrix):
        rows, columns, values = matrix.coo()
        return SparseEdges(torch.stack([columns, rows]), (matrix.size(1), matrix.size(0)), values)
    scipy_sparse = sys.modules.get("scipy.sparse")
    if scipy_sparse is not None and scipy_sparse.issparse(matrix) and matrix.ndim == 2:
        entries = matrix.tocoo()
        edge_index = torch.from_numpy(np.stack([entries.col, entries.row]))
        return SparseEdges(edge_index, (entries.shape[1], entries.shape[0]), torch.from_numpy(entries.data.copy()))
    kind = "a dense tensor" if isinstance(matrix, torch.Tensor) else type(matrix).__name__
    raise ValueError(f"adj_t must be a 2-D torch.sparse, torch_sparse or SciPy sparse matrix, not {kind}")


def _from_torch(matrix: torch.Tensor) -> SparseEdges:
    if matrix.sparse_dim() != 2 or matrix.dim() != 2 + matrix.dense_dim():
        raise ValueError(
            f"adj_t must have two sparse dimensions and no batch dimension, not shape {list(matrix.shape)}"
        )
    size = (matrix.shape[1], matrix.shape[0])
    if matrix.layout == torch.sparse_coo:
        if matrix.requires_grad:  # only a coalesced tensor passes gradients on from its values
            matrix = matrix.coalesce()
        indices, values = compat.coo_parts(matrix)
        return SparseEdges(indices.flip(0), size, matrix.values() if matrix.requires_grad else values)
    if matrix.layout == torch.sparse_csr:
        columns = matrix.col_indices()
        rows = _uncompressed(matrix.crow_indices(), size[1], len(columns))
    elif matrix.layout == torch.sparse_csc:
        rows = matrix.row_indices()
        columns = _uncompressed(matrix.ccol_indices(), size[0], len(rows))
    else:
        raise ValueError(f"adj_t must be in COO, CSR or CSC layout, not {matrix.layout}")
    return SparseEdges(torch.stack([columns, rows]), size, matrix.values())


def _uncompressed(offsets: torch.Tensor, count: int, entries: int) -> torch.Tensor:
    # torch does not check these when it makes the tensor.
    lengths = offsets.diff()
    if len(offsets) != count + 1 or offsets[0] != 0 or offsets[-1] != entries or (lengths < 0).any():
        raise ValueError(f"adj_t: its {len(offsets)} offsets must be {count + 1} that rise from 0 to {entries}")
    return torch.repeat_interleave(lengths, output_size=entries)
