"""The claims of Adiletta et al. (2023) beside the simulator's figures, and the paper's figures 5 to 10.

Every run has the default parameters, but for the one that it sweeps. Values are float64, as the paper's eight to a
cache line imply. The paper's graphs are replaced by generated ones of the same mean degree.
"""

from functools import cache

import torch
from common import IMAGES, RESULTS

import fusedgnn as fg
from fusedgnn.bench.plots import Figure, write
from fusedgnn.sim import A100, OGB_GRAPHS, Piuma, Traffic, Xeon, memory_seconds, simulate_spmm, spmm_traffic
from fusedgnn.sim.bandwidth import product_traffic, roofline_seconds
from fusedgnn.sim.piuma.backend import dense_seconds
from fusedgnn.sim.piuma.plots import draw_curves, draw_shares

CORES, WIDTHS = (1, 2, 4, 8, 16, 32), (8, 64, 256)
LATENCIES, BANDWIDTHS, THREADS = (45, 90, 180, 360, 720), (0.25, 0.5, 1, 2, 4), (1, 2, 4, 8, 16)
VALUE = 8
# The paper does not give these. Inputs are OGB's features, and None is the hidden width: a link task's embedding.
ENDS = {
    "ddi": (None, None),
    "proteins": (8, 112),
    "arxiv": (128, 40),
    "collab": (128, None),
    "ppa": (58, None),
    "mag": (128, 349),
    "products": (100, 47),
    "citation2": (128, None),
    "papers": (128, 172),
}
NODE, DIE = Piuma(), Piuma(cores=8)


@cache
def stand_in(name: str, edges: int, generator: str) -> tuple[fg.Graph, float]:
    """A smaller graph of the same mean degree, and by how much it is smaller."""
    real_nodes, real_edges = OGB_GRAPHS[name]
    scale = max(real_edges / edges, 1)
    data = fg.load(f"{generator}:nodes={round(real_nodes / scale)},edges={2 * round(real_edges / scale / 2)}")
    return fg.Graph.from_edge_index(data.edge_index, data.num_nodes), scale


@cache
def products(width: int, device: Piuma, kernel: str = "dma"):
    graph, scale = stand_in("products", 6_200_000, "communities")
    sample = 8000 * max(device.cores, 4) if kernel == "dma" else 1
    return simulate_spmm(graph, width, device, kernel=kernel, dtype=torch.float64, sample=sample, scale=scale)


def swept(width: int, cores: int = 8, **changes: float) -> float:
    """Throughput, as a multiple of that with the default parameters."""
    device = Piuma(cores=cores)
    return products(width, device.replace(**changes)).gflops / products(width, device).gflops


@cache
def spmm_seconds(name: str, width: int) -> float:
    """On a node: four dies are simulated, and their time is divided by the ratio of the cores."""
    graph, scale = stand_in(name, 400_000, "erdos-renyi")
    device = Piuma(cores=32)
    run = simulate_spmm(graph, width, device, dtype=torch.float64, sample=100_000, scale=scale)
    return run.seconds * device.cores / NODE.cores


def gcn(name: str, hidden: int, device) -> dict[str, float]:
    """Inference with three layers, each of which transforms and then aggregates, as PyG's do."""
    (nodes, edges), (first, last) = OGB_GRAPHS[name], ENDS[name]
    widths = (first or hidden, hidden, hidden, last or hidden)
    seconds, cost = {"SpMM": 0.0, "dense": 0.0, "glue": 0.0}, dense_seconds if device is NODE else roofline_seconds
    for layer in range(3):
        inner, width = widths[layer : layer + 2]
        traffic = spmm_traffic(nodes, edges, width, weight_bytes=VALUE, value_bytes=VALUE)
        seconds["SpMM"] += spmm_seconds(name, width) if device is NODE else memory_seconds(device, traffic)
        seconds["dense"] += cost(device, product_traffic(nodes, inner, width, VALUE))
        seconds["glue"] += cost(device, Traffic(*[nodes * width * VALUE] * 2, 0)) * (layer < 2)
    if isinstance(device, A100):
        seconds["offload"] = (nodes * (widths[0] + widths[-1]) * VALUE + edges * 12) / (device.link_gbps * 1e9)
    return seconds


