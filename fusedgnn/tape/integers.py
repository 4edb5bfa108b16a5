"""Kernels compute in floating point. That suits masks and counts, but not ids and timestamps."""

import math
from functools import lru_cache

import torch

from fusedgnn.tape.form import VIEWS, Node
from fusedgnn.tape.nodes import value_of

_EXACT_IN_FLOAT32 = 1 << 24
_KEEP_MAGNITUDE = (*VIEWS, "expand", "cat", "gather", "detach", "neg", "abs", "relu", "floor", "max", "min", "where")


@lru_cache(maxsize=16384)
def _magnitude(each: Node) -> float:
    """A bound on the absolute value of a mask or an integer."""
    if each.dtype is torch.bool or each.op == "const":
        return abs(value_of(each)) if each.op == "const" else 1
    bounds = [_magnitude(arg) for arg in each.args]
    if each.op in _KEEP_MAGNITUDE or (each.op == "cast" and each.args[0].dtype.itemsize <= each.dtype.itemsize):
        return max(bounds)
    if each.op == "fold" and each.attr[0] != "prod":
        return bounds[0] * math.prod(each.args[0].shape)
    if each.dtype.itemsize < 4:  # which wraps around
        return math.inf
    return {"add": sum, "sub": sum, "mul": math.prod}.get(each.op, lambda _: math.inf)(bounds)  # type: ignore[operator]


def is_exact_in_kernel(each: Node) -> bool:
    if each.op in ("lt", "le", "eq", "ne") and not any(arg.floating for arg in each.args):
        return all(_magnitude(arg) <= _EXACT_IN_FLOAT32 for arg in each.args)
    return not each.integral or _magnitude(each.args[0] if each.op == "aggregate" else each) <= _EXACT_IN_FLOAT32
