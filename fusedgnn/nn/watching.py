"""Run a model's methods, or a plain function, under a watcher."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property, partial, update_wrapper
from inspect import isfunction, isgeneratorfunction
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusedgnn import compat
from fusedgnn.backends import fusing, log
from fusedgnn.backends.selection import current_key
from fusedgnn.capture import dynamo, idle, stack
from fusedgnn.capture.lazy import Lazy, found, mapped, real
from fusedgnn.capture.options import OPTIONS, Options, options_of
from fusedgnn.capture.recorder import Recorder
from fusedgnn.capture.regime import Regime
from fusedgnn.capture.watcher import Watcher
from fusedgnn.graph.structure import HOST
from fusedgnn.nn import entries
from fusedgnn.nn.modules import weights_in
from fusedgnn.nn.stored import Watch, _Detach  # noqa: F401  Pickles of version 1 look for them here.
from fusedgnn.ops.regions import Regions
from fusedgnn.tape import costs

NOTHING_FUSED = "nothing in {} was fused; fusedgnn.compare(model, *inputs) tells why"
_NEVER_GATHER = ("torch.", *(f"torch_geometric.nn.{package}." for package in ("dense", "aggr", "norm")))
_IDS = (torch.int64, torch.int32)
_EAGER, _DEFAULTS = Regime(), Options()


@compat.passed_through
def _entered(history: idle.History, function: Callable[..., Any], args: Any, kwargs: Any, module: Any = None) -> Any:
    """A call of an accelerated method or function. An idle one pays only for what it passes here."""
    options = history.options or options_of(module)
    is_alone = not (compat.function_depth() or compat.saved_tensor_hooks() or compat.dynamo_is_running())
    if not (is_alone and options == _DEFAULTS) or (sizes := idle.sizes_of((*args, *kwargs.values()))) is None:
        return watch(options, function, args, kwargs, module)
    setting = getattr(module, "training", None), torch.is_grad_enabled(), current_key(HOST), costs.IGNORES_SIZES
    way = fusing.way_of(_described(history, module, args, setting, sizes)) if fusing.may_overrule() else ""
    if way == "kernels":
        return watch(Options(way), function, args, kwargs, module)
    if way == "torch":
        log.record(history.name, way, "fusedgnn.tune found torch faster at these sizes")
    if way == "torch" or (history.may_skip(setting, sizes) and not log.is_open()):
        try:
            idle.thread.is_aside = True
            return function(*args, **kwargs)
        finally:
            idle.thread.is_aside = False
    gains = idle.thread.gains
    result = watch(options, function, args, kwargs, module)
    history.note(setting, sizes, is_idle=idle.thread.gains == gains and may_watch())
    return result


def _described(history: idle.History, module: Any, args: Any, setting: tuple[Any, ...], sizes: list[int]) -> str:
    """What a tuned choice applies to, in any process."""
    parameters = module.parameters() if module is not None else iter(())
    device = next((each.device.type for each in chain(found(Tensor, args), parameters)), "")
    rounded = ",".join(str(size.bit_length()) for size in sizes)
    return (
        f"{history.name} weights={weights_in(module)} training={setting[0]} grad={setting[1]} {device} sizes={rounded}"
    )


@compat.passed_through
def watch(options: Options, function: Callable[..., Any], args: Any, kwargs: Any, module: Any = None) -> Any:
    """In a checkpoint, what it does depends on this call alone, since it must do the same again."""
    outer = stack.active()
    if outer is not None and outer.context == compat.autograd_context() and outer.recorder.strict:
        return outer.within(function, args, kwargs, module)
    if compat.dynamo_is_running():  # after a graph break
        dynamo.intercept()
        return function(*args, **kwargs)
    with stack.suspended():
        if lazies := found(Lazy, (args, kwargs)):
            if not all(each.recorder.computes for each in lazies):  # another front end's
                return function(*args, **kwargs)
            args, kwargs = mapped(Lazy, real, (args, kwargs))
        if not may_watch():
            return function(*args, **kwargs)
        if compat.dynamo_has_compiled():
            dynamo.intercept()
        recorder = Recorder(Regions(options), _EAGER, sys._getframe(), strict=True)
        return Watcher(recorder, _edge_counts((*args, *kwargs.values())), module).run(function, args, kwargs)


def may_watch() -> bool:
    return compat.CAN_CAPTURE and _runs_as_written() and not stack.has_other_modes()


def _runs_as_written() -> bool:
    return compat.is_plain_eager() and not compat.is_jit_tracing() and not compat.is_faked()


def _edge_counts(values: Any, depth: int = 2) -> list[int]:
    counts = []
    for value in values:
        if not isinstance(value, Tensor):
            counts += _edge_counts(_parts(value), depth - 1) if depth else []
        elif value.dtype in _IDS and value.dim() == 2 and not value.is_nested and 2 in value.shape:
            counts.append(value.numel() // 2)
    return counts


def _parts(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return value[:8]
    if isinstance(value, Mapping):
        return list(value.values())[:8]
    stores = () if isinstance(value, Module) else getattr(value, "edge_stores", ())  # of PyG's Data and HeteroData
    return [store.get("edge_index") for store in stores[:8]]


def watched(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    history = idle.History(getattr(function, "__qualname__", type(function).__qualname__), options)

    @compat.passed_through
    def watched_call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            dynamo.fuse_this_graph()
            return function(*args, **kwargs)
        return function(*args, **kwargs) if idle.is_aside() else _entered(history, function, args, kwargs)

    dynamo.ENTRIES.add(watched_call.__code__)
    vars(watched_call)[OPTIONS] = options
    return update_wrapper(watched_call, function, updated=())


def is_watched(function: Any) -> bool:
    return isfunction(function) and function.__code__ in dynamo.ENTRIES


class WatchedMethod(entries.Entry):
    @cached_property
    def _history(self) -> idle.History:
        return idle.History(f"{self._class.__qualname__}.{self.name}")

    @compat.passed_through
    def run(self, module: Any, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            dynamo.fuse_this_graph()
            return method(module, *args, **kwargs)
        if idle.is_aside():
            return method(module, *args, **kwargs)
        return _entered(self._history, partial(method, module), args, kwargs, module)


entries.KINDS[""] = WatchedMethod


def methods_of(module: Module) -> list[str]:
    """`forward`, and what else the model's own package gives it for users to call, such as `decode`."""
    cls, is_layer = type(module), hasattr(module, "propagate")
    homes = [owner.__module__ for owner in cls.__mro__ if not owner.__module__.startswith(_NEVER_GATHER)]

    def is_entry(owner: type, name: str) -> bool:
        own = not is_layer and owner.__module__.partition(".")[0] == homes[0].partition(".")[0]
        return name == "forward" or (own and not (name.startswith(("_", "reset_")) or hasattr(Module, name)))

    return [
        name
        for owner in cls.__mro__
        if issubclass(owner, Module) and not owner.__module__.startswith((*_NEVER_GATHER, "fusedgnn.nn."))
        for name, value in vars(owner).items()
        if isfunction(value) and not isgeneratorfunction(value) and is_entry(owner, name)
        if getattr(cls, name) is value
    ]


