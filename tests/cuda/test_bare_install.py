"""A GPU machine may have torch, Triton and pytest, and nothing else that the package asks for."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.needs_c
ROOT = Path(__file__).parents[2]
ABSENT = ["cffi", "scipy", "typer", "rich", "torch_geometric", "matplotlib"]
SCRIPT = f"""
import sys
sys.modules.update(dict.fromkeys({ABSENT}))

import pytest
import fusedgnn as fg
from fusedgnn.bench import gpu, report, suite

status = pytest.main(sys.argv[1:])
suite.DEVICE_GRAPH = 20, 100
with fg.backend("cuda"):
    print(report.markdown(suite.run_on_device("cpu", None, widths=[8], budget=0)))
sys.exit(status)
"""


@pytest.mark.slow
def test_the_gpu_tests_and_the_benchmark_need_nothing_more():
    pytest.importorskip("triton")
    lines = (ROOT / "Makefile").read_text().replace("\\\n", "").splitlines()
    (line,) = [line for line in lines if line.startswith("TRITON_TESTS")]
    chosen = "count_twice or test_pagerank or tuner_finds or hybrid_searches or (search_finds and None-auto)"
    arguments = ["-q", "-p", "no:cacheprovider", "--kernels", "interpreter", "-k", chosen, *line.split()[2:]]
    environment = os.environ | {"CC": "absent"}
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "6 passed" in run.stdout
    assert "vs torch-csr | vs pyg |" in run.stdout
