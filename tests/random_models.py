"""Random models in plain indexing: the per-edge code of `random_layers`, between any gathers and scatters."""

import re

from tests.random_layers import _block, _lines, _sort_of_checkpoint, _Stage, _statements, build_case

ENDS = """
edge_index_j, edge_index_i = edge_index
edge_index_j, edge_index_i = edge_index[0], edge_index[1]
edge_index_j, edge_index_i = edge_index[0, :], edge_index[1, :]
edge_index_j, edge_index_i = edge_index.t().contiguous().unbind(1)
pairs = edge_index.t().contiguous(); edge_index_j, edge_index_i = pairs[:, 0], pairs[:, 1]
edge_index_j, edge_index_i = edge_index[0].clone(), edge_index[1] + 0
"""
# {t} is the table, {i} the ids, and {n} the table's number of rows.
GATHERS = """
{t}[{i}]
{t}[{i}]
{t}[{i}, :]
{t}[{i}, ...]
{t}[{i}.clone()]
{t}[{i}.int()]
{t}[{i} - {n}]
{t}[{i}, None].squeeze(1)
{t}[torch.stack([{i}, {i}], 1)][:, 1] * 1
{t}.index_select(0, {i})
torch.index_select({t}, dim=-2, index={i})
{t}.gather(0, {i}[:, None].expand(-1, F))
torch.gather({t}, 0, {i}.view(-1, 1).repeat(1, F))
torch.take_along_dim({t}, {i}[:, None].expand(-1, F), 0)
nn.functional.embedding({i}, {t})
{t}[None][:, {i}][0]
{t}[torch.stack([{i}] * 4, 1)].mean(1)
({t}[torch.stack([{i}] * 3, 1) - {n}] + {t}.new_zeros(E, 1, 1)).max(1)[0]
nn.functional.embedding({i}.view(1, -1, 1).repeat(1, 1, 4), {t}).mul(0.25).sum(-2).view(E, F)
{t}[{i}.repeat_interleave(2)].view(E, 2, F).amax(1)
({t}[{i}.view(-1, 1).repeat(1, 4)] + {t}[{i}][:, None].expand(-1, 4, -1)).sum(1) / 8
{t}.view(-1, 2, D).transpose(0, 1)[..., {i}, :].transpose(0, 1).reshape(-1, F)
torch.stack([{t}, {t} * 0]).index_select(-2, {i}).mul_(2).sum(0)
torch.stack([{t}, {t}]).gather(1, {i}.view(1, -1, 1).expand(2, -1, F)).view(2, E, 2, D)[1].flatten(1) * 1
"""
# {v} goes by the ids {i} onto {n} rows. {z} is a tensor of zeros of that shape, and {I} the ids in the shape of {v}.
SUMS = """
{o} = {z}.index_add_(0, {i}, {v})
{o} = {z}; {o}.index_add_(0, {i}, {v})
{o} = {z}; {o}.index_add_(0, {i}, {v}); {o}.index_add_(0, {i}, {v}, alpha=0.5)
{o} = {z}; row = {o}[:1]; {o}.index_add_(0, {i}, {v}); self.note('row', row)
{o} = {z}; {o}[0] = 1; {o}.index_add_(0, {i}, {v})
{o} = {z}; {o} += 0.5; {o} = {o}.index_add(0, {i}, {v})
start = {z}; {o} = torch.index_add(start, 0, {i}, {v}); self.note('start', start)
{o} = {z}.fill_(2).index_add_(0, {i}.int(), {v}, alpha=-1)
{o} = ({z} + self.shift.to({v}.dtype)).index_add_(0, {i}, {v})
{o} = {z}.scatter_add_(0, {I}, {v})
{o} = torch.scatter_add({z}, 0, {I}, {v})
{o} = {z}; {o}.scatter_add_(0, {I}, {v})
{o} = {z}.index_put_(({i},), {v}, accumulate=True)
{o} = {z}.index_put([{i} - {n}], {v}, True)
{o} = {z}.scatter_reduce(0, {I}, {v}, 'sum')
{o} = {z}.add(1).scatter_reduce(0, {I}, {v}, 'sum', include_self=False)
{o} = {z}.scatter_reduce_(0, {I}, {v}, 'mean')
{o} = {z}.fill_(3).scatter_reduce(0, {I}, {v}, 'mean', include_self=False)
{o} = {z}.index_reduce_(0, {i}, {v}, 'mean', include_self=False)
{o} = scatter({v}, {i}, 0, {n})
{o} = scatter(torch.cat([{v}[:, None].repeat(1, 2, 1), {v}[:, None].expand(-1, 2, -1)], -1).sum(1)[:, F:], {i}, 0, {n})
{o} = scatter(torch.stack([{v}, {v} * 2]), {i}, -2, {n}, 'mean').view(2, -1).sum(0).view({n}, F)
{o} = {v}.new_zeros(1, {n}, F); {o}.index_add_(1, {i}, {v}[None]); {o} = {o}[0]
{o} = {v}.new_ones(F, {n}).index_add(-1, {i}, {v}.t()).t()
{o} = scatter({v}, {i}, 0, {n}, 'mean')
{o} = {z}.index_add_(0, {i}, {v}) / torch.bincount({i}, minlength={n}).clamp(min=1)[:, None]
{o} = {z}.index_add_(0, {i}, {v}) / {z}.index_add_(0, {i}, torch.ones_like({v})).clamp_(min=1)
A = torch.sparse_coo_tensor(torch.stack([{i}, torch.arange(E)]), {v}.new_ones(E), ({n}, E)); {o} = A @ {v}
A = torch.sparse_coo_tensor(torch.stack([torch.arange(E), {i}]), {v}[:, 0], (E, {n})); {o} = torch.spmm(A.t(), {v})
A = torch.sparse_coo_tensor(torch.stack([{i}, torch.arange(E)]), {v}[:, 1], ({n}, E)).coalesce(); \
{o} = torch.sparse.addmm({z} + 1, A, {v}, alpha=2)
ids = torch.stack([{i} + torch.arange(E) % 40 * {n}, torch.arange(E)]); \
{o} = torch.sparse.mm(torch.sparse_coo_tensor(ids, {v}.new_ones(E), (40 * {n}, E)), {v}).view(40, {n}, F); \
{o} = torch.einsum('r,rnf->nf', torch.arange(40).to({v}.dtype) % 3, {o}).contiguous()
ids = torch.stack([{i} * 40 + torch.arange(E) % 2, torch.arange(E)]); \
wide = torch.sparse_coo_tensor(ids, {v}.new_ones(E), (40 * {n}, E)) @ {v}; {o} = wide.view({n}, 40, F).sum(1); \
wide.mul_(2); self.note('wide', wide)
{o} = scatter({v} * softmax({v}, {i}, num_nodes={n}), {i}, 0, {n})
top = {z}.index_reduce_(0, {i}, {v}.detach(), 'amax', include_self=False); p = ({v} - top[{i}]).exp(); \
{o} = {z}.index_add_(0, {i}, {v} * p / {z}.index_add_(0, {i}, p)[{i}])
"""
# A `cat` along the edges, whose tail may be as long as the nodes are many.
JOINED = """
{o} = {z}.index_add_(0, torch.cat([{i}, {i}]), torch.cat([{v}, {v}.tanh()]))
{o} = {z}.index_add_(0, torch.cat([{i}, torch.arange({n})]), torch.cat([{v}, {v}.new_ones({n}, F)]))
{o} = {z}.index_add_(0, torch.cat([{i}, {i}[:{n}]]), torch.cat([{v}, {v}[:{n}] * 2]).tanh())
{o} = {z}.index_add_(0, torch.cat([{i}[:-1], {i}[-1:]]), torch.cat([{v}[:-1], -{v}[-1:]]))
ids = torch.cat([{i}, torch.arange({n})]); weight = torch.cat([{v}.sum(-1), {v}.new_ones({n})]); \
{o} = scatter(weight[:, None] * scatter({v}, {i}, 0, {n})[ids], ids, 0, {n})
"""
# State per edge, updated in place after a scatter has read it.
STATES = """
state = {v} * 1; {o} = {z}.scatter_add_(0, {I}, state); state += {o}.tanh()[{i}]; outs.append(state)
state = {v} + 1; {o} = scatter(state, {i}, 0, {n}); state.mul_(2); {o} = {o} + scatter(state, {i}, 0, {n}, 'mean')
state = {v} + 1; {o} = scatter(state, {i}, 0, {n}); {o} = {o} - {o}.mean(0); state -= {o}[{i}]; outs.append(state)
"""
# Targets that others can see.
SHARED = """
{o} = self.shared_{n}.data; {o}.zero_(); {o}.index_add_(0, {i}, {v}.to(T)); {o} = {o}.clone()
{o} = self.shared_{n}.data.zero_().scatter_add_(0, {I}, {v}.to(T)) * 1
{o} = {z}.share_memory_(); {o}.index_add_(0, {i}, {v}); self.note('is shared', {o}.is_shared())
array = np.zeros(({n}, F)); {o} = torch.from_numpy(array).index_add_(0, {i}, {v}.double()).to({v}.dtype) * 1; \
self.note('array', torch.tensor(array).to({v}.dtype))
"""
# Python 3.14 keeps no reference of its own to a message that waits on the stack.
MESSAGE_RETURNS = """
return {v}, total({v}).cumsum(1)
return {v}, total({v}).tanh()
return total({v}).cumsum(1), {v}
return (lambda *both: both)({v}, total({v}).cumsum(1))
return (lambda z: (z, total(z).cumsum(1)))({v}.tanh())
message = {v} * {v}.sigmoid(); return message, total(message).cumsum(1)
message = {v} + 1; return tuple(dict(message=message, total=total(message).flip(0)).values())
"""
# Outputs that share no history, so that each can have a backward pass of its own.
HEADS = """
constant = sources.detach().to(T)[edge_index_j]; \
return outs[-1], total(self.lin(constant).tanh()), total(self.mlp(constant))
constant = targets.detach()[edge_index_i]; \
return total((constant * self.gain).sin()), outs[-1], total((constant * self.scale).tanh())
"""
EXTREMES = """
{o} = scatter({v}, {i}, 0, {n}, 'max')
{o} = scatter({v}, {i}, 0, {n}, 'min')
{o} = {z}.scatter_reduce(0, {I}, {v}, 'amax')
{o} = {z}.scatter_reduce_(0, {I}, {v}, 'amin', include_self=False)
{o} = {z}.fill_(0.25).scatter_reduce_(0, {I}, {v}, 'amax', include_self=False)
{o} = {z}.fill_(-torch.inf).scatter_reduce(0, {I}, {v}, 'amax').clamp(min=-9)
{o} = {z}.fill_(0.5).index_reduce(0, {i}, {v}, 'amin')
{o} = ({z} + self.shift.to({v}.dtype)).scatter_reduce(0, {I}, {v}, 'amax')
"""
ZEROS = """
{v}.new_zeros({n}, F)
{v}.new_zeros(({n}, {v}.size(1)))
{v}.new_full(({n}, F), 0)
torch.zeros({n}, F, dtype={v}.dtype, device={v}.device)
torch.zeros({n}, F).to({v})
torch.zeros({n}, F).type_as({v})
torch.empty({n}, F, dtype={v}.dtype).zero_()
"""
EXPANDED = """
{i}[:, None].expand_as({v})
{i}.unsqueeze(-1).expand(-1, F)
{i}.view(-1, 1).repeat(1, F)
"""
PER_NODE = """
out
out.tanh()
out + targets
nn.functional.silu(out + 1) * self.gain + targets
nn.functional.gelu(out.clone()).add_(1).cumsum(0)
"""
PRECISE_PER_NODE = """nn.functional.layer_norm(out + torch.arange(F), (F,), self.gain).tanh() + targets
nn.functional.dropout(nn.functional.silu(out.clone()), 0.25, self.training)
checkpoint(self.block, nn.functional.gelu(out) + torch.arange(N)[:, None], use_reentrant={r}) if N > 1 else out
nn.functional.gelu(checkpoint(self.mlp, out.tanh(), use_reentrant={r}))
"""
# What happens while values that were gathered earlier may still be waiting.
BETWEEN = """
with torch.no_grad():; sources.mul_(2)
sources.data.add_(1)
sources.add_(1)
targets.detach()[0] = 0.5
edge_index_j = edge_index_j.flip(0)
edge_index_i = edge_index_i.clone(); edge_index_i[:1] = 0
self.kept.append(x_j)
self.last = x_i.detach()
scripted_write(sources.detach())
sources.data = sources.data * 2
"""


