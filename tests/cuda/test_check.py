"""`make check-gpu`."""

import json
import os
import re
import time
from functools import partial

import pytest

from tests.cuda import check_gpu


@pytest.mark.needs_triton
def test_the_small_mode_checks_and_times(tmp_path, device, capsys):
    if device != "cpu":
        pytest.skip("this process has already chosen the GPU")
    assert check_gpu.main(["--small", "--out", str(tmp_path / "report.json")]) == 0
    rows = {row["name"]: row for row in json.loads((tmp_path / "report.json").read_text())["cases"]}
    assert {row["status"] for row in rows.values()} == {"passed"}
    assert rows["waits/gcn"]["launches"] > 0
    assert rows["tiny/spmm"]["rivals"].keys() == {"fusedgnn", "torch-csr", "pyg"}
    assert re.search(r"\| tiny/schnet/bfloat16 \| [\d.]+ ms \| [\d.]+x \|.*tiles", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.needs_c
def test_a_case_that_fails_or_dies_does_not_stop_the_rest():
    rows, cases = [], {"fails": partial(int, "x"), "dies": partial(os._exit, 3), "passes": partial(dict, found=1)}
    check_gpu.run_cases(cases, 1, time.monotonic() + 300, rows.append)
    check_gpu.run_cases({"hangs": partial(time.sleep, 99), "late": dict}, 1, time.monotonic() + 1, rows.append)
    assert [row["status"] for row in rows] == ["failed", "failed", "passed", "unfinished", "unfinished"]
    assert ("ValueError" in rows[0]["reason"], "code 3" in rows[1]["reason"], rows[2]["found"]) == (True, True, 1)
