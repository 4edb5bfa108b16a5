"""Any `MessagePassing` layer in blocks: its `message` is recorded on edges, and replayed a few edges at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedgnn.capture.lazy import Lazy
from fusedgnn.nn.layer import interception
from fusedgnn.nn.modules import reducers_of
from fusedgnn.nn.opaque import OpaqueEdges, stage_arguments
from fusedgnn.program.expr import NEUTRAL
from fusedgnn.streaming.recording import Recording, refuse, value_of
from fusedgnn.streaming.reductions import Read, Reduction
from fusedgnn.streaming.tiles import EDGE_BYTES, Edges, Tiles
from fusedgnn.streaming.values import Given, RowWise, Value

_ENDS = {"_j": 0, "_i": 1}
_OF_ALL_EDGES = ("index", "ptr", "edge_index", "edge_index_i", "edge_index_j", "adj_t")


class AtEnd(Value):
    """For each edge, a node value at its source (0) or its target (1)."""

    def __init__(self, of_nodes: Value, end: int) -> None:
        super().__init__(of_nodes.zeros(0))
        self.of_nodes, self.end = of_nodes, end


class Aggregated(Reduction):
    """The sum, mean, max or min of each target's messages."""

    def __init__(self, index: Tensor, messages: Value, reducer: str) -> None:
        found, pending = set(), [messages]
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                pending += value.inputs
        self._steps = sorted(found, key=lambda value: value.serial)
        if not all(isinstance(value, AtEnd | Given | RowWise) for value in found):
            refuse("a message", "it mixes tensors that have a row per node with those that have one per edge")
        self._ends = [[v.of_nodes for v in self._steps if isinstance(v, AtEnd) and v.end == end] for end in (0, 1)]
        super().__init__(messages.zeros(0), [*self._ends[0], *self._ends[1]])
        self.index, self._reducer = index, reducer
        self._real = torch.promote_types(self.dtype, torch.float32)
        total_bytes = math.prod(self.item) * self._real.itemsize
        self.edge_bytes = EDGE_BYTES + 2 * sum(value.row_bytes for value in found) + total_bytes
        self.block_row_bytes = sum(value.row_bytes for value in self.inputs) + 2 * total_bytes + 24

    def block(self, first: int, size: int, nodes: int, tiles: Tiles, at_once: int, read: Read) -> Tensor:
        rows, kind = min(size, nodes - first), "sum" if self._reducer == "mean" else self._reducer
        total = torch.full((rows, *self.item), NEUTRAL[kind], dtype=self._real)
        counts, column = torch.zeros(rows, dtype=torch.int64), (-1, *[1] * len(self.item))
        targets = {value: read(value, first, first + rows) for value in self._ends[1]}
        for start in range(0, nodes, size):
            sources: dict[Value, Tensor] = {}
            for edges in tiles.edges(first, start, at_once):
                sources = sources or {value: read(value, start, min(start + size, nodes)) for value in self._ends[0]}
                messages, at = self._messages(edges, sources, targets).to(self._real), torch.from_numpy(edges.target)
                counts.index_add_(0, at, torch.ones_like(at))
                if kind == "sum":
                    total.index_add_(0, at, messages)
                else:
                    total.scatter_reduce_(0, at.view(column).expand_as(messages), messages, f"a{kind}")
                del messages
        if self._reducer == "mean":
            total /= counts.view(column)
        return total.masked_fill_(counts.view(column) == 0, 0).to(self.dtype)

    def _messages(self, edges: Edges, *ends: dict[Value, Tensor]) -> Tensor:
        known: dict[Value, Tensor] = {}
        for value in self._steps:
            if isinstance(value, RowWise):
                known[value] = value.compute([known[used] for used in value.inputs]).reshape(
                    len(edges.ids), *value.item
                )
            elif isinstance(value, AtEnd):
                known[value] = ends[value.end][value.of_nodes].index_select(0, torch.from_numpy(edges[value.end]))
            elif isinstance(value, Given):
                known[value] = value.tensor.index_select(0, torch.from_numpy(edges.ids))
        return known[self._steps[-1]]


def drive(
    name: str, layer: Any, driver: str, nodes: Recording, /, edge_index: Any, size: Any = None, **data: Any
) -> Any:
    """Takes the place of the layer's `propagate` or `edge_updater`."""
    if not isinstance(edge_index, OpaqueEdges):
        refuse(name, "it propagates over other edges than those it was given")
    if reason := _obstacle(layer, driver):
        refuse(name, reason)
    if any(count not in (None, nodes.count) for count in size or ()):
        raise ValueError(f"x has {nodes.count} rows, but the graph has {tuple(size)} sources and targets")
    index, stages = edge_index.graph, stage_arguments(layer, driver)
    edges = Recording(index.shape[1], nodes.constants)
    data = dict.fromkeys(("size_i", "size_j", "dim_size"), nodes.count) | data

    def per_edge(argument: str) -> Any:
        if argument[-2:] not in _ENDS or argument in ("size_i", "size_j"):
            value = data[argument]
            has_rows = isinstance(value, Tensor) and value.shape[:1] == (edges.count,)
            return edges.rows(argument, value) if has_rows else value
        end, value = _ENDS[argument[-2:]], data[argument[:-2]]
        value = value[end] if isinstance(value, tuple | list) else value
        if not isinstance(value, Tensor):
            return value
        if layer.node_dim % value.dim():
            refuse(name, "its nodes are not in dimension 0")
        return edges.stand_in(AtEnd(value_of(nodes.rows(argument[:-2], value)), end))

    def called(stage: str, find: Callable[[str], Any], *args: Any) -> Any:
        given = [key for key in stages[stage] if key in data or (key[-2:] in _ENDS and key[:-2] in data)]
        return getattr(layer, stage)(*args, **{key: find(key) for key in given})

    if driver == "edge_updater":
        return called("edge_update", per_edge)
    messages = called("message", per_edge)
    if not isinstance(messages, Tensor) or not messages.is_floating_point() or layer.node_dim % messages.dim():
        refuse(name, "its message is not one floating-point tensor with the edges in dimension 0")
    messages = messages if isinstance(messages, Lazy) else edges.rows("the message", messages)
    parts = [nodes.stand_in(Aggregated(index, value_of(messages), kind)) for kind in reducers_of(layer.aggr_module)]
    return called("update", data.__getitem__, parts[0] if len(parts) == 1 else layer.aggr_module.combine(parts))


def _obstacle(layer: Any, driver: str) -> str:
    if layer.flow != "source_to_target":
        return "its flow is reversed; flip edge_index instead"
    if layer.decomposed_layers > 1:
        return "decomposed_layers gives each call of message only some of the features"
    for stage, arguments in stage_arguments(layer, driver).items():
        if stage == "aggregate":
            if layer.aggregate.__qualname__ != "MessagePassing.aggregate" or not reducers_of(layer.aggr_module):
                return "its aggregation is not a plain sum, mean, max or min, or a list of those"
        elif taken := [key for key in arguments if key in _OF_ALL_EDGES or (stage == "update" and key[-2:] in _ENDS)]:
            return f"its {stage} takes `{taken[0]}`, and so may need all edges at once, as a softmax does"
    return interception(layer)
