"""A partition's file: a NumPy archive of plain arrays, with a format name and a version."""

import os
import zipfile
from typing import NamedTuple

import numpy as np

from fusedgnn.data.files import ARCHIVE_ERRORS
from fusedgnn.native.files import verify_archive, write_atomically
from fusedgnn.partition.topology import Topology

_FORMAT = "fusedgnn partition"
_TREE, _GRID = 1, 2  # the versions; the second adds `kind`, without which a grid would be taken for a tree


class Arrays(NamedTuple):
    """All that a partition knows of its graph, as int64 vectors."""

    assignment: np.ndarray
    edges: np.ndarray  # per part
    exclusive: np.ndarray  # per part, the columns that no other part reads
    halo_sizes: np.ndarray  # per part
    halo_nodes: np.ndarray  # ordered by receiver, then sender, then id


def write(path: str | os.PathLike[str], topology: Topology, arrays: Arrays) -> None:
    methods = [method or "" for method in topology.methods]
    header = {"format": _FORMAT, "version": _TREE, "shape": topology.shape, "costs": topology.costs}
    if topology.kind != "tree":
        header |= {"version": _GRID, "kind": topology.kind}
    with write_atomically(path) as file:
        np.savez_compressed(file, **header, methods=methods, **arrays._asdict())  # type: ignore[arg-type]


def read(path: str | os.PathLike[str]) -> tuple[Topology, Arrays]:
    with open(path, "rb") as file:
        try:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is not a whole NumPy archive")
            verify_archive(file)
            with np.load(file, allow_pickle=False) as archive:
                if "format" not in archive or str(archive["format"]) != _FORMAT:
                    raise ValueError("it holds something else")
                if (version := np.asarray(archive["version"]).tolist()) not in (_TREE, _GRID):
                    raise ValueError(f"it has version {version}, and this fusedgnn reads up to {_GRID}")
                kind = str(archive["kind"]) if version == _GRID else "tree"
                methods = [method or None for method in archive["methods"].tolist()]
                topology = Topology(archive["shape"].tolist(), archive["costs"].tolist(), methods, kind=kind)
                arrays = Arrays(*(archive[name] for name in Arrays._fields))
            _check(arrays, topology.num_parts)
        except (*ARCHIVE_ERRORS, KeyError, AttributeError, MemoryError) as error:
            raise ValueError(f"cannot read {os.fspath(path)} as a partition: {error}") from error
    return topology, arrays


def _check(arrays: Arrays, parts: int) -> None:
    for name, array in arrays._asdict().items():
        if array.dtype != np.int64 or array.ndim != 1 or array.min(initial=0) < 0:
            raise ValueError(f"{name} is not a vector of non-negative int64")
    assignment, edges, exclusive, sizes, nodes = arrays
    if not len(edges) == len(exclusive) == len(sizes) == parts:
        raise ValueError(f"its counts are not those of {parts} parts")
    if assignment.max(initial=0) >= parts or nodes.max(initial=-1) >= len(assignment):
        raise ValueError("it names a part or a node that does not exist")
    if sizes.max() > len(nodes) or sizes.sum() != len(nodes):
        raise ValueError("its halo sizes do not add up")
    pairs = np.repeat(np.arange(parts), sizes), assignment[nodes]
    step = np.diff(pairs[0] * parts + pairs[1])
    if np.any(pairs[0] == pairs[1]) or np.any((step < 0) | ((step == 0) & (np.diff(nodes) <= 0))):
        raise ValueError("its halos do not match its assignment")
    owned, shared = (np.bincount(ids, minlength=parts) for ids in (assignment, assignment[np.unique(nodes)]))
    if np.any(exclusive > owned - shared) or np.any(exclusive + sizes > edges) or np.any(edges[owned == 0]):
        raise ValueError("its counts of columns and edges contradict each other")
