"""Defining operators of torch. Numbers and seeds reach them as tensors, or a tracer would keep the example's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedgnn.compat import never_compiled
from fusedgnn.sampling.tree import MAX_POINTS

_library = torch.library.Library("fusedgnn", "FRAGMENT")
_TAGS = (torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag)


def define(schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = _library.define(schema, tags=_TAGS)
    _library.impl(name, never_compiled(function), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusedgnn::{name}", fake, lib=_library)


def some_ids(like: Tensor, *rest: Any) -> Tensor:
    """The fake of a vector whose length depends on the data."""
    return like.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def random_seed() -> Tensor:
    return torch.randint(1 << 62, (), device="cpu")


def generator(seed: Tensor, device: Any = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(int(seed))


def as_count(name: str, value: int) -> Tensor:
    if torch.jit.is_scripting():
        return torch.tensor(value)
    else:
        if isinstance(value, Tensor) and not value.is_floating_point():
            return value
        if not isinstance(value, (int, np.integer, torch.SymInt)):
            raise ValueError(f"{name} must be an integer of 0 or more, not " + repr(value))
        return torch.scalar_tensor(min(value, MAX_POINTS), dtype=torch.int64, device="cpu")


def as_real(value: float) -> Tensor:
    """Outside TorchScript, also of a tensor or of several numbers."""
    if torch.jit.is_scripting():
        return torch.tensor(value, dtype=torch.float64)
    else:
        if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
            return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")
        return value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64, device="cpu")
