"""The attention weights that a layer returns are the ones that its output is computed from."""

import pytest
import torch

import fusedgnn as fg
from tests.layer_cases import ATTENDING, assert_fused, assert_same, by_rows, in_format, random_edges, twins


def inputs(options, index):
    shapes = [(11, 5), *([(index.shape[1], 2)] if "edge_dim" in options else [])]
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


OPTIONS = [{}, {"edge_dim": 2, "concat": False}, {"aggr": "mean"}]
CASES = [(name, options) for name in ATTENDING for options in OPTIONS] + [("GATConv", {"add_self_loops": False})]


@pytest.mark.thinned
@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_gradients_reach_the_weights_and_hooks_change_them(name, options):
    index = random_edges()
    x, *features = inputs(options, index)

    def results(layer):
        out, (_, alpha) = layer(x, index, *features, return_attention_weights=True)
        (direct,) = torch.autograd.grad(out.square().sum(), alpha, retain_graph=True)
        alpha.retain_grad()
        alpha.register_hook(lambda grad: grad.clamp(min=0))
        leaves = [x, *features, *layer.parameters()]
        x.grad = None
        (out.square().sum() + alpha.square().sum()).backward(inputs=[alpha, *leaves])
        return out, alpha, direct, alpha.grad, x.grad, [parameter.grad for parameter in layer.parameters()]

    fused, stock = twins(name, **options)
    with fg.explain() as log:
        actual = results(fused)
    assert_fused(log)
    torch.testing.assert_close(actual, results(stock))


@pytest.mark.filterwarnings("ignore:Converting sparse tensor")
@pytest.mark.parametrize("kind", ["coo", "csr"])
def test_weights_that_are_sorted_into_a_matrix(kind):
    x, edges = torch.randn(11, 5).double(), in_format(kind, by_rows(random_edges(repeats=False)), (11, 11))[0]

    def call(layer):
        out, (_, alpha) = layer(x, edges, return_attention_weights=True)
        return [out, *torch.autograd.grad(out.square().sum(), alpha, create_graph=True)]

    assert_same(*twins("GATConv"), call)


@pytest.mark.parametrize("name", ATTENDING)
def test_dropout_is_the_same_with_and_without_them(name):
    (layer, _), x, index = twins(name, dropout=0.5), torch.randn(11, 5).double(), random_edges()
    torch.manual_seed(1)
    expected = layer(x, index)
    torch.manual_seed(1)
    out, (_, alpha) = layer(x, index, return_attention_weights=True)
    torch.testing.assert_close(out, expected)
    (gradient,) = torch.autograd.grad(out.square().sum(), alpha)
    assert (gradient == 0).any() == (name == "TransformerConv")  # whose weights are dropped after they are returned


@pytest.mark.parametrize("name", ATTENDING)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)  # which torch 2.8 needs
def test_compiled(name):
    torch._dynamo.reset()
    (fused, stock), index = twins(name), random_edges()
    (x,) = inputs({}, index)

    def call(layer):
        out, (_, alpha) = layer(x, index, return_attention_weights=True)
        return [out, alpha]

    with torch._functorch.config.patch(donated_buffer=False):  # the comparison retains the graph
        assert_same(torch.compile(fused, fullgraph=True, backend="aot_eager"), stock, call, [x])
