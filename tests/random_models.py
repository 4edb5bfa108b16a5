"""Random models in plain indexing: the per-edge code of `random_layers`, between any gathers and scatters."""

import re

from tests.random_layers import _block, _lines, _Stage, build_case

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
{o} = scatter(torch.stack([{v}, {v} * 2]), {i}, -2, {n}, 'mean').view(2, -1).sum(0).view({n}, F)
{o} = {v}.new_zeros(1, {n}, F); {o}.index_add_(1, {i}, {v}[None]); {o} = {o}[0]
{o} = {v}.new_ones(F, {n}).index_add(-1, {i}, {v}.t()).t()
{o} = scatter({v}, {i}, 0, {n}, 'mean')
{o} = {z}.index_add_(0, {i}, {v}) / torch.bincount({i}, minlength={n}).clamp(min=1)[:, None]
{o} = {z}.index_add_(0, {i}, {v}) / {z}.index_add_(0, {i}, torch.ones_like({v})).clamp_(min=1)
{o} = scatter({v} * softmax({v}, {i}, num_nodes={n}), {i}, 0, {n})
top = {z}.index_reduce_(0, {i}, {v}.detach(), 'amax', include_self=False); p = ({v} - top[{i}]).exp(); {o} = {z}.index_add_(0, {i}, {v} * p / {z}.index_add_(0, {i}, p)[{i}])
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
"""


def _statements(text):
    return [line for each in text.replace(":; ", ":\n    ").split("; ") for line in each.splitlines()]


def _round(rng, precise, mixed, is_first, feeds_another):
    """Gathers, per-edge code, and then scatters whose results are added to `outs`."""

    def choose(text, **fields):
        return rng.choice(_lines(text)).format(**fields)

    stage = _Stage(rng, "message" if is_first else "again", precise, mixed, None)
    if not is_first:
        stage.exact, stage.free = stage.exact & {"e"}, stage.free - {"u"}
    result = stage.fill(rng.randint(0, 5))
    lines = [
        f"x_j = {choose(GATHERS, t='sources', i='edge_index_j', n='S')}",
        f"x_i = {choose(GATHERS, t='targets', i='edge_index_i', n='N')}",
    ]
    rng.shuffle(lines)
    lines += _statements(choose(BETWEEN)) * (rng.random() < 0.15) + stage.lines
    for turn in range(rng.choice([1, 1, 1, 2]) if feeds_another else rng.choice([0, 1, 1, 1, 1, 2])):
        value = result if turn == 0 else stage.pick()
        ids, rows = ("edge_index_j", "S") if rng.random() < 0.2 and not feeds_another else ("edge_index_i", "N")
        exact = stage.memory[value] in stage.exact
        is_extreme = (precise or exact) and rng.random() < 0.25
        if is_extreme and not exact:
            lines, value = [*lines, f"apart = {value} + self.jitter[1].square()"], "apart"
        fields = {"v": value, "i": ids, "n": rows}
        fields |= {"z": choose(ZEROS, **fields), "I": choose(EXPANDED, **fields), "o": "out"}
        lines += [*_statements(choose(EXTREMES if is_extreme else SUMS, **fields)), "outs.append(out)"]
    if "outs.append(out)" not in lines or rng.random() < 0.1:
        lines += [f"outs.append({result}{rng.choice(['', '.sum(-1)', '.sum(-1)', '[:, :1] * 2'])})"]
    return lines


def _methods(rng, precise, mixed, bipartite, flipped):
    again = rng.random() < 0.25
    body = [
        "edge_index = edge_index.flip(0)" if flipped else "pass",
        *_statements(rng.choice(_lines(ENDS))),
        f"sources, targets = {'x[::-1]' if flipped else 'x'}" if bipartite else "sources = targets = x",
        f"kinds = {'n[::-1]' if flipped else 'n'}" if bipartite else "kinds = n, n",
        rng.choice(["pass", "sources, targets = sources * 1, targets + 0"]),
        "n_j, n_i, size_j, size_i, outs = kinds[0][edge_index_j], kinds[1][edge_index_i], S, N, []",
        *_round(rng, precise, mixed, True, again),
    ]
    if again:
        body += [f"targets = {rng.choice(_lines(PER_NODE + PRECISE_PER_NODE * precise))}"]
        body += ["sources = targets"] * (not bipartite and rng.random() < 0.7)
        body += _round(rng, precise, mixed, False, False)
    body += [rng.choice(["return torch.cat([each.flatten() for each in outs])", "return outs[-1]"])]
    if rng.random() < 0.3:  # the locals of a helper die when it returns
        last = max(i for i, line in enumerate(body) if line.startswith("n_j"))
        local = sorted(set(re.findall(r"\b(sources|targets|edge_index_[ij]|u|e)\b", "\n".join(body))))
        body = [*body[: last + 1], f"def helper({', '.join(local)}):", *_block(body[last + 1 :], 1)]
        body += [f"return helper({', '.join(local)})"]
    return "nn.Module", "", ["def forward(self, edge_index, x, n, e, s, u, w, k, t, m, h):", *_block(body, 1)]


def random_model(seed):
    return build_case(seed, _methods)
