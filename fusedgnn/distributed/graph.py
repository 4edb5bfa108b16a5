"""One rank's part of a graph."""

from __future__ import annotations

from functools import cached_property
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from fusedgnn.backends.protocol import Backend
from fusedgnn.distributed import ranks
from fusedgnn.distributed.exchange import Directory, Exchange
from fusedgnn.distributed.overlap import Overlapping, Pieces
from fusedgnn.graph import Graph
from fusedgnn.graph.excerpt import Excerpt
from fusedgnn.graph.structure import Structure, plain_tensors


class ShardStructure(Structure):
    """Square over the rank's own nodes, as layers must see it. Sources from the halo are numbered after those."""

    def __init__(self, edges: np.ndarray | Tensor, count: int, exchange: Exchange, loops: bool = False) -> None:
        super().__init__(edges, count, count, loops)
        self.exchange = exchange

    def routed(self, backend: Backend) -> Backend:
        if ranks.size() != len(self.exchange.sent):
            raise ValueError("a ShardGraph works only inside `with fusedgnn.distributed.join():`, where its ranks are")
        return Overlapping(backend, self.pieces, self.exchange)

    def with_loops(self) -> Structure:
        if self.loops:
            return self
        return self.derived("loops", lambda: ShardStructure(self.stored, self.num_targets, self.exchange, loops=True))

    @cached_property
    @plain_tensors()
    def pieces(self) -> Pieces:
        source, target, ids = super().list_edges(torch.device("cpu"))
        ids = torch.arange(len(source)) if ids is None else ids
        count, device = self.num_targets, self.exchange.sent_rows.device

        def excerpt(sources: Tensor, targets: Tensor, size: tuple[int, int], kept: Tensor) -> Structure:
            edges = torch.stack([sources, targets]).int().numpy()
            return Excerpt(edges, *size, ids[kept].numpy(), self.num_edges).on(device)

        on_boundary = torch.zeros(count, dtype=torch.bool).index_fill_(0, target[source >= count], True)
        outer, inner = on_boundary[target], ~on_boundary[target]
        rows, outer_targets = target[outer].unique(return_inverse=True)
        columns, outer_sources = source[outer].unique(return_inverse=True)
        return Pieces(
            excerpt(source[inner], target[inner], (count, count), inner),
            excerpt(outer_sources, outer_targets, (len(columns), len(rows)), outer),
            rows.to(device),
            columns[columns < count].to(device),
        )

    # The halo's numbers lie outside the square, so nothing else may read the edges.
    @property
    def edges(self) -> NoReturn:
        _refuse_direct_use()

    def layout(self, side: str, edge_ids: bool = False) -> NoReturn:
        _refuse_direct_use()

    def list_edges(self, device: torch.device) -> NoReturn:
        _refuse_direct_use()


def _refuse_direct_use() -> NoReturn:
    raise ValueError("a ShardGraph serves only layers and graph operations, on all its rows and without the compiler")


