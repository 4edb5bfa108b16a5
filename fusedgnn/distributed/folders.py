"""A folder of shards, which holds one whole set at any moment.

A new set is written aside, and takes effect when its folder is renamed to `_INCOMING`. Then the old files are removed,
and the new ones moved to their places. Readers look there first, so a kill during these steps loses nothing.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fusedgnn.native.leftovers import scratch_folder

_INCOMING = "incoming-shards"
_NAME = re.compile(r"shard-(\d+)-of-(\d+)\.npz")


def shard_name(part: int, parts: int) -> str:
    return f"shard-{part}-of-{parts}.npz"


def current_shards(folder: Path) -> dict[tuple[int, int], Path]:
    """The files of the set that is in effect, by their part and number of parts."""
    incoming, placed = _listed(folder / _INCOMING), _listed(folder)
    if not incoming:
        return placed
    # No file is moved while an old one is left, so those that `incoming` lacks are new.
    counts = {parts for _, parts in incoming}
    return {key: path for key, path in placed.items() if key[1] in counts} | incoming


@contextmanager
def replacing_shards(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose shards replace those of `folder` if the block ends without an error."""
    folder.mkdir(parents=True, exist_ok=True)
    _finish(folder)
    with scratch_folder(folder) as scratch:
        new = scratch / _INCOMING
        new.mkdir()
        yield new
        _flush(new)
        new.rename(folder / _INCOMING)
    _finish(folder)


def _finish(folder: Path) -> None:
    incoming = folder / _INCOMING
    if not incoming.is_dir():
        return
    _flush(folder)
    for stale in set(_listed(folder).values()) - set(current_shards(folder).values()):
        stale.unlink()
    _flush(folder)
    for path in _listed(incoming).values():
        path.replace(folder / path.name)
    incoming.rmdir()


def _listed(folder: Path) -> dict[tuple[int, int], Path]:
    paths = folder.iterdir() if folder.is_dir() else ()
    return {(int(match[1]), int(match[2])): path for path in paths if (match := _NAME.fullmatch(path.name))}


def _flush(folder: Path) -> None:
    """Keeps the steps in order through a power cut, where the file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
