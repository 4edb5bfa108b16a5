import itertools
import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch_geometric
from scipy.stats import chisquare
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import coalesce, k_hop_subgraph, subgraph

from fusedgnn.sampling import NeighborLoader


def random_data(seed=0, nodes=40, edges=170):
    """Unsorted, with repeated edges, self-loops and nodes that no edge enters."""
    torch.manual_seed(seed)
    edge_index = torch.stack([torch.randint(nodes, (edges,)), torch.randint(nodes - 4, (edges,))])
    return Data(x=torch.randn(nodes, 3), edge_index=edge_index, edge_weight=torch.rand(edges) + 0.1)


def pairs(edge_index):
    return [tuple(edge) for edge in edge_index.t().tolist()]


def first_batch(data, num_neighbors, seeds, **options):
    return next(iter(NeighborLoader(data, num_neighbors, seeds, batch_size=len(seeds), **options)))


@pytest.mark.parametrize("fanouts", [[2, 3], [-1, 1, 4], [0, 2], [100], []], ids=str)
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize("weight_attr", [None, "edge_weight"])
def test_each_hop_draws_its_fanout_for_the_nodes_of_the_hop_before(fanouts, replace, disjoint, weight_attr):
    data = random_data(len(fanouts))
    degree = data.edge_index[1].bincount(minlength=data.num_nodes)
    options = {"replace": replace, "disjoint": disjoint, "weight_attr": weight_attr}
    for batch in NeighborLoader(data, fanouts, batch_size=9, shuffle=True, **options):
        assert torch.equal(batch.n_id[: batch.batch_size], batch.input_id)
        assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
        assert torch.equal(batch.x, data.x[batch.n_id])
        assert torch.equal(batch.edge_weight, data.edge_weight[batch.e_id])
        assert ("batch" in batch) == disjoint
        trees = batch.batch if disjoint else torch.zeros_like(batch.n_id)
        assert len(set(pairs(torch.stack([trees, batch.n_id])))) == batch.num_nodes
        assert torch.equal(*trees[batch.edge_index])
        if not replace:
            assert len(set(pairs(torch.stack([batch.edge_index[1], batch.e_id])))) == batch.num_edges

        layers = torch.arange(batch.num_nodes).split(batch.num_sampled_nodes)
        hops = batch.edge_index.split(batch.num_sampled_edges, dim=1) if fanouts else []
        for fanout, (source, target), (frontier, reached) in zip(
            fanouts, hops, itertools.pairwise(layers), strict=True
        ):
            have = degree[batch.n_id[frontier]]
            wanted = have if fanout < 0 else fanout * (have > 0) if replace else have.clamp(max=fanout)
            assert torch.equal(target, frontier.repeat_interleave(wanted))
            assert set(reached.tolist()) <= set(source.tolist())


@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize("sort", [False, True])
def test_full_neighbourhoods_give_the_full_graphs_output(disjoint, sort):
    data = random_data().sort(sort_by_row=False) if sort else random_data()
    data.edge_index = data.edge_index.int()
    model = GraphSAGE(3, 8, num_layers=2).double()
    seeds = torch.tensor([7, 39, 7, 2])
    batch = first_batch(data, [-1, -1], seeds, disjoint=disjoint)
    reached = k_hop_subgraph(seeds, 2, data.edge_index.long(), num_nodes=40)[0]
    assert torch.equal(batch.n_id.unique(), reached)
    trimmed = model(
        batch.x.double(),
        batch.edge_index,
        num_sampled_nodes_per_hop=batch.num_sampled_nodes,
        num_sampled_edges_per_hop=batch.num_sampled_edges,
    )
    torch.testing.assert_close(trimmed[:4], model(data.x.double(), data.edge_index.long())[seeds])