def span(values: list[float], form: str = ".0%") -> str:
    low, high = format(min(values), form), format(max(values), form)
    return low if low == high else f"{low} to {high}"


def claims():
    """Each claim's words, whether it was calibrated on, our figure, and whether that meets it."""
    for width in WIDTHS:
        ours = [products(width, Piuma(cores=cores)).model_fraction for cores in CORES]
        met = all(0.8 <= each <= 0.9 for each in ours)
        yield f"DMA reaches 80 to 90% of the model, 1 to 32 cores, width {width}", True, span(ours, ".1%"), met
    ours = [products(width, Piuma(cores=32), "unrolled").model_fraction for width in WIDTHS]
    yield "Unrolling falls under 40% at 32 cores, widths 8 to 256", True, span(ours), max(ours) < 0.4
    one, many = (products(256, Piuma(cores=cores), "unrolled").non_zero_latency_ns for cores in (1, 32))
    yield "Its non-zero reads take about 6x longer than on one core", True, f"{many / one:.1f}x", 5 < many / one < 7

    for width in (8, 256):
        for factors in ((0.25, 0.5, 2), (4,)):
            ours = [swept(width, c, dram_gbps=NODE.dram_gbps * f) / f for c in (2, 4, 8) for f in factors]
            words = f"Linear in bandwidth (within 10%), {span(factors, 'g')}x, 2 to 8 cores, width {width}"
            yield words, False, f"{span(ours)} of linear", all(abs(each - 1) <= 0.1 for each in ours)
        ours = [swept(width, cores, dram_latency_ns=360) for cores in (2, 4, 8)]
        words = f"Flat (within 10%) up to 360 ns, 2 to 8 cores, width {width}"
        yield words, False, f"{span(ours)} of 45 ns", min(ours) >= 0.9
    for width, outcome in ((8, "lost"), (256, "kept")):
        ours = swept(width, threads=1, dram_latency_ns=360) / swept(width, threads=1)
        words = f"With one thread per pipeline that tolerance is {outcome} at width {width}"
        yield words, False, f"{ours:.0%} of 45 ns", (ours >= 0.9) == (outcome == "kept")

    for name in ("arxiv", "collab", "mag", "citation2", "papers", "ppa", "products"):
        seconds = gcn(name, 256, NODE)
        ours = seconds["dense"] / sum(seconds.values())
        words, met = ("50 to 60%", 0.5 <= ours <= 0.6) if name in ("ppa", "products") else ("over 75%", ours > 0.75)
        yield f"Dense work takes {words} on {name} at width 256", False, f"{ours:.0%}", met