class ShardGraph(Graph):
    """This rank's nodes and the edges that end at them. Pass it to a layer or an operation in place of the graph.

    Node tensors have one row for each of `node_ids`, and edge tensors one for each column of `edge_index`.
    All ranks must construct theirs together, and then use it for the same operations in the same order.

    Args:
        node_ids: The nodes that this rank owns. Together, the ranks own each id from 0 up exactly once.
        edge_index: Every edge whose target this rank owns, by the ids of the whole graph. Its device is the graph's.
    """

    def __init__(self, node_ids: Tensor, edge_index: Tensor) -> None:
        ranks.on_each(lambda: _check_shapes(node_ids, edge_index))
        self._directory = directory = Directory(node_ids.cpu().long())
        count, first = len(node_ids), directory.first
        ranks.on_each(lambda: _check_targets(edge_index, directory.slots(edge_index)[1] - first, count))
        edges = directory.slots(edge_index) - first
        remote = (edges[0] < 0) | (edges[0] >= count)
        halo, places = edges[0, remote].unique(return_inverse=True)
        edges[0, remote] = count + places
        self._exchange = Exchange(directory, halo + first, edge_index.device)
        index, device = edges.int(), edge_index.device
        super().__init__(index.to(device), (count, count), ShardStructure(index.numpy(), count, self._exchange), device)

    @cached_property
    @plain_tensors()
    def _local_index(self) -> Tensor:
        """The edges as a bipartite `edge_index`, whose sources are this rank's nodes and then its halo."""
        return self._index.long()

    @property
    def volumes(self) -> list[int]:
        """How many rows this rank sends to each rank in one exchange: its row of `Partition.volumes`."""
        return list(self._exchange.sent)

    @property
    def edge_index(self) -> NoReturn:
        raise ValueError(
            "a ShardGraph has no edge_index, since some of its sources are on other ranks. PyG's own path, "
            "cached=True and returned attention weights need one; fusedgnn.explain() shows why a layer is not fused"
        )

    def to(self, device: torch.device | str, non_blocking: bool = False, *, zero_copy: bool = False) -> Graph:
        """This graph, if it is on that device already."""
        if zero_copy or torch.empty(0, device=device).device != self.device:
            raise ValueError("a ShardGraph cannot move: make it from an edge_index that is on the device")
        return self

    def lookup(self, x: Tensor, node_ids: Tensor) -> Tensor:
        """The rows of `x` for any nodes of the whole graph, differentiably. Ranks may ask for different nodes."""
        rows, places = self._fetch(x, node_ids)
        return rows.index_select(0, places.flatten()).view(*places.shape, *rows.shape[1:])

    def _fetch(self, x: Tensor, node_ids: Tensor) -> tuple[Tensor, Tensor]:
        """The distinct rows, and the place of each node among them."""
        self._check_rows(x)
        slots, places = self._directory.slots(node_ids).unique(return_inverse=True)
        return Exchange(self._directory, slots, x.device).fetch(x), places.to(x.device)

    def gather(self, x: Tensor) -> Tensor:
        """All ranks' rows of `x`, in the order of the whole graph, on every rank. It has no gradient."""
        self._check_rows(x)
        rows = ranks.gather(x)
        return torch.empty_like(rows).index_copy_(0, self._directory.node_of_slot.to(x.device), rows)

    def _check_rows(self, x: Tensor) -> None:
        if x.shape[:1] != (self.num_targets,):
            raise ValueError(f"x has shape {list(x.shape)}, but this rank owns {self.num_targets} nodes")

    def _rows_at(self, end: str, tensor: Tensor) -> Tensor:
        return super()._rows_at(end, torch.cat([tensor, self._exchange.fetch(tensor)]) if end == "source" else tensor)

    def _degrees(self, end: str, count: int) -> Tensor:
        here = super()._degrees(end, count + self._exchange.num_received).float()
        return self._exchange.start_return(here[count:])(here[:count]) if end == "source" else here[:count]

    def __reduce__(self) -> NoReturn:
        raise ValueError("a ShardGraph belongs to its running rank, and cannot be copied or saved")

    def __repr__(self) -> str:
        return f"ShardGraph(nodes={self.num_targets}, halo={self._exchange.num_received}, edges={self.num_edges})"


def _check_shapes(node_ids: Tensor, edge_index: Tensor) -> None:
    for name, ids, leading in (("node_ids", node_ids, ()), ("edge_index", edge_index, (2,))):
        is_ids = isinstance(ids, Tensor) and ids.dtype in (torch.int32, torch.int64) and ids.layout == torch.strided
        if not is_ids or ids.dim() == 0 or ids.shape[:-1] != leading:
            raise ValueError(
                f"{name} must be an int32 or int64 tensor of shape {'[2, edges]' if leading else '[nodes]'}"
            )


def _check_targets(edge_index: Tensor, rows: Tensor, count: int) -> None:
    foreign = (rows < 0) | (rows >= count)
    if foreign.any():
        edge = edge_index[:, int(foreign.nonzero()[0])].tolist()
        raise ValueError(f"edge {edge} ends at a node that rank {ranks.rank()} does not own")
