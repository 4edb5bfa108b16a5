"""What one pass of any program reads, writes and computes, per edge and per row. It is the same on every device."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch

from fusedgnn.backends.protocol import Job, Tensors, accumulation_dtype
from fusedgnn.codegen.c.nests import Area, LoopOrder
from fusedgnn.program.expr import IDENTITIES, TRANSCENDENTAL, Domain, Expr
from fusedgnn.program.form import Program
from fusedgnn.program.passes import split
from fusedgnn.sim.bandwidth import Traffic

_INPUTS = ("operand", "integer")
_FREE = IDENTITIES | {*_INPUTS, "const", "degree", "lookup"}


class Access(NamedTuple):
    """One item of an array: a node's, an edge's or a table's row, or a whole parameter."""

    domain: Domain
    values: int
    itemsize: int
    wide: bool  # a feature vector, not a scalar or one per head

    @property
    def bytes(self) -> int:
        return self.values * self.itemsize


class Operation(NamedTuple):
    """An operation of `program/expr.py`, applied to so many values. A reduction is named like "reduce.sum"."""

    op: str
    values: int
    wide: bool

    @property
    def transcendental(self) -> bool:
        return self.op in TRANSCENDENTAL or self.op == "uniform"


def bytes_of(accesses: Iterable[Access]) -> int:
    return sum(access.bytes for access in accesses)


def flops_of(operations: Iterable[Operation]) -> int:
    return sum(operation.values for operation in operations)


class Sweep(NamedTuple):
    """One walk over a row's edges; counts are per edge. Narrow values may be kept for later sweeps."""

    gathers: tuple[Access, ...]  # from the edge's far node, or from a table
    reads: tuple[Access, ...]  # of the edge's own data
    writes: tuple[Access, ...]  # to the edge's own data, or added to a table
    operations: tuple[Operation, ...]
    kept_reads: tuple[Access, ...]  # of what earlier sweeps kept
    kept_writes: tuple[Access, ...]
    # Per row:
    row_values: tuple[Access, ...]  # the row's operands and earlier reductions that the edges use
    reduced: tuple[Access, ...]  # its accumulators


class Work(NamedTuple):
    """A pass. Its rows are the nodes of `side`; with `Domain.PARAM` it has one row and no edges."""

    side: Domain
    sweeps: tuple[Sweep, ...]
    row_reads: tuple[Access, ...]
    row_writes: tuple[Access, ...]
    row_operations: tuple[Operation, ...]
    parameters: tuple[Access, ...]  # read once
    totals: tuple[Access, ...]  # summed over the rows, and written once
    kept: tuple[Access, ...]  # per edge, from one sweep for a later one

    def traffic(self, rows: int, edges: int, offset_bytes: int = 8, index_bytes: int = 4) -> Traffic:
        """Equations 1 to 4 of the bandwidth model for this pass. Kept values and reductions stay on the chip."""
        read = rows * bytes_of(self.row_reads) + bytes_of(self.parameters)
        written = rows * bytes_of(self.row_writes) + bytes_of(self.totals)
        flops = rows * flops_of(self.row_operations)
        for sweep in self.sweeps:
            read += edges * (index_bytes * bool(sweep.gathers) + bytes_of(sweep.gathers + sweep.reads))
            written += edges * bytes_of(sweep.writes)
            flops += edges * flops_of(sweep.operations)
        return Traffic(read + ((rows + 1) * offset_bytes if self.sweeps else 0), written, flops)


def pass_work(side: Domain, job: Job, operands: Sequence[torch.Tensor]) -> Work:
    """The work of one pass, from the arguments that `passwise.run_passes` gives its callback."""
    sizes = [operand.element_size() for operand in operands] + [dtype.itemsize for dtype in job.dtypes]
    return _work(side, job.program, job.extents, tuple(sizes))


def job_work(job: Job, operands: Tensors) -> tuple[Work, ...]:
    """The work of each pass of a whole job, without running it."""
    real = accumulation_dtype([*job.dtypes, *(operand.dtype for operand in operands if operand is not None)])
    sizes = [0 if operand is None else operand.element_size() for operand in operands]
    return program_work(job.program, job.extents, (*sizes, *(dtype.itemsize for dtype in job.dtypes)), real.itemsize)