@pytest.mark.parametrize("disjoint", [False, True])
def test_subgraph_types(disjoint):
    data = random_data()
    batches = []
    for subgraph_type in ("directional", "bidirectional", "induced"):
        torch.manual_seed(1)
        batches.append(first_batch(data, [2, 2], [3, 4, 5], subgraph_type=subgraph_type, disjoint=disjoint))
    drawn, both, induced = batches
    assert torch.equal(drawn.n_id, both.n_id)
    assert torch.equal(drawn.n_id, induced.n_id)
    assert "num_sampled_edges" not in both
    assert "num_sampled_edges" not in induced

    forward = set(pairs(drawn.edge_index))
    assert pairs(both.edge_index.flip(0)) == sorted(forward | set(pairs(drawn.edge_index.flip(0))))
    for edge, e_id in zip(pairs(both.edge_index), both.e_id, strict=True):
        assert data.edge_index[:, e_id].tolist() == both.n_id[list(edge if edge in forward else edge[::-1])].tolist()

    trees = [induced.n_id[induced.batch == tree] for tree in range(3)] if disjoint else [induced.n_id]
    inside = torch.cat([subgraph(nodes, data.edge_index, torch.arange(170), num_nodes=40)[1] for nodes in trees])
    assert sorted(induced.e_id.tolist()) == sorted(inside.tolist())
    assert torch.equal(induced.n_id[induced.edge_index], data.edge_index[:, induced.e_id])


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize(
    "weights",
    [None, [1, 2, 0, 3, 4], [30, 1, 0, 2, 3], [1e308, 1e308, 0, 1e-300, 3e-300]],
    ids=["uniform", "weighted", "skewed", "extreme"],
)
def test_draws_have_the_exact_distribution(replace, weights):
    star = Data(edge_index=torch.tensor([[1, 2, 3, 4, 5], [0] * 5]), num_nodes=6)
    if weights:
        star.edge_weight = torch.tensor(weights, dtype=torch.float64)
    rates = [Fraction(weight) for weight in weights or [1] * 5]
    chances = Counter()
    for edges in itertools.product(range(5), repeat=3) if replace else itertools.permutations(range(5), 3):
        left = [sum(rates) - (0 if replace else sum(rates[edge] for edge in edges[:turn])) for turn in range(3)]
        chances[tuple(sorted(edges))] += math.prod(rates[edge] for edge in edges) / math.prod(left)
    possible = [edges for edges, chance in chances.items() if float(chance) > 0]

    torch.manual_seed(0)
    trials = 200_000
    batch = first_batch(
        star,
        [3],
        torch.zeros(trials, dtype=torch.long),
        replace=replace,
        weight_attr="edge_weight" if weights else None,
    )
    seen = np.zeros((5, 5, 5))
    np.add.at(seen, tuple(np.sort(batch.e_id.view(trials, 3).numpy()).T), 1)
    assert sum(seen[edges] for edges in possible) == trials
    expected = [trials * float(chances[edges]) for edges in possible]
    assert chisquare([seen[edges] for edges in possible], expected).pvalue > 1e-4


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("fanout", [2, 5])
def test_edges_of_zero_weight_are_never_drawn(replace, fanout):
    edge_index = torch.tensor([[1, 2, 3, 2, 3, 0], [0, 0, 0, 1, 1, 1]])
    data = Data(edge_index=edge_index, edge_weight=torch.tensor([0, 1, 0, 0, 0, 0]), num_nodes=4)
    batch = first_batch(data, [fanout], [0, 1], weight_attr="edge_weight", replace=replace)
    assert batch.e_id.tolist() == [1] * (fanout if replace else 1)


def test_attributes_of_every_kind_are_sliced():
    data = random_data()
    data.y, data.names, data.n_id = np.arange(40), [f"node {i}" for i in range(40)], torch.arange(40) + 100
    data.edge_attr, data.title, data.num_nodes = torch.randn(170, 2), "a graph", 40
    batch, note = first_batch(data, [3], [1, 2], transform=lambda batch: (batch, "transformed"))
    nodes = (batch.n_id - 100).tolist()
    assert (batch.y.tolist(), batch.names) == (nodes, [f"node {i}" for i in nodes])
    assert torch.equal(batch.edge_attr, data.edge_attr[batch.e_id])
    assert (batch.title, batch.num_nodes, note) == ("a graph", len(nodes), "transformed")
    assert (data.num_nodes, len(data.x), "e_id" in data) == (40, 40, False)


