"""A fused layer as a torch module and as a PyG layer."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils import parametrize
from torch_geometric import nn as pyg

import fusedgnn as fg
from tests.layer_cases import ATTENDING, LAYERS, assert_fused, assert_same, build, random_edges, twins


@pytest.fixture
def x():
    return torch.randn(11, 5, dtype=torch.float64, requires_grad=True)


@pytest.fixture
def index():
    return random_edges()


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("inputs", [5, -1])
def test_same_repr_and_initial_parameters(name, inputs, x, index):
    options = {"edge_dim": 2 if inputs > 0 else -1} if name in ATTENDING else {}
    options.update({"residual": True} if name.startswith("GAT") else {})
    extra = [torch.randn(index.shape[1], 2, dtype=torch.float64)] if options else []
    found = []
    for package in (fg.nn, pyg):
        torch.manual_seed(1)
        layer = build(package, name, inputs, **options).double()
        with fg.explain() as log:
            out = layer(x, index, *extra)
        found.append((repr(layer), layer.state_dict(), out))
        if package is fg.nn:
            assert_fused(log)
    assert found[0][0] == found[1][0]
    assert list(found[0][1]) == list(found[1][1])
    torch.testing.assert_close(found[0][1:], found[1][1:])
    layer.load_state_dict(found[0][1])


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies(name, clone, x, index):
    fused, stock = twins(name, **({"cached": True} if name == "GCNConv" else {}))
    fused(x, index)
    assert_same(clone(fused).float().double(), stock.float().double(), lambda layer: layer(x, index), [x])


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("stage", ["propagate", "message", "aggregate"])
def test_message_hooks(name, stage, x, index):
    fused, stock = twins(name)
    handles = [
        getattr(layer, f"register_{stage}_forward_hook")(lambda _layer, _inputs, out: out * 2)
        for layer in (fused, stock)
    ]
    graph = fg.Graph.from_edge_index(index, 11)
    assert_same(fused, stock, lambda layer: layer(x, graph if layer is fused else index), [x], "hook")
    for handle in handles:
        handle.remove()
    assert_same(fused, stock, lambda layer: layer(x, index), [x])


@pytest.mark.parametrize("name", LAYERS)
def test_hooks_on_linears_see_what_they_see_in_pyg(name, x, index):
    fused, stock = twins(name, **({"beta": True} if name == "TransformerConv" else {}))
    seen = {fused: [], stock: []}
    for layer, calls in seen.items():
        for module in layer.modules():
            if isinstance(module, pyg.Linear):
                module.register_forward_hook(lambda _, inputs, out, calls=calls: calls.append((inputs[0], out)))
    assert_same(fused, stock, lambda layer: layer(x, index), [x])
    assert seen[stock]
    torch.testing.assert_close(seen[fused], seen[stock])


def test_global_hooks_see_the_linears(x, index):
    called, layer = [], build(fg.nn, "SAGEConv").double()
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(module)):
        layer(x, index)
    assert called == [layer.lin_l, layer.lin_r, layer]


def test_adapters_and_parametrisations(x, index):
    fused, stock = twins("SAGEConv")
    for layer in (fused, stock):
        layer.lin_l = torch.nn.Sequential(layer.lin_l, torch.nn.Tanh())
        parametrize.register_parametrization(layer.lin_r, "weight", torch.nn.Sigmoid())
    assert_same(fused, stock, lambda layer: layer(x, index), [x])


@pytest.mark.parametrize("name", ATTENDING)
def test_a_hook_on_the_edge_projection(name, x, index):
    fused, stock = twins(name, edge_dim=2)
    for layer in (fused, stock):
        layer.lin_edge.register_forward_hook(lambda _module, _inputs, out: out.tanh())
    features = torch.randn(index.shape[1], 2, dtype=torch.float64)
    assert_same(fused, stock, lambda layer: layer(x, index, features), [x], "lin_edge")


def _squared(base):
    class Squared(base):
        def message(self, x_j):
            return x_j * x_j

    return Squared


def _doubled(base):
    class Doubled(base):
        def propagate(self, edge_index, size=None, **kwargs):
            return 2 * pyg.MessagePassing.propagate(self, edge_index, size, **kwargs)

    return Doubled


def _renamed(base):
    class Renamed(base):
        pass

    return Renamed


@pytest.mark.parametrize(("derive", "reason"), [(_squared, "message"), (_doubled, "propagate"), (_renamed, None)])
def test_subclasses(derive, reason, x, index):
    fused, stock = (derive(package.SAGEConv)(5, 3).double() for package in (fg.nn, pyg))
    fused.load_state_dict(stock.state_dict())
    assert_same(fused, stock, lambda layer: layer(x, index), [x], reason)


def test_a_method_replaced_on_the_object(x, index):
    fused, stock = twins("SAGEConv")
    fused.message = stock.message = lambda x_j: x_j.sin()
    assert_same(fused, stock, lambda layer: layer(x, index), [x], "message is overridden")


class Shifted(pyg.aggr.SumAggregation):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs) + 1


@pytest.mark.parametrize("aggregator", ["softmax", ["mean", "std"], Shifted()], ids=str)
def test_other_aggregators(aggregator, x, index):
    assert_same(*twins("SAGEConv", aggr=aggregator), lambda layer: layer(x, index), [x], "aggregator")


def test_other_devices(index):
    with fg.explain() as log:
        out = fg.nn.SAGEConv(5, 3).to("meta")(torch.empty(11, 5, device="meta"), index.to("meta"))
    assert out.shape == (11, 3)
    assert "CPU" in log[0].reason


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_records_pyg_s_operations(x, index):
    fused, stock = twins("GraphConv")
    traced = torch.jit.trace(fused, (x, index), check_trace=False)
    torch.testing.assert_close(traced(x * 2, index.flip(0)), stock(x * 2, index.flip(0)))


def test_flags_are_read_at_each_call(x, index):
    fused, stock = twins("GCNConv")
    for flag, value in (("flow", "target_to_source"), ("add_self_loops", False), ("cached", True)):
        for layer in (fused, stock):
            setattr(layer, flag, value)
        assert_same(fused, stock, lambda layer: layer(x, index), [x])
    torch.testing.assert_close(fused._cached_edge_index, stock._cached_edge_index)
    assert_same(fused, stock, lambda layer: layer(x, index[:, :5]), [x])
    fused._cached_edge_index = stock._cached_edge_index = None
    assert_same(fused, stock, lambda layer: layer(x, index[:, :5]), [x])


@pytest.mark.parametrize("name", LAYERS)
def test_an_index_changed_behind_torch_s_back(name, x, index):
    fused, stock = twins(name)
    fused(x, index)
    index.numpy()[1, -1] = 10
    assert_same(fused, stock, lambda layer: layer(x, index), [x])


@pytest.mark.parametrize("name", LAYERS)
def test_training_after_inference_mode(name, x, index):
    fused, stock = twins(name)
    index = index[:, 1:]
    with torch.inference_mode():
        fused(x, index)
    assert_same(fused, stock, lambda layer: layer(x, index), [x])


@pytest.mark.parametrize("name", ATTENDING)
@pytest.mark.parametrize("flag", [False, True])
def test_whether_weights_are_returned(name, flag, x, index):
    fused, stock = twins(name)
    assert type(fused(x, index, return_attention_weights=flag)) is type(stock(x, index, return_attention_weights=flag))


@pytest.mark.parametrize(
    ("name", "options", "call", "message"),
    [
        ("GCNConv", {}, lambda layer, x, index: layer(x, index, x[0]), "edge_weight"),
        ("GCNConv", {"cached": True}, lambda layer, x, index: layer(x, index, x[0]), "edge_weight"),
        ("GCNConv", {}, lambda layer, x, index: layer((x, x), index), "bipartite"),
        ("GCNConv", {}, lambda layer, x, index: layer(x, index.float()), "edge_index"),
        ("SAGEConv", {}, lambda layer, x, index: layer(x, index, (11, 12)), "11 target nodes"),
        ("SAGEConv", {}, lambda layer, x, index: layer(x, index.T), "edge_index"),
        ("GINConv", {}, lambda layer, x, index: layer(x, fg.Graph.from_edge_index(index, 12)), "11 source nodes"),
        ("GATConv", {"edge_dim": 5}, lambda layer, x, index: layer(x, index, x), "edge_attr"),
        ("GATConv", {"edge_dim": 5}, lambda layer, x, index: layer(x, index, index.T.double()), "edge_dim is 5"),
        ("GATv2Conv", {}, lambda layer, x, index: layer(x, index, index.T.double()), "no edge_dim"),
        ("GATv2Conv", {}, lambda layer, x, index: layer((x, None), index), "targets"),
        ("TransformerConv", {"edge_dim": 2}, lambda layer, x, index: layer(x, index), "edge_attr is missing"),
    ],
)
def test_bad_input(name, options, call, message, x, index):
    with pytest.raises(ValueError, match=message):
        call(build(fg.nn, name, **options).double(), x, index)
