"""Each element-wise operation as lines of Triton, whose last is the result.

Nothing here needs NVIDIA's device library, which Triton's interpreter lacks, so a GPU runs the text that was tested.
In a formula, `a`, `b` and `c` are the arguments, `t` starts the names of temporaries, and `real` is the type.
"""

import math

from fusedgnn.program.expr import COMPARISONS

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}

# exp(x) - 1 cancels near 0. Its rounding error is undone by that of the logarithm (Kahan).
_EXPM1 = (
    "{t}e = tl.exp({t}x)",
    "{t}m = tl.where({t}e == 1, {t}x, tl.where(tl.abs({t}x) < 1, ({t}e - 1) * {t}x / tl.log({t}e), {t}e - 1))",
)

# As `vatan2` in csrc/simd/math.h. Each constant meets a value of the right type, or Triton would round it to float32.
_ATAN_TAIL = (
    *(-0.019140021905694565, 0.03920151873355892, -0.050844051701967326, 0.05857949051651406, -0.06664488411798739),
    *(0.07692181553432291, -0.0909090450755384, 0.11111111013517383, -0.14285714284644896, 0.19999999999995416, -1 / 3),
)
_ATAN2 = (
    "{t}small = tl.minimum(tl.abs({a}), tl.abs({b}), tl.PropagateNan.ALL)",
    "{t}large = tl.maximum(tl.abs({a}), tl.abs({b}), tl.PropagateNan.ALL)",
    "{t}r = tl.where({t}large == 0, 0, tl.where({t}small == {t}large, 1, {t}small / {t}large))",
    "{t}t = tl.where({t}r > 0.4142, ({t}r - 1) / ({t}r + 1), {t}r)",
    "{t}s = {t}t * {t}t",
    "{t}p = {t}s * 0",
    *(f"{{t}}p = {{t}}p * {{t}}s + {coefficient!r}" for coefficient in _ATAN_TAIL),
    "{t}p = {t}t + {t}t * {t}s * {t}p",
    f"{{t}}p = tl.where({{t}}r > 0.4142, {{t}}p + {math.pi / 4!r}, {{t}}p)",
    f"{{t}}p = tl.where(tl.abs({{b}}) < tl.abs({{a}}), {math.pi / 2!r} - {{t}}p, {{t}}p)",
    f"{{t}}p = tl.where(({{b}} < 0) | (1 / {{b}} < 0), {math.pi!r} - {{t}}p, {{t}}p)",
    "tl.where(({a} < 0) | (1 / {a} < 0), {t}p * -1, {t}p)",
)

_FORMULAS: dict[str, tuple[str, ...]] = {
    **{op: (f"{{a}} {sign} {{b}}",) for op, sign in _SIGNS.items() if op not in COMPARISONS},
    **{op: (f"({{a}} {_SIGNS[op]} {{b}}).to({{real}})",) for op in COMPARISONS},
    **{op: (f"tl.{op}({{a}})",) for op in ("abs", "floor", "exp", "log", "erf", "sin", "cos", "sqrt")},
    "div": ("{a} / {b}",),
    "neg": ("{a} * -1",),  # Triton's own negation is 0 - a, which loses the sign of zero
    "max": ("tl.maximum({a}, {b}, tl.PropagateNan.ALL)",),
    "min": ("tl.minimum({a}, {b}, tl.PropagateNan.ALL)",),
    "where": ("tl.where({a} != 0, {b}, {c})",),
    "sigmoid": ("1 / (1 + tl.exp(-{a}))",),
    "expm1": ("{t}x = {a}", *_EXPM1, "{t}m"),
    "tanh": ("{t}x = tl.abs({a}) * -2", *_EXPM1, "{t}m / ({t}m + 2) * tl.where({a} < 0, 1, -1)"),
    "log1p": (
        "{t}u = {a} + 1",
        "tl.where({t}u == 1, {a}, tl.log({t}u) * tl.where(tl.abs({a}) < 1, {a} / ({t}u - 1), 1))",
    ),
    "atan2": _ATAN2,
    # In float64, since the exponential magnifies the logarithm's error.
    "pow": (
        "{t}x = tl.abs({a}).to(tl.float64)",
        "{t}p = tl.where(({b} == 0) | ({t}x == 1), 1, tl.exp({b}.to(tl.float64) * tl.log({t}x))).to({real})",
        "{t}whole = tl.floor({b}) == {b}",
        "{t}odd = {t}whole & (tl.floor({b} * 0.5) != {b} * 0.5)",
        "{t}p = tl.where({t}odd & (({a} < 0) | (1 / {a} < 0)), {t}p * -1, {t}p)",
        'tl.where(({a} < 0) & ({a} > float("-inf")) & ~{t}whole, float("nan"), {t}p)',
    ),
}
# Triton's float32 defaults are approximations, with which floor(6 / 3) could be 1.
_ROUNDED: dict[str, tuple[str, ...]] = {"div": ("tl.div_rn({a}, {b})",), "sqrt": ("tl.sqrt_rn({a})",)}


def formula(op: str, args: list[str], result: str, real: str) -> list[str]:
    lines = (_ROUNDED.get(op) if real == "tl.float32" else None) or _FORMULAS[op]
    names = dict(zip("abc", args, strict=False), t=f"{result}_", real=real)
    return [line.format(**names) for line in (*lines[:-1], f"{result} = {lines[-1]}")]


def uniform(seed: str, edge: str, position: str, salt: int, result: str, real: str) -> list[str]:
    """The generator of `csrc/simd/random.h`."""

    def mix(x: str) -> list[str]:
        return [
            f"{x} = ({x} ^ ({x} >> 16)) * 0x7FEB352D",
            f"{x} = ({x} ^ ({x} >> 15)) * 0x846CA68B",
            f"{x} ^= {x} >> 16",
        ]

    key = f"{result}_key"
    return [
        f"{key} = ({seed} ^ {edge}).to(tl.uint32)",
        *mix(key),
        f"{key} += (({seed} >> 32) + ({edge} >> 32)).to(tl.uint32)",
        *mix(key),
        f"{key} += ({position} + 1).to(tl.uint32) * 0x9E3779B9 + {salt}",
        *mix(key),
        f"{result} = ({key} >> 8).to({real}) * {2.0**-24!r}",
    ]
