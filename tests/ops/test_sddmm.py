import pytest
import torch

import fusedgnn as fg
from tests.oracles import GRAPHS, VIEWS, WIDTHS, check, dense_sddmm, randn, random_graph

OPS = ["dot", "add", "sub", "mul"]


def features(graph, *item):
    return randn(graph.num_sources, *item), randn(graph.num_targets, *item, seed=1)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("kind", GRAPHS)
def test_value_and_gradients(kind, op):
    graph = GRAPHS[kind]()
    check(fg.sddmm, dense_sddmm, graph, *features(graph, 3, 7), op=op)


@pytest.mark.parametrize("op", ["dot", "sub"])
def test_widths_and_heads(op, some):
    graph = random_graph()
    for item in [*((width,) for width in some(WIDTHS)), (1, 5), (17, 3), (2, 3, 20)]:
        check(fg.sddmm, dense_sddmm, graph, *features(graph, *item), op=op)


def test_one_value_per_node():
    graph = random_graph()
    check(fg.sddmm, lambda g, a, b: dense_sddmm(g, a, b, "mul"), graph, *features(graph))


@pytest.mark.parametrize("kind", ["square", "hubs"])
def test_second_derivatives(kind):
    graph = GRAPHS[kind]()
    check(fg.sddmm, dense_sddmm, graph, *features(graph, 2, 5), order=2)


@pytest.mark.parametrize("view", VIEWS)
def test_strided_input(view):
    graph = random_graph()
    check(fg.sddmm, dense_sddmm, graph, *map(VIEWS[view], features(graph, 2, 19)))


def test_one_tensor_on_both_sides():
    check(lambda g, x: fg.sddmm(g, x, x), lambda g, x: dense_sddmm(g, x, x), GRAPHS["square"](), randn(14, 6))


def test_the_dot_product_of_nothing_is_zero():
    graph = random_graph()
    assert torch.equal(fg.sddmm(graph, *features(graph, 2, 0)), torch.zeros(60, 2))
