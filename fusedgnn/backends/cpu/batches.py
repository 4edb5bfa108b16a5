"""Update a matrix batch by batch with the loop in C, since a batch takes less time than a call from Python."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fusedgnn.backends.cpu.passes import kernel_of, typed_passes
from fusedgnn.backends.log import record
from fusedgnn.backends.protocol import Job
from fusedgnn.codegen.c import DEFAULT_TILE
from fusedgnn.graph.structure import Structure
from fusedgnn.native import current_target, ffi, find_compiler, runtime, usable_threads
from fusedgnn.program.expr import Domain
from fusedgnn.program.form import Program

_BLOCK, _PREFETCH = 256, 8


def update_in_batches(
    program: Program,
    structure: Structure,
    state: Tensor,
    batch_size: int,
    sample_ids: Tensor,
    scalars: Mapping[str, float],
) -> None:
    """For each batch of consecutive rows, replace them by the program's output. Raises `Unavailable`.

    The program reads `state`, a contiguous float32 matrix, as its one target and its one source operand, and the
    rows `sample_ids[batch]` as the parameter "samples". Its other operands are `scalars`.
    """
    target, (rows, width), count = current_target(), state.shape, sample_ids.shape[1]
    assert sample_ids.shape[0] * batch_size >= rows == structure.num_targets == structure.num_sources
    job = Job(program, structure, (count, width), (state.dtype,))
    (step,) = typed_passes(job, (state.dtype,) * len(program.operands), target)
    kernel = kernel_of(step, DEFAULT_TILE, step.extents if find_compiler() else None, True, contiguous=True)

    operands = [program.operands[slot] for slot in step.reads]
    names, domains = [value.attr for value in operands], [value.domain for value in operands]
    given = {name: state.new_tensor(value) for name, value in scalars.items()} | {
        "samples": state.new_empty(count, width)
    }
    tensors = [*(given.get(name, state) for name in names), state.new_empty(min(batch_size, rows), width)]
    c, layout = ffi(), structure.layout("target")
    buffers = c.new("uintptr_t[]", [tensor.data_ptr() for tensor in tensors])
    numbers = c.new("int64_t[]", [*[width] * len(tensors), *step.extents])
    threads = usable_threads(torch.get_num_threads())
    call = (layout.struct, c.NULL, numbers, numbers + len(tensors), threads, _BLOCK, _PREFETCH, False)
    roles = (domains.index(Domain.TARGET), names.index("samples"), len(names))
    update = (kernel.function, *roles, c.cast("char *", state.data_ptr()), rows, width * state.element_size())
    ids = c.cast("int64_t *", sample_ids.data_ptr())
    if runtime().fg_update_in_batches(update, call, c.cast("void **", buffers), len(tensors[-1]), ids, count):
        raise MemoryError("not enough memory for a kernel's scratch space")
    record(program.name, "cpu", "", target.name, kernel.tier)
