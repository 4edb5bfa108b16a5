"""Random sums over the edges in one walk, against the float64 reference."""

import os
import random

import pytest
import torch

import fusedgnn as fg
from fusedgnn.backends.cpu import walk
from fusedgnn.program import expr
from fusedgnn.program.expr import Axis, Domain
from fusedgnn.program.form import Program
from tests.oracles import random_graph
from tests.random_programs import Case, assert_agree, fused

SEEDS = range(*map(int, os.environ.get("FUSEDGNN_SEEDS", "0:4").split(":")))
DEPTH, HEADS, WIDTH = Axis(0, True), Axis(1, False), Axis(2, True)
SHAPES = [(), (HEADS,), (WIDTH,), (HEADS, WIDTH), (DEPTH,)]


def random_sums(seed):
    rng, operands = random.Random(seed), []

    def leaf(axes, domain=None):
        operands.append(expr.operand(f"x{len(operands)}", domain or rng.choice(list(Domain)[:4]), *axes))
        return operands[-1] if domain else expr.expand(operands[-1], Domain.EDGE)

    def value(axes, levels):
        fewer = rng.choice([each for each in SHAPES if set(each) <= set(axes)])
        match rng.randrange(6) if levels else None:
            case 0:
                return expr.apply(rng.choice(["tanh", "sigmoid", "neg"]), value(axes, levels - 1))
            case 1 | 2:
                return expr.apply(rng.choice(["add", "sub", "mul"]), value(axes, levels - 1), value(fewer, levels - 1))
            case 3 if set(axes) < {HEADS, WIDTH}:
                return expr.fold("sum", value((HEADS, WIDTH), levels - 1), {HEADS, WIDTH} - set(axes))
            case 4 if WIDTH in axes:
                vector = expr.expand(value((DEPTH,), levels - 1), Domain.EDGE)
                return expr.fold("sum", vector * leaf((DEPTH, *axes), Domain.PARAM), [DEPTH])
        return leaf(axes)

    shared, outputs = value((WIDTH,), 3) * leaf((), Domain.EDGE), []
    for domain in rng.sample([Domain.EDGE, Domain.SOURCE, Domain.TARGET], 2):
        term = shared * value(rng.choice(SHAPES[:4]), 3)
        outputs.append(term if domain is Domain.EDGE else expr.reduce("sum", term, domain))
    return Program("sums", tuple(operands), tuple(outputs), saves_products=seed % 3 == 0, in_one_walk=True)


@pytest.mark.needs_c
@pytest.mark.parametrize("seed", SEEDS)
def test_random_sums(seed, monkeypatch):
    walked, run = [], walk.Walker.__call__
    monkeypatch.setattr(walk.Walker, "__call__", lambda self, *args: walked.append(self) or run(self, *args))
    monkeypatch.setattr(walk, "_FEWEST_STEPS", 1 << seed % 4 * 6)
    monkeypatch.setattr(walk, "_STEPS_PER_SUM", 1)
    graph = random_graph(edges=(130, 60, 1, 0, 500)[seed % 5], seed=seed)
    case, dtype = Case(random_sums(seed), graph, seed), (torch.float64, torch.float32)[seed % 2]
    with fg.backend("reference"):
        expected = case.derivatives(2)
    with fused() as log:
        actual = case.derivatives(2, dtype)
    assert len(walked) == len(log)
    assert_agree(actual, expected, 1e-10 if dtype is torch.float64 else 1e-3)
