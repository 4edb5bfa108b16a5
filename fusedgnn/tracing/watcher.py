"""The front end for a whole model: a torch function mode that turns each gather into a lazy tensor."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusedgnn.tracing import effects, spellings, winners
from fusedgnn.tracing.deferral import Value, of_same_form, operation_of, real
from fusedgnn.tracing.edge_set import EdgeSet, End
from fusedgnn.tracing.lazy import METADATA, Lazy, found, mapped, name_of
from fusedgnn.tracing.spellings import Gather, Scatter
from fusedgnn.tracing.tape import Node, TraceError

#: Below this many values, torch makes the per-edge tensors in less time than recording and grouping the edges take.
FEWEST_VALUES = 1 << 16
_USUAL_WIDTH = 64  # that a narrow gather is taken to grow to
_FEWEST_PER_EDGE = 4
_NARROW = 8  # values per edge
_REMEMBERED = 8  # indices, constants and edge sets
_FILLS = {"zeros": 0.0, "ones": 1.0, "full": None}
_FILLED_BY = {form.format(name): value for name, value in _FILLS.items() for form in ("{}", "new_{}", "{}_like")}
_REFILLS = {"zero": 0.0, "fill": None}
_CONVERSIONS = ("to", "type_as", "cuda", "cpu", "float", "double")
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

Evaluate = Callable[[Tensor, Tensor, tuple[int, int], Sequence[Node], list[Tensor]], list[Tensor]]


class _Current(threading.local):
    watcher: Watcher | None = None


current = _Current()


class Watcher(TorchFunctionMode):
    """One call of a model.

    Args:
        by_kernels: Gives the tensors of some nodes, from the sources, the targets, their counts and the inputs.
        note: Is told why something was left to torch.
        frame: The caller of the code that is watched.
        edge_counts: A Linear over this many rows may be the start of a region.

    Attributes:
        puts_off, fuses: Whether any call was put off, and whether any kernel has run.
    """

    is_eager = True

    def __init__(
        self,
        by_kernels: Evaluate,
        note: Callable[[str], None],
        frame: FrameType | None,
        edge_counts: Sequence[int] = (),
        saves_memory: bool = False,
    ) -> None:
        self.by_kernels, self.note, self.frame, self.edge_counts = by_kernels, note, frame, list(edge_counts)
        self.fewest_values = 0 if saves_memory else FEWEST_VALUES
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
            finally:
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
        with self.paused():
            return function(*args, **kwargs)

    def has_wide_value(self, values: Any) -> bool:
        """Whether a tensor among them is per edge, not yet computed, and large enough that it had better never be."""
        waiting = [each for each in found(Lazy, values) if self._owns(each) and each.known is None]
        return any(not _is_per_node(each) and math.prod(each.value.node.shape) > _NARROW for each in waiting)

    @effects.never_compiled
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
        if has_lazy and name in winners.SIGNS and not self.is_paused and self._owns(args[0]) and len(args) == 5:
            with self:
                if result := winners.extreme(winners.SIGNS[name], function, *args):  # type: ignore[assignment]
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
            self._constants[id(tensor)] = tensor, float(value), _version(tensor)
            if len(self._constants) > _REMEMBERED:
                del self._constants[next(iter(self._constants))]

    def _use(self, args: Any, kwargs: dict[str, Any]) -> None:
        for tensor in found(Tensor, (args, kwargs)) if self._constants else ():
            self._constants.pop(id(tensor), None)

    def _constant_of(self, tensor: Tensor) -> float | None:
        _, value, version = self._constants.get(id(tensor), (None, None, None))
        return value if value is not None and version == _version(tensor) and not tensor.requires_grad else None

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

    def _gather(self, gather: Gather) -> Tensor | None:
        table, ids, wraps, within = gather
        is_usable = self._owns(table) or self.is_plain(table)
        if not (is_usable and table.is_floating_point() and table.device == ids.device and (ids.is_cpu or ids.is_cuda)):
            return None
        count, rows = self.estimate(ids.shape[0]), self.estimate(table.shape[0])
        if rows == 0:
            return None
        if not self.is_worth_fusing(count, max(self.estimate(table.numel()) // rows, _USUAL_WIDTH)):
            self._too_small.add(count)
            return None
        indices = [self._index(each, table.shape[0]) for each in (ids.unbind(1) if ids.dim() == 2 else [ids])]
        if None in indices:
            return None
        self._use(table, {})
        table = table[(slice(None), *within)] if within else table
        parts = [self._edge_set(ids).gather(table, index, wraps and not self.checks(ids)) for index in indices]  # type: ignore[arg-type]
        return torch.stack(parts, 1) if ids.dim() == 2 else parts[0]

    def _scatter(self, scatter: Scatter, in_place: bool) -> Tensor | None:
        start, ids, values = scatter[:3]
        if not self._owns(values) or values.known is not None or _is_per_node(values):  # type: ignore[attr-defined]
            return None
        edges, constant = values.recorder, self._constant_of(start)  # type: ignore[attr-defined]
        adds = constant is None and scatter.reduce == "sum" and scatter.include_self
        if not (adds or constant is not None):
            raise TraceError(f"a scatter with reduce={scatter.reduce} onto a tensor that is not freshly filled")
        if effects.modes(ids.device.type) != edges._modes or ids.device != values.device:
            return None
        if (index := self._index(ids, start.shape[0])) is None:
            return None
        if scatter.scale != 1:
            scatter = scatter._replace(values=values * scatter.scale)
        result = edges.scatter(scatter, index, constant or 0.0)
        if "source" in edges.ends and not any(self.are_equal(ids.shape[0], n) for n in self.edge_counts):
            self.edge_counts.append(ids.shape[0])
        if adds:
            function = Tensor.add_ if in_place else Tensor.add
            return self.call(function.__name__, function, (start, result), {}, True)
        del self._constants[id(start)]
        return self.replace(start, result) if in_place else result

    def _edge_set(self, like: Tensor) -> EdgeSet:
        self.puts_off, modes = True, effects.modes(like.device.type)
        for edges in self._sets:
            if (
                edges._modes == modes
                and edges.device == like.device
                and self.are_equal(edges.counts["edge"], like.shape[0])
            ):
                return edges
        if len(self._sets) >= _REMEMBERED:
            self._sets = [edges for edges in self._sets if edges._pending()]
        self._sets.append(EdgeSet(self, like.shape[0], like.device))
        return self._sets[-1]

    def _index(self, ids: Tensor, rows: Any) -> Value | None:
        """The one value for these ids, however the code came by them. None if one is not among the rows."""
        is_shared = self.is_eager and not ids.untyped_storage().resizable()  # with NumPy, which writes unseen
        place = ids.untyped_storage()._cdata, ids.storage_offset(), ids.stride(0), ids.shape[0], ids.dtype
        stamp = None if is_shared else (place, _version(ids))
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
        tensors = self.by_kernels(source.ids.real, target.ids.real, (source.rows, target.rows), outputs, inputs)
        self.fuses = True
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


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _is_per_node(tensor: Any) -> bool:
    return tensor.value.node is None or tensor.value.node.domain == "row"


def _without_stand_ins(result: Any) -> Any:
    """Most have become their tensors by now."""
    if type(result) in (tuple, list) and found(Lazy, result):
        return type(result)(map(_without_stand_ins, result))
    return mapped(Lazy, real, result) if type(result) is Lazy else result
