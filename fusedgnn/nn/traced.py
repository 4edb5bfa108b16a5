"""Fuse any `MessagePassing` layer, by running its own `message`, `aggregate` and `edge_update` on lazy tensors."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.aggr import MultiAggregation
from torch_geometric.utils import is_sparse

from fusedgnn.backends.log import Place, users_line
from fusedgnn.backends.selection import current_key
from fusedgnn.capture.lazy import Lazy
from fusedgnn.capture.recording import Recording
from fusedgnn.capture.watcher import current
from fusedgnn.graph import Graph
from fusedgnn.nn.compiling import fuse_this_graph
from fusedgnn.nn.layer import DRIVERS, has_kernels, interception, is_pygs, left_to_pyg, refuse_scripting
from fusedgnn.nn.modules import reducers_of, unpatched
from fusedgnn.ops import spmm
from fusedgnn.ops.plans import evaluate
from fusedgnn.ops.run import FLOATS
from fusedgnn.ops.traced import counts_of
from fusedgnn.tape.costs import batch_scale, torch_is_faster
from fusedgnn.tape.form import Node, TraceError
from fusedgnn.tape.nodes import edges_dim, home

_ENDS = {"_j": "source", "_i": "target"}
_REMEMBERED_CALLS = 64
_PREFERS_MEMORY = "_fusedgnn_prefers_memory"  # on the layer, since PyG may overwrite its drivers
_STOCK = {name: unpatched(MessagePassing, name) for name in ("message", "aggregate", "update")}


class _Unfit(Exception):
    """The arguments of this call are not for kernels. None of the layer's code has run yet."""


class _Gather(NamedTuple):
    tensor: Tensor


class _Collector:
    """Stands in for the layer in PyG's own argument collection, and only notes what that would gather."""

    _set_size = MessagePassing._set_size

    def __init__(self, layer: Any) -> None:
        self.flow, self.node_dim = layer.flow, layer.node_dim

    def _lift(self, tensor: Tensor, edge_index: Any, dim: int) -> _Gather:
        return _Gather(tensor)


