import copy
import errno
import os
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.data import Data

import fusedgnn as fg
from fusedgnn.nn.entries import is_overridden
from fusedgnn.streaming import BudgetError, infer, plan
from fusedgnn.training.models import NodeEncoder
from fusedgnn.training.settings import Settings
from tests.distributed.test_own_layers import Attending, EdgeNetwork

NODES, WIDTH, EDGES = 61, 6, 500
BUDGET = 12_000  # some blocks of nodes, and several pieces to a tile


@pytest.fixture(autouse=True)
def no_reserve(monkeypatch):
    monkeypatch.setattr(plan, "reserve", lambda: 0)


@pytest.fixture
def graph():
    """With a hub, repeated edges, repeated loops and a node without edges."""
    torch.manual_seed(0)
    edges = torch.randint(NODES - 1, (2, EDGES))
    edges[1, :150], edges[:, -6:] = 7, torch.tensor([3, 3, 3, 7, 59, 20])
    return torch.randn(NODES, WIDTH), edges


class Net(nn.Module):
    def __init__(self, forward, **modules):
        super().__init__()
        self.run, self.parts = forward, nn.ModuleDict(modules)

    def forward(self, x, edge_index):
        return self.run(x, edge_index, **self.parts)


def assert_exact(model, x, edges, budget=BUDGET, **arguments):
    """Against stock PyG in float64."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 4)
        oracle = fg.restore(copy.deepcopy(model)).double().eval()
        wide = x.double() if x.is_floating_point() else x
        expected = oracle(wide, edges, **{name: each.double() for name, each in arguments.items()})
    result = infer(model, x, edges, budget, **arguments)
    torch.testing.assert_close(result, expected.to(result.dtype), rtol=1e-4, atol=2e-5)


WEIGHT, FEATURES = {"edge_weight": (EDGES,)}, {"edge_attr": (EDGES, 3)}
LAYERS = [
    ("GCNConv", {}, {}),
    ("GCNConv", {"improved": True}, {}),
    ("GCNConv", {"improved": True, "bias": False}, WEIGHT),
    ("GCNConv", {"add_self_loops": False}, WEIGHT),
    ("GCNConv", {"normalize": False, "aggr": "max"}, WEIGHT),
    ("SAGEConv", {}, {}),
    ("SAGEConv", {"aggr": ["min", "mean", "max"], "project": True, "normalize": True}, {}),
    ("SAGEConv", {"aggr": "sum", "root_weight": False}, {}),
    ("GraphConv", {"aggr": "mean"}, WEIGHT),
    ("GATConv", {"heads": 2, "residual": True, "dropout": 0.5}, {}),
    ("GATConv", {"heads": 2, "concat": False, "add_self_loops": False}, {}),
    ("GATConv", {"heads": 2, "edge_dim": 3}, FEATURES),
    ("GATConv", {"heads": 2, "edge_dim": 3, "fill_value": 0.5}, FEATURES),
    ("GATv2Conv", {"heads": 2, "share_weights": True}, {}),
    ("GATv2Conv", {"heads": 2, "edge_dim": 3, "fill_value": "max"}, FEATURES),
    ("TransformerConv", {"heads": 2, "beta": True}, {}),
    ("TransformerConv", {"heads": 2, "edge_dim": 3, "concat": False}, FEATURES),
    ("GCNConv", {"aggr": "max"}, {}),
    ("GCNConv", {"aggr": "mean", "cached": True}, WEIGHT),
    ("GATConv", {"heads": 2, "aggr": "max"}, {}),
    ("GATConv", {"edge_dim": 1, "fill_value": torch.tensor([0.25])}, {"edge_attr": (EDGES,)}),
    ("GATv2Conv", {"heads": 2, "aggr": "mean", "edge_dim": 3, "fill_value": 2.0}, FEATURES),
    ("TransformerConv", {"heads": 2, "aggr": "min", "edge_dim": 3}, FEATURES),
]


@pytest.mark.thinned
@pytest.mark.parametrize(("name", "options", "shapes"), LAYERS, ids=str)
def test_layers(name, options, shapes, graph):
    home = pyg if shapes else fg.nn  # stock and fused layers are recorded alike
    arguments = {key: torch.rand(shape) for key, shape in shapes.items()}
    with fg.explain() as log:
        assert_exact(getattr(home, name)(WIDTH, 4, **options), *graph, **arguments)
    assert len(log) > 10
    assert all(entry.fused for entry in log)


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv"])
def test_a_hooked_edge_projection(name, graph):
    layer = getattr(pyg, name)(WIDTH, 4, heads=2, edge_dim=3)
    layer.lin_edge.register_forward_hook(lambda module, inputs, output: output.tanh())
    assert_exact(layer, *graph, edge_attr=torch.rand(EDGES, 3))


def test_a_graphs_own_weights(graph):
    x, edges = graph
    weighted = fg.Graph.from_edge_index(edges, NODES)
    weighted.weight = torch.randint(1, 5, (EDGES,))
    layer = pyg.GCNConv(WIDTH, 3)
    expected = copy.deepcopy(layer).double()(x.double(), edges, weighted.weight.double())
    torch.testing.assert_close(infer(layer, x, weighted, BUDGET), expected.float())


def test_pairs_of_features(graph):
    def forward(x, edges, sage, gat):
        return sage((x, x[:, :2]), edges) + gat((x.tanh(), None), edges, size=(NODES, NODES))

    assert_exact(Net(forward, sage=pyg.SAGEConv((WIDTH, 2), 3), gat=pyg.GATConv((WIDTH, 2), 3)), *graph)


def test_stock_layers_are_left_as_they_were(graph):
    layer = pyg.GCNConv(WIDTH, 3, cached=True)
    before = dict(vars(layer))
    infer(layer, *graph, BUDGET)
    assert type(layer) is pyg.GCNConv
    assert vars(layer) == before


def test_layers_share_their_weighted_degrees(graph):
    def degree_runs(layers):
        with fg.explain() as log:
            infer(pyg.GCN(WIDTH, WIDTH, layers), *graph, 1 << 20, edge_weight=torch.rand(EDGES))
        return sum(entry.op == "degree" for entry in log)

    assert degree_runs(3) == degree_runs(1) > 0


def test_scores_of_minus_infinity(graph):
    layer, features = pyg.GATConv(WIDTH, 2, edge_dim=1, fill_value=0.0), torch.zeros(EDGES, 1)
    nn.init.ones_(layer.lin_edge.weight), nn.init.ones_(layer.att_edge)
    features[graph[1][0] < 40] = -torch.inf  # whole tiles
    expected = copy.deepcopy(layer).double()(graph[0].double(), graph[1], features.double())
    torch.testing.assert_close(infer(layer, *graph, BUDGET, edge_attr=features), expected.float())


def test_scores_far_apart(graph):
    x, edges = graph
    assert_exact(pyg.TransformerConv(WIDTH, 4, heads=2).double(), x.double() * 100, edges)


@pytest.mark.parametrize("name", ["GCN", "GraphSAGE", "GIN", "GAT"])
@pytest.mark.parametrize(("norm", "jk"), [("batch_norm", "cat"), (None, "max")])
def test_pygs_models(name, norm, jk, graph):
    model = fg.accelerate(getattr(pyg, name)(WIDTH, 4, 3, 2, dropout=0.5, norm=norm, jk=jk))
    model(*graph)  # moves the norms' statistics
    assert_exact(model, *graph)
    assert all(module.training and not is_overridden(module, "forward") for module in model.modules())


@pytest.mark.parametrize("learned", [False, True])
def test_a_model_that_takes_a_data(learned, graph):
    x, edges = graph
    data = Data(x=None if learned else x, edge_index=edges, edge_weight=torch.rand(EDGES), num_nodes=NODES)
    model = NodeEncoder(fg.nn, Settings(model="gcn", layers=3, hidden=8, norm="layer"), data, 3).eval()
    torch.testing.assert_close(infer(model, None, data, BUDGET), model(data))


def residuals(x, edges, conv, norm, act):
    first = x = x.clone()
    for _ in range(3):
        hidden = F.relu(norm(conv(x, edges)), inplace=True)
        hidden += 0.1 * first
        x = act(F.dropout(hidden, 0.5, training=conv.training)) + x
    return x.log_softmax(dim=-1)


def same_tensor_twice(x, edges, conv, **_):
    alias = hidden = conv(x, edges)
    before = hidden * 2
    hidden.tanh_()
    return torch.cat([alias, before, x], 1)


def shapes(x, edges, conv, **_):
    left, right = conv(x, edges).view(-1, 2, 3).transpose(1, 2).reshape(x.size(0), -1).chunk(2, dim=1)
    per_node = torch.arange(NODES).type_as(x)[:, None]
    top = torch.stack([left, right], -1).max(-1).values[:, [2, 0]]
    return (1 - top / x.norm(dim=1, keepdim=True) + per_node @ x.new_ones(1, 2))[..., :1].squeeze()


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()


def own_function(x, edges, conv, **_):
    return Swish.apply(conv(x, edges)).where(x > 0, x)


def two_graphs(x, edges, conv, **_):
    return conv(x, edges) - conv(x=x, edge_index=edges.flip(0)[:, :100])


@pytest.mark.parametrize("forward", [residuals, same_tensor_twice, shapes, own_function, two_graphs])
def test_ordinary_forwards(forward, graph):
    assert_exact(Net(forward, conv=fg.nn.GCNConv(WIDTH, WIDTH), norm=nn.LayerNorm(WIDTH), act=nn.PReLU()), *graph)


def test_integer_features(graph):
    model = Net(lambda x, e, table, conv: conv(table(x), e), table=nn.Embedding(5, 4), conv=pyg.SAGEConv(4, 2))
    assert_exact(model, torch.randint(5, (NODES,)), graph[1])


def test_a_cached_layer_keeps_its_first_graph(graph):
    x, edges = graph
    layer = fg.nn.GCNConv(WIDTH, 3, cached=True)
    torch.testing.assert_close(layer(x, edges), infer(layer, x, edges[:, :9], BUDGET))


@pytest.mark.parametrize("nodes", [0, 1, 5])
@pytest.mark.parametrize("name", ["GCNConv", "GATConv"])
def test_no_edges(name, nodes, tmp_path):
    layer, x, edges = getattr(fg.nn, name)(WIDTH, 3), torch.randn(nodes, WIDTH), torch.empty(2, 0, dtype=torch.long)
    torch.testing.assert_close(infer(layer, x, edges, BUDGET, out=tmp_path / "out.npy"), layer(x, edges))


def through_a_view(x, *_, **__):
    hidden = x * 2
    hidden[:, :2].relu_()
    return hidden


def changed_constant(x, *_, **__):
    scale = torch.ones(WIDTH)
    out = x * scale
    scale += 1
    return out


REFUSED = [
    ("`mean`.*across the nodes", lambda x, e, m: x - x.mean(0), nn.Identity()),
    ("`softmax`", lambda x, e, m: x.softmax(-2), nn.Identity()),
    ("`cat`", lambda x, e, m: torch.cat([x, x]), nn.Identity()),
    ("`__getitem__`", lambda x, e, m: x[e[0]], nn.Identity()),
    ("`view`", lambda x, e, m: x.view(-1, 3), nn.Identity()),
    ("`T`", lambda x, e, m: x @ x.T, nn.Identity()),
    ("`matmul`", lambda x, e, m: torch.eye(NODES) @ x, nn.Identity()),
    ("broadcasts the nodes", lambda x, e, m: x[:, :1] * x[:, 0], nn.Identity()),
    ("`numpy`", lambda x, e, m: x.numpy(), nn.Identity()),
    ("`where`", lambda x, e, m: torch.where(x[:, 0] > -9)[0], nn.Identity()),
    ("`dropout`.*random", lambda x, e, m: F.dropout(x), nn.Identity()),
    ("held whole", lambda x, e, m: torch.zeros(NODES, WIDTH).add_(x), nn.Identity()),
    ("through a view", through_a_view, nn.Identity()),
    ("in place after using it", changed_constant, nn.Identity()),
    ("returns a tuple", lambda x, e, m: (x, x), nn.Identity()),
    ("`batch_norm`.*statistics", lambda x, e, m: m(x), nn.BatchNorm1d(WIDTH, track_running_stats=False)),
    ("`mean`", lambda x, e, m: m(x), pyg.LayerNorm(WIDTH)),
    ("block by block", lambda x, e, m: m(x), pyg.GraphNorm(WIDTH)),
    ("block by block", lambda x, e, m: pyg.global_mean_pool(x, None), nn.Identity()),
    ("APPNP `parts.m`", lambda x, e, m: m(x, e), pyg.APPNP(2, 0.1)),
    ("Attending `parts.m`.*takes `index`", lambda x, e, m: m(x[:, :4], e, None), Attending()),
    ("EdgeNetwork `parts.m`.*aggregation", lambda x, e, m: m(x, e, None), EdgeNetwork("median")),
    ("RGCNConv `parts.m`", lambda x, e, m: m(x, e, e[0] % 2), pyg.RGCNConv(WIDTH, 2, 2)),
    ("SAGEConv `parts.m`.*aggregator", lambda x, e, m: m(x, e), pyg.SAGEConv(WIDTH, 2, aggr="median")),
    ("block by block", lambda x, e, m: fg.spmm(fg.Graph.from_edge_index(e, NODES), x), nn.Identity()),
    ("from node features", lambda x, e, m: m(x, e, x[:, 0]), pyg.GCNConv(WIDTH, 2)),
    ("flow", lambda x, e, m: m(x, e), pyg.GCNConv(WIDTH, 2, flow="target_to_source")),
    ("attention weights", lambda x, e, m: m(x, e, return_attention_weights=True)[0], pyg.GATConv(WIDTH, 2)),
]


@pytest.mark.parametrize(("message", "forward", "module"), REFUSED, ids=[case[0] for case in REFUSED])
def test_what_cannot_be_exact_is_refused_by_name(message, forward, module, graph):
    with pytest.raises(ValueError, match=message):
        infer(Net(forward, m=module), *graph, BUDGET)
    assert "forward" not in vars(module)


OWN_LAYERS = {
    "sum": lambda: EdgeNetwork("sum"),
    "mean after a batch norm": lambda: EdgeNetwork("mean", nn.BatchNorm1d),
    "max": lambda: EdgeNetwork("max", nn.LayerNorm),
    "gated": lambda: pyg.ResGatedGraphConv(4, 3, edge_dim=2, aggr=["min", "mean"], root_weight=False, bias=False),
    "crystal": lambda: pyg.CGConv(4, 2),
    "GINE": lambda: pyg.GINEConv(nn.Linear(4, 3), edge_dim=2),
}


@pytest.mark.thinned
@pytest.mark.filterwarnings("ignore:nothing in")
@pytest.mark.parametrize("name", OWN_LAYERS)
@pytest.mark.parametrize("prepare", [fg.restore, fg.accelerate])
def test_edge_networks_run_in_blocks(name, prepare, graph):
    layer = prepare(OWN_LAYERS[name]())
    before = dict(vars(layer))
    assert_exact(layer, graph[0][:, :4], graph[1], 5000, edge_attr=torch.randn(EDGES, 2))
    assert vars(layer) == before


class Own(pyg.MessagePassing):
    def __init__(self, function, aggr="sum", hidden=5):
        super().__init__(aggr=aggr, node_dim=0)
        self.function, self.table = function, nn.Embedding(3, 4, padding_idx=0)
        self.lin, self.net = nn.Linear(4, 4), pyg.MLP([10, hidden, hidden, 4], norm=None, act="tanh")
        self.register_buffer("scale", torch.rand(EDGES, 1))

    def forward(self, x, edge_index, edge_attr):
        return self.propagate(edge_index, x=x, e=edge_attr, kind=(x[:, 0] > 0).long())

    def message(self, x_i, x_j, e, kind_j):
        return self.function(self, x_i, x_j, e, kind_j)


class Gated(Own):
    """Its gates go through the layer's own code, between `edge_update` and `message`."""

    def forward(self, x, edge_index, edge_attr):
        gates = self.edge_updater(edge_index, x=x, e=edge_attr, kind=(x[:, 0] > 0).long())
        return self.propagate(edge_index, x=x, gates=gates.sigmoid())

    def edge_update(self, x_i, x_j, e, kind_j):
        return self.function(self, x_i, x_j, e, kind_j)

    def message(self, x_j, gates):
        return gates * x_j


