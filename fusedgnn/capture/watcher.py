"""The torch function mode under which code is recorded. It shows `Starts` and the recorder their calls."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedgnn import compat
from fusedgnn.backends import log
from fusedgnn.capture import (
    compact,
    constants,
    contractions,
    dropping,
    dynamo,
    extremes,
    hooks,
    idle,
    neighbours,
    scripts,
    sparse,
    spellings,
    stack,
)
from fusedgnn.capture.constants import FILLED_BY
from fusedgnn.capture.lazy import FORWARDING, METADATA, Lazy, found, mapped, name_of, of_same_form, real
from fusedgnn.capture.recorder import Recorder, operation_of
from fusedgnn.capture.starts import PER_NODE, WITH_A_WEIGHT, Starts
from fusedgnn.capture.values import Layout
from fusedgnn.tape import costs
from fusedgnn.tape.form import BUGS, TraceError, refusal

_MAY_START = {form.format(name) for name in (*spellings.NAMES, *constants.NAMES) for form in ("{}", "{}_", "__{}__")}
_MAY_START.update(neighbours.COPYING)
_MAY_START.add("__set__")  # as in `buffer.data = lazy`, where torch looks only at the buffer
_SPREADING = contractions.NAMES - {"permute"}
_NEED_A_LAZY_VALUE = frozenset({"index_add", "index_add_", "scatter_add", "scatter_add_"})
_HAS_A_START = frozenset({*spellings.NAMES, *PER_NODE, *WITH_A_WEIGHT, *neighbours.COPYING, *sparse.NAMES, *_SPREADING})
_READ_ONLY_THE_FORM = ("new_zeros", "new_ones", "new_full", "new_empty", "new_tensor")
_READ_THE_LAYOUT = ("empty_like", "rand_like", "randn_like")
_DROPPING = ("dropout", "dropout_")
_EXPANDING = ("expand", "expand_as")
_FACTS = METADATA | {"device", "is_cpu", "is_cuda"}


class Watcher(stack.Stacked):
    """One call of a model, a layer or a function given to `propagate`.

    Attributes:
        context: Autograd's. Nothing starts within any other, as in a checkpoint, which runs again unwatched.
    """

    def __init__(self, recorder: Recorder, edge_counts: Sequence[Any] = (), module: Any = None) -> None:
        self.recorder, self.context = recorder, compat.autograd_context()
        self.starts = Starts(recorder, edge_counts, module)
        self._holders, self._per_edge, self._calls = recorder.holders, self.starts.per_edge, 0
        self._idle_calls, self._trigger, self._sees_all = 0, list[Any](), not recorder.regime.is_eager

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        recorder = self.recorder
        # A checkpoint's two runs must store the same values, so the garbage collector may not decide which are held.
        pauses = self.context[0] is not None and gc.isenabled()
        with hooks.installed():
            try:
                if pauses:
                    gc.disable()
                self.enter()
                try:
                    result = function(*args, **kwargs)
                except BaseException:
                    self._finish(has_failed=True)
                    raise
                self._finish()
            finally:
                if pauses:
                    gc.enable()
        return mapped(Lazy, _forwarded, result) if recorder.has_deferred else result

    def _finish(self, has_failed: bool = False) -> None:
        """What the code has kept must not stay lazy. But a checkpoint ends its second run by an exception."""
        self.leave()
        recorder = self.recorder
        recorder.frame, self._trigger, self.starts.expansion = None, [], None
        self.starts.constants.fresh.clear()
        hastened, idle.thread.hastened = idle.thread.hastened, 0
        idle.thread.gains += recorder.has_deferred or costs.watching_pays(hastened, self._calls)
        if recorder.has_deferred and not has_failed:
            recorder.settle()
        elif has_failed and recorder.strict and recorder.regime.is_eager and self.context[0] is None:
            with suppress(Exception):
                recorder.settle()

    def within(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], module: Any = None) -> Any:
        """Call an accelerated module's method. If watching ends in it, it goes on behind it."""
        self._idle_calls, depth, outer = 0, self.depth(), self.starts.module
        self.starts.module = module
        if self.starts.has_graph:
            self.starts.note_edge_lists(args)
        try:
            return function(*args, **kwargs)
        finally:
            if self.depth() is None:
                self.enter(depth or 0)
            self._idle_calls, self.starts.module = 0, outer

    def untracked(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], reason: str) -> Any:
        """Call code that must get real tensors, and that the watcher need not or cannot see."""
        with stack.suspended():
            # A checkpoint's second run ends at its last saved tensor. That may not move behind a checkpoint within it.
            if reason and self.context[0] is not None:
                self.recorder.settle(reason)
            elif self._holders or self.recorder.updates:
                own = [each.value for each in found(Lazy, (args, kwargs)) if each.recorder is self.recorder]
                self.recorder.compute([*own, *self.recorder.moments()], reason)
            if self.recorder.has_deferred:
                args, kwargs = mapped(Lazy, _forwarded, (args, kwargs))
            self.starts.constants.use(args, kwargs)
            return function(*args, **kwargs)

    script = scripts.call

    def beside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The same for code of this library's that has a graph already."""
        self.starts.has_graph, self._idle_calls = True, 0
        return self.untracked(function, args, kwargs, "")

    def suspend(self, reason: str) -> None:
        """Leave the rest of the running method to torch."""
        self.leave()
        self.recorder.settle(reason)

    @compat.never_compiled
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            dynamo.intercept_while_tracing()
        elif (name := name_of(function)) not in _FACTS:
            self._idle_calls += 1
            self._calls += 1
            if name in _DROPPING and function in dropping.SPELLINGS and not self._sees_all:
                function = partial(dropping.dropout, function)
            if name in sparse.NAMES and sparse.has_matrix(args):
                may_start = True
            elif name in PER_NODE or name in WITH_A_WEIGHT:
                may_start = self.starts.may_gain(name, args)
            elif name in _SPREADING:
                may_start = self.starts.has_graph
            elif name in _NEED_A_LAZY_VALUE:
                may_start = bool(self.starts.too_few) and log.is_open()  # only for the log's sake
            elif name in _EXPANDING and type(args[0]) is Tensor and args[0].requires_grad and not self._sees_all:
                result = self._call(name, function, args, kwargs or {})
                self.starts.expansion = weakref.ref(result), args[0]
                return result
            elif name == "__getitem__":
                may_start = type(args[1]) not in (int, slice) and args[0].is_floating_point()
            else:
                may_start = name in _MAY_START
            if self._idle_calls > costs.MOST_IDLE_CALLS and not self.recorder.regime.is_exported:
                self._give_up(args)
            elif may_start or self._holders or self._per_edge or self.recorder.updates or self._sees_all:
                return self._call(name, function, args, kwargs or {})
        return function(*args, **kwargs) if kwargs else function(*args)

    def _give_up(self, args: Sequence[Any]) -> None:
        """Torch puts a mode back after each call, so this one leaves between two: when a temporary is freed."""
        if self._holders or self.recorder.updates:
            self.recorder.settle(f"more than {costs.MOST_IDLE_CALLS} other calls follow")
        temporaries = [each for each in args if type(each) is Tensor]
        self._trigger = [weakref.ref(each, lambda _: self.depth() == 0 and self.leave()) for each in temporaries]

    def _call(self, spelled: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        (name, in_place), recorder, starts = operation_of(spelled), self.recorder, self.starts
        recorder.before_use(args, kwargs)
        lazies = found(Lazy, (args, kwargs)) if recorder.has_deferred or name == "set" else []
        if not (lazies or self._per_edge or name in _HAS_A_START):
            return starts.constants.run(name, function, args, kwargs)
        if any(each.recorder is FORWARDING for each in lazies):
            args, kwargs = mapped(Lazy, _forwarded, (args, kwargs))
            lazies = found(Lazy, (args, kwargs))
        may_start = recorder.strict and compat.autograd_context() == self.context
        if may_start and name in spellings.NAMES:
            if (result := self._started(starts.indexing, name, in_place, args, kwargs)) is not None:
                return result
            lazies = found(Lazy, (args, kwargs))
        if may_start and not in_place and (name in sparse.NAMES or (lazies and name in compact.NAMES)):
            if (result := self._started(sparse.start, starts, name, function, args, kwargs)) is not None:
                return result
            lazies = lazies and found(Lazy, (args, kwargs))
        may_spread = may_start and name in contractions.NAMES and starts.has_graph and recorder.regime.runs_the_code
        if (
            may_spread
            and (result := self._started(contractions.start, starts, name, function, args, kwargs)) is not None
        ):
            return result
        lazies = lazies and found(Lazy, (args, kwargs)) if may_spread else lazies
        may_adopt = bool(self._per_edge) or name in WITH_A_WEIGHT
        if lazies:
            if not any(each.recorder is recorder for each in lazies):
                return function(*args, **kwargs)
            del lazies
            if (result := self._on_lazy(spelled, function, args, kwargs)) is not None:
                self._idle_calls = 0
                return result
            args, kwargs = mapped(Lazy, real, (args, kwargs))
            may_adopt = False
        if not may_start or in_place or kwargs.get("inplace") or not args:
            return starts.constants.run(name, function, args, kwargs)
        result, call = None, (spelled, name, function, args, kwargs)
        if may_adopt:
            result = self._started(starts.on_edges, *call)
        if result is None and name in neighbours.COPYING and recorder.regime.is_eager:
            result = self._started(neighbours.copied, starts, *call)
        if result is None and starts.has_graph and name in PER_NODE:
            result = self._started(starts.on_nodes, *call)
        if result is not None:
            return result
        return starts.constants.run(name, function, args, kwargs)

    def _started(self, start: Callable[..., Any], *args: Any) -> Any:
        try:
            result = start(*args)
        except (TraceError, *BUGS) as error:
            return self.recorder.kernels.note("region", str(refusal(error)))
        if result is not None:
            self._idle_calls = 0
        return result

    def _on_lazy(self, spelled: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder, filled, name = self.recorder, self.starts.constants, operation_of(spelled)[0]
        value = args[0].value if args and recorder.owns(args[0]) else None
        if value and recorder.strict:
            if name in extremes.SIGNS and len(args) == 5:
                with self:
                    if result := extremes.extreme(extremes.SIGNS[name], function, *args):
                        return result
            is_plain = value.layout is Layout.IN_ORDER
            fills = name in _READ_THE_LAYOUT or (name in FILLED_BY and value.is_per_node)
            if name in _READ_ONLY_THE_FORM or (fills and is_plain):
                return filled.run(name, function, (of_same_form(args[0]), *args[1:]), kwargs)
        elif name in ("to", "type_as") and recorder.regime.is_plain(args[0]):
            return filled.run(name, function, *mapped(Lazy, of_same_form, (args, kwargs)))
        filled.use(args, kwargs)
        if name == "broadcast_tensors" and recorder.strict and recorder.regime.is_eager:
            shape = torch.broadcast_shapes(*(each.shape for each in args))
            return tuple(each if each.shape == shape else each.expand(shape) for each in args)
        return recorder.deferred(spelled, function, args, kwargs)


def _forwarded(tensor: Lazy) -> Tensor:
    return tensor.value if tensor.recorder is FORWARDING else tensor
