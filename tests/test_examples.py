import runpy
from pathlib import Path

import pytest
import torch

import fusedgnn as fg

EXAMPLES = sorted((Path(__file__).parent.parent / "examples").glob("*.py"))
GOOD = {"test accuracy": lambda value: value > 0.8, "largest difference": lambda value: value < 1e-4}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_runs_fused_and_is_right(example, capsys):
    with torch.random.fork_rng(devices=[]), fg.explain() as log:
        runpy.run_path(str(example), run_name="__main__")
    measure, value = capsys.readouterr().out.splitlines()[-1].split(": ")
    assert GOOD[measure](float(value))
    assert {entry.fused for entry in log} == {True}