def in_place(m, a, b, e, k):
    b *= e[:, :1]
    return b.add_(a).relu_()


def network(m, a, b, e, k):
    return m.net(torch.cat([a, b - a, e], 1))


FUSED = {
    "a source's row": lambda m, a, b, e, k: b,
    "a target's row": lambda m, a, b, e, k: a.tanh(),
    "work per end": lambda m, a, b, e, k: m.lin(b.exp().sqrt()) * a.sin(),
    "edge data alone": lambda m, a, b, e, k: e.exp().sum(1, keepdim=True),
    "a buffer per edge": lambda m, a, b, e, k: m.scale * b,
    "a part of a cat": lambda m, a, b, e, k: torch.cat([a * b, e], 1)[:, :4],
    "heads": lambda m, a, b, e, k: (a * b).view(-1, 2, 2).transpose(1, 2).softmax(-1).flatten(1),
    "in place": in_place,
    "network": network,
}
PARTLY_FUSED = {
    "remainder": lambda m, a, b, e, k: (a * b).fmod(100) * b + (b - a).cumsum(1),
    "casts": lambda m, a, b, e, k: (b * 3).long().to(a.dtype) * a + b.half().type_as(a),
    "integer features": lambda m, a, b, e, k: m.table(k) * a + k[:, None] * b,
    "a look-up": lambda m, a, b, e, k: F.embedding((a[:, 0] > b[:, 0]).long(), m.table.weight) * b,
    "unequal parts": lambda m, a, b, e, k: torch.cat([a[:, :1], b[:, 1:2], e], 1).topk(4).values,
    "a slice of a softmax": lambda m, a, b, e, k: (a * b).softmax(1)[:, :1] * b,
    "constants": lambda m, a, b, e, k: torch.ones_like(b).cumsum(1) + b.new_ones(len(b), 1),
    "ones": lambda m, a, b, e, k: torch.ones_like(b),
    "a function": lambda m, a, b, e, k: Swish.apply(a - b) * b,
}


