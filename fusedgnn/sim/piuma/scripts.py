"""The instructions that a PIUMA thread issues for a pass: Algorithm 2 of the paper, extended to any program.

Each sweep over the edges is a launch of its own. What the next one needs goes through memory, so rows may be shared
among threads throughout.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import count, pairwise
from typing import NamedTuple

from fusedgnn.program.expr import Domain
from fusedgnn.sim.devices import Piuma
from fusedgnn.sim.work import Access, Operation, Sweep, Work, bytes_of

# These three follow csrc/runtime/piuma.h.
Action = IntEnum("Action", "COMPUTE LOAD FILL STORE FENCE DMA_LOCAL DMA_READ DMA_WRITE", start=0)
At = IntEnum("At", "START ROW EDGE NEIGHBOUR PROBE", start=0)
Account = IntEnum("Account", "EXECUTING PIPELINE NON_ZEROS OFFSETS FEATURES STORES DMA_QUEUE DMA_DATA", start=0)

OFFSET = Access(Domain.TARGET, 1, 8, False)
INDEX = Access(Domain.EDGE, 1, 4, False)
_LOOP = 3  # instructions: count, compare, branch
_ADDRESS = 1
_ARRAY_SPACING = 1 << 44
_ON_ENGINE = frozenset({"add", "sub", "mul", "max", "min", "neg", "scatter", "total"})  # and folds and reductions
_NO_SWEEP = Sweep(*[()] * len(Sweep._fields))


class Step(NamedTuple):
    """An `fg_piuma_step`."""

    action: int
    at: int = At.START
    atomic: bool = False
    account: int = Account.EXECUTING
    instructions: int = 1
    base: int = 0
    stride: int = 0
    bytes: int = 0
    chunk: int = 0
    interleave: int = 1


class Script(NamedTuple):
    core_start: list[Step]
    search: list[Step]
    row_start: list[Step]
    edge: list[Step]
    row_end: list[Step]
    core_end: list[Step]


class _Place(NamedTuple):
    access: Access
    at: At
    account: Account = Account.FEATURES
    atomic: bool = False


def buffer_bytes(work: Work) -> int:
    """The most scratchpad that one thread needs."""
    return max(
        (bytes_of(sweep.gathers + sweep.reads + sweep.row_values + sweep.reduced) for sweep in work.sweeps),
        default=bytes_of(work.row_reads + work.row_writes),
    )


def scripts_for(work: Work, device: Piuma, dma: bool, edge_parallel: bool) -> list[Script]:
    """One script for each launch of the pass."""
    sweeps = work.sweeps or (_NO_SWEEP,)
    late_reads = Counter(work.row_reads) - Counter(each for sweep in sweeps for each in sweep.row_values)
    accessed = work.row_writes + work.totals + work.row_reads + tuple(each for s in sweeps for each in s.writes)
    writer = _Writer(device, dma, itemsize=max([4, *(each.itemsize for each in accessed)]))
    shared_rows = edge_parallel and bool(work.sweeps)
    scripts = []
    for number, sweep in enumerate(sweeps, 1):
        last = number == len(sweeps)
        offsets = [_Place(OFFSET, At.ROW, Account.OFFSETS)] * bool(work.sweeps)
        own = [INDEX] * bool(sweep.gathers) + [*sweep.reads, *sweep.kept_reads]
        # Tables are small, so their rows are spread like the edges' own data rather than looked up.
        edge_loads = [_Place(each, At.EDGE, Account.FEATURES if each.wide else Account.NON_ZEROS) for each in own]
        edge_loads += [_Place(each, At.EDGE if each.domain is Domain.TABLE else At.NEIGHBOUR) for each in sweep.gathers]
        edge_stores = [
            _Place(each, At.EDGE, atomic=each.domain is Domain.TABLE) for each in sweep.writes + sweep.kept_writes
        ]
        edge = writer.part(edge_loads, sweep.operations, edge_stores, _LOOP + 1, sweep.row_values)
        scripts.append(
            Script(
                writer.part([_Place(each, At.START) for each in work.parameters]),
                writer.part([_Place(OFFSET, At.PROBE, Account.OFFSETS)], overhead=_LOOP + 2) if shared_rows else [],
                writer.part(
                    offsets + [_Place(each, At.ROW) for each in sweep.row_values],
                    [Operation("zero", each.values, each.wide) for each in sweep.reduced],
                    overhead=_LOOP,
                ),
                edge if work.sweeps else [],
                writer.part(
                    [_Place(each, At.ROW) for each in late_reads.elements() if last],
                    work.row_operations if last else (),
                    [_Place(each, At.ROW, atomic=shared_rows) for each in (work.row_writes if last else sweep.reduced)],
                    after_dma=any(step.action >= Action.DMA_LOCAL for step in edge),
                ),
                writer.part(stores=[_Place(each, At.START, atomic=True) for each in work.totals if last]),
            )
        )
    return scripts


class _Writer:
    """Turns loads, operations and stores into steps."""

    def __init__(self, device: Piuma, dma: bool, itemsize: int) -> None:
        self.device, self.dma, self.itemsize = device, dma, itemsize
        self.bases = count(0, _ARRAY_SPACING)

    def part(
        self,
        loads: Sequence[_Place] = (),
        operations: Sequence[Operation] = (),
        stores: Sequence[_Place] = (),
        overhead: int = 0,
        resident: Iterable[Access] = (),
        after_dma: bool = False,
    ) -> list[Step]:
        """`resident` is in the scratchpad already. With `after_dma`, the engine may still be working on it."""
        steps = [Step(Action.COMPUTE, instructions=overhead)]
        long = [place for place in loads if self._is_long(place)]
        steps += [self._move(place, write=False) for place in loads if not self._is_long(place)]
        if self.dma:
            steps += [self._move(place, write=False) for place in long]
            steps += self._on_engine(operations, stores, long, after_dma)
        else:
            vectors = [place.access for place in long] + [each for each in resident if each.wide]
            steps += self._unrolled(long, sum(each.values for each in vectors) + self._instructions(operations))
            steps += [self._move(place, write=True) for place in stores]
        return [step for step in steps if step.instructions]

    def _is_long(self, place: _Place) -> bool:
        return place.access.wide or place.access.bytes > self.device.word_bytes

    def _move(self, place: _Place, write: bool) -> Step:
        """A DMA request, or else a word at a time."""
        size = place.access.bytes
        if self.dma and self._is_long(place):
            action, account, chunk = Action.DMA_WRITE if write else Action.DMA_READ, Account.DMA_QUEUE, size
        else:
            action, account = (Action.STORE, Account.STORES) if write else (Action.LOAD, place.account)
            chunk = self.device.word_bytes
        return self._step(action, place, account, 1 + _ADDRESS, size, chunk)

    def _step(self, action: int, place: _Place, account: int, instructions: int, size: int, chunk: int) -> Step:
        device, instructions = self.device, instructions if size else 0
        interleave = device.vector_interleave if self._is_long(place) else device.scalar_interleave
        return Step(
            action, place.at, place.atomic, account, instructions, next(self.bases), size, size, chunk, interleave
        )

    def _instructions(self, operations: Sequence[Operation]) -> int:
        """On a scalar pipeline with a fused multiply-add, whose wide accumulators are loaded and stored."""
        total = 0
        for operation, following in pairwise([*operations, None]):
            assert operation is not None
            if operation.op == "mul" and following and following.op.endswith(".sum") and following[1:] == operation[1:]:
                continue
            each = self.device.function_instructions if operation.transcendental else 1
            total += operation.values * (each + 2 * (operation.wide and operation.op.startswith(("reduce", "total"))))
        return total

    def _unrolled(self, loads: Sequence[_Place], instructions: int) -> list[Step]:
        """Aligned cache lines, one at a time, with the arithmetic spread between them."""
        line = self.device.line_bytes
        lines = [-(-place.access.bytes // line) for place in loads]
        per_line, rest = divmod(instructions, sum(lines)) if sum(lines) else (0, instructions)
        fills = [
            self._step(Action.FILL, place, place.account, per_line + _LOOP, n * line, line)
            for place, n in zip(loads, lines, strict=True)
        ]
        return [*fills, Step(Action.COMPUTE, instructions=rest)]

    def _on_engine(
        self, operations: Sequence[Operation], stores: Sequence[_Place], reads: Sequence[_Place], pending: bool
    ) -> list[Step]:
        """The engine does simple arithmetic on vectors. A thread waits for it only to use a result itself."""
        steps: list[Step] = []
        vectors = pending or bool(reads)  # whether the engine may not have produced them yet
        scalars = any(not place.access.wide for place in reads)

        def wait_if(needed: bool) -> None:
            nonlocal vectors, scalars
            if needed:
                steps.append(Step(Action.FENCE, account=Account.DMA_DATA))
                vectors = scalars = False

        for operation in operations:
            if operation.wide and (operation.op in _ON_ENGINE or operation.op.startswith(("fold", "reduce", "zero"))):
                size = operation.values * self.itemsize
                steps.append(Step(Action.DMA_LOCAL, account=Account.DMA_QUEUE, bytes=size, chunk=size))
                vectors, scalars = True, scalars or operation.op.startswith("fold")
            else:
                wait_if(vectors if operation.wide else scalars)
                through_scratchpad = 2 * operation.values * operation.wide
                steps.append(Step(Action.COMPUTE, instructions=self._instructions([operation]) + through_scratchpad))
        wait_if(scalars and not all(map(self._is_long, stores)))
        return steps + [self._move(place, write=True) for place in stores]
