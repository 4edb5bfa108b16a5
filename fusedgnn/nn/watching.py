"""Run a model's methods, or a plain function, under a watcher for as long as that finds something to fuse."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Hashable, Mapping
from functools import partial, update_wrapper
from inspect import isfunction, isgeneratorfunction
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusedgnn.backends import log
from fusedgnn.capture import effects
from fusedgnn.capture.deferral import real
from fusedgnn.capture.frames import never_compiled
from fusedgnn.capture.lazy import Lazy, mapped
from fusedgnn.capture.watcher import Options, Watcher, current
from fusedgnn.compat import is_plain_eager
from fusedgnn.nn.compiling import WATCH, fuse_this_graph, intercept_compiler
from fusedgnn.ops.regions import Regions

NOTHING_FUSED = "nothing in {} was fused; fusedgnn.compare(model, *inputs) tells why"
_NEVER_GATHER = ("torch.", *(f"torch_geometric.nn.{package}." for package in ("dense", "aggr", "norm")))
_MOST_KINDS = 1024


class Watch:
    """What is known of one module or function: the kinds of call in which there was nothing to fuse."""

    def __init__(self, cls: type | None, options: Options, only_in_training: bool = False) -> None:
        self.cls, self.options, self.only_in_training = cls, options, only_in_training
        self.idle: set[Hashable] = set()
        intercept_compiler()
        for owner, name in _methods_of(cls) if cls else ():
            setattr(owner, name, _Method(vars(owner)[name]))

    def __reduce__(self) -> tuple[Any, ...]:  # another process has yet to prepare the class
        return Watch, (self.cls, self.options, self.only_in_training)

    def run(self, function: Callable[..., Any], training: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        outer = current.watcher
        if outer is not None:
            if outer.is_paused or outer.context == effects.context():
                return function(*args, **kwargs)
            args, kwargs = mapped(Lazy, real, (args, kwargs))  # as they will be when a checkpoint calls again
        given, in_checkpoint = (*args, *kwargs.values()), effects.saves_by_hooks()
        kind = function, training, in_checkpoint, *map(_kind_of, given)
        is_idle = kind in self.idle and not log.is_open()
        if is_idle or Lazy in kind or (self.only_in_training and not training) or not _runs_as_written():
            return function(*args, **kwargs)
        watcher = Watcher(Regions(self.options), sys._getframe(), _edge_counts(given))
        result = watcher.run(function, args, kwargs)
        # A checkpoint needs its second run to save the same tensors in the same order.
        if not (watcher.fuses or (in_checkpoint and watcher.puts_off)):
            self.idle = {kind} if len(self.idle) >= _MOST_KINDS else self.idle | {kind}
        return result


def _runs_as_written() -> bool:
    return is_plain_eager() and not torch._C._is_tracing() and not effects.is_faked()


def _kind_of(value: Any, depth: int = 2) -> Hashable:
    """Calls of one kind are taken to run the same code on graphs of about one size."""
    if isinstance(value, Tensor):
        return Lazy if type(value) is Lazy else int(value.numel()).bit_length()
    if value is None or type(value) in (bool, str):
        return value
    return tuple([_kind_of(each, depth - 1) for each in _parts(value)]) if depth else None


def _parts(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return value[:8]
    if isinstance(value, Mapping):
        return list(value.values())[:8]
    stores = () if isinstance(value, Module) else getattr(value, "edge_stores", ())  # of PyG's Data and HeteroData
    return [store.get("edge_index") for store in stores[:8]]


def _edge_counts(values: Any, depth: int = 2) -> list[int]:
    counts = []
    for value in values:
        if not isinstance(value, Tensor):
            counts += _edge_counts(_parts(value), depth - 1) if depth else []
        elif (
            value.dtype in (torch.int64, torch.int32) and value.dim() == 2 and not value.is_nested and 2 in value.shape
        ):
            counts.append(value.numel() // 2)
    return counts


def watched(function: Callable[..., Any], watch: Watch | None = None) -> Callable[..., Any]:
    """Without `watch`, `function` is a method, and its module has one."""

    def watched_call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            fuse_this_graph()
            return function(*args, **kwargs)
        own = watch or vars(args[0]).get(WATCH)
        return own.run(function, not watch and args[0].training, args, kwargs) if own else function(*args, **kwargs)

    # Dynamo counts recompilations by code object.
    watched_call.__code__ = watched_call.__code__.replace(co_qualname=getattr(function, "__qualname__", "watched_call"))
    vars(watched_call)[WATCH] = watch
    return update_wrapper(watched_call, function, updated=())


def is_watched(function: Any) -> bool:
    return isfunction(function) and function.__code__.co_name == "watched_call"


class _Method:
    """Takes a method's place in its class. The class, and objects that are not accelerated, still give the method.

    A wrapper on the object would follow a copy back to the original, and a subclass would change the object's type.
    """

    stands_for_a_method = True

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.watched = function, watched(function)

    @never_compiled
    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self.function
        function = self.watched if WATCH in module.__dict__ else self.function
        return partial(function, module) if torch.compiler.is_dynamo_compiling() else MethodType(function, module)


def _methods_of(cls: type) -> list[tuple[type, str]]:
    """`forward`, and what else the model's own package gives it for users to call, such as `decode`."""
    is_layer = hasattr(cls, "propagate")

    def is_entry(owner: type, name: str) -> bool:
        own = not is_layer and owner.__module__.partition(".")[0] == cls.__module__.partition(".")[0]
        return name == "forward" or (own and not (name.startswith(("_", "reset_")) or hasattr(Module, name)))

    return [
        (owner, name)
        for owner in cls.__mro__
        if issubclass(owner, Module) and not owner.__module__.startswith((*_NEVER_GATHER, "fusedgnn.nn."))
        for name, value in vars(owner).items()
        if isfunction(value) and not isgeneratorfunction(value) and is_entry(owner, name)
    ]


