"""A program that is ready for a GPU: it chooses a way to run, binds that to each graph, and repeats the calls."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import repeat
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.backends.buffers import Buffer, check_index, lookups, readable
from fusedgnn.backends.chunks import run_in_chunks
from fusedgnn.backends.cuda import library, runtime
from fusedgnn.backends.cuda.calls import Call, Values, perform
from fusedgnn.backends.cuda.launch import Launch, winners_on
from fusedgnn.backends.cuda.measuring import TILES, Ranking, ranked, rankings_on
from fusedgnn.backends.cuda.stages import typed_stages
from fusedgnn.backends.cuda.tiles import tiles_of
from fusedgnn.backends.log import record, withheld
from fusedgnn.backends.protocol import Job, Tensors
from fusedgnn.backends.reference import fall_back, interpret
from fusedgnn.backends.tuning import is_observed, show
from fusedgnn.backends.winners import GraphKind, key_of
from fusedgnn.codegen.triton.tiling import MATRICES
from fusedgnn.graph import streams
from fusedgnn.graph.structure import Structure
from fusedgnn.native import Unavailable
from fusedgnn.program.products import with_products

RUNS_TO_REPAY = 64  # programs, after which a graph counts as reused: more than one step of a deep model runs
_LIBRARY_EDGES, _LIBRARY_WIDTH = 1 << 16, 16  # from which the cost model prefers cuSPARSE
_MOST_PRODUCTS_IN_ROWS = 4  # as in a second derivative of one. Each nests in the loop of the next
_MOST_WEIGHTS_IN_ROWS = 64 * 64  # of one of them. Only a plan that was made for the CPU has more
_TF32_ROUNDING = 2**-10

# Why a way cannot run on an architecture. Finding that out again would compile it again.
_refused: dict[Hashable, str] = {}


class _Mode(NamedTuple):
    deterministic: bool
    capturing: bool
    reused: bool  # so that the graph's lists cost nothing, and a wait for the device is worth it
    tf32: bool


class _Known(NamedTuple):
    calls: list[Call]  # empty if they cannot be repeated
    way: str
    target: str
    tier: str


class Executable:
    def __init__(self, job: Job, operand_dtypes: tuple[torch.dtype | None, ...], schedule: str) -> None:
        self.job, self.schedule, self.dtypes = job, schedule, (*operand_dtypes, *job.dtypes)
        program, self.interpreted = job.program, runtime.interpreting()
        if self.interpreted:  # it truncates to bfloat16, where a GPU rounds
            self.dtypes = tuple(torch.float32 if dtype is torch.bfloat16 else dtype for dtype in self.dtypes)
        self.inputs = {i: Buffer(v, self.dtypes[i], ()) for i, v in enumerate(program.operands) if program.reads[i]}  # type: ignore[arg-type]
        self.outputs = range(len(operand_dtypes), len(self.dtypes))
        self.lookups = lookups(program)
        self.checks = self.lookups or self.dtypes[: len(operand_dtypes)] != operand_dtypes
        matrices = [value for value in with_products(program).nodes if value.op in MATRICES]
        self.matrices, extents = (
            Counter(value.op for value in matrices),
            dict(zip(program.axes, job.extents, strict=True)),
        )
        weights = [math.prod(map(extents.__getitem__, each.args[1].axes)) for each in matrices if each.op == "product"]
        self.outgrows_rows = program.in_tiles or program.in_chunks or max(weights, default=0) > _MOST_WEIGHTS_IN_ROWS
        self.rankings: dict[str, Ranking | None] = {}

    def __call__(self, structure: Structure, operands: Any, way: str = "") -> list[Tensor]:
        """A `way` that is given raises `Unavailable` if it cannot be had."""
        device = structure.device
        if device.type != "cuda" and not self.interpreted:
            runtime.check_device(device)
        if 0 in self.job.extents:
            return interpret(self.job._replace(structure=structure), operands, "a feature dimension is empty")
        tensors, form = list(map(operands.__getitem__, self.inputs)), None
        is_plain = all(map(Tensor.is_contiguous, tensors)) and not any(map(Tensor.is_neg, tensors))
        is_plain = is_plain and not any(map(compat.is_zero_tensor, tensors))
        if self.checks or not is_plain or reduce(or_, map(Tensor.data_ptr, tensors), 0) % runtime.ALIGNMENT:
            tensors, form = self._made_readable(operands)
        values: Values = dict(zip(self.inputs, tensors, strict=True))
        capturing = streams.is_capturing(device)
        structure.runs += not capturing
        tf32 = bool(self.matrices) and runtime.allows_tf32()
        mode = torch.are_deterministic_algorithms_enabled(), capturing, structure.runs > RUNS_TO_REPAY, tf32
        try:
            key = self, way, form, mode, runtime.current_stream(device), winners_on(device).stored, is_observed()
            with runtime.selected(device):
                if known := structure.launches.get(key):
                    perform(known.calls, values)
                else:
                    ways = [way] if way else self._ways(structure, operands, _Mode(*mode))
                    known = self._first(ways, structure, values, _Mode(*mode))
                    if known.calls and not (capturing or is_observed()):
                        structure.launches[key] = known
        except Unavailable as error:
            if way:
                raise
            return fall_back(self.job._replace(structure=structure), operands, error)
        record(self.job.program.name, "cuda", "", known.target, known.tier, way=known.way)
        return list(map(Tensor.to, map(values.__getitem__, self.outputs), self.job.dtypes))

    def _made_readable(self, operands: Any) -> tuple[list[Tensor], Hashable]:
        """The inputs, and all else about them that is compiled or bound into the calls."""
        tensors = [readable(operands[slot], buffer) for slot, buffer in self.inputs.items()]
        for table, index in self.lookups:
            check_index(operands[index], len(operands[table]))
        form = [(tensor.stride(), tensor.data_ptr() % runtime.ALIGNMENT) for tensor in tensors]
        return tensors, (*form, *(len(operands[table]) for table, _ in self.lookups))

    def _ways(self, structure: Structure, operands: Tensors, mode: _Mode) -> Sequence[str]:
        """The best first."""
        ways = self._modelled(structure, mode)
        if self.schedule != "measured" or is_observed():  # the tuner works on rows
            first = "rows" if is_observed() else self.schedule
            return sorted(ways, key=lambda way: not way.startswith(first))
        if len(ways) < 2 or not structure.num_edges:
            return ways
        kind = GraphKind.of(structure.num_targets, structure.num_sources, structure.num_edges)
        buffers = [*self.inputs.values(), *map(Buffer, self.job.program.outputs, self.job.dtypes, repeat(()))]
        use, precision = "reused" if mode.reused else "new", "tf32" if mode.tf32 else "exact"
        key = key_of(self.job.program, use, buffers, self.job.extents, precision, kind)
        rankings = rankings_on(structure.device)
        if key not in self.rankings and key not in rankings.stored and not mode.capturing:
            self.rankings[key] = found = self._measured(ways, structure, operands, mode)
            with suppress(OSError, ValueError):  # the file cannot be written, or is left alone as unreadable
                if found:
                    rankings.add({key: found})
        ranking = self.rankings.get(key) or rankings.stored.get(key)
        if ranking is None:
            return ways
        allowed = [way for way in ranking.ways if way in (*ways, "torch")]
        return sorted(allowed, key=lambda way: mode.capturing and way in ("cusparse", "torch")) or ["torch"]  # may wait

    def _modelled(self, structure: Structure, mode: _Mode) -> list[str]:
        """The ways that apply, in the order that the cost model expects."""
        program = self.job.program
        plain = ["torch"] if self.outgrows_rows else ["rows"]
        # The other pass would look for a max's message among its own, which another way rounds otherwise.
        is_tied = program.compares_rounded_values and not program.in_tiles
        is_listed = type(structure) is Structure and not (structure.zero_copy or structure.in_order)
        if mode.deterministic or is_tied or not is_listed:
            return plain
        tiles = list(TILES) if self.matrices and not program.in_chunks else ["tiles"]
        if not self.matrices["outer"]:
            tiles = [way for way in tiles if TILES[way] != ("outer",)]
        if self.matrices["product"] > _MOST_PRODUCTS_IN_ROWS and self.schedule != "rows":
            plain = ["torch"]
        if plain == ["torch"] or not (mode.reused or structure.is_moved):
            return [*tiles, *plain]
        ways = ["rows", *tiles]
        with suppress(Unavailable):
            sums = [step for step in typed_stages(program, self.job.extents, self.dtypes) if step.plain_sum]
            if sums and mode.reused:
                is_large = structure.num_edges > _LIBRARY_EDGES and sums[0].outputs[0].size >= _LIBRARY_WIDTH
                ways.insert(0 if is_large else 1, "cusparse")
        return ways

    def _measured(self, ways: list[str], structure: Structure, operands: Tensors, mode: _Mode) -> Ranking | None:
        """On copies of the graph, so that a new one is grouped in each trial, and nothing of the losers stays."""
        program, reused = self.job.program, structure.anew()

        def run(way: str) -> Sequence[Tensor]:
            graph = reused if mode.reused else structure.anew()
            graph.runs *= mode.reused
            return self(graph, operands, way)[: len(program.outputs) - program.saved]

        types = [dtype for dtype in self.dtypes if dtype and dtype.is_floating_point]
        rounding = max(*(torch.finfo(dtype).eps for dtype in types), mode.tf32 * _TF32_ROUNDING)
        with withheld(), compat.without_dispatch_modes(), torch.no_grad():
            return ranked(program, ways, run, rounding, structure.device)

    def _first(self, ways: Sequence[str], structure: Structure, values: Values, mode: _Mode) -> _Known:
        """Run in the first way that can be had."""
        target = runtime.target_name(structure.device)
        for way in ways:
            if (key := (self, way, target, mode.tf32)) not in _refused:
                try:
                    return self._bind(way, structure, values, mode, target)
                except Unavailable as error:
                    _refused[key] = str(error)
        raise Unavailable(_refused[key])

    def _bind(self, way: str, structure: Structure, values: Values, mode: _Mode, target: str) -> _Known:
        program, calls, own = self.job.program, [], dict(values)
        if way == "torch":
            operands = [values.get(slot) for slot in range(len(program.operands))]
            values.update(
                zip(self.outputs, run_in_chunks(self.job._replace(structure=structure), operands), strict=True)
            )
            return _Known([], way, target, "library")
        runtime.check_launcher()
        if way in TILES:
            tiles = tiles_of(program, self.job.extents, self.dtypes, TILES[way], mode.tf32)
            if program.in_chunks and tiles.uses_library:
                raise Unavailable("its products would be stored for every edge")
            upcoming, may_repeat = tiles.calls(structure, own), True
        else:
            upcoming = self._by_rows(structure, own, way == "cusparse", mode)
            may_repeat = all(out.op != "scatter" for out in program.outputs)  # whose lists follow the index's values
        for call in upcoming:
            perform([call], own)
            calls.append(call)
        values.update(own)
        tier = "library" if any(isinstance(call.function, library.Product) for call in calls) else "jit"
        return _Known(calls if may_repeat else [], way, target, tier)

    def _by_rows(self, structure: Structure, values: Values, cusparse: bool, mode: _Mode) -> Iterator[Call]:
        may_wait = mode.reused and not mode.capturing  # to learn whether cuSPARSE can take the graph
        for step in typed_stages(self.job.program, self.job.extents, self.dtypes):
            schedule = (launch := Launch(step, structure, values)).schedule()
            yield from launch.calls(replace(schedule, library=may_wait and (cusparse or schedule.library)))
            show(self.job.program.name, launch)
