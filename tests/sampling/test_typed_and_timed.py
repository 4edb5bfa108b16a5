"""Batches of typed and timed graphs, around nodes and around links, against their definitions."""

import math
from collections import Counter

import pytest
import torch
import torch_geometric
from scipy.stats import chisquare
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GraphSAGE, to_hetero
from torch_geometric.sampler import NegativeSampling, NumNeighbors

import fusedgnn as fg
from fusedgnn.sampling import LinkNeighborLoader, NeighborLoader

BUYS, BOUGHT, KNOWS = ("user", "buys", "item"), ("item", "rev_buys", "user"), ("user", "knows", "user")
TAGS = ("tag", "marks", "item")
COUNTS = {"user": 20, "item": 15, "tag": 4}
FANOUTS = {BUYS: [2, 1, 3], BOUGHT: [3, -1, 1], KNOWS: [0, 2, 2], TAGS: [1, 1, 0]}


def typed_data(timed="", dtype=torch.int64):
    """Times have many ties, and both signs. Tags and their edges have none."""
    torch.manual_seed(0)
    data = HeteroData()
    for kind, count in COUNTS.items():
        data[kind].x = torch.randn(count, 3, dtype=torch.float64)
        if "nodes" in timed and kind != "tag":
            data[kind].time = torch.randint(-5, 5, (count,)).to(dtype)
    for kind, count in {BUYS: 90, BOUGHT: 80, KNOWS: 50, TAGS: 20}.items():
        data[kind].edge_index = torch.stack([torch.randint(COUNTS[end], (count,)) for end in kind[::2]])
        data[kind].weight = torch.rand(count) + 0.1
        if "edges" in timed and kind != TAGS:
            data[kind].time = torch.randint(-5, 5, (count,)).to(dtype)
    return data


def edge_times(data, kind):
    times = torch.full((data[kind].num_edges,), -math.inf)
    if "time" in data[kind]:
        times = times.maximum(data[kind].time)
    return times.maximum(data[kind[0]].time[data[kind].edge_index[0]]) if "time" in data[kind[0]] else times


def check_edges(data, batch, seed_times=None):
    for kind in COUNTS:
        assert torch.equal(batch[kind].x, data[kind].x[batch[kind].n_id])
    for kind in FANOUTS:
        sources, edges, targets = batch[kind[0]], batch[kind], batch[kind[2]]
        found = torch.stack([sources.n_id[edges.edge_index[0]], targets.n_id[edges.edge_index[1]]])
        assert torch.equal(found, data[kind].edge_index[:, edges.e_id])
        assert torch.equal(edges.weight, data[kind].weight[edges.e_id])
        if "batch" in targets:
            assert torch.equal(sources.batch[edges.edge_index[0]], targets.batch[edges.edge_index[1]])
        if seed_times is not None:
            assert (edge_times(data, kind)[edges.e_id] <= seed_times[targets.batch[edges.edge_index[1]]]).all()


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize(
    ("timed", "dtype", "options"),
    [
        ("", None, {}),
        ("", None, {"disjoint": True, "weight_attr": "weight"}),
        ("nodes", torch.int32, {}),
        ("edges", torch.float32, {"weight_attr": "weight"}),
        ("edges", torch.int64, {"temporal_strategy": "last"}),
        ("nodes and edges", torch.float64, {}),
    ],
)
def test_each_node_gets_its_fanout_of_the_edges_up_to_its_seeds_time(timed, dtype, options, replace):
    data, seeds = typed_data(timed, dtype), torch.tensor([3, 3, 14, 0, 7, 9, 1])
    times = data["item"].time[seeds] if timed == "nodes" else torch.tensor([-6, 4, 0, -1, 2, -3, 9])
    timing = {"time_attr": "time", "input_time": None if timed == "nodes" else times} if timed else {}
    loader = NeighborLoader(data, FANOUTS, ("item", seeds), replace=replace, batch_size=4, **timing, **options)
    for batch in loader:
        chosen = batch["item"].input_id
        assert torch.equal(batch["item"].n_id[: batch["item"].batch_size], seeds[chosen])
        check_edges(data, batch, times[chosen] if timed else None)
        if timing.get("input_time") is not None:
            assert torch.equal(batch["item"].seed_time, times[chosen])
        for kind, fanouts in FANOUTS.items():
            targets, edges, when = batch[kind[2]], batch[kind], edge_times(data, kind)
            hops = torch.arange(4).repeat_interleave(torch.tensor(targets.num_sampled_nodes))
            assert hops[edges.edge_index[1]].bincount(minlength=3).tolist() == edges.num_sampled_edges
            for row, (node, hop) in enumerate(zip(targets.n_id, hops, strict=True)):
                now = times[chosen][targets.batch[row]] if timed else math.inf
                usable = when[(data[kind].edge_index[1] == node) & (when <= now)]
                drawn, fanout = edges.e_id[edges.edge_index[1] == row], [*fanouts, 0][hop]
                if fanout < 0 or not replace:
                    assert (
                        len(drawn.unique()) == len(drawn) == (len(usable) if fanout < 0 else min(fanout, len(usable)))
                    )
                else:
                    assert len(drawn) == fanout * bool(len(usable))
                if "temporal_strategy" in options and len(drawn):
                    assert when[drawn].min() >= usable.sort().values[-len(drawn) :][0]


