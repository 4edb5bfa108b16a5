"""Adiletta et al., "Characterizing the Scalability of Graph Convolutional Networks on Intel PIUMA" (2023)."""

from fusedgnn import native
from fusedgnn.papers.piuma import baseline_findings, figures, kernel_findings, node_findings
from fusedgnn.papers.piuma.inference import Inference
from fusedgnn.papers.piuma.sweeps import Sweeps
from fusedgnn.papers.study import Finding, Setup, Study, Verdict


def run(setup: Setup) -> Study:
    if len(setup.data) > 1:
        raise ValueError(f"piuma takes one graph, to stand in for products, but was given {len(setup.data)}")
    sweeps, inference = Sweeps(setup.data[0] if setup.data else None, setup.quick), Inference(setup.quick)
    baselines = [*baseline_findings.measured(setup.quick), *baseline_findings.modelled(inference)]
    on_piuma = [*kernel_findings.findings(sweeps), *node_findings.findings(sweeps, inference)]
    figures.write_all(setup.folder, sweeps, inference)
    basis = (
        "PIUMA is simulated, and the Xeon and the A100 are modelled, all in float64. "
        f"Figures 5 to 8 use {sweeps.name}. Generated graphs of the same mean degree stand in for OGB's. "
        f"Two rows are measured, on {native.machine().cpu}."
        f"\n\nOf the findings that are testable and not calibrated, {_score(baselines + on_piuma)} hold: "
        f"{_score(on_piuma)} about PIUMA, and {_score(baselines)} about the Xeon and the A100 alone."
    )
    tables = {"A GCN on a node, at hidden widths 8 and 256": node_findings.speed_table(inference)}
    return Study(basis, baselines + on_piuma, tables)


def _score(findings: list[Finding]) -> str:
    held, missed = (sum(each.verdict is kind for each in findings) for kind in (Verdict.PREDICTED, Verdict.MISSED))
    return f"{held} of {held + missed} ({held / (held + missed):.0%})"
