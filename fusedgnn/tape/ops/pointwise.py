"""torch's operations in which each element of the result comes from the same position of the arguments."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch

from fusedgnn.program.functions import COMPOSED, UNARY
from fusedgnn.tape import nodes
from fusedgnn.tape.form import Node, TraceError
from fusedgnn.tape.nodes import Given, add, call, cast, detach, div, mul, sub, where

_MOST_MULTIPLIED = 8  # a whole power up to this is a few products, which are many times faster than `pow`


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


def power(input: Any, exponent: Any) -> Node:
    if isinstance(exponent, (int, float)):
        input = nodes.as_floating(input) if isinstance(exponent, float) else input
        name = {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}.get(exponent)
        if name or exponent == 1:
            return call(name, input) if name else mul(input, 1)
        if exponent in range(3, _MOST_MULTIPLIED + 1):
            even = power(input, 2) if exponent == 3 else call("square", power(input, exponent // 2))
            return mul(input, even) if exponent % 2 else even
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


def clamp(input: Node, min: Any = None, max: Any = None) -> Node:
    input = input if min is None else _bounded(input, min, below=True)
    return input if max is None else _bounded(input, max, below=False)


def _hardtanh(input: Node, min_val: float = -1.0, max_val: float = 1.0) -> Node:
    if not input.floating:
        min_val, max_val = int(min_val), int(max_val)
    return where(call("le", input, min_val), min_val, where(call("le", max_val, input), max_val, input))


def _gelu(input: Node, approximate: str = "none") -> Node:
    if approximate == "none":
        return call("gelu", input)
    inner = mul(add(input, mul(power(input, 3), 0.044715)), math.sqrt(2 / math.pi))
    return mul(mul(input, 0.5), add(call("tanh", inner), 1))


def _logaddexp(input: Any, other: Any) -> Node:
    peak = call("detach", call("max", input, other))
    peak = where(call("eq", call("abs", peak), math.inf), 0, peak)
    return add(peak, call("log", add(call("exp", sub(input, peak)), call("exp", sub(other, peak)))))


def _lerp(input: Any, end: Any, weight: Any) -> Node:
    like = next(each for each in (input, end, weight) if isinstance(each, Node))
    input, end = nodes.lift(input, like), nodes.lift(end, like)
    return add(input, mul(sub(end, input), weight))


def _add_scaled(name: str) -> Callable[..., Node]:
    def operation(input: Any, tensor1: Any, tensor2: Any, *, value: float = 1) -> Node:
        like = next(each for each in (input, tensor1, tensor2) if isinstance(each, Node))
        first = nodes.lift(tensor1, like)
        return add(nodes.lift(input, like), call(name, first if value == 1 else mul(first, value), tensor2))

    return operation


def _is_nan(input: Node) -> Node:
    return call("ne", input, input)


def _is_infinite(input: Node) -> Node:
    return call("eq", call("abs", input), math.inf)


def _nan_to_num(input: Node, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Node:
    if not input.floating:
        return input
    most, result = torch.finfo(input.dtype).max, where(_is_nan(input), nan or 0.0, input)
    result = where(call("eq", input, math.inf), most if posinf is None else posinf, result)
    return where(call("eq", input, -math.inf), -most if neginf is None else neginf, result)


def _ignoring_nan(name: str) -> Callable[..., Node]:
    """`fmax` and `fmin`, which give a tie's gradient to the first."""

    def operation(input: Any, other: Any) -> Node:
        first, second = call(name, input, other).args
        wins = call("le", *(first, second)[:: 1 if name == "min" else -1])
        return where(call("max", wins, _is_nan(second)), first, second)

    return operation


def _hypot(input: Any, other: Any) -> Node:
    first, second = call("atan2", input, other).args
    scale = detach(call("max", call("abs", first), call("abs", second)))  # so that no square overflows
    scale = where(call("mul", call("lt", 0, scale), call("lt", scale, math.inf)), scale, 1)
    length = mul(scale, call("sqrt", add(call("square", div(first, scale)), call("square", div(second, scale)))))
    return where(call("max", _is_infinite(first), _is_infinite(second)), math.inf, length)


def _logit(input: Node, eps: float | None = None) -> Node:
    if eps is not None:
        input = where(call("lt", input, eps), eps, where(call("lt", 1 - eps, input), 1 - eps, input))
    return sub(call("log", input), call("log1p", call("neg", input)))


def _shrink(soft: bool, input: Node, lambd: float = 0.5) -> Node:
    if soft and lambd < 0:
        raise TraceError("softshrink with a negative lambda")
    outside = sub(input, mul(_sign(input), lambd)) if soft else input
    return where(call("le", call("abs", input), lambd), 0, outside)


def _celu(input: Node, alpha: float = 1.0) -> Node:
    negative = call("lt", input, 0)
    return where(negative, mul(call("expm1", mul(where(negative, input, 0), 1 / alpha)), alpha), input)


