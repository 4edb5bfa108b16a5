"""The PIUMA paper's command, and its models against figures worked out by hand."""

import pytest

from fusedgnn.papers import piuma
from fusedgnn.papers.piuma.inference import Inference
from fusedgnn.papers.piuma.machines import Baseline, Cache, Shape, xeon
from fusedgnn.papers.study import Finding, Setup, Verdict
from fusedgnn.sim import OGB_GRAPHS, Piuma, Xeon


@pytest.mark.slow
def test_a_quick_run_lists_every_finding_and_draws_every_figure(tmp_path):
    study = piuma.run(Setup(tmp_path, quick=True))
    assert len({each.claim for each in study.findings}) == 47
    scored = [each for each in study.findings if each.verdict in (Verdict.PREDICTED, Verdict.MISSED)]
    assert scored
    assert all(each.rule and each.ours for each in scored)
    assert {path.name for path in tmp_path.iterdir()} == {f"piuma-figure-{number}.png" for number in range(2, 11)}


def test_a_row_that_a_control_overturns_is_not_predicted():
    holds, fails = (Finding.tested("", "", "", outcome) for outcome in (True, False))
    assert piuma.controlled(holds, holds, holds).verdict is Verdict.PREDICTED
    assert piuma.controlled(holds, holds, fails).verdict is Verdict.CALIBRATED
    assert piuma.controlled(fails, holds, holds).verdict is Verdict.MISSED


def test_one_graph_at_most(tmp_path):
    with pytest.raises(ValueError, match="takes one graph"):
        piuma.run(Setup(tmp_path, ["demo", "demo"]))


def test_a_layer_transforms_first():
    inference = Inference(quick=True, node=Piuma())
    inference.piuma_spmm = lambda name, width, value_bytes: width
    seconds = inference.on_piuma("products", 256)
    assert seconds["SpMM"] == 256 + 256 + 47
    flops = 2 * OGB_GRAPHS["products"][0] * (100 * 256 + 256 * 256 + 256 * 47)
    assert seconds["dense"] == pytest.approx(flops / (256 * 5.5e9), rel=1e-3)


def test_each_gather_is_served_by_one_level():
    machine = Baseline(bandwidth=1, flops=1e9, caches=(Cache(100 * 32, 10), Cache(400 * 32, 5)), write_passes=2)
    gathers, csr, output = 50_000 * 32, 1001 * 8 + 50_000 * 12, 1000 * 32
    expected = gathers * (0.1 / 10 + 0.3 / 5 + 0.6) + csr + 2 * output
    assert machine.spmm_seconds(Shape(1000, 50_000), 4) == pytest.approx(expected)


def test_the_xeons_bandwidth_saturates():
    one, half, whole = (xeon(cores).bandwidth for cores in (1, 40, 80))
    assert whole == pytest.approx(Xeon().bandwidth)
    assert whole / 2 < half < min(whole, 40 * one)
