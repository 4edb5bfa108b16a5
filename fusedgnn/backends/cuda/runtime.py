"""All that touches Triton or the driver."""

import hashlib
import linecache
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from types import ModuleType
from typing import Any

import numpy as np
import torch

from fusedgnn.native import Unavailable

OLDEST_TRITON = (3, 6)
# A backward pass compares recomputed values bit for bit, so no multiplication may be fused with an addition.
OPTIONS = {"enable_fp_fusion": False, "num_stages": 1}

_one_interpreter = threading.Lock()  # it keeps its state in globals


@cache
def _triton_or_reason() -> Any:
    try:
        import triton
    except ImportError:
        return "Triton is not installed; it comes with torch's CUDA builds for Linux, or from `pip install triton`"
    if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
        return f"Triton {triton.__version__} is older than {'.'.join(map(str, OLDEST_TRITON))}, which torch 2.11 brings"
    return triton


def triton() -> Any:
    module = _triton_or_reason()
    if isinstance(module, str):
        raise Unavailable(module)
    return module


def interpreting() -> bool:
    """Whether TRITON_INTERPRET=1 makes Triton run kernels on the CPU."""
    module = _triton_or_reason()
    return not isinstance(module, str) and bool(module.knobs.runtime.interpret)


def check_launcher() -> None:
    """Raises `Unavailable`. Triton builds its bridge to the driver on first use."""
    triton()
    if not interpreting() and (reason := _launcher_failure()):
        raise Unavailable(reason)


@cache
def _launcher_failure() -> str:
    try:
        triton().runtime.driver.active.get_current_target()
    except Exception as error:
        return f"Triton cannot start; it needs a C compiler and Python's headers ({error})"
    return ""


def default_device() -> torch.device:
    if interpreting():
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ValueError("torch finds no CUDA device; TRITON_INTERPRET=1 runs the same kernels on the CPU, slowly")
    return torch.device("cuda", torch.cuda.current_device())


def target_name(device: torch.device) -> str:
    return "interpreter" if interpreting() else _architecture(device)


@cache
def _architecture(device: torch.device) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def device_name(device: torch.device) -> str:
    return "interpreter" if interpreting() else torch.cuda.get_device_name(device)


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@lru_cache(maxsize=4096)
def kernel_of(source: str) -> Any:
    """The function `kernel` of a generated module. Triton keeps what it compiles in its own cache."""
    triton()
    name = f"fusedgnn_kernel_{hashlib.sha256(source.encode()).hexdigest()[:24]}"
    # Triton reads a function's source back, which `linecache` can serve with no file.
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    module = sys.modules.setdefault(name, ModuleType(name))
    exec(compile(source, name, "exec"), vars(module))
    return module.kernel


def launch(kernel: Any, grid: tuple[int, ...], arguments: Sequence[Any], device: torch.device, warps: int) -> None:
    """Queue a kernel on the device's current stream."""
    with _interpreter() if interpreting() else torch.cuda.device(device):
        kernel[grid](*arguments, num_warps=warps, **OPTIONS)


@contextmanager
def _interpreter() -> Iterator[None]:
    """Masked lanes hold anything, of which NumPy would warn."""
    with _one_interpreter, np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield
