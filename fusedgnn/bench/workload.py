"""A graph, and the forms of it that rivals may build ahead. Each is built once for all the cases on that graph."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fusedgnn.graph import Graph


class Csr:
    """A square matrix's pattern. `order` holds the position, among the given entries, of each stored one."""

    def __init__(self, rows: Tensor, columns: Tensor, size: int) -> None:
        self.size = size
        self.order = torch.argsort(rows * size + columns, stable=True)
        self.counts = torch.bincount(rows, minlength=size)
        # MKL takes 32-bit indices; given wider ones, torch converts them on every call.
        index = torch.int32 if len(rows) < 2**31 else torch.int64
        self.offsets = torch.cat([self.counts.new_zeros(1), self.counts.cumsum(0)]).to(index)
        self.columns = columns.to(index)[self.order]

    @cached_property
    def transposed(self) -> "Csr":
        return Csr(self.columns.long(), torch.repeat_interleave(self.counts), self.size)

    @cached_property
    def ones(self) -> Tensor:
        return torch.ones(len(self.columns), device=self.columns.device)

    def matrix(self, values: Tensor) -> Tensor:
        return torch.sparse_csr_tensor(self.offsets, self.columns, values, (self.size,) * 2, check_invariants=False)


@dataclass
class Workload:
    """`graph_of` gives each node's graph, in a collection of small ones."""

    name: str
    edge_index: Tensor
    num_nodes: int
    graph_of: Tensor | None = None

    @classmethod
    def load(cls, path_or_name: str, device: torch.device | str = "cpu") -> "Workload":
        from fusedgnn.data import load

        data = load(path_or_name)
        if not data.num_edges:
            raise ValueError(f"{path_or_name}: has no edges, so there is nothing to measure")
        return cls(data.name, data.edge_index.contiguous().to(device), data.num_nodes, data.batch)

    @classmethod
    def generated(cls, nodes: int, edges: int, device: torch.device | str) -> "Workload":
        """Skewed degrees, and no repeated edges. Unlike `load`, it does not need PyG."""
        random = torch.Generator().manual_seed(0)
        ends = torch.randperm(nodes, generator=random)[(torch.rand(2, edges, generator=random) ** 2 * nodes).long()]
        cells = (ends[0] * nodes + ends[1]).to(device).unique()
        return cls("generated", torch.stack([cells // nodes, cells % nodes]), nodes)

    @property
    def device(self) -> torch.device:
        return self.edge_index.device

    @property
    def num_edges(self) -> int:
        return self.edge_index.shape[1]

    @cached_property
    def graph(self) -> Graph:
        return Graph.from_edge_index(self.edge_index, self.num_nodes)

    @cached_property
    def csr(self) -> Csr:
        """A row is a target."""
        return Csr(self.edge_index[1], self.edge_index[0], self.num_nodes)
