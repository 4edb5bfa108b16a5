"""An assignment of nodes to parts, and the exchange that follows from it."""

from __future__ import annotations

import operator
import os
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedgnn.algorithms.arguments import square_structure
from fusedgnn.graph import Graph, internal
from fusedgnn.partition import storage
from fusedgnn.partition.footprint import SPMV, Footprint
from fusedgnn.partition.topology import Parts, Topology, as_topology

_MOST_DENSE_PARTS = 8192


class Halo(NamedTuple):
    """One part's side of the exchange. Ids are global, and all tensors are int64.

    Attributes:
        owned: The part's nodes, ascending.
        receive: The nodes of other parts that its edges read, grouped by sender and ascending within one.
        receive_counts: For each part, how many of `receive` come from it.
        send: Its nodes that other parts read, grouped by receiver, in the order of that part's `receive`.
        send_counts: For each part, how many of `send` go to it.
    """

    owned: Tensor
    receive: Tensor
    receive_counts: Tensor
    send: Tensor
    send_counts: Tensor


class Columns(NamedTuple):
    """For each part, how many matrix columns (source nodes) it has of each kind. A node that no edge reads has none.

    Attributes:
        exclusive: Owned, and read by this part alone.
        shared: Owned, and read by another part.
        remote: Owned by another part, and read by this one: the halo.
    """

    exclusive: Tensor
    shared: Tensor
    remote: Tensor


class Messages(NamedTuple):
    """The pairs of parts that exchange something, ordered by sender and then by receiver.

    Attributes:
        sender: The part that sends.
        receiver: The part that receives.
        entries: The vector entries in the message.
        level: The outermost level of the topology at which the two differ.
    """

    sender: Tensor
    receiver: Tensor
    entries: Tensor
    level: Tensor


