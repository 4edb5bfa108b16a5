"""Allocating and copying tensors."""

import math
import weakref
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from fusedgnn.backends import pool
from fusedgnn.native import advise_huge_pages
from fusedgnn.native.process import fork_safe_lock

HUGE_PAGE = 2 << 20
_WORTH_SHARING = 32 << 10  # bytes
_CPU = torch.device("cpu")
_sharing = fork_safe_lock()  # torch leaves it to the caller that two threads do not start to share one storage
_stamps: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A large one comes from the pool, on huge pages."""
    size = math.prod(shape) * dtype.itemsize
    if size < HUGE_PAGE or torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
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
    """A differentiable copy that later writes to `tensor` do not reach. A large one is made only if a write comes."""
    if not (tensor.is_cpu and type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_plain_eager()):
        return tensor.clone()
    if tensor.nbytes < _WORTH_SHARING or tensor.is_neg() or tensor._is_zerotensor():
        return tensor.clone()
    shared = _shared(tensor)
    if shared is None:
        return empty(tensor.shape, tensor.dtype).copy_(tensor)
    pool.note_snapshot(shared)
    return shared


def stamp(tensor: torch.Tensor) -> object:
    """One object for as long as nothing writes to the tensor's memory, not even through `.data`. None if unknown."""
    is_marked = _shared(tensor.detach()) is not None
    return _stamps.setdefault(tensor.untyped_storage(), object()) if is_marked else None


def _shared(tensor: torch.Tensor) -> torch.Tensor | None:
    """A copy-on-write clone. The tensor stays marked as shared until its next write, even when the clone is gone."""
    storage = tensor.untyped_storage()
    if storage.resizable() and not storage.is_shared():  # else NumPy or another process may write it unseen
        with _sharing, suppress(RuntimeError):  # which some allocators raise
            if _stamps and not torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined]
                _stamps.pop(storage, None)
            return torch._lazy_clone(tensor)
    return None


def _address(tensor: torch.Tensor) -> int:
    return torch._C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize  # type: ignore[attr-defined]


#: Where a tensor may be read. `data_ptr` announces a write, and so would make the copy that a snapshot has put off.
address = getattr(torch.Tensor, "const_data_ptr", _address)


def is_plain_eager() -> bool:
    """Whether operations run as they are called, with no compiler or transform in between."""
    return not (is_compiling() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)
