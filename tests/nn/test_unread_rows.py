"""A value that is not finite reaches the results that it reaches in stock, whatever is multiplied first."""

import pytest
import torch

import fusedgnn as fg
from tests.layer_cases import ATTENDING, assert_fused, random_edges, twins

NO_LOOPS = {"add_self_loops": False}
CASES = [
    *((name, {}) for name in ("GCNConv", "SAGEConv", "GraphConv", "GINConv", *ATTENDING)),
    ("SAGEConv", {"root_weight": False}),
    ("SAGEConv", {"aggr": "max"}),
    ("GCNConv", NO_LOOPS),
    ("GCNConv", {"normalize": False}),
    *((name, {"edge_dim": 2}) for name in ATTENDING),
    *((name, {"edge_dim": 2, **NO_LOOPS}) for name in ("GATConv", "GATv2Conv")),
]


def results(layer, where, value, call=None):
    """The last node of each side has no edges, and the last edge is a loop."""
    torch.manual_seed(0)
    index, layer_takes_pairs = random_edges(repeats=False), type(layer).__name__ != "GCNConv"
    given = {key: torch.randn(11, 5, dtype=torch.float64) for key in ("source", "target")}
    given["loop"] = torch.randn(index.shape[1], 2, dtype=torch.float64)
    if where in given:
        given[where][-1, 0] = value
    x, target, features = (each.requires_grad_() for each in given.values())
    extra = [features] if getattr(layer, "edge_dim", None) else []
    out = (layer if call is None else call)((x, target) if layer_takes_pairs else x, index, *extra)
    cotangent = torch.randn_like(out)
    if where == "cotangent":
        cotangent[-1] = value
    return out, *torch.autograd.grad(out, [*given.values(), *layer.parameters()], cotangent, materialize_grads=True)


def assert_alike(actual, expected):
    """Whether a sum of infinities is one, or is NaN, depends on its order."""
    torch.testing.assert_close(
        *([each.where(each.isfinite(), torch.nan) for each in side] for side in (actual, expected)), equal_nan=True
    )


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("outputs", [2, 7])
@pytest.mark.parametrize("where", ["source", "target", "loop"])
@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_features(name, options, where, outputs, value):
    fused, stock = twins(name, 5, outputs, **options)
    if where == "loop" and not getattr(stock, "add_self_loops", False):
        value = torch.nan  # the edge is read, and what its infinity does to a score depends on the order of the sums
    with fg.explain() as log:
        actual = results(fused, where, value)
    assert_fused(log)
    assert_alike(actual, results(stock, where, value))


@pytest.mark.parametrize("outputs", [2, 7])
@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_the_gradient_of_a_target_without_edges_spoils_nothing_that_is_finite_in_stock(name, options, outputs):
    actual, expected = (results(layer, "cotangent", torch.nan) for layer in twins(name, 5, outputs, **options))
    torch.testing.assert_close(
        *([a.where(b.isfinite(), 0) for a, b in zip(side, expected, strict=True)] for side in (actual, expected))
    )


@pytest.mark.parametrize(
    ("name", "options", "where"), [("SAGEConv", {}, "source"), ("TransformerConv", {"edge_dim": 2}, "target")], ids=str
)
def test_compiled(name, options, where):
    fused, stock = twins(name, 5, 2, **options)
    torch.compiler.reset()
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_alike(results(fused, where, torch.nan, compiled), results(stock, where, torch.nan))