class Partition:
    """Nodes assigned to parts. Make one with `partition`, `from_assignment` or `load`.

    An edge belongs to its target's part, which receives the source's entry once, however many of its edges read it.
    Tensors are on the CPU, and may be modified, except `assignment` and `volumes`.

    Attributes:
        assignment: Each node's part, as int64.
        topology: How the parts are linked; one level if `parts` was a number.
        num_parts: The number of parts, empty ones included.
        num_nodes: The number of nodes in the graph.
        num_edges: The number of edges in the graph.
    """

    def __init__(self, topology: Topology, arrays: storage.Arrays) -> None:
        self._arrays = arrays
        self.assignment = _tensor(arrays.assignment)
        self.topology = topology
        self.num_parts = topology.num_parts
        self.num_nodes = len(arrays.assignment)
        self.num_edges = int(arrays.edges.sum())

    @classmethod
    def from_assignment(cls, g: Graph, assignment: Any, parts: Parts) -> Partition:
        """The partition that puts node i in part `assignment[i]`, given as an integer tensor, array or list."""
        structure, topology = square_structure(g), as_topology(parts)
        nodes, count = structure.num_targets, topology.num_parts
        part_of = _checked_assignment(assignment, nodes, count)
        sources, targets = edge_ends(g)

        narrow = part_of.astype(np.int32)
        receivers = narrow[targets]
        cut = narrow[sources] != receivers
        by_part = np.argsort(narrow, kind="stable")
        rank = np.empty(nodes, np.int64)
        rank[by_part] = np.arange(nodes)
        # One sort orders the needs by receiver, sender and id, and brings repeats together.
        needs = rank[sources[cut]]
        needs += receivers[cut] * np.int64(nodes)
        needs.sort()
        needs = needs[_starts_of_runs(needs)]
        halo_nodes = by_part[needs % max(nodes, 1)]

        exclusive = np.zeros(nodes, bool)
        exclusive[sources] = True
        exclusive[halo_nodes] = False
        counted = receivers, part_of[exclusive], needs // max(nodes, 1)
        edges, exclusives, sizes = (np.bincount(ids, minlength=count) for ids in counted)
        return cls(topology, storage.Arrays(part_of, edges, exclusives, sizes, halo_nodes))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Partition:
        """Read what `save` wrote. A damaged or foreign file raises ValueError."""
        return cls(*storage.read(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a versioned NumPy archive without pickles, atomically. Loading it does not need the graph."""
        storage.write(path, self.topology, self._arrays)

    @property
    def node_counts(self) -> Tensor:
        """The number of nodes that each part owns."""
        return self._count(self._arrays.assignment)

    @property
    def edge_counts(self) -> Tensor:
        """The number of edges that end in each part."""
        return _tensor(self._arrays.edges)

    @property
    def sent(self) -> Tensor:
        """The entries that each part sends."""
        return self._count(self._senders)

    @property
    def received(self) -> Tensor:
        """The entries that each part receives."""
        return _tensor(self._arrays.halo_sizes)

    @property
    def part_volumes(self) -> Tensor:
        """What each part sends plus what it receives."""
        return self.sent + self.received

    @property
    def total_volume(self) -> int:
        """The entries exchanged in all."""
        return len(self._arrays.halo_nodes)

    @property
    def columns(self) -> Columns:
        """Each part's three kinds of column."""
        shared = self._count(self._arrays.assignment[np.unique(self._arrays.halo_nodes)])
        return Columns(_tensor(self._arrays.exclusive), shared, self.received)

    @property
    def messages(self) -> Messages:
        """The non-zeros of `volumes`, which take little memory at any number of parts."""
        return Messages(*map(_tensor, self._messages))

    @cached_property
    def volumes(self) -> Tensor:
        """`volumes[sender, receiver]` in vector entries. Dense up to 8,192 parts, and a sparse COO tensor beyond."""
        sender, receiver, entries, _ = self.messages
        shape = self.num_parts, self.num_parts
        if self.num_parts > _MOST_DENSE_PARTS:
            pairs = torch.stack([sender, receiver])
            return torch.sparse_coo_tensor(pairs, entries, shape, device="cpu", check_invariants=True).coalesce()
        return torch.from_numpy(np.zeros(shape, np.int64)).index_put_((sender, receiver), entries)

    @property
    def traffic(self) -> tuple[int, ...]:
        """The entries that cross each level of a tree, outermost first, or their hops along each side of a grid."""
        sender, receiver, entries, _ = self._messages
        return tuple((self.topology.hops(sender, receiver) @ entries).tolist())

    @property
    def cost(self) -> float:
        """`traffic`, weighted by the topology's costs."""
        return sum(entries * cost for entries, cost in zip(self.traffic, self.topology.costs, strict=True))

    def memory(self, footprint: Footprint = SPMV) -> Tensor:
        """The bytes that each part needs for its edges, nodes and halo; by default for a float32 SpMV."""
        own = footprint.per_edge * self.edge_counts + footprint.per_node * self.node_counts
        return own + footprint.per_halo * self.received

    def halo(self, part: int) -> Halo:
        """What `part` owns, receives and sends."""
        if not 0 <= operator.index(part) < self.num_parts:
            raise IndexError(f"part must be from 0 to {self.num_parts - 1}, not {part}")
        nodes = self._arrays.halo_nodes
        incoming = slice(*np.searchsorted(self._receivers, np.array([part, part + 1], np.int32)))
        outgoing = self._by_sender.members(part)
        receive = _tensor(nodes[incoming]), self._count(self._senders[incoming])
        send = _tensor(nodes[outgoing]), self._count(self._receivers[outgoing])
        return Halo(_tensor(self._by_owner.members(part)), *receive, *send)

    def __repr__(self) -> str:
        sizes = f"nodes={self.num_nodes}, total_volume={self.total_volume}"
        return f"Partition(parts={self.topology}, {sizes}, largest_volume={int(self.part_volumes.max())})"

    def _count(self, parts: np.ndarray) -> Tensor:
        return torch.from_numpy(np.bincount(parts, minlength=self.num_parts))

    @cached_property
    def _senders(self) -> np.ndarray:
        return self._arrays.assignment.astype(np.int32)[self._arrays.halo_nodes]

    @cached_property
    def _receivers(self) -> np.ndarray:
        return np.repeat(np.arange(self.num_parts, dtype=np.int32), self._arrays.halo_sizes)

    @cached_property
    def _by_sender(self) -> Groups:
        return Groups(self._senders, self.num_parts)

    @cached_property
    def _by_owner(self) -> Groups:
        return Groups(self._arrays.assignment, self.num_parts)

    @cached_property
    def _messages(self) -> tuple[np.ndarray, ...]:
        pairs = np.sort(self._senders * np.int64(self.num_parts) + self._receivers)
        starts = np.flatnonzero(_starts_of_runs(pairs))
        sender, receiver = np.divmod(pairs[starts], self.num_parts)
        return sender, receiver, np.diff(starts, append=len(pairs)), self.topology.level(sender, receiver)


class Groups:
    """The positions that hold each label, ascending."""

    def __init__(self, labels: np.ndarray, count: int) -> None:
        self._order = np.argsort(labels.astype(np.min_scalar_type(count)), kind="stable")  # a radix sort if narrow
        self._offsets = np.concatenate([[0], np.cumsum(np.bincount(labels, minlength=count))])

    def members(self, label: int) -> np.ndarray:
        return self._order[self._offsets[label] : self._offsets[label + 1]]


def edge_ends(g: Graph) -> np.ndarray:
    """Sources and targets, without a copy where that is possible."""
    structure = internal.structure(g)
    return g.edge_index.cpu().numpy() if structure.loops else structure.edges


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.int64))


def _starts_of_runs(ordered: np.ndarray) -> np.ndarray:
    starts = np.ones(len(ordered), bool)
    starts[1:] = ordered[1:] != ordered[:-1]
    return starts


def _checked_assignment(assignment: Any, nodes: int, parts: int) -> np.ndarray:
    array = assignment.detach().cpu().numpy() if isinstance(assignment, Tensor) else np.asarray(assignment)
    if array.shape != (nodes,):
        raise ValueError(f"assignment must have one part for each of the {nodes} nodes, not shape {list(array.shape)}")
    if nodes and array.dtype.kind not in "iu":
        raise ValueError(f"assignment must hold integers, not {array.dtype}")
    if nodes and not 0 <= array.min() <= array.max() < parts:
        raise ValueError(f"assignment must hold parts from 0 to {parts - 1}, not {array.min()} to {array.max()}")
    return array.astype(np.int64)
