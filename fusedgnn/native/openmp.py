"""Which OpenMP runtime the compiled code runs on: torch's where it can, so that both use one pool of threads."""

import ctypes
import os
import sys
import warnings
from functools import cache


class _SymbolInfo(ctypes.Structure):
    """`Dl_info`, which `dladdr` fills in."""

    _fields_ = (("path", ctypes.c_char_p), *((name, ctypes.c_void_p) for name in ("base", "symbol", "address")))


def open_library(path: str) -> ctypes.CDLL:
    """Load a library for good, and keep its OpenMP threads out of torch's way.

    Code from gcc runs on whichever runtime torch loaded, and code from clang does when that is LLVM's. Beside GNU's
    it brings LLVM's as a second one, whose idle threads would spin on torch's cores for 200 ms after each call.
    """
    if extension := getattr(sys.modules.get("torch._C"), "__file__", None):
        _export_runtime_of(extension)
    library = ctypes.CDLL(path)
    brought_its_own = hasattr(library, "kmp_set_defaults") and not hasattr(ctypes.CDLL(None), "kmp_set_defaults")
    if brought_its_own and not {"KMP_BLOCKTIME", "OMP_WAIT_POLICY"} & os.environ.keys():
        _sleep_when_idle(ctypes.cast(library.kmp_set_defaults, ctypes.c_void_p).value)
    return library


@cache
def _export_runtime_of(extension: str) -> None:
    """Make the symbols of a loaded library's runtime global, so that they win over those of any other copy.

    torch does that itself on x86-64. Its aarch64 wheels do not, and some name their copy `libgomp-HASH.so`, which the
    loader does not take for the `libgomp.so.1` that our libraries ask for.
    """
    function, info = getattr(ctypes.CDLL(extension), "GOMP_parallel", None), _SymbolInfo()
    if function and ctypes.CDLL(None).dladdr(function, ctypes.byref(info)):
        ctypes.CDLL(os.fsdecode(info.path), os.RTLD_GLOBAL | os.RTLD_NOLOAD)


@cache
def _sleep_when_idle(kmp_set_defaults: int) -> None:
    """Once per runtime, before any of its threads work."""
    ctypes.CFUNCTYPE(None, ctypes.c_char_p)(kmp_set_defaults)(b"KMP_BLOCKTIME=0")


def links_openmp(library: ctypes.CDLL) -> bool:
    """Whether a library that has parallel loops was built to run them in parallel."""
    return hasattr(library, "omp_get_thread_num")


@cache
def warn_of_one_thread(compiler: str | None) -> None:
    """Once for each compiler without OpenMP. None is the one that built the prebuilt libraries."""
    cause = f"{compiler} has no OpenMP" if compiler else "fusedgnn was built without OpenMP"
    warnings.warn(
        f"{cause}, so the kernels run on one thread; install gcc, or libomp for clang, and name that compiler in CC"
        + ("" if compiler else " when you reinstall fusedgnn"),
        RuntimeWarning,
        stacklevel=2,
    )
