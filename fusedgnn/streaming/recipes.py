"""How to make any rows of a tensor that is never held whole, from the rows of earlier ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import count

import torch
from torch import Tensor

_serials = count()


class Recipe:
    spare_bytes = 0  # of temporaries, for each row that is being computed

    def __init__(self, like: Tensor, inputs: Sequence[Recipe] = ()) -> None:
        self.item: tuple[int, ...] = tuple(like.shape[1:])
        self.dtype, self.inputs = like.dtype, inputs
        self.serial = next(_serials)  # above those of its inputs

    @property
    def row_bytes(self) -> int:
        return math.prod(self.item) * self.dtype.itemsize

    def zeros(self, rows: int) -> Tensor:
        return torch.zeros((rows, *self.item), dtype=self.dtype)


class Supplied(Recipe):
    """The features, or a tensor of the model's."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        self.tensor = tensor


class Gathered(Recipe):
    """For each edge of `index`, a node tensor's row at its source (0) or its target (1)."""

    def __init__(self, of_nodes: Recipe, index: Tensor, end: int) -> None:
        super().__init__(of_nodes.zeros(0))
        self.of_nodes, self.index, self.end = of_nodes, index, end


class RowWise(Recipe):
    """Each row depends on the same row of the inputs alone."""

    def __init__(
        self, like: Tensor, inputs: Sequence[Recipe], compute: Callable[[list[Tensor]], Tensor], spare: int = 0
    ) -> None:
        super().__init__(like, inputs)
        self.compute, self.spare_bytes = compute, spare


def made_from(recipes: Sequence[Recipe]) -> list[Recipe]:
    """They and all their inputs, in an order in which they can run."""
    found, pending = set(), list(recipes)
    while pending:
        if (recipe := pending.pop()) not in found:
            found.add(recipe)
            pending += recipe.inputs
    return sorted(found, key=lambda recipe: recipe.serial)
