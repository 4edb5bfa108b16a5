"""What every fused layer shares: knowing when it must take PyG's own path, and aggregating."""

import copy
from collections.abc import Callable, Collection, Sequence
from functools import wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from fusedgnn import compat
from fusedgnn.backends.log import Place
from fusedgnn.capture import stack
from fusedgnn.capture.lazy import found
from fusedgnn.graph import Graph
from fusedgnn.nn.edges import Size, is_matrix, node_counts, ranks_of
from fusedgnn.nn.modules import reducers_of, unpatched
from fusedgnn.nn.stored import refuse_scripting  # noqa: F401  Pickles of version 1 look for it here.
from fusedgnn.ops.named import run_batched
from fusedgnn.ops.notes import note
from fusedgnn.ops.run import FLOATS, run, signature
from fusedgnn.program import layers
from fusedgnn.tape import costs

# PyG copies these modules' public names into the code that it generates for a layer.
__all__ = ["FusedLayer"]

_STAGES = ("message", "aggregate", "message_and_aggregate", "update", "edge_update")
DRIVERS = ("propagate", "edge_updater")  # PyG replaces these, class by class, with generated code
_METHODS = (*_STAGES, *DRIVERS)
_FORMER = "_fusedgnn_former"

if TYPE_CHECKING:
    from torch_geometric.nn import MessagePassing as _Mixin
else:
    from torch.nn import Module as _Mixin


def is_pygs(name: str, method: Any) -> bool:
    home = getattr(method, "__module__", None) or ""
    return name in DRIVERS and (home == MessagePassing.__module__ or home.endswith(f"_{name}"))


def left_to_pyg(layer: Any, reason: str, place: Place | None = None) -> None:
    note(type(layer).__name__, "pyg", reason, place, layer)


