"""Kobayashi's talk on "FusedMM: A Unified SDDMM-SpMM Kernel for Graph Embedding and Graph Neural Networks"."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import torch

from fusedgnn import native
from fusedgnn.bench import roofline
from fusedgnn.bench.case import FLOAT_BYTES, OURS
from fusedgnn.bench.tables import table
from fusedgnn.bench.workload import Workload
from fusedgnn.papers import panels
from fusedgnn.papers.fusedmm import extras, rivals
from fusedgnn.papers.fusedmm.cells import MOST_MESSAGES, WIDTHS, Cell, measure, table_cells, threads
from fusedgnn.papers.fusedmm.findings import Results
from fusedgnn.papers.fusedmm.rivals import DGL, EMBEDDING, GCN, LAYOUT, PORTABLE, TORCH
from fusedgnn.papers.panels import Panel
from fusedgnn.papers.ratios import MARGIN
from fusedgnn.papers.study import Setup, Study

# Nodes and edges. The first three have the mean degrees of the paper's list, and the last two its sizes as well.
_KERNEL_GRAPHS = {"like Youtube": (48_000, 252_000), "like Orkut": (6_600, 504_000), "like Ogbprot": (1_700, 1_014_900)}
_APPLICATION_GRAPHS = {"like Cora": (2708, 10_556), "like PubMed": (19_717, 88_648)}


def _generated(graphs: dict[str, tuple[int, int]], quick: bool) -> list[Workload]:
    sizes = dict.fromkeys(list(graphs)[:1], (300, 2000)) if quick else graphs
    return [replace(Workload.load(f"erdos-renyi:nodes={n},edges={e}"), name=name) for name, (n, e) in sizes.items()]


def run(setup: Setup) -> Study:
    works = list(map(Workload.load, setup.data)) or _generated(_KERNEL_GRAPHS, setup.quick)
    works = list(map(rivals.in_row_order, works))
    widths, budget, epochs = (WIDTHS[:2], 0.0, 1) if setup.quick else (WIDTHS, 0.3, 20)
    cells, most = list(table_cells(works, widths, budget)), torch.get_num_threads()

    largest, by_threads = max(works, key=lambda work: work.num_nodes), {}
    graph = rivals.dgl() and rivals.dgl_graph(largest)
    for count in sorted({most, *(2**power for power in range(most.bit_length()))}):
        with threads(count):
            by_threads[count] = measure(largest, graph, EMBEDDING, widths[-2], budget)
    with threads(1):
        products = [measure(work, None, GCN, width, budget) for work in works for width in widths[1:-1]]
    # With no reuse, an edge reads one vector and a node reads one and writes one.
    traffic = FLOAT_BYTES * widths[-2] * (largest.num_edges + 2 * largest.num_nodes)
    results = Results(
        DGL if rivals.dgl() else TORCH,
        cells,
        by_threads,
        products,
        traffic / by_threads[most].seconds[OURS] / roofline.limits(most)["bytes_per_second"],
        {work.name: extras.application(work, epochs) for work in _generated(_APPLICATION_GRAPHS, setup.quick)},
        (extras.gain_of_fusing(works[-1], 1, budget), extras.gain_of_fusing(works[-1], extras.REUSES, budget)),
        extras.five_steps(largest),
        extras.same_bits(largest),
    )
    return Study(_basis(works, results.rival), list(results.findings()), _show(setup, results, widths))


def _basis(works: Sequence[Workload], rival: str) -> str:
    graphs = "; ".join(f"{work.name}, {work.num_nodes:,} nodes and {work.num_edges:,} edges" for work in works)
    unfused = "torch's SDDMM and SpMM, or its gather and scatter for the layout, whose messages are vectors"
    if rival == DGL:
        caveat = f"without libxsmm on matrices over {rivals.DENSE:.0%} full"
        unfused = f"DGL {rivals.dgl().__version__} ({caveat}). Beside it are {unfused}"
    return (
        f"**Measured** on {native.machine().cpu} with {torch.get_num_threads()} threads, as medians of calls in turn, "
        f"after the results have agreed. The graphs are: {graphs}. The unfused rival of the findings is {unfused}. A "
        f"gain holds if it is no less than the paper's divided by {MARGIN}."
    )


def _show(setup: Setup, results: Results, widths: Sequence[int]) -> dict[str, str]:
    """Write the plots, and return the tables."""
    names = [OURS, PORTABLE, *dict.fromkeys([TORCH, results.rival])]
    times, peaks, curves = [], [], []
    memory: list[Panel] = []
    for (_, kernel), group in groupby(results.cells, lambda cell: (id(cell.work), cell.kernel)):
        row = list(group)
        graph = row[0].work.name
        cases = [" / ".join(_gain(cell, name) for name in names[2:]) for cell in row]
        times.append(
            [graph, kernel, *(f"{1e3 * c.seconds[OURS]:.1f} ({case})" for c, case in zip(row, cases, strict=True))]
        )
        mebibytes = {
            name: [cell.peak.get(name, math.nan) / 2**20 for cell in row] for name in names if name != PORTABLE
        }
        columns = zip(*mebibytes.values(), strict=True)
        peaks.append([graph, kernel, *(" / ".join(f"{v:.0f}".replace("nan", "-") for v in each) for each in columns)])
        series = {name: [1e3 * cell.seconds.get(name, math.nan) for cell in row] for name in names}
        curves.append(Panel(f"{kernel}, {graph}", "width", "ms", widths, series, "y"))
        if kernel == LAYOUT and not memory:
            memory.append(
                Panel(f"Memory: {kernel}, {graph}", "width", "MiB above inputs and result", widths, mebibytes)
            )
    scaling = {name: [1e3 * cell.seconds[name] for cell in results.by_threads.values()] for name in names}
    epochs = {name: [1e3 * each[name] for each in results.application.values()] for name in names if name != PORTABLE}
    others = [
        Panel(
            f"Threads: {EMBEDDING}, width {widths[-2]}", "threads", "ms", list(map(str, results.by_threads)), scaling
        ),
        Panel("Force2Vec", "", "ms an epoch", list(results.application), epochs, "y"),
    ]
    panels.save(setup.folder / "fusedmm-kernels.png", curves)
    panels.save(setup.folder / "fusedmm-memory-threads-application.png", memory + others)
    titles, order = ["Graph", "Kernel", *map(str, widths)], " / ".join(names[2:])
    left_out = f"A dash is a rival that was left out, since one tensor of messages would pass {MOST_MESSAGES >> 20} MiB"
    return {
        f"Our milliseconds at each width, and how many times as long {order} take. {left_out}": table(titles, times, 2),
        f"Peak MiB above the inputs and the result, for ours / {order}": table(titles, peaks, 2),
    }


def _gain(cell: Cell, rival: str) -> str:
    return f"{cell.speedup(rival):.1f}x" if rival in cell.seconds else "-"
