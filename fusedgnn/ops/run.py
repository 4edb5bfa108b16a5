"""Check a program's tensors against the graph and one another, then run it. Kernels trust what passes here."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from fusedgnn.backends.protocol import accumulation_dtype
from fusedgnn.backends.selection import by_key, current_key
from fusedgnn.graph import Graph, internal
from fusedgnn.ops.autograd import Call, execute, execute_compiled
from fusedgnn.program.form import Program, parse

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_ITEMS = {"source": "source nodes", "target": "target nodes", "edge": "edges"}

# A program as plain values, which torch.compile can hold as a constant:
# its text, its number of axes, and for each operand its name, domain, axis positions and whether it is an integer.
Signature = tuple[str, int, tuple[tuple[str, str, tuple[int, ...], bool], ...]]


class Scalar(NamedTuple):
    """A Python number as an operand. It takes the accumulation type, and does not widen the result's."""

    value: float


def describe(program: Program) -> Signature:
    operands = tuple(
        (value.attr, value.domain.value, tuple(map(program.axes.index, value.axes)), value.op == "integer")
        for value in program.operands
    )
    return program.text, len(program.axes), operands


@lru_cache(maxsize=4096)
def _signature(build: Callable[..., Program], *options: Any) -> Signature:
    return describe(build(*options))


@torch.compiler.assume_constant_result
def signature(build: Callable[..., Program], *options: Any) -> Signature:
    """The program `build(*options)`, made outside the compiler's trace.

    The compiler must see the arguments as constants: `build` is a plain function, with no cache around it.
    """
    return _signature(build, *options)


def run(
    program: Signature,
    graph: Graph,
    tensors: Mapping[str, Any],
    dtype: torch.dtype | None = None,
    known_extents: Sequence[int] | None = None,
) -> Sequence[torch.Tensor]:
    """The outputs, in `dtype` or else the operands' common type.

    `tensors` has one per operand, and may have more. `known_extents` is for programs with axes that no operand has.
    """
    text, num_axes, described = program
    counts = {"source": graph.num_sources, "target": graph.num_targets, "edge": graph.num_edges}
    extents: list[Any] = [None] * num_axes
    owners = [""] * num_axes
    common = dtype
    for name, domain, axes, is_integer in described:
        tensor = tensors[name]
        if isinstance(tensor, Scalar):
            continue
        check_tensor(name, tensor, graph, integer=is_integer)
        shape = tensor.shape
        first = 0 if domain == "param" else 1
        if len(shape) != first + len(axes):
            raise ValueError(f"{name} must have {first + len(axes)} dimensions, but has shape {list(shape)}")
        if domain in counts and shape[0] != counts[domain]:
            raise ValueError(f"{name} has {shape[0]} rows, but the graph has {counts[domain]} {_ITEMS[domain]}")
        for i, axis in enumerate(axes):
            if extents[axis] is None:
                extents[axis], owners[axis] = shape[first + i], name
            elif extents[axis] != shape[first + i]:
                other = owners[axis]
                raise ValueError(
                    f"{name} of shape {list(shape)} does not fit {other} of shape {list(tensors[other].shape)}"
                )
        if dtype is None and not is_integer and common is not tensor.dtype:
            common = tensor.dtype if common is None else torch.promote_types(common, tensor.dtype)
    if known_extents is not None:
        assert all(extents[i] is None or extents[i] == known for i, known in enumerate(known_extents))
        extents = list(known_extents)
    common = common or torch.get_default_dtype()
    given = [tensors[entry[0]] for entry in described]
    real = accumulation_dtype([common, *[each.dtype for each in given if not isinstance(each, Scalar)]])
    operands = [_as_tensor(each, real, graph.device) for each in given]

    size, key = (graph.num_sources, graph.num_targets, internal.has_loops(graph)), current_key(graph.device)
    if torch.compiler.is_compiling():
        return execute_compiled(text, key, internal.index(graph), size, extents, common, *operands)
    parsed = parse(text)
    call = Call(
        parsed, tuple(extents), (common,) * len(parsed.outputs), size, key, by_key(key), internal.structure(graph)
    )
    return execute(call, internal.index(graph), operands)


def _as_tensor(operand: torch.Tensor | Scalar, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if not isinstance(operand, Scalar):
        return operand
    return torch.full((), operand.value, dtype=dtype, device=device)


def check_graph(graph: Graph) -> None:
    if not isinstance(graph, Graph):
        raise ValueError(
            f"graph must be a Graph, not {type(graph).__name__}; see Graph.from_edge_index and from_sparse"
        )


def check_tensor(name: str, tensor: torch.Tensor, graph: Graph, integer: bool = False) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
        kind = f"one in layout {tensor.layout}" if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        raise ValueError(f"{name} must be a dense tensor, not {kind}")
    if tensor.dtype not in ((torch.int64,) if integer else FLOATS):
        wanted = "int64" if integer else "float32, float64, bfloat16 or float16"
        raise ValueError(f"{name} must be {wanted}, not {tensor.dtype}")
    if tensor.device != graph.device:
        raise ValueError(f"{name} is on {tensor.device}, but the graph is on {graph.device}")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def dropout_operands(rate: float, device: torch.device) -> dict[str, Any]:
    """The seed comes from torch's generator, so it follows `manual_seed` and replays under checkpointing."""
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout must be between 0 and 1, not {rate}")
    return {"seed": torch.randint(1 << 62, (), device=device), "rate": Scalar(rate)} if rate > 0 else {}
