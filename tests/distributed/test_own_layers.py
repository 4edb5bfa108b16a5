"""Layers that `fusedgnn.nn` does not have, on two ranks against stock PyG on the whole graph in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as pyg
from torch_geometric.utils import softmax

import fusedgnn as fg
from fusedgnn.distributed import ShardGraph, replicate, sum_gradients
from tests.distributed.launcher import on_ranks

NODES, EDGES, WIDTH = 30, 200, 4


class EdgeNetwork(pyg.MessagePassing):
    def __init__(self, aggr="mean", norm=nn.Identity):
        super().__init__(aggr=aggr)
        self.network = nn.Sequential(nn.Linear(2 * WIDTH + 2, 8), norm(8), nn.SiLU(), nn.Linear(8, WIDTH))

    def forward(self, x, edge_index, edge_attr):
        return self.propagate(edge_index, x=x, edge_attr=edge_attr)

    def message(self, x_i, x_j, edge_attr):
        return self.network(torch.cat([x_i, x_j - x_i, edge_attr], dim=-1))

    def update(self, total, x):
        return total + x


class Attending(pyg.MessagePassing):
    def forward(self, x, edge_index, edge_attr):
        return self.propagate(edge_index, x=x * self.scale, share=self.edge_updater(edge_index, x=x))

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(WIDTH))

    def edge_update(self, x_i, x_j, index, size_i):
        return softmax((x_i * x_j).sum(-1, keepdim=True), index, num_nodes=size_i)

    def message(self, x_j, share):
        return share * x_j


LAYERS = {
    "edge network": (EdgeNetwork, True),
    "max": (lambda: EdgeNetwork("max"), True),
    "attention": (Attending, True),
    "gated": (lambda: pyg.ResGatedGraphConv(WIDTH, WIDTH, edge_dim=2), True),
    "batch norm over edges": (lambda: EdgeNetwork(norm=nn.BatchNorm1d), None),
    "median": (lambda: EdgeNetwork("median"), None),
}


def whole_graph():
    torch.manual_seed(0)
    return torch.randn(NODES, WIDTH).double(), torch.randint(NODES, (2, EDGES)), torch.randn(EDGES, 2).double()


def compare_with_the_whole_graph(rank, names):
    x, edge_index, edge_attr = whole_graph()
    for name, owners in [*((name, torch.arange(NODES) % 3 // 2) for name in names), (names[0], torch.zeros(NODES))]:
        nodes, edges = (owners == rank).nonzero()[:, 0], owners[edge_index[1]] == rank
        make, is_fused = LAYERS[name]
        oracle = make().double()
        layer, graph = replicate(fg.accelerate(copy.deepcopy(oracle))), ShardGraph(nodes, edge_index[:, edges])
        whole, own = x.clone().requires_grad_(), x[nodes].requires_grad_()
        expected = oracle(whole, edge_index, edge_attr)
        with fg.explain() as log:
            out = layer(own, graph, edge_attr[edges])
        assert not (is_fused and len(nodes)) or {entry.fused for entry in log} == {True}, name
        expected.square().sum().backward()
        out.square().sum().backward()
        sum_gradients(layer)
        found = out, own.grad, [each.grad for each in layer.parameters()]
        torch.testing.assert_close(found, (expected[nodes], whole.grad[nodes], [p.grad for p in oracle.parameters()]))
    torch.testing.assert_close(layer(x, edge_index, edge_attr), expected)  # it still takes plain edges


@pytest.mark.filterwarnings("ignore:nothing in")
def test_any_layer_matches_the_whole_graph():
    on_ranks(2, compare_with_the_whole_graph, list(LAYERS))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (pyg.SGConv(WIDTH, 2), "SGConv reads edge_index outside propagate"),
        (pyg.AGNNConv(), "AGNNConv reads edge_index outside propagate"),
        (pyg.SimpleConv(flow="target_to_source"), "reversed flow"),
    ],
)
def test_a_layer_that_needs_other_ranks_edges_is_refused(layer, message):
    x, edge_index, _ = whole_graph()
    with pytest.raises(ValueError, match=message):
        replicate(layer)(x.float(), ShardGraph(torch.arange(NODES), edge_index))
    assert "propagate" not in vars(layer)


def replicate_different_layers(rank):
    with pytest.raises(ValueError, match="models differ: aggr of the layer is mean on rank 0, but max on rank 1"):
        replicate(EdgeNetwork(["mean", "max"][rank]))
    with pytest.raises(ValueError, match="is SAGEConv on rank 0, but fusedgnn's SAGEConv on rank 1"):
        replicate([pyg, fg.nn][rank].SAGEConv(2, 2))


def test_ranks_with_different_layers_stop():
    on_ranks(2, replicate_different_layers)


POOLS = {
    "mean": lambda x: pyg.global_mean_pool(x, None),
    "scatter_add": lambda x: pyg.global_add_pool(x, torch.zeros(len(x), dtype=torch.long)),
    "max": lambda x: x.max(dim=0).values,
    "softmax": lambda x: x.softmax(0),
}


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.conv, self.pool = fg.nn.GCNConv(WIDTH, WIDTH), pool

    def forward(self, x, graph):
        return self.pool(self.conv(x, graph))


def pool_and_drop(rank):
    torch.manual_seed(0)
    own, x = torch.arange(10) + 10 * rank, torch.randn(10, WIDTH)
    graph = ShardGraph(own, torch.stack([(own + 3) % 20, own]))
    for name, pool in POOLS.items():
        with pytest.raises(ValueError, match=f"Pooled pools over its nodes, with {name}"):
            replicate(fg.accelerate(Pooled(pool)))(x, graph)
    whole = replicate(fg.accelerate(Pooled(lambda x: graph.lookup(x.softmax(1), torch.arange(20)).mean(0))))
    with fg.explain() as log:
        pooled = whole(x, graph).detach()
    assert {entry.fused for entry in log} == {True}
    parts = replicate(nn.Sequential(nn.Dropout()))
    dropping, ones = replicate(Pooled(nn.functional.dropout)), torch.ones(100, requires_grad=True)
    torch.manual_seed(0)
    masks = dropping(x, graph) == 0, checkpoint(parts[0], ones, use_reentrant=True)
    masks[1].sum().backward()
    assert torch.equal(ones.grad, masks[1])
    return (pooled, torch.rand(3)), [mask.detach() for mask in masks]


def test_pooling_sees_all_ranks_or_is_refused_and_masks_differ():
    first, second = on_ranks(2, pool_and_drop)
    torch.testing.assert_close(first[0], second[0])
    assert not any(map(torch.equal, first[1], second[1]))
