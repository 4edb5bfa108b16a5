"""An input that stock PyG does not save may be changed in place between the forward pass and the backward pass."""

import pytest
import torch

import fusedgnn as fg
from fusedgnn.backends import memory
from tests.layer_cases import ATTENDING, assert_fused, assert_same, build, random_edges, twins

EDGES = 49
ATTRIBUTES = {"edge_attr": (EDGES, 2)}
CASES = [
    ("SAGEConv", {"root_weight": False}, {}, "x"),
    ("SAGEConv", {}, {}, "source"),
    ("SAGEConv", {}, {}, "x, with a frozen root"),
    ("GraphConv", {"aggr": "mean"}, {"edge_weight": (EDGES,)}, "source"),
    ("SAGEConv", {"aggr": "max"}, {}, "source"),
    ("SAGEConv", {"aggr": "max"}, {}, "x, with a frozen root"),
    ("GINConv", {}, {}, "x"),
    ("GINConv", {"aggr": "max"}, {}, "x"),
    ("GINConv", {"aggr": "max", "train_eps": True}, {}, "source"),
    ("GCNConv", {"add_self_loops": False}, {"edge_weight": (EDGES,)}, "x, with a frozen lin"),
    ("GCNConv", {}, {"edge_weight": (EDGES,)}, "edge_weight"),
    ("GATConv", {"edge_dim": 2}, ATTRIBUTES, "edge_attr"),
    ("GATv2Conv", {"edge_dim": 2}, ATTRIBUTES, "edge_attr"),
    ("GATConv", {"edge_dim": 2, "fill_value": torch.ones(2, dtype=torch.float64)}, ATTRIBUTES, "fill_value"),
]


@pytest.mark.parametrize("nodes", [11, 3000])
@pytest.mark.parametrize(("name", "options", "shapes", "changed"), CASES, ids=str)
def test_gradients_are_those_of_the_forward_pass(name, options, shapes, changed, nodes):
    index = random_edges()[:, :EDGES]
    shapes = {"x": (nodes, 5), "target": (nodes, 5), **shapes}
    leaves = {key: torch.rand(shape, dtype=torch.float64, requires_grad=True) for key, shape in shapes.items()}

    def gradients(layer):
        if "frozen" in changed:
            (layer.lin_r if "root" in changed else layer.lin).requires_grad_(False)
        given = {key: leaf.clone() for key, leaf in leaves.items()}
        x, target = given.pop("x"), given.pop("target")
        out = layer((x, target) if changed == "source" else x, index, **given)
        (layer.fill_value if changed == "fill_value" else given.get(changed, x)).add_(1)
        wanted = [each for each in (*leaves.values(), *layer.parameters()) if each.requires_grad]
        return torch.autograd.grad(out.square().sum(), wanted, materialize_grads=True)

    fused, stock = twins(name, **options)
    with fg.explain() as log:
        actual = gradients(fused)
    assert_fused(log)
    torch.testing.assert_close(actual, gradients(stock))


@pytest.mark.parametrize("name", ["GCNConv", *ATTENDING])
def test_a_hook_may_keep_the_output_of_a_linear_and_change_it(name):
    x, index = torch.randn(11, 5, dtype=torch.float64, requires_grad=True), random_edges()
    fused, stock = twins(name, aggr="max")

    def call(layer):
        kept, linears = [], [each for key, each in layer.named_children() if key.startswith("lin")]
        for lin in linears:
            lin.register_forward_hook(lambda module, inputs, output: kept.append(output))
        out = layer(x, index[:, 4:])
        for each in kept if layer is fused else ():
            each.detach().zero_()
        return out

    assert_same(fused, stock, call, [x])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("GCNConv", "SAGEConv", "GraphConv", "GINConv")),
        ("SAGEConv", {"aggr": "max"}),
        ("GINConv", {"train_eps": True}),
        *((name, {"heads": 1, "dropout": 0.5}) for name in ATTENDING),
        ("RGCNConv", {"num_relations": 3, "aggr": "max"}),
    ],
    ids=str,
)
def test_a_training_step_copies_nothing_per_node_or_edge(name, options, monkeypatch):
    copied, index = [], torch.randint(100, (2, 500))
    for home in ("ops.autograd", "nn.neighbourhood"):
        monkeypatch.setattr(f"fusedgnn.{home}.snapshot", lambda x: copied.append(x.numel()) or memory.snapshot(x))
    x, extra = torch.randn(100, 4), [torch.randint(3, (500,))] if name == "RGCNConv" else []
    with fg.explain() as log:
        for widths in ((4, 8), (8, 8), (8, 2)):
            x = build(fg.nn, name, *widths, **options)(x, index, *extra).relu()
        x.sum().backward()
    assert_fused(log)
    assert max(copied, default=0) <= 8
