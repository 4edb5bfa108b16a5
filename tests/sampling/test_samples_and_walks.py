"""Farthest points, voxels, walks, matchings and triplets, against loops. The paths for other devices run too."""

import collections
import itertools
import math

import pytest
import torch
from scipy.stats import chisquare
from torch_geometric.utils import to_undirected

from fusedgnn.sampling import fps, graclus_cluster, grid_cluster, nearest, random_walk, tree, triplets
from tests.sampling.test_recorded_searches import RECORDERS
from tests.sampling.test_searches import cloud


@pytest.fixture(params=["c", "torch"])
def _either_path(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "torch":
        monkeypatch.setattr("fusedgnn.sampling.walk_operators._in_c", lambda tensor: False)
        monkeypatch.setattr("fusedgnn.sampling.search_operator.spread", tree.spread_on_torch)


both_paths = pytest.mark.usefixtures("_either_path")


@both_paths
@pytest.mark.parametrize("kind", ["random", "lattice", "one place"])
@pytest.mark.parametrize("dim", [3, 17])
def test_each_pick_is_the_farthest_from_those_before_it(kind, dim):
    (x, batch), ratios = cloud(kind, [150, 0, 1, 40], dim), torch.tensor([0.5, 1, 0.25, 1])
    for random_start in (False, True):
        found = fps(x, batch, ratios, random_start)
        assert batch[found].tolist() == [0] * 75 + [2] + [3] * 40
        assert (found[0] != 0) == random_start
        for example in (0, 3):
            picks, gaps = found[batch[found] == example].tolist(), torch.where(batch == example, math.inf, -1).double()
            for pick, following in itertools.pairwise(picks):
                gaps = gaps.minimum((x.double() - x[pick]).square().sum(1))
                gaps[pick] = -1
                assert following == gaps.argmax()
    assert torch.equal(fps(x, ptr=[0, 150, 191], random_start=False), fps(x, batch // 2, 0.5, False))


@both_paths
@pytest.mark.parametrize(("p", "q"), [(1, 1), (0.25, 4), (4, 0.5), (1, 1e-4), (1e4, 1e4), (1e-3, 1)])
def test_walks_have_node2vecs_distribution(p, q):
    edges = [(3, 0), (1, 2), (0, 1), (1, 0), (2, 0), (1, 3), (1, 4), (0, 2), (2, 1), (1, 4), (2, 5), (2, 4)]
    row, col = torch.tensor(edges).t()
    nodes, steps = random_walk(row, col, torch.zeros(20_000, dtype=torch.int32), 2, p, q, return_edge_indices=True)
    assert torch.equal(row[steps], nodes[:, :-1])
    assert torch.equal(col[steps], nodes[:, 1:])
    chances = {}
    for first in (2, 7):
        weights = {
            i: 1 / p if end == 0 else 1 if (end, 0) in edges else 1 / q
            for i, (start, end) in enumerate(edges)
            if start == edges[first][1]
        }
        chances |= {(first, i): weight / sum(weights.values()) / 2 for i, weight in weights.items()}
    counts = collections.Counter(map(tuple, steps.tolist()))
    assert chisquare([counts[key] for key in chances], [20_000 * each for each in chances.values()]).pvalue > 1e-4


@both_paths
def test_a_walk_stays_at_a_dead_end():
    row, col, start = torch.tensor([0]), torch.tensor([1]), torch.tensor([0, 2])
    nodes, steps = random_walk(row, col, start, 2, q=2.0, return_edge_indices=True)
    assert (nodes.tolist(), steps.tolist()) == ([[0, 1, 1], [2, 2, 2]], [[0, -1], [-1, -1]])
    assert random_walk(row[:0], col[:0], start, 1).tolist() == [[0, 0], [2, 2]]


def test_a_seed_gives_the_same_walks_on_any_number_of_threads(monkeypatch):
    (row, col), walks = torch.randint(99, (2, 999)), []
    for threads in (1, 3):
        monkeypatch.setattr("torch.get_num_threads", lambda threads=threads: threads)
        torch.manual_seed(0)
        walks += [random_walk(row, col, row, 40, 2.0), random_walk(row, col, row, 40, 2.0)]
    assert [torch.equal(walks[0], each) for each in walks] == [True, False, True, False]


@both_paths
def test_a_matching_is_maximal_and_follows_the_weights():
    row, col = to_undirected(torch.randint(50, (2, 70)))
    labels = graclus_cluster(row, col, num_nodes=52)
    followers = (labels != torch.arange(52)).nonzero()[:, 0]
    assert all(labels[i] < i and labels[i] in col[row == i] for i in followers)
    alone = labels.bincount()[labels] == 1
    assert labels.bincount().max() == 2
    assert not (alone[row] & alone[col] & (row != col)).any()
    assert not torch.equal(labels, graclus_cluster(row, col, num_nodes=52))
    row, col = torch.cartesian_prod(torch.arange(20), torch.arange(20)).t()
    assert graclus_cluster(row, col, 1.0 + (row // 2 == col // 2)).tolist() == [i // 2 * 2 for i in range(20)]


@both_paths
def test_triplets_are_the_paths_that_do_not_turn_back():
    edges = list(enumerate(torch.randint(8, (30, 2)).tolist()))
    expected = [
        [i, j, k, first, second]
        for second, (j, i) in edges
        for first, (k, middle) in sorted(edges, key=lambda edge: edge[1])
        if middle == j and k != i
    ]
    found = triplets(torch.tensor([ends for _, ends in edges]).t(), 9)
    assert torch.stack(found[2:], 1).tolist() == expected
    assert torch.stack([found[1], found[0]], 1).tolist() == [ends for _, ends in edges]


def test_voxels_count_along_the_first_axis_first():
    pos, size = torch.tensor([[1.0, 1], [3.5, 1], [1, 7], [2, 4]]), torch.tensor([1.0, 3])
    assert grid_cluster(pos, size).tolist() == [0, 2, 6, 4]
    assert grid_cluster(pos, size, torch.zeros(2), torch.tensor([9.5, 9])).tolist() == [1, 3, 21, 12]


IDS, POINTS = torch.arange(3), torch.eye(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fps(POINTS, ratio=1.5), "ratio must be"),
        (lambda: fps(POINTS, IDS, torch.ones(2)), "one for each example"),
        (lambda: fps(POINTS, ptr=[0, 2]), "from 0 to the number of points, 3"),
        (lambda: fps(POINTS / 0), "not finite"),
        (lambda: nearest(POINTS, POINTS, IDS, IDS * 0), "example 1 has points in x, but none in y"),
        (lambda: grid_cluster(POINTS, torch.ones(2)), "each of the 3 axes"),
        (lambda: grid_cluster(POINTS, torch.full([3], 1e-9)), "fewer than 2.63 voxels"),
        (lambda: random_walk(IDS, IDS, IDS - 1, 2), "no node -1"),
        (lambda: random_walk(IDS, IDS, IDS, 2, num_nodes=2), "no node 2 among 2"),
        (lambda: random_walk(IDS, IDS, IDS, 2, p=0.0), "above 0"),
        (lambda: torch.ops.fusedgnn.walks(IDS * 9, IDS, IDS[:1], 2, 1, 1, IDS[0], False), "outside the graph"),
        (lambda: graclus_cluster(IDS, IDS[:2]), "row has 3 entries, but col has 2"),
        (lambda: graclus_cluster(IDS, IDS, torch.ones(4)), "one entry for each of the 3 edges"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, IndexError), match=message):
        call()


class Everything(torch.nn.Module):
    def forward(self, x, edge_index):
        row, col = edge_index[0], edge_index[1]
        walks = random_walk(row, col, row, 3, 2.0)
        assert isinstance(walks, torch.Tensor)
        of_points = fps(x), nearest(x, -x), grid_cluster(x, x.std(0))
        return of_points, walks, graclus_cluster(row, col), triplets(edge_index, x.shape[0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize("recorder", ["trace", "script", "export", "fullgraph"])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)  # for torch 2.8
def test_a_recording_follows_its_inputs_and_the_seed(recorder):
    example = torch.randn(20, 3), torch.randint(20, (2, 50))
    if recorder == "export":
        free = torch.export.Dim.AUTO
        recorded = torch.export.export(Everything(), example, dynamic_shapes=[{0: free}, {1: free}]).module()
    elif recorder == "trace":
        recorded = torch.jit.trace(Everything(), example, check_trace=False)
    else:
        recorded = RECORDERS[recorder](Everything(), example)
    given, results = (torch.randn(31, 3), torch.randint(31, (2, 70))), []
    for model in (recorded, Everything()):
        torch.manual_seed(1)
        results.append(model(*given))
    torch.testing.assert_close(*results)