@pytest.mark.thinned
@pytest.mark.parametrize("name", [*FUSED, *PARTLY_FUSED])
@pytest.mark.parametrize(("cls", "aggr"), [(Own, "mean"), (Own, ["max", "sum"]), (Gated, "sum")])
def test_messages_run_as_programs(name, cls, aggr, graph):
    with fg.explain() as log:
        assert_exact(
            cls((FUSED | PARTLY_FUSED)[name], aggr), graph[0][:, :4], graph[1], edge_attr=torch.randn(EDGES, 2)
        )
    assert sum(entry.fused for entry in log) > 10 or name == "ones"  # counting needs no kernel
    assert name in PARTLY_FUSED or all(entry.fused for entry in log)


@pytest.mark.filterwarnings("ignore:nothing in")
def test_an_accelerated_network_is_one_program(graph):
    with fg.explain() as log:
        assert_exact(fg.accelerate(Own(network, "max")), graph[0][:, :4], graph[1], edge_attr=torch.randn(EDGES, 2))
    assert {(entry.op, entry.fused) for entry in log} == {("Own", True)}


@pytest.mark.parametrize("cls", [Own, Gated])
def test_a_network_on_the_reference_back_end(cls, graph):
    with fg.backend("reference"):
        assert_exact(cls(network, "max"), graph[0][:, :4], graph[1], edge_attr=torch.randn(EDGES, 2))


