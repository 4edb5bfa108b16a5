"""The table of traced operations against torch's own, on ordinary values and on ties, bounds and NaN."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.utils import scatter

import fusedgnn as fg
from tests.slow import slow_except

NODES, EDGES, WIDTH = 19, 90, 12
NAN, INF = math.nan, math.inf
WEIGHT, GAIN = torch.randn(2, 3 * WIDTH, 3 * WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
GAIN = GAIN[0]


def like(constant, x):
    return constant.to(x.dtype)


def linear(x, outputs=WIDTH):
    return F.linear(x, like(WEIGHT[:outputs, : x.shape[-1]], x), like(GAIN[:outputs], x))


def vectors(x):
    return x.view(-1, 3, WIDTH // 3)


def rotated_pairs(a, b):
    even, odd = a[:, ::2], a[:, 1::2]
    return a * b.cos() + torch.stack([-odd, even], -1).flatten(-2) * b.sin()


def complex_product(a, b):
    (re_a, im_a), (re_b, im_b) = a.chunk(2, -1), b.chunk(2, -1)
    return torch.cat([re_a * re_b - im_a * im_b, re_a * im_b + im_a * re_b], -1)


FUNCTIONS = "tan asin acos atan sinh cosh asinh acosh atanh arctan sinc exp2 log2 log10 deg2rad rad2deg logit"
STEPS = "ceil round trunc frac floor sgn nan_to_num isinf isfinite logical_not"
ACTIVATIONS = "hardswish hardsigmoid hardshrink softshrink tanhshrink celu rrelu"
OF_ONE = {
    **{name: getattr(torch, name) for name in f"{FUNCTIONS} {STEPS}".split()},
    **{name: getattr(F, name) for name in ACTIVATIONS.split()},
    "celu with alpha": lambda x: F.celu(x, 0.25),
    "threshold": lambda x: F.threshold(x, 0.5, 7.0),
    "logit with eps": lambda x: x.logit(0.25),
    "nan_to_num with values": lambda x: x.nan_to_num(3.0, posinf=4.0, neginf=-5.0),
    **{f"power {n}": lambda x, n=n: x**n for n in (3, 4, 5, 6, 7, 8, 9)},
}
OF_TWO = {
    **{name: getattr(torch, name) for name in ("atan2", "hypot", "fmax", "fmin")},
    **{name: getattr(torch, name) for name in ("logical_and", "logical_or", "logical_xor")},
    **{
        name: lambda a, b, name=name: getattr(F, name)(a, b, reduction="none")
        for name in ("mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss")
    },
    "addcmul": lambda a, b: torch.addcmul(like(GAIN[:1], a), a, b, value=0.3),
    "addcdiv": lambda a, b: a.addcdiv(a, b),
    "xor": lambda a, b: (a > 0) ^ (+b > 0),
}
OVER_FEATURES = {
    "max": lambda x: x.max(-1).values,
    "min": lambda x: torch.min(vectors(x), dim=1, keepdim=True)[0],
    "max's indices": lambda x: vectors(x).max(1).indices,
    "argmin": lambda x: x.argmin(1),
    "var": lambda x: x.var(1),
    "biased std": lambda x: vectors(x).std(-1, False, True),
    "std_mean": lambda x: torch.sub(*torch.std_mean(vectors(x), dim=(1, 2), correction=2)),
    "logsumexp": lambda x: vectors(x).logsumexp(1),
    "log_softmax": lambda x: F.log_softmax(x, dim=-1),
    "softmin": lambda x: F.softmin(x, 1),
    "softmax in float64": lambda x: x.softmax(-1, torch.float64),
    "sum with NumPy's names": lambda x: x.sum(axis=1, keepdims=True, dtype=torch.float64),
    "nanmean": lambda x: x.nanmean(1) + x.nansum(1),
    "any and all": lambda x: (x > 1).any(1) ^ x.all(1),
    "count_nonzero": lambda x: x.count_nonzero(1),
    **{f"norm {p}": lambda x, p=p: x.norm(p, -1) for p in (0.5, 1.5, 3, -INF)},
    "vector_norm": lambda x: torch.linalg.vector_norm(vectors(x), 4, (1, 2)),
    "glu": F.glu,
    "diff": lambda x: x.diff(2),
}
REARRANGING = {
    "unbind": lambda a, b: math.prod(vectors(a * b).unbind(1)),
    "narrow and select": lambda a, b: (a - b).narrow(1, -5, 4) * vectors(a + b).select(1, -1),
    "strides": lambda a, b: (a * b)[:, 1::3] * a[..., :8:2],
    "a list": lambda a, b: vectors(a * b)[:, [2, 0, 0], 1:].sin()[:, 1:, [1]],
    "tensor_split": lambda a, b: (a * b).tensor_split(5, 1)[2] + (a - b).tensor_split([3, -7], 1)[1],
    "flip and roll": lambda a, b: (a * b).flip(1) * vectors(a - b).roll((1, -1), (1, 2)).flatten(1),
    "movedim and mT": lambda a, b: (a * b).view(-1, 2, 3, 2).movedim(1, -1).mT.swapaxes(1, 2),
    "diagonal": lambda a, b: (a[:, :3, None] * b[:, None, :4]).diagonal(1, 1, 2).sum(1),
    "repeat_interleave": lambda a, b: vectors(a * b).sum(-1).repeat_interleave(4, dim=1) * b,
    "tile": lambda a, b: (a * b)[:, :4].tile(3) * b,
    "pad": lambda a, b: F.pad((a * b)[:, :5], (3, 4), value=0.3) * b,
    "pad and crop": lambda a, b: F.pad(vectors(a * b), (-1, 2, 1, 0)),
    "new_full": lambda a, b: torch.where(a > b, a, a.new_full((a.size(0), 1), 0.3)),
    "cross": lambda a, b: torch.cross(vectors(a), vectors(b - a), dim=1),
    "cross of a cross": lambda a, b: torch.linalg.cross(torch.linalg.cross(a[:, :3], b[:, 3:6]), b[:, :3]),
    "pairwise_distance": lambda a, b: F.pairwise_distance(a, b, 1, keepdim=True) * F.pairwise_distance(a, b)[:, None],
    "group_norm": lambda a, b: F.group_norm(a * b, 3, like(GAIN[:WIDTH], a), like(GAIN[-WIDTH:], a)),
    "addmm": lambda a, b: torch.addmm(a, a * b, like(WEIGHT[:WIDTH, :WIDTH], a), beta=0.3),
    "attention": lambda a, b: F.scaled_dot_product_attention(vectors(a), vectors(b), vectors(a - b)),
    "slice of heads": lambda a, b: vectors(linear(a * b).tanh())[..., 1:3],
    "slice across heads": lambda a, b: (vectors(a) * vectors(b).sum(-1, keepdim=True)).flatten(1)[:, 2:9],
    "slice of softmax": lambda a, b: (a * b).softmax(1)[:, 3:],
    "cat as heads": lambda a, b: torch.cat([a, a * b], 1).view(-1, 4, 6).square().sum(1),
    "cat then layer_norm": lambda a, b: linear(F.layer_norm(torch.cat([a, b, (a * b)[:, :5]], 1), [29])),
    "cat then softmax": lambda a, b: torch.cat([a, (a * b)[:, :5]], 1).softmax(1),
    "cat then glu": lambda a, b: F.glu(torch.hstack([a, (a * b)[:, :4]])),
    "cat times cat": lambda a, b: torch.cat([a[:, :5], b], 1) * torch.cat([a * b, b[:, :5]], 1),
    "stack then amax": lambda a, b: torch.stack([a, b, a * b], 1).amax(1),
    "stack then max": lambda a, b: torch.stack([a, b], -1).max(-1)[0],
    "stack then linear": lambda a, b: linear(torch.stack([a, b, a - b], 1)).relu().sum(1),
    "stack then flatten": lambda a, b: torch.stack([a, a * b], 1).flatten(1),
    "interleaved": lambda a, b: torch.stack([a, a * b], -1).flatten(1),
    "interleaved then linear": lambda a, b: linear(torch.stack([a, a * b], -1).flatten(1)).tanh(),
    "stack then bmm": lambda a, b: torch.stack([a, b], 1) @ torch.stack([b, a, a * b], 2),
    "column_stack": lambda a, b: linear(torch.column_stack([(a * b).sum(1), a[:, 0], b])).tanh(),
    "rotary": lambda a, b: (rotated_pairs(a, b) * b).sum(-1),
    "RotatE": lambda a, b: torch.stack((complex_product(a, b.cos()) - b).chunk(2, 1), -1).norm(dim=-1).sum(1),
}
#: Torch stores a part of these, between two kernels.
PARTLY_STORED = {
    "cat of many or unequal parts": lambda a, b: torch.cat([a, (a * b)[:, :5]], 1).amax(1),
    "slice of the result of reshape": lambda a, b: (a[:, :, None] * b[:, None]).flatten(1)[:, [5, 17] * 9],
}
MESSAGES = {
    **{name: lambda a, b, f=f: f((a * b).tanh() + 2 * (f is torch.acosh)) for name, f in OF_ONE.items()},
    **{name: lambda a, b, f=OF_ONE[name]: f((a * b).sigmoid()) for name in ("logit", "log2", "log10")},
    **OF_TWO,
    **{name: lambda a, b, f=f: f(a * b) for name, f in OVER_FEATURES.items()},
    **REARRANGING,
}


def results(out, inputs):
    if not out.requires_grad:
        return [out]
    cotangent = torch.linspace(0.5, 1.5, out.numel(), dtype=out.dtype).view(out.shape)
    return [out, *torch.autograd.grad(out, inputs, cotangent, allow_unused=True, materialize_grads=True)]


def both_ways(function, edge_index, x, reduce="none", backend=None):
    """Our results, torch's, and what ran."""
    graph, x = fg.Graph.from_edge_index(edge_index, len(x)), x.clone().requires_grad_()
    with fg.backend(backend) if backend else nullcontext(), fg.explain() as log:
        ours = results(fg.propagate(graph, lambda x_i, x_j: function(x_i, x_j), reduce, x=x), x)
    out = function(x[edge_index[1]], x[edge_index[0]])
    return ours, results(out if reduce == "none" else scatter(out, edge_index[1], 0, len(x), reduce), x), log


