"""The models: PyG's usual layers, networks on edges as `MessagePassing` layers, and models in plain indexing.

Each is written as its authors would write it. A `forward` names the inputs that it needs, and ignores any others.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric import nn as pyg
from torch_geometric.nn.models.schnet import CFConv, ShiftedSoftplus
from torch_geometric.typing import OptTensor

from fusedgnn.bench.case import HEADS

CLASSES, GAUSSIANS, RELATIONS = 40, 50, 120
_BASES = 20
ATTENDING = {"gat": pyg.GATConv, "gatv2": pyg.GATv2Conv, "transformer": pyg.TransformerConv}


def _network(*widths: int, between: Callable[[], nn.Module] = nn.SiLU) -> nn.Sequential:
    return nn.Sequential(*[module for pair in pairwise(widths) for module in (between(), nn.Linear(*pair))][1:])


class Classifier(nn.Module):
    """Three layers. Attention has `HEADS` heads, and one in the last."""

    def __init__(self, layer: Callable[..., nn.Module], width: int, **options: Any) -> None:
        super().__init__()
        if layer in ATTENDING.values():
            hidden = [layer(width, width // HEADS, heads=HEADS, **options) for _ in range(2)]
        else:
            hidden = [layer(width, width, **options) for _ in range(2)]
        self.layers = nn.ModuleList([*hidden, layer(width, CLASSES, **options)])

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: OptTensor = None, **_: Any) -> Tensor:
        for depth, layer in enumerate(self.layers):
            x = layer(x.relu() if depth else x, edge_index, *([] if edge_attr is None else [edge_attr]))
        return x


def _gin(inputs: int, outputs: int) -> nn.Module:
    return pyg.GINConv(_network(inputs, inputs, outputs, between=nn.ReLU))


class EdgeLayer(pyg.MessagePassing):
    """`first` takes both ends and `extra` more columns. With `split` it runs on each end per node, as by hand."""

    split = False

    def __init__(self, width: int, extra: int = 0, aggr: str = "sum") -> None:
        super().__init__(aggr)
        self.width, self.first = width, nn.Linear(2 * width + extra, width)

    def ends(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not self.split:
            return x, x
        of_target, of_source = self.first.weight[:, : 2 * self.width].chunk(2, 1)
        return x @ of_source.T, nn.functional.linear(x, of_target, self.first.bias)

    def hidden(self, x_i: Tensor, x_j: Tensor, *extra: Tensor) -> Tensor:
        if not self.split:
            return self.first(torch.cat([x_i, x_j, *extra], -1))
        return sum((each @ self.first.weight[:, 2 * self.width :].T for each in extra), x_i + x_j)

    def forward(self, x: Tensor, edge_index: Tensor, **_: Tensor) -> Tensor:
        return self.propagate(edge_index, x=self.ends(x))


class _TwoLayers(EdgeLayer):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.rest = nn.Sequential(nn.SiLU(), nn.Linear(width, width, bias=False), nn.SiLU())

    def message(self, x_i: Tensor, x_j: Tensor) -> Tensor:
        return self.rest(self.hidden(x_i, x_j))


class _EdgeConv(EdgeLayer):
    def __init__(self, width: int) -> None:
        super().__init__(width, aggr="max")
        self.rest = nn.Sequential(nn.ReLU(), *_network(width, width, width, between=nn.ReLU))

    def ends(self, x: Tensor) -> tuple[Tensor, Tensor]:
        source, target = super().ends(x)
        return (source, target - source) if self.split else (x, x)

    def message(self, x_i: Tensor, x_j: Tensor) -> Tensor:
        return self.rest(self.hidden(x_i, x_j if self.split else x_j - x_i))


class _MeshGraphNet(EdgeLayer):
    def __init__(self, width: int) -> None:
        super().__init__(width, extra=width)
        self.rest = nn.Sequential(nn.ReLU(), *_network(width, width, width, between=nn.ReLU), nn.LayerNorm(width))
        self.node = nn.Sequential(*_network(2 * width, width, width, width, between=nn.ReLU), nn.LayerNorm(width))

    def forward(self, x: Tensor, edge_index: Tensor, state: Tensor, **_: Tensor) -> Tensor:  # type: ignore[override]
        state = self.edge_updater(edge_index, x=self.ends(x), state=state)
        return x + self.node(torch.cat([x, self.propagate(edge_index, state=state, size=(len(x), len(x)))], -1))

    def edge_update(self, x_i: Tensor, x_j: Tensor, state: Tensor) -> Tensor:
        return state + self.rest(self.hidden(x_i, x_j, state))

    def message(self, state: Tensor) -> Tensor:
        return state


class _Egnn(EdgeLayer):
    def __init__(self, width: int) -> None:
        super().__init__(width, extra=1, aggr="mean")
        self.rest = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.push = _network(width, width, 1)

    def forward(self, x: Tensor, edge_index: Tensor, pos: Tensor, **_: Tensor) -> Tensor:  # type: ignore[override]
        return self.propagate(edge_index, x=self.ends(x), pos=pos)

    def message(self, x_i: Tensor, x_j: Tensor, pos_i: Tensor, pos_j: Tensor) -> Tensor:
        offset = pos_i - pos_j
        message = self.rest(self.hidden(x_i, x_j, offset.square().sum(-1, keepdim=True)))
        return torch.cat([message, offset * self.push(message)], -1)


class _GateBatchNorm(EdgeLayer):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x: Tensor, edge_index: Tensor, **_: Tensor) -> Tensor:
        return self.propagate(edge_index, x=self.ends(x), value=x if self.split else None)

    def message(self, x_i: Tensor, x_j: Tensor, value_j: OptTensor) -> Tensor:
        # Split by hand, x_j is already projected, so the features are gathered apart.
        return torch.sigmoid(self.norm(self.hidden(x_i, x_j))) * (x_j if value_j is None else value_j)


class _Filtered(CFConv):
    """With the filter network in `message`, where it can be fused."""

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor, edge_attr: Tensor) -> Tensor:
        return self.lin2(self.propagate(edge_index, x=self.lin1(x), length=edge_weight, basis=edge_attr))

    def message(self, x_j: Tensor, length: Tensor, basis: Tensor) -> Tensor:
        return x_j * (self.nn(basis) * (0.5 * (torch.cos(length * math.pi / self.cutoff) + 1)).view(-1, 1))


class _SchNet(nn.Module):
    def __init__(self, width: int, convolution: type[CFConv] = _Filtered) -> None:
        super().__init__()
        network = _network(GAUSSIANS, width, width, between=ShiftedSoftplus)
        self.convolution = convolution(width, width, width, network, cutoff=10.0)

    def forward(self, x: Tensor, edge_index: Tensor, length: Tensor, basis: Tensor, **_: Tensor) -> Tensor:
        return self.convolution(x, edge_index, length, basis)


class _Rgcn(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution = pyg.RGCNConv(width, width, RELATIONS)

    def forward(self, x: Tensor, edge_index: Tensor, edge_type: Tensor, **_: Tensor) -> Tensor:
        return self.convolution(x, edge_index, edge_type)


class MeanConvolution(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.neighbours, self.root = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x: Tensor, edge_index: Tensor, **_: Any) -> Tensor:
        source, target = edge_index
        total = torch.zeros_like(x).index_add_(0, target, x[source])
        degree = x.new_zeros(len(x)).index_add_(0, target, x.new_ones(len(target)))
        return functional.relu(self.neighbours(total / degree.clamp(min=1)[:, None]) + self.root(x))


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 3 * width)

    def forward(self, x: Tensor, edge_index: Tensor, **_: Any) -> Tensor:
        source, target = edge_index[0], edge_index[1]
        query, key, value = self.project(x).view(len(x), 3, HEADS, -1).unbind(1)
        score = (query[target] * key[source]).sum(-1) / math.sqrt(key.shape[-1])
        peak = score.new_full((len(x), HEADS), -math.inf)
        peak.scatter_reduce_(0, target[:, None].expand_as(score), score.detach(), "amax")
        weight = (score - peak[target]).exp()
        mass = torch.zeros_like(peak).index_add_(0, target, weight)
        weight = weight / mass[target]
        return torch.zeros_like(value).index_add_(0, target, weight[..., None] * value[source]).flatten(1)


class RotatE(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.phase = nn.Embedding(RELATIONS, width // 2)

    def forward(self, x: Tensor, pairs: Tensor, relation: Tensor, **_: Any) -> Tensor:
        head_re, head_im = x[pairs[0]].chunk(2, -1)
        tail_re, tail_im = x[pairs[1]].chunk(2, -1)
        phase = self.phase(relation)
        re = head_re * phase.cos() - head_im * phase.sin() - tail_re
        im = head_re * phase.sin() + head_im * phase.cos() - tail_im
        return 12 - torch.stack([re, im], -1).norm(dim=-1).sum(-1)


class LinkDecoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, width)

    def forward(self, x: Tensor, pairs: Tensor, **_: Any) -> Tensor:
        z = self.project(x)
        return (z[pairs[0]] * z[pairs[1]]).sum(-1)


class MeshGraphNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.edge = nn.Sequential(_network(3 * width, width, width, width, between=nn.ReLU), nn.LayerNorm(width))
        self.node = nn.Sequential(_network(2 * width, width, width, width, between=nn.ReLU), nn.LayerNorm(width))

    def forward(self, x: Tensor, edge_index: Tensor, state: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        senders, receivers = edge_index
        state = state + self.edge(torch.cat([x[receivers], x[senders], state], -1))
        received = torch.zeros_like(x).index_add_(0, receivers, state)
        return x + self.node(torch.cat([x, received], -1)), state


class Egnn(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.edge = nn.Sequential(_network(2 * width + 1, width, width), nn.SiLU())
        self.push, self.node = _network(width, width, 1), _network(2 * width, width, width)

    def forward(self, x: Tensor, edge_index: Tensor, pos: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        col, row = edge_index
        offset = pos[row] - pos[col]
        message = self.edge(torch.cat([x[row], x[col], offset.square().sum(1, keepdim=True)], 1))
        pos = pos + self._sum(offset * self.push(message), row, len(x)) / 100
        return x + self.node(torch.cat([x, self._sum(message, row, len(x))], 1)), pos

    def _sum(self, data: Tensor, segments: Tensor, count: int) -> Tensor:
        result = data.new_full((count, data.size(1)), 0)
        result.scatter_add_(0, segments.unsqueeze(-1).expand(-1, data.size(1)), data)
        return result


class Painn(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.context, self.filter = _network(width, width, 3 * width), nn.Linear(_BASES, 3 * width)
        self.centres = nn.Buffer(torch.linspace(0, 5, _BASES))

    def forward(self, x: Tensor, edge_index: Tensor, pos: Tensor, vector: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        j, i = edge_index
        offset = pos[j] - pos[i]
        length = (offset.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        weight = self.filter(torch.exp(-4 * (length - self.centres) ** 2)) * (0.5 * torch.cos(length * 0.3) + 0.5)
        scalars, along, scale = (weight * self.context(x)[j]).chunk(3, -1)
        vectors = along[:, None] * (offset / length)[..., None] + scale[:, None] * vector[j]
        return x.index_add(0, i, scalars), vector.index_add(0, i, vectors)


class _SchNetWithForces(nn.Module):
    """PyG's own model, on the given edges in place of a radius search."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.network = pyg.SchNet(width, width, num_interactions=3, readout="mean")
        del self.network.interaction_graph

    def forward(self, edge_index: Tensor, pos: Tensor, kind: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        row, col = edge_index
        self.network.interaction_graph = lambda pos, batch: (edge_index, (pos[row] - pos[col]).norm(dim=-1))
        energy = self.network(kind, pos)
        return energy, -torch.autograd.grad(energy.sum(), pos, create_graph=True)[0]


Models = dict[str, Callable[..., nn.Module]]
"""Each is built from its width."""

LAYERS: Models = {
    "gcn": partial(Classifier, pyg.GCNConv),
    "sage-mean": partial(Classifier, pyg.SAGEConv),
    "sage-max": partial(Classifier, pyg.SAGEConv, aggr="max"),
    "graphconv": partial(Classifier, pyg.GraphConv),
    "gin": partial(Classifier, _gin),
    **{name: partial(Classifier, layer) for name, layer in ATTENDING.items()},
}
EDGES: Models = {
    "two-layers": _TwoLayers,
    "edgeconv": _EdgeConv,
    "meshgraphnet": _MeshGraphNet,
    "egnn": _Egnn,
    "egnn-forces": _Egnn,
    "schnet": _SchNet,
    "schnet-pyg": partial(_SchNet, convolution=CFConv),
    "gate-batchnorm": _GateBatchNorm,
    "rgcn": _Rgcn,
}
PLAIN: Models = {
    "mean": MeanConvolution,
    "attention": Attention,
    "rotate": RotatE,
    "link-decoder": LinkDecoder,
    "meshgraphnet": MeshGraphNet,
    "egnn": Egnn,
    "painn": Painn,
    "schnet-forces": _SchNetWithForces,
}
FAMILIES = {"layers": LAYERS, "edges": EDGES, "plain": PLAIN}
