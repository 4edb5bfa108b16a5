"""Force-directed layout: Fruchterman and Reingold's forces, on ever finer graphs, with Barnes-Hut repulsion."""

import numpy as np
import torch
from torch import Tensor

from fusedgnn.algorithms.arguments import Progress, check_counts, generator, square_structure
from fusedgnn.algorithms.search import bfs
from fusedgnn.graph import Graph, internal
from fusedgnn.graph.coarsening import levels, undirected
from fusedgnn.graph.layout import pointer
from fusedgnn.graph.structure import Structure
from fusedgnn.native import runtime, usable_threads
from fusedgnn.ops import spmm
from fusedgnn.ops.run import run, signature
from fusedgnn.program import algorithms

_COARSEST_NODES = 2000
_PIVOTS = 40
_OPENING = 0.9  # a cell stands for its points when its size is at most this share of its distance
_CELLS_LAST = 8  # iterations
_SMALL_LEVEL = 2000  # nodes; such levels settle the overall shape and cost little, so they get more iterations
_FINAL_STEP = 0.03  # of the first
_GRAVITY = 0.5  # keeps separate components within a few radii


def layout(
    graph: Graph, dim: int = 2, *, iterations: int = 60, seed: int | None = None, progress: Progress = None
) -> Tensor:
    """Coordinates for drawing the graph as undirected: [nodes, dim] in float32, centred, with a mean edge length of 1.

    Args:
        dim: 2 or 3.
        iterations: For each level of coarsening; small levels get four times as many.
    """
    structure = undirected(square_structure(graph))
    check_counts(1, iterations=iterations)
    if dim not in (2, 3):
        raise ValueError(f"dim must be 2 or 3, not {dim!r}")
    hierarchy, random = levels(structure, _COARSEST_NODES, spare_hubs=False)[::-1], generator(seed)
    sizes = [level.structure.num_targets for level in hierarchy]
    plan = [iterations * (4 if size < _SMALL_LEVEL else 1) for size in sizes]
    done, work = 0, sum(count * size for count, size in zip(plan, sizes, strict=True))

    def noise(nodes: int) -> Tensor:
        return torch.randn(nodes, dim, generator=random, dtype=torch.float32, device="cpu").to(graph.device)

    if structure.num_targets < 2:
        return noise(structure.num_targets).zero_()
    points = _from_distances(hierarchy[0].structure, dim, random).to(graph.device)
    for (level, cluster), count in zip(hierarchy, plan, strict=True):
        edges = internal.graph(level, graph.device)
        if cluster is not None:
            points = spmm(internal.with_loops(edges), points[torch.from_numpy(cluster).to(graph.device)], reduce="mean")
        # The noise parts coincident points, which feel no force from one another.
        springs = _Springs(edges, points + 0.1 * _edge_length(level, points) * noise(len(points)))
        for iteration in range(count):
            springs.move(_FINAL_STEP ** (iteration / count), regroup=iteration % _CELLS_LAST == 0)
            done += len(points)
            if progress:
                progress(done, work)
        points = springs.points
    return (points - points.mean(0)) / _edge_length(structure, points)


def _from_distances(structure: Structure, dim: int, random: torch.Generator) -> Tensor:
    """Forces cannot undo a twist, so start with none: from the hops to some nodes (Brandes and Pich's PivotMDS)."""
    graph, nodes = internal.graph(structure, torch.device("cpu")), structure.num_targets
    linked = torch.from_numpy(np.diff(structure.layout("target").offsets)).nonzero()[:, 0]
    pivots = linked[torch.randperm(len(linked), generator=random, device="cpu")[:_PIVOTS]].tolist()
    if len(pivots) < dim:
        return torch.zeros(nodes, dim, dtype=torch.float32, device="cpu")
    hops = torch.stack([bfs(graph, pivot).distance for pivot in pivots], 1)
    squares = hops.where(hops >= 0, hops.max() + 1).double().square()
    centred = squares - squares.mean(0) - squares.mean(1, keepdim=True) + squares.mean()
    directions, weights, _ = torch.linalg.svd(centred, full_matrices=False)
    return (directions * weights.sqrt())[:, :dim].float()


def _edge_length(structure: Structure, points: Tensor) -> float:
    """The mean; or, if that is zero, the spacing that the points would have if they were spread evenly."""
    ends = torch.from_numpy(structure.edges).to(points.device)
    mean = float((points[ends[0]] - points[ends[1]]).norm(dim=1).mean()) if structure.num_edges else 0.0
    return mean or float(points.std(0, correction=0).norm()) * len(points) ** (-1 / points.shape[1]) or 1.0


class _Springs:
    """One level, relaxing."""

    def __init__(self, graph: Graph, points: Tensor) -> None:
        self.graph = graph
        nodes, structure = len(points), internal.structure(graph)
        points = (points - points.mean(0)) / _edge_length(structure, points)
        # Repulsion of this strength balances the springs at the present scale, so only the shape is left to find.
        self.strength = max(float(self._attraction(points)[1].sum()), 1.0) / (nodes * max(nodes - 1, 1))
        linked = torch.from_numpy(np.diff(structure.layout("target").offsets) > 0).to(points.device)
        spread = (points[linked] if linked.any() else points).var(0, correction=0).sum()
        self.gravity = _GRAVITY * self.strength * nodes / max(float(spread), 0.25)
        self.points = points

    def _attraction(self, points: Tensor) -> list[Tensor]:
        return list(run(signature(algorithms.attraction), self.graph, {"own": points, "other": points}))

    def move(self, step: float, regroup: bool) -> None:
        """Move every point `step` edge lengths along its force."""
        points = self.points
        if regroup:
            self.cells = _Cells(points)
        force = self._attraction(points)[0] + self.strength * self.cells.repulsion(points) - self.gravity * points
        self.points = points + step * force / force.norm(dim=1, keepdim=True).clamp(min=1e-20)


class _Cells:
    """A graph from cells of points to the points that are far enough to feel each as one: about n log n edges."""

    def __init__(self, points: Tensor) -> None:
        c, (nodes, dim), where = runtime(), points.shape, points.cpu().contiguous().numpy()
        cells, threads = 2 * nodes - 1, usable_threads(torch.get_num_threads())
        order, first, count = (np.empty(size, np.int32) for size in (nodes, cells, cells))
        centres, sizes = np.empty((cells, dim), np.float32), np.empty(cells, np.float32)
        tree = (pointer(where), nodes, dim, tuple(map(pointer, (order, first, count, centres, sizes))))
        c.fg_build_cells(*tree)
        offsets = np.zeros(nodes + 1, np.int64)
        c.fg_far_cells(*tree, _OPENING, pointer(offsets), pointer(None), threads)
        edges = np.empty((2, offsets.sum()), np.int32)
        edges[1] = np.repeat(np.arange(nodes, dtype=np.int32), offsets[1:])
        offsets = offsets.cumsum()
        c.fg_far_cells(*tree, _OPENING, pointer(offsets), pointer(edges[0]), threads)
        self.graph = internal.graph(Structure(edges, cells, nodes), points.device)
        self.order, self.first, self.count = (torch.from_numpy(a).to(points.device) for a in (order, first, count))

    def repulsion(self, points: Tensor) -> Tensor:
        # A cell's points are consecutive, so their centre comes from two running sums.
        running = torch.nn.functional.pad(points[self.order].double().cumsum(0), (0, 0, 1, 0))
        centre = (running[self.first + self.count] - running[self.first]) / self.count[:, None]
        tensors = {"own": points, "centre": centre.float(), "mass": self.count.float()}
        return run(signature(algorithms.repulsion), self.graph, tensors)[0]
