"""`partition`: cut level by level, and then see to the memory limit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fusedgnn.algorithms import gosh
from fusedgnn.algorithms.arguments import check_counts, check_positive, square_structure
from fusedgnn.graph import Graph, internal
from fusedgnn.partition import cutters
from fusedgnn.partition.balanced import balance_volumes, no_worse_than, spread
from fusedgnn.partition.footprint import SPMV, Footprint
from fusedgnn.partition.pieces import Piece, capped
from fusedgnn.partition.plan import Partition, edge_ends
from fusedgnn.partition.refinement import COLD, LOG, TRIAL, Problem
from fusedgnn.partition.topology import Parts, Topology, as_topology

METHODS = ("block", "metis", "scotch", "embedding", "balanced")

_OUTER_TRIES = 4  # METIS runs on an outer level, whose few cuts decide the traffic on the slow links
_MOST_TRIED_EDGES = 10**7
_OUTER_IMBALANCE = 1 / 4  # of the whole allowance; the levels below need the rest
_WIDER = 4  # times the imbalance, if the memory limit needs it
_SPREAD_MEMORY = 1.05, 1.25
_EMBEDDING_WIDTH = 32
_EMBEDDING_EPOCHS = 300
_SMOOTHING_ROUNDS = 8


class NoFitError(ValueError):
    """The search found nothing within the memory limit. Another method might."""


def partition(
    g: Graph,
    parts: Parts,
    method: str = "balanced",
    *,
    balance: str = "nodes",
    memory_limit: int | None = None,
    footprint: Footprint = SPMV,
    imbalance: float = 0.05,
    effort: float = 1.0,
    seed: int = 0,
) -> Partition:
    """Assign each node of a graph to a part. Parts may stay empty when nodes are few.

    Args:
        g: A graph with one set of nodes. It may be directed. Its weights are ignored.
        parts: A number, a shape such as `(4, 1472)`, or a `Topology`. Only `scotch` and `balanced` place the parts
            on a mesh, torus or hypercube so as to save hops.
        method: `block`, `metis`, `scotch`, `embedding` or `balanced`, for each level that names none itself.
        balance: Give each part equally many `nodes`, or equally many incoming `edges`.
        memory_limit: The bytes that a part may need, halo included. It takes priority over balance.
        footprint: How those bytes are counted.
        imbalance: How far `balanced` lets a part's nodes or edges deviate from the mean, as a fraction of it.
        effort: Scales the time that `balanced` spends on refinement.
        seed: The same seed gives the same result.

    Raises:
        ValueError: An argument is wrong, or no partition within `memory_limit` was found.
        ImportError: The method needs the `partition` extra.
    """
    structure, topology = square_structure(g), as_topology(parts)
    methods = level_methods(topology, method)
    if balance not in ("nodes", "edges"):
        raise ValueError(f"balance must be nodes or edges, not {balance!r}")
    if not isinstance(footprint, Footprint):
        raise ValueError(f"footprint must be a Footprint, not {footprint!r}")
    check_counts(0, seed=seed)
    check_positive(imbalance=imbalance, effort=effort)
    if imbalance >= 1:
        raise ValueError(f"imbalance is a share below 1, such as 0.05, not {imbalance}")

    edges = np.bincount(edge_ends(g)[1], minlength=structure.num_targets)
    own_bytes = footprint.per_node + footprint.per_edge * edges
    if memory_limit is not None:
        check_counts(0, memory_limit=memory_limit)
        _check_possible(own_bytes, topology.num_parts, int(memory_limit))
    weights = edges if balance == "edges" and edges.any() else np.ones_like(edges)
    topology = Topology(topology.shape, topology.costs, methods, kind=topology.kind)
    grid = None if topology.kind == "tree" else topology
    count, seed = topology.num_parts, int(seed) % 2**63
    problem = Problem(g, _branching(topology), capped(weights, count), imbalance, count, effort, footprint, grid)

    result = Partition.from_assignment(g, _cut(problem, seed), topology)
    if memory_limit is not None and int(result.memory(footprint).max()) > memory_limit:
        fitted = _fit(problem, result, own_bytes, int(memory_limit), seed)
        result = Partition.from_assignment(g, fitted.assignment, topology)
    return result


def level_methods(topology: Topology, method: str) -> list[str]:
    methods = [method if own is None else own for own in topology.methods]
    for name in (method, *methods):
        if not isinstance(name, str) or name not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, not {name!r}")
    return methods


def _branching(topology: Topology) -> Topology:
    """Without the levels that have one branch, and so nothing to decide. A grid is one level."""
    if topology.kind != "tree":
        topology = Topology(topology.num_parts, methods=topology.methods[:1])
    levels = list(zip(topology.shape, topology.costs, topology.methods, strict=True))
    return Topology(*zip(*([level for level in levels if level[0] > 1] or [(1, 1.0, "block")]), strict=True))


def _cut(problem: Problem, seed: int) -> np.ndarray:
    """Each level cuts the pieces that the level above it made."""
    topology, weights = problem.topology, problem.weights
    if not len(weights) or set(topology.methods) == {"block"}:
        return cutters.block(weights, topology.num_parts)
    for method in topology.methods:
        cutters.library(str(method))  # before any work is done
    whole = Piece.whole(internal.structure(problem.graph), weights)
    if set(topology.methods) == {"scotch"}:
        return cutters.scotch(whole, problem.grid or topology, seed)
    if problem.grid and topology.methods == ("balanced",):
        # Cold annealing only shifts borders, so the parts stay where SCOTCH placed them.
        return problem.refined(cutters.scotch(whole, problem.grid, seed), COLD, 1, seed).assignment.numpy()
    vectors = _vectors(problem.graph, whole, seed) if "embedding" in topology.methods else np.empty((0, 0))

    assignment, count, group = np.zeros(len(weights), np.int64), 1, 1
    for depth, (branches, method) in enumerate(zip(topology.shape, topology.methods, strict=True), 1):
        innermost = depth == len(topology.shape)
        finer = assignment * branches
        LOG.info("  level %d of %d: cutting into %s parts", depth, len(topology.shape), f"{count * branches:,}")
        for _, members, piece in whole.split(assignment, count):
            if method == "block":
                finer[members] += cutters.block(piece.weights, branches)
            elif method == "embedding":
                finer[members] += cutters.by_vectors(vectors[piece.nodes], piece.weights, branches)
            elif method == "scotch":
                finer[members] += cutters.scotch(piece, Topology(branches), seed)
            else:
                thorough = method == "balanced" and not innermost and whole.adjacency.nnz <= _MOST_TRIED_EDGES
                finer[members] += cutters.metis(piece, branches, seed, tries=_OUTER_TRIES if thorough else 1)
        # What another method decided for an outer level stays as it is.
        assignment, count, group = finer, count * branches, group * branches if method == "balanced" else 1
        if method == "balanced":
            so_far = Topology(topology.shape[:depth], topology.costs[:depth])
            imbalance = problem.imbalance and problem.imbalance * (1 if innermost else _OUTER_IMBALANCE)
            level = replace(problem, topology=so_far, imbalance=imbalance, group=group)
            assignment = balance_volumes(level, whole, finer, innermost, seed)
            if innermost:
                assignment = no_worse_than(
                    level, whole, assignment, [finer, *_by_scotch(level, whole, finer, seed)], seed
                )
    return assignment


def _by_scotch(problem: Problem, whole: Piece, assignment: np.ndarray, seed: int) -> list[np.ndarray]:
    """SCOTCH's cut of the levels that `balanced` may change, if it is installed."""
    try:
        cutters.library("scotch")
    except ImportError:
        return []
    LOG.info("  comparing with SCOTCH")
    topology, group = problem.topology, problem.group
    fixed = sum(span >= group for span in topology.spans)
    free, cut = Topology(topology.shape[fixed:], topology.costs[fixed:]), assignment // group * group
    for _, members, piece in whole.split(assignment // group, topology.num_parts // group):
        cut[members] += cutters.scotch(piece, free, seed)
    return [cut]


def _vectors(graph: Graph, whole: Piece, seed: int) -> np.ndarray:
    """GOSH's, of unit length. Averaging over neighbours removes the noise of its last steps, which would fray a cut."""
    vectors = gosh(graph, _EMBEDDING_WIDTH, epochs=_EMBEDDING_EPOCHS, seed=seed).cpu().numpy()
    for _ in range(_SMOOTHING_ROUNDS):
        vectors = vectors + whole.adjacency @ vectors
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.finfo(np.float32).tiny)
    return vectors