def test_input_ids_are_positions_in_input_nodes():
    data = random_data()
    by_mask = NeighborLoader(data, [1], torch.arange(40) % 6 == 1, batch_size=3, drop_last=True)
    assert [batch.input_id.tolist() for batch in by_mask] == [[1, 7, 13], [19, 25, 31]]
    seeds = torch.tensor([30, 10, 20])
    by_index = NeighborLoader(data, [], seeds, batch_size=2)
    seeds += 1000
    assert [(batch.input_id.tolist(), batch.n_id.tolist()) for batch in by_index] == [([0, 1], [30, 10]), ([2], [20])]
    assert by_index([2, 0]).n_id.tolist() == [20, 30]
    assert list(NeighborLoader(data, [1], [])) == []


@pytest.mark.parametrize("subgraph_type", ["directional", "bidirectional", "induced"])
def test_a_graph_without_edges(subgraph_type):
    data = Data(edge_index=torch.empty(2, 0, dtype=torch.long), edge_weight=torch.empty(0), num_nodes=3)
    batch = first_batch(data, [2, -1], [2, 0], subgraph_type=subgraph_type, weight_attr="edge_weight")
    assert (batch.n_id.tolist(), batch.edge_index.shape) == ([2, 0], (2, 0))


def epoch(loader):
    return [(batch.n_id.tolist(), batch.e_id.tolist()) for batch in loader]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("own_generator", [False, True])
def test_a_seed_repeats_an_epoch_and_no_batch_repeats_another(workers, own_generator):
    generator = torch.Generator() if own_generator else None
    loader = NeighborLoader(random_data(), [2, 2, 2], [0] * 8, batch_size=2, num_workers=workers, generator=generator)
    reseed = generator.manual_seed if own_generator else torch.manual_seed
    reseed(3)
    first, second = epoch(loader), epoch(loader)
    reseed(3)
    assert epoch(loader) == first
    assert len(set(map(str, first + second))) == 8


@pytest.mark.parametrize("own_generator", [False, True])
def test_every_way_of_using_workers_gives_the_same_batches(own_generator):
    data, runs = random_data(), []
    ways = [{}, {"num_workers": 1, "filter_per_worker": False}, {"num_workers": 2, "persistent_workers": True}]
    for options in ways:
        generator = torch.Generator().manual_seed(0) if own_generator else None
        torch.manual_seed(0)
        loader = NeighborLoader(data, [2, 2], batch_size=8, shuffle=True, generator=generator, **options)
        # A training step draws random numbers too, while the workers are some batches ahead.
        runs.append([(b.x.tolist(), b.e_id.tolist(), torch.rand(()).item()) for _ in range(2) for b in loader])
    assert len(runs[0]) == 10
    assert runs[0] == runs[1] == runs[2]


def test_an_attribute_named_as_weights_belongs_to_the_edges_when_there_are_as_many_nodes():
    data = random_data(nodes=40, edges=40)
    data.weight, data.e_id = torch.rand(40), torch.arange(40) + 100
    batch = first_batch(data, [2, 2], [0, 1, 2, 3, 4], weight_attr="weight")
    assert batch.num_edges > 0
    assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id - 100])
    assert torch.equal(batch.weight, data.weight[batch.e_id - 100])
    assert torch.equal(batch.x, data.x[batch.n_id])


@pytest.mark.parametrize("workers", [0, 1])
def test_sparse_features_are_sliced(workers):
    data = random_data()
    dense = data.x.relu()
    data.x, data.csr, data.csc = dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc()
    data.uncoalesced = torch.sparse_coo_tensor(data.x.indices().flip(1), data.x.values().flip(0), dense.shape)
    data.edge_attr = data.edge_weight[:, None].to_sparse(1)
    for batch in NeighborLoader(data, [2], [5, 5, 39, 0, 7], batch_size=3, num_workers=workers):
        for key in ("x", "csr", "csc", "uncoalesced"):
            assert batch[key].layout == data[key].layout
            assert torch.equal(batch[key].to_dense(), dense[batch.n_id])
        assert torch.equal(batch.edge_attr.to_dense()[:, 0], data.edge_weight[batch.e_id])


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo, torch.sparse_csc], ids=str)
def test_a_sparse_matrix_gives_batches_of_matrices(layout):
    torch.manual_seed(0)
    dense = torch.rand(30, 30) * (torch.rand(30, 30) < 0.2)
    data = Data(x=torch.randn(30, 3), adj_t=dense.to_sparse(layout=layout))
    data.edge_attr = data.adj_t.values()
    batch = first_batch(data, [-1], [4, 9, 2])
    assert batch.adj_t.layout == (torch.sparse_coo if layout == torch.sparse_coo else torch.sparse_csr)
    torch.testing.assert_close((batch.adj_t @ batch.x)[:3], (dense @ data.x)[[4, 9, 2]])
    assert torch.equal(batch.adj_t.to_sparse_coo().coalesce().values(), batch.edge_attr)
    assert torch.equal(batch.edge_attr, data.edge_attr[batch.e_id])


