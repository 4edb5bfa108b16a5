import pytest
import torch
from torch_geometric.nn import MLP
from torch_geometric.nn.models import GCN
from torch_geometric.utils import coalesce, degree

import fusedgnn as fg


@pytest.mark.parametrize(
    ("name", "nodes", "edges"),
    [
        ("rmat:scale=10,edge_factor=8", 1024, None),
        ("erdos-renyi:nodes=1e3,edges=20_000", 1000, 20_000),
        ("communities:nodes=1050,edges=20000,community_size=100", 1050, 20_000),
        ("demo:features=3", 4000, 48_000),
    ],
)
def test_graphs_are_seeded_simple_symmetric_and_sorted(name, nodes, edges):
    data = fg.load(name)
    assert (data.num_nodes, data.num_edges, data.name) == (nodes, edges or data.num_edges, name)
    assert data.validate()
    assert data.is_undirected()
    assert not data.has_self_loops()
    assert torch.equal(data.edge_index, coalesce(data.edge_index))
    assert torch.equal(data.edge_index, fg.load(f"{name},seed=0").edge_index)
    assert not torch.equal(data.edge_index, fg.load(f"{name},seed=1").edge_index)


@pytest.mark.parametrize(
    ("name", "edges"),
    [
        ("erdos-renyi:nodes=30,edges=870", 870),
        ("erdos-renyi:nodes=1,edges=0", 0),
        ("communities:nodes=40,edges=360,community_size=10,inside=1", 360),
        ("communities:nodes=40,edges=1200,community_size=10,inside=0", 1200),
        ("rmat:scale=0", 0),
    ],
)
def test_complete_and_empty_graphs(name, edges):
    assert fg.load(name).num_edges == edges


def test_rmat_follows_graph500():
    scale, draws = 12, 2**12
    data = fg.load(f"graph500:scale={scale},edge_factor=1")
    assert torch.equal(data.edge_index, fg.load(f"Kronecker:scale={scale},edge-factor=1").edge_index)
    chance = torch.ones(1, 1)
    for _ in range(scale - 1):
        chance = torch.kron(chance, torch.tensor([[0.57, 0.19], [0.19, 0.05]]))
    hub = torch.kron(chance[0], torch.tensor([0.57, 0.19]))[1:]
    expected = (1 - (1 - 2 * hub.double()) ** draws).sum()
    assert abs(degree(data.edge_index[0]).max() - expected) < 3 * expected.sqrt()


def test_communities_are_hidden_and_degrees_heavy_tailed():
    data = fg.load("communities:nodes=12000,edges=300000,community_size=3000,features=1,classes=4")
    source, target = data.edge_index
    assert data.y.bincount().tolist() == [3000] * 4
    assert (data.y[source] == data.y[target]).sum() == 255_000
    assert (data.y[1:] == data.y[:-1]).float().mean() < 0.3
    degrees = degree(source)
    assert degrees.max() > 20 * degrees.median()
    assert (data.train_mask.int() + data.val_mask + data.test_mask == 1).all()


def test_on_the_demo_a_gcn_clearly_beats_an_mlp():
    data = fg.load("demo")

    def accuracy(model, *inputs):
        optimiser = torch.optim.Adam(model.parameters(), lr=0.02, weight_decay=5e-4)
        for _ in range(30):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(*inputs)[data.train_mask], data.y[data.train_mask]).backward()
            optimiser.step()
        return (model(*inputs).argmax(1) == data.y)[data.test_mask].float().mean()

    torch.manual_seed(0)
    assert 0.85 < accuracy(GCN(64, 16, 2, 8, cached=True), data.x, data.edge_index) < 0.97
    assert accuracy(MLP([64, 16, 8]), data.x) < 0.5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("rmat:size=3", "unknown parameter 'size'.*scale, edge_factor, seed"),
        *((f"rmat:scale={value}", "scale must be") for value in ("", "x", "1.5", "-1", "nan", "1e999999", "31")),
        ("rmat:seed=1,seed=2", "twice"),
        ("erdos-renyi", "give nodes and edges"),
        ("erdos-renyi:nodes=3,edges=8", "room for at most 6"),
        ("erdos-renyi:nodes=3,edges=3", "even"),
        ("erdos-renyi:nodes=1e12,edges=2", "nodes must be"),
        ("erdos-renyi:nodes=1e9,edges=1e15", "memory"),
        ("communities:nodes=100,edges=200", "do not fit between"),
        ("demo:inside=2", "inside must be"),
        ("demo:community_size=0", "at least 1"),
    ],
)
def test_bad_parameters(name, message):
    with pytest.raises(ValueError, match=message):
        fg.load(name)
