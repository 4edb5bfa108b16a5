"""Gives each rank random numbers of its own within a model, and leaves alone those that ranks draw alike outside it."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch_geometric.nn import MessagePassing

from fusedgnn.distributed import ranks

# Marks a rank's own seed. It is part of the generator's state, so a checkpoint's second run draws what its first did.
_OWN = 0x52414E4B


class OwnRandomness:
    """Hooks on a model, and on those of its parts that may be called alone and draw masks."""

    def __init__(self, model: nn.Module) -> None:
        self._calls: list[ExitStack] = []
        self._attach(model, True)

    def _attach(self, module: nn.Module, is_wanted: bool) -> None:
        if is_wanted or any(isinstance(part, MessagePassing | nn.Dropout) for part in module.modules()):
            module.register_forward_pre_hook(self._before, prepend=True)
            module.register_forward_hook(self._after, always_call=True)
            for child in () if isinstance(module, MessagePassing) else module.children():
                self._attach(child, False)

    def _before(self, module: nn.Module, args: Any) -> None:
        self._calls.append(undo := ExitStack())
        if torch.initial_seed() >> 32 != _OWN:
            seed = _OWN << 32 | int(torch.randint(1 << 32, (ranks.size(),))[ranks.rank()])
            gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
            undo.enter_context(torch.random.fork_rng(gpus))
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed(seed)

    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        self._calls.pop().close()
