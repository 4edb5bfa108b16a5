"""What capture fuses on the CPU also runs as Triton kernels, and never makes the host wait."""

import copy
from contextlib import nullcontext

import pytest
import torch

import fusedgnn as fg
from tests.capture import test_matrices as matrices
from tests.cuda.counting import Counter
from tests.cuda.pretending import as_on_a_gpu
from tests.nn import test_chains as chains
from tests.slow import slow

pytestmark = [pytest.mark.needs_triton, pytest.mark.usefixtures("thresholds_off")]

GATHERS, STEPS, ENDS = map(matrices.lines, (matrices.GATHERS, matrices.STEPS, matrices.ENDS))
START = "x.view(-1, C)[rows] - x[:, :, None]"


def agree(stock, inputs, device, schedule, counter=None):
    """Returns the names of the programs that ran."""
    stock, inputs, results = stock.double().to(device), [each.to(device) for each in inputs], []
    for model in (stock, fg.accelerate(copy.deepcopy(stock))):
        torch.manual_seed(0)
        with as_on_a_gpu(device, schedule=schedule), fg.explain() as log, counter or nullcontext():
            out = model(*inputs)
            learned = [each for each in (*inputs, *model.parameters()) if each.requires_grad]
            results.append([out, *torch.autograd.grad(out.sin().sum(), learned, allow_unused=True), *model.buffers()])
    torch.testing.assert_close(*results)
    assert not [entry.reason for entry in log if entry.reason.startswith("internal error")]
    return {entry.op for entry in log if entry.way}


@pytest.mark.parametrize(
    "steps",
    [
        (GATHERS[0], "m.norm(F.gelu(m.linear(h - x[:, :, None])))", "h.max(2)[0]"),
        *(slow((gather, "(h * x[:, :, None]).tanh().sum(2)")) for gather in GATHERS if "repeat(1, 1, C)" not in gather),
        *(slow((START, step, "h.tanh().sum(2)")) for step in STEPS),
        *(slow((START, end)) for end in ENDS),
    ],
    ids="; ".join,
)
def test_neighbours_as_a_matrix(steps, device):
    torch.manual_seed(0)
    counter = Counter()
    assert agree(matrices.Model(steps), matrices.inputs(2), device, "tiles", counter)
    assert counter.waits == []


def test_a_bad_id_in_a_matrix_fails_an_assertion(device):
    if device != "cpu":
        pytest.skip("it would ruin the process")
    x, e, ids, *rest = matrices.inputs(2)
    ids[0, 0, 0] = matrices.N  # a row of the next graph in the batch
    with as_on_a_gpu(device), pytest.raises(RuntimeError, match="a row that its table lacks"):
        fg.accelerate(matrices.Model([GATHERS[0], "h.sum(2)"]).double())(x, e, ids, *rest)


@pytest.mark.parametrize("schedule", ["tiles", slow("rows")])
@pytest.mark.parametrize("norm", [torch.nn.BatchNorm1d, slow(torch.nn.LayerNorm)])
def test_chains_on_nodes(norm, schedule, device):
    inputs = chains.X[:40], chains.EDGES[:, :100] % 40
    assert {"chain", "chain.backward"} <= agree(chains.Model(chains.usual, norm), inputs, device, schedule)
