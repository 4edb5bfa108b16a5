import networkx as nx
import pytest
import torch

import fusedgnn as fg
from tests.random_programs import fused

NODES = 60


def networkx_ranks(edge_index, nodes, damping=0.85, weight=None, **distributions):
    graph = nx.MultiDiGraph()
    graph.add_nodes_from(range(nodes))
    weights = [1] * edge_index.shape[1] if weight is None else weight.tolist()
    graph.add_weighted_edges_from(zip(*edge_index.tolist(), weights, strict=True))
    given = {name: dict(enumerate(values.tolist())) for name, values in distributions.items()}
    return torch.tensor(
        list(nx.pagerank(graph, damping, tol=1e-15, max_iter=1000, **given).values()), dtype=torch.float64
    )


@pytest.mark.parametrize("given", ["", "weight", "personalization", "weight personalization dangling"])
def test_matches_networkx(given):
    torch.manual_seed(0)
    edge_index = torch.stack([torch.randint(NODES - 10, (200,)), torch.randint(NODES - 3, (200,))])
    options = {name: torch.randint(3, (200 if name == "weight" else NODES,)) for name in given.split()}
    graph, expected = fg.Graph.from_edge_index(edge_index, NODES), networkx_ranks(edge_index, NODES, 0.9, **options)
    with fused():
        ranks = fg.algorithms.pagerank(graph, 0.9, tolerance=1e-13, **options)
    assert (ranks - expected).abs().sum() < 1e-11
    with fg.backend("reference"):
        assert (fg.algorithms.pagerank(graph, 0.9, **options) - expected).abs().sum() < 1e-7


def test_a_web_graph_with_hubs_and_dangling_nodes(real_data):
    data = fg.load(real_data / "web-NotreDame.txt.gz")
    edge_index = data.edge_index[:, (data.edge_index < 30_000).all(0)]
    with fused():
        ranks = fg.algorithms.pagerank(fg.Graph.from_edge_index(edge_index, 30_000))
    assert (ranks - networkx_ranks(edge_index, 30_000)).abs().sum() < 1e-6


def test_no_edges_and_no_nodes():
    empty = torch.empty(2, 0, dtype=torch.int64)
    assert fg.algorithms.pagerank(fg.Graph.from_edge_index(empty, 4)).tolist() == pytest.approx([0.25] * 4)
    assert fg.algorithms.pagerank(fg.Graph.from_edge_index(empty, 0)).shape == (0,)


def test_ranks_that_have_not_converged_are_an_error():
    with pytest.raises(ValueError, match="after 2 iterations"):
        fg.algorithms.pagerank(fg.Graph.from_edge_index(torch.tensor([[0, 1], [1, 2]])), max_iterations=2)


@pytest.mark.parametrize(
    "options",
    [
        {"damping": 1.5},
        {"weight": [-1.0]},
        {"weight": [1, 2]},
        {"personalization": [0, 0]},
        {"dangling": [1, torch.nan]},
    ],
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fg.algorithms.pagerank(fg.Graph.from_edge_index(torch.tensor([[0], [1]])), **options)
