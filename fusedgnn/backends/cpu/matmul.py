"""The layers' dense products, in float32, where torch's BLAS leaves the processor half idle.

On AMD processors MKL does not use AVX-512, and this kernel is twice as fast. With AVX2 it is ahead only on tall, thin
products. Elsewhere torch's own is used.
"""

import math
from functools import cache

import torch
from torch import Tensor

from fusedgnn.backends import memory
from fusedgnn.codegen.c import matmul_source
from fusedgnn.native import Kernel, Target, Unavailable, current_target, ffi, load_kernel, machine, usable_threads

_LEAST_WORK = 1 << 22  # multiplications; less does not repay the call
# By target, the fewest rows and the most weights. With more, a general BLAS blocks better.
_SHAPES = {"avx512": (256, 1 << 21), "avx2": (4096, 1 << 17)}


@cache
def _kernel(target: Target) -> Kernel | None:
    try:
        return load_kernel(matmul_source(), target)
    except Unavailable:
        return None


@cache
def _winning_shapes(target: Target) -> tuple[int, int] | None:
    return _SHAPES.get(target.name) if "AMD" in machine().cpu and torch.backends.mkl.is_available() else None


def suits(x: Tensor, weight: Tensor) -> bool:
    """Whether `x @ weight.T` and its gradients should run here. Both are plain and of one type."""
    if not (shapes := _winning_shapes(target := current_target())) or x.dtype is not torch.float32:
        return False
    rows, weights, (fewest_rows, most_weights) = math.prod(x.shape[:-1]), weight.numel(), shapes
    return rows >= fewest_rows and rows * weights >= _LEAST_WORK and weights <= most_weights and bool(_kernel(target))


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None, into: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, added to the contiguous `into` if there is one."""
    x, weight, bias = _rows(x), weight.resolve_neg(), None if bias is None else _rows(bias)
    out = memory.empty((len(x), len(weight)), x.dtype) if into is None else into
    strides = (len(weight), x.stride(0), 1, weight.stride(1), weight.stride(0))
    _call((out, x, weight, bias), (*strides, len(x), *weight.shape, into is not None, False))
    return out


def transposed_product(first: Tensor, second: Tensor, sums: Tensor | None = None) -> Tensor:
    """`first.T @ second`, a sum over the nodes. `sums` receives `first.sum(0)`."""
    first, second = _rows(first), _rows(second)
    out = memory.empty((first.shape[1], second.shape[1]), first.dtype)
    strides = (out.shape[1], 1, first.stride(0), second.stride(0), 1)
    _call((out, first, second, sums), (*strides, *out.shape, len(first), False, True))
    return out


def _rows(tensor: Tensor) -> Tensor:
    tensor = tensor.resolve_neg()
    return tensor if tensor.stride(-1) == 1 else memory.dense(tensor)


def _call(tensors: tuple[Tensor | None, ...], strides_and_extents: tuple[int, ...]) -> None:
    c, kernel = ffi(), _kernel(current_target())
    assert kernel is not None
    pointers = c.new("uintptr_t[]", [0 if tensor is None else memory.address(tensor) for tensor in tensors])
    numbers = c.new("int64_t[]", strides_and_extents)
    threads = usable_threads(torch.get_num_threads())
    if kernel.function(c.new("fg_call *", (c.NULL, c.cast("void **", pointers), numbers, numbers + 5, threads))):
        raise MemoryError("not enough memory for a dense product's scratch space")
