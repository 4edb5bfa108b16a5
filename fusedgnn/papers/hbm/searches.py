"""Breadth-first search on the paper's two AMD GPUs, modelled from the edges that each level reads (Figs. 9 to 11)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

import fusedgnn as fg
from fusedgnn.bench.workload import Workload
from fusedgnn.graph import internal
from fusedgnn.graph.layout import Layout
from fusedgnn.papers.gpu_model import Gpu
from fusedgnn.papers.panels import Panel
from fusedgnn.papers.ratios import NOISE, Band, gain, span
from fusedgnn.papers.study import Finding

FURY, FIREPRO = "Fury X", "W7100"
GPUS = {FURY: Gpu(units=64, memory_gbps=512.0, cache_mb=2.0), FIREPRO: Gpu(units=28, memory_gbps=160.0)}
LANES = (1, 2, 4, 8, 16, 32, 64)
WARP = 32  # the paper's choice: two nodes to a wavefront
_ROOTS = 3
_HUB = "It follows the largest hub; the paper gives no graph sizes."


def read_bottom_up(incoming: Layout, reached: np.ndarray) -> np.ndarray:
    """The edges that each unreached node reads, up to the first from a reached one."""
    hits = np.append(np.flatnonzero(reached[incoming.neighbours[: incoming.num_edges]]), incoming.num_edges)
    starts, stops = incoming.offsets[:-1][~reached], incoming.offsets[1:][~reached]
    return np.minimum(hits[np.searchsorted(hits, starts)] + 1, stops) - starts


@dataclass
class Searches:
    """On one graph. The arrays are sums over the roots, with a value for each level."""

    name: str
    traversed: int
    edges: np.ndarray  # read top-down, and bottom-up
    down: dict[tuple[str, int], np.ndarray]  # seconds by GPU and lanes
    up: dict[str, np.ndarray]
    mixed: dict[str, float]  # with the faster direction at each level of each search

    @classmethod
    def run(cls, work: Workload) -> "Searches":
        structure, nodes = internal.structure(work.graph), work.num_nodes
        degrees = np.diff(structure.layout("source").offsets)
        roots = np.random.default_rng(0).choice(np.flatnonzero(degrees), _ROOTS)
        distances = [fg.algorithms.bfs(work.graph, int(root)).distance.numpy() for root in roots]
        depth = max(each.max() for each in distances) + 1
        down = {(name, lanes): np.zeros(depth) for name in GPUS for lanes in LANES}
        found = cls(
            work.name, 0, np.zeros((2, depth)), down, {n: np.zeros(depth) for n in GPUS}, dict.fromkeys(GPUS, 0)
        )
        for distance in distances:
            found.traversed += int(degrees[distance >= 0].sum()) // 2
            for level in range(distance.max() + 1):
                frontier = degrees[distance == level]
                upward = read_bottom_up(structure.layout("target"), (distance >= 0) & (distance <= level))
                found.edges[:, level] += frontier.sum(), upward.sum()
                for name, gpu in GPUS.items():
                    seconds = {lanes: gpu.seconds(frontier, nodes, lanes=lanes) for lanes in LANES}
                    for lanes in LANES:
                        down[name, lanes][level] += seconds[lanes]
                    found.up[name][level] += (up := gpu.seconds(upward, nodes, lanes=WARP))
                    found.mixed[name] += min(up, seconds[WARP])
        return found

    def seconds(self, gpu: str, lanes: int) -> float:
        return float(self.down[gpu, lanes].sum())

    def panels(self) -> list[Panel]:
        rate, unit = self.traversed / 1e9, "modelled billion TEPS"
        by_lanes = {gpu: [rate / self.seconds(gpu, lanes) for lanes in LANES] for gpu in GPUS}
        by_level = {"top-down": 1e3 * self.down[FURY, WARP] / _ROOTS, "bottom-up": 1e3 * self.up[FURY] / _ROOTS}
        schemes = {g: [rate / t for t in (self.seconds(g, 1), self.seconds(g, WARP), self.mixed[g])] for g in GPUS}
        return [
            Panel(f"Fig. 9: {self.name}", "threads for a node", unit, list(map(str, LANES)), by_lanes),
            Panel(f"Fig. 10: {FURY}, {self.name}", "level", "modelled ms", range(self.edges.shape[1]), by_level, "y"),
            Panel(f"Fig. 11: {self.name}", "", unit, ["thread-centric", "warp-centric", "mixed directions"], schemes),
        ]


def findings(graphs: Sequence[Searches]) -> Iterator[Finding]:
    claim = "On its example, the warp-centric scheme saves 36%"
    yield Finding.untestable("Fig. 6", claim, "Our text lacks the example.")
    busiest = [each.edges[:, each.edges[0].argmax()] for each in graphs]
    claim, cause = "At a large frontier, bottom-up reads far fewer edges", "No frontier holds much of this graph."
    yield Band(2).judge("III-C3", claim, [down / max(up, 1) for down, up in busiest], cause)
    best = {min(LANES, key=lambda lanes: each.seconds(gpu, lanes)) for each in graphs for gpu in GPUS}
    claim, ours = "Two nodes to a wavefront are best", " or ".join(str(64 // lanes) for lanes in sorted(best))
    yield Finding.tested(
        "IV-C1", claim, ours, best == {WARP}, "The largest hub gains from 64 threads.", rule="always 2"
    )

    gaps = {lanes: [each.seconds(FIREPRO, lanes) / each.seconds(FURY, lanes) for each in graphs] for lanes in (1, WARP)}
    claim, cause = "With a thread for each node, HBM gains nothing", "Some levels wait for memory even so."
    yield Band(1 / NOISE, NOISE).judge("Fig. 9", claim, gaps[1], cause)
    warps = {gpu: [each.seconds(gpu, 1) / each.seconds(gpu, WARP) for each in graphs] for gpu in GPUS}
    yield gain(6.4, 9.8).judge("Fig. 9", "Warp-centric search gains 6.4x to 9.8x on the Fury X", warps[FURY], _HUB)
    reason = "Both start from the hub's time; it has less bandwidth."
    yield Finding.by_construction("Fig. 9", "The W7100 gains too, but less", span(warps[FIREPRO]), reason)
    claim, cause = "The Fury X is then 1.5x as fast as the W7100", "Both reach their peak bandwidths, 3.2x apart."
    yield gain(1.5).judge("Fig. 9", claim, gaps[WARP], cause)

    wins = [set(np.flatnonzero(each.up[FURY] < each.down[FURY, WARP]).tolist()) for each in graphs]
    ours, holds = f"Levels {', '.join(map(str, sorted(set().union(*wins))))}", all(each == {0, 1} for each in wins)
    cause = "At level 0 it reads nearly every edge."
    yield Finding.tested("Fig. 10", "Bottom-up wins levels 0 and 1", ours, holds, cause, rule="exactly those")
    mixing = {gpu: [each.seconds(gpu, WARP) / each.mixed[gpu] for each in graphs] for gpu in GPUS}
    claim = "Mixing directions gains 2.5x on the Fury X"
    yield gain(2.5).judge("Fig. 11", claim, mixing[FURY], "The gain grows with the graph.")
    cause = "The model's W7100 waits for memory, so gains most."
    yield gain(1.7).judge("Fig. 11", "It gains 1.7x on the W7100", mixing[FIREPRO], cause)
    both = max(each.seconds(FURY, 1) / each.mixed[FURY] for each in graphs)
    yield gain(24.5).judge("Abstract", "Both together gain up to 24.5x", [both], _HUB)