def random_case(dtype=torch.float64):
    torch.manual_seed(0)
    return torch.randint(NODES - 2, (2, EDGES)), torch.randn(NODES, WIDTH, dtype=torch.float64).to(dtype)


def reducer_for(function):
    edge_index, x = random_case()
    return "sum" if function(*x[edge_index]).is_floating_point() else "none"


@pytest.mark.parametrize("name", MESSAGES)
def test_values_gradients_and_types(name):
    for dtype, reduce in ((torch.float64, reducer_for(MESSAGES[name])), (torch.float32, "none")):
        ours, theirs, log = both_ways(MESSAGES[name], *random_case(dtype), reduce, "reference")
        torch.testing.assert_close(ours, theirs, **({"rtol": 2e-3, "atol": 2e-3} if dtype is torch.float32 else {}))
        assert {entry.backend for entry in log} == {"reference"}


@pytest.mark.parametrize("name", slow_except(MESSAGES, "acos", "min", "cross", "stack then amax"))
def test_kernels(name):
    ours, theirs, log = both_ways(MESSAGES[name], *random_case(), reducer_for(MESSAGES[name]))
    torch.testing.assert_close(ours, theirs)
    assert log
    assert all(entry.fused for entry in log)


@pytest.mark.parametrize("reason", PARTLY_STORED)
def test_what_a_kernel_cannot_rearrange_is_stored_and_told(reason):
    ours, theirs, log = both_ways(PARTLY_STORED[reason], *random_case(), "sum", "reference")
    torch.testing.assert_close(ours, theirs)
    assert [reason in entry.reason for entry in log if entry.backend == "torch"] == [True]


