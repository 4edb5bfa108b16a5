"""All that the rest of the library may ask of a `Graph` beyond its public methods."""

import torch

from fusedgnn import compat
from fusedgnn.graph.cache import _same, assert_unchanged, on_host, structure_of
from fusedgnn.graph.graph import Graph

#: `graph(structure, device)`: a graph of edges that are known to be valid, past the cache.
graph = Graph._of
#: `structure(graph)`: its edges, and what is derived from them. Compiled code cannot hold one.
structure = Graph._built


def from_ends(sources: torch.Tensor, targets: torch.Tensor, size: tuple[int, int], *given: torch.Tensor) -> Graph:
    """The two are copies of the `given` ones. The cache keeps the graph while the tensor lives that holds the last."""
    holder = compat.base(given[-1])
    index = torch.stack([sources, targets])
    if on_host(index):
        return Graph._of(structure_of(index, *size, holder=holder), index.device)
    if not index.is_cpu:  # where a negative id, which torch's indexing allows, cannot be handed back to it
        for ids, count in zip(index, size, strict=True):
            ids.add_(ids < 0, alpha=count)
    parts = given if given[0] is not holder and compat.base(given[0]) is holder and len(given) == 2 else ()
    return Graph._of(structure_of(index, *size, holder=holder if parts else None, parts=parts), index.device)


def has_ids(ids: torch.Tensor, copy: torch.Tensor) -> bool:
    """Of two contiguous vectors on the host, of which the copy is int32."""
    return bool(_same(ids, copy.numpy()))


def assert_ids(ids: torch.Tensor, copy: torch.Tensor) -> None:
    """The same on a device, which fails an assertion if they differ."""
    assert_unchanged(_same(ids, copy))


def index(graph: Graph) -> torch.Tensor:
    """The given edges, without added loops. They are the graph's own, so must not be written."""
    return graph._index


def has_loops(graph: Graph) -> bool:
    return graph._loops


def with_loops(graph: Graph) -> Graph:
    """One self-loop per node, as `Structure` describes."""
    built = None if torch.compiler.is_compiling() or graph._structure is None else graph._structure.with_loops()
    return Graph(graph._index, (graph.num_sources, graph.num_targets), built, graph.device, loops=True)


def rows_at(graph: Graph, end: str, tensor: torch.Tensor) -> torch.Tensor:
    """In plain torch, the row of each given edge's "source" or "target"."""
    return graph._rows_at(end, tensor)


def degrees(graph: Graph, end: str) -> torch.Tensor:
    """In plain torch, how many of the given edges each "source" or "target" has. Ranks must ask together."""
    return graph._degrees(end, graph.num_targets if end == "target" else graph.num_sources)


def is_whole(graph: Graph) -> bool:
    """Whether all its edges and nodes are in this process's memory."""
    return type(graph) is Graph
