"""The C tree, and the content hashes that name what is built from it."""

import hashlib
import re
from functools import cache
from pathlib import Path

from fusedgnn.native.targets import Target

_PACKAGE = Path(__file__).resolve().parent.parent
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
PREBUILT = _PACKAGE / "_prebuilt"

# Contraction is off because a backward pass compares recomputed values bit for bit.
CODE_FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fPIC")
# Keeps the line numbers in the compiler's messages true to a kernel's source.
SOURCE_START = '\n#line 1 "<kernel>"\n'


def digest(*parts: str) -> str:
    """A short hash of some texts."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def headers_digest() -> str:
    """A hash of all that a kernel may include."""
    return _tree_digest("*.h", "simd/*.h")


def kernel_symbol(source: str, target: Target) -> str:
    """The kernel's C name. It covers all that the kernel is built from, so a stale library does not have it."""
    return f"fg_{target.name}_{digest(source, headers_digest(), *CODE_FLAGS, *target.flags)}"


def kernel_unit(source: str, target: Target) -> str:
    """The text to compile."""
    return f"#define FG_KERNEL {kernel_symbol(source, target)}{SOURCE_START}{source}\n"


def kernels_name(target: Target) -> str:
    """The name of a target's prebuilt library."""
    return f"kernels-{target.name}"


def runtime_name() -> str:
    """The name of the library of hand-written helpers, which covers all that it is built from."""
    return f"runtime-{digest(_tree_digest('*.h', 'simd/*.h', 'runtime/*.[ch]'), *CODE_FLAGS)}"


def runtime_files() -> list[Path]:
    return _files("runtime/*.c")


def declarations() -> str:
    """What Python may use of the C tree, as cffi reads it: of the preprocessor it knows only integer constants."""
    text = "\n".join(path.read_text(encoding="utf-8") for path in _files("call.h", "runtime/*.h"))
    text = re.sub(r"/\*.*?\*/|//[^\n]*|\\\n", " ", text, flags=re.DOTALL)
    return re.sub(r"^[ \t]*#(?!define +\w+ +\d+ *$).*$", "", text, flags=re.MULTILINE)


def _files(*patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in sorted(CSRC.glob(pattern))]


@cache
def _tree_digest(*patterns: str) -> str:
    return digest(*(f"{path.name}\0{path.read_text(encoding='utf-8')}" for path in _files(*patterns)))
