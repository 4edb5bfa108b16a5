"""Fuse any `MessagePassing` layer: its `propagate` is an edge set whose ends are given."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.aggr import MultiAggregation
from torch_geometric.utils import is_sparse

from fusedgnn import compat
from fusedgnn.backends.selection import current_key
from fusedgnn.capture import dynamo, idle, outer, sparse, stack
from fusedgnn.capture.lazy import Lazy, found, real
from fusedgnn.capture.options import options_of
from fusedgnn.capture.starts import moved_back
from fusedgnn.capture.watcher import Watcher
from fusedgnn.graph import Graph
from fusedgnn.nn import entries, sums, watching
from fusedgnn.nn.edges import is_matrix
from fusedgnn.nn.layer import DRIVERS, has_kernels, interception, is_pygs, left_to_pyg
from fusedgnn.nn.modules import reducers_of, unpatched, weights_in
from fusedgnn.ops import spmm
from fusedgnn.ops.run import FLOATS
from fusedgnn.tape import costs
from fusedgnn.tape.form import TraceError
from fusedgnn.tape.nodes import edges_dim

_ENDS = ("_j", "_i")
_STOCK = {name: unpatched(MessagePassing, name) for name in ("aggregate", "update")}


class _Unfit(Exception):
    """This call is not for the layer's own route. None of the layer's code has run yet."""


class _Gather(NamedTuple):
    tensor: Tensor


class _Collector:
    """Stands in for the layer in PyG's own argument collection, and only notes what that would gather."""

    _set_size = MessagePassing._set_size

    def __init__(self, layer: Any) -> None:
        self.flow, self.node_dim = layer.flow, layer.node_dim

    def _lift(self, tensor: Tensor, edge_index: Any, dim: int) -> _Gather:
        return _Gather(real(tensor))


