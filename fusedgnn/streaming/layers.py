"""Run each convolution's fused `forward` on stand-ins, with a graph that records its programs."""

import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric import nn as pyg

from fusedgnn.capture import hooks
from fusedgnn.capture.lazy import Lazy
from fusedgnn.graph import Graph, internal
from fusedgnn.graph.graph import checked_index
from fusedgnn.nn.convert import _FUSED
from fusedgnn.nn.edges import is_matrix, pair
from fusedgnn.nn.entries import Entry
from fusedgnn.nn.layer import DRIVERS, FusedLayer, is_pygs
from fusedgnn.nn.modules import is_plain
from fusedgnn.nn.opaque import OpaqueEdges, overridden
from fusedgnn.nn.rgcn import Relational
from fusedgnn.streaming.messages import drive
from fusedgnn.streaming.programs import RecordedGraph, RecordedStructure
from fusedgnn.streaming.recipes import Supplied
from fusedgnn.streaming.reductions import LastLoop, Looped, NotLoops
from fusedgnn.streaming.stand_ins import StandIns, recipe_of, refuse

# A relational layer runs on graphs of its own, which it derives from all the edges at once.
_STREAMED = {stock: fused for stock, fused in _FUSED.items() if not issubclass(fused, Relational)}


class _Layers:
    """The calls of convolutions in one recording."""

    def __init__(self, nodes: StandIns) -> None:
        self.nodes, self._made = nodes, dict[Hashable, Any]()

    def once(self, key: Hashable, make: Callable[[], Any], keep: Any = None) -> Any:
        """`keep` is a tensor whose id is in the key, and must stay its own."""
        if key not in self._made:
            self._made[key] = make(), keep
        return self._made[key][0]

    def forward(self, name: str, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        twin = self._twin(name, layer)
        forward = partial(type(twin).forward, twin)
        given = inspect.signature(forward).bind(*args, **kwargs).arguments
        if given.get("return_attention_weights") is not None:
            refuse(name, "it returns its attention weights")
        source, target = pair(given["x"])
        if source is None or any(end is not None and end.dim() != 2 for end in (source, target)):
            refuse(name, "its features must have the shape [nodes, width]")
        ends = tuple(end if end is None else self.nodes.rows("x", end) for end in (source, target))
        given["x"] = ends[0] if isinstance(given["x"], Tensor) else ends
        self.nodes.check_size(given.pop("size", None))
        given["edge_index"] = self._graph(name, layer, given["edge_index"])
        given.update({key: self._per_edge(name, given[key]) for key in given.keys() & {"edge_weight", "edge_attr"}})
        lin = getattr(layer, "lin_edge", None)
        if lin is not None and not (is_plain(lin, allow_lazy=True) and lin.bias is None):
            _project_first(twin, given)
        return forward(**given)

    def own_forward(self, name: str, layer: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Of any other layer, which is recorded as far as `propagate`."""
        if isinstance(layer, (FusedLayer, *_FUSED)):
            names = ", ".join(cls.__name__ for cls in _STREAMED)
            refuse(name, f"of fusedgnn's, those that can are {names}, unchanged")
        if any(key in vars(cls) and not is_pygs(key, vars(cls)[key]) for cls in type(layer).__mro__ for key in DRIVERS):
            refuse(name, "its propagate is overridden")
        bound = inspect.signature(forward).bind(*args, **kwargs)
        given = bound.arguments
        if "edge_index" not in given:
            refuse(name, "its forward has no argument called edge_index")
        index = internal.index(graph := self._graph(name, layer, given["edge_index"]))
        reason = "it reads edge_index outside propagate, as for self-loops or degrees"
        given["edge_index"] = OpaqueEdges.of(graph, index.shape[1], f"{name} cannot run block by block: {reason}")
        for key, value in given.items():
            if key.startswith("edge_") and type(value) is Tensor and value.shape[:1] == index.shape[1:]:
                given[key] = self._per_edge(name, value)
        return forward(*bound.args, **bound.kwargs)

    def _twin(self, name: str, layer: Any) -> Any:
        """A fused layer with the same parameters, whose methods that would read all the edges record instead."""
        twin: Any = object.__new__(_FUSED.get(type(layer), type(layer)))
        vars(twin).update(vars(layer), cached=False)
        twin._not_loops, twin._joined, twin._with_loop_weights = self._not_loops, self._joined, self._with_loop_weights
        twin._for_pyg = lambda reason, *_, **__: refuse(name, reason)
        if (cache := getattr(layer, "_cached_edge_index", None)) is not None:
            twin._cached_edge_index = self._graph(name, layer, cache[0]), self._per_edge(name, cache[1])
        return twin

    def _not_loops(self, graph: Graph) -> Tensor:
        return StandIns(graph.num_edges, self.nodes).stand_in(NotLoops(torch.empty(0, dtype=torch.bool)))

    def _joined(self, graph: Graph, of_edges: Tensor, of_loops: Tensor) -> Tensor:
        of_loops = of_loops if isinstance(of_loops, Lazy) else of_loops.expand(self.nodes.count, -1)
        parts = recipe_of(of_edges), recipe_of(self.nodes.rows("fill_value", of_loops))
        return StandIns(graph.num_edges + self.nodes.count, self.nodes).stand_in(Looped(parts[0].zeros(0), parts))

    def _with_loop_weights(self, edges: Any, graph: Graph, weight: Tensor, fill: float) -> Tensor:
        index, data = internal.index(graph), recipe_of(weight)
        loops = self.nodes.stand_in(LastLoop(index, data, fill))
        return self.once((id(index), data, fill), lambda: self._joined(graph, weight, loops))

    def _graph(self, name: str, layer: Any, edges: Any) -> Graph:
        if layer.flow != "source_to_target":
            refuse(name, "its flow is reversed; flip edge_index instead")
        edges = edges.graph if isinstance(edges, OpaqueEdges) else edges  # from the layer that holds this one
        if isinstance(edges, Lazy) or is_matrix(edges):
            refuse(name, "its edges are not an edge_index or a Graph")
        weight = None
        if isinstance(edges, Graph):
            self.nodes.check_size((edges.num_sources, edges.num_targets))
            edges, weight = internal.index(edges), self._per_edge(name, edges.weight)
        index = self.nodes.kept(checked_index(edges))
        structure = self.once(id(edges), lambda: RecordedStructure(index, self.nodes), edges)
        return RecordedGraph(structure.index, (self.nodes.count,) * 2, structure, torch.device("cpu"), weight=weight)

    def _per_edge(self, name: str, data: Any) -> Any:
        if isinstance(data, Lazy) and not (isinstance(recipe_of(data), Supplied) and data.recorder.are_edges):
            refuse(name, "its edge data is computed from node features")
        if isinstance(data, Lazy) or not isinstance(data, Tensor) or not data.dim():  # for the layer to judge
            return data
        return self.once(("data", id(data)), lambda: StandIns(len(data), self.nodes).rows("edge data", data), data)


def _project_first(twin: Any, given: dict[str, Any]) -> None:
    """Call a `lin_edge` that is more than its weight on the edges' stand-in, and leave the layer the identity."""
    lin, width, features = twin.lin_edge, twin.heads * twin.out_channels, given.get("edge_attr")
    twin._obstacle = partial(FusedLayer._obstacle, twin)
    if features is not None:
        features = features[:, None] if features.dim() == 1 else features
        given["edge_attr"] = lin(features)
        twin._edge_projection = lambda rows: torch.eye(width, dtype=rows.dtype).view(twin.heads, -1, width)
        twin._loop_features = lambda graph, _: lin(type(twin)._loop_features(twin, graph, features))


@contextmanager
def recorded_layers(model: Module, nodes: StandIns) -> Iterator[None]:
    """Put the model in evaluation mode, and make its convolutions record themselves. Nothing else is watched."""
    calls, known = _Layers(nodes), {*_STREAMED, *_STREAMED.values()}
    with hooks.installed(), ExitStack() as undo:
        for path, layer in model.named_modules():
            entries = [key for key, each in vars(layer).items() if isinstance(each, Entry)]
            undo.callback(vars(layer).update, {key: vars(layer).pop(key) for key in entries})
            undo.callback(setattr, layer, "training", layer.training)
            if isinstance(layer, pyg.MessagePassing):
                name = type(layer).__name__ + (f" `{path}`" if path else "")
                if type(layer) in known and "forward" not in vars(layer):
                    methods: dict[str, Any] = {"forward": partial(calls.forward, name, layer)}
                else:
                    methods = {driver: partial(drive, name, layer, driver) for driver in DRIVERS}
                    methods["forward"] = partial(calls.own_forward, name, layer, layer.forward)
                undo.enter_context(overridden(layer, methods))
        model.eval()
        yield
