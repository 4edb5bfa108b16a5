"""Files and folders for work in progress, and the removal of those that a killed process left.

Their owner holds a lock on each, which the system releases however it dies. Whoever next works in the same folder
removes what is unlocked and has not changed lately.
"""

import os
import re
import secrets
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

if sys.platform != "win32":
    import fcntl

# Covers the moment between creating and locking, and a writer on a machine whose locks this one cannot see.
GRACE_SECONDS = 600
_NAME = re.compile(r"\.fusedgnn-[0-9a-f]{16}\.partial")


def new_path(folder: Path) -> Path:
    """An unused name in `folder`. Create it, and `claim` it."""
    if sys.platform != "win32":
        _sweep(folder, int(time.time()) // 60)
    return folder / f".fusedgnn-{secrets.token_hex(8)}.partial"


def claim(descriptor: int) -> bool:
    """Lock an open file until it is closed. False if it is locked already, or if its file system has no locks."""
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


@contextmanager
def _claimed(path: Path) -> Iterator[bool]:
    if sys.platform == "win32":
        yield False
        return
    access = os.O_RDONLY if path.is_dir() else os.O_WRONLY  # NFS locks only what is open for writing
    descriptor = os.open(path, access | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        yield claim(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A private folder, by default among the system's temporary files, removed when the block ends."""
    folder = new_path(parent or Path(tempfile.gettempdir()))
    try:
        folder.mkdir(mode=0o700)
        with _claimed(folder):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@lru_cache(maxsize=64)
def _sweep(folder: Path, _minute: int) -> None:
    """Cached, or writing many files to one folder would take quadratic time."""
    with suppress(OSError):
        for name in filter(_NAME.fullmatch, os.listdir(folder)):
            with suppress(OSError):
                _remove_if_abandoned(folder / name)


def _remove_if_abandoned(path: Path) -> None:
    status = path.lstat()
    if status.st_uid == os.geteuid() and time.time() - status.st_mtime > GRACE_SECONDS:
        with _claimed(path) as abandoned:
            if abandoned:
                shutil.rmtree(path) if stat.S_ISDIR(status.st_mode) else path.unlink()
