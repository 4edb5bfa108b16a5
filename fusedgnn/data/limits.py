"""Bounds on what an input may claim. They lie well above real use and are checked before memory is taken."""

import os

MAX_NODES = 2**31 - 1
MAX_LINE_LENGTH = 2**26
# Edge lists shrink about 4 times under gzip, and the sparsest feature tables about 150 times.
FREE_EXPANSION_BYTES = 2**28
MAX_EXPANSION_RATIO = 250


def check_nodes(count: int, where: object) -> None:
    if not 0 <= count <= MAX_NODES:
        raise ValueError(f"{where}: {count:,} nodes is outside the supported range, 0 to {MAX_NODES:,}")


def check_expansion(expanded: int, compressed: int, where: object) -> None:
    if expanded > FREE_EXPANSION_BYTES + MAX_EXPANSION_RATIO * compressed:
        raise ValueError(
            f"{where}: expands to more than {MAX_EXPANSION_RATIO} times its size; if that is right, unpack it first"
        )


def check_memory(needed: int, where: object) -> None:
    """Refuse work that a few bytes of input ask for and that could never fit this machine."""
    try:
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):  # Windows has no sysconf.
        return
    if needed > installed > 0:
        raise ValueError(f"{where}: needs about {needed >> 30:,} GiB of memory; this machine has {installed >> 30} GiB")
