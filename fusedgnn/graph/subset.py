"""Some of a graph's targets, with their edges, in time proportional to those edges."""

from typing import Any

import numpy as np
import torch

from fusedgnn import compat
from fusedgnn.graph import internal
from fusedgnn.graph.graph import Graph
from fusedgnn.graph.structure import Structure
from fusedgnn.native import Unavailable


def checked_rows(rows: Any, graph: Graph) -> torch.Tensor:
    """Target ids, from ids or a mask."""
    if not isinstance(rows, torch.Tensor):
        rows = torch.as_tensor(np.asarray(rows) if len(rows) else np.empty(0, np.int64))
    if rows.dim() != 1 or rows.dtype not in (torch.int32, torch.int64, torch.bool):
        raise ValueError(f"rows must be a list of ids or a mask, not {rows.dtype} of shape {list(rows.shape)}")
    if rows.dtype is torch.bool:
        if len(rows) != graph.num_targets:
            raise ValueError(f"rows is a mask of {len(rows)} entries, but the graph has {graph.num_targets} targets")
        rows = rows.nonzero()[:, 0]
    if not torch.compiler.is_compiling():
        outside = rows[(rows < 0) | (rows >= graph.num_targets)]
        if len(outside):
            raise IndexError(f"rows holds {int(outside[0])}, but the graph has {graph.num_targets} targets")
    return rows.to(graph.device)


def select_rows(graph: Graph, rows: torch.Tensor) -> tuple[Graph, torch.Tensor] | None:
    """A graph whose target i is `rows[i]`, and the ids that its edges had. None where layouts cannot be had."""
    if torch.compiler.is_compiling() or compat.transforms_are_active() or not rows.is_cpu:
        return None
    try:
        layout = internal.structure(graph).layout("target", edge_ids=True)
    except Unavailable:
        return None
    starts = layout.offsets[rows.numpy()]
    degrees = layout.offsets[rows.numpy() + 1] - starts
    targets = np.repeat(np.arange(len(rows), dtype=np.int32), degrees)
    positions = np.arange(len(targets)) + (starts - (np.cumsum(degrees) - degrees))[targets]
    structure = Structure(np.stack([layout.neighbours[positions], targets]), graph.num_sources, len(rows))
    ids = positions if layout.edge_ids is None else layout.edge_ids[positions]
    return internal.graph(structure, graph.device), torch.from_numpy(ids)
