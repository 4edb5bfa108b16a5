"""Find the `Structure` of an `edge_index`, validating and building it only when its content is new.

Neither a tensor's address nor its version tells that it is unchanged: addresses are reused, and writes through
NumPy or `.data` leave the version alone. So every hit is compared, edge by edge, with the structure's own copy.

On a GPU the host would have to wait for the answer. There a tensor that is still alive, at the same address and
version, is a hit, and the device asserts that the comparison holds. Any other tensor is taken to be new, unless it is
so large that the wait costs less than its plan.
"""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fusedgnn import compat
from fusedgnn.graph import streams
from fusedgnn.graph.device import LARGE
from fusedgnn.graph.structure import Structure, plain_tensors
from fusedgnn.native import Unavailable, ffi, runtime, usable_memory, usable_threads
from fusedgnn.native.process import after_fork

MAX_GRAPHS = 256  # a heterogeneous model has one per edge type
MAX_ORPHANS = 4  # graphs whose tensor is gone: past mini-batches, or an index that is recomputed on each step
MAX_EDGES = 1 << 26  # in all, that any machine keeps. The newest graph stays whatever its size
_BYTES_PER_EDGE = 128  # of memory, for graphs beyond that whose tensors live: four times what their layouts take
_OVERWRITTEN = (
    "fusedgnn: node ids were overwritten where torch cannot see it (through .data, DLPack or a CUDA graph's replay); "
    "pass a clone of the tensor after such a write"
)

Verdict = bool | torch.Tensor  # which stays on the device


@dataclass(eq=False, slots=True)
class _Entry:
    structure: Structure
    form: tuple[Any, ...]  # its counts, and where its edges are
    tensor: weakref.ref[torch.Tensor]
    stamp: object = None  # of a tensor on a device


_entries: list[_Entry] = []  # newest first
_owners: weakref.WeakValueDictionary[int, Structure] = weakref.WeakValueDictionary()
_lock = threading.Lock()


@after_fork
def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


def own_index(structure: Structure) -> torch.Tensor:
    """The structure's edges as a tensor. `structure_of` knows it by its address, since nothing else can write it."""

    def build() -> torch.Tensor:
        index = structure.stored if isinstance(structure.stored, torch.Tensor) else torch.from_numpy(structure.stored)
        if not structure.loops:
            _owners[index.data_ptr()] = structure
        return index

    return structure.derived("index", build)


def structure_of(
    edge_index: torch.Tensor,
    num_sources: int,
    num_targets: int,
    versioned: bool = True,
    holder: Any = None,
    parts: tuple[torch.Tensor, ...] = (),
) -> Structure:
    """Not `versioned` is a tensor that compiled code may own, and write again with no change of version.

    `holder` is the tensor that a temporary `edge_index` was put together from, and `parts` are the views of it.
    """
    index = _readable(edge_index)
    form = (index.shape[1], num_sources, num_targets, index.device, on_host(index))
    owner = _owners.get(index.data_ptr()) if form[0] and not versioned else None  # empty tensors share one
    if owner is not None and (owner.num_edges, owner.num_sources, owner.num_targets) == form[:3]:
        return owner
    return _find(
        edge_index if holder is None else holder,
        None if form[-1] else _stamp(*parts or [index]),
        form,
        lambda structure: _same(index, structure.stored),
        lambda: Structure(_validated_copy(index, num_sources, num_targets), num_sources, num_targets),
        versioned,
    )


def unshared_structure(edge_index: torch.Tensor, sources: int, targets: int) -> Structure:
    """One that no cache knows, so nothing that is derived from it outlives it."""
    structure = Structure(_validated_copy(_readable(edge_index), sources, targets), sources, targets)
    structure.recorded = streams.is_capturing(structure.device)
    return structure


def assert_unchanged(same: Verdict) -> None:
    compat.assert_async(torch.as_tensor(same), _OVERWRITTEN)


def structure_of_rows(
    matrix: Any, offsets: torch.Tensor, columns: torch.Tensor, build: Callable[[], Structure]
) -> Structure:
    """The same for a CSR matrix. Comparing its two arrays costs far less than expanding them into edges again."""
    form, columns = (len(columns), matrix.size(1), matrix.size(0), columns.device, on_host(columns)), _readable(columns)

    def same(structure: Structure) -> Verdict:
        known = structure._derived.get("given offsets")
        if known is None:
            return False
        with plain_tensors():
            return (known == offsets).all() & _same(columns, structure.stored[0])

    found = _find(matrix, _stamp(offsets, columns), form, same, build)
    found.derived("given offsets", lambda: _readable(offsets).clone())
    return found


def on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def _stamp(*tensors: torch.Tensor) -> object:
    """What changes when torch writes to tensors on a device. None where their content must be compared."""
    if on_host(tensors[0]) or any(compat.version(tensor) is None for tensor in tensors):
        return None
    return [(tensor.data_ptr(), tensor.shape, tensor.stride(), compat.version(tensor)) for tensor in tensors]


