"""What a schedule makes of a program on one graph: a list of calls, which later runs repeat with no look-up."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import torch

from fusedgnn.backends.cuda import runtime
from fusedgnn.program.expr import Domain, Expr

Values = dict[Hashable, Any]  # by slot


class Call(NamedTuple):
    """It must not refer to the graph's structure, which keeps it."""

    function: Callable[..., Any]
    reads: tuple[Hashable, ...]
    result: Hashable


def perform(calls: Iterable[Call], values: Values) -> None:
    for function, reads, result in calls:
        values[result] = function(*map(values.__getitem__, reads))


def new(slot: Hashable, shape: Any, dtype: torch.dtype, device: torch.device, fill: float | None = None) -> Call:
    make: Any = partial(torch.empty, shape) if fill is None else partial(torch.full, shape, fill)
    return Call(partial(make, dtype=dtype, device=device), (), slot)


def constant(slot: Hashable, value: Any) -> Call:
    return Call(repeat(value).__next__, (), slot)


def stride(tensor: torch.Tensor, value: Expr) -> int:
    """Between items. It is compiled in, so one that nothing reads must not vary."""
    return 0 if value.domain is Domain.PARAM or len(tensor) < 2 else tensor.stride(0)


def resources(calls: Iterable[Call], values: Values) -> list[runtime.Resources]:
    """Compiles the kernels among the calls, and runs none of them."""
    found, values = [], dict(values)
    for call in calls:
        if isinstance(call.function, runtime.Bound):
            found.append(call.function.resources(*map(values.__getitem__, call.reads)))
        else:
            perform([call], values)
    return found