def _check_possible(own_bytes: np.ndarray, parts: int, limit: int) -> None:
    impossible = f"a memory limit of {limit:,} bytes per part is impossible"
    if (largest := int(own_bytes.max(initial=0))) > limit:
        raise ValueError(f"{impossible}: node {own_bytes.argmax()} and its edges alone need {largest:,} bytes")
    if (total := int(own_bytes.sum())) > parts * limit:
        needed = f"{total:,} bytes before any halo, so at least {-(-total // limit):,} parts, not {parts:,}"
        raise ValueError(f"{impossible}: the graph needs {needed}")


def _fit(problem: Problem, start: Partition, own_bytes: np.ndarray, limit: int, seed: int) -> Partition:
    """Move nodes until each part fits, giving up more of the balance with each attempt."""
    memory = start.memory(problem.footprint).numpy()

    def attempts() -> Iterator[tuple[np.ndarray, float | None]]:
        assignment = start.assignment.numpy()
        yield assignment, problem.imbalance
        if problem.topology.methods[-1] == "balanced" and not problem.grid:
            whole = Piece.whole(internal.structure(problem.graph), problem.weights)
            branching = Partition.from_assignment(problem.graph, assignment, problem.topology)
            assignment = spread(whole, branching, memory, *_SPREAD_MEMORY, seed)
            yield assignment, problem.imbalance
        yield assignment, problem.imbalance and _WIDER * problem.imbalance
        yield _cut(replace(problem, weights=capped(own_bytes, start.num_parts)), seed), None

    needs = [int(memory.max())]
    for assignment, imbalance in attempts():
        # Only the last attempt gets all the work: a short one shows well enough whether a balance can be kept.
        share = TRIAL if imbalance else 1
        fitted = replace(problem, imbalance=imbalance, memory_limit=limit).refined(assignment, COLD, share, seed)
        needs.append(int(fitted.memory(problem.footprint).max()))
        if needs[-1] <= limit:
            return fitted
    raise NoFitError(
        f"found no partition into {start.num_parts:,} parts within the memory limit of {limit:,} bytes: "
        f"with its halo, the largest part of the best needs {min(needs):,}. Use more parts or a higher limit"
    )
