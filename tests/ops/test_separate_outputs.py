"""Each result of a message that returns a tuple has a history of its own, as it would have in torch."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric.utils import scatter, softmax

import fusedgnn as fg
from fusedgnn import compat

NODES, EDGES, WIDTH = 23, 140, 12
EDGE_INDEX = torch.randint(NODES, (2, EDGES), generator=torch.Generator().manual_seed(0))
GRAPH = fg.Graph.from_edge_index(EDGE_INDEX, NODES)


def messages(normalise, x_i, x_j, u_j, v_j):
    """Both need the softmax's sums, which are private outputs. Only the first has `u`, and only the second `v`."""
    weights = normalise((x_i * x_j).sum(-1, keepdim=True) / 4)
    return weights * u_j.sin(), (weights * v_j).tanh() + u_j.detach()


def fused(x, u, v):
    return fg.propagate(GRAPH, partial(messages, fg.softmax), x=x, u=u, v=v)


def stock(x, u, v):
    j, i = EDGE_INDEX
    return tuple(scatter(each, i, 0, NODES) for each in messages(partial(softmax, index=i), x[i], x[j], u[j], v[j]))


def leaves():
    torch.manual_seed(1)
    return [torch.randn(NODES, WIDTH, dtype=torch.float64, requires_grad=True) for _ in range(3)]


def loss(*outputs):
    return sum(each.cos().sum() for each in outputs)


def kernels_of(use):
    """The programs that `use(fused, x, u, v)` runs. It must give what it gives with `stock`."""
    with fg.explain() as log:
        found = use(fused, *leaves())
    assert_close(found, use(stock, *leaves()))
    assert log
    assert all(entry.fused for entry in log)
    return [entry.op for entry in log]


def test_all_outputs_share_one_backward_program():
    assert kernels_of(lambda f, *inputs: grad(loss(*f(*inputs)), inputs)) == ["propagate", "propagate.backward"]


@pytest.mark.parametrize("used", [0, 1])
def test_nothing_runs_upstream_of_an_unused_output(used):
    def use(f, x, *own):
        calls, hidden = [], [each.exp() for each in own]
        for i, each in enumerate(hidden):
            each.register_hook(lambda _, i=i: calls.append(i))
        outputs = f(x, *hidden)
        hidden[1 - used].detach().zero_()  # which exp has saved
        loss(outputs[used]).backward()
        assert calls == [used]
        assert own[1 - used].grad is None
        return x.grad, own[used].grad

    kernels_of(use)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_each_output_has_its_own_backward_pass(order):
    inputs, expected = leaves(), leaves()
    outputs = fused(inputs[0], inputs[1].exp(), inputs[2].exp())
    for i in order:
        loss(outputs[i]).backward()
    loss(*stock(expected[0], expected[1].exp(), expected[2].exp())).backward()
    assert_close([each.grad for each in inputs], [each.grad for each in expected])
    with pytest.raises(RuntimeError, match="second time"):
        loss(outputs[0]).backward()


def test_gradients_of_some_inputs_leave_nothing_for_the_next_pass():
    def use(f, *inputs):
        total = loss(*f(*inputs))
        return [grad(total, chosen, retain_graph=True) for chosen in (*inputs, inputs)]

    kernels_of(use)


def test_a_gate_may_run_before_the_other_cotangent_is_there():
    def use(f, *inputs):
        first, second = f(*inputs)
        with ThreadPoolExecutor(1) as pool:  # a new thread numbers its nodes from zero, so they run last
            late = pool.submit(loss, second).result()
        return grad(loss(first) + late, inputs)

    assert kernels_of(use).count("propagate.backward") == 2


@pytest.mark.thinned
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_second_derivatives(used):
    def use(f, *inputs):
        outputs = f(*inputs)
        (first,) = grad(loss(*[outputs[i] for i in used]), inputs[0], create_graph=True)
        return first, grad(loss(first, outputs[0]), inputs, allow_unused=True, materialize_grads=True)

    kernels_of(use)


def test_extremes_a_constant_output_and_one_tensor_as_two_operands():
    def message(x_i, x_j, u_j):
        return x_j, x_i * x_j, u_j.detach(), x_i + u_j

    (x, u, _), (j, i), reducers = leaves(), EDGE_INDEX, ["max", "min", "sum", "mean"]
    found = fg.propagate(GRAPH, message, reducers, x=x, u=u)
    expected = [scatter(m, i, 0, NODES, r) for m, r in zip(message(x[i], x[j], u[j]), reducers, strict=True)]
    assert [each.requires_grad for each in found] == [True, True, False, True]
    assert_close(grad(loss(*found), (x, u)), grad(loss(*expected), (x, u)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant):
    def use(f, *inputs):
        loss(*checkpoint(f, *inputs, use_reentrant=reentrant)).backward()
        return [each.grad for each in inputs]

    assert kernels_of(use).count("propagate.backward") == 1


def test_saved_tensor_hooks(tmp_path):
    def use(hooks, f, *inputs):
        with hooks():
            outputs = f(*inputs)
        return grad(loss(*outputs), inputs)

    kernels_of(partial(use, lambda: torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)))
    kernels_of(partial(use, lambda: fg.streaming.offload(torch.nn.Identity(), "1GiB", folder=tmp_path)))


def test_outputs_are_ordinary_tensors():
    def use(f, *inputs):
        first, second = f(*inputs)
        assert all(compat.base(each) is each and compat.use_count(each) == 1 for each in (first, second))
        other = torch.empty(0)
        compat.swap_contents(other, second)
        return grad(loss(first.mul_(2), other.relu_()), inputs)

    kernels_of(use)


def test_batched_cotangents():
    def jacobian(f, *inputs):
        return grad(f(*inputs), inputs, [torch.randn(3, NODES, WIDTH).double()] * 2, is_grads_batched=True)

    assert_close(jacobian(fused, *leaves()), jacobian(stock, *leaves()))


def test_threads_go_back_through_one_graph():
    inputs = leaves()
    outputs, expected = fused(*inputs), grad(loss(*stock(*inputs)), inputs)
    totals = [loss(*outputs) * k for k in range(1, 33)]
    with ThreadPoolExecutor(4) as pool:
        for k, found in enumerate(pool.map(lambda total: grad(total, inputs, retain_graph=True), totals), 1):
            assert_close([each / k for each in found], expected)


@pytest.mark.parametrize("fails", [False, True])
def test_memory_goes_without_the_collector(fails):
    def refuse(_):
        raise KeyError

    def step():
        x, u, v = leaves()
        if fails:
            u = u * 2
            u.register_hook(refuse)
        total = loss(*fused(x, u, v))
        try:
            grad(total, (x, u) if fails else x, create_graph=True)
        except KeyError:
            grad(loss(x), x)  # the engine drops the failed pass's queue
        return [weakref.ref(each) for each in (x, v)]

    step()
    gc.disable()
    try:
        assert [each() for each in step()] == [None, None]
    finally:
        gc.enable()
