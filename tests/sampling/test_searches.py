"""Neighbour searches against brute force in float64."""

import copy
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
import torch_geometric.typing
from torch_geometric import Index

import fusedgnn as fg
from fusedgnn.graph import internal
from fusedgnn.sampling import knn, knn_graph, radius, radius_graph

needs_no_search = pytest.mark.skipif(
    getattr(torch_geometric.typing, "WITH_RADIUS", False)
    or getattr(torch_geometric.typing, "WITH_TORCH_CLUSTER", False),
    reason="PyG has a search of its own",
)


def brute_force(x, y, most, r=None, batch_x=None, batch_y=None, loop=True):
    squares = sum((y[:, None, axis].double() - x[:, axis].double()).square() for axis in range(x.shape[1]))
    allowed = squares < (math.inf if r is None else r * r)
    if batch_x is not None:
        allowed &= batch_y[:, None] == batch_x
    if not loop:
        allowed.fill_diagonal_(False)
    values, order = squares.masked_fill(~allowed, math.inf).sort(stable=True)
    kept = values[:, :most].isfinite()
    pairs = torch.stack([kept.nonzero()[:, 0], order[:, :most][kept]])
    return pairs if r is None else pairs[:, (pairs[0] * len(x) + pairs[1]).argsort()]


def cloud(kind, sizes, dim):
    x, batch = torch.randn(sum(sizes), dim), torch.repeat_interleave(torch.tensor(sizes))
    return {"random": x, "lattice": x.mul(2).round(), "one place": x * 0, "sorted": x.sort(0).values}[kind], batch


@pytest.mark.parametrize("kind", ["random", "lattice", "one place", "sorted"])
@pytest.mark.parametrize("dim", [1, 3, 17])
@pytest.mark.parametrize("most", [1, 7, 100])
def test_searches_equal_brute_force(kind, dim, most):
    torch.manual_seed(0)
    x, batch_x = cloud(kind, [0, 1, 33, 0, 300, 64, 96, 97, 0], dim)
    y, batch_y = cloud(kind, [2, 0, 3, 0, 300, 40, 1, 1, 0, 2], dim)
    r = 2.0 if dim < 10 else 5.0  # lattice points lie at exactly this distance
    assert torch.equal(knn(x, y, most, batch_x, batch_y), brute_force(x, y, most, None, batch_x, batch_y))
    assert torch.equal(radius(x, y, r, batch_x, batch_y, most), brute_force(x, y, most, r, batch_x, batch_y))
    assert torch.equal(knn_graph(x, most, batch_x), brute_force(x, x, most, None, batch_x, batch_x, False).flip(0))
    assert torch.equal(
        radius_graph(x, r, batch_x, False, most), brute_force(x, x, most, r, batch_x, batch_x, False).flip(0)
    )
    assert torch.equal(knn_graph(y, most, loop=True, flow="target_to_source"), brute_force(y, y, most))
    assert torch.equal(radius_graph(y, r, None, True, most, "target_to_source"), brute_force(y, y, most, r))


def test_a_large_cloud_is_right_and_needs_no_sorting_for_the_kernels():
    torch.manual_seed(0)
    x, y = torch.rand(2, 40_000, 3, dtype=torch.float64)
    for found, queries, r in [(knn(x, y, 4), y, None), (radius_graph(x, 0.03, None, True, 4).flip(0), x, 0.03)]:
        assert torch.equal(found[:, found[0] < 20], brute_force(x, queries[:20], 4, r))
    graph = fg.Graph.from_edge_index(knn_graph(x, 4), len(x))
    assert internal.structure(graph).layout("target", edge_ids=True).edge_ids is None


def test_cosine_compares_directions():
    torch.manual_seed(0)
    x, y = torch.randn(200, 4).double() * torch.rand(200, 1), torch.randn(9, 4).double()
    x[3] = 0
    expected = torch.cosine_similarity(y[:, None], x, dim=-1).argsort(descending=True)
    assert torch.equal(knn(x, y, 200, cosine=True)[1].view(9, 200), expected)


def test_nothing_to_find():
    x, nothing = torch.rand(5, 3), torch.empty(0, 3)
    results = [knn(x, nothing, 2), knn(nothing, x, 2), knn_graph(x, 0), knn_graph(x[:1], 3), radius_graph(x, 0.0)]
    results += [radius_graph(nothing, 1.0, torch.empty(0, dtype=torch.long), box=2.0), radius(nothing, x, 1.0, box=2.0)]
    assert {(result.shape, result.dtype) for result in results} == {((2, 0), torch.int64)}


SKEWED = [[2.0, 0, 0], [1.5, 2, 0], [-0.5, 0.5, 3]]


