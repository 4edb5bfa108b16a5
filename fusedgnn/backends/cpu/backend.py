"""Run a program as a sequence of passes, all in one call of C."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from fusedgnn.backends import memory
from fusedgnn.backends.buffers import check_index, readable
from fusedgnn.backends.cpu.launch import WINNERS, Launch, layout_of, new_output
from fusedgnn.backends.cpu.passes import TypedPass, typed_passes
from fusedgnn.backends.cpu.search import CpuSearcher
from fusedgnn.backends.log import record
from fusedgnn.backends.protocol import Executable, Job, Tensors
from fusedgnn.backends.reference import fall_back, interpret
from fusedgnn.backends.tuning import is_observed, show
from fusedgnn.graph.structure import Structure
from fusedgnn.native import Target, Unavailable, current_target, ffi, runtime, usable_threads

_MOST_VARIANTS = 256


class CpuBackend:
    name = "cpu"
    differentiable = False
    prepares = True

    def prepare(self, job: Job, operands: Tensors) -> Executable:
        dtypes = tuple(None if operand is None else operand.dtype for operand in operands)
        return _executable(job._replace(structure=None), dtypes)  # type: ignore[arg-type]

    def run(self, job: Job, operands: Tensors) -> list[torch.Tensor]:
        return self.prepare(job, operands)(job.structure, operands)

    def searcher(self, structure: Structure) -> CpuSearcher:
        return CpuSearcher(structure)


class _Variant(NamedTuple):
    """The passes, bound to kernels and schedules for one kind of graph."""

    passes: Any  # fg_pass[]
    tier: str
    arrays: object  # that they point to


class _Executable:
    """The first call of a kind goes pass by pass, and binds a variant. Later ones only gather addresses."""

    def __init__(self, job: Job, operand_dtypes: tuple[torch.dtype | None, ...]) -> None:
        self.job, self.operand_dtypes = job, operand_dtypes
        self.variants: dict[Hashable, _Variant] = {}
        self.sides: tuple[tuple[Any, bool], ...] = ()

    def __call__(self, structure: Structure, operands: Any) -> list[torch.Tensor]:
        target = current_target()
        try:
            if not self.sides:
                if 0 in self.job.extents:
                    return interpret(self.job._replace(structure=structure), operands, "a feature dimension is empty")
                self._lay_out(typed_passes(self.job, self.operand_dtypes, target))
            layouts, kind, _ = structure.launches.get(self.sides) or self._layouts(structure)
            key = [kind, usable_threads(torch.get_num_threads()), target.name, WINNERS.stored]
            tensors = []
            for slot, buffer in self.inputs:
                tensor = operands[slot]
                if (
                    not tensor.is_contiguous()
                    or tensor.dtype is not buffer.dtype
                    or tensor.is_neg()
                    or tensor._is_zerotensor()
                ):
                    tensor = readable(tensor, buffer)
                    key += [] if tensor.is_contiguous() else [slot, tensor.stride(0)]
                tensors.append(tensor)
            for table, index in self.lookups:
                check_index(operands[index], len(operands[table]))
                key.append(len(operands[table]))
            variant = self.variants.get(tuple(key))
            if variant is None or is_observed():
                given = {slot: tensor for (slot, _), tensor in zip(self.inputs, tensors, strict=True)}
                results, tier = self._pass_by_pass(structure, given, target, tuple(key))
            else:
                tensors += [new_output(step, buffer, structure, operands) for step, buffer in self.outputs]
                if self.run(variant.passes, len(self.sides), layouts, list(map(memory.address, tensors))):
                    raise MemoryError("not enough memory for a kernel's scratch space")
                results, tier = tensors[self.results], variant.tier
        except Unavailable as error:
            return fall_back(self.job._replace(structure=structure), operands, error)
        record(self.job.program.name, "cpu", "", target.name, tier)
        return (
            [out.to(dtype) for out, dtype in zip(results, self.job.dtypes, strict=True)] if self.converts else results
        )

    def _lay_out(self, steps: tuple[TypedPass, ...]) -> None:
        """The addresses are those of the operands that are read, then of the outputs and the temporaries."""
        count, dtypes = len(self.operand_dtypes), self.job.dtypes
        read = {slot: b for step in steps for slot, b in zip(step.reads, step.inputs, strict=True) if slot < count}
        written = {slot: (step, b) for step in steps for slot, b in zip(step.writes, step.outputs, strict=True)}
        self.inputs = list(read.items())
        self.outputs = [written[slot] for slot in sorted(written)]
        self.position = {slot: i for i, slot in enumerate((*read, *sorted(written)))}
        self.results = slice(len(read), len(read) + len(dtypes))
        self.converts = any(buffer.dtype is not dtype for (_, buffer), dtype in zip(self.outputs, dtypes, strict=False))
        self.lookups = {(step.reads[table], step.reads[index]) for step in steps for table, index in step.lookups}
        self.run = runtime().fg_run_passes
        self.sides = tuple((step.side, step.needs_edge_ids) for step in steps)

    def _layouts(self, structure: Structure) -> tuple[Any, ...]:
        layouts = [layout_of(structure, side, (side, True) in self.sides) for side, _ in self.sides]
        edges, sources, targets = (
            max([each.num_edges for each in layouts]),
            structure.num_sources,
            structure.num_targets,
        )
        degrees = edges // (sources or 1), edges // (targets or 1)
        kind = tuple(map(int.bit_length, (sources, targets, *degrees)))  # all that a `GraphKind` of either side holds
        found = structure.launches[self.sides] = [layout.struct for layout in layouts], kind, layouts
        return found

    def _pass_by_pass(
        self, structure: Structure, slots: dict[int, torch.Tensor], target: Target, key: Hashable
    ) -> tuple[list[torch.Tensor], str]:
        bound, tiers = [], set()
        steps = typed_passes(self.job, self.operand_dtypes, target)
        for step in steps:
            launch = Launch(step, structure, [slots[slot] for slot in step.reads])
            show(self.job.program.name, launch)
            schedule = launch.schedule()
            outputs, kernel = launch.run(schedule)
            slots.update(zip(step.writes, outputs, strict=True))
            tiers.add(kernel.tier)
            if not (schedule.panel or schedule.ordered or is_observed()):  # those copy or reorder between the passes
                positions = [self.position[slot] for slot in (*step.reads, *step.writes)]
                bound.append(launch.bound(schedule, positions, launch.strides(outputs), step.extents)[0])
        if len(bound) == len(steps):
            if len(self.variants) > _MOST_VARIANTS:
                self.variants.clear()
            self.variants[key] = _Variant(ffi().new("fg_pass[]", bound), min(tiers), bound)
        return [slots[len(self.operand_dtypes) + i] for i in range(len(self.job.dtypes))], min(tiers)


_executable = lru_cache(maxsize=4096)(_Executable)
