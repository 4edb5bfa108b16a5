import math

import pytest
import torch

import fusedgnn as fg
from tests.oracles import GRAPHS, OPERATIONS, check, dense_spmm, derivatives, operation, randn, random_graph
from tests.slow import slow


@pytest.mark.parametrize("name", ["max", slow("attention")])
def test_float64(name):
    graph = GRAPHS["hubs"]()
    ours, dense, tensors = operation(name, graph, 11, torch.float64)
    check(ours, dense, graph, *(tensor / 3 for tensor in tensors), tolerance=1e-12)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("max", torch.bfloat16), slow("attention", torch.bfloat16), ("sum", torch.float16), slow("max", torch.float16)],
)
def test_half_types_round_only_once(name, dtype):
    graph = GRAPHS["more sources"]()
    ours, dense, tensors = operation(name, graph, 21, dtype)
    with fg.explain() as log:
        actual = derivatives(lambda *x: ours(graph, *x), tensors)
    assert all(entry.fused for entry in log)
    expected = derivatives(lambda *x: dense(graph, *x), [tensor.double() for tensor in tensors])
    for one, other in zip(actual, expected, strict=True):
        assert one.dtype is dtype
        torch.testing.assert_close(one.double(), other, rtol=torch.finfo(dtype).eps / 2, atol=2e-5)


@pytest.mark.parametrize(
    ("features", "weights"),
    [(torch.bfloat16, torch.float32), (torch.float16, torch.float64), (torch.bfloat16, torch.float16)],
)
def test_mixed_types_promote_and_gradients_keep_their_own(features, weights):
    graph, x, weight = random_graph(), randn(17, 9, dtype=features), randn(60, dtype=weights)
    results = derivatives(lambda *x: fg.spmm(graph, *x), [x, weight])
    assert [tensor.dtype for tensor in results] == [torch.promote_types(features, weights), features, weights]
    expected = derivatives(lambda *x: dense_spmm(graph, *x), [x.double(), weight.double()])
    for one, other in zip(results, expected, strict=True):
        torch.testing.assert_close(one, other.to(one.dtype))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_autocast_changes_nothing(name, backend):
    graph = random_graph()
    ours, _, tensors = operation(name, graph)
    with fg.backend(backend):
        expected = derivatives(lambda *x: ours(graph, *x), tensors)
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(derivatives(lambda *x: ours(graph, *x), tensors), expected, rtol=0, atol=0)


def test_the_default_type_and_device_do_not_leak_in():
    graph = random_graph(seed=91)
    ours, _, tensors = operation("attention", graph)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            out = ours(graph, *tensors)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(out, ours(graph, *tensors), rtol=0, atol=0)


@pytest.mark.parametrize("name", OPERATIONS)
def test_float32_errs_little_more_than_eager_torch(name):
    graph = random_graph(40, 30, edges=1500)
    ours, dense, tensors = operation(name, graph, 64)
    exact = derivatives(lambda *x: dense(graph, *x), [tensor.double() for tensor in tensors])
    kernel, eager = (derivatives(lambda *x, f=f: f(graph, *x), tensors) for f in (ours, dense))
    for one, other, truth in zip(kernel, eager, exact, strict=True):
        assert (one - truth).norm() <= 4 * (other - truth).norm()


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("kind", ["square", "hubs"])
def test_nan_and_infinity_spread_as_in_torch(kind, name, special):
    graph = GRAPHS[kind]()
    ours, dense, tensors = operation(name, graph, 19)
    if name == "softmax" and special == -math.inf:
        tensors[0][:, 0] = 1  # a row of nothing but -inf gives zeros here, and NaN in torch
        graph_rows = graph.edge_index[1]
        tensors[0][int((graph_rows == graph_rows.mode().values).nonzero()[0]), 0] = special
    else:
        tensors[-1 if name == "attention" else 0][3].view(-1)[::5] = special
    expected = dense(graph, *(tensor.double() for tensor in tensors)).float()
    torch.testing.assert_close(ours(graph, *tensors), expected, equal_nan=True, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_nan_in_an_isolated_node_stays_there(reduce):
    graph, x = random_graph(), randn(17, 5)
    x[-1] = math.nan
    assert all(t.isfinite().all() for t in derivatives(lambda *x: fg.spmm(graph, *x, reduce), [x, randn(60)]))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("reduce", "special"), [("max", -math.inf), ("max", math.inf), ("min", math.inf)])
def test_an_infinite_extreme_passes_its_whole_gradient_on(reduce, special, backend):
    graph, x = random_graph(), torch.full((17, 2), special)
    with fg.backend(backend):
        actual = derivatives(lambda x: fg.spmm(graph, x, reduce=reduce), [x])
    assert actual[0][:-1].eq(special).all()
    torch.testing.assert_close(actual[1], derivatives(lambda x: dense_spmm(graph, x, None, "mean"), [x])[1])