@pytest.mark.parametrize("box", [2.0, [2.0, 0, 4.0], SKEWED, [SKEWED, SKEWED, [[2.0, 0, 0], [1, 2, 0], [0, 0, 0]]]])
@pytest.mark.parametrize(("r", "on_lattice"), [(0.9, False), (2.6, False), (2.0, True)])
def test_every_periodic_image_is_found(box, r, on_lattice):
    torch.manual_seed(0)
    x, batch = torch.rand(14, 3).double() * 6 - 3, torch.repeat_interleave(torch.tensor([9, 0, 5]))
    x = x.round() if on_lattice else x
    vectors = torch.tensor(box).double()
    vectors = (vectors * torch.eye(3) if vectors.dim() < 2 else vectors).double().expand(3, 3, 3)[batch]
    shifts = torch.tensor(list(itertools.product(range(-8, 9), repeat=3)))
    images = x[:, None] + shifts.double() @ vectors
    near = ((images - x[:, None, None]).square().sum(-1) < r * r) & (batch[:, None] == batch)[..., None]
    near &= ((shifts == 0) | vectors.any(-1)[:, None]).all(-1)
    expected = [(i, j, *shifts[s].tolist()) for i, j, s in near.nonzero().tolist()]

    pairs, found = radius(x, x.clone(), r, batch, batch, 10_000, box=box, return_shifts=True)
    assert list(map(tuple, torch.cat([pairs.t(), found], 1).tolist())) == expected
    edge_index, found = radius_graph(x, r, batch, max_num_neighbors=10_000, box=box, return_shifts=True)
    others = [row for row in expected if row[0] != row[1] or any(row[2:])]
    assert list(map(tuple, torch.cat([edge_index.flip(0).t(), found], 1).tolist())) == others


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": torch.tensor([[0.0, 0], [math.nan, 0]])}, "not finite, in row 1"),
        ({"x": torch.zeros(4, 2, 2)}, "shape"),
        ({"x": [[0.0, 0]]}, "dense tensor"),
        ({"y": torch.zeros(4, 3)}, "x has 2 coordinates, but y has 3"),
        ({"batch_x": torch.tensor([0, 1, 0, 1])}, "sorted"),
        ({"batch_x": torch.tensor([-1, 0, 0, 1])}, "from 0 up"),
        ({"batch_y": torch.tensor([0, 1])}, "each of the 4 points"),
        ({"r": math.nan}, "r must be"),
        ({"max_num_neighbors": -1}, "max_num_neighbors"),
        ({"box": [1.0, 1, 1]}, "box must be a length"),
        ({"box": [[1.0, 1], [2, 2]]}, "independent"),
        ({"box": 1e-9}, "periodic images"),
        ({"box": 1.0, "y": torch.full((1, 2), 1e30)}, "box lengths from the origin"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        radius(**{"x": torch.zeros(4, 2), "y": torch.zeros(4, 2), "r": 1.0, **options})


@needs_no_search
def test_schnet_runs_under_accelerate_and_only_there():
    def interactions(pos, batch):
        edge_index = brute_force(pos.detach(), pos.detach(), 32, 2.0, batch, batch, loop=False).flip(0)
        return edge_index, (pos[edge_index[0]] - pos[edge_index[1]]).norm(dim=-1)

    def energies_and_forces(model):
        energy = model(z, pos, batch)
        return energy, torch.autograd.grad(energy.sum(), pos)[0]

    torch.manual_seed(0)
    pos, batch = cloud("random", [12, 1, 20], 3)
    pos, z = pos.double().requires_grad_(), torch.randint(1, 9, (33,))
    model = pyg.SchNet(8, 8, num_interactions=2, num_gaussians=5, cutoff=2.0).double()
    untouched, oracle = copy.deepcopy(model), copy.deepcopy(model)
    del oracle.interaction_graph
    oracle.interaction_graph = interactions
    with fg.explain() as log:
        torch.testing.assert_close(energies_and_forces(fg.accelerate(model)), energies_and_forces(oracle))
    assert any(entry.fused for entry in log)
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(z, pos, batch), oracle(z, pos, batch))
    for stock in (untouched, fg.restore(model)):
        with pytest.raises((ImportError, AttributeError, NameError)):
            stock(z, pos, batch)


@pytest.mark.parametrize("bipartite", [False, True])
def test_dynamic_edge_conv_is_edge_conv_on_the_nearest_points(bipartite):
    torch.manual_seed(0)
    (x, batch_x), (y, batch_y) = cloud("random", [30, 2, 50], 3), cloud("random", [5, 5, 5], 3)
    x = x.double().requires_grad_()
    y, batch_y = (y.double(), batch_y) if bipartite else (x, batch_x)
    network = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))
    layer = fg.nn.DynamicEdgeConv(network, k=4).double()
    oracle = pyg.EdgeConv(copy.deepcopy(network))
    oracle.load_state_dict(layer.state_dict())
    expected = oracle((x, y), brute_force(x.detach(), y.detach(), 4, None, batch_x, batch_y).flip(0))
    inputs = ((x, y), (batch_x, batch_y)) if bipartite else (x, batch_x)
    for prepare in (copy.deepcopy, fg.accelerate):
        with fg.explain() as log:
            out = prepare(layer)(*inputs)
        assert {entry.fused for entry in log} == {True}
        torch.testing.assert_close(out, expected)
        gradients = [torch.autograd.grad(each.square().sum(), x, retain_graph=True) for each in (out, expected)]
        torch.testing.assert_close(*gradients)
    torch.testing.assert_close(fg.restore(layer)(*inputs), expected)
    torch.testing.assert_close(torch.compile(fg.accelerate(layer), backend="eager")(*inputs), expected)