@pytest.mark.parametrize("subgraph_type", ["directional", "induced"])
@pytest.mark.parametrize("timed", ["", "nodes and edges"])
def test_all_neighbours_give_the_output_of_the_full_graph_at_that_time(timed, subgraph_type):
    data, seeds, times = typed_data(timed), torch.tensor([2, 11, 2]), torch.tensor([0, 2, 4])
    del data["tag"], data[TAGS]  # to_hetero cannot update a type that no edge enters
    model = to_hetero(GraphSAGE(3, 5, num_layers=2), data.metadata()).double()
    expected = []
    for seed, now in zip(seeds, times, strict=True):
        past = {kind: data[kind].edge_index[:, edge_times(data, kind) <= now] for kind in data.edge_types}
        expected.append(model(data.x_dict, past)["user"][seed])
    timing = {"time_attr": "time", "input_time": times} if timed else {}
    batch = NeighborLoader(data, [-1, -1], ("user", seeds), subgraph_type=subgraph_type, **timing)([0, 1, 2])
    with fg.explain() as log:
        out = fg.accelerate(model)(batch.x_dict, batch.edge_index_dict)["user"][:3]
    assert {entry.fused for entry in log} == {True}
    torch.testing.assert_close(out, torch.stack(expected))


@pytest.mark.parametrize("nodes", [7, 100_000], ids=["small", "large"])
def test_draws_are_uniform_among_the_earlier_edges(nodes):
    data = Data(edge_index=torch.tensor([[1, 2, 3, 4, 5, 6], [0] * 6]), num_nodes=nodes)
    data.time, trials = torch.tensor([5, 1, 9, 3, 2, 6]) + 2**60, 30_000
    torch.manual_seed(0)
    loader = NeighborLoader(data, [2], [0] * trials, torch.full((trials,), 2**60 + 5), time_attr="time")
    seen = Counter(map(tuple, loader(range(trials)).e_id.view(trials, 2).sort().values.tolist()))
    assert sorted(seen) == [(0, 1), (0, 3), (0, 4), (1, 3), (1, 4), (3, 4)]
    assert chisquare(list(seen.values())).pvalue > 1e-4


def test_bidirectional_batches_mirror_each_type_into_its_reverse():
    data, batches = typed_data(), []
    for subgraph_type in ("directional", "bidirectional"):
        with pytest.warns(UserWarning, match="marks") if batches else torch.no_grad():
            loader = NeighborLoader(data, [2, 2], "user", subgraph_type=subgraph_type)
        torch.manual_seed(0)
        batches.append(loader([0, 1, 2]))
    drawn, both = ({k: set(map(tuple, v.t().tolist())) for k, v in b.edge_index_dict.items()} for b in batches)
    for kind, other in [(BUYS, BOUGHT), (BOUGHT, BUYS), (KNOWS, KNOWS)]:
        assert both[kind] == drawn[kind] | {edge[::-1] for edge in drawn[other]}
        assert ("weight" in batches[1][kind]) == (kind == other)
    assert both[TAGS] == drawn[TAGS]


def test_fanouts_may_have_a_default_and_matrices_may_be_rectangular():
    data = typed_data()
    dense = torch.rand(15, 20) * (torch.rand(15, 20) < 0.3)
    del data[BUYS].edge_index, data[BUYS].weight
    data[BUYS].adj_t = dense.to_sparse_csr()
    batch = NeighborLoader(data, NumNeighbors({BUYS: [-1]}, default=[0]), "item")([4, 2])
    assert torch.equal(batch[BUYS].adj_t.to_dense(), dense[[4, 2]][:, batch["user"].n_id])
    torch.testing.assert_close(batch[BUYS].adj_t.to_dense().sum(1), dense[[4, 2]].sum(1))
    assert batch["tag"].num_nodes == batch[TAGS].num_edges == 0


