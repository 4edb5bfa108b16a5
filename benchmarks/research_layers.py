"""Layers from research papers, written from their formulas as `MessagePassing` layers in their authors' style.

Run it to time a training step of each beside its stock self.
"""

import copy
import math
import sys
from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.utils import degree, scatter, softmax

import fusedgnn as fg
from fusedgnn.bench.tables import table
from fusedgnn.bench.timing import medians

RELATIONS, RADIAL, HEADS, QUERIES = 11, 20, 4, 4


class PaiNN(pyg.MessagePassing):
    """Schütt, Unke and Gastegger. Scalars and vectors travel in one tensor."""

    def __init__(self, width: int) -> None:
        super().__init__(aggr="add", node_dim=0)
        self.width = width
        self.phi = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 3 * width))
        self.filter = nn.Linear(RADIAL, 3 * width)
        self.register_buffer("frequencies", torch.arange(1, RADIAL + 1) * math.pi / 5)

    def forward(self, x: Tensor, vector: Tensor, pos: Tensor, edge_index: Tensor) -> Any:
        return self.propagate(edge_index, x=self.phi(x), vector=vector, pos=pos)

    def message(self, x_j: Tensor, vector_j: Tensor, pos_i: Tensor, pos_j: Tensor) -> Tensor:
        offset = pos_j - pos_i
        distance = offset.norm(dim=-1, keepdim=True) + 1e-3
        cutoff = 0.5 * (torch.cos(distance * math.pi / 5) + 1) * (distance < 5)
        weights = self.filter(torch.sin(distance * self.frequencies) / distance) * cutoff
        scalar, along_vector, along_edge = torch.split(x_j * weights, self.width, dim=-1)
        vector = vector_j * along_vector.unsqueeze(1) + along_edge.unsqueeze(1) * (offset / distance).unsqueeze(2)
        return torch.cat([scalar.unsqueeze(1), vector], dim=1)


