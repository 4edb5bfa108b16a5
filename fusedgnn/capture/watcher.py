"""The front end for a whole model: a torch function mode that turns each gather into a lazy tensor."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusedgnn.capture import chains, effects, extremes, spellings
from fusedgnn.capture.deferral import Value, of_same_form, operation_of, real
from fusedgnn.capture.edge_set import NARROW, EdgeSet, End
from fusedgnn.capture.frames import never_compiled
from fusedgnn.capture.lazy import METADATA, Lazy, found, mapped, name_of
from fusedgnn.capture.options import Options
from fusedgnn.capture.spellings import Gather, Scatter
from fusedgnn.tape import nodes
from fusedgnn.tape.form import Node, TraceError
from fusedgnn.tape.ops.table import is_random

#: Below this many values, torch makes the per-edge tensors in less time than recording and grouping the edges take.
FEWEST_VALUES = 1 << 19
_USUAL_WIDTH = 32  # that a narrow gather is taken to grow to
_FEWEST_PER_EDGE = 4
_REMEMBERED = 8  # indices, constants and edge sets
_FILLS = {"zeros": 0.0, "ones": 1.0, "full": None}
_FILLED_BY = {form.format(name): value for name, value in _FILLS.items() for form in ("{}", "new_{}", "{}_like")}
_REFILLS = {"zero": 0.0, "fill": None}
_CONVERSIONS = ("to", "type_as", "cuda", "cpu", "float", "double")
_PER_NODE = chains.STARTS | {"linear", "relu"}
_CHAIN_TYPES = (torch.float32, torch.float64, torch.bfloat16)
_EXACT = (0, 1, math.inf, -math.inf)  # in every type
_READ_ONLY_THE_FORM = (
    "new_zeros",
    "new_ones",
    "new_full",
    "new_empty",
    "new_tensor",
    "empty_like",
    "rand_like",
    "randn_like",
)


class Kernels(Protocol):
    """What a watcher runs its findings on."""

    options: Options

    def on_edges(
        self, sources: Tensor, targets: Tensor, size: tuple[int, int], outputs: Sequence[Node], inputs: list[Tensor]
    ) -> list[Tensor]: ...

    def on_rows(
        self, name: str, count: int, device: torch.device, outputs: Sequence[Node], inputs: list[Tensor]
    ) -> list[Tensor]:
        """For a tape that has no ends."""

    def serves_nodes(self) -> bool:
        """Whether work per node on the CPU is better done here than by torch."""

    def per_node(self, name: str) -> Callable[..., Tensor] | None:
        """What stands in for one of torch's functions on a large matrix."""

    def note(self, reason: str) -> None:
        """Why something was left to torch."""


class _Current(threading.local):
    watcher: Watcher | None = None


current = _Current()


