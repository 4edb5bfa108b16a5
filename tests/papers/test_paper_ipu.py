"""The IPU report's command, and its counts against those of plain sets."""

import pytest

import fusedgnn as fg
from fusedgnn.papers import ipu
from fusedgnn.papers.ipu import meshes, runs
from fusedgnn.papers.study import Setup, Verdict
from fusedgnn.partition.plan import edge_ends

pytest.importorskip("pymetis")


@pytest.mark.slow
def test_a_quick_run_lists_every_finding_and_draws_every_figure(tmp_path):
    study = ipu.run(Setup(tmp_path, quick=True))
    assert len({each.claim for each in study.findings}) == 20
    verdicts = {each.claim: each.verdict for each in study.findings}
    assert verdicts["Two IPUs are enough"] is Verdict.CALIBRATED
    assert verdicts["heart05 and its vectors take 878.9 MiB"] is Verdict.CALIBRATED
    assert {path.name for path in tmp_path.iterdir()} == {f"ipu-figure-{number}.png" for number in (1, 2, 3)}


def test_a_matrix_must_fill_some_tiles(tmp_path):
    with pytest.raises(ValueError, match="too little to fill two tiles"):
        ipu.run(Setup(tmp_path, ["demo"], quick=True))


def test_the_matrix_is_a_symmetric_stencil_that_fills_its_tiles():
    matrix = meshes.finite_volume_matrix(2)
    entries = set(zip(*edge_ends(matrix).tolist(), strict=True))
    assert entries == {(column, row) for row, column in entries}
    assert 13 < len(entries) / matrix.num_targets <= 1 + 4 + 12
    assert 8 * (len(entries) + matrix.num_targets) / 2 == pytest.approx(878.9 * 2**20 / 1472, rel=1e-3)
    assert runs.tiles_for(matrix) == 2


def test_volumes_and_memory_count_each_halo_entry_once():
    graph = meshes.face_graph(300)
    parts = fg.partition.partition(graph, 4, "block")
    tile, edges = parts.assignment.tolist(), list(zip(*edge_ends(graph).tolist(), strict=True))
    halo = {(source, tile[target]) for source, target in edges if tile[source] != tile[target]}
    found = runs._simulate(graph, parts, 2)
    for each in range(4):
        chips = [(tile[node] // 2, to // 2) for node, to in halo if each in (tile[node], to)]
        assert found.across[each] == 4 * sum(a != b for a, b in chips)
        assert found.within[each] == 4 * sum(a == b for a, b in chips)
        own = tile.count(each) + sum(tile[target] == each for _, target in edges)
        assert found.memory[each] == 8 * own + 4 * sum(to == each for _, to in halo)