class _Perceptron(nn.Module):
    def __init__(self, inputs: tuple[int, int], outputs: tuple[int, int], is_last: bool = False) -> None:
        super().__init__()
        hidden, self.is_last = max(inputs[1], outputs[1]), is_last
        self.wh, self.wv = nn.Linear(inputs[1], hidden, bias=False), nn.Linear(hidden, outputs[1], bias=False)
        self.ws = nn.Linear(hidden + inputs[0], outputs[0])

    def forward(self, pair: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        s, v = pair
        hidden = self.wh(torch.transpose(v, -1, -2))
        s = self.ws(torch.cat([s, _length(hidden, axis=-2)], -1))
        v = torch.transpose(self.wv(hidden), -1, -2)
        return (s, v) if self.is_last else (F.relu(s), v * torch.sigmoid(_length(v, axis=-1, keepdims=True)))


def _length(x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
    return torch.sqrt(torch.clamp(torch.sum(torch.square(x), axis, keepdims), min=1e-8))


class GVP(pyg.MessagePassing):
    """Jing et al.: three geometric vector perceptrons on each edge."""

    def __init__(self, width: int) -> None:
        super().__init__(aggr="mean")
        dims = (width, width // 4)
        first = _Perceptron((2 * width + RADIAL, 2 * dims[1] + 1), dims)
        self.net = nn.Sequential(first, _Perceptron(dims, dims), _Perceptron(dims, dims, is_last=True))

    def forward(self, x: Tensor, vectors: Tensor, edge_index: Tensor, radial: Tensor, direction: Tensor) -> Any:
        return self.propagate(edge_index, s=x, v=vectors.reshape(len(x), -1), edge_attr=(radial, direction))

    def message(self, s_i: Tensor, v_i: Tensor, s_j: Tensor, v_j: Tensor, edge_attr: Any) -> Tensor:
        v_j, v_i = (v.view(v.shape[0], v.shape[1] // 3, 3) for v in (v_j, v_i))
        s, v = self.net((torch.cat([s_j, edge_attr[0], s_i], dim=-1), torch.cat([v_j, edge_attr[1], v_i], dim=-2)))
        return torch.cat([s, torch.reshape(v, (*v.shape[:-2], 3 * v.shape[-2]))], -1)


class GraphTransformer(pyg.MessagePassing):
    """Dwivedi and Bresson: the edges' features scale each term of the attention scores."""

    def __init__(self, width: int) -> None:
        super().__init__(aggr="add", node_dim=0)
        self.qkv, self.edge = nn.Linear(width, 3 * width), nn.Linear(RADIAL, width)

    def forward(self, x: Tensor, edge_index: Tensor, radial: Tensor) -> Any:
        q, k, v = self.qkv(x).view(len(x), 3, HEADS, -1).unbind(1)
        return self.propagate(edge_index, q=q, k=k, v=v, radial=radial).flatten(1)

    def message(self, q_i: Tensor, k_j: Tensor, v_j: Tensor, radial: Tensor, index: Tensor, size_i: int) -> Tensor:
        score = q_i * k_j / math.sqrt(q_i.size(-1)) * self.edge(radial).view_as(q_i)
        return softmax(score.sum(-1, keepdim=True).clamp(-5, 5), index, num_nodes=size_i) * v_j


class NBFNet(pyg.MessagePassing):
    """Zhu et al., on features of [queries, nodes, width]. The boundary condition is one more message to each node."""

    def __init__(self, width: int, message: str = "distmult", aggregate: str = "pna") -> None:
        super().__init__()
        self.message_kind, self.aggregate_kind = message, aggregate
        self.relation = nn.Linear(width, RELATIONS * width)
        self.linear = nn.Linear((13 if aggregate == "pna" else 2) * width, width)

    def forward(self, states: Tensor, query: Tensor, boundary: Tensor, edge_index: Tensor, edge_type: Tensor) -> Any:
        relation = self.relation(query).view(len(query), RELATIONS, -1)
        weight = states.new_ones(len(edge_type))
        return self.propagate(
            edge_index, input=states, relation=relation, boundary=boundary, edge_type=edge_type, edge_weight=weight
        )

    def message(self, input_j: Tensor, relation: Tensor, boundary: Tensor, edge_type: Tensor) -> Tensor:
        relation_j = relation.index_select(self.node_dim, edge_type)
        if self.message_kind == "rotate":
            (x_re, x_im), (r_re, r_im) = input_j.chunk(2, dim=-1), relation_j.chunk(2, dim=-1)
            message = torch.cat([x_re * r_re - x_im * r_im, x_re * r_im + x_im * r_re], dim=-1)
        else:
            message = input_j + relation_j if self.message_kind == "transe" else input_j * relation_j
        return torch.cat([message, boundary], dim=self.node_dim)

    def aggregate(self, inputs: Tensor, edge_weight: Tensor, index: Tensor, dim_size: int) -> Tensor:
        index = torch.cat([index, torch.arange(dim_size, device=inputs.device)])
        weight = torch.cat([edge_weight, torch.ones(dim_size, device=inputs.device)]).view([1, -1, 1])
        if self.aggregate_kind != "pna":
            return scatter(inputs * weight, index, self.node_dim, dim_size, self.aggregate_kind)
        mean, top, low = (scatter(inputs * weight, index, self.node_dim, dim_size, r) for r in ("mean", "max", "min"))
        std = (scatter(inputs**2 * weight, index, self.node_dim, dim_size, "mean") - mean**2).clamp(min=1e-6).sqrt()
        features = torch.cat([each.unsqueeze(-1) for each in (mean, top, low, std)], dim=-1).flatten(-2)
        scale = degree(index, dim_size, inputs.dtype).unsqueeze(0).unsqueeze(-1).log()
        scale = scale / scale.mean()
        scales = torch.cat([torch.ones_like(scale), scale, 1 / scale.clamp(min=1e-2)], dim=-1)
        return (features.unsqueeze(-1) * scales.unsqueeze(-2)).flatten(-2)

    def update(self, update: Tensor, input: Tensor) -> Tensor:
        return F.relu(self.linear(torch.cat([input, update], dim=-1)))


def towers(width: int) -> nn.Module:
    options = {"deg": torch.tensor([1, 4, 9, 4]), "edge_dim": RADIAL, "towers": 5, "divide_input": True}
    scalers = ["identity", "amplification", "attenuation"]
    return pyg.PNAConv(width // 5 * 5, width // 5 * 5, ["mean", "min", "max", "std"], scalers, **options)


LAYERS: dict[str, Any] = {
    "PaiNN": PaiNN,
    "GVP": GVP,
    "Graph transformer": GraphTransformer,
    "PNA, five towers": towers,
    "NBFNet, sum": lambda width: NBFNet(width, "rotate", "sum"),
    "NBFNet, PNA": NBFNet,
}


def inputs(layer: nn.Module, width: int, nodes: int, edge_index: Tensor, dtype: Any = None) -> dict[str, Tensor]:
    edges = edge_index.shape[1]

    def features(*shape: int, learned: bool = True) -> Tensor:
        return torch.randn(shape, dtype=dtype, requires_grad=learned)

    makers = {
        "x": lambda: features(nodes, getattr(layer, "in_channels", width)),
        "vector": lambda: features(nodes, 3, width),
        "vectors": lambda: features(nodes, width // 4, 3),
        "pos": lambda: features(nodes, 3, learned=False),
        **dict.fromkeys(("radial", "edge_attr"), lambda: features(edges, RADIAL, learned=False)),
        "direction": lambda: features(edges, 1, 3, learned=False),
        **dict.fromkeys(("states", "boundary"), lambda: features(QUERIES, nodes, width)),
        "query": lambda: features(QUERIES, width),
        "edge_type": lambda: torch.randint(RELATIONS, (edges,)),
        "edge_index": lambda: edge_index,
    }
    code = layer.forward.__code__
    return {name: makers[name]() for name in code.co_varnames[1 : code.co_argcount]}


def row(name: str, width: int = 128, nodes: int = 2000, edges: int = 40_000) -> tuple[object, ...]:
    torch.manual_seed(0)
    stock = LAYERS[name](width)
    arguments = inputs(stock, width, nodes, torch.randint(nodes, (2, edges)))
    layers = {"ours": fg.accelerate(copy.deepcopy(stock)), "stock": stock}
    steps = {key: lambda layer=layer: layer(**arguments).square().sum().backward() for key, layer in layers.items()}
    steps["ours"]()
    after, before = (1e3 * seconds for seconds in medians(steps, 1, repeats=3).values())
    return name, width, f"{before:,.0f}", f"{after:,.0f}", f"{before / after:.1f}x"


if __name__ == "__main__":
    print(table(("Layer", "Width", "Stock ms", "Fused ms", "Speed-up"), map(row, sys.argv[1:] or LAYERS)))
