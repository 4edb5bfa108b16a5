"""The paper's baselines: the bandwidth model, with caches, a number of cores for the Xeon, and warps for the A100."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fusedgnn.data import load
from fusedgnn.graph import Graph, internal
from fusedgnn.sim import A100, Traffic, Xeon, spmm_traffic
from fusedgnn.sim.profiling.reuse import hit_share, uniform_hit_share

VALUE_BYTES = 8  # the paper's kernel has eight values to a cache line
XEON_CORES = 80
XEON_CORE_GBPS = 7.5  # fitted

_SUSTAINED = 0.8  # assumed: of the peak rate, in a library's dense products
_GPU_STREAMING = 310 / 409.6  # assumed: the A100 sustains as much of its peak bandwidth as the Xeon
_WARPS, _WARP_LANES = 108 * 64, 32  # in flight on an A100
_L2_LATENCY, _HBM_LATENCY = 150e-9, 400e-9  # assumed


def loaded(source: str) -> Graph:
    data = load(source)
    return Graph.from_edge_index(data.edge_index, data.num_nodes)


def stand_in(generator: str, nodes: int, edges: int, most_edges: int) -> Graph:
    """A generated graph of the same mean degree. It keeps enough nodes to be sparse, if the real one is."""
    degree = edges / nodes
    nodes = min(nodes, max(round(most_edges / degree), round(4 * degree)))
    settings = ",community_size=1,inside=0" if generator == "communities" else ""
    return loaded(f"{generator}:nodes={nodes},edges={2 * round(nodes * degree / 2)}{settings}")


class Shape(NamedTuple):
    """A graph's size, and a smaller graph that reuses its rows alike. Without one, edges are uniformly random."""

    nodes: int
    edges: int
    like: Graph | None = None

    def hits(self, cached_rows: float) -> float:
        if self.like is None:
            return uniform_hit_share(self.nodes, self.edges, cached_rows)
        return hit_share(internal.structure(self.like), "target", cached_rows * self.like.num_targets / self.nodes)

    def longest_row(self) -> float:
        """In a graph k times as large as `like`, the k-th longest row is like its longest, and the tail is as steep."""
        if self.like is None:
            return self.edges / self.nodes
        degrees = np.sort(np.diff(internal.structure(self.like).layout("target").offsets))[::-1]
        k = min(round(self.nodes / len(degrees)), len(degrees))
        return min(float(degrees[0]) ** 2 / max(float(degrees[k - 1]), 1), self.nodes)

    def traffic(self, width: int, value_bytes: int = VALUE_BYTES) -> Traffic:
        return spmm_traffic(self.nodes, self.edges, width, weight_bytes=value_bytes, value_bytes=value_bytes)


class Cache(NamedTuple):
    size: float  # the bytes that one thread can find there
    bandwidth: float  # of all its copies together


@dataclass(frozen=True)
class Baseline:
    """Rates are per second."""

    bandwidth: float
    flops: float
    caches: tuple[Cache, ...]  # smallest first
    write_passes: int = 1
    value_bytes: int = VALUE_BYTES

    def seconds(self, traffic: Traffic) -> float:
        return max((traffic.read + self.write_passes * traffic.written) / self.bandwidth, traffic.flops / self.flops)

    def hits(self, shape: Shape, width: int) -> list[float]:
        """For each cache, the share of SpMM's gathers that goes no further."""
        return [shape.hits(cache.size / (width * self.value_bytes)) for cache in self.caches]

    def spmm_seconds(self, shape: Shape, width: int) -> float:
        traffic, gathered = shape.traffic(width, self.value_bytes), shape.edges * width * self.value_bytes
        seconds = served = 0.0
        for cache, hits in zip(self.caches, self.hits(shape, width), strict=True):
            seconds, served = seconds + (hits - served) * gathered / cache.bandwidth, hits
        return seconds + self.seconds(traffic._replace(read=traffic.read - served * gathered))


def xeon(cores: int = XEON_CORES, value_bytes: int = VALUE_BYTES) -> Baseline:
    """Each core that joins adds the same delay to every access, until all reach the machine's sustained bandwidth.

    A core has its own L2, and each socket's L3 keeps its own copy of a row. The caches' rates are assumed. An output
    is written twice, since the system first clears its pages.
    """
    whole, alone, share = Xeon(), 1e-9 / XEON_CORE_GBPS, cores / XEON_CORES
    delay = (XEON_CORES / whole.bandwidth - alone) / (XEON_CORES - 1)
    flops = _SUSTAINED * share * whole.flops * 4 / value_bytes
    caches = (Cache(1.25 * 2**20, 4000e9 * share), Cache(60 * 2**20, 800e9 * share))
    return Baseline(cores / (alone + (cores - 1) * delay), flops, caches, 2, value_bytes)


class _Gpu(Baseline):
    def spmm_seconds(self, shape: Shape, width: int) -> float:
        """torch-sparse gives a row's 32 columns to a warp, which waits for one neighbour after the other."""
        (hits,) = self.hits(shape, width)
        waits = max(shape.longest_row(), shape.edges * -(-width // _WARP_LANES) / _WARPS)
        return max(super().spmm_seconds(shape, width), waits * (hits * _L2_LATENCY + (1 - hits) * _HBM_LATENCY))


def a100() -> Baseline:
    """Its tensor cores multiply float64 at the plain float32 rate. The L2's rate is assumed."""
    return _Gpu(_GPU_STREAMING * A100().bandwidth, _SUSTAINED * A100().flops, (Cache(40 * 2**20, 4000e9),))
