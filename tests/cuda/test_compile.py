"""Kernels compile for real GPUs. The interpreter accepts much that the compiler does not, so it is off here."""

import itertools
import re
import tomllib
from pathlib import Path

import pytest
import torch

import fusedgnn as fg
from fusedgnn.backends.cuda import executable, launch, runtime
from fusedgnn.backends.cuda.launch import Launch
from fusedgnn.backends.cuda.schedule import Schedule, default_schedule
from fusedgnn.backends.cuda.search import VIRTUAL_WARPS
from fusedgnn.backends.cuda.stages import source_of
from fusedgnn.backends.cuda.tiles import MOST_SPILLED
from fusedgnn.backends.reference import _warn_once
from fusedgnn.backends.winners import GraphKind
from fusedgnn.bench import models, training
from fusedgnn.bench.case import OURS, Spec
from fusedgnn.bench.workload import Workload
from fusedgnn.graph import internal
from fusedgnn.program import algorithms, catalogue, layers
from tests.cuda.gpu_cases import PRECISIONS
from tests.oracles import dense_spmm, random_graph
from tests.random_programs import Case
from tests.slow import slow, slow_except

compiling = pytest.importorskip("tests.cuda.compiling").compiling
pytestmark = pytest.mark.needs_c

SUM = ("sum",)
# The layers' options that are not prebuilt for the CPU.
OTHER_USES = [
    (layers.aggregation(("mean", "max"), True, False, False), [{"x"}]),
    (layers.loop_features("mean", False), [{"edge_attr"}]),
    (layers.gat(True, True, SUM, "seed", True, True), [{"x_src", "x_dst", "att_src", "att_dst", "edge_attr"}]),
    (layers.gatv2("projected", SUM, "", True, False), [{"x_src", "x_dst", "att", "projection", "edge_attr"}]),
    (layers.transformer("raw", SUM, "", False), [{"query", "key", "value", "edge_query", "edge_attr"}]),
    (layers.transformer("projected", SUM, "", False), [{"query", "key", "value", "projection"}]),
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
    monkeypatch.setenv("FUSEDGNN_SCHEDULE", "rows")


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


@pytest.mark.thinned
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
        assert kernel.spilled == 0


@pytest.mark.parametrize("architecture", [slow(80), 90])
@pytest.mark.parametrize(("program", "choices", "dtype"), thinned(USES, "spmm"), ids=[use[0].name for use in USES])
def test_built_in_programs_on_tiles(program, choices, dtype, architecture):
    heads = 4 if catalogue.HEAD in program.axes else 1
    extents = {axis.order: 128 // heads if axis.wide else 4 for axis in program.axes} | {0: 16, 4: 16}
    case = Case(program, random_graph(20, 20), 0, dtype, extents)
    with compiling(architecture) as kernels, fg.backend("cuda", schedule="tiles"), fg.explain() as log:
        run_with_gradients(case, choices)
    assert {entry.backend for entry in log} == {"cuda"}
    assert all(entry.way.startswith("tiles") for entry in log)
    assert max(kernel.spilled for kernel in kernels) <= MOST_SPILLED


NETWORKS = list(itertools.product([80, 90], ["edgeconv", "schnet", "meshgraphnet"], [64, 128], PRECISIONS))


@pytest.mark.parametrize(
    ("architecture", "model", "width", "precision"),
    [each if each == (90, "schnet", 64, "bfloat16") else slow(*each) for each in NETWORKS],
)
def test_edge_networks_compile_to_matrix_instructions(architecture, model, width, precision, monkeypatch):
    monkeypatch.setattr(runtime, "allows_tf32", lambda: precision == "tf32")
    work = Workload("tiny", random_graph(20, 20).edge_index, 20)
    step = training.build(Spec("edges", width, True, model=model), work).rivals[OURS].prepare()
    autocast = torch.autocast("cpu", enabled=precision == "bfloat16")
    with compiling(architecture) as kernels, fg.backend("cuda", schedule="tiles"), fg.explain() as log, autocast:
        step()
    assert all(entry.way.startswith("tiles") for entry in log)
    assert log[0].way == "tiles"  # so the forward pass leaves nothing to cuBLAS
    factors = "bf16" if precision == "bfloat16" else "tf32"
    assert any(re.search(rf"mma\S*\.{factors}", kernel.ptx) for kernel in kernels)
    assert max(kernel.spilled for kernel in kernels) <= MOST_SPILLED == 128


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("family", "model"), [(family, model) for family, each in models.FAMILIES.items() for model in each]
)
@pytest.mark.parametrize("width", [256, 64])
def test_the_benchmark_s_models_spill_nothing_on_rows(width, family, model, architecture, monkeypatch):
    monkeypatch.setattr("fusedgnn.ops.plans._tiling", lambda graph: (False, None))
    monkeypatch.setattr("fusedgnn.tape.costs.IGNORES_SIZES", True)
    work = Workload("hubs", random_graph(20, 20, hubs=True).edge_index, 20)
    step = training.build(Spec(family, width, True, model=model), work).rivals[OURS].prepare()
    with compiling(architecture) as kernels, fg.backend("cuda"), fg.explain() as log:
        step()
    assert "reference" not in {entry.backend for entry in log}
    assert kernels or {entry.backend for entry in log} <= {"torch", "pyg"}
    assert [kernel.spilled for kernel in kernels if kernel.spilled] == []


@pytest.mark.slow
def test_a_schedule_that_would_spill_is_made_lighter(monkeypatch):
    monkeypatch.setattr(Launch, "schedule", lambda self: Schedule(rows=1, edges=64))
    graph = random_graph()
    with compiling(90) as kernels, fg.backend("cuda"):
        fg.spmm(graph, torch.ones(graph.num_sources, 128), reduce="max")
        assert [each.edges < 64 for each in launch._fitted.values()] == [True]
    assert {kernel.spilled for kernel in kernels} == {0}


@pytest.mark.parametrize("fault", ["cannot build", "shared memory", "too many registers"])
def test_a_kernel_that_cannot_be_had_is_left_to_torch_with_one_warning(fault, monkeypatch):
    monkeypatch.setattr(Launch, "schedule", lambda self: Schedule(edges=1, warps=8))
    graph, x = random_graph(), torch.randn(17, 3)
    _warn_once.cache_clear()
    monkeypatch.setattr(internal.structure(graph), "in_order", True)  # so that tiles cannot step in
    with compiling(90, shared_memory=-1 if fault == "shared memory" else 1 << 16), monkeypatch.context() as patch:
        if fault == "cannot build":
            patch.setattr(launch, "source_of", lambda *given: source_of(*given).replace("tl.load", "tl.lost"))
        if fault == "too many registers":
            patch.setattr(runtime, "_loaded", lambda _: runtime.Resources(4096, True))
        with fg.backend("cuda"), fg.explain() as log, pytest.warns(RuntimeWarning, match=fault) as caught:
            outputs = [fg.spmm(graph, x) for _ in range(2)]
    assert (len(caught), [entry.backend for entry in log]) == (1, ["reference"] * 2)
    torch.testing.assert_close(outputs, [dense_spmm(graph, x)] * 2)


def test_the_declared_triton_is_the_one_that_the_oldest_torch_brings():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    floors = dict(re.findall(r"'(\w+)>=([\d.]+)", repr(project).replace('"', "'")))
    assert floors["triton"] == {"2.8": "3.4", "2.9": "3.5", "2.10": "3.6"}[floors["torch"]]
    assert floors["triton"] == ".".join(map(str, runtime.OLDEST_TRITON))


@pytest.mark.parametrize("seed", slow_except(range(4), 3))
@pytest.mark.parametrize("schedule", ["rows", slow("tiles")])
def test_random_programs(seed, schedule):
    case = Case.random(seed, depth=2, hubs=True, dtype=[torch.float32, torch.float64, torch.bfloat16, torch.half][seed])
    with compiling(90) as kernels, fg.backend("cuda", schedule=schedule):
        case.derivatives(1)
        assert not [reason for reason in executable._refused.values() if "cannot build" in reason]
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
    assert [kernel.spilled for kernel in kernels] == [0] * 6
