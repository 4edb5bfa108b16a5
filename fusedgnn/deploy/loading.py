"""Open an exported model."""

import os
import zipfile
from collections.abc import Callable
from typing import Any

import torch

from fusedgnn import compat
from fusedgnn.deploy import stored
from fusedgnn.native import verify_archive


def load_exported(path: str | os.PathLike[str], *, trust_kernels: bool = False) -> torch.nn.Module:
    """The model in a file of `torch.export.save`, or in a package of AOTInductor.

    Args:
        trust_kernels: Run the compiled kernels that the file carries. They are native code, and can do anything.
    """
    with open(path, "rb") as file:
        try:
            verify_archive(file)
        except zipfile.BadZipFile as error:
            raise ValueError(f"{os.fspath(path)} is damaged, or is not an exported model: {error}") from None
        if not any("/data/aotinductor/" in name for name in zipfile.ZipFile(file).namelist()):
            file.seek(0)
            return _Loaded(torch.export.load(file).module(), trust_kernels)
    os.environ.setdefault("AOTI_RUNTIME_CHECK_INPUTS", "1")  # or it would read inputs of any size as the example's
    return _Loaded(compat.load_aoti_package(os.fspath(path)), trust_kernels)


class _Loaded(torch.nn.Module):
    def __init__(self, model: Callable[..., Any], trust_kernels: bool) -> None:
        super().__init__()
        self.model, self._is_trusting = model, trust_kernels

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """A compiled package shows its constants to its operators alone, so they load the kernels."""
        token = stored.trusting.set(self._is_trusting)
        try:
            return self.model(*args, **kwargs)
        finally:
            self._is_trusting = stored.trusting.get()
            stored.trusting.reset(token)
