"""Random walks, matchings and triplets of a list of edges. The first two have the signatures of torch-cluster."""

import torch
from torch import Tensor

from fusedgnn.sampling import walk_operators
from fusedgnn.sampling.operators import as_count, random_seed


def random_walk(
    row: Tensor,
    col: Tensor,
    start: Tensor,
    walk_length: int,
    p: float = 1.0,
    q: float = 1.0,
    coalesced: bool = True,
    num_nodes: int | None = None,
    return_edge_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """For each node of `start`, a walk along the edges from `row` to `col`: a row of `walk_length` + 1 nodes.

    Args:
        p: As in node2vec, a step back has the weight 1 / `p`, and one to a node with an edge to the previous one has 1.
        q: Any other step has the weight 1 / `q`.
        coalesced: Has no effect: the edges may be in any order.
        return_edge_indices: Also return each step's index into `row`. A walk that has no way on stays, by the edge -1.
    """
    offsets, order = sorted_rows(row, col, num_nodes, start)
    nodes, edges = walk(offsets, col.index_select(0, order), start, walk_length, p, q, return_edge_indices)
    if return_edge_indices:
        return nodes, torch.cat([order, order.new_full([1], -1)])[edges]
    return nodes


def graclus_cluster(row: Tensor, col: Tensor, weight: Tensor | None = None, num_nodes: int | None = None) -> Tensor:
    """In a random order, pair each free node with its heaviest free neighbour. Returns each pair's lower node."""
    offsets, order = sorted_rows(row, col, num_nodes)
    if weight is not None and not torch.jit.is_tracing() and weight.shape != row.shape:
        raise ValueError(f"weight must have one entry for each of the {len(row)} edges")
    weights = None if weight is None else weight.detach()[order]
    return torch.ops.fusedgnn.matching(offsets, col[order], weights, random_seed())


def triplets(edge_index: Tensor, num_nodes: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Every path k -> j -> i with k != i, as PyG's `DimeNet` takes them.

    Returns:
        The edges' targets and sources; each triplet's nodes i, j and k; and its edges k -> j and j -> i.
    """
    sources, targets = edge_index[0], edge_index[1]
    offsets, order = sorted_rows(targets, sources, num_nodes)
    second, places = walk_operators.row_entries(offsets, sources)
    first = order[places]
    kept = (sources[first] != targets[second]).nonzero()[:, 0]
    first, second = first[kept], second[kept]
    return targets, sources, targets[second], sources[second], sources[first], first, second


def sorted_rows(row: Tensor, col: Tensor, num_nodes: int | None, also: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each node's offset, and the edges' order, once sorted by `row` and then by `col`. `also` has further nodes."""
    return torch.ops.fusedgnn.sorted_rows(
        row, col, None if num_nodes is None else as_count("num_nodes", num_nodes), also
    )


def walk(
    offsets: Tensor, col: Tensor, start: Tensor, length: int, p: float = 1.0, q: float = 1.0, with_edges: bool = False
) -> tuple[Tensor, Tensor]:
    """`random_walk` on sorted rows. Its cost does not depend on the graph's size."""
    return torch.ops.fusedgnn.walks(offsets, col, start, length, p, q, random_seed(), with_edges)
