"""Small cases that have bitten users of graph libraries, on layers whose weights are 1 and that have no bias."""

import math

import pytest
import torch

import fusedgnn as fg
from tests.layer_cases import ATTENDING, LAYERS, assert_fused, build, in_format

LOOPLESS = {"add_self_loops": False}


@pytest.fixture(autouse=True)
def _only_fused_kernels():
    with fg.explain() as log:
        yield
    assert all(entry.fused for entry in log), log


def unit(name, **options):
    layer = getattr(fg.nn, name)(1, 1, bias=False, **options)
    for parameter in layer.parameters():
        torch.nn.init.ones_(parameter)
    return layer


def neighbours(reducer):
    return unit("SAGEConv", aggr=reducer, root_weight=False)


def edges(text):
    return torch.tensor([list(map(int, edge.split(">"))) for edge in text.split()], dtype=torch.int64).view(-1, 2).T


def column(*values):
    return torch.tensor(values, dtype=torch.float32).view(-1, 1).requires_grad_()


def expect(tensor, values):
    assert tensor.flatten().tolist() == pytest.approx(values, abs=1e-4)


@pytest.mark.parametrize(
    ("reducer", "x", "graph", "out", "gradient"),
    [
        ("max", [-2, 7], "0>1", [0, -2], [1, 0]),
        ("min", [2, -7], "0>1", [0, 2], [1, 0]),
        ("max", [-3, -5, 9], "0>2 1>2", [0, 0, -3], [1, 0, 0]),
        ("min", [3, 5, -9], "0>2 1>2", [0, 0, 3], [1, 0, 0]),
        ("max", [5, 6], "0>1", [0, 5], [1, 0]),
        ("max", [3, 3, 0], "0>2 1>2", [0, 0, 3], [0.5, 0.5, 0]),
        ("min", [3, 3, 0], "0>2 1>2", [0, 0, 3], [0.5, 0.5, 0]),
        ("max", [0, -1, 4], "0>2 1>2", [0, 0, 0], [1, 0, 0]),  # PyG counts a phantom tie, and gives 0.5
        ("mean", [1, 2, 3], "", [0, 0, 0], [0, 0, 0]),
        ("sum", [1, 2, 3], "0>1", [0, 1, 0], [1, 0, 0]),
        ("sum", [1, 4, 0], "0>2 0>2 1>2", [0, 0, 6], [2, 1, 0]),
        ("mean", [1, 4, 0], "0>2 0>2 1>2", [0, 0, 2], [2 / 3, 1 / 3, 0]),
    ],
)
def test_reducers(reducer, x, graph, out, gradient):
    x = column(*x)
    result = neighbours(reducer)(x, edges(graph))
    result.sum().backward()
    expect(result, out)
    expect(x.grad, gradient)


@pytest.mark.parametrize("name", LAYERS)
def test_no_nodes(name):
    x = torch.empty(0, 3, requires_grad=True)
    out = build(fg.nn, name, 3, 4)(x, edges(""))
    out.sum().backward()
    assert out.shape == (0, 8 if name in ATTENDING else 4)
    assert x.grad.shape == (0, 3)


@pytest.mark.parametrize(
    ("scores", "weights"),
    [([1000, 1000], [0.5, 0.5]), ([-1000, -1000], [0.5, 0.5]), ([-math.inf, 0], [0, 1]), ([-math.inf] * 2, [0, 0])],
)
def test_extreme_scores(scores, weights):
    layer = unit("GATConv", edge_dim=1, negative_slope=1.0, **LOOPLESS)
    _, (_, found) = layer(column(0, 0, 0), edges("0>2 1>2"), column(*scores), return_attention_weights=True)
    expect(found, weights)


def test_gat_s_two_attention_vectors():
    layer = unit("GATConv", **LOOPLESS)
    layer.att_dst.data.fill_(-1)
    expect(layer(column(1, 2, 3), edges("0>2 1>2")), [0, 0, 1.5498])


def test_fewer_sources_than_targets():
    expect(unit("GATConv", **LOOPLESS)((column(4), column(1, 2, 3)), edges("0>2")), [0, 0, 4])
    expect(unit("GATConv")((column(4), column(1, 2, 3)), edges("0>2")), [4, 0, 4])


def test_gat_drops_loops_and_appends_new_ones_with_mean_features():
    layer = unit("GATConv", edge_dim=1)
    _, (index, weights) = layer(column(0, 0), edges("1>1 0>1 0>1"), column(9, 1, 3), return_attention_weights=True)
    assert torch.equal(index, edges("0>1 0>1 0>0 1>1"))
    first, second, loop = torch.tensor([1.0, 3.0, 2.0]).softmax(0).tolist()
    expect(weights, [first, second, 1, loop])


