"""Kernels that a C compiler once got wrong."""

import pytest
import torch

import fusedgnn as fg
from fusedgnn.ops.run import run
from fusedgnn.program import expr
from fusedgnn.program.expr import Axis, Domain
from fusedgnn.program.form import Program, signature_of


@pytest.mark.needs_c
def test_a_nest_that_only_touches_scratch_memory_is_not_deleted(monkeypatch):
    """As gcc 12 did for AVX2, unless two of its analyses are switched off."""
    monkeypatch.setattr("fusedgnn.backends.cpu.schedule._WORTH_COMPILING", 0)
    first, second, heads, last = (Axis(order, wide=order % 2 == 1) for order in range(4))
    axes = {"a": (first, last), "w": (first, second, heads, last), "b": (heads, last), "c": (heads,), "r": ()}
    a, w, b, c, r = (expr.operand(name, Domain.PARAM if name == "w" else Domain.EDGE, *of) for name, of in axes.items())
    sums, scale = expr.fold("sum", b, [last]), (r * 0.5) * expr.apply("lt", r, 1)
    out = expr.fold("sum", a * w, [first, last]) * (sums * expr.apply("sigmoid", c) * scale + sums * c * scale)
    torch.manual_seed(0)
    given = {
        name: torch.randn([200] * (name != "w") + [16 if axis.wide else 8 for axis in of]) for name, of in axes.items()
    }
    graph = fg.Graph.from_edge_index(torch.randint(20, (2, 200)), 20)
    (actual,) = run(signature_of(Program("nests", (a, w, b, c, r), (out,))), graph, given)
    a, w, b, c, r = (each.double() for each in given.values())
    expected = torch.einsum("eil,ijkl,ek,e->ejk", a, w, b.sum(-1) * (c.sigmoid() + c), r * 0.5 * (r < 1))
    torch.testing.assert_close(actual.double(), expected, rtol=1e-4, atol=1e-3)
