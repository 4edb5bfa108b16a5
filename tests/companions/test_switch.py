"""PyG's own loaders, transforms, layers and models, with the switch on."""

import importlib.util
import sys

import pytest
import torch
import torch_geometric.nn as pyg
import torch_geometric.transforms as T
import torch_geometric.typing as flags
from torch_geometric import loader
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NeighborSampler
from torch_geometric.utils import dropout_path, subgraph, to_undirected

import fusedgnn as fg
from fusedgnn import companions, sampling
from tests.sampling.test_searches import brute_force


def graph(nodes=40):
    edge_index = to_undirected(torch.randint(nodes, (2, 3 * nodes)))
    edge_index = edge_index[:, torch.randperm(edge_index.shape[1])]
    return Data(torch.randn(nodes, 4), edge_index, edge_index.t().clone(), ids=torch.arange(nodes))


def pairs(edge_index):
    return sorted(edge_index.t().tolist())


def test_the_switch_leaves_installed_packages_alone_and_can_be_undone():
    installed = {name: importlib.util.find_spec(name) for name in ("torch_scatter", "torch_cluster")}
    owners = (flags, NeighborSampler, loader.ClusterData, loader.graph_saint)
    before = [dict(vars(owner)) for owner in owners]
    companions.enable()
    try:
        from torch_cluster.knn import knn_graph
        from torch_scatter.composite import scatter_softmax

        assert scatter_softmax.__module__.startswith("fusedgnn") == (installed["torch_scatter"] is None)
        assert (knn_graph is sampling.knn_graph) == (installed["torch_cluster"] is None)
        assert eval("flags.WITH_TORCH_SPARSE and flags.WITH_PYG_LIB", {"flags": flags, "__name__": "__main__"})
        assert isinstance(T.ToSparseTensor()(graph()).adj_t, torch.Tensor) != before[0]["WITH_TORCH_SPARSE"]
    finally:
        companions.disable()
    assert [dict(vars(owner)) for owner in owners] == before
    assert all(spec or name not in sys.modules for name, spec in installed.items())


