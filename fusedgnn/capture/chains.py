"""Chains of work per node, such as a norm, an activation, dropout and a residual sum.

A chain is recorded as if its rows were edges, so it has the operations, gradients and generator of any message.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusedgnn.capture.deferral import Value
from fusedgnn.capture.edge_set import PRODUCTS, EdgeSet
from fusedgnn.tape.form import Node, TraceError

#: Each is worth a kernel by itself, and a chain may start at it.
STARTS = frozenset({"batch_norm", "layer_norm", "rms_norm", "dropout", "elu", "gelu", "silu", "leaky_relu"})
#: Below this, torch's tensors stay in the cache, and its passes over them cost less than recording does.
FEWEST_VALUES = 1 << 19
FEWEST_DRAWS = 1 << 15


class Chain(EdgeSet):
    def start(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        return self._put_off(name, False, function, (self._lazy(self.adopt(args[0])), *args[1:]), kwargs)

    def _put_off(self, name: str, in_place: bool, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in PRODUCTS or name in ("cat", "concat", "stack"):
            raise TraceError(f"{name} ends a chain")
        return super()._put_off(name, in_place, function, args, kwargs)

    def _is_worth_a_pass(self, value: Value) -> bool:
        return True

    def _pays(self, cone: list[Value], outputs: list[Value]) -> bool:
        computed = [value.call.name for value in cone if value.base is None]  # type: ignore[union-attr]
        return len(computed) > len(outputs) or not STARTS.isdisjoint(computed)

    def evaluate(self, outputs: Sequence[Node], inputs: list[Tensor]) -> list[Tensor]:
        return self.watcher.evaluate_rows("chain", self.counts["edge"], self.device, outputs, inputs)


def fewest_values(name: str) -> int:
    """A ReLU by itself gains only where the allocator would have taken fresh pages for it."""
    return FEWEST_DRAWS if name == "dropout" else FEWEST_VALUES * (8 if name == "relu" else 1)
