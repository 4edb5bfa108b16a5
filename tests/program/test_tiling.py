import pytest

from fusedgnn.program import catalogue, layers, tiling
from fusedgnn.program.expr import Domain

SUM = ("sum",)


@pytest.mark.parametrize(
    ("program", "count"),
    [
        (layers.aggregation(("mean", "max"), True, True, True), 1),
        (layers.gat(True, True, SUM, "", True, False), 1),
        (layers.gatv2("projected", ("mean",), "", True, False), 1),
        (layers.transformer("raw", SUM, "", False), 1),
        (layers.gat(True, False, ("max",), "", True, False), 2),
    ],
)
def test_sweeps_are_few(program, count):
    assert len(tiling.tiled(program)[0]) == count


def test_work_on_one_end_is_left_out_of_a_sweep():
    ((sweep,), _) = tiling.tiled(layers.gat(True, False, SUM, "", True, False))
    assert {value.domain for value in sweep.part.inputs if value.op == "fold"} == {Domain.SOURCE, Domain.TARGET}
    assert not any(value.op == "fold" for value in sweep.part.program.nodes)


@pytest.mark.parametrize("program", [catalogue.attention(dropout="seed"), layers.loop_features("sum", True)])
def test_what_cannot_be_cut_up(program):
    assert tiling.obstacle(program)
