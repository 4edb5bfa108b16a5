"""Run the regions that a watcher finds, on the graph of their index tensors."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fusedgnn.backends.selection import current_key
from fusedgnn.capture.watcher import Options
from fusedgnn.graph import Graph, internal
from fusedgnn.graph.structure import HOST, plain_tensors
from fusedgnn.native import find_compiler
from fusedgnn.ops import dense, notes
from fusedgnn.ops.plans import evaluate
from fusedgnn.tape.form import Node, TraceError

NAME = "region"
_EDGES_PER_NODE = 64
_PER_NODE: dict[str, Callable[..., Tensor]] = {"linear": dense.linear, "relu": dense.relu}


@lru_cache(maxsize=1024)
def _refusals(outputs: tuple[Node, ...], saves_memory: bool) -> list[str]:
    """Finding out again that a tape has no plan would take longer than torch does to run it."""
    return []


@lru_cache(maxsize=8)
def _any_graph(edges: int, device: torch.device) -> Graph:
    with plain_tensors():
        ids = torch.arange(edges, dtype=torch.int32, device=device) // _EDGES_PER_NODE
        return Graph.from_edge_index(ids.repeat(2, 1), edges // _EDGES_PER_NODE + 2)


class Regions:
    """Those of one call. Its layers mostly share a graph."""

    def __init__(self, options: Options) -> None:
        self.options, self.saves_memory = options, options.prefer == "memory"
        self._graphs: list[tuple[Tensor, Tensor, Any, Graph]] = []

    def note(self, reason: str) -> None:
        notes.note(NAME, "torch", reason)

    def serves_nodes(self) -> bool:
        return current_key(HOST) == "cpu" and find_compiler() is not None and not torch._C._len_torch_dispatch_stack()

    def per_node(self, name: str) -> Callable[..., Tensor] | None:
        return _PER_NODE.get(name)

    def on_edges(
        self, sources: Tensor, targets: Tensor, size: tuple[int, int], outputs: Sequence[Node], inputs: list[Tensor]
    ) -> list[Tensor]:
        return self._evaluate(NAME, lambda: self._graph(sources, targets, size), outputs, inputs)

    def on_rows(
        self, name: str, count: int, device: torch.device, outputs: Sequence[Node], inputs: list[Tensor]
    ) -> list[Tensor]:
        make = _any_graph.__wrapped__ if torch.compiler.is_compiling() else _any_graph
        return self._evaluate(name, lambda: make(count, device), outputs, inputs)

    def _evaluate(
        self, name: str, graph: Callable[[], Graph], outputs: Sequence[Node], inputs: list[Tensor]
    ) -> list[Tensor]:
        if refusals := _refusals(tuple(outputs), self.saves_memory):
            raise TraceError(refusals[0])
        made = graph()
        try:
            return evaluate(made, name, outputs, inputs, self.saves_memory)
        except TraceError as error:
            refusals.append(str(error))
            raise

    def _graph(self, sources: Tensor, targets: Tensor, size: tuple[int, int]) -> Graph:
        key = tuple(map(str, size))  # symbols, under the compiler
        for known in self._graphs:
            if known[0] is sources and known[1] is targets and known[2] == key:
                return known[3]
        if torch.compiler.is_compiling():  # which cannot hand negative ids back to torch
            ends = [torch.where(ids < 0, ids + count, ids) for ids, count in zip((sources, targets), size, strict=True)]
            graph = Graph.from_edge_index(torch.stack(ends), size=size)
        else:
            try:
                graph = internal.from_ends(sources, targets, size)
            except (IndexError, ValueError) as error:
                raise TraceError(str(error)) from None
        self._graphs = [(sources, targets, key, graph), *self._graphs[:7]]
        return graph
