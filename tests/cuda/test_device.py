"""Graphs, tuning and algorithms on a GPU. Under the interpreter the device is the CPU, treated as a GPU would be."""

import json
import pickle
import weakref
from pathlib import Path

import pytest
import torch

import fusedgnn as fg
from fusedgnn.backends import tuning
from fusedgnn.backends.cuda import launch
from fusedgnn.backends.cuda.search import VIRTUAL_WARPS
from fusedgnn.graph import internal
from fusedgnn.graph.device import device_rows, device_work
from fusedgnn.program import catalogue
from tests.oracles import assert_right_search, check, dense_spmm, graph_of, on_cuda, randn, random_graph
from tests.random_programs import fused

pytestmark = pytest.mark.needs_triton


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_a_graph_is_checked_and_follows_changes_to_its_index(device):
    index, x = torch.tensor([[0, 1], [1, 2]], device=device), torch.tensor([1.0, 10, 100], device=device)
    graph = fg.Graph.from_edge_index(index, 3)
    assert isinstance(internal.structure(graph).stored, torch.Tensor)
    assert internal.structure(fg.Graph.from_edge_index(index, 3)) is internal.structure(graph)
    index[0, 0] = 2
    with fg.backend("cuda"):
        assert fg.spmm(fg.Graph.from_edge_index(index, 3), x).tolist() == [0, 100, 10]
        assert fg.spmm(pickle.loads(pickle.dumps(graph)), x).tolist() == [0, 1, 10]


def test_compiled_code_may_write_another_graph_into_the_same_tensor(device):
    program, x = catalogue.spmm("sum", False), torch.tensor([[1.0], [10]], device=device)
    index = torch.tensor([[0], [1]], device=device)
    for expected in ([[0], [1]], [[10], [0]]):
        (out,) = torch.ops.fusedgnn.run(program.text, "cuda", index, 2, 2, False, [1], [0], [x])
        assert out.tolist() == expected
        index.data.copy_(index.flip(0))  # as Inductor reuses a buffer


def test_a_moved_graph_is_freed_with_its_last_reference(device):
    graph = random_graph()
    moved = weakref.ref(internal.structure(graph.to(device, zero_copy=True)))
    assert moved() is None


def test_the_tuner_accepts_a_gradient_that_is_all_rounding(device, tmp_path, monkeypatch):
    graph, x = random_graph(3, 3, edges=9).to(device), randn(3, 2).to(device)
    bias = torch.ones(1, device=device, requires_grad=True)
    monkeypatch.setattr(launch.winners_on(graph.device), "path", lambda: tmp_path / "tuning.json")
    monkeypatch.setattr(launch.Launch, "changes", lambda *_: [{"edges": 1}, {"segment": 2}])
    monkeypatch.setattr(tuning, "_seconds", lambda *_: 1e-4)

    def step():
        fg.propagate(graph, lambda x_j: fg.softmax(x_j.tanh() + bias) * x_j, x=x).square().sum().backward()

    with fg.backend("cuda"):
        assert {found.candidates for found in fg.tune(step, budget=600)} == {3}
    launch.winners_on(graph.device).reload()


def test_a_hybrid_with_the_edges_in_host_memory(device):
    graph, x = random_graph(), randn(17, 5)
    with fg.backend("hybrid", host="reference", share=0.5, zero_copy=True):
        torch.testing.assert_close(fg.spmm(graph.to(device), x.to(device)).cpu(), dense_spmm(graph, x))
        torch.testing.assert_close(fg.spmm(graph, x), dense_spmm(graph, x))


def test_a_hybrid_searches_with_or_without_the_c_kernels(device):
    graph = random_graph(20, 20)
    with fg.backend("hybrid"):
        assert_right_search(fg.algorithms.bfs(graph.to(device), 0), graph, 0)


def test_rows_are_bucketed_by_degree_and_hubs_are_cut(device):
    degrees = [1, 0, 9, 3, 2, 4, 0, 5]
    graph = graph_of([(0, row) for row, degree in enumerate(degrees) for _ in range(degree)]).to(device)
    work, hubs = device_work(internal.structure(graph), "target", 4)
    used, is_hub = work.rows >= 0, hubs.rows >= 0
    assert (work.rows[used].tolist(), used[: work.segments].sum()) == ([2, 2, 2, 7, 7, 3, 5, 4, 0, 1, 6], 5)
    assert work.lengths[used].tolist() == [4, 4, 1, 4, 1, 3, 4, 2, 1, 0, 0]
    assert [each[is_hub].tolist() for each in hubs[:3]] == [[2, 7], [0, 3], [3, 2]]


