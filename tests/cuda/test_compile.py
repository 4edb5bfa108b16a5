"""Kernels compile for real GPUs. The interpreter accepts much that the compiler does not, so it is off here."""

import itertools

import pytest
import torch

import fusedgnn as fg
from fusedgnn.backends.cuda.launch import Launch
from fusedgnn.backends.cuda.schedule import default_schedule
from fusedgnn.backends.cuda.search import VIRTUAL_WARPS
from fusedgnn.backends.winners import GraphKind
from fusedgnn.program import algorithms, catalogue, layers
from tests.oracles import random_graph
from tests.random_programs import Case
from tests.slow import slow, slow_except

compiling = pytest.importorskip("tests.cuda.compiling").compiling
pytestmark = pytest.mark.needs_c

SUM = ("sum",)
# The layers' options that are not prebuilt for the CPU.
OTHER_USES = [
    (layers.aggregation(("mean", "max"), True, False, False), [{"x"}]),
    (layers.loop_features("mean", False), [{"edge_attr"}]),
    (layers.gat(True, True, SUM, True, True, True), [{"x_src", "x_dst", "att_src", "att_dst", "edge_attr"}]),
    (layers.gatv2(True, SUM, False, True, False), [{"x_src", "x_dst", "att", "projection", "edge_attr"}]),
    (layers.transformer("raw", SUM, False, False), [{"query", "key", "value", "edge_query", "edge_attr"}]),
    (layers.transformer("projected", SUM, False, False), [{"query", "key", "value", "projection"}]),
]
USES = [
    *(
        (program, choices, torch.float32)
        for program, choices in (*catalogue.common_uses(), *layers.common_uses(), *OTHER_USES)
    ),
    *((program, [], getattr(torch, f"float{bits}")) for program, bits in algorithms.prebuilt()),
]


@pytest.fixture(autouse=True)
def _as_on_a_large_graph(monkeypatch):
    """Its schedules hold the most edges in registers."""
    kind = GraphKind.of(10**6, 10**6, 10**8)
    monkeypatch.setattr(Launch, "schedule", lambda self: default_schedule(self.step, kind))
    monkeypatch.setattr("fusedgnn.backends.cuda.library.product", lambda *_: None)


def run_with_gradients(case, choices):
    case(*case.floats.values())
    for names in choices:
        inputs = [tensor.clone().requires_grad_(name in names) for name, tensor in case.floats.items()]
        out = case(*inputs)[0]
        out.backward(torch.ones_like(out))


def thinned(uses, *kept):
    """`make test` compiles the first use of each kept name."""
    first = {use[0].name: use for use in reversed(uses)}
    return [use if use[0].name in kept and use is first[use[0].name] else slow(*use) for use in uses]


@pytest.mark.parametrize("architecture", [slow(80), 90])
@pytest.mark.parametrize(
    ("program", "choices", "dtype"),
    thinned(USES, "spmm", "sddmm", "attention", "pagerank"),
    ids=[use[0].name for use in USES],
)
def test_built_in_programs_at_width_128(program, choices, dtype, architecture):
    heads = 4 if catalogue.HEAD in program.axes else 1
    extents = {axis.order: 128 // heads if axis.wide else 4 for axis in program.axes} | {0: 16, 4: 16}
    case = Case(program, random_graph(20, 20, hubs=True), 0, dtype, extents)
    with compiling(architecture) as kernels, fg.backend("cuda"):
        run_with_gradients(case, choices)
    assert kernels
    for kernel in kernels:
        assert f".target sm_{architecture}" in kernel.ptx
        assert not any(atomic in kernel.ptx for atomic in (" atom.", " red."))
        assert kernel.stack == 0 or architecture == 80


@pytest.mark.parametrize("seed", slow_except(range(4), 3))
def test_random_programs(seed):
    case = Case.random(seed, depth=2, hubs=True, dtype=[torch.float32, torch.float64, torch.bfloat16, torch.half][seed])
    with compiling(90) as kernels, fg.backend("cuda"):
        case.derivatives(1)
    assert kernels


def test_a_table_and_a_maximum_of_dot_products():
    graph, table = random_graph(hubs=True), torch.ones(3, 40, requires_grad=True)
    x, kind = torch.ones(graph.num_sources, 40), torch.zeros(graph.num_edges, dtype=torch.int64)
    with compiling(90) as kernels, fg.backend("cuda"):
        fg.propagate(graph, lambda x_j, kind: (table[kind] * x_j).sum(-1), "max", x=x, kind=kind).sum().backward()
    assert kernels
    assert not any("fma." in kernel.ptx for kernel in kernels)  # which would round differently in each kernel


@pytest.mark.parametrize("architecture", [80, 90])
def test_searches(architecture):
    graph, ends = random_graph(9, 9), (VIRTUAL_WARPS[0], 4, VIRTUAL_WARPS[-1])
    with compiling(architecture) as kernels:
        for lanes, direction in itertools.product(ends, ["top-down", "bottom-up"]):
            with fg.backend("cuda", virtual_warp=lanes):
                fg.algorithms.bfs(graph, 0, direction)
    assert [kernel.stack for kernel in kernels] == [0] * 6
