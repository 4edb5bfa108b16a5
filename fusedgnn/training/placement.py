"""Where training takes place. Tasks and the loop go through a `Placement`, so one text serves one process and many."""

from collections.abc import Callable
from copy import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

import fusedgnn
from fusedgnn.distributed.whole import check_graph, checksum
from fusedgnn.training.settings import Settings

T = TypeVar("T")
Model = TypeVar("Model", bound=nn.Module)
CPU = torch.device("cpu")


class Placement:
    """One process that holds all the data. `ShardPlacement` overrides what differs across ranks.

    Attributes:
        data: The data in host memory, as tasks see it.
        device: Where the model and its input go.
    """

    ranks = 1
    is_first = True

    def __init__(self, data: Data, device: torch.device = CPU, budget: int | None = None) -> None:
        check_graph(data)
        self.data, self.device, self._budget = data, device, budget
        self.num_edges: int = data.edge_index.shape[1]

    def checksum(self) -> int:
        return checksum(self.data)

    def check(self, settings: Settings) -> None:
        """Refuses settings that cannot work here."""

    def named(self, key: str) -> str:
        """How an error message refers to this process's tensor."""
        return key

    def once(self, work: Callable[[], T]) -> T:
        """The result of `work`, which one process does for all."""
        return work()

    def total(self, value: Tensor) -> Tensor:
        """The sum over the processes."""
        return value

    def gather(self, rows: Tensor) -> Tensor:
        """All processes' rows."""
        return rows

    def share(self, rows: Tensor) -> Tensor:
        """This process's stretch of rows that all have. `gather` undoes it."""
        return rows

    def own(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Those of the nodes that this process holds, and their rows here."""
        return nodes, nodes

    def holds(self, nodes: Tensor) -> Tensor:
        """Which of the nodes this process holds."""
        return torch.ones_like(nodes, dtype=torch.bool)

    def whole(self) -> Data:
        """The data with all edges and their times. Its features may be only this process's."""
        return self.data

    def own_edges(self, graph: Data) -> Data:
        """The graph with only the edges that end at this process's nodes."""
        return graph

    def random_rows(self, count: int, width: int) -> Tensor:
        """This process's rows of `torch.randn(count, width)`."""
        return torch.randn(count, width)

    def spread_and_mean(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Of each column, over all processes' rows."""
        return torch.std_mean(x, dim=0, correction=0)

    def model_input(self, graph: Data) -> Data:
        """On the device. The reverses of a two-way graph become `reverse_index`, `reverse_weight` and so on."""
        if "edge_is_reverse" in graph:
            graph = copy(graph)
            is_reverse = graph.pop("edge_is_reverse")
            for name in [name for name in ("index", "weight", "attr") if f"edge_{name}" in graph]:
                values, axis = graph[f"edge_{name}"], int(name == "index")
                for prefix, kept in (("edge", ~is_reverse), ("reverse", is_reverse)):
                    graph[f"{prefix}_{name}"] = values.index_select(axis, kept.nonzero()[:, 0])
        return graph.to(self.device)

    def model(self, model: Model) -> Model:
        return model.to(self.device)

    def encode(self, encoder: Any, graph: Data) -> Tensor:
        """The encoder's output for this process's nodes. Under a memory budget, the CPU scores in blocks."""
        if self._budget is not None and self.device == CPU and not encoder.training:
            return fusedgnn.streaming.infer(encoder, None, graph, self._budget)
        if self._budget is None and self.device == CPU and encoder.fuses_dropout(graph):
            return fusedgnn.accelerate(encoder.__call__, exact_dropout=False)(graph)
        return encoder(graph)

    def vectors(self, graph: Data, nodes: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Given an encoder's output: a table that holds the vectors of any nodes, and their rows in it."""
        return nodes, ids.to(self.device)

    def whole_loss(self, model: nn.Module, loss: Tensor) -> float:
        """Completes the gradients after the backward pass, and gives the loss of which this process has a share."""
        return loss.item()
