"""Large tensors on huge pages. Touching fresh small pages costs more than most kernels do."""

from collections.abc import Sequence

import torch

from fusedgnn.native import advise_huge_pages

HUGE_PAGE = 2 << 20
_CPU = torch.device("cpu")


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=_CPU)
    if tensor.nbytes >= 2 * HUGE_PAGE:
        advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor.contiguous()`, outside autograd."""
    if not tensor.is_cpu:
        return tensor.detach().contiguous()
    return tensor if tensor.is_contiguous() else empty(tensor.shape, tensor.dtype).copy_(tensor.detach())
