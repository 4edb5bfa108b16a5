"""Where stored files live, how they are written and checked, and whether code may be loaded from them."""

import errno
import os
import stat
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from fusedgnn.native.leftovers import claim, new_path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_END_RECORD_BYTES = 22
_DOS_FOLDER = 0x10


def cache_folder() -> Path:
    """FUSEDGNN_CACHE, or else `fusedgnn` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("FUSEDGNN_CACHE"):
        return Path(os.path.expanduser(chosen)).absolute()
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path(os.path.expanduser("~/.cache")).absolute()) / "fusedgnn"


@contextmanager
def write_atomically(
    path: str | os.PathLike[str], mode: str = "wb", *, permissions: int | None = None
) -> Iterator[IO[Any]]:
    """Yield an open file (`mode` "wb", or "w" for UTF-8) that replaces `path` when the block ends without an error.

    Readers see the old content or the new, never a part. Missing folders are created. A full disk is an
    `OSError` that names `path`. Without `permissions`, a replaced file keeps its own, and its group.
    """
    encoding = None if "b" in mode else "utf-8"
    if os.path.exists(path) and not os.path.isfile(path):
        # A pipe or a device is written to, not replaced.
        with open(path, mode, encoding=encoding) as file:
            yield file
        return
    destination = Path(os.path.realpath(path))
    destination.parent.mkdir(parents=True, exist_ok=True)
    partial = new_path(destination.parent)

    def create(name: str, flags: int) -> int:
        if permissions is not None or not destination.exists():
            return os.open(name, flags | os.O_EXCL, permissions or 0o666)
        descriptor, old = os.open(name, flags | os.O_EXCL, 0o600), destination.stat()
        with suppress(OSError):  # Only a member may give a file to a group, and only root to another owner.
            os.fchown(descriptor, -1, old.st_gid)
            os.fchown(descriptor, old.st_uid, -1)
        is_same_group = os.fstat(descriptor).st_gid == old.st_gid
        with suppress(OSError):  # Some file systems have no permissions.
            os.fchmod(descriptor, old.st_mode & (0o777 if is_same_group else 0o707))
        return descriptor

    earlier = sys.exception()
    try:
        with open(partial, mode, encoding=encoding, opener=create) as file:
            claim(file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(destination)
    except Exception as error:
        match _stoppage(error, since=earlier):
            case KeyboardInterrupt() as interrupt:
                raise interrupt from None
            case OSError(filename=None) as full if full.strerror == os.strerror(full.errno or 0):  # names no place yet
                raise OSError(full.errno, full.strerror, os.fspath(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def naming_a_full_disk(folder: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM or str(error.strerror).startswith("the disk"):
            raise
        raise OSError(error.errno, f"the disk of {folder} is full ({error.strerror}): {advice}") from None


def _stoppage(error: BaseException | None, since: BaseException | None) -> BaseException | None:
    """The Ctrl-C or the full disk behind an error. torch's writer hides them, as it fails again in closing."""
    found = None
    while error is not None and error is not since:
        if isinstance(error, KeyboardInterrupt):
            return error
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            found = found or error
        error = error.__context__
    return found


def verify_archive(file: IO[bytes]) -> None:
    """Raise unless a zip archive has all its members, each with its CRC. Leaves the file at its start.

    torch checks no CRC, and NumPy none of a member whose damaged header stops it reading early.
    """
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        for member in members:
            with archive.open(member) as content:
                while content.read(2**20):
                    pass
        # A damaged length in the directory hides the entries after it, and `zipfile` does not count them.
        file.seek(-_END_RECORD_BYTES - len(archive.comment), os.SEEK_END)
        count = int.from_bytes(file.read(_END_RECORD_BYTES)[10:12], "little")
    if count != min(len(members), 0xFFFF):
        raise zipfile.BadZipFile(f"the archive lists {len(members)} of its {count} members")
    if any(member.external_attr & _DOS_FOLDER for member in members):  # torch would leave such a tensor unfilled
        raise zipfile.BadZipFile("a member of the archive is marked as a folder")
    file.seek(0)


def open_to_others(path: Path) -> Path | None:
    """The file or folder, at or above the resolved `path`, through which another user could change it, if any."""
    if sys.platform == "win32":
        return None  # Mode bits mean nothing there, and a user's profile is private.
    status = path.lstat()
    if status.st_uid != os.geteuid() or _others_can_write(status):
        return path
    for folder in path.parents:
        status = folder.lstat()
        # In a sticky folder, such as /tmp, others can add entries but cannot replace ours.
        replaceable = _others_can_write(status) and not status.st_mode & stat.S_ISVTX
        if replaceable or status.st_uid not in (0, os.geteuid()):
            return folder
    return None


def _others_can_write(status: os.stat_result) -> bool:
    if status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _is_personal_group(status.st_gid)


def _is_personal_group(gid: int) -> bool:
    """Many distributions give each user a group of their own, and make new files writable by it."""
    import grp
    import pwd

    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return gid == user.pw_gid and group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
