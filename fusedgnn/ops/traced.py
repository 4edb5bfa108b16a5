"""Run the user's own function of each edge as a fused kernel."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusedgnn import compat
from fusedgnn.capture import stack
from fusedgnn.capture.lazy import Lazy, real
from fusedgnn.capture.options import Options
from fusedgnn.capture.recorder import Recorder
from fusedgnn.capture.regime import Regime
from fusedgnn.capture.symbols import Symbol, Symbols
from fusedgnn.capture.watcher import Watcher
from fusedgnn.graph import Graph
from fusedgnn.ops.plans import evaluate_pinned
from fusedgnn.ops.regions import Regions
from fusedgnn.ops.run import check_choice, check_graph
from fusedgnn.program.functions import REDUCERS
from fusedgnn.tape.form import ENDS, TraceError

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
    several = []

    def aggregated(function: Function) -> list[Any]:
        results = message(**_arguments(message, data, function))
        several.append(isinstance(results, (tuple, list)))
        results = list(results) if several[0] else [results]
        reducers = [reduce] * len(results) if isinstance(reduce, str) else list(reduce)
        if len(reducers) != len(results):
            raise ValueError(f"reduce names {len(reducers)} reducers, but message returns {len(results)} values")
        for reducer in reducers:
            check_choice("reduce", reducer, (*REDUCERS, "none"))
        return [apply("fg.aggregate", function.per_edge(result), reducers[i]) for i, result in enumerate(results)]

    outputs = Function(graph, "propagate").run(aggregated)
    return tuple(outputs) if several[0] else outputs[0]


def softmax(score: Any) -> Any:
    """Inside a function given to `propagate` or `fusedmm`: normalise `score` over each target's edges."""
    if not isinstance(score, (Lazy, Symbol)):
        raise ValueError("softmax works on the traced values inside a message function; elsewhere use edge_softmax")
    return apply("fg.softmax", score)


def apply(name: str, *args: Any) -> Any:
    """An operation that only the table has. One of the arguments is a stand-in."""
    return [arg for arg in args if isinstance(arg, (Lazy, Symbol))][0].recorder.call(name, None, args, {})  # noqa: RUF015


class Function:
    """One call of a function of each edge. Neither the compiler nor a transform can follow lazy tensors."""

    def __init__(self, graph: Graph, name: str) -> None:
        self.graph, self.name = graph, name
        self.counts = {"source": graph.num_sources, "target": graph.num_targets, "edge": graph.num_edges}
        self.is_eager = compat.is_plain_eager() and compat.CAN_CAPTURE
        self.recorder: Any = None

    def run(self, body: Callable[["Function"], list[Any]]) -> list[Any]:
        """The tensors of the values that `body` returns."""
        if not self.is_eager:
            self.recorder = Symbols(self.counts, self.graph.device)
            positions = tuple([symbol.position for symbol in self.recorder.run(body, self)])
            return evaluate_pinned(self.graph, self.name, positions, self.recorder.inputs)
        if (outer := stack.active()) is not None:
            return outer.beside(self.run, body)
        self.recorder = Recorder(Regions(Options()), Regime(), sys._getframe(), strict=False)
        self._edges = self.recorder.edge_set(self.graph.num_edges, self.graph.device)
        self.recorder.layer = self.name, self._edges
        self._ends = dict(zip(ENDS, self.recorder.indices.ends_of(self.graph), strict=True))
        return Watcher(self.recorder).run(body, (self,), {})

    def per_edge(self, value: Any) -> Any:
        if isinstance(value, (Lazy, Symbol)) and value.recorder is self.recorder:
            return value
        if isinstance(value, torch.Tensor) and value.dim() > 0 and value.shape[0] == self.counts["edge"]:
            return self.operand("the result", value, "edge")
        raise TraceError(f"the function must return a value per edge, not {type(value).__name__}")

    def operand(self, name: str, tensor: Any, domain: str) -> Any:
        if not self.is_eager:
            return self.recorder.call("fg.input", None, (self._checked(name, tensor, domain), domain), {})
        with stack.suspended():
            copy = self.recorder.operands.copy(real(self._checked(name, tensor, domain)))
            if domain == "edge":
                return self.recorder.adopt(self._edges, copy)
            return self.recorder.gather(self._edges, copy, self._ends[domain])

    def _checked(self, name: str, tensor: Any, domain: str) -> torch.Tensor:
        count, is_tensor = self.counts[domain], isinstance(tensor, torch.Tensor)
        if not is_tensor or tensor.dim() == 0 or tensor.shape[0] != count:
            found = f"has shape {list(tensor.shape)}" if is_tensor else f"is {type(tensor).__name__}"
            raise ValueError(f"{name} must be a tensor with {count} rows, one for each {domain}, but {found}")
        if tensor.device != self.graph.device:
            raise ValueError(f"{name} is on {tensor.device}, but the graph is on {self.graph.device}")
        if tensor.layout is not torch.strided:
            raise TraceError(f"a {tensor.dtype} tensor in layout {tensor.layout} cannot be an operand")
        return tensor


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


def _arguments(message: Callable[..., Any], data: dict[str, Any], function: Function) -> dict[str, Any]:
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
        arguments[name] = function.operand(key, value, domain) if is_data else value
    if unused:
        raise ValueError(f"message has no argument for {', '.join(unused)}")
    return arguments
