"""The layers' linear maps: on the faster product where there is one, and with large results on huge pages.

Touching fresh small pages costs as much as the product.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.nn import functional

from fusedgnn.backends import memory
from fusedgnn.backends.cpu import matmul
from fusedgnn.backends.memory import is_plain_eager
from fusedgnn.backends.selection import current_key

_LARGE = memory.HUGE_PAGE // 2  # values in the input or the output


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, add_to: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias + add_to`.

    Args:
        add_to: A temporary that the caller gives up, since it may be overwritten. It may hold each row of the
            result split into heads, and the result then does too.
    """
    if not torch.compiler.is_compiling() and x.dim() == 2:
        if (x.shape[0] * max(weight.shape) >= _LARGE or _uses_kernel(x, weight)) and _fits(x, weight, bias, add_to):
            return _Linear.apply(x, weight, bias, add_to)
        if bias is None and add_to is not None and add_to.dim() == 2 and _fits(x, weight, bias, add_to):
            return add_to.addmm_(x, weight.t())
    product = functional.linear(x, weight, bias)
    if add_to is None:
        return product
    return add_to + (product.view(add_to.shape) if _is_split(add_to, x, weight) else product)


def _is_split(add_to: Tensor, x: Tensor, weight: Tensor) -> bool:
    return x.dim() == 2 and add_to.shape[0] == x.shape[0] and add_to.numel() == x.shape[0] * weight.shape[0]


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None, add_to: Tensor | None) -> bool:
    """Whether the product may be written into memory of our own choice."""
    if x.shape[1] != weight.shape[1] or (bias is not None and bias.shape != weight.shape[:1]):
        return False
    if add_to is not None and not (add_to.is_contiguous() and _is_split(add_to, x, weight)):
        return False
    plain = all(_is_ordinary(tensor, x.dtype) for tensor in (x, weight, bias, add_to) if tensor is not None)
    return plain and is_plain_eager() and not torch.is_autocast_enabled("cpu")


def _uses_kernel(x: Tensor, weight: Tensor) -> bool:
    """Other back ends, and whatever counts or traces torch's operations, must see the product."""
    return matmul.suits(x, weight) and current_key(x.device) == "cpu" and not torch._C._len_torch_dispatch_stack()


def _is_ordinary(tensor: Tensor, dtype: torch.dtype) -> bool:
    dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and tensor.is_cpu
    real = tensor.dtype is dtype and dtype.is_floating_point
    return dense and real and not tensor._is_zerotensor() and not _functorch.is_legacy_batchedtensor(tensor)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, add_to: Tensor | None) -> Tensor:
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        shape = (len(x), len(weight))
        ctx.uses_kernel = _uses_kernel(x, weight)
        if add_to is None:
            if ctx.uses_kernel:
                return matmul.product(x, weight, bias)
            out = memory.empty(shape, x.dtype)
            return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)
        ctx.mark_dirty(add_to)
        if ctx.uses_kernel:
            matmul.product(x, weight, bias, into=add_to)
        else:
            rows = add_to.view(shape).addmm_(x, weight.T)
            if bias is not None:
                rows.add_(bias)
        return add_to

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, needs_addend = ctx.needs_input_grad
        rows = grad.reshape(len(grad), -1)
        direct = (
            ctx.uses_kernel and not torch.is_grad_enabled() and is_plain_eager() and _is_ordinary(rows, torch.float32)
        )
        return (
            (matmul.product if direct else linear)(rows, weight.T) if needs_x else None,
            (matmul.transposed_product(rows, x) if direct else rows.T @ x) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
            grad if needs_addend else None,
        )
