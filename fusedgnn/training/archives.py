"""Checkpoints and saved models hold tensors and plain values only, so that loading one runs no code."""

from pathlib import Path
from typing import Any

import torch
from torch.utils.serialization import config as serialization

from fusedgnn.native import verify_archive, write_atomically

_MADE_BY = {"fusedgnn-checkpoint": "a --checkpoint", "fusedgnn-model": "a model from --save"}


def write(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    # A process may have turned the CRCs off, and `read` needs them.
    with_crcs = serialization.patch({"save.compute_crc32": True})  # type: ignore[attr-defined]
    with write_atomically(path) as file, with_crcs:
        torch.save({"format": f"fusedgnn-{kind}", "version": version, **content}, file)


def read(path: Path, kind: str, version: int) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            verify_archive(file)
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # torch raises many types, by where the damage is
            raise ValueError(f"{path} is not a fusedgnn {kind}, or is damaged") from error
    found = str(stored.pop("format", None) if isinstance(stored, dict) else None)
    if found != f"fusedgnn-{kind}":
        raise ValueError(f"{path} is not a fusedgnn {kind}" + (f", but {_MADE_BY[found]}" if found in _MADE_BY else ""))
    if (own := stored.pop("version", None)) not in range(1, version + 1):
        raise ValueError(f"{path} has {kind} version {own}; this release reads 1 to {version}")
    return stored