def attach(module: Module, options: Options) -> None:
    if type(module).__module__.startswith(_NEVER_GATHER):
        return
    # Under any torch function mode, it leaves the path on which padded positions come out as zeros.
    only_in_training = any(isinstance(each, torch.nn.TransformerEncoder) for each in module.modules())
    vars(module)[WATCH] = Watch(type(module), options, only_in_training)
    _make_scriptable(module)


def options_of(model: Any) -> Options:
    watches = [
        vars(each).get(WATCH)
        for each in (model.modules() if isinstance(model, Module) else [model] * is_watched(model))
    ]
    return next((watch.options for watch in watches if watch), Options())


def detach(module: Module) -> Module:
    vars(module).pop(WATCH, None)
    _stop_listening(module)
    if type(vars(module).get("__prepare_scriptable__")) is _Detach:
        del vars(module)["__prepare_scriptable__"]
    return module


class _Detach:
    """TorchScript compiles the methods as they were written."""

    def __call__(self) -> Module:
        module = detach(sys._getframe(1).f_locals["obj"])  # its only caller's; a reference would make a cycle
        return module.__prepare_scriptable__() if hasattr(module, "__prepare_scriptable__") else module  # type: ignore[operator]


def _make_scriptable(module: Module) -> None:
    if "__prepare_scriptable__" not in vars(module):
        vars(module)["__prepare_scriptable__"] = _Detach()


def warn_if_idle(model: Module) -> None:
    """After its next forward pass, if that fuses nothing."""
    if not isinstance(model, torch.jit.ScriptModule) and _count_before not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_count_before)
        model.register_forward_hook(_count_after)
        _make_scriptable(model)


_FUSED_BEFORE = "_fusedgnn_fused_before"


@never_compiled
def _count_before(model: Module, args: Any) -> None:
    if not torch.compiler.is_compiling():
        vars(model)[_FUSED_BEFORE] = log.fused_so_far()


@never_compiled
def _count_after(model: Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and _runs_as_written():
        # Within another of its methods, the result may still be lazy.
        if vars(model).get(_FUSED_BEFORE) == log.fused_so_far() and current.watcher is None:
            warnings.warn(NOTHING_FUSED.format(type(model).__name__), stacklevel=5)
        _stop_listening(model)


def _stop_listening(model: Module) -> None:
    vars(model).pop(_FUSED_BEFORE, None)
    for hooks in (model._forward_pre_hooks, model._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in (_count_before, _count_after)]:
            del hooks[key]