@pytest.mark.parametrize("cls", [Own, Gated])
def test_a_network_too_wide_for_a_kernel(cls, graph):
    layer = cls(network, "max", hidden=400).double()
    assert_exact(layer, graph[0][:, :4].double(), graph[1], 1 << 20, edge_attr=torch.randn(EDGES, 2).double())


@pytest.mark.parametrize(("nodes", "edges"), [(4, 4), (2, 10), (10, 2), (1, 1), (1, 3), (5, 1), (5, 0), (0, 0)])
@pytest.mark.parametrize("function", [network, PARTLY_FUSED["constants"]])
def test_counts_that_equal_each_other_or_a_width(nodes, edges, function):
    torch.manual_seed(0)
    index = torch.randint(max(nodes, 1), (2, edges))
    for cls in (Own, Gated):
        assert_exact(cls(function), torch.randn(nodes, 4), index, edge_attr=torch.randn(edges, 2))


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("`mean`", lambda m, a, b, e, k: b - b.mean(0)),
        ("`softmax`", lambda m, a, b, e, k: (a * b).softmax(0)),
        ("`batch_norm`", lambda m, a, b, e, k: F.batch_norm(a * b, None, None, training=True)),
        ("random", lambda m, a, b, e, k: F.dropout(a * b)),
        ("`__getitem__`", lambda m, a, b, e, k: b[torch.randperm(EDGES)]),
        ("through a view", lambda m, a, b, e, k: (b[:, :2].relu_(), b)[1]),
        ("in place after using it", lambda m, a, b, e, k: (b * m.scale, m.scale.add_(1))[0]),
    ],
)
def test_messages_that_cannot_be_exact_are_refused(message, function, graph):
    with pytest.raises(ValueError, match=message):
        infer(Own(function), graph[0][:, :4], graph[1], BUDGET, edge_attr=torch.randn(EDGES, 2))


