"""The table of operations: torch's functions and methods, by name, over nodes. Each takes torch's own arguments."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch

from fusedgnn.program.functions import UNARY
from fusedgnn.tracing import contractions, indexing, nodes, shapes
from fusedgnn.tracing.nodes import Given, add, call, cast, item_dim, mul, sub
from fusedgnn.tracing.tape import Node, TraceError, node

where = partial(call, "where")


def _unary(name: str) -> Callable[..., Node]:
    return lambda input: call(name, input)


def _binary(name: str, swap: bool = False) -> Callable[..., Node]:
    return lambda input, other: call(name, other, input) if swap else call(name, input, other)


def _scaled(name: str, swap: bool = False) -> Callable[..., Node]:
    def operation(input: Any, other: Any, *, alpha: float = 1) -> Node:
        first, second = (other, input) if swap else (input, other)
        if alpha != 1:
            second = second * alpha if isinstance(second, (int, float)) else mul(nodes.lift(second, first), alpha)
        return call(name, first, second)

    return operation


def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode is not None:
        raise TraceError("div with a rounding mode")
    return call("div", input, other)


def _pow(input: Any, exponent: Any) -> Node:
    if isinstance(exponent, (int, float)):
        input = nodes.as_floating(input) if isinstance(exponent, float) else input
        name = {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}.get(exponent)
        if name or exponent in (1, 3):
            return call(name, input) if name else mul(input, mul(input, input) if exponent == 3 else 1)
    return call("pow", input, exponent)


def _logical(name: str) -> Callable[..., Node]:
    def operation(input: Any, other: Any) -> Node:
        result = call(name, input, other)
        if any(arg.dtype is not torch.bool for arg in result.args):
            raise TraceError("a bitwise operation on numbers")
        return result

    return operation


def _flat(input: Node, value: Node) -> Node:
    """A step function of `input`. Its gradient is zero, which autograd and optimisers tell from none."""
    return where(False, input, value) if input.floating else value


def _sign(input: Node) -> Node:
    return _flat(input, sub(cast(call("lt", 0, input), input.dtype), cast(call("lt", input, 0), input.dtype)))


@cache
def _share_at_bound(by_tensor: bool) -> float:
    """How much of the gradient a clamped value gets at its bound. Releases of torch differ, so this one is asked."""

    def ask() -> float:
        value = torch.zeros((), device="cpu", requires_grad=True)
        backward: Any = value.clamp(min=torch.zeros_like(value, requires_grad=True) if by_tensor else 0).grad_fn
        shares = backward(torch.ones_like(value))
        return float((shares[0] if isinstance(shares, tuple) else shares).detach())

    with ThreadPoolExecutor(1) as fresh:  # a thread on which none of the caller's modes and hooks is set
        return fresh.submit(ask).result()


def _bounded(input: Node, bound: Any, below: bool) -> Node:
    by_tensor = isinstance(bound, (Node, Given))
    extreme = call("max" if below else "min", input, bound)
    share, (input, bound) = _share_at_bound(by_tensor), extreme.args
    if share == 0.5 or not extreme.floating:
        return extreme
    inside, outside = ((bound, input), (input, bound))[:: 1 if below else -1]
    rest = call("detach", extreme)  # which carries NaN
    rest = where(call("lt", *outside), bound, rest) if by_tensor else rest
    return cast(where(call("le" if share else "lt", *inside), input, rest), extreme.dtype)


def _clamp(input: Node, min: Any = None, max: Any = None) -> Node:
    input = input if min is None else _bounded(input, min, below=True)
    return input if max is None else _bounded(input, max, below=False)


def _hardtanh(input: Node, min_val: float = -1.0, max_val: float = 1.0) -> Node:
    if not input.floating:
        min_val, max_val = int(min_val), int(max_val)
    return where(call("le", input, min_val), min_val, where(call("le", max_val, input), max_val, input))


def _gelu(input: Node, approximate: str = "none") -> Node:
    if approximate == "none":
        return call("gelu", input)
    inner = mul(add(input, mul(_pow(input, 3), 0.044715)), math.sqrt(2 / math.pi))
    return mul(mul(input, 0.5), add(call("tanh", inner), 1))


def _prelu(input: Node, weight: Given) -> Node:
    slope = nodes.reshape(
        weight.over("param"), [math.prod(weight.shape), *[1] * len(input.shape[1:])][: len(input.shape)]
    )
    return nodes.autocast(call("leaky_relu", input, slope))


def _logaddexp(input: Any, other: Any) -> Node:
    peak = call("detach", call("max", input, other))
    peak = where(call("eq", call("abs", peak), math.inf), 0, peak)
    return add(peak, call("log", add(call("exp", sub(input, peak)), call("exp", sub(other, peak)))))


def _dims(input: Node, dim: Any, name: str) -> list[int]:
    if dim in (None, ()):
        raise TraceError(f"{name} over all dimensions mixes edges; give dim")
    return [item_dim(input, d, name) for d in (dim if isinstance(dim, tuple) else [dim])]


def _fold(kind: str, input: Node, dim: Any = None, keepdim: bool = False, *, axis: Any = None) -> Node:
    dims = _dims(input, dim if axis is None else axis, kind)
    if kind != "mean":
        return nodes.fold(kind, input, dims, keepdim)
    return call("div", nodes.fold("sum", input, dims, keepdim), math.prod(input.shape[d] for d in dims))


_sum, _mean = partial(_fold, "sum"), partial(_fold, "mean")


def _extreme(name: str, input: Any, other: Any = None, keepdim: bool = False, *, dim: Any = None) -> Node:
    if not isinstance(other, (Node, Given)):
        raise TraceError(f"{name} with indices or over all edges; use a{name}(dim)")
    return call(name, input, other)


def _norm(
    input: Node, p: Any = 2, dim: Any = None, keepdim: bool = False, out: None = None, dtype: None = None
) -> Node:
    dims = _dims(input, dim, "norm")
    if out is not None or dtype is not None or p not in (None, "fro", 1, 2, math.inf):
        raise TraceError(f"norm with p={p}, out or dtype")
    if p in (1, math.inf):
        return nodes.fold("sum" if p == 1 else "max", call("abs", input), dims, keepdim)
    return call("root_of_squares", nodes.fold("sum", mul(input, input), dims, keepdim))


def _vector_norm(x: Node, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Node:
    if isinstance(dim, tuple) and len(dim) > 1 and ord is not None:
        raise TraceError("a norm of a given order over several dimensions")
    return _norm(x, ord, dim, keepdim)


def _normalize(input: Node, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None) -> Node:
    return call("div", input, _clamp(_norm(input, p, dim, True, out), eps))


def _cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Node:
    both = mul(x1, x2)
    norms = [
        _norm(nodes.expand(x, both.shape, both.domain if x.domain == "param" else None), 2, dim) for x in both.args
    ]
    # torch raises the norms to `eps` outside autograd.
    raised = [add(norm, call("detach", call("relu", sub(eps, norm)))) for norm in norms]
    return call("div", _sum(both, dim), mul(*raised))


def _softmax(input: Node, dim: int, _stacklevel: int = 3, dtype: None = None) -> Node:
    if dtype is not None or dim is None or not isinstance(_stacklevel, int):
        raise TraceError("softmax needs a dim and no dtype")
    weight = call("exp", sub(input, call("detach", _fold("max", input, dim, True))))
    return call("div", weight, _sum(weight, dim, True))


def _affine(input: Node, normalised: Node, weight: Any, bias: Any) -> Node:
    scaled = normalised if weight is None else mul(normalised, weight)
    return cast(scaled if bias is None else add(scaled, bias), input.dtype)


def _layer_norm(input: Node, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Node:
    dims = tuple(range(-len(normalized_shape), 0))
    if normalized_shape != input.shape[-len(dims) :] or Node in (type(weight), type(bias)):
        raise TraceError(f"layer_norm over {list(normalized_shape)} does not fit {input}")
    centred = sub(input, _mean(input, dims, True))
    return _affine(input, mul(centred, call("rsqrt", add(_mean(mul(centred, centred), dims, True), eps))), weight, bias)


def _rms_norm(input: Node, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Node:
    dims = tuple(range(-len(normalized_shape), 0))
    if (
        normalized_shape != input.shape[-len(dims) :]
        or type(weight) is Node
        or (eps is None and input.dtype.itemsize < 4)
    ):
        raise TraceError(f"rms_norm over {list(normalized_shape)} does not fit {input}, or needs an eps in its type")
    squares = add(_mean(mul(input, input), dims, True), torch.finfo(input.dtype).eps if eps is None else eps)
    return _affine(input, mul(input, call("rsqrt", squares)), weight, None)


def _moments(input: Node) -> tuple[Node, Node]:
    """The variance and the mean over all edges."""

    def mean_of(value: Node) -> Node:
        ones = nodes.filled(1, (1,), "edge", value.dtype)
        return call("div", *(each.then("total", domain="param") for each in (value, ones)))

    if input.domain == "row" or not input.floating or len(input.shape) != 1:
        raise TraceError("batch_norm of values per node, of integers, or with more than one feature dimension")
    mean = mean_of(input := cast(input, torch.promote_types(input.dtype, torch.float32)))
    return mean_of(call("square", sub(nodes.in_full(input), mean))), mean


def _batch_norm(
    input: Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Node:
    if len(input.shape) != 1 or (training and running_mean is not None):
        raise TraceError("batch_norm updates running statistics, or has more than one feature dimension")
    variance, mean = _moments(input) if training else (running_var.over("param"), running_mean)
    gain = call("rsqrt", add(variance, eps))
    centred = sub(nodes.in_full(input) if training else input, mean)
    return _affine(input, centred, gain if weight is None else mul(gain, weight), bias)


def is_random(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True) -> bool:
    """Whether dropout with these arguments needs a `seed`."""
    return bool(training and train and p != 0)


def _dropout(input: Node, p: float = 0.5, training: bool = True, *, seed: Given | None = None) -> Node:
    if not 0 <= p <= 1:
        raise TraceError(f"dropout probability must be between 0 and 1, not {p}")
    if seed is None:
        return input
    if input.domain == "row":
        raise TraceError("dropout of a value per node")
    args = (nodes.as_floating(input), seed.over("param"), nodes.number(float(p)))
    return node("dropout", args, None, input.shape, "edge", args[0].dtype)


def _to(input: Node, *args: Any, **kwargs: Any) -> Node:
    """The recorder has dealt with devices."""
    if kwargs.get("copy") or [flag for flag in args if isinstance(flag, bool)][1:] == [True]:
        raise TraceError("to with copy=True; use clone")
    for value in (*args, *kwargs.values()):
        if isinstance(value, (Node, Given, torch.dtype)):
            dtype = value if isinstance(value, torch.dtype) else value.dtype
            if dtype.itemsize < 4 and dtype not in (input.dtype, torch.bool) and input.dtype is not torch.bool:
                raise TraceError(f"rounding to {dtype}, since a kernel keeps full precision to the end")
            input = cast(input, dtype)
    return input


def _full_like(input: Node, fill_value: float, *, dtype: torch.dtype | None = None) -> Node:
    return nodes.filled(fill_value, input.shape, "row" if input.domain == "row" else "edge", dtype or input.dtype)


def _combine(message: Node, result: Node, first: Node, second: Node) -> Node:
    """A reduction runs in any grouping and has a derived gradient, so only the known ones can be compiled."""
    kind = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}.get(result.op)
    if kind is None or set(result.args) != {first, second}:
        raise TraceError(
            f"aop must be the sum, product, maximum or minimum of its two arguments, but ends in {result.op}"
        )
    return nodes.aggregate(kind, message)


CONVERSIONS: dict[str, Callable[..., Node]] = {
    "to": _to,
    "type_as": _to,
    "float": lambda input: cast(input, torch.float32),
    "double": lambda input: cast(input, torch.float64),
    "long": lambda input: cast(input, torch.int64),
    "bool": lambda input: cast(input, torch.bool),
    "dropout": _dropout,
}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: _unary(name) for name in UNARY},
    **{name: _binary(name) for name in ("mul", "lt", "le", "eq", "ne")},
    **shapes.OPERATIONS,
    **indexing.OPERATIONS,
    **contractions.OPERATIONS,
    **CONVERSIONS,  # each returns its argument itself when it has nothing to do
    "add": _scaled("add"),
    "sub": _scaled("sub"),
    "rsub": _scaled("sub", swap=True),
    "div": _div,
    "rdiv": _binary("div", swap=True),
    "pow": _pow,
    "rpow": _binary("pow", swap=True),
    "gt": _binary("lt", swap=True),
    "ge": _binary("le", swap=True),
    "maximum": _binary("max"),
    "minimum": _binary("min"),
    "max": partial(_extreme, "max"),
    "min": partial(_extreme, "min"),
    "and": _logical("mul"),
    "or": _logical("max"),
    "invert": lambda input: _logical("eq")(input, False),
    "logaddexp": _logaddexp,
    "floor": lambda input: _flat(input, call("floor", input)),
    "sign": _sign,
    "isnan": lambda input: call("ne", input, input),
    "where": lambda condition, input, other: where(condition, input, other),
    "where_self": lambda input, condition, other: where(condition, input, other),
    "masked_fill": lambda input, mask, value: cast(where(mask, value, input), input.dtype),
    "lerp": lambda input, end, weight: add(input, mul(sub(end, input), weight)),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "hardtanh": _hardtanh,
    "relu6": lambda input: _hardtanh(input, 0.0, 6.0),
    "leaky_relu": lambda input, negative_slope=0.01: call("leaky_relu", input, negative_slope),
    "elu": lambda input, alpha=1.0: call("elu", input, alpha),
    "selu": lambda input: mul(call("elu", input, 1.6732632423543772), 1.0507009873554805),
    "softplus": lambda input, beta=1.0, threshold=20.0: call("softplus", input, beta, threshold),
    "softsign": lambda input: call("div", input, add(call("abs", input), 1)),
    "mish": lambda input: mul(input, call("tanh", call("softplus", input, 1.0, 40.0))),
    "gelu": _gelu,
    "prelu": _prelu,
    "sum": _sum,
    "mean": _mean,
    "prod": partial(_fold, "prod"),
    "amax": partial(_fold, "max"),
    "amin": partial(_fold, "min"),
    "norm": _norm,
    "linalg_norm": _vector_norm,
    "linalg_vector_norm": _vector_norm,
    "linalg_vecdot": lambda x, y, dim=-1: nodes.autocast(_sum(mul(x, y), dim)),
    "normalize": _normalize,
    "cosine_similarity": _cosine_similarity,
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "batch_norm": _batch_norm,
    "clone": lambda input: input,
    "zeros_like": lambda input, **options: _full_like(input, 0.0, **options),
    "ones_like": lambda input, **options: _full_like(input, 1.0, **options),
    "full_like": _full_like,
    # This library's own, under names that torch cannot have.
    "fg.input": Given.over,
    "fg.aggregate": lambda input, reducer: nodes.aggregate(reducer, input),
    "fg.softmax": lambda input: nodes.as_floating(input).then("softmax", domain="edge"),
    "fg.moments": _moments,
    "fg.call": call,
    "fg.distinct": lambda input, number: input.then("cast", number),
    "fg.combine": _combine,
}
_SYNONYMS = {
    "add": "radd",
    "mul": "rmul multiply",
    "sub": "subtract",
    "div": "truediv true_divide divide",
    "rdiv": "rtruediv",
    "neg": "negative",
    "abs": "absolute",
    "clamp": "clip",
    "sigmoid": "special_expit",
    "logsigmoid": "log_sigmoid",
    "matmul": "mm bmm",
    "and": "logical_and",
    "or": "logical_or",
    "invert": "logical_not",
}
OPERATIONS.update({synonym: OPERATIONS[name] for name, others in _SYNONYMS.items() for synonym in others.split()})
