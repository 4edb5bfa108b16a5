"""What all generated kernels of one precision share, compiled once: the headers and the driver.

They are about half of the cost of compiling a small kernel with gcc, and more with clang.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from fusedgnn.native import sources
from fusedgnn.native.compiler import Compiler
from fusedgnn.native.targets import Target

_OPENING = re.compile(re.escape(sources.SOURCE_START) + r'#define FG_REAL_BITS (32|64)\n#include "kernel.h"\n')


@dataclass(frozen=True)
class Prelude:
    target: Target
    bits: int

    @classmethod
    def of(cls, unit: str, target: Target) -> "Prelude | None":
        """None for a unit that does not open as generated kernels do."""
        match = _OPENING.search(unit)
        return cls(target, int(match[1])) if match else None

    def name(self, compiler: Compiler) -> str:
        """Covers all that the two files are built from."""
        return f"prelude-{sources.digest(sources.headers_digest(), self._precision, *compiler.flags(self.target))}"

    def build_header(self, compiler: Compiler, path: Path) -> None:
        """`path` must end in `.gch`."""
        compiler.run(self.target, self._precision, "-x", "c-header", sources.CSRC / "prelude.h", "-o", path)

    def build_driver(self, compiler: Compiler, path: Path) -> None:
        source = sources.CSRC / "driver.h"
        compiler.run(self.target, self._precision, "-DFG_DRIVER_LINKED", "-c", "-x", "c", source, "-o", path)

    def arguments(self, header: Path) -> tuple[str | Path, ...]:
        """Both gcc and clang use `NAME.gch` when told to include `NAME`."""
        return self._precision, "-include", header.with_suffix("")

    @property
    def _precision(self) -> str:
        return f"-DFG_REAL_BITS={self.bits}"
