"""The tree of links that joins the parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusedgnn.algorithms.arguments import check_counts, check_positive

MAX_PARTS = 2**24
_COST_RATIO = 10.0
_MOST_RELATIVE_COST = 1e4  # beyond it, a cost would outweigh the bounds on load and memory


@dataclass(frozen=True, init=False)
class Topology:
    """Parts as the leaves of a tree, outermost level first. In `(4, 1472)`, part `device * 1472 + tile`.

    Args:
        shape: How many branches each level has.
        costs: For each level, the cost of an entry sent between parts that first differ there. By default the
            innermost level costs 1, and each other one ten times the next.
        methods: For each level, the method that cuts it. None stands for the method given to `partition`.
    """

    shape: tuple[int, ...]
    costs: tuple[float, ...]
    methods: tuple[str | None, ...]

    def __init__(
        self,
        shape: int | Sequence[int],
        costs: Sequence[float] | None = None,
        methods: Sequence[str | None] | None = None,
    ) -> None:
        counts = tuple(shape) if isinstance(shape, Sequence) and not isinstance(shape, str | bytes) else (shape,)
        if not counts:
            raise ValueError("parts must have at least one level")
        for count in counts:
            check_counts(1, parts=count)  # type: ignore[arg-type]
        object.__setattr__(self, "shape", tuple(map(int, counts)))
        if self.num_parts > MAX_PARTS:
            raise ValueError(f"there can be at most {MAX_PARTS} parts, not {self.num_parts}")
        depth = len(counts)
        costs = [_COST_RATIO**level for level in reversed(range(depth))] if costs is None else costs
        methods = [None] * depth if methods is None else methods
        for name, values in (("costs", costs), ("methods", methods)):
            if isinstance(values, str) or not isinstance(values, Sequence) or len(values) != depth:
                raise ValueError(f"{name} must list one value for each of the {depth} levels, not {values!r}")
        for cost in costs:
            check_positive(cost=cost)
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

    def __str__(self) -> str:
        return " x ".join(map(str, self.shape))


Parts = int | Sequence[int] | Topology


def as_topology(parts: Parts) -> Topology:
    return parts if isinstance(parts, Topology) else Topology(parts)
