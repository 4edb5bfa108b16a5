"""Run the regions that a watcher finds, on the graph of their index tensors."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fusedgnn.graph import Graph, internal
from fusedgnn.ops import notes
from fusedgnn.ops.plans import evaluate
from fusedgnn.tracing.tape import Node, TraceError

NAME = "region"


def note(reason: str) -> None:
    notes.note(NAME, "torch", reason)


@lru_cache(maxsize=1024)
def _refusals(outputs: tuple[Node, ...], saves_memory: bool) -> list[str]:
    """Finding out again that a tape has no plan would take longer than torch does to run it."""
    return []


class Regions:
    """Those of one call. Its layers mostly share a graph."""

    def __init__(self, saves_memory: bool) -> None:
        self.saves_memory = saves_memory
        self._graphs: list[tuple[Tensor, Tensor, Any, Graph]] = []

    def __call__(
        self, sources: Tensor, targets: Tensor, size: tuple[int, int], outputs: Sequence[Node], inputs: list[Tensor]
    ) -> list[Tensor]:
        if refusals := _refusals(tuple(outputs), self.saves_memory):
            raise TraceError(refusals[0])
        graph = self._graph(sources, targets, size)
        try:
            return evaluate(graph, NAME, outputs, inputs, self.saves_memory)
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
