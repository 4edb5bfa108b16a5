"""Derivative rules of single operations. They follow torch's choices at kinks, ties and zeros."""

import math
from collections.abc import Callable

from fusedgnn.program.expr import COMPARISONS, Axis, Expr, apply, const, fold, reduce, where


def split_scale(value: Expr) -> tuple[Expr, Expr]:
    """`value` as a product of a factor with all its axes and one with fewer, which may be 1."""
    if value.op == "mul":
        for full, scale in (value.args, value.args[::-1]):
            if full.axes == value.axes and scale.axes != value.axes:
                return full, scale
    return value, const(1)


def times(change: Expr, factor: Expr) -> Expr:
    """A product that keeps scales together and outermost, so that they cost one multiplication per edge."""
    full, scale = split_scale(change)
    if set(factor.axes) < set(change.axes):
        return full * (scale * factor)
    return (full * factor) * scale


def _over(change: Expr, divisor: Expr) -> Expr:
    shared = set(divisor.axes) < set(change.axes)
    return times(change, 1 / divisor) if shared else change / divisor


def _extreme(change: Expr, loses: Expr, tied: Expr) -> Expr:
    return where(loses, 0, where(tied, change * 0.5, change))


def _pow_base(change: Expr, out: Expr, base: Expr, exponent: Expr) -> Expr:
    flat = apply("eq", exponent, 0)  # where the power below would be infinite, and spoil the next derivative
    return where(flat, 0, times(change, exponent * apply("pow", base, where(flat, 0, exponent - 1))))


def _pow_exponent(change: Expr, out: Expr, base: Expr, exponent: Expr) -> Expr:
    flat = apply("eq", base, 0) * apply("le", 0, exponent)
    return times(change, where(flat, 0, out * apply("log", base)))


def _inverse_square(y: Expr, x: Expr) -> Expr:
    """Of the distance from the origin; zero there."""
    square = y * y + x * x
    return where(square, 1 / where(square, square, 1), 0)


# For each argument: (change, result, *arguments) -> change times the partial derivative; None where that is zero.
# Such a rule is its own transpose, so it serves forward and reverse mode.
Rule = Callable[..., Expr] | None
ELEMENTWISE_RULES: dict[str, tuple[Rule, ...]] = {
    "expand": (lambda d, out, a: d,),
    "detach": (None,),
    "floor": (None,),
    **dict.fromkeys(COMPARISONS, (None, None)),
    "add": (lambda d, out, a, b: d, lambda d, out, a, b: d),
    "sub": (lambda d, out, a, b: d, lambda d, out, a, b: -d),
    "neg": (lambda d, out, a: -d,),
    "mul": (lambda d, out, a, b: times(d, b), lambda d, out, a, b: times(d, a)),
    "div": (lambda d, out, a, b: _over(d, b), lambda d, out, a, b: times(times(d, out), -1 / b)),
    "max": (
        lambda d, out, a, b: _extreme(d, apply("lt", a, b), apply("eq", a, b)),
        lambda d, out, a, b: _extreme(d, apply("lt", b, a), apply("eq", a, b)),
    ),
    "min": (
        lambda d, out, a, b: _extreme(d, apply("lt", b, a), apply("eq", a, b)),
        lambda d, out, a, b: _extreme(d, apply("lt", a, b), apply("eq", a, b)),
    ),
    "where": (None, lambda d, out, c, a, b: where(c, d, 0), lambda d, out, c, a, b: where(c, 0, d)),
    "abs": (lambda d, out, a: times(d, apply("lt", 0, a) - apply("lt", a, 0)),),
    "sqrt": (lambda d, out, a: _over(d, out + out),),
    "exp": (lambda d, out, a: times(d, out),),
    "expm1": (lambda d, out, a: times(d, out + 1),),
    "log": (lambda d, out, a: _over(d, a),),
    "log1p": (lambda d, out, a: _over(d, a + 1),),
    "tanh": (lambda d, out, a: times(d, 1 - out * out),),
    "sigmoid": (lambda d, out, a: times(d, out * (1 - out)),),
    "erf": (lambda d, out, a: times(d, apply("exp", -(a * a)) * (2 / math.sqrt(math.pi))),),
    "sin": (lambda d, out, a: times(d, apply("cos", a)),),
    "cos": (lambda d, out, a: times(d, -apply("sin", a)),),
    "pow": (_pow_base, _pow_exponent),
    "atan2": (
        lambda d, out, y, x: times(d, x * _inverse_square(y, x)),
        lambda d, out, y, x: times(d, -y * _inverse_square(y, x)),
    ),
}


def folded_axes(folding: Expr) -> set[Axis]:
    return set(folding.args[0].axes) - set(folding.axes)


def _over_same_terms(result: Expr, kind: str, term: Expr) -> Expr:
    """Another reduction over what the `fold` or `reduce` that gave `result` ran over."""
    return fold(kind, term, folded_axes(result)) if result.op == "fold" else reduce(kind, term, result.domain)


def _product_of_others(product: Expr) -> Expr:
    """For each factor, the product of the rest. Zeros are set aside, so the result and its derivative hold there."""
    (factor,) = product.args
    is_zero = apply("eq", factor, 0)
    nonzero, zero = where(is_zero, 1, factor), where(is_zero, factor, 0)
    other_zeros = _over_same_terms(product, "sum", is_zero) - is_zero
    lone_zero = where(apply("eq", other_zeros, 1), _over_same_terms(product, "sum", zero) - zero, 0)
    return _over_same_terms(product, "prod", nonzero) / nonzero * where(other_zeros, lone_zero, 1)


def through_reduction(change: Expr, result: Expr) -> Expr:
    """`change` times the derivative of a `fold` or `reduce` by each of its terms. Ties share it evenly."""
    (term,) = result.args
    if result.attr == "sum":
        return change
    if result.attr == "prod":
        return times(change, _product_of_others(result))
    hit = apply("eq", term, result)
    return change / _over_same_terms(result, "sum", hit) * hit