@pytest.mark.parametrize("kind", [BUYS, KNOWS], ids=["two types", "one type"])
@pytest.mark.parametrize("ratio", [0, 0.5, 2])
@pytest.mark.parametrize("timed", ["", "nodes and edges"])
def test_link_batches_hold_their_links_labels_and_negatives(kind, ratio, timed):
    data = typed_data(timed)
    links, labels, times = data[kind].edge_index[:, :11], torch.arange(11) % 3, torch.randint(-2, 5, (11,))
    timing = {"time_attr": "time", "edge_label_time": times} if timed else {}
    options = {"neg_sampling_ratio": ratio, "batch_size": 5, "shuffle": True, **timing}
    seen = []
    for batch in LinkNeighborLoader(data, FANOUTS, (kind, links), labels, **options):
        chosen, index = batch[kind].input_id, batch[kind].edge_label_index
        count, negatives = len(chosen), math.ceil(len(chosen) * ratio)
        seen += chosen.tolist()
        check_edges(data, batch, times[chosen] if timed else None)
        assert batch[kind].edge_label.tolist() == (labels[chosen] + bool(ratio)).tolist() + [0] * negatives
        assert index.shape == (2, count + negatives)
        for side, end in enumerate(kind[::2]):
            assert torch.equal(batch[end].n_id[index[side, :count]], links[side, chosen])
            assert index[side].max() < batch[end].num_sampled_nodes[0]
            if timed:
                assert torch.equal(times[chosen][batch[end].batch[index[side]]], batch[kind].edge_label_time)
                assert (batch[end].time[index[side]] <= batch[kind].edge_label_time)[count:].all()
    assert sorted(seen) == list(range(11))


@pytest.mark.parametrize("disjoint", [False, True])
def test_links_of_a_plain_graph_get_the_full_graphs_scores(disjoint):
    data = typed_data().to_homogeneous()
    model = GraphSAGE(3, 5, num_layers=2).double()
    full = model(data.x, data.edge_index)
    batch = LinkNeighborLoader(data, [-1, -1], neg_sampling_ratio=1.0, disjoint=disjoint)([5, 100, 5])
    assert torch.equal(batch.n_id[batch.edge_label_index[:, :3]], data.edge_index[:, [5, 100, 5]])
    assert batch.edge_label.tolist() == [1, 1, 1, 0, 0, 0]
    index = batch.edge_label_index
    torch.testing.assert_close(model(batch.x, batch.edge_index)[index], full[batch.n_id[index]])


@pytest.mark.parametrize("weighted", [False, True])
def test_triplets_draw_targets_among_the_nodes_that_exist(weighted):
    data, weights = typed_data("nodes"), torch.arange(15.0) if weighted else None
    wanted = NegativeSampling("triplet", 5000, dst_weight=weights)
    links, times = torch.tensor([[1, 2], [3, 4]]), torch.tensor([0, 3])
    batch = LinkNeighborLoader(data, [], (BUYS, links), None, times, neg_sampling=wanted, time_attr="time")([0, 1])
    assert batch["user"].n_id[batch["user"].src_index].tolist() == [1, 2]
    assert batch["item"].n_id[batch["item"].dst_pos_index].tolist() == [3, 4]
    assert "edge_label_index" not in batch[BUYS]
    for drawn, now in zip(batch["item"].n_id[batch["item"].dst_neg_index], times, strict=True):
        chances, seen = ((data["item"].time <= now) * (weights if weighted else 1)).double(), drawn.bincount(None, 15)
        assert seen[chances == 0].sum() == 0
        assert chisquare(seen[chances > 0], 5000 * chances[chances > 0] / chances.sum()).pvalue > 1e-4


@pytest.mark.slow
def test_a_seed_gives_the_same_links_in_any_worker():
    data, runs = typed_data("edges"), []
    options = {"edge_label_time": data[BUYS].time, "time_attr": "time", "neg_sampling_ratio": 1.0, "shuffle": True}
    for way in [{}, {"num_workers": 2}, {"num_workers": 1, "multiprocessing_context": "spawn"}]:
        generator = torch.Generator().manual_seed(1)
        loader = LinkNeighborLoader(data, FANOUTS, BUYS, batch_size=32, generator=generator, **options, **way)
        runs.append([(batch["item"].n_id.tolist(), batch[BOUGHT].e_id.tolist()) for batch in loader])
    assert len(runs[0]) == 3
    assert runs[0] == runs[1] == runs[2]


