"""Turning C into callables: from a prebuilt library where one has it, else through the just-in-time cache."""

import ctypes
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

from fusedgnn.native import carried, jit, sources
from fusedgnn.native.compiler import Compiler, Unavailable
from fusedgnn.native.hardware import core_count
from fusedgnn.native.openmp import links_openmp, open_library, warn_of_one_thread
from fusedgnn.native.process import fork_safe_lock
from fusedgnn.native.targets import TARGETS, Target, supported_targets


@dataclass(frozen=True)
class Kernel:
    """A loaded kernel. `function` takes a pointer to an `fg_call`, releases the GIL and returns a status."""

    function: Callable[[Any], int]
    tier: Literal["prebuilt", "carried", "jit"]


_ffi: Any = None
_ffi_lock = fork_safe_lock()


def ffi() -> Any:
    """The one `cffi.FFI`, which knows the declarations of `call.h` and of the runtime's headers."""
    global _ffi
    if _ffi is None:
        # Structs of two FFI objects are different types, so racing threads must end up with the same one.
        with _ffi_lock:
            if _ffi is None:
                try:
                    import cffi
                except ImportError:
                    raise Unavailable("cffi is not installed, and the CPU kernels need it") from None

                interface = cffi.FFI()
                interface.cdef(sources.declarations())
                interface._lock = _ffi_lock  # type: ignore[attr-defined]  # cffi's own could be held during a fork
                _ffi = interface
    return _ffi


def runtime() -> Any:
    """The cffi library of the hand-written helpers in `csrc/runtime`. Raises `Unavailable`."""
    library = _runtime_or_reason()
    if isinstance(library, str):
        raise Unavailable(library)
    return library


@cache
def _runtime_or_reason() -> Any:
    """A failure is remembered too, since callers with a fallback ask again for every graph."""

    def build(compiler: Compiler, library: Path) -> None:
        compiler.link(TARGETS["portable"], sources.runtime_files(), library)

    def load(path: str) -> Any:
        open_library(path)
        return ffi().dlopen(path)

    prebuilt = sources.PREBUILT / f"{sources.runtime_name()}.so"
    try:
        ffi()
        if prebuilt.is_file():
            with suppress(OSError):
                if not links_openmp(open_library(str(prebuilt))):  # the prebuilt kernels had the same compiler
                    warn_of_one_thread(None)
                return load(str(prebuilt))
        return jit.load_or_build(sources.runtime_name(), build, load)
    except Unavailable as error:
        return str(error)


def is_prebuilt(source: str, target: Target) -> bool:
    """Whether `load_kernel` needs no compiler for this kernel."""
    library = _prebuilt_library(target)
    return library is not None and hasattr(library, sources.kernel_symbol(source, target))


@cache
def load_kernel(source: str, target: Target) -> Kernel:
    """Load the C text that defines `int FG_KERNEL(const fg_call *call)`. Raises `Unavailable`."""
    if target in TARGETS.values() and target not in supported_targets():
        raise Unavailable(f"this processor cannot run {target.name} kernels")
    symbol = sources.kernel_symbol(source, target)
    if is_prebuilt(source, target):
        return Kernel(_function(_prebuilt_library(target), symbol), "prebuilt")
    if library := carried.library(symbol):
        return Kernel(_function(library, symbol), "carried")
    build = partial(jit.build_kernel, sources.kernel_unit(source, target), target)
    return Kernel(_function(jit.load_or_build(symbol, build, open_library), symbol), "jit")


def load_kernels(sources: Iterable[str], target: Target) -> list[Kernel]:
    """`load_kernel` for each source, in order, compiling on all cores."""
    texts = list(sources)
    with ThreadPoolExecutor(core_count()) as pool:
        kernels = {text: pool.submit(load_kernel, text, target) for text in dict.fromkeys(texts)}
    return [kernels[text].result() for text in texts]


@cache
def _prebuilt_library(target: Target) -> ctypes.CDLL | None:
    try:
        return open_library(str(sources.PREBUILT / f"{sources.kernels_name(target)}.so"))
    except OSError:
        return None


def _function(library: Any, symbol: str) -> Callable[[Any], int]:
    """ctypes finds a symbol without a declaration to parse, and never unloads it; cffi makes the cheaper call."""
    if not hasattr(library, symbol):
        raise Unavailable("the kernel's source does not define FG_KERNEL")
    return ffi().cast("int (*)(const void *)", ctypes.cast(getattr(library, symbol), ctypes.c_void_p).value)
