"""An input that stock PyG does not save may be changed in place between the forward pass and the backward pass."""

import pytest
import torch

import fusedgnn as fg
from tests.layer_cases import assert_fused, random_edges, twins

EDGES = 49
ATTRIBUTES = {"edge_attr": (EDGES, 2)}
CASES = [
    ("SAGEConv", {"root_weight": False}, {}, "x"),
    ("SAGEConv", {}, {}, "source"),
    ("SAGEConv", {}, {}, "x, with a frozen root"),
    ("GraphConv", {"aggr": "mean"}, {"edge_weight": (EDGES,)}, "source"),
    ("GINConv", {}, {}, "x"),
    ("GCNConv", {}, {"edge_weight": (EDGES,)}, "edge_weight"),
    ("GATConv", {"edge_dim": 2}, ATTRIBUTES, "edge_attr"),
    ("GATv2Conv", {"edge_dim": 2}, ATTRIBUTES, "edge_attr"),
    ("GATConv", {"edge_dim": 2, "fill_value": torch.ones(2, dtype=torch.float64)}, ATTRIBUTES, "fill_value"),
]


@pytest.mark.parametrize("nodes", [11, 3000])  # small tensors are copied at once, and large ones when written
@pytest.mark.parametrize(("name", "options", "shapes", "changed"), CASES, ids=str)
def test_gradients_are_those_of_the_forward_pass(name, options, shapes, changed, nodes):
    index = random_edges()[:, :EDGES]
    shapes = {"x": (nodes, 5), "target": (nodes, 5), **shapes}
    leaves = {key: torch.rand(shape, dtype=torch.float64, requires_grad=True) for key, shape in shapes.items()}

    def gradients(layer):
        if "frozen" in changed:
            layer.lin_r.requires_grad_(False)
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
