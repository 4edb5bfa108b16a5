"""Guesses and our own bugs cost time, never a result. What runs depends on the call alone."""

import dataclasses
import gc
import subprocess
import sys
import weakref

import pytest
import torch

import fusedgnn as fg
from fusedgnn.backends.log import fused_so_far
from fusedgnn.capture import liveness, stack
from fusedgnn.tape import calls, costs, regions
from tests.capture.twice import EDGES, graph, same, summed, with_gradients


def in_a_tuple(x, i):
    m = x[i[0]].sin() * x[i[1]]
    return m, summed(m, i[1]).cumsum(1)


def through_a_helper(x, i):
    def both(m):
        return m, summed(m, i[1]).cumsum(1)

    m = x[i[0]].sin() * x[i[1]]
    return both(m)


def kept_by_a_helper(x, i):
    def total(m, kept):
        kept.append(m)
        out = summed(m, i[1])
        return out.cumsum(1)

    m, kept = x[i[0]].sin() * x[i[1]], []
    out = total(m, kept)
    return kept[0], out


def behind_a_branch(x, i):
    m = x[i[0]].sin() * x[i[1]]
    return m if len(x) else x, summed(m, i[1]).cumsum(1)


def in_a_handler(x, i):
    m = x[i[0]].sin() * x[i[1]]
    try:
        out = summed(m, i[1]).cumsum(1)
        raise KeyError
    except KeyError:
        return m, out


@pytest.mark.usefixtures("thresholds_off")
@pytest.mark.parametrize("is_checked", [True, False])
@pytest.mark.parametrize("layer", [in_a_tuple, through_a_helper, kept_by_a_helper, behind_a_branch, in_a_handler])
def test_returned_messages_lie_on_the_path_of_the_gradient(layer, is_checked, monkeypatch):
    def experiment(convert):
        messages, out = convert(layer)(*graph())
        return torch.autograd.grad(out.square().sum(), messages)

    monkeypatch.setattr(liveness, "IS_CHECKED", is_checked)
    same(experiment, fuses=is_checked)


@pytest.mark.usefixtures("thresholds_off")
@pytest.mark.skipif(not liveness.IS_CHECKED, reason="every local counts as reachable on this interpreter")
def test_messages_that_are_never_read_again_are_not_stored():
    def layer(x, i):
        m = x[i[0]].sin() * x[i[1]]
        return summed(m, i[1]).cumsum(1)

    rows = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: rows.append(len(t)) or t, lambda t: t):
        fg.accelerate(layer)(*graph())
    assert rows
    assert EDGES not in rows


@pytest.mark.usefixtures("thresholds_off")
@pytest.mark.parametrize(("owner", "name", "width"), [(calls, "apply", 11), (regions, "lower", 13)])
@pytest.mark.parametrize("bug", [KeyError, RuntimeError])
def test_a_bug_of_ours_runs_the_calls_on_torch(owner, name, width, bug, monkeypatch):
    def fail(*args):
        raise bug("planted")

    def layer(x, i):
        return summed(x[i[0]].tanh() * x[i[1]], i[1])

    x, edge_index = torch.randn(30, width + (bug is KeyError), requires_grad=True), graph()[1]
    monkeypatch.setattr(owner, name, fail)
    with fg.explain() as log:
        outs = [each(x, edge_index) for each in (fg.accelerate(layer), layer)]
    regions.plan.cache_clear()
    torch.testing.assert_close(*[(out, torch.autograd.grad(out.sum(), x)) for out in outs])
    assert log
    assert all("planted" in entry.reason for entry in log)


def test_an_earlier_call_and_an_open_log_change_nothing():
    batch = dataclasses.make_dataclass("Batch", ["x", "index"])
    model = fg.accelerate(lambda given: summed(given.x[given.index[0]].tanh(), given.index[1]))
    model(batch(*graph()))
    large, before = batch(graph()[0], torch.randint(30, (2, 50_000))), fused_so_far()
    model(large)
    assert fused_so_far() == before + 1
    with fg.explain() as log:
        model(large)
    assert [entry.fused for entry in log] == [True]


@pytest.mark.usefixtures("thresholds_off")
def test_watching_ends_after_many_other_calls_and_resumes_behind_the_method():
    class Decoder(torch.nn.Module):
        def forward(self, x):
            for _ in range(costs.MOST_IDLE_CALLS):
                x = x * 0.5 + 1
            watched.append(stack.active() is not None)
            return x

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder = Decoder()

        def forward(self, x, i):
            waiting = x[i[0]].sin()
            return summed(self.decoder(x)[i[0]] * x[i[1]] * waiting, i[1])

    def experiment(convert):
        x, edge_index = graph()
        return with_gradients(convert(Model())(x, edge_index), x)

    watched = []
    same(experiment)
    assert watched == [False, False]


@pytest.mark.thinned
@pytest.mark.parametrize("name", ["_swap_tensor_impl", "_len_torch_dispatch_stack"])
def test_a_missing_private_name_only_leaves_things_unfused(name):
    code = f"""
import torch, torch_geometric.nn as pyg, torch._dynamo
kept = torch._C.{name}
del torch._C.{name}
import fusedgnn as fg, fusedgnn.compat
torch._C.{name} = kept
assert fusedgnn.compat.MISSING
x, edges = torch.randn(30, 8), torch.randint(30, (2, 90))
for layer in (pyg.GCNConv(8, 8), pyg.EdgeConv(torch.nn.Linear(16, 8))):
    expected = layer(x, edges)
    torch.testing.assert_close(fg.accelerate(layer)(x, edges), expected)
graph = fg.Graph.from_edge_index(edges, 30)
torch.testing.assert_close(fg.propagate(graph, lambda x_j: x_j * 2, x=x), fg.spmm(graph, x) * 2)
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True)


def test_a_logged_refusal_keeps_no_local_alive(thresholds_off):
    class Layer(torch.nn.Module):
        def forward(self, x, i):
            local, index = x + 1, i[1][:, None].expand(-1, x.shape[1])
            self.reference = weakref.ref(local)
            return local.scatter_reduce(0, index, x[i[0]].sin(), "amax").detach()

    layer = fg.accelerate(Layer())
    gc.disable()
    try:
        with fg.explain() as log:
            layer(*graph())
        assert layer.reference() is None
    finally:
        gc.enable()
    assert any("freshly filled" in entry.reason for entry in log)
