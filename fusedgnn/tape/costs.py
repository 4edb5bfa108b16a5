"""The cost model: what torch does faster than a kernel. It reads sizes alone, so a call always gets the same answer."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from fusedgnn.tape.form import ENDS, VIEWS, Node, walk
from fusedgnn.tape.nodes import value_of

_MOST_WEIGHTS = 384 * 384
_MOST_WEIGHTS_ON_A_GPU = 1024
_WORTH_STORING = 1024
_TOY_EDGES, _BATCH_EDGES = 1 << 10, 1 << 13
_FEWEST_STEPS = 1 << 21  # values that torch would make, or sixteen multiplications
_EXACT_IN_FLOAT32 = 1 << 24
_KEEP_MAGNITUDE = (*VIEWS, "expand", "cat", "gather", "detach", "neg", "abs", "relu", "floor", "max", "min", "where")


class Setting(NamedTuple):
    """All that a plan depends on beside its tape."""

    on_cpu: bool
    saves_memory: bool  # rather than time
    may_look: bool  # at the data, which compiled code cannot, nor a rank that sees only its part


def multiplies_in_kernel(outputs: Sequence[Node], setting: Setting) -> bool:
    """A kernel computes a product again for the gradient, which beats storing it only while the weights are small.

    A GPU's kernels have no tiled product, and nest each in the loop of the next, so they get one small one at most.
    More go to its library: over all edges at once, or over chunks of them to save memory.
    """
    if setting.on_cpu:
        return setting.saves_memory or max(_weights(outputs), default=0) <= _MOST_WEIGHTS
    return setting.saves_memory or not needs_library(outputs, setting)


def needs_library(outputs: Sequence[Node], setting: Setting) -> bool:
    sizes = _weights(outputs)
    return not setting.on_cpu and (len(sizes) > 1 or sum(sizes) > _MOST_WEIGHTS_ON_A_GPU)


@lru_cache(maxsize=1024)
def stored_bytes(outputs: tuple[Node, ...]) -> int:
    """For each edge, about what one layer holds if its products are left to torch: their inputs and results, twice."""
    products = [each for each in walk(outputs) if (each.op, each.domain) == ("linear", "edge")]
    return sum(2 * (math.prod(p.shape) + math.prod(p.args[0].shape)) * p.dtype.itemsize for p in products)


def stores_terms(outputs: Sequence[Node], setting: Setting) -> bool:
    """Whether one transient tensor per edge should spare the gradient's second pass its products."""
    return not setting.saves_memory and sum(_weights(outputs)) >= _WORTH_STORING


def batch_scale(edges: int) -> int:
    """The next power of two, if so few edges may not repay recording a layer. Else 0.

    It is 0 for a toy graph too: that is a check of the code, which should take the path of real ones.
    """
    return 1 << (edges - 1).bit_length() if _TOY_EDGES < edges <= _BATCH_EDGES else 0


@lru_cache(maxsize=1024)
def torch_is_faster(outputs: tuple[Node, ...], scale: int) -> bool:
    """Whether a layer's own code takes less time than recording and launching it would."""
    made = [each for each in walk(outputs) if each.domain in ("edge", *ENDS) and each.op not in VIEWS]
    if any(each.op == "dropout" for each in made):  # whose draws cost torch more than all else
        return False
    multiplications = sum(math.prod(each.args[1].shape) for each in made if each.op == "linear")
    values = sum(math.prod(each.shape) for each in made if (each.op, each.domain) != ("input", "edge"))
    return scale * (values + multiplications // 16) < _FEWEST_STEPS


def _weights(outputs: Sequence[Node]) -> list[int]:
    products = [each for each in walk(outputs) if each.op in ("linear", "product") and each.domain == "edge"]
    return [math.prod(each.args[1].shape) for each in products]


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
    """Kernels compute in floating point. That suits masks and counts, but not ids and timestamps."""
    if each.op in ("lt", "le", "eq", "ne") and not any(arg.floating for arg in each.args):
        return all(_magnitude(arg) <= _EXACT_IN_FLOAT32 for arg in each.args)
    return not each.integral or _magnitude(each.args[0] if each.op == "aggregate" else each) <= _EXACT_IN_FLOAT32