def pairs(first, second):
    """A graph of separate edges, so that no NaN hides another value."""
    count = len(first)
    return torch.arange(2 * count).view(2, count), torch.cat([second, first]).double()


def assert_same_where_defined(ours, theirs):
    """Where a result is not finite, torch's gradient is an accident of its formula."""
    torch.testing.assert_close(ours[0], theirs[0], equal_nan=True)
    for our, their in zip(ours[1:], theirs[1:], strict=True):
        defined = theirs[0].isfinite().view(len(theirs[0]), -1).all(1).repeat(2)[:, None] & ~their.isnan()
        torch.testing.assert_close(our[defined], their[defined])


SPECIAL = torch.tensor([0.0, -0.0, NAN, *(s * v for s in (1, -1) for v in (0.25, 0.5, 0.75, 1, 1.5, 2.5, 3, 30, INF))])


@pytest.mark.parametrize("name", OF_ONE)
def test_kinks_bounds_and_nan(name):
    x = torch.cat([SPECIAL, torch.tensor([1e-12, -1e12] * (name not in ("tan", "sinc")))])[:, None]
    ours, theirs, _ = both_ways(lambda a, b: OF_ONE[name](a), *pairs(x, x), backend="reference")
    assert_same_where_defined(ours, theirs)


@pytest.mark.parametrize("name", OF_TWO)
def test_all_pairs_of_special_values(name):
    a, b = torch.cartesian_prod(SPECIAL, SPECIAL).T[..., None]
    assert_same_where_defined(*both_ways(OF_TWO[name], *pairs(a, b), backend="reference")[:2])