@pytest.mark.parametrize("zero_copy", [False, True])
def test_a_graph_moves_with_its_weights(zero_copy, device):
    matrix, x = randn(7, 9).relu(), randn(9, 4)
    graph = fg.Graph.from_sparse(matrix.to_sparse_csr()).to(device, zero_copy=zero_copy)
    with fg.backend("cuda"):
        torch.testing.assert_close(fg.spmm(graph, x.to(device)).cpu(), matrix @ x)
    neighbours = device_rows(internal.structure(graph), "target").neighbours
    assert neighbours.is_pinned() if zero_copy and device != "cpu" else neighbours.device == torch.device(device)
    assert torch.equal(graph.to("cpu").edge_index, graph.edge_index.cpu())


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("repeats", [False, True])
def test_plain_sums_by_the_library_unless_an_edge_repeats(repeats, weighted, monkeypatch):
    monkeypatch.setattr("fusedgnn.backends.cuda.executable.RUNS_TO_REPAY", 0)
    monkeypatch.setattr("fusedgnn.backends.cuda.executable._LIBRARY_EDGES", 0)
    monkeypatch.setenv("FUSEDGNN_SCHEDULE", "modelled")
    cells = torch.randperm(110)[[*range(45), *[0] * repeats]]
    graph = fg.Graph.from_edge_index(torch.stack([cells // 10, cells % 10]), size=(11, 12))
    tensors = [randn(11, 16), randn(graph.num_edges)][: 1 + weighted]
    with fg.explain() as log:
        check(lambda *x: fg.spmm(*x).mul_(1), dense_spmm, graph, *tensors)
    assert log[0].tier == ("jit" if repeats else "library")
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    with fg.explain() as log:
        fg.spmm(graph, *tensors)
    assert log[0].tier == "jit"


def test_the_tuner_finds_stores_and_uses_a_schedule(device, tmp_path, monkeypatch):
    graph, x = random_graph(3, 3, edges=9).to(device), randn(3, 8).to(device)
    winners = launch.winners_on(graph.device)
    monkeypatch.setattr(winners, "path", lambda: tmp_path / "tuning.json")
    monkeypatch.setattr(tuning, "_seconds", lambda launch, s: 1e-4 * (3 - (s.edges == 2) - (s.segment == 64)))
    used = []
    with fg.backend("cuda"):
        (found,) = fg.tune(lambda: fg.spmm(graph, x), budget=600)
        with tuning.observing(lambda op, launch: used.append(launch.schedule())):
            fg.spmm(graph, x)
    winners.reload()
    assert (found.schedule.edges, found.schedule.segment, used) == (2, 64, [found.schedule])
    assert list(json.loads(winners.path().read_text())["schedules"].values()) == [vars(found.schedule)]


def test_a_version_1_tuning_file_opens(device, monkeypatch):
    graph, winners = random_graph(3, 3, edges=9).to(device), launch.winners_on(torch.device(device))
    monkeypatch.setattr(winners, "path", lambda: Path(__file__).parents[1] / "formats" / "tuning-cuda-1.json")
    winners.reload()
    used = []
    with fg.backend("cuda"), tuning.observing(lambda op, launch: used.append(launch.schedule())):
        fg.spmm(graph, randn(3, 8).to(device))
    winners.reload()
    assert [(each.edges, each.segment) for each in used] == [(2, 64)]


@pytest.mark.parametrize("direction", ["top-down", "bottom-up", "auto"])
@pytest.mark.parametrize("lanes", [None, VIRTUAL_WARPS[0], 8, VIRTUAL_WARPS[-1]])
def test_a_search_finds_the_right_tree(lanes, direction, device):
    index = torch.cat([torch.randint(44, (2, 130)), torch.stack([torch.full((40,), 3), torch.randint(44, (40,))])], 1)
    graph, source = fg.Graph.from_edge_index(index, 47), int(index[0, 0])
    with fg.backend("cuda", virtual_warp=lanes), fused() as log:
        found = fg.algorithms.bfs(graph.to(device), source, direction)
    assert_right_search(found, graph, source)
    assert on_cuda(log)
    assert direction != "auto" or len({level.direction for level in found.trace}) == 2


def test_pagerank(device):
    graph = random_graph(12, 12)
    with fg.backend("cuda"), fg.explain() as log:
        ranks = fg.algorithms.pagerank(graph.to(device), 0.5, tolerance=1e-6)
    links = torch.zeros(12, 12).double().index_put(tuple(graph.edge_index), torch.ones(60).double(), accumulate=True)
    links[links.sum(1) == 0] = 1
    expected = torch.linalg.solve(torch.eye(12) - 0.5 * (links / links.sum(1, True)).T, links.new_full((12,), 0.5 / 12))
    torch.testing.assert_close(ranks.cpu(), expected, rtol=0, atol=1e-6)
    assert on_cuda(log)


@pytest.mark.skipif("config.getoption('kernels') != 'gpu'", reason="needs a GPU")
def test_the_current_stream_is_used_and_a_step_can_be_captured():
    graph, x = random_graph(300, 300, edges=9000, hubs=True).to("cuda"), randn(300, 4, 32).cuda()
    expected, recording = fg.attention(graph, x * 2, x * 2, x * 2), torch.cuda.CUDAGraph()
    with torch.cuda.graph(recording):  # which fails at any wait, and misses work on another stream
        out = fg.attention(graph, x, x, x)
    x *= 2
    recording.replay()
    assert torch.equal(out, expected)
