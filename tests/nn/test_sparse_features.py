import pytest
import torch
import torch_geometric.nn as pyg

import fusedgnn as fg

EDGES = torch.randint(1100, (2, 3000))


def words():
    return torch.randn(1100, 1000, dtype=torch.float64) * (torch.rand(1100, 1000) < 0.03)


def sparse_products(layers, x):
    """How many the fused layer ran, having checked it against the stock one."""
    found = []
    with fg.explain() as log:
        for layer in layers:
            out = layer(x, EDGES)
            found.append((out, torch.autograd.grad(out.sin().sum(), list(layer.parameters()))))
    torch.testing.assert_close(*found, equal_nan=True)
    assert all(entry.fused for entry in log)
    return len(log) // 2 - 1


def pair(name="GCNConv"):
    stock, fused = (getattr(package, name)(1000, 16).double() for package in (pyg, fg.nn))
    fused.load_state_dict(stock.state_dict())
    return stock, fused


@pytest.mark.parametrize(("name", "products"), [("GCNConv", 1), ("SAGEConv", 2), ("GATConv", 1)])
def test_a_matrix_that_comes_again_is_multiplied_as_a_sparse_one(name, products):
    layers, x = pair(name), words()
    assert sparse_products(layers, x) == 0
    assert sparse_products(layers, x) == products


@pytest.mark.parametrize("shared_with_numpy", [False, True])
@pytest.mark.parametrize(
    ("write", "stays_sparse"),
    [
        (lambda x: x.mul_(2), True),
        (lambda x: x.data[::2].zero_(), True),
        (lambda x: x.numpy().__imul__(3), True),
        (lambda x: x.data[5].fill_(1), False),
        (lambda x: x.data.copy_(words()), False),
        (lambda x: x.numpy().fill(1), False),
    ],
)
def test_every_write_is_seen(write, stays_sparse, shared_with_numpy):
    layers, x = pair(), torch.from_numpy(words().numpy()) if shared_with_numpy else words()
    assert [sparse_products(layers, x) for _ in range(3)] == [0, 1, 1]
    write(x)
    fg.spmm(fg.Graph.from_edge_index(EDGES, 1100), x, torch.ones(3000, dtype=x.dtype, requires_grad=True))  # saves x
    assert sparse_products(layers, x) == stays_sparse


def test_dense_or_learned_features_and_infinite_weights_get_the_dense_product():
    layers, x = pair(), words()
    for given in (x + 1, words().requires_grad_()):
        assert [sparse_products(layers, given) for _ in range(2)] == [0, 0]
    for layer in layers:
        layer.lin.weight.data[0, 0] = torch.inf
    assert [sparse_products(layers, x) for _ in range(2)] == [0, 0]
