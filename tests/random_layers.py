"""Random `MessagePassing` layers, each with an experiment on it, as Python source.

Every named value has shape [edges, F], so any piece can follow any other. Two things are tracked to keep the comparison
sound. A value is *exact* if no order of evaluation can round it: only those meet a kink, a bound or a tie head on.
Memory is *free* while autograd has not saved it: only that is written, or stock PyG would raise.
"""

import random
import re
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import MessagePassing, aggr
from torch_geometric.utils import scatter, softmax

# In a piece, {a} and {b} are values; {A} and {B} are values in the parameters' type; {x} and {y} are exact values;
# {p} and {q} are values that are off every kink and tie; {u} is a free value; {i} is an integer and {c} a mask,
# each of shape [edges]; and {v} is the result.
# These save nothing for the backward pass, and round nothing on the inputs' grid.
LINEAR = """
{a} + {b}
{a} - {b}
-{a}
0.5 * {a}
1 - {a}
torch.add({a}, {b}, alpha=2)
{a}.clone()
{a} + self.shift
{a} + self.buffer
{a} + s
{a} + s[:, :1]
{a} + {b}.sum(-1, keepdim=True)
{a} - {b}[:, 1:2]
{a} + {b}[:, -1, None]
torch.cat([{a}[:, :D], {b}[:, D:]], dim=1)
torch.cat({a}.chunk(2, dim=-1)[::-1], -1)
torch.cat([{a}, {b}], -1)[:, 1 : F + 1] * 2
torch.stack([{a}, {b}], dim=1).sum(1)
{a}[:, :D].repeat(1, 2)
{a}.view(-1, 2, D).transpose(1, 2).reshape(-1, F) + {b}
{a}.view(-1, 2, D).permute(0, 2, 1).contiguous().view(-1, F) * 1
({a}.view(-1, 2, D) + {b}.view(-1, 2, D).sum(-1, keepdim=True)).flatten(1)
{a}.unsqueeze(1).expand(-1, 2, -1).sum(1)
torch.zeros_like({a}) + {b}
torch.ones_like({a})
{a}.new_ones({a}.size(0), F) - {b}
{a} + k.view(-1, 1)
{a} + self.zero_dim
{a} + {i}[:, None]
{a} * 0
torch.cat([{a}, {b}], -1)[:, :F] * 1
torch.stack([{a}, {b}], -1)[..., 1] * 1
torch.cat([{a}, {b}], 1).split([1, F, F - 1], 1)[1].clone()
torch.cat([{a}, {b}.detach()], 1).chunk(2, 1)[1] + 1
torch.cat([{a}, {b}], 1).view(-1, 2, F).sum(1)
torch.cat([{a}[:, 1:], w.view(-1, 1)], 1)
torch.cat([{a}[:, 1:], k.view(-1, 1)], 1)
torch.cat([{a}[:, :D], self.shift[:D].expand(E, D)], 1)
self.shift.expand_as({a}).clone()
self.shift.type_as({a}) - {a}
{a}.double().to({b}.dtype) * 1
torch.full_like({a}, 0.25) - {b}
"""
VIEWS = """
{a}
{a}.view(-1, F)
{a}.reshape({a}.size(0), -1 if E else F)
{a}.view(-1, 2, D).flatten(1)
{a}.unflatten(1, (2, D)).transpose(1, 2).transpose(2, 1).reshape(-1, F)
{a}.contiguous()
{a}.unsqueeze(1).squeeze(1)
{a}[:, :]
{a}.to({a}.dtype)
{a}.view_as({b})
{a}.split(F, 1)[0]
torch.reshape(input={a}, shape=(-1, F))
torch.as_tensor({a})
{a}[..., None][..., 0]
{a}.expand(-1, F)
nn.functional.dropout({a}, 0.5, training=False)
"""
# These save their arguments.
PRODUCTS = """
{a} * {b}
{a} * w.view(-1, 1)
w.unsqueeze(-1) * {a}
{a} * self.gain
{a} * self.scale
{a} * 0.3 + 0.1
{a} / (1 + {b}.square())
{a} * ({a} * {b}).mean(dim=-1, keepdim=True)
{a} * {b}.detach()
{a}.detach().clone()
{a}.sin() + {b}.cos()
{a} ** 2 - {b}
nn.functional.silu({a})
nn.functional.gelu({a})
nn.functional.softplus({a})
torch.lerp({A}, {B}, 0.25)
self.lin({A})
self.lin({A} - {B})
self.lin(x_j.to(T) - x_i.to(T))
self.wide(torch.cat([{A}, {B}], dim=-1))
self.wide(torch.cat([x_i, x_j - x_i], dim=-1).to(T))
self.mlp({A})
{A} @ self.matrix
({A} @ self.gain).unsqueeze(-1) * {b}
({A}.view(-1, 2, D) @ self.matrix[:D, :D]).reshape(-1, F)
torch.bmm({A}.view(-1, 2, D), {B}.view(-1, D, 2)).sum(1).repeat(1, D)
{a} * self.table[k]
{a} + self.table[k - 3]
{a} + self.embedding(k)
{a} + self.embedding(n_j)
{a} * self.table[n_i]
{a} + self.table[n_j - n_i]
{a} + self.table[k.clone()]
{a} + self.table[torch.stack([k, n_j], 1)].sum(1)
self.table.index_select(0, k) - {a}
{a} * self.per_target[edge_index_i]
{a} + self.per_source.index_select(0, edge_index_j)
{a} * softmax({b}.sum(-1), edge_index_i, num_nodes=size_i).view(-1, 1)
{a} + scatter({b}, edge_index_i, 0, size_i, 'mean')[edge_index_i]
{a} - scatter({b}, edge_index_i, 0, size_i, 'sum').index_select(0, edge_index_i)
{a} * m.view(-1, 1)
{a} * {i}.view(-1, 1)
{a} * ({i} / 4).view(-1, 1)
{a} * {c}.unsqueeze(1)
torch.where({c}[:, None], {a}, 0)
{a} + self.table[{i}.clamp(0, 2)]
{a} * self.embedding({c}.long())
{a} * self.gain[k.clamp(max=1)].view(-1, 1)
{a} + self.table[({x}[:, 0] > 0).long()]
{a} * ({x} > 0).sum(-1, keepdim=True)
{a} ** 0 + {b} ** 1
{a} ** 3 / 4
2 ** {a}.tanh() + 1
self.lin(torch.ones_like({A}))
self.lin({A})[:, :1] * {b}
self.lin({A} + self.shift)
self.lin(self.lin({A}))
self.wide(torch.cat([{A}, self.embedding(k)], 1))
self.wide(torch.cat([{A}, {B}], 1).tanh())
nn.functional.linear({A}, self.matrix * 2, self.shift)
nn.functional.prelu({x}.to(T), self.gain)
{a} * (k.view(-1, 1) / 2)
{a} * (k * 2 - 1).unsqueeze(1)
{a} * (m & (k > 0)).to({a}.dtype)[:, None]
{a} * (t - 1_700_000_000_000_000_000).view(-1, 1)
{a} * (t > 1_700_000_000_000_000_001).view(-1, 1)
{a} * (t * 3 - t - t - t + k).view(-1, 1)
{a} * (edge_index_i != edge_index_j).view(-1, 1)
{a} * (h > 0.1)
{a} * (h == 0.3)
{a} * h.clamp(max=0.3).to({a}.dtype).ge(0.3)
{a} * h
{a} * torch.tensor(0.75, dtype=torch.float64)
{a} * torch.tensor(3)
torch.where(m[:, None], {a}, {b})
torch.where({x} > 0.5, {a}, 0.25)
{a}.masked_fill({x} <= {y}, 2.0)
{a} * (2 if self.training else 3)
{x}.clamp(-0.5, 0.5)
{x}.clamp(min=0)
{x}.clamp(max={y})
torch.maximum({x}, {y})
torch.min({x}, {y})
{x}.abs()
{x}.sign() * {a}
{x}.floor()
nn.functional.leaky_relu({x}, 0.2)
nn.functional.hardtanh({x})
"""
# These save their results too, or give views that may not be written.
FINAL = """
{a}.tanh()
torch.sigmoid({a})
(-{a}.square()).exp()
({a}.square() + 1).log()
({a}.square() + 1).sqrt()
({a}.square() + 0.5).pow(-0.5)
{a}.softmax(dim=-1)
softmax({a}, edge_index_i, num_nodes=size_i)
{a} * {b}.tanh().prod(-1, keepdim=True)
{x}.relu()
nn.functional.elu({x})
{x}.amax(-1, keepdim=True).expand(-1, F)
{x}.norm(dim=-1, keepdim=True) * {a}
{a}[:, :1].expand_as({b})
{a}.unsqueeze(1).expand(-1, 3, -1).prod(1)
{a}.unsqueeze(-1).expand(-1, F, 3).amax(-1)
{a} * ({x}[..., None].expand(-1, F, 5).sum(-1) > 0)
{a}.detach()
{a}.masked_fill(torch.arange(F) == 0, -torch.inf).softmax(1)
({x}.abs() ** self.gain.abs().add(1)).tanh()
"""
# Rounding could move these far, so they are for float64 alone.
SENSITIVE = """
{p}.relu()
{p}.abs()
{p}.clamp(-1, 1)
torch.maximum({p}, -{q})
torch.where({p} > 0, {a}, {b})
{p}.amin(1, keepdim=True) + {a}
nn.functional.normalize({p}, dim=-1)
nn.functional.cosine_similarity({p}, {q}).unsqueeze(1) * {a}
nn.functional.layer_norm({p}, (F,), self.gain, self.gain)
scatter({p}, edge_index_i, 0, size_i, 'max')[edge_index_i]
self.norm({p}) if E > 1 else {a} * 1
"""
WRITES = """
{u} += {a}.clone()
{u} -= 0.25
{u} *= 2
{u}.mul_(self.gain)
{u}.add_(other={a} * 1, alpha=2)
{u}.masked_fill_(m.view(-1, 1), 0.5)
{u}.view(-1, 2, D).mul_(0.5)
{u}.view(-1, 2, D).transpose(1, 2).contiguous().add_(1)
{u}.view(-1, 2, D).transpose(1, 2).reshape(-1, F).add_(1)
{u}[:, :1].contiguous().mul_(2)
{u}.contiguous().add_(1)
{u}.detach().mul_(2)
{u}.data.add_(1)
{u}[:, :D] *= 2
{u}[:, 0] = w
{u}[m] = 0.25
{u}.zero_()
{u}.chunk(2, 1)[1].detach().neg_()
{u}.add_(self.shift).sub_(1)
{u} += {i}[:, None]
{u}.copy_({a} * 2)
nn.init.constant_({u}, 0.75)
torch.add({a}.detach() * 1, 1, out={u}.detach())
"""
EFFECTS = """
self.calls += 1
self.counter += 1
self.kept.append({a})
self.kept.append({a})
self.last = {a}
self.last = {a}[:, :1]
self.last = {a}.detach()
self.last = {a}.view(-1, 2, D).transpose(1, 2)
self.kept.extend({a}.chunk(2, 1))
self.kept.append({i})
self.kept.append({c})
self.kept.append({a}.sum(-1))
"""
# Most of these have no fused form.
UNUSUAL = """
{v} = Reverse.apply({a})
{v} = checkpoint(lambda z: z.sin() * self.gain, {a}, use_reentrant=False)
{v} = checkpoint(self.mlp, {A}, use_reentrant=False)
with torch.no_grad():; {v} = {a} * self.gain
with torch.enable_grad():; {v} = {a} * self.gain
with torch.no_grad():; self.shift.mul_(0.5)
with torch.no_grad():; self.buffer.add_({a}.tanh().sum(0) > 100).add_(0.25)
{v} = {a} - {b}.sum(0)
{v} = {a}.cumsum(1)
{v} = scripted({a})
{v} = torch.tensor({a}) * {b}
{v} = torch.as_tensor({a}, dtype=torch.float64).to({b}.dtype) * {b}
{v} = torch.func.vmap(lambda row: row * row.sum())({a})
{v} = {a} * torch.func.grad(lambda gain: (gain * {b}).sum())(self.gain)
{v} = {a} + scatter(e.detach() * 1, edge_index_i, 0, size_i).tanh().cumsum(1)[edge_index_i] * 0.5
{v} = {a}.flip(0)
{v} = {a}.t().contiguous().t() * 1
{v} = {a} * self.calls
{v} = {a} + self.counter
{v} = {a} * 2 if {x}.sum() > 0.1 else {b} * 1
{v} = {a} + scatter({b}, edge_index_j, 0, size_j, 'sum')[edge_index_j]
{v} = nn.functional.silu({a} * 1, inplace=True)
{v} = nn.functional.relu({x} * 1, inplace=True)
{v} = ({x} * 1).clamp_(min=-0.5, max=0.5)
{v} = ({a} + {b}).sigmoid_()
{v} = torch.mul({a}.detach(), {b}.detach(), out=torch.empty_like({a}))
self.shift.data.mul_(0.5)
self.shift.data = self.shift.data + 0.25
self.buffer.add_(0.25)
self.buffer[0] = 1
self.buffer = self.buffer + 0.25
torch.neg(self.buffer, out=self.buffer)
self.buffer.view(torch.uint8).numpy()[:] = 0
s.mul_(2)
s[:, :1].contiguous().add_(1)
s[:, :1].add_(1)
s.view(-1, 2, D).add_(0.25)
self.scratch.add_(1)
self.note('requires_grad', {a}.requires_grad)
self.note('item', {a}.detach().sum())
if {a}.requires_grad:; {a}.register_hook(lambda grad: grad * 2 if grad is not None else None)
if {a}.requires_grad:; {a}.register_hook(lambda grad: self.note('hook of {v}', grad))
if {a}.requires_grad:; {a}.retain_grad() or self.kept.append({a})
"""
INTEGERS = """
k
(k - 1)
(-k).abs()
(k ** 2)
(k * m)
(k + edge_index_j)
(edge_index_i - edge_index_j)
(t - 1_700_000_000_000_000_002)
(t % 3)
(t // 2 - 850_000_000_000_000_000)
(t.int() - t.int().clamp(max=2**31 - 1) + 1)
(k.int() * 2**30 * 4 + k)
((k + 2**24) - 2**24)
((m * 2**24 + m) - m * 2**24)
torch.where(m, k, -1)
torch.maximum(k, edge_index_i)
torch.where(m, t, t + 1).sub(t)
m.long()
(~m).int()
(k.to(torch.uint8) - 1).clamp(max=3).long()
torch.stack([k, edge_index_i], 1).sum(1)
torch.stack([t, t - k], 1).amin(1).sub(t)
scatter(k, edge_index_i, 0, size_i)[edge_index_i]
scatter(t, edge_index_i, 0, size_i, 'max')[edge_index_i].sub(t)
k.sign()
nn.functional.relu6(k)
n_j
(n_i - n_j)
(n_i * 2)
(k & 1)
w.long()
"""
MASKS = """
m
(~m)
(m | (w > 0))
(m ^ (k == 1))
(m == (w <= 0.25))
(m + (k > 1))
k.bool()
(n_i == n_j)
(n_j > 0)
w.bool()
(k > 0.5)
(t == 1_700_000_000_000_000_001)
(t.double() > 1.7e18)
((k + 2**24).float() > 2**24)
(h[:, 0] <= torch.tensor(0.1, dtype=torch.float64))
(h[:, 0].float() > 0.1)
(h[:, 0] < w)
torch.logical_and(k, w)
(edge_index_i < edge_index_j)
"""
HOOKS = """
self.lin.register_forward_hook(lambda module, args, out: self.kept.append(out))
self.mlp[0].register_forward_hook(lambda module, args, out: self.kept.append(out))
self.mlp[1].register_forward_hook(lambda module, args, out: self.kept.append(args[0]))
self.wide.register_forward_hook(lambda module, args, out: out * 2)
self.wide.register_forward_pre_hook(lambda module, args: self.kept.append(args[0]))
self.mlp[0].register_full_backward_hook(lambda module, into, out: self.note('backward hook', out[0]))
self.gain.register_hook(lambda grad: None if grad is None else self.note('hook of gain', grad))
self.register_message_forward_hook(lambda module, args, out: self.kept.append(out))
self.register_aggregate_forward_hook(lambda module, args, out: out + 1)
self.register_propagate_forward_hook(lambda module, args, out: self.note('propagated', out))
"""
AGGREGATES = """
return scatter(inputs, index, 0, dim_size, 'sum') * 2
return scatter(inputs, index, 0, dim_size, 'mean') + scatter(inputs.square(), index, 0, dim_size, 'sum')
return scatter(inputs * softmax(inputs, index, num_nodes=dim_size), index, 0, dim_size).tanh()
return inputs.new_zeros(dim_size, F).index_add_(0, index, inputs)
return torch.ones(dim_size, F, dtype=inputs.dtype).index_add(0, index, inputs)
return torch.zeros(dim_size, F, dtype=inputs.dtype).scatter_add_(0, index.view(-1, 1).expand_as(inputs), inputs)
return self.lin(super().aggregate(inputs, index, dim_size=dim_size)[:, :F].to(T))
return super().aggregate(inputs, index, dim_size=dim_size).cumsum(0)
self.kept.append(inputs); return super().aggregate(inputs * 2, index, dim_size=dim_size)
out = scatter(inputs, index, 0, dim_size); self.kept.append(out); return out * self.gain
out = scatter(inputs, index, 0, dim_size); out += self.per_target; out[:, 0] = 1; return out
out = scatter(inputs, index, 0, dim_size); return out / scatter(torch.ones_like(inputs), index, 0, dim_size).clamp(1)
"""
UPDATES = """
return inputs.tanh()
return inputs[:, :F] + self.per_target
inputs = inputs * 1; inputs += 1; return inputs
self.calls += 1; self.kept.append(inputs); return inputs * self.scale
"""
CHANGES = """
{}.detach().mul_(2)
{}.data.add_(1)
{}.data.unsqueeze(-1).view(torch.uint8).numpy()[...] = 0
"""
SMOOTH_AGGREGATORS = (
    ["'sum'"] * 4 + ["'mean'"] * 3 + ["['sum', 'mean']", "'softmax'", "aggr.SoftmaxAggregation(learn=True)"]
)
TIED_AGGREGATORS = ["'max'", "'max'", "'min'", "['mean', 'min', 'max']"]
SENSITIVE_AGGREGATORS = ["'mul'", "'var'", "'std'", "'median'", "'powermean'"]
ARGUMENTS = (
    "x_i",
    "x_j",
    "e",
    "s",
    "w",
    "k",
    "t",
    "m",
    "h",
    "n_i",
    "n_j",
    "u",
    "gate",
    "edge_index_i",
    "edge_index_j",
    "size_i",
    "size_j",
)
CHANGED = ("shift", "buffer", "zero_dim", "table", "per_source", "lin.bias", "lin.weight", "embedding.weight", "gain")
MODULES = {
    "lin": "nn.Linear(F, F)",
    "wide": "nn.Linear(2 * F, F, bias=False)",
    "mlp": "nn.Sequential(nn.Linear(F, 3), nn.Tanh(), nn.Linear(3, F))",
    "embedding": "nn.Embedding(3, F)",
    "norm": "nn.BatchNorm1d(F)",
    "gain": "nn.Parameter(grid(F))",
    "shift": "nn.Parameter(grid(F))",
    "scale": "nn.Parameter(grid())",
    "zero_dim": "nn.Parameter(grid())",
    "matrix": "nn.Parameter(grid(F, F) / 2)",
    "table": "nn.Parameter(grid(3, F))",
    "per_source": "nn.Parameter(grid(S, F))",
    "per_target": "nn.Parameter(grid(N, F))",
    "buffer": "nn.Buffer(grid(F))",
    "counter": "nn.Buffer(torch.tensor(0))",
    "jitter": "nn.Buffer(torch.rand(2, E, F) + 0.01)",
}


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: -grad)


