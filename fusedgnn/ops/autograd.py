"""Run programs under autograd, `torch.func` and `torch.compile`.

The gradient of a program is another program, run through the same door, so every order of derivative works.
Plain eager calls take a short route. Transforms and the compiler see one opaque operator, which takes the
program as text and finds the graph from its index tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch._C._functorch import TransformType, get_interpreter_stack, is_legacy_batchedtensor
from torch.autograd import forward_ad

from fusedgnn.backends.protocol import Backend, Job, Tensors, accumulation_dtype, output_shape
from fusedgnn.backends.reference import interpret
from fusedgnn.backends.selection import by_key
from fusedgnn.graph.cache import structure_of
from fusedgnn.graph.structure import Structure
from fusedgnn.program import derive
from fusedgnn.program.expr import Domain
from fusedgnn.program.form import Program, parse


class Call(NamedTuple):
    """A run of a program, but for its tensors."""

    program: Program
    extents: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]  # of the outputs
    size: tuple[int, int, bool]  # sources, targets, and whether each node gets one self-loop
    backend_key: str
    backend: Backend  # held, so that it lives until the backward pass
    structure: Structure | None  # None while compiling

    def job(self, index: torch.Tensor) -> Job:
        structure = self.structure or _find_structure(index, *self.size)
        return Job(self.program, structure, self.extents, self.dtypes)


def _find_structure(index: torch.Tensor, sources: int, targets: int, loops: bool) -> Structure:
    structure = structure_of(index, sources, targets, versioned=False)
    return structure.with_loops() if loops else structure


def execute(call: Call, index: torch.Tensor, operands: Tensors) -> Sequence[torch.Tensor]:
    """The program's outputs, differentiable in every way."""
    transforms = get_interpreter_stack() or ()
    if call.structure is not None:
        if (backend := call.structure.routed(call.backend)).differentiable:
            return backend.run(call.job(index), operands)
        # An autograd.Function drops the outer tangent of a nested jvp without a word.
        kinds = [level.key() for level in transforms]
        if kinds.count(TransformType.Jvp) > 1:
            return interpret(call.job(index), operands, "nested forward-mode derivatives")
        if TransformType.Functionalize in kinds:
            return interpret(call.job(index), operands, "torch.func.functionalize")
        if any(operand is not None and is_legacy_batchedtensor(operand) for operand in operands):
            return interpret(call.job(index), operands, "derivatives batched by is_grads_batched or vectorize")
    plain = not transforms and forward_ad._current_level < 0 and call.structure is not None
    plain = plain and all(type(operand) in _PLAIN_TYPES for operand in operands)

    recording = torch.is_grad_enabled()
    wanted = tuple(recording and operand is not None and operand.requires_grad for operand in operands)
    if plain and not any(wanted):
        return call.backend.run(call.job(index), operands)
    public = len(call.dtypes)
    if not call.program.saved:
        program = derive.saving(call.program, wanted)
        dtypes = [*call.dtypes, *(operand.dtype for operand in operands if operand is not None)]
        call = call._replace(program=program, dtypes=call.dtypes + (accumulation_dtype(dtypes),) * program.saved)
    return (_Eager if plain else _Transformable).apply(_Boxed(call), index, *operands)[:public]


_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, type(None))


class _Boxed:
    """Hides a call from the transforms, which take tuples apart."""

    def __init__(self, call: Call) -> None:
        self.call = call


@lru_cache(maxsize=4096)
def _retained(program: Program, wanted: derive.Mask) -> tuple[derive.Mask, derive.Mask]:
    """Which outputs have gradients, and which operands the backward pass reads."""
    varying = derive.varying_outputs(program, wanted)
    return varying, derive.gradient(program, wanted, varying)[0].reads[: len(program.operands)]


def _remember(ctx: Any, call: Call, index: torch.Tensor, operands: Tensors, outputs: Sequence[torch.Tensor]) -> None:
    ctx.call = call
    ctx.wanted = tuple(ctx.needs_input_grad[2:])
    ctx.operand_dtypes = [None if operand is None else operand.dtype for operand in operands]
    ctx.varying, needed = _retained(call.program, ctx.wanted)
    kept = [operand if flag else None for operand, flag in zip(operands, needed, strict=True)]
    ctx.save_for_backward(index, *kept, *outputs[len(outputs) - call.program.saved :])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    call = ctx.call
    given = tuple(varies and cotangent is not None for varies, cotangent in zip(ctx.varying, cotangents, strict=True))
    program, positions = derive.gradient(call.program, ctx.wanted, given)
    gradients: list[torch.Tensor | None] = [None] * len(ctx.wanted)
    if positions:
        index, *saved = ctx.saved_tensors
        backward = call._replace(program=program, dtypes=tuple(ctx.operand_dtypes[i] for i in positions))
        for position, gradient in zip(positions, execute(backward, index, (*saved, *cotangents)), strict=True):
            gradients[position] = gradient
    return None, None, *gradients


