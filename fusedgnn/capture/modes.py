"""What the result of a call depends on beside its arguments."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from fusedgnn import compat


class Modes(NamedTuple):
    device: str
    grad: bool
    inference: bool
    autocast: torch.dtype | None
    default_dtype: torch.dtype
    context: tuple[Any, ...]

    @staticmethod
    def now(device: str) -> "Modes":
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return Modes(device, grad, inference, autocast, torch.get_default_dtype(), compat.autograd_context())

    def restored(self) -> AbstractContextManager[None]:
        return nullcontext() if Modes.now(self.device) == self else self._restored()

    @contextmanager
    def _restored(self) -> Iterator[None]:
        autocast = torch.autocast(self.device, self.autocast, enabled=self.autocast is not None)
        default_dtype = torch.get_default_dtype()
        with torch.inference_mode(self.inference), torch.set_grad_enabled(self.grad), autocast:
            torch.set_default_dtype(self.default_dtype)
            try:
                with compat.back_in(self.context):
                    yield
            finally:
                torch.set_default_dtype(default_dtype)
