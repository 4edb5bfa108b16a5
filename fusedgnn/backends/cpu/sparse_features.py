"""Products of input features that are mostly zeros, such as bags of words. Nothing is kept from call to call."""

import math
from functools import cache

import torch
from torch import Tensor

from fusedgnn.backends import memory
from fusedgnn.backends.log import record
from fusedgnn.codegen.c import sparse_features_source
from fusedgnn.native import Kernel, Target, Unavailable, current_target, ffi, load_kernel, usable_threads

# A multiplication costs about six of a dense product's, and finding an entry as much as 32 outputs. Measured with AVX2.
_MOST_NONZEROS, _OUTPUTS_PER_ENTRY = 0.16, 32
_CACHED_BYTES = 2 << 20  # the rows of a larger weight were measured to take twice as long
# With fewer rows, transposing the weight outweighs the gain. With fewer columns or outputs, the dense product is as
# fast as memory delivers the features.
_FEWEST_ROWS, _FEWEST_COLUMNS, _FEWEST_OUTPUTS = 512, 64, 16

_SAMPLE, _PRODUCT, _GRADIENT = range(3)  # see csrc/templates/sparse_features.c
_WORD = 64


@cache
def _kernel(target: Target, bits: int) -> Kernel | None:
    try:
        return load_kernel(sparse_features_source(bits), target)
    except Unavailable:
        return None


def suits(x: Tensor, weight: Tensor) -> bool:
    """Whether `x @ weight.T` should run here, by a sample of `x`. Both are plain matrices of one type."""
    (rows, columns), width = x.shape, weight.shape[0]
    if rows < _FEWEST_ROWS or columns < _FEWEST_COLUMNS or width < _FEWEST_OUTPUTS:
        return False
    if x.dtype not in (torch.float32, torch.float64) or not x.is_contiguous() or x.is_neg():
        return False
    if _kernel(current_target(), 8 * x.itemsize) is None:
        return False
    most = _MOST_NONZEROS * width / (width + _OUTPUTS_PER_ENTRY)
    if weight.nbytes > _CACHED_BYTES:
        most /= 2
    return bool(_call(_SAMPLE, x, width, int(1000 * most))) and is_finite(weight)


def is_finite(factor: Tensor) -> bool:
    """Zeros may be skipped only beside such a factor, since zero times infinity is not zero."""
    return math.isfinite(factor.sum())


def new_marks(x: Tensor) -> Tensor:
    """Room for a bit for each entry."""
    return memory.empty((-(-x.shape[1] // _WORD), len(x)), torch.int64)


def product(x: Tensor, weight: Tensor, bias: Tensor | None, into: Tensor | None, marks: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`, added to the contiguous `into` if there is one. `marks` receives where `x` is not zero."""
    out = memory.empty((len(x), len(weight)), x.dtype) if into is None else into
    factors = _plain(weight), None if bias is None else _plain(bias)
    _run("sparse_features", _PRODUCT, x, len(weight), into is not None, marks, out, *factors)
    return out


def weight_gradient(grad: Tensor, x: Tensor, marks: Tensor) -> Tensor:
    """`grad.T @ x`, for a finite `grad`."""
    out = memory.empty((grad.shape[1], x.shape[1]), x.dtype)
    _run("sparse_features.backward", _GRADIENT, _plain(x), len(out), 0, _plain(marks), out, _plain(grad))
    return out


def _plain(tensor: Tensor) -> Tensor:
    return memory.dense(tensor.resolve_neg())


def _run(name: str, task: int, x: Tensor, width: int, number: int, *others: Tensor | None) -> None:
    if _call(task, x, width, number, *others):
        raise MemoryError("not enough memory for a sparse product's scratch space")
    target = current_target()
    record(name, "cpu", "", target.name, _kernel(target, 8 * x.itemsize).tier)  # type: ignore[union-attr]


def _call(task: int, x: Tensor, width: int, number: int, *others: Tensor | None) -> int:
    c, kernel = ffi(), _kernel(current_target(), 8 * x.itemsize)
    assert kernel is not None
    pointers = c.new("uintptr_t[]", [0 if tensor is None else memory.address(tensor) for tensor in (x, *others)])
    extents, threads = c.new("int64_t[]", (task, *x.shape, width, number)), usable_threads(torch.get_num_threads())
    return kernel.function(c.new("fg_call *", (c.NULL, c.cast("void **", pointers), c.NULL, extents, threads)))
