"""Run the tapes that capture records, on the graph of their index tensors."""

from collections.abc import Collection, Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from fusedgnn import compat
from fusedgnn.backends.selection import current_key
from fusedgnn.capture.options import Options
from fusedgnn.capture.values import EdgeSet, End
from fusedgnn.graph import Graph, internal, streams
from fusedgnn.graph.structure import HOST, plain_tensors
from fusedgnn.native import find_compiler
from fusedgnn.ops import dense, named, notes
from fusedgnn.ops.plans import evaluate
from fusedgnn.tape import costs
from fusedgnn.tape.form import Node, TraceError

_EDGES_PER_NODE = 64


@lru_cache(maxsize=8)
def _any_graph(edges: int, device: torch.device) -> Graph:
    with plain_tensors():
        # A shift, since Inductor leaves the tail of a floor division of a symbolic range unwritten.
        ids = torch.arange(edges, dtype=torch.int32, device=device) >> _EDGES_PER_NODE.bit_length() - 1
        return Graph.from_edge_index(ids.repeat(2, 1), edges // _EDGES_PER_NODE + 2)


class Regions:
    """Those of one call. Its layers mostly share a graph."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._graphs: list[tuple[dict[str, End], Graph]] = []

    def note(self, name: str, reason: str) -> None:
        notes.note(name, "torch", reason)

    def spmm(self, graph: Graph, x: Tensor, reduce: str) -> Tensor:
        return named.spmm(graph, x, None, reduce)

    def serves_nodes(self, gpu: torch.device | None = None) -> bool:
        is_chosen = current_key(gpu).startswith("cuda") if gpu else current_key(HOST) == "cpu"
        return is_chosen and find_compiler() is not None and not compat.dispatch_depth()

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not (x.is_cpu and weight.dim() == 2):
            return functional.linear(x, weight, bias)
        return dense.linear(x, weight, bias, same_bits=costs.keeps_torchs_bits(x.numel()))

    def relu(self, x: Tensor) -> Tensor:
        return dense.relu(x)

    def evaluate(
        self, graph: Graph, name: str, outputs: Sequence[Node], inputs: list[Tensor], borrowed: Collection[int]
    ) -> list[Tensor]:
        return evaluate(graph, name, outputs, inputs, borrowed, self.options.prefer == "memory")

    def graph(self, edges: EdgeSet, ends: dict[str, End]) -> Graph:
        if not ends:
            is_recorded = torch.compiler.is_compiling() or streams.is_capturing(edges.device)
            return (_any_graph.__wrapped__ if is_recorded else _any_graph)(edges.count, edges.device)
        graph = next((graph for known, graph in self._graphs if known == ends), None)
        if graph is None:
            graph = _graph_of(ends["source"], ends["target"])
            self._graphs = [(ends, graph), *self._graphs[:7]]
        return graph


def _graph_of(source: End, target: End) -> Graph:
    size = source.rows, target.rows
    if torch.compiler.is_compiling():  # negative ids cannot be handed back to torch there
        ends = [torch.where(end.ids < 0, end.ids + end.rows, end.ids) for end in (source, target)]
        return Graph.from_edge_index(torch.stack(ends), size=size)
    # On a device, the cache knows a graph by the code's own tensors and their versions.
    unchanged = all(end.version is not None and end.version == compat.version(end.original) for end in (source, target))
    given = (source.original, target.original) if unchanged else (target.original,)
    try:
        return internal.from_ends(source.ids, target.ids, size, *given)
    except (IndexError, ValueError) as error:
        raise TraceError(str(error)) from None
