"""Small cases that have bitten users of other graph libraries, on each back end."""

import math
import os

import pytest
import torch

import fusedgnn as fg
from tests.oracles import GRAPHS, OPERATIONS, derivatives, graph_of, operation, random_graph


@pytest.fixture(autouse=True, params=["cpu", "reference"])
def backend(request):
    with fg.backend(request.param), fg.explain() as log:
        yield request.param
    assert {entry.backend for entry in log} <= {request.param}


def value_and_gradient(edges, x, reduce):
    x = torch.tensor(x, dtype=torch.float32, requires_grad=True)
    out = fg.spmm(graph_of(edges, len(x)), x, reduce=reduce)
    return out.tolist(), torch.autograd.grad(out.sum(), x)[0].tolist()


@pytest.mark.parametrize(("reduce", "sign"), [("max", 1), ("min", -1)])
@pytest.mark.parametrize(
    ("x", "edges", "out", "gradient"),
    [
        pytest.param([-2, 7], [(0, 1)], [0, -2], [1, 0], id="no neighbours"),
        pytest.param([-3, -5, 9], [(0, 2), (1, 2)], [0, 0, -3], [1, 0, 0], id="negatives"),
        pytest.param([5, 6], [(0, 1)], [0, 5], [1, 0], id="empty row"),
        pytest.param([3, 3, 0], [(0, 2), (1, 2)], [0, 0, 3], [0.5, 0.5, 0], id="tie"),
        pytest.param([0, -1, 4], [(0, 2), (1, 2)], [0, 0, 0], [1, 0, 0], id="no phantom tie at zero"),
        pytest.param([3, 3, 0], [(0, 2)] * 3 + [(1, 2)], [0, 0, 3], [0.75, 0.25, 0], id="tied duplicates"),
        pytest.param([3, 3], [(0, 1)] * 2048 + [(1, 1)] * 6144, [0, 3], [0.25, 0.75], id="tie across a hub"),
    ],
)
def test_extremes(x, edges, out, gradient, reduce, sign):
    assert value_and_gradient(edges, [sign * v for v in x], reduce) == ([sign * v for v in out], gradient)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_nodes_without_edges(reduce):
    assert value_and_gradient([], [1, 2, 3], reduce) == ([0, 0, 0], [0, 0, 0])
    assert value_and_gradient([(0, 1)], [1, 2, 3], reduce) == ([0, 1, 0], [1, 0, 0])


def test_duplicate_edges_count_twice():
    edges = [(0, 2), (0, 2), (1, 2)]
    assert value_and_gradient(edges, [1, 4, 0], "sum") == ([0, 0, 6], [2, 1, 0])
    assert value_and_gradient(edges, [1, 4, 0], "mean")[0] == [0, 0, 2]


def test_no_nodes():
    assert fg.attention(graph_of([], 0), *torch.zeros(3, 0, 2, 4)).shape == (0, 2, 4)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([1000, 1000], [0.5, 0.5]), ([-1000, -1000], [0.5, 0.5]), ([-math.inf, 0], [0, 1]), ([3e38, -3e38], [1, 0])],
)
def test_extreme_scores(scores, expected):
    graph, scores = graph_of([(0, 0), (1, 0)], size=(2, 1)), torch.tensor(scores, dtype=torch.float32)
    assert fg.edge_softmax(graph, scores).tolist() == expected
    assert fg.attention(graph, torch.ones(1, 1), scores[:, None], torch.eye(2), scale=1).tolist() == [expected]


def test_weight_gradients_are_in_the_caller_s_order():
    weight = torch.ones(3, requires_grad=True)
    fg.spmm(graph_of([(0, 1), (1, 2), (2, 0)]), torch.tensor([2.0, 5, 7]), weight).sum().backward()
    assert weight.grad.tolist() == [2, 5, 7]


def test_fewer_sources_than_targets():
    source = torch.tensor([[4.0]])
    assert fg.attention(graph_of([(0, 2)], size=(1, 3)), torch.ones(3, 1), source, source).tolist() == [[0], [0], [4]]


def test_strided_input():
    assert fg.spmm(graph_of([(0, 0), (1, 1)]), torch.tensor([[1.0, 2], [3, 4]]).T).tolist() == [[1, 3], [2, 4]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_sums_do_not_stall(dtype):
    x = torch.ones(4096, dtype=dtype, requires_grad=True)
    assert fg.spmm(graph_of([(i, 0) for i in range(4096)]), x)[0] == 4096
    fg.spmm(graph_of([(0, i) for i in range(4096)]), x).sum().backward()
    assert x.grad[0] == 4096


def test_mixed_precision():
    weight = torch.tensor([2.0], requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        out = fg.spmm(graph_of([(0, 0)]), torch.tensor([3.0], dtype=torch.bfloat16), weight)
    out.backward()
    assert (out.item(), weight.grad.item(), weight.grad.dtype) == (6, 3, torch.float32)


def test_second_derivative():
    graph = graph_of([(0, 0), (1, 0)])
    hessian = torch.autograd.functional.hessian(lambda x: fg.spmm(graph, x)[0] ** 2, torch.tensor([1.0, 2]))
    assert hessian.tolist() == [[2, 2], [2, 2]]


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_caller_s_data_is_left_alone(name):
    graph = GRAPHS["square"]()
    ours, _, tensors = operation(name, graph)
    before = [tensor.clone() for tensor in tensors]
    first, second = (derivatives(lambda *x: ours(graph, *x), tensors) for _ in range(2))
    torch.testing.assert_close((first, tensors), (second, before), rtol=0, atol=0)


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_output_may_be_changed_in_place(name):
    graph = random_graph()
    ours, dense, tensors = operation(name, graph)
    actual = derivatives(lambda *x: ours(graph, *x).mul_(3).add_(1), tensors)
    torch.testing.assert_close(actual, derivatives(lambda *x: dense(graph, *x) * 3 + 1, tensors), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not os.environ.get("FUSEDGNN_HUGE_TESTS"), reason="needs 16 GiB: set FUSEDGNN_HUGE_TESTS=1")
def test_offsets_beyond_32_bits(backend):
    if backend == "reference":
        pytest.skip("plain torch would need twice the memory")
    nodes, width = 2**23 + 8, 256
    x = torch.zeros(nodes, width, dtype=torch.bfloat16)
    x[-1], x[1] = 3, 5
    graph = graph_of([(nodes - 1, 0), (1, nodes - 2), (nodes - 1, nodes - 2)], nodes)
    out = fg.spmm(graph, x)
    assert out[[0, 1, -2, -1]].tolist() == [[value] * width for value in (3, 0, 8, 0)]
    assert fg.sddmm(graph, x, out).tolist() == [9 * width, 40 * width, 24 * width]
