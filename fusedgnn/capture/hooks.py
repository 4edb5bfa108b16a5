"""Calls that no torch function mode sees in time. They are wrapped only for as long as lazy tensors may exist."""

import threading
import weakref
from collections.abc import Callable
from functools import lru_cache, partial, wraps
from typing import Any

import torch
from torch import nn

from fusedgnn import compat
from fusedgnn.capture import stack
from fusedgnn.native.process import after_fork

#: The name under which a recorder is shown the `apply` of an autograd.Function.
FUNCTION = "autograd.Function"
#: The classes of lazy values. Each has a `recorder`.
LAZY_TYPES: set[type] = set()


@compat.passed_through
def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """An autograd.Function links its inputs into the graph before any hook of a tensor subclass runs."""
    function = partial(_unwatched, super(compat.FunctionRoot, cls).apply)
    for each in (*args, *kwargs.values()) if kwargs else args:
        if type(each) in LAZY_TYPES:
            return each.recorder.call(FUNCTION, function, args, kwargs)
    return function(*args, **kwargs)


@compat.passed_through
def _unwatched(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not compat.APPLIES_NATIVELY:
        return function(*args, **kwargs)
    with stack.suspended():
        return function(*args, **kwargs)


@compat.passed_through
def _watcher() -> Any:
    """That of the code itself, rather than of Dynamo's graph."""
    watcher = None if torch.compiler.is_dynamo_compiling() else stack.active()
    return watcher if watcher and (watcher.recorder.regime.is_exported or not torch.compiler.is_compiling()) else None


@compat.passed_through
def _attribute(cls: type, name: str) -> Any:
    """A native `apply` that was bound earlier shows only that it has begun. Any lazy tensor may be its argument."""
    if name == "setup_context" and (watcher := _watcher()):
        watcher.recorder.settle("an autograd.Function may take a per-edge tensor")
    return type.__getattribute__(cls, name)


@lru_cache(maxsize=64)
def _untracked(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    @compat.passed_through
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (watcher := _watcher()) is None:
            return method(self, *args, **kwargs)
        if isinstance(self, (torch.jit.ScriptFunction, torch.ScriptMethod)):
            return watcher.script(method, self, args, kwargs)
        return watcher.untracked(partial(method, self), args, kwargs, "a checkpoint or an attention module takes it")

    return call


# Under any function mode, torch's attention modules leave their fast path, whose results differ at padded positions.
_UNTRACKED: tuple[tuple[Any, str], ...] = (
    compat.CHECKPOINT,
    (torch.jit.ScriptFunction, "__call__"),
    (torch.ScriptMethod, "__call__"),
    *((cls, "forward") for cls in (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)),
)
_lock, _users = threading.RLock(), 0
_replaced: list[tuple[type, str, Any, Any]] = []  # the class, the name, what it had, and what it has


@after_fork
def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


def _install() -> None:
    global _users
    with _lock:
        _users += 1
        if _users == 1 and compat.CAN_CAPTURE:
            methods = [(cls, name, getattr(cls, name)) for cls, name in _UNTRACKED]
            wrappers = [(cls, name, _untracked(getattr(each, "__func__", each))) for cls, name, each in methods]
            wrappers.append((compat.FunctionRoot, "apply", classmethod(_apply)))  # type: ignore[arg-type]
            if compat.APPLIES_NATIVELY:
                wrappers.append((type(torch.autograd.Function), "__getattribute__", _attribute))
            for cls, name, wrapper in wrappers:
                _replaced.append((cls, name, vars(cls).get(name), wrapper))
                setattr(cls, name, wrapper)


def _remove() -> None:
    global _users
    with _lock:
        _users -= 1
        while _replaced and not _users:
            cls, name, before, wrapper = _replaced.pop()
            if vars(cls).get(name) is wrapper:
                delattr(cls, name) if before is None else setattr(cls, name, before)


class installed:
    def __enter__(self) -> None:
        _install()

    def __exit__(self, *error: object) -> None:
        _remove()


def keep_for(owner: object) -> None:
    _install()
    weakref.finalize(owner, _remove).atexit = False