def _round(rng, setting, is_first, feeds_another, after_block=False):
    """Gathers, per-edge code, and then scatters whose results are added to `outs`. Also names a value per edge."""

    def choose(text, **fields):
        return rng.choice(_lines(text)).format(**fields)

    is_block, precise = rng.random() < 0.1, setting.precise
    stage = _Stage(rng, "message" if is_first else "again", setting, checkpointed=is_block)
    if not is_first:
        stage.exact, stage.free = stage.exact & {"e"}, stage.free - {"u"}
    result = stage.fill(rng.randint(0, 5))
    lines = [
        f"x_j = {choose(GATHERS, t='sources', i='edge_index_j', n='S')}",
        f"x_i = {choose(GATHERS, t='targets', i='edge_index_i', n='N')}",
    ]
    rng.shuffle(lines)
    if rng.random() < 0.15 and not stage.pure and not after_block:
        lines += _statements(choose(BETWEEN))
    lines += stage.lines
    for turn in range(rng.choice([1, 1, 1, 2]) if feeds_another else rng.choice([0, 1, 1, 1, 1, 2])):
        value = result if turn == 0 else stage.pick()
        ids, rows = ("edge_index_j", "S") if rng.random() < 0.2 and not feeds_another else ("edge_index_i", "N")
        exact = stage.memory[value] in stage.exact
        is_extreme = (precise or exact) and rng.random() < 0.25
        if is_extreme and not exact:
            lines, value = [*lines, f"apart = {value} + self.jitter[1].square()"], "apart"
        fields = {"v": value, "i": ids, "n": rows}
        fields |= {"z": choose(ZEROS, **fields), "I": choose(EXPANDED, **fields), "o": "out"}
        kind = EXTREMES if is_extreme else rng.choices([SUMS, JOINED, STATES, SHARED], [20, 3, 2, 1])[0]
        piece = choose(kind, **fields)
        while stage.pure and re.search(r"self\.(note|shared)", piece):
            piece = choose(SUMS, **fields)
        lines += [*_statements(piece), "outs.append(out)"]
    if "outs.append(out)" not in lines or rng.random() < 0.1:
        lines += [f"outs.append({result}{rng.choice(['', '.sum(-1)', '.sum(-1)', '[:, :1] * 2'])})"]
    if not is_block:
        return lines, result
    # The tables are arguments, the rest is in the closure, and the ids are bound now because they may be replaced.
    name = f"block_{stage.name}"
    return [
        f"def {name}(sources, targets, e, w, edge_index_j=edge_index_j, edge_index_i=edge_index_i):",
        *_block(["outs = []", *lines, f"return {result}, *outs"], 1),
        f"edges, *results = checkpoint({name}, sources, targets, e, w, use_reentrant={_sort_of_checkpoint(rng)})",
        "outs += results",
        *([f"out = results[{_last_scatter(lines)}]"] if feeds_another else []),
    ], "edges"