class Watcher(TorchFunctionMode):
    """One call of a model.

    Args:
        frame: The caller of the code that is watched.
        edge_counts: A Linear over this many rows may be the start of a region.

    Attributes:
        puts_off, fuses: Whether any call was put off, and whether any kernel has run.
    """

    is_eager = True

    def __init__(self, kernels: Kernels, frame: FrameType | None, edge_counts: Sequence[int] = ()) -> None:
        self.kernels, self.note, self.options = kernels, kernels.note, kernels.options
        self.frame, self.edge_counts, self.has_graph = frame, list(edge_counts), bool(edge_counts)
        self.fewest_values = 0 if self.options.prefer == "memory" else FEWEST_VALUES
        self.context = effects.context()
        self.puts_off = self.fuses = self.is_paused = False
        self._sets: list[EdgeSet] = []
        self._indices: list[tuple[Value, Any]] = []  # each with where its tensor is
        self._constants: dict[int, tuple[Tensor, float, Any]] = {}  # tensors that nothing has used since their fill
        self._too_small: set[int] = set()  # numbers of edges

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._outer, current.watcher = current.watcher, self
        try:
            torch._C._push_on_torch_function_stack(self)
            try:
                result = function(*args, **kwargs)
            except BaseException:
                self._stop_watching()
                for edges in self._sets if self.is_eager else ():
                    with suppress(Exception):  # what the code has kept must not stay lazy
                        edges.finish()
                raise
            self._stop_watching()
            for edges in self._sets:
                edges.finish()
        finally:
            self.frame = None
            self._sets, self._indices, self._constants = [], [], {}
        return _without_stand_ins(result) if self.puts_off else result

    def give_way(self) -> None:
        """Leave the rest of the call to torch. Compiled code can neither take lazy tensors nor show its writes."""
        self._stop_watching()
        for edges in self._sets:
            edges.stop("a compiled function is called")

    def _stop_watching(self) -> None:
        self.is_paused = True
        if current.watcher is self:
            current.watcher = self._outer
        stack = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
        for mode in reversed(stack):  # the code may have entered modes of its own
            if mode is not self:
                torch._C._push_on_torch_function_stack(mode)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Writes are still seen, but no new region starts."""
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    def beside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call code of this library's that has a graph already, with real tensors."""
        args, kwargs = mapped(Lazy, lambda each: real(each) if self._owns(each) else each, (args, kwargs))
        self.has_graph = True
        with self.paused():
            return function(*args, **kwargs)

    def unseen(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call code that writes to none of its tensors, though it takes their addresses."""
        if not (self.is_eager and all(map(self.is_plain, found(Tensor, args)))):
            return function(*args)
        with torch._C.DisableTorchFunction():
            return function(*args)

    def has_wide_value(self, values: Any) -> bool:
        """Whether a tensor among them is per edge, not yet computed, and large enough that it had better never be."""
        waiting = [each for each in found(Lazy, values) if self._owns(each) and each.known is None]
        waiting = [each for each in waiting if type(each.recorder) is not chains.Chain]
        return any(not _is_per_node(each) and math.prod(each.value.node.shape) > NARROW for each in waiting)

    @never_compiled
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or (name := name_of(function)) in METADATA:
            return function(*args, **(kwargs or {}))
        return self.call(name, function, args, kwargs or {}, Lazy in types)

    def call(self, spelled: str, function: Any, args: Any, kwargs: dict[str, Any], has_lazy: bool | None = None) -> Any:
        name, in_place = operation_of(spelled)
        if has_lazy is None:
            has_lazy = bool(found(Lazy, (args, kwargs)))
        if not self.is_paused and (name in spellings.NAMES or name == "linear"):
            try:
                with self.paused():
                    if (result := self._start(name, in_place, function, args, kwargs)) is not None:
                        return result
            except TraceError as error:
                self.note(str(error))
        if has_lazy and name in extremes.SIGNS and not self.is_paused and self._owns(args[0]) and len(args) == 5:
            with self:
                if result := extremes.extreme(extremes.SIGNS[name], function, *args):  # type: ignore[assignment]
                    return result
        if has_lazy:
            first = args[0] if args and type(args[0]) is Lazy and self._owns(args[0]) else None
            if first is not None and (name in _READ_ONLY_THE_FORM or (name in _FILLED_BY and _is_per_node(first))):
                args = (of_same_form(first), *args[1:])
            elif name in ("to", "type_as") and self.is_plain(args[0]):
                args, kwargs = mapped(Lazy, of_same_form, (args, kwargs))
            else:
                self._use(args, kwargs)
                return Lazy.__torch_function__(function, (Lazy,), args, kwargs)
        return self.call_now(spelled, function, args, kwargs)

    def call_now(self, spelled: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, in_place = operation_of(spelled)
        filled = self._constant_of(args[0]) if name in _CONVERSIONS and args else None
        if self._constants:
            self._use(args, kwargs)
        if self._sets:
            for edges in self._sets:
                if edges._updates:
                    edges.before_use(found(Tensor, (args, kwargs)))
            if written := effects.written(spelled, in_place, args, kwargs):
                self._before_write(written)
        if self.has_graph and name in _PER_NODE and not (in_place or self.is_paused) and args:
            with self.paused():
                if (result := self._per_node(name, function, args, kwargs)) is not None:
                    return result
        result = function(*args, **kwargs)
        if filled is not None and (result.dtype is args[0].dtype or filled in _EXACT):
            self._note_constant(result, filled)
        elif (name in _FILLED_BY and "out" not in kwargs) or (name in _REFILLS and self.is_unshared(result)):
            value = _FILLED_BY.get(name, _REFILLS.get(name))
            self._note_constant(result, kwargs.get("fill_value", args and args[-1]) if value is None else value)
        return result

    def _before_write(self, written: list[Tensor]) -> None:
        for edges in self._sets:
            edges.before_write(written)
        self._indices = [each for each in self._indices if not any(effects.overlap(each[1][0], t) for t in written)]

    def _owns(self, tensor: Any) -> bool:
        return type(tensor) is Lazy and getattr(tensor.recorder, "watcher", None) is self

    # Constants, which a scatter may start from

    def _note_constant(self, tensor: Any, value: Any) -> None:
        if type(value) in (int, float) and not self.is_paused and self.is_plain(tensor) and not tensor.requires_grad:
            self._constants[id(tensor)] = tensor, float(value), effects.version(tensor)
            if len(self._constants) > _REMEMBERED:
                del self._constants[next(iter(self._constants))]

    def _use(self, args: Any, kwargs: dict[str, Any]) -> None:
        for tensor in found(Tensor, (args, kwargs)) if self._constants else ():
            self._constants.pop(id(tensor), None)

    def _constant_of(self, tensor: Tensor) -> float | None:
        _, value, version = self._constants.get(id(tensor), (None, None, None))
        return value if value is not None and version == effects.version(tensor) and not tensor.requires_grad else None

    # Where regions start and end

    def _start(self, name: str, in_place: bool, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if name == "linear":
            return self._linear(function, args, kwargs) if self.edge_counts and args else None
        if self._too_small and name in spellings.SCATTERS:
            given = found(Tensor, (args[1:], kwargs))
            for count in self._too_small.intersection(self.estimate(t.shape[0]) for t in given if t.dim()):
                self.note(f"torch is faster on {count} edges")
                self._too_small.remove(count)
        spelling = spellings.read(name, args, kwargs)
        if spelling is None or not self.is_plain(spelling.ids) or effects.context() != self.context:
            return None
        return self._gather(spelling) if type(spelling) is Gather else self._scatter(spelling, in_place)  # type: ignore[arg-type]

    def _linear(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """A network on features of the edges, which may end in a message."""
        x, *rest = args
        if not (self.is_plain(x) and x.dim() > 1 and any(self.are_equal(x.shape[0], n) for n in self.edge_counts)):
            return None
        if not rest or not self.is_worth_fusing(x.shape[0], self.estimate(rest[0].shape[0]) // 8 + _FEWEST_PER_EDGE):
            return None
        if effects.context() != self.context or found(Lazy, (rest, kwargs)) or not (x.is_cpu or x.is_cuda):
            return None
        self._use(args, kwargs)
        edges = self._edge_set(x)
        return edges._put_off("linear", False, function, (edges.adopt(x), *rest), kwargs)

    def _per_node(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        x, draws = args[0], name == "dropout"
        if not (self.is_eager and self.is_plain(x) and x.dim() == 2 and x.is_cpu and x.dtype in _CHAIN_TYPES):
            return None
        if x.numel() < chains.fewest_values(name) or not x.is_contiguous():
            return None
        if kwargs.get("inplace") or (draws and (self.options.exact_dropout or not is_random(*args, **kwargs))):
            return None
        if effects.context() != self.context or not self.kernels.serves_nodes():
            return None
        if stand_in := self.kernels.per_node(name):
            self.fuses = True
            return None if kwargs.keys() - {"inplace"} else stand_in(*args)
        try:
            return self._edge_set(x, chains.Chain).start(name, function, args, kwargs)
        except TraceError:
            return None

    def _gather(self, gather: Gather) -> Tensor | None:
        table, ids, wraps, within, dim = gather
        is_usable = self._owns(table) or self.is_plain(table)
        if not (is_usable and table.is_floating_point() and table.device == ids.device and (ids.is_cpu or ids.is_cuda)):
            return None
        count, rows = self.estimate(ids.shape[0]), self.estimate(table.shape[dim])
        if rows == 0 or (dim and dim == table.dim() - 1):  # which picks features, more often than nodes
            return None
        if ids.dim() == 2 and (type(ids.shape[1]) is not int or ids.shape[1] != 2):
            if self.is_worth_fusing(self.estimate(ids.numel()), self.estimate(table.numel()) // rows):
                raise TraceError("a gather by a matrix of ids, other than a list of pairs")
            return None
        if not self.is_worth_fusing(count, 2 * max(self.estimate(table.numel()) // rows, _USUAL_WIDTH)):
            self._too_small.update([count] * (self.estimate(table.numel()) > rows * NARROW))
            return None
        indices = [self._index(each, table.shape[dim]) for each in (ids.unbind(1) if ids.dim() == 2 else [ids])]
        if None in indices:
            return None
        if self.is_eager and self.is_plain(table) and not table.untyped_storage().resizable():  # NumPy writes unseen
            if rows > count:
                return None
            table = table.clone()
        self._use(table, {})
        table = table[(slice(None), *within)] if within else real(table).movedim(dim, 0) if dim else table
        parts = [self._edge_set(ids).gather(table, index, wraps and not self.checks(ids)) for index in indices]
        return torch.stack(parts, 1) if ids.dim() == 2 else _moved_back(parts[0], dim)

    def _scatter(self, scatter: Scatter, in_place: bool) -> Tensor | None:
        start, ids, values = scatter.start, scatter.ids, cast(Any, scatter.values)
        if not self._owns(values) or values.known is not None or _is_per_node(values):
            return None
        if type(values.recorder) is chains.Chain:
            return None
        edges, constant = values.recorder, self._constant_of(start)
        adds = constant is None and scatter.reduce == "sum" and scatter.include_self
        if not (adds or constant is not None):
            raise TraceError(f"a scatter with reduce={scatter.reduce} onto a tensor that is not freshly filled")
        if effects.modes(ids.device.type) != edges._modes or ids.device != values.device:
            return None
        if (index := self._index(ids, start.shape[scatter.dim])) is None:
            return None
        if nodes.edges_dim(values.value.node) != scatter.dim:
            return None
        values = values.movedim(scatter.dim, 0) if scatter.dim else values
        values = values if scatter.scale == 1 else values * scatter.scale
        if not self._owns(values):
            return None
        result = _moved_back(edges.scatter(scatter._replace(values=values), index, constant or 0.0), scatter.dim)
        if "source" in edges.ends and not any(self.are_equal(ids.shape[0], n) for n in self.edge_counts):
            self.edge_counts.append(ids.shape[0])
        if adds:
            function = Tensor.add_ if in_place else Tensor.add
            return self.call(function.__name__, function, (start, result), {}, True)
        del self._constants[id(start)]
        return self.replace(start, result) if in_place else result

    def _edge_set(self, like: Tensor, kind: type[EdgeSet] = EdgeSet) -> Any:
        self.puts_off, modes = True, effects.modes(like.device.type)
        for edges in self._sets:
            if (
                type(edges) is kind
                and edges._modes == modes
                and edges.device == like.device
                and self.are_equal(edges.counts["edge"], like.shape[0])
            ):
                return edges
        if len(self._sets) >= _REMEMBERED:
            self._sets = [edges for edges in self._sets if edges._pending()]
        self._sets.append(kind(self, like.shape[0], like.device))
        return self._sets[-1]

    def _index(self, ids: Tensor, rows: Any) -> Value | None:
        """The one value for these ids, however the code came by them. None if one is not among the rows."""
        is_shared = self.is_eager and not ids.untyped_storage().resizable()  # with NumPy, which writes unseen
        place = ids.untyped_storage()._cdata, ids.storage_offset(), ids.stride(0), ids.shape[0], ids.dtype
        stamp = None if is_shared else (place, effects.version(ids))
        found = next((each for each in self._indices if stamp and each[1][1] == stamp), None)
        if found is None and self.checks(ids):
            alike = (each for each in self._indices if each[0].real.is_cpu)
            found = next((each for each in alike if torch.equal(each[0].real, ids)), None)
        if found is None:
            bounds = [int(bound) for bound in ids.aminmax()] if self.checks(ids) else None
            found = Value(None, None, real=ids.clone() if is_shared else ids), (ids, stamp, bounds)  # type: ignore[arg-type]
            self._indices = [found, *self._indices[: _REMEMBERED - 1]]
        bounds = found[1][2]
        return found[0] if bounds is None or 0 <= bounds[0] <= bounds[1] < rows else None

    def evaluate(self, source: End, target: End, outputs: Sequence[Node], inputs: list[Tensor]) -> list[Tensor]:
        size = source.rows, target.rows
        tensors = self.unseen(self.kernels.on_edges, source.ids.real, target.ids.real, size, outputs, inputs)
        self.fuses = self.has_graph = True
        return tensors

    def evaluate_rows(self, *args: Any) -> list[Tensor]:
        tensors, self.fuses = self.unseen(self.kernels.on_rows, *args), True
        return tensors

    # What differs under the compiler, where sizes are symbols and tensors hold no data

    def is_plain(self, tensor: Any) -> bool:
        return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested

    def checks(self, ids: Tensor) -> bool:
        """Whether it may read the ids. Torch then gets a bad or negative one at once, as in stock."""
        return ids.is_cpu

    def is_worth_fusing(self, edges: Any, width: int) -> bool:
        return width >= (_FEWEST_PER_EDGE if self.fewest_values else 1) and edges * width > self.fewest_values

    def is_unshared(self, tensor: Tensor) -> bool:
        return self.is_plain(tensor) and tensor._base is None and effects.is_sole_user_of_memory(tensor)

    def replace(self, tensor: Tensor, stand_in: Any) -> Tensor:
        """Make the code's own object the lazy tensor, since a scatter in place is often not assigned."""
        edges, value = stand_in.recorder, stand_in.value
        return edges.rehouse(value, tensor) if effects.is_sole_user_of_memory(tensor) else tensor.copy_(real(stand_in))

    def are_equal(self, first: Any, second: Any) -> bool:
        return first == second

    def estimate(self, size: Any) -> int:
        return size

    def fixed(self, value: Any) -> Any:
        return value

    def with_free_numbers(self, name: str, args: Sequence[Any]) -> Sequence[Any]:
        return args


def _moved_back(tensor: Tensor, dim: int) -> Tensor:
    return tensor.movedim(0, dim).contiguous() if dim else tensor


def _is_per_node(tensor: Any) -> bool:
    return tensor.value.node is None or tensor.value.node.domain == "row"


def _without_stand_ins(result: Any) -> Any:
    """Most have become their tensors by now."""
    if type(result) in (tuple, list) and found(Lazy, result):
        return type(result)(map(_without_stand_ins, result))
    return mapped(Lazy, real, result) if type(result) is Lazy else result