def panels(rows: int, columns: int, height: float = 3.2):
    figure = Figure((4 * columns, height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False).flat


def curves(axes, lines: dict, **labels: str) -> None:
    draw_curves(axes, lines)
    axes.set(**labels)
    axes.legend(fontsize=7, frameon=False)


def figure_5():
    figure, every = panels(1, 3)
    for axes, width in zip(every, WIDTHS, strict=True):
        runs = {kernel: {c: products(width, Piuma(cores=c), kernel) for c in CORES} for kernel in ("dma", "unrolled")}
        unit = runs["dma"][1].gflops
        lines = {"bandwidth model": {c: run.gflops / run.model_fraction / unit for c, run in runs["dma"].items()}}
        lines |= {kernel: {c: run.gflops / unit for c, run in found.items()} for kernel, found in runs.items()}
        curves(axes, lines, title=f"width {width}", xlabel="cores", ylabel="DMA on one core = 1")
    return figure, "SpMM kernels against the bandwidth model"


def figure_6():
    figure, every = panels(2, 2)
    sweeps = {
        "bandwidth of a slice, default = 1": {f: {"dram_gbps": NODE.dram_gbps * f} for f in BANDWIDTHS},
        "DRAM latency, ns": {latency: {"dram_latency_ns": latency} for latency in LATENCIES},
    }
    for label, points in sweeps.items():
        for width in (8, 256):
            lines = {
                f"{cores} cores": {x: products(width, Piuma(cores=cores, **p)).gflops for x, p in points.items()}
                for cores in (2, 4, 8)
            }
            curves(next(every), lines, title=f"width {width}", xlabel=label, ylabel="GFLOP/s")
    return figure, "DRAM bandwidth and latency"


def figure_7():
    figure, every = panels(1, 2)
    for axes, width in zip(every, (8, 256), strict=True):
        lines = {
            f"threads {n}": {ns: products(width, DIE.replace(threads=n, dram_latency_ns=ns)).gflops for ns in LATENCIES}
            for n in THREADS
        }
        curves(axes, lines, title=f"width {width}", xlabel="DRAM latency, ns", ylabel="GFLOP/s")
    return figure, "Latency and threads per pipeline, on 8 cores"


def figure_8():
    figure, every = panels(1, 3)
    runs, xeon = {cores: products(256, Piuma(cores=cores)) for cores in (*CORES, 64)}, Xeon()
    flat = xeon.bandwidth / Piuma(cores=1).bandwidth
    lines = {"PIUMA": {cores: cores for cores in runs}, "Xeon, all 80 cores (assumed)": dict.fromkeys(runs, flat)}
    curves(next(every), lines, title="bandwidth", xlabel="PIUMA cores", ylabel="one PIUMA core = 1")
    lines = {
        "PIUMA": {cores: run.gflops / runs[1].gflops for cores, run in runs.items()},
        "Xeon, all 80 cores (bandwidth model)": dict.fromkeys(runs, flat / runs[1].model_fraction),
    }
    curves(next(every), lines, title="SpMM, width 256", xlabel="PIUMA cores", ylabel="one PIUMA core = 1")
    axes = next(every)
    draw_shares(axes, {f"width {width}": products(width, Piuma(cores=16)).thread_time for width in WIDTHS})
    axes.set(title="16 cores", xlabel="% of thread time")
    return figure, "Strong scaling on products"


def figure_9():
    figure, every = panels(3, 3, 2.4)
    for axes, name in zip(every, OGB_GRAPHS, strict=True):
        nodes, lines = OGB_GRAPHS[name][0], {}
        for label, device in (("PIUMA", NODE), ("A100", A100())):
            if device is NODE or 2 * nodes * 256 * VALUE < device.memory_gb * 1e9:
                pairs = {width: (gcn(name, width, Xeon()), gcn(name, width, device)) for width in WIDTHS}
                lines[label] = {w: sum(cpu.values()) / sum(ours.values()) for w, (cpu, ours) in pairs.items()}
                lines[f"{label}, SpMM alone"] = {w: cpu["SpMM"] / ours["SpMM"] for w, (cpu, ours) in pairs.items()}
        curves(axes, lines, title=name, xlabel="hidden width", ylabel="speed-up over Xeon")
    return figure, "GCN on a node; Xeon and A100 by the bandwidth model and peak rates"


def figure_10():
    figure, (axes,) = panels(1, 1, 5)
    figure.set_figwidth(7)
    draw_shares(axes, {f"{name}, {width}": gcn(name, width, NODE) for name in OGB_GRAPHS for width in WIDTHS})
    axes.set(xlabel="% of time", ylabel="graph, hidden width")
    return figure, "Where a GCN's time goes on PIUMA"


print("| The paper's claim | Ours, simulated | Standing | Verdict |\n|---|---|---|---|")
for words, calibrated, ours, met in claims():
    print(f"| {words} | {ours} | {'calibrated' if calibrated else 'predicted'} | {'met' if met else '**missed**'} |")
for number, draw in enumerate((figure_5, figure_6, figure_7, figure_8, figure_9, figure_10), 5):
    figure, title = draw()
    figure.suptitle(f"Figure {number}, simulated. {title}", fontsize=11)
    write(figure, RESULTS / f"piuma-figure-{number}.png")
    if number == 5:
        write(figure, IMAGES / "piuma-scaling.png")
print("\n![Throughput of both kernels from 1 to 32 cores](images/piuma-scaling.png)")