@needs_no_search
def test_a_stock_dynamic_edge_conv_from_elsewhere_is_converted_and_restored(monkeypatch):
    with monkeypatch.context() as patch:  # as on the machine that pickled it
        patch.setattr(torch_geometric.typing, "WITH_KNN", True, raising=False)
        patch.setattr(pyg.conv.edge_conv, "knn", knn, raising=False)
        layer = pyg.DynamicEdgeConv(torch.nn.Linear(6, 2), k=3)
    x = torch.randn(20, 3)
    expected = layer.propagate(brute_force(x, x, 3).flip(0), x=(x, x))
    torch.testing.assert_close(fg.accelerate(layer)(x), expected)
    assert type(fg.restore(layer)) is pyg.DynamicEdgeConv


def test_only_a_search_without_a_box_has_a_cap_of_its_own():
    atom, copper = torch.zeros(1, 3), 1.805 * (1 - torch.eye(3))
    edges, shifts = radius_graph(atom, 5.0, box=copper, return_shifts=True)
    assert (edges.shape[1], shifts.sum(0).tolist()) == (12 + 6 + 24, [0, 0, 0])
    assert radius(atom, atom, 5.0, box=copper).shape[1] == 43
    assert radius_graph(atom, 5.0, box=copper, max_num_neighbors=12).shape[1] == 12
    assert radius_graph(torch.zeros(50, 3), 1.0).shape[1] == radius(torch.zeros(50, 3), atom, 1.0).shape[1] * 50 == 1600


@pytest.mark.parametrize(
    ("search", "message"),
    [
        (lambda x: knn_graph(x, 10**30), "room for at most .* pairs; lower k"),
        (lambda x: radius_graph(x, 2.0, max_num_neighbors=len(x)), "lower r or max_num_neighbors"),
        (lambda x: radius_graph(x, 0.5, box=1.0), "lower r or max_num_neighbors"),
        (lambda x: radius_graph(x[:1], 200.0, box=1.0), "periodic images"),
        (lambda x: knn_graph(x[:1], 1, torch.tensor([2**31 - 1])), "examples"),
    ],
)
def test_a_result_too_large_for_memory_is_an_error(search, message, monkeypatch):
    monkeypatch.setattr("fusedgnn.native.usable_memory", lambda: 1 << 24)
    torch.manual_seed(0)
    x = torch.rand(20_000, 3)
    with pytest.raises(MemoryError, match=message):
        search(x)
    assert radius_graph(x, 0.02, box=1.0).shape[1] > 10_000


@pytest.mark.parametrize(
    "search", [lambda x: knn_graph(x, len(x) - 9), lambda x: radius_graph(x, 1.2, None, False, len(x))]
)
def test_a_hopeless_search_is_refused_before_it_fills_the_memory(search, monkeypatch):
    monkeypatch.setattr("fusedgnn.native.usable_memory", lambda: 1 << 38)
    with pytest.raises(MemoryError, match="do not fit in memory"):
        search(torch.rand(100_000, 3))


@pytest.mark.parametrize("r", [0.3, 9.0])
def test_a_search_that_just_fits_is_not_refused(r, monkeypatch):
    x = torch.rand(600, 3)
    expected = brute_force(x, x, 600, r, loop=False).flip(0)
    monkeypatch.setattr("fusedgnn.sampling.tree.how_many_fit", lambda count, size: expected.shape[1])
    assert torch.equal(radius_graph(x, r, max_num_neighbors=600), expected)


def test_the_same_index_can_be_left_out():
    x, y = torch.rand(5, 2), torch.rand(9, 2)
    assert torch.equal(radius(x, y, 0.7, ignore_same_index=True), brute_force(x, y, 32, 0.7, loop=False))


@pytest.mark.parametrize("periodic", [False, True])
def test_arguments_and_results_can_still_be_resized(periodic):
    x, batch, box = torch.rand(9, 3).double(), torch.zeros(9, dtype=torch.long), torch.eye(3).double()
    results = radius_graph(x, 0.5, batch, box=box if periodic else None, return_shifts=True)
    assert [each.resize_(1000).numel() for each in (x, batch, box, *results)] == [1000] * 5


def test_pygs_index_and_numpys_numbers_serve_as_arguments():
    torch.manual_seed(0)
    x, batch = cloud("random", [9, 9], 3)
    found = radius_graph(x, np.float32(1.5), Index(batch), max_num_neighbors=np.int32(3), box=np.full(3, 2.0))
    assert type(found) is torch.Tensor
    assert torch.equal(found, radius_graph(x, 1.5, batch, max_num_neighbors=3, box=2))
