"""The networks. They take their layers from a namespace, so stock and fused models differ in nothing else."""

from itertools import pairwise
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torch_geometric.nn
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import BatchNorm
from torch_geometric.utils import scatter

import fusedgnn
from fusedgnn.capture import stack
from fusedgnn.capture.options import OPTIONS, Options
from fusedgnn.ops.run import run, signature
from fusedgnn.program import catalogue
from fusedgnn.tape.costs import FEWEST_PER_NODE
from fusedgnn.training.features import edge_data_of, is_mostly_zero
from fusedgnn.training.settings import Settings

_LAYER_CLASSES = {
    "gcn": "GCNConv",
    "sage": "SAGEConv",
    "graphconv": "GraphConv",
    "gin": "GINConv",
    "gat": "GATConv",
    "gatv2": "GATv2Conv",
    "transformer": "TransformerConv",
}
_DRAWS = 1 << 16
_MANY = 1 << 16  # values; fewer do not repay setting up a generator


class Dropout(nn.Dropout):
    """Draws 16 bits for each value of a large tensor on the CPU, where torch's draws outweigh the rest of a step.

    In an accelerated call it leaves a still larger one to the kernel, which also does the norm and the ReLU before it.
    """

    def forward(self, input: Tensor) -> Tensor:
        dropped, watcher = round(self.p * _DRAWS), None if torch.compiler.is_compiling() else stack.active()
        if watcher and input.is_cpu and input.numel() >= FEWEST_PER_NODE and watcher.recorder.kernels.serves_nodes():
            return super().forward(input)
        if not (self.training and input.is_cpu and input.numel() >= _MANY and 0 < dropped < _DRAWS):
            return super().forward(input)
        bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-input.numel() // 4))
        kept = torch.from_numpy(bits.view(np.uint16)[: input.numel()] >= dropped).view(input.shape)
        return input * kept.view(torch.uint8).to(input.dtype).mul_(_DRAWS / (_DRAWS - dropped))


class NonzeroDropout(nn.Module):
    """Dropout that draws random numbers for the non-zero entries only, for constant, mostly-zero input.

    A draw for every entry of a bag-of-words matrix costs more than the rest of the epoch. The positions and the
    output buffer are kept while the same tensor comes back, so each result lasts only until the next call.
    """

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.probability = probability
        self._input: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.probability == 0:
            return x
        if x is not self._input:
            self._input, self._output = x, x.new_zeros(x.shape)
            self._positions = x.flatten().nonzero().flatten()
            self._values = x.take(self._positions)
        return self._output.put_(self._positions, F.dropout(self._values, self.probability))


