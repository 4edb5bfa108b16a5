"""Which back end runs an operation."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.metadata import entry_points
from itertools import count
from typing import Any

import torch

from fusedgnn.backends.cpu import CpuBackend
from fusedgnn.backends.protocol import Backend
from fusedgnn.backends.reference import ReferenceBackend

ENTRY_POINTS = "fusedgnn.backends"

_BUILT_IN: dict[str, Backend] = {"cpu": CpuBackend(), "reference": ReferenceBackend()}
# Compiled graphs can hold only plain values, so a back end travels as its key.
_by_key: weakref.WeakValueDictionary[str, Backend] = weakref.WeakValueDictionary(_BUILT_IN)
_instances = count()
_CPU = torch.device("cpu")


class _Chosen(threading.local):
    def __init__(self) -> None:
        self.key = ""


_chosen = _Chosen()


@contextmanager
def backend(name: str, **options: Any) -> Iterator[Backend]:
    """Run this thread's graph operations on the named back end. Their gradients use it too, wherever they are taken."""
    if name in _BUILT_IN:
        if options:
            raise ValueError(f"the {name} back end takes no options, but got {', '.join(options)}")
        instance = _BUILT_IN[name]
    else:
        instance = _by_key[f"{name}#{next(_instances)}"] = _plugin(name)(**options)
    with chosen(instance):
        yield instance


@contextmanager
def chosen(instance: Backend) -> Iterator[None]:
    """Choose a back end that exists already. One that is a context manager is entered too."""
    key = next(key for key, known in list(_by_key.items()) if known is instance)
    outer, _chosen.key = _chosen.key, key
    try:
        with instance if isinstance(instance, AbstractContextManager) else nullcontext():
            yield
    finally:
        _chosen.key = outer


def _plugin(name: str) -> Callable[..., Backend]:
    plugins = entry_points(group=ENTRY_POINTS)
    if name not in plugins.names:
        raise ValueError(f"unknown back end {name!r}; choose from {', '.join(sorted({*_BUILT_IN, *plugins.names}))}")
    return plugins[name].load()


def current_key(device: torch.device) -> str:
    """The chosen back end; with none, the device decides."""
    if not _chosen.key and device == _CPU:
        return "cpu"
    if _chosen.key == "cpu" and device.type != "cpu":
        raise ValueError(f"the cpu back end needs tensors on the CPU, not on {device}")
    return _chosen.key or ("cpu" if device.type == "cpu" else "reference")


def by_key(key: str) -> Backend:
    return _by_key[key]
