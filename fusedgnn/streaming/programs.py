"""A graph whose programs are recorded instead of run. Each becomes its sweeps, and row-wise values around them."""

import math
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedgnn.backends.log import withheld
from fusedgnn.backends.protocol import Backend, Job, accumulation_dtype
from fusedgnn.backends.reference import interpret
from fusedgnn.capture.lazy import Lazy
from fusedgnn.graph import Graph
from fusedgnn.graph.structure import Structure
from fusedgnn.program import tiling
from fusedgnn.program.expr import SIDES, Domain, Expr
from fusedgnn.streaming.recipes import Gathered, Recipe, RowWise
from fusedgnn.streaming.reductions import Swept, runs_fused, unfused_bytes
from fusedgnn.streaming.stand_ins import StandIns, recipe_of, refuse


class RecordedGraph(Graph):
    def _rows_at(self, end: str, tensor: Tensor) -> Tensor:
        structure: Any = self._structure
        of_nodes = recipe_of(structure.nodes.rows("x", tensor))
        return structure.per_edge.stand_in(Gathered(of_nodes, structure.index, int(end == "target")))


class RecordedStructure(Structure):
    """The caller's own edges, neither copied nor checked until they are sorted into tiles."""

    def __init__(self, index: Tensor, nodes: StandIns, loops: bool = False) -> None:
        super().__init__(index, nodes.count, nodes.count, loops)
        self.index, self.nodes, self.per_edge = index, nodes, StandIns(self.num_edges, nodes)

    def routed(self, backend: Backend) -> Any:
        return SimpleNamespace(differentiable=True, run=partial(self._record, backend))

    def with_loops(self) -> Structure:
        return self.derived("loops", lambda: RecordedStructure(self.index, self.nodes, loops=True))

    def _record(self, backend: Backend, job: Job, operands: Sequence[Any]) -> list[Tensor]:
        if reason := tiling.obstacle(job.program):
            refuse(f"`{job.program.name}`", reason)
        known: dict[Expr, Any] = {}
        for operand, tensor in zip(job.program.operands, operands, strict=True):
            if operand.domain is not Domain.PARAM:
                known[operand] = recipe_of(self._owner(operand).rows("x", tensor))
            elif isinstance(tensor, Lazy):
                refuse(f"`{job.program.name}`", "it takes all the rows of a tensor as a parameter")
            else:
                known[operand] = self.nodes.kept(tensor)
        # Layers that derive the same thing from the same edges, such as weighted degrees, share it.
        key = (job.program, job.dtypes, *map(id, known.values()))
        values, _ = self.derived(key, lambda: (self._values(backend, job, known), known))
        return [self._owner(each).stand_in(value) for each, value in zip(job.program.outputs, values, strict=True)]

    def _owner(self, value: Expr) -> StandIns:
        return self.nodes if value.domain in SIDES else self.per_edge

    def _values(self, backend: Backend, job: Job, known: dict[Expr, Any]) -> list[Recipe]:
        extents = dict(zip(job.program.axes, job.extents, strict=True))
        real = accumulation_dtype([*job.dtypes, *(each.dtype for each in known.values())])

        def row_wise(wanted: Expr, dtype: torch.dtype) -> Recipe:
            per_edge = wanted.domain is Domain.EDGE
            is_known = (lambda each: each.domain in SIDES) if per_edge else known.__contains__
            program, inputs, _ = part = tiling.part(job.program.name, [wanted], is_known)
            known.update({each: row_wise(each, real) for each in inputs if each not in known})
            ends = {Domain.SOURCE: 0, Domain.TARGET: 1} if per_edge else {}
            given = [Gathered(known[x], self.index, ends[x.domain]) if x.domain in ends else known[x] for x in inputs]
            if not (values := [each for each in given if isinstance(each, Recipe)]):
                refuse(f"`{program.name}`", "a part of it depends on no node or edge")
            like = torch.empty((0, *(extents[axis] for axis in wanted.axes)), dtype=dtype)
            rows_job = Job(program, self, tuple(extents[axis] for axis in program.axes), (dtype,))
            compute = partial(_on_rows, backend.run if per_edge else _interpreted, rows_job, given)
            is_fused = per_edge and runs_fused(compute, [each.zeros(1) for each in values])
            return RowWise(like, values, compute, 0 if is_fused else unfused_bytes(part, extents, real))

        sweeps, outputs = tiling.tiled(job.program)
        for sweep in sweeps:
            known.update({each: row_wise(each, real) for each in sweep.part.inputs if each not in known})
            operands = [known[each] for each in sweep.part.inputs]
            swept, start = Swept(sweep, operands, self, extents, real, backend), 0
            for result, item in swept.items.items():
                like, columns = torch.empty((0, *item), dtype=real), slice(start, start := start + math.prod(item))
                known[result] = RowWise(like, [swept], partial(lambda at, blocks: blocks[0][:, at], columns))
        return [
            known[output] if output in known and dtype is known[output].dtype else row_wise(output, dtype)
            for output, dtype in zip(outputs, job.dtypes, strict=True)
        ]


def _on_rows(run: Any, job: Job, given: list[Any], blocks: list[Tensor]) -> Tensor:
    """A program in which no two rows meet."""
    ids, remaining = np.arange(len(blocks[0]), dtype=np.int32), iter(blocks)
    operands = [next(remaining) if isinstance(each, Recipe) else each for each in given]
    return run(job._replace(structure=Structure(np.stack([ids, ids]), len(ids), len(ids))), operands)[0]


def _interpreted(job: Job, operands: list[Tensor]) -> list[Tensor]:
    """Without edges, plain torch does as well as a kernel, and needs no compiler."""
    with withheld():
        return interpret(job, operands, "")
