"""FusedMM against its definition, edge by edge, in float64."""

import pytest
import torch
from torch import nn

import fusedgnn as fg
from tests.slow import slow

SOURCES, TARGETS, EDGES, WIDTH = 17, 13, 70, 11

VOPS = {
    "first": lambda x, y: x,
    "second": lambda x, y: y,
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}
ROPS = {
    None: lambda t: t,
    "sum": lambda t: t.sum(-1, keepdim=True),
    "product": lambda t: t.prod(-1, keepdim=True),
    "norm": lambda t: t.norm(dim=-1, keepdim=True),
    "squared_norm": lambda t: t.square().sum(-1, keepdim=True),
}
SOPS = {None: lambda s: s, "scale": lambda s: 0.3 * s, "sigmoid": torch.sigmoid, "tanh": torch.tanh, "relu": torch.relu}
MOPS = {
    "copy": lambda h, y, t: h,
    "mul": lambda h, y, t: h * y,
    "scale": lambda h, y, t: h * t,
    "add": lambda h, y, t: h + y,
}
AOPS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin, torch.mul: torch.prod}


@pytest.fixture
def case():
    torch.manual_seed(0)
    edge_index = torch.stack([torch.randint(SOURCES, (EDGES,)), torch.randint(TARGETS - 1, (EDGES,))])
    shapes = ((TARGETS, WIDTH), (SOURCES, WIDTH), (EDGES,))
    return edge_index, *(torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)


def definition(edge_index, x, y, weight, vop, rop, sop, mop, aop):
    x_e, y_e = x[edge_index[1]], y[edge_index[0]]
    t = VOPS.get(vop, vop)(x_e, y_e)
    messages = weight[:, None] * MOPS.get(mop, mop)(SOPS.get(sop, sop)(ROPS.get(rop, rop)(t)), y_e, t)
    rows = [messages[edge_index[1] == target] for target in range(TARGETS)]
    return torch.stack([AOPS[aop](row, 0) if len(row) else row.sum(0) for row in rows])


def check(case, stages, oracle_stages=None, rows=None, parameters=()):
    edge_index, x, y, weight = case
    graph = fg.Graph.from_edge_index(edge_index, size=(SOURCES, TARGETS))
    inputs, unused = [x, y, weight, *parameters], {"allow_unused": True, "materialize_grads": True}
    with fg.explain() as log:
        out = fg.fusedmm(graph, x, y, *stages, weight=weight, rows=rows, scale=0.3)
        cotangent = torch.randn_like(out)
        gradients = torch.autograd.grad(out, inputs, cotangent, **unused)
    assert [(entry.op, entry.fused) for entry in log] == [("fusedmm", True), ("fusedmm.backward", True)]
    expected = definition(*case, *(oracle_stages or stages))[slice(None) if rows is None else rows]
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, inputs, cotangent, **unused))


@pytest.mark.parametrize(
    "stages",
    [
        ("mul", "sum", "sigmoid", "mul", "sum"),  # the paper's embedding kernel
        ("second", None, None, "copy", "sum"),  # GCN
        ("sub", "norm", lambda d: 1 / (1 + d * d), "scale", "sum"),  # layout
        slow(("first", "squared_norm", "scale", "add", "mean")),
        ("add", "product", "tanh", "copy", "max"),
        slow(("max", None, "relu", "scale", "min")),
        slow(("min", "norm", None, "mul", "mean")),
    ],
)
def test_stages(case, stages):
    check(case, stages)


@pytest.mark.slow
def test_mlp_with_max(case):
    mlp = nn.Sequential(nn.Linear(2 * WIDTH, 20), nn.ReLU(), nn.Linear(20, WIDTH)).double()
    rest = (None, "sigmoid", "copy", "max")
    check(case, (mlp, *rest), (lambda x, y: mlp(torch.cat([x, y], 1)), *rest), parameters=mlp.parameters())


def test_every_stage_a_function(case):
    stages = (lambda x, y: x - 2 * y, lambda t: t.abs().mean(-1), torch.tanh, lambda h, y: h - y, torch.mul)
    check(case, stages, (stages[0], lambda t: t.abs().mean(-1, True), torch.tanh, lambda h, y, t: h - y, torch.mul))


def test_product_and_norm_have_gradients_at_zero(case):
    edge_index, x, y, _ = case
    with torch.no_grad():
        y[edge_index[0, 0]] = x[edge_index[1, 0]]
        y[edge_index[0, 1], 0] = x[edge_index[1, 1], 0]
    check(case, ("sub", "product", None, "copy", "sum"))
    check(case, ("sub", "norm", None, "copy", "sum"))


@pytest.mark.parametrize("rows", [[12, 3, 3, 0], [], torch.arange(TARGETS) % 2 == 0])
def test_a_subset_of_rows(case, rows):
    check(case, ("mul", "sum", "sigmoid", "mul", "sum"), rows=rows)


def test_rows_keep_closed_over_edge_data_aligned(case):
    weight = case[3]
    check(case, ("sub", None, lambda t: t * weight[:, None], "copy", "sum"), rows=list(reversed(range(TARGETS))))


def test_compiles_with_a_function_stage(case):
    edge_index, x, y, weight = case
    graph = fg.Graph.from_edge_index(edge_index, size=(SOURCES, TARGETS))
    stages = ("sub", "norm", lambda d: 1 / (1 + d * d), "scale", "sum")

    def model(x, y):
        return fg.fusedmm(graph, x, y, *stages, weight) + fg.fusedmm(graph, x, y, weight=weight)

    expected = definition(*case, *stages) + definition(*case, "mul", "sum", "sigmoid", "mul", "sum")
    torch.testing.assert_close(torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")(x, y), expected)


@pytest.mark.parametrize(
    ("options", "error", "named"),
    [
        ({"vop": "div"}, ValueError, "vop must be one of"),
        ({"aop": lambda a, b: a - b}, ValueError, "aop must be the sum"),
        ({"rows": [TARGETS]}, IndexError, "rows holds 13"),
        ({"rows": [0.5]}, ValueError, "rows must be"),
        ({"weight": torch.ones(3)}, ValueError, "weight must have shape"),
        ({"y": torch.ones(SOURCES, 2)}, ValueError, "does not fit"),
        ({"x": torch.ones(SOURCES, WIDTH)}, ValueError, "x must have shape"),
    ],
)
def test_bad_arguments(case, options, error, named):
    edge_index, x, y, _ = case
    with pytest.raises(error, match=named):
        fg.fusedmm(fg.Graph.from_edge_index(edge_index, size=(SOURCES, TARGETS)), **{"x": x, "y": y, **options})
