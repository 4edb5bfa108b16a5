import math

import pytest
import torch

import fusedgnn as fg
from tests.oracles import GRAPHS, HUB, VIEWS, WIDTHS, check, dense_softmax, graph_of, randn, random_graph


@pytest.mark.parametrize("heads", [(), (3,), (2, 5)])
@pytest.mark.parametrize("kind", GRAPHS)
def test_value_and_derivatives(kind, heads):
    graph = GRAPHS[kind]()
    check(fg.edge_softmax, dense_softmax, graph, 3 * randn(graph.num_edges, *heads), order=2, tolerance=2e-4)


def test_any_number_of_heads(some):
    for heads in some(WIDTHS):
        check(fg.edge_softmax, dense_softmax, random_graph(), randn(60, heads))


@pytest.mark.parametrize("view", VIEWS)
def test_strided_input(view):
    check(fg.edge_softmax, dense_softmax, random_graph(), VIEWS[view](randn(60, 5)))


@pytest.mark.parametrize("count", [2, HUB])
def test_a_wholly_masked_row_gives_zeros_and_no_gradient(count):
    graph = graph_of([(0, 0)] * count + [(0, 1)] * 2)
    scores = torch.tensor([-math.inf] * count + [-math.inf, 0], requires_grad=True)
    out = fg.edge_softmax(graph, scores)
    assert out.tolist() == [0] * (count + 1) + [1]
    out.backward(randn(count + 2))
    assert not scores.grad.any()


def test_a_hub_whose_first_segments_are_masked():
    scores = torch.tensor([-math.inf] * (HUB - 2) + [5.0, 5.0])
    assert fg.edge_softmax(graph_of([(0, 0)] * HUB), scores).tolist() == [0] * (HUB - 2) + [0.5, 0.5]
