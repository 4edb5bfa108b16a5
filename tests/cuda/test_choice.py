"""The choice among the ways to run a program, by a stand-in clock; and the calls that then repeat it."""

import json
import logging
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fusedgnn as fg
from fusedgnn.backends.cuda import backend, executable, measuring, runtime
from fusedgnn.backends.protocol import Job
from fusedgnn.graph import internal, streams
from fusedgnn.native import Unavailable
from fusedgnn.program import catalogue
from tests.oracles import dense_spmm, graph_of, randn

pytestmark = pytest.mark.needs_triton
EDGES = [(0, 1), (1, 2), (2, 0), (0, 2)]


@pytest.fixture
def gpu(device, tmp_path, monkeypatch):
    """Each way takes the time that `seconds` gives it, and does to its outputs what `faults` says."""
    state = SimpleNamespace(now=0.0, seconds={"torch": 4, "tiles": 3, "rows": 2, "cusparse": 1}, faults={}, tried=[])
    state.rankings, call = measuring.rankings_on(torch.device(device)), executable.Executable.__call__

    def timed(self, structure, operands, way=""):
        outputs = call(self, structure, operands, way)
        state.now += state.seconds.get(way, 0) / 100
        state.tried += [way] if way and way not in state.tried else []
        return state.faults.get(way, list)(outputs)

    def restart():
        backend._executable.cache_clear()
        state.rankings.reload()
        state.tried.clear()

    def run(x=None, schedule="measured"):
        graph, x = graph_of(EDGES, 3), randn(3, 8) if x is None else x
        with fg.backend("cuda", schedule=schedule), fg.explain() as log:
            out = fg.spmm(fg.Graph.from_edge_index(graph.edge_index.to(device), 3), x.to(device))
        torch.testing.assert_close(out.cpu(), dense_spmm(graph, x), equal_nan=True)
        (entry,) = log
        return entry.way

    monkeypatch.setattr(state.rankings, "path", lambda: tmp_path / "tuning.json")
    monkeypatch.setattr(measuring, "clock", lambda: state.now)
    monkeypatch.setattr(executable.Executable, "__call__", timed)
    state.run, state.restart = run, restart
    restart()
    yield state
    restart()


@pytest.mark.parametrize("fastest", ["tiles", "rows", "cusparse", "torch"])
def test_the_fastest_is_kept_and_stored(fastest, gpu, monkeypatch, caplog):
    monkeypatch.setattr(executable, "RUNS_TO_REPAY", 0 if fastest == "cusparse" else 64)
    gpu.seconds[fastest] = 0.6
    with caplog.at_level(logging.INFO, "fusedgnn"):
        assert gpu.run() == fastest
    assert ("cusparse" in gpu.tried, f"{fastest} 6 ms" in caplog.text) == (fastest == "cusparse", True)
    (stored,) = json.loads(gpu.rankings.path().read_text())["schedules"].values()
    assert stored["ways"] == sorted(gpu.tried, key=gpu.seconds.get)
    gpu.restart()
    assert (gpu.run(), gpu.tried) == (fastest, [])


def failing(error):
    def fail(_):
        raise error

    return fail


@pytest.mark.parametrize(
    "fault",
    [
        lambda outputs: [outputs[0] * 1.01],
        lambda outputs: [outputs[0] * torch.nan],
        failing(torch.OutOfMemoryError("no room")),
        failing(Unavailable("cannot build")),
    ],
    ids=["wrong", "NaN", "out of memory", "not compiled"],
)
def test_a_way_that_fails_or_disagrees_is_dropped(fault, gpu):
    gpu.faults["rows"] = fault
    assert gpu.run() == "tiles"
    assert [list(each.ways) for each in gpu.rankings.stored.values()] == [["tiles", "torch"]]


def test_the_others_are_still_ranked_if_torch_lacks_the_memory(gpu):
    gpu.faults["torch"] = failing(torch.OutOfMemoryError("no room"))
    assert gpu.run() == "rows"


