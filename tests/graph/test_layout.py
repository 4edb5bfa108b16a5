"""Grouping edges by row, at the sizes on both sides of the sort in bands."""

import numpy as np
import pytest
import torch

from fusedgnn.graph.layout import Layout
from fusedgnn.native import runtime

MANY = 2**18 + 5
ROWS = {
    "uniform": lambda random, nodes, edges: random.integers(nodes, size=edges),
    "sorted": lambda random, nodes, edges: np.sort(random.integers(nodes, size=edges)),
    "sorted but for the last": lambda random, nodes, edges: np.append(np.linspace(1, nodes - 1, edges - 1), 0),
    "both ends alone": lambda random, nodes, edges: random.choice([0, nodes - 1], edges),
}


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def check(kind, nodes, edges, loops):
    random = np.random.default_rng(0)
    rows = ROWS[kind](random, nodes, edges).astype(np.int32)
    columns = np.where(random.random(edges) < 0.1, rows, random.integers(nodes, size=edges)).astype(np.int32)
    all_rows, all_columns = (np.append(ids, np.arange(loops)) for ids in (rows, columns))
    kept = np.flatnonzero(np.append((rows != columns) | (not loops), np.ones(loops, bool)))
    order = kept[np.argsort(all_rows[kept], kind="stable")]
    offsets = np.append(0, np.bincount(all_rows[kept], minlength=nodes).cumsum())
    for with_ids in (False, True):
        layout = Layout.group(rows, columns, nodes, loops, with_ids, None)
        assert np.array_equal(layout.offsets, offsets)
        assert np.array_equal(layout.neighbours[: len(order)], all_columns[order])
        assert not layout.neighbours[len(order) :].any()
    in_order = kind == "sorted" and not loops
    assert layout.edge_ids is None if in_order else np.array_equal(layout.edge_ids[: len(order)], order)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize("loop_share", [0, 0.3, 1])
@pytest.mark.parametrize(("nodes", "edges"), [(50, 400), (2**15, MANY), (70_001, MANY)])
def test_rows_keep_their_edges_in_order(kind, nodes, edges, loop_share):
    check(kind, nodes, edges, int(loop_share * nodes))


def test_the_large_cases_are_sorted_in_bands():
    assert runtime().FG_CACHED_EDGES < MANY
    assert runtime().FG_CACHED_ROWS < 2**15


def test_more_rows_than_the_widest_bands_hold():
    check("uniform", 2**24 + 2**17 + 1, MANY, 100_000)
