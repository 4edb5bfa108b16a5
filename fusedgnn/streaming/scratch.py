"""Files without a name, on a real disk. The system removes them however the process ends."""

import mmap
import os
import re
import tempfile
import weakref
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import torch
from torch import Tensor

from fusedgnn.native.files import cache_folder, naming_a_full_disk

Folder = str | os.PathLike[str] | None


def _is_memory(folder: Path) -> bool:
    try:
        mounts, device = Path("/proc/self/mountinfo").read_bytes(), folder.stat().st_dev
    except OSError:
        return False
    pattern = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (tmpfs|ramfs|devtmpfs) "
    return re.search(pattern.encode(), mounts, re.MULTILINE) is not None


def disk_folder(chosen: Folder) -> Path:
    """`chosen`, or else the first of the usual temporary folders that is not itself held in memory."""
    if chosen is not None:
        folder = Path(chosen).expanduser().absolute()
        if not folder.is_dir():
            raise ValueError(f"the folder for spill files, {folder}, is not a folder")
        if _is_memory(folder):
            raise ValueError(f"the folder for spill files, {folder}, is held in memory (tmpfs); choose one on a disk")
        return folder
    for folder in (Path(tempfile.gettempdir()), Path("/var/tmp"), cache_folder()):
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK | os.X_OK) and not _is_memory(folder):
                return folder
    raise ValueError("no temporary folder is on a writable disk; set TMPDIR to one, or pass it as `folder`")


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor."""
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


class _Mapping(mmap.mmap):
    owner: object


class ScratchFile:
    """Threads may read and write different parts at once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with self._guard(), tempfile.TemporaryFile(buffering=0, prefix="fusedgnn-", dir=folder) as file:
            self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def _guard(self) -> AbstractContextManager[None]:
        return naming_a_full_disk(self.folder, "free some space, or put spill files elsewhere with TMPDIR or `folder`")

    def write(self, offset: int, tensor: Tensor) -> None:
        rest = bytes_of(tensor.contiguous())
        with self._guard():
            while rest:
                count = os.pwrite(self.descriptor, rest, offset)
                rest, offset = rest[count:], offset + count

    def map(self, offset: int, size: int, owner: object = None) -> Tensor:
        """Bytes of the file, without a copy. They are resident, and `owner` lives, until the tensor is gone."""
        if not size:
            return torch.empty(0, dtype=torch.uint8)
        lead = offset % mmap.ALLOCATIONGRANULARITY
        mapping = _Mapping(self.descriptor, lead + size, access=mmap.ACCESS_COPY, offset=offset - lead)
        mapping.owner = owner
        return torch.frombuffer(mapping, dtype=torch.uint8, offset=lead)