class TracedDriver:
    """A layer's `propagate` or `edge_updater`. It is an object, not a bound method, so that it survives pickling.

    It refers to its layer weakly, since a cycle would keep the weights in memory after the model is deleted.
    """

    def __init__(self, layer: Any, name: str) -> None:
        self.layer = weakref.ref(layer)
        self.name = name
        # For each kind of call that could not be fused, why and where. Such calls are not recorded again.
        self._obstacles: dict[tuple[Any, ...], tuple[str, Place]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"layer": self.layer(), "name": self.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        TracedDriver.__init__(self, state["layer"], state["name"])

    def __call__(self, edge_index: Any, size: Any = None, **kwargs: Any) -> Any:
        layer = self.layer()
        if layer is None:
            raise ReferenceError(f"{self.name} is called after its layer was deleted; keep a reference to the layer")
        if torch.compiler.is_compiling():  # whose graph of PyG's own code has the regions
            fuse_this_graph()
            return self._stock(layer, edge_index, size, kwargs)
        if (watcher := current.watcher) is not None and not watcher.is_paused:
            if watcher.has_wide_value(kwargs):  # a region that began before this call goes on through PyG's own code
                return self._stock(layer, edge_index, size, kwargs)
            return watcher.beside(self, edge_index, size, **kwargs)
        reason, place = self._obstacle(layer, edge_index), None
        if not reason and self._obstacles:
            reason, place = self._obstacles.get(_kind_of_call(layer, edge_index, kwargs), ("", None))
        if not reason:
            try:
                return self._run(layer, edge_index, size, kwargs)
            except _Unfit as unfit:
                reason = str(unfit)
        left_to_pyg(layer, reason, place)
        return self._stock(layer, edge_index, size, kwargs)

    def _stock(self, layer: Any, edge_index: Any, size: Any, kwargs: dict[str, Any]) -> Any:
        stock = getattr(type(layer), self.name)
        if (layer._explain or layer.decomposed_layers > 1) and is_pygs(self.name, stock):
            stock = getattr(MessagePassing, self.name)  # the generated one knows neither
        return stock(layer, edge_index, size=size, **kwargs)

    def _obstacle(self, layer: Any, edge_index: Any) -> str:
        if not is_pygs(self.name, getattr(type(layer), self.name)):
            return f"{self.name} is overridden"
        if torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
            return "a transform or torch.jit.trace is at work"
        dense = type(edge_index) is Tensor and edge_index.layout is torch.strided
        if self.name == "propagate" and layer.fuse and not dense and is_sparse(edge_index):
            return "the layer has its own message_and_aggregate for sparse matrices"
        if self.name == "propagate" and layer._decomposed_layers > 1:
            return "decomposed_layers gives each call of message only some of the features"
        return interception(layer)

    def _run(self, layer: Any, edge_index: Any, size: Any, kwargs: dict[str, Any]) -> Any:
        propagates = self.name == "propagate"
        given = _collected(layer, self.name, edge_index, size, kwargs)
        graph = _graph_of(layer, given)
        reducer, x_j = _plain_reducer(layer) if propagates else None, given.get("x_j")
        if reducer and _is_stock(layer, "message") and type(x_j) is _Gather and _has_rows_of_floats(layer, x_j.tensor):
            result = spmm(graph, x_j.tensor, None, reducer)  # nothing to record
        else:
            compute = partial(_evaluate, layer, graph, _scale(layer, edge_index))
            recording = Recording(counts_of(graph), graph.device, compute, strict=True)
            recording.on_stop = partial(self._stopped, layer, edge_index, kwargs)
            (result,) = recording.finish(_edge_stages(layer, propagates, reducer, recording, given))
        if propagates and not _is_stock(layer, "update"):
            arguments = layer.inspector.collect_param_data("update", given)
            arguments = {name: _real_argument(name, v, layer.node_dim, given) for name, v in arguments.items()}
            result = layer.update(result, **arguments)
        return result

    def _stopped(self, layer: Any, edge_index: Any, kwargs: dict[str, Any], reason: str) -> None:
        if len(self._obstacles) > _REMEMBERED_CALLS:
            self._obstacles.clear()
        _, place = self._obstacles[_kind_of_call(layer, edge_index, kwargs)] = reason, users_line()
        left_to_pyg(layer, reason, place)


def _kind_of_call(layer: Any, edge_index: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    kinds = [(name, _kind_of(value)) for name, value in kwargs.items()]
    return layer.training, type(edge_index), _scale(layer, edge_index), *kinds


def _scale(layer: Any, edge_index: Any) -> int:
    """See `batch_scale`. Only the CPU's kernels compete with torch, and only for speed."""
    is_plain = type(edge_index) is Tensor and edge_index.is_cpu and edge_index.layout is torch.strided
    competes = is_plain and _PREFERS_MEMORY not in vars(layer) and current_key(edge_index.device) == "cpu"
    return batch_scale(edge_index.numel() // 2) if competes else 0


def _evaluate(layer: Any, graph: Graph, scale: int, outputs: Sequence[Node], inputs: list[Tensor]) -> list[Tensor]:
    if scale and torch_is_faster(tuple(outputs), scale):
        raise TraceError(f'torch is faster on up to {scale} edges; prefer="memory" fuses them too')
    return evaluate(graph, type(layer).__name__, outputs, inputs, _PREFERS_MEMORY in vars(layer))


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


def _kind_of(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(map(_kind_of, value))
    return (value.shape[1:], value.dtype) if isinstance(value, Tensor) else type(value)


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


def _has_rows_of_floats(layer: Any, tensor: Tensor) -> bool:
    return tensor.dim() == 2 and layer.node_dim % 2 == 0 and tensor.dtype in FLOATS


def _arguments(layer: Any, stage: str, recording: Recording, given: dict[str, Any]) -> dict[str, Any]:
    """Each stage gets its own, so that a lazy tensor that outlives the stage was kept by the layer."""
    wanted = layer.inspector.collect_param_data(stage, given)
    if "ptr" in wanted and ("index" in wanted or "edge_index_i" in wanted) and not recording.stopped:
        wanted["ptr"] = None  # the ids say the same, and can be recorded
    for name, value in wanted.items():
        end = "_j" if name.endswith("_j") else "_i"
        if type(value) is _Gather:
            index, dim = _plain(given[f"edge_index{end}"]), layer.node_dim % value.tensor.dim()
            wanted[name] = recording.argument("fg.input", value.tensor, _ENDS[end], index, dim)
        elif name in ("index", "edge_index_i", "edge_index_j"):
            wanted[name] = recording.argument("fg.ids", _plain(value), _ENDS[end])
        elif type(value) in (Tensor, torch.nn.Parameter) and name != "edge_index" and not value.is_complex():
            per_edge = value.shape[:1] == (recording.counts["edge"],) and _is_dense_beside(value, given["edge_index_i"])
            wanted[name] = recording.argument("fg.input", value, "edge") if per_edge else value
    return wanted


def _edge_stages(layer: Any, propagates: bool, reducer: str | None, recording: Recording, given: Any) -> list[Any]:
    """The result, in a list that holds the only reference to it."""
    stage = "message" if propagates else "edge_update"
    held = [recording.run(getattr(layer, stage), _arguments(layer, stage, recording, given))]
    if not propagates:
        return held
    if reducer and type(held[0]) is Lazy and held[0].recorder is recording and not recording.stopped:
        node = held[0].value.node
        at = edges_dim(node)
        if node.floating and home(node) == "edge" and layer.node_dim in (at, at - 1 - len(node.shape)):
            return [recording.call("fg.aggregate", partial(_stock_aggregate, layer, given), (held.pop(), reducer), {})]
    recording.settle(held)
    arguments = _arguments(layer, "aggregate", recording, given)
    return [recording.run(layer.aggregate, arguments, recording.argument_again(held.pop()))]


def _stock_aggregate(layer: Any, given: dict[str, Any], messages: Tensor, _reducer: str) -> Tensor:
    return layer.aggregate(messages, **layer.inspector.collect_param_data("aggregate", given))


def _real_argument(name: str, value: Any, dim: int, given: dict[str, Any]) -> Any:
    return value.tensor.index_select(dim, given[f"edge_index{name[-2:]}"]) if type(value) is _Gather else value


def _reattach(layer: Any, args: Any) -> None:
    """Toggling `explain` or `decomposed_layers` overwrites `propagate`, and a shallow copy shares its original's."""
    if torch.compiler.is_compiling():
        return
    for name in DRIVERS:
        driver = vars(layer).get(name)
        if driver.layer() is not layer if type(driver) is TracedDriver else driver is None or is_pygs(name, driver):
            vars(layer)[name] = TracedDriver(layer, name)


def ensure(layer: Any) -> bool:
    """Trace the call that is under way. False if the user has put a `propagate` of their own on the layer."""
    _reattach(layer, ())
    return type(vars(layer)["propagate"]) is TracedDriver


def attach(layer: Any, prefer: str) -> None:
    vars(layer).pop(_PREFERS_MEMORY, None)
    if prefer == "memory":
        vars(layer)[_PREFERS_MEMORY] = True
    if _reattach not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(_reattach)
    _reattach(layer, ())
    vars(layer)["__prepare_scriptable__"] = refuse_scripting


def detach(layer: Any) -> None:
    vars(layer).pop(_PREFERS_MEMORY, None)
    for key in [key for key, hook in layer._forward_pre_hooks.items() if hook is _reattach]:
        del layer._forward_pre_hooks[key]
    for name in DRIVERS:
        if type(vars(layer).get(name)) is TracedDriver:
            del vars(layer)[name]
            if name == "propagate" and (layer._explain or layer.decomposed_layers > 1):  # as PyG's setters leave it
                layer.propagate = MessagePassing.propagate.__get__(layer)
    if vars(layer).get("__prepare_scriptable__") is refuse_scripting:
        del vars(layer)["__prepare_scriptable__"]