class TracedDriver(entries.Entry):
    """A layer's `propagate` or `edge_updater`. Where it cannot run the stages, PyG's code runs, and is watched."""

    @compat.passed_through
    def run(self, module: Any, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if (module._explain or module.decomposed_layers > 1) and is_pygs(self.name, method):
            method = getattr(MessagePassing, self.name)  # the generated one knows neither
        if torch.compiler.is_compiling():  # the graph of PyG's own code has the regions
            dynamo.fuse_this_graph()
            return method(module, *args, **kwargs)
        if self.name == "propagate" and (result := _summed(module, method, *args, **kwargs)) is not None:
            return result[0]
        if idle.is_aside():
            return method(module, *args, **kwargs)
        return watching.watch(options_of(module), partial(_drive, module, self.name, method), args, kwargs)


entries.KINDS.update(dict.fromkeys(DRIVERS, TracedDriver))


def _summed(layer: Any, stock: Any, /, edge_index: Any = None, size: Any = None, *more: Any, **data: Any) -> Any:
    """The result of a layer that is one sparse product, in a list. It is the same with a watcher and without."""
    factors = () if more or "message" in vars(layer) else sums.factors_of(type(layer).message, data)
    if not (factors and (reducer := _plain_reducer(layer)) and is_pygs("propagate", stock) and watching.may_watch()):
        return None
    if compat.dynamo_is_running() or found(Lazy, (edge_index, data)) or (factors[1:] and reducer in ("max", "min")):
        return None
    watcher = stack.active()
    with stack.suspended():
        if not isinstance(edge_index, Tensor) or is_matrix(edge_index) or _obstacle(layer, "propagate", edge_index):
            return None
        try:
            given = _collected(layer, "propagate", edge_index, size, data)
            x, *weights = map(given.__getitem__, factors)
            if not (
                _has_rows_of_floats(layer, x)
                and all(_is_worth_weighing(layer, x.tensor, each, edge_index) for each in weights)
            ):
                return None
            graph = _graph_of(layer, given)
        except _Unfit:
            return None
        product = partial(spmm, graph, x.tensor, weights[0] if weights else None, reducer)
        if watcher:
            watcher.starts.node_counts.add(graph.num_targets)
        result = watcher.beside(product) if watcher else product()
    return [_updated(layer, result, given)]


@compat.passed_through
def _drive(layer: Any, driver: str, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    watcher = stack.active()
    try:
        if watcher is None or compat.dynamo_is_running():
            raise _Unfit("a transform, a tracer or a torch function mode is at work")
        with stack.suspended():
            if not is_pygs(driver, stock):
                raise _Unfit("")  # the watcher tells what it finds
            call = _Call(watcher, layer, driver, *args, **kwargs)
    except _Unfit as unfit:
        if reason := str(unfit):
            left_to_pyg(layer, reason)
        if watcher and reason.startswith(_TORCH_IS_FASTER):
            return watcher.beside(stock, layer, *args, **kwargs)
    else:
        del args, kwargs
        return call.run()
    return stock(layer, *args, **kwargs)


_TORCH_IS_FASTER = "torch is faster"


class _Call:
    """The stages of one `propagate` or `edge_updater`, with PyG's own arguments for them."""

    def __init__(self, watcher: Watcher, layer: Any, driver: str, /, edge_index: Any, size: Any = None, **data: Any):
        self.watcher, self.layer, self.propagates = watcher, layer, driver == "propagate"
        if self.propagates and layer.fuse and sparse.has_matrix([edge_index]):
            raise _Unfit("")  # the watcher finds the product in message_and_aggregate
        is_list = type(edge_index) is Tensor and edge_index.layout is torch.strided and edge_index.dim() == 2
        if is_list and not self._pays(edge_index, data):
            raise _Unfit(costs.too_few(edge_index.shape[1]))
        if reason := _obstacle(layer, driver, edge_index):
            raise _Unfit(reason)
        self.given = _collected(layer, driver, edge_index, size, data)
        self.reducer, self.graph = _plain_reducer(layer) if self.propagates else None, _graph_of(layer, self.given)

    def _pays(self, edge_index: Tensor, data: dict[str, Any]) -> bool:
        """Only the CPU's kernels compete with torch, and only for speed. Asked first, since a no must be cheap."""
        layer, count = self.layer, edge_index.shape[1]
        if (
            costs.layer_always_pays(count)
            or self.watcher.recorder.ignores_sizes
            or current_key(edge_index.device) != "cpu"
        ):
            return True
        is_in_a_large_model = weights_in(self.watcher.starts.model) - weights_in(layer) >= costs.LARGE_MODEL
        if found(Lazy, data) and not is_in_a_large_model:
            return True
        gathered = []
        for name in layer._user_args if self.propagates else layer._edge_user_args:
            table = data.get(name[:-2]) if name[-2:] in _ENDS else None
            table = table[-(name[-2:] == "_i")] if isinstance(table, (tuple, list)) and table else table
            if isinstance(table, Tensor) and -table.dim() <= layer.node_dim < table.dim():
                gathered.append(table.numel() // max(table.shape[layer.node_dim], 1))
        # The weights on the edges are those that the methods for the nodes do not name.
        methods = type(layer).forward, type(layer).update
        named = {name for each in methods for name in getattr(getattr(each, "__code__", None), "co_names", ())}
        weights = weights_in(layer) - sum(map(weights_in, map(vars(layer)[compat.CHILDREN].get, named)))
        return costs.layer_pays(count, gathered, weights, is_in_a_large_model)

    def run(self) -> Any:
        starts, recorder = self.watcher.starts, self.watcher.recorder
        starts.node_counts.add(self.graph.num_targets)
        outer_tensors, outer_layer = dict(starts.per_edge), recorder.layer
        try:
            result = self._edge_stages()
        finally:
            recorder.layer = outer_layer
            starts.per_edge.clear()
            starts.per_edge.update(outer_tensors)
        if recorder.owns(result) and not recorder.holds_edges(self.edges):
            result = result if outer.may_wait(result.value) else real(result)
        return _updated(self.layer, result, self.given) if self.propagates else result

    def _edge_stages(self) -> Any:
        layer, recorder, graph = self.layer, self.watcher.recorder, self.graph
        with stack.suspended():
            self.edges = recorder.edge_set(graph.num_edges, graph.device)
            recorder.layer = type(layer).__name__, self.edges
            self.watcher.starts.note_graph(graph.num_edges)
            named = _plain(self.given["edge_index_j"]), _plain(self.given["edge_index_i"])
            self.ends = dict(zip(_ENDS, recorder.indices.ends_of(graph, named), strict=True))
        if not self.propagates:
            return layer.edge_update(**self._arguments("edge_update"))
        messages = layer.message(**self._arguments("message"))
        if self.reducer and recorder.owns(messages) and messages.value.edges is self.edges:
            node = messages.value.node
            at = edges_dim(node)
            if node.floating and node.domain not in ("row", "looped") and layer.node_dim in (at, at - messages.dim()):
                with stack.suspended(), suppress(TraceError):  # PyG's own scatter then tells why
                    reducer = {"max": "amax", "min": "amin"}.get(self.reducer, self.reducer)
                    rows = messages.movedim(at, 0) if at else messages
                    options = {"include_self": False, "counts_ties": False}
                    return moved_back(
                        recorder.scatter(rows, self.ends["_i"], reducer, 0.0, "scatter_add", **options), at
                    )
        return layer.aggregate(messages, **self._arguments("aggregate"))

    def _arguments(self, stage: str) -> dict[str, Any]:
        """Each stage gets its own, so that a lazy tensor that outlives the stage was kept by the layer."""
        wanted, recorder = self.layer.inspector.collect_param_data(stage, self.given), self.watcher.recorder
        if "ptr" in wanted and ("index" in wanted or "edge_index_i" in wanted):
            wanted["ptr"] = None  # the ids say the same, and can be recorded
        copies: dict[int, Tensor] = {}
        with stack.suspended():
            for name, value in wanted.items():
                if type(value) is _Gather and value.tensor.is_floating_point():
                    table, dim = value.tensor, self.layer.node_dim % value.tensor.dim()
                    if id(table) not in copies:
                        copies[id(table)] = recorder.operands.copy(table, dim)
                    try:
                        wanted[name] = moved_back(
                            recorder.gather(self.edges, copies[id(table)], self.ends[name[-2:]]), dim
                        )
                    except TraceError as error:
                        left_to_pyg(self.layer, str(error))
                        wanted[name] = _gathered(self.layer, self.given, name, value)
                elif name in ("index", "edge_index_i", "edge_index_j"):
                    wanted[name] = _plain(value)
                elif recorder.regime.is_plain(value) and value.is_floating_point():
                    if value.shape[:1] == (self.edges.count,) and value.device == self.edges.device:
                        self.watcher.starts.per_edge[id(value)] = value
                else:
                    wanted[name] = _gathered(self.layer, self.given, name, value)
        return wanted


def _gathered(layer: Any, given: dict[str, Any], name: str, value: Any) -> Any:
    if type(value) is not _Gather:
        return value
    return value.tensor.index_select(layer.node_dim, _plain(given[f"edge_index{name[-2:]}"]))


def _updated(layer: Any, result: Any, given: dict[str, Any]) -> Any:
    if _is_stock(layer, "update"):
        return result
    arguments = layer.inspector.collect_param_data("update", given)
    return layer.update(result, **{name: _gathered(layer, given, name, value) for name, value in arguments.items()})


def _obstacle(layer: Any, driver: str, edge_index: Any) -> str:
    dense = type(edge_index) is Tensor and edge_index.layout is torch.strided
    if driver == "propagate" and layer.fuse and not dense and is_sparse(edge_index):
        return "the layer has its own message_and_aggregate for sparse matrices"
    if driver == "propagate" and layer._decomposed_layers > 1:
        return "decomposed_layers gives each call of message only some of the features"
    return interception(layer)


def _collected(layer: Any, driver: str, edge_index: Any, size: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The stages' arguments. The code that PyG generates for a class differs in places from its general one."""
    generated = getattr(type(layer), driver) is not getattr(MessagePassing, driver)
    names = layer._user_args if driver == "propagate" else layer._edge_user_args
    if generated and layer.flow != "source_to_target":
        pairs = [kwargs.get(name[:-2]) for name in names if name[-2:] in _ENDS]
        if any(isinstance(pair, (tuple, list)) and pair[0] is not pair[-1] for pair in pairs):
            raise _Unfit("flow is reversed on a pair of different tensors")
    sizes = layer._check_input(edge_index, size if generated or driver == "propagate" else None)
    given: dict[str, Any] = MessagePassing._collect(_Collector(layer), names, edge_index, sizes, kwargs)
    if generated and given["edge_index"] is None:  # a matrix's values fill one argument only
        wanted = [name for name in ("edge_weight", "edge_attr", "edge_type") if name in names]
        for name in wanted:
            if name != wanted[0] or (name == "edge_attr" and getattr(given[name], "ndim", 0) == 1):
                given[name] = kwargs.get(name)
        if isinstance(edge_index, Tensor) and edge_index.layout is torch.sparse_csr:
            given["ptr"] = edge_index.crow_indices()
    return given


def _graph_of(layer: Any, given: dict[str, Any]) -> Graph:
    sources, targets = given["edge_index_j"], given["edge_index_i"]
    for tensor in [value.tensor for value in given.values() if type(value) is _Gather]:
        if not _is_dense_beside(tensor, sources):
            raise _Unfit("the graph and the features are not dense tensors on one device")
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_complex():
            raise _Unfit("the features are complex, or of a subclass of Tensor")
    if not has_kernels(sources):
        raise _Unfit("the graph is not on the CPU or a CUDA device")
    if given["dim_size"] is None:
        raise _Unfit("nothing gives the number of nodes")
    as_given = given["edge_index"] is not None and layer.flow == "source_to_target"
    try:
        edge_index = given["edge_index"] if as_given else torch.stack([_plain(sources), _plain(targets)])
        return Graph.from_edge_index(edge_index, size=(given["size_j"], given["size_i"]))
    except (IndexError, ValueError) as error:  # PyG raises its own, or may never read the ids in question
        raise _Unfit(error) from None


def _is_dense_beside(tensor: Tensor, ids: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.device == ids.device


def _plain(index: Any) -> Tensor:
    return index if type(index) is Tensor else index.as_tensor()


def _is_stock(layer: Any, method: str) -> bool:
    return method not in vars(layer) and getattr(type(layer), method) is _STOCK[method]


def _plain_reducer(layer: Any) -> str | None:
    """A lone sum, mean, max or min. Tracing it gives the same program, but takes longer than a small kernel."""
    reducers = reducers_of(layer.aggr_module) if _is_stock(layer, "aggregate") else ()
    return reducers[0] if len(reducers) == 1 and not isinstance(layer.aggr_module, MultiAggregation) else None


def _is_worth_weighing(layer: Any, x: Tensor, weight: Any, edge_index: Tensor) -> bool:
    count = edge_index.shape[1]
    fits = (
        isinstance(weight, Tensor) and _is_dense_beside(weight, x) and (weight.dtype, len(weight)) == (x.dtype, count)
    )
    ignores_sizes = options_of(layer).prefer != "speed" or current_key(x.device) != "cpu"
    return fits and (ignores_sizes or costs.weighted_sum_pays(count, math.prod(x.shape[:-2]) * x.shape[-1]))


def _has_rows_of_floats(layer: Any, x: Any) -> bool:
    return (
        type(x) is _Gather
        and x.tensor.dim() > 1
        and layer.node_dim in (-2, x.tensor.dim() - 2)
        and x.tensor.dtype in FLOATS
    )


def _reattach(layer: Any, args: Any) -> None:
    """Toggling `explain` or `decomposed_layers` overwrites `propagate`."""
    if torch.compiler.is_compiling():
        return
    for name in DRIVERS:
        driver = vars(layer).get(name)
        if driver is None or (type(driver) is not TracedDriver and is_pygs(name, driver)):
            vars(layer).pop(name, None)
            entries.attach(layer, {name: TracedDriver})


def ensure(layer: Any) -> bool:
    """Trace the call that is under way. False if the user has put a `propagate` of their own on the layer."""
    _reattach(layer, ())
    return type(vars(layer)["propagate"]) is TracedDriver


def attach(layer: Any) -> None:
    if _reattach not in compat.forward_hooks(layer)[0].values():
        layer.register_forward_pre_hook(_reattach)
    _reattach(layer, ())


def detach(layer: Any) -> None:
    hooks = compat.forward_hooks(layer)[0]
    for key in [key for key, hook in hooks.items() if hook is _reattach]:
        del hooks[key]
    is_ours = type(vars(layer).get("propagate")) is TracedDriver
    if is_ours and (layer._explain or layer.decomposed_layers > 1):  # as PyG's setters leave it
        layer.propagate = MessagePassing.propagate.__get__(layer)
