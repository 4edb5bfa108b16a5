"""Work per node between the layers of an accelerated model."""

import copy
from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg
from scipy import stats
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fusedgnn as fg
from tests.slow import slow

NODES, WIDTH = 300, 20
X = torch.randn(NODES, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
EDGES = torch.randint(NODES - 1, (2, 2000), generator=torch.Generator().manual_seed(0))  # the last node has none


@pytest.fixture(autouse=True)
def _small_tensors_fuse(monkeypatch):
    monkeypatch.setattr("fusedgnn.tape.costs.IGNORES_SIZES", True)


class Model(nn.Module):
    def __init__(self, between, norm=nn.BatchNorm1d, conv=pyg.GCNConv):
        super().__init__()
        self.first, self.last, self.norm, self.between = conv(WIDTH, WIDTH), conv(WIDTH, 4), norm(WIDTH), between
        self.double()

    def forward(self, x, edge_index):
        return self.last(self.between(self, self.first(x, edge_index), x), edge_index).log_softmax(-1)


def usual(model, hidden, x):
    return functional.dropout(model.norm(hidden).relu(), 0.3, model.training) + x


def step(model):
    torch.manual_seed(1)
    model.zero_grad()
    out = model(X, EDGES)
    out.sin().sum().backward()
    return out, [each.grad for each in model.parameters()], list(model.buffers()), torch.rand(1)


@pytest.mark.thinned
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda: Model(usual),
        lambda: Model(usual, nn.LayerNorm, pyg.SAGEConv),
        lambda: Model(
            lambda model, hidden, x: functional.elu(model.norm(hidden)).mul_(2).log_softmax(1), conv=pyg.GATConv
        ),
        lambda: pyg.GIN(WIDTH, WIDTH, 2, norm="batch_norm", dropout=0.2).double(),
    ],
)
def test_chains_match_stock_with_its_masks_and_statistics(make, training):
    stock = make().train(training)
    with fg.explain() as log:
        got = step(fg.accelerate(copy.deepcopy(stock)))
    torch.testing.assert_close(got, step(stock))
    assert {"chain", "chain.backward"} <= {entry.op for entry in log}
    assert not [entry.reason for entry in log if not entry.fused]


@pytest.mark.parametrize("training", [True, slow(False)])
@pytest.mark.parametrize(
    ("norm", "conv"),
    [(nn.BatchNorm1d, pyg.SAGEConv), (nn.LayerNorm, pyg.GCNConv), slow(partial(nn.RMSNorm, eps=1e-5), pyg.SAGEConv)],
)
def test_chains_under_autocast_are_as_close_to_float64_as_stock(norm, conv, training):
    exact = Model(lambda model, hidden, x: functional.silu(model.norm(hidden)) + hidden, norm, conv).train(training)

    def lowered(model):
        with torch.autocast("cpu"):
            out = model(X.float(), EDGES)
        out.sin().sum().backward()
        return [out, model.first.get_parameter("lin_l.weight" if conv is pyg.SAGEConv else "lin.weight").grad]

    models = [fg.accelerate(copy.deepcopy(exact).float()), copy.deepcopy(exact).float()]
    with fg.explain() as log:
        ours, stock = ([*lowered(model), *model.buffers()] for model in models)
    out, gradients, buffers, _ = step(exact)
    truth = [out, next(each for each in gradients if each.dim() == 2), *buffers]
    for got, theirs, wanted in zip(ours, stock, truth, strict=True):
        assert got.dtype == theirs.dtype
        assert (got - wanted).double().norm() <= 1.5 * (theirs - wanted).double().norm() + 1e-3 * wanted.double().norm()
    assert {"chain", "chain.backward"} <= {entry.op for entry in log if entry.fused}


def test_the_loss_follows_stocks_for_a_hundred_steps():
    stock, losses = Model(usual), []
    for model in (fg.accelerate(copy.deepcopy(stock)), stock):
        optimiser, own = torch.optim.SGD(model.parameters(), 0.1), []
        torch.manual_seed(0)
        for _ in range(100):
            optimiser.zero_grad()
            own.append(functional.nll_loss(model(X, EDGES), X[:, :4].argmax(1)))
            own[-1].backward()
            optimiser.step()
        losses.append(torch.stack(own).detach())
    torch.testing.assert_close(*losses)
    assert losses[0][-1] < 0.95 * losses[0][0]


def test_second_derivatives():
    stock, found = Model(lambda model, hidden, x: functional.silu(model.norm(hidden)).relu().square()), []
    for model in (fg.accelerate(copy.deepcopy(stock)), stock):
        x = X.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x, EDGES).sin().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), model.first.lin.weight))
    torch.testing.assert_close(*found)


def dropped(x, edge_index, rate=0.3):
    return functional.dropout(x, rate)


def test_a_kernels_masks_are_independent_and_follow_the_seed():
    ones, draw = torch.ones(4096, 64, requires_grad=True), fg.accelerate(dropped, exact_dropout=False)
    threads, outs = torch.get_num_threads(), []
    with fg.explain() as log:
        for count, seed in ((1, 0), (threads, 0), (threads, 1)):
            torch.set_num_threads(count)
            torch.manual_seed(seed)
            outs.append(draw(ones, EDGES))
    assert [entry.op for entry in log if entry.fused] == ["chain"] * 3
    assert torch.equal(outs[0], outs[1])
    assert torch.equal(torch.autograd.grad(outs[0].sum(), ones)[0], outs[0])
    torch.testing.assert_close(outs[0].unique(), torch.tensor([0, 1 / 0.7]))
    mask, other = outs[0] > 0, outs[2] > 0
    pairs = [(mask, other), (mask[::2], mask[1::2]), (mask[:, ::2], mask[:, 1::2]), (mask[:, :16], mask[:, 16:32])]
    for first, second in pairs:
        counts = torch.bincount((2 * first + second).flatten()).double()
        shares = torch.tensor([0.09, 0.21, 0.21, 0.49], dtype=torch.float64)
        assert stats.chisquare(counts, shares * counts.sum()).pvalue > 1e-3


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_kernels_masks_are_drawn_again_under_a_checkpoint(reentrant):
    model, found = fg.accelerate(Model(usual, nn.LayerNorm), exact_dropout=False), []
    for run in (model, lambda *args: checkpoint(model, *args, use_reentrant=reentrant)):
        torch.manual_seed(0)
        x = X.clone().requires_grad_()
        run(x, EDGES).sin().sum().backward()
        found.append(x.grad)
    torch.testing.assert_close(*found)


def test_a_kernels_mask_stays_when_the_code_then_needs_the_tensor():
    def both(x, edge_index):
        kept = functional.dropout(x, 0.5)
        return kept, (kept * 3).sort(-1).values

    kept, made = fg.accelerate(both, exact_dropout=False)(X, EDGES)
    torch.testing.assert_close(made, (kept * 3).sort(-1).values)


def test_a_model_with_no_graph_is_left_alone():
    class Dense(nn.Module):
        def forward(self, x):
            return functional.gelu(functional.layer_norm(x, (WIDTH,)))

    with fg.explain() as log:
        fg.accelerate(Dense())(X)
    assert not log
