"""Twelve layers from public research code, rewritten from their formulas with their authors' gathers and scatters.

They were chosen before any was run, and are not adapted to what fuses. An argument gives a smaller number of edges.
"""

import contextlib
import io
import math
import sys
from itertools import pairwise

import torch
import torch.nn.functional as F
from common import located
from torch import nn
from torch_geometric.nn import InstanceNorm, MessagePassing, SAGEConv
from torch_geometric.utils import degree, scatter, softmax

import fusedgnn as fg
from fusedgnn.bench.tables import table

WIDTH, RELATIONS, QUERIES = 64, 16, 8


def mlp(*widths, activation=nn.ReLU, last=False):
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), activation())]
    return nn.Sequential(*(layers if last else layers[:-1]))


def weight(*shape):
    return nn.Parameter(nn.init.xavier_uniform_(torch.empty(shape)))


class CGCNN(nn.Module):
    """Crystal Graph Convolutional Neural Networks (Xie and Grossman, 2018). Every atom has M neighbours."""

    def __init__(self, d):
        super().__init__()
        self.linear = nn.Linear(2 * d + 16, 2 * d)
        self.bond_norm, self.atom_norm = nn.BatchNorm1d(2 * d), nn.BatchNorm1d(d)

    def forward(self, x, bonds, neighbours):
        (n, m), d = neighbours.shape, x.size(1)
        z = self.linear(torch.cat([x.unsqueeze(1).expand(n, m, d), x[neighbours, :], bonds], dim=2))
        gate, core = self.bond_norm(z.view(-1, 2 * d)).view(n, m, 2 * d).chunk(2, dim=2)
        return F.softplus(x + self.atom_norm(torch.sum(torch.sigmoid(gate) * F.softplus(core), dim=1)))


class Roost(nn.Module):
    """Predicting materials properties without crystal structure (Goodall and Lee, 2020)."""

    def __init__(self, d, heads=2):
        super().__init__()
        self.gates = nn.ModuleList(mlp(2 * d, d, 1, activation=nn.LeakyReLU) for _ in range(heads))
        self.values = nn.ModuleList(mlp(2 * d, d, d, activation=nn.LeakyReLU) for _ in range(heads))
        self.powers = nn.ParameterList(torch.randn(1) for _ in range(heads))

    def forward(self, x, fractions, edge_index):
        own, other = edge_index
        share, pair = fractions[other, :], torch.cat([x[own, :], x[other, :]], dim=1)
        heads = []
        for gate, value, power in zip(self.gates, self.values, self.powers, strict=True):
            a = gate(pair)
            a = a - scatter(a, own, dim=0, reduce="max")[own]
            a = (share**power) * a.exp()
            a = a / (scatter(a, own, dim=0)[own] + 1e-10)
            heads.append(scatter(a * value(pair), own, dim=0, dim_size=x.size(0)))
        return torch.stack(heads).mean(dim=0) + x


class BSMS(nn.Module):
    """Bi-Stride Multi-Scale GNN (Cao et al., 2023): the transition down a level and up again, on a batch of fields."""

    def __init__(self, d):
        super().__init__()
        self.coarse = mlp(d, d, d)

    @torch.no_grad()
    def contributions(self, mass, g):
        sent = (mass.squeeze(-1) / degree(g[0], mass.shape[0], torch.float))[g[0]]
        return sent / (scatter(sent, g[1], dim=-1, dim_size=mass.shape[0]) + 1e-12)[g[1]]

    def move(self, h, start, end, share):
        moved = h[:, start]
        moved *= share.unsqueeze(-1)
        return scatter(moved, end, dim=-2, dim_size=h.shape[-2])

    def forward(self, fields, fractions, edge_index):
        i, j, share = edge_index[0], edge_index[1], self.contributions(fractions, edge_index)
        return self.move(self.coarse(self.move(fields, i, j, share)), j, i, share)


class Swish(nn.Module):
    beta = 1

    def forward(self, x):
        return x * torch.sigmoid(self.beta * x)


class MPPDE(MessagePassing):
    """Message Passing Neural PDE Solvers (Brandstetter et al., 2022)."""

    def __init__(self, d):
        super().__init__(node_dim=-2, aggr="mean")
        self.phi = mlp(2 * d + 25 + 3 + 1, d, d, activation=Swish, last=True)
        self.psi = mlp(2 * d + 1, d, d, activation=Swish, last=True)
        self.norm = InstanceNorm(d)

    def forward(self, x, history, pos, fractions, edge_index):
        return self.norm(self.propagate(edge_index, x=x, u=history, pos=pos, theta=fractions))

    def message(self, x_i, x_j, u_i, u_j, pos_i, pos_j, theta_i):
        return self.phi(torch.cat((x_i, x_j, u_i - u_j, pos_i - pos_j, theta_i), dim=-1))

    def update(self, mean, x, theta):
        return x + self.psi(torch.cat((x, mean, theta), dim=-1))


