"""The methods that cut a piece without regard to the balance of communication. Each returns a part per node."""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any

import numpy as np

from fusedgnn.partition.pieces import Piece
from fusedgnn.partition.topology import Topology

_ONE_AT_A_TIME = threading.Lock()  # both libraries keep their random state in a global
_SCOTCH_THREADS = "SCOTCH_PTHREAD_NUMBER"
_ROOMY_SHARE = 32  # METIS has not been seen to run out of nodes when a part holds this many of the heaviest
_MOST_DIMENSIONS = 5
_LOPSIDED = 1.25
_TWO_MEANS_ROUNDS = 4


def library(method: str) -> Any:
    """The module that `method` needs, if any."""
    name = {"metis": "pymetis", "balanced": "pymetis", "scotch": "scotchpy"}.get(method)
    try:
        return name and import_module(name)
    except ImportError as error:
        where = " (on Linux x86-64 only)" * (method == "scotch")
        raise ImportError(
            f"method {method} needs {name}{where}: pip install '.[partition]' in fusedgnn's clone"
        ) from error


def block(weights: np.ndarray, parts: int) -> np.ndarray:
    """Runs of consecutive nodes with equal weight. A node goes where its middle falls."""
    weights = weights if weights.any() else np.ones_like(weights)
    middles = (np.cumsum(weights) - weights / 2) * parts / max(weights.sum(), 1)
    return np.minimum(middles.astype(np.int64), parts - 1)


def metis(piece: Piece, parts: int, seed: int, *, tries: int = 1, shares: np.ndarray | None = None) -> np.ndarray:
    """METIS with its default options; seed 0 is its default seed. `shares` are the parts' relative sizes."""
    if _needs_no_search(piece, parts):
        return block(piece.weights, parts)
    pymetis = library("metis")
    offsets, neighbours, weights = piece.arrays()
    options = pymetis.Options(ncuts=tries, **({"seed": seed % 2**31} if seed else {}))
    sizes = None if shares is None else (shares / shares.sum()).tolist()
    crowded = shares is not None or _ROOMY_SHARE * parts * int(weights.max()) > weights.sum()
    graph = pymetis.CSRAdjacency(offsets, neighbours)

    def run() -> np.ndarray:
        with _ONE_AT_A_TIME, _without_c_output() if crowded else nullcontext():
            _, found = pymetis.part_graph(parts, graph, vweights=weights, tpwgts=sizes, options=options)
        return np.asarray(found, np.int64)

    # METIS can swallow SIGTERM and return a half-made, lopsided result. One that it means comes out the same again.
    assignment = run()
    expected = weights.sum() * (max(sizes) if sizes else 1 / parts)
    lopsided = np.bincount(assignment, weights).max() > _LOPSIDED * expected + weights.max()
    if lopsided and not np.array_equal(assignment, run()):
        raise RuntimeError("METIS was interrupted by a signal, or ran out of memory")
    return assignment


def scotch(piece: Piece, topology: Topology, seed: int) -> np.ndarray:
    """SCOTCH's mapping onto the topology, with its default strategy. A tree's levels must all branch."""
    if _needs_no_search(piece, topology.num_parts):
        return block(piece.weights, topology.num_parts)
    scotchpy = library("scotch")
    offsets, neighbours, weights = piece.arrays()
    assignment = np.zeros(len(weights), np.int64)
    with _ONE_AT_A_TIME, _one_scotch_thread():
        scotchpy.common.random_seed(2 * (seed % 2**30) + 1)  # it ignores the lowest bit
        scotchpy.common.random_reset()
        graph = scotchpy.Graph()
        graph.build(verttab=offsets, edgetab=neighbours, velotab=weights)
        graph.map(_target(scotchpy, topology), scotchpy.Strat(), assignment)
    return assignment


def by_vectors(vectors: np.ndarray, weights: np.ndarray, parts: int) -> np.ndarray:
    """Sort the nodes along the direction that separates their vectors best, cut in two, and go on in each half."""
    if parts == 1 or len(weights) <= parts:
        return block(weights, parts)
    centred = vectors - vectors.mean(0)
    direction = np.linalg.eigh(centred.T @ centred)[1][:, -1]
    left = parts // 2
    for _ in range(_TWO_MEANS_ROUNDS):
        order = np.argsort(centred @ direction, kind="stable")
        first, second = np.split(order, [np.searchsorted(block(weights[order], parts), left)])
        direction = centred[second].sum(0)  # points from the first half's mean to the second's
    del centred
    assignment = np.empty(len(weights), np.int64)
    assignment[first] = by_vectors(vectors[first], weights[first], left)
    assignment[second] = left + by_vectors(vectors[second], weights[second], parts - left)
    return assignment


def _needs_no_search(piece: Piece, parts: int) -> bool:
    return parts == 1 or len(piece.nodes) <= parts or not piece.adjacency.nnz


def _target(scotchpy: Any, topology: Topology) -> Any:
    target = scotchpy.Arch()
    sides = [side for side in reversed(topology.shape) if side > 1]  # SCOTCH's first dimension varies fastest
    if topology.kind == "tree":
        target.tleaf(np.array(topology.shape, np.int64), _link_costs(topology.relative_costs))
    elif set(sides) == {2}:
        target.hcub(len(sides))
    elif len(sides) > _MOST_DIMENSIONS:
        raise ValueError(f"SCOTCH maps onto a {topology.kind} of up to {_MOST_DIMENSIONS} dimensions, not {len(sides)}")
    else:
        (target.meshX if topology.kind == "mesh" else target.torusX)(np.array(sides, np.int64))
    return target


def _link_costs(costs: Sequence[float]) -> np.ndarray:
    """SCOTCH adds up the links from the level where two leaves differ downwards, and wants positive integers."""
    return np.maximum(np.rint(-np.diff(costs, append=0)), 1).astype(np.int64)


@contextmanager
def _one_scotch_thread() -> Iterator[None]:
    """With more, its results do not repeat."""
    before = os.environ.get(_SCOTCH_THREADS)
    os.environ[_SCOTCH_THREADS] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_SCOTCH_THREADS]
        else:
            os.environ[_SCOTCH_THREADS] = before


@contextmanager
def _without_c_output() -> Iterator[None]:
    """METIS complains of each empty part on standard output, which may be carrying a report."""
    if sys.platform == "win32" or sys.__stdout__ is None:
        yield
        return
    flush = ctypes.CDLL(None).fflush
    flush(None)
    saved = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        flush(None)
        os.dup2(saved, 1)
        os.close(saved)
