"""`fusedgnn run`."""

import copy
import pickle
import socket
import subprocess
import sys
from multiprocessing import spawn

import pytest
import torch
import torch_geometric.nn as pyg

import fusedgnn as fg
from fusedgnn import companions
from fusedgnn.cli import main
from fusedgnn.companions import automatic

SCRIPT = """
import sys
import torch
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GraphSAGE
from torch_scatter import scatter_mean
import beside

if __name__ == "__main__":
    print(sys.argv[1:], beside.NAME)
    workers = {"num_workers": 1, "multiprocessing_context": sys.argv[1]} if sys.argv[1].isalpha() else {}
    data, model = Data(torch.rand(9, 4), torch.randint(9, (2, 30))), GraphSAGE(4, 4, 1)
    for batch in NeighborLoader(data, [2], batch_size=9, **workers):
        model(batch.x, batch.edge_index)
"""


@pytest.fixture(autouse=True)
def _contained(monkeypatch):
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setattr("multiprocessing.set_forkserver_preload", lambda modules: None)
    monkeypatch.setattr(automatic, "_accelerated", {})
    fg.backends.log.FUSED.clear()
    yield
    companions.disable()
    sys.modules.pop("beside", None)


@pytest.fixture
def script(tmp_path):
    (tmp_path / "beside.py").write_text("NAME = 'found'")
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path / "train.py"


@pytest.mark.parametrize(
    ("options", "line"),
    [([], "accelerated GraphSAGE; fused 1 operation (spmm 1)"), (["--no-accelerate"], "accelerated no model; nothing")],
)
def test_a_script_gets_its_arguments_and_its_model_is_fused_at_once(script, options, line, capsys):
    assert main(["run", *options, str(script), "--help", "--no-accelerate", "-m", "--", "x"]) == 0
    out, err = capsys.readouterr()
    assert out == "['--help', '--no-accelerate', '-m', '--', 'x'] found\n"
    assert err.splitlines()[-1].startswith(f"fusedgnn: {line}")


def test_a_script_fails_as_it_would_alone(script, capsys):
    script.write_text("raise KeyError('lost')")
    assert main(["run", str(script)]) == 1
    assert f'Traceback (most recent call last):\n  File "{script}", line 1' in capsys.readouterr().err
    script.write_text("raise SystemExit(3)")
    with pytest.raises(SystemExit, match="3"):
        main(["run", str(script)])
    assert main(["run", f"{script}c"]) == 1
    assert capsys.readouterr().err.endswith("train.pyc: No such file or directory\n")


def test_a_model_is_found_through_its_methods_and_keeps_its_options():
    model, chosen = pyg.GAE(pyg.GCN(4, 4, 1)), fg.accelerate(pyg.GCN(4, 4, 1), prefer="memory")
    given = torch.rand(9, 4), torch.randint(9, (2, 30))
    expected = copy.deepcopy(model).encode(*given)
    automatic.accelerate_all()
    torch.testing.assert_close(model.encode(*given), expected)
    torch.nn.MSELoss()(chosen(*given), expected)
    assert automatic.summary().startswith("accelerated GAE; fused")
    assert fg.nn.watching.options_within(chosen).prefer == "memory"


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.GCNConv(4, 4)

    def scores(self, x, edge_index):
        h = self.conv(x, edge_index)
        return (h[edge_index[0]] * h[edge_index[1]]).sum()


def test_a_first_call_may_come_within_a_checkpoint(monkeypatch):
    monkeypatch.setattr("fusedgnn.tape.costs.IGNORES_SIZES", True)
    model, x, edge_index = Decoder(), torch.rand(9, 4, requires_grad=True), torch.randint(9, (2, 30))
    expected = torch.autograd.grad(model.scores(x, edge_index), x)
    automatic.accelerate_all()
    found = torch.utils.checkpoint.checkpoint(lambda: model.scores(x, edge_index), use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(found, x), expected)
    assert automatic.summary().startswith("accelerated Decoder; fused")


def test_what_a_spawned_process_reads_first_turns_the_switch_on(monkeypatch):
    monkeypatch.setattr(spawn, "get_start_method", lambda **_: "spawn")
    stock = torch.nn.Module.__call__
    automatic.accelerate_all()
    instructions = pickle.dumps({key: each for key, each in spawn.get_preparation_data("").items() if key != "authkey"})
    companions.disable()
    assert torch.nn.Module.__call__ is stock
    pickle.loads(instructions)
    assert torch.nn.Module.__call__ is not stock
    assert "torch_cluster" in sys.modules


@pytest.mark.slow
@pytest.mark.parametrize(("start", "ranks"), [("forkserver", 0), ("spawn", 2)])
def test_new_processes_have_the_switch(script, start, ranks):
    with socket.create_server(("127.0.0.1", 0)) as free:
        torchrun = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {free.getsockname()[1]}"
    launcher = [*torchrun.split(), f"--nproc-per-node={ranks}"] if ranks else []
    command = [sys.executable, *launcher, "-m", "fusedgnn", "run", script, start]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("accelerated GraphSAGE; fused 1 operation") == max(ranks, 1)
