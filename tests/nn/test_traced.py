"""Any `MessagePassing` layer after `accelerate`, against its stock self in float64."""

import copy
import pickle
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torch_geometric
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.utils import segment, softmax, to_torch_coo_tensor

import fusedgnn as fg
from benchmarks.pyg_convolutions import CONVOLUTIONS, build, inputs, tensors_in
from tests.slow import slow_except

NODES, EDGES, WIDTH = 30, 150, 24
TABLE = dict(
    re.findall(
        r"\| `(\w+)` \| (yes|no|not run) \|", (Path(__file__).parents[2] / "docs/guides/custom-layers.md").read_text()
    )
)


@pytest.fixture
def graph():
    torch.manual_seed(0)
    x = torch.randn(NODES, WIDTH, dtype=torch.float64, requires_grad=True)
    return {"x": x, "edge_index": torch.randint(NODES - 2, (2, EDGES))}


def results(layer, arguments):
    outputs = tensors_in(layer(**arguments))
    learned = [t for t in (*tensors_in(arguments), *layer.parameters()) if t.requires_grad]
    loss = sum(output.sin().sum() for output in outputs)
    return [*outputs, *torch.autograd.grad(loss, learned, allow_unused=True, materialize_grads=True)]


def compare(stock, arguments, fused=None, calls=2):
    """The reasons why parts were not fused. Later calls show repeated side effects."""
    fused = fg.accelerate(copy.deepcopy(stock)) if fused is None else fused
    reasons = []
    for _ in range(calls):
        with fg.explain() as log:
            ours = results(fused, arguments)
        torch.testing.assert_close(ours, results(stock, arguments), equal_nan=isinstance(stock, pyg.PPFConv))
        torch.testing.assert_close(fused.state_dict(), stock.state_dict(), equal_nan=True)  # some are left unset
        assert log
        reasons.append("; ".join(entry.reason for entry in log if not entry.fused))
    assert len(set(reasons)) == 1
    return reasons[0]


class Custom(pyg.MessagePassing):
    def __init__(self, function, aggr="sum", **options):
        super().__init__(aggr, **options)
        self.function = function
        self.lin = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("count", torch.ones(()))
        self.temperature, self.seen = 0.7, []
        self.double()

    def forward(self, x, edge_index, weight=None):
        return self.propagate(edge_index, x=x, weight=weight)

    def message(self, x_i, x_j, weight, index, size_i):
        assert isinstance(x_j, Tensor)
        return self.function(self, x_i=x_i, x_j=x_j, weight=weight, index=index, size_i=size_i)


def gated(layer, x_i, x_j, **_):
    return torch.sigmoid((layer.lin(x_i) + x_j) / layer.temperature) * (x_j if layer.training else -x_j)


def plain(layer, x_i, x_j, **_):
    return x_j - 0.5 * x_i


@pytest.mark.parametrize("name", slow_except(CONVOLUTIONS, "APPNP", "GINEConv", "EdgeConv", "AGNNConv", "RGCNConv"))
def test_every_convolution_matches_and_is_fused_as_the_docs_say(graph, name):
    try:
        x = graph["x"].detach().float().requires_grad_() if name == "PANConv" else graph["x"]  # it has no float64
        stock, arguments = build(name, WIDTH).to(x.dtype).eval(), inputs(name, x, graph["edge_index"])
        stock(**arguments)
    except ImportError as error:
        pytest.skip(str(error))
    reason = compare(stock, arguments, calls=1)
    if (
        torch_geometric.__version__ >= "2.8" and TABLE[name] != "not run"
    ):  # older releases write some messages otherwise
        assert TABLE[name] == ("no" if reason else "yes"), reason


def test_the_table_lists_enough_fused_convolutions():
    required = "APPNP SG GCN2 LG TAG Cheb GINE AGNN ResGatedGraph CG GEN RGCN HGT"
    assert all(TABLE.get(name, TABLE.get(f"{name}Conv")) == "yes" for name in required.split())
    assert list(TABLE.values()).count("yes") >= 35


@pytest.mark.parametrize(
    "aggr",
    ["mean", "min", "var", "std", lambda: pyg.SoftmaxAggregation(0.3, learn=True), ["sum", "max", "std", "softmax"]],
)
def test_aggregators(graph, aggr):
    assert not compare(Custom(plain, aggr() if callable(aggr) else aggr), graph)


