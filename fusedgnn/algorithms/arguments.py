"""Checks that the algorithms share."""

import math
import numbers
from collections.abc import Callable

import torch

from fusedgnn.graph import Graph, internal
from fusedgnn.graph.structure import Structure
from fusedgnn.ops.run import check_graph

Progress = Callable[[int, int], object] | None  # told the steps that are done, and their total


def square_structure(graph: Graph) -> Structure:
    check_graph(graph)
    if graph.num_sources != graph.num_targets:
        raise ValueError(
            f"graph must have one set of nodes, not {graph.num_sources} sources and {graph.num_targets} targets"
        )
    return internal.structure(graph)


def check_counts(least: int, **values: int) -> None:
    for name, value in values.items():
        if not isinstance(value, numbers.Integral) or value < least:
            raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")


def check_positive(**values: float) -> None:
    for name, value in values.items():
        if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
            raise ValueError(f"{name} must be a positive number, not {value!r}")


def generator(seed: int | None) -> torch.Generator:
    """With no seed, one is drawn from torch's own generator, so `torch.manual_seed` holds."""
    return torch.Generator().manual_seed(int(torch.randint(2**62, (), device="cpu")) if seed is None else seed)