def _perceptron(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def _normalisation(kind: str, width: int) -> nn.Module:
    if kind == "batch":
        return BatchNorm(width, allow_single_element=True)
    return nn.LayerNorm(width) if kind == "layer" else nn.Identity()


def _convolution(
    layers: ModuleType, settings: Settings, inputs: int, outputs: int, edge_dim: int | None, is_reverse: bool = False
) -> nn.Module:
    layer = getattr(layers, _LAYER_CLASSES[settings.model])
    options: dict[str, Any] = {"root_weight": False} if is_reverse and settings.model == "sage" else {}
    if settings.aggr:
        options["aggr"] = list(settings.aggr) if len(settings.aggr) > 1 else settings.aggr[0]
    if settings.model == "gin":
        return layer(_perceptron(inputs, settings.hidden, outputs), **options)
    if settings.heads:
        heads = settings.heads if outputs == settings.hidden else 1  # class scores come from one head
        conv = layer(inputs, outputs // heads, heads=heads, dropout=settings.attention_dropout, edge_dim=edge_dim)
        vars(conv)[OPTIONS] = Options(exact_dropout=settings.exact_dropout)
        return conv
    return layer(inputs, outputs, **options)


class NodeEncoder(nn.Module):
    """Dropout and a convolution, repeated, with normalisation and ReLU between them: one vector per node.

    With `residual`, each layer's input is added to its output, through a linear map where the widths differ.
    With `two_way`, a second convolution reads the reversed edges. A learned embedding goes in front of any `x`.
    """

    def __init__(self, layers: ModuleType, settings: Settings, graph: Data, outputs: int) -> None:
        super().__init__()
        x, is_learned = graph.x, graph.get("is_learned", graph.x is None)
        self.embedding = None
        if is_learned:
            self.embedding = nn.Parameter(nn.init.xavier_uniform_(torch.empty(graph.num_nodes, settings.hidden)))
        self.dropout = Dropout(settings.dropout)
        self.hidden, self.may_fuse_dropout = settings.hidden, layers is fusedgnn.nn and not settings.exact_dropout
        self.input_dropout: nn.Module = self.dropout
        if not is_learned and is_mostly_zero(x):
            self.input_dropout = NonzeroDropout(settings.dropout)
        elif not is_learned and settings.aggregates and settings.features != "random":
            self.input_dropout = nn.Identity()  # a single count or amount may decide the label

        edge_dim = None if graph.edge_attr is None else graph.edge_attr.shape[1]
        first = (settings.hidden if is_learned else 0) + (0 if x is None else x.shape[1])
        widths = [first, *[settings.hidden] * (settings.layers - 1), outputs]
        self.convs = nn.ModuleList(_convolution(layers, settings, a, b, edge_dim) for a, b in pairwise(widths))
        self.reverse_convs = nn.ModuleList(
            _convolution(layers, settings, a, b, edge_dim, True) for a, b in pairwise(widths) if settings.two_way
        )
        self.norms = nn.ModuleList(_normalisation(settings.norm, width) for width in widths[1:-1])
        self.skips = nn.ModuleList(
            nn.Identity() if a == b else nn.Linear(a, b, bias=False) for a, b in pairwise(widths) if settings.residual
        )

    def fuses_dropout(self, graph: Data) -> bool:
        return self.may_fuse_dropout and self.training and graph.num_nodes * self.hidden >= FEWEST_PER_NODE

    def lasso(self, aggregates: int) -> Tensor:
        """GraphSAGE's group lasso, over each input from neighbours and each of a node's own last `aggregates`."""
        convs: list[Any] = [*self.convs, *self.reverse_convs]
        own = torch.cat([convs[0].lin_r.weight, *(self.skips[0].parameters() if self.skips else ())])[:, -aggregates:]
        return torch.cat([weight.norm(dim=0) for weight in (own, *(conv.lin_l.weight for conv in convs))]).sum()

    def forward(self, graph: Data) -> Tensor:
        x = graph.x
        if self.embedding is not None:
            learned = self.embedding.index_select(0, graph.n_id) if "n_id" in graph else self.embedding
            x = learned if x is None else torch.cat([learned, x], dim=1)
        edge_data = edge_data_of(graph)
        for index, conv in enumerate(self.convs):
            inputs = self.dropout(self.norms[index - 1](x).relu()) if index else self.input_dropout(x)
            x = conv(inputs, graph.edge_index, **edge_data)
            if self.reverse_convs:
                x = x + self.reverse_convs[index](inputs, graph.reverse_index, **edge_data_of(graph, "reverse"))
            if self.skips:
                x = x + self.skips[index](inputs)
        return x


class GraphPredictor(nn.Module):
    """Pools the node vectors of each graph and passes the result through a perceptron."""

    def __init__(self, layers: ModuleType, settings: Settings, graphs: Data, outputs: int) -> None:
        super().__init__()
        self.pool = settings.pool
        self.encoder = NodeEncoder(layers, settings, graphs, settings.hidden)
        self.norm = _normalisation(settings.norm, settings.hidden)
        self.head = _perceptron(settings.hidden, settings.hidden, outputs)

    def forward(self, graphs: Data) -> Tensor:
        nodes = self.norm(self.encoder(graphs)).relu()
        return self.head(scatter(nodes, graphs.batch, dim_size=graphs.num_graphs, reduce=self.pool))


class LinkPredictor(nn.Module):
    """Scores a pair of nodes with a perceptron on the product of their vectors."""

    def __init__(self, layers: ModuleType, settings: Settings, graph: Data) -> None:
        super().__init__()
        self.encoder = NodeEncoder(layers, settings, graph, settings.hidden)
        self.head = _perceptron(settings.hidden, settings.hidden, 1)

    def score(self, nodes: Tensor, pairs: Tensor) -> Tensor:
        # Unlike that of nodes[index], the gradient of index_select is summed in a fixed order.
        return self.head(nodes.index_select(0, pairs[:, 0]) * nodes.index_select(0, pairs[:, 1])).flatten()

    def score_all(self, sources: Tensor, targets: Tensor) -> Tensor:
        """[sources, targets]. On the way it holds `--hidden` values for each pair, twice over."""
        return self.head(sources[:, None] * targets)[..., 0]


class LightGCN(nn.Module):
    """He et al. 2020: the mean of learned embeddings and of their repeated, normalised sums over neighbours."""

    def __init__(self, layers: ModuleType, settings: Settings, num_nodes: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.1 * torch.randn(num_nodes, settings.hidden))
        self.rounds = settings.layers
        self.stock = layers.LGConv(normalize=False) if layers is torch_geometric.nn else None

    def forward(self, graph: Data) -> Tensor:
        """`graph` has each edge in both directions."""
        program, weight = signature(catalogue.spmm, "sum", True), graph.edge_weight
        edges: Any = fusedgnn.Graph.from_edge_index(graph.edge_index, graph.num_nodes) if self.stock is None else None
        x: Tensor = self.embedding
        total = x
        for _ in range(self.rounds):
            if self.stock is None:
                (x,) = run(program, edges, {"x": x, "weight": weight}, private=("weight",))
            else:
                x = self.stock(x, graph.edge_index, weight)
            total = total + x
        return total / (self.rounds + 1)

    @staticmethod
    def graph_of(pairs: Tensor, num_nodes: int) -> Data:
        edge_index = torch.cat([pairs.T, pairs.T.flip(0)], dim=1)
        weights = edge_index[0].bincount(minlength=num_nodes).float().rsqrt()[edge_index].prod(0)
        return Data(edge_index=edge_index, edge_weight=weights, num_nodes=num_nodes)

    @staticmethod
    def score_all(sources: Tensor, targets: Tensor) -> Tensor:
        return sources @ targets.T


class _OwnRow(nn.Linear):
    def forward(self, input: Tensor, *graph: object, **edge_data: object) -> Tensor:
        return super().forward(input)


WITHOUT_THE_GRAPH: Any = SimpleNamespace(GCNConv=_OwnRow)
"""Layers that make a GCN a perceptron of the same size."""
