import gc
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fusedgnn as fg
from fusedgnn.graph import cache, internal
from tests.oracles import dense_spmm, derivatives, randn, random_graph


@pytest.fixture(autouse=True)
def empty_cache():
    cache.clear()


def index_of(edges, seed=0):
    return torch.randint(50, (2, edges), generator=torch.Generator().manual_seed(seed))


def structure(index, nodes=50):
    return internal.structure(fg.Graph.from_edge_index(index, nodes))


def test_equal_content_is_built_once():
    index = index_of(100)
    assert structure(index) is structure(index.clone()) is structure(index.int())
    assert structure(index) is not structure(index, 51)


WRITES = {
    "torch": lambda index: index,
    "numpy": lambda index: index.numpy(),
    "data": lambda index: index.data,
}


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("edges", [5, 70_000])
@pytest.mark.parametrize("write", WRITES)
def test_any_write_is_noticed(write, edges, dtype):
    index = index_of(edges).to(dtype)
    for position in [(0, 0), (0, edges - 1), (1, edges // 2), (1, edges - 1)]:
        structure(index)
        WRITES[write](index)[position] = (int(index[position]) + 1) % 50
        assert torch.equal(fg.Graph.from_edge_index(index, 50).edge_index, index.long())


def test_a_reused_address_is_no_hit():
    memory = index_of(100).numpy()
    for seed in range(5):
        memory[:] = index_of(100, seed).numpy()
        assert torch.equal(fg.Graph.from_edge_index(torch.from_numpy(memory), 50).edge_index, index_of(100, seed))


def survivors(indices):
    references = [weakref.ref(structure(index)) for index in indices]
    gc.collect()
    return [i for i, reference in enumerate(references) if reference()]


def test_the_number_of_graphs_is_bounded():
    held = [index_of(20, seed) for seed in range(cache.MAX_GRAPHS + 9)]
    assert survivors(held) == list(range(9, len(held)))


def test_the_number_of_edges_is_bounded_but_the_newest_stays(monkeypatch):
    monkeypatch.setattr(cache, "MAX_EDGES", 250)
    monkeypatch.setattr(cache, "usable_memory", lambda: 1000)
    assert survivors([index_of(100, seed) for seed in range(5)]) == [3, 4]
    assert survivors([index_of(100), index_of(999)]) == [1]


def test_large_graphs_stay_while_their_tensors_live_and_memory_allows(monkeypatch):
    monkeypatch.setattr(cache, "MAX_EDGES", 250)
    assert survivors([index_of(300, seed) for seed in range(3)]) == [0, 1, 2]
    cache.clear()
    assert survivors(index_of(300, seed) for seed in range(6)) in ([5], [4, 5])


def test_past_mini_batches_go_but_a_held_graph_stays():
    held = index_of(30)
    kept = weakref.ref(structure(held))
    assert len(survivors(index_of(20, seed) for seed in range(100))) <= cache.MAX_ORPHANS + 2
    assert kept() is structure(held)


def test_a_graph_outlives_its_entry():
    graph, x = random_graph(), randn(17, 3).requires_grad_()
    expected = torch.autograd.grad(dense_spmm(graph, x).sum(), x)
    out = fg.spmm(graph, x)
    del graph
    cache.clear()
    gc.collect()
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x), expected)


def step(index):
    graph = fg.Graph.from_edge_index(index, 50)
    return derivatives(lambda *x: fg.spmm(graph, *x), [randn(50, 16), randn(graph.num_edges)])


def test_threads_may_meet_new_graphs_together():
    indices, barrier = [index_of(6000, seed) for seed in range(12)], threading.Barrier(4)

    def work(_):
        barrier.wait()
        return [step(index) for index in indices]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(4)))
    torch.testing.assert_close(results, [[step(index) for index in indices]] * 4, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_works_after_its_parent_used_threads_and_while_it_holds_the_lock():
    x, known, new = randn(50, 16), index_of(70_000), index_of(70_001)

    def totals():
        # Too small for torch's own threads, which would hang in the child.
        return [fg.spmm(fg.Graph.from_edge_index(index, 50), x).tolist() for index in (known, new)]

    expected = totals()
    cache.clear()
    structure(known)
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(totals()))
    with cache._lock:
        child.start()
    try:
        assert receiver.poll(60)
        assert receiver.recv() == expected
    finally:
        child.kill()
        child.join()
