"""Allocating and copying tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fusedgnn import compat
from fusedgnn.backends import pool
from fusedgnn.native import advise_huge_pages, ffi

HUGE_PAGE = 2 << 20
_CPU = torch.device("cpu")
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A large one comes from the pool, on huge pages."""
    size = math.prod(shape) * dtype.itemsize
    if size < HUGE_PAGE or compat.dispatch_depth() or compat.transforms_are_active():
        return torch.empty(shape, dtype=dtype, device=_CPU)
    if (storage := pool.take(size)) is not None:
        return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, shape)  # type: ignore[call-overload]
    tensor = torch.empty(shape, dtype=dtype, device=_CPU)
    advise_huge_pages(tensor.data_ptr(), size)
    return tensor


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor.contiguous()`, outside autograd."""
    if not tensor.is_cpu:
        return tensor.detach().contiguous()
    return tensor if tensor.is_contiguous() else empty(tensor.shape, tensor.dtype).copy_(tensor.detach())


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A differentiable copy, which no write to `tensor` reaches. What is expanded stays so, if it needs no gradient."""
    repeats = [type(step) is int and step == 0 for step in tensor.stride()] if type(tensor) in _PLAIN else []
    if True in repeats and tensor.numel() and not tensor.requires_grad and compat.is_plain_eager():
        return tensor[tuple(slice(1 if each else None) for each in repeats)].clone().expand(tensor.shape)
    is_large = repeats and tensor.is_cpu and compat.is_plain_eager() and tensor.nbytes >= HUGE_PAGE
    return empty(tensor.shape, tensor.dtype).copy_(tensor) if is_large and tensor.is_contiguous() else tensor.clone()


def as_bytes(tensor: torch.Tensor, start: int = 0, short_by: int = 0) -> Any:
    """The memory of a contiguous tensor on the host, for as long as that lives. Two compare by `memcmp`."""
    return ffi().buffer(ffi().cast("char *", address(tensor) + start), tensor.nbytes - start - short_by)


#: Where a tensor may be read. `data_ptr` announces a write, and so would copy a lazy clone of the user's.
address = getattr(torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr)
