"""Chooses the layers and the back end, and records what really ran."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch

import fusedgnn

_FIELDS = ("op", "backend", "target", "tier", "fused", "reason")


def kept_randomness(device: torch.device) -> AbstractContextManager[object]:
    """Puts the generators of the host and of the device back after the block."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


def reseed(device: torch.device, seed: int, *stage: int) -> None:
    """A stage's random numbers depend on nothing that ran before it, so resuming cannot change them."""
    mixed = int(np.random.SeedSequence(seed, spawn_key=stage).generate_state(1)[0])
    torch.default_generator.manual_seed(mixed)
    if device.type == "cuda":
        torch.cuda.manual_seed(mixed)


class Execution:
    def __init__(self, stock: bool, backend: str | None, options: Mapping[str, Any], budget: int | str | None) -> None:
        if stock and backend is not None:
            raise ValueError("--stock runs PyG's own layers, which have no --backend")
        if options and backend is None:
            raise ValueError("--backend-option needs the --backend that it is for")
        self._stock, self._backend, self._options = stock, backend, options
        self._seen: dict[tuple[Any, ...], None] = {}  # a set that keeps its order
        self._simulator: Any = None
        self._simulated: Any = None
        self.budget = None if budget is None else fusedgnn.streaming.parse_size(budget)
        self.layers: ModuleType = import_module("torch_geometric.nn" if stock else "fusedgnn.nn")

    @contextmanager
    def selected(self) -> Iterator[None]:
        """One instance of the back end serves all epochs, since a simulator remembers its launches."""
        with nullcontext() if self._backend is None else fusedgnn.backend(self._backend, **self._options) as instance:
            if hasattr(instance, "report") and hasattr(instance, "reset"):
                self._simulator = instance
            yield

    def check_across_ranks(self) -> None:
        if self._stock or self._simulator is not None:
            option = "--stock" if self._stock else f"the simulated --backend {self._backend}"
            raise ValueError(f"{option} cannot serve shards: train on the whole data in one process instead")

    def budgeted(self, model: torch.nn.Module) -> AbstractContextManager[object]:
        """For the forward pass of one training step."""
        return nullcontext() if self.budget is None else fusedgnn.streaming.offload(model, self.budget)

    @contextmanager
    def costed(self) -> Iterator[None]:
        """Keeps a simulator's account of the block, which is one epoch of training."""
        if self._simulator is not None:
            self._simulator.reset()
        yield
        if self._simulator is not None:
            self._simulated = self._simulator.report()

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

        cost = self._simulated
        return {
            "backend": "stock" if self._stock else used("backend"),
            "target": used("target"),
            "tier": used("tier"),
            "fused": bool(operations) and all(operation["fused"] for operation in operations),
            "threads": torch.get_num_threads(),
            "operations": operations,
            "memory_budget": self.budget,
            "simulated": None if cost is None else {**cost.as_dict(), "seconds": cost.seconds, "text": str(cost)},
        }
