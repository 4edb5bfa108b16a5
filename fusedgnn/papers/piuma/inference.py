"""Inference with the paper's three-layer GCN on its three machines. As in PyG, a layer transforms first."""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise

import torch

from fusedgnn.papers.piuma.machines import VALUE_BYTES, Baseline, Shape, a100, loaded, stand_in, xeon
from fusedgnn.sim import A100, OGB_GRAPHS, Piuma, Traffic, simulate_spmm
from fusedgnn.sim.bandwidth import product_traffic
from fusedgnn.sim.piuma.backend import dense_seconds
from fusedgnn.sim.profiling import sampler

HIDDEN = (8, 16, 32, 64, 128, 256)
#: Assumed widths of input and output: OGB's features and classes, and 256 for a link task's embedding.
ENDS = {
    "ddi": (256, 256),
    "proteins": (8, 112),
    "arxiv": (128, 40),
    "collab": (128, 256),
    "ppa": (58, 256),
    "mag": (128, 349),
    "products": (100, 47),
    "citation2": (128, 256),
    "papers": (128, 172),
}
#: The paper's RMAT graphs, by their scale.
POWER = {"power-16": 16, "power-22": 22}

Breakdown = dict[str, float]

_BATCH = 1024  # assumed: nodes of a sampled batch
_DTYPES = {4: torch.float32, 8: torch.float64}


def widths_of(name: str, hidden: int) -> tuple[int, ...]:
    return ENDS[name][0], hidden, hidden, ENDS[name][1]


def share(seconds: Breakdown, *parts: str) -> float:
    return sum(seconds[part] for part in parts) / sum(seconds.values())


def gpu_bytes(name: str, hidden: int) -> float:
    """The graph, and a layer's input, product and output."""
    nodes, edges = OGB_GRAPHS[name]
    layer = max(inner + 2 * outer for inner, outer in pairwise(widths_of(name, hidden)))
    return _graph_bytes(nodes, edges) + nodes * layer * VALUE_BYTES


def _graph_bytes(nodes: int, edges: int) -> float:
    return Shape(nodes, edges).traffic(0).read


ON_GPU = [name for name in OGB_GRAPHS if gpu_bytes(name, HIDDEN[-1]) <= A100().memory_gb * 1e9]


class Inference:
    """Times of the graphs of Table I, and SpMM's on the RMAT graphs."""

    def __init__(self, quick: bool, node: Piuma) -> None:
        self.quick, self.node = quick, node
        self.shape = cache(self._shape)
        self._uniform = cache(lambda name: self._stand_in("erdos-renyi", name))
        self.piuma_spmm = cache(self._piuma_spmm)

    def on_xeon(self, name: str, hidden: int, value_bytes: int = VALUE_BYTES) -> Breakdown:
        return self._on_baseline(xeon(value_bytes=value_bytes), name, hidden)

    def on_a100(self, name: str, hidden: int) -> Breakdown:
        nodes, edges = OGB_GRAPHS[name]
        if name in ON_GPU:
            moved = _graph_bytes(nodes, edges) + nodes * sum(ENDS[name]) * VALUE_BYTES
            return self._on_baseline(a100(), name, hidden) | {"offload": moved / A100().link_gbps / 1e9, "sampling": 0}
        seconds = self._on_baseline(a100(), name, hidden)
        seconds["dense"] *= sampler.batch_sources(nodes, edges, _BATCH) / nodes  # each batch transforms its own
        sampling, offload = sampler.host_seconds(A100(), nodes, edges, widths_of(name, hidden), _BATCH, VALUE_BYTES)
        return seconds | {"offload": offload, "sampling": sampling}

    def on_piuma(self, name: str, hidden: int, value_bytes: int = VALUE_BYTES) -> Breakdown:
        spmm = partial(self.piuma_spmm, name, value_bytes=value_bytes)
        return _layers(name, hidden, spmm, partial(dense_seconds, self.node), value_bytes)

    def piuma_speedup(self, name: str, hidden: int, value_bytes: int = VALUE_BYTES) -> float:
        slow, fast = (sum(on(name, hidden, value_bytes).values()) for on in (self.on_xeon, self.on_piuma))
        return slow / fast

    def a100_speedup(self, name: str, hidden: int) -> float:
        return sum(self.on_xeon(name, hidden).values()) / sum(self.on_a100(name, hidden).values())

    def spmm_lead(self, name: str, width: int) -> float:
        """How many times faster SpMM is on PIUMA than on the A100."""
        return a100().spmm_seconds(self.shape(name), width) / self.piuma_spmm(name, width, value_bytes=VALUE_BYTES)

    def _on_baseline(self, machine: Baseline, name: str, hidden: int) -> Breakdown:
        spmm = partial(machine.spmm_seconds, self.shape(name))
        return _layers(name, hidden, spmm, machine.seconds, machine.value_bytes)

    def _stand_in(self, generator: str, name: str) -> Shape:
        nodes, edges = OGB_GRAPHS[name]
        if self.quick:  # even the fewest nodes of a dense graph have many edges
            return Shape(nodes, edges, stand_in(generator, nodes, min(edges, 20 * nodes), 2000))
        return Shape(nodes, edges, stand_in(generator, nodes, edges, 1_500_000))

    def _shape(self, name: str) -> Shape:
        if name not in POWER:
            return self._stand_in("communities", name)
        like = loaded(f"rmat:scale={7 if self.quick else min(POWER[name], 18)}")
        nodes = 2 ** POWER[name]
        return Shape(nodes, like.num_edges * nodes // like.num_targets, like)

    def _piuma_spmm(self, name: str, width: int, *, value_bytes: int) -> float:
        """Four dies are simulated, and scaled to a node.

        PIUMA reuses nothing, so OGB's graphs have uniform stand-ins: a small power-law graph's hubs would load some
        slices more than the real graph's do.
        """
        _, edges, like = self.shape(name) if name in POWER else self._uniform(name)
        assert like is not None
        dies, scale = self.node.replace(cores=32), max(edges / like.num_edges, 1)
        run = simulate_spmm(like, width, dies, dtype=_DTYPES[value_bytes], sample=150_000, scale=scale)
        return run.seconds * dies.cores / self.node.cores


def _layers(
    name: str, hidden: int, spmm: Callable[[int], float], other: Callable[[Traffic], float], value_bytes: int
) -> Breakdown:
    nodes, widths = OGB_GRAPHS[name][0], widths_of(name, hidden)
    activation = nodes * hidden * value_bytes
    return {
        "SpMM": sum(map(spmm, widths[1:])),
        "dense": sum(other(product_traffic(nodes, inner, outer, value_bytes)) for inner, outer in pairwise(widths)),
        "glue": 2 * other(Traffic(activation, activation, 0)),
    }


def layer_share(nodes: int, edges: int, width: int = 256) -> float:
    """Figure 2: SpMM's share of one layer on the Xeon, with uniformly random edges."""
    sparse = xeon().spmm_seconds(Shape(nodes, edges), width)
    return sparse / (sparse + xeon().seconds(product_traffic(nodes, width, width, VALUE_BYTES)))
