"""Meshes, tori and hypercubes, against shortest paths in NetworkX's own."""

from functools import cache
from pathlib import Path

import networkx as nx
import pytest
import torch
from torch_geometric.utils import grid

import fusedgnn as fg
from fusedgnn.partition import Partition, Topology, partition
from tests.oracles import random_graph

GRIDS = [((2, 8), "mesh"), ((3, 5), "torus"), ((12,), "torus"), ((2, 1, 3, 4), "mesh"), ((16,), "hypercube")]


@cache
def sheet(side=32):
    ids = torch.randperm(side * side, generator=torch.Generator().manual_seed(0))
    return fg.Graph.from_edge_index(ids[grid(side, side)[0]])


def hops(graph, assignment, shape, kind):
    """Each source travels once to each other part that reads it."""
    if kind == "hypercube":
        machine = nx.hypercube_graph(shape[0].bit_length() - 1)
    else:
        machine = nx.grid_graph(list(shape[::-1]), periodic=kind == "torus")
    distance = dict(nx.shortest_path_length(nx.convert_node_labels_to_integers(machine, ordering="sorted")))
    part = assignment.tolist()
    needs = {(source, part[target]) for source, target in graph.edge_index.T.tolist()}
    return sum(distance[part[source]][receiver] for source, receiver in needs)


@pytest.mark.parametrize(("shape", "kind"), GRIDS)
def test_the_cost_is_the_hops_of_all_entries(shape, kind, tmp_path):
    graph, machine = random_graph(60, 60, edges=300), Topology(shape, kind=kind)
    assignment = torch.randint(machine.num_parts, (60,), generator=torch.Generator().manual_seed(0))
    Partition.from_assignment(graph, assignment, machine).save(tmp_path / "parts")
    loaded = Partition.load(tmp_path / "parts")
    assert loaded.topology == machine
    assert loaded.cost == sum(loaded.traffic) == hops(graph, assignment, shape, kind)


@pytest.mark.parametrize("method", ["scotch", "balanced"])
@pytest.mark.parametrize(("shape", "kind"), GRIDS)
def test_a_mapping_keeps_the_balance_and_saves_hops(shape, kind, method):
    pytest.importorskip("scotchpy")
    pytest.importorskip("pymetis")
    machine = Topology(shape, kind=kind)
    mapped, flat = (partition(sheet(), parts, method, effort=0.2) for parts in (machine, machine.num_parts))
    assert (mapped.node_counts * machine.num_parts / 32**2 - 1).abs().max() < 0.06
    assert mapped.cost == hops(sheet(), mapped.assignment, shape, kind)
    assert mapped.cost < hops(sheet(), flat.assignment, shape, kind)


def test_a_memory_limit_keeps_the_mapping():
    pytest.importorskip("scotchpy")
    machine = Topology((4, 4), kind="mesh")
    free = partition(sheet(), machine, "scotch")
    limit = int(free.memory().max()) - 40
    fitted = partition(sheet(), machine, "scotch", memory_limit=limit)
    assert fitted.memory().max() <= limit
    assert fitted.cost < 1.1 * free.cost


@pytest.mark.parametrize("kind", ["mesh", "torus", "hypercube"])
@pytest.mark.parametrize("parts", [1, 2, 8])
def test_few_nodes_or_few_parts(kind, parts):
    pytest.importorskip("scotchpy")
    graph = random_graph(5, 5, edges=12)
    result = partition(graph, Topology(parts, kind=kind), "scotch")
    assert result.cost == (hops(graph, result.assignment, (parts,), kind) if parts > 1 else 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shape": 4, "kind": "ring"}, "kind must be"),
        ({"shape": 12, "kind": "hypercube"}, "power of two"),
        ({"shape": (2, 3), "kind": "mesh", "costs": (10, 1)}, "each hop costs 1"),
        ({"shape": (2, 3), "kind": "torus", "methods": ("metis", "block")}, "one method"),
        ({"shape": (3, 2, 2, 2, 2, 2), "kind": "torus"}, "up to 5 dimensions"),
    ],
)
def test_errors_name_the_cause(options, cause):
    pytest.importorskip("scotchpy")
    with pytest.raises(ValueError, match=cause):
        partition(sheet(), Topology(**options), "scotch")


def test_version_2_opens():
    result = Partition.load(Path(__file__).parents[1] / "formats" / "partition-v2.npz")
    assert result.topology == Topology(5, kind="torus")
    assert (result.assignment.tolist(), result.cost) == ([0, 4, 2], 3)
