"""Edges of another structure, between renumbered nodes, under the ids that they had there."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from fusedgnn.graph.layout import Layout
from fusedgnn.graph.structure import Endpoints, Structure


class Excerpt(Structure):
    """Edge i of `edges` has the id `ids[i]`, one of `num_edges`.

    So a program reads the whole graph's edge data and draws the whole graph's dropout mask. Its per-edge outputs are
    zero for the edges that are left out.
    """

    def __init__(self, edges: np.ndarray, num_sources: int, num_targets: int, ids: np.ndarray, num_edges: int) -> None:
        super().__init__(edges, num_sources, num_targets)
        self.ids = ids
        self.num_edges = num_edges

    def __reduce__(self) -> tuple[Any, ...]:
        return Excerpt, (self.edges, self.num_sources, self.num_targets, self.ids, self.num_edges)

    def _group(self, side: str, edge_ids: bool) -> Layout:
        layout = super()._group(side, edge_ids)
        if not edge_ids:
            return Layout(layout.offsets, layout.neighbours, None, knows_edge_ids=False)
        ids = np.zeros(len(layout.neighbours), np.int64)
        ids[: len(self.ids)] = self.ids if layout.edge_ids is None else self.ids[layout.edge_ids[: len(self.ids)]]
        return Layout(layout.offsets, layout.neighbours, ids, knows_edge_ids=True)

    def list_edges(self, device: torch.device) -> Endpoints:
        return super().list_edges(device)._replace(ids=torch.from_numpy(self.ids).to(device))


def rows_of(structure: Structure, side: str, rows: np.ndarray) -> Excerpt:
    """The edges of some distinct targets, or sources. Node i of that side is `rows[i]`; the other side stays whole."""
    source, target, ids = structure.list_edges(torch.device("cpu"))
    edges, near = np.stack([source.numpy(), target.numpy()]).astype(np.int32), int(side == "target")
    position = np.full(structure.count(side), -1, np.int32)
    position[rows] = np.arange(len(rows))
    edges[near] = position[edges[near]]
    kept = np.flatnonzero(edges[near] >= 0)
    size = (structure.num_sources, len(rows)) if near else (len(rows), structure.num_targets)
    return Excerpt(edges.take(kept, axis=1), *size, kept if ids is None else ids.numpy()[kept], structure.num_edges)