def test_no_way_is_started_after_the_budget_and_a_long_wait_is_told(gpu, caplog):
    gpu.seconds |= {"tiles": 400, "torch": 500}
    assert (gpu.run(), gpu.tried) == ("tiles", ["torch", "tiles"])
    assert "timed spmm" in caplog.text


@pytest.mark.parametrize("value", [0, torch.nan])
def test_results_that_prove_nothing_are_not_stored(value, gpu):
    assert gpu.run(torch.full((3, 8), value * 1.0)) == "tiles"
    assert not gpu.rankings.path().exists()


@pytest.mark.parametrize("why", ["capture", "deterministic", "option", "variable"])
def test_nothing_is_measured(why, gpu, monkeypatch):
    monkeypatch.setattr(streams, "is_capturing", lambda _: why == "capture")
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: why == "deterministic")
    monkeypatch.setenv("FUSEDGNN_SCHEDULE", "modelled" if why == "variable" else "measured")
    way = gpu.run(schedule="modelled" if why == "option" else None)
    assert (way, gpu.tried) == ("rows" if why == "deterministic" else "tiles", [])


def test_a_capture_takes_the_fastest_way_that_never_waits(gpu, monkeypatch):
    gpu.seconds["torch"] = 1
    assert gpu.run() == "torch"
    monkeypatch.setattr(streams, "is_capturing", lambda _: True)
    assert gpu.run() == "rows"


def test_a_version_1_file_opens_and_a_damaged_one_is_left_alone(gpu):
    text = (Path(__file__).parents[1] / "formats" / "tuning-ways-1.json").read_text()
    gpu.rankings.path().write_text(text)
    assert (gpu.run(), gpu.tried) == ("torch", [])
    gpu.rankings.path().write_text(damaged := text.replace('"torch"', '"other"'))
    gpu.restart()
    with pytest.warns(RuntimeWarning, match="cannot read the tuning file"):
        assert gpu.run() == "rows"
    assert gpu.rankings.path().read_text() == damaged


def test_an_unknown_schedule():
    with (
        pytest.raises(ValueError, match="schedule must be one of measured, modelled, tiles, rows"),
        fg.backend("cuda", schedule="fast"),
    ):
        pass


class Compiled:
    """Stands in for what Triton compiles."""

    def __init__(self):
        self.calls = []

    def __getitem__(self, grid):
        return lambda *arguments, stream: self.calls.append((grid, arguments))


@pytest.mark.parametrize("schedule", ["tiles", "rows"])
def test_a_prepared_call_goes_straight_to_the_compiled_kernels(schedule, device, monkeypatch):
    launched, calls = [], []
    monkeypatch.setattr(runtime, "_compiled", {})
    monkeypatch.setattr(runtime, "launch", lambda *given: launched.append((Compiled(), *given)) or launched[-1][0])
    monkeypatch.setattr(executable, "RUNS_TO_REPAY", 0)
    program, x = catalogue.attention(""), randn(3, 2, 8).to(device)
    structures = [internal.structure(graph_of(edges, 3).to(device)) for edges in (EDGES, EDGES[::-1])]
    operands = [x if operand.axes else x[0, 0, 0] for operand in program.operands]
    job = Job(program, structures[0], (2, 8, 8), (x.dtype,))
    prepared = backend.CudaBackend(schedule=schedule).prepare(job, operands)
    for structure in (structures[0], structures[1], structures[1]):
        prepared(structure, operands)
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name) if event == "call" else None)
    try:
        prepared(structures[1], operands)
    finally:
        sys.setprofile(None)
    assert len(calls) <= 25
    for compiled, _, grid, arguments, *_ in launched:
        assert [(each[0], len(each[1])) for each in compiled.calls] == [(grid, len(arguments))] * 3

    count, shifted = len(launched), randn(49).to(device)[1:].view(3, 2, 8)  # for which Triton compiles another variant
    prepared(structures[1], [shifted if each is x else each for each in operands])
    assert len(launched) > count
