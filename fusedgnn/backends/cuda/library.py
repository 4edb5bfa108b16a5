"""Plain sums by cuSPARSE, through torch's CSR product."""

import warnings

import torch
from torch import Tensor

from fusedgnn.graph.structure import Structure


def product(structure: Structure, side: str, dense: Tensor, weight: Tensor | None) -> Tensor | None:
    """None where cuSPARSE will not do: its order of summation varies, and it leaves repeated entries undefined."""
    if torch.are_deterministic_algorithms_enabled() or structure.zero_copy or not 0 < structure.num_edges < 2**31:
        return None
    pattern = structure.derived(("library", side), lambda: _pattern(structure, side))
    if pattern is None:
        return None
    offsets, columns, ids = pattern

    def matrix(values: Tensor) -> Tensor:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # that CSR tensors are in beta
            size = (structure.count(side), len(dense))
            return torch.sparse_csr_tensor(offsets, columns, values, size, device=dense.device, check_invariants=False)

    if weight is None:
        sparse = structure.derived(("library", side, dense.dtype), lambda: matrix(dense.new_ones(len(columns))))
    else:
        sparse = matrix(weight.detach().index_select(0, ids))
    with torch.autocast(dense.device.type, enabled=False):
        return (sparse @ dense.detach().flatten(1).contiguous()).view(len(offsets) - 1, *dense.shape[1:]).detach()


def _pattern(structure: Structure, side: str) -> tuple[Tensor, Tensor, Tensor] | None:
    source, target, ids = structure.list_edges(structure.device)
    rows, columns = (target, source) if side == "target" else (source, target)
    keys, order = (rows << 31 | columns).sort()
    offsets = torch.searchsorted(keys, torch.arange(structure.count(side) + 1, device=keys.device) << 31)
    pattern = offsets.int(), columns[order].int(), (order if ids is None else ids[order]).int()
    return None if len(keys) == 0 or (keys[1:] == keys[:-1]).any() else pattern
