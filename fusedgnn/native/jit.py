"""The cache of libraries compiled just in time.

An entry is a library, or a part of a prelude, and its checksum, each renamed into place. Processes that race build the
same thing, so none takes a lock, and whatever fails the checksum is built again. The cache only saves time: when it
cannot be written or trusted, the library is loaded from the private folder in which it was built.
"""

import hashlib
import os
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from fusedgnn.native.compiler import Compiler, Unavailable, require_compiler
from fusedgnn.native.files import cache_folder, open_to_others, write_atomically
from fusedgnn.native.hardware import machine
from fusedgnn.native.leftovers import scratch_folder
from fusedgnn.native.prelude import Prelude
from fusedgnn.native.progress import compiling
from fusedgnn.native.sources import digest
from fusedgnn.native.targets import Target

Library = TypeVar("Library")

_FOLDER = "kernels-v1"
_MOST_BYTES = 1 << 29  # some 15,000 kernels
_warned_about: set[Path] = set()


def load_or_build(name: str, build: Callable[[Compiler, Path], None], load: Callable[[str], Library]) -> Library:
    """Load the library that `build` writes to the path it is given. `name` must cover its sources and flags."""
    compiler = require_compiler()
    entry = _entry(name, ".so", compiler)
    if entry and _is_intact(entry):
        with suppress(OSError):
            return load(str(entry))
    try:
        with scratch_folder() as folder:
            built = folder / f"{name}.so"
            with compiling():
                build(compiler, built)
            if entry:
                with suppress(OSError):
                    _store(built.read_bytes(), entry)
                    return load(str(entry))
            return load(str(built))
    except OSError as error:
        raise Unavailable(f"compiled code could not be written or loaded: {error}") from error


def build_kernel(unit: str, target: Target, compiler: Compiler, library: Path) -> None:
    """Build `library` from one translation unit, with the cache's prelude if that can be had."""
    source = library.with_name("kernel.c")
    source.write_text(unit, encoding="utf-8")
    header = None
    if prelude := Prelude.of(unit, target):
        with suppress(OSError, Unavailable):
            name, scratch = prelude.name(compiler), library.parent
            header = _ingredient(name, ".h.gch", prelude.build_header, compiler, scratch)
            if header and (driver := _ingredient(name, ".o", prelude.build_driver, compiler, scratch)):
                compiler.link(target, [*prelude.arguments(header), source, driver], library)
                return
    compiler.link(target, [source], library)
    if header:
        # The fault was not the kernel's. clang refuses a precompiled header once a file in it has been touched.
        with suppress(OSError):
            header.unlink()


def _ingredient(
    name: str, suffix: str, build: Callable[[Compiler, Path], None], compiler: Compiler, scratch: Path
) -> Path | None:
    """A cached file that goes into libraries, and so is guarded as they are. None if there is no safe place."""
    entry = _entry(name, suffix, compiler)
    if entry and not _is_intact(entry):
        build(compiler, scratch / entry.name)
        _store((scratch / entry.name).read_bytes(), entry)
    return entry


def _entry(name: str, suffix: str, compiler: Compiler) -> Path | None:
    """Where the cache keeps a file, or None if there is no safe place."""
    try:
        root = cache_folder()
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (root / _FOLDER).mkdir(mode=0o700, exist_ok=True)
        folder = (root / _FOLDER).resolve()
        entry = folder / f"{name}-{digest(compiler.fingerprint(), machine().cpu)[:16]}{suffix}"
        weak_spot = open_to_others(entry if entry.is_symlink() or entry.exists() else folder)
    except OSError:
        return None
    if weak_spot is None:
        return entry
    if folder not in _warned_about:
        _warned_about.add(folder)
        warnings.warn(
            f"other users own or can write {weak_spot}, so fusedgnn loads no code from there and compiles afresh; "
            "set FUSEDGNN_CACHE to a private folder",
            RuntimeWarning,
            stacklevel=2,
        )
    return None


def _is_intact(entry: Path) -> bool:
    """It also notes the use, in the time of the checksum's file."""
    # Loading a truncated library kills the process with SIGBUS, so this cannot be left to the loader.
    try:
        with suppress(OSError):
            os.utime(entry.with_suffix(".sha256"))
        return entry.with_suffix(".sha256").read_bytes() == _checksum(entry.read_bytes())
    except OSError:
        return False


def _store(built: bytes, entry: Path) -> None:
    for path, content in ((entry, built), (entry.with_suffix(".sha256"), _checksum(built))):
        with write_atomically(path, permissions=0o700) as file:
            file.write(content)
    _prune(entry.parent, int(time.time()) // 60)


@lru_cache(maxsize=8)
def _prune(folder: Path, _minute: int) -> None:
    """Drop the entries that were used least recently. A process that has loaded one keeps it."""
    entries: dict[str, list[tuple[float, int, Path]]] = {}
    for path in folder.glob("[!.]*"):
        with suppress(OSError):
            status = path.stat()
            entries.setdefault(path.name.partition(".")[0], []).append((status.st_mtime, status.st_size, path))
    total = 0
    for files in sorted(entries.values(), key=max, reverse=True):
        total += sum(size for _, size, _ in files)
        for _, _, path in files if total > _MOST_BYTES else ():
            with suppress(OSError):
                path.unlink()


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
