"""Adiletta et al., "Characterizing the Scalability of Graph Convolutional Networks on Intel PIUMA" (2023)."""

from dataclasses import replace

from fusedgnn import native
from fusedgnn.papers.piuma import baseline_findings, figures, kernel_findings, node_findings
from fusedgnn.papers.piuma.inference import Inference
from fusedgnn.papers.piuma.machines import XEON_CORE_GBPS
from fusedgnn.papers.piuma.sweeps import Sweeps
from fusedgnn.papers.study import Finding, Fitted, Setup, Study, Verdict
from fusedgnn.sim import Piuma

_FITTED_ON = {
    "dram_gbps": "Fig. 9: SpMM on products is like the A100's",
    "core_gflops": "Fig. 10: over 75% in dense products",
    "dram_efficiency": "Fig. 5: the DMA kernel's level",
    "scalar_interleave": "Fig. 5: the same, by keeping neighbouring threads off one slice",
    "line_fills": "Fig. 5: the unrolled kernel's fall",
    "dma_bytes_per_cycle": "Fig. 6: linear in bandwidth",
    "dma_window": "Fig. 8: the share of non-zero reads",
}
# The values that would be chosen without the paper. Two numbers have none, and are halved and doubled.
_UNFITTED = Piuma(dram_efficiency=1, scalar_interleave=256, line_fills=16, dma_bytes_per_cycle=64, dma_window=512)
CONTROLS = {
    name: _UNFITTED.replace(dram_gbps=Piuma.dram_gbps * factor, core_gflops=Piuma.core_gflops / factor)
    for name, factor in (("A", 0.5), ("B", 2))
}


def run(setup: Setup) -> Study:
    if len(setup.data) > 1:
        raise ValueError(f"piuma takes one graph, to stand in for products, but was given {len(setup.data)}")
    source = setup.data[0] if setup.data else None
    sweeps, inference = Sweeps(source, setup.quick, Piuma()), Inference(setup.quick, Piuma())
    controls = [_tested(Sweeps(source, setup.quick, n), Inference(setup.quick, n)) for n in CONTROLS.values()]
    findings = [
        *baseline_findings.measured(setup.quick),
        *baseline_findings.on_xeon(inference),
        *baseline_findings.on_a100(inference),
        *map(controlled, _tested(sweeps, inference), *controls),
        *kernel_findings.fitted(sweeps),
        *node_findings.fitted(sweeps, inference),
    ]
    figures.write_all(setup.folder, sweeps, inference)
    basis = (
        "PIUMA is simulated, and the Xeon and the A100 are modelled, all in float64. "
        f"Figures 5 to 8 use {sweeps.name}. Generated graphs of the same mean degree stand in for OGB's. "
        f"Two rows are measured, on {native.machine().cpu}. Controls A and B are machines with other values "
        "for all of PIUMA's fitted numbers: a row that fails on either is calibrated."
    )
    fitted = [Fitted("A Xeon core's bandwidth", f"{XEON_CORE_GBPS} GB/s", "Fig. 8: the crossing at 16 cores")]
    for name, on in _FITTED_ON.items():
        here, a, b = (getattr(node, name) for node in (Piuma(), *CONTROLS.values()))
        fitted.append(Fitted(f"`{name}`", f"{here:g} (A {a:g}, B {b:g})", on))
    tables = {"A GCN on a node, at hidden widths 8 and 256": node_findings.speed_table(inference)}
    return Study(basis, findings, tables, fitted)


def _tested(sweeps: Sweeps, inference: Inference) -> list[Finding]:
    return [*kernel_findings.kernels(sweeps), *kernel_findings.latency(sweeps), *node_findings.comparisons(inference)]


def controlled(finding: Finding, *controls: Finding) -> Finding:
    """A finding that a control overturns rests on the fitted numbers. A miss stays a miss."""
    others = [name for name, other in zip(CONTROLS, controls, strict=True) if other.verdict is not finding.verdict]
    if not others:
        return finding
    if finding.verdict is Verdict.MISSED:
        return replace(finding, cause=f"{finding.cause.removesuffix('.')}. Holds on {' and '.join(others)}")
    return replace(finding, verdict=Verdict.CALIBRATED, cause=f"Fails on {' and '.join(others)}")
