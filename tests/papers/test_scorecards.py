"""The tolerances, and how a scorecard counts."""

import pytest

from fusedgnn.papers.ratios import Band, amount, gain
from fusedgnn.papers.study import Finding, Fitted, Study, Verdict


@pytest.mark.parametrize(
    ("band", "rule", "inside", "outside"),
    [
        (gain(1.18), "1.14x to 1.22x", [1.18], [0.95, 1, 1.06, 1.4]),
        (gain(1.2, 2), "1.16x to 2.25x", [1.2, 2], [0.97, 2.3]),
        (gain(8.8), "7.24x to 10.8x", [8, 10], [7, 68.5]),
        (amount(800, " B"), "640 B to 1,000 B", [848], [600, 1001]),
        (Band(1), "over 1.00x", [1.01, 99], [1, float("nan")]),
        (Band(high=1, unit="%"), "under 1.00%", [0], [1]),
    ],
)
def test_a_finding_holds_only_if_every_value_is_within_the_rule_that_it_shows(band, rule, inside, outside):
    assert band.judge("", "", inside).rule == rule
    assert band.judge("", "", inside).verdict is Verdict.PREDICTED
    assert {band.judge("", "", [*inside, value]).verdict for value in outside} == {Verdict.MISSED}


def test_only_testable_unfitted_findings_are_scored():
    findings = [Finding.tested("", "", "", holds, rule="over 2x") for holds in (True, False, False)]
    findings += [Finding.calibrated("", "", "", holds, "the rate.", rule="") for holds in (True, False)]
    findings += [Finding.by_construction("", "", "", ""), Finding.untestable("", "", "")]
    page = Study("", findings, fitted=[Fitted("The rate", "3", "Fig. 1")]).markdown()
    assert "Predicted: 1 of 3" in page
    assert "1 calibrated; 1 missed, though fitted; 1 by construction; 1 not testable here" in page
    assert "| The rate | 3 | Fig. 1 |" in page
    assert "| over 2x |" in page
