"""PyG's modules that build a graph from positions, on our searches where PyG has no package for its own."""

from collections.abc import Callable
from typing import Any

import torch_geometric.nn as pyg
import torch_geometric.typing
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn.models import schnet

from fusedgnn.nn import traced
from fusedgnn.nn.layer import change_class, unlisted
from fusedgnn.sampling import knn, radius_graph

# PyG copies this module's public names into the code that it generates for a layer.
__all__ = ["DynamicEdgeConv", "attach", "detach"]

_WAS_STOCK = "_fusedgnn_was_stock"


class DynamicEdgeConv(unlisted(pyg.DynamicEdgeConv)):  # type: ignore[misc]
    """PyG's `DynamicEdgeConv`, which cannot even be constructed without pyg-lib or torch-cluster."""

    def __init__(
        self, nn: Callable[[Tensor], Tensor], k: int, aggr: str = "max", num_workers: int = 1, **kwargs: Any
    ) -> None:
        pyg.MessagePassing.__init__(self, aggr=aggr, flow="source_to_target", **kwargs)
        self.nn, self.k, self.num_workers = nn, k, num_workers
        self.reset_parameters()
        traced.attach(self)

    def forward(self, x: Any, batch: Any = None) -> Tensor:
        pair = (x, x) if isinstance(x, Tensor) else x
        if pair[0].dim() != 2:
            raise ValueError("Static graphs not supported in DynamicEdgeConv")
        batches = batch if isinstance(batch, tuple) else (batch, batch)
        edge_index = knn(pair[0], pair[1], self.k, batches[0], batches[1]).flip(0)
        # propagate_type: (x: PairTensor)
        return self.propagate(edge_index, x=pair)


class RadiusInteractionGraph(schnet.RadiusInteractionGraph):
    def forward(self, pos: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
        edge_index = radius_graph(pos, self.cutoff, batch, max_num_neighbors=self.max_num_neighbors)
        return edge_index, (pos[edge_index[0]] - pos[edge_index[1]]).norm(dim=-1)


_OURS: dict[type, type] = {pyg.DynamicEdgeConv: DynamicEdgeConv, schnet.RadiusInteractionGraph: RadiusInteractionGraph}
_STOCK = {ours: stock for stock, ours in _OURS.items()}


def attach(module: Module) -> None:
    """PyG's own search stays if it has one: beyond `max_num_neighbors`, it keeps other neighbours than ours."""
    flags = vars(torch_geometric.typing)
    if type(module) in _OURS and not flags.get("WITH_RADIUS", flags.get("WITH_TORCH_CLUSTER")):
        _become(module, _OURS[type(module)])
        vars(module)[_WAS_STOCK] = True


def detach(module: Module) -> None:
    if vars(module).pop(_WAS_STOCK, False):
        _become(module, _STOCK[type(module)])


def _become(module: Module, cls: type) -> None:
    if isinstance(module, pyg.MessagePassing):
        change_class(module, cls)
    else:
        module.__class__ = cls
