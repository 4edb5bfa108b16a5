"""Tensors that put off their work, for running code that was not written to be traced.

The code runs once, as it stands, on `Lazy` tensors. Each torch call is noted as a node of a program, and also in
a log. Gathers by an edge's ends and scatters onto targets are calls like any other, so PyG's own `softmax` and
aggregation modules need no special treatment. At the first call that has no fused form the log is replayed on
real tensors, and the code carries on as if it had never been traced: branches, side effects and statistics over
all edges behave as they always did.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from fusedgnn.tracing import indexing, nodes
from fusedgnn.tracing.nodes import Node, Trace, TraceError
from fusedgnn.tracing.proxy import CONVERSIONS, apply, converted, name_of, operation_name, overwritten
from fusedgnn.tracing.shapes import VIEWS

_METADATA = frozenset(
    {"shape", "size", "dim", "ndim", "dtype", "device", "layout", "numel", "__len__", "is_floating_point", "is_complex"}
    | {"is_cuda", "is_cpu", "is_sparse", "is_nested", "is_meta", "element_size"}
)
_SNAPSHOT_VALUES = 1 << 12  # smaller tensors are copied when used, since code may well update a buffer afterwards


class Restart(BaseException):  # not an Exception, so that the traced code does not catch it
    """A lazy tensor went where replaying cannot follow. The code must be run again, on real tensors."""


class Cell:
    """What a lazy tensor stands for: a node, a real tensor, or both."""

    __slots__ = ("aliased", "node", "real", "tensor")

    def __init__(self, node: Node, real: torch.Tensor | None = None) -> None:
        self.node = node
        self.real = real
        self.aliased = False
        self.tensor: Callable[[], Lazy | None] = lambda: None


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: Sequence[Cell]


class Lazy(torch.Tensor):
    cell: Cell
    recording: Recording

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(function)
        if name == "__get__":
            name = function.__self__.__name__
        if name in _METADATA:
            if args and (real := args[0].cell.real) is not None:  # whose shape may since have changed in place
                args = (real, *args[1:])
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        found: list[Lazy] = []
        args, kwargs = _cells(args, found), {key: _cells(value, found) for key, value in (kwargs or {}).items()}
        if not found:
            raise Restart(f"{name} takes a per-edge tensor inside a container")
        return found[0].recording.call(name, function, args, kwargs, found)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Restart(f"compiled code calls {function}")


def _cells(value: Any, found: list[Lazy]) -> Any:
    if isinstance(value, Lazy):
        found.append(value)
        return value.cell
    return type(value)([_cells(each, found) for each in value]) if type(value) in (tuple, list) else value


def _mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_mapped(each, kind, function) for each in value])
    if type(value) is dict:
        return {key: _mapped(each, kind, function) for key, each in value.items()}
    return function(value) if isinstance(value, kind) else value


def _autograd_context() -> tuple[Any, ...]:
    """Changes inside an autograd.Function or a checkpoint, which have by then taken the lazy tensor for a real one."""
    return torch._C._is_fwd_grad_enabled(), torch._C._autograd._top_saved_tensors_default_hooks(True)


def _modes(device: str) -> tuple[Any, ...]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)


class Recording:
    """One run of some code on lazy tensors. `stopped` says what ended fusion, if anything did."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.stopped = ""
        self._closed = False
        self._log: list[_Call] = []
        self._cells: list[Cell] = []
        self._context, self._modes = _autograd_context(), _modes(trace.device.type)

    def per_edge(self, tensor: torch.Tensor) -> Lazy:
        return self._lazy(Cell(self.trace.leaf(self.trace.watched(tensor), "edge"), tensor))

    def ids(self, index: torch.Tensor, side: str) -> Lazy:
        """The node at one end of each edge."""
        return self._lazy(Cell(indexing.node_ids(self.trace, index, side), index))

    def gathered(self, tensor: torch.Tensor, index: torch.Tensor, side: str) -> Lazy:
        cell = Cell(self.trace.leaf(self.trace.watched(tensor), side))
        self._log.append(_Call(torch.index_select, (tensor, 0, index), {}, [cell]))
        return self._lazy(cell)

    def reduced(self, messages: Lazy, reducer: str, replay: Callable[[torch.Tensor], torch.Tensor]) -> Lazy | None:
        """Each target's sum, mean, max or min, which `replay` gives for real messages. None if it cannot wait."""
        node = messages.cell.node
        if self.stopped or messages.recording is not self or node.domain == "row" or not node.floating:
            return None
        try:
            cell = Cell(nodes.aggregate(reducer, node))
        except TraceError:
            return None
        self._log.append(_Call(replay, (messages.cell,), {}, [cell]))
        return self._lazy(cell)

    def finish(self, result: Any) -> Any:
        """`result` with real tensors. Any other lazy tensor that the code kept gets its value now, too."""
        self._compute([cell for cell in self._cells if cell.real is None and cell.tensor() is not None])
        kept = [tensor for cell in self._cells if (tensor := cell.tensor()) is not None and tensor is not result]
        self.close()
        for tensor in kept:
            _become_real(tensor)
        return result.cell.real if isinstance(result, Lazy) else result

    def close(self) -> None:
        self._closed = True
        self._log, self._cells = [], []
        self.trace.release()

    def call(self, name: str, function: Any, args: Any, kwargs: dict[str, Any], lazies: list[Lazy]) -> Any:
        if not self._closed and _autograd_context() != self._context:
            raise Restart("an autograd.Function or a checkpoint takes a per-edge tensor")
        operation, in_place = operation_name(name)
        in_place = in_place or bool(kwargs.get("inplace")) or operation == "setitem" or kwargs.get("out") is not None
        if not (self.stopped or self._closed):
            try:
                if _modes(self.trace.device.type) != self._modes or any(lazy.recording is not self for lazy in lazies):
                    raise TraceError(f"{operation} under another gradient or autocast mode")
                return self._defer(operation, in_place, function, args, kwargs, lazies)
            except TraceError as error:
                missing = [lazy.cell for lazy in lazies if lazy.cell.real is None]
                overwrites = in_place and self._is_traced(args[0] if kwargs.get("out") is None else kwargs["out"])
                if overwrites or any(cell.node.domain != "row" for cell in missing):
                    self._stop(str(error))
                else:  # values per node are small: compute them, and the edges stay fused
                    self._compute(missing)
        for lazy in lazies:
            lazy.recording._compute([lazy.cell] if lazy.cell.real is None else [])
        return function(*_mapped(args, Cell, _real_of), **_mapped(kwargs, Cell, _real_of))

    def _is_traced(self, value: Any) -> bool:
        """Whether changing this tensor could change the value of a lazy one."""
        return not isinstance(value, torch.Tensor) or value.is_inference() or self.trace.reads(value)

    def _defer(self, name: str, in_place: bool, function: Any, args: Any, kwargs: Any, lazies: list[Lazy]) -> Any:
        first = args[0] if args else None
        if name in CONVERSIONS and isinstance(first, torch.Tensor):
            return converted(first, [lazies[0].cell.node])
        if name in ("scatter_add", "index_add") and isinstance(first, torch.Tensor) and lazies[-1].cell.real is None:
            # Scatter onto zeros of our own, then add that to the code's tensor.
            rest, options = _mapped((args[1:], kwargs), Cell, lambda cell: cell.tensor())
            sums = function(lazies[-1].new_zeros(first.shape, dtype=first.dtype), *rest, **options)
            return first.add_(sums) if in_place else first + sums
        if in_place and not (isinstance(first, Cell) and first.real is None and not first.aliased):
            raise TraceError(f"{name} in place, on a tensor that is shared or has views")
        args, kwargs = _mapped((args, kwargs), torch.Tensor, self._captured)
        values, options = _mapped((args, kwargs), Cell, lambda cell: cell.node)
        options.pop("inplace", None)
        result: Any = indexing.apply(name, values, options) or apply(name, list(values), options)
        if isinstance(result, Node) and name == "dropout" and result is not values[0]:
            function, args, kwargs = self._replay_dropout, (first, result, in_place), {}
        if in_place:
            assert isinstance(first, Cell)
            first.node = overwritten(first.node, result, name)
            self._log.append(_Call(function, args, kwargs, []))
            return lazies[0]
        if name in VIEWS and isinstance(first, Cell):
            if result is first.node:
                return lazies[0]
            first.aliased = True
        several = isinstance(result, tuple)
        # A view of a real tensor is real too.
        real_domain = name in VIEWS and isinstance(first, Cell) and first.real is not None and first.node.domain
        made = result if several else [result]
        cells = [Cell(node, node.data if node.domain == real_domain else None) for node in made]
        for cell in cells:
            cell.aliased = name in VIEWS
        self._log.append(_Call(function, args, kwargs, cells))
        return tuple(map(self._lazy, cells)) if several else self._lazy(cells[0])

    def _replay_dropout(self, tensor: torch.Tensor, dropout: Node, in_place: bool) -> torch.Tensor:
        """With the program's own mask, which results that are already computed may have used."""
        ones = nodes.expand(self.trace.number(1.0), dropout.shape, "edge")
        mask = Node(self.trace, "dropout", (ones, *dropout.args[1:]), None, dropout.shape, "edge", tensor.dtype)
        (factor,) = self.trace.evaluate([mask])
        return tensor.mul_(factor) if in_place else tensor * factor

    def _lazy(self, cell: Cell) -> Lazy:
        node = cell.node
        dtype = node.dtype or torch.get_default_dtype()
        tensor = torch.Tensor._make_wrapper_subclass(
            Lazy, (node.items, *node.shape), dtype=dtype, device=self.trace.device
        )
        tensor.cell, tensor.recording, cell.tensor = cell, self, weakref.ref(tensor)
        self._cells.append(cell)
        return tensor

    def _captured(self, tensor: torch.Tensor) -> torch.Tensor:
        small = tensor.numel() <= _SNAPSHOT_VALUES and not isinstance(tensor, torch.nn.Parameter)
        return tensor.clone() if small else self.trace.watched(tensor)

    def _check_unchanged(self) -> None:
        if self.trace.is_stale():
            raise Restart("a tensor is changed in place after it was read")

    def _compute(self, cells: list[Cell]) -> None:
        cells = list(dict.fromkeys(cells))
        if not cells:
            return
        self._check_unchanged()
        try:
            with torch.set_grad_enabled(self._modes[0]):
                tensors = self.trace.evaluate([_at_full_size(cell.node) for cell in cells])
        except TraceError as error:
            return self._stop(str(error))
        for cell, tensor in zip(cells, tensors, strict=True):
            cell.real = self.trace.watched(tensor)
            cell.node = self.trace.leaf(tensor, "row" if cell.node.domain == "row" else "edge")

    def _stop(self, reason: str) -> None:
        self._check_unchanged()
        self.stopped, self.trace.limited = reason, False  # replaying a dropout takes new nodes
        grad, autocast, dtype = self._modes
        log, self._log = self._log[::-1], []
        # A value that was changed in place is replayed even if it is known: other calls may have read it before that.
        changed = {call.args[0]: call.args[0].real for call in log if not call.results}
        computed = {cell for cell in self._cells if cell.real is not None and cell not in changed}
        changed = {cell: real for cell, real in changed.items() if real is not None}
        self._cells = [cell for cell in self._cells if cell.tensor() is not None]
        with torch.set_grad_enabled(grad), torch.autocast(self.trace.device.type, dtype, autocast):
            while log:  # popped, so that each tensor is freed when the code would have freed it
                function, args, kwargs, cells = log.pop()
                if not computed.issuperset(cells or [args[0]]):
                    result = function(*_mapped(args, Cell, _real_of), **_mapped(kwargs, Cell, _real_of))
                    for cell, tensor in zip(cells, result if isinstance(result, tuple) else [result], strict=False):
                        cell.real = cell.real if cell in computed else tensor
        for cell, real in changed.items():
            cell.real = real


def _at_full_size(node: Node) -> Node:
    return node if node.domain == "row" else nodes.expand(node, node.shape, "edge")


def _real_of(cell: Cell) -> torch.Tensor | None:
    return cell.real


def _become_real(tensor: Lazy) -> None:
    """Turn the very object into a plain tensor, wherever the code has put it."""
    cell = tensor.cell
    assert cell.real is not None
    cell.tensor = lambda: None
    with suppress(RuntimeError):  # something else refers to it weakly; it then passes every call on to the real one
        torch.utils.swap_tensors(tensor, cell.real.view_as(cell.real))
