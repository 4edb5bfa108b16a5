"""torch's operations that reduce over dimensions of an item, or work along one."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fusedgnn.tape import nodes
from fusedgnn.tape.form import Node, TraceError
from fusedgnn.tape.nodes import Given, add, call, cast, detach, div, item_dim, mul, sub, where
from fusedgnn.tape.ops.pointwise import clamp, power


def _dims(input: Node, dim: Any, name: str) -> list[int]:
    if dim in (None, ()) or isinstance(dim, bool):
        raise TraceError(f"{name} over all dimensions mixes edges; give dim")
    dims = [item_dim(input, d, name) for d in (dim if isinstance(dim, tuple) else [dim])]
    if len(set(dims)) < len(dims):
        raise TraceError(f"{name} is given a dimension twice")
    return dims


def _count(input: Node, dim: Any, name: str) -> int:
    return math.prod(input.shape[d] for d in _dims(input, dim, name))


def _fold(kind: str, input: Node, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Node:
    result = nodes.fold(kind, nodes.converted(input, dtype or input.dtype), _dims(input, dim, kind), keepdim)
    return cast(result, dtype or result.dtype)


_sum = partial(_fold, "sum")


def mean(input: Node, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Node:
    count = _count(input, dim, "mean")
    return div(_sum(input, dim, keepdim, dtype=dtype), count)


def _nansum(input: Node, dim: Any = None, keepdim: bool = False) -> Node:
    return _sum(where(call("eq", input, input), input, 0), dim, keepdim)


def _nanmean(input: Node, dim: Any = None, keepdim: bool = False) -> Node:
    return div(_nansum(input, dim, keepdim), _sum(call("eq", input, input), dim, keepdim))


def _truth(kind: str, input: Node, dim: Any = None, keepdim: bool = False) -> Node:
    if input.dtype is torch.uint8:
        raise TraceError("any or all of bytes")
    return _fold(kind, cast(input, torch.bool), dim, keepdim)


def _position(kind: str, input: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    if not input.floating or isinstance(dim, tuple):
        raise TraceError(f"the position of the {kind} of integers, or over several dimensions")
    position = nodes.fold(f"arg{kind}", detach(input), _dims(input, dim, kind), keepdim)
    return position.then("cast", dtype=torch.int64)


def _extreme(kind: str, input: Any, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    """Of two tensors, or along a dimension. There the first of those that tie gets all of the gradient."""
    if other is not None or isinstance(dim, (Node, Given)):
        return call(kind, input, dim if other is None else other)
    position = _position(kind, input, dim, keepdim)
    return _fold(f"first_{kind}", input, dim, keepdim), position


def _peak(input: Node, dim: Any) -> Node:
    return _fold("max", detach(input), dim, True)


def _var_mean(
    root: bool, input: Node, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> tuple[Node, Node]:
    freedom = _count(input, dim, "var") - (int(unbiased) if correction is None else correction)
    if freedom <= 0 or not input.floating:
        raise TraceError("the variance of integers, or with no degree of freedom")
    shifted = sub(input, _peak(input, dim))  # so that equal values have a variance of exactly zero
    centred = sub(shifted, mean(shifted, dim, True))
    variance = div(_sum(mul(centred, centred), dim, keepdim), freedom)
    return call("root_of_squares", variance) if root else variance, mean(input, dim, keepdim)


def _var(
    root: bool, input: Node, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Node:
    return _var_mean(root, input, dim, unbiased, keepdim, correction=correction)[0]


def _logsumexp(input: Node, dim: Any, keepdim: bool = False) -> Node:
    peak = _peak(input := nodes.as_floating(input), dim)
    peak = where(call("eq", call("abs", peak), math.inf), 0, peak)
    logarithm = call("log", _sum(call("exp", sub(input, peak)), dim, keepdim))
    return add(logarithm, nodes.reshape(peak, logarithm.shape))


def _softmax(name: str, input: Node, dim: int, dtype: Any = None, *, _stacklevel: int = 3) -> Node:
    if dim is None:
        raise TraceError(f"{name} needs a dim")
    input = nodes.converted(input, dtype or input.dtype)
    input = call("neg", input) if name == "softmin" else input
    shifted = sub(input, _peak(input, dim))
    mass = _sum(weight := call("exp", shifted), dim, True)
    return sub(shifted, call("log", mass)) if name == "log_softmax" else div(weight, mass)


softmax = partial(_softmax, "softmax")


def _norm(input: Node, p: Any = 2, dim: Any = None, keepdim: bool = False, out: None = None, dtype: Any = None) -> Node:
    input = nodes.converted(input, dtype or input.dtype)
    dims, size = _dims(input, dim, "norm"), call("abs", input)
    if p in (None, "fro", 2) and out is None:
        return call("root_of_squares", nodes.fold("sum", mul(input, input), dims, keepdim))
    if out is not None or p == "nuc" or -math.inf < p <= 0:
        raise TraceError(f"norm with p={p}, or out")
    if p in (1, math.inf, -math.inf):
        return nodes.fold({1: "sum", math.inf: "max", -math.inf: "min"}[p], size, dims, keepdim)
    return _power_off_zero(nodes.fold("sum", _power_off_zero(size, p), dims, keepdim), 1 / p)


def _power_off_zero(base: Node, exponent: float) -> Node:
    """With a gradient of zero at zero, as within torch's norms."""
    zero = call("eq", base, 0)
    return where(zero, 0, power(where(zero, 1, base), exponent))