@pytest.mark.skipif(not torch_geometric.typing.WITH_TORCH_SPARSE, reason="PyG's own sampler needs torch-sparse")
@pytest.mark.filterwarnings("ignore:Using 'NeighborSampler' without")
@pytest.mark.parametrize("subgraph_type", ["directional", "bidirectional", "induced"])
@pytest.mark.parametrize("as_matrix", [False, True])
def test_batches_match_pygs(subgraph_type, as_matrix):
    data = random_data()
    data.edge_index, data.edge_weight = coalesce(data.edge_index, data.edge_weight)
    data = torch_geometric.transforms.ToSparseTensor()(data) if as_matrix else data
    options = {"input_nodes": torch.arange(40) % 3 == 0, "batch_size": 4, "subgraph_type": subgraph_type}

    def summary(batch):
        edge_index = torch.stack(batch.adj_t.coo()[:2]) if as_matrix else batch.edge_index
        order = batch.n_id.argsort()
        e_ids = sorted(batch.e_id.tolist()) if subgraph_type != "bidirectional" else None
        return batch.input_id.tolist(), batch.x[order].tolist(), sorted(pairs(batch.n_id[edge_index])), e_ids

    stock = torch_geometric.loader.NeighborLoader(data, [-1, -1], **options)
    assert list(map(summary, NeighborLoader(data, [-1, -1], **options))) == list(map(summary, stock))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": HeteroData()}, ValueError, "needs an edge_index"),
        ({"data": (None, None)}, ValueError, "Data or HeteroData"),
        ({"data": Data(num_nodes=3)}, ValueError, "needs an edge_index"),
        ({"data": Data(edge_index=torch.tensor([[0], [3]]), num_nodes=3)}, (ValueError, IndexError), "edge_index"),
        ({"num_neighbors": 5}, ValueError, "num_neighbors"),
        ({"num_neighbors": [2, -2]}, ValueError, "num_neighbors"),
        ({"num_neighbors": [2.5]}, ValueError, "num_neighbors"),
        ({"input_nodes": [0, 40]}, IndexError, "node 40"),
        ({"input_nodes": [-1]}, IndexError, "node -1"),
        ({"input_nodes": [0.5]}, ValueError, "input_nodes"),
        ({"input_nodes": "paper"}, ValueError, "input_nodes"),
        ({"input_nodes": torch.ones(39, dtype=torch.bool)}, ValueError, "mask of length 39"),
        ({"subgraph_type": "both"}, ValueError, "subgraph_type"),
        ({"weight_attr": "missing"}, ValueError, "not an attribute"),
        ({"weight_attr": "x"}, ValueError, "each of the 170 edges"),
        ({"time_attr": "time"}, ValueError, "time_attr"),
        ({"collate_fn": list}, ValueError, "collate_fn"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        NeighborLoader(**{"data": random_data(), "num_neighbors": [2], **options})


@pytest.mark.parametrize("weight", [-1, math.nan, math.inf])
def test_bad_weights_are_refused(weight):
    data = random_data()
    data.edge_weight[5] = weight
    with pytest.raises(ValueError, match="finite weights that are not negative"):
        NeighborLoader(data, [2], weight_attr="edge_weight")


def test_a_sample_too_large_for_memory_is_an_error():
    with pytest.raises(MemoryError, match="num_neighbors"):
        first_batch(random_data(), [2**70], [0], replace=True)
