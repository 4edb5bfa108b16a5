"""FusedMM's five steps (Rahman, Sujon and Azad), over any values that have arithmetic: expressions or traced ones."""

from collections.abc import Callable
from typing import Any

from fusedgnn.program.functions import UNARY

CHOICES = {
    "vop": ("first", "second", "add", "sub", "mul", "max", "min"),
    "rop": ("none", "sum", "product", "norm", "squared_norm"),
    "sop": ("none", "scale", *UNARY),
    "mop": ("copy", "mul", "scale", "add"),
}
Step = str | Callable[..., Any]


def message(
    steps: tuple[Step, Step, Step, Step],
    x: Any,
    y: Any,
    scale: Any,
    call: Callable[..., Any],
    fold: Callable[[str, Any], Any],
) -> Any:
    """The first four steps. `call` applies a named element-wise function, and `fold` reduces over the width."""
    vop, rop, sop, mop = steps
    t = vop(x, y) if callable(vop) else x if vop == "first" else y if vop == "second" else call(vop, x, y)
    if callable(rop):
        s = rop(t)
    elif rop in ("norm", "squared_norm"):
        s = call("root_of_squares", fold("sum", t * t)) if rop == "norm" else fold("sum", t * t)
    else:
        s = t if rop == "none" else fold("sum" if rop == "sum" else "prod", t)
    h = sop(s) if callable(sop) else s if sop == "none" else s * scale if sop == "scale" else call(sop, s)
    if callable(mop):
        return mop(h, y, t)
    return h if mop == "copy" else h * t if mop == "scale" else call(mop, h, y)