def _apart_from_the_watcher(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Its inputs become real. Watching it would only cost, unless it has a network that works on many nodes."""

    @wraps(forward)
    @compat.passed_through
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (watcher := stack.active()) is None:
            return forward(self, *args, **kwargs)
        with stack.suspended():
            given = found(Tensor, (*args, *kwargs.values()))
            watcher.beside(tuple, given)
            has_network = "nn" in vars(self)[compat.CHILDREN]
            if not (has_network and costs.is_worth_watching(max(map(Tensor.numel, given), default=0))):
                return forward(self, *args, **kwargs)
        return forward(self, *args, **kwargs)

    return call


@torch.compiler.assume_constant_result
def _exports_plain_torch() -> bool:
    is_ours = (watcher := stack.active()) is not None and watcher.recorder.regime.is_exported
    return torch.onnx.is_in_onnx_export() or (torch.compiler.is_exporting() and not is_ours)


def has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu or tensor.is_cuda


def interception(layer: Any) -> str:
    """What watches or changes the messages, and so needs PyG's path; empty if nothing does."""
    if layer._explain:
        return "the layer is in explain mode"
    if (
        layer._propagate_forward_pre_hooks
        or layer._propagate_forward_hooks
        or layer._message_forward_pre_hooks
        or layer._message_forward_hooks
        or layer._aggregate_forward_pre_hooks
        or layer._aggregate_forward_hooks
        or layer._message_and_aggregate_forward_pre_hooks
        or layer._message_and_aggregate_forward_hooks
        or layer._edge_update_forward_pre_hooks
        or layer._edge_update_forward_hooks
    ):
        return "the layer has a message-passing hook"
    return ""


def change_class(layer: Any, cls: Any) -> None:
    """Make a stock layer a fused one, or the reverse."""
    own, former = vars(layer), layer.inspector
    # The inspector is pickled with the layer, and PyG generates the class's methods from the source that it holds.
    inspector = vars(former).get(_FORMER)
    if inspector is None or inspector._cls is not cls:
        inspector = copy.copy(former)  # a shallow copy of the layer shares it
        inspector._cls, inspector._source_dict = cls, {}
        if issubclass(cls, type(layer)):
            vars(inspector)[_FORMER] = former
    layer.__class__, own["inspector"] = cls, inspector
    if "_jinja_propagate" not in vars(cls):  # as the class's first instance does
        first = object.__new__(cls)
        vars(first).update({name: value for name, value in own.items() if name not in DRIVERS})
        first._set_jittable_templates()
    for name in own.keys() & DRIVERS:
        if is_pygs(name, own[name]) and own[name].__module__ != MessagePassing.__module__:  # generated for the other
            own[name] = getattr(cls, f"_jinja_{name}").__get__(layer)


def unlisted(stock: Any) -> Any:
    """A base for the stock class's namesake, which keeps that out of registries that walk `__subclasses__()`.

    The namesake has to be a true subclass: Python tells no other class that a method of `stock` has been replaced.
    """

    class Unlisted(stock):
        @classmethod
        def __subclasses__(cls) -> list[Any]:
            below: list[Any] = type.__subclasses__(cls)
            return [users for ours in below for users in ours.__subclasses__()] if cls is Unlisted else below

    Unlisted.__name__ = f"_Fused{stock.__name__}Base"
    return Unlisted


class FusedLayer(_Mixin):
    """Comes before a stock layer among a class's bases. It adds no state, so an object can change between the two.

    PyG looks for a layer's source by its bare name, so each one repeats the type comments of its stock namesake.
    """

    _stock: ClassVar[Any]
    _stock_methods: ClassVar[tuple[Any, ...]]
    _own_driver: ClassVar[str] = ""
    _aggregates_input: ClassVar[bool] = False  # rather than a Linear's output
    _harmless_drivers: ClassVar[tuple[type, ...]] = ()  # kinds of an object's own driver that do what PyG's does

    def __prepare_scriptable__(self) -> Any:
        return import_module("fusedgnn.nn.convert").as_written(self)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_stock" in vars(cls):
            cls._stock_methods = tuple(unpatched(cls._stock, name) for name in (*_STAGES, "forward"))
            cls.forward = _apart_from_the_watcher(cls.forward)
        for name in DRIVERS:
            if any(name in vars(base) and not is_pygs(name, vars(base)[name]) for base in cls.__mro__):
                cls._own_driver = name
            else:  # explain mode goes back to the method that the class began with, and a generated one has no masks
                setattr(cls, name, getattr(MessagePassing, name))

    def _obstacle(self, x_src: Tensor, x_dst: Tensor | None, edges: Any, size: Size = None) -> str:
        """Why this call must take PyG's path; empty if it need not."""
        reason = self._customisation()
        if reason:
            return reason
        if not reducers_of(self.aggr_module):
            return "the aggregator is not a plain sum, mean, max or min, or a list of those"
        if _exports_plain_torch() if torch.compiler.is_compiling() else compat.is_jit_tracing():
            return "torch.jit.trace, torch.export and ONNX record plain torch; fusedgnn.export keeps the kernels"
        if not isinstance(x_src, Tensor) or not has_kernels(x_src):
            return "the features are not a tensor on the CPU or a CUDA device"
        if x_src.dtype not in FLOATS or (self._aggregates_input and x_src.layout != torch.strided):
            return "the features are not dense floating-point numbers"
        if x_src.dim() < 2 or self.node_dim not in (-2, x_src.dim() - 2) or (x_dst is not None and x_dst.dim() < 2):
            return "the nodes are not the features' last dimension but one"
        if self.flow != "source_to_target":
            sources, targets = node_counts(edges, x_src, x_dst, size)
            if is_matrix(edges) or sources != targets:
                return "flow is reversed on a sparse matrix, or between unequal numbers of nodes"
        return ""

    def _customisation(self) -> str:
        cls, own, stock = type(self), self.__dict__, self._stock_methods
        methods = cls.message, cls.aggregate, cls.message_and_aggregate, cls.update, cls.edge_update, cls._stock.forward
        usual = not torch.compiler.is_compiling() and methods == stock and own.keys().isdisjoint(_METHODS)
        if usual and not cls._own_driver:
            return interception(self)
        changed = [name for i, name in enumerate(_STAGES) if name in own or methods[i] is not stock[i]]
        foreign = [n for n in DRIVERS if n in own and type(own[n]) not in cls._harmless_drivers]
        changed += [n for n in DRIVERS if n == cls._own_driver or (n in foreign and not is_pygs(n, own[n]))]
        changed += [] if methods[-1] is stock[-1] else ["PyG's forward"]
        return interception(self) or (f"{changed[0]} is overridden" if changed else "")

    def _for_pyg(self, reason: str, edges: Any, size: Size = None, weight: Any = None) -> tuple[Any, Size, Any]:
        """Note why PyG's path is taken, and give the edges, size and weights in a form that it accepts."""
        left_to_pyg(self, reason)
        if not isinstance(edges, Graph):
            return edges, size, weight
        if weight is None and edges.weight is not None:
            dtype = next((parameter.dtype for parameter in self.parameters()), edges.weight.dtype)
            weight = edges.weight.to(dtype)
        return edges.edge_index, (edges.num_sources, edges.num_targets), weight

    def _breaks_ties(self, matrix: bool, x: Tensor, weight: Tensor | None) -> bool:
        """Whether PyG's sparse product would give the gradient of a tied max or min to the first edge alone."""
        if not (matrix and self.fuse and torch.is_grad_enabled()):
            return False
        is_extreme = reducers_of(self.aggr_module) in (("max",), ("min",))
        return is_extreme and (x.requires_grad or (weight is not None and weight.requires_grad))

    def _combined(self, outputs: Sequence[Tensor]) -> Tensor:
        return outputs[0] if len(outputs) == 1 else self.aggr_module.combine(list(outputs))

    def _aggregated(
        self,
        graph: Graph,
        x: Tensor,
        weight: Tensor | None,
        scale: Tensor | None = None,
        bias: Tensor | None = None,
        dtype: torch.dtype | None = None,
        private: Collection[str] = (),
        matrix: bool = False,
    ) -> Tensor:
        """Each target's aggregate of `x`, weighted per edge and scaled at both ends, plus the bias.

        Args:
            private: As in `run`. It may name "x" and "weight".
            matrix: Whether the graph was given as a sparse matrix.
        """
        private = (*private, "source_scale", "target_scale", "rank")
        reducers, options = reducers_of(self.aggr_module), (weight is not None, scale is not None)
        tensors = {"weight": weight, "source_scale": scale, "target_scale": scale}
        fuses_bias = bias is not None and x.dim() == 2 and len(reducers) == 1
        if self._breaks_ties(matrix, x, weight):
            tensors["rank"], fuses_bias = ranks_of(graph), False
            dtype = dtype or (x.dtype if weight is None else torch.promote_types(x.dtype, weight.dtype))
            out = run_batched(signature(layers.first_extreme, reducers[0], *options), graph, x, tensors, private).to(
                dtype
            )
        elif x.dim() == 2:
            program = signature(layers.aggregation, reducers, *options, fuses_bias)
            out = self._combined(run(program, graph, {"x": x, "bias": bias, **tensors}, dtype, private))
        else:
            programs = [signature(layers.aggregation, (reducer,), *options, False) for reducer in reducers]
            outputs = [run_batched(program, graph, x, tensors, private) for program in programs]
            out = self._combined([output.to(dtype or output.dtype) for output in outputs])
        return out if bias is None or fuses_bias else out + bias