class _Eager(torch.autograd.Function):
    """Without `setup_context`, whose signature binding costs more than a small kernel."""

    @staticmethod
    def forward(ctx: Any, boxed: _Boxed, index: torch.Tensor, *operands: Any) -> tuple[torch.Tensor, ...]:
        call = boxed.call
        outputs = call.backend.run(call.job(index), operands)
        _remember(ctx, call, index, operands, outputs)
        return tuple(outputs)

    backward = staticmethod(_backward)


class _Transformable(torch.autograd.Function):
    @staticmethod
    def forward(boxed: _Boxed, index: torch.Tensor, *operands: Any) -> tuple[torch.Tensor, ...]:
        call = boxed.call
        dtypes = [_DTYPES.index(dtype) for dtype in call.dtypes]
        arguments = (call.program.text, call.backend_key, index, *call.size, call.extents, dtypes, operands)
        return tuple(torch.ops.fusedgnn.run(*arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        boxed, index, *operands = inputs
        _remember(ctx, boxed.call, index, operands, output)
        ctx.save_for_forward(index, *operands)
        ctx.output_shapes = [tensor.shape for tensor in output]

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, _call: None, _index: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        call, (index, *operands) = ctx.call, ctx.saved_tensors
        given = tuple(tangent is not None for tangent in tangents)
        varying = derive.varying_outputs(call.program, given)
        dtypes = tuple(dtype for dtype, varies in zip(call.dtypes, varying, strict=True) if varies)
        forward = call._replace(program=derive.tangent(call.program, given), dtypes=dtypes)
        results = iter(execute(forward, index, (*operands, *tangents)) if dtypes else ())
        device = next(tangent.device for tangent in tangents if tangent is not None)
        return tuple(
            next(results) if varies else torch.zeros(shape, dtype=dtype, device=device)
            for varies, shape, dtype in zip(varying, ctx.output_shapes, call.dtypes, strict=True)
        )

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], boxed: _Boxed, index: torch.Tensor, *operands: Any) -> Any:
        def member(i: int) -> list[torch.Tensor | None]:
            return [t if dim is None else t.select(dim, i) for t, dim in zip(operands, dims[2:], strict=True)]

        if info.batch_size == 0:  # one member of zeros gives the shapes
            empty = [t if dim is None else t.sum(dim) for t, dim in zip(operands, dims[2:], strict=True)]
            return tuple(output[None][:0] for output in execute(boxed.call, index, empty)), 0
        members = [execute(boxed.call, index, member(i)) for i in range(info.batch_size)]
        return tuple(map(torch.stack, zip(*members, strict=True))), 0


@torch.compiler.allow_in_graph
def execute_compiled(
    text: str,
    backend_key: str,
    index: torch.Tensor,
    size: tuple[int, int, bool],
    extents: Sequence[int],
    dtype: torch.dtype,
    *operands: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    """`execute`, with only arguments that a compiled graph can hold."""
    program = parse(text)
    dtypes = (dtype,) * len(program.outputs)
    call = Call(program, tuple(extents), dtypes, size, backend_key, by_key(backend_key), None)
    return tuple(execute(call, index, operands))


_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

# A bare operator: under torch.library.custom_op, jvp silently gives zeros.
_library = torch.library.Library("fusedgnn", "DEF")
_library.define(
    "run(str program, str backend, Tensor index, SymInt sources, SymInt targets, bool loops, SymInt[] extents, "
    "int[] dtypes, Tensor?[] operands) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),  # a replay would not look the graph up again
)


def _run(
    text: str,
    key: str,
    index: torch.Tensor,
    sources: int,
    targets: int,
    loops: bool,
    extents: Any,
    dtypes: Any,
    operands: Tensors,
) -> list[torch.Tensor]:
    structure = _find_structure(index, sources, targets, loops)
    return by_key(key).run(Job(parse(text), structure, tuple(extents), tuple(_DTYPES[i] for i in dtypes)), operands)


def _run_fake(
    text: str,
    key: str,
    index: torch.Tensor,
    sources: int,
    targets: int,
    loops: bool,
    extents: Any,
    dtypes: Any,
    operands: Tensors,
) -> list[torch.Tensor]:
    program = parse(text)
    edges = index.shape[1] + (torch.sym_min(sources, targets) if loops else 0)
    counts = {Domain.SOURCE: sources, Domain.TARGET: targets, Domain.EDGE: edges}
    like = next((operand for operand in operands if operand is not None), index)
    return [
        like.new_empty(output_shape(program, output, counts, extents, operands), dtype=_DTYPES[dtype])
        for output, dtype in zip(program.outputs, dtypes, strict=True)
    ]


_library.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("fusedgnn::run", _run_fake, lib=_library)