def program_work(
    program: Program, extents: Sequence[int], itemsizes: Sequence[int] = (), value_bytes: int = 4
) -> tuple[Work, ...]:
    """The work of each pass of a program.

    `itemsizes` are those of its operands, then of its outputs. All other values have `value_bytes`.
    """
    extent_of = dict(zip(program.axes, extents, strict=True))
    sizes = {slot: 8 for slot, value in enumerate(program.operands) if value.op == "integer"}
    sizes.update(enumerate(itemsizes))
    return tuple(
        _work(
            each.side,
            each.program,
            tuple(extent_of[axis] for axis in each.program.axes),
            tuple(sizes.get(slot, value_bytes) for slot in each.reads + each.writes),
        )
        for each in split(program)
    )


@lru_cache(maxsize=4096)
def _work(side: Domain, program: Program, extents: tuple[int, ...], itemsizes: tuple[int, ...]) -> Work:
    plan = LoopOrder(program, side)
    extent_of = dict(zip(program.axes, extents, strict=True))
    operand_sizes = dict(zip(program.operands, itemsizes, strict=False))
    output_sizes = itemsizes[len(program.operands) :]

    def size(value: Expr) -> int:
        return prod(extent_of[axis] for axis in value.axes)

    def access(value: Expr, itemsize: int) -> Access:
        return Access(value.domain, size(value), itemsize, value.wide)

    def reads(values: Iterable[Expr], *domains: Domain) -> tuple[Access, ...]:
        arrays = [value.args[0] if value.op == "lookup" else value for value in values]
        return tuple(
            access(each, operand_sizes[each]) for each in arrays if each.op in _INPUTS and each.domain in domains
        )

    def writes(indices: Iterable[int], *domains: Domain) -> tuple[Access, ...]:
        return tuple(
            access(program.outputs[i], output_sizes[i]) for i in indices if program.outputs[i].domain in domains
        )

    def in_order(values: Iterable[Expr]) -> list[Expr]:
        return sorted(values, key=program.nodes.index)

    def held(values: Iterable[Expr]) -> tuple[Access, ...]:
        return tuple(access(value, max(4, *output_sizes)) for value in in_order(values))

    def operations(values: Iterable[Expr]) -> tuple[Operation, ...]:
        found = []
        for value in values:
            if value.op in ("fold", "reduce"):
                found.append(Operation(f"{value.op}.{value.attr}", size(value.args[0]), value.args[0].wide))
            elif value.op not in _FREE:
                found.append(Operation(value.op, size(value), value.wide))
        return tuple(found)

    far = Domain.SOURCE if side is Domain.TARGET else Domain.TARGET
    sweeps = []
    for nests in plan.sweeps:
        computed = {value for nest in nests for value in nest.values}
        outputs = [index for nest in nests for index in nest.outputs]
        used = {part for nest in nests for part in plan.reads(nest)}
        touched, earlier = used - plan.stored, (used & plan.stored) - computed
        # The plan hides the product inside a dot product, and the index of a table's row.
        touched.update(value.args[0] for value in computed if value.op == "fold" and value.args[0].op == "mul")
        touched.update([value.args[1] for value in touched if value.op in ("lookup", "scatter")])
        values = [value for value in program.nodes if value in computed or (value in touched and plan.per_edge(value))]
        sweeps.append(
            Sweep(
                reads(values, far, Domain.TABLE),
                reads(values, Domain.EDGE),
                writes(outputs, Domain.EDGE, Domain.TABLE),
                operations(values),
                held(value for value in earlier if plan.per_edge(value)),
                held(computed.intersection(plan.areas[Area.KEPT])),
                reads(in_order(used), side) + held(value for value in earlier if value.domain is side),
                held(value for value in computed if value.op == "reduce"),
            )
        )
    every_output = range(len(program.outputs))
    per_row = [
        value for value in program.nodes if value.op == "total" or (value.domain is side and value.op != "reduce")
    ]
    shared = () if side is Domain.PARAM else (Domain.PARAM,)
    return Work(
        side,
        tuple(sweeps),
        reads(program.nodes, side),
        writes(every_output, side),
        operations(per_row),
        reads(program.nodes, *shared),
        writes(every_output, *shared),
        held(plan.areas[Area.KEPT]),
    )
