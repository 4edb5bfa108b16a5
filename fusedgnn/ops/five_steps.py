"""FusedMM: a message in five steps, each a name or a Python function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fusedgnn.graph import Graph
from fusedgnn.graph.subset import checked_rows, select_rows
from fusedgnn.ops.named import edge_weight
from fusedgnn.ops.run import Scalar, check_choice, check_graph, check_tensor, run, signature
from fusedgnn.ops.traced import Function, apply, parameters
from fusedgnn.program import catalogue
from fusedgnn.program import fusedmm as steps
from fusedgnn.program.functions import REDUCERS

Step = str | Callable[..., Any] | None
_SKIPPED = {"vop": "second", "rop": "none", "sop": "none", "mop": "copy"}


def fusedmm(
    graph: Graph,
    x: torch.Tensor,
    y: torch.Tensor,
    vop: Step = "mul",
    rop: Step = "sum",
    sop: Step = "sigmoid",
    mop: Step = "mul",
    aop: str | Callable[..., Any] = "sum",
    weight: torch.Tensor | None = None,
    rows: Any = None,
    *,
    scale: float = 1.0,
) -> torch.Tensor:
    """For each edge, `t = vop(x, y)` and `h = sop(rop(t))`; `aop` reduces `weight * mop(h, y)` over a target's edges.

    Args:
        x: [targets, width].
        y: [sources, width].
        vop: "first", "second" (or None), "add", "sub", "mul", "max", "min"; a function of (x, y); or a function
            or module of one argument, which gets them concatenated.
        rop: None, "sum", "product", "norm", "squared_norm", or a function of t.
        sop: None, "scale" (times `scale`), "sigmoid", "tanh", "exp", "relu" and so on, or a function.
        mop: "copy" (or None) for h, "mul" for h * y, "scale" for h * t, "add" for h + y; or a function of (h, y)
            or of (h, y, t).
        aop: "sum", "mean", "max", "min", or a function that gives the sum, product, maximum or minimum of two values.
        weight: [edges]. The default is the graph's own, if it came from a sparse matrix, else 1.
        rows: Ids or a mask of the targets to compute, as a mini-batch; the result has a row for each. The other
            arguments stay those of the whole graph.
    """
    check_graph(graph)
    for name, tensor, count in (("x", x, graph.num_targets), ("y", y, graph.num_sources)):
        check_tensor(name, tensor, graph)
        if tensor.dim() != 2 or tensor.shape[0] != count:
            raise ValueError(f"{name} must have shape [{count}, width], not {list(tensor.shape)}")
    weight = edge_weight(graph, weight, y.dtype)
    if weight is not None and weight.shape != (graph.num_edges,):
        raise ValueError(f"weight must have shape [{graph.num_edges}], not {list(weight.shape)}")
    chosen = (_step("vop", vop), _step("rop", rop), _step("sop", sop), _step("mop", mop))
    if not callable(aop):
        check_choice("aop", aop, REDUCERS)
    named = all(isinstance(step, str) for step in (*chosen, aop))

    if rows is not None:
        rows = checked_rows(rows, graph)
        subset = select_rows(graph, rows)
        # With as many edges in another order, a per-edge tensor that a step closes over would seem to fit.
        if subset is not None and subset[0].num_edges != graph.num_edges:
            graph, edges = subset
            x, weight, rows = x[rows], None if weight is None else weight[edges], None
    if named:
        program = signature(catalogue.fusedmm, chosen, aop, weight is not None)
        (out,) = run(program, graph, {"x": x, "y": y, "weight": weight, "scale": Scalar(scale)})
        out = out[:, None] if out.dim() == 1 else out
    else:
        out = _traced(graph, chosen, aop, x, y, weight, scale)
    return out if rows is None else out[rows]


def _step(name: str, step: Step) -> steps.Step:
    if step is None:
        return _SKIPPED[name]
    if not callable(step):
        check_choice(name, step, steps.CHOICES[name])
    return step


def _traced(graph: Graph, chosen: Any, aop: Any, x: Any, y: Any, weight: Any, scale: float) -> torch.Tensor:
    call = Function(graph, "fusedmm")

    def adapted(position: int, function: Any) -> Any:
        def step(*args: Any) -> Any:
            values = [arg.clone() for arg in args]  # the function may write to them
            if position == 0 and _required(function) == 1:
                values = [torch.cat(values, -1)]
            result = call.per_edge(function(*(values[:2] if _required(function) != 3 else values)))
            return result if result.dim() > 1 else result[:, None]

        return step if callable(function) else function

    def fold(kind: str, value: Any) -> Any:
        return getattr(value, kind)(-1, keepdim=True)

    def aggregated(_: Function) -> list[Any]:
        target, source = call.operand("x", x, "target"), call.operand("y", y, "source")
        four: Any = tuple([adapted(i, step) for i, step in enumerate(chosen)])
        message = steps.message(four, target, source, scale, partial(apply, "fg.call"), fold)
        if weight is not None:
            message = message * call.operand("weight", weight, "edge")
        if not callable(aop):
            return [apply("fg.aggregate", message, aop)]
        pair = [apply("fg.distinct", source, number) for number in (1, 2)]
        return [apply("fg.combine", message, call.per_edge(aop(*[each.clone() for each in pair])), *pair)]

    return call.run(aggregated)[0]


def _required(function: Any) -> int | None:
    if not isinstance(function, torch.nn.Module) and not hasattr(function, "__code__"):
        return None  # built in, with no signature to read
    return sum(parameters(function).values())