def _last_scatter(lines):
    appended = [line for line in lines if line.startswith("outs.append")]
    return max(i for i, line in enumerate(appended) if line == "outs.append(out)")


def _returns(rng, setting, value):
    kind = rng.choices(["joined", "last", "all", MESSAGE_RETURNS, HEADS], [3, 3, 1.5, 2, 1])[0]
    setting.outputs_share_history = kind in ("all", MESSAGE_RETURNS)
    if kind in (MESSAGE_RETURNS, HEADS):
        total = ["def total(z):", "    return z.new_zeros(N, F).index_add_(0, edge_index_i, z)"]
        return total + _statements(rng.choice(_lines(kind)).format(v=value))
    results = {"joined": "torch.cat([each.flatten() for each in outs])", "last": "outs[-1]", "all": "tuple(outs)"}
    return [f"return {results[kind]}"]


def _methods(rng, setting):
    again, bipartite, flipped = rng.random() < 0.25, setting.bipartite, setting.flipped
    setup = [
        "edge_index = edge_index.flip(0)" if flipped else "pass",
        *_statements(rng.choice(_lines(ENDS))),
        f"sources, targets = {'x[::-1]' if flipped else 'x'}" if bipartite else "sources = targets = x",
        f"kinds = {'n[::-1]' if flipped else 'n'}" if bipartite else "kinds = n, n",
        rng.choice(["pass", "sources, targets = sources * 1, targets + 0"]),
        "n_j, n_i, size_j, size_i, outs = kinds[0][edge_index_j], kinds[1][edge_index_i], S, N, []",
    ]
    body, value = _round(rng, setting, True, again)
    if again:
        per_node = rng.choice(_lines(PER_NODE + PRECISE_PER_NODE if setting.precise else PER_NODE))
        body += [f"targets = {per_node.format(r=_sort_of_checkpoint(rng))}"]
        if not bipartite and rng.random() < 0.7:
            body += ["sources = targets"]
        second, value = _round(rng, setting, False, False, after_block="checkpoint" in "".join(body))
        body += second
    body += _returns(rng, setting, value)
    if rng.random() < 0.3:  # the locals of a helper die when it returns
        local = "sources, targets, edge_index_i, edge_index_j, u, e, outs"
        body = [f"def helper({local}):", *_block(body, 1), f"return helper({local})"]
    arguments, forward = "edge_index, x, n, e, s, u, w, k, t, m, h", []
    if setting.checkpointed and not bipartite and rng.random() < 0.5:
        call = f"return checkpoint(self.run, {arguments}, use_reentrant={_sort_of_checkpoint(rng)})"
        forward = [*_block([call], 1), f"def run(self, {arguments}):"]
    return "nn.Module", "", [f"def forward(self, {arguments}):", *forward, *_block(setup + body, 1)]


def random_model(seed):
    return build_case(seed, _methods)