def options_within(model: Any) -> Options:
    owners = model.modules() if isinstance(model, Module) else [model] if is_watched(model) else []
    return next((options_of(each) for each in owners if OPTIONS in vars(each)), Options())


def warn_if_idle(model: Module) -> None:
    """After its next forward pass, if that fuses nothing."""
    if _count_before not in compat.forward_hooks(model)[0].values():
        model.register_forward_pre_hook(_count_before)
        model.register_forward_hook(_count_after)


_FUSED_BEFORE = "_fusedgnn_fused_before"


@compat.never_compiled
def _count_before(model: Module, args: Any) -> None:
    if not torch.compiler.is_compiling():
        vars(model)[_FUSED_BEFORE] = log.fused_so_far()


@compat.never_compiled
def _count_after(model: Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and _runs_as_written():
        # Within another of its methods, the result may still be lazy.
        if vars(model).get(_FUSED_BEFORE) == log.fused_so_far() and stack.active() is None:
            warnings.warn(NOTHING_FUSED.format(type(model).__name__), stacklevel=5)
        stop_listening(model)


def stop_listening(model: Module) -> None:
    vars(model).pop(_FUSED_BEFORE, None)
    for hooks in compat.forward_hooks(model):
        for key in [key for key, hook in hooks.items() if hook in (_count_before, _count_after)]:
            del hooks[key]
