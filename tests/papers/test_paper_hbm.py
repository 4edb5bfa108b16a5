import re
import sys

import numpy as np
import pytest

from fusedgnn.graph import internal
from fusedgnn.papers import hbm
from fusedgnn.papers.hbm.searches import read_bottom_up
from fusedgnn.papers.study import Setup, Verdict
from tests.oracles import random_graph

pytestmark = pytest.mark.needs_c


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_study(tmp_path, monkeypatch):
    monkeypatch.setattr("fusedgnn.bench.memory.release", lambda: None)  # most of the time at these sizes
    study = hbm.run(Setup(tmp_path, quick=True))
    assert "Training is measured" in study.basis
    assert "Search times are modelled" in study.basis
    assert len(study.findings) == 22
    assert all(each.cause != "Not known." for each in study.findings if each.verdict is Verdict.MISSED)
    (table,) = study.tables.values()
    rows = [[float(cell) for cell in re.split("[|,]", line.strip("| "))] for line in table.splitlines()[2:]]
    assert [row[0] for row in rows] == list(hbm.BUDGETS)
    assert all(slowdown > 0 for row in rows for slowdown in row[1::3])
    assert rows[0][3::3] == [0, 0, 0]  # with room to spare, nothing moves
    assert {path.name for path in tmp_path.iterdir()} == {"hbm-budget.png", "hbm-search.png"}


def test_bottom_up_stops_at_the_first_reached_source():
    graph, reached = random_graph(40, 40, edges=120), np.arange(40) % 4 == 0
    source, target = graph.edge_index.numpy()
    rows = [reached[source[target == node]].tolist() for node in np.flatnonzero(~reached)]
    expected = [row.index(True) + 1 if True in row else len(row) for row in rows]
    assert read_bottom_up(internal.structure(graph).layout("target"), reached).tolist() == expected