def test_pygs_softmax_runs_in_the_same_kernel(graph):
    def attend(layer, x_i, x_j, index, size_i, **_):
        return softmax((x_i * x_j).sum(-1), index, num_nodes=size_i)[:, None] * x_j

    stock = Custom(attend)
    with fg.explain() as log:
        torch.testing.assert_close(fg.accelerate(copy.deepcopy(stock))(**graph), stock(**graph))
    assert [entry.fused for entry in log] == [True]


def test_kept_tensors_are_real_and_lie_on_the_path_of_the_gradient(graph):
    def attend(layer, x_i, x_j, index, size_i, **_):
        layer.alpha = softmax((x_i * x_j).sum(-1), index, num_nodes=size_i)
        layer.seen.append(layer.alpha * 2)
        return layer.alpha[:, None] * x_j

    stock = Custom(attend)
    fused = fg.accelerate(copy.deepcopy(stock))
    with fg.explain() as log:
        outs = fused(**graph), stock(**graph)
    assert [entry.fused for entry in log] == [True] * 2
    torch.testing.assert_close(*outs)
    through = [
        torch.autograd.grad(out.sum(), each.alpha, retain_graph=True)
        for out, each in zip(outs, (fused, stock), strict=True)
    ]
    torch.testing.assert_close(*through)
    assert type(fused.alpha) is type(fused.seen[0]) is Tensor
    torch.testing.assert_close(fused.alpha, stock.alpha)
    kept = [torch.autograd.grad(layer.seen[0].square().sum(), graph["x"]) for layer in (fused, stock)]
    torch.testing.assert_close(*kept)


def test_attributes_modes_shapes_and_parameters_take_effect(graph):
    stock = Custom(gated)
    fused = fg.accelerate(copy.deepcopy(stock))
    changes = [
        lambda layer: setattr(layer, "temperature", 3.3),
        lambda layer: layer.eval(),
        lambda layer: layer.lin.weight.data.mul_(-2),
        lambda layer: setattr(layer, "flow", "target_to_source"),
    ]
    for change in changes:
        assert not compare(stock, graph, fused, calls=1)
        change(stock), change(fused)
    assert not compare(stock, {"x": graph["x"][:9], "edge_index": graph["edge_index"][:, :9] % 9}, fused)


def test_table_look_up_and_own_aggregation(graph):
    class Relational(pyg.MessagePassing):
        def __init__(self):
            super().__init__(None)
            self.relation = nn.Embedding(4, WIDTH).double()

        def forward(self, x, edge_index, edge_type):
            return self.propagate(edge_index, x=x, edge_type=edge_type)

        def message(self, x_j, edge_type):
            return x_j * self.relation(edge_type)

        def aggregate(self, inputs, index, dim_size):
            return torch.ones(dim_size, WIDTH, dtype=inputs.dtype).index_add_(0, index, inputs)

        def update(self, inputs, x):
            return inputs + x

    assert not compare(Relational(), {**graph, "edge_type": torch.randint(4, (EDGES,))})


def test_bipartite_and_sparse_input(graph):
    targets = torch.randn(NODES + 5, WIDTH, dtype=torch.float64, requires_grad=True)
    assert not compare(Custom(gated), {**graph, "x": (graph["x"], targets)})
    assert not compare(Custom(gated), {**graph, "edge_index": to_torch_coo_tensor(graph["edge_index"], size=NODES)})
    assert not compare(Custom(gated), {**graph, "edge_index": graph["edge_index"][:, :0]})
    assert not compare(
        Custom(plain, "mean"), {**graph, "edge_index": graph["edge_index"][:, :NODES]}
    )  # as many edges as nodes


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def counting(layer, x_j, **_):
    out = x_j * layer.count.clone()
    layer.count += 1
    layer.seen.append(1)
    return out * len(layer.seen)


def through_a_view(layer, x_i, x_j, **_):
    total = x_i + x_j
    before = total * 2
    total[:, :3].zero_()
    return before + total


