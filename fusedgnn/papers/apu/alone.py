"""Each modelled processor on its own: the paper's Figs. 1 to 4."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from fusedgnn.bench.workload import Workload
from fusedgnn.papers.apu.devices import EDGE_BYTES, GPUS, Kernel
from fusedgnn.papers.apu.sweeps import Subject
from fusedgnn.papers.panels import Panel

BFS, PAGERANK = ALGORITHMS = "BFS", "PageRank"
ITERATIONS = 10  # of PageRank; the paper does not say
MILLIONS, DEGREES, KINDS = (20, 40, 60, 80, 100), (4, 16, 64), ("ER", "RMAT")
_PAPERS_LEAD = 6  # of the integrated GPU's search over the CPU's
Times = dict[str, dict[str, float]]  # by algorithm and processor


def generated(kind: str, nodes: int, degree: int, copies: int) -> Subject:
    """One of the paper's graphs, `copies` times smaller."""
    nodes //= copies
    rmat = f"rmat:scale={nodes.bit_length() - 1},edge_factor={degree // 2}"
    return Subject(
        Workload.load(rmat if kind == "RMAT" else f"erdos-renyi:nodes={nodes},edges={nodes * degree}"), copies
    )


def _seconds(subject: Subject, algorithm: str, kernel: Kernel) -> float:
    return sum(map(kernel, subject.levels)) if algorithm == BFS else ITERATIONS * kernel(subject.in_degrees)


def times(subject: Subject, slowdown: float) -> Times:
    kernels = {BFS: subject.kernels(slowdown), PAGERANK: subject.kernels()}
    return {job: {name: _seconds(subject, job, kernel) for name, kernel in kernels[job].items()} for job in kernels}


@dataclass
class Alone:
    slowdown: float  # of the paper's search on the CPU; the one figure that is fitted
    zero_copy: Times  # Fig. 1
    local: Times
    copy: dict[str, float]
    by_size: list[Times]  # Fig. 2
    by_level: dict[str, np.ndarray]  # Fig. 3
    by_degree: dict[tuple[str, int], Times]  # Fig. 4

    @classmethod
    def run(cls, copies: int) -> "Alone":
        largest = generated("ER", MILLIONS[-1] * 10**6 // 20, 20, copies)
        unfitted = times(largest, 1)[BFS]
        slowdown = _PAPERS_LEAD * unfitted["iGPU"] / unfitted["CPU"]
        by_size = [times(generated("ER", size * 10**6 // 20, 20, copies), slowdown) for size in MILLIONS[:-1]]
        by_size.append(times(largest, slowdown))

        small = generated("RMAT", 2**20, 32, copies)
        own = {name: partial(gpu.seconds, nodes=small.work.num_nodes, copies=copies) for name, gpu in GPUS.items()}
        local = {job: {name: _seconds(small, job, kernel) for name, kernel in own.items()} for job in ALGORITHMS}
        copy = {name: EDGE_BYTES * copies * small.work.num_edges / gpu.link_gbps / 1e9 for name, gpu in GPUS.items()}

        by_degree = {}
        for kind, degree in ((kind, degree) for kind in KINDS for degree in DEGREES):
            subject = generated(kind, 2**26 // degree, degree, copies)
            by_degree[kind, degree] = times(subject, slowdown)
            if (kind, degree) == ("ER", 4):
                kernels = subject.kernels(slowdown)
                by_level = {name: np.array(list(map(kernel, subject.levels))) for name, kernel in kernels.items()}
        return cls(slowdown, times(small, slowdown), local, copy, by_size, by_level, by_degree)

    def panels(self) -> list[Panel]:
        def series(cases: list[Times], job: str) -> dict[str, list[float]]:
            return {name: [case[job][name] for case in cases] for name in ("CPU", *GPUS)}

        seconds, panels = "modelled seconds", []
        for job in ALGORITHMS:
            modes = {
                "zero-copy": [self.zero_copy[job][name] for name in ("CPU", *GPUS)],
                "own memory": [0, *self.local[job].values()],
                "own memory and the copy": [0, *(self.local[job][name] + self.copy[name] for name in GPUS)],
            }
            graphs = [f"{kind}\n{degree}" for kind, degree in self.by_degree]
            panels += [
                Panel(f"Fig. 1: {job}, RMAT of scale 20", "", seconds, ["CPU", *GPUS], modes),
                Panel(f"Fig. 2: {job}, ER of degree 20", "million edges", seconds, MILLIONS, series(self.by_size, job)),
                Panel(f"Fig. 4: {job}", "mean degree", seconds, graphs, series(list(self.by_degree.values()), job)),
            ]
        return panels
