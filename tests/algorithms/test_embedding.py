import numpy as np
import pytest
import torch
from torch_geometric.utils import to_dense_adj

import fusedgnn as fg
from fusedgnn.algorithms import embedding
from fusedgnn.graph import internal
from fusedgnn.graph.coarsening import levels, undirected
from fusedgnn.training.embeddings import HeldOutEdges, node_classification
from tests.random_programs import fused


@pytest.fixture(scope="module")
def demo():
    return fg.load("demo")


def graph_of(data):
    return fg.Graph.from_edge_index(data.edge_index, data.num_nodes)


def dense(structure):
    return to_dense_adj(torch.from_numpy(structure.edges).long(), max_num_nodes=structure.num_targets)[0]


def force2vec_epoch(adjacency, z, kernel, batch_size, samples, rate):
    """The published update, in dense float64."""
    z = z.double()
    for rows, ids in zip(torch.arange(len(z)).split(batch_size), samples, strict=True):
        own, linked = z[rows, None], adjacency[rows, :, None]
        if kernel == "sigmoid":
            pull = (linked * (1 - (own * z).sum(-1, True).sigmoid()) * z).sum(1) / (linked.sum(1) + 1)
            push = -((own * z[ids]).sum(-1, True).sigmoid() * z[ids]).sum(1)
        else:
            d = own - z
            q = d.square().sum(-1, True)
            pull = (linked * (-2 * d / (1 + q)).clamp(-5, 5)).sum(1)
            push = (2 * d / (q * (1 + q))).nan_to_num(0).clamp(-5, 5)[:, ids].sum(1)
        z[rows] += rate * (pull + push)
    return z


@pytest.mark.parametrize("kernel", embedding.KERNELS)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_force2vec_epoch_follows_the_formula(kernel, backend):
    torch.manual_seed(0)
    nodes, batch_size = 2300, 300
    spokes = [torch.stack([torch.full((nodes - 9,), hub), torch.arange(nodes - 9)]) for hub in (7, 1000, 1001)]
    edge_index = torch.cat([torch.randint(nodes - 9, (2, 5000)), *spokes], 1)
    structure = undirected(internal.structure(fg.Graph.from_edge_index(edge_index, nodes)))
    z, samples = 0.2 * torch.randn(nodes, 3), torch.randint(nodes, (8, 5))
    samples[0, 0], z[5] = 4, z[4]  # a row that is its own negative, and one that coincides with it
    expected = force2vec_epoch(dense(structure), z, kernel, batch_size, samples, 1e-3)
    with fg.backend(backend), fg.explain() as log:
        embedding._force2vec_epoch(structure, z, kernel, batch_size, samples, 1e-3, [])
    assert {(entry.backend, entry.fused) for entry in log} == {(backend, backend == "cpu")}
    torch.testing.assert_close(z.double(), expected, rtol=0, atol=2e-5)


@pytest.mark.slow
def test_force2vec_classifies_cora(real_data):
    cora = fg.load(real_data / "cora")
    with fused():
        vectors = fg.algorithms.force2vec(graph_of(cora), seed=0)
    assert node_classification(vectors, cora.y)["micro_f1"] >= 0.80


@pytest.mark.slow
def test_sigmoid_force2vec_classifies_cora(real_data):
    cora = fg.load(real_data / "cora")
    runs = [fg.algorithms.force2vec(graph_of(cora), kernel="sigmoid", seed=seed) for seed in range(5)]
    assert np.mean([node_classification(vectors, cora.y)["micro_f1"] for vectors in runs]) >= 0.79


@pytest.mark.parametrize("jaccard", [False, True])
def test_gosh_predicts_links_and_coarsening_helps(demo, jaccard):
    held_out = HeldOutEdges(demo, 0.1)
    with fused():
        coarse, flat = (
            held_out.auc(fg.algorithms.gosh(held_out.graph, 32, epochs=600, coarsen=c, jaccard=jaccard, seed=0), False)
            for c in (True, False)
        )
    assert coarse > max(flat, 0.75)


def test_gosh_runs_alike_on_the_reference_back_end(demo):
    vectors = fg.algorithms.gosh(graph_of(demo), 8, epochs=20, seed=1)
    with fg.backend("reference"):
        torch.testing.assert_close(fg.algorithms.gosh(graph_of(demo), 8, epochs=20, seed=1), vectors)


