import copy

import pytest
import torch
import torch_geometric.nn as pyg

import fusedgnn as fg
from fusedgnn.sim.piuma import backend
from tests.oracles import GRAPHS, OPERATIONS, check, derivatives, operation, randn, random_graph


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("kind", ["more sources", "hubs", "no edges", "no nodes"])
def test_values_and_gradients_are_the_cpus(name, kind):
    graph = GRAPHS[kind]()
    ours, dense, tensors = operation(name, graph)
    expected = derivatives(lambda *inputs: ours(graph, *inputs), tensors)
    with fg.backend("piuma", cores=2) as device, fg.explain() as log:
        actual = derivatives(lambda *inputs: ours(graph, *inputs), tensors)
    assert all(map(torch.equal, actual, expected))
    assert {(entry.backend, entry.fused) for entry in log} == {("piuma", True)}
    assert {cost.name for cost in device.report().operations if cost.category == "sparse"} == {e.op for e in log}
    if kind == "more sources":
        with fg.backend("piuma", cores=1, kernel="unrolled", parallel="vertex"):
            check(ours, dense, graph, *tensors)


@pytest.mark.parametrize("kind", [pyg.GCNConv, pyg.SAGEConv, pyg.GATConv, pyg.TransformerConv])
def test_a_pyg_layer_trains_unchanged(kind):
    torch.manual_seed(0)
    stock, x, edges = kind(6, 4), randn(14, 6), random_graph(14, 14).edge_index
    ours = fg.accelerate(copy.deepcopy(stock))
    stock(x, edges).square().sum().backward()
    with fg.backend("piuma", cores=2) as device:
        ours(x, edges).square().sum().backward()
    for one, other in zip(ours.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(one.grad, other.grad, atol=1e-4, rtol=1e-4)
    assert min(device.report().breakdown.values()) > 0
    assert not device.report().notes


def test_a_backward_pass_after_the_block_is_right_and_says_what_it_missed():
    graph, x, weight = random_graph(), randn(17, 3), randn(3, 3).requires_grad_()
    (expected,) = torch.autograd.grad(fg.spmm(graph, x @ weight).square().sum(), weight)
    with fg.backend("piuma", cores=1) as device:
        loss = fg.spmm(graph, x @ weight).square().sum()
    loss.backward()
    assert torch.equal(weight.grad, expected)
    assert "spmm.backward" in [cost.name for cost in device.report().operations]
    assert "after the `with` block" in device.report().notes[0]


def test_function_transforms_are_costed():
    graph, x = random_graph(), randn(17, 3)
    gradient = torch.func.grad(lambda x: fg.spmm(graph, x).square().sum())
    with fg.backend("piuma", cores=1) as device:
        actual = gradient(x)
    assert torch.equal(actual, gradient(x))
    assert {cost.name for cost in device.report().operations if cost.category == "sparse"} == {"spmm", "spmm.backward"}


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_compiled_function_costs_what_the_eager_one_does():
    graph, x, reports = random_graph(), randn(17, 3), []

    def step(x):
        return fg.spmm(graph, x).relu()

    for function in (step, torch.compile(step, backend="eager")):
        with fg.backend("piuma", cores=1) as device:
            actual = function(x)
        assert torch.equal(actual, step(x))
        reports.append(device.report())
    assert reports[0] == reports[1]


def test_the_report_has_the_simulators_time_and_dense_work_at_the_cores_rate():
    graph, x, weight, square = random_graph(), randn(17, 32), randn(60), randn(256, 256)
    machine = fg.sim.Piuma(cores=2)
    with fg.backend("piuma", device=machine, threads=3) as device:
        fg.spmm(graph, x, weight)
        square @ square
    report, alone = device.report(), fg.sim.simulate_spmm(graph, 32, machine.replace(threads=3))
    dense = 2 * 256**3 / (2 * 5.5e9) + 5e-7
    assert report.breakdown == pytest.approx({"sparse": alone.seconds, "dense": dense, "glue": 0})
    assert report.details["graph_kernels"] == alone.as_dict()


def test_equal_launches_are_simulated_once(monkeypatch):
    calls, simulate = [], backend.simulate_pass
    monkeypatch.setattr(backend, "simulate_pass", lambda *given: calls.append(given) or simulate(*given))
    graph, x, wider = random_graph(), randn(17, 3), randn(17, 4)
    with fg.backend("piuma", cores=1) as device:
        fg.spmm(graph, x)
        once = device.report().seconds
        device.reset()
        fg.spmm(graph, x), fg.spmm(graph, x)
        assert (len(calls), device.report().seconds) == (1, 2 * once)
        fg.spmm(graph, wider), fg.spmm(random_graph(seed=1), x)
    assert len(calls) == 3


def test_sampling_and_a_full_scratchpad_are_noted():
    graph, x = random_graph(edges=5000), randn(17, 64)
    with fg.backend("piuma", cores=1, sample=100, scratchpad_mb=0.01) as device:
        fg.spmm(graph, x)
    assert all(words in str(device.report()) for words in ("extrapolated", "exceed the scratchpad"))


@pytest.mark.parametrize(
    "options", [{"cores": 0}, {"tiles": 4}, {"kernel": "simd"}, {"device": "cpu"}, {"sample": 0.5}]
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))), fg.backend("piuma", **options):
        pass
