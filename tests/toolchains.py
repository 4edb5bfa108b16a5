"""Compilers and emulators that build C for each target as a stand-alone executable, and run it.

    @pytest.mark.parametrize("toolchain", TOOLCHAINS, ids=str)
    def test_kernel(toolchain, tmp_path):
        program = toolchain.build([source], {"FG_REAL_BITS": 32}, tmp_path / "kernel")
        output = toolchain.run(program, stdin=data)

A missing tool skips the test, or fails it where CI=true. An instruction set that the CPU lacks always skips.
"""

import os
import platform
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import pytest

__all__ = ["CSRC", "TOOLCHAINS", "Toolchain"]

CSRC = Path(__file__).resolve().parents[1] / "csrc"
FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fno-math-errno", "-Wall", "-Wextra", "-Werror")
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1")
AVX2 = ("avx2", "fma", "f16c")
AVX512 = ("avx512f", "avx512dq", "avx512bw", "avx512vl", "fma", "f16c")


@cache
def cpu_features():
    cpuinfo = Path("/proc/cpuinfo")
    return frozenset(cpuinfo.read_text().split()) if cpuinfo.exists() else frozenset()


@dataclass(frozen=True)
class Toolchain:
    name: str
    target: str  # portable, avx2, avx512 or neon
    compiler: str
    features: tuple[str, ...] = ()  # x86 extensions: the compiler may use them, so the CPU must have them
    flags: tuple[str, ...] = ()
    headers: tuple[str, ...] = ()  # needed beyond the compiler's own
    emulator: tuple[str, ...] = ()

    def __str__(self):
        return self.name

    def sanitized(self):
        """This toolchain with AddressSanitizer and UBSan; any finding fails `run`."""
        if self.emulator:
            raise ValueError(f"{self} runs under an emulator, where AddressSanitizer does not work")
        return replace(self, name=f"{self}-sanitized", flags=self.flags + SANITIZERS)

    def require(self):
        """Skip or fail the calling test unless this toolchain works here."""
        if lacking := set(self.features) - cpu_features():
            pytest.skip(f"this CPU lacks {', '.join(sorted(lacking))}")
        if problem := _missing_tool(self):
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{self}: {problem}")

    def build(self, sources, defines, output, flags=()):
        """Compile and link `sources` into the executable `output`, with `defines` as a mapping of macros."""
        self.require()
        macros = [f"-D{name}={value}" for name, value in defines.items()]
        compiled = self._compile([*macros, *flags, *sources], output)
        assert compiled.returncode == 0, f"{self} could not build {output}:\n{compiled.stderr[:4000]}"
        return Path(output)

    def run(self, executable, *arguments, stdin=b"", timeout=120):
        """The standard output of a successful run, as bytes."""
        # The leak checker needs ptrace, which containers often forbid.
        environment = {"ASAN_OPTIONS": "detect_leaks=0", **os.environ}
        command = [*self.emulator, str(executable), *map(str, arguments)]
        ran = subprocess.run(command, input=stdin, capture_output=True, timeout=timeout, env=environment)
        assert ran.returncode == 0, f"{command} ended with {ran.returncode}:\n{ran.stderr.decode(errors='replace')}"
        return ran.stdout

    def _compile(self, arguments, output):
        target = [f"-DFG_TARGET_{self.target.upper()}", *(f"-m{feature}" for feature in self.features)]
        command = [self.compiler, *FLAGS, *target, *self.flags, f"-I{CSRC}", *arguments, "-o", output, "-lm"]
        return subprocess.run(list(map(str, command)), capture_output=True, text=True)


@cache
def _missing_tool(toolchain):
    for program in (toolchain.compiler, *toolchain.emulator[:1]):
        if not shutil.which(program):
            return f"{program} is not installed"
    # Libraries, headers and sanitizer runtimes come in packages of their own.
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "empty.c")
        includes = "".join(f"#include <{header}>\n" for header in toolchain.headers)
        source.write_text(includes + "int main(void) { return 0; }\n")
        compiled = toolchain._compile([source], Path(folder, "empty"))
    return f"cannot build an empty program: {compiled.stderr[:500]}" if compiled.returncode else None


def _toolchains():
    on_arm = platform.machine() in ("aarch64", "arm64")
    native = {"portable": (), "neon": ()} if on_arm else {"portable": (), "avx2": AVX2, "avx512": AVX512}
    for compiler in ("gcc", "clang"):
        for target, features in native.items():
            yield Toolchain(f"{compiler}-{target}", target, compiler, features)
    if not on_arm:
        helpers = AVX2 if cpu_features().issuperset(AVX2) else ()  # optional: they make SIMDe quicker to compile
        yield Toolchain("simde-avx512", "avx512", "gcc", helpers, ("-DFG_SIMDE",), headers=("simde/simde-arch.h",))
        yield Toolchain("qemu-neon", "neon", "aarch64-linux-gnu-gcc", flags=("-static",), emulator=("qemu-aarch64",))


TOOLCHAINS = list(_toolchains())
