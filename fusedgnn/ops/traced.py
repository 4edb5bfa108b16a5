"""Run the user's own function of each edge as a fused kernel."""

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch

from fusedgnn.graph import Graph
from fusedgnn.ops.named import spmm
from fusedgnn.ops.run import Scalar, check_choice, check_graph, describe, run
from fusedgnn.program.functions import REDUCERS
from fusedgnn.tracing import linear, nodes
from fusedgnn.tracing.lowering import lower
from fusedgnn.tracing.nodes import Node, Trace, TraceError
from fusedgnn.tracing.proxy import Proxy
from fusedgnn.tracing.tape import Tape, record

_ENDS = {"_j": ("source", 0), "_i": ("target", 1)}


def propagate(graph: Graph, message: Callable[..., Any], /, reduce: str | Sequence[str] = "sum", **data: Any) -> Any:
    """Compute `message` for each edge and reduce the results over each target's edges, storing nothing per edge.

    As in PyG, an argument `x_i` of `message` is `data["x"]` at the edge's target and `x_j` at its source; in a
    bipartite graph, give a pair (sources' features, targets' features). Any other tensor argument has a row per
    edge. Tensors that the function closes over are parameters, and get gradients.

    Args:
        message: Sees tensors of shape [edges, ...], and returns one or a tuple. It is called on every call.
        reduce: "sum", "mean", "max", "min", or "none" for a value per edge; or one for each result.

    Raises:
        ValueError: If the function cannot be fused. The message names the operation.
    """
    check_graph(graph)
    trace = new_trace(graph, "propagate")
    results = message(**_arguments(message, data, trace))
    several = isinstance(results, (tuple, list))
    messages = list(results) if several else [results]
    reducers = [reduce] * len(messages) if isinstance(reduce, str) else list(reduce)
    if len(reducers) != len(messages):
        raise ValueError(f"reduce names {len(reducers)} reducers, but message returns {len(messages)} values")
    outputs = trace.evaluate([reduced(messages[i], reducer, trace) for i, reducer in enumerate(reducers)])
    return tuple(outputs) if several else outputs[0]


def softmax(score: Any) -> Any:
    """Inside a function given to `propagate` or `fusedmm`: normalise `score` over each target's edges."""
    if not isinstance(score, Proxy):
        raise ValueError("softmax works on the traced values inside a message function; elsewhere use edge_softmax")
    return Proxy(nodes.as_floating(score.node).then("softmax", domain="edge"))


def reduced(message: Any, reducer: str, trace: Trace) -> Node:
    check_choice("reduce", reducer, (*REDUCERS, "none"))
    node = as_node(message, trace)
    return nodes.expand(node, node.shape, "edge") if reducer == "none" else nodes.aggregate(reducer, node)


def as_node(value: Any, trace: Trace) -> Node:
    if isinstance(value, Proxy) and value.node.trace is trace:
        return value.node
    if isinstance(value, torch.Tensor) and value.dim() > 0 and value.shape[0] == trace.counts["edge"]:
        return trace.leaf(value, "edge")
    raise TraceError(f"the function must return a value per edge, not {type(value).__name__}")


def operand(name: str, tensor: Any, domain: str, trace: Trace) -> Node:
    if not isinstance(tensor, torch.Tensor) or tensor.dim() == 0 or tensor.shape[0] != trace.counts[domain]:
        found = f"has shape {list(tensor.shape)}" if isinstance(tensor, torch.Tensor) else f"is {type(tensor).__name__}"
        raise ValueError(
            f"{name} must be a tensor with {trace.counts[domain]} rows, one for each {domain}, but {found}"
        )
    if tensor.device != trace.device:
        raise ValueError(f"{name} is on {tensor.device}, but the graph is on {trace.device}")
    return trace.leaf(tensor, domain)


