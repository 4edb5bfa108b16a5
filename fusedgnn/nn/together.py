"""The sum of several layers' outputs for one node type, as one aggregation and two products.

Each (target, edge type) pair is a row of one graph. A target's rows then lie side by side, and so do the layers'
weights. On small graphs that saves most of the time, which goes into calls.
"""

from collections.abc import Hashable, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedgnn.capture import stack
from fusedgnn.compat import CHILDREN, has_hooks, is_plain_eager
from fusedgnn.graph import Graph, internal
from fusedgnn.graph.structure import Structure
from fusedgnn.nn.edges import pair
from fusedgnn.nn.modules import is_plain, reducers_of
from fusedgnn.nn.neighbourhood import GraphConv, SAGEConv
from fusedgnn.ops.run import run, signature
from fusedgnn.program import catalogue

JOINABLE = (SAGEConv, GraphConv)
FEWEST = 3  # layers that are worth joining
# For one type. Beyond these, a layer's own cached graph and its choice of the narrower side gain more.
_MOST_EDGES = 1 << 14
_MOST_VALUES = 1 << 18
_MOST_LAYERS = 1 << 12  # so that the joined graph's ids fit 32 bits


class _Member(NamedTuple):
    call: int
    sources: Tensor
    targets: Tensor
    edges: np.ndarray
    neighbours: Any  # the two Linears
    root: Any


def summed(layers: Sequence[Any], calls: Sequence[Sequence[Any]]) -> Tensor:
    """The sum of `layer(x, edge_index)` over the layers and their calls. Those that cannot join run as usual."""
    with stack.suspended():
        outputs, left = _sums_of_groups(layers, calls)
    return reduce(torch.add, outputs + [layers[i](*calls[i]) for i in sorted(left)])


def _sums_of_groups(layers: Sequence[Any], calls: Sequence[Sequence[Any]]) -> tuple[list[Tensor], set[int]]:
    groups: dict[Hashable, list[_Member]] = {}
    if is_plain_eager() and not torch.is_autocast_enabled("cpu") and len(layers) <= _MOST_LAYERS:
        for i, (layer, call) in enumerate(zip(layers, calls, strict=True)):
            if member := _member(i, layer, *call):
                weight, x = member.neighbours.weight, member.sources
                key = (
                    reducers_of(layer.aggr_module),
                    id(member.targets),
                    x.shape[1],
                    x.dtype,
                    weight.shape,
                    weight.dtype,
                )
                groups.setdefault(key, []).append(member)
    outputs, left = [], set(range(len(layers)))
    for members in groups.values():
        if len(members) >= FEWEST and (out := _joined(members, layers[members[0].call])) is not None:
            outputs.append(out)
            left -= {member.call for member in members}
    return outputs, left


def _member(call: int, layer: Any, x: Any, edges: Any) -> _Member | None:
    if type(layer) not in JOINABLE or _is_observed(layer):
        return None
    sources, targets = pair(x)
    if type(edges) is not Tensor or edges.layout is not torch.strided or edges.dtype not in (torch.int64, torch.int32):
        return None
    if not edges.is_cpu or edges.dim() != 2 or edges.shape[0] != 2 or edges.shape[1] > _MOST_EDGES:
        return None
    if not (_is_small(sources) and _is_small(targets)) or targets.shape[0] * sources.shape[1] > _MOST_VALUES:
        return None
    if layer.flow != "source_to_target" or layer._obstacle(sources, targets, edges):
        return None
    parts = vars(layer)[CHILDREN]
    if type(layer) is GraphConv:
        neighbours, root = parts["lin_rel"], parts["lin_root"]
    elif layer.project or layer.normalize:
        return None
    else:
        neighbours, root = parts["lin_l"], parts["lin_r"] if layer.root_weight else None
    if not is_plain(neighbours) or not (root is None or (is_plain(root) and root.bias is None)):
        return None
    return _Member(call, sources, targets, edges.numpy(), neighbours, root)


def _is_observed(layer: Any) -> bool:
    return has_hooks(layer) or "forward" in vars(layer)


def _is_small(x: Any) -> bool:
    is_dense = type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided
    return is_dense and x.is_cpu and x.dim() == 2 and 0 < x.numel() <= _MOST_VALUES


def _joined(members: list[_Member], first: Any) -> Tensor | None:
    """None where the layers' own calls must do it, if only to name an edge that is out of range."""
    reducers, targets = reducers_of(first.aggr_module), members[0].targets
    sources = {id(member.sources): member.sources for member in members}
    graph = _joined_graph(members, sources) if len(reducers) == 1 else None
    if graph is None:
        return None
    program, x = signature(catalogue.spmm, reducers[0], False), torch.cat(list(sources.values()))
    rows = run(program, graph, {"x": x}, private=("x",))[0].view(targets.shape[0], -1)
    weight = torch.cat([member.neighbours.weight for member in members], dim=1)
    biases = [bias for member in members if (bias := member.neighbours.bias) is not None]
    out = torch.nn.functional.linear(rows, weight, reduce(torch.add, biases) if biases else None)
    roots = [member.root.weight for member in members if member.root is not None]
    return torch.addmm(out, targets, reduce(torch.add, roots).t()) if roots else out


def _joined_graph(members: list[_Member], sources: dict[int, Tensor]) -> Graph | None:
    *starts, num_sources = accumulate((x.shape[0] for x in sources.values()), initial=0)
    start_of, num_targets = dict(zip(sources, starts, strict=True)), members[0].targets.shape[0]
    edges = np.concatenate([member.edges for member in members], axis=1, dtype=np.int64)
    facts = [[(each.sources.shape[0], num_targets), (start_of[id(each.sources)], i)] for i, each in enumerate(members)]
    limits, shifts = np.array(facts).transpose(1, 2, 0).repeat([each.edges.shape[1] for each in members], axis=2)
    if np.count_nonzero(edges.view(np.uint64) >= limits.view(np.uint64)):  # which negative ids are too
        return None
    edges[1] *= len(members)
    joined = (edges + shifts).astype(np.int32, order="C")
    return internal.graph(Structure(joined, num_sources, num_targets * len(members)), torch.device("cpu"))