def _find(
    holder: Any,
    stamp: object,
    form: tuple[Any, ...],
    same: Callable[[Structure], Verdict],
    build: Callable[[], Structure],
    versioned: bool = True,
) -> Structure:
    for newest in _entries[:1]:  # each layer of a model asks again
        if newest.tensor() is holder and newest.form == form and not (stamp or newest.stamp) and same(newest.structure):
            return newest.structure
    on_device = not form[-1]
    if on_device and streams.is_capturing(form[3]):  # a replay must follow what its tensor holds by then
        new = build()
        new.recorded = True
        return new
    with _lock:
        candidates = [entry for entry in _entries if entry.form == form]
    found = next((e.structure for e in candidates if stamp and e.stamp == stamp and e.tensor() is holder), None)
    if found is None:
        if on_device and form[0] < LARGE:
            if not (stamp and versioned):
                return build()
            candidates = []
        candidates.sort(key=lambda entry: entry.tensor() is not holder)
        found = next((entry.structure for entry in candidates if same(entry.structure)), None) or build()
        stamp = stamp if versioned else None
    else:
        own_index(found)  # makes this stream wait for the one that copied the edges
        assert_unchanged(same(found))
    _remember(_Entry(found, form, weakref.ref(holder), stamp))
    return found


def clear() -> None:
    with _lock:
        _entries.clear()


def _remember(newest: _Entry) -> None:
    with _lock:
        # Equal tensors on a device, such as the two directions of an edge type, each keep their stamp.
        found, holder = newest.structure, newest.tensor()
        kept = [
            e
            for e in _entries
            if e.structure is not found or (e.stamp and (t := e.tensor()) is not None and t is not holder)
        ]
        orphans = [entry for entry in kept if entry.tensor() is None]
        comparable = [entry for entry in orphans if entry.form[-1] or entry.form[0] >= LARGE][:MAX_ORPHANS]
        if sum([entry.form[0] for entry in kept], found.num_edges) > MAX_EDGES:
            room = max(MAX_EDGES, int(_memory(found.device) / _BYTES_PER_EDGE))
            comparable = _within(comparable, MAX_EDGES - found.num_edges, found)
            kept = _within([e for e in kept if e not in orphans or e in comparable], room - found.num_edges, found)
        elif len(comparable) < len(orphans):
            kept = [entry for entry in kept if entry not in orphans or entry in comparable]
        _entries[:] = [newest, *kept[: MAX_GRAPHS - 1]]


def _memory(device: torch.device) -> float:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else usable_memory()


def _within(entries: list[_Entry], room: int, counted: Structure) -> list[_Entry]:
    kept = []
    for entry in entries:
        size = 0 if entry.structure is counted else entry.form[0]
        if size <= max(room, 0):
            kept.append(entry)
            room -= size
    return kept


def _readable(index: torch.Tensor) -> torch.Tensor:
    """The same ids as a plain tensor, which on the host is contiguous."""
    while compat.is_transform_wrapper(index):
        if compat.is_batched(index):
            raise ValueError("edge_index cannot be batched by vmap: join the graphs into one instead")
        index = compat.unwrapped(index)
    if index.is_contiguous() or not on_host(index):
        return index
    with plain_tensors():
        return index.contiguous()


def _same(index: torch.Tensor, edges: np.ndarray | torch.Tensor) -> Verdict:
    if isinstance(edges, torch.Tensor):
        with plain_tensors():
            return (index == edges).all()
    try:
        same_ids = runtime().fg_same_ids
    except Unavailable:
        with plain_tensors():
            return np.array_equal(index.clone().numpy(), edges)  # what NumPy has seen cannot be resized
    threads = usable_threads(torch.get_num_threads())
    return bool(same_ids(index.data_ptr(), index.itemsize, edges.size, ffi().from_buffer("int32_t[]", edges), threads))


def _validated_copy(index: torch.Tensor, num_sources: int, num_targets: int) -> np.ndarray | torch.Tensor:
    if not index.is_cpu:
        return _asserted_copy(index, num_sources, num_targets)
    edges, bad = _copied(index, num_sources, num_targets)
    if bad >= 0:
        row, bad = divmod(bad, index.shape[1])
        role, limit, (source, target) = (
            ("source", "target")[row],
            (num_sources, num_targets)[row],
            index[:, bad].tolist(),
        )
        raise IndexError(
            f"edge_index: edge {bad} ({source} -> {target}) has {role} {(source, target)[row]}, "
            f"but the graph has {limit} {role} nodes"
        )
    return edges


@plain_tensors()
def _asserted_copy(index: torch.Tensor, sources: int, targets: int) -> torch.Tensor:
    """As in torch's own indexing, a bad id fails an assertion on the device. Kernels see only ids that are in range."""
    if index.shape[1] and not (sources and targets):
        raise IndexError(f"edge_index has edges, but the graph has {sources} source and {targets} target nodes")
    inside = index.clamp(0, max(sources, targets) - 1)
    if sources != targets:
        inside[int(targets < sources)].clamp_(max=min(sources, targets) - 1)
    compat.assert_async((inside == index).all(), "edge_index holds a node id that the graph does not have")
    return inside.contiguous().int()


def _copied(index: torch.Tensor, *limits: int) -> tuple[np.ndarray | torch.Tensor, int]:
    """The ids as int32, and the flat position of the first that is out of range, or -1."""
    with suppress(Unavailable):
        if on_host(index):
            edges, threads = np.empty(index.shape, np.int32), usable_threads(torch.get_num_threads())
            ids = index.data_ptr(), index.element_size(), index.shape[1]
            return edges, runtime().fg_copy_ids(*ids, limits, ffi().from_buffer("int32_t[]", edges), threads)
    with plain_tensors():
        wrong = torch.cat([(row < 0) | (row >= limit) for row, limit in zip(index, limits, strict=True)]).nonzero()
        copy = index.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
        return copy.numpy() if on_host(index) else copy, int(wrong[0]) if len(wrong) else -1
