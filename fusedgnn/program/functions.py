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
    positive = apply("lt", 0, x)
    return where(positive, x, alpha * apply("expm1", where(positive, 0, x)))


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


def root_of_squares(squares: Expr) -> Expr:
    """The square root within a norm, whose gradient at zero is zero."""
    zero = apply("eq", squares, 0)
    return where(zero, 0, apply("sqrt", where(zero, 1, squares)))


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: partial(apply, name) for name in ELEMENTWISE - {"expand"}},
    **UNARY,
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