def test_gosh_with_jaccard_stays_bounded_at_a_high_rate(demo):
    assert fg.algorithms.gosh(graph_of(demo), 16, epochs=300, learning_rate=0.25, jaccard=True, seed=0).abs().max() < 10


def test_bloom_filters_estimate_jaccard(demo):
    structure = undirected(internal.structure(graph_of(demo)))
    closed, (source, target) = (
        dense(structure) + torch.eye(demo.num_nodes),
        torch.from_numpy(structure.edges[:, ::9]).long(),
    )
    exact = (closed[source] * closed[target]).sum(1) / closed[source].maximum(closed[target]).sum(1)
    estimates = embedding.jaccard_estimates(structure.layout("target"))[::9]
    assert np.abs(estimates - exact.numpy()).mean() < 0.015


def test_each_level_is_the_quotient_of_the_one_before(demo):
    hierarchy = levels(undirected(internal.structure(graph_of(demo))), 1000, spare_hubs=True)
    assert len(hierarchy) > 1
    for (fine, cluster), (coarse, _) in zip(hierarchy, hierarchy[1:], strict=False):  # noqa: RUF007
        cluster, adjacency = torch.from_numpy(cluster).long(), dense(fine)
        members = torch.nn.functional.one_hot(cluster).float()
        assert torch.equal(dense(coarse), (members.T @ adjacency @ members).sign().fill_diagonal_(0))
        degrees = adjacency.sum(1)
        assert cluster[degrees > degrees[degrees > 0].mean()].bincount().max() == 1


@pytest.mark.parametrize("name", ["force2vec", "gosh", "layout"])
def test_awkward_graphs_give_finite_results_that_repeat(name):
    options = {"iterations": 5} if name == "layout" else {"dim": 5, "epochs": 5}
    two_triangles_and_a_loop = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 0], [1, 2, 0, 4, 5, 3, 6, 1]])
    star = torch.stack([torch.zeros(1500, dtype=torch.int64), torch.arange(1, 1501)])
    for edge_index, nodes in [*((star[:, :0], n) for n in (0, 1, 2, 50)), (two_triangles_and_a_loop, 9), (star, 1600)]:
        graph, steps = fg.Graph.from_edge_index(edge_index, nodes), []
        method = getattr(fg.algorithms, name)
        result = method(graph, seed=3, progress=lambda *step, steps=steps: steps.append(step), **options)
        assert len(result) == nodes
        assert result.isfinite().all()
        assert torch.equal(result, method(graph, seed=3, **options))
        if nodes > 1:
            assert not torch.equal(result, method(graph, seed=4, **options))
            assert len(result.unique(dim=0)) > 1
            assert steps[-1][0] == steps[-1][1]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("force2vec", {"kernel": "gauss"}),
        ("force2vec", {"batch_size": 0}),
        ("gosh", {"dim": 0}),
        ("gosh", {"learning_rate": -1}),
        ("gosh", {"smoothing": 2}),
        ("gosh", {"budget": 100}),
        ("netmf", {"window": 0}),
        ("netmf", {"negatives": 0}),
        ("netmf", {"columns": 100}),
        ("layout", {"dim": 4}),
    ],
)
def test_bad_arguments(name, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        getattr(fg.algorithms, name)(fg.Graph.from_edge_index(torch.tensor([[0], [1]])), **options)


def test_held_out_edges_are_not_trained_on(demo):
    held_out = HeldOutEdges(demo, 0.1)
    trained, whole = dense(undirected(internal.structure(held_out.graph))), dense(internal.structure(graph_of(demo)))
    assert len(held_out.present) == demo.num_edges // 20
    assert not trained[*held_out.present.T].any()
    assert whole[*held_out.present.T].all()
    assert not whole[*held_out.absent.T].any()


def test_f1_matches_scikit_learn(demo):
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import f1_score

    random, expected = torch.Generator().manual_seed(0), []
    x, y = demo.x[:1000].double(), demo.y[:1000]
    for _ in range(5):
        fit, test = torch.randperm(len(y), generator=random).chunk(2)
        predicted = LogisticRegression(max_iter=1000, tol=1e-8).fit(x[fit], y[fit]).predict(x[test])
        expected.append([f1_score(y[test], predicted, average=average) for average in ("micro", "macro")])
    assert list(node_classification(x, y).values()) == pytest.approx(np.mean(expected, 0), abs=0.005)
