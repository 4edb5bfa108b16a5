"""The paper's figures 2 to 10."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fusedgnn.bench.plots import Figure, write
from fusedgnn.papers.piuma.inference import HIDDEN, POWER, Breakdown, Inference, layer_share
from fusedgnn.papers.piuma.machines import VALUE_BYTES, XEON_CORES, a100, xeon
from fusedgnn.papers.piuma.node_findings import xeon_gflops
from fusedgnn.papers.piuma.sweeps import (
    BANDWIDTHS,
    CORES,
    DIE_CORES,
    EXTREME_WIDTHS,
    LATENCIES,
    THREADS,
    WIDTHS,
    Sweeps,
)
from fusedgnn.sim import OGB_GRAPHS, Piuma
from fusedgnn.sim.piuma.plots import draw_curves, draw_shares
from fusedgnn.sim.profiling.plots import draw_contours


def write_all(folder: Path, sweeps: Sweeps, inference: Inference) -> None:
    figures = {
        2: (_map(), "SpMM's share of a layer of width 256 on the Xeon, modelled"),
        3: (_breakdown(inference.on_xeon), "A GCN's time on the Xeon, modelled"),
        4: (_breakdown(inference.on_a100), "A GCN's time on the A100, modelled"),
        5: (_kernels(sweeps), "SpMM kernels against the bandwidth model, simulated"),
        6: (_memory(sweeps), "DRAM bandwidth and latency, simulated"),
        7: (_threads(sweeps), "Latency and threads per pipeline on 8 cores, simulated"),
        8: (_scaling(sweeps), "Strong scaling: PIUMA simulated, the Xeon modelled"),
        9: (_speedups(inference), "Speed-up over the Xeon: PIUMA simulated, the others modelled"),
        10: (_breakdown(inference.on_piuma), "A GCN's time on PIUMA, simulated"),
    }
    for number, (figure, title) in figures.items():
        figure.suptitle(f"Figure {number}. {title}", fontsize=11)
        write(figure, folder / f"piuma-figure-{number}.png")


def _panels(rows: int, columns: int, width: float = 4, height: float = 3.2) -> tuple[Figure, Iterator[Any]]:
    figure = Figure((width * columns, height * rows), layout="constrained")
    return figure, iter(figure.subplots(rows, columns, squeeze=False).flat)


def _curves(axes: Any, lines: dict[str, Any], **labels: str) -> None:
    draw_curves(axes, lines)
    axes.set(**labels)
    axes.legend(fontsize=7, frameon=False)


def _map() -> Figure:
    figure, (axes,) = _panels(1, 1, 7, 5)
    draw_contours(axes, layer_share, {})
    return figure


def _breakdown(seconds: Callable[[str, int], Breakdown]) -> Figure:
    figure, (axes,) = _panels(1, 1, 7, 5)
    draw_shares(axes, {f"{name}, {width}": seconds(name, width) for name in OGB_GRAPHS for width in WIDTHS})
    axes.set(xlabel="% of time", ylabel="graph, hidden width")
    return figure


def _kernels(sweeps: Sweeps) -> Figure:
    figure, every = _panels(1, 3)
    for axes, width in zip(every, WIDTHS, strict=True):
        unit, runs = sweeps.run(width, 1).gflops, {n: sweeps.run(width, n) for n in CORES}
        lines = {"bandwidth model": {n: run.gflops / run.model_fraction / unit for n, run in runs.items()}}
        lines |= {kind: {n: sweeps.run(width, n, kind).gflops / unit for n in CORES} for kind in ("dma", "unrolled")}
        _curves(axes, lines, title=f"width {width}", xlabel="cores", ylabel="DMA on one core = 1")
    return figure


def _memory(sweeps: Sweeps) -> Figure:
    figure, every = _panels(2, 2)
    for width in EXTREME_WIDTHS:
        lines = {f"{n} cores": {x: sweeps.at_bandwidth(width, n, x).gflops for x in BANDWIDTHS} for n in DIE_CORES}
        _curves(next(every), lines, title=f"width {width}", xlabel="a slice's bandwidth, default = 1", ylabel="GFLOP/s")
    for width in EXTREME_WIDTHS:
        lines = {
            f"{n} cores": {x: sweeps.run(width, n, dram_latency_ns=x).gflops for x in LATENCIES} for n in DIE_CORES
        }
        _curves(next(every), lines, title=f"width {width}", xlabel="DRAM latency, ns", ylabel="GFLOP/s")
    return figure


def _threads(sweeps: Sweeps) -> Figure:
    figure, every = _panels(1, 2)
    for axes, width in zip(every, EXTREME_WIDTHS, strict=True):
        lines = {
            f"threads: {n}": {x: sweeps.run(width, 8, threads=n, dram_latency_ns=x).gflops for x in LATENCIES}
            for n in THREADS
        }
        _curves(axes, lines, title=f"width {width}", xlabel="DRAM latency, ns", ylabel="GFLOP/s")
    return figure


def _scaling(sweeps: Sweeps) -> Figure:
    figure, (left, middle, right) = _panels(1, 3)
    cores, labels = (*CORES, XEON_CORES), {"xlabel": "cores", "ylabel": "one PIUMA core = 1"}
    unit = Piuma(cores=1).bandwidth
    lines = {"PIUMA": {n: float(n) for n in cores}, "Xeon": {n: xeon(n).bandwidth / unit for n in cores}}
    _curves(left, lines, title="bandwidth", **labels)
    unit = sweeps.run(256, 1).gflops
    lines = {"PIUMA": {n: sweeps.run(256, n).gflops / unit for n in cores}}
    lines["Xeon"] = {n: xeon_gflops(sweeps, n) / unit for n in cores}
    _curves(middle, lines, title="SpMM, width 256", **labels)
    draw_shares(right, {f"width {width}": sweeps.run(width, 16).thread_time for width in WIDTHS})
    right.set(title="16 PIUMA cores", xlabel="% of thread time")
    return figure


def _speedups(inference: Inference) -> Figure:
    figure, every = _panels(3, 4, 3, 2.4)
    for name in (*OGB_GRAPHS, *POWER):
        shape = inference.shape(name)
        cpu = {width: xeon().spmm_seconds(shape, width) for width in HIDDEN}
        lines: dict[str, dict[float, float]] = {
            "PIUMA, SpMM": {w: cpu[w] / inference.piuma_spmm(name, w, value_bytes=VALUE_BYTES) for w in HIDDEN},
            "A100, SpMM": {w: cpu[w] / a100().spmm_seconds(shape, w) for w in HIDDEN},
        }
        if name in OGB_GRAPHS:
            lines["PIUMA, GCN"] = {w: inference.piuma_speedup(name, w) for w in HIDDEN}
            lines["A100, GCN"] = {w: inference.a100_speedup(name, w) for w in HIDDEN}
        axes = next(every)
        for label, points in lines.items():
            style = {"color": "C3" if "PIUMA" in label else "C0", "linestyle": "-" if "GCN" in label else ":"}
            draw_curves(axes, {label: points}, **style)
        axes.set(title=name, xlabel="hidden width")
    last = next(every)
    last.legend(*figure.axes[0].get_legend_handles_labels(), loc="center", frameon=False)
    last.set_axis_off()
    return figure
