"""Lists of neighbours as `[nodes, k]` and `[batch, nodes, k]`."""

from random import Random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedgnn as fg
from tests.capture.twice import random, same, with_gradients
from tests.nn.test_differential import interpreted  # noqa: F401

pytestmark = pytest.mark.usefixtures("thresholds_off", "interpreted")

N, K, C = 7, 5, 6

# Each gives [B, N, K, C] from `x` of [B, N, C] and `ids` of [B, N, K]. `rows` are the ids in the flattened batch.
GATHERS = """
x[torch.arange(B).view(-1, 1, 1), ids]
x[torch.arange(B).view(-1, 1, 1).repeat(1, N, K), ids - N, :]
x.transpose(1, 2).contiguous()[torch.arange(B)[:, None, None], :, ids]
x[:, ids[0]]
x[..., ids[0].int(), :]
x.view(-1, C)[rows]
x.view(-1, C)[rows.flatten(), :].view(B, N, K, C)
x.flatten(0, 1)[rows.view(-1, K)].unflatten(0, (B, N))
F.embedding(rows, x.view(-1, C))
x.gather(1, ids.view(B, -1, 1).expand(-1, -1, C)).view(B, N, K, -1)
torch.gather(x, -2, ids.view(B, -1, 1).repeat(1, 1, C)).reshape(B, -1, K, C)
torch.take_along_dim(x, ids.view(B, -1, 1), 1).view(B, N, K, C)
x.mT.gather(2, ids.view(B, 1, -1).expand(-1, C, -1)).view(B, C, N, K).permute(0, 2, 3, 1)
"""
STEPS = """
h - x.unsqueeze(2)
x[:, :, None].expand(-1, -1, K, -1) * h
x.view(B, N, 1, C).repeat(1, 1, K, 1) + h
h * mask.unsqueeze(-1)
h.masked_fill(~mask[..., None], 0.5)
torch.where(mask.unsqueeze(-1), h, x[:, :, None])
h + e
h * e[:1] + e[:, :1] - e[0, 0, :, :1] + x[:, :1, None] + x[0, 0]
m.wide(torch.cat([x.unsqueeze(-2).expand_as(h), h, e], -1))
m.wide(torch.cat([h, h.tanh(), e], dim=3))
m.norm(F.gelu(m.linear(h)))
h @ m.linear.weight
F.dropout(h * x[:, :, None], 0.25)
m.batch(h.reshape(-1, C) * 2).view(B, N, K, C)
m.batch2d(m.conv((h - x[:, :, None]).permute(0, 3, 1, 2).contiguous())).permute(0, 2, 3, 1)
m.conv(h.permute(0, 3, 2, 1)).transpose(1, 3)
h * (h * x[:, :, None]).sum(-1).masked_fill(~mask, -1e9).softmax(-1).unsqueeze(-1)
(h.unflatten(-1, (2, -1)) * F.softmax(h[..., :2], dim=2)[..., None]).flatten(3)
h.log_softmax(2) + h.softmax(-1)
h - h.mean(2, keepdim=True)
h + h.amax(-2)[:, :, None].tanh()
h * h.max(2, True).values.expand_as(h)
torch.cat(h.chunk(2, -1)[::-1], -1)
torch.stack([h, e], 1).sum(1)
torch.stack([h, h * 2], -2).mean(dim=[3])
F.normalize(h + 1, dim=-1) + F.cosine_similarity(h, x[:, :, None], dim=-1)[..., None]
(h * 1).add_(x[:, :, None]).relu_()
(h * 1).mul_(e)
"""
ENDS = """
h.sum(2)
torch.mean(h, dim=-2, keepdim=True) / 3 + x[:, :, None]
h.sum(dim=(2,)) / mask.sum(2, keepdim=True).clamp(min=1)
h.amin(2)
h.max(2)[0]
torch.min(h, dim=2, keepdim=True).values
h.permute(0, 3, 1, 2).contiguous().max(-1)[0]
h.permute(0, 3, 2, 1).sum(2)
(h * x.unsqueeze(2)).sum(-1)
h.tanh().flatten(1, 2)
h @ x[..., None]
torch.matmul(h[..., 0].softmax(2).unsqueeze(2), h)
torch.bmm(x.view(-1, 1, C), h.flatten(0, 1).mT)
torch.einsum("bnc, bnkc -> bnk", x, h)
torch.einsum("bnkc,bnk->bnc", h, e[..., 0])
h.sin() * 2
"""
LEFT_TO_TORCH = """
h.sum(1, keepdim=True) + h
h.sum((2, 3), keepdim=True) * h
h[:, :, 1:2] + h
h.flip(2) * h.cumsum(2)
h.transpose(1, 2).reshape(B, N, K, C)
h.reshape(B, K, N, C).softmax(2).view(B, N, K, C)
h.reshape(B, N, C, K).mT * 1
F.layer_norm(h, (K, C))
h[0] + h.std(2, keepdim=True)
h + h.max(2, keepdim=True).indices
h.masked_fill(h > 9, 0).sort(2)[0]
(h[None] + torch.ones(2, 1, 1, 1, 1)).sum(0)
h.flatten(0, 1).index_add(0, rows.flatten()[: B * N], h.flatten(0, 1)).view_as(h)
h.flatten(0, 1)[rows[..., 0]]
h + torch.linalg.vecdot(h, e[0, 0])[..., None]
torch.cat([h, x[:, :, None]], 2)[:, :, 1:]
(h * 1).sum(2, keepdim=True).add(e[0, 0]).add_(h)
torch.einsum("bnkc,bnc->bnkc", h, x) + (h @ h.mT)[..., :1]
"""


