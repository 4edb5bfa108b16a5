"""Turn what a layer is given as `edge_index` into a `Graph`, reading each format as PyG does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.typing import SparseTensor

from fusedgnn.graph import Graph, internal
from fusedgnn.ops.dropout import listed_ids
from fusedgnn.ops.named import edge_weight

Size = Sequence[int | None] | None
Features = Tensor | tuple[Tensor, Tensor | None]

_NARROW_IDS = (torch.uint8, torch.int8, torch.int16)
_SMALLEST_NORMAL = 1 << 23  # the bits of that float32


def is_matrix(edges: Any) -> bool:
    return edges.layout != torch.strided if isinstance(edges, Tensor) else isinstance(edges, SparseTensor)


def pair(x: Features) -> tuple[Tensor, Any]:
    """The features of the sources and of the targets."""
    return (x[0], x[1]) if isinstance(x, (tuple, list)) else (x, x)


def node_counts(edges: Any, x_src: Tensor, x_dst: Tensor | None, size: Size) -> tuple[int, int]:
    """Sources and targets. A format that knows its size overrules `size`, and the features must agree."""
    if size is None and type(edges) is Tensor and edges.layout is torch.strided:
        return x_src.shape[-2], (x_src if x_dst is None else x_dst).shape[-2]
    if isinstance(edges, Graph):
        size = (edges.num_sources, edges.num_targets)
    elif isinstance(edges, EdgeIndex):
        size = (edges.num_rows, edges.num_cols)
    elif is_matrix(edges):
        size = (edges.size(1), edges.size(0))
    sources, targets = (None, None) if size is None else size
    for role, count, x in (("source", sources, x_src), ("target", targets, x_dst)):
        if x is not None and count is not None and x.shape[-2] != count:
            raise ValueError(f"x has {x.shape[-2]} {role} nodes, but the graph has {count}")
    if x_dst is not None:
        targets = x_dst.shape[-2]
    return x_src.shape[-2], x_src.shape[-2] if targets is None else targets


def graph_of(edges: Any, counts: tuple[int, int], flow: str, additive: bool = False) -> Graph:
    """The edges in the direction of `flow`. `additive` says that a matrix's repeated entries need not be merged."""
    if is_matrix(edges):
        return _graph_of_matrix(edges, additive)
    if type(edges) is Tensor and edges.dtype in _NARROW_IDS:  # PyG widens them where it adds self-loops
        edges = edges.int()
    graph = edges if isinstance(edges, Graph) else None
    if flow == "source_to_target":
        return Graph.from_edge_index(edges, size=counts) if graph is None else graph
    flipped = Graph.from_edge_index(
        (edges if graph is None else internal.index(graph).to(graph.device)).flip(0), size=counts
    )
    flipped.weight = None if graph is None else graph.weight
    return flipped


@torch.compiler.disable
def _graph_of_matrix(matrix: Any, additive: bool) -> Graph:
    repeats = isinstance(matrix, Tensor) and matrix.layout == torch.sparse_coo and not matrix.is_coalesced()
    graph = Graph.from_sparse(matrix.coalesce() if repeats and not additive else matrix)
    if isinstance(matrix, Tensor) and graph.weight is not None:
        graph.weight = graph.weight.clone()  # compiled code cannot take a view of a sparse tensor
    return graph


def ranks_of(graph: Graph) -> Tensor:
    """Floats that rise in the order of a matrix's entries. They count in their bits, so all are distinct."""
    ranks = torch.arange(graph.num_edges, dtype=torch.int32, device=graph.device) + _SMALLEST_NORMAL
    if internal.has_loops(graph):
        ids = listed_ids(internal.index(graph), graph.num_targets, by_rows=True).to(graph.device)
        ranks = ranks.index_copy(0, ids, ranks[: len(ids)])
    return ranks.view(torch.float32)


def weights_of(layer: Any, edges: Any, graph: Graph, given: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """One weight per edge, or None. Where PyG multiplies by a matrix, it ignores a separate `edge_weight`."""
    if is_matrix(edges) and (layer.fuse or given is None):
        given = None if graph.weight is None else graph.weight.to(dtype)
    elif isinstance(given, Tensor) and not (given.is_floating_point() or given.is_complex()):
        given = given.to(dtype)
    weight = edge_weight(graph, given, dtype)
    if weight is not None and (weight.dim() != 1 or weight.shape[0] != graph.num_edges):
        if weight.numel() in (1, graph.num_edges) and not getattr(
            layer, "normalize", False
        ):  # PyG's messages broadcast it
            return weight.reshape(-1).expand(graph.num_edges)
        raise ValueError(f"edge_weight must have shape [{graph.num_edges}], one per edge, not {list(weight.shape)}")
    return weight