def without_gradient(layer, x_j, **_):
    doubled = 2 * x_j
    with torch.no_grad():
        gate = x_j.sigmoid()
    return gate * doubled


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (counting, ""),
        (lambda layer, x_i, x_j, **_: x_j.where(x_i > 0, x_i) + layer.lin.bias.where(x_j > 0, x_i), ""),
        (lambda layer, x_j, **_: layer.norm.eval()(x_j), ""),
        (lambda layer, x_j, **_: layer.norm(counting(layer, x_j)), ""),
        (lambda layer, x_j, **_: x_j if x_j.sum() > 0 else -x_j, "sum over all"),
        (lambda layer, x_j, **_: x_j - x_j.mean(0), "dimension 0"),
        (lambda layer, x_j, **_: layer.lin(x_j).sort(-1)[0], "sort"),
        (lambda layer, x_i, x_j, **_: torch.cat([x_i, x_j], 1).view(-1, 2, WIDTH).sum(1), ""),
        (lambda layer, x_i, x_j, **_: torch.cat([x_i, x_j[:, :3]], 1).amax(1, True), "cat"),
        (through_a_view, "in place"),
        (without_gradient, "gradient"),
        (lambda layer, x_j, **_: Reverse.apply(counting(layer, x_j)), "autograd.Function"),
        (lambda layer, x_j, **_: checkpoint(layer.lin, x_j, use_reentrant=False), "checkpoint|autograd.Function"),
        (lambda layer, x_j, weight, **_: x_j * (weight / weight.sum())[:, None], ""),
    ],
)
def test_awkward_messages_give_pygs_answer(graph, function, reason):
    found = compare(Custom(function), {**graph, "weight": torch.rand(EDGES, dtype=torch.float64)})
    assert re.search(reason, found)
    assert bool(found) == bool(reason)


def reshaped_in_place(layer, x_j, **_):
    x_j.unsqueeze_(1)
    return x_j.sum(1) * x_j.dim()


def read_before_a_change(layer, x_j, index, size_i, **_):
    total = x_j.new_zeros(size_i, WIDTH).index_add(0, index, x_j)
    before = total * 2
    total.relu_()
    layer.seen = [total.cumsum(1)]  # computes `total` alone
    return x_j.sort()[0] + before[index]


@pytest.mark.parametrize(
    ("function", "edges", "reason"),
    [
        (lambda layer, x_j, **_: x_j * layer.lin.bias.to(x_j) * layer.count.type_as(x_j), EDGES, ""),
        (lambda layer, x_j, **_: x_j * layer.lin.bias.to(x_j) * layer.count.type_as(x_j), 1, ""),
        (lambda layer, x_j, **_: x_j * x_j.squeeze().dim(), EDGES, ""),
        (lambda layer, x_j, **_: x_j * x_j.squeeze().dim(), 1, "lone edge"),
        *((reshaped_in_place, edges, "in place") for edges in (EDGES, 1)),
        *((read_before_a_change, edges, "cumsum") for edges in (EDGES, 1)),
    ],
)
def test_conversions_and_changes_in_place(graph, function, edges, reason):
    found = compare(Custom(function), {**graph, "edge_index": graph["edge_index"][:, :edges]}, calls=1)
    assert reason in found
    assert bool(found) == bool(reason)


def test_edge_update_may_concatenate_both_ends(graph):
    class Pairs(pyg.MessagePassing):
        def forward(self, x, edge_index):
            return self.edge_updater(edge_index, x=x)

        def edge_update(self, x_i, x_j):
            return torch.cat([x_i, x_j], 1)

    assert not compare(Pairs(), graph)


def test_an_aggregation_that_needs_ptr_gets_it(graph):
    class Segments(Custom):
        def aggregate(self, inputs, ptr):
            return segment(inputs, ptr)

    edge_index = torch_geometric.EdgeIndex(graph["edge_index"], sparse_size=(NODES, NODES)).sort_by("col")[0]
    assert "has no fused form" in compare(Segments(plain), {**graph, "edge_index": edge_index.fill_cache_()})


@pytest.mark.parametrize("name", ["FAConv", "GMMConv", "PointTransformerConv"])
def test_reversed_flow_with_pairs_of_features(graph, name):
    stock = build(name, WIDTH).double()
    stock.flow = "target_to_source"
    with fg.backend("reference"):
        reasons = set(compare(stock, inputs(name, **graph), calls=1).split("; "))
    paired = "flow is reversed on a pair of different tensors"
    assert paired in reasons


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, x_i, x_j, **_: torch.bmm(x_i.view(-1, 4, 6), x_j.view(-1, 6, 4)).flatten(1),
        lambda layer, x_j, **_: layer.norm(layer.lin(x_j)),
        lambda layer, x_j, **_: F.prelu(x_j, layer.lin.bias),
    ],
)
def test_autocast_gives_pygs_types(graph, function):
    stock, x = Custom(function, "max").float().eval(), graph["x"].float()
    with fg.backend("reference"), torch.autocast("cpu"), fg.explain() as log:
        outs = [layer(x, graph["edge_index"]) for layer in (fg.accelerate(copy.deepcopy(stock)), stock)]
    assert {entry.backend for entry in log} == {"reference"}
    torch.testing.assert_close(*outs, rtol=0.05, atol=0.1)


