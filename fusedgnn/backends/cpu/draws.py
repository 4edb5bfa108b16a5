"""Dropout with torch's own masks, bit for bit. Torch draws one number at a time, and a kernel a vector of them.

The generator ends in the state in which torch would leave it. Neither that state's layout nor the way of drawing is
documented, so the kernel is compared with torch once in each process, and is not used if they differ.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.backends import memory
from fusedgnn.codegen.c import draws_source
from fusedgnn.native import Kernel, Target, Unavailable, current_target, ffi, load_kernel
from fusedgnn.native.process import fork_safe_lock

_FEWEST = 1 << 12  # values. Timed: torch draws fewer in the time that it takes to read and set the state
_STATE_BYTES = 5056
_BITS = {
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
    torch.float32: torch.int32,
    torch.float64: torch.int64,
}
_lock = fork_safe_lock()


def mask(shape: Sequence[int], dtype: torch.dtype, rate: Any) -> Tensor | None:
    """What dropout multiplies a contiguous tensor on the host by; None if torch has to draw it."""
    if not (type(rate) is float and 0 < rate < 1 and dtype in _BITS and compat.is_unobserved()):
        return None
    if math.prod(shape) < _FEWEST:
        return None
    with compat.without_function_modes():
        kernel = _kernel(current_target())
        return None if kernel is None else _draw(kernel, memory.empty(shape, dtype), 1 - rate, torch.default_generator)


def _draw(kernel: Kernel, out: Tensor, keep: float, generator: torch.Generator) -> Tensor | None:
    before = generator.get_state()
    state, c = before.clone(), ffi()
    pointers = c.new("uintptr_t[]", [out.data_ptr(), state.data_ptr()])
    numbers = c.new("int64_t[]", [out.numel(), math.ceil(keep * 2**53), out.itemsize, _kept_bits(keep, out.dtype)])
    kernel.function(c.new("fg_call *", (c.NULL, c.cast("void **", pointers), c.NULL, numbers, 1)))
    with _lock:
        if not torch.equal(generator.get_state(), before):  # another thread has drawn these numbers meanwhile
            return None
        generator.set_state(state)
    return out


@lru_cache(maxsize=64)
def _kept_bits(keep: float, dtype: torch.dtype) -> int:
    return int(torch.ones(1, dtype=dtype, device="cpu").div_(keep).view(_BITS[dtype]))


@cache
def _kernel(target: Target) -> Kernel | None:
    try:
        kernel = load_kernel(draws_source(), target)
    except Unavailable:
        return None
    ours, theirs = (torch.Generator("cpu").manual_seed(0) for _ in range(2))
    if len(ours.get_state()) != _STATE_BYTES:
        return None
    for dtype in _BITS:
        expected = torch.empty(_FEWEST + 1, dtype=dtype, device="cpu").bernoulli_(0.7, generator=theirs).div_(0.7)
        found = _draw(kernel, torch.empty_like(expected), 0.7, ours)
        if found is None or not (torch.equal(found, expected) and torch.equal(ours.get_state(), theirs.get_state())):
            return None
    return kernel
