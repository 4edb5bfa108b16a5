import json
import os
import signal
import subprocess
import sys

import pytest
import torch

import fusedgnn
from fusedgnn import native
from fusedgnn.cli import main


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


def test_help_does_not_import_torch():
    script = "import sys; from fusedgnn.cli import main; main([]); main(['train', '-h']); print('torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert all(word in output for word in ("info", "--fanout"))
    assert output.split()[-1] == "False"


def test_version(run):
    assert run("--version") == (0, f"fusedgnn {fusedgnn.__version__}\n", "")


def test_info_describes_this_machine(run, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDGNN_CACHE", str(tmp_path))
    (tmp_path / "kernel").write_bytes(bytes(123))
    report = json.loads(run("info", "--json")[1])
    assert (report["target"], report["threads"]) == (native.current_target().name, torch.get_num_threads())
    assert report["cache"] == {"folder": str(tmp_path), "bytes": 123}
    assert native.find_compiler().version in run("info")[1]

    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    status, output, _ = run("info")
    assert status == 0
    assert "none: what is not prebuilt" in output


def test_json_is_alone_on_standard_output(run):
    status, output, log = run(
        "train", "--stock", "--json", "--epochs", 2, "--runs", 2, "--model=sage", "--aggr=mean,max"
    )
    report = json.loads(output)
    assert (status, report["backend"], report["settings"]["aggr"]) == (0, "stock", ["mean", "max"])
    assert report["test"]["accuracy"] == pytest.approx(sum(one["test"]["accuracy"] for one in report["runs"]) / 2)
    assert "epoch 2/2  run 2/2" in log


def test_a_terminal_gets_a_progress_bar_and_a_summary(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    status, output, log = run("train", "--stock", "--epochs", 2)
    assert status == 0
    assert output.splitlines()[-1].split()[:2] == ["test", "accuracy"]
    assert "\x1b[" in log
    assert "2/2" in log


@pytest.mark.parametrize(
    ("arguments", "expected_status", "message"),
    [
        (["fly"], 2, "fly"),
        (["train", "--epochs", "many"], 2, "--epochs"),
        (["train", "--fanout", "5,x"], 2, "--fanout"),
        (["train", "--model", "mlp"], 1, "--model must be one of"),
        (["train", "./missing.mtx"], 1, "missing.mtx"),
        (["train", "cut.mtx"], 1, "cut.mtx"),
        (["train", "--checkpoint", "missing.pt", "--resume"], 1, "missing.pt: No such file"),
        (["train", "--checkpoint", "cut.mtx", "--resume"], 1, "not a fusedgnn checkpoint"),
    ],
)
def test_an_error_is_one_line(arguments, expected_status, message, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FUSEDGNN_DEBUG", raising=False)
    (tmp_path / "cut.mtx").write_text("%%MatrixMarket matrix coordinate pattern general\n3 3 2\n1 2\n")
    status, output, log = run(*arguments)
    assert (status, output, log.count("\n")) == (expected_status, "", 1)
    assert log.startswith("fusedgnn: error: ")
    assert message in log


def test_ctrl_c_exits_cleanly_and_keeps_the_finished_epochs(run, tmp_path, monkeypatch):
    step, steps = torch.optim.Adam.step, []

    def step_until_interrupted(optimizer):
        steps.append(step(optimizer))
        if len(steps) == 3:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(torch.optim.Adam, "step", step_until_interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    try:
        status, output, log = run("train", "--stock", "--checkpoint", tmp_path / "run.pt")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (status, output, log.strip()) == (130, "", "fusedgnn: interrupted")
    assert len(torch.load(tmp_path / "run.pt", weights_only=True)["runs"][0]["losses"]) == 2
