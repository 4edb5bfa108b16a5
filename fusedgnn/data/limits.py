"""Bounds on what an input may claim. They lie well above real use and are checked before memory is taken."""

import zipfile

from fusedgnn.native import usable_memory

MAX_NODES = 2**31 - 1
# A node that no edge mentions costs memory but no bytes of input.
FREE_NODES = 2**24
MAX_NODES_PER_EDGE = 16
MAX_LINE_LENGTH = 2**26
MAX_COLUMNS = 2**20
MAX_DOWNLOAD_BYTES = 2**35
# Edge lists shrink about 4 times under gzip, and the sparsest feature tables about 150 times.
FREE_EXPANSION_BYTES = 2**28
MAX_EXPANSION_RATIO = 250


def check_nodes(count: int, where: object) -> None:
    if not 0 <= count <= MAX_NODES:
        raise ValueError(f"{where}: {count:,} nodes is outside the supported range, 0 to {MAX_NODES:,}")


def check_nodes_are_backed(nodes: int, edges: int, where: object, fix: str = "") -> None:
    check_nodes(nodes, where)
    if nodes > FREE_NODES + MAX_NODES_PER_EDGE * edges:
        raise ValueError(
            f"{where}: {nodes:,} nodes are more than {FREE_NODES:,} and {MAX_NODES_PER_EDGE} per edge{fix}"
        )


def check_expansion(expanded: int, compressed: int, where: object) -> None:
    if expanded > FREE_EXPANSION_BYTES + MAX_EXPANSION_RATIO * compressed:
        raise ValueError(f"{where}: expands to more than {MAX_EXPANSION_RATIO} times its size; unpack it first")


def check_archive(members: list[zipfile.ZipInfo], size: int, where: object) -> None:
    """Sizes are the archive's own claims. `zipfile` holds it to them only for these methods, and in bounded reads."""
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise ValueError(f"{where}: is compressed by another method than deflate")
    check_expansion(sum(member.file_size for member in members), size, where)


def check_memory(needed: int, where: object) -> None:
    """Refuse work that a few bytes of input ask for and that could never fit this process."""
    if needed > (room := usable_memory()):
        raise ValueError(
            f"{where}: needs about {needed >> 20:,} MiB of memory; {room / 2**20:,.0f} MiB is all there is"
        )
