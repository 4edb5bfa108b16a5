"""What a call depends on or does beside its arguments and results: torch's modes, and writes to memory."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, _autograd
from torch._C._functorch import maybe_current_level
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad

from fusedgnn.capture.lazy import found

# They hand out memory to write to.
_MAY_WRITE = frozenset({"numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage"})
_AUTOGRAD_KEYS = (DispatchKey.AutogradFunctionality, DispatchKey.ADInplaceOrView)
_TRACING_MODES = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)
_SMALL = 1 << 12  # values


def modes(device: str) -> tuple[Any, ...]:
    """Forward-mode gradients are off inside an autograd.Function, and a checkpoint sets the hooks."""
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    hooks = _autograd._top_saved_tensors_default_hooks(True)
    forward, level = torch._C._is_fwd_grad_enabled(), maybe_current_level()
    return torch.is_grad_enabled(), forward, torch.is_inference_mode_enabled(), autocast, hooks, level


def context() -> tuple[Any, ...]:
    """The modes in which a lazy tensor must not outlive the code that made it. A checkpoint runs its part again."""
    hooks = _autograd._top_saved_tensors_default_hooks(True)
    return torch._C._is_fwd_grad_enabled(), hooks, maybe_current_level(), forward_ad._current_level


def saves_by_hooks() -> bool:
    return _autograd._top_saved_tensors_default_hooks(True) is not None


def is_faked() -> bool:
    """Whether a tracer's tensors without data are being made."""
    return bool(torch._C._len_torch_dispatch_stack()) and any(map(torch._C._get_dispatch_mode, _TRACING_MODES))


def restored(earlier: tuple[Any, ...], device: str) -> AbstractContextManager[None]:
    return nullcontext() if modes(device) == earlier else _restored(device, *earlier[:-1])


@contextmanager
def _restored(device: str, grad: bool, forward: bool, inference: bool, autocast: Any, hooks: Any) -> Iterator[None]:
    with ExitStack() as undo:
        while (top := _autograd._top_saved_tensors_default_hooks(True)) not in (hooks, None):
            _autograd._pop_saved_tensors_default_hooks()
            undo.callback(_autograd._push_saved_tensors_default_hooks, *top)
        undo.enter_context(temporarily_clear_interpreter_stack())  # no recording starts within a transform
        undo.enter_context(torch.inference_mode(inference))
        undo.enter_context(torch.set_grad_enabled(grad))
        undo.enter_context(torch.autograd.forward_ad._set_fwd_grad_enabled(forward))
        undo.enter_context(torch.autocast(device, autocast, enabled=autocast is not None))
        yield


@contextmanager
def autograd_again() -> Iterator[None]:
    """Within `__torch_dispatch__`, where autograd has had its turn."""
    with ExitStack() as undo:
        for key in _AUTOGRAD_KEYS:
            undo.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def written(name: str, in_place: bool, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call may change."""
    if name in ("batch_norm", "instance_norm"):
        return found(Tensor, (args[1:], kwargs))
    if " " in name or name in _MAY_WRITE or kwargs.get("max_norm") is not None:
        return found(Tensor, (args, kwargs))
    if in_place or kwargs.get("inplace"):
        return found(Tensor, args[0] if args else kwargs)
    return found(Tensor, kwargs["out"]) if "out" in kwargs else []


def overlap(first: Tensor, second: Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return first is second or torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def is_sole_user_of_memory(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return storage.resizable() and torch._C._storage_Use_Count(storage._cdata) == 2  # the tensor, and `storage`


def version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def is_written_unseen(tensor: Tensor) -> bool:
    """Whether it is a small buffer that NumPy shares, and so may be written with no call of torch."""
    plain = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.numel() <= _SMALL
    return plain and not tensor.untyped_storage().resizable()


def moments(batch: Tensor) -> tuple[Tensor, Tensor]:
    return torch.var_mean(batch.detach().to(torch.promote_types(batch.dtype, torch.float32)), 0, correction=0)


class RunningStatistics(NamedTuple):
    """BatchNorm's, and what stands for the variance and the mean of a batch that they have not yet seen."""

    variance: Tensor
    mean: Tensor
    momentum: float
    moments: list[Any]

    def touches(self, tensor: Tensor) -> bool:
        return overlap(self.mean, tensor) or overlap(self.variance, tensor)

    def apply(self, variance: Tensor, mean: Tensor, count: int) -> None:
        for running, batch in ((self.variance, variance.detach() * (count / (count - 1))), (self.mean, mean.detach())):
            running.data.lerp_(batch.to(running.dtype), self.momentum)  # torch's own kernel leaves the version too
