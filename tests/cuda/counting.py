"""Count what the host asks of a device, and how often it would have to wait for the answer."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.backends.cuda import runtime

_aten = torch.ops.aten
_WAITING = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_FREE = ("aten._unsafe_view", "aten.promote_types")
_INDEXING = (_aten.index.Tensor, _aten.index_put.default, _aten.index_put_.default)


class Counter(compat.TorchDispatchMode):
    """Names torch's `operations`, views and allocations included, our `kernels`, and the calls that `waits`.

    `launches` are the kernels, and the operations that compute something.
    """

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[str] = []
        self.kernels: list[str] = []
        self.launches: list[str] = []
        self.waits: list[str] = []
        self.dtypes: set[torch.dtype] = set()
        self._patches, self._literal = ExitStack(), None

    def __enter__(self) -> "Counter":
        # Neither a launch nor a read of a tensor's memory reaches the dispatcher.
        self._patches.enter_context(mock.patch.object(runtime, "launch", self._launching(runtime.launch)))
        self._patches.enter_context(mock.patch.object(runtime.Bound, "__call__", runtime.Bound.through_triton))
        for name in ("tolist", "numpy"):
            self._patches.enter_context(mock.patch.object(Tensor, name, self._reading(name)))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._patches.close()
        super().__exit__(*error)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations.append(str(function))
        if not (function.is_view or "empty" in str(function) or str(function).startswith(_FREE)):
            self.launches.append(str(function))
        waits = not _WAITING.isdisjoint(function.tags)
        if function in _INDEXING:
            waits = any(index is not None and index.dtype is torch.bool for index in args[1])
        self.waits += [str(function)] * (waits and args[0] is not self._literal)
        result = function(*args, **kwargs or {})
        if function is _aten.lift_fresh.default and result.device.type == "cpu":  # `torch.tensor` of a host's number
            self._literal = result
        self.dtypes.update([result.dtype] if isinstance(result, Tensor) else [])
        return result

    def _launching(self, launch: Callable[..., None]) -> Callable[..., None]:
        def counted(kernel: Any, *rest: Any, **options: Any) -> None:
            self.kernels.append(kernel.fn.__name__)
            self.launches.append(kernel.fn.__name__)
            waits = len(self.waits)
            with compat.without_dispatch_modes():
                launch(kernel, *rest, **options)
            del self.waits[waits:]  # the interpreter's own

        return counted

    def _reading(self, name: str) -> Callable[..., Any]:
        read = getattr(Tensor, name)

        def counted(tensor: Tensor, **options: Any) -> Any:
            self.waits += [name] * (not tensor.is_cpu)
            return read(tensor, **options)

        return counted
