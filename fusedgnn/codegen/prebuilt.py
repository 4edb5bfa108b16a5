"""The kernels that ship in a wheel: for any width; float32 with first gradients, and the algorithms' steps."""

from collections.abc import Iterator

from fusedgnn.codegen.c.kernel import draws_source, kernel_source, matmul_source, sparse_features_source
from fusedgnn.codegen.c.variant import Variant
from fusedgnn.native import Target
from fusedgnn.program import algorithms, catalogue, derive, layers
from fusedgnn.program.form import Program
from fusedgnn.program.passes import split


def _programs() -> Iterator[Program]:
    for program, choices in (*catalogue.common_uses(), *layers.common_uses()):
        yield program
        for names in choices:
            wanted = tuple(operand.attr in names for operand in program.operands)
            forward = derive.saving(program, wanted)
            yield forward
            yield derive.gradient(forward, wanted, tuple(i == 0 for i in range(len(forward.outputs))))[0]


def prebuilt_sources(target: Target) -> list[str]:
    programs = [*((program, 32) for program in _programs()), *algorithms.prebuilt()]
    passes = dict.fromkeys((each.program, each.side, bits) for program, bits in programs for each in split(program))
    sources = [draws_source(), matmul_source(), sparse_features_source(32)]
    for program, side, bits in passes:
        storage = tuple("int64_t" if v.op == "integer" else "real" for v in (*program.operands, *program.outputs))
        sources.append(kernel_source(program, side, Variant(target, bits, storage)))
    return list(dict.fromkeys(sources))
