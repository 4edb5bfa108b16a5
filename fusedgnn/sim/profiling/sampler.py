"""Inference on a graph that outgrows the accelerator: layer by layer, in batches with all their neighbours."""

from collections.abc import Sequence

from fusedgnn.sim.devices import A100
from fusedgnn.sim.profiling.reuse import uniform_hit_share


def batch_sources(nodes: int, edges: int, batch_size: int) -> float:
    """The rows that one layer's batches hold together: their own nodes, and each of their other neighbours once."""
    size = min(batch_size, nodes)
    neighbours = edges * (1 - uniform_hit_share(nodes, edges * size / nodes, nodes))
    return nodes + neighbours * (1 - size / nodes)


def host_seconds(
    device: A100, nodes: int, edges: int, widths: Sequence[int], batch_size: int, value_bytes: int = 4
) -> tuple[float, float]:
    """The times of sampling and of transfers, which do not overlap. Every layer's output returns to the host."""
    layers = len(widths) - 1
    gathered = batch_sources(nodes, edges, batch_size) * sum(widths[:-1]) * value_bytes
    moved = gathered + layers * (8 * nodes + 4 * edges) + nodes * sum(widths[1:]) * value_bytes
    sampling_ns = layers * edges * device.sampler_edge_ns + gathered / device.sampler_gbps
    return sampling_ns / 1e9, moved / device.link_gbps / 1e9