def lines(*texts):
    return [line for text in texts for line in text.strip().splitlines()]


class Model(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.linear, self.wide, self.conv = nn.Linear(C, C), nn.Linear(3 * C, C), nn.Conv2d(C, C, 1)
        self.norm, self.batch, self.batch2d = nn.LayerNorm(C), nn.BatchNorm1d(C), nn.BatchNorm2d(C)
        self.run = [eval(f"lambda m, h, x, e, ids, rows, mask, B: {step}") for step in steps]

    def forward(self, x, *rest):
        h = None
        for step in self.run:
            h = step(self, h, x, *rest, len(x))
        return h


def inputs(batch):
    ids = torch.randint(N, (batch, N, K))
    rows = ids + N * torch.arange(batch).view(-1, 1, 1)
    return random(batch, N, C), random(batch, N, K, C), ids, rows, torch.rand(batch, N, K) < 0.7


def check(steps, batch, fuses=True):
    def experiment(convert):
        model, (x, e, *rest) = convert(Model(steps).double()), inputs(batch)
        out = model(x, e, *rest)
        return out.is_contiguous(), with_gradients(out, model, x, e), list(model.buffers())

    return same(experiment, fuses)


def reasons(log):
    return [entry.reason for entry in log if not entry.fused]


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("gather", lines(GATHERS))
def test_gathers(gather, batch):
    assert not reasons(check([gather, "(h * x[:, :, None]).tanh().sum(2)"], batch))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("step", lines(STEPS))
def test_steps(step, batch):
    assert not reasons(check(["x.view(-1, C)[rows] - x[:, :, None]", step, "h.tanh().sum(2)"], batch))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("end", lines(ENDS))
def test_ends(end, batch):
    assert not reasons(check(["(x.view(-1, C)[rows] * e).tanh() + x[:, :, None]", end], batch))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("step", lines(LEFT_TO_TORCH))
def test_what_mixes_neighbours_is_as_in_torch(step, batch):
    check(["(x.view(-1, C)[rows] * e).tanh() + 1", step, "h.sum(2)"], batch, fuses=False)


@pytest.mark.parametrize("seed", range(20))
def test_random_chains(seed):
    rng = Random(seed)
    steps = rng.choices(lines(STEPS, STEPS, LEFT_TO_TORCH), k=rng.randint(1, 4))
    check([rng.choice(lines(GATHERS)), *steps, rng.choice(lines(ENDS))], rng.choice([1, 2, K, N]), fuses=False)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_a_masked_product_moves_behind_the_sum(reduce):
    steps = ["(x.view(-1, C)[rows] * e).tanh()", f"(mask[..., None] * m.linear(h)).{reduce}(2)"]
    assert not reasons(check(steps, 2))
    assert not reasons(check([steps[0], f"(m.linear(h) * e[..., :1]).{reduce}(2)"], 1))


@pytest.fixture
def on_kernels(interpreted):  # noqa: F811
    with fg.backend("cpu"):
        yield


@pytest.mark.needs_c
def test_on_kernels_and_in_checkpoints(on_kernels):
    def experiment(convert):
        steps = ["x.view(-1, C)[rows]", lines(STEPS)[8], "m.linear(F.gelu(h)) * mask[..., None]", "h.sum(2)"]
        model, (x, e, *rest) = convert(Model(steps).double()), inputs(2)
        first = checkpoint(model, x, e, *rest, use_reentrant=True)
        return with_gradients(checkpoint(model, first, e, *rest, use_reentrant=False), model, x, e)

    assert not reasons(same(experiment))


def test_an_expanded_centre_starts_a_region_without_ids():
    step = "m.wide(torch.cat([x.unsqueeze(2).expand(-1, -1, K, -1), e, e], -1)).tanh().sum(2)"
    assert not reasons(check([step], 2))


def test_an_expanded_centre_is_multiplied_once_for_each_node():
    step = "m.wide(torch.cat([x.unsqueeze(2).expand(-1, -1, K, -1), x.view(-1, C)[rows], e], -1)).tanh()"
    with torch.profiler.profile(record_shapes=True) as profile:
        fg.accelerate(Model([step]).double())(*inputs(2))
    products = [event.input_shapes[0] for event in profile.events() if event.name == "aten::linear"]
    assert products.count([2 * N, C]) == 2


def test_scores_of_negatives():
    def experiment(convert):
        table, heads, negatives = random(9, C), torch.randint(9, (12,)), torch.randint(9, (12, K))
        score = convert(lambda: (table[heads].unsqueeze(1) - F.embedding(negatives, table) + 0.5).norm(p=1, dim=2))
        return with_gradients(score(), table)

    assert not reasons(same(experiment))


@pytest.mark.needs_c
@pytest.mark.parametrize("name", ["max", "min"])
def test_the_first_of_tied_neighbours_wins(on_kernels, name):
    def experiment(convert):
        x, ids = torch.randint(2, (N, C)).double(), torch.randint(N, (N, K))
        x[:2, 0], x[:, 1], x[:, 2] = torch.nan, torch.inf, -torch.inf
        pick = convert(lambda x: getattr(x[ids] * 2 + 1, name)(1))
        values = convert(lambda x: getattr(x[ids] * 2 + 1, name)(1)[0])(x.requires_grad_())
        values.backward(torch.rand_like(values))
        return values.nan_to_num(7), x.grad, pick(x).indices

    same(experiment)


@pytest.mark.parametrize("how", ["kept", "hooked", "leaf"])
def test_an_expanded_operand_that_the_code_watches_has_a_gradient_per_edge(how):
    def experiment(convert):
        x, ids, seen = random(N, C), torch.randint(N, (N, K)), []

        def layer():
            centre = x[:, None].expand(N, K, C)
            centre = centre.detach().requires_grad_() if how == "leaf" else centre
            if how == "hooked":
                centre.register_hook(lambda gradient: seen.append(gradient.clone()))
            out = (x[ids] * centre).tanh().sum(1)
            return out, None if how == "hooked" else centre

        out, centre = convert(layer)()
        return torch.autograd.grad(out.sum(), x if centre is None else centre), seen

    same(experiment)


def test_operands_and_ids_are_read_when_they_are_used():
    def experiment(convert):
        x, y, ids = random(N, C).detach(), random(N, C).detach(), torch.randint(N, (N, K))

        def layer():
            h = x[ids] * y[:, None].expand(N, K, C) + y[:, None].repeat(1, K, 1) - x[:, None]
            for each in (x, y, ids):
                each.numpy()[:] = 0
            return h.tanh().sum(1)

        return convert(layer)()

    same(experiment)


def test_an_id_beyond_its_own_item_of_the_batch_raises():
    x, _, ids, *_ = inputs(2)
    ids[0, 0, 0] = N
    with pytest.raises(IndexError):
        fg.accelerate(lambda: x[torch.arange(2).view(-1, 1, 1), ids].sum(2))()


def test_dropout_drawn_by_kernels_is_the_same_for_torch():
    x, ids = random(N, C), torch.randint(N, (N, K))

    def layer():
        h = F.dropout((x[ids] - x[:, None]).exp(), 0.5)
        return h.sum(1), h.mT

    total, dropped = fg.accelerate(layer, exact_dropout=False)()
    torch.testing.assert_close(total, dropped.sum(2))
    assert 0.3 < (dropped == 0).double().mean() < 0.7
