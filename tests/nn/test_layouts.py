"""Traced layers whose edges are not the first dimension, and layers from research papers, against stock."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.utils import scatter, softmax

import fusedgnn as fg
from benchmarks import research_layers
from tests.nn.test_traced import compare
from tests.slow import slow_except

BATCH, NODES, EDGES, WIDTH = 3, 14, 50, 8
UNCOMPILED = {"the reference back end was chosen"}


def reasons(stock, arguments):
    """Why parts were left to torch. Programs are interpreted, which spares their compilation."""
    with fg.backend("reference"):
        return "; ".join(set(compare(stock, arguments, calls=1).split("; ")) - UNCOMPILED)


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


class Layer(pyg.MessagePassing):
    def __init__(self, function, aggr="sum", node_dim=-2):
        super().__init__(aggr, node_dim=node_dim)
        self.function, self.lin, self.norm = function, nn.Linear(2 * WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.double()

    def forward(self, x, edge_index, w, e):
        return self.propagate(edge_index, x=x, w=w, e=e)

    def message(self, x_i, x_j, w, e, index, size_i):
        return self.function(self, a=x_i, b=x_j, w=w, e=e, index=index, count=size_i)


def arguments(*batch, nodes=NODES, edges=EDGES):
    x, e = random(*batch, nodes, WIDTH), random(*batch, edges, WIDTH)
    return {"x": x, "edge_index": torch.randint(nodes - 1, (2, edges)), "w": random(edges), "e": e}


def attention(layer, a, b, index, count, **_):
    heads = (*a.shape[:-1], 2, -1)
    weights = softmax((a.view(heads) * b.view(heads)).sum(-1), index, num_nodes=count, dim=-2)
    return (weights[..., None] * b.unflatten(-1, (2, 4))).flatten(-2)


def keeping(layer, a, b, **_):
    layer.kept = (a * b).sum(-1, keepdim=True).sigmoid_()
    return layer.kept * b


BATCHED = {
    "weights": lambda layer, b, w, **_: w.view(-1, 1) * b + w[None, :, None],
    "edge features": lambda layer, b, e, **_: (b + e).relu() * layer.lin.bias.view(1, 1, -1),
    "network": lambda layer, a, b, **_: layer.norm(layer.lin(torch.cat([a, b - a], dim=-1)).tanh()),
    "attention": attention,
    "over the batch": lambda layer, a, b, **_: (a * b).softmax(0) * b.mean(0) + a[1:2].amax(0) + (a - b)[-1, ..., 1:2],
    "edges first": lambda layer, a, b, **_: F.glu(torch.cat([a, b], 2).transpose(0, -2)).movedim(0, -2),
    "several results": lambda layer, a, b, **_: (a * b).max(-1, keepdim=True).values * sum(b.unbind(0)),
    "kept": keeping,
}
UNBATCHED = {
    "stack": lambda layer, a, b, e, **_: torch.stack([a, a * b, e]).sum(0) + torch.stack([a, b], dim=0).amax(0),
    "transposed": lambda layer, a, b, w, **_: (b.t() * w).T,
    "a new batch": lambda layer, a, b, **_: (b.unsqueeze(0) * layer.lin.weight[:3, None, :WIDTH]).tanh().mean(0),
    "expanded": lambda layer, a, b, **_: (b.expand(2, -1, -1) * a[None]).permute(1, 0, 2).flatten(1),
}


@pytest.mark.parametrize("name", BATCHED)
def test_a_leading_batch_axis(name):
    assert not reasons(Layer(BATCHED[name]), arguments(BATCH))


@pytest.mark.parametrize("name", BATCHED)
@pytest.mark.parametrize(("batch", "nodes", "edges"), [(8, 8, 8), (2, 2, 4), (2, 5, 1), (3, 8, 0), (5, 3, 2)])
def test_sizes_that_coincide_give_pygs_answer(name, batch, nodes, edges):
    if name != "attention" or edges:  # whose view is ambiguous without edges
        reasons(Layer(BATCHED[name]), arguments(batch, nodes=nodes, edges=edges))


@pytest.mark.parametrize("aggr", ["mean", "max", "std", "softmax", ["sum", "min"]])
def test_aggregators_over_two_batch_axes(aggr):
    assert not reasons(Layer(attention, aggr), arguments(2, BATCH))


@pytest.mark.parametrize("name", UNBATCHED)
def test_a_message_may_move_its_edges(name):
    assert not reasons(Layer(UNBATCHED[name]), arguments())


def test_nodes_as_the_last_dimension():
    given = {**arguments(), "x": random(WIDTH, NODES)}
    assert not reasons(Layer(lambda layer, b, w, **_: b * w, node_dim=1), given)
    assert not reasons(pyg.SimpleConv(node_dim=-1), {"x": given["x"], "edge_index": given["edge_index"]})


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, b, **_: b - b.mean(1, keepdim=True),
        lambda layer, b, **_: b - b.mean((0, 1)),
        lambda layer, b, **_: b.view(EDGES, BATCH, WIDTH).transpose(0, 1),
        lambda layer, b, **_: b.flatten(0, 1).view(BATCH, EDGES, WIDTH),
        lambda layer, b, **_: b.flip(1),
        lambda layer, b, **_: b.roll(1),
        lambda layer, b, **_: b * b[:, :1],
        lambda layer, b, **_: F.normalize(b),
        lambda layer, b, **_: F.layer_norm(b, [EDGES, WIDTH]),
    ],
)
def test_what_mixes_batched_edges_is_left_to_torch(function):
    assert reasons(Layer(function), arguments(BATCH))


def test_a_real_operand_per_edge_meets_one_member_of_the_batch():
    assert not reasons(Layer(lambda layer, b, w, **_: b * (b[0, :, :1] * w).sum(1, keepdim=True)), arguments(BATCH))


def test_a_batched_dropout_keeps_its_mask_when_the_layer_falls_back():
    def message(layer, b, **_):
        layer.kept = F.dropout(torch.ones_like(b))
        return layer.kept.cumsum(0)

    layer, given = fg.accelerate(Layer(message)), arguments(BATCH)
    with fg.backend("reference"):
        out = layer(**given)
    assert set(layer.kept.unique().tolist()) == {0, 2}
    torch.testing.assert_close(out, scatter(layer.kept.cumsum(0), given["edge_index"][1], 1, NODES))


def research_case(stock, width=20):
    edge_index = torch.randint(NODES - 2, (2, EDGES))
    return stock.double(), research_layers.inputs(stock, width, NODES, edge_index, torch.float64)


@pytest.mark.parametrize("name", research_layers.LAYERS)
def test_research_layers_are_traced_whole(name):
    assert not reasons(*research_case(research_layers.LAYERS[name](20)))


@pytest.mark.parametrize("name", slow_except(research_layers.LAYERS, "NBFNet, sum"))
def test_research_layers_on_kernels(name):
    assert not compare(*research_case(research_layers.LAYERS[name](20)), calls=1)


@pytest.mark.parametrize("aggregate", ["mean", "max", "min"])
def test_a_boundary_shares_the_gradient_with_the_messages_that_it_ties(aggregate):
    stock, given = research_case(research_layers.NBFNet(20, "transe", aggregate))
    stock.relation.weight.data.zero_(), stock.relation.bias.data.zero_()
    given |= {name: given[name].detach().sign().requires_grad_() for name in ("states", "boundary")}
    assert not reasons(stock, given)


class Appending(pyg.MessagePassing):
    def __init__(self, order, last=lambda messages: messages):
        super().__init__()
        self.order, self.last = order, last

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_j, x):
        self.kept = torch.cat([x_j, x]).sin()
        return self.last(self.kept)

    def aggregate(self, inputs, index, dim_size):
        return inputs.new_zeros(dim_size, WIDTH).index_add_(0, torch.cat([index, self.order]), inputs)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (Appending(torch.arange(NODES)), ""),
        (Appending(torch.arange(NODES), lambda m: m * torch.arange(EDGES + NODES)[:, None]), ""),
        (Appending(torch.arange(NODES).flip(0)), "other nodes than their own"),
        (Appending(torch.arange(NODES), lambda m: m - m.mean(0)), "mixes edges"),
        (Appending(torch.arange(NODES), lambda m: F.batch_norm(m, None, None, training=True)), "batch_norm"),
    ],
)
def test_rows_appended_to_the_edges(layer, reason):
    given = arguments()
    found = reasons(layer, {"x": given["x"], "edge_index": given["edge_index"]})
    assert reason in found
    assert bool(found) == bool(reason)
