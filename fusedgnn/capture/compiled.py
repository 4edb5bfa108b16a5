"""The regimes of code that the compiler or `export` traces: sizes are symbols, and tensors hold no data."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_scalar, has_static_value, statically_known_true

from fusedgnn import compat
from fusedgnn.capture.regime import Regime
from fusedgnn.tape import costs
from fusedgnn.tape.calls import TAKE_ANY_NUMBER
from fusedgnn.tape.form import TraceError

_SYMBOLS = (torch.SymInt, torch.SymFloat)


class Compiled(Regime):
    """It decides by the sizes of the first call, and sets no guard on them, so that other sizes compile nothing."""

    is_eager = runs_the_code = False

    def __init__(self, interpreter: torch.fx.Interpreter) -> None:
        self.interpreter = interpreter

    def is_plain(self, tensor: Any) -> bool:
        return type(tensor) in compat.TRACED_TENSORS and tensor.layout is torch.strided and not tensor.is_nested

    def may_read(self, tensor: Tensor) -> bool:
        return False

    def are_equal(self, first: Any, second: Any) -> bool:
        return isinstance(second, (int, torch.SymInt)) and guard_or_false(first == second)

    def estimate(self, size: Any) -> int:
        return size if isinstance(size, int) else size.node.hint or costs.UNKNOWN_SIZE

    def edges_for_costs(self, count: Any) -> int:
        return costs.UNKNOWN_SIZE if self.estimate(count) > 1 else 0

    def shape_for_costs(self, shape: Sequence[Any]) -> Sequence[int]:
        return [int(size) if has_static_value(size) else costs.UNKNOWN_SIZE for size in shape]

    def fixed(self, value: Any) -> Any:
        if isinstance(value, _SYMBOLS) and value.node.hint is None:
            raise TraceError("a size or a number depends on the data")
        return guard_scalar(value) if isinstance(value, _SYMBOLS) else value

    def with_free_numbers(self, name: str, args: Sequence[Any]) -> Sequence[Any]:
        """A number that varies from call to call, such as a count of nodes, becomes a tensor."""

        def free(value: Any) -> Any:
            if type(value) not in _SYMBOLS or has_static_value(value):
                return value
            return torch.full((), value, dtype=torch.int64 if type(value) is torch.SymInt else torch.float64)

        return list(map(free, args)) if name in TAKE_ANY_NUMBER else args

    def replaced(self, tensor: Tensor, result: Tensor) -> bool:
        known = self.interpreter.env
        known.update({node: result for node, value in known.items() if value is tensor})
        return True


class Exported(Compiled):
    """The model's own code runs, once, for all sizes. Capture narrows no size that the user has left free."""

    is_exported = runs_the_code = True

    def __init__(self) -> None:
        pass

    def is_plain(self, tensor: Any) -> bool:
        return super().is_plain(tensor) or Regime.is_plain(self, tensor)

    def are_equal(self, first: Any, second: Any) -> bool:
        """Two free sizes that the example has equal, such as the rows of two inputs, must stay so."""
        if not isinstance(second, (int, torch.SymInt)):
            return False
        are_free = not (has_static_value(first) or has_static_value(second))
        may_guard = are_free and self.estimate(first) == self.estimate(second)
        return guard_or_false(first == second) if may_guard else statically_known_true(first == second)

    def fixed(self, value: Any) -> Any:
        if isinstance(value, _SYMBOLS) and not has_static_value(value):
            raise TraceError("a width or a number is among the sizes that vary")
        return super().fixed(value)

    def replaced(self, tensor: Tensor, result: Tensor) -> bool:
        return False