def test_the_least_budget_is_not_spent_on_tiny_blocks(monkeypatch):
    """They would make tens of thousands of tiles, each sorted and run by a few edges at a time."""
    monkeypatch.undo()
    x, edges, layer, sizes = torch.randn(5000, WIDTH), torch.randint(5000, (2, 20_000)), fg.nn.GCNConv(WIDTH, 3), []
    with pytest.raises(BudgetError) as caught:
        infer(layer, x, edges, 1)

    def tiles(index, nodes, block, at_once, *rest, make=plan.Tiles):
        sizes.append((block, at_once))
        assert min(block, at_once) > 1000
        return make(index, nodes, block, at_once, *rest)

    monkeypatch.setattr(plan, "Tiles", tiles)
    assert_exact(layer, x, edges, re.search(r"at least (\S+)", str(caught.value))[1])
    assert sizes


def test_forms_of_input_and_output(graph, tmp_path):
    x, edges = graph
    layer, out = fg.nn.SAGEConv(WIDTH, 8), tmp_path / "results" / "out.npy"
    expected = layer(x, edges).detach()
    for name, array in {"x": x, "columns": np.asfortranarray(x), "zeros": x * 0, "edges": edges.int()}.items():
        np.save(tmp_path / name, np.asarray(array))
    private = np.load(tmp_path / "zeros.npy", mmap_mode="c")
    private[:] = x.numpy()  # changes that are in no file must survive the release of pages
    for features in (str(tmp_path / "x.npy"), tmp_path / "columns.npy", private, x.numpy()):
        for edges_as in (tmp_path / "edges.npy", fg.Graph.from_edge_index(edges, NODES), Data(edge_index=edges)):
            with torch.inference_mode():
                torch.testing.assert_close(infer(layer, features, edges_as, "30KB", out=out), expected)
    torch.testing.assert_close(torch.from_numpy(np.load(out)), expected)


