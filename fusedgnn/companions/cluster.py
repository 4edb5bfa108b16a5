"""The functions of torch-cluster."""

import torch
from torch import Tensor

from fusedgnn import sampling
from fusedgnn.sampling import *  # noqa: F403
from fusedgnn.sampling.walk_operators import row_entries

__version__ = "1.6.3"
__all__ = [*(name for name in sampling.__all__ if name.islower() and name != "triplets"), "neighbor_sampler"]


def neighbor_sampler(start: Tensor, rowptr: Tensor, size: float) -> Tensor:
    """Edge ids, drawn without replacement from each start's row: a share of it if `size` is at most 1, else so many."""
    if not size > 0:
        raise ValueError(f"size must be above 0, not {size}")
    owners, edges = row_entries(rowptr, start)
    shuffled = torch.randperm(len(edges), device=edges.device)
    wanted = (size * (rowptr[start + 1] - rowptr[start]).double()).ceil()[owners] if size <= 1 else int(size)
    return edges[shuffled[owners[shuffled].argsort(stable=True)]][edges - rowptr[start][owners] < wanted]
