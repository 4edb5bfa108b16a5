"""Take over a method of one module, and leave its class, its copies and its lifetime as they are."""

from __future__ import annotations

import copy
import inspect
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn import Module

from fusedgnn import compat
from fusedgnn.capture import dynamo


class Entry:
    """Stands in the module's `__dict__`, and calls its class's method by way of `run`.

    It refers to the module weakly, since a cycle would keep the weights after the model is deleted. If it outlives
    the module, as in `decode = Model().decode`, it goes on with the module's attributes.
    """

    def __init__(self, module: Module, name: str) -> None:
        self.name, self._class, self._state = name, type(module), vars(module)
        self.__module__ = getattr(getattr(type(module), name, None), "__module__", __name__)  # PyG reads it
        self.module: Callable[[], Any] = weakref.ref(module, partial(_let_go, vars(module), name))

    def run(self, module: Any, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @compat.passed_through
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if module is None:
            module = self._revived()
        return self.run(module, getattr(type(module), self.name), args, kwargs)

    def _revived(self) -> Module:
        module = object.__new__(self._class)
        module.__dict__ = self._state
        self.module = lambda: module
        return module

    @property
    def __wrapped__(self) -> Any:
        module = self._revived() if self.module() is None else self.module()
        return getattr(type(module), self.name).__get__(module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__self__", "__func__", "__name__", "__qualname__", "__code__", "__annotations__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __getstate__(self) -> dict[str, Any]:
        return {"layer": self.module(), "name": self.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Entry.__init__(self, state["layer"], state["name"])


dynamo.ENTRIES.add(Entry.__call__.__code__)


def _let_go(state: dict[str, Any], name: str, _: object) -> None:
    state.pop(name, None)


def is_overridden(module: Module, name: str) -> bool:
    """Whether the user has given this one object a method of their own."""
    return name in module.__dict__ and not isinstance(module.__dict__[name], Entry)


def attach(module: Module, kinds: dict[str, type[Entry]]) -> None:
    for name, kind in {**kinds, "__reduce_ex__": _Reducer, compat.REPLICATE: _Replicator}.items():
        if not is_overridden(module, name):
            vars(module)[name] = kind(module, name)


def detach(module: Module) -> None:
    for name in _kinds(vars(module)):
        del vars(module)[name]


def _kinds(state: dict[str, Any]) -> dict[str, type[Entry]]:
    return {name: type(value) for name, value in state.items() if isinstance(value, Entry)}


def without_entries(state: Any) -> Any:
    if type(state) is not dict:
        return state
    return {name: value for name, value in state.items() if not isinstance(value, Entry)}


class _Reducer(Entry):
    """A copy or a pickle gets entries of its own. A shallow one would otherwise call its original's methods."""

    def run(self, module: Any, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        build, arguments, *rest = method(module, *args)
        names = [name for name in _kinds(vars(module)) if not name.startswith("_")]
        bare = tuple(map(without_entries, arguments))
        return rebuilt, (build, bare, names), *map(without_entries, rest)


class _Replicator(Entry):
    def run(self, module: Any, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        attach(replica := method(module), _kinds(vars(module)))
        return replica


#: The kind of entry for each name. Any other name is that of a watched method, under "".
KINDS: dict[str, type[Entry]] = {}


def rebuilt(build: Callable[..., Module], arguments: Any, names: list[str]) -> Module:
    """Pickles name this function."""
    attach(module := build(*arguments), {name: KINDS.get(name, KINDS[""]) for name in names} | scripting())
    return module


def scripting() -> dict[str, type[Entry]]:
    return {"__prepare_scriptable__": KINDS["__prepare_scriptable__"]}


def shallow_twin(module: Module) -> Module:
    """It shares the parameters and buffers, but has containers of its own for its children and hooks."""
    twin = object.__new__(type(module))
    for name, value in without_entries(vars(module)).items():
        is_own = name == compat.CHILDREN or name.endswith("_hooks")
        vars(twin)[name] = copy.copy(value) if is_own else value
    return twin
