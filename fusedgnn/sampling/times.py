"""When nodes and edges came to be, as int64 keys that compare as the times do."""

from typing import Any

import torch
from torch import Tensor

from fusedgnn.sampling.stores import EdgeType, NodeType, edge_stores, ends, named, node_stores

_EXACT_IN_FLOAT64 = 2**53


class Times:
    """The keys of the types that have the attribute `name`, and of the seeds' own times if they are given."""

    def __init__(
        self, data: Any, name: str, nodes: dict[NodeType, int], edges: dict[EdgeType, int], of_seeds: Tensor | None
    ) -> None:
        of_nodes = {kind: store[name] for kind, store in node_stores(data).items() if name in store}
        of_edges = {kind: store[name] for kind, store in edge_stores(data).items() if name in store}
        if not of_nodes and not of_edges:
            raise ValueError(f"time_attr={name!r} is not an attribute of data's nodes or edges")
        if None in of_nodes:
            (of_nodes if _is_per_edge(name, of_nodes[None], nodes[None], edges[None]) else of_edges).clear()
        of_nodes = {k: checked_times(f"{named(k)}.{name}", t, nodes[k], "nodes") for k, t in of_nodes.items()}
        of_edges = {k: checked_times(f"{named(k)}.{name}", t, edges[k], "edges") for k, t in of_edges.items()}
        given = [*of_nodes.values(), *of_edges.values(), *([] if of_seeds is None else [of_seeds])]
        key = _float_keys if any(times.is_floating_point() for times in given) else Tensor.long
        self._key = key
        self.of_nodes = {kind: key(times) for kind, times in of_nodes.items()}
        self.of_edges = {kind: key(times) for kind, times in of_edges.items()}
        self.of_seeds = None if of_seeds is None else key(of_seeds)

    def keys_of(self, kind: NodeType, seeds: Tensor, given: Tensor | None) -> Tensor:
        """For seeds that were not known ahead: the keys of their `given` times, or else of their own."""
        if given is None and kind not in self.of_nodes:
            raise ValueError(f"input_time is needed, since the nodes of {named(kind)} have no times")
        if given is None:
            return self.of_nodes[kind][seeds]
        given = checked_times("input_time", given, len(seeds), "seeds")
        if self._key is Tensor.long and given.is_floating_point():
            given = given.double().floor().clamp(-(2.0**62), 2.0**62)
        return self._key(given)

    def usable_from(self, edge_type: EdgeType, sources: Tensor) -> Tensor | None:
        """An edge can be followed once both it and its source exist."""
        own, of_sources = self.of_edges.get(edge_type), self.of_nodes.get(ends(edge_type)[0])
        if of_sources is None:
            return own
        return of_sources[sources] if own is None else torch.maximum(own, of_sources[sources])


def checked_times(name: str, times: Any, count: int, what: str) -> Tensor:
    """A flat copy on the CPU."""
    if not isinstance(times, Tensor) or times.is_complex() or times.shape not in ((count,), (count, 1)):
        raise ValueError(f"{name} must be a tensor with one time for each of the {count} {what}")
    if times.isnan().any():
        raise ValueError(f"{name} holds NaN, which is neither before nor after any time")
    return times.detach().to("cpu", copy=True).reshape(-1)


def _is_per_edge(name: str, times: Any, num_nodes: int, num_edges: int) -> bool:
    if num_nodes != num_edges:
        return isinstance(times, Tensor) and times.shape[:1] == (num_edges,)
    if ("edge" in name) == ("node" in name):  # a wrong guess would let the future in
        raise ValueError(
            f"time_attr={name!r} could belong to the {num_nodes} nodes or to the {num_edges} edges; "
            "call it node_time or edge_time"
        )
    return "edge" in name


def _float_keys(times: Tensor) -> Tensor:
    if times.dtype == torch.int64 and ((times > _EXACT_IN_FLOAT64) | (times < -_EXACT_IN_FLOAT64)).any():
        raise ValueError("integer times beyond 2^53 cannot be compared with floating-point ones; use one type for all")
    bits = times.double().abs().view(torch.int64)  # floats of one sign are ordered as their bits are
    return torch.where(times < 0, -bits, bits)
