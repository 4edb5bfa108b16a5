"""What each method promises, on kinds of graphs."""

import math
import sys
from functools import cache

import numpy as np
import pytest
import torch
from torch_geometric.utils import grid, to_undirected

import fusedgnn as fg
from fusedgnn.partition import METHODS, Footprint, Partition, Topology, partition
from tests.oracles import random_graph

pymetis = pytest.importorskip("pymetis")


@pytest.fixture(params=METHODS)
def method(request):
    if request.param == "scotch":
        pytest.importorskip("scotchpy")
    return request.param


def loaded(name):
    data = fg.load(name)
    return fg.Graph.from_edge_index(data.edge_index, data.num_nodes)


@cache
def mesh(side=40):
    """With shuffled ids, so that their order tells nothing."""
    ids = torch.randperm(side * side, generator=torch.Generator().manual_seed(0))
    return fg.Graph.from_edge_index(ids[grid(side, side)[0]])


@cache
def core_and_fringe(nodes=3000):
    """A ring, a quarter of which is densely linked."""
    ring = torch.arange(nodes)
    core = torch.randint(nodes // 4, (2, nodes), generator=torch.Generator().manual_seed(0))
    return fg.Graph.from_edge_index(to_undirected(torch.cat([torch.stack([ring, ring.roll(1)]), core], 1)))


def star(nodes, inwards):
    edges = torch.stack([torch.zeros(nodes, dtype=torch.long), torch.arange(nodes)])
    return fg.Graph.from_edge_index(edges.flip(0) if inwards else edges)


def largest(result):
    return int(result.part_volumes.max())


def deviation(counts):
    return float((counts / counts.double().mean() - 1).abs().max())


AWKWARD = {
    "no nodes": lambda: fg.Graph.from_edge_index(torch.zeros(2, 0, dtype=torch.long), 0),
    "no edges": lambda: fg.Graph.from_edge_index(torch.zeros(2, 0, dtype=torch.long), 30),
    "only loops": lambda: fg.Graph.from_edge_index(torch.arange(20).expand(2, -1)),
    "three nodes": lambda: random_graph(3, 3, 5),
    "star in": lambda: star(70, True),
    "star out": lambda: star(70, False),
    "mostly isolated": lambda: fg.Graph.from_edge_index(random_graph(9, 9, 40).edge_index, 100),
    "directed": lambda: random_graph(60, 60, 200),
}


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("balance", ["nodes", "edges"])
def test_awkward_graphs(name, balance, method, capfd):
    graph = AWKWARD[name]()
    for parts in (1, 7, (3, 1, 4), 50):
        result = partition(graph, parts, method, balance=balance, effort=0.05)
        assert result.assignment.dtype == torch.int64
        assert len(result.node_counts) == np.prod(parts)
        assert (result.node_counts.sum(), result.edge_counts.sum()) == (graph.num_targets, graph.num_edges)
        if balance == "nodes" and method in ("block", "balanced"):
            assert result.node_counts.max() - result.node_counts.min() <= 1
    assert tuple(capfd.readouterr()) == ("", "")


@pytest.mark.parametrize("parts", [6, (2, 3)])
def test_methods_balance_and_find_the_structure(method, parts):
    result = partition(mesh(), parts, method)
    assert deviation(result.node_counts) <= 0.05
    if method == "block":
        assert torch.equal(result.assignment, result.assignment.sort().values)
    else:
        assert result.total_volume < partition(mesh(), parts, "block").total_volume / 5


def test_edges_can_be_balanced_instead(method):
    assert deviation(partition(core_and_fringe(), 6, method, balance="edges").edge_counts) <= 0.05


def test_a_hub_gets_a_part_to_itself():
    edges = torch.cat([mesh(20).edge_index, torch.stack([torch.arange(400).repeat(9), torch.full((3600,), 400)])], 1)
    counts = partition(fg.Graph.from_edge_index(edges), 8, balance="edges").edge_counts.sort().values
    assert counts[-1] < 3650
    assert deviation(counts[:-1]) <= 0.07


def test_the_seed_decides(method):
    first, other, again = (partition(mesh(20), 9, method, seed=seed).assignment for seed in (2**70 + 1, 2, 2**70 + 1))
    assert torch.equal(first, again)
    assert torch.equal(first, other) == (method == "block")


def test_metis_is_default_metis_on_the_symmetrised_graph():
    graph = random_graph(500, 500, 1500)
    lists = [set() for _ in range(500)]
    for source, target in graph.edge_index.T.tolist():
        lists[source].add(target), lists[target].add(source)
    adjacency = [sorted(others - {node}) for node, others in enumerate(lists)]
    sorted_graph = fg.Graph.from_edge_index(torch.tensor([[u, v] for v in range(500) for u in adjacency[v]]).T, 500)
    expected = Partition.from_assignment(graph, pymetis.part_graph(12, adjacency).vertex_part, 12)
    assert torch.equal(partition(sorted_graph, 12, "metis").assignment, expected.assignment)
    assert partition(graph, 12, "metis").total_volume == pytest.approx(expected.total_volume, rel=0.05)


@pytest.mark.parametrize(
    ("build", "ratio"),
    [(mesh, 0.95), (core_and_fringe, 0.85), (lambda: random_graph(1000, 1000, 3000), 0.9)],
    ids=["mesh", "core", "directed"],
)
def test_balanced_lowers_the_largest_volume(build, ratio):
    ours, theirs = partition(build(), 16), partition(build(), 16, "metis")
    assert largest(ours) <= ratio * largest(theirs)
    assert ours.total_volume <= 1.1 * theirs.total_volume
    assert deviation(ours.node_counts) <= 0.05


def test_imbalance_is_a_bound():
    assert deviation(partition(core_and_fringe(), 10, imbalance=0.004).node_counts) <= 0.004


def test_each_level_follows_its_own_method():
    result = partition(mesh(), Topology((2, 4), methods=("block", None)))
    assert torch.equal(result.assignment // 4, partition(mesh(), 2, "block").assignment)
    assert result.topology.methods == ("block", "balanced")
    assert result.traffic[1] < partition(mesh(), (2, 4), "block").traffic[1] / 5


def test_traffic_avoids_the_dear_level():
    graph = random_graph(600, 600, 2400)
    dear, cheap = (partition(graph, Topology((2, 6), costs)) for costs in ((20, 1), (1, 1)))
    assert dear.traffic[0] < 0.9 * cheap.traffic[0]


@pytest.mark.parametrize("parts", [8, (2, 4)])
def test_the_memory_limit_counts_the_halo(method, parts):
    footprint = Footprint.of_width(16)
    free = partition(core_and_fringe(), parts, "metis").memory(footprint)
    limit = int(1.2 * free.double().mean())
    assert free.max() > limit
    result = partition(core_and_fringe(), parts, method, memory_limit=limit, footprint=footprint)
    assert result.memory(footprint).max() <= limit


def test_a_limit_that_holds_changes_nothing():
    free = partition(mesh(), 5, "metis")
    for limit in (int(free.memory().max()), 10**30):
        assert torch.equal(partition(mesh(), 5, "metis", memory_limit=limit).assignment, free.assignment)


@pytest.mark.parametrize(
    ("limit", "cause"), [(50, "node 0 and its edges alone need 104"), (200, "at least 7 parts"), (340, "needs 348")]
)
def test_impossible_memory_limits(limit, cause):
    everyone = fg.Graph.from_edge_index(torch.cartesian_prod(torch.arange(12), torch.arange(12)).T)
    with pytest.raises(ValueError, match=f"memory limit.*{cause}"):
        partition(everyone, 4, memory_limit=limit)


@pytest.mark.parametrize(
    "wrong",
    [
        *({"parts": parts} for parts in (0, 2.0, "4", (), (2, 0), None, (2**20, 2**20))),
        *({"method": "best"}, {"method": ["metis"]}, {"balance": "both"}, {"seed": -1}, {"effort": 0}),
        *({"imbalance": 5}, {"imbalance": math.nan}, {"memory_limit": -1}, {"footprint": 8}),
    ],
    ids=str,
)
def test_bad_arguments_are_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        partition(mesh(), **{"parts": 2} | wrong)


def test_bad_graphs_and_topologies():
    with pytest.raises(ValueError, match="one set of nodes"):
        partition(random_graph(5, 7), 2)
    for wrong in ({"costs": [1]}, {"costs": [1, 0]}, {"methods": "ab"}, {"methods": ["metis", "best"]}):
        with pytest.raises(ValueError, match=r"cost|method"):
            partition(mesh(), Topology((2, 2), **wrong))


def test_a_missing_library_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymetis", None)
    with pytest.raises(ImportError, match=r"pymetis.*pip install '\.\[partition\]'"):
        partition(mesh(), 2)
    assert partition(mesh(), 2, "block").node_counts.tolist() == [800, 800]


def test_a_half_made_result_of_metis_is_refused(monkeypatch):
    runs = iter([lambda *_, **__: (0, [0] * 1600), pymetis.part_graph])
    monkeypatch.setattr(pymetis, "part_graph", lambda *arguments, **options: next(runs)(*arguments, **options))
    with pytest.raises(RuntimeError, match="interrupted"):
        partition(mesh(), 4, "metis")


@pytest.mark.slow
def test_real_graphs_at_64_parts(real_data):
    ratios = []
    for name in ("meshes/copter2.graph", "meshes/mdual.graph", "pubmed"):
        graph = loaded(real_data / name)
        ours, theirs = partition(graph, 64), partition(graph, 64, "metis")
        assert ours.total_volume <= 1.1 * theirs.total_volume
        assert deviation(ours.node_counts) <= 0.05
        ratios.append(largest(ours) / largest(theirs))
    assert math.prod(ratios) ** (1 / 3) <= 0.8


@pytest.mark.slow
def test_the_hierarchy_on_a_real_mesh(real_data):
    pytest.importorskip("scotchpy")
    graph = loaded(real_data / "meshes/mdual.graph")
    places = torch.randperm(256, generator=torch.Generator().manual_seed(0))
    scattered = Partition.from_assignment(graph, places[partition(graph, 256, "metis").assignment], (4, 64))
    across = partition(graph, (4, 64), effort=0.25).traffic[0]
    assert across <= 0.75 * scattered.traffic[0]
    assert across <= 1.05 * partition(graph, (4, 64), "scotch").traffic[0]


@pytest.mark.parametrize("parts", [2, 4, 8, (2, 4)], ids=str)
def test_balanced_is_no_worse_than_its_possible_starts(real_data, parts):
    pytest.importorskip("scotchpy")
    data = fg.load(real_data / "meshes/4elt.graph")
    g = fg.Graph.from_edge_index(data.edge_index, data.num_nodes)
    ours, *starts = (int(partition(g, parts, method).part_volumes.max()) for method in ("balanced", "metis", "scotch"))
    assert ours <= min(starts)
