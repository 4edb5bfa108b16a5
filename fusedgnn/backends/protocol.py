"""What a back end must do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from fusedgnn.graph.structure import Structure
from fusedgnn.program.expr import Domain, Expr
from fusedgnn.program.form import Program

Tensors = Sequence[torch.Tensor | None]
#: A job that is ready to run on any graph, with any operands of the types and widths that it was prepared for.
Executable = Callable[[Structure, Tensors], list[torch.Tensor]]


class Job(NamedTuple):
    """One run of a program. Its operands have been checked against the graph and the extents."""

    program: Program
    structure: Structure
    extents: tuple[int, ...]  # of `program.axes`
    dtypes: tuple[torch.dtype, ...]  # of the outputs


class Backend(Protocol):
    """Runs programs where the job's structure is. On some of a graph's rows, that structure is an `Excerpt`.

    It may also have `device`, where a hybrid should put its tensors (else the CPU); `searcher(structure)`, which
    gives a `Searcher` for breadth-first search; and `report().seconds`, if its time is simulated.
    If the class that defines `run` sets `prepares = True`, then `prepare(job, operands)` is called in its place, once
    for each kind of call, and gives an `Executable`.
    """

    name: str
    #: Whether torch can differentiate `run` itself. If not, it is also given the derived programs.
    differentiable: bool

    def run(self, job: Job, operands: Tensors) -> list[torch.Tensor]:
        """New contiguous outputs, computed in `accumulation_dtype`. Operands that are not read may be None."""


def prepare(backend: Any, job: Job, operands: Tensors) -> Executable | None:
    """None for a back end that only runs jobs, as a subclass that overrides `run` does."""
    author: Any = next((vars(cls) for cls in type(backend).__mro__ if "run" in vars(cls)), {})
    return backend.prepare(job, operands) if author.get("prepares") else None


def accumulation_dtype(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


def output_shape(
    program: Program, output: Expr, counts: dict[Domain, int], extents: Sequence[int], operands: Tensors
) -> list[int]:
    item = [extents[program.axes.index(axis)] for axis in output.axes]
    if output.domain is Domain.TABLE:
        table = operands[program.operands.index(output.args[2])]
        assert table is not None
        return [table.shape[0], *item]
    return item if output.domain is Domain.PARAM else [counts[output.domain], *item]
