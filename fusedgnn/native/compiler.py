"""Finding a C compiler and running it."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fusedgnn.native import sources
from fusedgnn.native.leftovers import scratch_folder
from fusedgnn.native.openmp import warn_of_one_thread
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
# gcc's loop optimiser may address memory from a null base. These two analyses then take the function to write nothing,
# and its calls are deleted.
_SAFEGUARDS = ("-fno-ipa-pure-const", "-fno-ipa-modref")


class Unavailable(RuntimeError):
    """Native code can be neither found nor built. The message says why."""


@dataclass(frozen=True)
class Compiler:
    """A working C compiler. Without `openmp`, what it builds runs on one thread."""

    command: tuple[str, ...]
    version: str
    openmp: bool
    safeguards: tuple[str, ...] = ()

    def flags(self, target: Target) -> list[str]:
        """The flags that compile for `target`."""
        threading = "-fopenmp" if self.openmp else "-Wno-unknown-pragmas"
        strictness = ["-Werror"] if os.environ.get("FUSEDGNN_WERROR") == "1" else []
        return [
            *sources.CODE_FLAGS,
            *self.safeguards,
            threading,
            "-Wall",
            "-Wextra",
            *strictness,
            *target.flags,
            f"-I{sources.CSRC}",
        ]

    def fingerprint(self) -> str:
        """Differs between compilers that could build different code."""
        return sources.digest(*self.command, self.version, str(self.openmp), *self.safeguards)

    def run(self, target: Target, *arguments: str | Path) -> None:
        """Run with the flags of `target`, then `arguments`. The compiler's own temporary files go beside its output."""
        scratch = Path(arguments[arguments.index("-o") + 1]).absolute().parent if "-o" in arguments else None
        _execute([*self.command, *self.flags(target), *map(str, arguments)], scratch)

    def link(self, target: Target, inputs: Sequence[str | Path], library: Path) -> None:
        """Build a shared library from C files or object files, which may come after options."""
        self.run(target, "-shared", *inputs, "-o", library, "-lm")


def find_compiler() -> Compiler | None:
    """The compiler that CC names or, with CC unset, the first of cc, gcc and clang that works."""
    found = _search(os.environ.get("CC", "").strip(), os.environ.get("PATH"))
    return found if isinstance(found, Compiler) else None


def require_compiler() -> Compiler:
    """`find_compiler`, for code that is about to be built. Raises `Unavailable`."""
    chosen = os.environ.get("CC", "").strip()
    found = _search(chosen, os.environ.get("PATH"))
    if isinstance(found, Compiler):
        if not found.openmp:
            warn_of_one_thread(found.command[0])
        return found
    if chosen:
        raise Unavailable(f"CC={chosen!r} is not a working C compiler{found}")
    raise Unavailable(f"no working C compiler was found: install gcc or clang, or name one in CC{found}")


@cache
def _search(chosen: str, search_path: str | None) -> Compiler | str:
    """Without one, a remark on what went wrong: a good compiler fails too when the disk is full."""
    remark = ""
    for candidate in [chosen] if chosen else ["cc", "gcc", "clang"]:
        try:
            name, *options = [candidate] if os.path.isfile(candidate) else shlex.split(candidate)
            if program := shutil.which(name, path=search_path):
                return _examine((os.path.abspath(program), *options))
        except (Unavailable, OSError, ValueError) as error:
            remark = remark or f" ({error})"
    return remark


def _examine(command: tuple[str, ...]) -> Compiler:
    version = _execute([*command, "--version"]).partition("\n")[0].strip()
    with scratch_folder() as folder:
        probe = folder / "probe.c"
        probe.write_text(_PROBE)
        build = [*command, *sources.CODE_FLAGS, "-shared", str(probe), "-o", str(probe.with_suffix(".so")), "-lm"]
        known = tuple(flag for flag in _SAFEGUARDS if _accepts(command, flag, probe))
        try:
            _execute([*build, "-fopenmp"], folder)
        except Unavailable:
            _execute(build, folder)
            return Compiler(command, version, False, known)
    return Compiler(command, version, True, known)


def _accepts(command: tuple[str, ...], flag: str, probe: Path) -> bool:
    try:
        _execute([*command, flag, "-Werror", "-E", str(probe)])
    except Unavailable:
        return False
    return True


def _execute(command: list[str], scratch: Path | None = None) -> str:
    environment = os.environ | {"TMPDIR": str(scratch)} if scratch else None
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", env=environment
        )
    except OSError as error:
        raise Unavailable(f"{command[0]} could not be run: {error}") from error
    if done.returncode:
        raise Unavailable(f"{command[0]} failed with status {done.returncode}:\n{done.stderr[:_MESSAGE_LIMIT].strip()}")
    return done.stdout
