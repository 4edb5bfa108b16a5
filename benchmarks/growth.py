"""How time and peak memory grow from a graph to one with ten times the nodes and edges.

Each figure is from one run in a new process. Memory is the peak above the job's inputs, and needs Linux.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import fusedgnn as fg
from fusedgnn.bench import memory
from fusedgnn.bench.tables import table
from fusedgnn.graph import internal

GROWTH, DEGREE, WIDTH, CLASSES, PARTS = 10, 50, 128, 8, 64
JOBS = {
    "load": "Load an edge list",
    "build": "Build the graph, both directions",
    "step": f"GCN training step, 2 layers of width {WIDTH}",
    **{method: f"Partition into {PARTS}, {method}" for method in ("block", "metis", "balanced")},
}


def write(edges: int, folder: Path) -> None:
    nodes = max(edges // DEGREE, 1000)
    data = fg.load(f"communities:nodes={nodes},edges={edges},community_size={min(3000, nodes // 4)}")
    folder.mkdir()
    torch.save((data.edge_index, nodes), folder / "edges.pt")
    with open(folder / "edges.txt", "w") as file:
        for pairs in data.edge_index.T.split(2**20):
            file.write("%d %d\n" * len(pairs) % tuple(np.ravel(pairs).tolist()))


def prepared(job: str, folder: Path):
    """The job as a function, with its inputs in memory."""
    if job == "load":
        return lambda: fg.load(folder / "edges.txt")
    edge_index, nodes = torch.load(folder / "edges.pt", weights_only=True)

    def build():
        graph = fg.Graph.from_edge_index(edge_index, nodes)
        return [internal.structure(graph).layout(side) for side in ("target", "source")]

    if job == "build":
        return build
    if job != "step":
        graph = fg.Graph.from_edge_index(edge_index, nodes)
        return lambda: fg.partition.partition(graph, PARTS, job)

    first, second = fg.nn.GCNConv(WIDTH, WIDTH), fg.nn.GCNConv(WIDTH, CLASSES)
    optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()])
    x, y = torch.randn(nodes, WIDTH), torch.randint(CLASSES, (nodes,))

    def step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(second(first(x, edge_index).relu(), edge_index), y).backward()
        optimizer.step()

    step()  # builds the graph, which has a row of its own, and compiles
    return step


def measure(job: str, warm_up: Path, folder: Path) -> None:
    prepared(job, warm_up)()  # imports are no part of the job
    function = prepared(job, folder)
    level, start = memory.reset_peak(), time.perf_counter()
    function()
    print(json.dumps([time.perf_counter() - start, (memory.peak() - level) / 2**20]))


def row(job: str, warm_up: Path, folders: list[Path]) -> list[str]:
    figures = []
    for folder in folders:
        child = subprocess.run([sys.executable, __file__, "--measure", job, warm_up, folder], capture_output=True)
        if child.returncode:
            sys.exit(f"{job} failed with status {child.returncode}:\n{child.stderr.decode()}")
        figures.append(json.loads(child.stdout.splitlines()[-1]))
    cells = [JOBS[job]]
    for (small, large), digits in zip(zip(*figures, strict=True), (3, 0), strict=True):
        cells += [f"{small:,.{digits}f}", f"{large:,.{digits}f}", f"{large / small / GROWTH:.2f}" if small else "-"]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=int, default=3_000_000, help="of the smaller graph")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure[0], *map(Path, options.measure[1:]))

    sizes = [options.edges, options.edges * GROWTH]
    print(f"Generated communities of mean degree {DEGREE}, on {torch.get_num_threads()} threads.")
    print("A ratio per edge of 1 is linear growth.\n")
    titles = [title for unit in ("s", "MiB") for title in (*(f"{n / 1e6:g}M edges, {unit}" for n in sizes), "per edge")]
    with tempfile.TemporaryDirectory(prefix="fusedgnn-growth-") as scratch:
        warm_up, *folders = (Path(scratch, name) for name in ("warm-up", "small", "large"))
        for edges, folder in zip((4000, *sizes), (warm_up, *folders), strict=True):
            write(edges, folder)
        print(table(("Job", *titles), [row(job, warm_up, folders) for job in options.jobs]))


if __name__ == "__main__":
    main()
