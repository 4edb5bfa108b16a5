"""Check a program's tensors against the graph and one another, then run it. Kernels trust what passes here."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from fusedgnn import compat
from fusedgnn.backends.protocol import accumulation_dtype
from fusedgnn.backends.selection import by_key, current_key
from fusedgnn.capture import stack
from fusedgnn.graph import Graph, internal
from fusedgnn.graph.structure import HOST, plain_tensors
from fusedgnn.ops.autograd import ALL, Operator, Site, execute, execute_compiled
from fusedgnn.program.form import Program, Signature, parse, signature_of

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_ITEMS = {"source": "source nodes", "target": "target nodes", "edge": "edges"}
_MOST_OPERATORS = 4096

_FORM = attrgetter("shape", "dtype", "layout", "device", "__class__")

_operators: dict[Hashable, tuple[Operator, list[int]]] = {}


class Scalar(NamedTuple):
    """A Python number as an operand. It takes the accumulation type, and does not widen the result's."""

    value: float
    shape = dtype = layout = device = ()  # type: ignore[misc]


@lru_cache(maxsize=4096)
def _signature(build: Callable[..., Program], *options: Any) -> Signature:
    return signature_of(build(*options))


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
    private: Collection[str] = (),
) -> Sequence[torch.Tensor]:
    """The outputs, in `dtype` or else the operands' common type.

    Args:
        tensors: One for each operand, by name. There may be more.
        private: The names of the operands that the backward pass may keep without a copy.
    """
    names = [operand[0] for operand in program[2]]
    positions = [i for i, name in enumerate(names) if name in private] if private else ()
    return run_in_order(program, graph, [tensors[name] for name in names], dtype, None, positions, [ALL])


def run_in_order(
    program: Signature,
    graph: Graph,
    operands: list[Any],
    dtype: torch.dtype | None = None,
    extents: Any = None,
    private: Collection[int] = (),
    groups: Sequence[int] = (),
) -> Sequence[torch.Tensor]:
    """`run`, with a list of operands that it may change.

    Args:
        extents: For axes that no operand has.
        private: The positions of the operands that the caller cannot change. Any other is saved as a copy.
        groups: As for `execute`. By default, each output stands alone.
    """
    text = program[0]
    device, sources, targets = graph.device, graph.num_sources, graph.num_targets
    size, key = (sources, targets, internal.has_loops(graph)), current_key(device)
    if torch.compiler.is_compiling():
        found, common, real = _checked(program, graph, operands, dtype, extents)
        tensors = [torch.full((), x.value, dtype=real, device=device) if isinstance(x, Scalar) else x for x in operands]
        return execute_compiled(text, key, internal.index(graph), size, found, common, *tensors)

    if (watcher := stack.active()) is not None:
        return watcher.beside(run_in_order, program, graph, operands, dtype, extents, private, groups)
    structure = internal.structure(graph)
    try:  # the layers of a model repeat one another
        call = (text, dtype, extents, *map(_FORM, operands))
        op, numbers = structure.launches.get(call) or structure.launches.setdefault(
            call, _operator(program, graph, operands, dtype, extents)
        )
    except (AttributeError, TypeError):  # what is no tensor, or has a symbolic size
        op, numbers = _new_operator(program, graph, operands, dtype, extents)
    for i in numbers:
        value = float(operands[i].value)
        if structure.device == HOST:
            operands[i] = _constant(repr(value), op.real)
        else:  # one that was kept would tie streams and captures together
            operands[i] = torch.full((), value, dtype=op.real, device=device)
    site = Site(structure, internal.index(graph), size, key, by_key(key))
    return execute(op, site, operands, (*private, *numbers), groups)


def _operator(program: Signature, graph: Graph, operands: list[Any], *options: Any) -> tuple[Operator, list[int]]:
    """It is found by all that the checks look at, and that is the same for any graph."""
    counts = {"source": graph.num_sources, "target": graph.num_targets, "edge": graph.num_edges}
    kind = [program[0], graph.device, *options]
    for (shape, *rest), (_, domain, _, _) in zip(map(_FORM, operands), program[2], strict=True):
        has_rows = domain != "param" and shape and shape[0] == counts.get(domain, shape[0])
        kind += has_rows, shape[1:] if has_rows else shape, *rest
    if len(_operators) > _MOST_OPERATORS:
        _operators.clear()
    key = tuple(kind)
    return _operators.get(key) or _operators.setdefault(key, _new_operator(program, graph, operands, *options))


def _new_operator(program: Signature, graph: Graph, operands: list[Any], *options: Any) -> tuple[Operator, list[int]]:
    """With the positions of the operands that are numbers."""
    (extents, common, real), parsed = _checked(program, graph, operands, *options), parse(program[0])
    dtypes = tuple(real if isinstance(each, Scalar) else each.dtype for each in operands)
    numbers = [i for i, each in enumerate(operands) if isinstance(each, Scalar)]
    return Operator(parsed, tuple(extents), dtypes, (common,) * len(parsed.outputs)), numbers


@lru_cache(maxsize=256)
def _constant(number: str, dtype: torch.dtype) -> torch.Tensor:
    with plain_tensors(), compat.without_dispatch_modes():
        return torch.tensor(float(number), dtype=dtype, device=HOST)


def _checked(
    program: Signature, graph: Graph, operands: list[Any], dtype: torch.dtype | None, known: Sequence[int] | None
) -> tuple[list[int], torch.dtype, torch.dtype]:
    """The extents, the outputs' type and the accumulation type."""
    _, num_axes, described = program
    counts = {"source": graph.num_sources, "target": graph.num_targets, "edge": graph.num_edges}
    extents: list[Any] = [None] * num_axes
    owners = [0] * num_axes
    common = dtype
    for position, (name, domain, axes, is_integer) in enumerate(described):
        tensor = operands[position]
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
                extents[axis], owners[axis] = shape[first + i], position
            elif extents[axis] != shape[first + i]:
                other = f"{described[owners[axis]][0]} of shape {list(operands[owners[axis]].shape)}"
                raise ValueError(f"{name} of shape {list(shape)} does not fit {other}")
        if dtype is None and not is_integer and common is not tensor.dtype:
            common = tensor.dtype if common is None else torch.promote_types(common, tensor.dtype)
    if known is not None:
        assert all(extents[i] is None or extents[i] == extent for i, extent in enumerate(known))
        extents = list(known)
    common = common or torch.get_default_dtype()
    return extents, common, accumulation_dtype([common, *[x.dtype for x in operands if not isinstance(x, Scalar)]])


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
