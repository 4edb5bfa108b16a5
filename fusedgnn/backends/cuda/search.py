"""Breadth-first search on a GPU. A virtual warp of 1 to 32 threads shares each node's edges (Hong et al., 2011).

A hub is cut into pieces, each with a virtual warp of its own.
"""

from importlib import import_module

import torch
from torch import Tensor

from fusedgnn.backends.cuda import runtime
from fusedgnn.backends.search import Frontier
from fusedgnn.codegen.triton.tiling import padded
from fusedgnn.graph.device import device_rows, device_work
from fusedgnn.graph.structure import Structure

VIRTUAL_WARPS = (1, 2, 4, 8, 16, 32)
_NOBODY = 2**31 - 1  # above every node's id
SEGMENT = 256  # edges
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
        side = "target" if frontier.bottom_up else "source"
        rows, (work, _) = device_rows(self.structure, side), device_work(self.structure, side, SEGMENT)
        if frontier.bottom_up:
            kernel, active, lanes = self.kernels.bottom_up, self.visited == 0, _EARLY_LANES
        else:
            kernel = self.kernels.top_down
            active = torch.zeros_like(self.visited, dtype=torch.bool).index_fill_(0, frontier.nodes, True)
            lanes = min(padded(frontier.edges // len(frontier.nodes) + 1), VIRTUAL_WARPS[-1])
        nodes = work.rows.to(active.device)  # from the host, if the edges stay there
        items = (active[nodes] & (nodes >= 0)).nonzero()[:, 0].contiguous()
        lanes = self.virtual_warp or lanes
        per_warp = VIRTUAL_WARPS[-1] // lanes
        if len(items):
            lists = (*work[:3], items, len(items), rows.offsets, rows.neighbours)
            arguments = (*lists, self.visited, self.offers, per_warp, lanes)
            runtime.launch(kernel, (-(-len(items) // per_warp),), arguments, self.structure.device, warps=1)
        found = ((self.offers != _NOBODY) & (self.visited == 0)).nonzero()[:, 0]
        offers = self.offers[found]
        if frontier.bottom_up:
            at = rows.offsets[found.to(rows.offsets.device)] + offers.to(rows.offsets.device)
            offers = rows.neighbours[at].to(found.device)
        return found, offers.long()
