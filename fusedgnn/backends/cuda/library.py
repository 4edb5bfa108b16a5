"""Plain sums by cuSPARSE, through torch's CSR product."""

import warnings

import torch
from torch import Tensor

from fusedgnn.graph.structure import Structure


class Product:
    """A graph's matrix, times a dense one, with a weight for each edge or with none."""

    def __init__(self, pattern: tuple[Tensor, Tensor, Tensor], size: tuple[int, int]) -> None:
        (self.offsets, self.columns, self.ids), self.size = pattern, size
        self.ones: dict[torch.dtype, Tensor] = {}

    def __call__(self, dense: Tensor, weight: Tensor | None = None) -> Tensor:
        if weight is None and dense.dtype not in self.ones:
            self.ones[dense.dtype] = self._matrix(torch.ones_like(self.ids, dtype=dense.dtype))
        sparse = self.ones[dense.dtype] if weight is None else self._matrix(weight.detach().index_select(0, self.ids))
        with torch.autocast(dense.device.type, enabled=False):
            return (sparse @ dense.detach().flatten(1).contiguous()).view(self.size[0], *dense.shape[1:]).detach()

    def _matrix(self, values: Tensor) -> Tensor:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # that CSR tensors are in beta
            parts = self.offsets, self.columns, values
            return torch.sparse_csr_tensor(*parts, self.size, device=values.device, check_invariants=False)


def product(structure: Structure, side: str) -> Product | None:
    """None where cuSPARSE will not do: its order of summation varies, and it leaves repeated entries undefined."""
    if torch.are_deterministic_algorithms_enabled() or structure.zero_copy or not 0 < structure.num_edges < 2**31:
        return None
    pattern = structure.derived(("library", side), lambda: _pattern(structure, side))
    size = structure.count(side), structure.count("source" if side == "target" else "target")
    return None if pattern is None else Product(pattern, size)


def _pattern(structure: Structure, side: str) -> tuple[Tensor, Tensor, Tensor] | None:
    source, target, ids = structure.list_edges(structure.device)
    rows, columns = (target, source) if side == "target" else (source, target)
    keys, order = (rows << 31 | columns).sort()
    offsets = torch.searchsorted(keys, torch.arange(structure.count(side) + 1, device=keys.device) << 31)
    pattern = offsets.int(), columns[order].int(), (order if ids is None else ids[order]).int()
    return None if len(keys) == 0 or (keys[1:] == keys[:-1]).any() else pattern
