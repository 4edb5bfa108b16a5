"""A write to a weight that only kept and unused results read does not stop the backward pass of the output."""

import torch
from torch import float64, nn

from tests.experiments import grid, weighed

S, N, E, F, D, T = 7, 7, 3, 4, 2, float64


class Layer(nn.Module):
    def __init__(self, note):
        super().__init__()
        self.note, self.kept, self.calls, self.last = note, [], 1, None
        self.embedding = nn.Embedding(3, F)
        self.gain = nn.Parameter(grid(F))
        self.table = nn.Parameter(grid(3, F))
        self.to(T)

    def forward(self, edge_index, x, n, e, s, u, w, k, t, m, h):
        pass
        edge_index_j, edge_index_i = edge_index
        sources = targets = x
        kinds = n, n
        sources, targets = sources * 1, targets + 0
        n_j, n_i, size_j, size_i, outs = kinds[0][edge_index_j], kinds[1][edge_index_i], S, N, []
        x_j = sources.index_select(0, edge_index_j)
        x_i = targets.gather(0, edge_index_i[:, None].expand(-1, F))
        u.add_(other=x_j * 1, alpha=2)
        m1 = x_i * ((t.int() - t.int().clamp(max=2**31 - 1) + 1) / 4).view(-1, 1)
        m2 = (m1.square() + 1).sqrt()
        u.mul_(self.gain)
        m4 = u * self.embedding(k.bool().long())
        self.kept += [m4, u * self.embedding(k.bool().long())]
        out = (
            torch.zeros(N, F, dtype=m4.dtype, device=m4.device).fill_(2).index_add_(0, edge_index_i.int(), m4, alpha=-1)
        )
        outs.append(out)
        targets = out.tanh()
        sources = targets
        x_i = targets[edge_index_i.clone()]
        x_j = sources.view(-1, 2, D).transpose(0, 1)[..., edge_index_j, :].transpose(0, 1).reshape(-1, F)
        a0 = (x_j.square() + 0.5).pow(-0.5)
        a1 = torch.as_tensor(a0, dtype=torch.float64).to(x_i.dtype) * x_i
        a2 = nn.functional.relu(e * 1, inplace=True)
        a3 = torch.maximum(e, e)
        a4 = a3 + self.table[(e[:, 0] > 0).long()]
        out = a4.new_zeros(S, F)
        out.index_add_(0, edge_index_j, a4)
        out.index_add_(0, edge_index_j, a4, alpha=0.5)
        outs.append(out)
        return outs[-1]


def experiment(convert, note, change):
    layer = convert(Layer(note))
    edge_index = torch.stack([torch.randint(S, (E,)), torch.randint(N, (E,))])
    x = grid(S, F).to(float64).t().contiguous().t().requires_grad_()
    y = x
    e = grid(E, F).to(float64).requires_grad_()
    w = grid(E).to(float64)
    s = layer.scratch = grid(E, F).to(float64)
    k = torch.randint(3, (E,), dtype=torch.int32)
    t, m = 1_700_000_000_000_000_000 + torch.randint(4, (E,)), torch.rand(E) < 0.5
    h = (torch.randint(5, (E, 1)) / 10).bfloat16()
    n = torch.randint(3, (S,))

    def fresh():
        given.append(e * 1)
        return given[-1]

    given = []
    inputs = dict(x=x, y=y, e=e, w=w, s=s, **dict(layer.named_parameters()))
    outs = [layer(edge_index, x=x, n=n, e=e, s=s, u=fresh(), w=w, k=k, t=t, m=m, h=h)]
    outs.append(layer(edge_index, x=x, n=n, e=e, s=s, u=fresh(), w=w, k=k, t=t, m=m, h=h))
    kept = layer.kept + [layer.last] * (layer.last is not None)
    for name, values in dict(out=outs, kept=kept, u=given, calls=[layer.calls], buffer=layer.buffers()).items():
        for value in values:
            note(name, value)
    for name, value in inputs.items():
        note(name, value)
    yield
    if change:
        layer.gain.detach().mul_(2)
        y.detach().mul_(2)
    loss = sum(map(weighed, outs))
    kept = [each for each in kept if each.requires_grad]
    if kept and loss.requires_grad:
        for grad in torch.autograd.grad(loss, kept, retain_graph=True, allow_unused=True):
            note("gradient by kept", grad)
    if loss.requires_grad:
        loss.backward()
    for name, value in inputs.items():
        note(f"{name}.grad", value.grad)
