"""Training across ranks.

Features, edges and activations stay on their rank. Every rank learns all labels and draws the same random numbers
as a single process, so the split, the made-up features and the initial weights are that process's own.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from fusedgnn.distributed import Shard, ShardGraph, ranks, sum_gradients
from fusedgnn.distributed.model import synchronise
from fusedgnn.distributed.shards import EDGE_KEYS, NODE_KEYS
from fusedgnn.training.execution import kept_randomness, reseed
from fusedgnn.training.placement import Model, Placement, T
from fusedgnn.training.settings import Settings

_ROWS_DRAWN_AT_ONCE = 1 << 15


def _whole_data(shard: Shard) -> dict[str, int]:
    if (shard.part, shard.num_parts) != (ranks.rank(), ranks.size()):
        raise ValueError(f"rank {ranks.rank()} of {ranks.size()} was given shard {shard.part} of {shard.num_parts}")
    return {"the number of nodes": shard.num_nodes, "the number of edges": shard.num_edges, "the CRC": shard.checksum}


class ShardPlacement(Placement):
    """`data` has the whole graph's labels and ids, this rank's features, and the edges that touch its nodes."""

    def __init__(self, shard: Shard, device: torch.device) -> None:
        ranks.agree("data sets", lambda: _whole_data(shard))
        self._shard, self._ids = shard, shard.data.n_id
        self.device, self.num_edges = device, shard.num_edges
        self.ranks, self.is_first = shard.num_parts, shard.part == 0
        self._rows = torch.full((shard.num_nodes,), -1).index_copy_(0, self._ids, torch.arange(len(self._ids)))

        own, outgoing, order = shard.data, shard.outgoing, ranks.gather(self._ids).argsort()
        tensors = {key: ranks.gather(own[key])[order] for key in NODE_KEYS if key != "x" and key in own}
        tensors |= {key: torch.cat([own[key], outgoing[key]]) for key in EDGE_KEYS if key in own}
        edge_index = torch.cat([own.edge_index, outgoing.edge_index], dim=1)
        self.data = Data(x=own.x, edge_index=edge_index, name=shard.name, num_nodes=shard.num_nodes, **tensors)
        if shard.link_split:
            self.data.link_split = {
                part: {key: ranks.gather(stretch) for key, stretch in lists.items()}
                for part, lists in shard.link_split.items()
            }

    def checksum(self) -> int:
        return self._shard.checksum

    def check(self, settings: Settings) -> None:
        if settings.fanout:
            raise ValueError("ranks train on the whole graph: --fanout and --batch-size of nodes cannot serve shards")

    def named(self, key: str) -> str:
        return f"{key} of shard {self._shard.part}"

    def once(self, work: Callable[[], T]) -> T:
        return ranks.on_each(work if self.is_first else lambda: None)[0]  # type: ignore[return-value]

    def total(self, value: Tensor) -> Tensor:
        return ranks.total(value)

    def gather(self, rows: Tensor) -> Tensor:
        return ranks.gather(rows)

    def share(self, rows: Tensor) -> Tensor:
        return rows.tensor_split(self.ranks)[self._shard.part]

    def own(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        rows = self._rows[nodes]
        return nodes[rows >= 0], rows[rows >= 0]

    def holds(self, nodes: Tensor) -> Tensor:
        return self._rows[nodes] >= 0

    def whole(self) -> Data:
        own, whole = self._shard.data, Data(num_nodes=self.data.num_nodes, node_time=self.data.get("node_time"))
        whole.edge_index = ranks.gather(own.edge_index.T).T
        whole.edge_time = ranks.gather(own.edge_time) if "edge_time" in own else None
        return whole

    def own_edges(self, graph: Data) -> Data:
        kept = self.holds(graph.edge_index[1])
        edge_data = {key: graph[key][kept] for key in (*EDGE_KEYS, "edge_is_reverse") if key in graph}
        return Data(edge_index=graph.edge_index[:, kept], num_nodes=graph.num_nodes, n_id=self._ids, **edge_data)

    def random_rows(self, count: int, width: int) -> Tensor:
        assert width % 16 == 0  # torch draws normal values in sixteens, so such stretches join up to the whole
        stretches = self._rows.split(_ROWS_DRAWN_AT_ONCE)
        return torch.cat([torch.randn(len(rows), width)[rows >= 0] for rows in stretches])

    def spread_and_mean(self, x: Tensor) -> tuple[Tensor, Tensor]:
        variance, mean = torch.var_mean(x if len(x) else x.new_zeros(1, x.shape[1]), dim=0, correction=0)
        _, mean, variance = ranks.pooled_moments(len(x), mean, variance)
        return variance.sqrt(), mean

    def model_input(self, graph: Data) -> Data:
        graph = super().model_input(graph)
        for name in [name for name in ("edge_index", "reverse_index") if name in graph]:
            graph[name] = ShardGraph(self._ids, graph[name])
        return graph

    def model(self, model: Model) -> Model:
        return synchronise(super().model(model))

    def encode(self, encoder: nn.Module, graph: Data) -> Tensor:
        """Each rank has dropout masks of its own, and leaves the numbers that all ranks draw alike untouched."""
        with kept_randomness(self.device):
            reseed(self.device, int(torch.randint(1 << 62, ())), self._shard.part)
            return encoder(graph)

    def vectors(self, graph: Data, nodes: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        return graph.edge_index._fetch(nodes, ids)

    def whole_loss(self, model: nn.Module, loss: Tensor) -> float:
        whole = sum_gradients(model, loss)
        assert whole is not None
        return whole.item()
