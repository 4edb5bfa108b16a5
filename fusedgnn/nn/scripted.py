"""Entries for modules whose code torch holds as a graph: those of TorchScript and of fx."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.nn import Module

from fusedgnn import compat
from fusedgnn.capture import idle, scripts, stack
from fusedgnn.capture.options import OPTIONS, Options, options_of
from fusedgnn.nn import entries, typed, watching


class _Method(entries.Entry):
    """A method of a ScriptModule. It answers for that, since torch reads its `graph` and `code`."""

    def __init__(self, module: Module, name: str) -> None:
        self.name, self.module, self.options = name, weakref.ref(module), options_of(module)
        self._owner = compat.script_object(module)
        self._method = compat.script_method(self._owner, name)

    @property
    def __wrapped__(self) -> Any:
        if (module := self.module()) is not None and compat.script_object(module) is not self._owner:
            _Method.__init__(self, module, self.name)  # torch has rebuilt it in place
        return self._method

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._method.__reduce_ex__(protocol)

    @compat.passed_through
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        method = self.__wrapped__
        may_watch = not torch.compiler.is_compiling() and stack.active() is None and not compat.is_jit_tracing()
        if may_watch and not idle.is_aside() and scripts.script_of(method).has_large_gathers(method, args, kwargs):
            return watching.watch(self.options, method, args, kwargs)
        return method(*args, **kwargs)


class _Copier(entries.Entry):
    """Torch builds a copy anew from the graph."""

    def run(self, module: Any, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return rebuilt(method, (module, *args), options_of(module))


class _Reducer(entries.Entry):
    def run(self, module: Any, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        build, arguments = method(module, *args)
        return rebuilt, (build, tuple(map(entries.without_entries, arguments)), options_of(module))


def rebuilt(build: Callable[..., Module], arguments: Any, options: Options) -> Module:
    """Pickles name this function."""
    typed.attach(module := build(*arguments))
    for each in module.modules() if isinstance(module, torch.jit.ScriptModule) else [module]:
        attach(each, options)
    return module


def _shallow_copy(module: Any) -> Any:
    return rebuilt(super(type(module), module).__copy__, (), options_of(module))


def attach(module: Module, options: Options) -> None:
    if not isinstance(module, (torch.jit.ScriptModule, fx.GraphModule)):
        return
    vars(module)[OPTIONS] = options
    if hasattr(type(module), "__deepcopy__"):
        vars(module)["__deepcopy__"] = _Copier(module, "__deepcopy__")
    if isinstance(module, fx.GraphModule):
        entries.attach(module, {"forward": watching.WatchedMethod} | entries.scripting())
        vars(module)["__reduce_ex__"] = _Reducer(module, "__reduce_ex__")
        type(module).__copy__ = _shallow_copy  # type: ignore[method-assign,assignment]  # each has a class of its own
        return
    for name in compat.script_method_names(compat.script_object(module)):
        if not name.startswith("_") and isinstance(getattr(module, name), (torch.ScriptMethod, _Method)):
            vars(module)[name] = _Method(module, name)


def detach(module: Module) -> None:
    if "__deepcopy__" in vars(module) and vars(type(module)).get("__copy__") is _shallow_copy:
        del type(module).__copy__  # type: ignore[attr-defined]
