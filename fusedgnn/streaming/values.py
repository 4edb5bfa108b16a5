"""What a forward pass is recorded as: tensors with a row per node, each made from earlier ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import count

import torch
from torch import Tensor

_serials = count()


class Value:
    spare_bytes = 0  # of temporaries, for each row that is being computed

    def __init__(self, like: Tensor, inputs: Sequence[Value] = ()) -> None:
        self.item: tuple[int, ...] = tuple(like.shape[1:])
        self.dtype: torch.dtype = like.dtype
        self.inputs = inputs
        self.serial = next(_serials)  # above those of its inputs

    @property
    def row_bytes(self) -> int:
        return math.prod(self.item) * self.dtype.itemsize

    def zeros(self, rows: int) -> Tensor:
        return torch.zeros((rows, *self.item), dtype=self.dtype)


class Given(Value):
    """The features, or a tensor of the model's."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        self.tensor = tensor


class RowWise(Value):
    """Each row depends on the same row of the inputs alone."""

    def __init__(
        self, like: Tensor, inputs: Sequence[Value], compute: Callable[[list[Tensor]], Tensor], spare: int = 0
    ) -> None:
        super().__init__(like, inputs)
        self.compute, self.spare_bytes = compute, spare
