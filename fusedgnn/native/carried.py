"""Compiled kernels that travel with a model: a zip archive of libraries, each named by its kernel's symbol.

A symbol covers the source, the headers and the instruction set, so a kernel that does not fit is never asked for.
"""

import ctypes
import io
import zipfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from fusedgnn.native import jit, sources
from fusedgnn.native.hardware import core_count
from fusedgnn.native.leftovers import scratch_folder
from fusedgnn.native.openmp import open_library
from fusedgnn.native.targets import Target

#: The libraries that the user has trusted, by symbol.
LIBRARIES: dict[str, bytes] = {}


def pack(texts: Iterable[str], target: Target) -> bytes:
    """Raises `Unavailable`."""

    def built(source: str) -> tuple[str, bytes]:
        symbol = sources.kernel_symbol(source, target)
        build = partial(jit.build_kernel, sources.kernel_unit(source, target), target)
        return symbol, jit.load_or_build(symbol, build, lambda path: Path(path).read_bytes())

    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive, ThreadPoolExecutor(core_count()) as pool:
        for symbol, library in pool.map(built, dict.fromkeys(texts)):
            archive.writestr(zipfile.ZipInfo(symbol), library, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def adopt(packed: bytes) -> None:
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        LIBRARIES.update({symbol: archive.read(symbol) for symbol in archive.namelist()})


def library(symbol: str) -> ctypes.CDLL | None:
    """None also for one that this system cannot load."""
    if symbol not in LIBRARIES:
        return None
    try:
        with scratch_folder() as folder:
            (path := folder / f"{symbol}.so").write_bytes(LIBRARIES[symbol])
            return open_library(str(path))
    except OSError:
        return None
