"""Kobayashi's talk on "FusedMM: A Unified SDDMM-SpMM Kernel for Graph Embedding and Graph Neural Networks"."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import torch

from fusedgnn import native
from fusedgnn.bench.case import OURS
from fusedgnn.bench.tables import table
from fusedgnn.bench.workload import Workload
from fusedgnn.papers import panels
from fusedgnn.papers.fusedmm import extras, rivals
from fusedgnn.papers.fusedmm.cells import MOST_MESSAGES, WIDTHS, Cell, measure, table_cells, threads
from fusedgnn.papers.fusedmm.findings import Results
from fusedgnn.papers.fusedmm.rivals import DGL, EMBEDDING, GCN, LAYOUT, PORTABLE, TORCH
from fusedgnn.papers.panels import Panel
from fusedgnn.papers.study import Setup, Study

# Nodes and edges. The first three have the mean degrees of the paper's list, and the last two its sizes as well.
_KERNEL_GRAPHS = {"like Youtube": (48_000, 252_000), "like Orkut": (6_600, 504_000), "like Ogbprot": (1_700, 1_014_900)}
_APPLICATION_GRAPHS = {"like Cora": (2708, 10_556), "like PubMed": (19_717, 88_648)}
_ROOF_GRAPH = {"like Orkut": (262_144, 20_000_000)}  # whose features outgrow the caches


def _generated(graphs: dict[str, tuple[int, int]], quick: bool) -> list[Workload]:
    sizes = dict.fromkeys(list(graphs)[:1], (300, 2000)) if quick else graphs
    return [replace(Workload.load(f"erdos-renyi:nodes={n},edges={e}"), name=name) for name, (n, e) in sizes.items()]


def run(setup: Setup) -> Study:
    works = list(map(Workload.load, setup.data)) or _generated(_KERNEL_GRAPHS, setup.quick)
    works = list(map(rivals.in_row_order, works))
    widths, budget, epochs = (WIDTHS[:2], 0.0, 1) if setup.quick else (WIDTHS, 0.3, 20)
    cells, most = list(table_cells(works, widths, budget)), torch.get_num_threads()

    largest = max(works, key=lambda work: work.num_edges)
    orkut, proteins = works[1:] if not (setup.data or setup.quick) else (largest, largest)
    graph, by_threads = rivals.dgl() and rivals.dgl_graph(orkut), {}
    for count in sorted({most, *(2**power for power in range(most.bit_length()))}):
        with threads(count):
            by_threads[count] = measure(orkut, graph, EMBEDDING, widths[-2], budget)
    with threads(1):
        products = [measure(work, None, GCN, width, budget) for work in works for width in widths[1:-1]]
    results = Results(
        DGL if rivals.dgl() else TORCH,
        cells,
        [cell for cell in cells if cell.work is proteins and cell.kernel == LAYOUT],
        by_threads,
        products,
        extras.share_of_roof(largest if setup.data else _generated(_ROOF_GRAPH, setup.quick)[0], budget),
        {work.name: extras.application(work, epochs) for work in _generated(_APPLICATION_GRAPHS, setup.quick)},
        (extras.gain_of_fusing(proteins, 1, budget), extras.gain_of_fusing(proteins, extras.REUSES, budget)),
    )
    return Study(_basis(works, results.rival), list(results.findings()), _show(setup, results, widths))


def _basis(works: Sequence[Workload], rival: str) -> str:
    graphs = "; ".join(f"{work.name}, {work.num_nodes:,} and {work.num_edges:,}" for work in works)
    if rival == DGL:
        rival = f"DGL {rivals.dgl().__version__}, without libxsmm on matrices over {rivals.DENSE:.0%} full"
    return (
        f"**Measured** on {native.machine().cpu} with {torch.get_num_threads()} threads, as medians of calls in turn, "
        f"after the results have agreed. Nodes and edges: {graphs}. The findings' unfused rival is {rival}."
    )


def _show(setup: Setup, results: Results, widths: Sequence[int]) -> dict[str, str]:
    """Write the plots, and return the table."""
    names = [OURS, PORTABLE, *dict.fromkeys([TORCH, results.rival])]
    times, curves = [], []
    for (_, kernel), group in groupby(results.cells, lambda cell: (id(cell.work), cell.kernel)):
        row = list(group)
        graph = row[0].work.name
        cases = [f"{1e3 * c.seconds[OURS]:.1f} ({'/'.join(_gain(c, name) for name in names[2:])})" for c in row]
        times.append([graph, kernel, *cases])
        series = {name: [1e3 * cell.seconds.get(name, math.nan) for cell in row] for name in names}
        curves.append(Panel(f"{kernel}, {graph}", "width", "ms", widths, series, "y"))
    peaks = {name: [c.peak.get(name, math.nan) / 2**20 for c in results.layouts] for name in names if name != PORTABLE}
    scaling = {name: [1e3 * cell.seconds[name] for cell in results.by_threads.values()] for name in names}
    epochs = {name: [1e3 * each[name] for each in results.application.values()] for name in names if name != PORTABLE}
    others = [
        Panel(
            f"Memory: {LAYOUT}, {results.layouts[0].work.name}", "width", "MiB above inputs and result", widths, peaks
        ),
        Panel(
            f"Threads: {EMBEDDING}, width {widths[-2]}", "threads", "ms", list(map(str, results.by_threads)), scaling
        ),
        Panel("Force2Vec", "", "ms an epoch", list(results.application), epochs, "y"),
    ]
    panels.save(setup.folder / "fusedmm-kernels.png", curves)
    panels.save(setup.folder / "fusedmm-memory-threads-application.png", others)
    caption = f"Our milliseconds at each width, and our speed-up over {'/'.join(names[2:])}"
    left_out = f"A dash: the messages would pass {MOST_MESSAGES >> 20} MiB"
    return {f"{caption}. {left_out}": table(["Graph", "Kernel", *map(str, widths)], times, 2)}


def _gain(cell: Cell, rival: str) -> str:
    return f"{cell.speedup(rival):.1f}x" if rival in cell.seconds else "-"
