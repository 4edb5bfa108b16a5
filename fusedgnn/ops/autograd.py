"""Run programs under autograd, `torch.func` and `torch.compile`.

The gradient of a program is another program, run through the same door, so every order of derivative works.
Plain eager calls take a short route. Transforms and the compiler see one opaque operator, which takes the
program as text and finds the graph from its index tensor.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from fusedgnn import compat
from fusedgnn.backends.memory import snapshot
from fusedgnn.backends.protocol import Backend, Executable, Job, Tensors, accumulation_dtype, output_shape, prepare
from fusedgnn.backends.reference import interpret
from fusedgnn.backends.selection import by_key
from fusedgnn.graph.cache import structure_of, unshared_structure
from fusedgnn.graph.structure import Structure
from fusedgnn.ops import separate
from fusedgnn.program import derive
from fusedgnn.program.expr import Domain
from fusedgnn.program.form import Program, parse

Dtypes = tuple[Any, ...]
ALL = -1
_MANY_NODES = 4096
_PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter, type(None)})


class Site(NamedTuple):
    """Where a program runs."""

    structure: Structure | None  # None while compiling
    edges: torch.Tensor
    size: tuple[int, int, bool]  # sources, targets, and whether each node gets one self-loop
    key: str
    backend: Backend  # held, so that it lives until the backward pass


class Operator:
    """A program at some widths and types. It serves any graph, and keeps what is derived from it."""

    def __init__(self, program: Program, extents: tuple[int, ...], operand_dtypes: Dtypes, dtypes: Dtypes) -> None:
        self.program, self.extents, self.operand_dtypes, self.dtypes = program, extents, operand_dtypes, dtypes
        self.real = accumulation_dtype([*dtypes, *operand_dtypes])
        self._executables: dict[str, Executable | None] = {}
        self._forwards: dict[derive.Mask, Forward] = {}

    def job(self, site: Site) -> Job:
        return Job(self.program, site.structure or _find_structure(site.edges, *site.size), self.extents, self.dtypes)

    def extents_of(self, derived: Program) -> tuple[int, ...]:
        """A derivative may lack an axis that no operand has."""
        return tuple(self.extents[self.program.axes.index(axis)] for axis in derived.axes)

    def run(self, site: Site, operands: Tensors) -> list[torch.Tensor]:
        """Outside autograd."""
        if site.key not in self._executables:
            self._executables[site.key] = prepare(site.backend, self.job(site), operands)
        executable = self._executables[site.key]
        return executable(site.structure, operands) if executable else site.backend.run(self.job(site), operands)  # type: ignore[arg-type]

    def forward(self, wanted: derive.Mask) -> Forward:
        return self._forwards.get(wanted) or self._forwards.setdefault(wanted, Forward(self, wanted))


class Forward:
    """An operator of whose operands some want gradients. It also gives the reductions that those need."""

    def __init__(self, plain: Operator, wanted: derive.Mask, has_run: bool = False) -> None:
        program = plain.program if plain.program.saved or has_run else derive.saving(plain.program, wanted)
        added = program.outputs[len(plain.dtypes) :]
        dtypes = plain.dtypes + tuple(torch.float16 if out.op == "eq" else plain.real for out in added)  # 0 or 1
        self.operator, self.wanted = Operator(program, plain.extents, plain.operand_dtypes, dtypes), wanted
        self.varying = derive.varying_outputs(program, wanted)
        self.retained = derive.gradient(program, wanted, self.varying)[0].reads[: len(wanted)]
        self.first_saved = len(dtypes) - program.saved
        self._backwards: dict[tuple[Any, ...], _Backward] = {}

    def remember(self, ctx: Any, site: Site, operands: Tensors, outputs: Sequence[torch.Tensor]) -> None:
        ctx.forward, ctx.site = self, site
        kept = [operand if flag else None for operand, flag in zip(operands, self.retained, strict=True)]
        ctx.save_for_backward(*kept, *outputs[self.first_saved :], None if site.structure else site.edges)
        ctx.set_materialize_grads(False)

    def asked(self, histories: Iterable[Any]) -> derive.Mask:
        """The gradients that this backward pass needs, given each operand's node in autograd's graph.

        Forces need none for the weights. Other programs keep to one gradient, which may be prebuilt.
        """
        if not self.operator.program.is_costly:
            return self.wanted
        return tuple(flag and compat.will_be_run(node) for flag, node in zip(self.wanted, histories, strict=True))

    def backward(self, cotangents: Tensors, site: Site, asked: derive.Mask, saved: Dtypes | None = None) -> _Backward:
        """`saved` has the types of the saved tensors, if they are not all that `remember` saves."""
        given = dtypes_of(cotangents)
        may_pass = type(site.structure) is Structure and not site.structure.loops  # else some edges get zeros
        if (key := (given, may_pass, asked, saved)) not in self._backwards:
            own = self.operator
            used = tuple(varies and dtype is not None for varies, dtype in zip(self.varying, given, strict=True))
            program, positions = derive.gradient(own.program, asked, used)
            outputs, inputs = dict(zip(positions, program.outputs, strict=True)), program.operands[-len(given) :]
            passed = {position: inputs.index(out) for position, out in outputs.items() if out in inputs}
            passed = {position: i for position, i in passed.items() if given[i] is own.operand_dtypes[position]}
            passed = passed if may_pass and len(passed) < len(outputs) else {}
            outputs = {position: out for position, out in outputs.items() if position not in passed}
            program = replace(program, outputs=tuple(outputs.values()))
            kept = (dtype if flag else None for dtype, flag in zip(own.operand_dtypes, self.retained, strict=True))
            reads = (*(saved or (*kept, *own.dtypes[self.first_saved :])), *given)
            writes = (own.operand_dtypes[i] for i in outputs)
            operator = Operator(program, own.extents_of(program), reads, tuple(writes))
            self._backwards[key] = _Backward(operator, tuple(outputs), passed)
        return self._backwards[key]

    def gradients(
        self, site: Site, saved: Tensors, cotangents: Tensors, histories: Sequence[Any]
    ) -> tuple[list[Any], Sequence[int]]:
        """For `separate`, which has only the saved tensors that these cotangents need."""
        backward = self.backward(cotangents, site, self.asked(histories), dtypes_of(saved))
        return backward.run(site, saved, cotangents, len(self.wanted)), backward.positions


class _Backward(NamedTuple):
    operator: Operator
    positions: tuple[int, ...]  # of the operand that each output is the gradient of
    passed: dict[int, int]  # operands whose gradient is a cotangent as it stands, such as a residual's; and which

    def run(self, site: Site, saved: Tensors, cotangents: Tensors, count: int) -> list[torch.Tensor | None]:
        gradients: list[torch.Tensor | None] = [None] * count
        for position, gradient in zip(self.positions, execute(self.operator, site, (*saved, *cotangents)), strict=True):
            gradients[position] = gradient
        for position, cotangent in self.passed.items():
            gradients[position] = cotangents[cotangent]
        return gradients


def _find_structure(index: torch.Tensor, sources: int, targets: int, loops: bool) -> Structure:
    structure = structure_of(index, sources, targets, versioned=False)
    return structure.with_loops() if loops else structure


def execute(
    op: Operator, site: Site, operands: Any, private: Container[int] | None = None, groups: Sequence[int] = (ALL,)
) -> Sequence[torch.Tensor]:
    """The program's outputs, differentiable in every way.

    Args:
        private: The positions of the operands that nobody can change before the backward pass. By default, all.
        groups: The lengths of the runs of outputs of which the caller uses all or none. Each has one history.
    """
    borrowed = private is not None
    structure, recording, plain = site[0], torch.is_grad_enabled(), False
    if structure is not None:
        if (backend := structure.routed(site.backend)).differentiable:
            return backend.run(op.job(site), operands)
        plain = not compat.transforms_are_active() and compat.dual_level() < 0
        if not (plain and borrowed) and (reason := _beyond_kernels(operands)):
            return interpret(op.job(site), operands, reason)
        plain = plain and _PLAIN_TYPES.issuperset(map(type, operands))
    if plain and not recording:
        return op.run(site, operands)
    if plain and (unreached := derive.unreached(op.program)):  # autograd would visit their histories, with no gradient
        operands = [
            each.detach() if i in unreached and each is not None and each.requires_grad else each
            for i, each in enumerate(operands)
        ]
    wanted = tuple([recording and each is not None and each.requires_grad for each in operands])
    forward = op.forward(wanted)
    if not plain:
        return _Transformable.apply(_Boxed(forward, site), site.edges, *operands)[: len(op.dtypes)]
    if True not in forward.varying:
        return op.run(site, operands)
    if borrowed and True in forward.retained:  # PyG's gather would have made its own copy
        read = {id(each): each for i, each in enumerate(operands) if forward.retained[i] and i not in private}  # type: ignore[operator]
        copies = {key: snapshot(each) for key, each in read.items()}
        operands = [copies.get(id(each), each) for each in operands]
    if len(groups) == 1 or len(op.dtypes) == 1:
        return _apply_eager(forward, site, *operands)[: len(op.dtypes)]
    if compat.after_backward is None:
        return interpret(op.job(site), operands, "this torch cannot keep the gradients of several outputs apart")
    with torch.no_grad():
        outputs = forward.operator.run(site, operands)
    lengths = tuple(groups) or (1,) * len(op.dtypes)
    return separate.attach(
        forward.operator.program, wanted, lengths, operands, outputs, partial(forward.gradients, site)
    )


def _beyond_kernels(operands: Tensors) -> str:
    if compat.transforms_are_active():
        kinds = compat.active_transforms()
        if kinds.count("Jvp") > 1:  # an autograd.Function drops the outer tangent without a word
            return "nested forward-mode derivatives"
        if "Functionalize" in kinds:
            return "torch.func.functionalize"
    for operand in operands:
        if operand is not None and compat.is_legacy_batched(operand):
            return "derivatives batched by is_grads_batched or vectorize"
    return ""


class _Boxed:
    """Hides its parts from the transforms, which take tuples apart."""

    def __init__(self, forward: Forward, site: Site) -> None:
        self.forward, self.site = forward, site


def _histories(ctx: Any) -> Iterator[Any]:
    edges = iter(ctx.next_functions)
    for dtype in ctx.forward.operator.operand_dtypes:
        yield None if dtype is None else next(edges)[0]


def _backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    forward, structure, count = ctx.forward, ctx.site.structure, len(ctx.forward.wanted)
    backward = forward.backward(
        cotangents, ctx.site, forward.asked(_histories(ctx)) if ctx.is_eager else forward.wanted
    )
    if not backward.positions:
        return (None,) * (2 + count)
    *saved, index = ctx.saved_tensors
    gradients = backward.run(ctx.site if index is None else ctx.site._replace(edges=index), saved, cotangents, count)
    if len(backward.positions) + len(backward.passed) > 1 and structure and structure.num_sources >= _MANY_NODES:
        _add_those_of_one_tensor(ctx, gradients, backward.positions)
    return None, None, *gradients


def _add_those_of_one_tensor(ctx: Any, gradients: list[Any], computed: Sequence[int]) -> None:
    """Such as the features at both ends. Autograd would not add in place to a buffer of the pool's."""
    if ctx.is_eager and not torch.is_grad_enabled():
        given = [i for i, dtype in enumerate(ctx.forward.operator.operand_dtypes) if dtype is not None]
        edges = dict(zip(given, ctx.next_functions, strict=False))
        into = {edges[position]: position for position in reversed(computed)}
        for position in given:
            if gradients[position] is not None and into.get(edges[position], position) != position:
                gradients[into[edges[position]]].add_(gradients[position])
                gradients[position] = None