class Base(MessagePassing):
    def _set_jittable_templates(self, raise_on_error=False):
        """PyG would search this file for the source of each generated class."""


@torch.jit.script
def scripted(x):
    return (x * x.sigmoid()).view(x.size(0), 2, x.size(1) // 2).transpose(1, 2).reshape(x.shape)


def grid(*shape):
    """Few values, so that ties and bounds are met, and with few digits, so that every type holds them."""
    return torch.randint(-4, 5, shape) / 4


def weighed(tensor):
    """A loss that gives each element its own gradient."""
    return (tensor * (torch.arange(tensor.numel()) % 5 - 1.5).view(tensor.shape)).sum()


def _lines(text):
    return text.strip().splitlines()


def _block(lines, depth):
    return ["    " * depth + line for line in lines]


class _Stage:
    """The body of `message` or `edge_update`."""

    def __init__(self, rng, name, precise, mixed, gate):
        self.rng, self.name, self.precise, self.mixed, self.lines = rng, name, precise, mixed, []
        self.values = ["x_i", "x_j", "e", "x_j"] + ["gate"] * bool(gate)
        self.exact, self.free = {"x_i", "x_j", "e"}, {"x_i", "x_j"}
        self.memory = {name: name for name in self.values}
        self.unused = ["gate"] * bool(gate)
        if gate and gate.memory[gate.result] in gate.free:
            self.free.add("gate")
        if name == "message" and not gate and rng.random() < 0.3:  # the caller's own memory
            self.values.append("u")
            self.unused.append("u")
            self.memory["u"] = "u"
            self.free.add("u")

    def pick(self, among=None):
        """Mostly one that nothing has read, so that little of the code is dead."""
        values = [each for each in self.values if among is None or self.memory[each] in among]
        unused = [each for each in self.unused if each in values]
        chosen = unused[-1] if unused and self.rng.random() < 0.8 else self.rng.choice(values)
        self.unused = [each for each in self.unused if each != chosen]
        return chosen

    def add(self, kind):
        piece, result = self.rng.choice(_lines(kind)), f"{self.name[0]}{len(self.lines)}"
        fields, picked = {"v": result, "i": self.rng.choice(_lines(INTEGERS)), "c": self.rng.choice(_lines(MASKS))}, {}
        for key in dict.fromkeys(re.findall(r"{([^vic])}", piece)):
            among = self.exact if key in "xy" else self.free if key == "u" else None
            if among is not None and not among:
                return
            name = picked[key] = self.pick(among)
            jittered = f"({name} + self.jitter[{int(key == 'q')}])"
            fields[key] = jittered if key in "pq" else f"{name}.to(T)" if key in "AB" and self.mixed else name
        read = {self.memory[name] for name in picked.values()}
        if kind not in (WRITES, EFFECTS, UNUSUAL):
            piece = "{v} = " + piece
        self.lines += piece.format(**fields).replace(":; ", ":\n    ").splitlines()
        if kind is WRITES:
            if not (self.precise and read <= self.exact):
                self.exact.discard(self.memory[picked["u"]])
            self.unused.append(picked["u"])
        elif kind not in (LINEAR, VIEWS, EFFECTS) or "detach" in piece:
            self.free -= read | {name for name in ("x_i", "x_j") if name in piece}
        if kind in (LINEAR, PRODUCTS, FINAL) and self.rng.random() < 0.05:  # an equal value with a gradient of its own
            self.lines += [f"self.kept += [{result}, {self.lines[-1].partition(' = ')[2]}]"]
        if "{v} =" in piece:
            self.values.append(result)
            self.unused.append(result)
            self.memory[result] = self.memory[picked["a"]] if kind is VIEWS else result
            if kind in (LINEAR, PRODUCTS):
                self.free.add(result)
            if kind is LINEAR and self.precise and read <= self.exact:
                self.exact.add(result)
        elif kind is not WRITES:
            self.unused += picked.values()

    def fill(self, count):
        kinds = {LINEAR: 5, VIEWS: 2, PRODUCTS: 9, FINAL: 3, SENSITIVE: 2 * self.precise, WRITES: 2.5, EFFECTS: 2.5}
        kinds[UNUSUAL] = self.rng.choice([0, 0, 2, 10])
        if self.rng.random() < 0.3:  # memory and history go wrong only where several of these meet
            kinds |= {VIEWS: 10, WRITES: 10, EFFECTS: 10}
            count += 2
        for kind in self.rng.choices(list(kinds), list(kinds.values()), k=count):
            self.add(kind)
        self.result = self.unused[-1] if self.unused else self.values[-1]
        return self.result

    def source(self, result):
        body = [*self.lines, f"return {result}"]
        used = [name for name in ARGUMENTS if name == "x_j" or re.search(rf"(?<![.\w]){name}\b", "\n".join(body))]
        return [f"def {self.name}(self, {', '.join(used)}):", *_block(body, 1)]


@dataclass
class Case:
    seed: int
    source: str
    eps: float  # of the coarsest type that is computed in
    changes_inputs: bool

    def run(self, convert=lambda layer: layer, widen=False, change=True):
        """All that the experiment noted in each of its passes, and what it raised.

        With `widen` it computes in float64, and without `change` it leaves the inputs alone between the passes.
        """
        passes = [defaultdict(list)]

        def note(name, value):
            seen = (value.detach().clone(), value.requires_grad) if torch.is_tensor(value) else value
            passes[-1][name].append(seen)

        names = {"torch": torch, "nn": nn, "aggr": aggr, "scatter": scatter, "softmax": softmax, "Base": Base}
        names |= {"checkpoint": checkpoint, "Reverse": Reverse, "grid": grid, "weighed": weighed, "__name__": __name__}
        names["scripted"] = scripted
        for dtype in ("float64", "float32", "bfloat16"):
            names[dtype] = torch.float64 if widen else getattr(torch, dtype)
        exec(compile(self.source, f"<seed {self.seed}>", "exec"), names)
        torch.default_generator.manual_seed(self.seed)
        try:
            for _ in names["experiment"](convert, note, change):
                passes.append(defaultdict(list))
        except Exception as error:
            return SimpleNamespace(passes=passes[:-1], error=error)
        return SimpleNamespace(passes=passes, error=None)


def _methods(rng, precise, mixed, bipartite, flipped):
    """The base class, its arguments, and the lines of the methods."""
    lines, gate = [], None
    if rng.random() < 0.25:
        gate = _Stage(rng, "edge_update", precise, mixed, None)
        lines += gate.source(gate.fill(rng.randint(0, 3)))
    stage = _Stage(rng, "message", precise, mixed, gate)
    result = stage.fill(rng.randint(1, 4 if gate else 6))
    custom, exact = rng.random() < 0.2, stage.memory[result] in stage.exact
    tied = TIED_AGGREGATORS * (precise or exact)
    aggregator = rng.choice(SMOOTH_AGGREGATORS + tied + SENSITIVE_AGGREGATORS * (precise and rng.random() < 0.5))
    if aggregator in tied and exact:
        result += " + 1 / 64" if not precise else " + 2**-20"  # PyG counts a phantom tie at 0
    elif aggregator not in SMOOTH_AGGREGATORS:
        result += " + self.jitter[1].square()"
    elif not custom and rng.random() < 0.15:
        other = rng.choice(_lines(INTEGERS)) + "[:, None]"
        result = rng.choice(
            [f"torch.cat([{result}, x_j], 1)", f"{result}[:, :1]", other if "max" not in aggregator else result]
        )
    lines += stage.source(result)
    if custom:
        lines += [
            "def aggregate(self, inputs, index, dim_size):",
            *_block(rng.choice(_lines(AGGREGATES)).split("; "), 1),
        ]
    if rng.random() < 0.15:
        lines += ["def update(self, inputs):", *_block(rng.choice(_lines(UPDATES)).split("; "), 1)]
    node_dim = 0 if re.search(r"n_[ij]", "\n".join(lines)) else rng.choice([0, -2])
    forward = ["data['gate'] = self.edge_updater(edge_index, **data)"] * bool(gate)
    forward += ["return self.propagate(edge_index, **data)"]
    arguments = f"{aggregator}, node_dim={node_dim}" + ", flow='target_to_source'" * flipped
    return "Base", arguments, ["def forward(self, edge_index, **data):", *_block(forward, 1), *lines]


def _experiment(rng, dtypes, bipartite, flipped, code):
    """The lines of the experiment, and whether it changes inputs between the passes."""

    def leaf(name, shape, dtype, share):
        layout = ".t().contiguous().t()" if "," in shape and rng.random() < 0.1 else ""
        return f"{name} = grid({shape}).to({dtype}){layout}" + ".requires_grad_()" * (rng.random() < share)

    ends = ["torch.randint(S, (E,))", f"torch.randint({rng.choice(['N', 'N', 'max(N - 2, 1)'])}, (E,))"]
    lines = [
        "layer = convert(Layer(note))" + ".eval()" * (rng.random() < 0.3),
        f"edge_index = torch.stack([{', '.join(ends[:: -1 if flipped else 1])}])",
        leaf("x", "S, F", dtypes[0], 0.85),
        leaf("y", "N, F", dtypes[0], 0.7) if bipartite else "y = x",
        leaf("e", "E, F", dtypes[1], 0.6),
        leaf("w", "E", dtypes[2], 0.5),
        f"s = layer.scratch = grid(E, F).to({dtypes[1]})",
        f"k = torch.randint(3, (E,), dtype=torch.{rng.choice(['int32', 'int64'])})",
        "t, m = 1_700_000_000_000_000_000 + torch.randint(4, (E,)), torch.rand(E) < 0.5",
        "h = (torch.randint(5, (E, 1)) / 10).bfloat16()",
        "n = torch.randint(3, (S,))" + ", torch.randint(3, (N,))" * bipartite,
        "def fresh():",
        "    given.append(e * 1)",
        "    return given[-1]",
        "given = []",
        "inputs = dict(x=x, y=y, e=e, w=w, s=s, **dict(layer.named_parameters()))",
    ]
    if rng.random() < 0.1:  # what a node without edges holds must reach nothing
        used = f"edge_index[{int(flipped)}]" if bipartite else "edge_index"
        lines += [f"x.data[~torch.isin(torch.arange(S), {used})] = torch.{rng.choice(['nan', 'inf'])}"]
    features = ("(y, x)" if flipped else "(x, y)") if bipartite else "x"
    kinds = "n[::-1]" if flipped and bipartite else "n"
    call = f"layer(edge_index, x={features}, n={kinds}, e=e, s=s, u=fresh(), w=w, k=k, t=t, m=m, h=h)"
    mode = rng.random()
    lines += ["with torch.no_grad():", f"    outs = [{call}]"] if mode < 0.05 else [f"outs = [{call}]"]
    if rng.random() < 0.2:
        toggles = rng.random() < 0.3 and "self.norm" not in code  # whose backward pass would read the new statistics
        lines += ["layer.train(not layer.training)"] * toggles + [f"outs.append({call})"]
    lines += [
        "kept = layer.kept + [layer.last] * (layer.last is not None)",
        "for name, values in dict(out=outs, kept=kept, u=given, calls=[layer.calls], buffer=layer.buffers()).items():",
        "    for value in values:",
        "        note(name, value)",
        "for name, value in inputs.items():",
        "    note(name, value)",
        "yield",
    ]
    changes = rng.random() < 0.3
    if changes:
        targets = ["x", "x", "y", "e", "w", "s", "given[0]"] + [
            f"layer.{name}" for name in CHANGED if f"self.{name.split('.')[0]}" in code
        ] * 2
        lines += ["if change:"]
        for target in rng.sample(targets, 2):
            lines += ["    " + rng.choice(_lines(CHANGES)).format(target)]
        lines += [
            f"    {each}"
            for each in ("k.data.clamp_(max=1)", "m.data.fill_(True)", "t += 1", f"n{'[0]' * bipartite}.zero_()")
            if rng.random() < 0.2
        ]
    if rng.random() < 0.1:
        lines += [f"outs[0].{rng.choice(['mul_(2)', 'add_(1)'])}"]
    lines += ["loss = sum(map(weighed, outs))", "kept = [each for each in kept if each.requires_grad]"]
    use = rng.choice(["retain", "grad", "loss", "both"]) if "kept" in code or "last" in code else ""
    if use in ("retain", "both"):
        lines += ["for each in kept:", "    each.retain_grad()"]
    if use in ("loss", "both"):
        lines += ["loss = loss + sum(weighed(each.sin()) for each in kept)"]
    if use == "grad":
        lines += [
            "if kept and loss.requires_grad:",
            "    for grad in torch.autograd.grad(loss, kept, retain_graph=True, allow_unused=True):",
            "        note('gradient by kept', grad)",
        ]
    if (
        dtypes == ["float64"] * 4
        and rng.random() < 0.06
        and not re.search("hook|retain_grad|checkpoint", code)
        and not use
    ):
        lines += [
            "if x.requires_grad and loss.requires_grad:",
            "    (slope,) = torch.autograd.grad(loss, x, create_graph=True, allow_unused=True)",
            "    loss = loss if slope is None else loss + weighed(slope.sin())",
        ]
    lines += ["if loss.requires_grad:", "    loss.backward()"]
    lines += ["for name, value in inputs.items():", "    note(f'{name}.grad', value.grad)"]
    if use in ("retain", "both"):
        lines += ["for each in kept:", "    note('kept.grad', each.grad)"]
    return lines, changes


def random_case(seed):
    return build_case(seed, _methods)


def build_case(seed, write_methods):
    rng = random.Random(seed)
    kind = rng.choices(["float64", "float32", "bfloat16", "mixed"], [14, 2, 1, 3])[0]
    dtypes = [rng.choice(["float64", "float32", "float32", "bfloat16"]) if kind == "mixed" else kind for _ in range(4)]
    width = rng.choice([2, 4, 4, 4, 6, 18])
    sources, edges = rng.choice([(5, 9), (5, 9), (4, 13), (3, 7), (7, 3), (6, 6), (width, width), (3, 1), (1, 2)])
    edges *= rng.random() > 0.04
    bipartite, flipped = rng.random() < 0.25, rng.random() < 0.1
    targets = rng.choice([1, 3, max(edges, 1), sources]) if bipartite else sources
    base, arguments, methods = write_methods(rng, kind == "float64", kind == "mixed", bipartite, flipped)
    code = "\n".join(methods)
    hooks = [hook for hook in _lines(HOOKS) if re.match(r"self\.\w+", hook)[0] in code and rng.random() < 0.25]
    hooks += [rng.choice(_lines(HOOKS))] * (rng.random() < 0.04 and base == "Base")
    code += "\n".join(hooks)
    setup = [
        f"super().__init__({arguments})",
        "self.note, self.kept, self.calls, self.last = note, [], 1, None",
        *(f"self.{name} = {made}" for name, made in MODULES.items() if f"self.{name}" in code),
        "self.to(T)",
        *hooks,
    ]
    experiment, changes = _experiment(rng, dtypes, bipartite, flipped, code)
    lines = [
        f"S, N, E, F, D, T = {sources}, {targets}, {edges}, {width}, {width // 2}, {dtypes[3]}",
        f"class Layer({base}):",
        *_block(["def __init__(self, note):", *_block(setup, 1)], 1),
        *_block(methods, 1),
        "def experiment(convert, note, change):",
        *_block(experiment, 1),
    ]
    return Case(seed, "\n".join(lines), max(torch.finfo(getattr(torch, each)).eps for each in dtypes), changes)
