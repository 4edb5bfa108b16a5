"""What capture may ask of tensors and sizes. `compiled.py` answers for the compiler's, which hold no data."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Regime:
    is_eager, is_exported = True, False
    runs_the_code = True  # itself, with its own buffers, rather than Dynamo's graph of it

    def is_plain(self, tensor: Any) -> bool:
        return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested

    def may_read(self, tensor: Tensor) -> bool:
        """Whether a look at its data costs no wait."""
        return tensor.is_cpu

    def are_equal(self, first: Any, second: Any) -> bool:
        return first == second

    def estimate(self, size: Any) -> int:
        return size

    def edges_for_costs(self, count: Any) -> int:
        return count

    def shape_for_costs(self, shape: Sequence[Any]) -> Sequence[int]:
        return shape

    def fixed(self, value: Any) -> Any:
        return value

    def with_free_numbers(self, name: str, args: Sequence[Any]) -> Sequence[Any]:
        return args

    def replaced(self, tensor: Tensor, result: Tensor) -> bool:
        """Whether later code gets `result` wherever it has `tensor`, with no change to either object."""
        return False
