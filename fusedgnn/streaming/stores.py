"""Where saved activations wait: on disk for the CPU, in pinned host memory for a GPU."""

from __future__ import annotations

import errno
import mmap
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from fusedgnn.backends.memory import HUGE_PAGE
from fusedgnn.native.process import advise
from fusedgnn.streaming import pages
from fusedgnn.streaming.scratch import ScratchFile

_ALIGNMENT = 64  # torch's own, on which the rounding of some products depends
_TRIM_EVERY = 4 << 20  # bytes moved


class Transfer(Protocol):
    """A copy that runs beside the computation."""

    def done(self) -> bool: ...

    def result(self) -> Any:
        """Wait for it."""


class Store(Protocol):
    def write(self, chunks: list[Tensor]) -> Transfer:
        """Take over a list of byte tensors. The result is a receipt, and their room is free again once that is gone."""

    def read(self, receipt: Any) -> Transfer:
        """The result is the list of byte tensors."""


class _Extent:
    """The part of the file that holds one stage."""

    def __init__(self, sizes: list[int]) -> None:
        self.sizes = sizes
        *self.offsets, self.length = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        self.start = 0


class DiskStore:
    """One file, whose parts are used again: overwriting cached pages costs far less than getting new ones.

    Reading maps the file, so it copies nothing.
    """

    def __init__(self, folder: Path) -> None:
        self.file = ScratchFile(folder)
        self._extents: weakref.WeakSet[_Extent] = weakref.WeakSet()
        self._worker = ThreadPoolExecutor(1, "fusedgnn-spill")
        self._untrimmed = 0

    def write(self, chunks: list[Tensor]) -> Transfer:
        return self._worker.submit(self._write, chunks)

    def read(self, receipt: _Extent) -> Transfer:
        return self._worker.submit(self._read, receipt)

    def _write(self, chunks: list[Tensor]) -> _Extent:
        extent = self._first_gap([len(chunk) for chunk in chunks])
        for offset in extent.offsets:
            self.file.write(extent.start + offset, chunks.pop(0))
        self._trim_after(extent.length)
        return extent

    def _trim_after(self, moved: int) -> None:
        """The allocator keeps what is freed and seldom fits a new tensor into it, so spilling would save nothing."""
        self._untrimmed += moved
        if self._untrimmed >= _TRIM_EVERY:
            self._untrimmed = 0
            pages.trim_heap()

    def _first_gap(self, sizes: list[int]) -> _Extent:
        extent = _Extent(sizes)
        unit = HUGE_PAGE if extent.length >= 2 * HUGE_PAGE else mmap.ALLOCATIONGRANULARITY
        for start, stop in sorted((other.start, other.start + other.length) for other in self._extents):
            if extent.start + extent.length <= start:
                break
            extent.start = stop + -stop % unit
        self._extents.add(extent)
        return extent

    def _read(self, extent: _Extent) -> list[Tensor]:
        self._trim_after(extent.length)
        whole = self.file.map(extent.start, extent.offsets[-1] + extent.sizes[-1], owner=extent)
        start = whole.data_ptr()
        if advise(start, start + len(whole), pages.POPULATE) == errno.EFAULT:  # a later touch would be fatal
            raise OSError(errno.EIO, f"{os.strerror(errno.EIO)} in a spill file in {self.file.folder}")
        places = zip(extent.offsets, extent.sizes, strict=True)
        return [torch.from_numpy(whole.numpy()[offset : offset + size]) for offset, size in places]  # a storage each


class PinnedStore:
    """Copies on a side stream. Its `Transfer` holds both ends until the event has passed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def write(self, chunks: list[Tensor]) -> Transfer:
        return _Copy(self._stream, chunks, [torch.empty_like(c, device="cpu", pin_memory=True) for c in chunks])

    def read(self, receipt: list[Tensor]) -> Transfer:
        return _Copy(self._stream, receipt, [torch.empty_like(chunk, device=self._device) for chunk in receipt])


class _Copy:
    def __init__(self, stream: torch.cuda.Stream, sources: list[Tensor], copies: list[Tensor]) -> None:
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        with torch.cuda.stream(stream):
            for source, copy in zip(sources, copies, strict=True):
                copy.copy_(source, non_blocking=True)
                (source if source.is_cuda else copy).record_stream(stream)  # in case this object is dropped early
        self._event, self._sources, self._copies = stream.record_event(), sources, copies

    def done(self) -> bool:
        return self._event.query()

    def result(self) -> list[Tensor]:
        self._event.synchronize()
        self._sources = []
        return self._copies
