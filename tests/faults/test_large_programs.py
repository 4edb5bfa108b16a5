"""Absurd programs are refused under a cap on memory and processor time, and those just within the limits run."""

import copy
import resource
import sys
from pathlib import Path

import pytest
import torch
from torch_geometric.nn import MessagePassing

import fusedgnn as fg
from fusedgnn.native import Unavailable
from fusedgnn.program import derive, layers, limits, passes

pytestmark = [pytest.mark.needs_c, pytest.mark.filterwarnings("ignore:.*slower reference back end")]

EDGES = torch.tensor([[0, 1, 2, 3, 3, 1], [1, 0, 1, 2, 0, 3]])


def features(*shape):
    x = torch.rand(4, *shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return x.requires_grad_()


def repeated(step, times, y):
    for _ in range(times):
        y = step(y)
    return y


def summed(terms):
    """In a tree, which is shallow."""
    return terms[0] if len(terms) == 1 else summed(terms[::2]) + summed(terms[1::2])


def fused(function, x):
    return fg.propagate(fg.Graph.from_edge_index(EDGES, 4), lambda x_j: function(x_j), x=x)


def plain(function, x):
    messages = function(x[EDGES[0]])
    return messages.new_zeros(4, *messages.shape[1:]).index_add(0, EDGES[1], messages)


def with_gradient(out, x):
    return out, *torch.autograd.grad(out.square().sum(), x)


def shuffled(y):
    return y.transpose(1, 2) * y.permute(0, *range(2, y.dim()), 1)


def joined_both_ways(y):
    return torch.cat([torch.cat([y, y], 1)] * 2, 2)


@pytest.fixture
def refusal(in_child):
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a cap on address space")
    fused(lambda y: y, features(2))

    def capped(function):
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        for kind, most in ((resource.RLIMIT_AS, pages * resource.getpagesize() + 2**28), (resource.RLIMIT_CPU, 20)):
            resource.setrlimit(kind, (most, most))
        function()

    def message(function):
        error = in_child(capped, function)
        assert isinstance(error, ValueError), error
        return str(error)

    return message


ABSURD = {
    "chain": (lambda y: repeated(torch.tanh, 10**12, y), (2,), limits.MAX_DEPTH),
    "chain of softmaxes": (lambda y: repeated(fg.softmax, 10**12, y), (2,), limits.MAX_DEPTH),
    "sliced chain": (lambda y: repeated(torch.neg, 5000, y)[:, :1], (2,), limits.MAX_DEPTH),
    "endless unused work": (lambda y: repeated(lambda z: (-z, z)[1], 10**12, y), (2,), limits.MAX_TRACED),
    "wide sum": (lambda y: summed([y * i for i in range(1001)]), (2,), limits.MAX_OPERATIONS),
    "doubled cat": (lambda y: repeated(lambda z: torch.cat([z, z], 1), 100, y), (2,), limits.MAX_OPERATIONS),
    "cat of a million": (lambda y: torch.cat([y] * 10**6, 1), (2,), limits.MAX_OPERATIONS),
    "nested cat": (lambda y: repeated(joined_both_ways, 40, y).unsqueeze(1), (2, 2), limits.MAX_ITEM_VALUES),
    "repeat": (lambda y: y.repeat(1, 10**12).sum(1), (2,), limits.MAX_ITEM_VALUES),
    "doubled repeat": (lambda y: repeated(lambda z: z.repeat(1, 2), 60, y), (2,), limits.MAX_ITEM_VALUES),
    "split": (lambda y: y.expand(-1, 10**7).split(1, 1), (1,), limits.MAX_OPERATIONS),
    "every order of the axes": (lambda y: repeated(shuffled, 60, y), (2,) * 10, limits.MAX_STEPS),
}


@pytest.mark.thinned
@pytest.mark.parametrize("name", ABSURD)
def test_an_absurd_function_is_refused(name, refusal):
    function, shape, limit = ABSURD[name]
    assert refusal(lambda: fused(function, features(*shape))).endswith(f"the limit is {limit}")


@pytest.mark.slow
def test_an_absurd_derivative_is_refused(refusal):
    def differentiate():
        x = features(2)
        y = fused(lambda y: repeated(torch.sin, 190, y), x)
        repeated(lambda y: torch.autograd.grad(y.sum(), x, create_graph=True)[0], 100, y)

    assert refusal(differentiate).endswith(f"too many to differentiate; the limit is {limits.MAX_STEPS}")


WITHIN = {
    "deepest": lambda y: repeated(torch.sin, limits.MAX_DEPTH - 2, y),
    "largest": lambda y: summed([y * (i + 0.1) for i in range(limits.MAX_OPERATIONS // 3 - 1)]),
    "most rounds": lambda y: repeated(lambda z: z / z.sum(1, keepdim=True), 60, y),
    "shared and sliced": lambda y: repeated(lambda z: (z + z) * 0.5, 95, y)[:, 1:],
}


@pytest.mark.parametrize("name", WITHIN)
def test_a_function_within_the_limits_runs_with_its_gradient(name, monkeypatch):
    def no_compiler(source, target):
        raise Unavailable("the kernel was generated, but compiling it would take too long for a test")

    monkeypatch.setattr("fusedgnn.backends.cpu.passes.load_kernel", no_compiler)
    x = features(3)
    torch.testing.assert_close(with_gradient(fused(WITHIN[name], x), x), with_gradient(plain(WITHIN[name], x), x))


@pytest.mark.parametrize("extra", [0, 1])
def test_the_deepest_kernel_runs_and_a_deeper_program_says_why_it_is_none(extra):
    def function(y):
        return repeated(torch.neg, limits.MAX_KERNEL_DEPTH - 3 + extra, y)

    x = features(3).detach()
    with fg.explain() as log:
        torch.testing.assert_close(fused(function, x), plain(function, x))
    assert [(entry.fused, "too large for a kernel" in entry.reason) for entry in log] == [(not extra, bool(extra))]


@pytest.mark.parametrize("depth", [limits.MAX_DEPTH - 1, 1500])
def test_a_layer_beyond_the_limits_is_left_to_torch(depth):
    class Deep(MessagePassing):
        def forward(self, x):
            return self.propagate(EDGES, x=x)

        def message(self, x_j):
            return repeated(torch.sin, depth, x_j)

    stock, x = Deep(), features(3)
    with fg.explain() as log:
        found = with_gradient(fg.accelerate(copy.deepcopy(stock))(x), x)
    torch.testing.assert_close(found, with_gradient(stock(x), x))
    assert any(entry.backend == "torch" and "the limit is" in entry.reason for entry in log)


def test_the_second_derivative_of_the_largest_layer_is_a_kernel():
    program = layers.gatv2("projected", ("sum", "mean", "max", "min"), "seed", False, True)
    for _ in range(2):
        wanted = tuple(operand.op == "operand" for operand in program.operands)
        forward = derive.saving(program, wanted)
        program, _ = derive.gradient(forward, wanted, derive.varying_outputs(forward, wanted))
    assert passes.split(program)
