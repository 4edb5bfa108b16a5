"""Building the libraries that ship in a wheel: the runtime, and one library of kernels per target."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from fusedgnn.native import sources
from fusedgnn.native.compiler import Compiler, Unavailable, require_compiler
from fusedgnn.native.files import write_atomically
from fusedgnn.native.hardware import core_count
from fusedgnn.native.leftovers import scratch_folder
from fusedgnn.native.prelude import Prelude
from fusedgnn.native.targets import TARGETS, Target


def build_prebuilt(
    folder: str | os.PathLike[str], sources_for: Callable[[Target], Iterable[str]], targets: Iterable[Target]
) -> list[Path]:
    """Update the runtime and the kernels of `targets` in `folder`, and return their paths. Raises `Unavailable`."""
    compiler = require_compiler()
    runtime = Path(folder, f"{sources.runtime_name()}.so")
    _refresh(runtime, compiler, TARGETS["portable"], [path.read_text("utf-8") for path in sources.runtime_files()])
    for path in Path(folder).glob("runtime-*"):
        if path.stem != runtime.stem:
            path.unlink()
    libraries = [runtime]
    for target in targets:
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
    """One object file per unit, and the drivers that they need."""
    headers: dict[Prelude | None, tuple[str | Path, ...]] = {}
    drivers = []
    for prelude in dict.fromkeys(filter(None, (Prelude.of(unit, target) for unit in units))):
        header, driver = scratch / f"prelude{prelude.bits}.h.gch", scratch / f"driver{prelude.bits}.o"
        with suppress(Unavailable):
            prelude.build_header(compiler, header)
            prelude.build_driver(compiler, driver)
            headers[prelude] = prelude.arguments(header)
            drivers.append(driver)

    def compile_unit(number: int, unit: str) -> Path:
        path = scratch / f"unit{number}.c"
        path.write_text(unit, encoding="utf-8")
        output = path.with_suffix(".o")
        arguments = ("-iquote", sources.CSRC / "runtime", "-c", path, "-o", output)
        if header := headers.get(Prelude.of(unit, target)):
            with suppress(Unavailable):
                compiler.run(target, *header, *arguments)
                return output
        compiler.run(target, *arguments)
        return output

    longest_first = sorted(units, key=len, reverse=True)
    with ThreadPoolExecutor(core_count()) as pool:
        return [*pool.map(compile_unit, range(len(units)), longest_first), *drivers]
