"""Values that reduce over each target's edges. They take the edges a few at a time, and merge the partial results."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fusedgnn.backends import explain
from fusedgnn.backends.protocol import accumulation_dtype
from fusedgnn.graph import Graph, internal
from fusedgnn.graph.structure import Structure
from fusedgnn.ops import propagate, softmax, spmm
from fusedgnn.streaming.tiles import EDGE_BYTES, Edges, Tiles
from fusedgnn.streaming.values import Value

Loops = Literal["keep", "drop", "renew", "only"]  # "renew" leaves one per node, whose id is -1
Read = Callable[[Value, int, int], Tensor]

_NEUTRAL = {"max": -math.inf, "min": math.inf}
_SHARES = 4  # of a block's targets, of which a partial result covers at most one
_UNFUSED_COPIES = 8  # of a message, where plain torch stands in for a kernel


def _graph(source: np.ndarray, target: np.ndarray, sources: int, targets: int) -> Graph:
    """Past the cache of graphs, which would keep it."""
    edges = np.stack([source, target], dtype=np.int32, casting="same_kind")
    return internal.graph(Structure(edges, sources, targets), torch.device("cpu"))


class Reduction(Value):
    """A subclass says what a few edges give, and may say how to merge that with what the earlier ones gave.

    Attributes:
        edge_bytes: The memory that an edge takes while it is worked on.
    """

    reduce = "sum"

    def __init__(self, index: Tensor, loops: Loops, sources: Sequence[Value], targets: Sequence[Value] = ()) -> None:
        self.index, self.loops, self.sources, self.targets = index, loops, sources, targets
        zero = np.zeros(1, np.int64)
        trial = Edges(zero, zero, zero).where(np.array([index.shape[1] > 0]))
        with explain() as log:
            parts = self.partial(trial, [each.zeros(1) for each in sources], [each.zeros(1) for each in targets], 1)
        super().__init__(parts[0], [*sources, *targets])
        self.edge_bytes = EDGE_BYTES + self.edge_data_bytes()
        if not all(entry.fused for entry in log):
            self.edge_bytes += _UNFUSED_COPIES * max(value.row_bytes for value in (self, *self.inputs))

    def partial(self, edges: Edges, sources: list[Tensor], targets: list[Tensor], rows: int) -> Sequence[Tensor]:
        raise NotImplementedError

    def edge_data_bytes(self) -> int:
        return 0

    def start(self, rows: int) -> list[Tensor]:
        real = accumulation_dtype([self.dtype])
        return [torch.full((rows, *self.item), _NEUTRAL.get(self.reduce, 0.0), dtype=real)]

    def merge(self, state: list[Tensor], rows: Tensor, parts: Sequence[Tensor]) -> None:
        total, part = state[0], parts[0].to(state[0].dtype)
        if self.reduce in ("sum", "mean"):
            total.index_add_(0, rows, part)
            return
        if self.reduce != "last":
            (torch.maximum if self.reduce == "max" else torch.minimum)(part, total.index_select(0, rows), out=part)
        total.index_copy_(0, rows, part)

    @property
    def block_row_bytes(self) -> int:
        """For each row of a block: the inputs, the running result, a partial one, and the copies that merging makes."""
        result = math.prod(self.item) * accumulation_dtype([self.dtype]).itemsize
        sources, targets = (sum(value.row_bytes for value in side) for side in (self.sources, self.targets))
        return sources + targets + result + (targets + 2 * result) // _SHARES + 48

    def block(self, first: int, size: int, nodes: int, tiles: Tiles, at_once: int, read: Read) -> Tensor:
        """The rows of the block that starts at node `first`."""
        rows = min(size, nodes - first)
        state, degrees = self.start(rows), np.zeros(rows, np.int64)
        targets = [read(value, first, first + rows) for value in self.targets]
        for start in [first] if self.loops == "only" else range(0, nodes, size):
            sources: list[Tensor] = []
            for edges in self._pieces(tiles, first, start, size, rows, at_once):
                sources = sources or [read(value, start, min(start + size, nodes)) for value in self.sources]
                counts = np.bincount(edges.target, minlength=rows)
                degrees += counts
                # Only the targets that these edges reach, so that the work follows the edges and not the tiles.
                reached = torch.from_numpy(np.flatnonzero(counts))
                edges = edges._replace(target=(np.cumsum(counts > 0) - 1)[edges.target])
                own = [tensor.index_select(0, reached) for tensor in targets]
                self.merge(state, reached, self.partial(edges, sources, own, len(reached)))
                del own
        degree = torch.from_numpy(degrees).view(-1, *[1] * len(self.item))
        if self.reduce == "mean":
            state[0] /= degree.clamp(min=1)
        elif self.reduce in _NEUTRAL:
            state[0].masked_fill_(degree == 0, 0)
        return state[0].to(self.dtype)

    def _pieces(self, tiles: Tiles, first: int, start: int, size: int, rows: int, at_once: int) -> Iterator[Edges]:
        share = -(-size // _SHARES)
        for edges in tiles.edges(first, start, at_once):
            if start == first and self.loops != "keep":
                edges = edges.where((edges.source == edges.target) == (self.loops == "only"))
            if len(edges.ids) > share:
                share_of = edges.target // share
                yield from (edges.where(share_of == i) for i in np.flatnonzero(np.bincount(share_of)))
            elif len(edges.ids):
                yield edges
        if start == first and self.loops == "renew":
            step = min(at_once, share)
            for node in range(0, rows, step):
                nodes = np.arange(node, min(node + step, rows))
                yield Edges(nodes, nodes, np.full_like(nodes, -1))


class OfNeighbours(Reduction):
    """The sum, mean, max or min of the sources' rows, each times its edge's weight."""

    def __init__(self, index: Tensor, x: Value, reduce: str, weight: Tensor | None, loops: Loops) -> None:
        self.reduce, self._weight = reduce, weight
        super().__init__(index, loops, [x])

    def partial(self, edges: Edges, sources: list[Tensor], targets: list[Tensor], rows: int) -> Sequence[Tensor]:
        weight = None if self._weight is None else self._weight[torch.from_numpy(edges.ids)]
        graph = _graph(edges.source, edges.target, len(sources[0]), rows)
        return [spmm(graph, sources[0], weight, "sum" if self.reduce == "mean" else self.reduce)]


class OfEdges(Reduction):
    """The same of a matrix with a row per edge; or its "last" row, or `fill` for a node without edges."""

    def __init__(self, index: Tensor, data: Tensor, reduce: str, loops: Loops, fill: float = 0.0) -> None:
        self.reduce, self._data, self._fill = reduce, data, fill
        super().__init__(index, loops, [])

    def edge_data_bytes(self) -> int:
        return self.row_bytes

    def start(self, rows: int) -> list[Tensor]:
        return [total.add_(self._fill) for total in super().start(rows)]

    def partial(self, edges: Edges, sources: list[Tensor], targets: list[Tensor], rows: int) -> Sequence[Tensor]:
        if self.reduce == "last":
            ids = np.zeros(rows, np.int64)
            np.maximum.at(ids, edges.target, edges.ids)
            return [self._data[torch.from_numpy(ids[: len(edges.ids)])]]
        graph = _graph(np.arange(len(edges.ids)), edges.target, len(edges.ids), rows)
        data = self._data[torch.from_numpy(edges.ids)]
        return [spmm(graph, data, None, "sum" if self.reduce == "mean" else self.reduce)]


class Attention(Reduction):
    """A softmax-weighted sum. Partial results are weighed against each other by their sums of exponentials.

    Args:
        message: Takes the target's query, the source's key and value, and the edge's own term or None. Returns the
            score, [edges, heads, 1], and the value, [edges, heads, width].
        features: A row per edge, which `project` turns into its term.
        loop_features: The same for each renewed loop.
    """

    def __init__(
        self,
        index: Tensor,
        loops: Loops,
        message: Callable[[Any, Any, Any, Any], tuple[Any, Any]],
        query_key_value: Sequence[Value],
        features: Tensor | None,
        project: Callable[[Tensor], Tensor],
        loop_features: Value | None,
    ) -> None:
        self._message, self._features, self._project = message, features, project
        query, key, value = query_key_value
        sources = [key] if key is value else [key, value]
        super().__init__(index, loops, sources, [query] if loop_features is None else [query, loop_features])

    def edge_data_bytes(self) -> int:
        return 0 if self._features is None else self._features[:1].nbytes + 2 * self.row_bytes

    def start(self, rows: int) -> list[Tensor]:
        (total,) = super().start(rows)
        return [total, torch.full_like(total[..., :1], -math.inf), torch.zeros_like(total[..., :1])]

    def partial(self, edges: Edges, sources: list[Tensor], targets: list[Tensor], rows: int) -> Sequence[Tensor]:
        data = {"query": targets[0], "key": sources[0], "value": sources[-1]}
        if self._features is not None:
            are_loops = (edges.ids[:1] < 0).any()
            data["term"] = self._project(targets[1] if are_loops else self._features[torch.from_numpy(edges.ids)])

        def weigh(query_i: Any, key_j: Any, value_j: Any, term: Any = None) -> tuple[Any, ...]:
            score, value = self._message(query_i, key_j, value_j, term)
            weight = softmax(score)
            return weight * value, score, weight

        graph = _graph(edges.source, edges.target, len(sources[0]), rows)
        return propagate(graph, weigh, ("sum", "max", "max"), **data)

    def merge(self, state: list[Tensor], rows: Tensor, parts: Sequence[Tensor]) -> None:
        total, maximum, mass = (tensor.index_select(0, rows) for tensor in state)
        part, part_maximum, top_weight = (tensor.to(total.dtype) for tensor in parts)
        highest = torch.maximum(maximum, part_maximum)
        # The largest weight is one over the sum of exp(score - maximum).
        part_mass = ((part_maximum - highest).exp() / top_weight).masked_fill_(part_maximum == -math.inf, 0)
        mass = (mass * (maximum - highest).exp()).masked_fill_(maximum == -math.inf, 0) + part_mass
        total.lerp_(part, (part_mass / mass).masked_fill_(mass == 0, 0))
        for tensor, merged in zip(state, (total, highest, mass), strict=True):
            tensor.index_copy_(0, rows, merged)
