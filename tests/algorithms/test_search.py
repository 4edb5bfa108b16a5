import numpy as np
import pytest
import torch
from scipy.sparse import csgraph

import fusedgnn as fg
from fusedgnn.algorithms.search import DIRECTIONS
from fusedgnn.bench import graph500
from fusedgnn.bench.checks import CheckFailed
from fusedgnn.bench.workload import Workload

REAL = (
    "cora pubmed amazon-photo.npz ogbl_ddi ego-twitter.mtx.gz web-NotreDame.txt.gz road-luxembourg.mtx MUTAG ENZYMES "
    "meshes/4elt.graph meshes/copter2.graph meshes/mdual.graph meshes/test.mgraph "
    "matrices/add20.mtx matrices/blckhole.mtx matrices/web-edu.mtx"
)


def check(work, source, directions=DIRECTIONS):
    expected = csgraph.dijkstra(graph500.scipy_matrix(work), indices=source, unweighted=True)
    expected = np.where(np.isinf(expected), -1, expected)
    for direction in directions:
        found = fg.algorithms.bfs(work.graph, source, direction)
        np.testing.assert_array_equal(found.distance, expected)
        graph500.validate(found, source, work.edge_index.numpy())
        reached = found.distance[found.distance >= 0]
        assert [level.nodes for level in found.trace] == reached.bincount().tolist()
        assert sum(level.edges for level in found.trace) == (found.distance[work.edge_index[0]] >= 0).sum()
        assert direction == "auto" or {level.direction for level in found.trace} == {direction}


@pytest.mark.parametrize(
    ("nodes", "edges"), [(1, 0), (5, 0), (63, 90), (64, 200), (65, 70), (128, 900), (20_000, 150_000)]
)
def test_random_directed_graphs(nodes, edges):
    torch.manual_seed(nodes)
    work = Workload("random", torch.randint(nodes, (2, edges)), nodes)
    for source in {0, nodes // 2, nodes - 1}:
        check(work, source)


@pytest.mark.parametrize("name", REAL.split())
def test_real_graphs(real_data, name):
    work = Workload.load(str(real_data / name))
    check(work, int(work.edge_index[0, 0]), ("auto", "top-down"))


def test_auto_turns_round_on_a_small_world_and_threads_change_nothing():
    work, before = Workload.load("graph500:scale=14"), torch.get_num_threads()
    source, results = int(work.edge_index[0, 0]), []
    for threads in (1, 4):
        torch.set_num_threads(threads)
        results.append([fg.algorithms.bfs(work.graph, source, direction) for direction in DIRECTIONS])
    torch.set_num_threads(before)
    assert all(torch.equal(a.parent, b.parent) for a, b in zip(*results, strict=True))
    directions = [level.direction for level in results[0][-1].trace]
    assert directions[0] == directions[-1] == "top-down"
    assert "bottom-up" in directions


def test_validation_rejects_wrong_trees():
    edges = np.array([[0, 0, 1, 2, 1], [1, 2, 3, 4, 2]])
    graph = fg.Graph.from_edge_index(torch.from_numpy(edges))
    for node, distance, parent in ((3, 2, 2), (2, 2, 1), (4, -1, -1), (3, 1, 1), (1, 0, 1)):
        found = fg.algorithms.bfs(graph, 0)
        found.distance[node], found.parent[node] = distance, parent
        with pytest.raises(CheckFailed):
            graph500.validate(found, 0, edges)


def test_bad_arguments():
    graph = fg.Graph.from_edge_index(torch.tensor([[0], [1]]))
    for source in (2, -1):
        with pytest.raises(IndexError, match=f"source is {source}, but the graph has 2 nodes"):
            fg.algorithms.bfs(graph, source)
    with pytest.raises(ValueError, match="source must be"):
        fg.algorithms.bfs(graph, 0.5)
    with pytest.raises(ValueError, match="direction"):
        fg.algorithms.bfs(graph, 0, "sideways")
    with pytest.raises(ValueError, match="one set of nodes"):
        fg.algorithms.bfs(fg.Graph.from_edge_index(torch.tensor([[0], [1]]), size=(1, 2)), 0)
