import pytest
import torch

import fusedgnn as fg
from fusedgnn.algorithms.drawing import _Cells
from tests.random_programs import fused


@pytest.mark.parametrize("dim", [2, 3])
def test_cells_approximate_all_pairs_with_few_edges(dim):
    torch.manual_seed(0)
    points = torch.randn(3000, dim)
    offsets = points.double()[:, None] - points.double()
    exact = (offsets / (offsets.square().sum(-1, True) + 1e-9)).sum(1)
    cells = _Cells(points)
    with fused():
        assert (cells.repulsion(points) - exact).norm() < 0.05 * exact.norm()
    assert cells.graph.num_edges < 200 * len(points)
    assert (fg.spmm(cells.graph, cells.count.float()) == len(points) - 1).all()


def test_coincident_points_exert_no_force():
    points = torch.ones(500, 2)
    cells = _Cells(points)
    assert not cells.repulsion(points).any()
    assert cells.graph.num_edges < 10 * len(points)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_shuffled_grid_unfolds(backend):
    torch.manual_seed(0)
    side = 50 if backend == "cpu" else 12
    ids = torch.randperm(side * side).view(side, side)
    pairs = [torch.stack([grid[:-1].flatten(), grid[1:].flatten()]) for grid in (ids, ids.T)]
    with fg.backend(backend), fg.explain() as log:
        points = fg.algorithms.layout(fg.Graph.from_edge_index(torch.cat(pairs, 1)), seed=0)[ids]
    assert {entry.fused for entry in log if entry.op != "bfs"} == {backend == "cpu"}
    down, across = points.diff(dim=0)[:, :-1], points.diff(dim=1)[:-1]
    orientation = (down[..., 0] * across[..., 1] - down[..., 1] * across[..., 0]).sign()
    assert orientation.mean().abs() == 1  # no cell is flipped
    assert down.norm(dim=-1).mean() == pytest.approx(1, abs=0.1)


def test_components_and_isolated_nodes_stay_near():
    ring = torch.stack([torch.arange(200), torch.arange(200).roll(1)])
    points = fg.algorithms.layout(fg.Graph.from_edge_index(torch.cat([ring, ring + 200], 1), 450), seed=0)
    assert points.norm(dim=1).max() < 300  # a ring's radius is 32
    assert torch.pdist(points).min() > 0.01
