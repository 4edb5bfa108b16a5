import sys

import pytest
import torch

from fusedgnn.bench.case import OURS
from fusedgnn.bench.checks import CheckFailed
from fusedgnn.bench.workload import Workload
from fusedgnn.papers import fusedmm
from fusedgnn.papers.fusedmm import cells, extras, rivals
from fusedgnn.papers.study import Setup, Verdict

pytestmark = pytest.mark.needs_c


@pytest.fixture(scope="module")
def work():
    return rivals.in_row_order(Workload.load("erdos-renyi:nodes=500,edges=100000"))


@pytest.mark.slow
def test_the_study_without_dgl(tmp_path, monkeypatch):
    monkeypatch.setattr(rivals, "dgl", lambda: None)
    monkeypatch.setattr(extras.roofline, "limits", lambda _: {"bytes_per_second": 1e10})  # which takes seconds
    monkeypatch.setattr("fusedgnn.bench.memory.release", lambda: None)  # most of the time at these sizes
    study = fusedmm.run(Setup(tmp_path, quick=True))
    assert len(study.findings) == 21
    assert {each.verdict for each in study.findings if "as fast as DGL" in each.claim} == {Verdict.UNTESTABLE}
    for table in study.tables.values():
        assert [line.split(" | ")[1] for line in table.splitlines()[2:]] == list(rivals.SPECS)
    assert len(list(tmp_path.glob("fusedmm-*.png"))) == 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_the_unfused_layout_stores_messages(work):
    graph = rivals.dgl() and rivals.dgl_graph(work)
    cell, messages = cells.measure(work, graph, rivals.LAYOUT, 64, 0), 4 * 64 * work.num_edges
    assert cell.peak[OURS] < messages / 4
    assert cell.peak[rivals.DGL if graph else rivals.TORCH] > 0.9 * messages


def test_a_rival_that_disagrees_is_not_timed(work, monkeypatch):
    calls = rivals.calls
    monkeypatch.setattr(rivals, "calls", lambda *given: calls(*given) | {"wrong": lambda: torch.ones(500, 32)})
    with pytest.raises(CheckFailed, match="fusedgnn and wrong differ"):
        cells.measure(work, None, rivals.GCN, 32, 0)
