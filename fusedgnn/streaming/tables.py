"""Tensors that are read a block of rows at a time, and leave nothing resident."""

import math
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedgnn.backends.memory import HUGE_PAGE
from fusedgnn.native.process import advise
from fusedgnn.streaming import pages
from fusedgnn.streaming.scratch import ScratchFile


def as_tensor(name: str, data: Any) -> Tensor:
    """A tensor, an array or an .npy file, without reading it."""
    if isinstance(data, (str, os.PathLike)):
        try:
            data = np.lib.format.open_memmap(os.fspath(data), "r")
        except ValueError as error:
            raise ValueError(f"{name}: {data} is not a whole .npy file of numbers ({error})") from None
    if isinstance(data, np.ndarray):
        try:
            with warnings.catch_warnings(action="ignore"):  # that it is read-only
                data = torch.from_numpy(data)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} cannot be read as a tensor: {error}") from None
    if not isinstance(data, Tensor):
        raise ValueError(f"{name} must be a tensor, an array or the path of an .npy file, not {type(data).__name__}")
    if data.layout is not torch.strided or not data.is_cpu or not data.dim():
        raise ValueError(f"{name} must be a dense tensor of rows on the CPU")
    return data


class GivenRows:
    """The caller's tensor. If a file is behind it, the pages that a read touches are handed back."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.detach()
        storage = tensor.untyped_storage()
        self._mappings = _file_mappings(storage.data_ptr(), storage.data_ptr() + storage.nbytes())

    def read(self, start: int, stop: int) -> Tensor:
        block = self._tensor[start:stop]
        if not self._mappings:
            return block
        copy = torch.empty(block.shape, dtype=block.dtype)
        self._copy(block, copy)
        return copy

    def _copy(self, part: Tensor, into: Tensor) -> None:
        """In pieces that lie close together in the file, whatever the strides."""
        spans = [(size - 1) * stride * part.itemsize for size, stride in zip(part.shape, part.stride(), strict=True)]
        if sum(spans) > HUGE_PAGE // 2:
            dim = max(range(part.dim()), key=lambda i: part.stride(i) * (part.shape[i] > 1))
            for halves in zip(part.chunk(2, dim), into.chunk(2, dim), strict=True):
                self._copy(*halves)
            return
        into.copy_(part)
        # One touch may map as much as a huge page around it.
        first, last = part.data_ptr() - HUGE_PAGE, part.data_ptr() + sum(spans) + HUGE_PAGE
        for start, stop, advice in self._mappings:
            advise(max(start, first), min(stop, last), advice)


def _file_mappings(first: int, last: int) -> list[tuple[int, int, int]]:
    """Those between two addresses, each with the advice that frees its pages and loses no change to them."""
    found = []
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, flags, _, _, inode = line.split()[:5]
            start, stop = (int(address, 16) for address in span.split(b"-"))
            if start < last and first < stop and int(inode):
                found.append((start, stop, pages.DROP if flags.endswith(b"s") else pages.PAGE_OUT))
    return found


class StoredRows:
    """An intermediate result, on disk."""

    def __init__(self, folder: Path, item: tuple[int, ...], dtype: torch.dtype) -> None:
        self._file, self._item, self._dtype = ScratchFile(folder), item, dtype
        self._row_bytes = math.prod(item) * dtype.itemsize

    def write(self, start: int, block: Tensor) -> None:
        self._file.write(start * self._row_bytes, block)

    def read(self, start: int, stop: int) -> Tensor:
        data = self._file.map(start * self._row_bytes, (stop - start) * self._row_bytes)
        shape = (stop - start, *self._item)
        return data.view(self._dtype).view(shape) if len(data) else torch.empty(shape, dtype=self._dtype)
