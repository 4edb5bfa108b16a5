"""Sizes that code takes from a tensor's values, as in `int(batch.max()) + 1`.

Python's `int` cannot return a symbol. So where a trace fails at one, that module gets another `int` for the next trace.
"""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

Result = TypeVar("Result")


class _LikeInt(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, (int, torch.SymInt))

    def __call__(cls, value: Any = 0, *base: Any) -> Any:
        value = value.item() if isinstance(value, torch.Tensor) else value
        return value if isinstance(value, torch.SymInt) else int(value, *base)


def with_symbolic_ints(trace: Callable[[], Result]) -> Result:
    try:
        return trace()
    except GuardOnDataDependentSymNode as error:
        frames = list(traceback.walk_tb(error.__traceback__))
        homes = [(frame.f_globals.get("__name__", "").partition(".")[0], frame, line) for frame, line in frames]
        frame, line = next((each[1:] for each in homes[::-1] if each[0] not in ("torch", "fusedgnn")), frames[-1])
        if "int" in frame.f_globals or "int" not in frame.f_code.co_names:
            place = f"{frame.f_code.co_filename}:{line}"
            raise ValueError(f"the model cannot be exported, since {place} depends on a tensor's values") from error
    frame.f_globals["int"] = _LikeInt("int", (int,), {})
    try:
        return with_symbolic_ints(trace)
    finally:
        del frame.f_globals["int"]
