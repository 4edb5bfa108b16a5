import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusedgnn as fg
from fusedgnn.algorithms import factorisation
from fusedgnn.training.embeddings import node_classification
from tests.oracles import dense_netmf
from tests.random_programs import fused


def graph_of(data):
    return fg.Graph.from_edge_index(data.edge_index, data.num_nodes)


def gram_error(vectors, expected):
    """Singular vectors are fixed only up to rotation, so compare the dot products."""
    got, want = (each.double() @ each.double().T for each in (vectors, expected))
    return float((got - want).norm() / want.norm())


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("window", "negatives"), [(1, 1), (3, 2), (10, 1)])
def test_with_room_for_every_direction_it_is_the_dense_method(window, negatives, backend, monkeypatch):
    monkeypatch.setattr(factorisation, "_ROWS", 47)
    monkeypatch.setattr(factorisation, "_LARGE_GRAPH", 0)  # for several blocks
    torch.manual_seed(0)
    edge_index = torch.randint(140, (2, 400))  # one-way, with loops, repeats and ten isolated nodes
    with fg.backend(backend), fg.explain() as log:
        vectors = fg.algorithms.netmf(fg.Graph.from_edge_index(edge_index, 150), 90, window=window, negatives=negatives)
    assert {(entry.op, entry.backend) for entry in log} == {("spmm", backend)}
    assert (vectors.shape, vectors.dtype, vectors.is_contiguous()) == ((150, 90), torch.float32, True)
    assert gram_error(vectors, dense_netmf(edge_index, 150, 90, window, negatives)) < 1e-3
    assert not vectors[140:].any()


def test_truncation_and_sampling_stay_close_to_the_dense_method():
    data = fg.load("communities:nodes=1200,edges=12000,community_size=100")
    expected = dense_netmf(data.edge_index, 1200, 12)
    with fused():
        every, half = (fg.algorithms.netmf(graph_of(data), 12, columns=count, seed=0) for count in (1200, 600))
    assert gram_error(every, expected) < 0.01
    assert gram_error(half, expected) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cora", "amazon-photo.npz"])
def test_its_f1_is_that_of_the_dense_method(name, real_data):
    data = fg.load(real_data / name)
    both = fg.algorithms.netmf(graph_of(data), seed=0), dense_netmf(data.edge_index, data.num_nodes, 128)
    ours, exact = (node_classification(vectors, data.y)["micro_f1"] for vectors in both)
    assert ours == pytest.approx(exact, abs=0.01)


def test_no_tensor_grows_with_the_columns():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.extend(each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor))
            return result

    graph = graph_of(fg.load("erdos-renyi:nodes=3000,edges=12000"))
    with Sizes():
        fg.algorithms.netmf(graph, 8)
    assert 3000 * 8 <= max(sizes) < 3000 * 600


def test_awkward_graphs_give_finite_results_that_repeat():
    star = torch.stack([torch.zeros(300, dtype=torch.int64), torch.arange(1, 301)])
    for edge_index, nodes in [*((star[:, :0], n) for n in (0, 1, 50)), (star[:, :1], 2), (star, 400)]:
        graph, steps = fg.Graph.from_edge_index(edge_index, nodes), []
        vectors = fg.algorithms.netmf(graph, 5, columns=290, seed=3, progress=lambda *step, s=steps: s.append(step))
        assert vectors.shape == (nodes, 5)
        assert vectors.isfinite().all()
        assert torch.equal(vectors, fg.algorithms.netmf(graph, 5, columns=290, seed=3))
    assert steps == [(256, 290), (290, 290)]
