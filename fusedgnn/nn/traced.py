"""Fuse any `MessagePassing` layer, by running its own `message`, `aggregate` and `edge_update` on lazy tensors."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.aggr import MultiAggregation
from torch_geometric.utils import is_sparse

from fusedgnn.backends.log import record
from fusedgnn.graph import Graph
from fusedgnn.nn.layer import DRIVERS, has_kernels, interception, is_pygs
from fusedgnn.nn.modules import reducers_of
from fusedgnn.ops import spmm
from fusedgnn.ops.run import FLOATS
from fusedgnn.ops.traced import new_trace
from fusedgnn.tracing.lazy import Lazy, Recording, Restart

_ENDS = {"_j": "source", "_i": "target"}
_REMEMBERED_CALLS = 64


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
    """A layer's `propagate` or `edge_updater`. It is an object, not a bound method, so that it survives pickling."""

    def __init__(self, layer: Any, name: str) -> None:
        self.layer = layer
        self.name = name
        # For each kind of call, what kept it from fusing, if anything. Such calls are not traced again.
        self._obstacles: dict[tuple[Any, ...], str] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_obstacles": {}}

    def __call__(self, edge_index: Any, size: Any = None, **kwargs: Any) -> Any:
        layer = self.layer
        if torch.compiler.is_compiling():
            return getattr(type(layer), self.name)(layer, edge_index, size=size, **kwargs)
        kind = (layer.training, type(edge_index), *((name, _kind_of(value)) for name, value in kwargs.items()))
        reason = self._obstacles.get(kind) or self._obstacle(edge_index)
        if not reason:
            if len(self._obstacles) > _REMEMBERED_CALLS:
                self._obstacles.clear()
            undo = _warn_of_repeat if kind in self._obstacles else _snapshot(layer)
            try:
                result, self._obstacles[kind] = self._run(edge_index, size, kwargs)
            except _Unfit as unfit:
                reason = str(unfit)
            except Restart as restart:
                reason = self._obstacles[kind] = str(restart)
                undo()
            else:
                if self._obstacles[kind]:
                    record(type(layer).__name__, "pyg", self._obstacles[kind])
                return result
        record(type(layer).__name__, "pyg", reason)
        return getattr(type(layer), self.name)(layer, edge_index, size=size, **kwargs)

    def _obstacle(self, edge_index: Any) -> str:
        layer = self.layer
        if not is_pygs(self.name, getattr(type(layer), self.name)):
            return f"{self.name} is overridden"
        if torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
            return "a transform or torch.jit.trace is at work"
        if self.name == "propagate" and layer.fuse and is_sparse(edge_index):
            return "the layer has its own message_and_aggregate for sparse matrices"
        return interception(layer)

    def _run(self, edge_index: Any, size: Any, kwargs: dict[str, Any]) -> tuple[Any, str]:
        """The result, and what stopped fusion."""
        layer, propagates = self.layer, self.name == "propagate"
        given = _collected(layer, self.name, edge_index, size, kwargs)
        graph = _graph_of(layer, given)
        reducer, x_j = _plain_reducer(layer) if propagates else None, given.get("x_j")
        if reducer and _is_stock(layer, "message") and type(x_j) is _Gather and _is_matrix_of_floats(x_j.tensor):
            result, stopped = spmm(graph, x_j.tensor, None, reducer), ""  # nothing to trace
        else:
            recording = Recording(new_trace(graph, type(layer).__name__, strict=True))
            try:
                result = recording.finish(_edge_stages(layer, propagates, reducer, _Arguments(layer, recording, given)))
            finally:
                recording.close()
            stopped = recording.stopped
        if propagates:
            arguments = layer.inspector.collect_param_data("update", given)
            result = layer.update(result, **{name: _real_argument(name, v, given) for name, v in arguments.items()})
        return result, stopped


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
    gathered = [value.tensor for value in given.values() if type(value) is _Gather]
    if not has_kernels(sources) or not all(_is_dense_beside(tensor, sources) for tensor in gathered):
        raise _Unfit("the graph or the features are not dense tensors on the CPU or on one CUDA device")
    if any(type(tensor) not in (Tensor, torch.nn.Parameter) for tensor in gathered):
        raise _Unfit("the features are of a subclass of Tensor")
    if any(layer.node_dim not in (0, -tensor.dim()) for tensor in gathered):
        raise _Unfit("the nodes are not the features' first dimension")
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
    return method not in vars(layer) and getattr(type(layer), method) is getattr(MessagePassing, method)