class _Eager(torch.autograd.Function):
    """Without `setup_context`, whose signature binding costs more than a small kernel."""

    @staticmethod
    def forward(ctx: Any, forward: Forward, site: Site, *operands: Any) -> tuple[torch.Tensor, ...]:
        outputs = forward.operator.run(site, operands)
        forward.remember(ctx, site, operands, outputs)
        ctx.is_eager = True
        if False in forward.varying:
            ctx.mark_non_differentiable(
                *[out for out, varies in zip(outputs, forward.varying, strict=True) if not varies]
            )
        return tuple(outputs)

    backward = staticmethod(_backward)


_apply_eager = compat.direct_apply(_Eager)


class _Transformable(torch.autograd.Function):
    @staticmethod
    def forward(boxed: _Boxed, index: torch.Tensor, *operands: Any) -> tuple[torch.Tensor, ...]:
        op, site = boxed.forward.operator, boxed.site
        dtypes = [DTYPES.index(dtype) for dtype in op.dtypes]
        is_recorded = site.key.startswith("cuda") and compat.compiles_cuda_graphs()
        run = torch.ops.fusedgnn.run_alone if is_recorded else torch.ops.fusedgnn.run
        return tuple(run(op.program.text, site.key, index, *site.size, op.extents, dtypes, operands))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        boxed, index, *operands = inputs
        # Each level of a transform wants its own gradients, of the same saved reductions.
        forward = Forward(boxed.forward.operator, tuple(ctx.needs_input_grad[2:]), has_run=True)
        forward.remember(ctx, boxed.site._replace(edges=index), operands, output)
        ctx.save_for_forward(index, *operands)
        ctx.output_shapes, ctx.is_eager = [tensor.shape for tensor in output], False

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, _boxed: None, _index: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        op, (index, *operands) = ctx.forward.operator, ctx.saved_tensors
        given, operands = tuple(tangent is not None for tangent in tangents), [*operands, *tangents]
        varying = derive.varying_outputs(op.program, given)
        dtypes = tuple(dtype for dtype, varies in zip(op.dtypes, varying, strict=True) if varies)
        program = derive.tangent(op.program, given)
        tangent = Operator(program, op.extents_of(program), dtypes_of(operands), dtypes)
        results = iter(execute(tangent, ctx.site._replace(edges=index), operands) if dtypes else ())
        device = next(tangent.device for tangent in tangents if tangent is not None)
        return tuple(
            next(results) if varies else torch.zeros(shape, dtype=dtype, device=device)
            for varies, shape, dtype in zip(varying, ctx.output_shapes, op.dtypes, strict=True)
        )

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], boxed: _Boxed, index: torch.Tensor, *operands: Any) -> Any:
        def member(pick: Any) -> Sequence[torch.Tensor]:
            picked = [t if dim is None else pick(t, dim) for t, dim in zip(operands, dims[2:], strict=True)]
            return execute(boxed.forward.operator, boxed.site._replace(edges=index), picked)

        if info.batch_size == 0:  # one member of zeros gives the shapes
            return tuple(output[None][:0] for output in member(torch.sum)), 0
        members = [member(partial(torch.select, index=i)) for i in range(info.batch_size)]
        return tuple(map(torch.stack, zip(*members, strict=True))), 0


