"""`explain`: a record of what ran, where, and why."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Entry:
    """One operation.

    Attributes:
        op: Its name; a gradient's ends in ".backward".
        backend: What ran it: a back end's name, or "pyg" for a layer that took PyG's own path.
        fused: Whether it ran as generated kernels.
        reason: Why it did not; else empty.
        target: The kernels' instruction set, or the GPU's architecture.
        tier: "prebuilt", "jit", or "library" for cuSPARSE.
    """

    op: str
    backend: str
    fused: bool
    reason: str = ""
    target: str | None = None
    tier: str | None = None


class _Open(threading.local):
    logs: tuple[list[Entry], ...] = ()
    label = ""


_open = _Open()


@contextmanager
def explain() -> Iterator[list[Entry]]:
    """Collect an `Entry` for every graph operation that this thread runs inside the block."""
    log: list[Entry] = []
    outer = _open.logs
    _open.logs = (*outer, log)
    try:
        # A GPU's backward pass would run on another thread.
        with torch.autograd.set_multithreading_enabled(False):
            yield log
    finally:
        _open.logs = outer


@contextmanager
def withheld() -> Iterator[list[Entry]]:
    """Collect entries, and keep them from the logs that are open."""
    outer, _open.logs = _open.logs, ([],)
    try:
        yield _open.logs[0]
    finally:
        _open.logs = outer


@contextmanager
def relabelled(backend: str) -> Iterator[None]:
    """Credit this thread's fused operations to a back end that has another do its arithmetic."""
    outer, _open.label = _open.label, _open.label or backend
    try:
        yield
    finally:
        _open.label = outer


def record(op: str, backend: str, reason: str = "", target: str | None = None, tier: str | None = None) -> None:
    """Note an operation. It counts as fused unless there is a reason."""
    for log in _open.logs:
        log.append(Entry(op, backend if reason else _open.label or backend, not reason, reason, target, tier))