@pytest.mark.skipif(not torch_geometric.typing.WITH_TORCH_SPARSE, reason="PyG's own sampler needs torch-sparse")
@pytest.mark.filterwarnings("ignore:Using 'NeighborSampler' without")
@pytest.mark.parametrize("kind", [BUYS, KNOWS], ids=["two types", "one type"])
def test_link_batches_match_pygs(kind):
    def summary(batch):
        ids = [sorted(store.get("n_id", store.get("e_id")).tolist()) for store in batch.stores[1:]]
        return ids, [batch[kind][key].tolist() for key in ("input_id", "edge_label_index", "edge_label")]

    data = typed_data()
    arguments = data, [-1], kind, data[kind].weight
    stock = torch_geometric.loader.LinkNeighborLoader(*arguments, batch_size=16)
    assert list(map(summary, LinkNeighborLoader(*arguments, batch_size=16))) == list(map(summary, stock))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_nodes": None}, "must be a node type"),
        ({"input_nodes": "shop"}, "node type 'shop'"),
        ({"input_nodes": ("tag", [4])}, r"node 4, but data\['tag'\] has 4"),
        ({"num_neighbors": {BUYS: [1]}}, "no entry for the edge type"),
        ({"num_neighbors": {**FANOUTS, BUYS: [1]}}, "same number of hops"),
        ({"num_neighbors": {("a", "b", "c"): [1]}}, "names the edge type"),
        ({"time_attr": "time"}, "input_time is needed"),
        ({"time_attr": "x"}, "one time for each of the 20 nodes"),
        ({"input_time": torch.zeros(20)}, "needs time_attr"),
        ({"input_time": torch.zeros(3), "time_attr": "time"}, "each of the 20 seeds"),
        ({"input_time": torch.full((20,), math.nan), "time_attr": "time"}, "NaN"),
        ({"input_time": torch.full((20,), 2**60), "time_attr": "weight"}, "one type for all"),
        ({"temporal_strategy": "last"}, "needs time_attr"),
        ({"edge_label_index": torch.zeros(2, 1).long()}, "must be an edge type"),
        ({"edge_label_index": (BUYS, torch.tensor([[0], [15]]))}, r"node 15, but data\['item'\]"),
        ({"edge_label_index": (BUYS, torch.zeros(2, 1))}, "int32 or int64"),
        ({"edge_label_index": BUYS, "edge_label": torch.ones(3)}, "each of the 90 links"),
        ({"edge_label_index": BUYS, "time_attr": "time"}, "both or neither"),
        ({"edge_label_index": BUYS, "neg_sampling_ratio": -1}, "neg_sampling_ratio"),
        ({"edge_label_index": BUYS, "neg_sampling": "triplet", "edge_label": torch.ones(90)}, "with triplets"),
        ({"edge_label_index": BUYS, "neg_sampling": {"mode": "binary", "src_weight": torch.ones(2)}}, "src_weight"),
    ],
)
def test_bad_arguments_are_named(options, message):
    loader, seeds = (
        (LinkNeighborLoader, {}) if "edge_label_index" in options else (NeighborLoader, {"input_nodes": "user"})
    )
    with pytest.raises((ValueError, IndexError), match=message):
        loader(typed_data("edges"), **{"num_neighbors": [2], **seeds, **options})


def test_times_that_could_belong_to_nodes_or_edges_need_a_name_that_tells():
    times = torch.tensor([9, 0, 0])
    data = Data(
        edge_index=torch.tensor([[1, 2, 0], [0, 0, 1]]), time=times, edge_time=times, node_time=times, num_nodes=3
    )
    with pytest.raises(ValueError, match="node_time or edge_time"):
        NeighborLoader(data, [-1], time_attr="time")
    for name, edges in [("edge_time", [1]), ("node_time", [0, 1])]:
        assert NeighborLoader(data, [-1], [0], torch.tensor([5]), time_attr=name)([0]).e_id.tolist() == edges


def test_labelled_links_of_the_whole_graph_reach_no_batch():
    links = torch.tensor([[0, 1, 2], [3, 4, 0]])
    labelled = {"edge_label_index": links, "edge_label": torch.ones(3), "neg_edge_label_index": links}
    typed = HeteroData(a={"num_nodes": 5}, a__to__a={"edge_index": links, **labelled}, a__likes__a=labelled)
    batches = [
        NeighborLoader(Data(edge_index=links, num_nodes=5, **labelled), [1])([3]),
        NeighborLoader(typed, [1], "a")([3]),
        LinkNeighborLoader(typed, [1], (("a", "likes", "a"), links))([1])["to"],
    ]
    assert [key for batch in batches for key in batch.keys() if "label" in key] == []  # noqa: SIM118
    assert typed["likes"].edge_label_index is links


@pytest.mark.parametrize("kind", [None, ("a", "to", "a")])
def test_links_need_no_edges(kind):
    x, links = torch.rand(5, 2), torch.tensor([[4, 1], [2, 4]])
    data = HeteroData(a={"x": x}) if kind else Data(x)
    [batch] = LinkNeighborLoader(data, [2], (kind, links) if kind else links, batch_size=2)
    nodes, edges = (batch["a"], batch[kind]) if kind else (batch, batch)
    assert torch.equal(nodes.x[edges.edge_label_index], x[links])
