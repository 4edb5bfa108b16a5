import copy
import pickle

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.data import Data
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.loader import DataLoader

import fusedgnn as fg
from tests.layer_cases import LAYERS, assert_fused, assert_same, build, random_edges

NODES = {"paper": 11, "author": 8}
RELATIONS = [("paper", "cites", "paper"), ("author", "writes", "paper"), ("paper", "by", "author")]


def accelerated_copy(model):
    return fg.accelerate(copy.deepcopy(model))


@pytest.mark.parametrize("name", LAYERS)
def test_conversion_keeps_everything_and_can_be_undone(name):
    layer, x, index = build(pyg, name), torch.randn(11, 5), random_edges()
    parameters, values, before = list(layer.parameters()), copy.deepcopy(layer.state_dict()), layer(x, index)
    optimiser, calls = torch.optim.SGD(parameters, lr=0.1), []
    hook = layer.register_forward_hook(lambda *_: calls.append(1))
    generator = torch.get_rng_state()

    assert fg.accelerate(fg.accelerate(layer)) is layer
    assert type(layer) is getattr(fg.nn, name)
    assert list(map(id, layer.parameters())) == list(map(id, parameters))
    assert torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close(layer.state_dict(), values, rtol=0, atol=0)
    with fg.explain() as log:
        out = layer(x, index)
    assert_fused(log)
    assert calls == [1]
    torch.testing.assert_close(out, before)
    out.sum().backward()
    optimiser.step()
    after = layer(x, index)
    assert after.sum() < before.sum()

    hook.remove()
    assert fg.restore(layer) is layer
    assert b"fusedgnn" not in pickle.dumps(layer)
    with fg.explain() as log:
        torch.testing.assert_close(layer(x, index), after)
        build(pyg, name)(x, index)
    assert not log


@pytest.mark.filterwarnings("ignore")
def test_a_restored_layer_can_be_scripted():
    layer, x, index = fg.nn.GCNConv(5, 3), torch.randn(11, 5), random_edges()
    expected = layer(x, index)
    torch.testing.assert_close(torch.jit.script(fg.restore(layer))(x, index), expected)


def test_only_modules_are_accepted():
    with pytest.raises(ValueError, match="Module"):
        fg.accelerate([pyg.GCNConv(5, 3)])


@pytest.mark.parametrize(
    ("model", "options"),
    [(pyg.GCN, {}), (pyg.GraphSAGE, {"jk": "cat"}), (pyg.GIN, {}), (pyg.GAT, {"heads": 2}), (pyg.GAT, {"v2": True})],
)
def test_stock_models(model, options):
    stock, x, index = model(5, 8, 3, 4, **options).double(), torch.randn(11, 5).double(), random_edges()
    fused = pickle.loads(pickle.dumps(accelerated_copy(stock)))
    assert_same(fused, stock, lambda each: each(x, index))


class Encoder(torch.nn.Module):
    def __init__(self, inputs=-1, attends=True):
        super().__init__()
        self.first = pyg.SAGEConv((inputs, inputs), 4)
        self.second = pyg.GATConv((4, 4), 3, add_self_loops=False) if attends else pyg.GraphConv(4, 3)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index)


@pytest.mark.parametrize("kind", ["before to_hetero", "after to_hetero", "HeteroConv", "with bases"])
def test_heterogeneous_models(kind):
    x = {name: torch.randn(count, 5).double() for name, count in NODES.items()}
    edges = {relation: random_edges(NODES[relation[0]], NODES[relation[2]]) for relation in RELATIONS}

    def model(convert):
        torch.manual_seed(1)
        if kind == "HeteroConv":
            made = convert(pyg.HeteroConv({relation: pyg.SAGEConv(-1, 3) for relation in RELATIONS}))
        elif kind == "with bases":
            made = pyg.to_hetero_with_bases(convert(Encoder(5, attends=False)), (list(NODES), RELATIONS), num_bases=2)
        elif kind == "after to_hetero":
            made = convert(pyg.to_hetero(Encoder(), (list(NODES), RELATIONS)))
        else:
            made = pyg.to_hetero(convert(Encoder()), (list(NODES), RELATIONS))
        made.double()(x, edges)
        return made

    fused, stock = model(fg.accelerate), model(lambda made: made)
    if kind == "with bases":
        with fg.explain() as log:
            torch.testing.assert_close(fused(x, edges), stock(x, edges))
        assert {entry.backend for entry in log} == {"pyg"}
    else:
        assert_same(fused, stock, lambda each: list(each(x, edges).values()))


@pytest.mark.parametrize("model", [pyg.GCN, pyg.GAT])
def test_explainers(model):
    stock, x, index = model(5, 8, 2, 3).double(), torch.randn(11, 5).double(), random_edges()
    fused = accelerated_copy(stock)

    def mask(each):
        torch.manual_seed(1)
        task = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
        explainer = Explainer(each, GNNExplainer(epochs=3), "model", task, edge_mask_type="object")
        return explainer(x, index, index=2).edge_mask

    with fg.explain() as log:
        torch.testing.assert_close(mask(fused), mask(stock))
    assert any("explain mode" in entry.reason for entry in log)
    assert_same(fused, stock, lambda each: each(x, index))
    # An explainer leaves methods on the layers, which a conversion must not carry into the other class.
    torch.testing.assert_close(mask(fg.restore(fused)), mask(fg.accelerate(stock)))


def test_distributed_data_parallel(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    stock, x, index = pyg.GAT(5, 8, 2, 3, heads=2), torch.randn(11, 5), random_edges()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        fused = torch.nn.parallel.DistributedDataParallel(accelerated_copy(stock))
        with fg.explain() as log:
            for model in (fused, stock, fused, stock):
                model(x, index).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_fused(log)
    torch.testing.assert_close(
        *([p.grad for p in model.parameters()] for model in (fused, stock)), atol=1e-4, rtol=1e-4
    )


class Smoothed(torch.utils.data.Dataset):
    """Runs a layer inside the loader's workers."""

    def __init__(self, layer, graph):
        self.layer, self.graph = layer, graph

    def __len__(self):
        return 2

    @torch.no_grad()
    def __getitem__(self, _):
        return Data(x=self.layer(self.graph.x, self.graph.edge_index), edge_index=self.graph.edge_index)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_data_loader_workers():
    stock, graph = pyg.GCNConv(16, 16), Data(torch.randn(500, 16), torch.randint(500, (2, 9000)))
    dataset = Smoothed(accelerated_copy(stock), graph)
    expected = stock(graph.x, graph.edge_index)
    torch.testing.assert_close(dataset[0].x, expected)
    (batch,) = DataLoader(dataset, batch_size=2, num_workers=1, timeout=60)
    torch.testing.assert_close(batch.x, expected.repeat(2, 1))