def _plain_reducer(layer: Any) -> str | None:
    """A lone sum, mean, max or min. Tracing it gives the same program, but takes longer than a small kernel."""
    reducers = reducers_of(layer.aggr_module) if _is_stock(layer, "aggregate") else ()
    return reducers[0] if len(reducers) == 1 and not isinstance(layer.aggr_module, MultiAggregation) else None


def _is_matrix_of_floats(tensor: Tensor) -> bool:
    return tensor.dim() == 2 and tensor.dtype in FLOATS


class _Arguments(NamedTuple):
    """Makes each stage's arguments as it is called, so that a lazy tensor that outlives them was kept by the layer."""

    layer: Any
    recording: Recording
    given: dict[str, Any]

    def of(self, stage: str) -> dict[str, Any]:
        wanted = self.layer.inspector.collect_param_data(stage, self.given)
        if "ptr" in wanted and ("index" in wanted or "edge_index_i" in wanted):
            wanted["ptr"] = None  # the ids say the same, and can be traced
        return {name: self._lazy(name, value) for name, value in wanted.items()}

    def _lazy(self, name: str, value: Any) -> Any:
        recording, end = self.recording, "_j" if name.endswith("_j") else "_i"
        if type(value) is _Gather:
            return recording.gathered(value.tensor, _plain(self.given[f"edge_index{end}"]), _ENDS[end])
        if name in ("index", "edge_index_i", "edge_index_j"):
            return recording.ids(_plain(value), _ENDS[end])
        plain = type(value) in (Tensor, torch.nn.Parameter) and _is_dense_beside(value, self.given["edge_index_i"])
        per_edge = plain and name != "edge_index" and value.shape[:1] == (recording.trace.counts["edge"],)
        return recording.per_edge(value) if per_edge and not value.is_complex() else value


def _edge_stages(layer: Any, propagates: bool, reducer: str | None, arguments: _Arguments) -> Any:
    if not propagates:
        return layer.edge_update(**arguments.of("edge_update"))
    messages = layer.message(**arguments.of("message"))
    if reducer and type(messages) is Lazy and layer.node_dim in (0, -1 - len(messages.cell.node.shape)):
        reduced = arguments.recording.reduced(messages, reducer, partial(_stock_aggregate, layer, arguments.given))
        if reduced is not None:
            return reduced
    return layer.aggregate(messages, **arguments.of("aggregate"))


def _stock_aggregate(layer: Any, given: dict[str, Any], messages: Tensor) -> Tensor:
    return layer.aggregate(messages, **layer.inspector.collect_param_data("aggregate", given))


def _real_argument(name: str, value: Any, given: dict[str, Any]) -> Any:
    return value.tensor.index_select(0, given[f"edge_index{name[-2:]}"]) if type(value) is _Gather else value


def _snapshot(layer: Any) -> Callable[[], None]:
    """A function that undoes the side effects of an abandoned run on the layer, and on the random generators."""
    states = [state for module in layer.modules() for state in (vars(module), module._buffers)]
    values = [(state, name, value) for state in states for name, value in state.items()]
    lists = [(value, copy.copy(value)) for _, _, value in values if type(value) is list]
    tensors = [
        (v, v.clone()) for _, _, v in values if type(v) is Tensor and v.layout is torch.strided and v.grad_fn is None
    ]
    generators = [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]
    random = [generator.get_state() for generator in generators]

    def undo() -> None:
        for state, name, value in values:
            state[name] = value
        for items, earlier in lists:
            items[:] = earlier
        for tensor, content in tensors:
            if not torch.equal(tensor, content):
                tensor.detach().copy_(content.detach())
        for generator, drawn in zip(generators, random, strict=True):
            generator.set_state(drawn)

    return undo


def _warn_of_repeat() -> None:
    warnings.warn(
        "a layer could not be fused after all, so its message ran twice in this call", RuntimeWarning, stacklevel=2
    )


def _reattach(layer: Any, args: Any) -> None:
    """Toggling `explain` or `decomposed_layers` overwrites `propagate`, and a shallow copy shares its original's."""
    if torch.compiler.is_compiling():
        return
    for name in DRIVERS:
        driver = vars(layer).get(name)
        if type(driver) is TracedDriver:
            stale = driver.layer is not layer
        else:
            stale = (driver is None or is_pygs(name, driver)) and not layer._explain and layer.decomposed_layers == 1
        if stale:
            vars(layer)[name] = TracedDriver(layer, name)


def attach(layer: Any) -> None:
    if _reattach not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(_reattach)
    _reattach(layer, ())


def detach(layer: Any) -> None:
    for key in [key for key, hook in layer._forward_pre_hooks.items() if hook is _reattach]:
        del layer._forward_pre_hooks[key]
    for name in DRIVERS:
        if type(vars(layer).get(name)) is TracedDriver:
            del vars(layer)[name]
