"""Building the libraries that ship in a wheel: the runtime, and one library of kernels per target."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from fusedgnn.native import sources
from fusedgnn.native.compiler import Compiler, Unavailable, require_compiler
from fusedgnn.native.files import write_atomically
from fusedgnn.native.hardware import core_count
from fusedgnn.native.leftovers import scratch_folder
from fusedgnn.native.targets import TARGETS, Target, platform_targets


def build_prebuilt(folder: str | os.PathLike[str], sources_for: Callable[[Target], Iterable[str]]) -> list[Path]:
    """Bring the libraries in `folder` up to date, and return their paths. Raises `Unavailable`."""
    compiler = require_compiler()
    runtime = Path(folder, f"{sources.runtime_name()}.so")
    _refresh(runtime, compiler, TARGETS["portable"], [path.read_text("utf-8") for path in sources.runtime_files()])
    for path in Path(folder).glob("runtime-*"):
        if path.stem != runtime.stem:
            path.unlink()
    libraries = [runtime]
    for target in platform_targets():
        if units := [sources.kernel_unit(source, target) for source in sorted(set(sources_for(target)))]:
            libraries.append(Path(folder, f"{sources.kernels_name(target)}.so"))
            _refresh(libraries[-1], compiler, target, units)
    return libraries


def _refresh(library: Path, compiler: Compiler, target: Target, units: list[str]) -> None:
    """Build `library` from translation units, unless its stamp says that it was built from the same."""
    stamp = library.with_suffix(".stamp")
    wanted = sources.digest(compiler.fingerprint(), *units)
    if library.is_file() and stamp.is_file() and stamp.read_text() == wanted:
        return
    with scratch_folder() as scratch:
        built = scratch / library.name
        compiler.link(target, _compile(compiler, target, units, scratch), built)
        stamp.unlink(missing_ok=True)
        with write_atomically(library, permissions=0o755) as file:
            file.write(built.read_bytes())
    stamp.write_text(wanted)


def _compile(compiler: Compiler, target: Target, units: list[str], scratch: Path) -> list[Path]:
    """One object file per unit. The headers that most of them open with are parsed once."""
    preludes = Counter(filter(None, map(_prelude, units)))
    shared = max(preludes, key=preludes.__getitem__, default="")
    header = _precompile(compiler, target, shared, scratch) if preludes[shared] > 1 else None

    def compile_unit(number: int, unit: str) -> Path:
        path = scratch / f"unit{number}.c"
        path.write_text(unit, encoding="utf-8")
        output = path.with_suffix(".o")
        arguments = ("-iquote", sources.CSRC / "runtime", "-c", path, "-o", output)
        if header and _prelude(unit) == shared:
            with suppress(Unavailable):
                compiler.run(target, "-include", header, *arguments)
                return output
        compiler.run(target, *arguments)
        return output

    longest_first = sorted(units, key=len, reverse=True)
    with ThreadPoolExecutor(core_count()) as pool:
        return list(pool.map(compile_unit, range(len(units)), longest_first))


def _prelude(unit: str) -> str:
    """The definitions and includes that a kernel's source opens with, as far as the last include."""
    source = re.sub(r"/\*.*?\*/|//[^\n]*", "", unit.partition(sources.SOURCE_START)[2], flags=re.DOTALL)
    match = re.match(r"(\s*#(define|include) .*\n)*\s*#include .*\n", source)
    return match[0].lstrip() if match else ""


def _precompile(compiler: Compiler, target: Target, prelude: str, scratch: Path) -> Path | None:
    """Both gcc and clang use `NAME.gch` when told to include `NAME`."""
    header = scratch / "prelude.h"
    header.write_text(prelude, encoding="utf-8")
    try:
        compiler.run(target, "-x", "c-header", header, "-o", f"{header}.gch")
    except Unavailable:
        return None
    return header
