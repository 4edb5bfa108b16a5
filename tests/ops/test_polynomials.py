"""Random sparse polynomials along small axes, up to their third derivatives."""

import os
import random

import pytest
import torch

import fusedgnn as fg
from fusedgnn.codegen.c.walk import table

NODES, EDGES = 7, 23
SEEDS = range(*map(int, os.environ.get("FUSEDGNN_SEEDS", "0:3").split(":")))


def polynomial(seed, channels, size, density):
    """A function of features per node, values per edge and weights per edge, and those."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    factors = choose.sample("xyzw", choose.randint(2, 3))
    factors[0] = factors[0] if "x" in factors else "x"
    sizes = {name: choose.randint(2, size) for name in "oxyzw"}
    sizes["z"] = sizes["x"]
    shape = [sizes[name] for name in ("o", *factors)]
    values = torch.randn(shape, dtype=torch.float64) * (torch.rand(shape) < density)
    values.view(-1)[: values.numel() // 2 + 1] = 0
    values.view(-1)[-1] = 1
    leads, (sources, targets) = choose.random() < 0.5, torch.randint(NODES, (2, EDGES))
    terms = {"x": "ecx" if leads else "exc", "z": "ecz" if leads else "ezc", "y": "ey", "w": "ewc"}
    equation = f"{','.join(terms[name] for name in factors)},o{''.join(factors)}->{choose.choice(['eco', 'eoc'])}"

    def function(x, y, w):
        given = {"x": x[sources], "z": x[targets], "y": y, "w": w}
        messages = torch.einsum(equation, *(given[name] for name in factors), values).flatten(1)
        return messages.new_zeros(NODES, messages.shape[1]).index_add(0, targets, messages)

    item = (channels, sizes["x"]) if leads else (sizes["x"], channels)
    shapes = (NODES, *item), (EDGES, sizes["y"]), (EDGES, sizes["w"], channels)
    return function, [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def derivatives(function, inputs):
    orders = [[function(*inputs)]]
    for _ in range(3):
        loss = sum(each.sin().sum() for each in orders[-1])
        gradients = torch.autograd.grad(loss, inputs, create_graph=True, allow_unused=True)
        orders.append([each for each in gradients if each is not None])
    return orders


def check(function, inputs):
    with fg.explain() as log:
        actual = derivatives(fg.accelerate(function), inputs)
    for ours, expected in zip(actual, derivatives(function, inputs), strict=True):
        scale = max(each.abs().max().item() for each in expected)
        torch.testing.assert_close(ours, expected, rtol=1e-9, atol=1e-11 * scale)
    assert all(entry.fused for entry in log)
    assert "region.backward.backward" in {entry.op for entry in log}


@pytest.mark.parametrize("seed", SEEDS)
def test_random_sparse_polynomials(seed, thresholds_off, kernels):
    channels = (8, 13, 20)[seed % 3]
    check(*polynomial(seed, channels, 4 if kernels == "c" else 2, 0.4))


@pytest.mark.needs_c
def test_a_long_polynomial_runs_from_a_table(thresholds_off, monkeypatch):
    tables, build = [], table.Table
    monkeypatch.setattr(table, "_FEWEST_STEPS", 20)
    monkeypatch.setattr(table, "Table", lambda *fields: tables.append(fields) or build(*fields))
    check(*polynomial(1005, 11, 6, 0.5))
    assert tables
