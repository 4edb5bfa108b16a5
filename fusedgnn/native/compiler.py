"""Finding a C compiler and running it."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fusedgnn.native import sources
from fusedgnn.native.targets import Target

_PROBE = """
#include <math.h>
#ifdef _OPENMP
#include <omp.h>
#endif
void fg_probe(float *values) {
#pragma omp parallel for
  for (int i = 0; i < 64; i++) values[i] = expf(values[i]);
}
"""
_MESSAGE_LIMIT = 4000


class Unavailable(RuntimeError):
    """Native code can be neither found nor built. The message says why."""


@dataclass(frozen=True)
class Compiler:
    """A working C compiler. Without `openmp`, what it builds runs on one thread."""

    command: tuple[str, ...]
    version: str
    openmp: bool

    def flags(self, target: Target) -> list[str]:
        """The flags that compile for `target`."""
        threading = "-fopenmp" if self.openmp else "-Wno-unknown-pragmas"
        strictness = ["-Werror"] if os.environ.get("FUSEDGNN_WERROR") == "1" else []
        return [*sources.CODE_FLAGS, threading, "-Wall", "-Wextra", *strictness, *target.flags, f"-I{sources.CSRC}"]

    def fingerprint(self) -> str:
        """Differs between compilers that could build different code."""
        return sources.digest(*self.command, self.version, str(self.openmp))

    def run(self, target: Target, *arguments: str | Path) -> None:
        """Run with the flags of `target`, then `arguments`."""
        _execute([*self.command, *self.flags(target), *map(str, arguments)])

    def link(self, target: Target, inputs: Sequence[Path], library: Path) -> None:
        """Build a shared library from C files or object files."""
        self.run(target, "-shared", *inputs, "-o", library, "-lm")


def find_compiler() -> Compiler | None:
    """The compiler that CC names or, with CC unset, the first of cc, gcc and clang that works."""
    return _search(os.environ.get("CC", "").strip(), os.environ.get("PATH"))


def require_compiler() -> Compiler:
    if compiler := find_compiler():
        return compiler
    if chosen := os.environ.get("CC", "").strip():
        raise Unavailable(f"CC={chosen!r} is not a working C compiler")
    raise Unavailable("no working C compiler was found: install gcc or clang, or name one in CC")


@cache
def _search(chosen: str, search_path: str | None) -> Compiler | None:
    for candidate in [chosen] if chosen else ["cc", "gcc", "clang"]:
        try:
            name, *options = [candidate] if os.path.isfile(candidate) else shlex.split(candidate)
            if program := shutil.which(name, path=search_path):
                return _examine((os.path.abspath(program), *options))
        except (Unavailable, OSError, ValueError):
            continue
    return None


def _examine(command: tuple[str, ...]) -> Compiler:
    version = _execute([*command, "--version"]).partition("\n")[0].strip()
    with tempfile.TemporaryDirectory(prefix="fusedgnn-") as folder:
        probe = Path(folder, "probe.c")
        probe.write_text(_PROBE)
        build = [*command, *sources.CODE_FLAGS, "-shared", str(probe), "-o", str(probe.with_suffix(".so")), "-lm"]
        try:
            _execute([*build, "-fopenmp"])
        except Unavailable:
            _execute(build)
            return Compiler(command, version, openmp=False)
    return Compiler(command, version, openmp=True)


def _execute(command: list[str]) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise Unavailable(f"{command[0]} could not be run: {error}") from error
    if done.returncode:
        raise Unavailable(f"{command[0]} failed with status {done.returncode}:\n{done.stderr[:_MESSAGE_LIMIT].strip()}")
    return done.stdout
