"""The tensors that a kernel reads and writes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from fusedgnn import compat
from fusedgnn.backends import memory
from fusedgnn.program.expr import Axis, Domain, Expr
from fusedgnn.program.form import Program


@dataclass(frozen=True)
class Buffer:
    """An operand or an output."""

    value: Expr
    dtype: torch.dtype
    item: tuple[int, ...]

    @classmethod
    def of(cls, value: Expr, dtype: torch.dtype | None, real: torch.dtype, extents: dict[Axis, int]) -> "Buffer":
        """Half types are read and written as they are, except in sums over all rows, in matrices and beside float64."""
        is_matrix = value.domain is Domain.PARAM and len(value.axes) > 1
        native = real is torch.float32 and value.op not in ("total", "scatter") and not is_matrix
        stored = dtype if dtype and (native or value.op == "integer") else real
        return cls(value, stored, tuple(extents[axis] for axis in value.axes))

    @cached_property
    def size(self) -> int:
        return math.prod(self.item)

    @cached_property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


def readable(tensor: torch.Tensor, buffer: Buffer) -> torch.Tensor:
    """The tensor with each item contiguous, in the type that the kernel reads. Items may lie any distance apart."""
    if tensor.dtype is not buffer.dtype:
        return tensor.to(buffer.dtype, memory_format=torch.contiguous_format)
    if tensor.is_neg() or compat.is_zero_tensor(tensor):  # lazy forms, whose memory does not hold their values
        return tensor.clone(memory_format=torch.contiguous_format)
    if tensor.is_contiguous():
        return tensor
    has_items = buffer.value.domain is not Domain.PARAM
    if has_items and (tensor.stride()[1:] == (1,) or tensor[0].is_contiguous()):
        return tensor
    # The gradient of a sum repeats one value: one item is enough.
    return tensor[:1].contiguous().expand_as(tensor) if has_items and tensor.stride(0) == 0 else memory.dense(tensor)


def lookups(program: Program) -> tuple[tuple[int, int], ...]:
    """The positions of each table and of the operand that indexes it."""
    position, tables = program.operands.index, {"lookup": 0, "scatter": 2}
    users = [value for value in program.nodes if value.op in tables]
    return tuple({(position(user.args[tables[user.op]]), position(user.args[1])) for user in users})


def check_index(index: torch.Tensor, rows: int) -> None:
    if not index.is_cpu:  # as torch's own indexing does, so that the host need not wait
        compat.assert_async(((index >= 0) & (index < rows)).all(), "an edge looks up a row that its table lacks")
        return
    for value in map(int, index.aminmax() if len(index) else ()):
        if not 0 <= value < rows:
            raise IndexError(f"an edge looks up row {value} of a table that has {rows} rows")


def snapshots(tensors: Sequence[torch.Tensor], buffers: Sequence[Buffer]) -> list[torch.Tensor]:
    """Operands that stay safe to run a kernel on, whatever the caller does to its own later."""
    pairs = zip(tensors, buffers, strict=True)
    return [tensor.clone() if buffer.value.op == "integer" else tensor.detach() for tensor, buffer in pairs]
