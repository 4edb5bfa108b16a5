"""Cut each item of a tensor into components, and join components again. Each is the other's gradient.

Torch's `unbind` and `stack` would do, but their second derivative fills a whole tensor for each component.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.backends import memory
from fusedgnn.graph.structure import plain_tensors

Shape = tuple[int, ...]


class Components:
    """Of that shape, at those flat positions of an item. They may overlap, and need not cover it."""

    def __init__(self, item: Shape, shape: Shape, positions: np.ndarray) -> None:
        self.item, self.shape, self.size = item, shape, math.prod(item)
        self.count, inverse = len(positions) // math.prod(shape), np.argsort(positions)
        self.is_whole = np.array_equal(positions[inverse], np.arange(self.size))
        self.is_in_order = np.array_equal(positions, np.arange(self.size))
        with plain_tensors():
            self.positions, self.inverse = (torch.tensor(each, device="cpu") for each in (positions, inverse))

    def cut(self, tensor: Tensor) -> Sequence[Tensor]:
        if self.count == 1 and self.is_in_order:
            return [_in_shape(tensor, self.item, self.shape)]
        return _cut(self, tensor) if _is_recorded([tensor]) else self.plainly_cut(tensor)

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        if self.count == 1 and self.is_in_order:
            return _in_shape(parts[0], self.shape, self.item)
        return _join(self, *parts) if _is_recorded(parts) else self.plainly_joined(parts)

    def plainly_cut(self, tensor: Tensor) -> Sequence[Tensor]:
        rows = tensor.shape[: tensor.dim() - len(self.item)]
        flat = tensor.reshape(*rows, self.size)
        flat = flat if self.is_in_order else _picked(flat, self.positions)
        return flat.reshape(*rows, self.count, *self.shape).unbind(len(rows))

    def plainly_joined(self, parts: Sequence[Tensor]) -> Tensor:
        rows = parts[0].shape[: parts[0].dim() - len(self.shape)]
        flat = torch.stack(list(parts), len(rows), out=_room((*rows, self.count, *self.shape), parts[0]))
        flat = flat.reshape(*rows, len(self.positions))
        if not self.is_whole:
            flat = flat.new_zeros(*rows, self.size).scatter_add(
                -1, self.positions.to(flat.device).expand_as(flat), flat
            )
        elif not self.is_in_order:
            flat = _picked(flat, self.inverse)
        return compat.unsafe_view(flat, (*rows, *self.item))


def _in_shape(tensor: Tensor, old: Shape, new: Shape) -> Tensor:
    return tensor if old == new else tensor.reshape((*tensor.shape[: tensor.dim() - len(old)], *new))


def _is_recorded(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors) and _is_plain(tensors[0])


def _is_plain(tensor: Tensor) -> bool:
    return compat.is_plain_eager() and not compat.is_legacy_batched(tensor)


def _room(shape: Shape, like: Tensor) -> Tensor | None:
    is_large = like.is_cpu and math.prod(shape) * like.itemsize >= memory.HUGE_PAGE
    return memory.empty(shape, like.dtype) if is_large and _is_plain(like) else None


def _picked(flat: Tensor, positions: Tensor) -> Tensor:
    index = positions.to(flat.device).expand(*flat.shape[:-1], -1)
    return torch.gather(flat, -1, index, out=_room(index.shape, flat))


class _Cut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, components: Components, tensor: Tensor) -> tuple[Tensor, ...]:
        ctx.components = components
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in components.plainly_cut(tensor))

    @staticmethod
    def backward(ctx: Any, *parts: Tensor | None) -> tuple[None, Tensor | None]:
        if (given := next((each for each in parts if each is not None), None)) is None:
            return None, None
        return None, ctx.components.joined([torch.zeros_like(given) if each is None else each for each in parts])


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, components: Components, *parts: Tensor) -> Tensor:
        ctx.components = components
        ctx.set_materialize_grads(False)
        return components.plainly_joined(parts)

    @staticmethod
    def backward(ctx: Any, whole: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *([None] * ctx.components.count if whole is None else ctx.components.cut(whole))


_cut, _join = compat.direct_apply(_Cut), compat.direct_apply(_Join)
