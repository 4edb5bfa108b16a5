"""The watcher for a graph from Dynamo, while the compiler traces it: sizes are symbols, and tensors hold no data."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_scalar, has_static_value

from fusedgnn.capture.symbols import TAKE_ANY_NUMBER
from fusedgnn.capture.watcher import Watcher
from fusedgnn.tape.form import TraceError

_SYMBOLS = (torch.SymInt, torch.SymFloat)
_UNKNOWN_SIZE = 1 << 20  # one that depends on the data


class CompiledWatcher(Watcher):
    """It decides by the sizes of the first call, and sets no guard on them, so that other sizes compile nothing.

    Attributes:
        on_replace: Is told a tensor, and the lazy one that later code must get in its place.
    """

    is_eager = False
    on_replace: Callable[[Tensor, Tensor], None]

    def is_plain(self, tensor: Any) -> bool:
        return (
            type(tensor) in (FunctionalTensor, FakeTensor) and tensor.layout is torch.strided and not tensor.is_nested
        )

    def checks(self, ids: Tensor) -> bool:
        return False

    def is_worth_fusing(self, edges: Any, width: int) -> bool:
        return self.estimate(edges) > 1 and super().is_worth_fusing(_UNKNOWN_SIZE, width)

    def is_unshared(self, tensor: Tensor) -> bool:
        return False

    def replace(self, tensor: Tensor, stand_in: Any) -> Tensor:
        self.on_replace(tensor, stand_in)
        return stand_in

    def are_equal(self, first: Any, second: Any) -> bool:
        return isinstance(second, (int, torch.SymInt)) and guard_or_false(first == second)

    def estimate(self, size: Any) -> int:
        return size if isinstance(size, int) else size.node.hint or _UNKNOWN_SIZE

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