def parameters(function: Callable[..., Any]) -> dict[str, bool]:
    """The named parameters of a function or a module, and whether each is required."""
    function = function.forward if isinstance(function, torch.nn.Module) else function
    code = getattr(function, "__code__", None)
    if code is None or hasattr(function, "__wrapped__") or code.co_kwonlyargcount:
        found = inspect.signature(function).parameters.values()
        return {p.name: p.default is p.empty for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    # Many times faster than inspect, which matters on small graphs.
    required = code.co_argcount - len(function.__defaults__ or ())
    return {code.co_varnames[i]: i < required for i in range(hasattr(function, "__self__"), code.co_argcount)}


def _arguments(message: Callable[..., Any], data: dict[str, Any], trace: Trace) -> dict[str, Any]:
    arguments = {}
    unused = list(data)
    for name, required in parameters(message).items():
        key = name[:-2] if name[-2:] in _ENDS and name not in data else name
        if key not in data:
            if required:
                raise ValueError(f"message takes {name}, so propagate needs {key}=")
            continue
        unused = [other for other in unused if other != key]
        value = data[key]
        domain, end = _ENDS.get(name[-2:], ("edge", None))
        if end is not None and isinstance(value, (tuple, list)) and len(value) == 2:
            value = value[end]
        is_data = value is not None and (end is not None or (isinstance(value, torch.Tensor) and value.dim() > 0))
        arguments[name] = Proxy(operand(key, value, domain, trace)) if is_data else value
    if unused:
        raise ValueError(f"message has no argument for {', '.join(unused)}")
    return arguments


def new_trace(graph: Graph, name: str, strict: bool = False) -> Trace:
    counts = {"source": graph.num_sources, "target": graph.num_targets, "edge": graph.num_edges}
    return Trace(counts, graph.device, lambda outputs: _evaluate(graph, name, outputs), strict)


def _evaluate(graph: Graph, name: str, outputs: Sequence[Node]) -> list[torch.Tensor]:
    """Concatenated outputs are computed in parts, by the same program."""
    if outputs and not outputs[0].trace.strict and outputs[0].trace.is_stale():
        raise TraceError("a closed-over tensor is changed in place after it was used")
    if len(outputs) == 1 and graph.weight is None and (product := _as_spmm(outputs[0])):
        return [spmm(graph, *product)]
    dims = [_joined_dim(node) for node in outputs]
    groups = [[node] if dims[i] is None else _parts(node, dims[i] or 0) for i, node in enumerate(outputs)]
    parts = _run(graph, name, [part for group in groups for part in group])
    results = []
    for i, group in enumerate(groups):
        mine, parts = parts[: len(group)], parts[len(group) :]
        results.append(mine[0] if len(mine) == 1 else torch.cat(mine, 1 + (dims[i] or 0)))
    return results


def _parts(node: Node, dim: int) -> list[Node]:
    """A part that depends on one end alone must still have a row for each edge."""
    return [nodes.expand(part, part.shape, node.domain) for part in linear.parts_along(node, dim)]


def _as_spmm(node: Node) -> tuple[torch.Tensor, torch.Tensor | None, str] | None:
    """The arguments of `spmm`, if the node is one. Most layers' messages are, and its kernels are prebuilt."""
    if node.op != "aggregate" or node.attr not in REDUCERS or len(node.shape) != 1 or not node.floating:
        return None
    factors = node.args[0].args if node.args[0].op == "mul" else node.args
    leaves = {leaf.domain: leaf for leaf in factors if leaf.op == "leaf" and leaf.dtype is node.dtype}
    x, weight = leaves.get("source"), leaves.get("edge")
    if x is None or x.shape != node.shape or len(factors) != 1 + (weight is not None and weight.shape in ((), (1,))):
        return None
    return x.data, None if weight is None else weight.data, node.attr


def _joined_dim(node: Node) -> int | None:
    for dim in range(len(node.shape) if node.trace.has_concatenation else 0):
        if linear.seams(node, len(node.shape) - dim, {}):
            return dim
    return None


@lru_cache(maxsize=1024)
def _plain_lowering(name: str, tape: Tape, outputs: tuple[int, ...]) -> tuple[Any, ...]:
    try:
        lowered = lower(name, tape, outputs)
    except TraceError as error:
        return (str(error),)
    return describe(lowered.program), tuple(map(tuple, lowered.bindings)), lowered.output_orders, lowered.extents


@torch.compiler.assume_constant_result
def _lowering(name: str, tape: Tape, outputs: tuple[int, ...]) -> tuple[Any, ...]:
    """Plain values, made outside the compiler's trace: the program and how to call it, or why there is none."""
    return _plain_lowering(name, tape, outputs)


def _run(graph: Graph, name: str, outputs: Sequence[Node]) -> list[torch.Tensor]:
    tape, positions, recorded = record(outputs)
    lowered = _lowering(name, tape, positions)
    if len(lowered) == 1:
        raise TraceError(lowered[0])
    program, bindings, orders, extents = lowered
    dtype = nodes.common_dtype(outputs)
    if any(not node.floating and node.dtype is not torch.bool for node in outputs):
        dtype = torch.float64  # holds integers exactly
    elif dtype is None or dtype is torch.bool:
        dtype = torch.get_default_dtype()
    tensors = {}
    for i, (key, position, item, order) in enumerate(bindings):
        tensors[key] = _bound(recorded[position], item, order, program[2][i][3], dtype)
    results = []
    for i, result in enumerate(run(program, graph, tensors, dtype, extents)):
        if list(orders[i]) != sorted(orders[i]):
            result = result.permute(0, *[1 + axis for axis in orders[i]])
        if result.shape[1:] != outputs[i].shape:
            result = result.reshape(result.shape[0], *outputs[i].shape)
        results.append(result if outputs[i].dtype in (None, dtype) else result.to(outputs[i].dtype))
    return results


def _exact_type(integers: torch.Tensor) -> torch.dtype:
    """Kernels compute in floating point. Labels and counts are exact in float32; ids and timestamps need float64."""
    if integers.dtype is torch.bool or integers.numel() == 0:
        return torch.float32
    if torch.compiler.is_compiling():
        return torch.float64
    if not integers.is_cpu:  # where the host would have to wait for the largest
        torch._assert_async((integers.long().abs() <= 2**53).all(), "arithmetic on integers beyond 2^53")
        return torch.float64
    largest = max(abs(int(bound)) for bound in integers.aminmax())
    if largest > 2**53:
        raise TraceError("arithmetic on integers beyond 2^53")
    return torch.float32 if largest <= 2**12 else torch.float64


def _bound(node: Node, item: tuple[int, ...], order: tuple[int, ...], integer: bool, dtype: torch.dtype) -> Any:
    if node.op == "number":
        return Scalar(node.data)
    tensor = node.data
    if not (integer or tensor.is_floating_point()):
        tensor = tensor.to(torch.promote_types(dtype, _exact_type(tensor)))
    items = tuple(tensor.shape[: node.domain != "param"])
    if list(node.shape) != list(item):
        tensor = tensor.reshape((*items, *item))
    if list(order) != sorted(order):
        tensor = tensor.permute(*range(len(items)), *[len(items) + axis for axis in order])
    return tensor
