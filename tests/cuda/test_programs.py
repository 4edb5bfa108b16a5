"""Random programs as Triton kernels under random schedules, against the float64 reference.

FUSEDGNN_SEEDS=100:500 tries other seeds.
"""

import math
import os
import random

import pytest
import torch

import fusedgnn as fg
from fusedgnn.backends.cuda.launch import Launch
from fusedgnn.backends.cuda.schedule import Schedule, default_schedule
from fusedgnn.program import catalogue, layers
from fusedgnn.program.expr import ELEMENTWISE, Domain, apply, operand
from tests.oracles import check, randn, random_graph
from tests.random_programs import Case, assert_agree, fused
from tests.slow import slow

pytestmark = pytest.mark.needs_triton
SEEDS = range(*map(int, os.environ.get("FUSEDGNN_SEEDS", "0:16").split(":")))


@pytest.fixture(autouse=True)
def _rows(monkeypatch):
    monkeypatch.setenv("FUSEDGNN_SCHEDULE", "rows")


def agree(case, order=1):
    with fg.backend("reference"):
        expected = case.derivatives(order)
    with fused() as log:
        actual = case.derivatives(order)
    assert {entry.target for entry in log}.isdisjoint({"portable", "avx2", "avx512", "neon"})
    assert_agree(actual, expected)


@pytest.mark.parametrize("seed", [seed if seed < 6 else slow(seed) for seed in SEEDS])
@pytest.mark.parametrize("way", ["rows", "tiles"])
def test_random_program(seed, way, kernels, monkeypatch):
    monkeypatch.setenv("FUSEDGNN_SCHEDULE", way)
    rng = random.Random(seed)
    sizes = [1, 2, 4] if kernels == "gpu" else [16, 32]  # large tiles compile slowly, and small ones interpret slowly
    schedule = Schedule(rng.choice(sizes), rng.choice(sizes), warps=2, segment=rng.choice([9, 32, 128]))
    monkeypatch.setattr(Launch, "schedule", lambda self: schedule)
    if seed % 2:  # so that small features are cut into panels and chunks, as large ones are
        for name, size in (("_LARGEST_ITEM", 32), ("_PANEL", 16), ("_NARROWEST_PANEL", 8), ("_HEADS_AT_ONCE", 2)):
            monkeypatch.setattr(f"fusedgnn.codegen.triton.tiling.{name}", size)
    if seed % 3 == 1:
        monkeypatch.setattr("fusedgnn.backends.cuda.launch._MOST_BLOCKS", 1)
    order, depth = (2, 1) if seed % 4 == 1 else (1, 2)
    agree(Case.random(seed, depth), order)


@pytest.mark.parametrize(
    ("program", "extents"),
    [
        (catalogue.spmm("max", weighted=True), {2: 300}),
        (catalogue.attention(dropout="seed"), {1: 2, 2: 600, 3: 20}),
        (layers.gatv2("projected", ("max",), "", True, True), {0: 5, 1: 2, 2: 40}),
    ],
    ids=["panels", "a long dot product", "a matrix per edge"],
)
@pytest.mark.parametrize("way", ["rows", slow("tiles")])
def test_the_schedules_that_a_gpu_gets(program, extents, way, monkeypatch):
    monkeypatch.setenv("FUSEDGNN_SCHEDULE", way)
    monkeypatch.setattr(Launch, "schedule", lambda self: default_schedule(self.step, self.kind))
    case = Case(program, random_graph(3, 3, edges=7), seed=0, extents=extents)
    case.floats |= {"rate": torch.tensor(0.3).double()} if "rate" in case.floats else {}
    agree(case)


@pytest.mark.parametrize(("rows", "edges"), [(1, 5), (7, 0), (40, 300)])
@pytest.mark.parametrize("way", ["rows", "tiles"])
def test_a_table_s_gradient_with_unused_rows_and_long_ones(rows, edges, way, monkeypatch):
    monkeypatch.setenv("FUSEDGNN_SCHEDULE", way)
    monkeypatch.setattr(Launch, "schedule", lambda self: Schedule(32, 8, segment=16))
    graph = random_graph(edges=edges)
    kind = (randn(edges).abs() * 2).long().clamp(max=rows - 1) * 3 % rows

    def dense(graph, table, x):
        source, target = graph.edge_index
        return x.new_zeros(graph.num_targets, 5).index_add(0, target, table[kind] * x[source])

    def ours(graph, table, x):
        return fg.propagate(graph, lambda x_j, kind: table[kind] * x_j, x=x, kind=kind)

    check(ours, dense, graph, randn(rows, 5), randn(graph.num_sources, 5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("op", sorted(ELEMENTWISE - {"expand", "where"}))
def test_each_function_is_accurate_and_keeps_torch_s_special_values(op, dtype):
    sizes = [0, 1e-30, 1e-12, 1e-5, 0.01, 0.3, 0.5, 0.99, 1, 2, 3, 7.5, 20, 200, math.inf, math.nan]
    values = torch.tensor([sign * size for size in sizes for sign in (1, -1)], dtype=dtype)
    binary = op in ("add", "sub", "mul", "div", "max", "min", "pow", "atan2", "lt", "le", "eq", "ne")
    tensors = list(torch.cartesian_prod(values, values).T) if binary else [values]
    operands = [operand(name, Domain.TARGET) for name in "ab"[: len(tensors)]]
    case = Case(catalogue.program(op, apply(op, *operands)), random_graph(1, len(tensors[0]), edges=0), seed=0)
    function = getattr(torch, {"max": "maximum", "min": "minimum"}.get(op, op))
    expected = function(*(tensor.double() for tensor in tensors)).to(dtype)
    # An exponential turns the last bit of its argument into a relative error of that size.
    slack = 1000 if op == "pow" and dtype is torch.float64 else 32 if op in ("exp", "expm1", "sigmoid") else 8
    with fused():
        (actual,) = case(*tensors)
    torch.testing.assert_close(actual, expected, rtol=slack * torch.finfo(dtype).eps, atol=1e-37, equal_nan=True)
