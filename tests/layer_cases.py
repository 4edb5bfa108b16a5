"""Build a fused layer beside its stock twin, and compare them."""

import copy

import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg

import fusedgnn as fg

SUMMING = ("GCNConv", "SAGEConv", "GraphConv", "GINConv")
ATTENDING = ("GATConv", "GATv2Conv", "TransformerConv")
LAYERS = SUMMING + ATTENDING
FORMATS = ("edge_index", "int32", "EdgeIndex", "Graph", "coo", "csr", "SparseTensor")
MATRICES = ("coo", "csr", "SparseTensor")


def build(package, name, inputs=5, outputs=3, **options):
    if name == "GINConv":
        return package.GINConv(torch.nn.Sequential(pyg.Linear(inputs, outputs), torch.nn.Tanh()), **options)
    if name in ATTENDING:
        options.setdefault("heads", 2)
    return getattr(package, name)(inputs, outputs, **options)


# PyG generates a class's `propagate` for its first instance: after one with a list of aggregators, matrices fail.
for _name in SUMMING:
    build(pyg, _name), build(fg.nn, _name)


def twins(name, *sizes, dtype=torch.float64, **options):
    """A fused layer and a stock one with the same random parameters, none of them zero."""
    stock = build(pyg, name, *sizes, **copy.deepcopy(options)).to(dtype)
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    fused = build(fg.nn, name, *sizes, **options).to(dtype)
    fused.load_state_dict(stock.state_dict())
    return fused, stock


def random_edges(sources=11, targets=11, count=45, repeats=True):
    """Unsorted, with self-loops. The last node of each side has no edges. Only loops are never repeated."""
    cells = torch.randperm((sources - 1) * (targets - 1))[:count]
    index = torch.stack([cells // (targets - 1), cells % (targets - 1)])
    index = torch.cat([index[:, index.sum(0) > 0], torch.zeros(2, 1, dtype=torch.int64)], dim=1)
    return torch.cat([index[:, index[0] != index[1]][:, :4], index], dim=1) if repeats else index


def by_rows(index):
    return index[:, (index[1] * 1000 + index[0]).argsort()]


def in_format(kind, index, size, values=None):
    """The edges for the fused layer and for the stock one. A matrix needs them in the order of `by_rows`."""
    if kind == "Graph":
        return fg.Graph.from_edge_index(index, size=size), index
    if kind == "int32":
        return index.int(), index
    if kind == "EdgeIndex":
        index = EdgeIndex(index.contiguous(), sparse_size=size)
    elif kind == "SparseTensor":
        package = pytest.importorskip("torch_sparse")
        index = package.SparseTensor(row=index[1], col=index[0], value=values, sparse_sizes=size[::-1])
    elif kind in MATRICES:
        values = torch.ones(index.shape[1], dtype=torch.float64) if values is None else values
        shape = (*size[::-1], *values.shape[1:])
        if kind == "coo":
            index = torch.sparse_coo_tensor(index.flip(0), values, shape).coalesce()
        else:
            offsets = torch.searchsorted(index[1].contiguous(), torch.arange(size[1] + 1))
            index = torch.sparse_csr_tensor(offsets, index[0].contiguous(), values, shape)
    return index, index


def gradients(outputs, layer, inputs):
    leaves = [*layer.parameters(), *(tensor for tensor in inputs if tensor is not None and tensor.requires_grad)]
    loss = sum((out * torch.arange(out.numel()).view(out.shape).cos()).sum() for out in outputs)
    found = torch.autograd.grad(loss, leaves, allow_unused=True, retain_graph=True)
    return [torch.zeros_like(leaf) if grad is None else grad for leaf, grad in zip(leaves, found, strict=True)]


def assert_fused(log):
    assert log, "no graph operation ran"
    assert all(entry.fused for entry in log), log


def assert_same(fused, stock, call, inputs=(), reason=None):
    """`call(layer)` gives a tensor or a list of them. With `reason`, PyG's path must be taken, and explained."""

    def results(layer):
        outputs = call(layer)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        return [*outputs, *gradients(outputs, layer, inputs)]

    with fg.explain() as log:
        actual = results(fused)
    tolerance = 1e-9 if actual[0].dtype == torch.float64 else 2e-4
    torch.testing.assert_close(actual, results(stock), rtol=tolerance, atol=tolerance)
    if reason is None:
        assert_fused(log)
    else:
        assert [(entry.backend, reason in entry.reason) for entry in log] == [("pyg", True)], log
