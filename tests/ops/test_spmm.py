import pytest
import torch

import fusedgnn as fg
from tests.oracles import GRAPHS, VIEWS, WIDTHS, check, dense_spmm, randn, random_graph

REDUCERS = ["sum", "mean", "max", "min"]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("reduce", REDUCERS)
@pytest.mark.parametrize("kind", GRAPHS)
def test_value_and_gradients(kind, reduce, weighted):
    graph = GRAPHS[kind]()
    tensors = [randn(graph.num_sources, 21), randn(graph.num_edges)][: 1 + weighted]
    check(fg.spmm, dense_spmm, graph, *tensors, reduce=reduce)


@pytest.mark.parametrize(("reduce", "widths"), [("sum", range(1, 301)), ("max", WIDTHS)])
def test_every_width(reduce, widths, some):
    graph = random_graph(edges=30)
    for width in some(widths):
        check(fg.spmm, dense_spmm, graph, randn(graph.num_sources, width), randn(graph.num_edges), reduce=reduce)


@pytest.mark.parametrize("reduce", ["mean", "max"])
@pytest.mark.parametrize("kind", ["square", "hubs", "no edges"])
def test_second_derivatives(kind, reduce):
    graph = GRAPHS[kind]()
    check(fg.spmm, dense_spmm, graph, randn(graph.num_sources, 5), randn(graph.num_edges), reduce=reduce, order=2)


@pytest.mark.parametrize("view", VIEWS)
def test_strided_input(view):
    graph = random_graph()
    check(fg.spmm, dense_spmm, graph, VIEWS[view](randn(graph.num_sources, 19)), VIEWS[view](randn(graph.num_edges)))


@pytest.mark.parametrize("view", VIEWS)
def test_strided_cotangent(view):
    graph = random_graph()
    x, cotangent = randn(graph.num_sources, 19).requires_grad_(), VIEWS[view](randn(graph.num_targets, 19))
    ours, dense = (torch.autograd.grad(f(graph, x), x, cotangent) for f in (fg.spmm, dense_spmm))
    torch.testing.assert_close(ours, dense)


@pytest.mark.parametrize("batch", [(3,), (2, 3), (1,)])
def test_batched_input(batch):
    def each(graph, x, weight):
        return torch.stack([dense_spmm(graph, one, weight) for one in x.flatten(0, -3)]).unflatten(0, batch)

    graph = random_graph()
    check(fg.spmm, each, graph, randn(*batch, graph.num_sources, 5), randn(graph.num_edges))


@pytest.mark.parametrize("shape", [(17, 0), (0, 17, 4), (2, 17, 0)])
@pytest.mark.parametrize("reduce", REDUCERS)
def test_empty_features(shape, reduce):
    x, weight = torch.zeros(shape, requires_grad=True), torch.ones(60, requires_grad=True)
    out = fg.spmm(random_graph(), x, weight, reduce)
    assert out.shape == (*shape[:-2], 12, shape[-1])
    out.sum().backward()
    assert x.grad.shape == shape
    assert torch.equal(weight.grad, torch.zeros(60))


def test_a_vector_of_features_and_a_column_of_weights():
    def dense(graph, x, weight):
        return dense_spmm(graph, x[:, None], weight[:, 0])[:, 0]

    check(fg.spmm, dense, random_graph(), randn(17), randn(60, 1))


def test_only_the_weights_are_learned():
    x = randn(17, 9)
    check(lambda g, w: fg.spmm(g, x, w), lambda g, w: dense_spmm(g, x.double(), w), random_graph(), randn(60))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_sparse_matrix_is_multiplied_and_its_values_are_learned(layout):
    dense, x = randn(6, 9).relu().requires_grad_(), randn(9, 4)
    matrix = dense.detach().to_sparse(layout=layout).requires_grad_()
    out = fg.spmm(fg.Graph.from_sparse(matrix), x)
    torch.testing.assert_close(out, dense @ x)
    if layout is not torch.sparse_csc:  # torch has no gradient for its values
        out.square().sum().backward()
        (dense @ x).square().sum().backward()
        torch.testing.assert_close(matrix.grad.to_dense(), dense.grad * (dense != 0))


@pytest.mark.parametrize("dtype", ["float64", "int64", "bool"])
def test_scipy_values_take_the_type_of_the_features(dtype):
    dense, x = (randn(6, 9).relu() * 3).numpy().astype(dtype), randn(9, 4)
    out = fg.spmm(fg.Graph.from_sparse(pytest.importorskip("scipy.sparse").csr_array(dense)), x)
    torch.testing.assert_close(out, torch.from_numpy(dense).float() @ x)


def test_a_graph_large_enough_for_several_threads_matches_scipy():
    graph, x = random_graph(3000, 2500, edges=40_000, hubs=True), randn(3000, 40)
    weight, (columns, rows) = randn(graph.num_edges), graph.edge_index.numpy()
    matrix = pytest.importorskip("scipy.sparse").coo_array(
        (weight.double().numpy(), (rows, columns)), shape=(2500, 3000)
    )
    expected = torch.from_numpy(matrix @ x.double().numpy())
    torch.testing.assert_close(fg.spmm(graph, x, weight).double(), expected, rtol=1e-5, atol=1e-3)
