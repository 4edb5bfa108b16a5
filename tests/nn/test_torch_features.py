"""Compilation, transforms, autocast, dropout and whole training runs."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as pyg

import fusedgnn as fg
from fusedgnn.backends.cpu import passes
from fusedgnn.backends.tuning import observing
from fusedgnn.codegen import prebuilt
from fusedgnn.native import current_target
from tests.layer_cases import (
    ATTENDING,
    LAYERS,
    MATRICES,
    SUMMING,
    assert_fused,
    assert_same,
    build,
    by_rows,
    in_format,
    random_edges,
    twins,
)
from tests.slow import slow, slow_except

FLOAT = {"dtype": torch.float32}
COMPILED = [(name, {}, None) for name in LAYERS] + [
    ("GCNConv", {}, ()),
    ("SAGEConv", {"aggr": ["mean", "max"], "flow": "target_to_source"}, None),
    *((name, {"edge_dim": 2}, (2,)) for name in ATTENDING),
]


def thinned(cases):
    return [case if case[0] in ("GCNConv", "SAGEConv", "GATConv") and not case[1] else slow(*case) for case in cases]


def check_compiled(name, options, data, backend):
    torch._dynamo.reset()
    fused, stock = twins(name, **options, **FLOAT)
    compiled = torch.compile(fused, fullgraph=True, dynamic=True, backend=backend)
    for nodes, edges, stance in ((11, 45, "default"), (17, 60, "fail_on_recompile")):
        x, index = torch.randn(nodes, 5, requires_grad=True), random_edges(nodes, nodes, edges)
        inputs = [x, index] + ([] if data is None else [torch.rand(index.shape[1], *data, requires_grad=True)])
        with torch.compiler.set_stance(stance):
            assert_same(compiled, stock, lambda layer, inputs=inputs: layer(*inputs), inputs)


@pytest.fixture(autouse=True)
def _keep_saved_tensors():
    with torch._functorch.config.patch(donated_buffer=False):  # the comparison retains the graph
        yield


@pytest.mark.parametrize(("name", "options", "data"), thinned(COMPILED), ids=str)
def test_compiles_whole_for_any_graph(name, options, data):
    check_compiled(name, options, data, "aot_eager")


@pytest.mark.slow
@pytest.mark.needs_inductor
def test_compiles_with_inductor():
    check_compiled("GCNConv", {}, None, "inductor")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["EdgeIndex", "Graph", *MATRICES])
@pytest.mark.parametrize("name", [slow("GCNConv"), "SAGEConv", slow("GATConv")])
def test_compiles_from_other_formats(name, kind):
    torch._dynamo.reset()
    fused, stock = twins(name)
    compiled = torch.compile(fused, fullgraph=kind not in MATRICES, backend="eager")
    x = torch.randn(11, 5, dtype=torch.float64, requires_grad=True)
    edges = in_format(kind, by_rows(random_edges(repeats=False)), (11, 11))
    assert_same(compiled, stock, lambda layer: layer(x, edges[layer is stock]), [x])


def test_pyg_s_own_path_compiles_whole():
    torch._dynamo.reset()
    fused, stock = twins("SAGEConv", aggr="softmax", **FLOAT)
    x, index = torch.randn(11, 5), random_edges()
    torch.testing.assert_close(torch.compile(fused, fullgraph=True, backend="eager")(x, index), stock(x, index))


@pytest.mark.parametrize("name", slow_except(LAYERS, *SUMMING))
def test_second_derivatives(name):
    x, index = torch.randn(11, 5, dtype=torch.float64, requires_grad=True), random_edges()

    def gradient(layer):
        return torch.autograd.grad(layer(x, index).square().sum(), x, create_graph=True)[0]

    assert_same(*twins(name), gradient, [x])


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", slow_except(LAYERS, "GCNConv", "GATConv"))
def test_vmap_and_jvp(name):
    xs, index = torch.randn(2, 11, 5, dtype=torch.float64), random_edges()[:, 2:]

    def transformed(layer):
        def apply(x):
            return layer(x, index)

        return torch.vmap(apply)(xs), torch.func.jvp(apply, (xs[0],), (xs[1],))

    fused, stock = twins(name)
    with fg.explain() as log:
        torch.testing.assert_close(transformed(fused), transformed(stock))
    assert_fused(log)


@pytest.mark.parametrize(
    ("name", "options", "data"), thinned(case for case in COMPILED if "aggr" not in case[1]), ids=str
)
def test_autocast(name, options, data):
    fused, stock = twins(name, **options, **FLOAT)
    index = random_edges()
    inputs = [torch.randn(11, 5), index] + ([] if data is None else [torch.rand(index.shape[1], *data)])
    with torch.autocast("cpu", torch.bfloat16), fg.explain() as log:
        out, expected = fused(*inputs), stock(*inputs)
    assert_fused(log)
    assert out.dtype == (torch.float32 if name in ("GCNConv", "GATConv", "GATv2Conv") else torch.bfloat16)
    torch.testing.assert_close(out, expected, atol=0.1, rtol=0.05)


@pytest.mark.parametrize("name", ATTENDING)
def test_dropout_replays_and_stops_in_evaluation(name):
    fused, stock = twins(name, dropout=0.4, **FLOAT)
    x, index = torch.randn(11, 5, requires_grad=True), random_edges()

    def step(call):
        torch.manual_seed(3)
        out = call(x, index)
        return out, *torch.autograd.grad(out.square().sum(), x)

    torch.testing.assert_close(step(lambda *inputs: checkpoint(fused, *inputs, use_reentrant=False)), step(fused))
    assert not torch.equal(fused(x, index), fused(x, index))
    assert_same(fused.eval(), stock.eval(), lambda layer: layer(x, index), [x])


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
def test_gat_returns_the_weights_that_it_used_after_dropout(name):
    fused, stock = twins(name, dropout=0.25, **FLOAT)
    x, index = torch.randn(60, 5), random_edges(60, 60, 2000)
    out, (edges, weights) = fused(x, index, return_attention_weights=True)
    whole, kept = stock.eval()(x, index, return_attention_weights=True)[1][1], weights != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.03)
    torch.testing.assert_close(weights, whole * kept / 0.75)
    values = (stock.lin if name == "GATConv" else stock.lin_l)(x).view(60, 2, 3)
    expected = torch.zeros_like(values).index_add(0, edges[1], weights[..., None] * values[edges[0]])
    torch.testing.assert_close(out, expected.flatten(1) + stock.bias)


def test_transformer_returns_its_weights_before_dropout():
    fused, stock = twins("TransformerConv", dropout=0.5, **FLOAT)
    x, index = torch.randn(11, 5), random_edges()
    torch.testing.assert_close(*(layer(x, index, return_attention_weights=True)[1] for layer in (fused, stock)))


def losses(package, name, steps, dtype, **options):
    torch.manual_seed(0)
    x, index, labels = torch.randn(40, 6, dtype=dtype), random_edges(40, 40, 200, False), torch.randint(3, (40,))
    heads = 2 if name in ATTENDING else 1
    last = {"concat": False} if name in ATTENDING else {}
    first, second = build(package, name, 6, 8 // heads, **options), build(package, name, 8, 3, **options, **last)
    optimiser = torch.optim.Adam(torch.nn.ModuleList([first, second]).to(dtype).parameters(), lr=0.01, eps=1e-4)
    curve = []
    for _ in range(steps):
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(second(first(x, index).tanh(), index), labels)
        loss.backward()
        optimiser.step()
        curve.append(loss.item())
    with torch.no_grad():
        second.eval()(first.eval()(x, index), index)
    return curve


MODELS = [(name, {}) for name in LAYERS] + [("SAGEConv", {"aggr": reducer}) for reducer in ("sum", "max", "min")]


@pytest.mark.thinned
@pytest.mark.parametrize(("name", "options"), MODELS, ids=str)
def test_thirty_steps_give_the_same_losses(name, options):
    with fg.explain() as log:
        curve = losses(fg.nn, name, 30, torch.float64, **options)
    assert_fused(log)
    assert curve == pytest.approx(losses(pyg, name, 30, torch.float64, **options), rel=1e-9)
    assert curve[-1] < curve[0]


def test_common_models_need_only_prebuilt_kernels(monkeypatch):
    used, kernel_of = set(), passes.kernel_of

    def noting(step, *choices):
        used.add(passes.source_of(step.program, step.side, step.variant(*choices)))
        return kernel_of(step, *choices)

    monkeypatch.setattr("fusedgnn.backends.cpu.launch.kernel_of", noting)
    shipped = set(prebuilt.prebuilt_sources(current_target()))
    for name, options in [*MODELS, ("GCNConv", {"cached": True}), *((name, {"dropout": 0.5}) for name in ATTENDING)]:
        used.clear()
        with observing(lambda *_: None):  # so that each pass asks for its kernel again
            losses(fg.nn, name, 1, torch.float32, **options)
        assert used, name
        assert len(used - shipped) == 0, (name, options)
