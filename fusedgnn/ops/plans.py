"""Run a tape's plan: its programs, and the steps of torch around them. Under torch.compile this code is traced."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedgnn.backends.log import record
from fusedgnn.backends.memory import snapshot
from fusedgnn.backends.selection import current_key
from fusedgnn.compat import is_plain_eager
from fusedgnn.graph import Graph, internal
from fusedgnn.ops import dense, unrolled
from fusedgnn.ops.run import Scalar, run_in_order, signature
from fusedgnn.program import catalogue
from fusedgnn.tape.calls import PINNED
from fusedgnn.tape.costs import MOST_OF_A_GPU, Setting, exported, sized, stored_bytes, with_tiles
from fusedgnn.tape.form import ENDS, Node, TraceError
from fusedgnn.tape.regions import Plan, plan

_SAMPLED_EDGES = 256
_MAY_VIEW = ("reshape", "permute", "slice", "front", "half", "cast", "expand", "apart", "read")
_MAY_SAVE = ("linear", "call", "fold", "rows")
_MOST_CANCELLED = 100  # features may be this many times their differences: seven bits of a float's 24


class _TooClose(Exception):
    """The ends of the edges differ so little that a product of each would lose the digits of their difference."""


def _has_c_kernels(graph: Graph) -> bool:
    return graph.device.type == "cpu" and not current_key(graph.device).startswith(("cuda", "hybrid"))


def _tiling(graph: Graph) -> tuple[bool, torch.dtype | None]:
    """Whether a GPU may take flat tiles of edges, and the type that autocast gives their products."""
    is_chosen, device = current_key(graph.device).startswith("cuda"), graph.device.type
    if not (is_chosen and internal.is_whole(graph)) or torch.are_deterministic_algorithms_enabled():
        return False, None
    return True, torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _outgrows_gpu(graph: Graph, outputs: Sequence[Node]) -> bool:
    if graph.device.type != "cuda" or torch.compiler.is_compiling():
        return False
    capacity = torch.cuda.get_device_properties(graph.device).total_memory
    return stored_bytes(tuple(outputs)) * graph.num_edges > capacity * MOST_OF_A_GPU


def evaluate(
    graph: Graph,
    name: str,
    outputs: Sequence[Node],
    inputs: list[Tensor],
    borrowed: Collection[int] = (),
    saves_memory: bool = False,
) -> list[Tensor]:
    """The inputs at the `borrowed` positions may change before the backward pass."""
    on_cpu = _has_c_kernels(graph)  # a look at a GPU's data would wait for it
    if not on_cpu:  # a hybrid splits a program into passes, which have no chunked form
        saves_memory = (saves_memory or _outgrows_gpu(graph, outputs)) and current_key(graph.device).startswith("cuda")
    setting = Setting(on_cpu, saves_memory, on_cpu and internal.is_whole(graph) and not torch.compiler.is_compiling())
    if not on_cpu:
        setting = with_tiles(setting, *_tiling(graph))
    if not torch.compiler.is_compiling() and internal.is_whole(graph):  # else one plan serves every size, or rank
        nodes = max(graph.num_sources, graph.num_targets)
        setting = sized(setting, tuple(outputs), graph.num_edges, nodes, inputs)
    elif torch.compiler.is_exporting():
        setting = exported(setting, tuple(outputs), inputs)
    may_unroll = (is_plain_eager() or torch.compiler.is_exporting()) and internal.is_whole(graph)
    if may_unroll and (results := unrolled.evaluate(graph, name, tuple(outputs), inputs, borrowed, setting, _STEPS)):
        return results
    try:
        return _follow(plan(name, tuple(outputs), setting), graph, inputs, borrowed)
    except _TooClose:
        return _follow(plan(name, tuple(outputs), setting._replace(may_look=False)), graph, inputs, borrowed)


@torch.compiler.assume_constant_result
def _pinned_plan(name: str, positions: tuple[int, ...], on_cpu: bool, *tiling: Any) -> Any:
    return plan(
        name, tuple(PINNED[position] for position in positions), with_tiles(Setting(on_cpu, False, False), *tiling)
    )


def evaluate_pinned(graph: Graph, name: str, positions: tuple[int, ...], inputs: list[Tensor]) -> list[Tensor]:
    return _follow(_pinned_plan(name, positions, _has_c_kernels(graph), *_tiling(graph)), graph, inputs, ())


def _follow(plan: Plan | str, graph: Graph, inputs: list[Tensor], borrowed: Collection[int]) -> list[Tensor]:
    if isinstance(plan, str):
        raise TraceError(plan)
    (steps, outputs, numbers), shared = plan, list(borrowed)
    slots: dict[int, Any] = dict(enumerate(inputs))
    for i, number in enumerate(numbers):
        slots[-1 - i] = number
    for op, args, attr, results, dead in steps:
        given = [slots[slot] for slot in args]
        for slot in dead:
            del slots[slot]
        if op in ("program", "spmm"):
            private = [i for i, slot in enumerate(args) if slot not in shared]
            for i, tensor in enumerate((_program if op == "program" else _spmm)(graph, attr, given, private)):
                slots[results[i]] = tensor
            continue
        if op == "split":
            parts = given[0].split([*attr[1], given[0].shape[attr[0]] - sum(attr[1])], attr[0])
            for i, slot in enumerate(results):
                slots[slot] = parts[i]
            shared += results if args[0] in shared else ()
            continue
        if shared and op in _MAY_VIEW and args[0] in shared:
            shared.append(results[0])
        elif shared and op in _MAY_SAVE and torch.is_grad_enabled():
            given = [snapshot(each) if slot in shared else each for slot, each in zip(args, given, strict=True)]
        slots[results[0]] = _STEPS[op](graph, attr, *given)
    return [slots[slot] for slot in outputs]


def _program(graph: Graph, attr: Any, given: list[Any], private: list[int]) -> Sequence[Tensor]:
    operands = [Scalar(each) if isinstance(each, float) else each for each in given]
    return run_in_order(attr[0], graph, operands, attr[1], attr[2], private)


def _left_to_torch(name: str, reason: str) -> None:
    if not torch.compiler.is_compiling():
        record(name, "torch", reason)


def _read(x: Tensor, ids: Callable[[], Tensor]) -> Tensor:
    """A row that no edge reads must not reach a gradient. Where looking for a NaN would wait, one is assumed."""
    if x.is_cpu and is_plain_eager() and math.isfinite(x.detach().sum()):
        return x
    rows = ids().to(x.device, torch.int64).clamp(0, x.shape[0])  # the kernel reports a bad id
    used = torch.zeros(x.shape[0] + 1, dtype=torch.bool, device=x.device).index_fill(0, rows, True)
    return torch.where(used[:-1].view(-1, *[1] * (x.dim() - 1)), x, 0)


def _linear(graph: Graph, attr: Any, x: Tensor, *parameters: Tensor) -> Tensor:
    name, domain, dtype = attr
    if domain == "edge":
        _left_to_torch(name, f"torch is faster at a product of {list(parameters[0].shape)} for each edge")
    if parameters[0].requires_grad and torch.is_grad_enabled() and domain in ENDS and internal.is_whole(graph):
        x = _read(x, lambda: internal.index(graph)[int(domain == "target")])
    return dense.linear(*[each if each.dtype is dtype else each.to(dtype) for each in (x, *parameters)])


def _apart(graph: Graph, attr: Any, first: Tensor, second: Tensor) -> Tensor:
    op, *ends = attr
    edges = internal.index(graph)[:, :: graph.num_edges // _SAMPLED_EDGES + 1].to(graph.device)
    with torch.no_grad():
        a, b = (x.index_select(0, edges[int(end == "target")]) for x, end in zip((first, second), ends, strict=True))
        sizes = [
            torch.linalg.vector_norm(x) / math.sqrt(max(len(x), 1)) for x in (first, a + b if op == "add" else a - b)
        ]
    if len(a) and not sizes[0] <= _MOST_CANCELLED * sizes[1]:
        raise _TooClose
    return first


def _spmm(graph: Graph, reducer: str, given: list[Any], private: list[int]) -> Sequence[Tensor]:
    program = signature(catalogue.spmm, reducer, len(given) > 1)
    return run_in_order(program, graph, given[::-1], private=[len(given) - 1 - i for i in private])


def _aggregate(graph: Graph, attr: Any, messages: Tensor) -> Tensor:
    name, reducer = attr
    _left_to_torch(name, "kernels compute in floating point, which would round these integers")
    targets = internal.index(graph)[1].to(graph.device, torch.int64).view(-1, *[1] * (messages.dim() - 1))
    zeros, kind = (
        messages.new_zeros(graph.num_targets, *messages.shape[1:]),
        {"max": "amax", "min": "amin"}.get(reducer),
    )
    return zeros.scatter_reduce(0, targets.expand_as(messages), messages, kind or reducer, include_self=False)


def _tensor(graph: Graph, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.full((), value, dtype=torch.float64 if isinstance(value, float) else None, device=graph.device)


def _call(graph: Graph, attr: Any, *args: Any) -> Tensor:
    name, dtype = attr
    function = getattr(torch, {"max": "maximum", "min": "minimum", "detach": "clone"}.get(name, name))
    return function(*[_tensor(graph, arg) for arg in args]).to(dtype)


def _expand(graph: Graph, attr: Any, value: Any) -> Tensor:
    domain, shape, dtype = attr
    x = _tensor(graph, value).to(dtype)
    return x.expand({"edge": graph.num_edges, "source": graph.num_sources}.get(domain, graph.num_targets), *shape)


def _fold(graph: Graph, attr: Any, x: Tensor) -> Tensor:
    for dim in attr[1]:
        x = getattr(x, {"max": "amax", "min": "amin"}.get(attr[0], attr[0]))(dim, keepdim=True)
    return x


def _rows(graph: Graph, wraps: bool, table: Tensor, index: Tensor) -> Tensor:
    return table[index] if wraps else table.index_select(0, index.flatten()).view(*index.shape, *table.shape[1:])


_STEPS: dict[str, Callable[..., Any]] = {
    "const": lambda graph, value: value,
    "reshape": lambda graph, attr, x: x.reshape((*x.shape[: attr[0]], *attr[1])),
    "permute": lambda graph, order, x: x.permute(order),
    "slice": lambda graph, attr, x: x[(*[slice(None)] * attr[0], slice(*attr[1:]))],
    "pick": lambda graph, attr, x: x.index_select(attr[0], torch.tensor(attr[1], device=x.device)),
    "front": lambda graph, dim, x: x.movedim(dim, 0),
    "moved": lambda graph, dim, x: x.movedim(0, dim).clone(memory_format=torch.contiguous_format),
    "half": lambda graph, domain, x: x[: graph.num_edges] if domain == "edge" else x[graph.num_edges :],
    "positions": lambda graph, count: torch.arange(count, dtype=torch.float32, device=graph.device),
    "note": lambda graph, attr: _left_to_torch(*attr),
    "cast": lambda graph, dtype, x: x.to(dtype),
    "copy": lambda graph, _, x: x.clone(memory_format=torch.contiguous_format),
    "tie": lambda graph, _, x, *unused: x + sum(each[None][:0].sum() for each in unused),
    "cat": lambda graph, dim, *parts: torch.cat(parts, dim),
    "at": lambda graph, end, x: internal.rows_at(graph, end, x),
    "wrap": lambda graph, _, index, table: torch.where(index < 0, index + table.shape[0], index),
    "read": lambda graph, _, table, index: _read(table, lambda: index),
    "rows": _rows,
    "call": _call,
    "expand": _expand,
    "fold": _fold,
    "aggregate": _aggregate,
    "apart": _apart,
    "linear": _linear,
}
