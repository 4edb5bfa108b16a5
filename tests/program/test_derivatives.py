"""Derived programs, interpreted pass by pass, against torch's own autograd. Nothing is compiled."""

import pytest
import torch

import fusedgnn as fg
from fusedgnn.backends.protocol import Job
from fusedgnn.backends.reference import interpret
from fusedgnn.codegen.c import Variant, kernel_source
from fusedgnn.native import TARGETS
from fusedgnn.program import catalogue, expr
from fusedgnn.program import functions as fn
from fusedgnn.program.expr import Domain
from fusedgnn.program.passes import split
from tests.random_programs import AXES, Case, assert_agree, random_graph, random_program, using

SEEDS = [*range(60), 68, 98]  # the last have operations that the others lack


class PassByPass:
    name = "passes"
    differentiable = False

    def run(self, job, operands):
        slots, extents = dict(enumerate(operands)), dict(zip(job.program.axes, job.extents, strict=True))
        for each in split(job.program):
            program = each.program
            assert all(value.domain is each.side for value in program.nodes if value.op in ("reduce", "degree"))
            storage = ("real",) * (len(program.operands) + len(program.outputs))
            assert "entry.h" in kernel_source(program, each.side, Variant(TARGETS["portable"], 64, storage, tile=1))
            dtypes = (torch.float64,) * len(program.outputs)
            part = Job(program, job.structure, tuple(extents[axis] for axis in program.axes), dtypes)
            slots.update(zip(each.writes, interpret(part, [slots[slot] for slot in each.reads], "test"), strict=True))
        return [slots[len(operands) + i] for i in range(len(job.dtypes))]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed):
    case = Case.random(seed)
    with fg.backend("reference"):
        expected = [*case.derivatives(2), case.tangents()]
    with using(PassByPass()):
        assert_agree([*case.derivatives(2), case.tangents()], expected)


def test_the_random_programs_use_every_operation():
    nodes = [value for seed in SEEDS for value in random_program(seed).nodes]
    others = {"operand", "integer", "const", "degree", "uniform", "fold", "reduce", "total", "lookup"}
    assert {value.op for value in nodes} == expr.ELEMENTWISE | others
    assert {value.attr for value in nodes if value.op == "fold"} == set(expr.NEUTRAL)


F = torch.nn.functional
KINKS = [-30.0, -2.0, -1.0, -0.0, 0.0, 0.5, 1.0, 20.0, 30.0]
TORCH_TWINS = {
    **{name: (function, getattr(F, name, None) or getattr(torch, name)) for name, function in fn.UNARY.items()},
    "clamp": (lambda x: fn.clamp(x, -1.0, 1.0), lambda x: x.clamp(-1, 1)),
    "max": (lambda x: expr.apply("max", x, 1), lambda x: torch.maximum(x, torch.ones_like(x))),
    "min": (lambda x: expr.apply("min", 1, x), lambda x: torch.minimum(torch.ones_like(x), x)),
    "pow": (lambda x: expr.apply("pow", x, 2), lambda x: x**2),
    "pow0": (lambda x: expr.apply("pow", x, 0), lambda x: x**0),
    "exponent": (lambda x: expr.apply("pow", 2, x), lambda x: 2**x),
    "norm": (lambda x: fn.norm(x, x.axes), lambda x: x.norm(dim=1)),
}


def value_and_gradient(function, x):
    x = x.clone().requires_grad_()
    out = function(x)
    return out.detach(), torch.autograd.grad(out.sum(), x)[0]


def per_node(function, x):
    graph = fg.Graph.from_edge_index(torch.zeros(2, 0, dtype=torch.int64), len(x))
    case = Case(catalogue.program("test", function(expr.operand("x", Domain.TARGET, AXES[2]))), graph, 0)
    with using(PassByPass()):
        return value_and_gradient(lambda x: case(x)[0], x)


@pytest.mark.parametrize("name", TORCH_TWINS)
def test_functions_match_torch_at_their_kinks(name):
    ours, theirs = TORCH_TWINS[name]
    x = torch.tensor(KINKS, dtype=torch.float64)[:, None]
    torch.testing.assert_close(per_node(ours, x), value_and_gradient(theirs, x), equal_nan=True)
    special = torch.tensor([[torch.nan], [torch.inf], [-torch.inf]], dtype=torch.float64)
    if name != "gelu":  # torch's own answer at infinity depends on its vector path
        torch.testing.assert_close(per_node(ours, special)[0], theirs(special), equal_nan=True)


def test_a_product_with_zeros_has_torch_s_gradient():
    x = torch.tensor([[2.0, 3, 4], [0, 3, 4], [0, 0, 4], [0, 0, 0]], dtype=torch.float64)
    ours = per_node(lambda x: expr.fold("prod", x, x.axes), x)
    torch.testing.assert_close(ours, value_and_gradient(lambda x: x.prod(1), x))


def test_third_derivative():
    case = Case(catalogue.attention(""), random_graph(1), 1)
    with fg.backend("reference"):
        expected = case.derivatives(3)
    with using(PassByPass()):
        assert_agree(case.derivatives(3), expected)
