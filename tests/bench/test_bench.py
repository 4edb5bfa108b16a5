import json
import math
import os
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import fusedgnn as fg
from fusedgnn.backends.cpu.backend import _Executable
from fusedgnn.backends.cpu.launch import Launch
from fusedgnn.backends.winners import Stored
from fusedgnn.bench import checks, fresh, memory, runner, tables, timing
from fusedgnn.bench.case import Spec
from fusedgnn.bench.workload import Workload
from fusedgnn.cli import main
from fusedgnn.graph import cache
from tests.slow import slow

GRAPH = "rmat:scale=7,edge_factor=6"


@pytest.fixture
def bench(capsys, tmp_path):
    def bench(command, data=GRAPH):
        file = tmp_path / "report.json"
        name, *options = command.split()
        quick = ["--budget", "0", "--widths", "8", "--threads", "1"]
        status = main(["bench", name, str(data), *quick, "--json", str(file), *options])
        return status, json.loads(file.read_text()) if file.exists() else None, *capsys.readouterr()

    return bench


@pytest.fixture
def awkward_graph(tmp_path):
    """Directed and unsorted, with loops, duplicates and empty rows: a peer's edge order or transpose matters."""
    pairs = torch.randint(40, (300, 2), generator=torch.Generator().manual_seed(0)) + torch.tensor([0, 5])
    file = tmp_path / "awkward.txt"
    file.write_text("".join(f"{source} {target}\n" for source, target in pairs.tolist()))
    return file


def test_help_shows_only_what_applies_and_imports_no_torch():
    script = "import sys; from fusedgnn.cli import main; main(['bench', 'layers', '-h']); print('torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert ("--edge-dim" in output, "--reduce" in output, output.split()[-1]) == (True, False, "False")


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("command", "peers"),
    [
        ("spmm", "torch-csr torch-reduce scipy pyg"),
        slow("spmm --backward --weighted --reduce mean", "torch-csr torch-reduce scipy pyg"),
        ("spmm --backward --weighted --reduce max", "torch-reduce pyg"),
        ("sddmm --backward", "torch-csr torch-reduce pyg"),
        ("softmax --backward", "pyg-csr pyg"),
        ("sigmoid --backward", "torch-csr torch-reduce pyg"),
        ("layout", "pyg"),
        ("mlp", "pyg"),
        ("attention --backward", "pyg"),
        ("gated --no-first-call", "pyg"),
        ("layers --models gcn", "pyg pyg-csr"),
        slow("layers --models sage-max,gin", "pyg"),
        slow("layers --models gcn,sage-mean --peers csr", "csr"),
        slow("layers --models gatv2 --edge-dim 3", "pyg"),
    ],
)
def test_ours_agrees_with_every_peer_and_with_the_formula(bench, awkward_graph, command, peers):
    status, report, _, errors = bench(command, awkward_graph)
    assert status == 0, errors
    for case in report["cases"]:
        assert [name for name in case["checked_against"] if name != "torch-sparse"] == peers.split()
    status, report, _, errors = bench(f"{command} --peers none", awkward_graph)
    assert status == 0, errors
    assert "float64" in report["cases"][0]["checked_against"][0]


def test_the_report_follows_from_its_samples(bench, tmp_path, monkeypatch):
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "0")
    threads = torch.get_num_threads()
    status, report, table, _ = bench(f"spmm --widths 3,16 --threads 1,2 --plot {tmp_path / 'plot.svg'}")
    assert (status, report["version"], report["environment"]["THP_MEM_ALLOC_ENABLE"]) == (0, 1, "0")
    assert [(case["width"], case["threads"]) for case in report["cases"]] == [(3, 1), (3, 2), (16, 1), (16, 2)]
    ratios = []
    for case in report["cases"]:
        samples = [case["rivals"][name]["samples"] for name in ("fusedgnn", "torch-csr", "torch-reduce")]
        assert {len(each) for each in samples} == {3}
        assert case["flops"] == 2 * case["edges"] * case["width"]
        ours, *others = map(statistics.median, samples)
        ratios.append(min(others) / ours)
    assert report["summary"]["faster torch"]["geometric_mean"] == pytest.approx(math.prod(ratios) ** 0.25)
    assert all(title in table for title in ("GFLOP/s", "vs faster torch", "scaling", "geometric mean"))
    assert "<svg" in (tmp_path / "plot.svg").read_text()
    assert torch.get_num_threads() == threads