class GRAND(nn.Module):
    """GRAND: Graph Neural Diffusion (Chamberlain et al., 2021), with additive attention."""

    def __init__(self, d, heads=2):
        super().__init__()
        self.heads, self.w, self.a = heads, weight(d, d), weight(2 * d // heads, 1, 1)
        self.rate = nn.Parameter(torch.tensor(0.0))

    def spmm(self, index, value, matrix):
        """The steps of torch-sparse's function."""
        return scatter(matrix.index_select(-2, index[1]) * value.unsqueeze(-1), index[0], -2, matrix.size(-2))

    def forward(self, x, edge_index):
        h = torch.mm(x, self.w).view(-1, self.heads, x.size(1) // self.heads).transpose(1, 2)
        ends = torch.cat((h[edge_index[0, :], :, :], h[edge_index[1, :], :, :]), dim=1).transpose(0, 1).to(x.device)
        attention = softmax(F.leaky_relu(torch.sum(self.a * ends, dim=0), 0.2).to(x.device), edge_index[0])
        spread = torch.stack([self.spmm(edge_index, attention[:, k], x) for k in range(self.heads)], dim=0)
        return torch.sigmoid(self.rate) * (torch.mean(spread, dim=0) - x)


class REDGNN(nn.Module):
    """Knowledge Graph Reasoning with Relational Digraph (Zhang and Yao, 2022). A fact is a row of a table."""

    def __init__(self, d, attention=5):
        super().__init__()
        self.relations = nn.Embedding(RELATIONS + 1, d)
        self.of_subject, self.of_relation = nn.Linear(d, attention, bias=False), nn.Linear(d, attention, bias=False)
        self.of_query, self.score, self.out = nn.Linear(d, attention), nn.Linear(attention, 1), nn.Linear(d, d, False)

    def forward(self, x, queries, facts):
        subject, relation, query = x[facts[:, 1]], self.relations(facts[:, 2]), self.relations(queries)[facts[:, 0]]
        hidden = nn.ReLU()(self.of_subject(subject) + self.of_relation(relation) + self.of_query(query))
        message = torch.sigmoid(self.score(hidden)) * (subject + relation)
        return self.out(scatter(message, index=facts[:, 3], dim=0, dim_size=x.size(0), reduce="sum"))


class CompGCN(MessagePassing):
    """Composition-based Multi-Relational GCN (Vashishth et al., 2020), composing by multiplication."""

    def __init__(self, d):
        super().__init__(aggr="add", flow="target_to_source")
        self.relations, self.norm = weight(RELATIONS + 2, d), nn.BatchNorm1d(d)
        self.w_in, self.w_out, self.w_loop = weight(d, d), weight(d, d), weight(d, d)

    def scale(self, index, n):
        row, col = index
        ones = torch.ones_like(row).float()
        root = scatter(ones, row, dim=0, dim_size=n).pow(-0.5)
        root[root == float("inf")] = 0
        return root[row] * ones * root[col]

    def forward(self, x, edge_index, edge_type):
        n, half = x.size(0), edge_index.size(1) // 2
        loops, loop_type = torch.stack([torch.arange(n), torch.arange(n)]), torch.full((n,), RELATIONS + 1)
        total = self.propagate(loops, x=x, kind=loop_type, table=self.relations, scale=None, mode="loop")
        for mode, part in ("in", slice(half)), ("out", slice(half, None)):
            index, kind = edge_index[:, part], edge_type[part]
            scale = self.scale(index, n)
            total = total + self.propagate(index, x=x, kind=kind, table=self.relations, scale=scale, mode=mode)
        return torch.tanh(self.norm(total * (1 / 3)))

    def message(self, x_j, kind, table, scale, mode):
        composed = torch.mm(x_j * torch.index_select(table, 0, kind), getattr(self, f"w_{mode}"))
        return composed if scale is None else composed * scale.view(-1, 1)


class KGIN(nn.Module):
    """Learning Intents behind Interactions with Knowledge Graph for Recommendation (Wang et al., 2021): entities."""

    def __init__(self, d):
        super().__init__()
        self.relations = weight(RELATIONS, d)

    def forward(self, x, edge_index, edge_type):
        head, tail = edge_index
        paths = x[tail] * self.relations[edge_type - 1]
        return torch.add(x, F.normalize(scatter(src=paths, index=head, dim_size=x.shape[0], dim=0, reduce="mean")))


class KGRec(nn.Module):
    """Knowledge Graph Self-Supervised Rationalization for Recommendation (Yang et al., 2023)."""

    def __init__(self, d, heads=2):
        super().__init__()
        self.heads, self.size, self.relations, self.w = heads, d // heads, weight(RELATIONS, d), weight(d, d)

    def forward(self, x, edge_index, edge_type):
        (head, tail), split = edge_index, (-1, self.heads, self.size)
        q = (x[head] @ self.w).view(split)
        k = (x[tail] @ self.w).view(split) * self.relations[edge_type - 1].view(split)
        rationale = softmax((q * k).sum(dim=-1) / math.sqrt(self.size), head)
        weighted = (x[tail] * self.relations[edge_type - 1]).view(split) * rationale.view(-1, self.heads, 1)
        return scatter(src=weighted.view(-1, self.heads * self.size), index=head, dim_size=x.shape[0], dim=0)


class GradientGating(nn.Module):
    """Gradient Gating for Deep Multi-Rate Learning on Graphs (Rusch et al., 2023)."""

    def __init__(self, d, p=2.5):
        super().__init__()
        self.p, self.conv, self.rates = p, SAGEConv(d, d), SAGEConv(d, d)

    def forward(self, x, edge_index):
        h = torch.relu(self.rates(x, edge_index))
        slopes = (torch.abs(h[edge_index[0]] - h[edge_index[1]]) ** self.p).squeeze(-1)
        tau = torch.tanh(scatter(slopes, edge_index[0], 0, dim_size=x.size(0), reduce="mean"))
        return (1 - tau) * x + tau * torch.relu(self.conv(x, edge_index))


class GatedGCN(MessagePassing):
    """Residual Gated Graph ConvNets (Bresson and Laurent, 2017) as in GraphGPS: it updates the edges too."""

    def __init__(self, d):
        super().__init__()
        self.own, self.value, self.edge, self.target, self.source = (nn.Linear(d, d) for _ in range(5))
        self.node_norm, self.edge_norm = nn.BatchNorm1d(d), nn.BatchNorm1d(d)

    def forward(self, x, edge_attr, edge_index):
        h, e = self.propagate(
            edge_index, own=self.own(x), v=self.value(x), t=self.target(x), s=self.source(x), e=self.edge(edge_attr)
        )
        return x + F.relu(self.node_norm(h)), edge_attr + F.relu(self.edge_norm(e))

    def message(self, t_i, s_j, e):
        self.logits = t_i + s_j + e
        return torch.sigmoid(self.logits)

    def aggregate(self, gate, index, v_j, v):
        return scatter(gate * v_j, index, 0, v.shape[0], "sum") / (scatter(gate, index, 0, v.shape[0], "sum") + 1e-6)

    def update(self, mean, own):
        logits = self.logits
        del self.logits
        return own + mean, logits


class PointGNN(nn.Module):
    """Point-GNN: Graph Neural Network for 3D Object Detection (Shi and Rajkumar, 2020), from TensorFlow."""

    def __init__(self, d):
        super().__init__()
        self.offset, self.f, self.g = mlp(d, d, 3), mlp(d + 3, d, d, last=True), mlp(d, d, d)

    def forward(self, x, pos, pairs):
        relative = pos[pairs[:, 0]] - (pos + self.offset(x))[pairs[:, 1]]
        features = self.f(torch.cat([x[pairs[:, 0]], relative], dim=-1))
        return self.g(scatter(features, pairs[:, 1], dim=0, dim_size=x.shape[0], reduce="max")) + x


LAYERS = CGCNN, Roost, BSMS, MPPDE, GRAND, REDGNN, CompGCN, KGIN, KGRec, GradientGating, GatedGCN, PointGNN


def inputs(layer, nodes, edge_index):
    """The arguments that the layer's `forward` names."""
    edges, (source, target) = edge_index.size(1), edge_index
    each = max(edges // nodes, 1)
    edge_type = torch.randint(1, RELATIONS + 1, (edges,))
    known = {
        "x": torch.randn(nodes, WIDTH, requires_grad=True),
        "fields": torch.randn(2, nodes, WIDTH, requires_grad=True),
        "history": torch.randn(nodes, 25),
        "pos": torch.randn(nodes, 3),
        "fractions": torch.rand(nodes, 1) + 0.1,
        "edge_index": edge_index,
        "pairs": edge_index.t().contiguous(),
        "edge_type": edge_type,
        "edge_attr": torch.randn(edges, WIDTH, requires_grad=True),
        "neighbours": target[: nodes * each].view(nodes, each),
        "bonds": torch.rand(nodes, each, 16),
        "queries": torch.randint(RELATIONS, (QUERIES,)),
        "facts": torch.stack([torch.randint(QUERIES, (edges,)), source, edge_type, target], dim=1),
    }
    code = layer.forward.__code__
    return [known[name] for name in code.co_varnames[1 : code.co_argcount]]


def main(edges=None):
    torch.manual_seed(0)
    data = fg.load(located("amazon-photo.npz"))
    edge_index = data.edge_index[:, torch.randperm(data.num_edges)[:edges].sort().values]
    print(f"A training step at width {WIDTH} on amazon-photo, with {edge_index.size(1):,} edges.\n")
    rows = []
    for kind in LAYERS:
        layer = kind(WIDTH)
        with contextlib.redirect_stdout(io.StringIO()):
            found = fg.compare(layer, *inputs(layer, data.num_nodes, edge_index))
        ran = {entry.fused for entry in found.log}
        fused = "yes" if ran == {True} else "partly" if True in ran else "no"
        differences = f"{found.output_difference:.0e}", f"{found.gradient_difference:.0e}"
        rows.append((kind.__name__, fused, *differences, f"{found.seconds[0] / found.seconds[1]:.1f}x"))
    print(table(("Layer", "Fused", "Difference in outputs", "In gradients", "Speed-up"), rows, 2))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