def test_dropout_is_fused_and_seeded(graph):
    layer = fg.accelerate(Custom(lambda layer, x_j, **_: F.dropout(x_j, 0.5, layer.training)))
    outs = []
    with fg.explain() as log:
        for seed in (1, 1, 2):
            torch.manual_seed(seed)
            outs.append(layer(**graph))
    assert [entry.fused for entry in log] == [True] * 3
    assert torch.equal(outs[0], outs[1])
    assert not torch.equal(outs[0], outs[2])


def test_copies_stay_fused_and_independent(graph):
    stock = Custom(gated)
    fused = fg.accelerate(fg.accelerate(copy.deepcopy(stock)))
    fused(**graph)
    copies = [copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)), copy.copy(fused)]
    fused.temperature = 9.0
    for layer in copies:
        assert not compare(stock, graph, layer)


def test_hooks_explain_mode_compile_and_restore(graph):
    stock = Custom(gated)
    fused = fg.accelerate(copy.deepcopy(stock))
    hooks = [layer.register_message_forward_hook(lambda layer, args, out: out * 2) for layer in (stock, fused)]
    assert "hook" in compare(stock, graph, fused)
    for hook in hooks:
        hook.remove()
    for layer in (stock, fused):
        layer.explain, layer._edge_mask = True, torch.linspace(-1, 1, EDGES)
    with fg.explain() as log:
        torch.testing.assert_close(fused(**graph), stock(**graph))
    assert log[0].reason == "the layer is in explain mode"
    stock.explain = fused.explain = False
    assert not compare(stock, graph, fused)
    torch.testing.assert_close(torch.compile(fused, fullgraph=True, backend="aot_eager")(**graph), stock(**graph))
    with fg.explain() as log:
        torch.testing.assert_close(fg.restore(fused)(**graph), stock(**graph))
    assert not log
    assert not fused._forward_pre_hooks


def test_a_bad_index_gets_pygs_error(graph):
    with pytest.raises(IndexError, match="edge_index"):
        fg.accelerate(Custom(plain))(graph["x"], graph["edge_index"] + 5)


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_function_inside_a_message(graph):
    swish = torch.compile(lambda x: x * x.sigmoid(), backend="aot_eager")
    compare(Custom(lambda layer, x_i, x_j, **_: swish(x_j - x_i) * x_j), graph)


@pytest.mark.needs_c
@pytest.mark.parametrize(("others", "edges", "fuses"), [(16, 300, True), (400, 300, False), (400, 20000, True)])
def test_a_toy_graph_is_fused_only_in_a_small_model(graph, others, edges, fuses):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.others = Custom(lambda layer, x_i, x_j, **_: x_j * x_i), nn.Linear(others, others)

        def forward(self, *given):
            return self.layer(*given)

    stock, given = Model(), (graph | {"edge_index": torch.randint(NODES, (2, edges))}).values()
    with fg.explain() as log:
        torch.testing.assert_close(fg.accelerate(copy.deepcopy(stock))(*given), stock(*given))
    assert [entry.fused for entry in log] == [fuses]


@pytest.mark.needs_c
def test_a_light_message_on_a_small_graph_is_left_to_pyg(graph):
    light = Custom(lambda layer, x_i, x_j, **_: (x_j + x_i).relu())
    heavy = Custom(lambda layer, x_i, x_j, **_: layer.wide(x_j * x_i).tanh()[:, :WIDTH] * x_j)
    heavy.wide = nn.Linear(WIDTH, 128).double()
    small, large = (graph | {"edge_index": torch.randint(NODES, (2, edges))} for edges in (8000, 20000))
    fused = fg.accelerate(copy.deepcopy(light))
    reasons = [compare(light, each, fused) for each in (graph, small, large)]
    assert reasons == ["", 'torch is faster on 8000 edges; prefer="memory" fuses them too', ""]
    assert not compare(light, small, fg.accelerate(copy.deepcopy(light), prefer="memory"))
    assert not compare(heavy, small)

    fresh = fg.accelerate(copy.deepcopy(light))
    gradients = [
        torch.autograd.grad(checkpoint(each, *small.values(), use_reentrant=False).sum(), graph["x"])
        for each in (fresh, light)
    ]
    torch.testing.assert_close(*gradients)