def test_bad_input(graph, tmp_path):
    x, edges = graph
    layer = fg.nn.GCNConv(WIDTH, 3)
    np.save(tmp_path / "short.npy", x.numpy())
    os.truncate(tmp_path / "short.npy", 300)
    with pytest.raises(IndexError, match="but x has 9 rows"):
        infer(layer, x[:9], edges, BUDGET)
    for message, arguments, options in [
        ("not a whole .npy", (tmp_path / "short.npy", edges), {}),
        ("x must be a tensor", (None, edges), {}),
        ("must have shape", (x, edges.T), {}),
        ("but the graph has", (x, fg.Graph.from_edge_index(edges, NODES + 1)), {}),
        ("edge_weight must have shape", graph, {"edge_weight": torch.ones(3)}),
        ("out must be", graph, {"out": tmp_path / "out.csv"}),
    ]:
        with pytest.raises(ValueError, match=message):
            infer(layer, *arguments, BUDGET, **options)


def test_a_small_budget_names_one_that_works(graph):
    layer = fg.nn.GCNConv(WIDTH, 3)
    with pytest.raises(BudgetError, match=r"at least .* unless `out` names a file") as caught:
        infer(layer, *graph, 100)
    assert_exact(layer, *graph, caught.value.needed)
    with pytest.raises(BudgetError):
        infer(layer, *graph, caught.value.needed - 1)


def test_a_full_disk_is_named_and_leaves_the_old_result(graph, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    out = tmp_path / "out.npy"
    out.write_text("old")
    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(OSError, match=r"the disk of .* is full.*TMPDIR"):
        infer(fg.nn.GCNConv(WIDTH, 3), *graph, BUDGET, out=out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
