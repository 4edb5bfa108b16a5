"""The graph that users hold."""

from __future__ import annotations

import operator
from typing import Any

import torch

from fusedgnn.graph.cache import own_index, structure_of, structure_of_rows
from fusedgnn.graph.formats import compressed_rows, sparse_edges
from fusedgnn.graph.structure import Structure

MAX_NODES = 2**31 - 1


class Graph:
    """A validated, immutable list of edges from sources to targets. Make one with `from_edge_index` or `from_sparse`.

    Attributes:
        num_sources, num_targets: Node counts; they differ only in a bipartite graph.
        num_edges: Per-edge inputs and outputs have this many rows, in the order in which the edges were given.
        weight: The values of the sparse matrix that the graph came from, else None.
    """

    def __init__(
        self,
        index: torch.Tensor,
        size: tuple[int, int],
        structure: Structure | None,
        device: torch.device,
        loops: bool = False,
        weight: torch.Tensor | None = None,
    ) -> None:
        # A compiled graph cannot hold a structure. It passes the index on, and the kernel's operator looks that up.
        self._index = index
        self._structure = structure
        self._loops = loops
        self.num_sources, self.num_targets = size
        self.device = device
        self.weight = weight

    @classmethod
    def from_edge_index(
        cls, edge_index: torch.Tensor, num_nodes: int | None = None, *, size: tuple[int, int] | None = None
    ) -> Graph:
        """Edges from `edge_index[0]` to `edge_index[1]`: int32 or int64, in any order, duplicates and loops allowed.

        Args:
            num_nodes: The default is the largest id plus one.
            size: `(sources, targets)` of a bipartite graph, in place of `num_nodes`.
        """
        edge_index = checked_index(edge_index)
        if size is None:
            if num_nodes is None:
                num_nodes = max(int(edge_index.max()) + 1, 0) if edge_index.numel() else 0
            size = (num_nodes, num_nodes)
        elif num_nodes is not None:
            raise ValueError("give num_nodes or size, not both")
        if torch.compiler.is_compiling():
            return cls(edge_index, size, None, edge_index.device)
        size = _checked_size(size)
        return cls._of(structure_of(edge_index, *size), edge_index.device)

    @classmethod
    def from_sparse(cls, adj_t: Any) -> Graph:
        """A torch.sparse, torch_sparse or SciPy matrix, whose entry (i, j) is an edge from j to i.

        Edges keep the matrix's storage order. Its values become `weight`, so that `spmm(graph, x)` is `adj_t @ x`.
        """
        rows = None if torch.compiler.is_compiling() else compressed_rows(adj_t)
        if rows is None:
            return cls._from_entries(adj_t)
        offsets, columns, values = rows
        structure = structure_of_rows(adj_t, offsets, columns, lambda: cls._from_entries(adj_t)._built())
        return cls._of(structure, columns.device, values)

    @classmethod
    def _from_entries(cls, adj_t: Any) -> Graph:
        edge_index, size, values = sparse_edges(adj_t)
        graph = cls.from_edge_index(edge_index, size=size)
        graph.weight = values
        return graph

    @classmethod
    def _of(cls, structure: Structure, device: torch.device, weight: torch.Tensor | None = None) -> Graph:
        size = (structure.num_sources, structure.num_targets)
        structure = structure if structure.device == device else structure.on(device)
        return cls(own_index(structure), size, structure, device, structure.loops, weight)

    def to(self, device: torch.device | str, non_blocking: bool = False, *, zero_copy: bool = False) -> Graph:
        """This graph on another device.

        Args:
            non_blocking: Applies to `weight`, as in `Tensor.to`.
            zero_copy: Leave the edges in pinned host memory, from where a GPU reads them as it needs them.
        """
        device = torch.empty(0, device=device).device  # with its index
        weight = None if self.weight is None else self.weight.to(device, non_blocking=non_blocking)
        return Graph._of(self._built().moved(device, zero_copy), device, weight)

    @property
    def num_edges(self) -> int:
        return self._index.shape[1] + (min(self.num_sources, self.num_targets) if self._loops else 0)

    @property
    def edge_index(self) -> torch.Tensor:
        """A new int64 tensor of shape [2, num_edges]."""
        index = self._index.to(self.device, torch.int64, copy=True)
        if self._loops:
            loops = torch.arange(self.num_edges - index.shape[1], device=self.device)
            index = torch.cat([index, loops.expand(2, -1)], dim=1)
        return index

    def _built(self) -> Structure:
        """The structure, which a graph made inside compiled code does not have yet."""
        if self._structure is None:
            structure = structure_of(self._index, self.num_sources, self.num_targets)
            self._index = own_index(structure)
            self._structure = structure.with_loops() if self._loops else structure
        return self._structure

    def _rows_at(self, end: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.index_select(0, self._index[int(end == "target")].to(self.device))

    def _degrees(self, end: str, count: int) -> torch.Tensor:
        ids = self._index[int(end == "target")].to(self.device).clamp(0, count)  # a GPU finds bad ids later
        return ids.new_zeros(count + 1).index_add_(0, ids, ids.new_ones(()).expand_as(ids))[:count]

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph._of, (self._built(), self.device, self.weight)

    def __repr__(self) -> str:
        return f"Graph(num_sources={self.num_sources}, num_targets={self.num_targets}, num_edges={self.num_edges})"


def checked_index(edge_index: torch.Tensor) -> torch.Tensor:
    if not isinstance(edge_index, torch.Tensor) or edge_index.layout != torch.strided:
        raise ValueError(
            f"edge_index must be a dense tensor, not {type(edge_index).__name__}; a sparse matrix goes to from_sparse"
        )
    if edge_index.dim() != 2 or edge_index.shape[0] != 2:
        raise ValueError(f"edge_index must have shape [2, edges], not {list(edge_index.shape)}")
    if edge_index.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"edge_index must hold int32 or int64 ids, not {edge_index.dtype}")
    if edge_index.is_meta:
        raise ValueError("edge_index is on the meta device, so it holds no edges")
    # PyG's EdgeIndex wraps a plain tensor.
    return edge_index.as_tensor() if type(edge_index).__name__ == "EdgeIndex" else edge_index  # type: ignore[attr-defined]


def _checked_size(size: tuple[int, int]) -> tuple[int, int]:
    try:
        sources, targets = map(operator.index, size)
    except (TypeError, ValueError):
        raise ValueError(f"num_nodes must be an integer, and size a pair of integers; got {size}") from None
    if min(sources, targets) < 0 or max(sources, targets) > MAX_NODES:
        raise ValueError(f"num_nodes and size must be between 0 and {MAX_NODES}, not {size}")
    return sources, targets
