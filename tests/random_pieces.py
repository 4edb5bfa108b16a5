"""The pieces of source from which random layers and models are made, one to a line."""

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
torch.cat([{a}, {b}])[E:] * 1
torch.cat([{a}, {b}], dim=0).view(2, E, F).sum(0)
torch.cat([{a}, self.per_target])[:E] * 1
torch.cat([self.per_source, {a}], -2)[S:] - {b}
torch.einsum('ehd->edh', {a}.view(-1, 2, D)).reshape(-1, F) + {b}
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
torch.einsum('edh->ehd', {a}.view(-1, 2, D).transpose(1, 2)).reshape(-1, F)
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
self.lin(self.embedding(k)) * {a}
self.lin(self.lin(self.table[k - 3])) + {a}
{a} * (x_i * (x_j + self.lin({A}))).sum(-1, keepdim=True)
(x_j + self.lin({A})) * w.view(-1, 1) / 2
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
torch.einsum('ef,e->ef', {A}, {B}.sum(-1)) * 1
torch.einsum('ehd,dc->ech', {A}.view(-1, 2, D), self.matrix[:D, :D]).reshape(-1, F) * 1
{a} * ({x} * 2.5).to(torch.int8)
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
# The factors keep a value, and its gradient, from lying halfway between two numbers of the narrow type.
NARROWING = """
({p} * 0.7853981634).float().double() * 1.4142135624
({p} * 0.7853981634).to(torch.bfloat16).to(T) * 1.4142135624
({p} * 0.7853981634).half().type_as({p}) * 1.4142135624 - {a}
(lambda z: z - z.detach().float())({p} * 0.7853981634) * 1024
"""
DROPOUTS = """
nn.functional.dropout({a}, 0.5, self.training)
nn.functional.dropout({a} * {b}, 0.25)
nn.functional.dropout({a}.view(-1, 2, D).transpose(1, 2), 0.5).reshape(-1, F)
nn.functional.dropout(torch.einsum('ehd,ehd->he', {A}.view(-1, 2, D), {B}.view(-1, 2, D)), 0.5).t().repeat(1, D)
nn.functional.dropout({a}[:, :1].expand(-1, F), 0.5)
nn.functional.dropout({a} * 1, 0.5, inplace=True)
self.dropout({a}.tanh())
{a} * self.dropout(softmax({b}.sum(-1), edge_index_i, num_nodes=size_i)).view(-1, 1)
({a}.view(-1, 2, D) * self.dropout(softmax({b}[:, :2], edge_index_i, num_nodes=size_i))[..., None]).flatten(1)
(self.dropout({a}), {b} * 1)[1]
"""
# Each type draws other numbers, so these are for float64 alone.
NOISE = """
{a} + torch.randn_like({a})
{a} * torch.rand_like({b})
{a} + torch.randn(E, F, dtype=T)
(lambda z: z + torch.randn_like(z))({a}.view(-1, 2, D).transpose(1, 2)).reshape(-1, F)
(lambda z: z * torch.rand_like(z))(({a} * {b}).t()).t()
(lambda z: z * torch.randn_like(z))(torch.einsum('ehd,eh->edh', {a}.view(-1, 2, D), {b}[:, :2])).reshape(-1, F)
{a} + torch.empty_like({b}.view(-1, 2, D).transpose(1, 2)).uniform_().reshape(-1, F)
"""
# {r} is the sort of checkpoint.
CHECKPOINTS = """
checkpoint(lambda z: z.sin() * self.gain, {a}, use_reentrant={r})
checkpoint(lambda z, other: self.dropout(z * other), {a}, {b}, use_reentrant={r})
checkpoint(self.mlp, {A}, use_reentrant={r})
(lambda held: checkpoint(lambda z: (z * held).tanh(), {a}, use_reentrant=False))({b} * 2)
(lambda held: checkpoint(lambda z: (z * held).tanh(), {a}, use_reentrant={r}))({b}.detach() * 2)
(lambda held: checkpoint(lambda gain: (gain * held).tanh(), self.gain, use_reentrant={r}))(e * 2) + {a}
(lambda ids: checkpoint(lambda z: scatter(z.tanh(), ids, 0, N)[ids], {a}, use_reentrant={r}))(edge_index_i)
"""
SENSITIVE_CHECKPOINTS = """
checkpoint(self.block, {p}, use_reentrant={r}) if E > 1 else {p}
checkpoint(lambda z: self.dropout(nn.functional.silu(self.norm(z))), {p}, use_reentrant={r}) if E > 1 else {p}
"""
# Memory that is written, or read, where torch's Python layer cannot see it. Stock's backward pass reads none of it.
OUTSIDE = """
{v} = {a} + s; scripted_write(s)
{v} = {a} + self.buffer; scripted_write(self.buffer)
{v} = {a} + s; s.data.mul_(2)
{v} = {a} + s; s.set_(s + 0.25)
{v} = {a} + s; s.data = s * 2
{v} = {a} + self.buffer; self.buffer.set_(self.buffer.flip(0))
self.store.data = {A} * 2
self.store.data = nn.functional.silu({A}); {v} = {b} + self.store
self.store.set_({A}.detach() * 2)
self.array += 0.25; {v} = {a} + torch.from_numpy(self.array).to({a}.dtype)
{v} = {a} + torch.from_numpy(self.array).to({a}.dtype); self.array[:] = 0.5 - self.array[::-1]
{v} = {a}.detach() * torch.as_tensor(self.array).to({a}.dtype) + {b}; self.array *= -1
{v} = {a} + torch.from_dlpack(self.array).to({a}.dtype); self.array -= 0.5
{v} = {a} + self.buffer; self.buffer.view(torch.uint8).numpy()[:] = 0
{v} = torch.from_dlpack(to_dlpack({a} * 2)) + {b}
{v} = torch.from_dlpack({a}.detach()) * 2 + {b}
{v} = {a} * 2; torch.from_dlpack(to_dlpack({v})).add_(1)
self.note('through NumPy', torch.tensor(np.from_dlpack({a}.detach().double() * 1).copy()).to({a}.dtype))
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
torch.einsum('ehd->edh', {u}.view(-1, 2, D)).mul_(2)
scripted_write({u})
{u}.data = ({a} * 2).to({u}.dtype)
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
if {a}.requires_grad:; {a}.register_hook(lambda grad: grad * 2)
if {a}.requires_grad:; {a}.register_hook(lambda grad: self.note('hook of {v}', grad * 1))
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
self.gain.register_hook(lambda grad: self.note('hook of gain', grad * 1))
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
z = inputs * 1; out = scatter(z, index, 0, dim_size); z += out.tanh()[index]; self.kept.append(z); return out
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
    "dropout": "nn.Dropout(0.5)",
    "block": "nn.Sequential(nn.Linear(F, F), nn.BatchNorm1d(F), nn.SiLU(), nn.Dropout(0.25))",
    "array": "grid(E, 1).numpy().astype('f8' if T == torch.float64 else 'f4')",
    "store": "nn.Buffer(torch.zeros(1))",
    "shared_S": "nn.Buffer(torch.ones(S, F, dtype=T).share_memory_())",
    "shared_N": "nn.Buffer(torch.ones(N, F, dtype=T).share_memory_())",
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