def test_rivals_take_turns():
    calls = []
    timing.interleave({name: lambda name=name: calls.append(name) for name in "abc"}, budget=0, repeats=3)
    assert "".join(calls) == "abcacbabc"


def test_a_slow_peer_drops_out_and_leaves_the_budget_to_the_rest(monkeypatch):
    spent = []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(spent))
    steps = {name: partial(spent.append, seconds) for name, seconds in {"ours": 2, "slow": 9, "quick": 1}.items()}
    assert timing.interleave(steps, 12, 3, patience=5) == {"ours": [2] * 4, "slow": [9], "quick": [1] * 4}


def test_only_stock_is_ever_timed_by_the_call_that_checks_it():
    method = runner.Method((1,), ("pyg", "torch-csr"), budget=0, patience=1e-9)
    contest, calls = runner._Contest(Spec("spmm", 8), Workload.load(GRAPH), method), []
    contest.check()
    contest.steps = {name: partial(calls.append, name) for name in contest.steps}
    assert contest.timed()["speedups"].keys() == {"pyg", "torch-csr"}
    assert calls == ["fusedgnn", "torch-csr", "fusedgnn", "fusedgnn"]


def test_a_table_has_every_row_s_columns():
    rows = [{"name": "a|b"}, {"name": "c", "time": 1234}]
    assert tables.table_of(rows) == "| name | time |\n| --- | --: |\n| a\\|b |  |\n| c | 1234 |"
    assert tables.table_of(rows, padded=True).splitlines()[1:] == [
        "| ---- | ---: |",
        "| a\\|b |      |",
        "| c    | 1234 |",
    ]


@pytest.mark.parametrize("peers", ["torch-csr", "none"])
@pytest.mark.parametrize("fault", ["output", "gradient", "nan"])
def test_a_wrong_result_is_never_timed(bench, monkeypatch, peers, fault):
    spmm = fg.spmm

    def wrong(graph, x, *options):
        out = spmm(graph, x, *options)
        if fault == "gradient":
            return out + 0.01 * (x - x.detach())
        return out.index_add(0, torch.tensor([3]), torch.full((1, 8), 0.1 if fault == "output" else math.nan))

    monkeypatch.setattr(fg, "spmm", wrong)
    status, report, table, errors = bench(f"spmm --backward --peers {peers}")
    assert (status, report["cases"][0]["rivals"]) == (1, {})
    assert "failed its check" in table
    assert ("gradient 1" if fault == "gradient" else "the output") in errors.splitlines()[-1]


def test_one_edge_lost_from_a_hub_fails_and_rounding_does_not():
    x = torch.randn(10_000, 16, generator=torch.Generator().manual_seed(0))
    exact = x.double().sum(0, keepdim=True).float()
    checks.compare([sum(x[:, None])], [exact], "a sum")
    with pytest.raises(checks.CheckFailed):
        checks.compare([exact - x[0]], [exact], "a sum")
    with pytest.raises(checks.CheckFailed, match="gradient 1"):
        checks.compare([exact, 1.05 * x], [exact, x], "a sum", kinked=True)


def test_an_unfused_run_is_never_timed(bench):
    with fg.backend("reference"):
        status, _, _, errors = bench("spmm")
    assert status == 1
    assert "did not run fused" in errors


def test_peers_that_cannot_run_are_reported(bench, monkeypatch):
    case = fresh.build_case(Spec("spmm", 8), Workload.load(GRAPH))
    monkeypatch.setattr(memory, "available", lambda: case.rivals["pyg"].memory)
    monkeypatch.setattr(runner, "find_spec", lambda name: None)
    status, report, table, _ = bench("spmm --peers pyg,torch-sparse")
    skipped = {name: result.get("skipped") for name, result in report["cases"][0]["rivals"].items()}
    assert (status, skipped) == (0, {"fusedgnn": None, "pyg": "would not fit", "torch-sparse": "not installed"})
    assert "would not fit" in table


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_peak_memory_counts_the_output_but_not_the_input(bench):
    status, report, _, errors = bench("spmm --widths 512 --memory --peers none", "erdos-renyi:nodes=60000,edges=60000")
    assert status == 0, errors
    (case,) = report["cases"]
    assert case["output_bytes"] == 60_000 * 512 * 4
    assert 0.9 < case["rivals"]["fusedgnn"]["peak_bytes"] / case["output_bytes"] < 1.9


def test_every_step_on_a_collection_builds_its_graph(monkeypatch):
    ring = torch.tensor([[0, 1, 2], [1, 2, 0]])
    work = Workload("rings", torch.cat([ring + 3 * k for k in range(50)], dim=1), 150, torch.arange(150) // 3)
    step = fresh.build_case(Spec("layers", 8, True, model="gcn"), work).rivals["fusedgnn"].prepare()
    built, copy = [], cache._validated_copy
    monkeypatch.setattr(cache, "_validated_copy", lambda index, *size: built.append(size) or copy(index, *size))
    assert [len(step()[0]) for _ in range(3)] == [96] * 3
    assert built == [(96, 96)] * 3  # though all these batches have the same edges


def test_tuned_and_default_schedules_take_turns(bench, monkeypatch):
    winners, used, run = Stored(), [], _Executable.__call__
    monkeypatch.setitem(vars(fg), "tune", lambda *_, **__: monkeypatch.setattr(Launch.winners, "stored", winners))
    monkeypatch.setattr(_Executable, "__call__", lambda *a: used.append(Launch.winners.stored is winners) or run(*a))
    status, report, _, errors = bench("spmm --tuned --peers none")
    assert status == 0, errors
    assert used[-6:] == [False, True] * 3
    rivals = report["cases"][0]["rivals"]
    assert report["summary"]["tuned"]["least"] == pytest.approx(
        rivals["fusedgnn"]["seconds"] / rivals["tuned"]["seconds"]
    )


def test_roofline_measures_both_roofs(bench, tmp_path):
    status, report, table, errors = bench(f"roofline --plot {tmp_path / 'roofs.png'}")
    assert status == 0, errors
    assert [case["op"] for case in report["cases"]] == ["spmm", "sddmm", "sigmoid", "attention"]
    assert "share of roof" in table
    assert (tmp_path / "roofs.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("spmm --widths 8,x", "--widths"),
        ("spmm --threads 0", "--threads"),
        ("spmm --reduce prod", "--reduce"),
        ("spmm --peers jax", "--peers"),
        ("spmm --plot figure.txt", "--plot"),
        ("attention --widths 6", "4 heads"),
        ("layers --models gcn --edge-dim 2", "--edge-dim"),
    ],
)
def test_a_bad_option_is_one_line_before_any_work(bench, command, cause):
    status, report, table, errors = bench(command)
    assert (bool(status), report, table, errors.count("\n")) == (True, None, "", 1)
    assert cause in errors


@pytest.mark.slow
def test_a_script_prints_its_table_and_keeps_it(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks" / "spmm.py"
    environment = os.environ | {
        "FUSEDGNN_GRAPHS": GRAPH,
        "FUSEDGNN_RESULTS": str(tmp_path),
        "THP_MEM_ALLOC_ENABLE": "1",
    }
    run = subprocess.run(
        [sys.executable, script, "--budget", "0", "--threads", "1"], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "THP_MEM_ALLOC_ENABLE=1" in (tmp_path / "spmm.md").read_text()
    kept = json.loads((tmp_path / "spmm.json").read_text())["cases"]
    cells = run.stdout.splitlines()[-1].strip("| ").split(" | ")[1:]
    assert [cell.split(", ")[1] for cell in cells] == [f"{min(case['speedups'].values()):.1f}x" for case in kept]


def test_the_device_suite(tmp_path, capsys):
    arguments = ["--data", "erdos-renyi:nodes=50,edges=300", "--cases", "spmm", "--widths", "8"]
    assert main(["bench", "--device", "cpu", *arguments, "--json", str(tmp_path / "out.json")]) == 0
    (row,) = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert list(row["rivals"]) == ["fusedgnn", "torch-csr", "pyg"]
    assert "vs torch-csr | vs pyg |" in capsys.readouterr().out
    assert main(["bench", "--device", "cuda:99"]) == 1
    assert "no such device" in capsys.readouterr().err