def test_gcn_with_an_existing_loop():
    expect(unit("GCNConv")(column(1, 2), edges("0>1 1>0 0>0")), [1.5, 1.5])


@pytest.mark.parametrize(("kind", "loop"), [("edge_index", 5), ("coo", 6), ("csr", 6), ("SparseTensor", 1)])
def test_what_gcn_makes_of_a_loop_of_weight_five(kind, loop):
    weight = torch.tensor([5.0, 1.0])
    graph = in_format(kind, edges("0>0 1>0"), (2, 2), weight)[0]
    expect(unit("GCNConv")(column(1, 0), graph, weight), [loop / (loop + 1), 0])


@pytest.mark.parametrize(("kind", "loop"), [("edge_index", 1), ("coo", 2), ("csr", 2), ("SparseTensor", 2)])
def test_improved_without_weights(kind, loop):
    graph = in_format(kind, edges("1>0"), (2, 2))[0]
    expect(unit("GCNConv", improved=True)(column(1, 0), graph), [loop / (loop + 1), 0])


@pytest.mark.parametrize(("kind", "factor"), [("coo", 5), ("csr", 5), ("SparseTensor", 1)])
def test_stored_values_in_sage(kind, factor):
    graph = in_format(kind, edges("0>1"), (2, 2), torch.tensor([5.0]))[0]
    expect(neighbours("mean")(column(2, 0), graph), [0, 2 * factor])


def test_gcn_with_neither_weights_nor_normalisation():
    expect(unit("GCNConv", normalize=False)(column(1, 2), edges("0>1")), [0, 1])


def test_the_caller_s_data_is_unchanged():
    layer, inputs = unit("GCNConv"), [column(1, 2), edges("0>1 1>0 0>0"), torch.tensor([2.0, 3.0, 4.0])]
    originals = [tensor.clone() for tensor in inputs]
    assert torch.equal(layer(*inputs), layer(*inputs))
    assert all(map(torch.equal, inputs, originals))


def test_weight_gradients_are_in_the_caller_s_order():
    weight = column(1, 1, 1)
    unit("GCNConv", normalize=False)(column(2, 5, 7), edges("0>1 1>2 2>0"), weight).sum().backward()
    expect(weight.grad, [2, 5, 7])


def test_strided_input():
    layer = fg.nn.GINConv(torch.nn.Identity(), eps=-1.0)
    expect(layer(torch.tensor([[1.0, 2.0], [3.0, 4.0]]).T, edges("0>0 1>1")), [1, 3, 2, 4])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sum(dtype):
    index = torch.stack([torch.arange(4096), torch.zeros(4096, dtype=torch.int64)])
    out = neighbours("sum").to(dtype)(torch.ones(4096, 1, dtype=dtype), index)
    assert (out.dtype, out[0].item()) == (dtype, 4096)


def test_mixed_precision():
    weight = column(2)
    with torch.autocast("cpu", torch.bfloat16):
        out = unit("GCNConv", normalize=False)(column(3, 0).bfloat16(), edges("0>1"), weight)
    out.sum().backward()
    expect(out, [0, 6])
    assert (weight.grad.dtype, weight.grad.item()) == (torch.float32, 3)


def test_second_derivative():
    def square(x):
        return neighbours("sum")((x, None), edges("0>0 1>0"), size=(2, 1)).square().sum()

    with fg.explain() as log:
        expect(torch.autograd.functional.hessian(square, column(1, 2)), [2, 2, 2, 2])
    assert_fused(log)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("source", [2, -1])
def test_index_out_of_range(name, source):
    with pytest.raises(IndexError, match=rf"edge 1 \({source} -> 0\)"):
        build(fg.nn, name, 1, 1)(column(1, 2), edges(f"0>1 {source}>0"))


@pytest.mark.parametrize("name", LAYERS)
def test_the_output_may_be_changed_in_place(name):
    layer, x, index = build(fg.nn, name, 2, 1), torch.randn(3, 2, requires_grad=True), edges("0>1 2>1 1>0")
    (expected,) = torch.autograd.grad((layer(x, index) * 3).sum(), x)
    out = layer(x, index)
    (found,) = torch.autograd.grad((out * 3 if name == "GINConv" else out.mul_(3)).sum(), x)  # GIN's tanh needs it
    torch.testing.assert_close(found, expected)
