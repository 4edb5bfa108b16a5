"""Dropout of a real tensor on the host, with torch's mask drawn by a kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedgnn.backends.cpu import draws
from fusedgnn.capture import idle

SPELLINGS = (torch.nn.functional.dropout, torch.dropout, torch.dropout_)


def dropout(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """`function(*args, **kwargs)`. Autograd records the same product, so a checkpoint may run it again unwatched."""
    given = dict(zip(("input", "p", "training" if function is SPELLINGS[0] else "train"), args, strict=False)) | kwargs
    x, is_on = given["input"], given.get("training", given.get("train")) is True
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided and not x.is_nested
    if not (is_on and is_plain and x.is_cpu and x.is_contiguous()):
        return function(*args, **kwargs)
    if (mask := draws.mask(x.shape, x.dtype, given.get("p"))) is None:
        return function(*args, **kwargs)
    idle.thread.hastened += x.numel()
    return x.mul_(mask) if function is torch.dropout_ or given.get("inplace") else x * mask
