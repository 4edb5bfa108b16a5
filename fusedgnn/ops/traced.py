"""Run the user's own function of each edge as a fused kernel."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fusedgnn.backends.log import record
from fusedgnn.capture.lazy import Lazy
from fusedgnn.capture.recording import Recording
from fusedgnn.capture.symbols import Symbol, Symbols
from fusedgnn.compat import is_plain_eager
from fusedgnn.graph import Graph
from fusedgnn.ops.plans import evaluate, evaluate_pinned
from fusedgnn.ops.run import check_choice, check_graph
from fusedgnn.program.functions import REDUCERS
from fusedgnn.tape.form import TraceError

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
    recorder = new_recorder(graph, "propagate")
    results = recorder.run(message, _arguments(message, data, recorder))
    several = isinstance(results, (tuple, list))
    results = list(results) if several else [results]
    reducers = [reduce] * len(results) if isinstance(reduce, str) else list(reduce)
    if len(reducers) != len(results):
        raise ValueError(f"reduce names {len(reducers)} reducers, but message returns {len(results)} values")
    for i, reducer in enumerate(reducers):
        check_choice("reduce", reducer, (*REDUCERS, "none"))
        results[i] = apply("fg.aggregate", per_edge(results[i], recorder), reducer)
    outputs = recorder.finish(results)
    return tuple(outputs) if several else outputs[0]


def softmax(score: Any) -> Any:
    """Inside a function given to `propagate` or `fusedmm`: normalise `score` over each target's edges."""
    if not isinstance(score, (Lazy, Symbol)):
        raise ValueError("softmax works on the traced values inside a message function; elsewhere use edge_softmax")
    return apply("fg.softmax", score)


def apply(name: str, *args: Any) -> Any:
    """An operation that only the table has. One of the arguments is a stand-in."""
    return [arg for arg in args if isinstance(arg, (Lazy, Symbol))][0].recorder.call(name, None, args, {})  # noqa: RUF015


def counts_of(graph: Graph) -> dict[str, int]:
    return {"source": graph.num_sources, "target": graph.num_targets, "edge": graph.num_edges}


def new_recorder(graph: Graph, name: str) -> Any:
    if not is_plain_eager():
        return Symbols(counts_of(graph), graph.device, partial(evaluate_pinned, graph, name))
    recording = Recording(counts_of(graph), graph.device, partial(evaluate, graph, name), strict=False)
    recording.on_stop = partial(record, name, "torch")
    return recording


def per_edge(value: Any, recorder: Any) -> Any:
    if isinstance(value, (Lazy, Symbol)) and value.recorder is recorder:
        return value
    if isinstance(value, torch.Tensor) and value.dim() > 0 and value.shape[0] == recorder.counts["edge"]:
        return operand("the result", value, "edge", recorder)
    raise TraceError(f"the function must return a value per edge, not {type(value).__name__}")


def operand(name: str, tensor: Any, domain: str, recorder: Any) -> Any:
    count = recorder.counts[domain]
    if not isinstance(tensor, torch.Tensor) or tensor.dim() == 0 or tensor.shape[0] != count:
        found = f"has shape {list(tensor.shape)}" if isinstance(tensor, torch.Tensor) else f"is {type(tensor).__name__}"
        raise ValueError(f"{name} must be a tensor with {count} rows, one for each {domain}, but {found}")
    if tensor.device != recorder.device:
        raise ValueError(f"{name} is on {tensor.device}, but the graph is on {recorder.device}")
    return recorder.argument("fg.input", tensor, domain)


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


def _arguments(message: Callable[..., Any], data: dict[str, Any], recorder: Any) -> dict[str, Any]:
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
        arguments[name] = operand(key, value, domain, recorder) if is_data else value
    if unused:
        raise ValueError(f"message has no argument for {', '.join(unused)}")
    return arguments
