"""Chooses the layers and the back end, and records what really ran."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

import fusedgnn

_FIELDS = ("op", "backend", "target", "tier", "fused", "reason")


class Execution:
    def __init__(self, stock: bool, backend: str | None) -> None:
        if stock and backend is not None:
            raise ValueError("--stock runs PyG's own layers, which have no --backend")
        self._stock, self._backend = stock, backend
        self._seen: dict[tuple[Any, ...], None] = {}  # a set that keeps its order
        self.layers: ModuleType = import_module("torch_geometric.nn" if stock else "fusedgnn.nn")

    def selected(self) -> AbstractContextManager[object]:
        return nullcontext() if self._backend is None else fusedgnn.backend(self._backend)

    @contextmanager
    def recorded(self) -> Iterator[None]:
        """Notes the operations of the block. Use one block for each epoch: the log grows with every call."""
        with nullcontext([]) if self._stock else fusedgnn.explain() as log:
            yield
        self._seen.update(dict.fromkeys(tuple(getattr(entry, name) for name in _FIELDS) for entry in log))

    def report(self) -> dict[str, Any]:
        operations = [dict(zip(_FIELDS, values, strict=True)) for values in self._seen]

        def used(name: str) -> str | None:
            return "+".join(sorted({operation[name] for operation in operations if operation[name]})) or None

        return {
            "backend": "stock" if self._stock else used("backend"),
            "target": used("target"),
            "tier": used("tier"),
            "fused": bool(operations) and all(operation["fused"] for operation in operations),
            "threads": torch.get_num_threads(),
            "operations": operations,
        }