@pytest.mark.parametrize("name", OVER_FEATURES)
def test_ties_zeros_and_nan_among_features(name):
    x = torch.randint(-2, 3, (40, WIDTH), generator=torch.Generator().manual_seed(0)).double()
    x[0], x[1], x[2], x[3, 4], x[4, 7], x[5, 2], x[5, 6], x[6, ::2] = 0, 0.1, -INF, INF, -INF, NAN, NAN, 900
    ours, theirs, _ = both_ways(lambda a, b: OVER_FEATURES[name](a), *pairs(x, x), backend="reference")
    assert_same_where_defined(ours, theirs)


def test_the_first_of_tied_maxima_gets_the_gradient_in_a_kernel():
    edge_index, x = random_case()
    ours, theirs, log = both_ways(lambda a, b: (a * b).max(1)[0], edge_index, x.sign(), "sum")
    torch.testing.assert_close(ours, theirs)
    assert [entry.fused for entry in log] == [True, True]


@pytest.mark.parametrize("backend", ["reference", None])
def test_slices_and_parts_of_a_dropout_share_its_mask(backend):
    def message(x_i, x_j):
        dropped = F.dropout(torch.cat([x_i, x_j], 1))
        return dropped, dropped[:, 5:17] * 2

    edge_index, x = random_case()
    with fg.backend(backend) if backend else nullcontext(), fg.explain() as log:
        whole, part = fg.propagate(fg.Graph.from_edge_index(edge_index, NODES), message, "none", x=x)
    assert all(entry.backend != "torch" for entry in log)
    torch.testing.assert_close(whole[:, 5:17] * 2, part)
    assert not torch.equal(*(whole == 0).chunk(2, 1))
    torch.testing.assert_close(whole, torch.cat([*x[edge_index.flip(0)]], 1) * 2 * (whole != 0))


def test_several_results_and_properties_compile():
    def message(x_i, x_j):
        return vectors(x_i * x_j).mT.max(-1).values.flip(1) * x_j[:, ::3]

    edge_index, x = random_case()

    def model(x):
        return fg.propagate(fg.Graph.from_edge_index(edge_index, NODES), message, x=x)

    with fg.backend("reference"):
        out = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(out, scatter(message(*x[edge_index.flip(0)]), edge_index[1], 0, NODES))


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x.var(True), "over all dimensions"),
        (lambda x: x.max(), "over all dimensions"),
        (lambda x: x[:, :1].std(1), "degree of freedom"),
        (lambda x: x.sum((1, -1)), "twice"),
        (lambda x: x.roll(1), "mixes edges"),
        (lambda x: x.repeat_interleave(2), "mixes edges"),
        (lambda x: F.pad(x, (0, 0, 1, 0)), "along the edges"),
        (lambda x: x[:, [True, False] * 6], "indexing other than"),
        (lambda x: vectors(x)[:, [0, 1], [1, 2]], "several lists"),
        (lambda x: x.narrow(1, 10, 5), "beyond"),
        (lambda x: torch.cross(x, x, dim=1), "three numbers"),
        (lambda x: F.mse_loss(x, x), "reduced over the edges"),
    ],
)
def test_what_mixes_edges_or_is_wrong_is_refused(function, named):
    edge_index, x = random_case()
    with pytest.raises(ValueError, match=named):
        fg.propagate(fg.Graph.from_edge_index(edge_index, NODES), lambda x_j: function(x_j), x=x)
