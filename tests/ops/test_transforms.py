"""torch.compile, torch.func and forward mode, against the same transform of dense torch."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fusedgnn as fg
from tests.oracles import OPERATIONS, dense_spmm, derivatives, graph_of, operation, randn, random_graph
from tests.slow import slow


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4)


def directions(tensors, seed=7):
    return tuple(randn(*tensor.shape, seed=seed) for tensor in tensors)


def batch(tensor, dim=0):
    return torch.stack([tensor, tensor.cos(), tensor * 2], dim)


def loss(f):
    return lambda *x: f(*x).sin().sum()


def every(x):
    return tuple(range(len(x)))


def nested_jvp(f, x):
    return func.jvp(lambda *y: func.jvp(f, y, directions(x))[1], x, directions(x, 8))


def dual_numbers(f, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(*map(forward_ad.make_dual, x, directions(x)))))


def forward_over_backward(f, x):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(t.clone().requires_grad_(), d) for t, d in zip(x, directions(x), strict=True)]
        return [forward_ad.unpack_dual(g).tangent for g in torch.autograd.grad(loss(f)(*duals), duals)]


def batched_gradients(f, x):
    x = [tensor.clone().requires_grad_() for tensor in x]
    out = f(*x)
    return torch.autograd.grad(out, x, batch(randn(*out.shape)), is_grads_batched=True)


TRANSFORMS = {
    "grad": lambda f, x: func.grad(loss(f), every(x))(*x),
    "vmap": lambda f, x: func.vmap(f)(*map(batch, x)),
    "vmap of one": lambda f, x: func.vmap(lambda first: f(first, *x[1:]), 1, 1)(batch(x[0], 1)),
    "vmap of vmap": lambda f, x: func.vmap(func.vmap(f))(*(batch(batch(t)) for t in x)),
    "vmap of nothing": lambda f, x: func.vmap(f)(*(batch(t)[:0] for t in x)),
    "vmap of grad": lambda f, x: func.vmap(func.grad(loss(f), every(x)))(*map(batch, x)),
    "backward of vmap": lambda f, x: derivatives(func.vmap(f), list(map(batch, x))),
    "jvp": lambda f, x: func.jvp(f, x, directions(x)),
    "backward of jvp": lambda f, x: derivatives(lambda *y: func.jvp(f, y, directions(x))[1], x),
    "nested jvp": nested_jvp,
    "jacrev": lambda f, x: func.jacrev(f, every(x))(*x),
    "jacfwd": lambda f, x: func.jacfwd(f, every(x))(*x),
    "hessian": lambda f, x: func.hessian(loss(f), every(x))(*x),
    "jacfwd of jacfwd": lambda f, x: func.jacfwd(func.jacfwd(loss(f)))(*x),
    "jvp of jvp of grad": lambda f, x: nested_jvp(func.grad(loss(f)), x),
    "dual numbers": dual_numbers,
    "forward over backward": forward_over_backward,
    "batched gradients": batched_gradients,
    "vectorized jacobian": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "vectorized hessian": lambda f, x: torch.autograd.functional.hessian(loss(f), x, vectorize=True),
    "vectorized forward jacobian": lambda f, x: torch.autograd.functional.jacobian(
        f, x, vectorize=True, strategy="forward-mode"
    ),
    "checkpoint": lambda f, x: derivatives(lambda *y: checkpoint(f, *y, use_reentrant=False), x),
    "functionalize": lambda f, x: func.functionalize(f)(*x),
}


@pytest.mark.parametrize("name", [slow("max"), "softmax"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transform(transform, name):
    graph = random_graph(4, 4, edges=7)
    ours, dense, tensors = operation(name, graph, 2)
    expected = TRANSFORMS[transform](lambda *x: dense(graph, *x), tuple(tensors))
    close(TRANSFORMS[transform](lambda *x: ours(graph, *x), tuple(tensors)), expected)


@pytest.mark.parametrize("transform", ["vmap of grad", "jvp", "nested jvp", "batched gradients"])
def test_attention_on_a_graph_first_seen_inside_a_transform(transform):
    index = random_graph(6, 5, edges=11 + len(transform)).edge_index.flip(1)
    _, dense, tensors = operation("attention", graph_of([], size=(6, 5)))
    with fg.explain() as log:
        actual = TRANSFORMS[transform](
            lambda *x: fg.attention(fg.Graph.from_edge_index(index * 1, size=(6, 5)), *x), tuple(tensors)
        )
    assert all(entry.fused for entry in log) == (transform in ("vmap of grad", "jvp"))
    graph = fg.Graph.from_edge_index(index, size=(6, 5))
    close(actual, TRANSFORMS[transform](lambda *x: dense(graph, *x), tuple(tensors)))


def test_dropout_under_vmap_follows_its_randomness_option():
    graph = random_graph()
    tensors = [t.expand(2, *t.shape) for t in operation("attention", graph)[2]]
    for randomness in ("same", "different"):
        out = func.vmap(lambda *x: fg.attention(graph, *x, dropout=0.5), randomness=randomness)(*tensors)
        assert torch.equal(*out) == (randomness == "same")


def test_vmap_over_graphs_is_refused():
    with pytest.raises(ValueError, match="cannot be batched by vmap"):
        func.vmap(lambda index: fg.spmm(fg.Graph.from_edge_index(index, 2), torch.ones(2)))(torch.zeros(3, 2, 4).long())


@pytest.fixture
def compiled():
    torch.compiler.reset()
    yield lambda f, backend="aot_eager": torch.compile(f, fullgraph=True, dynamic=True, backend=backend)
    torch.compiler.reset()


# No two sizes are equal, or the compiler would assume that they always are.
SIZES = [(17, 12, 60), (23, 31, 200), (9, 40, 77)]


def compiling_only_for_the_first(size):
    return torch.compiler.set_stance("default" if size == SIZES[0] else "fail_on_recompile")


@pytest.mark.parametrize("name", OPERATIONS)
def test_compiling_with_a_graph_argument(name, compiled):
    ours = OPERATIONS[name][0]
    function = compiled(lambda graph, *x: ours(graph, *x).tanh())
    for size in SIZES:
        graph = random_graph(*size)
        _, dense, tensors = operation(name, graph, 5)
        with fg.explain() as log, compiling_only_for_the_first(size):
            actual = derivatives(lambda *x, graph=graph: function(graph, *x), tensors)
        assert [entry.fused for entry in log] == [True, True]
        close(actual, derivatives(lambda *x, graph=graph, dense=dense: dense(graph, *x).tanh(), tensors))


def two_hops(spmm, index, x, weight):
    graph = fg.Graph.from_edge_index(index, len(x))
    return spmm(graph, spmm(graph, x, weight).tanh(), None, "mean")


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.needs_inductor)])
def test_compiling_with_the_graph_made_inside(backend, compiled):
    function = compiled(lambda *x: two_hops(fg.spmm, *x), backend)
    for size in SIZES:
        nodes, _, edges = size
        index, tensors = random_graph(nodes, nodes, edges).edge_index, [randn(nodes, 5), randn(edges)]
        expected = derivatives(lambda *x, index=index: two_hops(dense_spmm, index, *x), tensors)
        with compiling_only_for_the_first(size):
            close(derivatives(lambda *x, index=index: function(index, *x), tensors), expected)
    index[0, 3] = nodes
    with pytest.raises(IndexError, match="edge 3"):
        derivatives(lambda *x: function(index, *x), tensors)


def test_compiled_code_may_return_a_graph(compiled):
    graph, x = random_graph(), randn(17, 3)
    made = compiled(lambda index: fg.Graph.from_edge_index(index + 0, size=(17, 12)))(graph.edge_index)
    close(fg.spmm(made, x), dense_spmm(graph, x))


def test_compiled_dropout_draws_anew_and_uses_one_mask_in_both_passes(compiled):
    graph = random_graph()
    query, key, value = operation("attention", graph)[2]
    function = compiled(lambda value: fg.attention(graph, query, key, value, dropout=0.5))
    first, second = function(value.requires_grad_()), function(value)
    assert not torch.equal(first, second)
    # The output is linear in the values.
    close((torch.autograd.grad(first.sum(), value)[0] * value).sum(), first.sum())


def test_compiled_attention_follows_its_width_and_scale(compiled):
    graph, function = random_graph(), compiled(fg.attention)
    for width, scale in [(5, None), (7, None), (7, 0.3), (7, 0.6)]:
        _, dense, tensors = operation("attention", graph, width)
        close(function(graph, *tensors, scale=scale), dense(graph, *tensors, scale=scale))


def test_compiled_code_follows_the_chosen_back_end(compiled):
    graph, x = random_graph(), randn(17, 3)
    function = compiled(lambda x: fg.spmm(graph, x))
    for name in ("cpu", "reference", "cpu"):
        with fg.backend(name), fg.explain() as log:
            close(derivatives(function, [x]), derivatives(lambda x: dense_spmm(graph, x), [x]))
        assert {entry.backend for entry in log} == {name}


@pytest.mark.parametrize("transform", ["grad", "vmap", "jvp"])
def test_compiling_a_transform(transform, compiled):
    graph, x = random_graph(), randn(17, 3)
    apply = {
        "grad": lambda f, x: func.grad(loss(f))(x),
        "vmap": lambda f, x: func.vmap(f)(batch(x)),
        "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    }[transform]
    close(compiled(lambda x: apply(lambda y: fg.spmm(graph, y), x))(x), apply(lambda y: dense_spmm(graph, y), x))