@pytest.mark.usefixtures("switched")
class TestSwitchedOn:
    def test_searches(self):
        x, y, batch = torch.rand(30, 3), torch.rand(30, 3), torch.arange(3).repeat_interleave(10)
        assert torch.equal(pyg.knn(x, y, 3, batch, batch), brute_force(x, y, 3, None, batch, batch))
        assert torch.equal(pyg.nearest(y, x, batch, batch), brute_force(x, y, 1, None, batch, batch)[1])
        assert torch.equal(pyg.fps(x, batch, 0.3, False), sampling.fps(x, batch, 0.3, False))
        assert pairs(T.KNNGraph(4)(Data(pos=x)).edge_index.flip(0)) == pairs(brute_force(x, x, 4, loop=False))
        found = T.RadiusGraph(0.5, max_num_neighbors=3)(Data(pos=x)).edge_index
        assert torch.equal(found.flip(0), brute_force(x, x, 3, 0.5, loop=False))
        torch.testing.assert_close(pyg.knn_interpolate(y, x, x, batch, batch), y)
        assert pyg.voxel_grid(torch.tensor([0.0, 0.4, 2.1, 0.2]), 1.0, batch[7:11]).tolist() == [0, 0, 2, 3]
        assert pyg.graclus(torch.tensor([[0, 2], [2, 0]])).tolist() == [0, 1, 0]

    def test_a_traced_layer_searches_again(self):
        layer, x = pyg.DynamicEdgeConv(torch.nn.Linear(6, 2), k=3), torch.rand(15, 3)
        expected = pyg.EdgeConv.forward(layer, x, brute_force(x, x, 3).flip(0))
        torch.testing.assert_close(layer(x), expected)
        traced, batch = torch.jit.trace(layer, (x[:9], torch.arange(9) // 5)), torch.arange(15) // 4
        expected = pyg.EdgeConv.forward(layer, x, brute_force(x, x, 3, None, batch, batch).flip(0))
        torch.testing.assert_close(traced(x, batch), expected)
        with pytest.raises(ValueError, match="must be sorted"):
            pyg.knn_graph(x, 2, batch.flip(0))
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):  # for torch 2.8
            compiled = torch.compile(pyg.radius_graph, backend="eager", fullgraph=True)(x, 0.5, batch)
        assert torch.equal(compiled.flip(0), brute_force(x, x, 32, 0.5, batch, batch, loop=False))

    def test_walks_and_triplets_reach_the_models(self):
        data = graph()
        walks = pyg.Node2Vec(data.edge_index, 4, 5, 2, p=0.5, q=2).pos_sample(data.edge_index[0])
        assert {*map(tuple, walks.tolist())} <= {*map(tuple, pairs(data.edge_index))}
        assert 0 < dropout_path(data.edge_index)[1].sum() < data.num_edges
        model, z, pos = pyg.models.GNNFF(4, 4, 1).eval(), torch.randint(1, 9, (8,)), torch.rand(8, 3)
        torch.testing.assert_close(model(z.flip(0), pos.flip(0)).flip(0), model(z, pos))

    @pytest.mark.parametrize("options", [{}, {"disjoint": True}, {"subgraph_type": "induced"}, {"num_workers": 1}])
    def test_full_neighbourhoods_give_the_full_graphs_output(self, options):
        data, model = graph(), pyg.GraphSAGE(4, 4, 2)
        for batch in loader.NeighborLoader(data, [-1, -1], batch_size=16, shuffle=True, **options):
            assert torch.equal(batch.n_id[batch.edge_index].t(), batch.edge_attr)
            expected = model(data.x, data.edge_index)[batch.input_id]
            torch.testing.assert_close(model(batch.x, batch.edge_index)[: batch.batch_size], expected)

    def test_links_get_the_latest_edges_up_to_their_time(self):
        data, kind, back = HeteroData(), ("user", "buys", "item"), ("item", "rev_buys", "user")
        data["user"].num_nodes, data["item"].num_nodes = 5, 8
        links, times = torch.stack([torch.randint(5, (50,)), torch.randint(8, (50,))]), torch.randperm(50)
        data[kind].edge_index, data[kind].time = links, times
        options = {"edge_label_time": times - 1, "time_attr": "time", "temporal_strategy": "last", "batch_size": 50}
        [batch] = loader.LinkNeighborLoader(T.ToUndirected(merge=False)(data), [2], (kind, links), **options)
        for link, ends in enumerate(batch[kind].edge_label_index.t()):
            for side, incoming in enumerate((back, kind)):
                earlier = times[(links[side] == links[side, link]) & (times < times[link])]
                drawn = batch[incoming].time[batch[incoming].edge_index[1] == ends[side]]
                assert sorted(drawn.tolist()) == sorted(earlier.tolist())[-2:]

    @pytest.mark.parametrize("kind", ["Node", "Edge", "RandomWalk", "Cluster", "Cluster without METIS"])
    def test_subgraph_loaders_give_induced_subgraphs(self, kind, monkeypatch):
        data = graph()
        if kind.endswith("METIS"):
            monkeypatch.setattr("fusedgnn.companions.samplers.find_spec", lambda name: None)
        if kind.startswith("Cluster"):
            batches = list(loader.ClusterLoader(loader.ClusterData(data, 4, log=False), batch_size=2))
            assert sorted(torch.cat([batch.ids for batch in batches]).tolist()) == data.ids.tolist()
        else:
            options = {"num_steps": 3, "sample_coverage": 2, "log": False}
            options |= {"walk_length": 2} if kind == "RandomWalk" else {}
            batches = list(getattr(loader, f"GraphSAINT{kind}Sampler")(data, 8, **options))
        assert all(1 < batch.num_nodes < data.num_nodes for batch in batches)
        for batch in batches:
            assert torch.equal(batch.ids[batch.edge_index].t(), batch.edge_attr)
            assert pairs(batch.edge_attr.t()) == pairs(subgraph(batch.ids, data.edge_index, num_nodes=40)[0])


def test_pygs_inference_takes_our_loader():
    data, model = graph(), fg.accelerate(pyg.GraphSAGE(4, 4, 2)).eval()
    found = model.inference(sampling.NeighborLoader(data, [-1], batch_size=16, filter_per_worker=False))
    torch.testing.assert_close(found, model(data.x, data.edge_index))
