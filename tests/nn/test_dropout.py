"""Attention dropout draws stock's masks, and leaves its random state."""

import pytest
import torch

import fusedgnn as fg
from tests.layer_cases import (
    ATTENDING,
    FORMATS,
    MATRICES,
    assert_fused,
    assert_same,
    by_rows,
    in_format,
    random_edges,
    twins,
)


def seeded(layer, *inputs, **options):
    """The outputs, and the next random numbers."""
    torch.manual_seed(3)
    out = layer(*inputs, **options)
    if isinstance(out, tuple):
        return [out[0], out[1][1] if isinstance(out[1], tuple) else out[1].storage.value(), torch.rand(4)]
    return [out, torch.rand(4)]


@pytest.mark.parametrize("weights", [None, True])
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in ATTENDING), ("GATConv", {"add_self_loops": False})], ids=str
)
def test_each_format(name, options, kind, weights):
    fused, stock = twins(name, dropout=0.4, **options)
    x, index = torch.randn(11, 5, dtype=torch.float64, requires_grad=True), random_edges(repeats=kind not in MATRICES)
    edges = dict(
        zip((fused, stock), in_format(kind, by_rows(index) if kind in MATRICES else index, (11, 11)), strict=True)
    )
    assert_same(fused, stock, lambda layer: seeded(layer, x, edges[layer], return_attention_weights=weights), [x])


@pytest.mark.thinned
@pytest.mark.parametrize("name", ATTENDING)
@pytest.mark.parametrize("case", ["no loops", "no edges", "bipartite", "flow", "features", "0", "1", "eval"])
def test_each_case(name, case):
    options = {"flow": {"flow": "target_to_source"}, "features": {"edge_dim": 2}}.get(case, {})
    fused, stock = (
        each.train(case != "eval") for each in twins(name, dropout=int(case) if case in "01" else 0.4, **options)
    )
    x, index = torch.randn(11, 5, dtype=torch.float64, requires_grad=True), random_edges(11, 7)
    index = {"no loops": index[:, index[0] != index[1]], "no edges": index[:, :0]}.get(case, index)
    features = torch.randn(index.shape[1], 2, dtype=torch.float64) if case == "features" else None
    assert_same(
        fused, stock, lambda layer: seeded(layer, (x, x[:7]) if case == "bipartite" else x, index, features), [x]
    )


@pytest.mark.thinned
@pytest.mark.parametrize("name", ATTENDING)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, "autocast"], ids=str)
def test_each_type(name, dtype):
    real = torch.float32 if dtype == "autocast" else dtype
    fused, stock = twins(name, dropout=0.4, dtype=real)
    x, index = torch.randn(11, 5, dtype=real) / 2, random_edges()
    with torch.autocast("cpu", enabled=dtype == "autocast"), fg.explain() as log:
        actual, expected = seeded(fused, x, index), seeded(stock, x, index)
    assert_fused(log)
    torch.testing.assert_close(actual, expected, atol=0.04, rtol=0.04)
    assert torch.equal(actual[-1], expected[-1])


@pytest.mark.parametrize("name", ["GATConv", "TransformerConv"])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_each_compiled_call_draws_its_own_mask(name, backend):
    fused, stock = twins(name, 6, 3, dropout=0.4)
    x, index = torch.randn(11, 6, dtype=torch.float64, requires_grad=True), random_edges()

    def twice(layer):
        return layer(layer(x, index), index)

    torch.compiler.reset()
    options = {"options": {"fallback_random": True}} if backend == "inductor" else {}
    compiled = torch.compile(twice, backend=backend, fullgraph=True, dynamic=True, **options)
    with fg.explain() as log:
        actual = seeded(compiled, fused)
    assert_fused(log)
    expected = seeded(twice, stock)
    torch.testing.assert_close(
        *([*each, *torch.autograd.grad(each[0].square().sum(), x)] for each in (actual, expected))
    )


@pytest.mark.parametrize("name", ATTENDING)
def test_a_kernel_draws_the_mask_only_on_request(name):
    fused, stock = twins(name, dropout=0.4)
    x, index = torch.randn(11, 5, dtype=torch.float64), random_edges()
    fg.accelerate(fused, exact_dropout=False)
    with fg.explain() as log:
        first, second = seeded(fused, x, index), seeded(fused, x, index)
    assert_fused(log)
    torch.testing.assert_close(first, second)
    assert not torch.allclose(first[0], seeded(stock, x, index)[0])
    assert not torch.allclose(first[0], fused.eval()(x, index))


def kernel_gains(edges, heads, rate):
    """What a kernel's own dropout multiplies each edge and head by, on a graph whose every target has one edge."""
    layer = fg.accelerate(fg.nn.GATConv(1, 1, heads, dropout=rate, add_self_loops=False), exact_dropout=False)
    return seeded(layer, torch.ones(edges, 1), torch.arange(edges).repeat(2, 1), return_attention_weights=True)[1]


@pytest.mark.parametrize("rate", [0.1, 0.6])
def test_a_kernels_mask_has_its_rate_and_is_independent_across_heads_and_edges(rate):
    gain = kernel_gains(20_000, 4, rate).detach()
    torch.testing.assert_close(gain.unique(), torch.tensor([0, 1 / (1 - rate)]))
    dropped = (gain == 0).float()
    assert (dropped.mean(0) - rate).abs().max() < 0.015
    assert (torch.corrcoef(torch.cat([dropped[1:], dropped[:-1]], 1).T) - torch.eye(8)).abs().max() < 0.03


def test_the_reference_draws_a_kernels_mask():
    with fg.backend("reference"):
        expected = kernel_gains(500, 19, 0.3)
    assert torch.equal(kernel_gains(500, 19, 0.3) == 0, expected == 0)
