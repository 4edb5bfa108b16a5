"""Any `MessagePassing` layer in blocks: capture records its `message`, and the tape runs on a recorded graph."""

from functools import partial
from typing import Any

from torch import Tensor

from fusedgnn.capture.lazy import Lazy, mapped, real
from fusedgnn.capture.options import Options
from fusedgnn.capture.recorder import Recorder
from fusedgnn.capture.regime import Regime
from fusedgnn.graph import Graph, internal
from fusedgnn.nn.layer import interception
from fusedgnn.nn.modules import reducers_of
from fusedgnn.nn.opaque import OpaqueEdges, stage_arguments
from fusedgnn.ops.plans import evaluate
from fusedgnn.ops.regions import Regions
from fusedgnn.streaming.stand_ins import refuse
from fusedgnn.tape.form import ENDS
from fusedgnn.tape.nodes import aggregate, detach, stored

_ENDS = {"_j": 0, "_i": 1}
_OF_ALL_EDGES = ("index", "ptr", "edge_index", "edge_index_i", "edge_index_j", "adj_t")


class _Tiled(Regime, Regions):
    """For capture, stand-ins are real tensors. So what has no fused form runs on torch, a few edges at a time."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(Options(exact_dropout=False))  # so that dropout is refused before a whole mask is drawn
        self._graph = graph

    def is_plain(self, tensor: Any) -> bool:
        return type(tensor) is Lazy or super().is_plain(tensor)

    def graph(self, edges: Any, ends: Any) -> Graph:
        return self._graph

    def evaluate(self, graph: Graph, name: str, outputs: Any, inputs: Any, borrowed: Any) -> Any:
        return evaluate(graph, name, list(map(detach, outputs)), inputs)


def drive(name: str, layer: Any, driver: str, /, edge_index: Any, size: Any = None, **data: Any) -> Any:
    """Takes the place of the layer's `propagate` or `edge_updater`."""
    if not isinstance(edge_index, OpaqueEdges):
        refuse(name, "it propagates over other edges than those it was given")
    if reason := _obstacle(layer, driver):
        refuse(name, reason)
    graph, stages = edge_index.graph, stage_arguments(layer, driver)
    structure: Any = internal.structure(graph)
    (nodes := structure.nodes).check_size(size)
    data = dict.fromkeys(("size_i", "size_j", "dim_size"), graph.num_targets) | data
    recorder = Recorder(tiled := _Tiled(graph), tiled, None, strict=True)
    recorder.operands.copy = nodes.kept  # type: ignore[method-assign]
    edges, ends = recorder.edge_set(graph.num_edges, graph.device), recorder.indices.ends_of(graph)
    recorder.layer = type(layer).__name__, edges

    def per_edge(argument: str) -> Any:
        if argument[-2:] not in _ENDS or argument in ("size_i", "size_j"):
            value = data[argument]
            if not (isinstance(value, Tensor) and value.shape[:1] == (edges.count,)):
                return value
            rows = structure.per_edge.rows(argument, value)
            return recorder.adopt(edges, nodes.kept(rows)) if rows.is_floating_point() else rows
        end, value = _ENDS[argument[-2:]], data[argument[:-2]]
        value = value[end] if isinstance(value, tuple | list) else value
        if not isinstance(value, Tensor):
            return value
        if layer.node_dim % value.dim():
            refuse(name, "its nodes are not in dimension 0")
        table, gather = nodes.kept(nodes.rows(argument[:-2], value)), partial(internal.rows_at, graph, ENDS[end])
        return _run_by(recorder.gather(edges, table, ends[end]), gather) if table.is_floating_point() else gather(table)

    def called(stage: str, find: Any, *args: Any) -> Any:
        given = [key for key in stages[stage] if key in data or (key[-2:] in _ENDS and key[:-2] in data)]
        return getattr(layer, stage)(*args, **{key: find(key) for key in given})

    def aggregated(messages: Any, reducer: str) -> Tensor:
        result = aggregate(reducer, stored(0, messages.value.node))
        reduce = {"max": "amax", "min": "amin"}.get(reducer, reducer)
        total = recorder.scatter(messages, ends[1], reduce, 0.0, "", include_self=False, counts_ties=False)
        return _run_by(total, lambda rows: evaluate(graph, type(layer).__name__, [result], [rows])[0])

    if driver == "edge_updater":
        return mapped(Lazy, real, called("edge_update", per_edge))
    messages = called("message", per_edge)
    if not isinstance(messages, Tensor) or not messages.is_floating_point() or layer.node_dim % messages.dim():
        refuse(name, "its message is not one floating-point tensor with the edges in dimension 0")
    if not (isinstance(messages, Lazy) and recorder.owns(messages) and messages.value.node.domain in ("edge", *ENDS)):
        messages = recorder.adopt(edges, structure.per_edge.rows("the message", messages))
    parts = [aggregated(messages, reducer) for reducer in reducers_of(layer.aggr_module)]
    del messages  # capture stores what the code can still reach
    recorder.settle()
    parts = list(map(real, parts))
    return called("update", data.__getitem__, parts[0] if len(parts) == 1 else layer.aggr_module.combine(parts))


def _run_by(tensor: Lazy, function: Any) -> Lazy:
    """If its gather or scatter is left to torch, which would need all the ids, `function` takes the rows instead."""
    tensor.value.call.function = lambda rows, *_, **__: function(rows)
    return tensor


def _obstacle(layer: Any, driver: str) -> str:
    if layer.decomposed_layers > 1:
        return "decomposed_layers gives each call of message only some of the features"
    for stage, arguments in stage_arguments(layer, driver).items():
        if stage == "aggregate":
            if layer.aggregate.__qualname__ != "MessagePassing.aggregate" or not reducers_of(layer.aggr_module):
                return "its aggregation is not a plain sum, mean, max or min, or a list of those"
        elif taken := [key for key in arguments if key in _OF_ALL_EDGES or (stage == "update" and key[-2:] in _ENDS)]:
            return f"its {stage} takes `{taken[0]}`, and so may need all edges at once, as a softmax does"
    return interception(layer)
