"""The operators behind `walks.py`: the C runtime on the CPU, and plain torch on other devices."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedgnn import native
from fusedgnn.backends import memory
from fusedgnn.sampling.operators import define, generator, some_ids
from fusedgnn.sampling.sampler import pointer, runtime
from fusedgnn.sampling.tree import how_many_fit

_STEPS_PER_THREAD = 10_000


def row_entries(offsets: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """For all edges of these nodes' rows: the place in `nodes` of each one's owner, and its own among the rows."""
    firsts = offsets[nodes]
    counts = offsets[nodes + 1] - firsts
    owners = torch.repeat_interleave(counts)
    return owners, torch.ones_like(owners).cumsum(0) + (firsts + counts - counts.cumsum(0) - 1)[owners]


def _in_c(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _ids(name: str, given: Tensor) -> Tensor:
    if given.dim() != 1 or given.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be a vector of int32 or int64, not {given.dtype} of shape {list(given.shape)}")
    return given.long().contiguous()


def _rows(offsets: Tensor, ends: Tensor) -> dict[str, Any]:
    count = max(len(offsets) - 1, 0)
    return {"num_nodes": count, "num_edges": len(ends), "offsets": pointer(offsets), "ends": pointer(ends)}


def _sorted_rows(row: Tensor, col: Tensor, num_nodes: Tensor | None, also: Tensor | None) -> tuple[Tensor, Tensor]:
    row, col = _ids("row", row), _ids("col", col)
    if len(row) != len(col):
        raise ValueError(f"row has {len(row)} entries, but col has {len(col)}")
    bounds = [int(end) for ids in (row, col, also) if ids is not None and ids.numel() for end in ids.aminmax()]
    count = max([-1, *bounds]) + 1 if num_nodes is None else int(num_nodes)
    if outside := [node for node in bounds if not 0 <= node < count]:
        raise IndexError(f"there is no node {outside[0]} among {count} nodes")
    if how_many_fit(count, 16) < count:
        raise MemoryError(f"the ids number {count:,} nodes, which do not fit in memory")
    if not _in_c(row):
        order = (row * count + col).argsort(stable=True)
        return torch.searchsorted(row[order], torch.arange(count + 1, device=row.device)), order
    offsets, order, scratch = row.new_zeros(count + 1), torch.empty_like(row), row.new_empty(count + 1 + len(row))
    scratch[: count + 1] = 0
    runtime().fg_sort_rows(count, len(row), *map(pointer, (row, col, scratch, offsets, order)))
    return offsets, order


def _walks(
    offsets: Tensor, ends: Tensor, starts: Tensor, length: int, p: float, q: float, seed: Tensor, with_edges: bool
) -> tuple[Tensor, Tensor]:
    offsets, ends, starts = _ids("rowptr", offsets), _ids("col", ends), _ids("start", starts)
    if length < 0 or not (0 < p < math.inf and 0 < q < math.inf):
        raise ValueError(f"walk_length must be 0 or more, and p and q finite and above 0, not {length}, {p} and {q}")
    if not all(map(_in_c, (offsets, ends, starts))):
        nodes, edges = _walks_on_torch(offsets, ends, starts, length, p, q, generator(seed, starts.device))
        return nodes, edges if with_edges else edges.new_empty(0, length)
    nodes = memory.empty((len(starts), length + 1), torch.int64)
    edges = memory.empty((len(starts) if with_edges else 0, length), torch.int64)
    threads = native.usable_threads(min(torch.get_num_threads(), nodes.numel() // _STEPS_PER_THREAD + 1))
    request = _rows(offsets, ends), pointer(starts), len(starts), length, p, q, int(seed)
    if runtime().fg_walk(*request, pointer(nodes), pointer(edges if with_edges else None), threads):
        raise IndexError(f"a walk has met an id outside the graph's {len(offsets) - 1} nodes and {len(ends)} edges")
    return nodes, edges


def _walks_on_torch(
    offsets: Tensor, ends: Tensor, starts: Tensor, length: int, p: float, q: float, random: torch.Generator
) -> tuple[Tensor, Tensor]:
    """A biased step is a race among all its edges, each with an exponential time at the rate of its weight."""
    count, nodes, edges = len(offsets) - 1, [starts], starts.new_empty(len(starts), length)
    keys = None if p == q == 1 else torch.repeat_interleave(offsets.diff()) * count + ends
    padded = torch.cat([ends, ends.new_zeros(1)])
    for step, taken in enumerate(edges.unbind(1)):
        firsts, stops = offsets[nodes[-1]], offsets[nodes[-1] + 1]
        if keys is None or not step:
            drawn = torch.randint(2**62, starts.shape, generator=random, device=starts.device)
            taken.copy_(torch.where(stops > firsts, firsts + drawn % (stops - firsts).clamp(min=1), -1))
        else:
            owners, places = row_entries(offsets, nodes[-1])
            following, previous = ends[places], nodes[-2][owners]
            wanted = following * count + previous
            is_near = keys[torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)] == wanted
            times = torch.empty_like(places, dtype=torch.float32).exponential_(generator=random)
            times *= torch.where(following == previous, p, torch.where(is_near, 1, q))
            least = times.new_full(starts.shape, torch.inf).scatter_reduce(0, owners, times, "amin")
            taken.fill_(-1).scatter_reduce_(0, owners, places.where(times == least[owners], -1), "amax")
        nodes.append(torch.where(taken < 0, nodes[-1], padded[taken]))
    return torch.stack(nodes, 1), edges


def _matching(offsets: Tensor, ends: Tensor, weights: Tensor | None, seed: Tensor) -> Tensor:
    offsets, ends, random = _ids("rowptr", offsets), _ids("col", ends), generator(seed, ends.device)
    if weights is not None and weights.shape != ends.shape:
        raise ValueError(f"weight must have one entry for each of the {len(ends)} edges, not {list(weights.shape)}")
    order = torch.randperm(len(offsets) - 1, generator=random, device=ends.device)
    if not all(_in_c(each) for each in (offsets, ends, weights) if each is not None):
        return _matching_on_torch(offsets, ends, torch.zeros_like(ends) if weights is None else weights, order, random)
    labels, weights = torch.empty_like(order), None if weights is None else weights.double().contiguous()
    if runtime().fg_match(_rows(offsets, ends), pointer(weights), pointer(order), int(seed), pointer(labels)):
        raise IndexError(f"an id lies outside the graph's {len(labels)} nodes and {len(ends)} edges")
    return labels


def _matching_on_torch(
    offsets: Tensor, ends: Tensor, weights: Tensor, order: Tensor, random: torch.Generator
) -> Tensor:
    """The edges are put in the order of a greedy pass. Each round takes those that come first at both their nodes."""
    starts, labels = torch.repeat_interleave(offsets.diff()), torch.arange(len(order), device=ends.device)
    edges = torch.randperm(len(ends), generator=random, device=ends.device)
    edges = edges[weights[edges].argsort(descending=True, stable=True)]
    edges = edges[order.argsort()[starts[edges]].argsort(stable=True)]
    pairs = torch.stack([starts, ends])[:, edges[((starts != ends) & (weights >= 0))[edges]]]
    while count := pairs.shape[1]:
        ranks = torch.arange(count, device=ends.device)
        first = torch.full_like(labels, count).scatter_reduce(0, pairs.flatten(), ranks.repeat(2), "amin")
        taken = pairs[:, (first[pairs] == ranks).all(0)]
        labels[taken.amax(0)], first[taken] = taken.amin(0), -1
        pairs = pairs[:, (first[pairs] >= 0).all(0)]
    return labels


def _walks_fake(offsets: Tensor, ends: Tensor, starts: Tensor, length: int, *rest: Any) -> tuple[Tensor, Tensor]:
    count, starts = starts.shape[0], starts.long()
    return starts.new_empty(count, length + 1), starts.new_empty(count if rest[-1] else 0, length)


define(
    "sorted_rows(Tensor row, Tensor col, Tensor? num_nodes, Tensor? also) -> (Tensor, Tensor)",
    _sorted_rows,
    lambda row, *_: (some_ids(row), row.new_empty(row.shape, dtype=torch.int64)),
)
define(
    "walks(Tensor offsets, Tensor ends, Tensor starts, int length, float p, float q, Tensor seed, bool with_edges) "
    "-> (Tensor, Tensor)",
    _walks,
    _walks_fake,
)
define("matching(Tensor offsets, Tensor ends, Tensor? weights, Tensor seed) -> Tensor", _matching, some_ids)