def dtypes_of(operands: Tensors) -> Dtypes:
    return tuple([None if operand is None else operand.dtype for operand in operands])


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
    op = Operator(program, tuple(extents), dtypes_of(operands), (dtype,) * len(program.outputs))
    return tuple(execute(op, Site(None, index, size, backend_key, by_key(backend_key)), operands))


DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

# A bare operator: under torch.library.custom_op, jvp silently gives zeros.
_library = torch.library.Library("fusedgnn", "DEF")
_SCHEMA = (
    "(str program, str backend, Tensor index, SymInt sources, SymInt targets, bool loops, SymInt[] extents, "
    "int[] dtypes, Tensor?[] operands) -> Tensor[]"
)
_library.define(f"run{_SCHEMA}", tags=(torch.Tag.cudagraph_unsafe,))  # a replay would not look the graph up again


def run_opaque(text: str, key: str, index: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    *size, extents, dtypes, operands = rest
    job = Job(parse(text), _find_structure(index, *size), tuple(extents), tuple(DTYPES[i] for i in dtypes))
    return _run_job(key, job, operands)


def _run_job(key: str, job: Job, operands: Tensors) -> list[torch.Tensor]:
    executable = prepare(by_key(key), job, operands) if key.startswith("cuda") else None
    return executable(job.structure, operands) if executable else by_key(key).run(job, operands)


def run_fake(text: str, key: str, index: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    program, (sources, targets, loops, extents, dtypes, operands) = parse(text), rest
    edges = index.shape[1] + (torch.sym_min(sources, targets) if loops else 0)
    counts = {Domain.SOURCE: sources, Domain.TARGET: targets, Domain.EDGE: edges}
    like = next((operand for operand in operands if operand is not None), index)
    return [
        like.new_empty(output_shape(program, output, counts, extents, operands), dtype=DTYPES[dtype])
        for output, dtype in zip(program.outputs, dtypes, strict=True)
    ]


_library.impl("run", run_opaque, "CompositeExplicitAutograd")
torch.library.register_fake("fusedgnn::run", run_fake, lib=_library)


def _run_alone(text: str, key: str, index: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    """For Inductor's CUDA graphs. They replay it on other ids, and own all that it allocates, so it keeps nothing."""
    sources, targets, loops, extents, dtypes, operands = rest
    structure = unshared_structure(index, sources, targets)
    types = tuple(DTYPES[i] for i in dtypes)
    return _run_job(
        key, Job(parse(text), structure.with_loops() if loops else structure, tuple(extents), types), operands
    )


_library.define(f"run_alone{_SCHEMA}")
_library.impl("run_alone", _run_alone, "CompositeExplicitAutograd")
torch.library.register_fake("fusedgnn::run_alone", run_fake, lib=_library)
