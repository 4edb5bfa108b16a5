import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusedgnn as fg
from tests.oracles import GRAPHS, VIEWS, WIDTHS, check, dense_attention, derivatives, graph_of, randn, random_graph


def features(graph, heads=(2,), width=7, value_width=5):
    query, key = randn(graph.num_targets, *heads, width), randn(graph.num_sources, *heads, width, seed=1)
    return query, key, randn(graph.num_sources, *heads, value_width, seed=2)


@pytest.mark.parametrize("kind", GRAPHS)
def test_value_and_derivatives(kind):
    graph = GRAPHS[kind]()
    check(fg.attention, dense_attention, graph, *features(graph), order=2, tolerance=1e-4)


def test_widths_and_heads(some):
    graph = random_graph()
    for i, width in some(enumerate(WIDTHS)):
        heads = [(), (1,), (3,), (4,), (17,)][i % 5]
        check(fg.attention, dense_attention, graph, *features(graph, heads, width, WIDTHS[-1 - i]))


@pytest.mark.parametrize("view", VIEWS)
def test_strided_input(view):
    graph = random_graph()
    check(fg.attention, dense_attention, graph, *map(VIEWS[view], features(graph)))


@pytest.mark.parametrize("scale", [0.0, -2, 30.0])
def test_scale(scale):
    graph = random_graph()
    check(fg.attention, dense_attention, graph, *features(graph), scale=scale, tolerance=1e-4)


def gains(edges, heads, rate, seed):
    """What dropout multiplies each edge and head by, read off a graph whose every target has one edge."""
    graph = fg.Graph.from_edge_index(
        torch.stack([torch.zeros(edges, dtype=torch.int64), torch.arange(edges)]), size=(1, edges)
    )
    torch.manual_seed(seed)
    return fg.attention(graph, torch.ones(edges, heads, 1), *torch.ones(2, 1, heads, 1), dropout=rate)[..., 0]


@pytest.mark.parametrize("rate", [0.1, 0.6])
def test_dropout_draws_torchs_mask(rate):
    gain, state = gains(2000, 4, rate, seed=0), torch.get_rng_state()
    torch.manual_seed(0)
    torch.testing.assert_close(gain, torch.nn.functional.dropout(torch.ones(2000, 4), rate))
    assert torch.equal(torch.get_rng_state(), state)


def test_dropout_follows_the_seed():
    assert torch.equal(gains(99, 3, 0.5, seed=1), gains(99, 3, 0.5, seed=1))
    assert not torch.equal(gains(99, 3, 0.5, seed=1), gains(99, 3, 0.5, seed=2))
    graph = random_graph()
    assert not torch.equal(*(fg.attention(graph, *features(graph), dropout=0.5) for _ in range(2)))


def test_no_dropout_draws_no_random_number():
    state = torch.get_rng_state()
    fg.attention(random_graph(), *features(random_graph()))
    assert torch.equal(torch.get_rng_state(), state)


def test_dropping_everything_gives_zeros():
    graph = random_graph()
    assert not any(t.any() for t in derivatives(lambda *x: fg.attention(graph, *x, dropout=1), features(graph)))


@pytest.mark.parametrize("kind", ["square", "hubs"])
def test_the_mask_follows_the_caller_s_edges_in_both_passes(kind):
    graph = GRAPHS[kind]()
    keep = gains(graph.num_edges, 2, 0.4, seed=4)
    torch.manual_seed(4)
    check(lambda *x: fg.attention(*x, dropout=0.4), lambda *x: dense_attention(*x, keep=keep), graph, *features(graph))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_mask(reentrant):
    graph = random_graph()

    def gradients(wrap):
        torch.manual_seed(5)
        inputs = [tensor.requires_grad_() for tensor in features(graph)]
        wrap(lambda *x: fg.attention(graph, *x, dropout=0.5), *inputs).square().sum().backward()
        return [tensor.grad for tensor in inputs]

    replayed = gradients(lambda f, *x: checkpoint(f, *x, use_reentrant=reentrant))
    torch.testing.assert_close(replayed, gradients(lambda f, *x: f(*x)), rtol=0, atol=0)


def test_keys_of_no_width_attend_evenly():
    out = fg.attention(graph_of([(0, 1), (1, 1)]), torch.ones(2, 0), torch.ones(2, 0), torch.tensor([[2.0], [4.0]]))
    assert out.tolist() == [[0], [3]]
