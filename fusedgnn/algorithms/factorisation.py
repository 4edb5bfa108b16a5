"""NetMF: node embeddings as a low-rank factorisation of the matrix that DeepWalk fits implicitly.

With adjacency A, degrees D, window T and b negatives, that matrix is

    M = log max(1, sum(D) / (b T) * (P + P^2 + ... + P^T) D^-1),  where P = D^-1 A,

and the embedding is U sqrt(S) of its truncated SVD. M is dense, but a block of its columns is T SpMMs, and is exact.
Each block updates an incremental SVD (Brand, 2002) and is then dropped, so memory is linear in the number of nodes.
A large graph uses a random sample of the columns, scaled so that C C^T estimates M M^T (Drineas, Kannan and Mahoney,
2006).
"""

import torch
from torch import Tensor

from fusedgnn.algorithms.arguments import Progress, check_counts, generator, square_structure
from fusedgnn.graph import Graph, internal
from fusedgnn.graph.coarsening import undirected
from fusedgnn.ops import spmm

_USUAL_ENTRIES, _FEWEST_COLUMNS = 1 << 30, 4096  # of M; sampling costs accuracy, so it starts only where time demands
_LARGE_GRAPH = 1 << 18  # nodes; beyond it, blocks are narrower to save memory
_ROWS = 1 << 14  # dense products take this many rows at a time, which bounds their temporaries


@torch.no_grad()
def netmf(
    graph: Graph,
    dim: int = 128,
    *,
    window: int = 10,
    negatives: int = 1,
    columns: int | None = None,
    seed: int | None = None,
    progress: Progress = None,
) -> Tensor:
    """NetMF (Qiu et al., 2018): [nodes, dim] in float32. Similar nodes have a large dot product.

    It factorises the matrix of log co-occurrences of random walks, without storing that matrix. The graph is taken as
    undirected and unweighted, and a node with no neighbours gets a vector of zeros.

    Args:
        window: The length of the longest walk.
        negatives: DeepWalk's number of negative samples. More of them set more of the matrix to zero.
        columns: How many of the matrix's columns to use, drawn at random. More are more accurate; time grows in
            proportion, and memory does not. By default all of them up to 32,768 nodes, and beyond that 2^30 / nodes,
            but at least 4,096.
    """
    structure = undirected(square_structure(graph))
    check_counts(1, dim=dim, window=window, negatives=negatives)
    if columns is None:
        columns = max(_USUAL_ENTRIES // max(structure.num_targets, 1), _FEWEST_COLUMNS, dim)
    check_counts(dim, columns=columns)
    simple = internal.graph(structure, graph.device)
    degrees = torch.from_numpy(structure.layout("target").offsets).diff()
    linked = degrees.nonzero()[:, 0]  # the other nodes' columns are zero
    chosen = linked[torch.randperm(len(linked), generator=generator(seed), device="cpu")[:columns]]
    chosen, degrees = chosen.to(graph.device), degrees.to(graph.device)
    width = 256 if len(degrees) <= _LARGE_GRAPH else 64
    # Directions beyond `dim` are kept too, since later columns may raise them into the first `dim`.
    svd = _IncrementalSvd(len(degrees), dim + width, graph.device)
    for first in range(0, len(chosen), width):
        block = _deepwalk_columns(simple, degrees, chosen[first : first + width], window, negatives)
        svd.add(block.mul_((len(linked) / len(chosen)) ** 0.5))
        if progress:
            progress(first + block.shape[1], len(chosen))
    return svd.embedding(dim)


def _deepwalk_columns(graph: Graph, degrees: Tensor, nodes: Tensor, window: int, negatives: int) -> Tensor:
    """The columns of M for `nodes`, by Horner's rule: P (E + P (E + ...)), where E has one entry in each column."""
    places = nodes, torch.arange(len(nodes), device=nodes.device)
    entries = (graph.num_edges / (negatives * window) / degrees[nodes].double()).float()
    walks = entries.new_zeros(len(degrees), len(nodes))
    for _ in range(window):
        walks[places] += entries
        walks = spmm(graph, walks, reduce="mean")
    return walks.clamp_(min=1).log_()


class _IncrementalSvd:
    """The leading left singular vectors of the columns so far, each multiplied by its singular value."""

    def __init__(self, rows: int, rank: int, device: torch.device) -> None:
        self.factor = torch.zeros(rows, rank, dtype=torch.float32, device=device)
        self.squares = torch.zeros(rank, dtype=torch.float64, device=device)  # of the singular values, largest first

    def add(self, block: Tensor) -> None:
        """Rotate [factor, block] by the leading eigenvectors of its Gram matrix. The factor's own part is diagonal."""
        rank, parts = len(self.squares), list(zip(self.factor.split(_ROWS), block.split(_ROWS), strict=True))
        gram = torch.cat([self.squares, self.squares.new_zeros(block.shape[1])]).diag()
        for old, new in parts:
            gram[rank:] += new.T @ torch.cat([old, new], 1)
        squares, rotation = torch.linalg.eigh(gram, UPLO="L")
        self.squares, rotation = squares.flip(0)[:rank].clamp(min=0), rotation.flip(1)[:, :rank].float()
        for old, new in parts:
            torch.mm(torch.cat([old, new], 1), rotation, out=old)

    def embedding(self, dim: int) -> Tensor:
        """U sqrt(S). Directions beyond the matrix's rank hold only rounding errors, and become zero."""
        squares = self.squares[:dim]
        return self.factor[:, :dim] * torch.where(squares > 1e-6 * squares[0], squares**-0.25, 0).float()
