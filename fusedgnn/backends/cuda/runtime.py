"""All that touches Triton or the driver."""

import hashlib
import linecache
import re
import sys
import threading
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, lru_cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from fusedgnn.native import Unavailable

OLDEST_TRITON = (3, 4)
# A backward pass compares recomputed values bit for bit, so no multiplication may be fused with an addition.
OPTIONS = {"enable_fp_fusion": False, "num_stages": 1}
ALIGNMENT = 16  # bytes; Triton compiles a kernel again for a tensor that has less
_WARP = 32
_AS_IS = nullcontext()

_compiled: dict[Hashable, Any] = {}
_one_interpreter = threading.Lock()  # it keeps its state in globals


@cache
def _triton_or_reason() -> Any:
    try:
        import triton
    except ImportError:
        return "Triton is not installed; it comes with torch's CUDA builds for Linux, or from `pip install triton`"
    if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
        return f"Triton {triton.__version__} is older than {'.'.join(map(str, OLDEST_TRITON))}, which torch 2.8 brings"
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


def check_device(device: torch.device) -> None:
    if device.type != "cuda" and not interpreting():
        raise ValueError(
            f'the cuda back end needs tensors on a GPU, not on {device}: move them with .to("cuda") '
            "or --device cuda, or set TRITON_INTERPRET=1 before Python starts to run its kernels on the CPU, slowly"
        )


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


class Resources(NamedTuple):
    """What a compiled kernel needs."""

    spilled: int  # bytes of each thread that lie in memory for want of registers
    fits: bool  # whether the device has the shared memory, and the registers for that many threads


def resources(kernel: Any, arguments: Sequence[Any], device: torch.device, warps: int) -> Resources:
    """Compiles a kernel without running it. Raises `Unavailable`."""
    with selected(device):
        try:
            compiled = kernel.warmup(*arguments, grid=(1,), num_warps=warps, **OPTIONS)
        except Exception as error:  # each of the compiler's stages has its own kind
            raise _not_compiled(error) from error
        return _loaded(compiled)


def _loaded(compiled: Any) -> Resources:
    try:
        compiled._init_handles()
    except triton().OutOfResources:
        return Resources(0, fits=False)
    fits = _WARP * compiled.metadata.num_warps <= compiled.n_max_threads  # of which Triton complains only once
    return Resources(spilled(4 * compiled.n_spills, compiled.asm["ptx"]), fits)  # it counts words


def spilled(local_bytes: int, ptx: str) -> int:
    """A thread's local memory, less the arrays that it declares: sine and cosine keep one for huge arguments."""
    declared = sum(int(size) + -int(size) % 8 for size in re.findall(r"__local_depot\d+\[(\d+)\]", ptx))
    return max(local_bytes - declared, 0)


def launch(kernel: Any, grid: tuple[int, ...], arguments: Sequence[Any], device: torch.device, warps: int) -> Any:
    """Queue a kernel on the device's current stream. Returns what was compiled, if anything. Raises `Unavailable`."""
    if interpreting():
        with _interpreter():
            kernel[grid](*arguments, num_warps=warps, **OPTIONS)
        return None
    try:
        with selected(device):
            return kernel[grid](*arguments, num_warps=warps, **OPTIONS)
    except Exception as error:
        # Other strides or alignments are compiled anew. An error of the device itself is not ours to hide.
        if resources(kernel, arguments, device, warps).fits:
            raise
        raise _not_compiled(error) from error


class Bound:
    """A kernel with all but its last arguments. Later calls must bring tensors of the first's types and alignments.

    Those skip Triton's search for the variant to run, as does the first if an earlier one has found it.
    The device must be selected.
    """

    def __init__(
        self,
        kernel: Any,
        grid: tuple[int, int],
        warps: int,
        device: torch.device,
        given: Sequence[Any],
        fixed: Sequence[int],
    ) -> None:
        """`given` are lists, None, and counts on which the kernel is not specialised. `fixed` are compiled in."""
        self.kernel, self.grid, self.warps, self.device = kernel, (*grid, 1), warps, device
        self.head, self.stream = (*given, *fixed), current_stream(device)
        self.variant = (kernel.fn, warps, device, *map(_form, given), *fixed)
        self.direct: Any = None

    def __call__(self, *tensors: Any) -> None:
        if self.direct is None:
            variant = (*self.variant, *map(_form, tensors))
            if _compiled.get(variant) is None:
                _compiled[variant] = self.through_triton(*tensors)
                return
            self.direct = _compiled[variant][self.grid]
        self.direct(*self.head, *tensors, stream=self.stream)

    def through_triton(self, *tensors: Any) -> Any:
        return launch(self.kernel, self.grid, (*self.head, *tensors), self.device, self.warps)

    def resources(self, *tensors: Any) -> Resources:
        return resources(self.kernel, (*self.head, *tensors), self.device, self.warps)


def _form(argument: Any) -> Hashable:
    """All that Triton compiles in of it."""
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.data_ptr() % ALIGNMENT == 0
    return None if argument is None else argument >= 2**31


def current_stream(device: torch.device) -> int:
    return _stream_getter()(device.index) if device.type == "cuda" else 0


@cache
def _stream_getter() -> Any:
    check_launcher()
    return triton().runtime.driver.active.get_current_stream


def allows_tf32() -> bool:
    """In torch's own float32 products. Its older flag raises once the newer one has been set."""
    newer = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return newer == "tf32" if newer else torch.backends.cuda.matmul.allow_tf32


def selected(device: torch.device) -> Any:
    return (
        torch.cuda.device(device) if device.type == "cuda" and device.index != torch.cuda.current_device() else _AS_IS
    )


def _not_compiled(error: Exception) -> Unavailable:
    cause = (str(error).strip().splitlines() or [""])[-1]
    return Unavailable(f"Triton cannot build a kernel for this GPU ({type(error).__name__}: {cause})")


@contextmanager
def _interpreter() -> Iterator[None]:
    """Masked lanes hold anything, of which NumPy would warn."""
    with _one_interpreter, np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield
