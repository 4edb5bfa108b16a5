import json

import pytest
import torch

import fusedgnn as fg
from fusedgnn.cli import main

DATA = "erdos-renyi:nodes=300,edges=6000"


def output(capsys, arguments):
    assert main(["simulate", DATA, *arguments.split()]) == 0
    return capsys.readouterr().out


def test_a_sweep_runs_every_combination(capsys):
    report = json.loads(output(capsys, "--cores 1,2 --latency 45,90.5 --width 8 --threads 4 --bandwidth 3 --json"))
    data = fg.load(DATA)
    graph = fg.Graph.from_edge_index(data.edge_index, data.num_nodes)
    expected = [
        fg.sim.simulate_spmm(graph, 8, fg.sim.Piuma(cores=cores, dram_latency_ns=latency, threads=4, dram_gbps=3))
        for cores in (1, 2)
        for latency in (45, 90.5)
    ]
    assert [run["seconds"] for run in report["runs"]] == [run.seconds for run in expected]
    assert (report["version"], report["edges"], report["runs"][3]["settings"]["cores"]) == (1, 6000, 2)


def test_one_run_and_a_table(capsys):
    assert "non zeros:" in output(capsys, "--cores 1 --width 8")
    lines = output(capsys, "--cores 1 --width 8 --kernel dma,unrolled --set dma-window=1,64").splitlines()
    assert [line.split()[:2] for line in lines[2:]] == [
        ["kernel", "dma_window"],
        *([kernel, window] for kernel in ("dma", "unrolled") for window in ("1", "64")),
    ]


def test_check_gives_the_error_of_a_sample(capsys):
    (full,), (part,) = (
        json.loads(output(capsys, f"--cores 1 --json {more}"))["runs"] for more in ("", "--sample 1500 --check")
    )
    assert part["sampled"]
    assert part["sampling_error"] == pytest.approx(part["seconds"] / full["seconds"] - 1)


def test_the_ipu_runs_through_its_back_end(capsys):
    (run,) = json.loads(output(capsys, "--device ipu --set tiles=4 --width 8 --json"))["runs"]
    data = fg.load(DATA)
    graph, x, weight = fg.Graph.from_edge_index(data.edge_index, 300), torch.ones(300, 8), torch.ones(6000)
    with fg.backend("ipu", tiles=4) as device:
        fg.spmm(graph, x, weight)
    assert run["seconds"] == device.report().seconds > 0


@pytest.mark.parametrize("arguments", ["--cores 1", "--cores 1,2 --latency 0,45,90", "--device ipu --set tiles=2,4"])
def test_plots(capsys, tmp_path, arguments):
    pytest.importorskip("matplotlib")
    output(capsys, f"{arguments} --width 8 --plot {tmp_path / 'plot.svg'}")
    assert "width 8" in (tmp_path / "plot.svg").read_text()


def test_parameters_show_their_standing(capsys):
    rows = {line.split()[0]: line for line in output(capsys, "--parameters --cores 8").splitlines()}
    assert "overridden" in rows["cores"]
    assert "calibrated" in rows["core_gflops"]
    listed = json.loads(output(capsys, "--parameters --device ipu --json"))["parameters"]
    assert {"name": "tiles", "value": 1472, "standing": "published"}.items() <= listed[1].items()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--device tpu", "--device must be one of piuma, ipu"),
        ("--cores 1,x", "cores must be a number"),
        ("--cores 1,0", "cores must be a positive integer"),
        ("--width 1.5", "--width"),
        ("--kernel dma,simd", "kernel must be one of"),
        ("--set cores", "NAME=VALUE"),
        ("--set width=3", "no parameter 'width'"),
        ("--cores 2 --set cores=3", "given twice"),
        ("--device ipu --cores 2", "--cores is for PIUMA"),
        ("--check", "needs --sample"),
        ("--dtype int8", "--dtype"),
        ("--plot plot.docx", "--plot"),
    ],
)
def test_bad_options_are_refused_before_the_graph_is_read(capsys, arguments, message):
    assert main(["simulate", "no-such-file", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
