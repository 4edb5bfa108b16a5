"""PageRank."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedgnn.algorithms.arguments import Progress, check_counts, square_structure
from fusedgnn.graph import Graph, internal
from fusedgnn.graph.structure import Structure
from fusedgnn.ops.run import run, signature
from fusedgnn.program import algorithms

_NEARBY = 1 << 14  # nodes; any locality in the given numbering survives


@torch.no_grad()
def pagerank(
    graph: Graph,
    damping: float = 0.85,
    *,
    weight: Tensor | None = None,
    personalization: Tensor | None = None,
    dangling: Tensor | None = None,
    tolerance: float = 1e-8,
    max_iterations: int = 1000,
    progress: Progress = None,
) -> Tensor:
    """PageRank by power iteration: [nodes] in float64. The ranks sum to 1.

    Args:
        damping: The probability of following an edge rather than jumping.
        weight: [edges]. The default is the graph's own, if it came from a sparse matrix, else 1.
        personalization: [nodes]; the relative probability that a jump lands on each node. The default is uniform.
        dangling: [nodes]; where the walk goes from a node with no outgoing weight. The default is as for jumps.
        tolerance: Stop when an iteration changes the ranks by less than this, in L1 norm. With 0, do `max_iterations`.

    Raises:
        ValueError: The ranks have not converged after `max_iterations`.
    """
    structure, nodes = square_structure(graph), graph.num_targets
    check_counts(1, max_iterations=max_iterations)
    if not 0 <= damping <= 1 or not tolerance >= 0:
        raise ValueError(f"damping must be from 0 to 1 and tolerance at least 0, not {damping} and {tolerance}")
    jumps = torch.ones(nodes, dtype=torch.float64, device=graph.device) / nodes
    if nodes == 0:
        return jumps
    weight = graph.weight if weight is None else weight
    renumbered, old_ids, new_ids = structure.derived("by degree", lambda: _by_degree(structure))
    graph = internal.graph(renumbered, graph.device)
    if personalization is not None:
        jumps = _distribution("personalization", personalization, graph)[old_ids]
    weighted = weight is not None
    tensors = {"weight": _amounts("weight", weight, graph.num_edges, graph) if weighted else None}

    (leaving,) = run(signature(algorithms.out_weights, weighted), graph, tensors, torch.float64)
    spread = torch.where(leaving > 0, 1 / leaving, 0)
    tensors |= {
        "spread": spread,
        "damping": jumps.new_tensor(damping),
        "teleport": (1 - damping) * jumps,
        "dangling": jumps if dangling is None else _distribution("dangling", dangling, graph)[old_ids],
    }
    step, rank, share, lost = signature(algorithms.pagerank, weighted), jumps, jumps * spread, jumps[spread == 0].sum()
    for iteration in range(1, max_iterations + 1):
        rank, share, lost, change = run(step, graph, {**tensors, "rank": rank, "share": share, "lost": lost})
        if progress:
            progress(iteration, max_iterations)
        if float(change) < tolerance:
            return rank[new_ids]
    if tolerance:
        raise ValueError(
            f"PageRank has not converged: it still changes by {float(change):.2g} after {max_iterations} iterations; "
            "raise max_iterations or tolerance, or lower damping"
        )
    return rank[new_ids]


def _by_degree(structure: Structure) -> tuple[Structure, Tensor, Tensor]:
    """The same edges with nearby nodes renumbered by degree, then each node's old id and its new one.

    An edge costs so little here that a wrong guess of where a row ends would otherwise take a quarter of the time.
    """
    nodes = structure.num_targets
    old_ids = np.lexsort((np.bincount(structure.edges[1], minlength=nodes), np.arange(nodes) // _NEARBY))
    new_ids = np.empty(nodes, np.int32)
    new_ids[old_ids] = np.arange(nodes)
    old, new = (torch.from_numpy(ids).to(structure.device) for ids in (old_ids, new_ids))
    return Structure(new_ids.take(structure.edges), nodes, nodes).on(structure.device, structure.zero_copy), old, new


def _amounts(name: str, values: Any, count: int, graph: Graph) -> Tensor:
    amounts = torch.as_tensor(values, dtype=torch.float64, device=graph.device)
    if amounts.shape != (count,):
        raise ValueError(f"{name} must have shape [{count}], not {list(amounts.shape)}")
    if not (amounts.isfinite() & (amounts >= 0)).all():
        raise ValueError(f"{name} must be finite and not negative")
    return amounts


def _distribution(name: str, values: Any, graph: Graph) -> Tensor:
    amounts = _amounts(name, values, graph.num_targets, graph)
    if not amounts.any():
        raise ValueError(f"{name} must not be all zeros")
    return amounts / amounts.sum()
