import gc
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fusedgnn as fg
from fusedgnn.backends import selection
from fusedgnn.backends.reference import interpret
from fusedgnn.native import current_target
from tests.oracles import graph_of


def step():
    return fg.spmm(graph_of([(0, 1)]), torch.ones(2, 3, requires_grad=True)).sum()


def backends_of(function):
    with fg.explain() as log:
        function()
    return [entry.backend for entry in log]


def test_explain_tells_what_ran():
    with fg.explain() as outer:
        out = step()
        with fg.explain() as inner:
            out.backward()
        with fg.backend("reference"):
            step()
    step()
    assert [(entry.op, entry.backend, entry.fused, entry.reason, entry.target) for entry in outer] == [
        ("spmm", "cpu", True, "", current_target().name),
        ("spmm.backward", "cpu", True, "", current_target().name),
        ("spmm", "reference", False, "the reference back end was chosen", None),
    ]
    assert inner == outer[1:2]
    assert outer[0].tier in ("prebuilt", "jit")


def test_the_choice_nests_and_survives_an_error():
    with fg.backend("reference"):
        with pytest.raises(ZeroDivisionError), fg.backend("cpu"):
            _ = 1 / (backends_of(step) != ["cpu"])
        assert backends_of(step) == ["reference"]
    assert backends_of(step) == ["cpu"]


def test_the_choice_and_the_log_belong_to_one_thread():
    with fg.backend("reference"), fg.explain() as log, ThreadPoolExecutor(1) as pool:
        assert pool.submit(backends_of, step).result() == ["cpu"]
    assert log == []


def test_the_backward_pass_uses_the_forward_s_back_end():
    out = step()
    with fg.backend("reference"):
        assert backends_of(out.backward) == ["cpu"]


def test_a_plug_in_gets_its_options_and_lives_until_the_backward_pass(monkeypatch):
    class Plugin:
        name, differentiable = "plugin", False

        def __init__(self, note):
            self.note = note

        def run(self, job, operands):
            return interpret(job, operands, self.note)

    monkeypatch.setattr(selection, "_plugin", lambda name: Plugin)
    with fg.backend("plugin", note="mine"):
        out = step()
    gc.collect()
    with fg.explain() as log:
        out.backward()
    assert [(entry.op, entry.reason) for entry in log] == [("spmm.backward", "mine")]


def test_bad_choices():
    with pytest.raises(ValueError, match=r"unknown back end 'gpu'; choose from .*cpu.*reference"), fg.backend("gpu"):
        pass
    with pytest.raises(ValueError, match="takes no options, but got cores"), fg.backend("cpu", cores=3):
        pass


WITHOUT_A_COMPILER = """
import json, pathlib, sys, warnings, torch, fusedgnn as fg
from fusedgnn.native import sources
sources.PREBUILT = pathlib.Path("nowhere")
index = torch.tensor([[0, 0, 1], [1, 2, 2]])
x = torch.tensor([1.0, 10, 100], requires_grad=True)
with warnings.catch_warnings(record=True) as caught, fg.explain() as log:
    warnings.simplefilter("always")
    outs = [fg.spmm(fg.Graph.from_edge_index(index), x, reduce=reduce) for reduce in ("sum", "max")]
    sum(outs).sum().backward()
try:
    index[1, 1] = 2 ** 32 + 2
    fg.Graph.from_edge_index(index, 3)
except IndexError as error:
    told = [str(w.message) for w in caught if "fusedgnn" in str(w.message)]
    json.dump([[o.tolist() for o in outs], x.grad.tolist(), told, [e.reason for e in log], str(error)], sys.stdout)
"""


def test_without_a_compiler_the_reference_runs_with_one_warning(tmp_path):
    variables = {"CC": "no-such-cc", "FUSEDGNN_CACHE": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", WITHOUT_A_COMPILER]
    done = subprocess.run(command, env={**os.environ, **variables}, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    outs, gradient, warned, reasons, error = json.loads(done.stdout)
    assert (outs, gradient) == ([[0, 1, 11], [0, 1, 10]], [3, 2, 0])
    assert (len(warned), len(reasons)) == (1, 4)
    assert all("no-such-cc" in text for text in warned + reasons)
    assert "edge 1" in error