def _rrelu(input: Node, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Node:
    if training:
        raise TraceError("rrelu draws random slopes in training")
    return call("leaky_relu", input, (lower + upper) / 2)


def _rounding(whole: Callable[[Node], Node]) -> Callable[..., Node]:
    return lambda input: _flat(input, whole(detach(input))) if input.floating else input


def _ceil(input: Node) -> Node:
    return call("neg", call("floor", call("neg", input)))


def _trunc(input: Node) -> Node:
    return where(call("lt", input, 0), _ceil(input), call("floor", input))


def _loss(of_difference: Callable[..., Node]) -> Callable[..., Node]:
    def operation(input: Any, target: Any, *, reduction: str = "mean", **options: Any) -> Node:
        options = {key: value for key, value in options.items() if value is not None}
        difference = sub(input, target)
        if reduction != "none" or difference.args[0].shape != difference.args[1].shape:
            raise TraceError("a loss that is reduced over the edges, or of tensors of different shapes")
        return of_difference(difference, **options)

    return operation


def _huber(difference: Node, delta: float = 1.0) -> Node:
    size = call("abs", difference)
    return where(call("lt", size, delta), mul(call("square", difference), 0.5), mul(sub(size, delta / 2), delta))


def _of_truths(name: str) -> Callable[..., Node]:
    def operation(input: Any, other: Any) -> Node:
        like = input if isinstance(input, Node) else other
        return call(name, *(cast(nodes.lift(each, like), torch.bool) for each in (input, other)))

    return operation


OPERATIONS: dict[str, Callable[..., Node]] = {
    **{name: _unary(name) for name in (*UNARY, *COMPOSED)},
    **{name: _binary(name) for name in ("mul", "lt", "le", "eq", "ne", "atan2")},
    "add": _scaled("add"),
    "sub": _scaled("sub"),
    "rsub": _scaled("sub", swap=True),
    "div": _div,
    "rdiv": _binary("div", swap=True),
    "pow": power,
    "rpow": _binary("pow", swap=True),
    "addcmul": _add_scaled("mul"),
    "addcdiv": _add_scaled("div"),
    "lerp": _lerp,
    "hypot": _hypot,
    "logaddexp": _logaddexp,
    "logit": _logit,
    "gt": _binary("lt", swap=True),
    "ge": _binary("le", swap=True),
    "maximum": _binary("max"),
    "minimum": _binary("min"),
    "fmax": _ignoring_nan("max"),
    "fmin": _ignoring_nan("min"),
    "and": _logical("mul"),
    "or": _logical("max"),
    "xor": _logical("ne"),
    "invert": lambda input: _logical("eq")(input, False),
    "logical_and": _of_truths("mul"),
    "logical_or": _of_truths("max"),
    "logical_xor": _of_truths("ne"),
    "logical_not": lambda input: call("eq", input, False),
    "floor": _rounding(partial(call, "floor")),
    "round": _rounding(partial(call, "round")),
    "ceil": _rounding(_ceil),
    "trunc": _rounding(_trunc),
    "frac": lambda input: sub(input, _trunc(detach(input))),
    "sign": _sign,
    "isnan": _is_nan,
    "isinf": _is_infinite,
    "isfinite": lambda input: call("lt", call("abs", input), math.inf),
    "nan_to_num": _nan_to_num,
    "where": lambda condition, input, other: where(condition, input, other),
    "where_self": lambda input, condition, other: where(condition, input, other),
    "masked_fill": lambda input, mask, value: cast(where(mask, value, input), input.dtype),
    "clamp": clamp,
    "clamp_min": lambda input, min: clamp(input, min),
    "clamp_max": lambda input, max: clamp(input, None, max),
    "hardtanh": _hardtanh,
    "relu6": lambda input: _hardtanh(input, 0.0, 6.0),
    "leaky_relu": lambda input, negative_slope=0.01: call("leaky_relu", input, negative_slope),
    "rrelu": _rrelu,
    "elu": lambda input, alpha=1.0: call("elu", input, alpha),
    "celu": _celu,
    "selu": lambda input: mul(call("elu", input, 1.6732632423543772), 1.0507009873554805),
    "softplus": lambda input, beta=1.0, threshold=20.0: call("softplus", input, beta, threshold),
    "softsign": lambda input: div(input, add(call("abs", input), 1)),
    "mish": lambda input: mul(input, call("tanh", call("softplus", input, 1.0, 40.0))),
    "gelu": _gelu,
    "threshold": lambda input, threshold, value: where(call("le", input, threshold), value, input),
    "hardshrink": partial(_shrink, False),
    "softshrink": partial(_shrink, True),
    "mse_loss": _loss(partial(call, "square")),
    "l1_loss": _loss(partial(call, "abs")),
    "huber_loss": _loss(_huber),
    "smooth_l1_loss": _loss(lambda difference, beta=1.0: mul(_huber(difference, beta), 1 / beta)),
}
nodes.add_synonyms(
    OPERATIONS,
    **{name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")},
    **{name: f"special_{name}" for name in ("erf", "exp2", "expm1", "log1p", "logit", "sinc")},
    **{name: f"r{name} bitwise_{name}" for name in ("and", "or", "xor")},
    add="radd",
    mul="rmul multiply",
    sub="subtract",
    div="truediv true_divide divide",
    rdiv="rtruediv",
    neg="negative",
    abs="absolute",
    clamp="clip",
    sigmoid="special_expit",
    logsigmoid="log_sigmoid",
    threshold="_threshold",
    invert="bitwise_not",
    trunc="fix",
    sign="sgn",
    lt="less",
    le="less_equal",
    gt="greater",
    ge="greater_equal",
    ne="not_equal",
)
