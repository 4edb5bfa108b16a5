"""Work per node that torch has an operation for: on the faster product where there is one, and into pooled memory."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusedgnn.backends import memory, pool
from fusedgnn.backends.cpu import matmul, sparse_features
from fusedgnn.backends.selection import current_key
from fusedgnn.compat import dispatch_depth, is_legacy_batched, is_plain_eager, is_zero_tensor, unsafe_view

_LARGE = memory.HUGE_PAGE // 2  # values in the input or the output


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, add_to: Tensor | None = None, *, same_bits: bool = False
) -> Tensor:
    """`x @ weight.T + bias + add_to`.

    Args:
        add_to: A temporary that the caller gives up, since it may be overwritten. It may hold each row of the
            result split into heads, and the result then does too.
        same_bits: Leave the forward product to torch, so that only the gradients are rounded otherwise.
    """
    if not torch.compiler.is_compiling() and x.dim() > 2 and add_to is None and _uses_kernel(x, weight):
        if x.is_contiguous() and _fits(rows := x.flatten(0, -2), weight, bias, None):
            return unsafe_view(
                _Linear.apply(rows, weight, bias, None, same_bits, False), (*x.shape[:-1], weight.shape[0])
            )
    elif not torch.compiler.is_compiling() and x.dim() == 2:
        if (x.shape[0] * max(weight.shape) >= _LARGE or _uses_kernel(x, weight)) and _fits(x, weight, bias, add_to):
            return _Linear.apply(x, weight, bias, add_to, same_bits, False)
        if bias is None and add_to is not None and add_to.dim() == 2 and _fits(x, weight, bias, add_to):
            return add_to.addmm_(x, weight.t())
    product = functional.linear(x, weight, bias)
    if add_to is None:
        return product
    return add_to + (product.view(add_to.shape) if _is_split(add_to, x, weight) else product)


def linears(x: Tensor, *pairs: tuple[Tensor, Tensor | None]) -> list[Tensor]:
    """Of one input, each with a weight and a bias. Each product adds its gradient for `x` onto that of the next."""
    (weight, bias), *rest = pairs
    is_large = not torch.compiler.is_compiling() and x.dim() == 2 and x.numel() >= _LARGE
    if rest and is_large and x.requires_grad and _fits(x, weight, bias, None):
        out, x = _Linear.apply(x, weight, bias, None, False, True)
    else:
        out = linear(x, weight, bias)
    return [out, *linears(x, *rest)] if rest else [out]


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
    return matmul.suits(x, weight) and _is_unwatched_cpu(x)


def _is_unwatched_cpu(x: Tensor) -> bool:
    """Other back ends, and whatever counts or traces torch's operations, must see the product."""
    return current_key(x.device) == "cpu" and not dispatch_depth()


def _is_ordinary(tensor: Tensor, dtype: torch.dtype) -> bool:
    dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and tensor.is_cpu
    real = tensor.dtype is dtype and dtype.is_floating_point
    return dense and real and not is_zero_tensor(tensor) and not is_legacy_batched(tensor)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *rest: Any) -> Any:
        """If the last argument is true, it also hands on `x`, for another Linear alone to take."""
        ctx.set_materialize_grads(False)
        out = _Linear.product(ctx, x, *rest[:-1])
        return (out, x) if rest[-1] else out

    @staticmethod
    def product(ctx: Any, x: Tensor, weight: Tensor, bias: Any, add_to: Any, same_bits: bool) -> Tensor:
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        is_sparse = not (needs_x or same_bits) and _is_unwatched_cpu(x) and sparse_features.suits(x, weight)
        marks = sparse_features.new_marks(x) if is_sparse and needs_weight else None
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None, marks)
        shape = (len(x), len(weight))
        ctx.uses_kernel = _uses_kernel(x, weight)
        if add_to is not None:
            ctx.mark_dirty(add_to)
        if is_sparse:
            return sparse_features.product(x, weight, bias, add_to, marks)
        if add_to is None:
            if ctx.uses_kernel and not same_bits:
                return matmul.product(x, weight, bias)
            out = memory.empty(shape, x.dtype)
            return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)
        if ctx.uses_kernel:
            matmul.product(x, weight, bias, into=add_to)
        else:
            rows = add_to.view(shape).addmm_(x, weight.T)
            if bias is not None:
                rows.add_(bias)
        return add_to

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, onward: Tensor | None = None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return onward, *[None] * 5
        x, weight, marks = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, needs_addend, *_ = ctx.needs_input_grad
        rows = grad.reshape(len(grad), -1)
        is_plain = not torch.is_grad_enabled() and is_plain_eager() and _is_ordinary(rows, rows.dtype)
        direct = is_plain and ctx.uses_kernel
        # A root's gradient is the first of two, and autograd adds the second in place only if no pool refers to it.
        with pool.bypassed() if needs_addend else nullcontext():
            multiply: Any = matmul.product if direct and onward is None else linear
            of_x = multiply(rows, weight.T, None, onward) if needs_x else None
        of_weight: Tensor | None
        if is_plain and marks is not None and _is_ordinary(x, rows.dtype) and sparse_features.is_finite(rows):
            of_weight, of_bias = sparse_features.weight_gradient(rows, x, marks), rows.sum(0) if needs_bias else None
        elif direct and needs_weight:
            of_bias = rows.new_empty(rows.shape[1]) if needs_bias else None
            of_weight = matmul.transposed_product(rows, x, of_bias)
        else:
            of_weight, of_bias = rows.T @ x if needs_weight else None, rows.sum(0) if needs_bias else None
        return of_x, of_weight, of_bias, grad if needs_addend else None, None, None


def relu(x: Tensor) -> Tensor:
    """By torch's kernels. A generated one would keep the input for the gradient, beside the output."""
    return _Relu.apply(x) if x.is_contiguous() and _is_ordinary(x, x.dtype) and is_plain_eager() else x.relu()


class _Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out = torch.clamp_min(x, 0, out=memory.empty(x.shape, x.dtype))
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (out,), masked = ctx.saved_tensors, torch.ops.aten.threshold_backward
        if torch.is_grad_enabled() or not (is_plain_eager() and _is_ordinary(grad, out.dtype)):
            return masked(grad, out, 0)
        return masked.grad_input(grad, out, 0, grad_input=memory.empty(out.shape, out.dtype))
