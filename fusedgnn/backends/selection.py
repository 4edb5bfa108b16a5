"""Which back end runs an operation."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.metadata import entry_points
from inspect import signature
from itertools import count
from typing import Any

import torch

from fusedgnn.backends.cpu import CpuBackend
from fusedgnn.backends.cuda import CudaBackend
from fusedgnn.backends.hybrid import HybridBackend
from fusedgnn.backends.protocol import Backend
from fusedgnn.backends.reference import ReferenceBackend
from fusedgnn.native.process import fork_safe_lock

ENTRY_POINTS = "fusedgnn.backends"

_BUILT_IN: dict[str, Backend] = {"cpu": CpuBackend(), "cuda": CudaBackend(), "reference": ReferenceBackend()}
# Compiled graphs can hold only plain values, so a back end travels as its key.
_by_key: weakref.WeakValueDictionary[str, Backend] = weakref.WeakValueDictionary(_BUILT_IN)
_registering = fork_safe_lock()
_instances = count()
_CPU = torch.device("cpu")


class _Chosen(threading.local):
    def __init__(self) -> None:
        self.key = ""


_chosen = _Chosen()


@contextmanager
def backend(name: str, **options: Any) -> Iterator[Backend]:
    """Run this thread's graph operations on the named back end. Their gradients use it too, wherever they are taken."""
    instance = _instance(name, options)
    with chosen(instance):
        yield instance


@contextmanager
def chosen(instance: Backend) -> Iterator[None]:
    """Choose a back end that exists already. One that is a context manager is entered too."""
    with _registering:
        key = next(key for key, known in list(_by_key.items()) if known is instance)
    outer, _chosen.key = _chosen.key, key
    try:
        # A GPU's backward pass would run on another thread, where checkpointing would recompute with another back end.
        with (
            torch.autograd.set_multithreading_enabled(False),
            instance if isinstance(instance, AbstractContextManager) else nullcontext(),
        ):
            yield
    finally:
        _chosen.key = outer


def _instance(name: str, options: dict[str, Any]) -> Backend:
    if name in _BUILT_IN and not options:
        return _BUILT_IN[name]
    if name in _BUILT_IN and name not in _FACTORIES:
        raise ValueError(f"the {name} back end takes no options, but got {', '.join(options)}")
    if name in _FACTORIES and not options.keys() <= (known := signature(_FACTORIES[name]).parameters.keys()):
        raise ValueError(f"the {name} back end takes the options {', '.join(known)}, but got {', '.join(options)}")
    instance = (_FACTORIES.get(name) or _plugin(name))(**options)
    with _registering:
        _by_key[f"{name}#{next(_instances)}"] = instance
    return instance


def _hybrid(
    host: str | Backend = "cpu",
    accelerator: str | Backend = "cuda",
    share: float | None = None,
    zero_copy: bool = False,
) -> Backend:
    host, accelerator = (_instance(each, {}) if isinstance(each, str) else each for each in (host, accelerator))
    return HybridBackend(host, accelerator, share, zero_copy)


_FACTORIES: dict[str, Callable[..., Backend]] = {"cuda": CudaBackend, "hybrid": _hybrid}


def _plugin(name: str) -> Callable[..., Backend]:
    plugins = entry_points(group=ENTRY_POINTS)
    if name not in plugins.names:
        names = sorted({*_BUILT_IN, *_FACTORIES, *plugins.names})
        raise ValueError(f"unknown back end {name!r}; choose from {', '.join(names)}")
    return plugins[name].load()


def current_key(device: torch.device) -> str:
    """The chosen back end; with none, the device decides."""
    if not _chosen.key and device == _CPU:
        return "cpu"
    if _chosen.key == "cpu" and device.type != "cpu":
        raise ValueError(f"the cpu back end needs tensors on the CPU, not on {device}")
    return _chosen.key or (device.type if device.type in ("cpu", "cuda") else "reference")


def by_key(key: str) -> Backend:
    return _BUILT_IN[key] if key in _BUILT_IN else _by_key[key]
