"""Run a program as a sequence of passes, all in one call of C."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.backends import memory
from fusedgnn.backends.buffers import check_index, readable
from fusedgnn.backends.cpu.launch import WINNERS, Launch, layout_of, new_output
from fusedgnn.backends.cpu.passes import TypedPass, typed_passes
from fusedgnn.backends.cpu.search import CpuSearcher
from fusedgnn.backends.cpu.walk import Walker
from fusedgnn.backends.log import record
from fusedgnn.backends.protocol import Executable, Job, Tensors
from fusedgnn.backends.reference import fall_back, interpret
from fusedgnn.backends.tuning import is_observed, show
from fusedgnn.graph.structure import HOST, Structure
from fusedgnn.native import Target, Unavailable, current_target, ffi, runtime, usable_threads
from fusedgnn.program.expr import Domain

_MOST_VARIANTS = 256


class CpuBackend:
    name = "cpu"
    differentiable = False
    prepares = True

    def prepare(self, job: Job, operands: Tensors) -> Executable:
        dtypes = tuple(None if operand is None else operand.dtype for operand in operands)
        return _executable(job._replace(structure=None), dtypes)  # type: ignore[arg-type]

    def run(self, job: Job, operands: Tensors) -> list[Tensor]:
        return self.prepare(job, operands)(job.structure, operands)

    def searcher(self, structure: Structure) -> CpuSearcher:
        return CpuSearcher(structure)


def _is_lazy_form(tensor: Tensor) -> bool:
    return tensor.is_neg() or compat.is_zero_tensor(tensor)


class _Variant(NamedTuple):
    """The passes, bound to kernels and schedules for one kind of graph."""

    passes: Any  # fg_pass[]
    tier: str
    is_small: bool  # so that no output needs huge pages
    arrays: object  # that they point to


class _Executable:
    """The first call of a kind goes pass by pass, and binds a variant. Later ones only gather addresses."""

    def __init__(self, job: Job, operand_dtypes: tuple[torch.dtype | None, ...]) -> None:
        self.job, self.operand_dtypes = job, operand_dtypes
        self.variants: dict[Hashable, _Variant] = {}
        self.sides: tuple[tuple[Any, bool], ...] = ()

    def __call__(self, structure: Structure, operands: Any) -> list[Tensor]:
        target = current_target()
        try:
            if not self.sides:
                if 0 in self.job.extents:
                    return interpret(self.job._replace(structure=structure), operands, "a feature dimension is empty")
                self._lay_out(typed_passes(self.job, self.operand_dtypes, target))
            layouts, kind, counts, _ = structure.launches.get(self.sides) or self._layouts(structure)
            key = kind, usable_threads(torch.get_num_threads()), target.name, WINNERS.stored
            tensors = list(map(operands.__getitem__, self.inputs))
            if self.checks or not all(map(Tensor.is_contiguous, tensors)) or any(map(_is_lazy_form, tensors)):
                tensors, key = self._made_readable(operands, key)
            variant = self.variants.get(key)
            if variant is None or is_observed():
                results, tier = self._pass_by_pass(structure, dict(zip(self.inputs, tensors, strict=True)), target, key)
            else:
                for step, buffer, domain in self.outputs:
                    if variant.is_small and domain in counts:
                        tensors.append(torch.empty(counts[domain], *buffer.item, dtype=buffer.dtype, device=HOST))
                    else:
                        tensors.append(new_output(step, buffer, structure, operands))
                if self.run(variant.passes, len(layouts), layouts, list(map(memory.address, tensors))):
                    raise MemoryError("not enough memory for a kernel's scratch space")
                results, tier = tensors[self.results], variant.tier
        except Unavailable as error:
            return fall_back(self.job._replace(structure=structure), operands, error)
        record(self.job.program.name, "cpu", "", target.name, tier)
        return list(map(Tensor.to, results, self.job.dtypes)) if self.converts else results

    def _made_readable(self, operands: Any, key: tuple[Any, ...]) -> tuple[list[Tensor], Any]:
        """The inputs, and the key with all else that is compiled or bound into a variant."""
        tensors = [readable(operands[slot], buffer) for slot, buffer in self.inputs.items()]
        for table, index in self.lookups:
            check_index(operands[index], len(operands[table]))
        strides = [(i, tensor.stride(0)) for i, tensor in enumerate(tensors) if not tensor.is_contiguous()]
        return tensors, (*key, *strides, *(len(operands[table]) for table, _ in self.lookups))

    def _lay_out(self, steps: tuple[TypedPass, ...]) -> None:
        """The addresses are those of the operands that are read, then of the outputs and the temporaries."""
        count, dtypes = len(self.operand_dtypes), self.job.dtypes
        read = {slot: b for step in steps for slot, b in zip(step.reads, step.inputs, strict=True) if slot < count}
        written = {slot: (step, b) for step in steps for slot, b in zip(step.writes, step.outputs, strict=True)}
        self.inputs = read
        self.outputs = [(step, b, b.value.domain) for _, (step, b) in sorted(written.items())]
        self.position = {slot: i for i, slot in enumerate((*read, *sorted(written)))}
        self.results = slice(len(read), len(read) + len(dtypes))
        self.converts = any(written[count + i][1].dtype is not dtype for i, dtype in enumerate(dtypes))
        self.lookups = {(step.reads[table], step.reads[index]) for step in steps for table, index in step.lookups}
        self.checks = self.lookups or any(b.dtype is not self.operand_dtypes[slot] for slot, b in read.items())
        self.run = runtime().fg_run_passes
        self.sides = tuple((step.side, step.needs_edge_ids) for step in steps)

    def _layouts(self, structure: Structure) -> tuple[Any, ...]:
        layouts = [layout_of(structure, side, (side, True) in self.sides) for side, _ in self.sides]
        edges = max([each.num_edges for each in layouts])
        sources, targets = structure.num_sources, structure.num_targets
        degrees = edges // (sources or 1), edges // (targets or 1)
        kind = tuple(map(int.bit_length, (sources, targets, *degrees)))  # all that a `GraphKind` of either side holds
        counts = {Domain.SOURCE: sources, Domain.TARGET: targets}
        found = structure.launches[self.sides] = [layout.struct for layout in layouts], kind, counts, layouts
        return found

    def _pass_by_pass(
        self, structure: Structure, slots: dict[int, Tensor], target: Target, key: Hashable
    ) -> tuple[list[Tensor], str]:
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
            is_small = all(slots[slot].nbytes < memory.HUGE_PAGE for step in steps for slot in step.writes)
            self.variants[key] = _Variant(ffi().new("fg_pass[]", bound), min(tiers), is_small, bound)
        return [slots[len(self.operand_dtypes) + i] for i in range(len(self.job.dtypes))], min(tiers)


@lru_cache(maxsize=4096)
def _executable(job: Job, operand_dtypes: tuple[torch.dtype | None, ...]) -> Executable:
    return Walker.of(job, operand_dtypes) or _Executable(job, operand_dtypes)
