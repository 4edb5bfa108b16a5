"""Each tile's share of a graph: its rows' edges, the far nodes that it owns, and a halo of those that it does not."""

from typing import NamedTuple

import numpy as np
import torch

from fusedgnn.backends.protocol import Backend, Job
from fusedgnn.graph.excerpt import Excerpt
from fusedgnn.graph.structure import Structure
from fusedgnn.program.expr import Domain
from fusedgnn.sim.ipu.device import Ipu
from fusedgnn.sim.ipu.placement import Placement


class Flow(NamedTuple):
    """Items that move in one exchange."""

    sent: np.ndarray  # by each tile
    received: np.ndarray
    between_chips: np.ndarray  # [sender, receiver]; the diagonal stays on a chip

    def reversed(self) -> "Flow":
        return Flow(self.received, self.sent, self.between_chips.T)


class Messages(NamedTuple):
    """The pairs of tiles that exchange something, and how many items."""

    sender: np.ndarray
    receiver: np.ndarray
    items: np.ndarray

    @classmethod
    def of(cls, senders: np.ndarray, receivers: np.ndarray, tiles: int) -> "Messages":
        pairs, items = np.unique(senders * np.int64(tiles) + receivers, return_counts=True)
        return cls(pairs // tiles, pairs % tiles, items)

    def reversed(self) -> "Messages":
        return Messages(self.receiver, self.sender, self.items)

    def flow(self, device: Ipu) -> Flow:
        chips = self.sender // device.tiles * device.ipus + self.receiver // device.tiles
        sent, received = (np.bincount(ends, self.items, device.all_tiles) for ends in (self.sender, self.receiver))
        return Flow(sent, received, np.bincount(chips, self.items, device.ipus**2).reshape(device.ipus, -1))


class Loads(NamedTuple):
    """What each tile holds when the nodes of one side are the rows."""

    rows: np.ndarray
    columns: np.ndarray  # far nodes that it owns
    edges: np.ndarray
    slots: np.ndarray  # edges, with every row padded to the tile's longest
    halo: Flow  # far nodes, from their owners
    cut: Flow  # edges, from their far nodes' owners


class Census(NamedTuple):
    loads: Loads
    halo: Messages
    cut: Messages


def far_side(side: Domain) -> Domain:
    return Domain.SOURCE if side is Domain.TARGET else Domain.TARGET


def ends_of(structure: Structure, side: Domain) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Each edge's near node, far node and id."""
    if type(structure) is Structure and not structure.loops:  # spares a copy in 64 bits
        (source, target), ids = structure.edges, None
    else:
        listed = structure.list_edges(torch.device("cpu"))
        source, target, ids = listed[0].numpy(), listed[1].numpy(), None if listed.ids is None else listed.ids.numpy()
    return (target, source, ids) if side is Domain.TARGET else (source, target, ids)


def distinct(keys: np.ndarray) -> np.ndarray:
    """`np.unique`, which hashes unless it is asked for more, and is then far slower than its sort."""
    return np.unique(keys, return_counts=True)[0]


class _Cut:
    """The edges whose far node is on another tile, and the halo entries that they read."""

    def __init__(self, structure: Structure, side: Domain, placement: Placement) -> None:
        self.near, self.far, self.ids = ends_of(structure, side)
        self.row_tiles, self.column_tiles = placement.of(side), placement.of(far_side(side))
        self.edge_tiles = self.row_tiles[self.near]
        self.is_cut = self.column_tiles[self.far] != self.edge_tiles
        columns = np.int64(max(len(self.column_tiles), 1))
        self.wanted = self.edge_tiles[self.is_cut] * columns + self.far[self.is_cut]
        self.entries = distinct(self.wanted)
        self.halo_tiles, self.halo_nodes = np.divmod(self.entries, columns)


def take_census(structure: Structure, side: Domain, placement: Placement, device: Ipu) -> Census:
    cut, tiles = _Cut(structure, side, placement), device.all_tiles
    rows, columns, edges = (np.bincount(t, minlength=tiles) for t in (cut.row_tiles, cut.column_tiles, cut.edge_tiles))
    longest = np.zeros(tiles, np.int64)
    np.maximum.at(longest, cut.row_tiles, np.bincount(cut.near, minlength=len(cut.row_tiles)))
    halo = Messages.of(cut.column_tiles[cut.halo_nodes], cut.halo_tiles, tiles)
    crossing = Messages.of(cut.column_tiles[cut.far[cut.is_cut]], cut.edge_tiles[cut.is_cut], tiles)
    return Census(Loads(rows, columns, edges, rows * longest, halo.flow(device), crossing.flow(device)), halo, crossing)


def _ranks(tiles: np.ndarray) -> np.ndarray:
    """Each entry's position once they are grouped by tile."""
    ranks = np.empty(len(tiles), np.int64)
    ranks[np.argsort(tiles, kind="stable")] = np.arange(len(tiles))
    return ranks


class Blocks:
    """All tiles' local blocks, as one block-diagonal graph.

    Its far nodes are cells of the tiles' memories, laid end to end: a tile's own nodes, then its halo. An edge names a
    cell of its own tile only, so one launch computes just what the tiles would, each by itself.
    """

    def __init__(self, structure: Structure, side: Domain, placement: Placement) -> None:
        cut = _Cut(structure, side, placement)
        cells = _ranks(np.concatenate([cut.column_tiles, cut.halo_tiles]))
        own, halo = cells[: len(cut.column_tiles)], cells[len(cut.column_tiles) :]
        rows = _ranks(cut.row_tiles)

        edges = np.empty((2, len(cut.near)), np.int32)
        near, far = edges[::-1] if side is Domain.TARGET else edges
        near[:], far[:] = rows[cut.near], own[cut.far]
        far[cut.is_cut] = halo[np.searchsorted(cut.entries, cut.wanted)]
        sources, targets = (len(cells), len(rows)) if side is Domain.TARGET else (len(rows), len(cells))
        self.graph = (
            Structure(edges, sources, targets)
            if cut.ids is None
            else Excerpt(edges, sources, targets, cut.ids, structure.num_edges)
        )
        self.side = side
        self.rows, self.own_cells, self.halo_cells = map(torch.from_numpy, (rows, own, halo))
        self.sent_cells = torch.from_numpy(own[cut.halo_nodes])

    def run(self, host: Backend, job: Job, operands: list[torch.Tensor]) -> list[torch.Tensor]:
        """One pass: hand out the nodes' data, exchange halos, compute, and collect the rows."""
        local = [self._load(value.domain, tensor) for value, tensor in zip(job.program.operands, operands, strict=True)]
        outputs = host.run(job._replace(structure=self.graph), local)
        return [
            output.index_select(0, self.rows) if value.domain is self.side else output
            for value, output in zip(job.program.outputs, outputs, strict=True)
        ]

    def _load(self, domain: Domain, tensor: torch.Tensor) -> torch.Tensor:
        if domain not in (Domain.SOURCE, Domain.TARGET):  # an edge's data is read by its tile alone
            return tensor
        memory = tensor.new_empty((self.graph.count(domain), *tensor.shape[1:]))
        if domain is self.side:
            return memory.index_copy_(0, self.rows, tensor.detach())
        self.exchange(memory.index_copy_(0, self.own_cells, tensor.detach()))
        return memory

    def exchange(self, memory: torch.Tensor) -> None:
        """The only way that a node's data leaves its tile."""
        memory.index_copy_(0, self.halo_cells, memory.index_select(0, self.sent_cells))
