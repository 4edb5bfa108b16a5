"""A graph's validated edges, and everything derived from them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import ContextDecorator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from fusedgnn import compat
from fusedgnn.graph import streams
from fusedgnn.graph.layout import FEW_EDGES, Layout, PackedLayout

T = TypeVar("T")
HOST = torch.device("cpu")


class plain_tensors(ContextDecorator):
    """Tensors made here outlive the call, so they must not belong to inference mode or to a `torch.func` transform."""

    def __enter__(self) -> None:
        # torch's guards in C++: its Python ones would cost a fresh graph more than its sort does.
        self._guards: list[Any] = [compat.inference_guard(False), compat.without_transforms()]
        for guard in self._guards:
            guard.__enter__()
        compat.set_grad_enabled(False)  # until the first guard ends

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)

    def _recreate_cm(self) -> plain_tensors:
        return plain_tensors()


class Endpoints(NamedTuple):
    source: torch.Tensor
    target: torch.Tensor
    ids: torch.Tensor | None  # None where every edge id is present, in order


class Structure:
    """Immutable edges, as int32 sources and targets. What is derived from them is built once, on demand.

    With `loops`, the given self-loops are left out and each node i that both sides have gets a new one, whose id is
    i plus the number of given edges. Ids stay put, so shapes do not depend on how many loops there were.

    The edges are an array on the host or a tensor on a device. `device` is where programs on them run.
    """

    runs = 0  # of programs on a GPU
    in_order = False  # whether a GPU must always sum a row's edges in the given order
    is_moved = False  # to its device, and so likely to be used again
    recorded = False  # whether it was made while a CUDA graph was being captured

    def __init__(
        self, edges: np.ndarray | torch.Tensor, num_sources: int, num_targets: int, loops: bool = False
    ) -> None:
        self.stored = edges
        self.device = edges.device if isinstance(edges, torch.Tensor) else HOST
        self.zero_copy = False  # whether the device reads the layouts from pinned host memory
        self.num_sources = num_sources
        self.num_targets = num_targets
        self.loops = loops
        self.num_loops = min(num_sources, num_targets) if loops else 0
        self.num_edges = edges.shape[1] + self.num_loops
        self._derived: dict[Hashable, Any] = {}
        self.launches: dict[Hashable, Any] = {}  # what calls have looked up: layouts and operators

    def __reduce__(self) -> tuple[Any, ...]:
        return Structure, (self.edges, self.num_sources, self.num_targets, self.loops)

    @property
    def edges(self) -> np.ndarray:
        """The edges on the host."""
        stored = self.stored
        return stored if isinstance(stored, np.ndarray) else self.derived("on the host", lambda: stored.cpu().numpy())

    def anew(self) -> Structure:
        """The same edges, with nothing derived from them yet."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _derived={}, launches={})
        return twin

    def moved(self, device: torch.device, zero_copy: bool = False) -> Structure:
        """The same edges for another device."""
        if (device, zero_copy) == (self.device, self.zero_copy):
            return self
        twin = self.anew()
        twin.device, twin.zero_copy, twin.is_moved = device, zero_copy, True
        with plain_tensors():
            on_host = zero_copy or device == HOST
            twin.stored = self.edges.copy() if on_host else torch.as_tensor(self.stored, device=device)
        return twin

    def on(self, device: torch.device, zero_copy: bool = False) -> Structure:
        """`moved`, kept for as long as this structure lives."""
        if (device, zero_copy) == (self.device, self.zero_copy):
            return self
        return self.derived(("on", device, zero_copy), lambda: self.moved(device, zero_copy))

    def routed(self, backend: Any) -> Any:
        """The back end to run programs on. A structure that is not all in this memory wraps the chosen one."""
        return backend

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        if self.device is not HOST and self.device != HOST:
            return streams.shared(self._derived, key, plain_tensors()(build), self.device, self.recorded)
        if key not in self._derived:
            with plain_tensors():
                self._derived.setdefault(key, build())
        return self._derived[key]

    def has(self, key: Hashable) -> bool:
        return key in self._derived

    def count(self, domain: str) -> int:
        return self.num_targets if domain == "target" else self.num_sources if domain == "source" else self.num_edges

    def with_loops(self) -> Structure:
        if self.loops:
            return self

        def add_loops() -> Structure:
            looped = Structure(self.stored, self.num_sources, self.num_targets, loops=True)
            looped.device, looped.zero_copy = self.device, self.zero_copy
            looped.recorded, looped.in_order, looped.is_moved = self.recorded, self.in_order, self.is_moved
            return looped

        return self.derived("loops", add_loops)

    def layout(self, side: str, edge_ids: bool = False) -> Layout:
        """The edges grouped by "target" or by "source". Edge ids take two thirds of its memory, so are optional."""
        layout = self._derived.get(side)
        if layout is None or (edge_ids and not layout.knows_edge_ids):
            if layout is not None:
                self.launches.clear()
            layout = self._derived[side] = self._group(side, edge_ids)
        return layout

    def _group(self, side: str, edge_ids: bool) -> Layout:
        if self.num_edges + self.num_sources + self.num_targets < FEW_EDGES:
            return PackedLayout(self.edges, side == "target", self.count(side), self.num_loops)
        rows, columns = self.edges[::-1] if side == "target" else self.edges
        twin = self._derived.get("source" if side == "target" else "target")
        return Layout.group(rows, columns, self.count(side), self.num_loops, edge_ids, twin)

    def endpoints(self, device: torch.device) -> Endpoints:
        """The edges as int64 tensors, for plain torch."""
        return self.derived(("endpoints", device), lambda: self.list_edges(device))

    def list_edges(self, device: torch.device) -> Endpoints:
        """`endpoints`, made anew and not kept."""
        ends, present = self.every_id(device)
        edges = ends.long()
        if present is None:
            return Endpoints(edges[0], edges[1], None)
        ids = present.nonzero()[:, 0]
        return Endpoints(edges[0, ids], edges[1, ids], ids)

    def every_id(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The ends of each edge id, and which are present unless all are. No size depends on the edges' values."""
        edges = torch.as_tensor(self.stored, device=device)
        if not self.loops:
            return edges, None
        present = torch.cat([edges[0] != edges[1], edges.new_ones(self.num_loops, dtype=torch.bool)])
        loops = torch.arange(self.num_loops, dtype=edges.dtype, device=device)
        return torch.cat([edges, loops.expand(2, -1)], dim=1), present