def _vector_norm(x: Node, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Node:
    return _norm(x, ord, dim, keepdim, None, dtype)


def _linalg_norm(input: Node, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Node:
    if isinstance(dim, tuple) and len(dim) > 1 and ord not in (None, "fro"):
        raise TraceError("a norm of a given order over several dimensions")
    return _norm(input, ord, dim, keepdim, None, dtype)


def _normalize(input: Node, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None) -> Node:
    return div(input, clamp(_norm(input, p, dim, True, out), eps))


def _pairwise_distance(x1: Any, x2: Any, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Node:
    return _norm(add(sub(x1, x2), eps), p, -1, keepdim)


def _cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Node:
    both = mul(x1, x2)
    norms = [
        _norm(nodes.expand(x, both.shape, both.domain if x.domain == "param" else None), 2, dim) for x in both.args
    ]
    # torch raises the norms to `eps` outside autograd.
    raised = [add(norm, call("detach", call("relu", sub(eps, norm)))) for norm in norms]
    return call("div", _sum(both, dim), mul(*raised))


def _cross(input: Any, other: Any, dim: int | None = None) -> Node:
    both = mul(input, other)
    at = both.shape.index(3) if dim is None and 3 in both.shape else item_dim(both, dim or 0, "cross")
    ranks = {len(each.shape) + isinstance(each, Node) for each in (input, other)}
    if len(ranks) > 1 or any(arg.shape[at] != 3 or arg.dtype is not both.dtype for arg in both.args):
        raise TraceError("cross of other than vectors of three numbers, in tensors of one rank and type")
    (a1, a2), (b1, b2) = ([nodes.pick(arg, at, order) for order in ((1, 2, 0), (2, 0, 1))] for arg in both.args)
    return sub(mul(a1, b2), mul(a2, b1))


def _glu(input: Node, dim: int = -1) -> Node:
    half, odd = divmod(input.shape[at := item_dim(input, dim, "glu")], 2)
    if odd:
        raise TraceError("glu of an odd number of features")
    return mul(nodes.narrow(input, at, 0, half), call("sigmoid", nodes.narrow(input, at, half, half)))


def _diff(input: Node, n: int = 1, dim: int = -1) -> Node:
    at = item_dim(input, dim, "diff")
    for _ in range(n):
        input = sub(*(nodes.narrow(input, at, start, input.shape[at] - 1) for start in (1, 0)))
    return input


OPERATIONS: dict[str, Callable[..., Any]] = {
    "sum": _sum,
    "mean": mean,
    "nansum": _nansum,
    "nanmean": _nanmean,
    "prod": partial(_fold, "prod"),
    "amax": partial(_fold, "max"),
    "amin": partial(_fold, "min"),
    "max": partial(_extreme, "max"),
    "min": partial(_extreme, "min"),
    "argmax": partial(_position, "max"),
    "argmin": partial(_position, "min"),
    "any": partial(_truth, "max"),
    "all": partial(_truth, "min"),
    "count_nonzero": lambda input, dim=None: _sum(cast(input, torch.bool), dim),
    "var": partial(_var, False),
    "std": partial(_var, True),
    "var_mean": partial(_var_mean, False),
    "std_mean": partial(_var_mean, True),
    "logsumexp": _logsumexp,
    **{name: partial(_softmax, name) for name in ("softmax", "softmin", "log_softmax")},
    "norm": _norm,
    "linalg_norm": _linalg_norm,
    "linalg_vector_norm": _vector_norm,
    "linalg_vecdot": lambda x, y, dim=-1: nodes.autocast(_sum(mul(x, y), dim)),
    "normalize": _normalize,
    "pairwise_distance": _pairwise_distance,
    "cosine_similarity": _cosine_similarity,
    "cross": _cross,
    "linalg_cross": lambda input, other, dim=-1: _cross(input, other, dim),
    "glu": _glu,
    "diff": _diff,
}
nodes.add_synonyms(OPERATIONS, **{name: f"special_{name}" for name in ("logsumexp", "softmax", "log_softmax")})
