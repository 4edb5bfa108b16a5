"""The links that join the parts: a tree, a mesh, a torus or a hypercube."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusedgnn.algorithms.arguments import check_counts, check_positive
from fusedgnn.ops.run import check_choice

KINDS = ("tree", "mesh", "torus", "hypercube")
MAX_PARTS = 2**24
_COST_RATIO = 10.0
_MOST_RELATIVE_COST = 1e4  # beyond it, a cost would outweigh the bounds on load and memory


@dataclass(frozen=True, init=False)
class Topology:
    """Parts as the leaves of a tree, outermost level first. In `(4, 1472)`, part `device * 1472 + tile`.

    Or parts as the points of a grid, numbered likewise, where an entry costs 1 for each hop. The grid's dimensions then
    take the place of the levels, and share one method.

    Args:
        shape: How many branches each level has, or points each dimension. A hypercube takes its number of parts.
        costs: For each level, the cost of an entry sent between parts that first differ there. By default the
            innermost level costs 1, and each other one ten times the next.
        methods: For each level, the method that cuts it. None stands for the method given to `partition`.
        kind: "tree", or a grid: "mesh", "torus" (a mesh whose ends are linked) or "hypercube".
    """

    shape: tuple[int, ...]
    costs: tuple[float, ...]
    methods: tuple[str | None, ...]
    kind: str

    def __init__(
        self,
        shape: int | Sequence[int],
        costs: Sequence[float] | None = None,
        methods: Sequence[str | None] | None = None,
        *,
        kind: str = "tree",
    ) -> None:
        check_choice("kind", kind, KINDS)
        counts = tuple(shape) if isinstance(shape, Sequence) and not isinstance(shape, str | bytes) else (shape,)
        if not counts:
            raise ValueError("parts must have at least one level")
        for count in counts:
            check_counts(1, parts=count)  # type: ignore[arg-type]
        object.__setattr__(self, "shape", tuple(map(int, counts)))
        if self.num_parts > MAX_PARTS:
            raise ValueError(f"there can be at most {MAX_PARTS} parts, not {self.num_parts}")
        if kind == "hypercube":
            if self.num_parts.bit_count() > 1:
                raise ValueError(f"a hypercube's parts must be a power of two, not {self.num_parts}")
            object.__setattr__(self, "shape", (2,) * (self.num_parts.bit_length() - 1) or (1,))
        depth, ratio = len(self.shape), _COST_RATIO if kind == "tree" else 1
        costs = [ratio**level for level in reversed(range(depth))] if costs is None else costs
        methods = [None] * depth if methods is None else methods
        for name, values in (("costs", costs), ("methods", methods)):
            if isinstance(values, str) or not isinstance(values, Sequence) or len(values) != depth:
                raise ValueError(f"{name} must list one value for each of the {depth} levels, not {values!r}")
        for cost in costs:
            check_positive(cost=cost)
        if kind != "tree" and set(costs) != {1}:
            raise ValueError(f"only a tree has costs of its own: on a {kind}, each hop costs 1")
        if kind != "tree" and any(method != methods[0] for method in methods):
            raise ValueError(f"a {kind} is cut by one method, not by {methods!r}")
        object.__setattr__(self, "kind", kind)
        object.__setattr__(self, "costs", tuple(map(float, costs)))
        object.__setattr__(self, "methods", tuple(methods))

    @property
    def num_parts(self) -> int:
        return math.prod(self.shape)

    @property
    def spans(self) -> tuple[int, ...]:
        """For each level, the parts under one of its branches."""
        return tuple(math.prod(self.shape[level + 1 :]) for level in range(len(self.shape)))

    @property
    def relative_costs(self) -> tuple[float, ...]:
        """The costs as the methods use them: multiples of the lowest, up to 10,000."""
        return tuple(min(cost / min(self.costs), _MOST_RELATIVE_COST) for cost in self.costs)

    def level(self, senders: np.ndarray, receivers: np.ndarray) -> np.ndarray:
        """The outermost level at which each pair of parts differs; the number of levels where they are the same."""
        return np.array([senders // span == receivers // span for span in self.spans]).sum(0, dtype=np.int64)

    def hops(self, senders: np.ndarray, receivers: np.ndarray) -> np.ndarray:
        """[levels, pairs]: the steps along each dimension of a grid. In a tree, 1 at the pair's `level`."""
        if self.kind == "tree":
            return (np.arange(len(self.shape))[:, None] == self.level(senders, receivers)).astype(np.int64)
        apart = np.abs(np.subtract(np.unravel_index(senders, self.shape), np.unravel_index(receivers, self.shape)))
        return np.minimum(apart, np.array(self.shape)[:, None] - apart) if self.kind == "torus" else apart

    def __str__(self) -> str:
        sizes = str(self.num_parts) if self.kind == "hypercube" else " x ".join(map(str, self.shape))
        return sizes if self.kind == "tree" else f"{sizes} ({self.kind})"


Parts = int | Sequence[int] | Topology


def as_topology(parts: Parts) -> Topology:
    return parts if isinstance(parts, Topology) else Topology(parts)
