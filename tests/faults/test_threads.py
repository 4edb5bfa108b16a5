"""Python threads, forked workers and changes of torch's thread count neither hang nor change a bit."""

import faulthandler
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch

import fusedgnn as fg

pytestmark = [pytest.mark.needs_c, pytest.mark.filterwarnings("ignore:.*fork")]

NODES, EDGES = 200, 12_000  # enough for the kernels to use every thread, and for one row to be cut into segments


def gated(x_i, x_j):
    return fg.softmax((x_i * x_j).sum(-1, keepdim=True)) * x_j.tanh()


def layer(make, edge_index, x):
    module = make()
    for number, parameter in enumerate(module.parameters()):  # torch's generator is shared among threads
        parameter.detach().copy_(torch.arange(number, number + parameter.numel()).sin().view_as(parameter))
    return module(x, edge_index)


def traced_layer():
    from torch_geometric.nn import ResGatedGraphConv

    return fg.accelerate(ResGatedGraphConv(8, 8))


def operation(call, edge_index, x):
    return call(fg.Graph.from_edge_index(edge_index, NODES), x)


JOBS = {
    "spmm": partial(operation, lambda graph, x: fg.spmm(graph, x, reduce="max")),
    "attention": partial(operation, lambda graph, x: fg.attention(graph, *[x.view(-1, 2, 4)] * 3)),
    "propagate": partial(operation, lambda graph, x: fg.propagate(graph, gated, x=x)),
    "gcn": partial(layer, lambda: fg.nn.GCNConv(8, 8)),
    "gat": partial(layer, lambda: fg.nn.GATConv(8, 4, heads=2)),
    "traced": partial(layer, traced_layer),
}


def result(name, between=lambda: None):
    """The bits of a job's output and gradient on a new graph, and what ran."""
    generator = torch.Generator().manual_seed(0)
    edge_index = torch.randint(NODES, (2, EDGES), generator=generator)
    edge_index[1, : EDGES // 2] = 0
    x = torch.randn(NODES, 8, generator=generator, requires_grad=True)
    with fg.backend("cpu"), fg.explain() as log:
        out = JOBS[name](edge_index, x)
        between()
        (gradient,) = torch.autograd.grad(out, x, out.detach())
    assert log
    assert all(entry.fused for entry in log), log
    return out.detach().numpy().tobytes(), gradient.numpy().tobytes(), [e.op for e in log if "backward" in e.op]


@pytest.fixture(scope="module")
def expected():
    return {name: result(name) for name in JOBS}


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@contextmanager
def switching_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


def race_from_cold():
    faulthandler.dump_traceback_later(400, exit=True)
    names = [*JOBS] * 2
    start = threading.Barrier(len(names))
    with ThreadPoolExecutor(len(names)) as pool:
        found = list(pool.map(lambda name: (start.wait(), result(name))[1], names))
    print([name for name, each in zip(names, found, strict=True) if each != result(name)])


def test_threads_import_load_and_trace_at_once(run_as_script):
    assert run_as_script().strip() == "[]"


def test_threads_share_a_graph_and_a_layer():
    torch.manual_seed(0)
    edge_index, inputs = torch.randint(NODES, (2, EDGES)), torch.randn(8, NODES, 8)
    layers = [fg.nn.GCNConv(8, 8, cached=True), traced_layer()]

    def gradients(x):
        out = layers[1](layers[0](x, edge_index), edge_index)
        return torch.autograd.grad(out, [layers[0].lin.weight, layers[1].lin_key.weight], out.detach())

    with switching_often(), ThreadPoolExecutor(4) as pool:
        found = list(pool.map(gradients, inputs))
    torch.testing.assert_close(found, list(map(gradients, inputs)), rtol=0, atol=0)


def test_threads_create_back_ends_at_once():
    def choose(_):
        kept = []  # alive, so that each choice has many to look through
        for _ in range(150):
            with fg.backend("hybrid", accelerator="reference", share=0.5) as instance:
                kept.append(instance)
        return len(set(map(id, kept)))

    with switching_often(), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(choose, range(4))) == [150] * 4


@pytest.mark.parametrize(("forward", "backward"), [(1, 3), (3, 1)])
def test_the_thread_count_changes_between_forward_and_backward(forward, backward, expected, set_threads):
    for name in JOBS:
        set_threads(forward)
        assert result(name, partial(set_threads, backward)) == expected[name], name


def test_forked_workers_run_operations_and_layers(expected, set_threads):
    set_threads(2)
    result("spmm")  # starts OpenMP's threads, which a child does not have
    loader = torch.utils.data.DataLoader(
        list(JOBS), None, collate_fn=result, num_workers=2, multiprocessing_context="fork", timeout=120
    )
    assert list(map(tuple, loader)) == list(expected.values())


@pytest.mark.parametrize("lock", ["expressions", "cffi", "property"])
def test_a_fork_while_another_thread_holds_a_lock(lock, expected, in_child):
    from fusedgnn.native import ffi
    from fusedgnn.program import expr, form

    if lock == "property" and sys.version_info >= (3, 12):
        pytest.skip("cached properties have no lock")
    held = {"expressions": expr._interning, "cffi": ffi()._lock}.get(lock) or form.Program.nodes.lock
    taken = threading.Event()

    def hold():
        with held:
            taken.set()
            time.sleep(0.2)

    def work():
        return len(form.Program("new", (), (expr.const(0.125),)).nodes), ffi().sizeof("char[1234]")

    (thread := threading.Thread(target=hold)).start()
    taken.wait()
    assert in_child(work) == (1, 1234)
    thread.join()


if __name__ == "__main__":
    race_from_cold()
