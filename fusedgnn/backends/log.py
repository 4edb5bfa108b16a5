"""`explain`: a record of what ran, where, and why."""

import sys
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import FrameType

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
        tier: "prebuilt", "jit", "carried" by an export, or "library" for cuSPARSE, or torch over chunks of edges.
        module: If it was not fused, the path within the model of the module that ran it, as in `named_modules`.
        file, line: If it was not fused, where in the user's code: the operation at fault, or else the call.
        way: On a GPU, how it was scheduled, such as "tiles" or "rows".
    """

    op: str
    backend: str
    fused: bool
    reason: str = ""
    target: str | None = None
    tier: str | None = None
    module: str | None = None
    file: str | None = None
    line: int | None = None
    way: str | None = None


Place = tuple[str, int]
_LIBRARIES = ("fusedgnn", "torch", "torch_geometric", "contextlib")


class _Open(threading.local):
    logs: tuple[list[Entry], ...] = ()
    label = ""
    fused = 0


_open = _Open()
#: How often each operation has run as generated kernels, in all threads.
FUSED: Counter[str] = Counter()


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


def record(
    op: str,
    backend: str,
    reason: str = "",
    target: str | None = None,
    tier: str | None = None,
    at: Place | None = None,
    module: object = None,
    way: str | None = None,
) -> None:
    """Note an operation. It counts as fused unless there is a reason."""
    _open.fused += backend not in ("pyg", "torch")
    if not reason:
        FUSED[op] += 1
    if _open.logs:
        origin = (_path_of(module), *(at or users_line())) if reason else ()
        entry = Entry(op, backend if reason else _open.label or backend, not reason, reason, target, tier, *origin)
        entry = replace(entry, way=way)
        for log in _open.logs:
            log.append(entry)


def is_open() -> bool:
    return bool(_open.logs)


def fused_so_far() -> int:
    """How many operations this thread has given to a back end."""
    return _open.fused


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def users_line() -> Place:
    """The innermost line on the stack that is not a library's, nor in the code that PyG generates for a layer."""
    for frame in _frames():
        home = frame.f_globals.get("__name__") or ""
        if home.partition(".")[0] not in _LIBRARIES and not home.endswith(("_propagate", "_edge_updater")):
            return frame.f_code.co_filename, frame.f_lineno
    return "", 0


def self_in(frame: FrameType) -> object:
    """Before Python 3.13 the frame keeps the copy of its locals. That would keep tensors alive."""
    variables = frame.f_locals
    owner = variables.get("self")
    if type(variables) is dict and not frame.f_trace and {"locals", "vars"}.isdisjoint(frame.f_code.co_names):
        variables.clear()
    return owner


def _path_of(module: object) -> str | None:
    """Within the outermost model on the stack. The default is the innermost module there."""
    methods = [frame for frame in _frames() if frame.f_code.co_varnames[:1] == ("self",)]
    running = [owner for frame in methods if isinstance(owner := self_in(frame), torch.nn.Module)]
    for model in reversed(running):
        for path, each in model.named_modules():
            if each is (running[0] if module is None else module):
                return path
    return None
