"""Breadth-first search on a GPU. A virtual warp of 1 to 32 threads shares each node's edges (Hong et al., 2011)."""

from importlib import import_module

import torch
from torch import Tensor

from fusedgnn.backends.cuda import runtime
from fusedgnn.backends.search import Frontier
from fusedgnn.codegen.triton.tiling import padded
from fusedgnn.graph.device import device_rows
from fusedgnn.graph.structure import Structure

VIRTUAL_WARPS = (1, 2, 4, 8, 16, 32)
_NOBODY = 2**31 - 1  # above every node's id
_EARLY_LANES = 4  # bottom-up, a node is mostly done within its first few edges


class CudaSearcher:
    def __init__(self, structure: Structure, virtual_warp: int | None) -> None:
        runtime.check_launcher()
        self.kernels = import_module("fusedgnn.backends.cuda.search_kernels")
        self.structure, self.virtual_warp = structure, virtual_warp
        self.visited = torch.zeros(structure.num_sources, dtype=torch.int8, device=structure.device)
        self.offers = torch.full_like(self.visited, _NOBODY, dtype=torch.int32)

    def visit(self, nodes: Tensor) -> None:
        self.visited.index_fill_(0, nodes, 1)

    def expand(self, frontier: Frontier) -> tuple[Tensor, Tensor]:
        rows = device_rows(self.structure, "target" if frontier.bottom_up else "source")
        if frontier.bottom_up:
            kernel, nodes, lanes = self.kernels.bottom_up, (self.visited == 0).nonzero()[:, 0], _EARLY_LANES
        else:
            kernel, nodes = self.kernels.top_down, frontier.nodes.contiguous()
            lanes = min(padded(frontier.edges // len(nodes) + 1), VIRTUAL_WARPS[-1])
        lanes = self.virtual_warp or lanes
        per_warp = VIRTUAL_WARPS[-1] // lanes
        if len(nodes):
            arguments = (rows.offsets, rows.neighbours, nodes, len(nodes), self.visited, self.offers, per_warp, lanes)
            runtime.launch(kernel, (-(-len(nodes) // per_warp),), arguments, self.structure.device, warps=1)
        found = ((self.offers != _NOBODY) & (self.visited == 0)).nonzero()[:, 0]
        return found, self.offers[found].long()
