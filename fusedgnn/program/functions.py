"""Composite functions, written in the primitives. Each matches torch at its kinks and for NaN."""

import math
from collections.abc import Callable, Iterable
from functools import partial

from fusedgnn.program.expr import (
    ELEMENTWISE,
    Axis,
    Domain,
    Expr,
    Value,
    apply,
    const,
    degree,
    expand,
    fold,
    reduce,
    uniform,
    where,
)

REDUCERS = ("sum", "mean", "max", "min")


def relu(x: Expr) -> Expr:
    return where(apply("le", x, 0), 0, x)


def leaky_relu(x: Expr, slope: Value = 0.01) -> Expr:
    return x * where(apply("lt", 0, x), 1, slope)


def elu(x: Expr, alpha: Value = 1.0) -> Expr:
    """At zero, torch takes the slope from the left and the curvature from the right."""
    negative = apply("lt", x, 0)
    straight = x if const(alpha) is const(1) else x * where(apply("eq", x, 0), alpha, 1)
    return where(negative, alpha * apply("expm1", where(negative, x, 0)), straight)


def softplus(x: Expr, beta: Value = 1.0, threshold: Value = 20.0) -> Expr:
    linear = apply("lt", threshold, x * beta)
    curved = apply("log1p", apply("exp", where(linear, 0, x * beta)))
    return where(linear, x, curved * (1 / beta))


def logsigmoid(x: Expr) -> Expr:
    negative = apply("lt", x, 0)
    return where(negative, x, 0) - apply("log1p", apply("exp", where(negative, x, -x)))


def gelu(x: Expr) -> Expr:
    return x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


def clamp(x: Expr, low: Value | None = None, high: Value | None = None) -> Expr:
    if low is not None:
        x = where(apply("lt", x, low), low, x)
    return x if high is None else where(apply("lt", high, x), high, x)


UNARY: dict[str, Callable[[Expr], Expr]] = {
    **{
        name: partial(apply, name)
        for name in ("neg", "abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos")
    },
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "silu": lambda x: x * apply("sigmoid", x),
    "relu": relu,
    "leaky_relu": leaky_relu,
    "elu": elu,
    "softplus": softplus,
    "logsigmoid": logsigmoid,
    "gelu": gelu,
}


def _other_leg(x: Expr) -> Expr:
    """sqrt(1 - x^2), in a form that keeps its digits and its infinite slope at both ends."""
    return apply("sqrt", 1 - x) * apply("sqrt", 1 + x)


def _asinh(x: Expr) -> Expr:
    sign = where(apply("lt", x, 0), -1, 1)
    huge = apply("lt", 2.0**28, x * sign)  # the square might overflow, and 1 vanishes beside it
    a = where(huge, 0, x * sign)
    logarithm = apply("log1p", where(huge, x * sign - 1, a + a * a / (1 + apply("sqrt", 1 + a * a))))
    return sign * (logarithm + where(huge, math.log(2), 0))


def _sinc(x: Expr) -> Expr:
    angle = where(x, x, 1) * math.pi
    return where(x, apply("sin", angle) / angle, 1)


def _round(x: Expr) -> Expr:
    """Halves go to the even neighbour."""
    below = apply("floor", x)
    is_odd = apply("ne", apply("floor", below * 0.5), below * 0.5)
    return below + where(is_odd, apply("le", 0.5, x - below), apply("lt", 0.5, x - below))


def _hardswish(x: Expr) -> Expr:
    negative, linear = apply("le", x, -3), apply("le", 3, x)
    return where(linear, x, where(negative, x * 0, x * (x + 3) / 6))


#: Further functions of one value, under torch's names.
COMPOSED: dict[str, Callable[[Expr], Expr]] = {
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "asin": lambda x: apply("atan2", x, _other_leg(x)),
    "acos": lambda x: apply("atan2", _other_leg(x), x),
    "atan": lambda x: apply("atan2", clamp(x, -(2.0**60), 2.0**60), 1),  # the slope at infinity is zero
    "sinh": lambda x: (apply("expm1", x) - apply("expm1", -x)) * 0.5,
    "cosh": lambda x: (apply("exp", x) + apply("exp", -x)) * 0.5,
    "asinh": _asinh,
    "acosh": lambda x: apply("log1p", x - 1 + apply("sqrt", x - 1) * apply("sqrt", x + 1)),
    "atanh": lambda x: (apply("log1p", x) - apply("log1p", -x)) * 0.5,
    "sinc": _sinc,
    "exp2": lambda x: apply("pow", 2, x),
    "log2": lambda x: apply("log", x) / math.log(2),
    "log10": lambda x: apply("log", x) / math.log(10),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "hardswish": _hardswish,
    "hardsigmoid": lambda x: where(apply("le", x, -3), 0, where(apply("le", 3, x), 1, (x + 3) / 6)),
    "tanhshrink": lambda x: x - apply("tanh", x),
}


def root_of_squares(squares: Expr) -> Expr:
    """The square root within a norm, whose gradient at zero is zero."""
    zero = apply("eq", squares, 0)
    return where(zero, 0, apply("sqrt", where(zero, 1, squares)))


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: partial(apply, name) for name in ELEMENTWISE - {"expand"}},
    **UNARY,
    **COMPOSED,
    "round": _round,
    "root_of_squares": root_of_squares,
}


def call(name: str, *args: Value) -> Expr:
    return FUNCTIONS[name](*args)


def norm(x: Expr, axes: Iterable[Axis]) -> Expr:
    return root_of_squares(fold("sum", x * x, axes))


def softmax(score: Expr) -> Expr:
    """Normalise over each target's edges. A target whose scores are all -inf gets zeros."""
    score = expand(score, Domain.EDGE)
    # Any shift gives the same result, so it carries no gradient at any order.
    peak = reduce("max", apply("detach", score))
    weight = apply("exp", score - where(apply("eq", peak, -math.inf), 0, peak))
    mass = reduce("sum", weight)
    return weight * (1 / where(apply("eq", mass, 0), 1, mass))


def first_extreme(kind: str, value: Expr, position: Expr) -> Expr:
    """Where along the axes of `position` the max or min first stands. As in torch, NaN wins."""
    value = apply("detach", value)
    hit = apply("eq", value, fold(kind, value, position.axes)) + apply("ne", value, value)
    return fold("min", where(hit, position, math.inf), position.axes)


def salt_from(position: int) -> int:
    """With this salt, an item gets the random numbers that a larger one has from that position on."""
    return position * 0x9E3779B9 % (1 << 32)


def dropout(x: Expr, seed: Expr, rate: Expr, salt: int = 0) -> Expr:
    gain = where(apply("lt", rate, 1), 1 / (1 - rate), 0)
    return x * where(apply("lt", uniform(seed, salt, *x.axes), rate), 0, gain)


def aggregate(reducer: str, message: Expr) -> Expr:
    """Combine each target's messages; a target with none gets zeros. "none" keeps a value per edge."""
    match reducer:
        case "none":
            return expand(message, Domain.EDGE)
        case "sum":
            return reduce("sum", message)
        case "mean":
            return reduce("sum", message) / apply("max", degree(), 1)
    return where(degree(), reduce(reducer, message), 0)
