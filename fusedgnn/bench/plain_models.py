"""Models in plain torch, with no `MessagePassing`, written as research code is."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

RELATIONS = 120
BASES = 20
_HEADS = 4


def _network(*widths: int, between: Callable[[], nn.Module] = nn.SiLU) -> nn.Sequential:
    layers = [module for i in range(len(widths) - 1) for module in (between(), nn.Linear(widths[i], widths[i + 1]))]
    return nn.Sequential(*layers[1:])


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
        query, key, value = self.project(x).view(len(x), 3, _HEADS, -1).unbind(1)
        score = (query[target] * key[source]).sum(-1) / math.sqrt(key.shape[-1])
        peak = score.new_full((len(x), _HEADS), -math.inf)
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
        self.context, self.filter = _network(width, width, 3 * width), nn.Linear(BASES, 3 * width)
        self.centres = nn.Buffer(torch.linspace(0, 5, BASES))

    def parts(self, context: Tensor, vector: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        length = (offset.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        weight = self.filter(torch.exp(-4 * (length - self.centres) ** 2)) * (0.5 * torch.cos(length * 0.3) + 0.5)
        scalar, along, scale = (weight * context).chunk(3, -1)
        return scalar, along[:, None] * (offset / length)[..., None] + scale[:, None] * vector

    def forward(self, x: Tensor, edge_index: Tensor, pos: Tensor, vector: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        j, i = edge_index
        scalars, vectors = self.parts(self.context(x)[j], vector[j], pos[j] - pos[i])
        return x.index_add(0, i, scalars), vector.index_add(0, i, vectors)
