"""Nodes without edges. A product per node reads their rows, where PyG's product or sum per edge does not.

In the gradient of the product's weight, each such row is multiplied by zeros. That is harmless only if it is finite.
"""

import math

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.capture import stack
from fusedgnn.graph import Graph, internal


def edgeless(graph: Graph, end: str) -> Tensor | None:
    """Whether each "source" or "target" has no edge. None if it is known, without waiting for a GPU, that all have."""
    if torch.compiler.is_compiling():
        return internal.degrees(graph, end) == 0

    def find() -> Tensor | None:
        rows = internal.degrees(graph, end) == 0
        return None if _can_be_read(rows) and not rows.any() else rows

    return find() if compat.is_faked() else internal.structure(graph).derived(("edgeless", end), find)


def cleared(x: Tensor, rows: Tensor | None) -> Tensor:
    """`x`, or a copy with zeros in those rows unless they are known to be finite."""
    if rows is None or (_can_be_read(x) and _are_finite(x, rows)):
        return x
    return x.masked_fill(rows[:, None], 0)


def _are_finite(x: Tensor, rows: Tensor) -> bool:
    with stack.suspended():  # a watcher would take this for the start of a region
        return math.isfinite(x.detach().index_select(-2, rows.nonzero()[:, 0]).sum())


def _can_be_read(x: Tensor) -> bool:
    return x.is_cpu and compat.is_plain_eager() and not compat.is_faked()
